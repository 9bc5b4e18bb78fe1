"""Charges in, a decision out. Every entry point ends here."""

from collections.abc import Callable, Coroutine, Sequence
from functools import partial
from itertools import filterfalse
from operator import attrgetter
from typing import Any

from django.utils.translation import gettext as _

from ratelimits.core.decision import Budget, Decision, Refusal, longest_wait
from ratelimits.core.orders import CHARGE, CLEAR, SETTLE, Entry
from ratelimits.core.policies import LOCAL, REFUSE
from ratelimits.engine.activity import Recorder, recorder
from ratelimits.engine.charges import Charges
from ratelimits.engine.durable import DurableCounts, durable_counts
from ratelimits.engine.extra_keys import own_verdicts, with_extra_keys
from ratelimits.engine.low_budgets import signal_low, signal_low_after, watch
from ratelimits.engine.refusals import RecentRefusals
from ratelimits.engine.reservations import Reservation
from ratelimits.engine.two_stores import charge_both, read_both
from ratelimits.rules.cache import aget_rules, get_rules
from ratelimits.rules.loading import RuleSet
from ratelimits.stores import get_store
from ratelimits.stores.base import StoreError
from ratelimits.stores.failover import FailoverStore
from ratelimits.utils.aio import run_sync, run_to_the_end
from ratelimits.utils.clock import now_ms

_ENTRY, _ORDER, _IS_SHADOW = attrgetter("key", "order"), attrgetter("order"), attrgetter("order.shadow")


