"""What callers see of their own budgets: ``usage``, the view ``my_usage`` and the tag ``usage_bars``."""

from datetime import UTC, datetime

import pytest
from asgiref.sync import async_to_sync
from django.contrib.auth.models import AnonymousUser
from django.core.exceptions import ImproperlyConfigured
from django.template import Context, RequestContext, Template
from django.test import RequestFactory
from django.urls import path
from ninja import NinjaAPI
from rest_framework.authentication import TokenAuthentication
from rest_framework.permissions import IsAdminUser
from rest_framework.views import APIView

from ratelimits import Plan, PolicyMissing, ausage, charge, usage
from ratelimits.models import Override
from ratelimits.views import my_usage, ninja_usage
from tests.helpers import make_policy, statuses
from tests.support import billing, ninja_site, urls
from tests.support.clients import T0, token, wrong_token
from tests.support.commands import run

api = NinjaAPI(auth=ninja_site.Bearer(), urls_namespace="usage")
api.get("/usage")(ninja_usage)
urlpatterns = [path("usage", my_usage), path("ninja/", api.urls), *urls.urlpatterns]


@pytest.fixture(autouse=True)
def _site(site, settings, clock):
    settings.ROOT_URLCONF = __name__


def request_of(user=None, **headers):
    request = RequestFactory().get("/", headers=headers)
    request.user = user or AnonymousUser()
    return request


def used(response):
    return {each["policy"]: each["used"] for each in response.json()["budgets"]}


@pytest.mark.usefixtures("with_or_without_middleware")
def test_session_and_token_users_see_the_same(client, async_client, alice, bob):
    make_policy("tokens", "1000/day", "50/month", per="user")
    charge("tokens", key=alice, cost=30)
    charge("tokens", key=bob, cost=7)
    february = int(datetime(2030, 2, 1, tzinfo=UTC).timestamp())
    budgets = [
        {"policy": "tokens", "rate": "1000/day", "limit": 1000, "used": 30, "remaining": 970, "reset": T0 + 86_400},
        {"policy": "tokens", "rate": "50/month calendar", "limit": 50, "used": 30, "remaining": 20, "reset": february},
    ]
    response = client.get("/usage", **token(alice))
    assert response.json() == {"budgets": budgets}
    assert "no-store" in response["Cache-Control"]
    async_client.force_login(alice)
    assert async_to_sync(async_client.get)("/usage").json() == {"budgets": budgets}
    assert client.get("/usage").json() == {"budgets": []}


def test_the_view_needs_nothing_of_the_sites_defaults(client, alice, monkeypatch):
    monkeypatch.setattr(APIView, "authentication_classes", [TokenAuthentication])
    monkeypatch.setattr(APIView, "permission_classes", [IsAdminUser])
    make_policy("p", "5/min", per="user")
    assert client.get("/usage", **wrong_token()).status_code == 401
    client.force_login(alice)
    assert used(client.get("/usage", headers={"Accept": "text/html,*/*;q=0.8"})) == {"p": 0}
    assert client.post("/usage").status_code == 405


def test_untouched_budgets_have_the_plans_limit_and_billing_day(configure, monkeypatch):
    configure(PLANS=billing.PLANS)
    monkeypatch.setitem(billing.subscriptions, "acme", Plan("pro", datetime(2029, 5, 9, 8, tzinfo=UTC)))
    make_policy("p", "5/month", per="team", tiers={"pro": ["90/month", "9/min bucket burst 3", "2 at once"]})
    found = async_to_sync(ausage)(request=request_of(X_Team="acme"))
    assert [(each.limit, each.used, each.remaining, each.reset_at) for each in found] == [
        (2, 0, 2, None),
        (3, 0, 3, None),
        (90, 0, 90, datetime(2030, 1, 9, 8, tzinfo=UTC)),
    ]


@pytest.mark.parametrize(
    "fields",
    [
        {"mode": "shadow"},
        {"mode": "off"},
        {"show_in_headers": False},
        {"per": []},
        {"per": "query:email"},
        {"per": "header:X-Team"},
        {"per": ["user", "route"]},
        {"per": "team"},
        {"per": "broken"},
        {"per": "api_key"},
        {"who": "anonymous"},
        {"who": "api_key", "per": "ip"},
    ],
    ids=str,
)
def test_what_is_hidden_shared_or_anothers_is_not_shown(client, alice, fields, caplog):
    make_policy("own", "5/min")
    make_policy("other", "5/min", **fields)
    client.force_login(alice)
    assert used(client.get("/usage?email=bob@example.com")) == {"own": 0}
    assert not caplog.records


def test_a_signed_in_user_sees_what_the_users_api_keys_have_spent(client, alice):
    make_policy("api", "5/min", routes="/api", per="user", who="api_key")
    client.get("/api", **token(alice))
    assert [each.used for each in usage(request=request_of(alice))] == [1]


def test_a_policy_is_left_out_if_another_replaces_it_everywhere(alice):
    make_policy("members", "50/min", routes="/api/**", who="signed_in")
    make_policy("guests", "5/min", routes="/api/**", replaced_by=["members"])
    make_policy("site", "500/min", routes="/**", replaced_by=["members"])
    assert [each.policy for each in usage(request=request_of(alice))] == ["members", "site"]
    assert [each.policy for each in usage(request=request_of())] == ["guests", "site"]


