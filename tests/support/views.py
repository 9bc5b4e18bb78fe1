"""Views of every kind, and the site's own functions. A view that names a policy names ``named``."""

import io
import json

from django.contrib.auth import authenticate, login
from django.contrib.auth.models import Group
from django.http import FileResponse, HttpResponse, JsonResponse, StreamingHttpResponse
from django.utils.decorators import method_decorator
from django.views import View
from django.views.generic import FormView
from rest_framework import viewsets
from rest_framework.authentication import TokenAuthentication
from rest_framework.decorators import action, api_view, throttle_classes
from rest_framework.parsers import BaseParser
from rest_framework.permissions import IsAdminUser, IsAuthenticated
from rest_framework.response import Response
from rest_framework.throttling import BaseThrottle
from rest_framework.views import APIView
from rest_framework_simplejwt.authentication import JWTAuthentication

from ratelimits import acharge, charge, ratelimit
from ratelimits.throttling import PolicyThrottle

HERE = __name__
RATELIMITS = {
    "KEYS": {"team": f"{HERE}.team", "broken": f"{HERE}.broken"},
    "COSTS": {"n": f"{HERE}.cost", "rows": f"{HERE}.rows", "broken": f"{HERE}.broken"},
}
ran = []


def team(request):
    return request.headers.get("X-Team")


def plan(request):
    return request.headers.get("X-Plan")


def cost(request):
    return json.loads(request.GET.get("n", "1"))


def rows(request):
    return len(request.data["rows"])


def broken(request):
    raise RuntimeError("The site's own fault.")


def plain(request, *args, **kwargs):
    ran.append(request.path)
    if "raise" in request.GET:
        raise RuntimeError("The view's own fault.")
    return HttpResponse("ok", status=int(request.GET.get("status", 200)))


async def plain_async(request):
    return plain(request)


def api(request):
    return Response("ok", plain(request).status_code)


class Plain(View):
    def get(self, request):
        return plain(request)

    post = get


class PlainAsync(View):
    async def get(self, request):
        return plain(request)


class Api(APIView):
    def get(self, request, *args, **kwargs):
        return api(request)

    def post(self, request, *args, **kwargs):
        return api(request)


class Unthrottled(Api):
    throttle_classes = []


class Private(Api):
    permission_classes = [IsAuthenticated]


class StaffOnly(Api):
    permission_classes = [IsAdminUser]


class Jwt(Private):
    authentication_classes = [JWTAuthentication, TokenAuthentication]


class LazyAuthentication(Api):
    def perform_authentication(self, request):
        pass


class Form(FormView):
    def post(self, request):
        return plain(request)


named = ratelimit("named")


@named
class DecoratedClass(Plain):
    pass


@named
class DecoratedAsyncClass(PlainAsync):
    pass


class OverridesDispatch(DecoratedClass):
    def dispatch(self, request):
        return super().dispatch(request)


@method_decorator(named, name="dispatch")
class MethodDecorated(Plain):
    pass


@method_decorator(named, name="dispatch")
class MethodDecoratedAsync(PlainAsync):
    pass


@method_decorator(named, name="get")
class MethodDecoratedAsyncHandler(PlainAsync):
    pass


class DecoratedHandler(Plain):
    @named
    def get(self, request):
        return plain(request)


class DecoratedAsyncHandler(View):
    @named
    async def get(self, request):
        return plain(request)


class Scoped(Api):
    throttle_scope = "named"


class ScopedList(Api):
    throttle_scope = ["named", "another-throttle's"]


class ScopeProperty(Api):
    @property
    def throttle_scope(self):
        return "named" if self.request.method == "GET" else "writes"


class PicksThrottles(Unthrottled):
    def get_throttles(self):
        self.throttle_scope = "named" if self.request.method == "GET" else "writes"
        return [PolicyThrottle()]


class ThrottlesProperty(Scoped):
    @property
    def throttle_classes(self):
        return [PolicyThrottle] if self.request.META["REQUEST_METHOD"] else []


class SkipsThrottles(Api):
    def get_throttles(self):
        return [] if "skip" in self.request.GET else super().get_throttles()


class OwnInitial(Private):
    throttle_scope = "named"

    def initial(self, request, *args, **kwargs):
        super().initial(request, *args, **kwargs)


@named
class DecoratedApi(Unthrottled):
    pass


@named
class DecoratedWithoutThrottles(Api):
    def get_throttles(self):
        return []


@named
class EveryEntryPoint(Scoped):
    @named
    def get(self, request):
        return api(request)


@method_decorator(named, name="dispatch")
class MethodDecoratedApi(Unthrottled):
    pass


class DecoratedApiHandler(Unthrottled):
    @named
    def get(self, request):
        return api(request)


@method_decorator(named, name="get")
class MethodDecoratedApiHandler(Unthrottled):
    pass


class Never(BaseThrottle):
    def allow_request(self, request, view):
        return False


@named
class OtherThrottle(Api):
    throttle_classes = [Never]


@named
@api_view()
@throttle_classes([])
def outside_api_view(request):
    return api(request)


@api_view()
@throttle_classes([])
@named
def inside_api_view(request):
    return api(request)


class Things(viewsets.ViewSet):
    throttle_scope = None

    def list(self, request, format=None):
        return api(request)

    def retrieve(self, request, pk, format=None):
        return api(request)

    @action(detail=False, throttle_scope="named")
    def scoped(self, request):
        return api(request)

    @action(detail=False, throttle_classes=[])
    @named
    def inside(self, request):
        return api(request)

    @named
    @action(detail=False, throttle_classes=[])
    def outside(self, request):
        return api(request)


@named
class DecoratedThings(viewsets.ViewSet):
    def list(self, request):
        return api(request)

    @action(detail=False, throttle_classes=[])
    def bare(self, request):
        return api(request)


class ByAction(viewsets.ViewSet):
    def get_throttles(self):
        self.throttle_scope = {"list": "named"}.get(self.action)
        return super().get_throttles()

    def list(self, request):
        return api(request)

    def retrieve(self, request, pk):
        return api(request)


def echo(request):
    if request.content_type == "application/json":
        return HttpResponse(request.body)
    return JsonResponse(request.POST.dict() | {name: file.read().decode() for name, file in request.FILES.items()})


class Lines(BaseParser):
    media_type = "text/plain"

    def parse(self, stream, media_type=None, parser_context=None):
        return dict(line.split(": ") for line in stream.read().decode().splitlines())


class Echo(APIView):
    parser_classes = [*APIView.parser_classes, Lines]

    def post(self, request):
        return Response(request.data.get("email") if hasattr(request.data, "get") else None)

    put = post


class ParsesFirst(Echo):
    def check_permissions(self, request):
        assert request.data


def sign_in(request):
    if user := authenticate(request, **request.POST.dict()):
        login(request, user)
    return HttpResponse("welcome" if user else "try again")


def stream(request):
    return StreamingHttpResponse(iter([b"a", b"b"]))


def file(request):
    return FileResponse(io.BytesIO(b"x" * 100_000))


def spends(request):
    Group.objects.create(name=f"written-{Group.objects.count()}")
    charge("inner", **({"request": request} if "request" in request.GET else {"key": 7}))
    return HttpResponse("ok")


async def spends_async(request):
    await acharge("inner", key=7)
    return HttpResponse("ok")


class Spends(APIView):
    def get(self, request):
        return spends(request)
