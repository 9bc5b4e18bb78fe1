"""Counts in memcached through pymemcache. Import this only where the site uses that library."""

import random
import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from django.core.cache import caches
from django.utils.functional import cached_property
from pymemcache.client.hash import HashClient
from pymemcache.exceptions import MemcacheClientError, MemcacheError
from pymemcache.serde import pickle_serde

from ratelimits.stores.base import FORMAT, Change, LastSeen
from ratelimits.stores.cache import LOCK_SECONDS, Busy, CacheStore, holders, only_bytes
from ratelimits.utils.clock import now_ms

T = TypeVar("T")

_IF_ABSENT = b"ME"
_is_valid_name = re.compile(rb"[^\x00-\x20\x7f]{1,249}").fullmatch  # It leaves room for its lock's "!".


@dataclass(slots=True)
class _Item:
    value: bytes
    expires_ms: int
    condition: bytes = b""  # The flag with which a write succeeds only if the item is unchanged, once that is known.
    is_contested: bool = False  # Another process wrote it between this one's last two calls.


_ABSENT = _Item(b"", 0, _IF_ABSENT)


def _lifetime(seconds: int) -> int:
    """To memcached, more than 30 days is a date, and 0 is for ever."""
    return seconds + int(time.time()) if seconds > 30 * 86_400 else seconds or -1


class _Pipeline:
    """Meta commands on a client's socket. pymemcache can neither send several at once nor read a reply later."""

    def __init__(self, client: Any) -> None:
        self.send, self._replies = client.sock.sendall, client.sock.makefile("rb")
        self._prefix: bytes = client.key_prefix
        self._serde = client.serde
        self.unconfirmed: list[_Item] = []  # Writes whose replies are still to be read.

    def name(self, key: str) -> bytes:
        if not _is_valid_name(name := self._prefix + key.encode()):
            raise MemcacheError(f"memcached does not allow the key {key!r}.")
        return name

    def set_command(self, name: bytes, value: bytes, seconds: int, condition: bytes = b"") -> bytes:
        data, flags = self._serde.serialize(name, value)
        data = data.encode() if isinstance(data, str) else data
        return b"ms %b %d F%d T%d c %b\r\n%b\r\n" % (name, len(data), flags, _lifetime(seconds), condition, data)

    def _reply(self) -> list[bytes]:
        line: bytes = self._replies.readline()
        if line[:2] not in (b"HD", b"VA", b"EN", b"NS", b"EX", b"NF"):
            raise MemcacheError(line.decode(errors="replace").strip() or "The connection was closed.")
        return line.split()

    def read_condition(self) -> bytes:
        """That of the item which a command wrote or looked for. A write that did not take place has none."""
        reply = self._reply()
        return reply[1].upper() if reply[0] == b"HD" else _IF_ABSENT if reply[0] == b"EN" else b""

    def read_item(self, name: bytes) -> tuple[Any, int, bytes]:
        """The reply to ``mg name v f t c``: the value, the seconds that it has left, and its condition."""
        if len(reply := self._reply()) == 1:
            return None, 0, _IF_ABSENT
        data = self._replies.read(int(reply[1]) + 2)[:-2]
        return data and self._serde.deserialize(name, data, int(reply[2][1:])), int(reply[3][1:]), reply[4].upper()

    def lock_and_read(self, names: list[bytes], clock: bytes, seconds: int) -> tuple[list[bytes], list[_Item], Any]:
        """Returns the names that it locked, their items, and the clock's value.

        A swap ignores locks. So that it fails, each item is created if need be, for so long, and gets an empty suffix.
        """
        holder, wanted, items = b"%d" % random.getrandbits(60), {*names}, []
        read = b"add %b 0 %d 0 noreply\r\n\r\nms %b 0 MA c\r\n\r\nmg %b v f t c\r\n"
        commands = [self.set_command(name + b"!", holder, LOCK_SECONDS, _IF_ABSENT) for name in wanted]
        commands += [read % (name, seconds, name, name) for name in names]
        self.send(b"%bmg %b v f t c\r\n" % (b"".join(commands), clock))
        now, taken = now_ms(), [name for name in wanted if self.read_condition()]
        for name in names:
            has_suffix, (value, left, condition) = self.read_condition(), self.read_item(name)
            items.append(_Item(only_bytes(value) or b"", now + left * 1000 if has_suffix else 0, condition))
        return taken, items, self.read_item(clock)[0]


class _Client(HashClient):
    """What `CacheStore` needs of a cache, on connections that a pipeline can share."""

    @cached_property
    def pipeline(self) -> _Pipeline | None:
        """None for a pool or a proxy, which may run commands out of order, and for memcached before 1.6.10."""
        client, *others = self.clients.values()
        if others:
            return None
        client.get(FORMAT)  # An outage must not pass for a missing feature.
        settings = {}
        with suppress(MemcacheError, ConnectionResetError):
            settings = client.stats("settings")
        if settings.get(b"cas_enabled") == b"yes" and settings.get(b"proxy_enabled") != b"yes":
            with suppress(MemcacheClientError):
                if client.raw_command(f"ms {FORMAT} 0 T1 c\r\n").startswith(b"HD c"):
                    return _Pipeline(client)
        client.close()
        return None

    def set(self, key: str, value: Any, seconds: int) -> None:
        super().set(key, value, _lifetime(seconds))  # type: ignore[no-untyped-call]

    def delete(self, key: str) -> None:
        super().delete(key, noreply=key.endswith("!"))  # type: ignore[no-untyped-call]


