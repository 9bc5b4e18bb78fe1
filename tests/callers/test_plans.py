"""Customers' plans and billing days."""

from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from asgiref.sync import async_to_sync
from django.contrib.auth.models import Group
from django.core.management import call_command
from django.core.management.base import SystemCheckError

from ratelimits import Plan, RateLimited, acharge, apeek, asettle, charge, peek, reset, settle
from ratelimits.models import Override, Tier
from tests.helpers import make_policy, statuses
from tests.sites import Site
from tests.support import billing, views
from tests.support.billing import subscriptions
from tests.support.clients import budget, token, wait
from tests.support.commands import run

ACME = {"X-Team": "acme"}
NEW_YORK, TOKYO = ZoneInfo("America/New_York"), ZoneInfo("Asia/Tokyo")


@pytest.fixture(autouse=True)
def _plans(configure):
    configure(PLANS=billing.PLANS)
    subscriptions.clear()
    billing.asked.clear()


def tiered(per="team", **fields):
    tiers = {"pro": ["4/day"], "gold": ["6/day"], "partner": ["8/day"], "staff": ["9/day"]}
    make_policy("p", "2/day", routes=["/api", "/plain", "/async"], per=per, tiers=tiers, **fields)


def resets(key="acme"):
    return charge("p", key=key).reset_at


def test_requests_tasks_and_the_console_agree(client, async_client):
    tiered()
    subscriptions["acme"] = Plan(tier="pro")
    assert budget(client.get("/api", headers=ACME)) == (4, 3)
    assert budget(async_to_sync(async_client.get)("/async", headers=ACME)) == (4, 2)
    assert (charge("p", key="acme").remaining, peek("p", key="acme").limit) == (1, 4)
    assert async_to_sync(apeek)("p", key="acme").limit == 4
    shown = run("usage", "team:acme")
    assert "Tier: pro, by the plan" in shown
    assert "p 4/day (tier pro) 1 of 4" in shown
    assert "4 per day; counted per team; tier pro" in run("explain", "GET", "/api", "team:acme")
    assert peek("p", key="globex").limit == 2
    assert "Tier: none" in run("usage", "team:globex")


def test_explain_does_not_guess_the_plan_behind_a_fingerprint(client):
    tiered()
    subscriptions[team := "a-team-whose-name-is-too-long-to-show"] = Plan(tier="pro")
    assert statuses(lambda: client.get("/api", headers={"X-Team": team}), 3) == [200] * 3
    hidden = run("explain", "GET", "/api", f"team:{team}").split("Caller: ")[1].split()[0]
    assert "It depends on the customer's plan." in run("explain", "GET", "/api", hidden, "--credential", "none")
    assert "Allowed now." in run("explain", "GET", "/api", f"team:{team}", "--credential", "none")


@pytest.mark.parametrize("per", ["user", "user_or_ip", ["ip", "user"]])
def test_a_users_plan_is_found_from_the_primary_key(client, alice, bob, per):
    tiered(per)
    subscriptions[str(alice.pk)] = Plan("pro")
    assert [budget(client.get("/api", **token(user))) for user in (alice, bob)] == [(4, 3), (2, 1)]
    assert peek("p", key=alice if isinstance(per, str) else ("127.0.0.1", alice.pk)).remaining == 3
    assert "(tier pro) 3 of 4" in run("usage", "alice")


def test_an_address_has_no_plan(client):
    tiered("user_or_ip")
    assert budget(client.get("/api")) == (2, 1)
    assert peek("p", key="192.0.2.1").limit == 2
    assert billing.asked == []


def test_a_plan_applies_only_where_a_task_could_find_it_too(client, alice):
    tiered("user")
    subscriptions["acme"] = Plan("pro")
    client.force_login(alice)
    assert budget(client.get("/plain", headers=ACME))[0] == peek("p", key=alice).limit == 2


def test_of_two_plans_the_first_in_the_setting_that_has_an_answer_wins(alice):
    tiered(["user", "team"])
    subscriptions[str(alice.pk)], subscriptions["acme"] = Plan("gold"), Plan("pro")
    assert [peek("p", key=(alice, team)).limit for team in ("acme", "globex")] == [4, 6]


