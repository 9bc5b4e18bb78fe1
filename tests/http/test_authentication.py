"""Before authentication, after it, and on the way out."""

import pytest
from asgiref.sync import async_to_sync
from django.contrib.auth import authenticate
from django.http import HttpResponse
from django.test import Client

from ratelimits import charge, peek
from tests.helpers import make_policy, statuses
from tests.support.clients import left, token

pytestmark = pytest.mark.usefixtures("site")
WRONG = {"headers": {"Authorization": "Token wrong"}}


def answers_by_itself(get_response):
    return lambda request: HttpResponse("cached")


def tries_the_token(get_response):
    """As django-oauth-toolkit's middleware does. No backend knows this token."""

    def middleware(request):
        authenticate(request)
        return get_response(request)

    return middleware


def test_an_early_policy_counts_wrong_tokens_and_refuses_before_checking_one(client, alice, django_assert_num_queries):
    make_policy("p", "2/min", routes="/private", per="ip")
    right = token(alice)
    assert statuses(lambda: client.get("/private", **WRONG), 2) == [401, 401]
    with django_assert_num_queries(0):
        assert client.get("/private", **right).status_code == 429


def test_an_address_that_another_process_has_used_up_is_refused_and_loads_no_user(
    client, alice, django_assert_num_queries
):
    make_policy("address", "100/min", routes="/private", per="ip")
    make_policy("user", "100/min", routes="/private")
    right = token(alice)
    assert [client.get("/private", **sent).status_code for sent in (right, right, WRONG)] == [200, 200, 401]
    assert charge("address", key="127.0.0.1", cost=97).remaining == 0
    with django_assert_num_queries(0):
        assert client.get("/private", **right).status_code == 429
    assert peek("user", key=alice).remaining == 98


@pytest.mark.parametrize("path", ["/plain", "/api"])
@pytest.mark.parametrize("signed_in", [False, True])
def test_a_charge_before_authentication_stays_when_a_later_one_refuses(client, alice, path, signed_in):
    make_policy("early", "10/min", routes="/**", per="ip")
    make_policy("late", "1/min", routes="/**")
    if signed_in:
        client.force_login(alice)
    assert statuses(lambda: client.get(path), 3) == [200, 429, 429]
    assert peek("early", key="127.0.0.1").remaining == 7


@pytest.mark.usefixtures("with_or_without_middleware")
@pytest.mark.parametrize("path", ["/function", "/scope"])
def test_an_early_refusal_charges_no_late_policy(client, path):
    make_policy("early", "1/min", routes="/**", per="ip")
    make_policy("named", "10/min")
    assert statuses(lambda: client.get(path), 3) == [200, 429, 429]
    assert peek("named", key="127.0.0.1").remaining == 9


@pytest.mark.parametrize("protocol", ["wsgi", "asgi"])
@pytest.mark.parametrize(("path", "error"), [("/private", 401), ("/nowhere", 404), ("/api?format=xml", 404)])
def test_an_error_is_charged_on_the_way_out_and_then_becomes_the_refusal(client, async_client, path, error, protocol):
    make_policy("p", "2/min", routes="/**")
    get = client.get if protocol == "wsgi" else async_to_sync(async_client.get)
    responses = [get(path) for _ in range(3)]
    assert [(r.status_code, left(r)) for r in responses] == [(error, 1), (error, 0), (429, 0)]
    assert responses[2].json()["policy"] == "p"
    assert "WWW-Authenticate" not in responses[2]


def test_a_denied_request_is_charged_to_the_user_that_drf_found(client, alice, bob):
    make_policy("p", "1/min", routes="/**", per="user")
    assert [client.get("/staff", **token(user)).status_code for user in (alice, alice, bob)] == [403, 429, 403]
    assert left(client.get("/staff")) is None


@pytest.mark.parametrize("per", ["ip", "user"])
def test_a_csrf_failure_is_charged(alice, per):
    make_policy("p", "1/min", routes="POST view:plain", per=per)
    client = Client(enforce_csrf_checks=True)
    client.force_login(alice)
    assert statuses(lambda: client.post("/plain"), 2) == [403, 429]


def test_a_scope_counts_wrong_tokens_in_a_view_that_overrides_initial(client):
    make_policy("named", "2/min", per="ip")
    assert statuses(lambda: client.get("/own-initial", **WRONG), 3) == [401, 401, 429]


def test_a_view_that_picks_no_throttle_for_a_request_gives_it_no_free_ride(client, alice, bob):
    make_policy("p", "1/min", routes="/**")
    sent = [client.get("/skips-throttles?skip", **token(user)) for user in (alice, alice, bob)]
    assert [response.status_code for response in sent] == [200, 429, 200]


def test_a_decorator_alone_charges_what_drf_rejects(client, no_middleware):
    make_policy("named", "1/min")
    assert statuses(lambda: client.get("/api-class", **WRONG), 2) == [401, 429]


def test_a_response_from_middleware_further_in_is_charged(client, settings):
    settings.MIDDLEWARE = [*settings.MIDDLEWARE, f"{__name__}.answers_by_itself"]
    make_policy("p", "1/min", routes="/**")
    assert statuses(lambda: client.get("/plain"), 2) == [200, 429]


@pytest.mark.parametrize("method", ["get", "post"])
def test_a_token_that_middleware_further_in_rejects_is_a_bad_credential(client, settings, alice, method):
    settings.MIDDLEWARE = [*settings.MIDDLEWARE, f"{__name__}.tries_the_token"]
    make_policy("p", "2/min", routes="/**", per="ip", counts="bad_credentials")
    send, right = getattr(client, method), token(alice)
    assert statuses(lambda: send("/private", **right), 3) == [200] * 3
    assert statuses(lambda: send("/private", headers={"Authorization": "Bearer wrong"}), 3) == [401, 401, 429]


def test_a_drf_view_without_the_throttle_counts_its_token_users(client, alice, bob):
    make_policy("p", "1/min", routes="/**")
    assert [client.get("/unthrottled", **token(user)).status_code for user in (alice, bob, alice)] == [200, 200, 429]


def test_a_view_that_authenticates_lazily_still_rejects_a_wrong_token(client, caplog):
    make_policy("p", "1/min", routes="/**")
    assert statuses(lambda: client.get("/lazy", **WRONG), 2) == [401, 429]
    assert "cannot be loaded" not in caplog.text


def test_a_view_that_authenticates_lazily_counts_its_tokens(client, alice, bob):
    make_policy("p", "1/min", routes="/**", per="api_key")
    assert [client.get("/lazy", **token(user)).status_code for user in (alice, bob, alice)] == [200, 200, 429]


def test_counting_an_anonymous_visitor_leaves_the_page_cacheable(client):
    make_policy("p", "5/min", routes="/**")
    response = client.get("/plain")
    assert left(response) == 4
    assert "Vary" not in response


def test_an_address_policy_loads_no_user(client, alice, django_assert_num_queries):
    make_policy("p", "5/min", routes="/**", per="ip")
    client.force_login(alice)
    with django_assert_num_queries(0):
        assert left(client.get("/plain")) == 4
