"""What a request or a ``hold`` block keeps until it ends: slots, and charges that await its outcome."""

import time
import weakref
from collections import deque
from collections.abc import Collection, Sequence
from contextlib import suppress

from ratelimits.core.decision import Budget, Decision
from ratelimits.core.orders import LEASE, Action, Order, Window
from ratelimits.core.policies import BAD_CREDENTIALS, FAILURES, SUCCESSES, PolicySpec
from ratelimits.engine.amending import Amendment, amend, give_back, refunds, send
from ratelimits.engine.reporting import report, report_after
from ratelimits.stores.base import StoreError
from ratelimits.utils.aio import run_sync, run_to_the_end
from ratelimits.utils.clock import now_ms
from ratelimits.utils.threads import Job, after_fork

UNKNOWN_OUTCOME = (SUCCESSES, FAILURES, BAD_CREDENTIALS)  # It may have been any, so the charges stay.
RENEW_AFTER = LEASE / 3000  # Seconds.

_with_slots: set["Reservation"] = set()
# Those with estimates, or charges that could bring a ban if taken for final. Unlike a WeakSet, it is copied atomically.
_with_provisional: set[weakref.ref["Reservation"]] = set()


def outcomes_of(status: int | None, *, wrong_credentials: bool) -> list[str]:
    """What has happened to a request, in the words of a policy's ``counts``. One that we refused has no ``status``."""
    happened = [BAD_CREDENTIALS] if wrong_credentials else []
    if status is not None:
        happened.append(SUCCESSES if status < 400 else FAILURES)
    return happened


def is_counted(policy: PolicySpec, happened: Collection[str], status: int | None) -> bool:
    """Whether a charge stays. If the outcome is unknown it does, except that a visitor who leaves has made no 404."""
    if policy.statuses and status:
        return status in policy.statuses  # Our own refusals count too, where their status is listed.
    if policy.statuses and policy.counts == FAILURES and happened is UNKNOWN_OUTCOME:
        return False
    return policy.counts in happened


