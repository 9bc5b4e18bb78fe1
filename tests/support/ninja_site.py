"""A Django Ninja API whose users are only in ``request.auth``."""

from django.contrib.auth.models import AnonymousUser, User
from django.urls import path
from ninja import NinjaAPI, Router, Schema
from ninja.decorators import decorate_view
from ninja.security import APIKeyCookie, APIKeyHeader, HttpBasicAuth, HttpBearer, django_auth

from ratelimits import acharge, charge, ratelimit
from ratelimits.views import limits_page

ran = []


class Bearer(HttpBearer):
    def authenticate(self, request, token):
        return User.objects.filter(username=token).first()


class AsyncBearer(HttpBearer):
    async def authenticate(self, request, token):
        return await User.objects.filter(username=token).afirst()


class Basic(HttpBasicAuth):
    def authenticate(self, request, username, password):
        return password == "right"


class Key(APIKeyHeader):
    param_name = "X-Key"

    def authenticate(self, request, key):
        return key in ("one", "two")


class Cookie(APIKeyCookie):
    authenticate = Key.authenticate


class OtherKey(Key):
    param_name = "X-Other-Key"


class Principal:
    is_authenticated = True

    def __init__(self, request):
        self.id = request.headers["Authorization"]
        ran.append(self)  # So that the next one is not given its place in memory.


api = NinjaAPI(auth=Bearer(), urls_namespace="api")


@api.exception_handler(Exception)
def catch_all(request, error):
    return api.create_response(request, {"sorry": repr(error)}, status=500)


@api.get("/sync")
def read(request):
    ran.append(request.path)
    return {}


@api.post("/sync")
def write(request):
    return {}


@api.get("/async", auth=AsyncBearer())
async def aread(request):
    ran.append(request.path)
    return {}


@api.get("/sums/{operation}")
def calculate(request, operation: str):
    return {}


@api.get("/async-sums/{operation}", auth=AsyncBearer())
async def acalculate(request, operation: str):
    return {}


@api.get("/session", auth=django_auth)
def session(request):
    return {}


@api.get("/basic", auth=Basic())
def basic(request):
    return {}


@api.get("/optional", auth=[Bearer(), lambda request: AnonymousUser()])
def optional(request):
    return {}


@api.get("/principal", auth=Principal)
def principal(request):
    return {}


@api.get("/key", auth=Key())
def key(request):
    return {}


@api.get("/cookie", auth=Cookie())
def cookie(request):
    return {}


@api.get("/either-key", auth=[OtherKey(), Key()])
def either_key(request):
    return {}


@api.get("/named")
@ratelimit("named")
def named(request, size: int = 1):
    return {"size": size}


@api.get("/named-async", auth=AsyncBearer())
@ratelimit("named")
async def anamed(request, size: int = 1):
    return {"size": size}


class Order(Schema):
    size: int


@api.post("/orders")
@ratelimit("named")
def order(request, data: "Order"):
    return data


@api.get("/named-outside")
@decorate_view(ratelimit("named"))
def named_outside(request, size: int = 1):
    return {"size": size}


@ratelimit("named")
@api.get("/named-above")
@api.get("/named-above-too", url_name="too")
def named_above(request, size: int = 1):
    return {"size": size}


@ratelimit("named")
@api.get("/named-above-async", auth=AsyncBearer())
async def anamed_above(request, size: int = 1):
    return {"size": size}


shared = Router()


@shared.get("/size")
def size(request, size: int = 1):
    return {"size": size}


for mode in ("operation", "view", "free"):
    parent = Router()
    if mode != "free":
        parent.add_decorator(ratelimit("named"), mode=mode)
    parent.add_router("", shared)
    api.add_router(f"/{mode}", parent, url_name_prefix=mode)


@api.get("/charges")
def charges(request, size: int = 1):
    charge("named", request=request)
    return {"size": size}


@api.get("/charges-async", auth=AsyncBearer())
async def acharges(request, size: int = 1):
    await acharge("named", request=request)
    return {"size": size}


urlpatterns = [path("api/", api.urls), path("limits", limits_page)]
