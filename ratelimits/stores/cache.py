"""Counts in any Django cache whose ``add`` is atomic, which serves as a lock."""

import random
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from django.conf import settings
from django.core.cache.backends.base import BaseCache
from django.core.cache.backends.memcached import PyMemcacheCache
from django.db import close_old_connections
from django.utils.module_loading import import_string

from ratelimits.stores.base import FORMAT, Change, LockingStore, StoreError, now_ms

T = TypeVar("T")

_LOCK_SECONDS = 3  # memcached counts whole seconds, so a lock lasts more than 2.
_MOST_LAG = 60_000
_CLOCK = f"{FORMAT}clock"


class CacheStore(LockingStore):
    """Calls run on threads of their own: that bounds the wait on any backend, and keeps a database
    cache out of the request's transaction."""

    reach = "whatever shares that cache"

    def __init__(self, alias: str, timeout: float) -> None:
        self._params: dict[str, Any] = dict(settings.CACHES[alias])
        self._backend = import_string(self._params.pop("BACKEND"))
        self.description = f"cache {alias!r} ({self._backend.__name__})"
        if issubclass(self._backend, PyMemcacheCache):
            # By default pymemcache waits for ever, and then passes over a failed server in silence.
            ours = {"timeout": timeout, "connect_timeout": timeout, "retry_attempts": 0, "dead_timeout": 0.5}
            self._params["OPTIONS"] = {**self._params.get("OPTIONS", {}), **ours, "ignore_exc": False}
        self._timeout = timeout
        self._threads = ThreadPoolExecutor(8, "ratelimits-cache")
        self._local = threading.local()
        self._lag = 0

    def _call(self, work: Callable[[BaseCache], T]) -> T:
        def on_thread() -> T:
            if not hasattr(self._local, "cache"):
                self._local.cache = self._backend(self._params.get("LOCATION", ""), self._params)
            try:
                return work(self._local.cache)
            finally:
                close_old_connections()

        try:
            future = self._threads.submit(on_thread)
            try:
                return future.result(self._timeout)
            finally:
                future.cancel()
        except Exception as error:  # Each backend raises errors of its own.
            raise StoreError(str(error) or type(error).__name__) from error

    def _clock(self, cache: BaseCache, latest: int) -> int:
        """This machine's time, moved up to that of the fastest machine, so that a slow clock frees nothing."""
        now = now_ms()
        if self._lag < latest - now <= _MOST_LAG:
            self._lag = latest - now
        now += self._lag
        if abs(now - latest) > 1000:
            cache.set(_CLOCK, now, 3600)
        return now

    def _attempt(self, cache: BaseCache, keys: list[str], change: Change[T], now: int) -> list[T]:
        """The result in a list, or an empty list if another process holds one of the keys."""
        locks: list[str] = []
        started = time.monotonic()
        try:
            for key in sorted(keys):
                if not cache.add(f"{key}!", 1, _LOCK_SECONDS):
                    return []
                locks.append(f"{key}!")
            found = cache.get_many([_CLOCK, *keys])
            now = now or self._clock(cache, found.get(_CLOCK, 0))
            result, writes = change([found.get(key) for key in keys], now)
            if time.monotonic() - started > _LOCK_SECONDS - 1:
                locks.clear()
                raise TimeoutError("The cache answered after our locks had run out.")
            for position, (value, expiry) in writes.items():
                if value:
                    cache.set(keys[position], value, (expiry - now) // 1000 + 2)
                else:
                    cache.delete(keys[position])
            return [result]
        finally:
            cache.delete_many(locks)

    def update(self, keys: Sequence[str], change: Change[T], now: int = 0) -> T:
        names, waited = [FORMAT + key for key in keys], 0.0
        while not (done := self._call(lambda cache: self._attempt(cache, names, change, now))):
            if waited > _LOCK_SECONDS:  # Even the lock of a killed worker has run out by now.
                raise StoreError("A lock could not be taken.")
            pause = random.uniform(0, min(0.001 + waited / 4, 0.02))
            time.sleep(pause)
            waited += pause
        return done[0]

    def find(self, text: str, most: int) -> None:
        return None

    def read(self, names: Sequence[str]) -> list[bytes | None]:
        found = self._call(lambda cache: cache.get_many([FORMAT + name for name in names]))
        return [found.get(FORMAT + name) for name in names]
