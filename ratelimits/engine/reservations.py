"""Settling charges after they were made: by their outcome, at their true cost, or by releasing their slots."""

import time
import weakref
from collections import defaultdict, deque
from collections.abc import Collection, Sequence
from contextlib import suppress

from ratelimits.core.decision import Budget, Decision
from ratelimits.core.orders import AT_ONCE, CHARGE, FIXED, GIVE_BACK, KEEP, LEASE, RENEW, SETTLE, Order
from ratelimits.core.policies import BAD_CREDENTIALS, FAILURES, SUCCESSES, PolicySpec
from ratelimits.engine.charges import Held
from ratelimits.engine.extra_keys import own_verdicts, with_extra_keys
from ratelimits.engine.low_budgets import signal_low, signal_low_after
from ratelimits.stores.base import StoreError
from ratelimits.stores.failover import FailoverStore
from ratelimits.utils.aio import run_sync, run_to_the_end
from ratelimits.utils.clock import now_ms
from ratelimits.utils.threads import Job, after_fork

OUTCOMES = (SUCCESSES, FAILURES, BAD_CREDENTIALS)
RENEW_AFTER = LEASE / 3000  # Seconds.

Settlement = list[tuple[Held, Order]]
_leases: set["Reservation"] = set()
# Those with charges that could bring a ban if they were taken for settled. Unlike a WeakSet, it is copied atomically.
_awaiting: set[weakref.ref["Reservation"]] = set()


def outcomes_of(status: int | None, *, wrong_credentials: bool) -> list[str]:
    """What has happened to a request, to settle its charges by. One that we refused is given no ``status``."""
    happened = [] if status is None else [SUCCESSES if status < 400 else FAILURES]
    return [*happened, BAD_CREDENTIALS] if wrong_credentials else happened


class Reservation:
    # If this is set and dies, nobody is left who could release the slots.
    owner: weakref.ref[object] | None = None

    def __init__(self) -> None:
        self._charges: list[Held] = []
        self._slots: deque[Held] = deque()
        self._released = False
        self._renewed_at = time.monotonic()

    def add(self, charges: Sequence[Held]) -> None:
        for store, budget in charges:
            if budget.order.unsettled and (budget.receipt or not budget.order.cost):  # A free one may get a cost.
                self._charges.append((store, budget))
                if budget.ban:
                    _awaiting.add(weakref.ref(self, _awaiting.discard))
            elif budget.receipt and budget.order.window == AT_ONCE:
                slot = Budget(budget.policy, budget.rate, budget.key, budget.order, receipt=budget.receipt)
                self._slots.append((store, slot))  # A copy, so that the headers show the slot as taken.
                _leases.add(self)
        if (_leases or _awaiting) and not _renewing.due:
            _renewing.ask()

    @property
    def has_slots(self) -> bool:
        return self in _leases

    def awaits_outcome(self, policy_name: str) -> bool:
        return any(budget.policy.name == policy_name for _, budget in self._charges)

    def split_off(self, counts: str) -> "Reservation":
        """Move the charges of the policies that count this outcome to a reservation of their own."""
        other = Reservation()
        other._charges = [held for held in self._charges if held[1].policy.counts == counts]
        self._charges = [held for held in self._charges if held not in other._charges]
        return other

    def settle(self, happened: Collection[str], status: int | None = None) -> None:
        """Keep the charges of the policies that count what has happened, and give the others back."""
        if self._charges:
            signal_low(run_sync(_send(self._outcomes(happened, status), aio=False)))

    def cancel(self, charges: Sequence[Held]) -> None:
        """Give these charges back, whether or not they are among ours."""
        keys = {budget.key for _, budget in charges}
        self._charges = [held for held in self._charges if held[1].key not in keys]
        self._slots.extend([held for held in self._take_slots() if held[1].key not in keys])
        run_sync(give_back(charges, aio=False))

    def cancel_repeats(self, fingerprint: str) -> None:
        """Give back each charge whose budget has counted this fingerprint within its period."""
        self.cancel([(store, budget) for store, budget in self._charges if _is_repeat(store, budget, fingerprint)])

    def close(self, happened: Collection[str] = OUTCOMES, status: int | None = None) -> None:
        """Settle all, and give the slots back. ``status`` is the response's, if there is one."""
        if settlement := self._closing(happened, status):
            signal_low(run_sync(_send(settlement, aio=False)))

    async def aclose(self, happened: Collection[str] = OUTCOMES) -> None:
        if settlement := self._closing(happened):
            budgets = [budget for (_, budget), _ in settlement]
            await signal_low_after(run_to_the_end(_send(settlement, aio=True)), budgets)

    def _outcomes(self, happened: Collection[str], status: int | None) -> Settlement:
        due, self._charges = self._charges, []
        kept = [held for held in due if is_counted(held[1].policy, happened, status)]
        return _orders(kept, KEEP) + _orders([held for held in due if held not in kept], GIVE_BACK)

    def _closing(self, happened: Collection[str], status: int | None = None) -> Settlement:
        self._released = True
        _leases.discard(self)
        return _orders(self._take_slots(), GIVE_BACK) + (self._outcomes(happened, status) if self._charges else [])

    def _take_slots(self) -> list[Held]:
        """Whoever pops a slot owns it, so a release and a renewal need no lock between them."""
        slots = []
        with suppress(IndexError):
            while self._slots:
                slots.append(self._slots.popleft())
        return slots

    def renew(self) -> None:
        abandoned = self.owner is not None and self.owner() is None
        if not abandoned and not 0 <= time.monotonic() - self._renewed_at < RENEW_AFTER:
            self._renewed_at = time.monotonic()
            slots = self._take_slots()
            with suppress(StoreError):
                run_sync(_send(_orders(slots, RENEW), aio=False))
            self._slots.extend(slots)
            for store, budget in self._charges:
                if budget.ban:
                    order = budget.order._replace(action=KEEP, cost=0, receipt=budget.receipt)
                    with suppress(StoreError):
                        run_sync(store.run([(budget.key, order)], aio=False))
        if abandoned or self._released:
            self.close()


