"""The Lua ledger, the Python ledger and a naive model agree on random timelines."""

import random
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from django.test import override_settings

from ratelimits.conf import get_conf
from ratelimits.core.orders import Action, Order, Window
from ratelimits.core.rates import Rate, billing_period
from ratelimits.stores.config import shared_store
from ratelimits.stores.sqlite import LocalStore
from ratelimits.utils.aio import run_sync
from tests.support.stores import Seen, amended

START = 1_800_000_000_000


class Twins:
    def __init__(self, server):
        with override_settings(CACHES={"default": server.cache}):
            self.lua = shared_store(get_conf())
        self.python = LocalStore(None)

    def verdicts(self, now, *entries):
        answer = run_sync(self.python.run(entries, False, now))
        assert run_sync(self.lua.run(entries, False, now)) == answer
        return answer[1]

    def run(self, now, *entries):
        return [
            Seen(each.refused, max(order.capacity - each.used, 0), each.wait, each.reset_at, each.receipt)
            for (_, order), each in zip(entries, self.verdicts(now, *entries), strict=False)
        ]


@pytest.fixture
def twins(redis_server):
    return Twins(redis_server)


def next_calendar(rate, now):
    moment = datetime.fromtimestamp(now // 1000, UTC).replace(second=0)
    unit = str(rate.period)
    moment = moment if unit == "min" else moment.replace(minute=0, hour=moment.hour if unit == "hour" else 0)
    while True:
        moment += timedelta(seconds=min(rate.seconds, 86_400))
        if {"week": moment.weekday() == 0, "month": moment.day == 1}.get(unit, True):
            return int(moment.timestamp()) * 1000


class Model:
    """A plain list of [expiry, amount], straight from the definitions of the windows."""

    def __init__(self, rate):
        self.rate, self.charges = rate, []

    def used(self, now):
        return sum(amount for expiry, amount in self.charges if expiry > now)

    def charge(self, now, cost):
        period, live = self.rate.seconds * 1000, [expiry for expiry, _ in self.charges if expiry > now]
        expiry = {
            "rolling": lambda: now + period,
            "sliding": lambda: now - now % (period // 6) + period,
            "fixed": lambda: live[0] if live else now + period,
            "calendar": lambda: next_calendar(self.rate, now),
            "at once": lambda: now + 60_000,
        }[self.rate.window]()
        self.charges.append([expiry, cost])
        return self.charges[-1]


RATES = ["7/min", "300/hour", "9/min sliding", "8/30s fixed", "3 at once", "1000000000000/366d"]
RATES += [f"6/{unit} calendar" for unit in ("min", "hour", "day", "week", "month")]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("text", RATES)
def test_ledgers_follow_the_model_through_costs_and_refunds(twins, text, seed):
    rate, dice = Rate.parse(text), random.Random(seed)
    model, base, now, held = Model(rate), Order.of(rate), START + dice.randrange(10**11), []
    for _ in range(600):
        now += dice.choice([0, 1, dice.randrange(base.period // min(rate.amount, 300))])
        now += dice.randrange(2 * base.period) if dice.random() < 0.005 else 0
        if held and dice.random() < 0.2:
            order, charge = held.pop(dice.randrange(len(held)))
            twins.run(now, ("k", order))
            model.charges = [each for each in model.charges if each is not charge]
            continue
        cost = dice.choice([1, 1, 1, 1, 0, 2, dice.randrange(1, rate.amount // 20 + 3)])
        order = base._replace(cost=cost)
        [(refused, remaining, wait, reset_at, receipt)] = twins.run(now, ("k", order))
        assert refused == (model.used(now) + cost > rate.amount)
        if not refused and cost:
            held.append((amended(order, receipt, 0), model.charge(now, cost)))
        assert remaining == rate.amount - model.used(now)
        if rate.window != "at once":
            assert reset_at == max([now] + [expiry for expiry, _ in model.charges])
            if wait > 0:
                assert model.used(now + wait - 1) + cost > rate.amount >= model.used(now + wait) + cost


@pytest.mark.parametrize(
    "text", [*RATES[:4], *RATES[6:], "7/min bucket", "1000/s bucket burst 3", "3/day bucket burst 9"]
)
def test_a_request_is_refused_just_before_its_wait_ends_and_admitted_when_it_has(twins, text):
    dice, now, base, waits = random.Random(text), START, Order.of(Rate.parse(text)), 0
    while waits < 25:
        now += dice.randrange(base.period // base.amount // 3 + 1)
        order = base._replace(cost=dice.randrange(1, 4))
        [(refused, _, wait, _, _)] = twins.run(now, ("k", order))
        if refused:
            assert twins.run(now + wait - 1, ("k", order))[0][0]
            assert not twins.run(now + wait, ("k", order))[0][0]
            now, waits = now + wait, waits + 1


@pytest.mark.parametrize("seed", range(4))
def test_a_bucket_admits_what_the_textbook_bucket_does(twins, seed):
    dice, now, tokens = random.Random(seed), START, 10 * 60_000
    order = Order.of(Rate.parse("70/min bucket burst 10"))
    for _ in range(500):
        step, cost = dice.randrange(2500), dice.randrange(4)
        now, tokens = now + step, min(tokens + step * 70, 10 * 60_000)
        [(refused, remaining, *_)] = twins.run(now, ("k", order._replace(cost=cost)))
        assert refused == (tokens < cost * 60_000)
        tokens -= 0 if refused else cost * 60_000
        assert remaining == tokens // 60_000


@pytest.mark.parametrize("seed", range(16))
def test_the_twins_agree_on_any_mix_of_orders_edits_and_clocks(twins, seed):
    dice, now, held = random.Random(seed), START, []
    for _ in range(900):
        now += dice.choice([0, 3, 200, 4000, -50])
        if held and dice.random() < 0.4:
            key, order, receipt = held.pop(dice.randrange(len(held)))
            cost = dice.choice([0, 0, 0, order.cost, order.cost + 1, 40, 70_000, 10**12 * (seed % 2)])
            others = [
                order._replace(action=each, receipt=receipt, ahead_of=receipt, max_wait=0)
                for each in Action
                if each != Action.CHARGE
            ]
            entries = [(key, dice.choice([amended(order, receipt, cost, dice.random() < 0.2)] * 20 + others))]
        else:
            entries, action = [], dice.choice([Action.CHARGE] * 8 + [Action.PEEK, Action.AMEND])
            max_wait = dice.choice([0, 0, 0, 900, 10**7]) * (action == Action.CHARGE)
            for policy in sorted(dice.sample(range(4), dice.randrange(1, 4))):
                flags = {name: dice.random() < 0.3 for name in ("shadow", "count_refused", "provisional")}
                for period in (60_000, 600_000):
                    window, amount = dice.choice(list(Window)), dice.choice([5, 40, 300, 70_000])
                    order = Order(action, window, amount, amount, period, cost=dice.choice([0, 1, 1, 1, 7, 300]))
                    order = order._replace(policy=policy, stage=policy // 2, max_wait=max_wait, **flags)
                    entries.append((f"{now // 200_000}:{policy}:{period}:{window == Window.BUCKET}", order))
        for (key, order), verdict in zip(entries, twins.verdicts(now, *entries), strict=False):
            if verdict.receipt:
                held.append((key, order._replace(old_cost=0, was_provisional=False), verdict.receipt))


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("text", [text for text in RATES if "once" not in text])
def test_settling_is_as_if_the_true_cost_had_been_charged(twins, text, seed):
    rate, dice = Rate.parse(text), random.Random(seed)
    model, base, now, held = Model(rate), Order.of(rate), START + dice.randrange(10**11), []
    for _ in range(600):
        now += dice.choice([0, 1, dice.randrange(base.period // min(rate.amount, 60))])
        if held and dice.random() < 0.4:
            receipt, charge = dice.choice(held[-40:])
            cost = dice.choice([0, 0, 1, 2, dice.randrange(rate.amount // 10 + 9)]) or int(rate.window == "fixed")
            order, charge[1] = amended(base._replace(cost=charge[1]), receipt, cost), cost
            [(refused, remaining, wait, reset_at, same)] = twins.run(now, ("k", order))
            if receipt <= now and order.cost > order.old_cost:  # The excess is a new charge.
                held.append((same, model.charge(now, order.cost - order.old_cost)))
            else:
                assert (refused, same) == (0, receipt)
        else:
            order = base._replace(action=dice.choice([Action.CHARGE] * 9 + [Action.AMEND]))
            [(refused, remaining, wait, reset_at, receipt)] = twins.run(now, ("k", order))
            assert refused == (order.action == Action.CHARGE and model.used(now) >= rate.amount)
            if not refused:
                held.append((receipt, model.charge(now, 1)))
        assert remaining == max(rate.amount - model.used(now), 0)
        assert reset_at == max([now] + [expiry for expiry, amount in model.charges if amount])
        assert not wait or model.used(now + wait - 1) >= rate.amount > model.used(now + wait)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("other", ["9/min", "9/min sliding", "9/min fixed", "9/min calendar", "9/min bucket"])
def test_charges_that_wait_keep_their_order_and_every_limit(twins, other, seed):
    """A budget that knows nothing of the waiting admits each charge at the time that it was told to wait for."""
    dice, now, starts = random.Random(seed), START, []
    entries = [(text, Order.of(Rate.parse(text))) for text in (other, "1/s bucket burst 3")]
    for _ in range(300):
        now, cost, patience = now + dice.choice([0, 0, 900, 40_000]), dice.randrange(1, 4), dice.randrange(1, 200_000)
        verdicts = twins.verdicts(now, *((key, each._replace(cost=cost, max_wait=patience)) for key, each in entries))
        wait = max(verdict.wait if verdict.refused else verdict.delay for verdict in verdicts)
        assert any(verdict[0] for verdict in verdicts) == (wait > patience)
        if wait <= patience:
            starts.append((now + wait, cost))
    assert sum(cost for _, cost in starts) > 0.7 * 9 * (now - START) / 60_000
    for step, (start, cost) in enumerate(starts):
        assert start >= starts[max(step - 1, 0)][0]
        late = [(f"late {key}", order._replace(cost=cost)) for key, order in entries]
        assert all(not refused or wait <= 1 for refused, _, wait, _, _ in twins.run(start, *late))


@pytest.mark.slow
def test_a_long_ledger_is_settled_anywhere(twins):
    order, dice = Order.of(Rate.parse("10000000/hour")), random.Random(0)
    costs = {twins.run(START + 97 * step, ("k", order))[0][4]: 1 for step in range(700)}
    for _ in range(300):
        receipt, cost = dice.choice([*list(costs)[-3:], dice.choice(list(costs))]), dice.choice([0, 0, 5, 300, 70_000])
        settling = amended(order._replace(cost=costs[receipt]), receipt, cost)
        costs[receipt] = cost
        assert twins.run(START + 70_000, ("k", settling))[0][1] == order.amount - sum(costs.values())


@pytest.mark.slow
def test_a_rolling_ledger_is_exact_to_5000_charges_and_never_generous_past_them(twins):
    order = Order.of(Rate.parse("9000/hour"))
    times = [START + 97 * step for step in range(9000)]
    for now in times:
        assert not twins.run(now, ("k", order))[0][0]
    assert twins.run(times[-1], ("k", order))[0][0]
    peek = order._replace(action=Action.PEEK)
    for expired in (1, 2500, 5000):
        assert twins.run(times[expired - 1] + 3_600_000, ("k", peek))[0][1] == expired
    assert 6980 <= twins.run(times[6999] + 3_600_000, ("k", peek))[0][1] <= 7000


def test_months_end_where_the_calendar_says(twins):
    rate = Rate.parse("1/month")
    for year in (2027, 2028, 2100, 2399, 2400):
        for month in range(1, 13):
            first = int(datetime(year, month, 1, tzinfo=UTC).timestamp()) * 1000
            for now in (first - 1, first):
                assert twins.run(now, (str(now), Order.of(rate)))[0][3] == next_calendar(rate, now)


@pytest.mark.slow
@pytest.mark.parametrize("unit", ["min", "hour", "day", "week", "month"])
def test_the_twins_agree_while_billing_days_come_and_go(twins, unit):
    rate, dice, now = Rate.parse(f"70000/{unit} calendar"), random.Random(unit), START
    base, zone, started, held = Order.of(rate), ZoneInfo("America/Santiago"), None, []
    for _ in range(600):
        now += dice.choice([0, 1, -50, dice.randrange(base.period // 8)])
        if dice.random() < 0.1:
            started = dice.choice([None, datetime.fromtimestamp(dice.randrange(2 * 10**9), zone)])
        if held and dice.random() < 0.2:
            settling = {"cost": dice.randrange(600)} if dice.random() < 0.5 else {}
            twins.run(now, ("k", held.pop(dice.randrange(len(held)))._replace(**settling)))
        anchor, period = billing_period(rate.seconds, started, now) if started else (0, base.period)
        order = base._replace(cost=dice.choice([1, 300]), anchor=anchor, period=period)
        [(_, before, *_)] = twins.run(now, ("k", order._replace(action=Action.PEEK)))
        [(_, after, _, reset_at, receipt)] = twins.run(now, ("k", order))
        assert after == before - order.cost and now < reset_at
        held.append(amended(order, receipt, 0))


def test_charges_that_wait_fill_one_billing_period_after_another(twins):
    order = Order.of(Rate.parse("1/min calendar"))._replace(anchor=START + 7000, max_wait=600_000)
    assert [twins.verdicts(START, ("k", order))[0].delay for _ in range(4)] == [0, 7000, 67_000, 127_000]
    added = twins.run(START, ("k", order._replace(action=Action.AMEND, max_wait=0)))
    assert added[0][3] == START + 187_000


@pytest.mark.parametrize("skew", [-10_000, 10_000])
def test_a_worker_whose_clock_is_wrong_gains_nothing_on_billing_day(twins, skew):
    def ms(month, day):
        return int(datetime(2030, month, day, tzinfo=UTC).timestamp()) * 1000

    def charge(store_clock, worker_clock):
        anchor, period = billing_period(rate.seconds, datetime(2029, 1, 31, tzinfo=UTC), worker_clock)
        order = Order.of(rate)._replace(anchor=anchor, period=period)
        [(_, remaining, _, reset_at, _)] = twins.run(store_clock, ("k", order))
        return remaining, reset_at

    rate, turn = Rate.parse("9/month"), ms(2, 28)
    assert charge(turn - 1, turn - 1 + skew) == (8, turn)
    assert charge(turn, turn + skew) == (8, ms(3, 31))
    assert charge(turn - 5000, turn - 5000) == (7, ms(3, 31))  # A store that has no clock of its own.


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "charges", "most"),
    [
        ("1200/min fixed", 1200, 200),
        ("1200/min sliding", 1200, 200),
        ("100000/month", 500, 200),
        ("600/min bucket", 600, 200),
        ("2500/15min", 2500, 12_000),
    ],
)
def test_a_budget_is_small_and_expires(twins, redis_server, text, charges, most):
    order, key = Order.of(Rate.parse(text)), "0123456789:2592000{ip:2001:db8:1234:5678::/64}"
    for step in range(charges):
        twins.run(START + step * order.period // charges, (key, order))
    assert redis_server.client.memory_usage(f"rl1:{key}") <= most
    assert redis_server.client.pttl(f"rl1:{key}") > 0


@pytest.mark.slow
def test_a_smaller_tier_does_not_empty_a_bucket_that_it_shares(twins):
    large, small = Order.of(Rate.parse("100/min bucket")), Order.of(Rate.parse("10/min bucket"))
    passed = 0
    for now in range(START, START + 60_000, 6001):
        passed += sum(not twins.run(now, ("k", order))[0][0] for order in [small, *[large] * 100])
    assert passed == 190  # The full bucket, and what drained in 54 s.
