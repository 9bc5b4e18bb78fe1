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
_PAUSE_SECONDS = 0.01


def _hash_slot(command: Command) -> int:
    """The hash slot of the command's first key. A script's keys follow the script and their number."""
    match command:
        case ("EVAL" | "EVALSHA", _, _, key, *_) | ("MGET", key, *_):
            return key_slot(key.encode())
    raise ValueError(f"The keys of {command[0]} are not known.")


class Cluster:
    def __init__(self, seed: Node, new_pool: Callable[[Node], Pool]) -> None:
        self.description = Translatable(gettext_noop("Redis Cluster at %(place)s"), place="{}:{}".format(*seed))
        self._seed = seed
        self._new_pool = new_pool
        self._pools: dict[Node, Pool] = {}
        self._known = [seed]  # The nodes to ask for the map, replicas included.
        self._owners: list[Node] = []  # The primary of each hash slot.

    def pool(self, node: Node) -> Pool:
        return self._pools.get(node) or self._pools.setdefault(node, self._new_pool(node))

    def primaries(self) -> dict[str, Pool]:
        """Map the cluster anew. Returns each primary's pool, under a hash tag that the primary holds."""
        owners = run_sync(self._map(aio=False)).copy()  # Other threads change the map as they are redirected.
        missing = set(owners)
        found = {}
        tags = count()
        while missing:
            tag = str(next(tags))
            node = owners[key_slot(tag.encode())]
            if node in missing:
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
            owners = [asked] * REDIS_CLUSTER_HASH_SLOTS
            known = [asked]
            for first, last, *members in ranges:
                # The primary comes first. An empty host means that of the node that we asked.
                nodes = [(host.decode() if host else asked[0], port) for host, port, *_ in members]
                owners[first : last + 1] = nodes[:1] * (last + 1 - first)
                known += nodes
            self._owners = owners
            self._known = list(dict.fromkeys([*known, self._seed]))
            return owners
        raise failure

    async def call(self, command: Command, aio: bool) -> Any:
        """Have the node that holds its keys run a script or an MGET, at most once."""
        owners = self._owners or await self._map(aio)
        slot = _hash_slot(command)
        node = owners[slot]
        asking = False
        for _ in range(_MOST_REDIRECTS):
            try:
                return await self.pool(node).call(command, aio, asking=asking)
            except NotRun as error:
                asking = False
                match error.__cause__:
                    case MovedError(host=host, port=port):  # The hash slot has a new owner.
                        node = host or node[0], port
                        owners[slot] = node
                    case AskError(host=host, port=port):  # The hash slot is being moved, and these keys have gone.
                        node = host or node[0], port
                        asking = True
                    case TryAgainError():  # Some of the keys have gone, and the others soon will.
                        node = owners[slot]
                        await asyncio.sleep(_PAUSE_SECONDS) if aio else time.sleep(_PAUSE_SECONDS)
                    case _:
                        raise
        raise StoreError(f"Hash slot {slot} is being moved.")
