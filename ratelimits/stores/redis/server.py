"""Counts in Redis or Valkey: one script call for each decision."""

import re
import struct
from abc import abstractmethod
from collections.abc import Callable, Coroutine, Sequence
from functools import cache, lru_cache
from hashlib import sha1
from importlib.resources import files
from typing import Any

import hiredis

from ratelimits.core.orders import Entry, Order
from ratelimits.stores.base import FORMAT, Answer, Store, StoreError
from ratelimits.stores.redis.connections import Links
from ratelimits.utils.aio import run_sync

_LEDGER = files("ratelimits.stores.redis").joinpath("ledger.lua").read_text(encoding="utf-8")
_LEDGER_SHA = sha1(_LEDGER.encode(), usedforsecurity=False).hexdigest()
_SWAP = """
    local old = redis.pcall('GET', KEYS[1])
    if type(old) == 'string' and redis.sha1hex(old) ~= ARGV[1] then return 0 end
    redis.call('SET', KEYS[1], ARGV[2], 'EX', ARGV[3])
    return 1
"""
_TIME_IN, _ORDER = struct.Struct("<d"), struct.Struct("<BBddddddB???")
_TIME_OUT, _VERDICT = struct.Struct("<q"), struct.Struct("<5q")


_SERVER_TIME = _TIME_IN.pack(0)


def pack(*arguments: Any) -> bytes:
    command: bytes = hiredis.pack_command(arguments)
    return command


@lru_cache(maxsize=4096)
def _packed(order: Order) -> bytes:
    return _ORDER.pack(*order)


@cache
def _frame(count: int) -> tuple[bytes, bytes]:
    """What stands before the keys of a call with so many budgets, and between those and the orders."""
    start = pack("EVALSHA", _LEDGER_SHA, count).partition(b"\r\n")[2]
    return b"*%d\r\n%b" % (count + 4, start), b"$%d\r\n" % (_TIME_IN.size + count * _ORDER.size)


class NoScript(StoreError):
    """Redis has restarted or failed over. The script did not run, so sending it now charges nothing twice."""


class Redirected(StoreError):
    """A cluster's node has not run the command, because the key is on another node or on its way there."""


class ScriptStore(Store):
    """What a single server and a cluster share."""

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix + FORMAT

    @abstractmethod
    def call(self, aio: bool, key: str, command: bytes) -> Coroutine[Any, Any, Any]:
        """Have the server that holds the key run a command, at most once."""

    @abstractmethod
    def servers(self) -> list[Links]:
        """All that hold keys."""

    async def run(self, entries: Sequence[Entry], aio: bool, now: int = 0) -> Answer:
        # Written out here, because hiredis takes longer to pack this command than Redis takes to run it.
        keys, orders = b"", _TIME_IN.pack(now) if now else _SERVER_TIME
        for name, order in entries:
            key = self.prefix + name
            keys += b"$%d\r\n%b\r\n" % (len(raw := key.encode()), raw)
            orders += _packed(order)
        start, middle = _frame(len(entries))
        try:
            reply = await self.call(aio, key, b"".join((start, keys, middle, orders, b"\r\n")))
        except NoScript:
            names = [self.prefix + name for name, _ in entries]
            reply = await self.call(aio, key, pack("EVAL", _LEDGER, len(names), *names, orders))
        return _TIME_OUT.unpack_from(reply)[0], list(_VERDICT.iter_unpack(reply[_TIME_OUT.size :]))

    def find(self, text: str, most: int) -> list[str]:
        pattern = "{}*{}*".format(*(re.sub(r"[][*?\\]", r"\\\g<0>", part) for part in (self.prefix, text)))
        found: set[str] = set()
        for links in self.servers():
            cursor = None
            while cursor != b"0" and len(found) < most:
                cursor, keys = run_sync(send(links, pack("SCAN", cursor or 0, "MATCH", pattern, "COUNT", 2000), False))
                found.update(key.decode(errors="replace").removeprefix(self.prefix) for key in keys)
        return sorted(found)[:most]

    def _document(self, name: str) -> str:
        return f"{self.prefix}{{documents}}{name}"  # One hash tag, so that a cluster can read them together.

    def read(self, names: Sequence[str]) -> list[bytes | None]:
        keys = [*map(self._document, names)]
        return list(run_sync(self.call(False, keys[0], pack("MGET", *keys)))) if keys else []

    def edit(self, name: str, change: Callable[[bytes | None], bytes], seconds: int) -> None:
        key = self._document(name)
        while True:  # A swap fails only because another has succeeded.
            [old] = self.read([name])
            new, seen = change(old), sha1(old or b"", usedforsecurity=False).hexdigest()
            if new == old or run_sync(self.call(False, key, pack("EVAL", _SWAP, 1, key, seen, new, seconds))):
                return


async def send(links: Links, command: bytes, aio: bool, asking: bool = False) -> Any:
    try:
        reply = await links.call(command, aio, asking)
    except Exception as error:  # The site's credential provider or connection class may raise anything.
        raise StoreError(str(error) or type(error).__name__) from error
    if isinstance(reply, hiredis.ReplyError):
        if (text := str(reply)).startswith("NOSCRIPT"):
            raise NoScript
        if text.startswith(("MOVED ", "ASK ", "TRYAGAIN ")):
            raise Redirected(text)
        links.drop()  # This server may have become a replica; Sentinel knows the new primary.
        raise StoreError(text)
    return reply


class RedisStore(ScriptStore):
    reach = "all machines"

    def __init__(self, links: Links, prefix: str, description: str) -> None:
        super().__init__(prefix)
        self._links = links
        self.description = description

    def call(self, aio: bool, key: str, command: bytes) -> Coroutine[Any, Any, Any]:
        return send(self._links, command, aio)

    def servers(self) -> list[Links]:
        return [self._links]
