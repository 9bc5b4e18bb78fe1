import tomllib
from datetime import timedelta

import pytest
from django.contrib import admin
from django.contrib.auth import views as auth_views
from django.http import HttpResponse
from django.urls import include, path, re_path
from ninja import NinjaAPI
from ninja.security import django_auth
from rest_framework.authentication import SessionAuthentication, TokenAuthentication
from rest_framework.authtoken.views import obtain_auth_token
from rest_framework.decorators import action
from rest_framework.response import Response
from rest_framework.routers import DefaultRouter
from rest_framework.throttling import AnonRateThrottle, ScopedRateThrottle, UserRateThrottle
from rest_framework.viewsets import ViewSet
from rest_framework_simplejwt.views import TokenObtainPairView, TokenRefreshView

from ratelimits.throttling import PolicyThrottle
from tests.helpers import statuses
from tests.sites import Site
from tests.support.clients import wrong_token
from tests.support.commands import command, import_policies
from tests.support.manual import block
from tests.support.ninja_site import Bearer
from tests.support.urlconfs import api, urlconf

pytestmark = pytest.mark.django_db
STOCK = [AnonRateThrottle, UserRateThrottle, ScopedRateThrottle]
OURS = {"site-wide", "sign-in", "bad-credentials"}


def page(request, **kwargs):
    return HttpResponse()


class Starter:
    """What `init` prints for these URLs. It is imported too, so every test shows that it can be."""

    def __init__(self, settings, *patterns):
        settings.ROOT_URLCONF = urlconf(path("", page), *patterns)
        self.text = command("init")
        import_policies(self.text)
        self.file = tomllib.loads(self.text)
        self.policies = self.file["policies"]
        self.carried = {name: fields for name, fields in self.policies.items() if name not in OURS}
        self.notes = " ".join(" ".join(line[1:] for line in self.text.splitlines() if line[:1] == "#").split())
        self.left = self.notes.partition("Not carried over:")[2]


@pytest.mark.parametrize("classes", [STOCK, [PolicyThrottle]], ids=["before the swap", "after the swap"])
def test_the_three_kinds_of_rate_keep_their_meaning_and_stay_on_the_api(settings, drf, classes):
    drf(classes, {"anon": "100/day", "user": "1000/day", "uploads": "20/hour"})
    starter = Starter(settings, path("api/a/", api()), path("api/b/", api(throttle_scope="uploads")))
    assert starter.carried == {
        "uploads": {"limits": ["20/hour"]},
        "anon": {"routes": ["/api/**"], "who": "anonymous", "limits": ["100/day"]},
        "user": {"routes": ["/api/**"], "limits": ["1000/day"]},
    }
    assert ("assumes that it replaced" in starter.notes) == (classes != STOCK)
    assert not starter.left


def test_the_example_in_the_manual_is_what_init_prints(settings, drf):
    before = {}
    exec(block("docs/moving.md", "python", "DEFAULT_THROTTLE_RATES"), before)
    drf(STOCK, before["REST_FRAMEWORK"]["DEFAULT_THROTTLE_RATES"])
    starter = Starter(settings, path("api/a/", api()), path("api/b/", api(throttle_scope="uploads")))
    assert starter.carried == tomllib.loads(block("docs/moving.md", "toml", "policies.anon"))["policies"]


@pytest.mark.parametrize("classes", [[], [AnonRateThrottle], [AnonRateThrottle, PolicyThrottle]])
def test_a_rate_that_no_class_uses_is_listed_and_not_enforced(settings, drf, classes):
    drf(classes, {"anon": "1/min", "user": "2/min"})
    starter = Starter(settings, path("api/", api()))
    assert set(starter.carried) == ({"anon"} if classes else set())
    assert "'user' = '2/min': no throttle class" in starter.left


def test_a_rate_that_a_custom_class_may_read_is_not_called_unused(settings, drf):
    class ByPlan(UserRateThrottle):
        def allow_request(self, request, view):
            self.rate = self.THROTTLE_RATES["gold"]
            return super().allow_request(request, view)

    class ByTeam(ScopedRateThrottle):
        def get_cache_key(self, request, view):
            return "team"

    drf([ByPlan, ByTeam], {"gold": "9/min", "uploads": "2/min"})
    starter = Starter(settings, path("api/", api(throttle_scope="uploads")))
    assert "'gold' = '9/min': your own" in starter.left
    assert "'uploads'" not in starter.left
    assert "W005" not in command("check")


