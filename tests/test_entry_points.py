"""Middleware, throttle and decorator, alone and together, on every kind of view."""

import pytest
from asgiref.sync import async_to_sync, iscoroutinefunction
from django.contrib.auth.models import AnonymousUser
from django.core.exceptions import ImproperlyConfigured
from django.test import override_settings
from rest_framework.test import APIRequestFactory, force_authenticate

from ratelimits import peek, ratelimit
from ratelimits.signals import request_refused
from tests.helpers import make_policy, statuses
from tests.support import urls, views
from tests.support.clients import MIDDLEWARE, left, token

pytestmark = pytest.mark.usefixtures("site")
either_way = pytest.mark.usefixtures("with_or_without_middleware")


@either_way
@pytest.mark.parametrize("protocol", ["wsgi", "asgi"])
@pytest.mark.parametrize("path", urls.NAMING_PATHS)
def test_every_entry_point_charges_once_and_refuses_in_the_same_words(client, async_client, site, path, protocol):
    make_policy("named", "2/min", code="slow_down", message="Easy now.")
    make_policy("by-address", "10/min", routes="/**", per="ip")
    make_policy("by-user", "20/min", routes="/**")
    get = client.get if protocol == "wsgi" else async_to_sync(async_client.get)

    first, second, refused = get(path), get(path), get(path)

    assert [(r.status_code, left(r)) for r in (first, second, refused)] == [(200, 1), (200, 0), (429, 0)]
    assert len(site) == 2
    assert refused["Content-Type"] == "application/problem+json"
    assert (refused["X-RateLimit-Limit"], refused["Cache-Control"]) == ("2", "no-store")
    assert 1 <= int(refused["Retry-After"]) <= 60
    said = refused.json()
    assert (said["code"], said["policy"], said["detail"], said["instance"]) == ("slow_down", "named", "Easy now.", path)
    assert peek("by-address", key="127.0.0.1").remaining == 7
    if path not in ("/hidden", "/subclass"):  # The middleware cannot see these decorators, so it decides first.
        assert peek("by-user", key="127.0.0.1").remaining == 18


@either_way
@pytest.mark.parametrize("path", urls.API_PATHS)
def test_token_users_behind_one_address_have_a_budget_each(client, alice, bob, path):
    make_policy("named", "1/min")
    sent = [token(alice), token(alice), token(bob), {}]
    assert [client.get(path, **each).status_code for each in sent] == [200, 429, 200, 200]


@either_way
@pytest.mark.parametrize("path", ["/function", "/async-function", "/async-class", "/scope"])
def test_session_users_have_a_budget_each_under_asgi(async_client, alice, bob, path):
    make_policy("named", "1/min")
    get, seen = async_to_sync(async_client.get), []
    for user in (alice, alice, bob):
        async_client.force_login(user)
        seen.append(get(path).status_code)
    assert seen == [200, 429, 200]


@pytest.mark.parametrize("path", ["/plain", "/async", "/api", "/unthrottled"])
def test_the_middleware_alone_enforces_routes(client, path):
    make_policy("all", "1/min", routes="/**")
    assert statuses(lambda: client.get(path), 2) == [200, 429]


def test_without_the_middleware_only_views_with_an_entry_point_are_limited(client, no_middleware):
    make_policy("all", "1/min", routes="/**")
    assert statuses(lambda: client.get("/api"), 2) == [200, 429]
    assert statuses(lambda: client.get("/plain"), 2) == [200, 200]


@either_way
@pytest.mark.parametrize("path", ["/plain", "/api", "/scope"])
def test_nothing_is_limited_until_a_policy_exists(client, path):
    response = client.get(path)
    assert (response.status_code, left(response)) == (200, None)


@either_way
def test_stacked_decorators_are_all_or_nothing(client):
    make_policy("named", "1/min")
    make_policy("second", "5/min")
    assert statuses(lambda: client.get("/stacked"), 3) == [200, 429, 429]
    assert peek("second", key="127.0.0.1").remaining == 4


@either_way
@pytest.mark.parametrize("path", ["/handler", "/api-handler", "/scope-property", "/get-throttles"])
def test_a_policy_named_for_one_method_leaves_the_others(client, path):
    make_policy("named", "1/min")
    assert statuses(lambda: client.post(path), 2) == [200, 200]
    assert client.get(path).status_code == 200
    assert client.get(path).status_code == 429


@either_way
def test_a_policy_named_for_one_action_leaves_the_others(client):
    make_policy("named", "1/min")
    assert [left(client.get(path)) for path in ("/things/", "/things/1/", "/by-action/1/")] == [None] * 3


