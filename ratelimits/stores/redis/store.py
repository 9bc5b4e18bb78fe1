"""Counts in Redis or Valkey: one script call for each decision."""

import re
import struct
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from hashlib import sha1
from importlib.resources import files
from itertools import groupby

from django.utils.translation import gettext_noop
from redis.exceptions import NoScriptError

from ratelimits.core.ledger import Bucket, Ledger
from ratelimits.core.orders import Entry, Order, Verdict
from ratelimits.core.translation import Translatable
from ratelimits.stores.base import FORMAT, PROBE, Answer, Change, Store, StoreDown, StoreError, T
from ratelimits.stores.redis.cluster import Cluster
from ratelimits.stores.redis.connections import Command, CrossSlot, NotRun, Pool
from ratelimits.utils.aio import run_sync
from ratelimits.utils.caches import BoundedDict
from ratelimits.utils.clock import now_ms

_LEDGER = files("ratelimits.stores.redis").joinpath("ledger.lua").read_text(encoding="utf-8")
_LEDGER_SHA = sha1(_LEDGER.encode(), usedforsecurity=False).hexdigest()
# ARGV has for each key the hash of what it should hold, its new value and that value's life.
_SWAP = """
    local held, is_unchanged = {}, true
    for i, key in ipairs(KEYS) do
        local value = redis.pcall('GET', key)
        held[i] = type(value) == 'string' and value or ''
        is_unchanged = is_unchanged and redis.sha1hex(held[i]) == ARGV[3 * i - 2]
    end
    if not is_unchanged then return held end
    for i, key in ipairs(KEYS) do
        if held[i] ~= ARGV[3 * i - 1] then redis.call('SET', key, ARGV[3 * i - 1], 'PX', ARGV[3 * i]) end
    end
    return {}
"""
_SMALL_DOCUMENT = 512
# The layouts that ledger.lua has too.
_ORDER = struct.Struct("<BBddddd?dddd?Bd??")
_TIME = struct.Struct("<q")
_VERDICT = struct.Struct("<??6q")
_LUA_LEDGER = struct.Struct("<5dHHHBB")
_LUA_BUCKET = struct.Struct("<5d")


def _from_lua(value: bytes | None) -> bytes | None:
    """A budget as the Python ledger lays it out. A value that ledger.lua did not write reads as empty."""
    if not value:
        return None
    with suppress(struct.error, ValueError, OverflowError):
        if len(value) == _LUA_BUCKET.size:
            level, *numbers = _LUA_BUCKET.unpack(value)
            return Bucket.HEAD.pack(level, *map(int, numbers))
        *numbers, room, gap_width, amount_width = _LUA_LEDGER.unpack_from(value)
        entries = value[_LUA_LEDGER.size :]
        if len(entries) == room * (gap_width + amount_width):
            return Ledger.HEAD.pack(*map(int, numbers), gap_width, amount_width) + entries
    return None


def _to_lua(value: bytes) -> bytes:
    if len(value) <= Bucket.HEAD.size:
        return value and _LUA_BUCKET.pack(*Bucket.HEAD.unpack(value))
    *numbers, gap_width, amount_width = Ledger.HEAD.unpack_from(value)
    entries = value[Ledger.HEAD.size :]
    room = len(entries) // (gap_width + amount_width)
    return _LUA_LEDGER.pack(*numbers, room, gap_width, amount_width) + entries


@lru_cache(maxsize=1024)
def _packed(order: Order) -> bytes:
    return _ORDER.pack(*order)


def _stage_and_hash_tag(entry: Entry) -> tuple[int, str]:
    key, order = entry
    return order.stage, key[key.find("{") :]


