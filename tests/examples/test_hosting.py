"""The hosting API's published limits."""

import re

import pytest

from tests.support.clients import Caller, budget, wait
from tests.support.examples import install

DOMAINS = "GET /api/v2/domains"
ORDER = "POST /api/v2/orders"
LOOKUP = "POST /api/v2/domains/availability"
CONSOLE = "GET /api/v2/vps/1/console"
ELSEWHERE = "192.0.2.2"
MINUTE, HOUR, DAY = 60, 3600, 86_400


@pytest.fixture(autouse=True)
def _site(db, settings, clock):
    install("hosting", settings)


def lookup(names, extensions=1):
    return {"names": [f"name{n}" for n in range(names)], "extensions": [f"ext{n}" for n in range(extensions)]}


def code(response):
    assert response.status_code == 429
    return response.json()["code"]


@pytest.mark.slow
def test_a_key_has_300_in_five_minutes_and_shows_in_the_headers_only_when_it_refuses(clock):
    assert Caller("alice").repeat(299, DOMAINS) == {200: 299}
    clock.tick(100)
    alice = Caller("alice", ELSEWHERE)
    assert budget(alice.send(DOMAINS)) == (300, 299)
    refusal = alice.send(DOMAINS)
    assert (code(refusal), wait(refusal)) == ("API_KEY_RATE_LIMIT_EXCEEDED", 200)
    assert (budget(refusal), refusal["X-RateLimit-Reset"]) == ((300, 0), "2030-01-01T12:05:00.000Z")
    assert alice.send(ORDER).status_code == 200
    assert alice.send("GET /api/v2/orders").status_code == 429
    assert Caller("bob", ELSEWHERE).send(DOMAINS).status_code == 200
    assert Caller("alice", ELSEWHERE, session=True).send(DOMAINS).status_code == 200
    clock.tick(200)  # A fixed window gives back the late request with the rest.
    assert alice.repeat(300, DOMAINS) == {200: 300}


@pytest.mark.slow
def test_a_key_has_300_orders_a_minute(clock):
    assert Caller("alice").repeat(299, ORDER) == {200: 299}
    clock.tick(20)
    refusal = Caller("alice", ELSEWHERE).drain(1, ORDER)
    assert (code(refusal), wait(refusal)) == ("API_KEY_RATE_LIMIT_EXCEEDED", 40)
    assert Caller("alice", ELSEWHERE).send(DOMAINS).status_code == 200


@pytest.mark.slow
def test_an_address_has_a_rolling_300_a_minute_for_all_requests(clock):
    assert Caller("alice").send(ORDER).status_code == 200
    clock.tick(10.5)
    assert Caller("bob", session=True).repeat(99, "GET /client/domain-search", lookup(1)) == {200: 99}
    refusal = Caller().drain(200, DOMAINS, status=401)
    assert (code(refusal), budget(refusal), wait(refusal)) == ("rate_limit_exceeded", (300, 0), 50)
    assert Caller("carol").repeat(5, ORDER) == {429: 5}
    assert Caller("carol", ELSEWHERE).send(ORDER).status_code == 200
    clock.tick(49.5)  # The refused ones were not counted, so one more fits when the oldest expires.
    assert wait(Caller("carol").drain(1, DOMAINS)) == 11


@pytest.mark.slow
def test_an_address_has_a_rolling_2500_in_fifteen_minutes_for_all_but_orders(clock):
    visitor = Caller()
    for _ in range(8):
        assert visitor.repeat(300, DOMAINS) == {401: 300}
        clock.tick(MINUTE)
    assert budget(visitor.send(DOMAINS)) == (2500, 99)
    refusal = visitor.drain(99, DOMAINS, status=401)
    assert (budget(refusal), wait(refusal)) == ((2500, 0), 7 * MINUTE)
    assert Caller("alice").send(ORDER).status_code == 200
    clock.tick(7 * MINUTE)
    assert budget(visitor.send(DOMAINS))[1] == 299


