"""Who gets a connection to Redis, and how threads and event loops wait for one and for its reply."""

import asyncio
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from ratelimits.stores.base import StoreError
from ratelimits.stores.redis import connections
from tests.sites import ROOT
from tests.support import stores
from tests.support.stores import charge, open_store
from tests.topologies import Relay


async def acharge(store, key, rate="100/hour"):
    """What is left."""
    return (await stores.acharge(store, key, rate)).left


@pytest.fixture
def one_connection(monkeypatch):
    monkeypatch.setattr(connections, "MAX_CONNECTIONS", 1)


def test_threads_and_tasks_are_served_in_the_order_that_they_came(redis_server, one_connection):
    store = open_store(redis_server.cache)

    async def queue(threads):
        loop, calls = asyncio.get_running_loop(), []
        for number in range(8):
            in_thread = number % 2 and loop.run_in_executor(threads, lambda: charge(store, "turn{a}").left)
            calls.append(in_thread or asyncio.create_task(acharge(store, "turn{a}")))
            await asyncio.sleep(0.1)
        redis_server.thaw()
        return await asyncio.gather(*calls)

    store.probe()
    redis_server.freeze()
    with ThreadPoolExecutor(4) as threads:
        assert asyncio.run(queue(threads)) == list(range(99, 91, -1))


def test_a_task_that_calls_again_at_once_joins_the_end_of_the_queue(redis_server, one_connection):
    served = []

    async def client(store, name):
        for _ in range(3):
            await acharge(store, "again{a}")
            served.append(name)

    async def crowd(store):
        await asyncio.gather(*(client(store, name) for name in "abc"))

    with Relay(redis_server, delay=0.05) as relay:
        charge(store := open_store(relay.cache), "again{a}")
        asyncio.run(crowd(store))
    assert "".join(served) == "abcabcabc"


@pytest.mark.slow
def test_a_long_queue_that_moves_is_no_failure(redis_server, one_connection):
    async def crowd(store):
        return await asyncio.gather(*(acharge(store, "long{a}") for _ in range(70)))

    with Relay(redis_server, delay=0.05) as relay:
        (store := open_store(relay.cache, TIMEOUT=1)).probe()
        assert asyncio.run(crowd(store)) == list(range(99, 29, -1))


def test_those_who_queue_behind_a_failure_do_not_each_wait_as_long(redis_server, one_connection):
    store = open_store(redis_server.cache, TIMEOUT=1)
    charge(store, "behind{a}")

    async def crowd():
        return await asyncio.gather(*(acharge(store, "behind{a}") for _ in range(50)), return_exceptions=True)

    redis_server.freeze()
    first, *others = map(str, asyncio.run(crowd()))
    redis_server.thaw()
    assert "did not answer" in first
    assert all("waited for a connection" in other for other in others)
    assert charge(store, "behind{a}").left == 97


def test_cancelled_calls_give_their_connections_back(redis_server, one_connection):
    store = open_store(redis_server.cache, TIMEOUT=1)

    async def cancel_at_every_step():
        for steps in range(12):
            tasks = [asyncio.create_task(acharge(store, "gone{a}", "9999/hour")) for _ in range(4)]
            for task in tasks[::-1] if steps % 2 else tasks:
                for _ in range(steps):
                    await asyncio.sleep(0)
                task.cancel()
            await asyncio.wait(tasks)
            assert await acharge(store, "kept{a}") == 99 - steps

    asyncio.run(cancel_at_every_step())


@pytest.mark.slow
def test_sync_code_that_blocks_the_holders_event_loop_gives_up(redis_server, one_connection):
    async def block(store):
        holder = asyncio.create_task(acharge(store, "held{a}"))
        await asyncio.sleep(0)
        with pytest.raises(StoreError, match="stayed busy"):
            charge(store, "held{a}")
        return await holder

    with Relay(redis_server, delay=0.05) as relay:
        charge(store := open_store(relay.cache, TIMEOUT=0.5), "held{a}")
        assert asyncio.run(block(store)) == 98


def test_a_full_default_executor_holds_up_no_call(redis_server):
    store, done = open_store(redis_server.cache), threading.Event()

    async def crowd():
        loop = asyncio.get_running_loop()
        loop.set_default_executor(ThreadPoolExecutor(1))
        loop.run_in_executor(None, done.wait)
        try:
            return await asyncio.wait_for(asyncio.gather(*(acharge(store, "full{a}") for _ in range(100))), 10)
        finally:
            done.set()

    assert sorted(asyncio.run(crowd())) == list(range(100))


def test_the_event_loop_runs_on_while_half_of_a_reply_is_missing(redis_server):
    async def ticks_during_a_call(store):
        call, ticks = asyncio.create_task(acharge(store, "half{a}")), 0
        while not call.done():
            ticks += await asyncio.sleep(0.01, 1)
        return await call, ticks > 20

    with Relay(redis_server) as relay:
        charge(store := open_store(relay.cache), "half{a}")
        relay.cutting, relay.pause = True, 1
        assert asyncio.run(ticks_during_a_call(store)) == (98, True)


def test_a_reply_that_came_while_the_event_loop_was_blocked_is_no_timeout(redis_server):
    async def block(store):
        call = asyncio.create_task(acharge(store, "slow{a}"))
        await asyncio.sleep(0)
        time.sleep(1)
        return await call

    with Relay(redis_server, delay=0.05) as relay:
        charge(store := open_store(relay.cache, TIMEOUT=0.5), "slow{a}")
        assert asyncio.run(block(store)) == 98


WITHOUT_UNIX = """
import asyncio, select, sys, django
del select.poll
django.setup()
from tests.support import stores
from tests.support.stores import charge, open_store, order

class Loop(asyncio.SelectorEventLoop):
    def add_reader(self, *args):
        raise NotImplementedError

store = open_store({"BACKEND": "django_redis.cache.RedisCache", "LOCATION": sys.argv[1]})
_, [verdict] = Loop().run_until_complete(store.run([("key{a}", order("100/hour"))], aio=True))
print(100 - verdict.used, charge(store, "key{a}").left)
"""


@pytest.mark.slow
def test_it_counts_without_the_calls_that_windows_lacks(redis_server):
    with Relay(redis_server, delay=0.01) as relay:
        command = [sys.executable, "-c", WITHOUT_UNIX, relay.cache["LOCATION"]]
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=60)
    assert done.stdout == "99 98\n", done.stderr
