"""What a request is charged: windows, costs, refusals that count, outcomes, shadows and slots."""

import pytest
from asgiref.sync import async_to_sync
from django.contrib.auth.signals import user_logged_in
from rest_framework.authtoken.models import Token

from ratelimits import peek, reset
from tests.helpers import make_policy, statuses
from tests.support import views
from tests.support.clients import T0, left, token, wrong_token

pytestmark = pytest.mark.usefixtures("site")
JSON = "application/json"
WRONG = {"headers": {"Authorization": "Token wrong"}}
WINDOWS = ["rolling", "sliding", "fixed", "calendar", "bucket"]


def limit(*limits, name="p", **fields):
    make_policy(name, *limits, **{"routes": "/**"} | fields)


def remaining(name="p"):
    return [budget.remaining for budget in peek(name, key="127.0.0.1").budgets]


def test_a_refused_request_is_charged_to_no_limit(client):
    limit("5/min", "100/hour")
    assert statuses(lambda: client.get("/plain"), 50).count(200) == 5
    assert remaining() == [0, 95]


@pytest.mark.parametrize("window", WINDOWS)
def test_raising_a_limit_frees_the_difference_at_once(client, clock, window):
    limit(f"10/hour {window}")
    assert statuses(lambda: client.get("/plain"), 50).count(200) == 10
    limit(f"20/hour {window}")
    assert statuses(lambda: client.get("/plain"), 50).count(200) == 10


@pytest.mark.parametrize("before", WINDOWS)
@pytest.mark.parametrize("after", ["2/hour", "2/hour fixed", "2/hour calendar", "2/hour bucket", "2/min sliding"])
def test_any_other_edit_governs_at_once_with_no_wait_past_its_period(client, clock, before, after):
    limit(f"10/hour {before}")
    statuses(lambda: client.get("/plain"), 10)
    limit(after)
    *_, refused = [client.get("/plain") for _ in range(3)]
    assert (refused.status_code, refused["X-RateLimit-Limit"], left(refused)) == (429, "2", 0)
    assert 1 <= int(refused["Retry-After"]) <= (60 if "min" in after else 3600)
    clock.tick(int(refused["Retry-After"]))
    assert client.get("/plain").status_code == 200


def test_a_new_name_keeps_the_counts_and_a_new_policy_does_not(client):
    policy = make_policy("p", "5/min", routes="/**")
    client.get("/plain")
    policy.name = "renamed"
    policy.save()
    assert left(client.get("/plain")) == 3
    policy.delete()
    limit("5/min", name="renamed")
    assert left(client.get("/plain")) == 4


@pytest.mark.parametrize("window", WINDOWS)
def test_the_last_fraction_of_a_second_is_a_wait_of_one(client, clock, window):
    limit(f"1/min {window}")
    client.get("/plain")
    clock.tick(59.8)
    refused = client.get("/plain")
    assert (refused["Retry-After"], refused["X-RateLimit-Reset"]) == ("1", str(T0 + 60))
    clock.tick(0.2)
    assert client.get("/plain").status_code == 200


@pytest.mark.parametrize("window", WINDOWS)
def test_a_worker_whose_clock_is_behind_admits_no_extra_requests(client, clock, window):
    limit(f"4/min {window}")
    sent = []
    for _ in range(5):
        for skew in (-10, 10):
            sent.append(client.get("/plain").status_code)
            clock.tick(skew)
    assert sent.count(200) == 4


def test_the_wait_is_the_longest_of_the_limits_that_refused(client, clock):
    limit("1/min", name="short")
    limit("1/hour", name="long")
    client.get("/plain")
    refused = client.get("/plain")
    assert (refused["Retry-After"], refused.json()["policy"]) == ("3600", "long")


def test_the_wait_is_enough_even_if_the_refused_request_spent_an_early_budget(client, clock):
    limit("2/hour", name="early", per="ip")
    limit("1/min", name="late")
    client.get("/api")
    clock.tick(int(client.get("/api")["Retry-After"]))
    assert client.get("/api").status_code == 200


def test_a_cost_is_refused_whole(client, clock):
    limit("100/min", cost="n")
    responses = [client.get("/api", {"n": n}) for n in (90, 50, 10)]
    assert [(r.status_code, left(r)) for r in responses] == [(200, 10), (429, 0), (200, 0)]


