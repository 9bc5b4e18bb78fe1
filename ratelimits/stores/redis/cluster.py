"""Counts in a Redis Cluster.

redis-py's cluster client sleeps and maps the cluster anew inside a failing call, well past any timeout, and
cannot wait on an event loop. So calls go over our own links, and only the probe maps the cluster again.
"""

import asyncio
import time
from collections.abc import Callable, Sequence
from itertools import count, groupby
from typing import Any

from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot

from ratelimits.core.orders import Entry, Verdict
from ratelimits.stores.base import PROBE, Answer, StoreError
from ratelimits.stores.redis.connections import Links
from ratelimits.stores.redis.server import Redirected, ScriptStore, pack, send
from ratelimits.utils.aio import run_sync

Node = tuple[str, int]
_MOST_REDIRECTS = 16
_PAUSE = 0.01


def _tag(entry: Entry) -> tuple[int, str]:
    key, order = entry
    return order.stage, key[key.find("{") :]


class ClusterStore(ScriptStore):
    reach = "all machines; a decision over several keys may overcount, and never admits too many"

    def __init__(self, seed: Node, links_to: Callable[[Node], Links], prefix: str) -> None:
        # Braces in the prefix would become the hash tag, and put every budget on one node.
        super().__init__(prefix.replace("{", "(").replace("}", ")"))
        self.description = "Redis Cluster at {}:{}".format(*seed)
        self._seed, self._links_to = seed, links_to
        self._links: dict[Node, Links] = {}
        self._known = [seed]  # Those to ask for the map, replicas included.
        self._owners: list[Node] = []  # By hash slot.

    def _to(self, node: Node) -> Links:
        return self._links.get(node) or self._links.setdefault(node, self._links_to(node))

    async def _map(self, aio: bool) -> list[Node]:
        """Ask the first node that answers who owns which hash slots."""
        failure = StoreError("No node of the cluster has any hash slots.")
        for asked in self._known:
            try:
                ranges = await send(self._to(asked), pack("CLUSTER", "SLOTS"), aio)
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

    async def call(self, aio: bool, key: str, command: bytes) -> Any:
        owners, slot = self._owners or await self._map(aio), key_slot(key.encode())
        node, asking = owners[slot], False
        for _ in range(_MOST_REDIRECTS):
            try:
                return await send(self._to(node), command, aio, asking)
            except Redirected as redirect:
                kind, *_, address = str(redirect).split()
            asking = kind == "ASK"
            if kind == "TRYAGAIN":
                node = owners[slot]
                await asyncio.sleep(_PAUSE) if aio else time.sleep(_PAUSE)
                continue
            host, _colon, port = address.rpartition(":")
            node = host or node[0], int(port)
            if not asking:
                owners[slot] = node
        raise StoreError(f"Hash slot {slot} is being moved.")

    async def run(self, entries: Sequence[Entry], aio: bool, now: int = 0) -> Answer:
        """Charge tag by tag, and stop at the first refusal."""
        verdicts: list[Verdict] = []
        for _, group in groupby(entries, _tag):
            part = list(group)
            moment, answered = await super().run(part, aio, now)
            verdicts += answered
            if any(verdict[0] and not order.shadow for (_, order), verdict in zip(part, answered, strict=True)):
                break
        return moment, verdicts

    def servers(self) -> list[Links]:
        return [self._to(node) for node in set(run_sync(self._map(False)))]

    def probe(self) -> None:
        """Try every primary, or an outage of one would seem to end each second."""
        owners = run_sync(self._map(False)).copy()
        untried, tags = set(owners), map(str, count())
        while untried:
            if (node := owners[key_slot((tag := next(tags)).encode())]) in untried:
                untried.remove(node)
                run_sync(self.run([(f"probe{{{tag}}}", PROBE)], False))
