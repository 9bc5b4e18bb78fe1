"""The cache store's locks and clock, and the failures that cache backends keep quiet about."""

import asyncio
import ctypes
import os
import pickle
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from types import SimpleNamespace

import pytest
from django.core.cache.backends.memcached import PyMemcacheCache
from pymemcache import Client
from pymemcache.serde import compressed_serde

from ratelimits.core.orders import Action
from ratelimits.stores import cache as cache_store
from ratelimits.stores import memcached as memcached_store
from ratelimits.stores.base import StoreDown, StoreError
from ratelimits.utils.aio import run_sync
from ratelimits.utils.clock import now_ms
from tests.servers import Memcached, wait_until
from tests.support.stores import charge, new_key, open_store, order


class OtherCache(PyMemcacheCache):
    """It gets the store for any cache, which takes a lock for every call."""


def other(cache):
    return cache | {"BACKEND": f"{__name__}.OtherCache"}


@pytest.fixture
def proxy(monkeypatch):
    """The server passes for a proxy, to which commands go one at a time."""
    monkeypatch.setattr(Client, "stats", lambda *args: {b"cas_enabled": b"yes", b"proxy_enabled": b"yes"})


@pytest.fixture(params=["pymemcache", "a proxy", "another backend"])
def backend(request, memcached):
    if request.param == "a proxy":
        request.getfixturevalue("proxy")
    return other(memcached.cache) if request.param == "another backend" else memcached.cache


@pytest.fixture
def cache(memcached):
    return PyMemcacheCache(memcached.cache["LOCATION"], {})


def test_an_abandoned_lock_is_broken_and_the_count_stays_exact(backend, cache):
    store = open_store(backend, TIMEOUT=1)
    cache.set("rl1:key{a}!", "a killed worker", 600)
    entries = [("first{a}", order("9/hour")), ("key{a}", order("5/hour"))]  # Waiters also meet each other's locks.
    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(lambda _: run_sync(store.run(entries, False))[1][1][0], range(8))) == 3


def test_a_cache_that_hides_its_failed_writes_is_an_error(memcached, monkeypatch):
    monkeypatch.setattr(Client, "add", lambda *args, **kwargs: False)
    with pytest.raises(StoreError, match="takes no writes"):
        charge(open_store(other(memcached.cache), TIMEOUT=0.1), "key{a}")


@pytest.mark.parametrize("callers", [1, 20])
def test_a_process_that_stalls_with_a_lock_starts_again(backend, cache, callers):
    store, seen = open_store(backend, TIMEOUT=0.5), []

    def stall(old):
        seen.append(old)
        if len(seen) == 1:
            cache.set("rl1:name", b"theirs")
            ctypes.PyDLL(None).usleep(800_000)  # It keeps the GIL, as a long call into C does.
        return (old or b"") + b"+"

    with ThreadPoolExecutor(callers) as pool:
        list(pool.map(lambda _: store.edit("name", stall, 60), range(callers)))
    assert cache.get("rl1:name") == b"theirs" + b"+" * callers


def test_a_call_that_keeps_overrunning_is_an_outage_after_two_tries(memcached):
    store, tries = open_store(memcached.cache, TIMEOUT=0.5), []

    def slow(old):
        tries.append(old)
        time.sleep(0.51)  # As on a server that answers each command just in time.
        return b"ours"

    with pytest.raises(StoreError, match="No answer within"):
        store.edit("name", slow, 60)
    assert tries == [None, None]


def test_a_call_that_overran_writes_nothing_and_leaves_the_next_holders_lock(backend, cache):
    store, overran = open_store(backend, TIMEOUT=0.5), threading.Event()

    def slow(old):
        if not overran.is_set():
            cache.set("rl1:name!", "the next holder")
            ctypes.PyDLL(None).usleep(800_000)
            overran.set()
        return b"ours"

    with ThreadPoolExecutor(1) as pool:
        pool.submit(store.edit, "name", slow, 60)
        assert overran.wait(30)
        time.sleep(0.1)
        assert not cache.get("rl1:name")
        assert cache.get("rl1:name!") == "the next holder"


@pytest.mark.parametrize("junk", [b"x", bytes(46), b"\1" * 500, "text", 7, ["a"], 10**30])
def test_garbage_reads_as_an_empty_budget(backend, cache, junk):
    store = open_store(backend)
    for rate in ("5/hour", "5/hour bucket"):
        cache.set_many({f"rl1:{(key := new_key())}": junk, "rl1:clock": junk}, None)
        assert [charge(store, key, rate).left for _ in range(2)] == [4, 3]


def test_a_machine_whose_clock_is_behind_follows_the_others(backend, monkeypatch):
    first = charge(open_store(backend), new_key())
    for module in (cache_store, memcached_store):
        monkeypatch.setattr(module, "now_ms", lambda: now_ms() - 10_000)
    assert charge(open_store(backend), new_key()).reset_at >= first.reset_at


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


@pytest.mark.slow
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


