"""Quotas and bans during an outage: the fallback starts from what was last seen, and its use counts afterwards."""

import threading
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from ratelimits.core import ledger
from ratelimits.core.decision import Budget
from ratelimits.core.orders import Action, Entry, Order, Verdict, Window
from ratelimits.engine.bans import peek_at_ban
from ratelimits.stores.base import StoreError
from ratelimits.stores.failover import FailoverStore
from ratelimits.utils.aio import run_sync
from ratelimits.utils.caches import BoundedDict
from ratelimits.utils.threads import Job, after_fork

_lock = threading.RLock()
_last_seen = BoundedDict[str, Verdict]()
# By store, what it has yet to count: for each budget's key, receipt, number of resets and kind of charge, the sum.
_unsent: defaultdict[FailoverStore, dict[tuple[str, int, int | None, bool], tuple[Budget, int]]]
_unsent = defaultdict(BoundedDict)
_copies: defaultdict[FailoverStore, dict[str, Order]] = defaultdict(dict)  # By store, what its fallback has of them.


def remember(budget: Budget, verdicts: dict[str, Verdict]) -> None:
    if budget.is_quota:
        _last_seen[budget.key] = verdicts[budget.key]
    ban = verdicts.get(budget.ban_key)
    if ban and ban.refused:
        _last_seen[budget.ban_key] = ban._replace(reset_at=budget.banned_until)
    elif ban:
        _last_seen.pop(budget.ban_key, None)


def forget(entries: Sequence[Entry]) -> None:
    """For a reset."""
    keys = {key for key, _ in entries}
    for key in keys:
        _last_seen.pop(key, None)
    with _lock:
        for sums in _unsent.values():
            for place in [place for place in sums if place[0] in keys]:
                del sums[place]


async def prepare_fallback(store: FailoverStore, budgets: Sequence[Budget], *, aio: bool) -> None:
    """Raise the fallback's copy of each quota and ban to the figure that this process last saw."""
    orders = {budget.key: budget.order for budget in budgets if budget.is_quota}
    orders |= {budget.ban_key: peek_at_ban(budget.order) for budget in budgets if budget.ban_key in _last_seen}
    if not (orders and store.fallback):
        return
    _copies[store].update(orders)
    _dropping_copies.ask()
    for key, order in orders.items():
        if seen := _last_seen.get(key):
            with suppress(StoreError):
                await store.fallback.update_budgets([key], partial(_raise, order, seen), 0, aio=aio)


def _raise(order: Order, seen: Verdict, stored: list[bytes | None], now: int) -> tuple[None, dict[int, ledger.Write]]:
    peek = order._replace(action=Action.PEEK, cost=0, max_wait=0, provisional=False)
    [held], _ = ledger.run([peek], stored, now)
    if seen.used <= held.used or seen.reset_at <= now:
        return None, {}
    receipt = 0 if order.window is Window.BUCKET else seen.reset_at
    missing = peek._replace(action=Action.AMEND, cost=seen.used - held.used, receipt=receipt)
    _, writes = ledger.run([missing], stored, now)
    return None, writes


def _drop_copies() -> bool:
    """The next outage must not start from this one's figures. It waits until the machine's other workers are back."""
    for store in list(_copies):
        if store.fallback and not store.down_since:
            clearing = [(key, order._replace(action=Action.CLEAR)) for key, order in _copies.pop(store).items()]
            for entry in clearing:
                run_sync(store.fallback.clear([entry], aio=False))
    return bool(_copies)


def add_unsent(budget: Budget, amendment: Order) -> bool:
    """Keep an amendment for its store's return. Returns whether it is the first that is waiting."""
    changes = [(amendment.provisional, amendment.cost), (amendment.was_provisional, -amendment.old_cost)]
    snapshot = budget.snapshot()
    with _lock:
        sums = _unsent[budget.store]
        is_first = not sums
        for provisional, change in changes:
            place = budget.key, amendment.receipt, budget.resets, provisional
            _, total = sums.get(place, (None, 0))
            sums[place] = snapshot, total + change
    return is_first


def take_unsent(store: FailoverStore) -> list[tuple[Budget, Order]]:
    """The amendments that the store has missed. Additions come first, since a refund cannot take a count below 0."""
    with _lock:
        sums = _unsent.pop(store, {})
    amendments = []
    for (_, receipt, _, provisional), (budget, total) in sorted(sums.items(), key=lambda item: -item[1][1]):
        order = budget.order._replace(
            action=Action.AMEND,
            cost=max(total, 0),
            provisional=provisional and total > 0,
            max_wait=0,
            receipt=receipt,
            old_cost=max(-total, 0),
            was_provisional=provisional,
        )
        if total:
            amendments.append((budget.snapshot(), order))
    return amendments


def clear() -> None:
    for remembered in _last_seen, _unsent, _copies:
        remembered.clear()


_dropping_copies = Job("outage", 5.0, _drop_copies)
after_fork(_unsent.clear)
