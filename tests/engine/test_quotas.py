"""Quotas that a site can bill from: estimates, settling, resets, outages and usage records."""

import pickle
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from itertools import product

import pytest
from asgiref.sync import async_to_sync
from django.http import StreamingHttpResponse
from django.urls import path

from ratelimits import Plan, RateLimited, acharge, asettle, charge, hold, peek, reset, settle
from ratelimits.models import Policy, UsageRecord
from ratelimits.signals import budget_low
from tests.helpers import make_policy
from tests.servers import wait_until
from tests.support import billing, internals
from tests.support.clients import hang_up, wait

pytestmark = [pytest.mark.django_db, pytest.mark.urls(__name__)]
FEBRUARY = datetime(2030, 2, 1, tzinfo=UTC)


def stream(request):
    def answer():
        yield "a"
        if "cost" in request.GET:
            settle("tokens", request=request, cost=int(request.GET["cost"]))

    return StreamingHttpResponse(answer())


urlpatterns = [path("stream", stream)]


def team(request):
    return "acme"


def estimate(request):
    return 4000


@pytest.fixture(autouse=True)
def _site(settings):
    functions = {"KEYS": {"team": f"{__name__}.team"}, "COSTS": {"estimate": f"{__name__}.estimate"}}
    settings.RATELIMITS = functions | {"PLANS": {"team": billing.PLANS["team"]}}
    billing.subscriptions.clear()


@pytest.fixture
def warnings():
    def receive(percent, **arguments):
        received.append(percent)

    received = []
    budget_low.connect(receive)
    yield received
    budget_low.disconnect(receive)


def tokens(*limits, **fields):
    return make_policy("tokens", *limits or ["10000/month"], **{"per": "team"} | fields)


def spend(**arguments):
    return charge("tokens", key="acme", **arguments)


def left():
    return peek("tokens", key="acme").remaining


def recorded():
    """The oldest first."""
    return [record.used for record in UsageRecord.objects.for_key("tokens", "acme")][::-1]


def test_a_record_has_the_period_and_outlives_it_and_the_policy(clock):
    tokens("100/min", "10000/month", tiers={"pro": ["20000/month"]})
    billing.subscriptions["acme"] = Plan("pro", datetime(2029, 5, 31, 9, tzinfo=UTC))
    spend(cost=30)
    async_to_sync(acharge)("tokens", key="acme", cost=12)
    charge("tokens", key="other", cost=7)
    clock.tick(timedelta(days=31))
    spend(cost=5)
    Policy.objects.all().delete()
    new, old = UsageRecord.objects.for_key("tokens", "acme")
    assert (old.customer, old.used, old.limit, old.plan, new.used) == ("team:acme", 42, 20000, "pro", 5)
    assert [(each.month, each.day, each.hour) for each in (old.starts, old.ends, new.starts, new.ends)] == [
        (12, 31, 9),
        (1, 31, 9),
        (1, 31, 9),
        (2, 28, 9),
    ]


def test_a_window_with_no_periods_has_a_record_a_day_and_an_address_none(clock):
    tokens("100/30d")
    make_policy("address", "100/month", per="ip")
    for _ in range(2):
        spend(cost=3)
        charge("address", key="192.0.2.1")
        clock.tick(timedelta(days=1))
    assert (recorded(), UsageRecord.objects.count()) == ([3, 6], 2)


@pytest.mark.parametrize("day", [10, 25])
def test_when_the_billing_day_moves_no_use_is_in_two_records(clock, day):
    tokens()
    billing.subscriptions["acme"] = Plan(started=datetime(2029, 1, 20, tzinfo=UTC))
    spend(cost=300)
    billing.subscriptions["acme"] = Plan(started=datetime(2029, 1, day, tzinfo=UTC))
    for days in (0, 21):
        clock.tick(timedelta(days=days))
        spend(cost=5)
    assert sum(recorded()) == 310


@pytest.mark.parametrize(
    ("given", "seconds", "cost", "expected"),
    [
        ({"estimate": 500}, 5, 700, [10, 700]),
        ({"estimate": 500}, 5, 100, [10, 100]),
        ({"estimate": 500}, 600, 700, [10, 700]),
        ({"cost": 500}, 5, 700, [510, 200]),
        ({"cost": 500}, 5, 100, [110]),
    ],
)
def test_a_job_that_spans_a_months_end_is_recorded_once(clock, given, seconds, cost, expected):
    tokens()
    clock.move_to(FEBRUARY - timedelta(seconds=seconds))
    decision = spend(**given)
    clock.tick(seconds - 1)
    spend(cost=10)
    clock.tick(2)
    for _ in range(2):
        settle("tokens", decision=decision, cost=cost)
        assert recorded() == expected
    assert left() == 10_000 - sum(expected[1:])


@pytest.mark.parametrize(("given", "cost"), list(product(["estimate", "cost"], [100, 900])))
def test_so_is_one_settled_on_a_slow_clock_just_after_the_month_has_ended(clock, given, cost):
    tokens()
    clock.move_to(FEBRUARY - timedelta(seconds=1))
    decision = spend(**{given: 500})
    clock.move_to(FEBRUARY + timedelta(milliseconds=10))
    spend(cost=10)
    clock.move_to(FEBRUARY - timedelta(milliseconds=10))
    settle("tokens", decision=decision, cost=cost)
    clock.move_to(FEBRUARY + timedelta(seconds=1))
    spend(cost=1)
    assert (recorded(), left()) == ([cost, 11], 10_000 - 11)