@pytest.mark.parametrize(("scope", "rates"), [("free", {"free": None}), ("dj_rest_auth", {})])
def test_a_scope_that_is_meant_to_have_no_limit_passes_the_check(settings, drf, scope, rates):
    drf([PolicyThrottle], rates)
    assert not Starter(settings, path("api/", api(throttle_scope=scope))).carried
    assert command("check", "--strict") == "No problems found.\n"


@pytest.mark.parametrize("classes", [STOCK, [PolicyThrottle]], ids=["before the swap", "after the swap"])
@pytest.mark.parametrize("scope", ["dj_rest_auth", "export"])
def test_a_scope_without_a_rate_is_not_reported_as_a_lost_rate(settings, drf, classes, scope):
    drf(classes, {"anon": "1/min", "user": "2/min"})
    assert not Starter(settings, path("api/", api(throttle_scope=scope))).left


def test_wrong_tokens_are_limited_on_a_view_that_picks_its_authenticators(settings, client):
    session = {"authentication_classes": [SessionAuthentication]}
    picking = api(**session, get_authenticators=lambda self: [TokenAuthentication()])
    Starter(settings, path("tokens/", picking), path("session/", api(**session)))
    assert statuses(lambda: client.get("/tokens/", **wrong_token()), 31) == [401] * 30 + [429]
    assert client.get("/session/").status_code == 200


def test_wrong_tokens_are_limited_on_ninja_operations_that_take_them(settings, drf, client):
    drf([UserRateThrottle], {"user": "99/min"})
    ninja = NinjaAPI(auth=Bearer(), urls_namespace="shop")
    for name, options in {"orders": {}, "open": {"auth": None}, "session": {"auth": django_auth}}.items():
        ninja.get(f"/{name}", url_name=name, **options)(lambda request: {})
    starter = Starter(settings, path("api/shop/", ninja.urls), path("api/items/", api(authentication_classes=[])))
    assert starter.policies["bad-credentials"]["routes"] == ["/api/**"]
    assert starter.carried["user"]["routes"] == ["/api/items/**"]

    def guess(name):
        return client.get(f"/api/shop/{name}", **wrong_token("Bearer")).status_code

    assert [guess("orders") for _ in range(31)] == [401] * 30 + [429]
    assert (guess("open"), guess("session")) == (200, 401)


def test_views_with_their_own_classes(settings, drf):
    drf([UserRateThrottle], {"anon": "1/min", "user": "2/min", "idle": "3/min"})
    starter = Starter(
        settings,
        path("api/usual/", api()),
        path("api/free/<int:pk>/", api(throttle_classes=[])),
        path("api/anon/", api(throttle_classes=[AnonRateThrottle]), name="anon"),
        path("api/on/", api(throttle_classes=[ScopedRateThrottle], throttle_scope="idle")),
        path("api/off/", api(throttle_scope="idle")),
    )
    assert starter.carried["user"]["exclude"] == ["/api/free/{pk}", "view:anon", "/api/on"]
    assert starter.carried["anon"]["routes"] == ["view:anon"]
    assert starter.carried["idle"] == {"exclude": ["/api/off"], "limits": ["3/min"]}
    assert "counted as anonymous: /api/anon, /api/on." in starter.notes


def test_after_the_swap_a_rate_that_one_view_explains_is_kept_to_that_view(settings, drf):
    drf([PolicyThrottle], {"anon": "1/min"})
    starter = Starter(settings, path("api/a", api()), path("api/b", api(throttle_classes=[AnonRateThrottle])))
    assert starter.carried["anon"]["routes"] == ["/api/b"]
    assert "widen its routes" in starter.notes


def test_after_the_swap_the_rate_of_a_class_that_is_gone_is_pointed_out(settings, drf):
    drf([PolicyThrottle], {"burst": "60/min"})
    starter = Starter(settings, path("api/", api()))
    assert starter.carried == {"burst": {"limits": ["60/min"]}}
    assert "No view was found with the scope 'burst'" in starter.notes


def test_an_action_of_a_viewset_has_its_own_classes(settings, drf):
    class Things(ViewSet):
        def retrieve(self, request, pk):
            return Response({})

        @action(detail=False, throttle_classes=[AnonRateThrottle])
        def search(self, request):
            return Response({})

    drf([], {"anon": "1/min"})
    router = DefaultRouter()
    router.register("things", Things, "thing")
    assert Starter(settings, path("api/", include(router.urls))).carried["anon"]["routes"] == ["view:thing-search"]