class CountingSocket(socket.socket):
    """Notes each send as its first command, provided that it is on the main thread."""

    sent = []

    def sendall(self, data):
        if threading.current_thread() is threading.main_thread():
            self.sent.append(data.split()[0].decode() + ("!" if b"!" in data.splitlines()[0] else ""))
        super().sendall(data)


def test_one_budget_takes_one_command_unless_another_process_charged_it_last(memcached, monkeypatch):
    for module in (cache_store, memcached_store):
        monkeypatch.setattr(module, "now_ms", lambda now=now_ms(): now)  # noqa: B008
    sockets = SimpleNamespace(**vars(socket) | {"socket": CountingSocket})
    store, rival = open_store(memcached.cache | {"OPTIONS": {"socket_module": sockets}}), open_store(memcached.cache)
    store.probe()

    def sends(*keys, rate="9/hour"):
        CountingSocket.sent.clear()
        run_sync(store.run([(key, order(rate)) for key in keys], False))
        return CountingSocket.sent[:]

    locking = ["ms!", "ms"]  # One to lock and read, and one to write and unlock.
    assert [sends("a"), sends("a"), sends("a", rate="2/hour"), sends("b", "c", "d")] == [
        ["ms"],
        ["ms"],
        ["mg"],
        locking,
    ]
    for expected in (["ms", *locking], locking):
        charge(rival, "a")
        rival.read(["a"])  # Its write and its unlocking were not awaited.
        assert sends("a") == expected
    assert [sends("a"), sends("a")] == [locking, ["ms"]]
    assert charge(rival, "a", "9/hour").left == 0


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 2])
def test_one_budget_and_several_budgets_are_exact_together(tmp_path, size):
    with Memcached(tmp_path) as one, Memcached(tmp_path) as two:
        servers = [one.cache["LOCATION"], two.cache["LOCATION"]][:size]
        cache = one.cache | {"LOCATION": ",".join(servers), "KEY_PREFIX": "site"}
        stores = [open_store(cache) for _ in range(3)]

        def client(number):
            entries = [(key, order("150/hour")) for key in ["site", "team"][: 1 + number % 2]]
            answers = [run_sync(stores[number % 3].run(entries, False))[1] for _ in range(10)]
            return sum(not verdicts[0][0] for verdicts in answers)

        with ThreadPoolExecutor(30) as pool:
            passed = list(pool.map(client, range(30)))
        assert sum(passed) == 150
        assert charge(stores[0], "team", "150/hour", cost=0).left == 150 - sum(passed[1::2])


@pytest.mark.parametrize("before", [0, 1])
def test_a_budget_that_is_locked_is_not_written_without_the_lock(backend, before):
    holder, rival = open_store(backend), open_store(backend)
    holder.probe()
    rival.probe()
    charge(rival, "key", cost=before)
    with ThreadPoolExecutor(1) as pool:

        def change(values, now):
            waiting = pool.submit(charge, rival, "key")
            return (waiting, wait([waiting], 0.1).done), {0: (b"", 0)}

        waiting, done = holder.update(["key", "other"], change)
    assert (done, waiting.result().left) == (set(), 99)


def test_an_item_does_not_expire_while_it_is_locked(memcached, cache):
    cache.set("rl1:name", b"old", 2)

    def change(values, now):
        client = Client(memcached.cache["LOCATION"])
        return (values, int(client.raw_command("mg :1:rl1:name t").removeprefix(b"HD t")) > 20), {}

    assert open_store(memcached.cache, TIMEOUT=20).update(["name"], change) == ([b"old"], True)


def test_a_call_that_waits_for_a_lock_does_not_shorten_the_life_of_what_its_holder_writes(memcached, cache):
    class Overtaken(socket.socket):
        def sendall(self, data):
            if data.startswith(b"get :1:rl1:name!"):
                cache.set("rl1:name", b"the holder's", 3600)
                cache.delete("rl1:name!")
            super().sendall(data)

    sockets = SimpleNamespace(**vars(socket) | {"socket": Overtaken})
    store = open_store(memcached.cache | {"OPTIONS": {"socket_module": sockets}})
    cache.set_many({"rl1:name": b"old", "rl1:name!": "holder"}, 10)
    assert store.update(["name"], lambda values, now: (values, {})) == [b"the holder's"]
    assert int(Client(memcached.cache["LOCATION"]).raw_command("mg :1:rl1:name t").removeprefix(b"HD t")) > 3000


def test_only_one_of_the_waiting_threads_keeps_asking_for_a_busy_lock(memcached, cache):
    asked = []

    class Asking(socket.socket):
        def sendall(self, data):
            if data.startswith(b"ms :1:rl1:key!"):
                asked.append(threading.get_ident())
            super().sendall(data)

    sockets = SimpleNamespace(**vars(socket) | {"socket": Asking})
    store = open_store(memcached.cache | {"OPTIONS": {"socket_module": sockets}})
    cache.set("rl1:key!", "holder")
    with ThreadPoolExecutor(6) as pool:
        calls = [pool.submit(charge, store, "key") for _ in range(6)]
        wait_until(lambda: len(asked) > 30)
        repeaters = {thread for thread in asked[:30] if asked[:30].count(thread) > 1}
        cache.delete("rl1:key!")
    assert (len(repeaters), sorted(call.result().left for call in calls)) == (1, [94, 95, 96, 97, 98, 99])


