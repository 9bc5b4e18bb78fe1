"""Counts in memcached through pymemcache. Import this only where the site uses that library."""

import queue
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from django.core.cache import caches

from ratelimits.stores.base import FORMAT, Change, LastSeen, T
from ratelimits.stores.cache import CacheStore, Conflict, Overran, held_locks, only_bytes
from ratelimits.stores.memcached_protocol import ABSENT, Client, Item
from ratelimits.utils.clock import now_ms

_MAX_CONNECTIONS = 16
_CLOCK_TRUSTED_MS = 500


class MemcachedStore(CacheStore):
    """Calls run on the caller's thread, since pymemcache's timeouts bound the wait, and usually wait for one reply.

    A single budget is swapped: it is worked out from its item as this process last saw it, and written on condition
    that the item is still so. Otherwise one round trip takes the locks and reads. The writes then go out with the
    unlocking, and need not be awaited: the next holder comes after them, and the connection's next call raises any
    error.
    """

    def __init__(self, alias: str, timeout: float) -> None:
        self._prefix = caches.create_connection(alias).make_key(FORMAT)
        self._longest_hold = int(timeout) + 2  # Seconds for which a lock can be held.
        self._clock_read_at = 0
        self._permits = queue.SimpleQueue[None]()  # It serves as a semaphore, since Python's own is slow.
        for _ in range(_MAX_CONNECTIONS):
            self._permits.put(None)
        super().__init__(alias, timeout)

    def _open(self) -> Client:
        return Client(self._params["LOCATION"], self._params["OPTIONS"])

    def _forget_connections(self) -> None:
        self._idle: list[Client] = []
        self._seen = LastSeen[Item]()

    def _wait_for(self, work: Callable[[Any], T]) -> T:
        """After an error the client is not used again, since a reply may yet come."""
        failures = self._failures
        self._permits.get()
        try:
            self._give_up_if_failed(failures)
            idle = self._idle
            try:
                client = idle.pop()
            except IndexError:
                client = self._open()
            try:
                result = work(client)
            except Conflict:
                idle.append(client)
                raise
            idle.append(client)
            return result
        finally:
            self._permits.put(None)

    def _seconds(self, value: bytes, milliseconds: int) -> int:
        """For how long to keep an item. It outlasts its value by as long as a lock can be held."""
        return milliseconds // 1000 + 1 + self._longest_hold if value else 0

    def update(self, keys: Sequence[str], change: Change[T], now: int = 0) -> T:
        clock = now_ms() + self._lag
        # A swap does not read the shared clock, so now and then a call must take the lock.
        if len(keys) == 1 and 0 <= clock - self._clock_read_at < _CLOCK_TRUSTED_MS:
            key = self._key(keys[0])
            item = self._seen.get(key, ABSENT)
            if item.expires_ms <= (now or clock):
                item = ABSENT
            if item.condition:
                with suppress(Conflict):
                    return self._call(partial(self._swap, key, item, change, now or clock))
        return super().update(keys, change, now)

    def edit(self, name: str, change: Callable[[bytes | None], bytes], seconds: int) -> None:
        super().edit(name, change, seconds)
        super().update([name], lambda *_: (None, {}))  # `read` takes no lock, so wait until the write has been made.

    def _swap(self, key: str, item: Item, change: Change[T], now: int, client: Any) -> T:
        """Raises `Conflict` unless the server still holds this item."""
        pipeline = client.pipeline
        if not pipeline:
            raise Conflict
        name = pipeline.name(key)
        result, writes = change([item.value or None], now)
        if not writes:
            pipeline.send(b"mg %b c\r\n" % name)
            if pipeline.read_condition() != item.condition:
                raise Conflict
            return result
        value, expiry = writes[0]
        seconds = self._seconds(value, expiry - now)
        pipeline.send(pipeline.set_command(name, value, seconds, b"c " + item.condition))
        condition = pipeline.read_condition()
        if not condition:
            raise Conflict
        self._seen.put(key, Item(value, now + seconds * 1000, condition))
        return result

    def _attempt(self, keys: list[str], change: Change[T], now: int, client: Any) -> T:
        pipeline = client.pipeline
        if not pipeline:
            return super()._attempt(keys, change, now, client)
        names = [pipeline.name(key) for key in keys]
        deadline = time.monotonic() + self._timeout
        sent_at = now_ms()
        seconds = self._longest_hold + 1
        failed, items = pipeline.lock_and_read(names, pipeline.name(self._clock_key), seconds, sent_at)
        shared_clock = items.pop()
        commands: list[bytes] = []
        try:
            if failed:
                busy = [f"{keys[at]}!" for at, name in enumerate(names) if name + b"!" in failed]
                raise Conflict(*held_locks(client, busy) if busy else ())
            # If an item expired while we held its lock, a swap could add it anew. So it is prolonged, and we try again.
            held_until = sent_at + self._longest_hold * 1000
            expiring = [names[at] for at, item in enumerate(items) if item.expires_ms < held_until]
            if expiring:
                if time.monotonic() < deadline:  # Later, this could cut short the life of what the next holder wrote.
                    commands = [b"touch %b %d noreply\r\n" % (name, seconds) for name in expiring]
                raise Conflict
            self._clock_read_at = self._clock(client, shared_clock.value)
            now = now or self._clock_read_at
            result, writes = change([only_bytes(item.value) for item in items], now)
            if writes and time.monotonic() >= deadline:
                raise Overran
            # A swap is worth trying next time only if no other process has written the item since our last call.
            value = only_bytes(items[0].value) or b""
            will_swap = len(keys) == 1 and value == self._seen.get(keys[0], ABSENT).value
            seen = Item(value, items[0].expires_ms, items[0].condition if will_swap else b"")
            for at, (value, expiry) in writes.items():
                seconds = self._seconds(value, expiry - now)
                seen = Item(value, now + seconds * 1000)
                commands.append(pipeline.set_command(names[at], value, seconds, b"c" if will_swap else b"q"))
        finally:
            if self._may_release(deadline):
                commands += [b"delete %b! noreply\r\n" % name for name in set(names) if name + b"!" not in failed]
            pipeline.send(b"".join(commands))
        if will_swap and writes:
            seen = seen._replace(condition=pipeline.read_condition())
        if len(keys) == 1:
            self._seen.put(keys[0], seen)
        return result
