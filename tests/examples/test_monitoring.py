"""The monitoring service's published limits."""

import pytest

from tests.support.clients import T0, Caller, budget, token_of, wait
from tests.support.examples import install, join

HOSTS = "GET /api/v1/hosts"
ALERT = "alerts/6f1c2a9e-0b7d-4c35-9a41-2e8d5b7c3f10/test"
AGENT = "POST /api/v1/certificate-agent/report"
ELSEWHERE = "192.0.2.2"


@pytest.fixture(autouse=True)
def _site(db, settings, clock):
    install("monitoring", settings)


def portal(user, **options):
    return Caller(user, session=True, **options)


def agent(key, address="192.0.2.1"):
    return Caller(address=address, headers={"X-Agent-Token": key})


def credentials(user, password="demo"):
    return {"email": f"{user}@example.com", "password": password}


def test_a_teams_tokens_share_120_a_minute():
    assert Caller("alice").repeat(70, HOSTS) == {200: 70}
    Caller("bob", ELSEWHERE).drain(50, HOSTS)
    assert budget(Caller("carol").send(HOSTS)) == (120, 119)


def test_403_404_and_422_count():
    alice = Caller("alice")
    answers = [alice.send(each) for each in ("GET /api/v1/billing", "GET /api/v1/hosts/9", "POST /api/v1/hosts")]
    assert [(each.status_code, *budget(each)) for each in answers] == [
        (403, 120, 119),
        (404, 120, 118),
        (422, 120, 117),
    ]


def test_401_and_unknown_paths_do_not_count():
    answers = [
        Caller().send(HOSTS),
        Caller(headers={"Authorization": "Token wrong"}).send(HOSTS),
        portal("alice").send(HOSTS),
        Caller("alice").send("GET /api/v1/nothing"),
        portal("alice").send("GET /api/v1/nothing"),
    ]
    assert [each.status_code for each in answers] == [401, 401, 401, 404, 404]
    assert not any("X-RateLimit-Limit" in each for each in answers)
    assert budget(Caller("alice").send(HOSTS)) == (120, 119)


def test_test_alerts_share_five_with_the_portal_and_the_api_call_counts_twice():
    alice = Caller("alice")
    assert [budget(alice.send(f"POST /api/v1/{ALERT}")) for _ in range(2)] == [(5, 4), (5, 3)]
    portal("bob").drain(3, f"POST /portal/{ALERT}")
    assert alice.send(f"POST /api/v1/{ALERT}").status_code == 429
    assert budget(alice.send(HOSTS)) == (120, 116)
    assert budget(Caller("carol").send(f"POST /api/v1/{ALERT}")) == (5, 4)


def test_the_headers_show_the_limit_with_fewer_left():
    alice = Caller("alice")
    alice.repeat(118, HOSTS)
    assert budget(alice.send(f"POST /api/v1/{ALERT}")) == (120, 1)


def test_only_a_429_says_when_and_retrying_early_changes_nothing(clock):
    alice = Caller("alice")
    clock.tick(17)  # The window opens with the first request, not with the minute.
    first = alice.send(HOSTS)
    assert "Retry-After" not in first
    assert "X-RateLimit-Reset" not in first
    clock.tick(20)
    alice.drain(119, HOSTS)
    for seconds in (40, 30, 20, 10):
        refusal = alice.send("POST /api/v1/hosts", {"name": "example.org"})
        assert (refusal.status_code, refusal.content) == (429, b'{"message": "Too Many Attempts."}')
        assert refusal["Content-Type"] == "application/json"
        assert (budget(refusal), wait(refusal), refusal["X-RateLimit-Reset"]) == ((120, 0), seconds, str(T0 + 77))
        clock.tick(10)
    assert budget(alice.send(HOSTS)) == (120, 119)


def test_agents_have_60_per_token_outside_the_120():
    assert agent(token_of("alice")).repeat(30, AGENT) == {200: 30}
    agent(token_of("alice"), ELSEWHERE).drain(30, AGENT)
    assert agent(token_of("bob")).send(AGENT).status_code == 200
    assert budget(Caller("alice").send(HOSTS)) == (120, 119)


def test_wrong_agent_tokens_use_up_the_addresses_60():
    assert [agent(f"wrong-{n}").send(AGENT).status_code for n in range(60)] == [401] * 60
    assert agent(token_of("alice")).send(AGENT).status_code == 429
    assert budget(agent(token_of("alice"), ELSEWHERE).send(AGENT)) == (60, 59)


def test_mcp_counts_a_user_over_all_teams_and_clients():
    join("alice", "globex")
    assert Caller("alice").repeat(30, "POST /mcp") == {200: 30}
    portal("alice", address=ELSEWHERE, headers={"X-Team": "globex"}).drain(30, "POST /mcp")
    assert budget(Caller("bob").send("POST /mcp")) == (60, 59)


def test_the_assistant_has_20_for_the_team():
    assert portal("alice").repeat(7, "POST /portal/assistant/chat") == {200: 7}
    assert portal("alice").repeat(7, "POST /portal/assistant/summaries") == {200: 7}
    portal("bob").drain(6, "POST /portal/assistant/playbooks")
    assert budget(portal("carol").send("POST /portal/assistant/chat")) == (20, 19)


