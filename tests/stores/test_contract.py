"""What every store does, called from sync and from async code."""

import asyncio
import itertools
import secrets
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from ratelimits.core.orders import LEASE, NEVER, Action
from ratelimits.stores.database import DatabaseStore
from ratelimits.stores.sqlite import LocalStore
from ratelimits.utils.aio import run_sync
from tests.servers import Memcached, Redis
from tests.support.stores import amended, charge, database_alias, decide, new_key, open_store, order
from tests.topologies import Cluster

START = 4_103_683_200_000  # Friday 15 January 2100, 08:00 UTC: no store's own clock has passed it.
SECOND, MINUTE, HOUR, DAY = 1000, 60_000, 3_600_000, 86_400_000


def every_store(test):
    """For what a store can get wrong. The arithmetic needs only one store for each ledger: Python's and Lua's."""
    names = ["local", "django-redis", "RedisCache", "cluster", "memcached", "postgres", "mariadb"]
    return pytest.mark.parametrize("store", names, indirect=True, scope="module")(test)


def pytest_generate_tests(metafunc):
    if not any(mark.args[0] == "store" for mark in metafunc.definition.iter_markers("parametrize")):
        metafunc.parametrize("store", ["local", "django-redis"], indirect=True, scope="module")


@pytest.fixture(scope="module")
def store(request, tmp_path_factory, django_db_blocker):
    folder = tmp_path_factory.mktemp("store")
    if request.param == "local":
        yield LocalStore(folder / "counts.sqlite3")
    elif request.param in ("postgres", "mariadb"):
        with database_alias(request.getfixturevalue(request.param).create(), django_db_blocker) as alias:
            yield DatabaseStore(alias, 20)
    elif request.param == "cluster":
        with Cluster(folder) as cluster:
            yield open_store(CLUSTER=cluster.url)
    else:
        with (Memcached if request.param == "memcached" else Redis)(folder) as server:
            django = {"BACKEND": "django.core.cache.backends.redis.RedisCache"} if request.param == "RedisCache" else {}
            yield open_store(server.cache | django)


@pytest.fixture
def run(store):
    """``run(ms, *orders)`` puts each order to a budget of its own, the same for each position, of one caller.

    Its calls come from sync and from async code by turns.
    """
    key, turns = new_key(), itertools.cycle([False, True])

    def run(at, *orders):
        aio = next(turns)
        work = decide(store, [(f"{position}{key}", each) for position, each in enumerate(orders)], aio, START + at)
        verdicts = asyncio.run(work) if aio else run_sync(work)
        return verdicts if len(orders) > 1 else verdicts[0]

    return run


@pytest.mark.parametrize(
    ("rate", "free_at", "left_then"),
    [
        ("2/min", 75 * SECOND, 0),
        ("2/min sliding", 70 * SECOND, 0),
        ("2/min fixed", 75 * SECOND, 1),
        ("2/min calendar", MINUTE, 1),
        ("2/hour calendar", HOUR, 1),
        ("2/day calendar", 16 * HOUR, 1),
        ("2/week calendar", 2 * DAY + 16 * HOUR, 1),
        ("2/month", 16 * DAY + 16 * HOUR, 1),
        ("2/min bucket", 45 * SECOND, 0),
        ("1/min bucket burst 2", 75 * SECOND, 0),
    ],
)
def test_each_window_refuses_until_the_wait_that_it_gave(run, rate, free_at, left_then):
    assert run(15 * SECOND, order(rate))[:2] == (0, 1)
    assert run(25 * SECOND, order(rate))[:2] == (0, 0)
    assert run(30 * SECOND, order(rate))[:3] == (1, 0, free_at - 30 * SECOND)
    assert run(free_at - 1, order(rate))[:3] == (1, 0, 1)
    assert run(free_at, order(rate))[:2] == (0, left_then)


@every_store
def test_a_calendar_window_turns_over_at_its_anchor(run):
    monthly = order("1/month", anchor=START + 3 * DAY, period=31 * DAY)
    assert run(0, monthly)[:2] == (0, 0)
    assert run(3 * DAY - 1, monthly)[:3] == (1, 0, 1)
    assert run(3 * DAY, monthly)[:4] == (0, 0, 31 * DAY, START + 34 * DAY)