def test_a_cost_of_zero_is_free_even_when_nothing_is_left(client):
    limit("1/min", cost="n")
    responses = [client.get("/api", {"n": n}) for n in (0, 1, 0)]
    assert [(r.status_code, left(r)) for r in responses] == [(200, 1), (200, 0), (200, 0)]


@pytest.mark.parametrize("cost", ["-5", "0.5", "null", '"3"', "NaN", "raises"])
def test_a_cost_that_is_nonsense_is_one(client, caplog, cost):
    limit("2/min", cost="n")
    assert statuses(lambda: client.get("/api", {"n": cost}), 3) == [200, 200, 429]
    assert caplog.text.count("The cost 'n' failed") == 1


@pytest.mark.parametrize("count_refused", [False, True])
@pytest.mark.parametrize("cost", [11, 10**30])
def test_a_cost_that_can_never_fit_says_so_and_is_not_charged(client, cost, count_refused):
    limit("10/min", "100/hour", cost="n", count_refused=count_refused)
    refused = client.get("/api", {"n": cost})
    assert (refused.status_code, "Retry-After" in refused) == (429, False)
    assert "can never pass" in refused.json()["detail"]
    assert remaining() == [10, 100]


@pytest.mark.usefixtures("with_or_without_middleware")
def test_a_cost_that_reads_a_broken_body_leaves_drf_its_error(client, site, caplog):
    limit("10/min", cost="rows")
    assert left(client.post("/api", {"rows": [1, 2, 3]}, JSON)) == 7
    broken = client.post("/api", "{", JSON)
    assert (broken.status_code, left(broken), len(site)) == (400, 6, 1)
    assert "failed" not in caplog.text


def test_refusals_that_count_are_charged_to_all_the_policys_limits_and_to_no_other(client, clock):
    limit("2/min", "4/hour", count_refused=True)
    limit("10/hour", name="other")
    waits = [client.get("/plain").get("Retry-After") for _ in range(4)]
    assert waits == [None, None, "60", "3600"]
    assert (remaining(), remaining("other")) == ([0, 0], [8])


def test_another_policys_refusal_is_not_a_refusal_that_counts(client):
    limit("10/min", count_refused=True)
    limit("1/min", name="other")
    statuses(lambda: client.get("/plain"), 3)
    assert remaining() == [9]


@pytest.mark.parametrize("per", ["ip", "user_or_ip"])
@pytest.mark.parametrize("path", ["/plain", "/async", "/api"])
@pytest.mark.parametrize(("counts", "counted", "free"), [("successes", 399, 400), ("failures", 400, 399)])
@pytest.mark.parametrize("protocol", ["wsgi", "asgi"])
def test_counting_by_outcome(client, async_client, counts, counted, free, path, per, protocol):
    limit("2/min", counts=counts, per=per)
    get = client.get if protocol == "wsgi" else async_to_sync(async_client.get)
    responses = [get(path, {"status": status}) for status in (free, counted, free, counted, free)]
    assert [left(response) for response in responses] == [2, 1, 1, 0, 0]
    assert [response.status_code for response in responses] == [free, counted, free, counted, 429]
    assert int(responses[-1]["Retry-After"]) > 1


@pytest.mark.parametrize(("counts", "expected"), [("successes", [2]), ("failures", [1])])
def test_a_view_that_raises_is_a_failure(client, counts, expected):
    limit("2/min", counts=counts)
    client.raise_request_exception = False
    assert client.get("/plain?raise").status_code == 500
    assert remaining() == expected


@pytest.mark.parametrize("counts", ["successes", "failures", "bad_credentials"])
@pytest.mark.parametrize("path", ["/function", "/scope", "/spends", "/spends-api"])
def test_our_own_refusal_gives_back_charges_and_slots(client, counts, path):
    for name in ("named", "inner"):
        make_policy(name, "1/min")
    client.get(path)
    limit("5/min", counts=counts, per="ip")
    limit("1 at once", name="slots", per="ip")
    assert client.get(path).status_code == 429
    assert (remaining(), remaining("slots")) == ([5], [1])


