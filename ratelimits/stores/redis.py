"""Counts in Redis or Valkey: one script call for each decision."""

import re
import struct
from abc import abstractmethod
from collections.abc import Callable, Sequence
from hashlib import sha1
from importlib.resources import files
from typing import Any

import hiredis
import redis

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


class ScriptStore(Store):
    """What a single server and a cluster share."""

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix + FORMAT

    @abstractmethod
    async def call(self, aio: bool, *arguments: Any) -> Any:
        """Send one command, once."""

    async def run(self, entries: Sequence[Entry], aio: bool, now: int = 0) -> Answer:
        keys, orders = [], _TIME_IN.pack(now)
        for key, order in entries:
            keys.append(self.prefix + key)
            orders += _ORDER.pack(*order)
        try:
            reply = await self.call(aio, "EVALSHA", _LEDGER_SHA, len(keys), *keys, orders)
        except NoScript:
            reply = await self.call(aio, "EVAL", _LEDGER, len(keys), *keys, orders)
        return _TIME_OUT.unpack_from(reply)[0], list(_VERDICT.iter_unpack(reply[_TIME_OUT.size :]))

    def pattern(self, text: str) -> str:
        return "{}*{}*".format(*(re.sub(r"[][*?\\]", r"\\\g<0>", part) for part in (self.prefix, text)))

    def _document(self, name: str) -> str:
        return f"{self.prefix}{{documents}}{name}"  # One hash tag, so that a cluster can read them together.

    def read(self, names: Sequence[str]) -> list[bytes | None]:
        return list(finish(self.call(False, "MGET", *map(self._document, names))))

    def edit(self, name: str, change: Callable[[bytes | None], bytes], seconds: int) -> None:
        for _ in range(20):
            [old] = self.read([name])
            seen = sha1(old or b"", usedforsecurity=False).hexdigest()
            if finish(self.call(False, "EVAL", _SWAP, 1, self._document(name), seen, change(old), seconds)):
                return
        raise StoreError(f"Other processes kept changing {name}.")


class RedisStore(ScriptStore):
    reach = "all machines"

    def __init__(self, links: Links, prefix: str, description: str) -> None:
        super().__init__(prefix)
        self._links = links
        self.description = description

    async def call(self, aio: bool, *arguments: Any) -> Any:
        try:
            reply = await self._links.call(arguments, aio)
        except (OSError, redis.RedisError, hiredis.HiredisError) as error:
            raise StoreError(str(error)) from error
        if isinstance(reply, hiredis.ReplyError):
            if str(reply).startswith("NOSCRIPT"):
                raise NoScript
            self._links.drop()  # This server may have become a replica; Sentinel knows the new primary.
            raise StoreError(str(reply))
        return reply

    def find(self, text: str, most: int) -> list[str]:
        found: set[str] = set()
        cursor = b"0"
        while True:
            cursor, keys = finish(self.call(False, "SCAN", cursor, "MATCH", self.pattern(text), "COUNT", 2000))
            found.update(key.decode(errors="replace").removeprefix(self.prefix) for key in keys)
            if cursor == b"0" or len(found) >= most:
                return sorted(found)[:most]
