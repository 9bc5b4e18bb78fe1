"""Counts in Redis or Valkey: one script call for each decision."""

import re
import struct
from abc import abstractmethod
from collections.abc import Callable, Coroutine, Sequence
from hashlib import sha1
from importlib.resources import files
from typing import Any

import hiredis

from ratelimits.core.orders import Entry
from ratelimits.stores.base import FORMAT, Answer, Store, StoreError
from ratelimits.stores.links import Links
from ratelimits.waiting import finish

_LEDGER = files("ratelimits.stores").joinpath("ledger.lua").read_text(encoding="utf-8")
_LEDGER_SHA = sha1(_LEDGER.encode(), usedforsecurity=False).hexdigest()
_SWAP = """
    local old = redis.pcall('GET', KEYS[1])
    if type(old) == 'string' and redis.sha1hex(old) ~= ARGV[1] then return 0 end
    redis.call('SET', KEYS[1], ARGV[2], 'EX', ARGV[3])
    return 1
"""
_TIME_IN, _ORDER = struct.Struct("<d"), struct.Struct("<BBddddddB???")
_TIME_OUT, _VERDICT = struct.Struct("<q"), struct.Struct("<5q")


class NoScript(StoreError):
    """Redis has restarted or failed over. The script did not run, so sending it now charges nothing twice."""


class Redirected(StoreError):
    """A cluster's node has not run the command, because the key is on another node or on its way there."""


class ScriptStore(Store):
    """What a single server and a cluster share."""

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix + FORMAT

    @abstractmethod
    def call(self, aio: bool, key: str, *arguments: Any) -> Coroutine[Any, Any, Any]:
        """Have the server that holds the key run a command, at most once."""

    @abstractmethod
    def servers(self) -> list[Links]:
        """All that hold keys."""

    async def run(self, entries: Sequence[Entry], aio: bool, now: int = 0) -> Answer:
        keys, orders = [], _TIME_IN.pack(now)
        for key, order in entries:
            keys.append(self.prefix + key)
            orders += _ORDER.pack(*order)
        try:
            reply = await self.call(aio, keys[0], "EVALSHA", _LEDGER_SHA, len(keys), *keys, orders)
        except NoScript:
            reply = await self.call(aio, keys[0], "EVAL", _LEDGER, len(keys), *keys, orders)
        return _TIME_OUT.unpack_from(reply)[0], list(_VERDICT.iter_unpack(reply[_TIME_OUT.size :]))

    def find(self, text: str, most: int) -> list[str]:
        pattern = "{}*{}*".format(*(re.sub(r"[][*?\\]", r"\\\g<0>", part) for part in (self.prefix, text)))
        found: set[str] = set()
        for links in self.servers():
            cursor = None
            while cursor != b"0" and len(found) < most:
                cursor, keys = finish(send(links, ("SCAN", cursor or 0, "MATCH", pattern, "COUNT", 2000), False))
                found.update(key.decode(errors="replace").removeprefix(self.prefix) for key in keys)
        return sorted(found)[:most]

    def _document(self, name: str) -> str:
        return f"{self.prefix}{{documents}}{name}"  # One hash tag, so that a cluster can read them together.

    def read(self, names: Sequence[str]) -> list[bytes | None]:
        keys = [*map(self._document, names)]
        return list(finish(self.call(False, keys[0], "MGET", *keys))) if keys else []

    def edit(self, name: str, change: Callable[[bytes | None], bytes], seconds: int) -> None:
        key = self._document(name)
        for _ in range(20):
            [old] = self.read([name])
            seen = sha1(old or b"", usedforsecurity=False).hexdigest()
            if finish(self.call(False, key, "EVAL", _SWAP, 1, key, seen, change(old), seconds)):
                return
        raise StoreError(f"Other processes kept changing {name}.")


async def send(links: Links, arguments: tuple[Any, ...], aio: bool, asking: bool = False) -> Any:
    try:
        reply = await links.call(arguments, aio, asking)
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

    def call(self, aio: bool, key: str, *arguments: Any) -> Coroutine[Any, Any, Any]:
        return send(self._links, arguments, aio)

    def servers(self) -> list[Links]:
        return [self._links]