def test_manual_scans_have_10_for_the_user():
    portal("alice").drain(10, "POST /portal/hosts/1/scan")
    assert portal("alice").send("POST /portal/hosts/2/scan").status_code == 429
    assert budget(portal("bob").send("POST /portal/hosts/1/scan")) == (10, 9)


def test_edits_of_hosts_and_check_profiles_share_60():
    alice = portal("alice")
    for kind in ("hosts", "check-profiles"):
        for request in (f"POST /portal/{kind}", f"PUT /portal/{kind}/1", f"DELETE /portal/{kind}/2"):
            assert alice.repeat(10, request) == {200: 10}
    assert alice.send("POST /portal/hosts").status_code == 429
    assert alice.send("GET /portal/hosts").status_code == 200
    assert budget(portal("bob").send("POST /portal/hosts")) == (60, 59)


def test_checks_reports_and_syncs_have_6_each():
    alice = portal("alice")
    for request in ("POST /portal/checks/{}/run", "POST /portal/reports/{}/test", "POST /portal/integrations/{}/sync"):
        alice.drain(6, request.format(1))
        assert alice.send(request.format(2)).status_code == 429
        assert budget(portal("bob").send(request.format(1))) == (6, 5)


def test_invitations_have_10_per_member_and_team():
    join("alice", "globex")
    portal("alice").drain(10, "POST /portal/invitations")
    assert portal("alice", headers={"X-Team": "invented"}).send("POST /portal/invitations").status_code == 429
    assert budget(portal("alice", headers={"X-Team": "globex"}).send("POST /portal/invitations")) == (10, 9)
    assert budget(portal("bob").send("POST /portal/invitations")) == (10, 9)


def test_five_failed_sign_ins_per_email_and_address_and_successes_are_free(clock):
    visitor = Caller()
    assert visitor.repeat(10, "POST /login", credentials("alice")) == {200: 10}
    assert wait(visitor.drain(5, "POST /login", credentials("alice", "wrong"), 422)) == 60
    assert visitor.send("POST /login", credentials(" ALICE")).status_code == 429
    assert visitor.send("POST /login", credentials("bob")).status_code == 200
    assert Caller(address=ELSEWHERE).send("POST /login", credentials("alice")).status_code == 200
    clock.tick(60)
    assert visitor.send("POST /login", credentials("alice")).status_code == 200


def halfway_in(user, address):
    visitor = Caller(address=address)
    assert visitor.send("POST /login", credentials(user)).status_code == 200
    return visitor


def test_two_factor_codes_have_6_a_minute_and_10_in_half_an_hour_for_the_account(clock):
    here, there = halfway_in("alice", "192.0.2.1"), halfway_in("alice", ELSEWHERE)
    assert here.repeat(3, "POST /two-factor", {"code": "0"}) == {422: 3}
    refusal = there.drain(3, "POST /two-factor", {"code": "0"}, 422)
    assert (budget(refusal), wait(refusal)) == ((6, 0), 60)
    clock.tick(60)
    refusal = here.drain(4, "POST /two-factor", {"code": "0"}, 422)
    assert (budget(refusal), wait(refusal)) == ((10, 0), 1740)
    assert there.send("POST /two-factor", {"code": "123456"}).status_code == 429
    assert there.send("GET /portal/hosts").status_code == 401  # The refused request did nothing.
    clock.tick(1740)
    assert there.send("POST /two-factor", {"code": "123456"}).status_code == 200
    assert there.send("GET /portal/hosts").status_code == 200


def test_two_factor_codes_have_6_a_minute_for_the_address():
    assert halfway_in("alice", ELSEWHERE).repeat(3, "POST /two-factor", {"code": "0"}) == {422: 3}
    halfway_in("bob", ELSEWHERE).drain(3, "POST /two-factor", {"code": "0"}, 422)


def test_single_sign_on_has_10_per_email_and_60_per_address():
    for number in range(6):
        Caller().drain(10, "POST /sso", {"email": f"user{number}@example.com"})
    assert budget(Caller().send("POST /sso", {"email": "new@example.com"})) == (60, 0)
    assert Caller(address=ELSEWHERE).send("POST /sso", {"email": "user0@example.com"}).status_code == 429
    assert Caller(address=ELSEWHERE).send("POST /sso", {"email": "new@example.com"}).status_code == 200


def test_one_reset_mail_a_minute_for_the_account():
    assert wait(Caller().drain(1, "POST /forgot-password", {"email": "alice@example.com"})) == 60
    assert Caller(address=ELSEWHERE).send("POST /forgot-password", {"email": "Alice@Example.com"}).status_code == 429
    assert Caller().send("POST /forgot-password", {"email": "bob@example.com"}).status_code == 200


def test_public_pages_share_120_for_the_address():
    assert Caller().repeat(40, "GET /shared/weekly") == {200: 40}
    assert Caller("alice").repeat(40, "GET /badges/www") == {200: 40}
    Caller().drain(40, "GET /status/acme")
    assert budget(Caller(address=ELSEWHERE).send("GET /status/acme")) == (120, 119)


def test_three_public_checks_a_day_and_viewing_is_free():
    assert Caller().repeat(5, "GET /check") == {200: 5}
    assert wait(Caller().drain(3, "POST /check")) == 86_400
    assert Caller().send("GET /check").status_code == 200
    assert Caller(address=ELSEWHERE).send("POST /check").status_code == 200