def test_plain_views_among_the_api_are_left_out(settings, drf, client):
    drf([PolicyThrottle], {"user": "1/min"})
    Starter(settings, path("a/page", page), path("a/<int:pk>.csv", api()), path("a/files/<path:rest>", api()))
    assert [client.get(url).status_code for url in ("/a/files/x/y", "/a/7.csv", "/a/page")] == [200, 429, 200]


def test_a_url_that_no_route_can_name_is_listed(settings, drf):
    drf([UserRateThrottle], {"user": "1/min"})
    assert "the policy user is wrong for them" in Starter(settings, re_path("^(?:x|y)$", api())).left


def test_subclasses(settings, drf):
    class Burst(UserRateThrottle):
        scope = "burst"

    class Daily(UserRateThrottle):
        rate = "5/day"

    class Minutes(AnonRateThrottle):
        scope, rate = "minutes", "3/10m"

        def parse_rate(self, rate):
            return 3, 600

    class Plans(ScopedRateThrottle):
        scope_attr = "plan"

    class ByTeam(UserRateThrottle):
        scope = "team"

        def get_cache_key(self, request, view):
            return "team"

    rates = {"burst": "60/min", "user": "9/min", "team": "7/min", "gold": "4/s"}
    drf([Burst, UserRateThrottle, Daily, Minutes, Plans, ByTeam], rates)
    starter = Starter(settings, path("api/a", api()), path("api/b", api(plan="gold")))
    assert {name: fields["limits"] for name, fields in starter.carried.items()} == {
        "burst": ["60/min"],
        "user": ["9/min"],
        "user-2": ["5/day"],
        "minutes": ["3/600s"],
        "gold": ["4/s"],
    }
    assert starter.carried["gold"]["routes"] == ["/api/b"]
    assert "ByTeam has logic of its own" in starter.left


@pytest.mark.parametrize(
    ("written", "read"),
    [("5/month", "5/min"), ("5/second", "5/s"), (" 5/hourly", "5/hour"), ("1_000/d", "1000/day")],
)
def test_only_the_first_letter_of_a_period_counts(settings, drf, written, read):
    drf([UserRateThrottle], {"user": written})
    assert Starter(settings, path("api/", api())).carried["user"]["limits"] == [read]


@pytest.mark.parametrize("rate", [None, "0/min", "5/week", "5/5m", "5/Min", "5", 5, "1/x\n[lockout]"])
def test_a_rate_that_cannot_be_carried_is_listed(settings, drf, rate):
    drf([UserRateThrottle, ScopedRateThrottle], {"user": rate, "up": rate})
    starter = Starter(settings, path("api/", api(throttle_scope="up")))
    assert set(starter.file) == {"policies"}
    assert not starter.carried
    assert "The rate 'user'" in starter.left
    assert "The rate 'up'" in starter.left


def test_scopes_whose_names_are_odd_or_taken(settings, drf, client):
    scopes = ["two words", "Up", "up", "site-wide", "é\n]", "a.b"]
    drf([PolicyThrottle], dict.fromkeys(scopes, "1/min"))
    Starter(settings, *(path(f"api/{n}", api(throttle_scope=scope)) for n, scope in enumerate(scopes)))
    for number in range(len(scopes)):
        assert [client.get(f"/api/{number}").status_code for _ in range(2)] == [200, 429]


def test_a_scope_chosen_at_run_time_is_carried_by_name(settings, drf, client):
    def get_throttles(self):
        self.throttle_scope = "writes" if self.request.method == "POST" else None
        return [cls() for cls in self.throttle_classes]

    drf([PolicyThrottle], {"writes": "1/min"})
    assert "run time" in Starter(settings, path("api/", api(get_throttles=get_throttles))).left
    assert statuses(lambda: client.post("/api/"), 2) + statuses(lambda: client.get("/api/"), 1) == [200, 429, 200]


def test_the_wide_budget_does_not_undercut_a_carried_rate(settings, drf, client):
    drf([PolicyThrottle], {"user": "50000/day"})
    Starter(settings, path("api/", api()))
    assert [client.get(url)["X-RateLimit-Limit"] for url in ("/api/", "/")] == ["50000", "1200"]


