"""Requests that nobody sends by accident get no 500, no free ride and no hold on other callers."""

import gc
from types import SimpleNamespace

import pytest
from django.contrib.auth.models import User
from django.core.handlers.wsgi import WSGIHandler
from django.http import HttpResponse, StreamingHttpResponse
from django.urls import path
from gunicorn.config import Config
from gunicorn.http.errors import InvalidHeader
from gunicorn.http.wsgi import Response
from rest_framework.generics import ListAPIView
from rest_framework.views import APIView

from ratelimits import charge
from tests.helpers import make_policy, statuses
from tests.servers import wait_until
from tests.support.clients import token


def plain(request, **kwargs):
    return HttpResponse("ok")


def export(request):
    return StreamingHttpResponse(["a"], headers={"Content-Disposition": f"attachment; filename={request.GET['name']}"})


def spends(request):
    charge("inner", request=request)
    return HttpResponse("ok")


class Users(ListAPIView):
    queryset = User.objects.all()


class Api(APIView):
    def get(self, request):
        return HttpResponse("ok")


class Members(Api):
    def get_throttles(self):
        return super().get_throttles() if self.request.user.is_authenticated else []


urlpatterns = [
    path("members", Members.as_view()),
    path("wrapped", lambda request: Api.as_view()(request)),
    path("export", export),
    path("spends", spends),
    path("users", Users.as_view()),
    path("api/v<int:version>/login", plain),
]
pytestmark = [pytest.mark.urls(__name__), pytest.mark.django_db]


def test_a_method_named_after_an_attribute_of_the_view_is_just_unknown(client):
    assert client.generic("QUERYSET", "/users").status_code == 405


def test_an_argument_inside_a_segment_reaches_its_route_in_any_spelling(client):
    make_policy("v1", "1/min", routes=["/api/v1/login"])
    client.get("/api/v9/login")
    assert statuses(lambda: client.get("/api/v01/login"), 2) == [200, 429]


def test_such_a_spelling_does_not_exclude_other_paths(client):
    make_policy("all", "1/min", routes=["/**"], exclude=["/api/v1/**"])
    client.get("/api/v01/login")
    assert statuses(lambda: client.get("/api/v2/login"), 2) == [200, 429]


@pytest.mark.django_db(transaction=True)
def test_a_slot_comes_back_when_the_server_rejects_the_headers(client, rf):
    make_policy("exports", "1 at once", routes=["/export"], per=[])
    server = Response(SimpleNamespace(version=(1, 1), method="GET"), None, Config())
    with pytest.raises(InvalidHeader):
        WSGIHandler()(rf.get("/export?name=%01").environ, server.start_response)
    gc.collect()
    wait_until(lambda: client.get("/export?name=a").status_code == 200)


def test_the_wait_from_a_charge_in_a_view_covers_the_budget_of_the_entry_point(client):
    make_policy("view", "2/hour", routes=["/spends"], per=["ip"])
    make_policy("inner", "1/min", per=["ip"])
    client.get("/spends")
    assert int(client.get("/spends")["Retry-After"]) > 3000


@pytest.mark.parametrize("url", ["/members", "/wrapped"])
@pytest.mark.parametrize("per", ["user", "api_key"])
def test_a_token_user_is_counted_by_a_throttle_that_the_middleware_did_not_foresee(client, alice, url, per):
    make_policy("p", "1/min", routes=["/**"], per=[per])
    assert statuses(lambda: client.get(url, **token(alice)), 2) == [200, 429]


def test_a_second_value_does_not_close_a_policy_that_has_yet_to_apply(client, alice):
    make_policy("p", "1/min", routes=["/**"], per=["user"])
    make_policy("q", "9/min", routes=["/**"], per=["query:q"])
    assert statuses(lambda: client.get("/wrapped?q=a&q=b", **token(alice)), 2) == [200, 429]
