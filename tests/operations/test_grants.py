"""Top-ups, a plan's own limits, and usage by key."""

from datetime import UTC, datetime, timedelta

import pytest
from asgiref.sync import async_to_sync
from django.core.management import call_command
from django.db import transaction
from django.urls import reverse

from ratelimits import Plan, PolicyMissing, agrant, apeek, ausage, charge, grant, peek, reset, usage
from ratelimits.models import Change, Override, Tier
from tests.helpers import make_policy, statuses
from tests.support import billing
from tests.support.billing import subscriptions
from tests.support.commands import run

STARTED = datetime(2029, 3, 20, 9, tzinfo=UTC)
BILLING_DAY = datetime(2030, 1, 20, 9, tzinfo=UTC)


@pytest.fixture(autouse=True)
def _tokens(configure, clock):
    configure(PLANS=billing.PLANS)
    subscriptions.clear()
    make_policy("p", "50/min", "100/month", routes=["/api"], per="team", tiers={"pro": ["70/min", "200/month"]})


def limits(key="acme", policy="p"):
    return [each.limit for each in usage(policy, key=key)]


def contract(team):
    return Plan(limits=subscriptions[team])


def test_grants_add_up_on_the_longest_limit_whatever_decides_it():
    grant("p", key="acme", amount=5)
    async_to_sync(agrant)("p", key="acme", amount=2)
    assert (limits(), limits("globex")) == ([50, 107], [50, 100])
    subscriptions["acme"] = Plan("pro")
    assert limits() == [70, 207]
    subscriptions["acme"] = Plan("pro", limits={"p": ["300/month"]})
    assert limits() == [70, 307]
    run("override", "team:acme", "--rate", "400/month", "--policy", "p")
    assert limits() == [407]
    run("override", "team:acme", "--remove")
    assert limits() == [70, 307]
    assert "307/month calendar (the plan's own limits, includes 7 added)" in run("usage", "team:acme")
    assert "307 per month; counted per team; the plan's own limits" in run("explain", "GET", "/api", "team:acme")


def test_a_refused_team_gets_exactly_what_was_granted(client):
    make_policy("p", "1/month", routes=["/api"], per="team")
    assert statuses(lambda: client.get("/api", headers={"X-Team": "acme"}), 3) == [200, 429, 429]
    grant("p", key="acme", amount=2)
    assert statuses(lambda: client.get("/api", headers={"X-Team": "acme"}), 3) == [200, 200, 429]


def test_an_id_is_granted_once_even_after_the_customers_period(clock):
    subscriptions["acme"] = Plan(started=STARTED)
    with transaction.atomic():
        assert [grant("p", key="acme", amount=5, id="order-9", reason="Top-up") for _ in "12"] == [True, False]
    assert 'reason: "Top-up"' in Change.objects.get(kind="override").values
    clock.move_to(BILLING_DAY - timedelta(seconds=1))
    assert limits() == [50, 105]
    clock.move_to(BILLING_DAY)
    assert not grant("p", key="acme", amount=5, id="order-9")
    assert limits() == [50, 100]


@pytest.mark.parametrize(("window", "hours"), [("fixed", 24), ("rolling", 30), ("bucket", 30)])
def test_when_a_grant_ends_in_other_windows(clock, window, hours):
    make_policy("p", f"10/day {window}", per="team")
    start = datetime(2030, 2, 1, 3, tzinfo=UTC)
    clock.move_to(start)
    charge("p", key="acme")
    clock.move_to(start + timedelta(hours=6))
    grant("p", key="acme", amount=5)
    assert charge("p", key="acme", cost=14).limit == 15
    assert Override.objects.get().expires_at == start + timedelta(hours=hours)


def test_a_grant_is_for_one_whole_key(alice, bob):
    make_policy("p", "10/day", per=["user", "team"])
    make_policy("all", "10/day", per=[])
    grant("p", key=(alice, "acme"), amount=5, id=1)
    grant("all", amount=1, id=1)
    assert [limits(key) for key in [(alice, "acme"), (bob, "acme"), (alice, "globex")]] == [[15], [10], [10]]
    assert limits(None, "all") == [11]
    assert [each.subject for each in Override.objects.all()] == ["everyone", f"team:acme user:pk={alice.pk}"]
    call_command("check", databases=["default"])


