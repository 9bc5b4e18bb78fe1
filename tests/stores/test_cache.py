"""The cache store's locks and clock, and the failures that cache backends keep quiet about."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from django.core.cache.backends.memcached import PyMemcacheCache
from pymemcache import Client

from ratelimits.core.orders import CLEAR
from ratelimits.stores import cache as cache_store
from ratelimits.stores.base import StoreDown, StoreError
from ratelimits.utils.aio import run_sync
from ratelimits.utils.clock import now_ms
from tests.servers import Memcached
from tests.support.stores import charge, new_key, open_store, order


class OtherCache(PyMemcacheCache):
    """It gets the store for any cache, which locks, reads and sets as release 0.1 does."""


def other(cache):
    return cache | {"BACKEND": f"{__name__}.OtherCache"}


@pytest.fixture(params=[dict, other], ids=["pymemcache", "another backend"])
def backend(request, memcached):
    return request.param(memcached.cache)


@pytest.fixture
def cache(memcached):
    return PyMemcacheCache(memcached.cache["LOCATION"], {})


def test_an_abandoned_lock_is_broken_and_the_count_stays_exact(backend, cache):
    store = open_store(backend, TIMEOUT=1)
    cache.set("rl1:key{a}!", "a killed worker", 600)
    entries = [("first{a}", order("9/hour")), ("key{a}", order("5/hour"))]  # Waiters also meet each other's locks.
    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(lambda _: run_sync(store.run(entries, False))[1][1][0], range(8))) == 3


def test_a_cache_that_hides_its_failed_writes_is_an_error(backend, monkeypatch):
    monkeypatch.setattr(Client, "add", lambda *args, **kwargs: False)
    with pytest.raises(StoreError, match="takes no writes"):
        charge(open_store(backend, TIMEOUT=0.5), "key{a}")


def test_a_call_that_overran_writes_nothing_and_leaves_the_next_holders_lock(backend, cache):
    store = open_store(backend, TIMEOUT=0.2)

    def slow(old):
        cache.set("rl1:name!", "the next holder")
        time.sleep(0.4)
        return b"stale"

    with pytest.raises(StoreError, match="No answer"):
        store.edit("name", slow, 60)
    store._threads.shutdown()
    assert cache.get_many(["rl1:name", "rl1:name!"]) == {"rl1:name!": "the next holder"}


@pytest.mark.parametrize("junk", [b"x", bytes(46), b"\1" * 500, "text", 7, ["a"], 10**30])
def test_garbage_reads_as_an_empty_budget(backend, cache, junk):
    store = open_store(backend)
    for rate in ("5/hour", "5/hour bucket"):
        cache.set_many({"rl1:key{a}": junk, "rl1:clock": junk})
        assert [charge(store, "key{a}", rate).left for _ in range(2)] == [4, 3]


def test_a_machine_whose_clock_is_behind_follows_the_others(backend, monkeypatch):
    first = charge(open_store(backend), new_key())
    monkeypatch.setattr(cache_store, "now_ms", lambda: now_ms() - 10_000)
    assert charge(open_store(backend), new_key()).whole_at >= first.whole_at


def test_a_dead_server_is_never_passed_over_in_silence(memcached, backend):
    store = open_store(backend | {"OPTIONS": {"ignore_exc": True, "retry_attempts": 5}})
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


def test_calls_queued_behind_a_frozen_server_do_not_each_wait(memcached, backend):
    store = open_store(backend, TIMEOUT=0.5)
    memcached.freeze()

    async def crowd():
        calls = (store.run([(new_key(), order("5/hour"))], True) for _ in range(200))
        return await asyncio.gather(*calls, return_exceptions=True)

    assert sum(isinstance(error, StoreDown) for error in asyncio.run(crowd())) >= 200 - 32


def test_a_quota_longer_than_memcacheds_30_days_is_kept(backend):
    store = open_store(backend)
    assert [charge(store, "key{a}", "2/366d").refused for _ in range(3)] == [0, 0, 1]


def test_a_cache_that_culls_keeps_more_than_its_default_300():
    store = open_store({"BACKEND": "django.core.cache.backends.locmem.LocMemCache", "LOCATION": "x"}, CACHE="default")
    keys = [new_key() for _ in range(400)]
    assert [charge(store, key).left for key in keys * 2] == [99] * 400 + [98] * 400


def test_one_budget_waits_for_two_replies_on_the_callers_thread(memcached, monkeypatch):
    store, awaited = open_store(memcached.cache), []
    charge(store, "key{a}")

    def note(name, send):
        def method(*args, **kwargs):
            awaited.extend([] if kwargs.get("noreply") else [(name, threading.current_thread())])
            return send(*args, **kwargs)

        monkeypatch.setattr(Client, name, method)

    for name in ("add", "get_many", "gets_many", "set", "cas", "delete"):
        note(name, getattr(Client, name))
    assert run_sync(store.run([("key{a}", order("100/hour"))], False, now_ms()))[1][0][1] == 98
    assert awaited == [("gets_many", threading.current_thread()), ("cas", threading.current_thread())]


@pytest.mark.parametrize("servers", [1, 2])
def test_one_budget_several_budgets_and_the_released_locking_are_exact_together(tmp_path, servers):
    with Memcached(tmp_path) as one, Memcached(tmp_path) as two:
        cache = one.cache | {"LOCATION": [one.cache["LOCATION"], two.cache["LOCATION"]][:servers], "KEY_PREFIX": "site"}
        stores = [open_store(cache), open_store(cache), open_store(other(cache))]

        def client(number):
            entries = [(key, order("150/hour")) for key in ["site", "team"][: 1 + number % 2]]
            answers = [run_sync(stores[number % 3].run(entries, False))[1] for _ in range(10)]
            return sum(not verdicts[0][0] for verdicts in answers)

        with ThreadPoolExecutor(30) as pool:
            passed = list(pool.map(client, range(30)))
        assert sum(passed) == 150
        assert charge(stores[0], "team", "150/hour", cost=0).left == 150 - sum(passed[1::2])


@pytest.mark.parametrize("before", [b"", b"old "])
def test_a_value_that_changed_after_it_was_read_is_not_overwritten(memcached, cache, before):
    store = open_store(memcached.cache)
    store.edit("name", lambda old: before, 60)

    def change(old):
        if old != b"theirs ":
            cache.set("rl1:name", b"theirs ")
        return (old or b"") + b"ours"

    store.edit("name", change, 60)
    assert store.read(["name"]) == [b"theirs ours"]


def test_a_cleared_budget_leaves_no_key(backend, cache):
    store = open_store(backend)
    for _ in range(2):
        charge(store, "key{a}")
        charge(store, "key{a}", action=CLEAR)
        charge(store, "key{a}", action=CLEAR)
        assert cache.get("rl1:key{a}") is None


def test_a_failed_unlock_does_not_hide_why_the_call_failed(memcached):
    store = open_store(memcached.cache, TIMEOUT=0.3)

    def change(values, now):
        memcached.freeze()
        time.sleep(0.03)
        return None, {0: (b"value", now + 1000)}

    with pytest.raises(StoreError, match="No answer within"):
        store.update(["key{a}"], change)


def test_a_sync_caller_waits_one_timeout_for_a_frozen_server(memcached, backend):
    store = open_store(backend, TIMEOUT=0.5)
    charge(store, "key{a}")
    memcached.freeze()
    started = time.monotonic()
    with pytest.raises(StoreError, match="No answer within"):
        charge(store, "key{a}")
    assert time.monotonic() - started < 0.95