@pytest.mark.parametrize("rate", ["60/min", "60/min sliding", "60/min fixed", "60/min calendar", "60/min bucket"])
def test_costs_refunds_peeks_and_clearing(run, rate):
    first = run(0, order(rate, cost=50))
    assert run(0, order(rate, cost=50))[:2] == (1, 10)
    assert run(0, order(rate, cost=61))[:3] == (1, 10, NEVER)
    assert run(0, order(rate, cost=10, action=Action.PEEK))[:2] == (0, 10)
    assert run(0, order(rate, cost=10))[:2] == (0, 0)
    assert run(0, order(rate, cost=0))[:2] == (0, 0)
    assert run(0, amended(order(rate, cost=50), first.receipt, 0)).left == 50
    assert run(0, order(rate, action=Action.CLEAR)).left == 60
    assert run(0, order(rate)).left == 59


@every_store
def test_amending_and_waiting(run):
    first = order("60/min bucket", cost=10)
    settled = run(0, amended(first, run(0, first).receipt, 90))
    assert (settled.left, settled.wait, settled.receipt) == (0, 31 * SECOND, START + 90 * SECOND)
    waiting = run(SECOND, order("60/min bucket", max_wait=MINUTE))
    assert (waiting.refused, waiting.receipt) == (False, START + 91 * SECOND)


@every_store
def test_a_peek_that_does_not_fit_refuses_its_stage_and_no_refusal_counts(run):
    orders = order("5/min", count_refused=True), order("1/min", cost=2, action=Action.PEEK)
    assert [(each.refused, each.left) for each in run(0, *orders)] == [(False, 5), (True, 1)]


def test_a_refund_that_comes_after_its_charge_expired_takes_no_other(run):
    old = run(0, order("2/min"))
    run(MINUTE, order("2/min"))
    assert run(MINUTE, amended(order("2/min"), old.receipt, 0)).left == 1


@every_store
def test_a_refusal_charges_no_other_limit(run):
    answers = [run(0, order("2/min", policy=1), order("100/hour", policy=2)) for _ in range(5)]
    assert [minute.refused for minute, _ in answers] == [0, 0, 1, 1, 1]
    assert answers[-1][1].left == 98


def test_a_raised_amount_keeps_the_counts(run):
    assert [run(0, order("2/hour")).refused for _ in range(4)] == [0, 0, 1, 1]
    assert [run(0, order("3/hour sliding")).refused for _ in range(2)] == [0, 1]


def test_nobody_waits_a_period_for_a_provisional_charge(run):
    pending = order("1/hour", provisional=True)
    receipt = run(0, pending).receipt
    assert run(0, pending)[:3] == (1, 0, SECOND)
    run(0, amended(pending, receipt, 1))
    assert run(0, pending)[:3] == (1, 0, HOUR)