def test_overrides_apply_and_policies_can_be_named(alice):
    for name, fields in {"a": {"action": "exempt"}, "b": {"action": "block"}, "c": {"action": "rate"}}.items():
        rate = "9/min" if name == "c" else ""
        Override.objects.create(subject="user:alice", policy=make_policy(name, "5/min"), rate=rate, **fields)
    make_policy("d", "5/min")
    assert [(each.policy, each.limit) for each in usage(request=request_of(alice))] == [("c", 9), ("d", 5)]
    assert [each.policy for each in usage("d", request=request_of(alice))] == ["d"]
    with pytest.raises(PolicyMissing):
        usage("e", request=request_of(alice))


@pytest.mark.parametrize("fields", [{}, {"per": "ip"}, {"counts": "successes"}, {"count_refused": True}], ids=str)
def test_looking_spends_nothing_and_works_when_the_budget_is_spent(client, alice, fields):
    make_policy("p", "2/min", routes="/**", **fields)
    client.force_login(alice)
    for spent in (0, 1, 2):
        assert [used(client.get("/usage")) for _ in range(3)] == [{"p": spent}] * 3
        client.get("/api")
    assert "Looking at one's usage spends none" in run("explain", "GET", "/usage", "alice")


@pytest.mark.parametrize("counts", ["failures", "bad_credentials"])
def test_looking_is_no_failure(client, alice, counts):
    make_policy("p", "2/min", routes="/**", per="ip", counts=counts)
    assert used(client.get("/usage")) == used(client.get("/usage", **token(alice))) == {"p": 0}


@pytest.mark.parametrize("fields", [{"routes": "/**", "show_in_headers": False}, {"routes": ["/**", "/usage"]}])
def test_a_hidden_policy_or_one_that_names_the_view_limits_it(client, fields):
    make_policy("p", "2/min", **fields)
    assert statuses(lambda: client.get("/usage"), 3) == [200, 200, 429]


@pytest.mark.parametrize("counts", ["requests", "failures", "bad_credentials"])
def test_the_view_is_no_place_to_guess_tokens(client, alice, counts):
    make_policy("p", "2/min", routes="/**", per="ip", counts=counts)
    assert statuses(lambda: client.get("/usage", **token(alice)), 3) == [200] * 3
    assert statuses(lambda: client.get("/usage", **wrong_token()), 3) == [401, 401, 429]
    assert client.get("/usage", **token(alice)).status_code == 429


@pytest.mark.parametrize("is_async", [False, True])
def test_ninjas_token_users_see_the_same_and_spend_nothing(client, async_client, alice, is_async):
    make_policy("p", "2/min", routes="/**")
    make_policy("errors", "2/min", routes="/**", counts="failures")
    charge("p", key=alice, cost=2)
    get = async_to_sync(async_client.get) if is_async else client.get
    response = get("/ninja/usage", headers={"Authorization": "Bearer alice"})
    assert response.json() == client.get("/usage", **token(alice)).json()
    assert (used(response), "no-store" in response["Cache-Control"]) == ({"errors": 0, "p": 2}, True)


def test_ninjas_operation_is_no_place_to_guess_tokens(client, alice):
    make_policy("p", "2/min", routes="/**", per="ip")
    sent = [client.get("/ninja/usage", headers={"Authorization": f"Bearer {name}"}) for name in ("a", "b", "alice")]
    assert [response.status_code for response in sent] == [401, 401, 429]


def test_more_may_be_used_than_the_limit_allows(alice):
    make_policy("p", "100/day")
    charge("p", key=alice, cost=80)
    make_policy("p", "50/day")
    assert [(each.limit, each.used, each.remaining) for each in usage(request=request_of(alice))] == [(50, 80, 0)]


def test_many_budgets_are_all_shown():
    for number in range(6):
        make_policy(f"p{number}", *(f"5/{seconds}s" for seconds in range(1, 21)))
    assert len(usage(request=request_of())) == 120


def test_with_limits_turned_off_there_are_no_budgets(client, configure):
    make_policy("p", "5/min")
    configure(ENABLED=False)
    assert client.get("/usage").json() == {"budgets": []}


def test_while_the_store_is_unavailable_only_what_still_counts_is_shown(client, count_in, redis_server):
    for on_outage in ("local", "allow", "refuse"):
        make_policy(on_outage, "5/min", routes="/**", on_outage=on_outage)
    count_in(redis_server)
    redis_server.stop()
    assert used(client.get("/usage")) == {"local": 0}


def test_the_tag_draws_a_bar_for_each_budget(alice, settings):
    settings.TIME_ZONE, settings.USE_THOUSAND_SEPARATOR = "Asia/Tokyo", True
    make_policy("tokens", "5000/day", per="user", description="<b>Tokens</b>")
    make_policy("other", "5/min")
    charge("tokens", key=alice, cost=1200)
    page = Template('{% load ratelimits %}{% usage_bars "tokens" %}').render(RequestContext(request_of(alice)))
    assert page.count("<meter") == 1 and '<meter max="5000" value="1200" low="3500"' in page
    assert "&lt;b&gt;Tokens" in page and "1,200 of 5,000 used, 3,800 left." in page
    assert "Resets Jan. 2, 2030, 9 p.m. (JST)." in page
    everything = Template("{% load ratelimits %}{% usage_bars %}")
    assert everything.render(Context({"request": request_of(alice)})).count("<meter") == 2
    with pytest.raises(ImproperlyConfigured, match="needs the request"):
        everything.render(Context())
