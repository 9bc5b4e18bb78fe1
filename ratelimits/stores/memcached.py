"""Counts in memcached through pymemcache. Import this only where the site uses that library."""

import queue
import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from secrets import randbits
from typing import Any, TypeVar

from django.core.cache import caches
from django.utils.functional import cached_property
from pymemcache.client.hash import HashClient
from pymemcache.client.rendezvous import RendezvousHash
from pymemcache.exceptions import MemcacheClientError, MemcacheError
from pymemcache.serde import pickle_serde

from ratelimits.stores.base import FORMAT, Change, LastSeen
from ratelimits.stores.cache import LOCK_SECONDS, Busy, CacheStore, Overran, holders, only_bytes
from ratelimits.utils.clock import now_ms

T = TypeVar("T")

_MAX_CONNECTIONS = 16
_IF_ABSENT = b"ME"
_is_valid_name = re.compile(rb"[^\x00-\x20\x7f]{1,249}").fullmatch  # It leaves room for its lock's "!".


@dataclass(slots=True)
class _Item:
    value: Any
    expires_ms: int
    condition: bytes = b""  # The flag with which a write succeeds only if the item is unchanged. Empty if not known.


_ABSENT = _Item(b"", 0, _IF_ABSENT)


def _lifetime(seconds: int) -> int:
    """To memcached, more than 30 days is a date, and 0 is for ever."""
    return seconds + int(time.time()) if seconds > 30 * 86_400 else seconds or -1


class _Pipeline:
    """Meta commands on a client's socket. pymemcache cannot send several at once, and `raw_command` cuts long replies.

    Of their flags, ``c`` asks for the item's CAS token, ``k`` for its name, and ``q`` for no reply unless it fails.
    """

    def __init__(self, client: Any) -> None:
        self.send, self._replies = client.sock.sendall, client.sock.makefile("rb")
        self._prefix: bytes = client.key_prefix
        self._serde, self._holders = client.serde, count(randbits(60))

    def name(self, key: str) -> bytes:
        if not _is_valid_name(name := self._prefix + key.encode()):
            raise MemcacheError(f"memcached does not allow the key {key!r}.")
        return name

    def set_command(self, name: bytes, value: bytes, seconds: int, flags: bytes) -> bytes:
        data, kind = self._serde.serialize(name, value)
        data = data.encode() if isinstance(data, str) else data
        return b"ms %b %d F%d T%d %b\r\n%b\r\n" % (name, len(data), kind, _lifetime(seconds), flags, data)

    def _reply(self) -> list[bytes]:
        line: bytes = self._replies.readline()
        if line[:2] not in (b"HD", b"VA", b"EN", b"NS", b"EX", b"NF"):
            raise MemcacheError(line.decode(errors="replace").strip() or "The connection was closed.")
        return line.split()

    def read_condition(self) -> bytes:
        """That of the item which a command wrote or looked for. A write that did not take place has none."""
        reply = self._reply()
        return reply[1].upper() if reply[0] == b"HD" else _IF_ABSENT if reply[0] == b"EN" else b""

    def _read_item(self, name: bytes, now: int) -> _Item:
        if len(reply := self._reply()) == 1:
            return _ABSENT
        data = self._replies.read(int(reply[1]) + 2)[:-2]
        value = self._serde.deserialize(name, data, int(reply[2][1:]))
        return _Item(value, now + int(reply[3][1:]) * 1000, reply[4].upper())

    def lock_and_read(
        self, names: list[bytes], also: list[str], seconds: int, now: int
    ) -> tuple[set[bytes], list[_Item]]:
        """Returns the names of the locks that it could not take and items that had gone; then the items, and ``also``.

        A swap ignores locks. So that it fails, each item is created if need be, for so long, and gets an empty suffix.
        """
        holder, failed, wanted = b"%d" % next(self._holders), set(), [*names, *map(self.name, also)]
        commands = [self.set_command(name + b"!", holder, LOCK_SECONDS, b"ME q k") for name in {*names}]
        commands += [b"add %b 0 %d 0 noreply\r\n\r\nms %b 0 MA q k\r\n\r\n" % (name, seconds, name) for name in names]
        self.send(b"".join(commands + [b"mg %b v f t c\r\n" % name for name in wanted]))
        while self._replies.peek()[:1] == b"N":
            failed.add(self._reply()[1][1:])
        return failed, [self._read_item(name, now) for name in wanted]