class RedisStore(Store):
    reach = gettext_noop("all machines")

    def __init__(self, pool: Pool, prefix: str, description: Translatable, cluster: Cluster | None = None) -> None:
        """``cluster`` takes the calls if the pool's server turns out to be in cluster mode."""
        self._pool = pool
        self._cluster = cluster
        self._is_sharded = False  # Whether a script can take the keys of only one hash tag.
        self._server: Pool | Cluster = pool
        self._knows_mode = cluster is None
        self._last_written = BoundedDict[str, bytes]()
        self.prefix = prefix + FORMAT
        self.description = description

    def use_cluster(self) -> None:
        if cluster := self._cluster:
            self._server = cluster
            self._knows_mode = True
            self.description = cluster.description
            self._note_sharding()

    def _note_sharding(self) -> None:
        self._is_sharded = True
        self.reach = gettext_noop("all machines. A refused request may still count against another policy.")

    async def _learn_mode(self, aio: bool) -> None:
        """Only cluster mode refuses to read two hash slots at once. Unlike INFO, that is never forbidden."""
        if not self._knows_mode:
            try:
                await self._pool.call(("MGET", self.prefix + "probe{0}", self.prefix + "probe{1}"), aio)
            except NotRun:
                self.use_cluster()
            self._knows_mode = True

    def _primaries(self) -> dict[str, Pool]:
        """The servers that hold keys, each under a hash tag that it holds."""
        run_sync(self._learn_mode(aio=False))
        return self._server.primaries() if isinstance(self._server, Cluster) else {"all": self._pool}

    async def run(self, entries: Sequence[Entry], aio: bool, now: int = 0) -> Answer:
        if not self._knows_mode:
            await self._learn_mode(aio)
        if self._is_sharded and len(set(map(_stage_and_hash_tag, entries))) > 1:
            return await self._run_by_hash_tag(entries, aio, now)
        keys = []
        orders = []
        for name, order in entries:
            keys.append(self.prefix + name)
            orders.append(_packed(order))
        try:
            reply = await self._server.call(("EVALSHA", _LEDGER_SHA, len(keys), *keys, *orders, now), aio)
        except NotRun as error:
            if isinstance(error, CrossSlot) and not self._is_sharded:
                # Redis Enterprise's own clustering passes for one server until a script has keys in two hash slots.
                self._note_sharding()
                self._knows_mode = False
                return await self.run(entries, aio, now)
            if not isinstance(error.__cause__, NoScriptError):  # That follows a restart or a failover.
                self._knows_mode = False  # A cluster may have taken the server's place.
                raise
            reply = await self._server.call(("EVAL", _LEDGER, len(keys), *keys, *orders, now), aio)
        [now] = _TIME.unpack_from(reply)
        return now, list(map(Verdict._make, _VERDICT.iter_unpack(reply[_TIME.size :])))

    async def _run_by_hash_tag(self, entries: Sequence[Entry], aio: bool, now: int) -> Answer:
        """A sharded server runs a script on the keys of one hash tag only. Stop at the first refusal."""
        verdicts: list[Verdict] = []
        for _, group in groupby(entries, _stage_and_hash_tag):
            part = list(group)
            try:
                moment, answered = await self.run(part, aio, now)
            except StoreDown as error:
                if verdicts:  # The earlier parts have run, and must not be sent again.
                    raise StoreError(str(error)) from error
                raise
            verdicts += answered
            if any(verdict.refused and not order.shadow for (_, order), verdict in zip(part, answered, strict=True)):
                break
        return moment, verdicts

    def probe(self) -> None:
        """Try every primary, or an outage of one would seem to end each second."""
        # With a second hash tag, the call also finds out whether what looks like one server is sharded.
        tags = [*self._primaries(), "other"]
        run_sync(self.run([(f"probe{{{tag}}}", PROBE) for tag in tags], aio=False))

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
        return list(run_sync(self._server.call(("MGET", *keys), aio=False))) if keys else []

    def edit(self, name: str, change: Callable[[bytes | None], bytes], seconds: int) -> None:
        """One trip if the document is small and still as this process last wrote it. Otherwise two."""
        old = self._last_written.pop(name, None)
        is_guess = old is not None
        if not is_guess:
            [old] = self.read([name])
        while True:  # This repeats only because another edit has succeeded.
            new = change(old)
            if new == old and not is_guess:
                return
            held = self._swap({self._document(name): (old, new, seconds * 1000)})
            if not held:
                break
            old = held[0] or None
            is_guess = False
        if len(new) <= _SMALL_DOCUMENT:
            self._last_written[name] = new

    def update_budgets(self, keys: Sequence[str], change: Change[T], now: int = 0) -> T:
        run_sync(self._learn_mode(aio=False))
        keys = [self.prefix + key for key in keys]
        while True:
            old = run_sync(self._server.call(("MGET", *keys), aio=False))
            moment = now or now_ms()
            result, writes = change([*map(_from_lua, old)], moment)
            swaps = {
                keys[at]: (old[at], _to_lua(new), max(end - moment, 0) + 1000) for at, (new, end) in writes.items()
            }
            if not (swaps and self._swap(swaps)):
                return result

    def _swap(self, swaps: dict[str, tuple[bytes | None, bytes, int]]) -> list[bytes]:
        """Give each key its new value for so many milliseconds, if all of them still hold their old ones.

        Otherwise it changes nothing, and returns what they hold.
        """
        command: Command = ("EVAL", _SWAP, len(swaps), *swaps)
        for old, new, life in swaps.values():
            command += (sha1(old or b"", usedforsecurity=False).hexdigest(), new, life)
        return list(run_sync(self._server.call(command, aio=False)))