class MemcachedStore(CacheStore):
    """Calls run on the caller's thread, since pymemcache's timeouts bound the wait, and usually wait for one reply.

    A single budget is worked out from its item as this process last saw it, and written on condition that it is still
    so. Otherwise one round trip takes the locks and reads, and the writes go out with the unlocking, unawaited.
    """

    def __init__(self, alias: str, timeout: float) -> None:
        self._prefix = caches.create_connection(alias).make_key(FORMAT)
        self._longest_hold, self._clock_read_at = int(timeout) + 2, 0
        super().__init__(alias, timeout)

    def _open(self) -> _Client:
        servers = self._params["LOCATION"]
        servers = re.split("[;,]", servers) if isinstance(servers, str) else servers
        options = {"allow_unicode_keys": True, "serde": pickle_serde, **self._params["OPTIONS"], "use_pooling": False}
        return _Client(servers, **options)  # type: ignore[no-untyped-call]

    def _forget_connections(self) -> None:
        super()._forget_connections()
        self._idle = [self._open() for _ in range(8)]  # Each connects when it is first used.
        self._seen = LastSeen[_Item]()

    def _wait_for(self, work: Callable[[Any], T]) -> T:
        try:
            client = (idle := self._idle).pop()
        except IndexError:
            return super()._wait_for(partial(self._after_earlier_writes, work))
        try:
            return self._after_earlier_writes(work, client)
        except BaseException:
            client = self._open()  # A reply may yet come.
            raise
        finally:
            idle.append(client)

    def _after_earlier_writes(self, work: Callable[[Any], T], client: Any) -> T:
        while (pipeline := client.pipeline) and pipeline.unconfirmed:
            pipeline.unconfirmed.pop(0).condition = pipeline.read_condition()
        return work(client)

    def _seconds(self, value: bytes, milliseconds: int) -> int:
        return milliseconds // 1000 + 1 + self._longest_hold if value else 0

    def update(self, keys: Sequence[str], change: Change[T], now: int = 0) -> T:
        clock = now_ms() + self._lag
        may_swap = len(keys) == 1 and 0 <= clock - self._clock_read_at < 500  # Only `_attempt` follows the clock.
        if may_swap and (done := self._call(partial(self._swap, self._prefix + keys[0], change, now or clock))):
            return done[0]
        return super().update(keys, change, now)

    def edit(self, name: str, change: Callable[[bytes | None], bytes], seconds: int) -> None:
        super().edit(name, change, seconds)
        super().update([name], lambda *_: (None, {}))  # `read` takes no lock, so wait until the write has been made.

    def _swap(self, key: str, change: Change[T], now: int, client: Any) -> tuple[T] | None:
        """The result, unless the item is not as this process last saw it."""
        if (item := self._seen.get(key, _ABSENT)).expires_ms <= now:
            item = _ABSENT
        if item.is_contested or not item.condition or not (pipeline := client.pipeline):
            return None
        name = pipeline.name(key)
        result, writes = change([item.value or None], now)
        if not writes:
            pipeline.send(b"mg %b c\r\n" % name)
            return (result,) if pipeline.read_condition() == item.condition else None
        value, expiry = writes[0]
        pipeline.send(pipeline.set_command(name, value, self._seconds(value, expiry - now), item.condition))
        if not (condition := pipeline.read_condition()):
            return None
        self._seen.put(key, _Item(value, expiry, condition))
        return (result,)

    def _attempt(self, keys: list[str], change: Change[T], now: int, cache: Any) -> tuple[T] | set[Busy]:
        if not (pipeline := cache.pipeline):
            return super()._attempt(keys, change, now, cache)
        names, seconds = [*map(pipeline.name, keys)], self._longest_hold + 1
        deadline, held_until = time.monotonic() + self._timeout, now_ms() + self._longest_hold * 1000
        taken, items, clock = pipeline.lock_and_read(names, pipeline.name(f"{self._prefix}clock"), seconds)
        # If an item expired while we held its lock, a swap could add it anew. So it is prolonged, and we try again.
        fading = [names[at] for at, item in enumerate(items) if item.expires_ms < held_until]
        commands = [b"touch %b %d noreply\r\n" % (name, seconds) for name in fading]
        try:
            if busy := [f"{keys[at]}!" for at, name in enumerate(names) if name not in taken]:
                return holders(cache, busy)
            if fading:
                return set()
            self._clock_read_at = self._clock(cache, clock)
            now, found = now or self._clock_read_at, items[0].value
            result, writes = change([item.value or None for item in items], now)
            if writes and time.monotonic() >= deadline:
                raise TimeoutError
            for at, (value, expiry) in writes.items():
                commands.append(pipeline.set_command(names[at], value, self._seconds(value, expiry - now)))
                items[at] = _Item(value, expiry)
                pipeline.unconfirmed.append(items[at])
            if len(keys) == 1:
                items[0].is_contested = found != self._seen.get(keys[0], _ABSENT).value
                self._seen.put(keys[0], items[0])
            return (result,)
        finally:
            if time.monotonic() < deadline + self._timeout / 2:  # Later, they may be another's.
                commands += [b"delete %b! noreply\r\n" % name for name in taken]
            pipeline.send(b"".join(commands))