@pytest.mark.parametrize("rate", ["1/hour", "1/hour bucket"])
def test_a_provisional_amendment_renews_its_lease(run, rate):
    pending = order(rate, provisional=True)
    run(LEASE // 2, amended(pending, run(0, pending).receipt, 1, provisional=True))
    assert run(LEASE, pending)[:3] == (1, 0, SECOND)


def test_a_charge_that_nobody_amends_stays(run):
    run(0, order("1/hour", provisional=True))
    assert run(LEASE, order("1/hour", provisional=True))[:3] == (1, 0, HOUR - LEASE)


@every_store
def test_a_slot_is_released_renewed_or_runs_out(run):
    slot = order("1 at once")
    held = run(0, slot)
    assert run(0, slot)[:3] == (1, 0, SECOND)
    run(1, amended(slot, held.receipt, 0))
    held = run(1, slot)
    assert not held.refused
    run(LEASE // 2, slot._replace(action=Action.RENEW, receipt=held.receipt))
    assert run(LEASE + 1, slot).refused
    assert not run(LEASE // 2 + LEASE, slot).refused


def test_a_shadow_policy_binds_no_other(run):
    answers = [run(0, order("1/min", policy=1, shadow=True), order("3/min", policy=2)) for _ in range(4)]
    assert [(shadow.refused, live.refused, live.left) for shadow, live in answers] == [
        (0, 0, 2),
        (1, 0, 1),
        (1, 0, 0),
        (1, 1, 0),
    ]


def test_refusals_that_count_charge_their_own_policy_only(run):
    orders = [order(rate, policy=1, count_refused=True) for rate in ("1/min", "10/hour")] + [order("10/day", policy=2)]
    run(0, *orders)
    minute, hour, other = run(30 * SECOND, *orders)
    assert (minute.refused, minute.wait, hour.left, other.left) == (1, MINUTE, 8, 9)


@every_store
def test_a_refusal_leaves_earlier_stages_charged_and_later_ones_unanswered(run):
    orders = order("3/min", policy=1), order("1/min", policy=2, stage=1)
    answers = [[(verdict.refused, verdict.left) for verdict in run(0, *orders)] for _ in range(4)]
    assert answers == [[(0, 2), (0, 0)], [(0, 1), (1, 0)], [(0, 0), (1, 0)], [(1, 0)]]


@pytest.mark.parametrize("rate", ["2/min", "2/min sliding", "2/min fixed", "2/min calendar", "2/min bucket"])
def test_a_clock_that_is_behind_admits_no_more(run, rate):
    assert [run(at, order(rate)).refused for at in (SECOND, -9 * SECOND, SECOND, -9 * SECOND)] == [0, 0, 1, 1]


@every_store
def test_a_long_ledger_stays_exact(run):
    assert [run(at * SECOND, order("70/hour")).refused for at in range(72)] == [0] * 70 + [1, 1]
    assert run(HOUR + 9 * SECOND, order("70/hour")).left == 9


@every_store
def test_with_no_time_given_the_store_reads_a_clock(store):
    before = time.time()
    assert before - 1 <= charge(store, new_key(), "1/hour").reset_at / 1000 - 3600 <= time.time() + 1


@every_store
def test_threads_and_tasks_together_pass_exactly_the_amount(store):
    key = new_key()

    async def tasks():
        answers = await asyncio.gather(*(store.run([(key, order("50/hour"))], True) for _ in range(60)))
        return [verdicts[0][0] for _, verdicts in answers]

    with ThreadPoolExecutor(8) as pool:
        by_threads = pool.map(lambda _: charge(store, key, "50/hour").refused, range(60))
        assert [*asyncio.run(tasks()), *by_threads].count(0) == 50


@every_store
def test_a_budget_is_cleared_and_a_quota_outlasts_months(run):
    assert [run(at * 100 * DAY, order("2/366d")).refused for at in range(3)] == [0, 0, 1]
    run(200 * DAY, order("2/366d", action=Action.CLEAR))
    assert run(200 * DAY, order("2/366d")).left == 1


@every_store
def test_keys_that_differ_in_case_or_accent_or_only_at_their_end_are_apart(store):
    start = secrets.token_hex(60)
    assert {charge(store, f"{{{start}{end}}}").left for end in ("a", "A", "á", "'", "%s", "\\", "😀")} == {99}


@every_store
def test_documents(store):
    name = secrets.token_hex(8)
    for _ in range(2):
        store.edit(name, lambda old: (old or b"") + b"\0\xff", 60)
    assert store.read([name, "absent"]) == [b"\0\xff\0\xff", None]
    assert store.read([]) == []


@every_store
def test_parallel_edits_lose_nothing(store):
    name = secrets.token_hex(8)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: store.edit(name, lambda old: (old or b"") + b"x", 60), range(16)))
    assert store.read([name]) == [b"x" * 16]


@every_store
def test_find_takes_its_text_literally(store):
    mark = secrets.token_hex(8)
    keys = [f"a{{{mark}[*]{number}}}" for number in range(9)]
    for key in (*keys, f"a{{{mark}*}}"):
        charge(store, key)
    if store.description.startswith("cache"):
        assert store.find(mark, 100) is None
    else:
        assert sorted(store.find(f"{mark}[*]", 100)) == keys
        assert len(store.find(mark, 4)) == 4


@every_store
def test_a_store_that_is_well_passes_the_probe_and_keeps_its_counts(store):
    charge(store, key := new_key())
    store.probe()
    assert charge(store, key).left == 98