def test_a_plan_comes_after_overrides_and_before_the_tier_function_and_groups(client, configure, alice):
    configure(TIER=f"{views.HERE}.plan")
    tiered()
    Tier.objects.filter(name="pro").update(groups=["paying"])
    client.force_login(alice)
    headers, staff = dict(ACME), Tier.objects.get(name="staff")
    for change, limit in [
        (lambda: alice.groups.add(Group.objects.create(name="paying")), 4),
        (lambda: headers.update({"X-Plan": "gold"}), 6),
        (lambda: subscriptions.update(acme=Plan()), 6),
        (lambda: subscriptions.update(acme=Plan("free")), 2),
        (lambda: subscriptions.update(acme=Plan("partner")), 8),
        (lambda: Override.objects.create(subject="team:acme", action="tier", tier=staff), 9),
        (lambda: Override.objects.create(subject="team:acme", action="rate", rate="50/day"), 50),
    ]:
        change()
        assert budget(client.get("/plain", headers=headers))[0] == limit


@pytest.mark.parametrize("fault", [RuntimeError("The billing service is down."), "gold"])
def test_when_the_function_fails_the_last_known_plan_serves(client, caplog, fault):
    tiered()
    subscriptions.update(acme=Plan("pro"), globex=fault)
    client.get("/api", headers=ACME)
    subscriptions["acme"] = fault
    assert budget(client.get("/api", headers=ACME)) == (4, 2)
    assert budget(client.get("/api", headers={"X-Team": "globex"})) == (2, 1)
    assert caplog.text.count("PLANS['team'] failed") == 1
    assert "Tier: unknown" in run("usage", "team:globex")
    subscriptions["acme"] = None
    assert peek("p", key="acme").limit == 2


@pytest.mark.parametrize("started", [datetime(2030, 1, 1), datetime(2030, 1, 1).date(), "2030-01-01"])
def test_started_needs_a_time_zone(started):
    with pytest.raises(ValueError, match="time zone"):
        Plan(started=started)


@pytest.mark.live
def test_plans_are_remembered_for_five_seconds_and_for_the_latest_customers(tmp_path):
    """In a process of its own, because under test a change is seen at once."""
    story = """
        from freezegun import freeze_time
        from ratelimits import Plan, peek
        from tests.support.billing import asked, subscriptions
        from tests.support.internals import remember_100_plans

        remember_100_plans()
        make_policy("p", "2/day", per="user", tiers={"pro": ["4/day"]})
        with freeze_time() as clock:
            peek("p", key=1)
            subscriptions["1"] = Plan("pro")
            for seconds in (4, 1):
                clock.tick(seconds)
                print(peek("p", key=1).limit, len(asked))
            for customer in range(2, 102):
                peek("p", key=customer)
            asked.clear()
            peek("p", key=2), peek("p", key=1)
            print(*asked)
    """
    site = Site(tmp_path, RATELIMITS={"PLANS": {"user": billing.PLANS["user"]}})
    assert site.set_up(story).splitlines() == ["2 1", "4 2", "1"]


# The console


def test_where_only_the_tier_function_could_tell_the_console_says_unknown(configure, alice):
    configure(TIER=f"{views.HERE}.plan")
    tiered()
    charge("p", key="acme")
    shown = run("usage", "team:acme")
    assert "Tier: unknown" in shown and "TIER" in shown
    assert "2/day (tier unknown)" in shown
    assert "Tier: unknown" in run("usage", "alice")


def test_a_members_tier_is_unknown_if_the_team_takes_a_real_request_to_find(configure, alice):
    configure(KEYS={"team": "tests.support.console_site.team_of_token"})
    tiered()
    assert "Tier: unknown" in run("usage", "alice")


def by_user_name(request):
    return "gold" if request.user.is_authenticated else "pro"


def test_the_console_believes_the_tier_function_about_a_user_but_not_about_a_team(configure, alice):
    configure(TIER=f"{__name__}.by_user_name")
    tiered()
    assert "Tier: gold, by RATELIMITS['TIER']" in run("usage", "alice")
    assert "Tier: unknown" in run("usage", "team:acme")


