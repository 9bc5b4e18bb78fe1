"""Talking to memcached through pymemcache. Import this only where the site uses that library."""

import re
import time
from contextlib import suppress
from itertools import count
from secrets import randbits
from typing import Any, NamedTuple

from django.utils.functional import cached_property
from pymemcache.client.hash import HashClient
from pymemcache.client.rendezvous import RendezvousHash
from pymemcache.exceptions import MemcacheClientError, MemcacheError
from pymemcache.serde import pickle_serde

from ratelimits.stores.base import FORMAT
from ratelimits.stores.cache import LOCK_SECONDS

_VALID_NAME = re.compile(rb"[^\x00-\x20\x7f]{1,249}")  # One of the 250 bytes is left for the "!" of its lock.


class Item(NamedTuple):
    value: Any
    expires_ms: int
    condition: bytes = b""  # The flag that makes a write succeed only if the item is unchanged. Empty if not known.


ABSENT = Item(b"", 0, b"ME")


def _lifetime(seconds: int) -> int:
    """memcached takes more than 30 days as a date, 0 as for ever, and -1 as expired."""
    if seconds > 30 * 86_400:
        return seconds + int(time.time())
    return seconds or -1


class Pipeline:
    """Meta commands on a client's socket. pymemcache cannot send several at once, and `raw_command` cuts long replies.

    ``mg`` gets an item and ``ms`` sets one. Of their flags, ``ME`` adds the item and ``MA`` appends to it. ``c`` asks
    for its CAS token, ``k`` for its name, and ``q`` for no reply unless the command fails.
    """

    def __init__(self, client: Any) -> None:
        self.send = client.sock.sendall
        self._replies = client.sock.makefile("rb")
        self._prefix: bytes = client.key_prefix
        self._serde = client.serde
        self._holders = count(randbits(60))

    def name(self, key: str) -> bytes:
        """The key as the server knows it."""
        name = self._prefix + key.encode()
        if not _VALID_NAME.fullmatch(name):
            raise MemcacheError(f"memcached does not allow the key {key!r}.")
        return name

    def set_command(self, name: bytes, value: bytes, seconds: int, flags: bytes) -> bytes:
        data, kind = self._serde.serialize(name, value)
        if isinstance(data, str):
            data = data.encode()
        return b"ms %b %d F%d T%d %b\r\n%b\r\n" % (name, len(data), kind, _lifetime(seconds), flags, data)

    def _read_reply(self) -> list[bytes]:
        """A status, and then a word for each flag that asked for something."""
        line: bytes = self._replies.readline()
        if line[:2] not in (b"HD", b"VA", b"EN", b"NS", b"EX", b"NF"):
            raise MemcacheError(line.decode(errors="replace").strip() or "The connection was closed.")
        return line.split()

    def read_condition(self) -> bytes:
        """The condition of the item that a command wrote or looked for. Empty if a write did not take place."""
        status, *flags = self._read_reply()
        if status == b"HD":
            return flags[0].upper()  # The server reports a CAS token as c123, and compares one given as C123.
        return ABSENT.condition if status == b"EN" else b""

    def _read_item(self, name: bytes, now: int) -> Item:
        status, *details = self._read_reply()
        if status == b"EN":
            return ABSENT
        size, kind, seconds, token = details
        data = self._replies.read(int(size) + 2)[:-2]
        value = self._serde.deserialize(name, data, int(kind[1:]))
        return Item(value, now + int(seconds[1:]) * 1000, token.upper())

    def lock_and_read(self, names: list[bytes], clock: bytes, seconds: int, now: int) -> tuple[set[bytes], list[Item]]:
        """Returns the names of the locks and items that it failed to write, and then the items and the clock.

        A swap ignores locks, so each item's CAS token is changed too, by appending nothing to it. An item that is
        absent is first created, to last for ``seconds``.
        """
        holder = b"%d" % next(self._holders)
        wanted = [*names, clock]
        commands = [self.set_command(name + b"!", holder, LOCK_SECONDS, b"ME q k") for name in set(names)]
        commands += [b"add %b 0 %d 0 noreply\r\n\r\nms %b 0 MA q k\r\n\r\n" % (name, seconds, name) for name in names]
        commands += [b"mg %b v f t c\r\n" % name for name in wanted]
        self.send(b"".join(commands))
        failed = set()
        while self._replies.peek().startswith(b"N"):  # Each failure is a line like "NS kNAME".
            failed.add(self._read_reply()[1][1:])
        return failed, [self._read_item(name, now) for name in wanted]


class _Serde:
    """The site's serde, which may not be able to read the empty items that `lock_and_read` creates."""

    def __init__(self, serde: Any) -> None:
        self.serialize = serde.serialize
        self._deserialize = serde.deserialize

    def deserialize(self, name: bytes, data: bytes, kind: int) -> Any:
        return data and self._deserialize(name, data, kind)


class _Hasher(RendezvousHash):
    def get_node(self, key: str) -> Any:
        """pymemcache hashes each key in Python, which is slow, even if there is only one server to choose."""
        return self.nodes[0] if len(self.nodes) == 1 else super().get_node(key)  # type: ignore[no-untyped-call]


class Client(HashClient):
    """What `CacheStore` needs of a cache, on connections that a pipeline can share."""

    def __init__(self, location: Any, options: dict[str, Any]) -> None:
        servers = re.split("[;,]", location) if isinstance(location, str) else location
        defaults = {"allow_unicode_keys": True, "serde": pickle_serde, "hasher": _Hasher}
        super().__init__(servers, **defaults | options | {"use_pooling": False})  # type: ignore[no-untyped-call]
        for client in self.clients.values():
            client.serde = _Serde(client.serde)

    @cached_property
    def pipeline(self) -> Pipeline | None:
        """None for a pool or a proxy, which may run commands out of order, and for memcached before 1.6.10.

        None with extstore too, since nothing can be appended to an item that is on disk.
        """
        client, *others = self.clients.values()
        if others:
            return None
        client.get(FORMAT)  # This raises in an outage, which must not pass for a missing feature below.
        settings = {}
        with suppress(MemcacheError, ConnectionResetError):
            settings = client.stats("settings") | client.stats()
        is_plain = settings.get(b"proxy_enabled") != b"yes" and b"extstore_limit_maxbytes" not in settings
        if is_plain and settings.get(b"cas_enabled") == b"yes":
            with suppress(MemcacheClientError):
                if client.raw_command(f"ms {FORMAT} 0 T1 c\r\n").startswith(b"HD c"):
                    return Pipeline(client)
        client.close()
        return None

    def set(self, key: str, value: Any, seconds: int) -> None:
        super().set(key, value, _lifetime(seconds))  # type: ignore[no-untyped-call]

    def delete(self, key: str) -> None:
        """Nobody needs to wait for the release of a lock."""
        super().delete(key, noreply=key.endswith("!"))  # type: ignore[no-untyped-call]
