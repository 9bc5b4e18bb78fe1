"""Counts in memcached through pymemcache. Import this only where the site uses that library."""

import time
from collections.abc import Callable
from secrets import token_hex
from typing import Any, TypeVar

from django.core.cache.backends.base import BaseCache
from pymemcache.client.rendezvous import RendezvousHash

from ratelimits.stores.base import Change
from ratelimits.stores.cache import CLOCK, LOCK_SECONDS, NO_HOLDER, Busy, CacheStore, only_bytes

T = TypeVar("T")


class _Hasher(RendezvousHash):
    def get_node(self, key: str) -> Any:
        """pymemcache hashes each key in Python, which is slow, even if there is only one server to choose."""
        return self.nodes[0] if len(self.nodes) == 1 else super().get_node(key)  # type: ignore[no-untyped-call]


class MemcachedStore(CacheStore):
    """A call with one key waits for two replies, on the caller's thread: pymemcache's timeouts bound the wait.

    It still takes the lock. Compare-and-swap alone would lose charges to a holder, who writes unconditionally.
    """

    def __init__(self, alias: str, timeout: float) -> None:
        super().__init__(alias, timeout, hasher=_Hasher)

    def _forget_connections(self) -> None:
        super()._forget_connections()
        self._idle = [self._open() for _ in range(8)]  # Each connects when it is first used.

    def _wait_for(self, work: Callable[[BaseCache], T]) -> T:
        try:
            cache = (idle := self._idle).pop()
        except IndexError:
            return super()._wait_for(work)
        try:
            return work(cache)
        except BaseException:
            cache = self._open()  # A reply may yet come.
            raise
        finally:
            idle.append(cache)

    def _unlock(self, cache: Any, lock: str) -> None:
        cache._cache.delete(cache.make_key(lock), noreply=True)

    def _attempt(self, keys: list[str], change: Change[T], now: int, cache: Any) -> tuple[T] | set[Busy]:
        if len(keys) != 1:
            return super()._attempt(keys, change, now, cache)
        client, lock, key = cache._cache, f"{keys[0]}!", cache.make_key(keys[0])
        names = [cache.make_key(lock), cache.make_key(CLOCK), key]
        deadline, holder = time.monotonic() + self._timeout, token_hex(8)
        client.add(names[0], holder, LOCK_SECONDS, noreply=True)
        found = client.gets_many(names)
        (other, _), (clock, _), (stored, version) = [found.get(name, (None, None)) for name in names]
        if other != holder:
            return {NO_HOLDER if other is None else Busy(lock, str(other))}
        try:
            now = now or self._clock(cache, clock)
            result, writes = change([only_bytes(stored)], now)
            if not writes:
                return (result,)
            if time.monotonic() >= deadline:
                raise TimeoutError
            value, expiry = writes[0]
            seconds = cache.get_backend_timeout((expiry - now) // 1000 + 2 if value else 0)
            # In a pool, the value may have been read from its server before the lock was taken on another.
            if client.cas(key, value, version, seconds) if version else client.add(key, value, seconds):
                return (result,)
        finally:
            self._release(cache, [lock], deadline)
        return super()._attempt(keys, change, now, cache)