def test_nobody_waits_out_a_period_for_a_charge_that_is_unsettled(client, monkeypatch):
    limit("1/hour", counts="failures", routes=["/api", "/plain"])
    meanwhile = []
    monkeypatch.setattr(views.Api, "get", lambda *_: meanwhile.append(client.get("/plain")) or views.Response())
    assert client.get("/api").status_code == 200
    assert (meanwhile[0].status_code, meanwhile[0]["Retry-After"]) == (429, "1")
    assert client.get("/plain").status_code == 200


@pytest.mark.parametrize("per", ["ip", "user_or_ip"])
@pytest.mark.parametrize("path", ["/token", "/jwt-pair", "/sign-in"])
def test_wrong_passwords_count_and_right_ones_are_free(client, alice, path, per):
    limit("3/min", counts="bad_credentials", per=per)

    def attempt(password):
        client.cookies.clear()
        return client.post(path, {"username": "alice", "password": password})

    assert [left(attempt(password)) for password in ("right", "wrong", "right", "wrong")] == [3, 2, 2, 1]
    assert statuses(lambda: attempt("wrong"), 100).count(429) == 99
    assert attempt("right").status_code == 429


def steady_headers(response):
    """Without the random end of a refusal's id."""
    return dict(response.headers) | {"X-Refused-Request-Id": response.get("X-Refused-Request-Id", "")[:16]}


@pytest.mark.parametrize(
    ("path", "wrong"), [("/private", "Token wrong{}"), ("/private", "Basic YWxpY2U6bm8="), ("/jwt", "Bearer a.b.c{}")]
)
def test_once_wrong_tokens_have_spent_the_budget_a_right_one_is_refused_alike(client, alice, clock, path, wrong):
    limit("2/min", counts="bad_credentials", per="ip")
    assert statuses(lambda: client.get(path), 3) == [401] * 3  # No credential is no guess.
    assert statuses(lambda: client.get(path, **token(alice)), 3) == [200] * 3
    assert [client.get(path, headers={"Authorization": wrong.format(n)}).status_code for n in (1, 2)] == [401] * 2
    bad, good = client.get(path, headers={"Authorization": wrong}), client.get(path, **token(alice))
    assert (bad.status_code, steady_headers(bad)) == (429, steady_headers(good))


def test_wrong_tokens_still_count_once_another_budget_turns_their_errors_into_refusals(client, alice):
    limit("3/min", counts="bad_credentials", per="ip")
    limit("1/min", name="late")
    assert statuses(lambda: client.get("/private", **wrong_token()), 3) == [401, 429, 429]
    assert client.get("/private", **token(alice)).status_code == 429


def test_a_good_credential_does_not_excuse_a_wrong_password_sent_with_it(client, alice, bob):
    limit("2/min", counts="bad_credentials", per="ip")
    guess = {"username": "bob", "password": "wrong"}
    assert left(client.post("/token", guess, **token(alice))) == 1
    client.force_login(alice)
    assert left(client.post("/sign-in", guess)) == 0
    assert client.post("/sign-in", guess).status_code == 429


def test_the_charge_goes_back_as_soon_as_a_token_is_accepted(client, alice, monkeypatch):
    limit("1/min", counts="bad_credentials", per="ip")
    monkeypatch.setattr(views.Api, "get", lambda *_: views.Response(remaining()))
    assert client.get("/private", **token(alice)).json() == [1]


def test_the_charge_goes_back_as_soon_as_a_user_signs_in(client, alice):
    limit("1/min", counts="bad_credentials", per="ip")
    client.get("/plain")  # Loads the middleware, whose receiver must come first.
    seen = []

    def look(**kwargs):
        seen.extend(remaining())

    user_logged_in.connect(look)
    try:
        client.post("/sign-in", {"username": "alice", "password": "right"})
    finally:
        user_logged_in.disconnect(look)
    assert seen == [1]


def test_wrong_passwords_count_beside_lockout(client, alice, settings):
    settings.AUTHENTICATION_BACKENDS = ["ratelimits.lockout.LockoutBackend", *settings.AUTHENTICATION_BACKENDS]
    limit("2/min", counts="bad_credentials", per="ip")
    sent = [client.post("/token", {"username": "alice", "password": word}) for word in ("a", "right", "b", "right")]
    assert [(r.status_code, left(r)) for r in sent] == [(400, 1), (200, 1), (400, 0), (429, 0)]


