import re

import pytest
from django.contrib.auth import authenticate
from django.contrib.auth.models import Group
from django.core.management import CommandError

from ratelimits import charge
from ratelimits.models import Change, Tier
from tests.helpers import make_policy, statuses
from tests.support.commands import run

pytestmark = pytest.mark.usefixtures("console_site")


@pytest.fixture(params=["local", "redis_server"])
def listing_store(request, count_in):
    if request.param != "local":
        count_in(request.getfixturevalue(request.param))


@pytest.mark.parametrize("typed", ["alice", "user:alice", " ALICE ", "Alice@Example.com", "User: alice"])
def test_a_user_is_found_however_typed_and_looking_spends_nothing(alice_client, typed):
    make_policy("api", "3/hour", routes=["/api/**"])
    alice_client.get("/api/items")
    for _ in range(4):
        assert "api 3/hour 2 of 3 allowed now" in run("usage", typed)
    assert statuses(lambda: alice_client.get("/api/items"), 3) == [200, 200, 429]


def test_a_spent_budget_hides_no_other(client):
    make_policy("early", "1/hour", per=["ip"], routes=["/search"])
    for number in range(60):
        make_policy(f"late-{number}", "9/hour", routes=["/search"])
    client.get("/search")
    shown = run("usage", "127.0.0.1")
    assert re.search("early 1/hour 0 of 1 in (59 minutes|1 hour)", shown)
    assert shown.count("8 of 9") == 60


def test_a_shared_budget_that_only_a_refusal_names_has_its_own_override(alice, alice_client):
    make_policy("teams", "50/day", per=["team"], routes=["/api/**"])
    run("override", f"team:{alice.last_name}", "--rate", "1/hour")
    assert statuses(lambda: alice_client.get("/api/items"), 2) == [200, 429]
    alice.last_name = ""  # So the team cannot be worked out from her, as when it comes from a header.
    alice.save()
    assert "teams 1/hour (own rate) 0 of 1" in run("usage", "alice")
    assert "Reset 1 budget" in run("reset", "alice", "--policy", "teams")


def test_a_request_id_leads_to_the_caller_and_the_shared_budget(alice_client):
    make_policy("teams", "1/hour", per=["team"], routes=["/api/**"])
    alice_client.get("/api/items")
    request_id = alice_client.get("/api/items").json()["requestId"]
    shown = run("usage", request_id.upper())
    assert "teams 1/hour 0 of 1" in shown
    assert "GET /api/items 127.0.0.1 user:alice" in shown
    run("reset", request_id)
    assert alice_client.get("/api/items").status_code == 200


def test_resetting_a_user_leaves_the_teams_budget_unless_its_policy_is_named(alice_client):
    make_policy("teams", "1/hour", per=["team"], routes=["/api/**"])
    alice_client.get("/api/items")
    assert "0 of 1" in run("usage", "Team:acme")
    assert "not reset, under: teams" in run("reset", "alice")
    assert alice_client.get("/api/items").status_code == 429
    for arguments in (["alice", "--policy", "teams"], ["team:acme"]):
        assert "Reset 1 budget of" in run("reset", *arguments)
        assert statuses(lambda: alice_client.get("/api/items"), 2) == [200, 429]
    assert "budget of team:acme" in Change.objects.latest("pk").values


def test_a_users_token_is_the_users_and_is_never_shown(alice_client):
    make_policy("keys", "1/hour", per=["api_key"], routes=["/api/**"])
    alice_client.get("/api/items")
    key = alice_client.user.auth_token.key
    for subject in ("alice", f"api_key:{key}"):
        shown = run("usage", subject) + run("reset", subject)
        assert "0 of 1" in shown
        assert key not in shown + Change.objects.latest("pk").values
        assert alice_client.get("/api/items").status_code == 200


def test_a_key_that_needs_a_real_request_is_found_by_its_refusals(alice_client, settings):
    settings.RATELIMITS = {"KEYS": {"team": "tests.support.console_site.team_of_token"}}
    make_policy("teams", "1/hour", per=["team"], routes=["/api/**"])
    statuses(lambda: alice_client.get("/api/items"), 2)
    assert "as in team:VALUE" in run("explain", "GET", "/api/items", "alice", "--credential=session")
    assert "teams 1/hour 0 of 1" in run("usage", "127.0.0.1")


