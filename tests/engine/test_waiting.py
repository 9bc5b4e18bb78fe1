"""``wait=`` on ``charge`` and ``hold``."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from asgiref.sync import async_to_sync

from ratelimits import RateLimited, acharge, ahold, apeek, charge, hold, peek, settle
from ratelimits.models import Override
from ratelimits.signals import request_refused
from tests.helpers import make_policy
from tests.servers import free_port, wait_until
from tests.support.clients import START
from tests.support.internals import instead_of_waiting

pytestmark = pytest.mark.django_db
KEY = "192.0.2.1"


def partner(*limits, **fields):
    make_policy("partner", *limits, **{"per": []} | fields)
    peek("partner", key=KEY if "per" in fields else None)  # Other threads cannot read the test's transaction.


@pytest.fixture
def naps(clock, monkeypatch):
    """The length of each sleep. None takes any time, so the callers all come at the same instant."""
    instead_of_waiting(monkeypatch, (lengths := []).append)
    return lengths


@pytest.fixture(params=["sync", "async"])
def pace(request):
    return charge if request.param == "sync" else async_to_sync(acharge)


@pytest.mark.parametrize(
    ("limits", "expected"),
    [
        (["10/s bucket burst 1"], [0.1, 0.2, 0.3, 0.4, 0.5]),
        (["300/s bucket burst 1"], [0.004, 0.007, 0.01, 0.014, 0.017]),
        *(([f"2/min {window}"], [60, 60, 120, 120]) for window in ("rolling", "sliding", "fixed", "calendar")),
        (["3/min", "1/s bucket"], [1, 2, 60, 60.999, 62]),
    ],
)
def test_each_waiter_sleeps_once_until_its_own_turn(pace, naps, limits, expected):
    partner(*limits)
    decisions = [pace("partner", wait=200) for _ in range(6)]
    assert naps == pytest.approx(expected, abs=0.0011)
    assert {(each.allowed, each.retry_after) for each in decisions} == {(True, 0)}


def test_a_wait_that_cannot_succeed_raises_at_once_and_charges_nothing(pace, naps):
    partner("1/s bucket", count_refused=True)
    for _ in range(4):
        pace("partner", wait=3)
    for arguments in {"wait": 3.9}, {"wait": float("inf"), "cost": 2}:
        with pytest.raises(RateLimited) as refused:
            pace("partner", **arguments)
        assert refused.value.decision.retry_after == (None if "cost" in arguments else 4)
    pace("partner", wait=4)
    assert naps == [1, 2, 3, 4]


@pytest.mark.parametrize("window", ["rolling", "bucket"])
def test_small_charges_do_not_overtake_a_large_one_that_waits(naps, clock, window):
    partner(f"10/min {window}")
    charge("partner", cost=6)
    charge("partner", cost=10, wait=60)
    clock.tick(naps[0] - 1)
    assert not peek("partner").allowed


def test_a_charge_that_waited_can_be_settled(naps):
    partner("60/min bucket")
    charge("partner", cost=60)
    settle("partner", decision=charge("partner", cost=50, wait=60), cost=5)
    charge("partner", wait=60)
    assert naps == [50, 6]


def test_nobody_waits_for_a_shadow_policy_or_a_block(pace, naps):
    partner("1/min", mode="shadow")
    assert all(pace("partner", wait=600).allowed for _ in range(3))
    partner("1/min", per="ip")
    Override.objects.create(subject=f"ip:{KEY}", action="block")
    with pytest.raises(RateLimited, match="blocked"):
        pace("partner", key=KEY, wait=600)
    assert not naps


@pytest.mark.parametrize("wait", [-1, "3", True, float("nan"), START])
def test_a_bad_wait(pace, wait):
    partner("1/min")
    with pytest.raises(ValueError, match="number of seconds"):
        pace("partner", wait=wait)


def test_parallel_waiters_each_get_a_turn_of_their_own(each_store, monkeypatch):
    partner("1/hour bucket", durable=each_store == "durable")
    instead_of_waiting(monkeypatch, (naps := []).append)
    with ThreadPoolExecutor(16) as threads:
        list(threads.map(lambda _: charge("partner", wait=86_400), range(16)))
    assert sorted(round(seconds / 3600) for seconds in naps) == [*range(1, 16)]


@pytest.mark.parametrize("window", ["rolling", "bucket"])
@pytest.mark.parametrize("counts", ["requests", "failures"])
def test_a_cancelled_waiter_gives_back_its_turn_and_its_slot(window, counts):
    async def held():
        async with ahold("partner", wait=86_400):
            pytest.fail("It had to wait.")

    async def cancel():
        await acharge("partner")
        tasks = [asyncio.create_task(work) for work in (acharge("partner", wait=86_400), held(), held())]
        await asyncio.sleep(0.3)
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        return [task.cancelled() for task in tasks], await apeek("partner")

    partner(f"1/hour {window}", "1 at once", counts=counts)
    cancelled, after = async_to_sync(cancel)()
    assert cancelled == [True] * 3
    assert 3500 < after.retry_after <= 3600
    assert after.budgets[1].remaining == 1


def test_the_turn_of_a_cancelled_waiter_is_not_given_out_twice():
    async def next_turns():
        tasks, turns = [], []
        for _ in range(4):
            tasks.append(asyncio.create_task(acharge("partner", wait=86_400)))
            await asyncio.sleep(0.05)
        for task in tasks[1], tasks[3], tasks[2]:
            task.cancel()
            await asyncio.wait([task])
            turns.append(round((await apeek("partner")).retry_after / 3600))
        return turns

    partner("1/hour bucket")
    assert async_to_sync(next_turns)() == [4, 3, 1]


def test_a_waiter_gets_what_work_in_progress_gives_back():
    partner("1/day", counts="failures")
    with ThreadPoolExecutor() as threads:
        with hold("partner"):
            waiter = threads.submit(charge, "partner", wait=30)
            time.sleep(0.1)
        assert waiter.result().allowed


@pytest.mark.slow
@pytest.mark.parametrize("limit", ["9/min", "1 at once"])
def test_a_waiter_outlasts_a_short_outage(count_in, redis_server, caplog, limit):
    def work():
        with hold("partner", wait=30) as decision:
            return decision.allowed

    count_in(redis_server)
    partner(limit, on_outage="refuse")
    redis_server.client.replicaof("127.0.0.1", free_port())
    with ThreadPoolExecutor() as threads:
        waiter = threads.submit(work)
        wait_until(lambda: "has failed" in caplog.text)
        redis_server.client.replicaof("NO", "ONE")
        assert waiter.result()
    assert not redis_server.client.keys("*queue*")


# Slots


def test_slots_go_to_waiters_in_the_order_that_they_came(each_store):
    async def work(name):
        for _ in range(2):  # It comes back at once, while the others sleep.
            async with ahold("partner", wait=60):
                served.append(name)
                await everyone_waits.wait()

    async def crowd():
        tasks = []
        for name in "abcd":
            tasks.append(asyncio.create_task(work(name)))
            await asyncio.sleep(0.3)
        everyone_waits.set()
        await asyncio.gather(*tasks)

    partner("1 at once", durable=each_store == "durable")
    served, everyone_waits = [], asyncio.Event()
    async_to_sync(crowd)()
    assert "".join(served) == "abcdabcd"


def test_a_waiter_for_a_slot_polls_gently_and_is_refused_once(naps):
    def count(decision, **arguments):
        refusals.append(decision)

    partner("1 at once")
    refusals = []
    request_refused.connect(count)
    with hold("partner"), pytest.raises(RateLimited), hold("partner", wait=2):
        pass
    request_refused.disconnect(count)
    assert (sum(naps), min(naps), len(refusals)) == (pytest.approx(2), 0.05, 1)
    with hold("partner", wait=2):
        assert sum(naps) == pytest.approx(2)


def test_a_waiter_for_a_slot_gives_up_when_a_rate_cannot_fit_in_time(naps):
    partner("1 at once", "1/hour")
    with hold("partner"), pytest.raises(RateLimited), hold("partner", wait=60):
        pass
    assert naps == [0.05]


def test_threads_never_hold_more_slots_than_there_are():
    def work(number):
        with hold("partner", wait=60):
            inside.append(number)
            most.append(len(inside))
            time.sleep(0.02)
            inside.remove(number)

    partner("3 at once")
    inside, most = [], []
    with ThreadPoolExecutor(12) as threads:
        list(threads.map(work, range(36)))
    assert (len(most), max(most)) == (36, 3)
