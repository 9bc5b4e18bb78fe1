"""Finding a key's node in a Redis Cluster.

redis-py's cluster client sleeps and maps the cluster anew inside a failing call, well past any timeout, and
cannot wait on an event loop. So calls go through our own pools, and only the probe maps the cluster again.
"""

import asyncio
import time
from collections.abc import Callable
from itertools import count
from typing import Any

from django.utils.translation import gettext_noop
from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot
from redis.exceptions import AskError, MovedError, TryAgainError

from ratelimits.core.translation import Translatable
from ratelimits.stores.base import StoreError
from ratelimits.stores.redis.connections import Command, NotRun, Pool
from ratelimits.utils.aio import run_sync

Node = tuple[str, int]
_MOST_REDIRECTS = 16
_PAUSE = 0.01


def _hash_slot(command: Command) -> int:
    """That of its first key. A script's keys follow the script and their number."""
    match command:
        case ("EVAL" | "EVALSHA", _, _, key, *_) | ("MGET", key, *_):
            return key_slot(key.encode())
    raise ValueError(f"The keys of {command[0]} are not known.")


class Cluster:
    def __init__(self, seed: Node, new_pool: Callable[[Node], Pool]) -> None:
        self.description = Translatable(gettext_noop("Redis Cluster at %(place)s"), place="{}:{}".format(*seed))
        self._seed, self._new_pool = seed, new_pool
        self._pools: dict[Node, Pool] = {}
        self._known = [seed]  # Those to ask for the map, replicas included.
        self._owners: list[Node] = []  # By hash slot.

    def pool(self, node: Node) -> Pool:
        return self._pools.get(node) or self._pools.setdefault(node, self._new_pool(node))

    def primaries(self) -> dict[str, Pool]:
        """Map the cluster anew. Returns each primary's pool, under a hash tag that the primary holds."""
        owners, found = run_sync(self._map(aio=False)).copy(), {}
        missing, tags = set(owners), map(str, count())
        while missing:
            if (node := owners[key_slot((tag := next(tags)).encode())]) in missing:
                missing.remove(node)
                found[tag] = self.pool(node)
        return found

    async def _map(self, aio: bool) -> list[Node]:
        """Ask the first node that answers who owns which hash slots."""
        failure = StoreError("No node of the cluster has any hash slots.")
        for asked in self._known:
            try:
                ranges = await self.pool(asked).call(("CLUSTER", "SLOTS"), aio)
            except StoreError as error:
                failure = error
                continue
            if not ranges:  # It has left the cluster.
                continue
            owners, known = [asked] * REDIS_CLUSTER_HASH_SLOTS, [asked]
            for first, last, *members in ranges:
                nodes = [(host.decode() if host else asked[0], port) for host, port, *_ in members]
                owners[first : last + 1] = nodes[:1] * (last + 1 - first)
                known += nodes
            self._owners, self._known = owners, list(dict.fromkeys([*known, self._seed]))
            return owners
        raise failure

    async def call(self, command: Command, aio: bool) -> Any:
        """Have the node that holds its keys run a script or an MGET, at most once."""
        owners, slot = self._owners or await self._map(aio), _hash_slot(command)
        node, asking = owners[slot], False
        for _ in range(_MOST_REDIRECTS):
            try:
                return await self.pool(node).call(command, aio, asking=asking)
            except NotRun as error:
                match error.__cause__:
                    case MovedError(host=host, port=port):
                        node = owners[slot] = host or node[0], port
                        asking = False
                    case AskError(host=host, port=port):
                        node, asking = (host or node[0], port), True
                    case TryAgainError():
                        node, asking = owners[slot], False
                        await asyncio.sleep(_PAUSE) if aio else time.sleep(_PAUSE)
                    case _:
                        raise
        raise StoreError(f"Hash slot {slot} is being moved.")
