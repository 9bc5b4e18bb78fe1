"""django-ninja-extra, whose operations have a ``run`` of their own and whose controllers hide the request."""

from functools import wraps

import pytest
from asgiref.sync import async_to_sync
from django.core.checks import run_checks
from django.core.exceptions import ImproperlyConfigured
from django.urls import path
from ninja_extra import NinjaExtraAPI, Router, api_controller, http_get

from ratelimits import ratelimit
from tests.helpers import make_policy
from tests.support.commands import command
from tests.support.ninja_site import AsyncBearer, Bearer

pytestmark = [pytest.mark.urls(__name__), pytest.mark.usefixtures("db", "alice", "bob")]
api = NinjaExtraAPI(auth=Bearer(), urls_namespace="extra")


def passing_on(view):
    return wraps(view)(lambda *args, **kwargs: view(*args, **kwargs))


@ratelimit("named")
@api.get("/above")
def above(request, size: int):
    return size


@ratelimit("named")
@api.get("/above-async", auth=AsyncBearer())
async def aabove(request, size: int):
    return size


@api.get("/under")
@ratelimit("named")
def under(request, size: int):
    return size


@api.get("/under-async", auth=AsyncBearer())
@ratelimit("named")
async def aunder(request, size: int):
    return size


shared = Router()


@shared.get("/size")
def size(request, size: int):
    return size


for name in ("router", "free"):
    parent = Router()
    if name == "router":
        parent.add_decorator(ratelimit("named"))
    parent.add_router("", shared)
    api.add_router(f"/{name}", parent, url_name_prefix=name)


@api_controller("/controller")
class Controller:
    @ratelimit("named")
    @passing_on
    @http_get("/above")
    @passing_on
    def above(self, size: int):
        return size

    @ratelimit("named")
    @http_get("/above-async", auth=AsyncBearer())
    async def aabove(self, size: int):
        return size

    @http_get("/under")
    @ratelimit("named")
    def under(self, size: int):
        return size

    @http_get("/under-async", auth=AsyncBearer())
    @ratelimit("named")
    async def aunder(self, size: int):
        return size

    @http_get("/request")
    @ratelimit("named")
    def with_request(self, request, size: int):
        return size

    @http_get("/free")
    def free(self, size: int):
        return size

    @http_get("/free-async", auth=AsyncBearer())
    async def afree(self, size: int):
        return size


api.register_controllers(Controller)
urlpatterns = [path("api/", api.urls)]
PLACES = ["above", "above-async", "under", "under-async"]
NAMED = [*PLACES, *(f"controller/{place}" for place in PLACES), "controller/request", "router/size"]


@pytest.fixture(params=["wsgi", "asgi"])
def get(request, settings, client, async_client):
    settings.INSTALLED_APPS = [*settings.INSTALLED_APPS, "ninja_extra"]
    send = client.get if request.param == "wsgi" else async_to_sync(async_client.get)
    return lambda path, token: send(f"/api/{path}?size=3", headers={"Authorization": f"Bearer {token}"})


@pytest.mark.usefixtures("with_or_without_middleware")
@pytest.mark.parametrize("path", NAMED)
def test_the_decorator_limits(get, path):
    make_policy("named", "1/min")
    first, refused, other = (get(path, name) for name in ("alice", "alice", "bob"))
    assert (first.json(), first["X-RateLimit-Remaining"], other.status_code) == (3, "0", 200)
    assert (refused.status_code, refused.json()["policy"]) == (429, "named")


@pytest.mark.parametrize("path", ["free/size", "controller/free", "controller/free-async"])
def test_a_route_gives_each_token_user_a_budget(get, path):
    make_policy("named", "1/min")
    make_policy("p", "2/min", routes=["/api/**"], per=["user"])
    assert [get(path, name).status_code for name in ("alice", "alice", "alice", "bob")] == [200, 200, 429, 200]


def test_the_checks_and_the_public_page_know_each_decorator():
    make_policy("named", "1/min")
    page = command("docs")
    assert [path for path in NAMED if f"`GET /api/{path}`" not in page] == []
    assert [each for each in run_checks(tags=["ratelimits"]) if each.id.endswith("050")] == []


def test_a_whole_controller_is_refused_by_name():
    with pytest.raises(ImproperlyConfigured, match="cannot limit the class Controller"):
        ratelimit("named")(Controller)