def test_sign_in_and_reset_views_are_found(settings):
    class OwnLogin(auth_views.LoginView):
        pass

    starter = Starter(
        settings,
        path("manage/", admin.site.urls),
        path("accounts/", include("django.contrib.auth.urls")),
        path("own-login/", OwnLogin.as_view()),
        path("sign-in/", page),
        path("api/key", obtain_auth_token),
        path("api/jwt", TokenObtainPairView.as_view()),
        path("api/jwt/refresh", TokenRefreshView.as_view()),
        path("widget/", api(authentication_classes=[SessionAuthentication])),
    )
    logins = ["view:admin:login", "view:login", "/own-login", "/sign-in"]
    others = ["view:password_reset", "view:password_reset_confirm", "/api/key", "/api/jwt"]
    assert set(starter.policies["sign-in"]["routes"]) == {f"POST {route}" for route in logins + others}
    assert set(starter.policies["bad-credentials"]["routes"]) == {*logins, "/api/**"}


def test_guessing_is_stopped(settings, client):
    Starter(settings, path("api/key", obtain_auth_token), path("api/data", api()))
    assert statuses(lambda: client.post("/api/key"), 21) == [400] * 20 + [429]
    assert statuses(lambda: client.get("/api/data", **wrong_token()), 31) == [401] * 30 + [429]
    assert client.get("/api/data", REMOTE_ADDR="203.0.113.9").status_code == 200


@pytest.mark.live
def test_installed_allauth_axes_and_ratelimit_are_read_before_any_migration(tmp_path, settings):
    (tmp_path / "own_urls.py").write_text(
        f"{block('docs/moving.md', 'python', 'django_ratelimit')}from django.urls import include, path\n"
        "urlpatterns = [path('a/', include('allauth.urls')), path('h/', include('allauth.headless.urls'))]"
    )
    site = Site(
        tmp_path,
        ROOT_URLCONF="own_urls",
        INSTALLED_APPS=[*settings.INSTALLED_APPS, "allauth", "allauth.account", "allauth.headless", "axes"],
        MIDDLEWARE=[*settings.MIDDLEWARE, "allauth.account.middleware.AccountMiddleware"],
        AXES_COOLOFF_TIME=2,
        AXES_LOCK_OUT_BY_COMBINATION_USER_AND_IP=True,
    )
    text = site.manage("ratelimits", "init", "--no-color").stdout
    import_policies(text)
    assert "django-ratelimit's decorators" in text
    assert "trust_devices" in text
    names = ["account_login", "account_reset_password", "account_reset_password_from_key"]
    names += ["headless:app:account:login", "headless:browser:account:request_password_reset"]
    assert {f"POST view:{name}" for name in names} < set(tomllib.loads(text)["policies"]["sign-in"]["routes"])
    assert tomllib.loads(text)["lockout"] == {"max_failed_attempts": 3, "minutes": 120}


AUTH_URLS = """
from django.urls import include, path
urlpatterns = [
    path("accounts/", include("allauth.urls")),
    path("h/", include("allauth.headless.urls")),
    path("api/auth/", include("dj_rest_auth.urls")),
    path("api/auth/registration/", include("dj_rest_auth.registration.urls")),
    path("o/", include("oauth2_provider.urls")),
]
"""


@pytest.mark.live
@pytest.mark.parametrize("rates", [{}, {"dj_rest_auth": "100/min"}], ids=["no rate", "a rate"])
def test_init_import_and_check_pass_with_allauth_dj_rest_auth_and_oauth_toolkit(tmp_path, settings, rates):
    (tmp_path / "own_urls.py").write_text(AUTH_URLS)
    allauth = ["allauth", *(f"allauth.{app}" for app in ("account", "socialaccount", "mfa", "headless"))]
    site = Site(
        tmp_path,
        ROOT_URLCONF="own_urls",
        INSTALLED_APPS=[*settings.INSTALLED_APPS, *allauth, "dj_rest_auth", "oauth2_provider"],
        MIDDLEWARE=[*settings.MIDDLEWARE, "allauth.account.middleware.AccountMiddleware"],
        REST_FRAMEWORK=settings.REST_FRAMEWORK | {"DEFAULT_THROTTLE_RATES": rates},
    )
    report, statuses = site.set_up("""
        from pathlib import Path
        from django.test import Client
        from tests.support.commands import command, import_policies

        Path("limits.toml").write_text(text := command("init"))
        import_policies(text)
        print(command("check"), end="=")
        print(*[Client().post("/api/auth/password/reset/confirm/").status_code for _ in range(21)][-2:])
    """).rsplit("=", 1)
    assert "W005" not in report
    assert statuses == "400 429"
    policies = tomllib.loads((tmp_path / "limits.toml").read_text())["policies"]
    assert set(policies) == OURS | set(rates)
    assert "Not carried over" not in (tmp_path / "limits.toml").read_text()
    found = {route.removeprefix("POST view:") for route in policies["sign-in"]["routes"]}
    assert found > {
        *("account_signup", "socialaccount_signup", "mfa_authenticate", "mfa_reauthenticate"),
        *("headless:app:account:signup", "headless:app:mfa:authenticate", "oauth2_provider:token"),
        *("rest_login", "rest_register", "rest_password_reset", "rest_password_reset_confirm"),
    }
    assert not found & {"rest_user_details", "rest_logout", "oauth2_provider:register", "oauth2_provider:introspect"}