def test_lookups_cost_each_name_with_each_extension_until_the_minute_ends(clock):
    clock.tick(45)
    assert Caller("alice").send(LOOKUP, lookup(29, 10)).status_code == 200
    assert Caller("bob", ELSEWHERE).send("GET /api/v2/domains/availability", lookup(2, 3)).status_code == 200
    refusal = Caller("bob", session=True).drain(4, "GET /client/domain-search", lookup(1))
    assert (code(refusal), budget(refusal), wait(refusal)) == ("rate_limit_exceeded", (300, 0), 15)
    assert Caller("alice").send(LOOKUP, lookup(1)).status_code == 429
    assert Caller("carol").send(LOOKUP, lookup(30, 10)).status_code == 200
    clock.tick(15)
    assert Caller("alice").send(LOOKUP, lookup(30, 10)).status_code == 200


def test_refused_lookups_count_toward_the_hours_6000(clock):
    alice = Caller("alice")
    clock.tick(10 * MINUTE)
    assert alice.repeat(19, LOOKUP, lookup(30, 10)) == {200: 1, 429: 18}
    clock.tick(MINUTE)
    assert alice.send(LOOKUP, lookup(30, 10)).status_code == 200
    clock.tick(MINUTE)
    assert wait(alice.send(LOOKUP, lookup(1))) == 48 * MINUTE
    clock.tick(48 * MINUTE)
    assert alice.send(LOOKUP, lookup(1)).status_code == 200


def test_a_lookup_may_have_50_names():
    assert Caller("alice").send(LOOKUP, lookup(50, 6)).status_code == 200
    never = Caller("carol").send(LOOKUP, lookup(50, 7))
    assert (never.status_code, never["X-RateLimit-Limit"], "Retry-After" in never) == (429, "300", False)


@pytest.mark.slow
def test_a_refused_caller_can_read_the_limits():
    Caller().drain(300, DOMAINS, status=401)
    assert Caller().send("GET /limits/").status_code == 200


@pytest.mark.parametrize("body", ["{", "[]", {"names": "one"}, lookup(51)])
def test_a_malformed_lookup_is_the_views_to_refuse(body):
    assert Caller("alice").send(LOOKUP, body).status_code == 422


@pytest.mark.slow
@pytest.mark.parametrize(
    ("endpoint", "limit", "seconds", "sibling"),
    [
        ("GET /domains/availability", 60, MINUTE, "POST /domains/availability"),
        ("POST /domains/availability", 90, MINUTE, "GET /domains/availability"),
        ("GET /domains/availability/{}", 240, MINUTE, "GET /domains/availability"),
        ("POST /domains/nameservers/lookup", 30, MINUTE, "POST /domains/nameservers/validate"),
        ("POST /domains/nameservers/validate", 30, MINUTE, "POST /domains/nameservers/lookup"),
        ("POST /domains/bulk/renew", 20, MINUTE, "POST /domains/bulk/lock"),
        ("POST /domains/bulk/lock", 20, MINUTE, "POST /domains/bulk/renew"),
        ("GET /domains/{}/email-verification", 30, MINUTE, "POST /domains/1/email-verification/actions/resend"),
        ("POST /domains/{}/email-verification/actions/resend", 5, HOUR, "GET /domains/1/email-verification"),
        ("POST /domains/{}/actions/request-epp", 30, HOUR, "GET /domains"),
        ("GET /vps/{}/console", 10, MINUTE, "GET /vps/1/agent/exec"),
        ("GET /vps/{}/agent/exec", 30, MINUTE, "POST /vps/1/agent/exec"),
        ("POST /vps/{}/agent/exec", 30, MINUTE, "GET /vps/1/agent/exec"),
        ("POST /vps/{}/actions/reset-password", 10, HOUR, "POST /shared-hosting/1/actions/reset-password"),
        ("POST /shared-hosting/{}/actions/reset-password", 10, HOUR, "POST /vps/1/actions/reset-password"),
        ("PUT /shared-hosting/1/email-accounts/user{}@example.com/password", 20, HOUR, "GET /domains"),
        ("POST /shared-hosting/wordpress/batch", 10, MINUTE, "GET /shared-hosting/1/wordpress/actions/scan"),
        ("GET /shared-hosting/{}/wordpress/actions/scan", 10, MINUTE, "POST /shared-hosting/wordpress/batch"),
    ],
)
def test_an_endpoint_limit_rolls_and_counts_keys_per_address(endpoint, limit, seconds, sibling, clock):
    request, sibling = endpoint.replace(" ", " /api/v2"), sibling.replace(" ", " /api/v2")
    alice, carol, body = Caller("alice"), Caller("carol"), lookup(1)
    assert budget(alice.send(request.format(1), body)) == (limit, limit - 1)
    clock.tick(20)
    refusal = carol.drain(limit - 1, request.format(2), body)
    assert (code(refusal), budget(refusal), wait(refusal)) == ("rate_limit_exceeded", (limit, 0), seconds - 20)
    assert carol.send(sibling, body).status_code == 200
    assert budget(Caller("carol", ELSEWHERE).send(request.format(2), body)) == (limit, limit - 1)
    clock.tick(seconds - 20)
    assert wait(alice.drain(1, request.format(3), body)) == 20