def _is_repeat(store: FailoverStore, budget: Budget, fingerprint: str) -> bool:
    """A budget of one for each fingerprint, so that every worker knows what the others have counted."""
    once = Order(CHARGE, FIXED, amount=1, capacity=1, period=budget.order.period)
    try:
        _, [verdict] = run_sync(store.run([(f"seen:{fingerprint}:{budget.key}", once)], aio=False))
    except StoreError:
        return False
    return bool(verdict[0])


def is_counted(policy: PolicySpec, happened: Collection[str], status: int | None) -> bool:
    """Whether a charge stays. If the outcome is unknown it does, except that a visitor who leaves has made no 404."""
    if policy.statuses and status:
        return status in policy.statuses  # Our own refusals count too, where their status is listed.
    is_unknown = SUCCESSES in happened and FAILURES in happened
    if policy.statuses and policy.counts == FAILURES and is_unknown:
        return False
    return policy.counts in happened


async def give_back(charges: Sequence[Held], *, aio: bool) -> None:
    await _send(_orders(charges, GIVE_BACK), aio=aio)


async def settle_at(charges: Sequence[Held], cost: int, *, aio: bool) -> None:
    """Make the charges to each budget add up to the cost. Where there are several, the last changes first."""
    last, left = {budget.key: budget for _, budget in charges}, {budget.key: cost for _, budget in charges}
    settlement: Settlement = []
    for store, budget in charges:
        order = budget.order
        charged = order.cost if budget.receipt or order.action == SETTLE else 0  # Not so for a peek or a refusal.
        share = left[budget.key] if budget is last[budget.key] else min(charged, left[budget.key])
        left[budget.key] -= share
        awaits_outcome = order.unsettled and charged == order.cost
        budget.order = order._replace(action=SETTLE, cost=share, unsettled=awaits_outcome)
        if share != charged or budget is last[budget.key]:
            settlement.append(((store, budget), budget.order._replace(cost=share - charged, receipt=budget.receipt)))
    await _send(settlement, aio=aio)


def _orders(charges: Sequence[Held], action: int) -> Settlement:
    """The orders for the store. Each budget notes what has become of its charge, in case its cost is settled later."""
    settlement = []
    for store, budget in charges:
        if budget.receipt:
            settlement.append(((store, budget), budget.order._replace(action=action, receipt=budget.receipt)))
        if action == KEEP:
            budget.order = budget.order._replace(unsettled=False)
        elif action == GIVE_BACK:
            budget.order, budget.receipt = budget.order._replace(action=GIVE_BACK), 0
    return settlement


async def _send(settlement: Settlement, *, aio: bool) -> Decision:
    """One call for each store, unless a budget comes twice. It leaves each budget as it then stands."""
    calls: defaultdict[tuple[FailoverStore, int], list[tuple[Budget, Order]]] = defaultdict(list)
    seen: dict[str, int] = {}
    for (store, budget), order in settlement:
        times = seen[budget.key] = seen.get(budget.key, 0) + 1
        calls[store, times].append((budget, order))
    for (store, _), pairs in calls.items():
        budgets = [budget for budget, _ in pairs]
        entries = with_extra_keys(budgets, [(budget.key, order) for budget, order in pairs])
        # A renewal must not wait for the store's return, when it would take a slot that nobody holds any more.
        answer = await (store.run if pairs[0][1].action == RENEW else store.settle)(entries, aio)
        for budget, verdict in zip(budgets, own_verdicts(budgets, entries, answer) if answer else (), strict=False):
            _, budget.remaining, budget.wait_ms, budget.reset_ms, receipt = verdict
            budget.receipt = receipt or budget.receipt
    budgets = [budget for (_, budget), _ in settlement]
    return Decision(now_ms(), budgets, None, budgets)


def _renew_leases() -> bool:
    due = _leases | {each for ref in _awaiting.copy() if (each := ref()) and each._charges}
    for reservation in due:
        reservation.renew()
    return bool(due)


_renewing = Job("leases", 1.0, _renew_leases)
after_fork(_leases.clear)
after_fork(_awaiting.clear)
