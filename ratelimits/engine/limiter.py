"""Charges in, a decision out. Every entry point ends here."""

import time
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from django.utils.translation import gettext as _

from ratelimits.core.decision import Charge, Decision, Refusal, longest_wait
from ratelimits.core.orders import Action, Entry, Order, Verdict
from ratelimits.core.policies import LOCAL, REFUSE
from ratelimits.engine.activity import Recorder, recorder
from ratelimits.engine.bans import apply_bans, peek_at_ban, start_bans
from ratelimits.engine.charges import Charges
from ratelimits.engine.low_budgets import peek_at_note, signal_low, signal_low_after, update_note
from ratelimits.engine.refusals import RecentRefusals
from ratelimits.engine.reservations import Reservation
from ratelimits.engine.two_stores import TwoStores
from ratelimits.rules.cache import aget_rules, get_rules
from ratelimits.rules.loading import RuleSet
from ratelimits.stores import get_durable_store, get_store
from ratelimits.stores.base import StoreError
from ratelimits.stores.failover import FailoverStore
from ratelimits.utils.aio import run_sync, run_to_the_end
from ratelimits.utils.clock import now_ms

_READ_BATCH = 100  # A store that locks must lock all the keys of one call within its timeout.


class Limiter:
    def __init__(
        self,
        rules: RuleSet,
        store: FailoverStore,
        durable_store: FailoverStore | None = None,
        *,
        clock: Callable[[], int] = now_ms,
        recorder: Recorder | None = None,
    ) -> None:
        """With no ``durable_store``, the one store counts every policy. ``clock`` gives Unix milliseconds."""
        self.rules = rules
        self.store = store
        self._clock = clock
        self._recorder = recorder
        self._has_shadows = not all(policy.enforced for policy in rules.policies.values())
        self._refusals = RecentRefusals(clock)
        durable = {policy.pk for policy in rules.policies.values() if policy.is_durable}
        self.two_stores = None
        if durable and durable_store and durable_store is not store:
            self.two_stores = TwoStores(store, durable_store, durable, self._ask)

    def decide(self, charges: Charges, reservation: Reservation | None = None) -> Decision:
        """Make all of the charges or none. Slots and provisional charges go into the reservation."""
        now = run_sync(self.charge(charges, aio=False))
        decision = self.conclude(charges, now, reservation)
        return signal_low(decision) if charges.has_warnings else decision

    async def adecide(self, charges: Charges, reservation: Reservation | None = None) -> Decision:
        if not (charges.has_warnings or charges.needs_reservation):
            return self.conclude(charges, await self.charge(charges, aio=True))

        async def decide() -> Decision:
            return self.conclude(charges, await self.charge(charges, aio=True), reservation)

        # If the task is cancelled meanwhile, a slot must still reach its reservation and a warning its receivers.
        return await signal_low_after(run_to_the_end(decide()), charges.budgets)

    def charge(self, charges: Charges, *, aio: bool) -> Coroutine[Any, Any, int]:
        """Give each budget its verdict, and drop those that get none. Returns the time of the verdicts."""
        if self.two_stores and any(map(self.two_stores.is_durable, charges.budgets)):
            return self.two_stores.charge(charges, aio=aio)
        return self._ask(self.store, charges, aio)

    async def _ask(self, first: FailoverStore, charges: Charges, aio: bool, veto: Order | None = None) -> int:
        """One call to this store or, while it is unavailable, to one that stands in for it."""
        store: FailoverStore | None = first
        while store and charges.budgets and not charges.refusal:
            orders = _orders(charges)
            if veto:
                orders["veto"] = veto
            entries = list(orders.items())
            recalled = self._refusals.recall(entries)
            try:
                now, answered = recalled or await store.run(entries, aio)
            except StoreError as error:
                _follow_on_outage(charges, store, error)
                store = store.fallback
                continue
            verdicts = dict(zip(orders, answered, strict=False))
            _take_verdicts(charges, verdicts, store, now)
            if charges.has_warnings:
                for budget in charges.budgets:
                    if budget.origin:
                        added = budget.order.cost if budget.receipt and not budget.order.provisional else 0
                        await update_note(budget, added, verdicts, now, aio=aio)
            if charges.has_bans and charges.action is not Action.AMEND:
                if charges.refused:
                    await start_bans(charges.budgets, verdicts, now, aio=aio)
                apply_bans(charges.budgets, verdicts, now)
                charges.refused = any(budget.refused for budget in charges.budgets)
            if not recalled and (charges.refused or veto):
                self._refusals.remember(entries, now, list(verdicts.values()))
            return now
        charges.budgets = []
        return self._clock()

    def conclude(self, charges: Charges, now: int, reservation: Reservation | None = None) -> Decision:
        """Leave out the shadow policies, name the refusal, and tell the activity record."""
        if reservation and charges.needs_reservation:
            reservation.add(charges.budgets)
        enforced = charges.budgets
        if self._has_shadows:
            enforced = [budget for budget in enforced if not budget.order.shadow]
        decision = Decision(now, enforced, charges.refusal, charges.budgets)
        request_ids = self._recorder.record(charges, now) if self._recorder and charges.action is Action.CHARGE else {}
        if charges.refused and (worst := longest_wait(enforced)):
            decision.refusal = Refusal.over_budget(worst, enforced, request_ids.get(worst.policy.name, ""), now)
        return decision

    async def read(self, charges: Charges, *, aio: bool) -> int:
        """Give each budget of these peeks its verdict, however many would refuse. Returns the time of the verdicts.

        During an outage, those that have no fallback are dropped.
        """
        for budget in charges.budgets:
            budget.order = budget.order._replace(stage=0, shadow=True)  # A shadow's refusal stops nothing.
        now = self._clock()
        answered = []
        for start in range(0, len(charges.budgets), _READ_BATCH):
            batch = charges.part(charges.budgets[start : start + _READ_BATCH])
            now = await self.charge(batch, aio=aio)
            answered += batch.budgets
        charges.budgets = answered
        return now

    async def clear(self, entries: Sequence[Entry], *, aio: bool) -> bool:
        """Empty budgets. False if a store is unavailable: then only its fallback is cleared now."""
        self.forget_refusals()
        entries = [(key, order._replace(action=Action.CLEAR)) for key, order in entries]
        # The cache is cleared of durable budgets too, in case it has a count that is yet to be moved.
        is_cleared = await self.store.clear(entries, aio=aio)
        if self.two_stores:
            durable = [(key, order) for key, order in entries if order.policy in self.two_stores.durable_policies]
            if durable:
                is_cleared &= await self.two_stores.database.clear(durable, aio=aio)
        return is_cleared

    def forget_refusals(self) -> None:
        self._refusals.clear()