def test_an_endpoint_limit_counts_browser_sessions_per_user():
    Caller("alice", session=True).drain(10, CONSOLE)
    assert Caller("alice", ELSEWHERE, session=True).send(CONSOLE).status_code == 429
    assert budget(Caller("bob", session=True).send(CONSOLE)) == (10, 9)
    assert budget(Caller("alice").send(CONSOLE)) == (10, 9)


def test_the_address_counts_what_an_endpoint_limit_refuses():
    alice = Caller("alice")
    assert alice.repeat(15, CONSOLE) == {200: 10, 429: 5}
    assert budget(alice.send(DOMAINS)) == (300, 284)


@pytest.mark.slow
def test_the_key_counts_what_an_endpoint_limit_refuses():
    assert Caller("alice").repeat(299, CONSOLE) == {200: 10, 429: 289}
    assert code(Caller("alice", ELSEWHERE).drain(1, DOMAINS)) == "API_KEY_RATE_LIMIT_EXCEEDED"


def test_every_response_has_the_three_headers():
    answers = [Caller("alice").send(DOMAINS), Caller().send(DOMAINS), Caller("alice").send("GET /api/nothing")]
    assert [(each.status_code, *budget(each)) for each in answers] == [
        (200, 300, 299),
        (401, 300, 298),
        (404, 300, 297),
    ]
    assert {each["X-RateLimit-Reset"] for each in answers} == {"2030-01-01T12:01:00.000Z"}


@pytest.mark.slow
def test_the_headers_show_the_limit_closest_to_running_out():
    Caller().repeat(295, DOMAINS)
    assert budget(Caller("alice").send(CONSOLE)) == (300, 4)


def test_reset_is_a_window_from_now_or_on_a_429_when_the_oldest_expires(clock):
    alice = Caller("alice")
    clock.tick(1.25)
    assert alice.send(CONSOLE)["X-RateLimit-Reset"] == "2030-01-01T12:01:01.250Z"
    clock.tick(10.5)
    assert alice.send(CONSOLE)["X-RateLimit-Reset"] == "2030-01-01T12:01:11.750Z"
    assert alice.drain(8, CONSOLE)["X-RateLimit-Reset"] == "2030-01-01T12:01:01.250Z"