@pytest.mark.usefixtures("listing_store")
def test_combined_keys_are_found_by_whole_marks_and_by_ranges(client):
    make_policy("each", "1/hour", per=["ip", "route"], routes=["/**"])
    addresses = ("10.0.0.1", "10.0.0.12", "10.0.1.1", "2001:db8::1")

    def answers():
        return [client.get("/search", REMOTE_ADDR=address).status_code for address in addresses]

    answers()
    assert run("usage", "10.0.0.1").count("0 of 1") == 1
    run("reset", "ip:10.0.0.1")
    assert answers() == [200, 429, 429, 429]
    run("reset", "10.0.0.0/24")
    assert answers() == [200, 200, 429, 429]
    for subject in ("2001:db8::77", "2001:db8::/32"):
        run("reset", subject)
        assert answers() == [429, 429, 429, 200]


def test_callers_with_no_address_can_be_found_and_reset(client):
    make_policy("all", "1/hour", routes=["/search"])
    client.get("/search", REMOTE_ADDR="")
    assert "0 of 1" in run("usage", "ip:unknown")
    run("reset", "ip:unknown")
    assert client.get("/search", REMOTE_ADDR="").status_code == 200


def test_a_field_is_found_by_its_value(client):
    make_policy("mail", "1/hour", per=["body:email", "ip"], routes=["/api/items"])
    client.post("/api/items", {"email": "ada@example.com"})
    assert "0 of 1" in run("usage", "body:email:ADA@example.com")


def test_the_cache_store_says_what_it_cannot_find(client, count_in, memcached):
    count_in(memcached)
    make_policy("each", "1/hour", per=["ip", "route"], routes=["/**"])
    make_policy("plain", "5/hour", routes=["/**"])
    client.get("/search")
    shown = run("usage", "127.0.0.1")
    assert "4 of 5" in shown
    assert "cannot list its keys" in shown
    assert "this machine" not in shown


def test_the_local_store_speaks_for_one_machine():
    for command in ("usage", "reset"):
        assert "this machine only" in run(command, "127.0.0.1")


def test_commands_fail_while_the_store_is_unavailable(count_in, redis_server):
    count_in(redis_server)
    redis_server.stop()
    for arguments in (["usage", "::1"], ["reset", "::1"], ["activity"], ["status"]):
        with pytest.raises(CommandError, match=r"cannot be reached|Outage"):
            run(*arguments)
    assert "blocked" in run("override", "::1", "--block")


def test_the_tier_and_why_and_the_lock(alice_client, settings):
    settings.AUTHENTICATION_BACKENDS = ["ratelimits.lockout.LockoutBackend", *settings.AUTHENTICATION_BACKENDS]
    make_policy("api", "1/hour", tiers={"pro": ["7/hour"], "vip": ["9/hour"]})
    Tier.objects.filter(name="pro").update(groups=["paying"])
    alice_client.user.groups.add(Group.objects.create(name="paying"))
    charge("api", key=alice_client.user)
    authenticate(username="alice", password="wrong")
    shown = run("usage", "alice")
    assert "Tier: pro, by group paying" in shown
    assert "7/hour (tier pro) 6 of 7" in shown
    assert "Password 1 not locked" in shown
    run("override", "alice", "--tier", "vip")
    assert "Tier: vip, by an override" in run("usage", "alice")


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("nobody", "No user has"),
        ("", "names no caller"),
        ("ip:300.1.1.1", "300.1.1.1"),
        ("club:x", "not one of"),
        ("body:email", "name and then the value"),
        ("f" * 32, "No refusal on record"),
        ("x" * 300, "at most 255"),
        ("a\x00b", "cannot keep"),
    ],
)
def test_a_bad_subject_names_its_cause(typed, cause):
    with pytest.raises(CommandError, match=cause):
        run("usage", typed)