def test_the_console_finds_the_plan_from_a_member_or_a_refusal(configure, alice_client):
    configure(KEYS={"team": "tests.support.console_site.team"})
    tiered()
    subscriptions["acme"] = Plan("pro")
    refusal = [alice_client.get("/api") for _ in range(5)][-1]
    for subject in ("alice", refusal.json()["requestId"]):
        assert "(tier pro) 0 of 4" in run("usage", subject)


def test_the_console_survives_a_refusal_from_before_the_policy_was_counted_per_user(client, alice):
    tiered("ip")
    refusal = [client.get("/api", **token(alice)) for _ in range(3)][-1]
    tiered(["ip", "user"])
    assert "p 2/day" in run("usage", refusal.json()["requestId"])


def test_an_email_address_is_taken_for_a_customer_only_if_it_has_been_counted_as_one(alice):
    tiered()
    run("usage", alice.email)
    run("reset", alice.email)
    assert alice.email not in billing.asked
    subscriptions["ada@example.com"] = Plan("pro")
    charge("p", key="ada@example.com")
    assert "(tier pro) 3 of 4" in run("usage", "ada@example.com")


def test_a_fingerprint_alone_does_not_tell_the_plan(client):
    tiered()
    subscriptions["acme"] = Plan("pro")
    refusal = [client.get("/api", headers=ACME) for _ in range(5)][-1]
    shown = run("usage", refusal.json()["requestId"])
    assert "Tier: unknown: RATELIMITS['PLANS'] needs the value of team" in shown
    assert "(tier unknown) 0 of 2 depends on the tier" in shown
    assert "may be in a tier" in shown
    assert "Has reached a limit" not in shown


@pytest.mark.parametrize(
    ("plans", "message"),
    [
        ({"teem": billing.PLANS["team"]}, "'teem' must be 'user' or a name from KEYS. Use one of: user, team"),
        ({"ip": billing.PLANS["team"]}, "'ip' must be 'user' or a name from KEYS"),
        ({"team": "billing.nothing"}, "cannot be imported"),
        ({"team": "asyncio.sleep"}, "is async"),
        ("billing.plan", "a dict of names and dotted paths"),
    ],
)
def test_a_wrong_setting_fails_the_system_check(configure, plans, message):
    configure(PLANS=plans)
    with pytest.raises(SystemCheckError, match=f"E001.*PLANS.*{message}"):
        call_command("check")


def test_a_plan_that_no_policy_can_use_is_reported(capsys):
    tiered("user_or_ip")
    call_command("check", "--database", "default")
    findings = capsys.readouterr().err
    assert "['team'] has no effect" in findings and "['user']" not in findings


# Billing days


@pytest.mark.parametrize(
    ("rate", "started", "turns"),
    [
        ("month", "2029-10-31 09:30", ["2030-01-31 09:30", "2030-02-28 09:30", "2030-03-31 09:30", "2030-04-30 09:30"]),
        ("month", "2029-01-30 23:59", ["2031-12-30 23:59", "2032-01-30 23:59", "2032-02-29 23:59"]),
        ("month", "2040-06-01 00:00", ["2030-11-01 00:00", "2030-12-01 00:00", "2031-01-01 00:00"]),
        ("week", "2029-07-04 18:00", ["2030-03-06 18:00", "2030-03-13 18:00", "2030-03-20 18:00"]),
        # The clocks skip 02:30 on 10 March, and show 01:30 twice on 3 November.
        ("day", "2029-07-04 02:30", ["2030-03-09 02:30", "2030-03-10 03:30", "2030-03-11 02:30"]),
        ("day", "2029-01-04 01:30", ["2030-11-02 01:30", "2030-11-03 01:30", "2030-11-04 01:30"]),
        ("hour", "2029-07-04 18:20", ["2030-03-10 00:20", "2030-03-10 01:20", "2030-03-10 03:20"]),
        ("hour", "2029-07-04 18:20", ["2030-11-03 01:20", "2030-11-03 01:20-05:00", "2030-11-03 02:20"]),
        ("min", "2029-07-04 18:20:45.250", ["2030-03-10 00:00:45.250", "2030-03-10 00:01:45.250"]),
    ],
)
def test_calendar_windows_turn_over_on_the_customers_own_day_and_time(clock, rate, started, turns):
    def moment(text):
        given = datetime.fromisoformat(text)
        return given.replace(tzinfo=given.tzinfo or NEW_YORK)

    make_policy("p", f"1/{rate} calendar", per="team")
    subscriptions["acme"] = Plan(started=moment(started))
    first, *turns = [moment(each).astimezone(UTC) for each in turns]
    clock.move_to(first)
    for turn in turns:
        assert resets() == turn
        clock.move_to(turn - timedelta(milliseconds=250))
        with pytest.raises(RateLimited) as refusal:
            resets()
        assert refusal.value.decision.reset_at == turn
        clock.move_to(turn)