def test_a_refusal_is_problem_json():
    refusal = Caller("alice").drain(10, CONSOLE)
    body = refusal.json()
    assert refusal["Content-Type"] == "application/problem+json"
    assert re.fullmatch(r"\w+", body.pop("requestId"))
    assert body == {
        "type": "https://hosting.example/errors/rate_limit_exceeded",
        "title": "Too Many Requests",
        "status": 429,
        "detail": "Too many VPS consoles.",
        "instance": "/api/v2/vps/1/console",
        "code": "rate_limit_exceeded",
        "timestamp": "2030-01-01T12:00:00.000Z",
    }


@pytest.mark.slow
def test_jobs_and_mcp_refuse_with_the_same_headers_and_other_bodies():
    alice = Caller("alice")
    job = alice.drain(300, "GET /api/jobs/1")
    call = alice.send("POST /mcp", {"jsonrpc": "2.0", "id": "call-7", "method": "tools/list"})
    for refusal in (job, call):
        assert (refusal.status_code, budget(refusal), wait(refusal)) == (429, (300, 0), 60)
        assert refusal["X-RateLimit-Reset"] == "2030-01-01T12:01:00.000Z"
    message = "Too many requests from this address in a minute."
    body = job.json()
    assert body.pop("requestId")
    assert body == {"error": "rate_limit_exceeded", "message": message, "retryAfter": "2030-01-01T12:01:00.000Z"}
    body = call.json()
    assert (body["jsonrpc"], body["id"]) == ("2.0", "call-7")
    assert (body["error"]["code"], body["error"]["message"]) == (-32000, message)


@pytest.mark.parametrize(
    ("action", "status", "limit", "seconds"),
    [
        ("POST /api/v2/invoices/1/actions/resend", 200, 3, HOUR),
        ("PUT /api/v2/account/currency", 200, 2, DAY),
        ("POST /api/v2/tickets", 201, 3, DAY),
    ],
)
def test_three_actions_answer_rate_limited(action, status, limit, seconds):
    body = {"priority": "critical"}
    refusal = Caller("alice").drain(limit, action, body, status)
    assert (code(refusal), wait(refusal)) == ("rate_limited", seconds)
    assert Caller("bob").send(action, body).status_code == 429
    assert Caller("carol").send(action, body).status_code == status


def test_only_critical_tickets_count():
    alice = Caller("alice")
    assert alice.repeat(5, "POST /api/v2/tickets", {"priority": "normal"}) == {201: 5}
    alice.drain(3, "POST /api/v2/tickets", {"priority": "critical"}, 201)
    assert alice.send("POST /api/v2/tickets", {"priority": "normal"}).status_code == 201


def test_only_a_successful_rebuild_blocks_the_next_on_that_vps(clock):
    alice, rebuild = Caller("alice"), "POST /api/v2/vps/{}/actions/rebuild"
    assert alice.repeat(3, rebuild.format(1), {"image": "unknown"}) == {422: 3}
    refusal = alice.drain(1, rebuild.format(1), {"image": "debian"}, 202)
    assert (code(refusal), wait(refusal)) == ("cooldown_active", 600)
    assert refusal.json()["type"].endswith("/cooldown_active")
    assert Caller("bob", ELSEWHERE).send(rebuild.format("001"), {"image": "debian"}).status_code == 429
    assert alice.send(rebuild.format(2), {"image": "debian"}).status_code == 202
    clock.tick(600)
    assert alice.send(rebuild.format(1), {"image": "debian"}).status_code == 202


def test_three_relay_unblocks_per_sender_in_seven_days(clock):
    alice, unblock = Caller("alice"), "POST /api/v2/mail-relay/actions/unblock"
    for _ in range(3):
        assert alice.send(unblock, {"sender": "shop@example.com"}).status_code == 200
        clock.tick(DAY)
    refusal = alice.send(unblock, {"sender": "Shop@example.com"})
    assert (code(refusal), wait(refusal)) == ("unblock_limit_reached", 4 * DAY)
    assert alice.send(unblock, {"sender": "news@example.com"}).status_code == 200
    clock.tick(4 * DAY)
    alice.drain(1, unblock, {"sender": "shop@example.com"})