@pytest.mark.parametrize("apart", [0, 0.1])
def test_a_periods_last_verdict_is_recorded_whichever_thread_notes_last(clock, apart):
    tokens()
    clock.move_to(FEBRUARY - timedelta(seconds=0.5))
    with internals.verdicts_noted_last_first():
        spend(cost=10)
        clock.tick(apart)
        spend(cost=5)
    clock.tick(1)
    internals.run_records_job()
    assert recorded() == [15]


def test_lowering_a_late_settlement_erases_no_other_charge(clock):
    tokens("1000/min fixed")
    decision = spend(cost=500)
    clock.tick(61)
    spend(cost=300)
    assert [settle("tokens", decision=decision, cost=each).remaining for each in (700, 100)] == [500, 700]


@pytest.mark.parametrize("rate", ["10000/month", "10000/day", "10000/day fixed", "10000/day bucket"])
@pytest.mark.parametrize("given", ["cost", "estimate"])
def test_a_charge_from_before_a_reset_leaves_the_new_budget_alone(clock, rate, given):
    tokens(rate)
    decision = spend(**{given: 4000})
    reset("tokens", key="acme")
    later = spend(cost=3000)
    settle("tokens", decision=decision, cost=100)
    assert (left(), recorded()) == (7000, [100, 3000] if "month" in rate else [])
    assert settle("tokens", decision=later, cost=1000).remaining == 9000


def test_copies_of_a_decision_and_repeats_of_an_id_are_one_charge(each_store):
    tokens(durable=each_store != "memcached")
    spend(cost=1000)
    decision = spend(estimate=4000)
    sent = pickle.dumps(decision)
    for copy in (pickle.loads(sent), pickle.loads(sent), decision):
        settle("tokens", decision=copy, cost=100)
        assert left() == 8900
    for cost in (700, 700, 50):
        settle("tokens", key="acme", cost=cost, id="job-41")
        assert left() == 8900 - cost
    async_to_sync(asettle)("tokens", key="acme", cost=5, id=42)
    assert left() == 8845


def test_open_streams_bring_a_short_wait_and_no_ban_warning_or_record(client, clock, warnings):
    tokens(routes="/stream", cost="estimate", ban="1d", warn_at=50)
    first, second = client.get("/stream?cost=2"), client.get("/stream")
    for _ in range(3):
        clock.tick(30)
        internals.renew_leases()
    assert (wait(client.get("/stream")), recorded(), warnings) == (1, [], [])
    first.getvalue()
    assert recorded() == [2]
    hang_up(second)  # It was never settled, so its estimate stands.
    assert (recorded(), client.get("/stream?cost=0").getvalue()) == ([4002], b"a")


def test_an_estimate_in_code_ends_with_its_hold_or_its_lease(clock):
    tokens()
    with hold("tokens", key="acme", estimate=6000):
        assert (peek("tokens", key="acme", cost=6000).retry_after, recorded()) == (1, [])
    assert recorded() == [6000]
    spend(estimate=4000)
    assert peek("tokens", key="acme").retry_after == 1
    clock.tick(61)
    assert peek("tokens", key="acme").reset_at == FEBRUARY
    with pytest.raises(ValueError, match="not both"):
        spend(cost=1, estimate=1)


def test_warnings_follow_settled_use_once_for_each_mark_in_a_period(clock, warnings):
    tokens(warn_at=[50, 80])
    for cost in (50, 50, 1000):
        settle("tokens", decision=spend(estimate=8192), cost=cost)
    assert warnings == []
    large = spend(cost=8000)
    assert warnings == [50, 80]
    settle("tokens", decision=large, cost=0)
    spend(cost=8000)
    assert warnings == [50, 80]
    for start_again in (lambda: reset("tokens", key="acme"), lambda: clock.move_to(FEBRUARY)):
        start_again()
        spend(cost=5000)
    assert warnings == [50, 80, 50, 50]


def test_an_outage_starts_from_what_was_seen_and_its_use_counts_afterwards(caplog):
    outage = internals.use_store_that_can_fail()
    tokens("20/month")
    make_policy("short", "1/min", per="team", ban="1h")
    spend(cost=12)
    before = spend(estimate=5)
    pickled = pickle.dumps(spend(estimate=1))
    for _ in range(2):
        with suppress(RateLimited):
            charge("short", key="acme")
    with outage():
        assert peek("short", key="acme").retry_after > 3000
        settle("tokens", decision=before, cost=2)
        during = spend(estimate=4)
        with pytest.raises(RateLimited):
            spend(cost=2)
        for _ in range(2):
            settle("tokens", decision=pickle.loads(pickled), cost=0)
            settle("tokens", key="acme", cost=1, id="job")
    wait_until(lambda: "is back" in caplog.text)
    settle("tokens", decision=during, cost=3)
    assert (left(), recorded()) == (2, [18])