def _orders(charges: Charges) -> dict[str, Order]:
    """By key, the budgets' orders, each followed by the peeks at its ban and at its warning's note."""
    orders = {}
    for budget in charges.budgets:
        orders[budget.key] = budget.order
        if budget.ban_key and charges.action is not Action.AMEND:
            orders[budget.ban_key] = peek_at_ban(budget.order)
        if budget.origin:
            orders.update([peek_at_note(budget)])
    return orders


def _take_verdicts(charges: Charges, verdicts: dict[str, Verdict], store: FailoverStore, now: int) -> None:
    answered = []
    for budget in charges.budgets:
        verdict = verdicts.get(budget.key)
        if verdict is None:  # A refusal leaves the later stages unanswered.
            break
        order = budget.order
        # A charge of 0 has no receipt. It is kept too, because settle() may give it a cost later.
        is_charged = verdict.receipt or (order.cost == 0 and order.action is not Action.PEEK)
        budget.charge = Charge(order.cost, verdict.receipt, order.provisional) if is_charged else None
        if budget.charge and order.provisional:
            budget.charge.expires = time.monotonic() + (verdict.receipt - now) / 1000
        budget.verdict = verdict
        budget.store = store
        charges.refused |= verdict.refused
        answered.append(budget)
    charges.budgets = answered


def _follow_on_outage(charges: Charges, store: FailoverStore, error: StoreError) -> None:
    """Keep only the budgets that the fallback is to count."""
    for budget in charges.budgets:
        if charges.action is Action.AMEND and budget.policy.on_outage != LOCAL:
            # The work has been done, so there is nothing to allow or refuse. Its cost waits for the store's return.
            store.queue([(budget.key, budget.order)], error)
            budget.charge = Charge(budget.order.cost, 0, budget.order.provisional)
            budget.store = store
        elif budget.policy.on_outage == REFUSE and not (budget.order.shadow or charges.refusal):
            message = _("The service cannot count requests right now. Try again shortly.")
            charges.refusal = Refusal(503, "store_unavailable", message, 1000, budget.policy.name)
    charges.budgets = [budget for budget in charges.budgets if budget.policy.on_outage == LOCAL]


_current: Limiter | None = None


def get_limiter(rules: RuleSet | None = None) -> Limiter:
    """The site's own: its current rules, its stores and its activity record."""
    global _current
    rules = rules or get_rules()
    store = get_store()
    limiter = _current
    if limiter is None or limiter.rules is not rules or limiter.store is not store:
        limiter = _current = Limiter(rules, store, get_durable_store(), recorder=recorder)
    return limiter


async def aget_limiter() -> Limiter:
    return get_limiter(await aget_rules())