@either_way
def test_a_decorated_view_keeps_its_own_throttles(client):
    make_policy("named", "5/min")
    response = client.get("/other-throttle")
    assert (response.status_code, response.json()) == (429, {"detail": "Request was throttled."})


@either_way
def test_a_site_without_users_counts_by_address(client, settings):
    settings.MIDDLEWARE = [each for each in settings.MIDDLEWARE if each == MIDDLEWARE]
    make_policy("named", "1/min")
    assert statuses(lambda: client.get("/function"), 2) == [200, 429]


def test_the_middleware_listed_twice_charges_once(client, settings):
    settings.MIDDLEWARE = [*settings.MIDDLEWARE, MIDDLEWARE]
    make_policy("all", "5/min", routes="/**")
    assert [left(client.get(path)) for path in ("/plain", "/api", "/nowhere")] == [4, 3, 2]


@pytest.mark.parametrize("name", [*urls.DJANGO_VIEWS, *urls.API_VIEWS])
def test_one_request_from_a_factory_is_charged_each_time_that_it_is_sent(rf, name):
    make_policy("named", "2/min")
    view, request = (urls.DJANGO_VIEWS | urls.API_VIEWS)[name], rf.get("/anything")
    call = async_to_sync(view) if iscoroutinefunction(view) else view
    assert [(r.status_code, left(r)) for r in map(call, [request] * 3)] == [(200, 1), (200, 0), (429, 0)]


@pytest.mark.parametrize("name", urls.API_VIEWS)
def test_a_factory_request_is_counted_for_the_user_that_drf_finds(alice, bob, name):
    make_policy("named", "1/min")

    def send(user):
        request = APIRequestFactory().get("/anything")
        force_authenticate(request, user)
        return urls.API_VIEWS[name](request).status_code

    assert [send(alice), send(alice), send(bob)] == [200, 429, 200]


def test_a_factory_request_is_counted_for_the_user_that_it_is_given(rf, alice):
    make_policy("named", "1/min")

    def send(user):
        request = rf.get("/")
        request.user = user
        return urls.DJANGO_VIEWS["function"](request=request).status_code

    assert [send(alice), send(AnonymousUser()), send(alice)] == [200, 200, 429]


@either_way
@pytest.mark.parametrize("path", ["/function", "/async-class", "/api-class", "/inside-api-view", "/hidden"])
def test_a_missing_policy_is_never_unlimited(client, site, caplog, path):
    response = client.get(path)
    assert (response.status_code, response.json()["code"], site) == (503, "policy_missing", [])
    assert "Retry-After" not in response
    assert "'named' is missing" in caplog.text
    make_policy("named", "1/min")
    assert client.get(path).status_code == 200


@either_way
def test_a_policy_that_is_off_is_not_missing(client):
    make_policy("named", "1/min", mode="off")
    assert [(r.status_code, left(r)) for r in map(client.get, ["/function"] * 2)] == [(200, None)] * 2


@either_way
@pytest.mark.parametrize("path", ["/function", "/scope"])
def test_enabled_follows_override_settings(client, path):
    make_policy("named", "1/min")
    assert statuses(lambda: client.get(path), 2) == [200, 429]
    with override_settings(RATELIMITS={"ENABLED": False}):
        assert [(r.status_code, left(r)) for r in map(client.get, [path, "/stacked"])] == [(200, None)] * 2
    assert client.get(path).status_code == 429


@either_way
@pytest.mark.parametrize("path", ["/function", "/every-entry-point"])
def test_a_refusal_is_signalled_once(client, path):
    make_policy("named", "1/min")
    heard = []

    def listen(request, decision, **kwargs):
        heard.append((request.path, decision.refusal.policy))
        raise RuntimeError("A receiver's own fault.")

    request_refused.connect(listen)
    try:
        assert statuses(lambda: client.get(path), 2) == [200, 429]
    finally:
        request_refused.disconnect(listen)
    assert heard == [(path, "named")]


@pytest.mark.parametrize(
    ("policy", "default"), [(views.plain, None), ("two words", None), ("a", "5/fortnight"), ("a", "unlimited")]
)
def test_a_decorator_that_is_written_wrongly_fails_at_import(policy, default):
    with pytest.raises(ImproperlyConfigured, match="@ratelimit"):
        ratelimit(policy, default=default)


def test_the_decorator_says_that_it_is_only_for_views():
    with pytest.raises(TypeError, match=r"use charge\(\)"):
        views.named(lambda number: number)(7)