@pytest.mark.slow
def test_an_item_that_memcached_has_moved_to_disk_can_be_changed(tmp_path):
    server = Memcached(tmp_path)
    disk = f"ext_page_size=8,ext_path={tmp_path}/disk:64M,ext_item_age=0,ext_recache_rate=0,ext_max_sleep=10000"
    server.command += ["-u", "root", "-o", disk]  # Only root changes its user, and "nobody" cannot write there.
    with server:
        open_store(server.cache).edit("name", lambda old: bytes(2000), 3600)
        wait_until(lambda: Client(server.cache["LOCATION"]).stats()[b"extstore_objects_written"])
        (store := open_store(server.cache, TIMEOUT=1)).edit("name", lambda old: old + b"more", 3600)
        assert store.read(["name"]) == [bytes(2000) + b"more"]


def test_a_sites_serde_is_given_only_what_it_wrote(memcached):
    serde = SimpleNamespace(
        serialize=lambda key, value: (pickle.dumps(value), 1), deserialize=lambda key, data, flags: pickle.loads(data)
    )
    store = open_store(memcached.cache | {"OPTIONS": {"serde": serde}})
    assert store.update(["a", "b"], lambda values, now: (store.read(["a"]), {})) == [None]


@pytest.mark.parametrize("options", [{}, {"serde": compressed_serde, "key_prefix": b"ours:", "use_pooling": True}])
def test_values_are_stored_as_djangos_backend_stores_them(memcached, options):
    cache = memcached.cache | {"OPTIONS": options, "KEY_PREFIX": "site", "VERSION": 3}
    stores, part = [open_store(cache), open_store(other(cache))], os.urandom(100_000) + b"\r\n" * 1000
    assert [charge(store, "key").left for store in stores * 2] == [99, 98, 97, 96]
    for store in stores * 3:
        store.edit("name", lambda old: (old or b"") + part, 60)
    stores[0].edit("name", lambda old: old, 60)
    assert [store.read(["name"]) for store in stores] == [[part * 6]] * 2


def key_of_this_thread(key, prefix, version):
    """As django-tenants' key function has the schema of this thread's connection."""
    return f"{threading.current_thread() is threading.main_thread()}:{key}"


def test_a_key_function_gives_all_threads_the_same_budget(memcached):
    store = open_store(memcached.cache | {"KEY_FUNCTION": key_of_this_thread})
    with ThreadPoolExecutor(1) as pool:
        assert [charge(store, "key").left, pool.submit(charge, store, "key").result().left] == [99, 98]


@pytest.mark.parametrize("key", ["two words", "a\r\nb"])
def test_a_key_that_memcached_does_not_allow_is_an_error(backend, key):
    with pytest.raises(StoreError, match=r"[Kk]ey"):
        charge(open_store(backend), key)


@pytest.mark.parametrize(
    "more", [{}, {"KEY_PREFIX": "é" * 90, "OPTIONS": {"key_prefix": b"ours:"}}, {"KEY_FUNCTION": key_of_this_thread}]
)
def test_keys_of_any_length_are_counted_apart(backend, more):
    store, keys = open_store(backend | more), ["ü" + "k" * length for length in range(300)]
    assert [charge(store, key).left for key in keys * 2] == [99] * 300 + [98] * 300
    store.edit("name" * 70, lambda old: b"text", 60)
    assert store.read(["name" * 70]) == [b"text"]


def test_the_longest_key_that_memcached_allows_keeps_its_name(backend, cache):
    open_store(backend).edit(name := "k" * (250 - len(":1:rl1:!")), lambda old: b"text", 60)
    assert cache.get(f"rl1:{name}") == b"text"


def test_a_write_that_fails_is_an_error_by_the_next_call(backend):
    store, too_large = open_store(backend), {0: (bytes(2_000_000), now_ms() + 60_000)}
    with pytest.raises(StoreError, match="too large"):
        store.update(["a", "b"], lambda *_: (None, too_large))
        charge(store, "c")


@pytest.mark.parametrize("command", ["stats", "raw_command"])
def test_a_server_that_lacks_a_command_still_counts(memcached, monkeypatch, command):
    send = Client.raw_command
    monkeypatch.setattr(Client, command, lambda client, *args: send(client, "unknown"))
    store = open_store(memcached.cache)
    assert [charge(store, "key").left for _ in range(2)] == [99, 98]


def test_a_cleared_budget_leaves_no_key(backend, cache):
    store = open_store(backend)
    for _ in range(2):
        charge(store, "key{a}")
        charge(store, "key{a}", action=Action.CLEAR)
        charge(store, "key{a}", action=Action.CLEAR)
        assert not cache.get("rl1:key{a}")


def test_a_failed_unlock_does_not_hide_why_the_call_failed(memcached, proxy):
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
    time.sleep(0.03)  # Its threads stop one by one.
    started = time.monotonic()
    with pytest.raises(StoreError, match="No answer within"):
        charge(store, "key{a}")
    assert time.monotonic() - started < 0.95
