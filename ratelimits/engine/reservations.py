"""What a request or a ``hold`` block has yet to settle: charges that await an outcome, and slots."""

import asyncio
import os
import time
import weakref
from collections import deque
from collections.abc import Collection, Coroutine
from contextlib import suppress
from copy import copy
from itertools import groupby
from typing import Any, TypeVar

from ratelimits.core.decision import Budget
from ratelimits.core.orders import AT_ONCE, CHARGE, GIVE_BACK, KEEP, LEASE, RENEW
from ratelimits.core.policies import BAD_CREDENTIALS
from ratelimits.engine.limiter import Charges, rule
from ratelimits.stores.base import StoreError
from ratelimits.stores.failover import FailoverStore
from ratelimits.utils.aio import run_sync
from ratelimits.utils.threads import Job

RENEW_AFTER = LEASE / 3000  # Seconds.

T = TypeVar("T")
Held = tuple[FailoverStore, Budget]  # A charge settles in the store that took it.
_leases: set["Reservation"] = set()


async def _to_the_end(work: Coroutine[Any, Any, T], aio: bool) -> T:
    """A client that leaves cancels its request. A store call cut short by that would strand a slot for its lease."""
    if not aio:
        return await work
    task = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        await asyncio.wait([task])
        raise


async def _send(held: list[Held], actions: list[int], aio: bool) -> None:
    """Leaves each budget as it then stands."""
    if held:
        await _to_the_end(_send_by_store(held, actions, aio), aio)


async def _send_by_store(held: list[Held], actions: list[int], aio: bool) -> None:
    for store, group in groupby(zip(held, actions, strict=True), lambda each: each[0][0]):
        pairs = [(budget, action) for (_, budget), action in group]
        entries = [(b.key, b.order._replace(action=action, receipt=b.receipt)) for b, action in pairs]
        if RENEW not in actions:
            answer = await store.settle(entries, aio)
        else:  # A renewal that is owed would take a slot that nobody holds any more.
            answer = None
            with suppress(StoreError):
                answer = await store.run(entries, aio)
        for (budget, _), verdict in zip(pairs, answer[1] if answer else (), strict=False):
            _, budget.remaining, budget.wait_ms, budget.reset_ms, budget.receipt = verdict


class Reservation:
    def __init__(self) -> None:
        self._charges: list[Held] = []
        self._excused: list[Held] = []
        self._slots: deque[Held] = deque()
        self._released = False
        self._renewed_at = time.monotonic()
        # If this is set and dies, nobody is left who could release the slots.
        self.owner: weakref.ref[object] | None = None

    async def take(self, bill: Charges, aio: bool) -> None:
        """Put the bill to the store, and keep what must be settled."""
        await _to_the_end(self._take(bill, aio), aio)

    async def _take(self, bill: Charges, aio: bool) -> None:
        await rule(bill, aio)
        for budget in bill.budgets:
            if not (bill.store and budget.receipt):
                continue
            if budget.order.unsettled:
                self._charges.append((bill.store, budget))
            elif budget.order.window == AT_ONCE:
                self._slots.append((bill.store, copy(budget)))  # The headers show the slot as taken.
                _leases.add(self)
                if not _renewing.due:
                    _renewing.ask()

    @property
    def has_slots(self) -> bool:
        return self in _leases

    async def settle(self, keep: Collection[str], give_back: Collection[str], aio: bool) -> None:
        """Settle the charges of policies that count one of these outcomes."""
        due = [held for held in self._charges if held[1].policy.counts in (*keep, *give_back)]
        self._charges = [held for held in self._charges if held not in due]
        actions = [KEEP if budget.policy.counts in keep else GIVE_BACK for _, budget in due]
        await _send(due, actions, aio)

    async def excuse(self, aio: bool) -> None:
        """Give back the ``bad_credentials`` charges now that a credential has been accepted."""
        self._excused += [held for held in self._charges if held[1].policy.counts == BAD_CREDENTIALS]
        await self.settle((), (BAD_CREDENTIALS,), aio)

    async def charge_again(self, aio: bool) -> None:
        """A caller with one good credential went on to try a bad one, which counts even past the limit."""
        excused, self._excused = self._excused, []
        for _, budget in excused:
            budget.order = budget.order._replace(unsettled=False, count_refused=True)
        await _send(excused, [CHARGE] * len(excused), aio)

    def _take_slots(self) -> list[Held]:
        """Whoever pops a slot owns it, so a release and a renewal need no lock between them."""
        slots = []
        with suppress(IndexError):
            while True:
                slots.append(self._slots.popleft())
        return slots

    async def release(self, aio: bool) -> None:
        self._released = True
        _leases.discard(self)
        slots = self._take_slots()
        await _send(slots, [GIVE_BACK] * len(slots), aio)

    def tend(self) -> None:
        abandoned = self.owner is not None and self.owner() is None
        if not abandoned and not 0 <= time.monotonic() - self._renewed_at < RENEW_AFTER:
            self._renewed_at = time.monotonic()
            slots = self._take_slots()
            run_sync(_send(slots, [RENEW] * len(slots), False))
            self._slots.extend(slots)
        if abandoned or self._released:
            run_sync(self.release(False))


def _tend_leases() -> bool:
    for holding in _leases.copy():
        holding.tend()
    return bool(_leases)


_renewing = Job("leases", 1.0, _tend_leases)
os.register_at_fork(after_in_child=_leases.clear)