def test_only_that_customers_calendar_windows_move(client, clock):
    make_policy("p", "1/month", "5/hour", routes=["/api"], per="team")
    make_policy("everyone", "9/month", per=[])
    subscriptions["acme"] = Plan(started=datetime(2029, 6, 3, 21, tzinfo=TOKYO))
    assert statuses(lambda: client.get("/api", headers=ACME), 2) == [200, 429]
    assert wait(client.get("/api", headers=ACME)) == 2 * 86_400
    assert "2030-01-03 12:00" in run("usage", "team:acme")
    assert resets("globex") == charge("everyone").reset_at == datetime(2030, 2, 1, tzinfo=UTC)
    reset("p", key="acme")
    assert client.get("/api", headers=ACME).status_code == 200


@pytest.mark.parametrize("limit", ["5/month", "5/min"])
def test_an_override_keeps_the_billing_day_in_async_code_too(clock, alice, limit):
    make_policy("p", limit, per="user")
    Override.objects.create(subject="user:alice", action="rate", rate="50/month")
    subscriptions[str(alice.pk)] = Plan(started=datetime(2029, 6, 15, tzinfo=UTC))
    decision = async_to_sync(acharge)("p", key=alice.pk)
    assert (decision.limit, decision.reset_at) == (50, datetime(2030, 1, 15, tzinfo=UTC))


def test_a_cost_is_settled_in_the_billing_period_of_its_charge(clock):
    make_policy("p", "10/month", per="team")
    subscriptions["acme"] = Plan(started=datetime(2029, 6, 15, tzinfo=UTC))
    decision = charge("p", key="acme", cost=2)
    assert settle("p", decision=decision, cost=50).reset_at == datetime(2030, 1, 15, tzinfo=UTC)
    clock.move_to(datetime(2030, 1, 15, tzinfo=UTC))
    settle("p", decision=decision, cost=52)  # Only the excess is this month's.
    added = async_to_sync(asettle)("p", key="acme", cost=3)
    assert (added.remaining, added.reset_at) == (5, datetime(2030, 2, 15, tzinfo=UTC))


def test_a_new_billing_day_keeps_the_count_and_governs_at_once(clock):
    make_policy("p", "10/month", per="team")
    charge("p", key="acme", cost=6)
    subscriptions["acme"] = Plan(started=datetime(2029, 6, 15, tzinfo=UTC))
    decision = charge("p", key="acme")
    assert (decision.remaining, decision.reset_at) == (3, datetime(2030, 1, 15, tzinfo=UTC))
    clock.move_to(decision.reset_at)
    assert peek("p", key="acme").remaining == 10


def test_the_own_rate_of_an_address_follows_the_billing_day_in_an_async_view(async_client, alice, clock, settings):
    settings.ROOT_URLCONF = "tests.support.ninja_site"
    policy = make_policy("p", "2/min", routes="/api/async", per="user")
    Override.objects.create(subject="ip:127.0.0.1", policy=policy, action="rate", rate="9/month")
    subscriptions[str(alice.pk)] = Plan(started=datetime(2029, 5, 9, tzinfo=UTC))
    response = async_to_sync(async_client.get)("/api/async", headers={"Authorization": "Bearer alice"})
    assert int(response["X-RateLimit-Reset"]) == datetime(2030, 1, 9, tzinfo=UTC).timestamp()


def test_plans_that_began_at_one_moment_in_two_zones_turn_over_on_their_own_days(clock):
    make_policy("p", "5/month", per="team")
    started = datetime(2029, 7, 9, 12, tzinfo=UTC)
    subscriptions.update(acme=Plan(started=started), bolt=Plan(started=started.astimezone(NEW_YORK)))
    assert resets("bolt") - resets("acme") == timedelta(hours=1)