@pytest.mark.parametrize(
    ("axes", "rule", "left"),
    [
        ({"FAILURE_LIMIT": 7, "COOLOFF_TIME": 1}, (7, 60), "locks addresses"),
        ({"COOLOFF_TIME": 0.1}, (3, 6), ""),
        ({"COOLOFF_TIME": timedelta(seconds=90)}, (3, 2), ""),
        ({"FAILURE_LIMIT": 4}, (4, 1440), "Locks with no end"),
        ({"FAILURE_LIMIT": 500, "COOLOFF_TIME": 48}, (100, 1440), "minutes would be 2880"),
        ({"FAILURE_LIMIT": "app.limit", "COOLOFF_TIME": 1}, (None, 60), "AXES_FAILURE_LIMIT is not a plain number"),
        ({"COOLOFF_TIME": lambda request: None}, (3, None), "AXES_COOLOFF_TIME is not a plain number"),
        ({"COOLOFF_TIME": 1, "IP_WHITELIST": ["10.0.0.1"]}, (3, 60), "AXES_IP_WHITELIST"),
        ({"LOCKOUT_PARAMETERS": [["username", "ip_address"]]}, (3, 1440), "trust_devices = true"),
        ({"LOCKOUT_PARAMETERS": ["ip_address", ("user_agent", "username")]}, (3, 1440), "trust_devices = true"),
        ({"LOCK_OUT_BY_COMBINATION_USER_AND_IP": True}, (3, 1440), "trust_devices = true"),
        ({"LOCKOUT_PARAMETERS": "app.parameters"}, (3, 1440), "is a function"),
        ({"ENABLED": False}, (None, None), "AXES_ENABLED is off"),
        ({}, (None, None), ""),
    ],
)
def test_axes(settings, axes, rule, left):
    for name, value in axes.items():
        setattr(settings, f"AXES_{name}", value)
    starter = Starter(settings)
    assert tuple(map(starter.file.get("lockout", {}).get, ("max_failed_attempts", "minutes"))) == rule
    assert left in starter.left
    assert ("trust_devices" in starter.left) == ("LOCK" in "".join(axes))


@pytest.mark.parametrize(
    ("theirs", "ours", "count", "says"),
    [
        (None, None, 0, "in place of the 0"),
        (None, 0, 0, "is in effect"),
        (2, None, 2, "as NUM_PROXIES says"),
        (2, 1, 1, "though NUM_PROXIES is 2"),
    ],
)
def test_the_proxy_setting_is_spelled_out(settings, drf, theirs, ours, count, says):
    drf([], {}, NUM_PROXIES=theirs)
    settings.RATELIMITS = {} if ours is None else {"TRUSTED_PROXY_COUNT": ours}
    notes = Starter(settings).notes
    assert f'RATELIMITS = {{"TRUSTED_PROXY_COUNT": {count}}}' in notes
    assert says in notes


def test_without_the_middleware_the_file_still_imports(settings):
    settings.MIDDLEWARE = settings.MIDDLEWARE[:-1]
    settings.AXES_FAILURE_LIMIT = 4
    starter = Starter(settings, path("api/key", obtain_auth_token))
    assert set(starter.policies) == {"site-wide", "sign-in"}
    assert "lockout" not in starter.file
    assert "Add ratelimits.middleware.RateLimitMiddleware" in starter.notes