class _Serde:
    """The site's serde, which may not be able to read the empty items that `lock_and_read` creates."""

    def __init__(self, serde: Any) -> None:
        self.serialize, self._deserialize = serde.serialize, serde.deserialize

    def deserialize(self, name: bytes, data: bytes, kind: int) -> Any:
        return data and self._deserialize(name, data, kind)


class _Hasher(RendezvousHash):
    def get_node(self, key: str) -> Any:
        """pymemcache hashes each key in Python, which is slow, even if there is only one server to choose."""
        return self.nodes[0] if len(self.nodes) == 1 else super().get_node(key)  # type: ignore[no-untyped-call]


class _Client(HashClient):
    """What `CacheStore` needs of a cache, on connections that a pipeline can share."""

    def __init__(self, location: Any, options: dict[str, Any]) -> None:
        servers = re.split("[;,]", location) if isinstance(location, str) else location
        options = {"allow_unicode_keys": True, "serde": pickle_serde, "hasher": _Hasher, **options}
        super().__init__(servers, **options | {"use_pooling": False})  # type: ignore[no-untyped-call]
        for client in self.clients.values():
            client.serde = _Serde(client.serde)

    @cached_property
    def pipeline(self) -> _Pipeline | None:
        """None for a pool or a proxy, which may run commands out of order, and for memcached before 1.6.10.

        None with extstore too, since an item that is on disk takes no suffix.
        """
        client, *others = self.clients.values()
        if others:
            return None
        client.get(FORMAT)  # An outage must not pass for a missing feature.
        settings = {}
        with suppress(MemcacheError, ConnectionResetError):
            settings = client.stats("settings") | client.stats()
        is_plain = settings.get(b"proxy_enabled") != b"yes" and b"extstore_limit_maxbytes" not in settings
        if is_plain and settings.get(b"cas_enabled") == b"yes":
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
    so. Otherwise one round trip takes the locks and reads. The writes then go out with the unlocking, and need not be
    awaited: the next holder comes after them, and an error is raised by the connection's next call.

    A swap ignores locks, so a worker that only locks, as those of release 0.1 do, would overwrite it. Those workers
    keep the time under another key than we do. Nothing is swapped until that key expires, an hour after they stop.
    """

    def __init__(self, alias: str, timeout: float) -> None:
        self._prefix = caches.create_connection(alias).make_key(FORMAT)
        self._clocks = [f"{self._prefix}clock", f"{self._prefix}swap-clock"]
        self._longest_hold, self._may_swap_from = int(timeout) + 2, 0
        self._permits: queue.SimpleQueue[None] = queue.SimpleQueue()  # As a semaphore. Python's own is slow.
        for _ in range(_MAX_CONNECTIONS):
            self._permits.put(None)
        super().__init__(alias, timeout)

    def _open(self) -> _Client:
        return _Client(self._params["LOCATION"], self._params["OPTIONS"])

    def _forget_connections(self) -> None:
        self._idle: list[_Client] = []
        self._seen = LastSeen[_Item]()

    def _wait_for(self, work: Callable[[Any], T]) -> T:
        failures = self._failures
        self._permits.get()
        try:
            self._give_up_if_failed(failures)
            try:
                client = (idle := self._idle).pop()
            except IndexError:
                client = self._open()
            result = work(client)
            idle.append(client)  # Not after an error: a reply may yet come.
            return result
        finally:
            self._permits.put(None)

    def _seconds(self, value: bytes, milliseconds: int) -> int:
        """An item outlasts its value by as long as a lock can be held."""
        return milliseconds // 1000 + 1 + self._longest_hold if value else 0

    def update(self, keys: Sequence[str], change: Change[T], now: int = 0) -> T:
        clock = now_ms() + self._lag
        may_swap = len(keys) == 1 and 0 <= clock - self._may_swap_from < 500  # Only `_attempt` reads the clocks.
        if may_swap and (done := self._call(partial(self._swap, self._key(keys[0]), change, now or clock))):
            return done[0]
        return super().update(keys, change, now)

    def edit(self, name: str, change: Callable[[bytes | None], bytes], seconds: int) -> None:
        super().edit(name, change, seconds)
        super().update([name], lambda *_: (None, {}))  # `read` takes no lock, so wait until the write has been made.

    def _swap(self, key: str, change: Change[T], now: int, client: Any) -> tuple[T] | None:
        """The result, unless the item is not as this process last saw it."""
        if (item := self._seen.get(key, _ABSENT)).expires_ms <= now:
            item = _ABSENT
        if not item.condition or not (pipeline := client.pipeline):
            return None
        name = pipeline.name(key)
        result, writes = change([item.value or None], now)
        if not writes:
            pipeline.send(b"mg %b c\r\n" % name)
            return (result,) if pipeline.read_condition() == item.condition else None
        value, expiry = writes[0]
        seconds = self._seconds(value, expiry - now)
        pipeline.send(pipeline.set_command(name, value, seconds, b"c " + item.condition))
        if not (condition := pipeline.read_condition()):
            return None
        self._seen.put(key, _Item(value, now + seconds * 1000, condition))
        return (result,)

    def _unlocking(self, names: list[bytes], deadline: float) -> bytes:
        return b"".join([b"delete %b! noreply\r\n" % name for name in {*names}]) if self._may_release(deadline) else b""

    def _attempt(self, keys: list[str], change: Change[T], now: int, cache: Any) -> tuple[T] | set[Busy]:
        if not (pipeline := cache.pipeline):
            return super()._attempt(keys, change, now, cache)
        names, seconds = [*map(pipeline.name, keys)], self._longest_hold + 1
        deadline, sent_at = time.monotonic() + self._timeout, now_ms()
        failed, (*items, their_clock, our_clock) = pipeline.lock_and_read(names, self._clocks, seconds, sent_at)
        held_until = sent_at + self._longest_hold * 1000
        if failed:
            pipeline.send(self._unlocking([name for name in names if name + b"!" not in failed], deadline))
            busy = [f"{keys[at]}!" for at, name in enumerate(names) if name + b"!" in failed]
            return holders(cache, busy) if busy else set()
        commands: list[bytes] = []
        try:
            # If an item expired while we held its lock, a swap could add it anew. So it is prolonged, and we try again.
            if fading := [names[at] for at, item in enumerate(items) if item.expires_ms < held_until]:
                if time.monotonic() < deadline:  # Like any write: it would cut short what another holder wrote.
                    commands = [b"touch %b %d noreply\r\n" % (name, seconds) for name in fading]
                return set()
            clock = self._clock(cache, self._clocks[1], their_clock.value, our_clock.value)
            self._may_swap_from = 0 if their_clock.value else clock
            values, now = [only_bytes(item.value) for item in items], now or clock
            result, writes = change(values, now)
            if writes and time.monotonic() >= deadline:
                raise Overran
            # A swap is worth trying next time only if no other process has written the item since our last call.
            will_swap = len(keys) == 1 and (values[0] or b"") == self._seen.get(keys[0], _ABSENT).value
            last = _Item(values[0] or b"", items[0].expires_ms, items[0].condition if will_swap else b"")
            for at, (value, expiry) in writes.items():
                seconds = self._seconds(value, expiry - now)
                last = _Item(value, now + seconds * 1000)
                commands.append(pipeline.set_command(names[at], value, seconds, b"c" if will_swap else b"q"))
        finally:
            pipeline.send(b"".join(commands) + self._unlocking(names, deadline))
        if will_swap and writes:
            last.condition = pipeline.read_condition()
        if len(keys) == 1:
            self._seen.put(keys[0], last)
        return (result,)