class Limiter:
    def __init__(
        self,
        rules: RuleSet,
        store: FailoverStore,
        clock: Callable[[], int] | None = None,
        recorder: Recorder | None = None,
        durable: DurableCounts | None = None,
        *,
        warns: bool = False,
    ) -> None:
        """``clock`` gives Unix milliseconds. With none, each store keeps its own time.

        With no ``durable``, the one store counts every policy. Only one that ``warns`` sends `budget_low`.
        """
        self.durable, self._warns = durable, warns and any(each.spec.warn_at for each in rules.policies.values())
        self.rules, self.store, self._clock, self._recorder = rules, store, clock, recorder
        self._has_shadows = not all(policy.enforced for policy in rules.policies.values())
        self._now = clock or now_ms
        self._refusals = RecentRefusals(self._now)
        self.forget_refusals = self._refusals.clear

    def decide(self, charges: Charges, reservation: Reservation | None = None) -> Decision:
        """Make all of the charges or none. Those that must be settled later go into the reservation."""
        may_run_low = self._warns and watch(charges)
        decision = self.conclude(charges, run_sync(self.charge(charges, reservation, aio=False)))
        return signal_low(decision) if may_run_low else decision

    async def adecide(self, charges: Charges, reservation: Reservation | None = None) -> Decision:
        may_run_low = self._warns and watch(charges)
        if not (may_run_low or charges.needs_settling):
            return self.conclude(charges, await self.charge(charges, reservation, aio=True))

        async def decide() -> Decision:
            return self.conclude(charges, await self.charge(charges, reservation, aio=True))

        return await signal_low_after(run_to_the_end(decide()), charges.budgets)

    def charge(self, charges: Charges, reservation: Reservation | None, *, aio: bool) -> Coroutine[Any, Any, int]:
        """Fill in each budget's verdict. Returns the time of the verdicts."""
        if charges.needs_settling or (self.durable and not self.durable.is_idle):
            return self._charge_and_reserve(charges, reservation, aio=aio)
        return self._charge_in(self.store, charges, aio=aio)

    async def _charge_and_reserve(self, charges: Charges, reservation: Reservation | None, *, aio: bool) -> int:
        if (durable := self.durable) and await durable.concerns(map(_ORDER, charges.budgets), aio=aio):
            now = await charge_both(charges, durable, partial(self._charge_in, durable=durable, aio=aio), aio=aio)
        else:
            now = await self._charge_in(self.store, charges, aio=aio)
        if reservation and charges.needs_settling:
            reservation.add(charges.held)
        return now

    async def _charge_in(
        self, store: FailoverStore | None, charges: Charges, *, aio: bool, durable: DurableCounts | None = None
    ) -> int:
        """Ask this store or, while it is unavailable, those that stand in for it."""
        while store and charges.budgets and not charges.refusal:
            entries = [*map(_ENTRY, charges.budgets)]
            recalled = self._refusals.recall(entries) if self._refusals.answers else None
            has_extra_keys = (self._warns or charges.has_bans) and not recalled
            sent = with_extra_keys(charges.budgets, entries) if has_extra_keys else entries
            if durable and not recalled:
                await durable.catch_up(sent, aio=aio)
            if store is not self.store:
                for budget in charges.budgets:
                    budget.store = str(store.store.description)
            try:
                now, verdicts = recalled or await store.run(sent, aio, self._clock() if self._clock else 0)
            except StoreError as error:
                if charges.action == SETTLE and charges.budgets[0].policy.on_outage != LOCAL:
                    store.owe(entries, error)  # The work has been done, so there is nothing to allow or refuse.
                    break
                _follow_on_outage(charges)
                store = store.fallback
                continue
            if has_extra_keys:
                verdicts = own_verdicts(charges.budgets, sent, (now, verdicts))
            charges.take(verdicts, store)
            if charges.refused and not recalled:
                self._refusals.remember(entries, now, verdicts, eagerly=durable is not None)
            return now
        charges.budgets = []
        return self._now()

    def conclude(self, charges: Charges, now: int) -> Decision:
        """Leave out the shadow policies, name the refusal, and tell the activity record."""
        enforced = [*filterfalse(_IS_SHADOW, charges.budgets)] if self._has_shadows else charges.budgets
        decision = Decision(now, enforced, charges.refusal, charges.budgets)
        request_ids = self._recorder.record(charges, now) if self._recorder and charges.action == CHARGE else {}
        if charges.refused and (worst := longest_wait(decision.budgets)):
            decision.refusal = Refusal.over_budget(worst, decision.budgets, request_ids.get(worst.policy.name, ""))
        return decision

    def read(self, charges: Charges) -> int:
        """Fill in the verdicts of peeks that cannot refuse, with one call to each store. Returns their time."""
        return run_sync(self._read(charges, aio=False))

    async def aread(self, charges: Charges) -> int:
        return await self._read(charges, aio=True)

    async def _read(self, charges: Charges, *, aio: bool) -> int:
        durable = self.durable
        if durable and await durable.concerns(map(_ORDER, charges.budgets), aio=aio):
            return await read_both(charges, durable, partial(self._charge_in, aio=aio), aio=aio)
        return await self._charge_in(self.store, charges, aio=aio)

    def clear(self, entries: Sequence[Entry]) -> bool:
        """Empty budgets. False if the store is unavailable: then only its fallback is cleared now."""
        return run_sync(self._clear(entries, aio=False))

    async def aclear(self, entries: Sequence[Entry]) -> bool:
        return await self._clear(entries, aio=True)

    async def _clear(self, entries: Sequence[Entry], *, aio: bool) -> bool:
        self._refusals.clear()
        entries = [(key, order._replace(action=CLEAR)) for key, order in entries]
        durable = self.durable
        if durable and await durable.concerns((order for _, order in entries), aio=aio):
            return await durable.clear(entries, aio=aio)
        return await self.store.clear(entries, aio=aio)


def _follow_on_outage(charges: Charges) -> None:
    if refusing := next(filter(_refuses_on_outage, charges.budgets), None):
        message = _("The service cannot count requests right now. Try again shortly.")
        charges.refusal = Refusal(503, "store_unavailable", message, 1000, refusing.policy.name)
    charges.budgets = [budget for budget in charges.budgets if budget.policy.on_outage == LOCAL]


def _refuses_on_outage(budget: Budget) -> bool:
    return budget.policy.on_outage == REFUSE and not budget.order.shadow


_current: Limiter | None = None


def get_limiter(rules: RuleSet | None = None) -> Limiter:
    """The site's own: its current rules, its store and its activity record."""
    global _current
    limiter, rules, store = _current, rules or get_rules(), get_store()
    if limiter is None or limiter.rules is not rules or limiter.store is not store:
        durable = durable_counts(rules, store, limiter.durable if limiter else None)
        limiter = _current = Limiter(rules, store, recorder=recorder, durable=durable, warns=True)
    return limiter


async def aget_limiter() -> Limiter:
    return get_limiter(await aget_rules())
