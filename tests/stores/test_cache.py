"""The cache store's locks and clock, and the failures that cache backends keep quiet about."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from django.core.cache.backends.memcached import PyMemcacheCache

from ratelimits.stores import cache as cache_store
from ratelimits.stores.base import StoreDown, StoreError
from ratelimits.utils.aio import run_sync
from ratelimits.utils.clock import now_ms
from tests.servers import Memcached
from tests.support.stores import charge, new_key, open_store, order


@pytest.fixture
def cache(memcached):
    return PyMemcacheCache(memcached.cache["LOCATION"], {})


def test_an_abandoned_lock_is_broken_and_the_count_stays_exact(memcached, cache):
    store = open_store(memcached.cache, TIMEOUT=1)
    cache.set("rl1:key{a}!", "a killed worker", 600)
    entries = [("first{a}", order("9/hour")), ("key{a}", order("5/hour"))]  # Waiters also meet each other's locks.
    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(lambda _: run_sync(store.run(entries, False))[1][1][0], range(8))) == 3


def test_a_cache_that_hides_its_failed_writes_is_an_error(memcached, monkeypatch):
    monkeypatch.setattr(PyMemcacheCache, "add", lambda *args: False)
    with pytest.raises(StoreError, match="takes no writes"):
        charge(open_store(memcached.cache, TIMEOUT=0.5), "key{a}")


def test_a_call_that_overran_writes_nothing_and_leaves_the_next_holders_lock(memcached, cache):
    store = open_store(memcached.cache, TIMEOUT=0.2)

    def slow(old):
        cache.set("rl1:name!", "the next holder")
        time.sleep(0.4)
        return b"stale"

    with pytest.raises(StoreError, match="No answer"):
        store.edit("name", slow, 60)
    store._threads.shutdown()
    assert cache.get_many(["rl1:name", "rl1:name!"]) == {"rl1:name!": "the next holder"}


@pytest.mark.parametrize("junk", [b"x", bytes(46), b"\1" * 500, "text", 7, ["a"], 10**30])
def test_garbage_reads_as_an_empty_budget(memcached, cache, junk):
    store = open_store(memcached.cache)
    for rate in ("5/hour", "5/hour bucket"):
        cache.set_many({"rl1:key{a}": junk, "rl1:clock": junk})
        assert [charge(store, "key{a}", rate).left for _ in range(2)] == [4, 3]


def test_a_machine_whose_clock_is_behind_follows_the_others(memcached, monkeypatch):
    first = charge(open_store(memcached.cache), new_key())
    monkeypatch.setattr(cache_store, "now_ms", lambda: now_ms() - 10_000)
    assert charge(open_store(memcached.cache), new_key()).whole_at >= first.whole_at


def test_a_dead_server_is_never_passed_over_in_silence(memcached):
    store = open_store(memcached.cache | {"OPTIONS": {"ignore_exc": True, "retry_attempts": 5}})
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: charge(store, new_key()), range(32)))
        memcached.stop()
        for _ in range(3):
            with pytest.raises(StoreError):
                charge(store, new_key())
        memcached.start()
        assert set(pool.map(lambda _: charge(store, new_key()).left, range(32))) == {99}


def test_the_probe_reaches_every_server_of_a_pool(tmp_path):
    with Memcached(tmp_path) as one, Memcached(tmp_path) as two:
        store = open_store(one.cache | {"LOCATION": [one.cache["LOCATION"], two.cache["LOCATION"]]})
        for server in (one, two):
            store.probe()
            server.stop()
            with pytest.raises(StoreError):
                store.probe()
            server.start()


def test_calls_queued_behind_a_frozen_server_do_not_each_wait(memcached):
    store = open_store(memcached.cache, TIMEOUT=0.5)
    memcached.freeze()

    async def crowd():
        calls = (store.run([(new_key(), order("5/hour"))], True) for _ in range(200))
        return await asyncio.gather(*calls, return_exceptions=True)

    assert sum(isinstance(error, StoreDown) for error in asyncio.run(crowd())) >= 200 - 32


def test_a_quota_longer_than_memcacheds_30_days_is_kept(memcached):
    store = open_store(memcached.cache)
    assert [charge(store, "key{a}", "2/366d").refused for _ in range(3)] == [0, 0, 1]


def test_a_cache_that_culls_keeps_more_than_its_default_300():
    store = open_store({"BACKEND": "django.core.cache.backends.locmem.LocMemCache", "LOCATION": "x"}, CACHE="default")
    keys = [new_key() for _ in range(400)]
    assert [charge(store, key).left for key in keys * 2] == [99] * 400 + [98] * 400
