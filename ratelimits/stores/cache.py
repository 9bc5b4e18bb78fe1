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
from typing import Any, NamedTuple
from zlib import crc32

from django.conf import settings
from django.core.cache.backends.base import BaseCache
from django.core.cache.backends.locmem import LocMemCache
from django.core.cache.backends.memcached import BaseMemcachedCache, PyMemcacheCache
from django.utils.module_loading import import_string
from django.utils.translation import gettext_noop

from ratelimits.core.translation import Translatable
from ratelimits.stores.base import FORMAT, Change, LockingStore, StoreDown, StoreError, T
from ratelimits.utils.clock import now_ms

LOCK_SECONDS = 600  # Only to tidy up: whoever waits for an abandoned lock breaks it long before.
_LONGEST_QUEUE_SECONDS = 3.0
_MOST_LAG_MS = 60_000


class HeldLock(NamedTuple):
    key: str
    holder: str


NO_HOLDER = HeldLock("", "")  # The lock was released at once, or the cache takes no writes.


class Conflict(Exception):
    """An attempt has written nothing, and can be made again. Its ``args`` are the locks that were in its way."""


class Overran(TimeoutError):
    """An attempt held its locks for too long to write, and has written nothing."""


def held_locks(cache: BaseCache, keys: list[str]) -> list[HeldLock]:
    return [HeldLock(key, str(holder)) for key, holder in cache.get_many(keys).items()] or [NO_HOLDER]


def only_bytes(value: Any) -> bytes | None:
    """Anything that this store cannot have written reads as empty."""
    return value if value and isinstance(value, bytes) else None


def _longest_name(params: dict[str, Any]) -> int:
    """How many of a memcached key's 250 bytes are left by the prefixes and a lock's "!"."""
    ours = f"{params.get('KEY_PREFIX', '')}:{params.get('VERSION', 1)}:{FORMAT}!".encode()
    clients = (params.get("OPTIONS") or {}).get("key_prefix", "")
    reserved = 64 if params.get("KEY_FUNCTION") else 0  # It may add the name of a tenant's schema.
    return 250 - len(ours) - len(clients) - reserved


