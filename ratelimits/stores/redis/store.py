"""Counts in Redis or Valkey: one script call for each decision."""

import re
import struct
from collections.abc import Callable, Coroutine, Sequence
from hashlib import sha1
from importlib.resources import files
from itertools import groupby
from typing import Any

from redis.exceptions import NoScriptError

from ratelimits.core.orders import Entry, Verdict
from ratelimits.stores.base import FORMAT, PROBE, Answer, Store
from ratelimits.stores.redis.cluster import Cluster
from ratelimits.stores.redis.connections import Command, NotRun, Pool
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


def _stage_and_hash_tag(entry: Entry) -> tuple[int, str]:
    key, order = entry
    return order.stage, key[key.find("{") :]


class RedisStore(Store):
    reach = "all machines"

    def __init__(self, pool: Pool, prefix: str, description: str, cluster: Cluster | None = None) -> None:
        """``cluster`` takes the calls if the pool's server turns out to be in cluster mode."""
        self._pool, self._possible_cluster = pool, cluster
        self._cluster: Cluster | None = None
        self._knows_mode = cluster is None
        self.prefix, self.description = prefix + FORMAT, description

    def use_cluster(self) -> None:
        if cluster := self._possible_cluster:
            self._cluster, self._knows_mode, self.description = cluster, True, cluster.description
            self.reach = "all machines; a decision over several keys may overcount, and never admits too many"

    async def _learn_mode(self, aio: bool) -> None:
        """Only cluster mode refuses to read two hash slots at once. Unlike INFO, that is never forbidden."""
        if not self._knows_mode:
            try:
                await self._pool.call(("MGET", self.prefix + "probe{0}", self.prefix + "probe{1}"), aio)
            except NotRun:
                self.use_cluster()
            self._knows_mode = True

    def _call(self, key: str, command: Command, aio: bool) -> Coroutine[Any, Any, Any]:
        """Have the server that holds the key run a command, at most once."""
        return self._cluster.call(key, command, aio) if self._cluster else self._pool.call(command, aio)

    def _primaries(self) -> dict[str, Pool]:
        """The servers that hold keys, each under a hash tag that it holds."""
        run_sync(self._learn_mode(aio=False))
        return self._cluster.primaries() if self._cluster else {"all": self._pool}

    def run(self, entries: Sequence[Entry], aio: bool, now: int = 0) -> Coroutine[Any, Any, Answer]:
        is_single = self._knows_mode and not self._cluster
        return self._run_script(entries, aio, now) if is_single else self._run_by_hash_tag(entries, aio, now)

    async def _run_by_hash_tag(self, entries: Sequence[Entry], aio: bool, now: int) -> Answer:
        """A cluster runs a script on the keys of one hash tag only. Stop at the first refusal."""
        await self._learn_mode(aio)
        if not self._cluster:
            return await self._run_script(entries, aio, now)
        verdicts: list[Verdict] = []
        for _, group in groupby(entries, _stage_and_hash_tag):
            part = list(group)
            moment, answered = await self._run_script(part, aio, now)
            verdicts += answered
            if any(verdict[0] and not order.shadow for (_, order), verdict in zip(part, answered, strict=True)):
                break
        return moment, verdicts

    async def _run_script(self, entries: Sequence[Entry], aio: bool, now: int) -> Answer:
        keys, orders = [], _TIME_IN.pack(now)
        for name, order in entries:
            keys.append(self.prefix + name)
            orders += _ORDER.pack(*order)
        try:
            reply = await self._call(keys[0], ("EVALSHA", _LEDGER_SHA, len(keys), *keys, orders), aio)
        except NotRun as error:
            if not isinstance(error.__cause__, NoScriptError):  # That follows a restart or a failover.
                self._knows_mode = False  # A cluster has taken the server's place.
                raise
            reply = await self._call(keys[0], ("EVAL", _LEDGER, len(keys), *keys, orders), aio)
        return _TIME_OUT.unpack_from(reply)[0], list(_VERDICT.iter_unpack(reply[_TIME_OUT.size :]))

    def probe(self) -> None:
        """Try every primary, or an outage of one would seem to end each second."""
        for tag in self._primaries():
            run_sync(self.run([(f"probe{{{tag}}}", PROBE)], aio=False))

    def eviction_policies(self) -> set[str]:
        """Each ``maxmemory-policy`` under which a server may drop counts. All our keys expire, so all are volatile."""
        infos = [pool.info() for pool in self._primaries().values()]
        limited = [info for info in infos if info.get("maxmemory") != "0"]
        return {info.get("maxmemory_policy", "noeviction") for info in limited} - {"noeviction"}

    def find(self, text: str, most: int) -> list[str]:
        pattern = "{}*{}*".format(*(re.sub(r"[][*?\\]", r"\\\g<0>", part) for part in (self.prefix, text)))
        found: set[str] = set()
        for pool in self._primaries().values():
            cursor = None
            while cursor != b"0" and len(found) < most:
                scan = "SCAN", cursor or 0, "MATCH", pattern, "COUNT", 2000
                cursor, keys = run_sync(pool.call(scan, aio=False))
                found.update(key.decode(errors="replace").removeprefix(self.prefix) for key in keys)
        return sorted(found)[:most]

    def _document(self, name: str) -> str:
        return f"{self.prefix}{{documents}}{name}"  # One hash tag, so that a cluster can read them together.

    def read(self, names: Sequence[str]) -> list[bytes | None]:
        run_sync(self._learn_mode(aio=False))
        keys = [*map(self._document, names)]
        return list(run_sync(self._call(keys[0], ("MGET", *keys), aio=False))) if keys else []

    def edit(self, name: str, change: Callable[[bytes | None], bytes], seconds: int) -> None:
        key = self._document(name)
        while True:  # A swap fails only because another has succeeded.
            [old] = self.read([name])
            new, seen = change(old), sha1(old or b"", usedforsecurity=False).hexdigest()
            if new == old or run_sync(self._call(key, ("EVAL", _SWAP, 1, key, seen, new, seconds), aio=False)):
                return
