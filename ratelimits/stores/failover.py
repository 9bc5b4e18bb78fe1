"""Not calling a store that has failed, until a probe finds it back."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from ratelimits.core.orders import Entry
from ratelimits.stores.base import Answer, Change, Store, StoreDown, StoreError, T
from ratelimits.utils.aio import run_sync
from ratelimits.utils.log import logger

# Called with the seconds that each store call took. Optional integrations add to this.
latency_observers: list[Callable[[float], None]] = []


class FailoverStore:
    """A store, whether it is up, and the store that counts while it is not."""

    def __init__(self, store: Store, fallback: "FailoverStore | None", on_failure: Callable[[], None]) -> None:
        self.store = store
        self.fallback = fallback
        self._threads = ThreadPoolExecutor(4, "ratelimits-updates")
        self._on_failure = on_failure
        self._outage: dict[str, float] = {}
        self._waiting: deque[Callable[[], object]] = deque()
        self._recovering: int | None = None  # The thread that does the waiting work, and alone may use the store.
        self.error = ""  # That of the current or the last outage.
        self.recovered_at: float | None = None

    @property
    def down_since(self) -> float | None:
        return self._outage.get("since")

    async def run(self, entries: Sequence[Entry], aio: bool) -> Answer:
        if self._outage and self._recovering != threading.get_ident():
            raise StoreDown(self.error)
        started = time.perf_counter() if latency_observers else 0
        try:
            answer = await self.store.run(entries, aio)
        except StoreError as error:
            self._fail(error)
            raise
        for observe in latency_observers:
            observe(time.perf_counter() - started)
        return answer

    def call(self, work: Callable[[Store], T]) -> T:
        if self._outage and self._recovering != threading.get_ident():
            raise StoreDown(self.error)
        try:
            return work(self.store)
        except StoreError as error:
            self._fail(error)
            raise

    async def update_budgets(self, keys: Sequence[str], change: Change[T], now: int, *, aio: bool) -> T:
        return await self.in_thread(lambda: self.call(lambda store: store.update_budgets(keys, change, now)), aio=aio)

    async def in_thread(self, work: Callable[[], T], *, aio: bool) -> T:
        """Keep work that blocks off the event loop, and out of its default executor, which the site may fill."""
        return await asyncio.wrap_future(self._threads.submit(work)) if aio else work()

    def call_on_return(self, work: Callable[[], object]) -> None:
        """For work that only this store can do. It is done before requests use the store again."""
        self._waiting.append(work)
        self._on_failure()  # The outage may have ended just now.

    async def clear(self, entries: Sequence[Entry], *, aio: bool) -> bool:
        """Run orders to clear. False if the store is unavailable: then only its fallback is cleared now."""
        try:
            await self.run(entries, aio)
        except StoreError as error:
            if isinstance(error, StoreDown):
                self.call_on_return(lambda: run_sync(self.clear(entries, aio=False)))
            if self.fallback:
                await self.fallback.clear(entries, aio=aio)
            return False
        return True

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled decision names its stores, and finds them again in the process that loads it."""
        from ratelimits.stores import find_store  # That module imports this one.

        return find_store, (str(self.store.description),)

    def _fail(self, error: StoreError) -> None:
        self._recovering = None
        since = time.time()
        if self._outage.setdefault("since", since) is since:  # Atomic, so that only one thread logs.
            self.error = str(error)
            meanwhile = f" Counting in {self.fallback.store.description} meanwhile." if self.fallback else ""
            logger.error("The store (%s) has failed: %s.%s", self.store.description, self.error.rstrip("."), meanwhile)
            self._on_failure()

    def probe(self) -> None:
        """End the outage if the store is back, and do the work that has waited for it."""
        since = self.down_since
        if since is None and not self._waiting:
            return
        with suppress(StoreError):
            self.store.probe()
            self._recovering = threading.get_ident()
            with suppress(IndexError):
                while self._recovering:
                    self._waiting.popleft()()
            if self._recovering and since and self._outage.pop("since", None):
                self.recovered_at = time.time()
                logger.warning("The store (%s) is back after %.0f s.", self.store.description, time.time() - since)
        self._recovering = None
