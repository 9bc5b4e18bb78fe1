"""Not calling a store that has failed, until a probe finds it back."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

from ratelimits.core.orders import WARNING, Entry
from ratelimits.stores.base import Answer, Store, StoreDown, StoreError
from ratelimits.utils.aio import run_sync
from ratelimits.utils.log import logger

T = TypeVar("T")

# Called with the seconds that each store call took. Optional integrations add to this.
latency_observers: list[Callable[[float], None]] = []


class FailoverStore:
    """A store, whether it is up, and the store that counts while it is not."""

    def __init__(self, store: Store, fallback: "FailoverStore | None", on_failure: Callable[[], None]) -> None:
        self.store, self.fallback = store, fallback
        self._on_failure = on_failure
        self._outage: dict[str, float] = {}
        self._owed: deque[Sequence[Entry]] = deque(maxlen=10_000)
        self.error = ""  # That of the current or the last outage.
        self.recovered_at: float | None = None

    @property
    def down_since(self) -> float | None:
        return self._outage.get("since")

    async def run(self, entries: Sequence[Entry], aio: bool, now: int = 0) -> Answer:
        if self._outage:
            raise StoreDown(self.error)
        started = time.perf_counter() if latency_observers else 0
        try:
            answer = await self.store.run(entries, aio, now)
        except StoreError as error:
            self._fail(error)
            raise
        for observe in latency_observers:
            observe(time.perf_counter() - started)
        return answer

    def call(self, work: Callable[[Store], T]) -> T:
        if self._outage:
            raise StoreDown(self.error)
        try:
            return work(self.store)
        except StoreError as error:
            self._fail(error)
            raise

    async def settle(self, entries: Sequence[Entry], aio: bool) -> Answer | None:
        """Run orders that only this store can carry out. If it is unavailable, they wait for its return."""
        try:
            return await self.run(entries, aio)
        except StoreError as error:
            self.owe(entries, error)
        return None

    def owe(self, entries: Sequence[Entry], error: StoreError) -> None:
        """Keep failed orders for the store's return, unless they may have run. A later call will give any warning."""
        if isinstance(error, StoreDown):
            self._owed.append([entry for entry in entries if entry[1].window != WARNING])

    async def clear(self, entries: Sequence[Entry], *, aio: bool) -> bool:
        """Run orders to clear. False if the store is unavailable: then only its fallback is cleared now."""
        if not (answer := await self.settle(entries, aio)) and self.fallback:
            await self.fallback.clear(entries, aio=aio)
        return bool(answer)

    def _fail(self, error: StoreError) -> None:
        since = time.time()
        if self._outage.setdefault("since", since) is since:  # Atomic, so that only one thread logs.
            self.error = str(error)
            meanwhile = f" Counting in {self.fallback.store.description} meanwhile." if self.fallback else ""
            logger.error("The store (%s) has failed: %s.%s", self.store.description, self.error.rstrip("."), meanwhile)
            self._on_failure()

    def probe(self) -> None:
        if (since := self.down_since) is None:
            return
        with suppress(StoreError):
            self.store.probe()
            self._pay()
            self.recovered_at = time.time()
            self._outage.clear()
            logger.warning("The store (%s) is back after %.0f s.", self.store.description, time.time() - since)
            self._pay()  # What came in just before the outage ended.

    def _pay(self) -> None:
        while self._owed:
            run_sync(self.store.run(self._owed.popleft(), aio=False))
