"""Durable policies on a site that counts in a cache: which store has a budget, and bringing its count there."""

import asyncio
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from itertools import starmap
from typing import TypeVar
from weakref import WeakKeyDictionary

from ratelimits.core.ledger import DAY
from ratelimits.core.orders import AT_ONCE, PEEK, WARNING, Entry, Order
from ratelimits.rules.loading import RuleSet
from ratelimits.rules.matching import Matcher
from ratelimits.stores import get_durable_store
from ratelimits.stores.base import StoreError
from ratelimits.stores.failover import FailoverStore
from ratelimits.stores.upgrade import NOTE, copy_counts, copying_lock
from ratelimits.utils.aio import run_sync
from ratelimits.utils.clock import now_ms
from ratelimits.utils.threads import Job

T = TypeVar("T")

_LAG = 30  # Seconds for which other workers may still follow the rules before these.
_MOST_REMEMBERED = 10_000
_KEEP_SECONDS = 400 * 86_400


class DurableCounts:
    """Before a budget is used, its store takes over what the other store has counted for it.

    The cache is always asked, since workers of an older version may count there for any length of time. The database
    is asked only about a policy that has been durable, which a document in the cache tells.
    """

    def __init__(self, rules: RuleSet, cache: FailoverStore, previous: "DurableCounts | None") -> None:
        self.cache, self.database, self.revision = cache, get_durable_store(), _revision(rules)
        self._uids = {policy.pk: policy.uid for policy in rules.policies.values()}
        self._durable = {policy.pk for policy in rules.policies.values() if policy.spec.is_durable}
        self._durable_at: dict[int, int] = {}  # When each policy was last durable, as the cache has it.
        self._seen: dict[str, tuple[int, int]] = {}  # How each budget last stood in the other store.
        self._finished: set[str] = set()  # Budgets to which the database will add no more.
        self._started, self._is_loaded = time.monotonic(), False
        self.is_idle = False  # It is known that no policy is or has been durable.
        self._threads = ThreadPoolExecutor(4, "ratelimits-durable")
        self._copying = Job("durable", 0, self._copy_all)
        self._just_durable = {previous._uids[pk] for pk in previous._durable} if previous else set[str]()

    def store_for(self, order: Order) -> FailoverStore:
        return self.database if order.policy in self._durable else self.cache

    async def is_in_use(self, *, aio: bool) -> bool:
        """Whether any policy is or has been durable. The first call asks the cache."""
        if not self._is_loaded and not self.cache.down_since:
            with suppress(StoreError):
                await self._in_thread(self._load, aio=aio)
        return bool(self._durable or self._durable_at)

    async def concerns(self, orders: Iterable[Order], *, aio: bool) -> bool:
        return await self.is_in_use(aio=aio) and any(map(self._may_be_in_database, orders))

    async def catch_up(self, entries: Sequence[Entry], *, aio: bool) -> None:
        """Add to these budgets' store what the other has counted. If either is unavailable, a later call does."""
        store = self.store_for(entries[0][1])
        other = self.cache if store is self.database else self.database
        peeks = [
            (key, order._replace(action=PEEK, cost=0))
            for key, order in entries
            if order.window not in (AT_ONCE, WARNING) and key not in self._finished and self._may_be_in_database(order)
        ]
        if not peeks or store.down_since:
            return
        if len(self._seen) > _MOST_REMEMBERED:
            self._seen, self._finished = {}, set()
        is_last = other is self.database and time.monotonic() - self._started > _LAG
        with suppress(StoreError):
            for (key, order), (_, left, _, reset, _) in zip(peeks, (await other.run(peeks, aio))[1], strict=True):
                if order.policy in self._durable and now_ms() - self._durable_at.get(order.policy, 0) >= 1000:
                    await self._in_thread(partial(self._note_durable, order.policy), aio=aio)
                if left < order.capacity and self._seen.get(key) != (left, reset):
                    await self._in_thread(partial(copy_counts, key, other, store, lock_in=self.cache), aio=aio)
                self._seen[key] = left, reset
                if is_last:
                    self._finished.add(key)

    async def clear(self, entries: Sequence[Entry], *, aio: bool) -> bool:
        """Empty budgets in both stores. False if one of them is unavailable."""
        return await self._in_thread(lambda: False not in [*starmap(self._clear, entries)], aio=aio)

    def _clear(self, key: str, order: Order) -> bool:
        with ExitStack() as stack:
            with suppress(StoreError):  # With the lock, no copy in progress can bring the count back.
                stack.enter_context(copying_lock(key, self.cache))
            stores = [self.cache, self.database] if self._may_be_in_database(order) else [self.cache]
            cleared = [run_sync(each.clear([(key, order), (NOTE + key, order)], aio=False)) for each in stores]
            return all(cleared)

    def _may_be_in_database(self, order: Order) -> bool:
        if order.policy not in self._durable_at or order.policy in self._durable:
            return order.policy in self._durable
        lifetime = order.period * -(-order.capacity // order.amount)
        lifetime += min(lifetime, DAY) + _LAG * 1000  # A calendar month may be a day longer than its period.
        return now_ms() < self._durable_at[order.policy] + lifetime

    def _load(self) -> None:
        others = [pk for pk in self._uids if pk not in self._durable]
        found = self.cache.call(lambda store: store.read([f"durable:{self._uids[pk]}" for pk in others]))
        for pk, value in zip(others, found, strict=True):
            if value and value.isdigit():
                self._durable_at[pk] = int(value)
            elif self._uids[pk] in self._just_durable:  # The cache may have been cleared since it was told.
                self._note_durable(pk)
            if pk in self._durable_at:
                self._write(f"all-copied:{self._uids[pk]}", b"no")
        self._is_loaded, self.is_idle = True, not (self._durable or self._durable_at)
        if self._durable:
            self._copying.ask()

    def _copy_all(self) -> None:
        """Once for each policy, so that the counts of callers who are slow to return are safe too."""
        self._copying.stop()  # If this fails, the next process or version of the rules tries again.
        with suppress(StoreError):
            for uid in (self._uids[pk] for pk in self._durable):
                if self.cache.store.read([f"all-copied:{uid}"]) == [b"yes"]:
                    continue
                for key in self.cache.store.find(f"{uid}:", sys.maxsize) or ():
                    if key.startswith(uid) and not key.startswith(f"{uid}:0{{"):  # Not slots.
                        copy_counts(key, self.cache, self.database, lock_in=self.cache)
                self._write(f"all-copied:{uid}", b"yes")

    def _note_durable(self, pk: int) -> None:
        self._durable_at[pk] = now = now_ms()
        self._write(f"durable:{self._uids[pk]}", b"%d" % now)

    def _write(self, name: str, value: bytes) -> None:
        self.cache.call(lambda store: store.edit(name, lambda _: value, _KEEP_SECONDS))

    async def _in_thread(self, work: Callable[[], T], *, aio: bool) -> T:
        return await asyncio.wrap_future(self._threads.submit(work)) if aio else work()


_by_rules: WeakKeyDictionary[Matcher, DurableCounts] = WeakKeyDictionary()  # Each tenant has rules of its own.


def _revision(rules: RuleSet) -> str | None:
    """It also changes when a policy was durable only while this process was idle."""
    return rules.tokens[0] if rules.tokens else None


def durable_counts(rules: RuleSet, store: FailoverStore, previous: DurableCounts | None) -> DurableCounts | None:
    """None where the one store serves durable policies too."""
    if get_durable_store() is store:
        return None
    found = _by_rules.get(rules.matcher)
    if not found or found.cache is not store or found.revision != _revision(rules):
        found = _by_rules[rules.matcher] = DurableCounts(rules, store, previous)
    return found