class Reservation:
    # If this is set and dies, nobody is left who could release the slots.
    owner: weakref.ref[object] | None = None

    def __init__(self) -> None:
        self._provisional: list[Budget] = []
        self._slots: deque[Budget] = deque()
        self._is_closed = False
        self._renewed_at = time.monotonic()

    def add(self, budgets: Sequence[Budget]) -> None:
        for budget in budgets:
            if budget.charge and budget.charge.is_provisional:
                self._provisional.append(budget)
                if budget.ban_key or budget.is_estimate:
                    _with_provisional.add(weakref.ref(self, _with_provisional.discard))
            elif budget.is_slot and budget.receipt:
                self._slots.append(budget)
                _with_slots.add(self)
        if (_with_slots or _with_provisional) and not _renewing.due:
            _renewing.ask()

    @property
    def has_slots(self) -> bool:
        return self in _with_slots

    @property
    def has_estimates(self) -> bool:
        return any(budget.is_estimate for budget in self._provisional)

    def awaits_outcome(self, policy_name: str) -> bool:
        return any(budget.policy.name == policy_name for budget in self._provisional)

    def split_off(self, counts: str) -> "Reservation":
        """Move the charges of the policies that count this outcome to a reservation of their own."""
        other = Reservation()
        other._provisional = [budget for budget in self._provisional if budget.policy.counts == counts]
        self._provisional = [budget for budget in self._provisional if budget.policy.counts != counts]
        return other

    def cancel(self, budgets: Sequence[Budget]) -> None:
        """Give these budgets' charges back, whether or not they are among ours."""
        self._provisional = [budget for budget in self._provisional if budget not in budgets]
        self._slots.extend([budget for budget in self._take_slots() if budget not in budgets])
        run_sync(give_back(budgets, aio=False))

    def cancel_policies(self, names: Collection[str]) -> None:
        self.cancel([budget for budget in self._provisional if budget.policy.name in names])

    def cancel_repeats(self, fingerprint: str) -> None:
        """Give back each charge whose budget has counted this fingerprint within its period."""
        self.cancel([budget for budget in self._provisional if _is_repeat(budget, fingerprint)])

    def apply_outcome(self, happened: Collection[str], status: int | None = None) -> None:
        """Keep the charges of the policies that count what has happened, and give the others back."""
        if amendments := self._by_outcome(happened, status):
            report(run_sync(_send(amendments, aio=False)))

    def close(self, happened: Collection[str] = UNKNOWN_OUTCOME, status: int | None = None) -> None:
        """Apply the outcome, and give the slots back. ``status`` is the response's, if there is one."""
        if amendments := self._closing(happened, status):
            report(run_sync(_send(amendments, aio=False)))

    async def aclose(self, happened: Collection[str] = UNKNOWN_OUTCOME) -> None:
        if amendments := self._closing(happened, None):
            budgets = [budget for budget, _ in amendments]
            await report_after(run_to_the_end(_send(amendments, aio=True)), budgets)

    def _closing(self, happened: Collection[str], status: int | None) -> list[Amendment]:
        self._is_closed = True
        _with_slots.discard(self)
        for budget in self._provisional:
            budget.is_estimate = False  # Nobody has settled it, so it stands.
        return refunds(self._take_slots()) + self._by_outcome(happened, status)

    def _by_outcome(self, happened: Collection[str], status: int | None) -> list[Amendment]:
        budgets = self._provisional
        self._provisional = []
        amendments = []
        for budget in budgets:
            charge = budget.charge
            assert charge
            if budget.awaits_outcome and not is_counted(budget.policy, happened, status):
                amendments += refunds([budget])
            elif budget.is_estimate:  # It stays provisional until the response has been sent.
                self._provisional.append(budget)
            elif charge.is_provisional and charge.receipt:
                amendments.append(amend(budget, charge.cost + charge.expired_cost, provisional=False))
            else:
                charge.is_provisional = False  # It has been settled, or it cost nothing.
            budget.awaits_outcome = False
        return amendments

    def _take_slots(self) -> list[Budget]:
        """Whoever pops a slot owns it, so a release and a renewal need no lock between them."""
        slots = []
        with suppress(IndexError):
            while self._slots:
                slots.append(self._slots.popleft())
        return slots

    def renew(self) -> None:
        """The background job calls this each second, while the request's own thread may be closing it."""
        is_abandoned = self.owner is not None and self.owner() is None
        is_due = not 0 <= time.monotonic() - self._renewed_at < RENEW_AFTER
        if is_due and not is_abandoned:
            self._renewed_at = time.monotonic()
            slots = self._take_slots()
            for budget in (*slots, *(each for each in self._provisional if each.ban_key or each.is_estimate)):
                with suppress(StoreError):  # Sent after an outage, it would take a slot that nobody holds any more.
                    _renew(budget)
            self._slots.extend(slots)
        if is_abandoned or self._is_closed:
            self.close()


def _renew(budget: Budget) -> None:
    assert budget.charge
    if budget.is_slot:
        order = budget.order._replace(action=Action.RENEW, max_wait=0, receipt=budget.receipt)
    else:  # Any provisional amendment, even one of nothing, prolongs the lease of all the budget's provisional charges.
        order = budget.order._replace(action=Action.AMEND, max_wait=0, cost=0)
    _, [verdict] = run_sync(budget.store.run([(budget.key, order)], aio=False))
    if budget.is_slot:
        budget.charge.receipt = verdict.receipt


def _is_repeat(budget: Budget, fingerprint: str) -> bool:
    """A budget of one for each fingerprint, so that every worker knows what the others have counted."""
    once = Order(Action.CHARGE, Window.FIXED, amount=1, capacity=1, period=budget.order.period)
    try:
        _, [verdict] = run_sync(budget.store.run([(f"seen:{fingerprint}:{budget.key}", once)], aio=False))
    except StoreError:
        return False
    return bool(verdict.refused)


async def _send(amendments: list[Amendment], *, aio: bool) -> Decision:
    """Returns the decision that a warning's receivers are given."""
    await send(amendments, aio=aio)
    budgets = [budget for budget, _ in amendments]
    return Decision(now_ms(), budgets, None, budgets)


def _renew_leases() -> bool:
    alive = (reference() for reference in _with_provisional.copy())
    due = _with_slots | {each for each in alive if each and each._provisional}
    for reservation in due:
        reservation.renew()
    return bool(due)


_renewing = Job("leases", 1.0, _renew_leases)
after_fork(_with_slots.clear)
after_fork(_with_provisional.clear)
