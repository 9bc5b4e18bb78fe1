"""Counts in a Redis Cluster, through redis-py's own client."""

import asyncio
import threading
from collections.abc import Callable, Sequence
from itertools import groupby, islice
from typing import Any, TypeVar
from urllib.parse import urlsplit

import redis
from redis.backoff import NoBackoff
from redis.exceptions import NoScriptError, RedisClusterException
from redis.retry import Retry

from ratelimits.core.orders import Entry, Verdict
from ratelimits.stores.base import Answer, StoreError
from ratelimits.stores.links import MAX_LINKS
from ratelimits.stores.redis import NoScript, ScriptStore

T = TypeVar("T")


def _tag(entry: Entry) -> tuple[int, str]:
    key, order = entry
    return order.stage, key[key.find("{") :]


class ClusterStore(ScriptStore):
    reach = "all machines; a decision over several keys may overcount, and never admits too many"

    def __init__(self, url: str, prefix: str, timeout: float) -> None:
        # Braces in the prefix would become the hash tag, and put every budget on one node.
        super().__init__(prefix.replace("{", "(").replace("}", ")"))
        self.description = f"Redis Cluster at {urlsplit(url).netloc.rpartition('@')[2]}"
        self._url, self._timeout = url, timeout
        self._client: Any = None
        self._connecting = threading.Lock()
        self._permits = threading.Semaphore(MAX_LINKS)

    def _connect(self) -> Any:
        if not self._connecting.acquire(timeout=self._timeout * 2):
            raise redis.TimeoutError("The cluster did not answer.")
        try:
            self._client = self._client or redis.RedisCluster.from_url(
                self._url,
                socket_timeout=self._timeout,
                socket_connect_timeout=self._timeout,
                retry=Retry(NoBackoff(), 0),
                protocol=2,
                dynamic_startup_nodes=False,
                require_full_coverage=False,
            )
            return self._client
        finally:
            self._connecting.release()

    def _use(self, work: Callable[[Any], T]) -> T:
        try:
            with self._permits:
                return work(self._client or self._connect())
        except NoScriptError:
            raise NoScript from None
        except (OSError, redis.RedisError, RedisClusterException) as error:
            raise StoreError(str(error)) from error

    async def call(self, aio: bool, *arguments: Any) -> Any:
        def work(client: Any) -> Any:
            return client.execute_command(*arguments)

        return await asyncio.to_thread(self._use, work) if aio else self._use(work)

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

    def find(self, text: str, most: int) -> list[str]:
        keys = self._use(lambda client: list(islice(client.scan_iter(self.pattern(text), 2000), most)))
        return sorted({key.decode(errors="replace").removeprefix(self.prefix) for key in keys})