def test_the_token_view_is_limited_by_its_route(client, alice):
    limit("5/min", routes="POST /token")
    sent = statuses(lambda: client.post("/token", {"username": "alice", "password": "wrong"}), 100)
    assert (sent, Token.objects.count()) == ([400] * 5 + [429] * 95, 0)


@pytest.mark.parametrize(
    "shadow", [{}, {"per": "ip"}, {"count_refused": True}, {"counts": "successes"}, {"cost": "broken"}]
)
@pytest.mark.parametrize("rate", ["1/hour", "1 at once"])
def test_a_live_policy_beside_a_shadow_behaves_as_if_alone(client, clock, shadow, rate):
    limit("3/min")

    def story():
        reset("p", key="127.0.0.1")
        return [(r.status_code, steady_headers(r)) for r in (client.get("/api") for _ in range(5))]

    alone = story()
    limit(rate, name="trial", mode="shadow", **shadow)
    assert story() == alone


def test_a_shadow_counts_and_reports_but_shows_in_no_header(client, caplog):
    caplog.set_level("INFO")
    limit("1/min", mode="shadow")
    assert [(r.status_code, left(r)) for r in map(client.get, ["/plain"] * 2)] == [(200, None)] * 2
    assert remaining() == []
    assert "Would refuse: status=429 policy=p" in caplog.text
    limit("1/min")
    assert client.get("/plain").status_code == 429


@pytest.mark.parametrize("path", ["/stream", "/file"])
def test_a_slot_is_held_until_the_response_is_read(client, path):
    limit("1 at once")
    first = client.get(path)
    refused = client.get("/plain")
    assert (left(first), refused.status_code, refused["Retry-After"]) == (0, 429, "1")
    assert first.getvalue()
    assert statuses(lambda: client.get("/plain"), 2) == [200, 200]


@pytest.mark.parametrize("propagate", [False, True])
def test_a_slot_comes_back_when_the_view_raises(client, settings, propagate):
    settings.DEBUG_PROPAGATE_EXCEPTIONS = propagate
    limit("1 at once")
    with pytest.raises(RuntimeError):
        client.get("/plain?raise")
    assert remaining() == [1]


@pytest.fixture
def store_calls(count_in, redis_server):
    """Sends requests that must get these statuses, and returns how many calls to the store they made."""
    count_in(redis_server)

    def count(send, expected):
        peek("p", key="another caller")  # Loads the script.
        with redis_server.commands() as sent:
            assert statuses(send, len(expected)) == expected
        return len([command for command in sent if "{ip:" in command])

    return count


def test_a_flood_of_refusals_needs_no_store_call_for_a_second(client, clock, store_calls):
    limit("1/min")
    assert store_calls(lambda: client.get("/plain"), [200] + [429] * 9) == 2
    clock.tick(1)
    assert store_calls(lambda: client.get("/plain"), [429]) == 1


def test_a_remembered_refusal_binds_no_other_caller_cost_or_amount(client, clock):
    limit("10/min", cost="n")
    assert [client.get("/api", {"n": n}).status_code for n in (8, 5, 5, 1)] == [200, 429, 429, 200]
    assert client.get("/api?n=5", REMOTE_ADDR="203.0.113.5").status_code == 200
    reset("p", key="127.0.0.1")
    assert statuses(lambda: client.get("/api?n=5"), 3) == [200, 200, 429]
    limit("15/min", cost="n")
    assert client.get("/api?n=5").status_code == 200


def test_a_refusal_is_not_remembered_past_its_wait(client, clock):
    limit("1/min")
    statuses(lambda: client.get("/plain"), 2)
    clock.tick(1)
    assert client.get("/plain")["Retry-After"] == "59"
    clock.tick(58.99)
    assert client.get("/plain").status_code == 429
    clock.tick(0.02)
    assert client.get("/plain").status_code == 200


@pytest.mark.parametrize(("rate", "fields"), [("1/min", {"count_refused": True}), ("1 at once", {})])
def test_refusals_that_count_or_may_end_at_any_time_are_never_remembered(client, clock, store_calls, rate, fields):
    limit(rate, **fields)
    first = client.get("/stream")
    assert store_calls(lambda: client.get("/plain"), [429] * 3) == 3
    first.getvalue()
