from django.conf.urls.i18n import i18n_patterns
from django.contrib import admin
from django.urls import include, path, re_path
from django.views.decorators.csrf import csrf_exempt
from rest_framework.authtoken.views import obtain_auth_token
from rest_framework.routers import DefaultRouter, SimpleRouter
from rest_framework.urlpatterns import format_suffix_patterns
from rest_framework_simplejwt.views import TokenObtainPairView

from ratelimits import ratelimit
from tests.support import views as v


def opaque(view):
    """A decorator that hides what is under it."""
    return lambda request: view(request)


DJANGO_VIEWS = {
    "function": v.named(v.plain),
    "twice": v.named(v.named(v.plain)),
    "hidden": opaque(v.named(v.plain)),
    "async-function": v.named(v.plain_async),
    "class": v.DecoratedClass.as_view(),
    "subclass": v.OverridesDispatch.as_view(),
    "as-view": v.named(v.Plain.as_view()),
    "async-class": v.DecoratedAsyncClass.as_view(),
    "async-as-view": v.named(v.PlainAsync.as_view()),
    "method-decorator": v.MethodDecorated.as_view(),
    "method-decorator-async": v.MethodDecoratedAsync.as_view(),
    "method-decorator-async-handler": v.MethodDecoratedAsyncHandler.as_view(),
    "handler": v.DecoratedHandler.as_view(),
    "async-handler": v.DecoratedAsyncHandler.as_view(),
}
API_VIEWS = {
    "scope": v.Scoped.as_view(),
    "scope-list": v.ScopedList.as_view(),
    "scope-property": v.ScopeProperty.as_view(),
    "get-throttles": v.PicksThrottles.as_view(),
    "throttles-property": v.ThrottlesProperty.as_view(),
    "api-class": v.DecoratedApi.as_view(),
    "api-as-view": v.named(v.Unthrottled.as_view()),
    "api-no-throttles": v.DecoratedWithoutThrottles.as_view(),
    "api-method-decorator": v.MethodDecoratedApi.as_view(),
    "api-handler": v.DecoratedApiHandler.as_view(),
    "api-method-decorator-handler": v.MethodDecoratedApiHandler.as_view(),
    "every-entry-point": v.EveryEntryPoint.as_view(),
    "outside-api-view": v.outside_api_view,
    "inside-api-view": v.inside_api_view,
    "viewset-as-view": v.named(v.Things.as_view({"get": "list"}, throttle_classes=[])),
}
router, simple = DefaultRouter(), SimpleRouter()
router.register("things", v.Things, "thing")
simple.register("decorated-things", v.DecoratedThings, "decorated")
simple.register("by-action", v.ByAction, "by-action")
ROUTED = ["things/scoped/", "things/inside/", "things/outside/", "decorated-things/", "decorated-things/bare/"]
API_PATHS = [f"/{name}" for name in (*API_VIEWS, *ROUTED, "by-action/")]
NAMING_PATHS = [*(f"/{name}" for name in DJANGO_VIEWS), *API_PATHS]

urlpatterns = [
    *(path(name, view) for name, view in (DJANGO_VIEWS | API_VIEWS).items()),
    path("plain", v.plain, name="plain"),
    path("alias", v.plain),
    path("async", v.plain_async),
    path("health", v.plain),
    path("stacked", ratelimit("second")(v.named(v.plain))),
    path("form", v.Form.as_view()),
    path("vps/<int:id>/console", v.plain),
    path("vps/<str:id>/reboot", v.plain),
    path("files/<path:rest>", v.plain),
    re_path(r"^years/([0-9]+)$", v.plain),
    re_path(r"^loose", v.plain),
    re_path(r"^optional/?$", v.plain),
    path("shop/", include(([path("cart", v.plain, name="cart")], "shop"), namespace="eu")),
    path("api", v.Api.as_view()),
    path("unthrottled", v.Unthrottled.as_view()),
    path("private", v.Private.as_view()),
    path("staff", v.StaffOnly.as_view()),
    path("jwt", v.Jwt.as_view()),
    path("lazy", v.LazyAuthentication.as_view()),
    path("own-initial", v.OwnInitial.as_view()),
    path("skips-throttles", v.SkipsThrottles.as_view()),
    path("other-throttle", v.OtherThrottle.as_view()),
    path("token", obtain_auth_token),
    path("jwt-pair", TokenObtainPairView.as_view()),
    path("sign-in", v.sign_in),
    path("echo", csrf_exempt(v.echo)),
    path("api-echo", v.Echo.as_view()),
    path("parses-first", v.ParsesFirst.as_view()),
    path("stream", v.stream),
    path("file", v.file),
    path("spends", v.spends),
    path("spends-decorated", v.named(v.spends)),
    path("spends-async", v.spends_async),
    path("spends-api", v.Spends.as_view()),
    path("spends-unthrottled", v.Spends.as_view(throttle_classes=[])),
    path("admin/", admin.site.urls),
    *router.urls,
    *simple.urls,
    *format_suffix_patterns([path("login/", v.Api.as_view())]),
    *i18n_patterns(path("welcome/", v.plain), path("orders/<int:id>/", v.plain)),
]