def test_a_blocked_customer_keeps_a_grant_for_later():
    subscriptions["acme"] = Plan(started=STARTED)
    block = Override.objects.create(subject="team:acme", action="block")
    grant("p", key="acme", amount=5)
    assert limits() == []
    block.delete()
    assert (limits(), Override.objects.get().expires_at) == ([50, 105], BILLING_DAY)


def test_bad_arguments_grant_nothing():
    make_policy("slots", "2 at once", per="team")
    for amount in (0, -1, 1.5, "5", True, 10**13):
        with pytest.raises(ValueError, match="amount must be a whole number"):
            grant("p", key="acme", amount=amount)
    with pytest.raises(ValueError, match="id must not be empty"):
        grant("p", key="acme", amount=1, id="")
    with pytest.raises(ValueError, match="counts per team"):
        grant("p", amount=1)
    with pytest.raises(ValueError, match="no limit with a period"):
        grant("slots", key="acme", amount=1)
    with pytest.raises(PolicyMissing):
        grant("nope", key="acme", amount=1)
    assert not Override.objects.exists()


def test_support_adds_once_and_the_admin_shows_it(admin_client):
    charge("p", key="acme")
    page = admin_client.get(reverse("admin:ratelimits_usage"), {"q": "team:acme"})
    assert page.text.count("Add for this period") == 1
    [budget] = [gauge.key for gauge in page.context["budgets"] if gauge.is_longest]
    for amount, told in [("x", "whole number"), ("5000", "5,000 added under p"), ("5000", "already been added")]:
        form = {"q": "team:acme", "budget": budget, "id": "form", "amount": amount}
        assert told in admin_client.post(reverse("admin:ratelimits_grant"), form, follow=True).text
    assert limits() == [50, 5100]
    overrides = reverse("admin:ratelimits_override_changelist")
    for url in (overrides, f"{overrides}{Override.objects.get().pk}/change/"):
        assert "Add for one period: 5,000" in admin_client.get(url).text
    assert "Add for one period" not in admin_client.get(f"{overrides}add/").text


def test_a_plans_limits_come_after_overrides_and_before_tiers():
    subscriptions["acme"] = Plan("pro", STARTED, {"p": ["300/month", "80/day"], "other": ["1/day"]})
    assert (limits(), usage("p", key="acme")[-1].reset_at) == ([70, 80, 300], BILLING_DAY)
    charge("p", key="acme")
    reset("p", key="acme")
    assert [each.used for each in async_to_sync(ausage)("p", key="acme")] == [0, 0, 0]
    Override.objects.create(subject="team:acme", action="tier", tier=Tier.objects.get())
    assert limits() == [70, 200]


def test_a_plans_limits_need_no_tier_or_calendar():
    make_policy("p", "5/min", per="team")
    subscriptions.update(acme=Plan(limits={"p": ["9/min"]}), globex=Plan(limits={"p": ["unlimited"]}))
    assert peek("p", key="acme").limit == async_to_sync(apeek)("p", key="acme").limit == 9
    assert limits("globex") == []


@pytest.mark.parametrize("bad", [{"p": ["lots"]}, {"p": "5/min"}, {"p": [5]}, {"p": ["1/day", "2/day"]}, ["5/min"]])
def test_a_plan_with_bad_limits_is_an_error_and_no_free_ride(configure, caplog, bad):
    configure(PLANS={"team": f"{__name__}.contract"})
    subscriptions["acme"] = bad
    assert limits() == [50, 100]
    assert "A plan's `limits` must be like" in caplog.text
    with pytest.raises(ValueError, match="plan"):
        grant("p", key="acme", amount=1)


def test_usage_by_key_needs_policies_that_the_key_fits():
    make_policy("users", "5/min", per="user")
    for names in ([], ["p", "users"]):
        with pytest.raises(ValueError, match="the same `per`"):
            usage(*names, key="acme")