class CacheStore(LockingStore):
    """Calls run on threads of their own: that bounds the wait on any backend.

    The holder of a lock starts no write after one timeout, so after two the lock can be broken. If it has written
    nothing by then it tries once more, since it may be this process that stalled.
    """

    reach = gettext_noop("every process that uses that cache")
    can_list_keys = False
    _prefix = FORMAT

    def __init__(self, alias: str, timeout: float) -> None:
        super().__init__()
        params: dict[str, Any] = dict(settings.CACHES[alias])
        backend = import_string(params.pop("BACKEND"))
        options = params.get("OPTIONS", {})
        self.description = Translatable(gettext_noop("cache %(alias)r (%(kind)s)"), alias=alias, kind=backend.__name__)
        if issubclass(backend, PyMemcacheCache):
            # By default pymemcache waits for ever, and then passes over a failed server in silence.
            params["OPTIONS"] = options | {
                "timeout": timeout,
                "connect_timeout": timeout,
                "retry_attempts": 0,
                "ignore_exc": False,
                "default_noreply": False,
                "no_delay": True,
            }
        elif issubclass(backend, LocMemCache):
            params["OPTIONS"] = {"MAX_ENTRIES": 100_000, **options}  # Django drops live entries past 300.
            self.shared = False
            self.reach = gettext_noop("this process")
        self._longest_name = _longest_name(params) if issubclass(backend, BaseMemcachedCache) else math.inf
        self._backend = backend
        self._params = params
        self._timeout = timeout
        self._clock_key = f"{self._prefix}clock"
        self._open()  # It imports its library, which should not count towards a timeout.
        self._threads = ThreadPoolExecutor(8, "ratelimits-cache")
        # A process's calls for one budget retry in turn. If all retried at once, some would never get its lock.
        self._turns = [threading.Lock() for _ in range(256)]
        self._lag = 0  # Milliseconds by which this machine's clock is behind the fastest one.
        self._forget_connections()

    def _open(self) -> Any:
        return self._backend(self._params.get("LOCATION", ""), self._params)

    def _key(self, name: str) -> str:
        encoded = name.encode()
        if len(encoded) > self._longest_name:
            name = blake2b(encoded, digest_size=12).hexdigest()
        return self._prefix + name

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
        except (StoreDown, Conflict):
            raise
        except Exception as error:  # Each backend raises errors of its own.
            self._failures += 1
            self._forget_connections()  # Otherwise each of the other connections would fail once too.
            reason = f"No answer within {self._timeout} s" if isinstance(error, TimeoutError) else str(error)
            raise StoreError(reason or repr(error)) from error

    def _clock(self, cache: BaseCache, stored: Any) -> int:
        """This machine's time, moved up to that of the fastest machine, so that a slow clock frees nothing.

        ``stored`` is the time that some machine last wrote to the cache, as each does about once a second.
        """
        now = now_ms()
        latest = stored if isinstance(stored, int) else 0
        if self._lag < latest - now <= _MOST_LAG_MS:
            self._lag = latest - now
        now += self._lag
        if abs(now - latest) > 1000:
            cache.set(self._clock_key, now, 3600)
        return now

    def _attempt(self, keys: list[str], change: Change[T], now: int, cache: BaseCache) -> T:
        """Lock, read, write and unlock. A `Conflict` names all the locks in the way, so abandoned ones age together."""
        wanted = sorted({f"{key}!" for key in keys})
        taken: list[str] = []
        deadline = time.monotonic() + self._timeout
        holder = token_hex(8)
        try:
            for lock in wanted:
                if not cache.add(lock, holder, LOCK_SECONDS):
                    raise Conflict(*held_locks(cache, wanted[len(taken) :]))
                taken.append(lock)
            found = cache.get_many([self._clock_key, *keys])
            now = now or self._clock(cache, found.get(self._clock_key))
            result, writes = change([only_bytes(found.get(key)) for key in keys], now)
            for written, (position, (value, expiry)) in enumerate(writes.items()):
                if time.monotonic() >= deadline:
                    raise TimeoutError if written else Overran
                if value:
                    cache.set(keys[position], value, (expiry - now) // 1000 + 2)
                else:
                    cache.delete(keys[position])
            return result
        finally:
            # An error here must not hide the call's own result or error. A lock that stays is broken later.
            with suppress(Exception):
                while taken and self._may_release(deadline):
                    cache.delete(taken.pop())

    def _may_release(self, deadline: float) -> bool:
        return time.monotonic() < deadline + self._timeout / 2  # Later, the lock may be another's.

    def _break(self, lock: HeldLock, cache: BaseCache) -> None:
        """Remove the lock of a worker that died or was cut off. Of all who wait for it, only one may."""
        if lock is NO_HOLDER:
            raise StoreError("The cache takes no writes.")
        is_first = cache.add(f"{self._prefix}break:{crc32(repr(lock).encode())}", 1, int(self._timeout) + 2)
        if is_first and str(cache.get(lock.key)) == lock.holder:
            cache.delete(lock.key)

    def update(self, keys: Sequence[str], change: Change[T], now: int = 0) -> T:
        cache_keys = [self._key(key) for key in keys]
        failures = self._failures
        deadline = time.monotonic() + _LONGEST_QUEUE_SECONDS + 2 * self._timeout
        has_overrun = False

        def attempt(cache: BaseCache) -> T:
            nonlocal has_overrun
            try:
                return self._attempt(cache_keys, change, now, cache)
            except Overran:
                if has_overrun:
                    raise
                has_overrun = True
                raise Conflict from None

        with suppress(Conflict):
            return self._call(attempt)
        with self._turns[hash(min(keys)) % len(self._turns)]:
            return self._retry(attempt, failures, deadline)

    def _retry(self, attempt: Callable[[BaseCache], T], failures: int, deadline: float) -> T:
        """Try after longer and longer pauses, and break any lock that has had one holder for two timeouts."""
        started = time.monotonic()
        first_seen: dict[HeldLock, float] = {}
        while True:
            self._give_up_if_failed(failures)
            try:
                return self._call(attempt)
            except Conflict as conflict:
                locks = conflict.args
            moment = time.monotonic()
            if moment > deadline:
                raise StoreError("A lock could not be taken.")
            if NO_HOLDER not in locks:  # The cache does take writes.
                first_seen.pop(NO_HOLDER, None)
            for lock in locks:
                if moment - first_seen.setdefault(lock, moment) > 2 * self._timeout:
                    self._call(partial(self._break, lock))
            time.sleep(random.uniform(0, min(0.001 + (moment - started) / 4, 0.02)))

    def probe(self) -> None:
        self.read([f"probe{number}" for number in range(64)])  # Enough keys to reach each server of a pool.
        super().probe()

    def find(self, text: str, most: int) -> None:
        return None

    def read(self, names: Sequence[str]) -> list[bytes | None]:
        keys = [self._key(name) for name in names]
        found = self._call(lambda cache: cache.get_many(keys))
        return [only_bytes(found.get(key)) for key in keys]
