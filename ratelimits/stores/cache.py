"""Counts in any Django cache whose ``add`` is atomic, which serves as a lock."""

import math
import random
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from hashlib import blake2b
from secrets import token_hex
from typing import Any, NamedTuple, TypeVar
from zlib import crc32

from django.conf import settings
from django.core.cache.backends.base import BaseCache
from django.core.cache.backends.locmem import LocMemCache
from django.core.cache.backends.memcached import BaseMemcachedCache, PyMemcacheCache
from django.utils.module_loading import import_string
from django.utils.translation import gettext_noop

from ratelimits.core.translation import Translatable
from ratelimits.stores.base import FORMAT, Change, LockingStore, StoreDown, StoreError
from ratelimits.utils.clock import now_ms

T = TypeVar("T")

LOCK_SECONDS = 600  # Only to tidy up: whoever waits for an abandoned lock breaks it long before.
_LONGEST_QUEUE = 3.0
_MOST_LAG = 60_000


class Busy(NamedTuple):
    lock: str
    holder: str


NO_HOLDER = Busy("", "")  # The lock was released at once, or the cache takes no writes.


class Overran(TimeoutError):
    """An attempt held its locks for too long to write, and has written nothing."""


def holders(cache: BaseCache, locks: list[str]) -> set[Busy]:
    return {Busy(lock, str(holder)) for lock, holder in cache.get_many(locks).items()} or {NO_HOLDER}


def only_bytes(value: Any) -> bytes | None:
    return value or None if isinstance(value, bytes) else None


def _longest_name(params: dict[str, Any]) -> int:
    """How many of a memcached key's 250 bytes the prefixes and a lock's "!" leave. A key function may add a schema."""
    key = f"{params.get('KEY_PREFIX', '')}:{params.get('VERSION', 1)}:{FORMAT}!".encode()
    return (
        250
        - len(key)
        - len((params.get("OPTIONS") or {}).get("key_prefix", ""))
        - 64 * bool(params.get("KEY_FUNCTION"))
    )


class CacheStore(LockingStore):
    """Calls run on threads of their own: that bounds the wait on any backend.

    The holder of a lock starts no write after one timeout, so after two the lock can be broken. If it has written
    nothing by then it tries once more, since it may be this process that stalled.
    """

    reach = gettext_noop("every process that uses that cache")
    _prefix = FORMAT

    def __init__(self, alias: str, timeout: float) -> None:
        super().__init__()
        params: dict[str, Any] = dict(settings.CACHES[alias])
        backend, options = import_string(params.pop("BACKEND")), params.get("OPTIONS", {})
        self.description = Translatable(gettext_noop("cache %(alias)r (%(kind)s)"), alias=alias, kind=backend.__name__)
        if issubclass(backend, PyMemcacheCache):
            # By default pymemcache waits for ever, and then passes over a failed server in silence.
            ours = {"timeout": timeout, "connect_timeout": timeout, "retry_attempts": 0}
            ours |= {"ignore_exc": False, "default_noreply": False, "no_delay": True}
            params["OPTIONS"] = options | ours
        elif issubclass(backend, LocMemCache):
            params["OPTIONS"] = {"MAX_ENTRIES": 100_000, **options}  # Django drops live entries past 300.
            self.shared, self.reach = False, gettext_noop("this process")
        self._longest_name = _longest_name(params) if issubclass(backend, BaseMemcachedCache) else math.inf
        self._backend, self._params, self._timeout = backend, params, timeout
        self._open()  # It imports its library, which should not count towards a timeout.
        self._threads = ThreadPoolExecutor(8, "ratelimits-cache")
        # A process's calls for one budget retry in turn. If all retried at once, some would never get its lock.
        self._turns = [threading.Lock() for _ in range(256)]
        self._lag = 0
        self._forget_connections()

    def _open(self) -> Any:
        return self._backend(self._params.get("LOCATION", ""), self._params)

    def _key(self, name: str) -> str:
        is_short = len(encoded := name.encode()) <= self._longest_name
        return self._prefix + (name if is_short else blake2b(encoded, digest_size=12).hexdigest())

    def _forget_connections(self) -> None:
        self._local = threading.local()

    def _wait_for(self, work: Callable[[BaseCache], T]) -> T:
        def on_thread(local: threading.local) -> T:
            if not hasattr(local, "cache"):
                local.cache = self._open()
            return work(local.cache)

        try:
            future = self._threads.submit(on_thread, self._local)
        except RuntimeError as error:
            if "shutdown" not in str(error):  # The work is queued, and may yet run.
                raise
            return on_thread(self._local)  # The main thread has ended. Other threads and exit handlers still count.
        try:
            for _ in range(4):  # In steps, so that a stall of this process uses up only one.
                with suppress(TimeoutError):
                    return future.result(self._timeout / 5)
            return future.result(self._timeout / 5)
        finally:
            future.cancel()

    def _call(self, work: Callable[[BaseCache], T]) -> T:
        try:
            return self._wait_for(work)
        except StoreDown:
            raise
        except Exception as error:  # Each backend raises errors of its own.
            self._failures += 1
            self._forget_connections()  # The others would each fail once too.
            silent = isinstance(error, TimeoutError)
            raise StoreError(f"No answer within {self._timeout} s" if silent else str(error) or repr(error)) from error

    def _clock(self, cache: BaseCache, key: str, *stored: Any) -> int:
        """This machine's time, moved up to that of the fastest machine, so that a slow clock frees nothing."""
        now, latest = now_ms(), max([each if isinstance(each, int) else 0 for each in stored])
        if self._lag < latest - now <= _MOST_LAG:
            self._lag = latest - now
        now += self._lag
        if abs(now - latest) > 1000:
            cache.set(key, now, 3600)
        return now

    def _attempt(self, keys: list[str], change: Change[T], now: int, cache: BaseCache) -> tuple[T] | set[Busy]:
        """The result, or else the locks in the way: all of them, so that abandoned ones age together."""
        wanted = sorted({f"{key}!" for key in keys})
        locks: list[str] = []
        deadline, holder = time.monotonic() + self._timeout, token_hex(8)
        try:
            for lock in wanted:
                if not cache.add(lock, holder, LOCK_SECONDS):
                    return holders(cache, wanted[len(locks) :])
                locks.append(lock)
            found = cache.get_many([clock := f"{self._prefix}clock", *keys])
            now = now or self._clock(cache, clock, found.get(clock))
            result, writes = change([only_bytes(found.get(key)) for key in keys], now)
            for written, (position, (value, expiry)) in enumerate(writes.items()):
                if time.monotonic() >= deadline:
                    raise TimeoutError if written else Overran
                if value:
                    cache.set(keys[position], value, (expiry - now) // 1000 + 2)
                else:
                    cache.delete(keys[position])
            return (result,)
        finally:
            self._release(cache, locks, deadline)

    def _may_release(self, deadline: float) -> bool:
        return time.monotonic() < deadline + self._timeout / 2  # Later, the lock may be another's.

    def _release(self, cache: BaseCache, locks: list[str], deadline: float) -> None:
        with suppress(Exception):  # It must not hide the call's own result or error. A lock that stays is broken later.
            while locks and self._may_release(deadline):
                cache.delete(locks.pop())

    def _break(self, busy: Busy, cache: BaseCache) -> None:
        """Remove the lock of a worker that died or was cut off. Of all who wait for it, only one may."""
        if busy is NO_HOLDER:
            raise StoreError("The cache takes no writes.")
        turn = f"{self._prefix}break:{crc32(repr(busy).encode())}"
        if cache.add(turn, 1, int(self._timeout) + 2) and str(cache.get(busy.lock)) == busy.holder:
            cache.delete(busy.lock)

    def update(self, keys: Sequence[str], change: Change[T], now: int = 0) -> T:
        names, failures, has_overrun = [*map(self._key, keys)], self._failures, False

        def attempt(cache: BaseCache) -> tuple[T] | set[Busy]:
            nonlocal has_overrun
            try:
                return self._attempt(names, change, now, cache)
            except Overran:
                if has_overrun:
                    raise
                has_overrun = True
                return set()

        deadline = time.monotonic() + _LONGEST_QUEUE + 2 * self._timeout
        if not isinstance(outcome := self._call(attempt), set):
            return outcome[0]
        with self._turns[hash(min(keys)) % len(self._turns)]:
            return self._retry(attempt, failures, deadline)

    def _retry(self, attempt: Callable[[BaseCache], tuple[T] | set[Busy]], failures: int, deadline: float) -> T:
        started = time.monotonic()
        first_seen: dict[Busy, float] = {}
        while True:
            self._give_up_if_failed(failures)
            if not isinstance(outcome := self._call(attempt), set):
                return outcome[0]
            if (moment := time.monotonic()) > deadline:
                raise StoreError("A lock could not be taken.")
            if NO_HOLDER not in outcome:
                first_seen.pop(NO_HOLDER, None)
            for busy in outcome:
                if moment - first_seen.setdefault(busy, moment) > 2 * self._timeout:
                    self._call(partial(self._break, busy))
            time.sleep(random.uniform(0, min(0.001 + (moment - started) / 4, 0.02)))

    def probe(self) -> None:
        self.read([f"probe{number}" for number in range(64)])  # Enough keys to reach each server of a pool.
        super().probe()

    def find(self, text: str, most: int) -> None:
        return None

    def read(self, names: Sequence[str]) -> list[bytes | None]:
        keys = [*map(self._key, names)]
        found = self._call(lambda cache: cache.get_many(keys))
        return [only_bytes(found.get(key)) for key in keys]
