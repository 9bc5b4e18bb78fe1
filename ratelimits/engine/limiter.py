"""Charges in, a decision out. Every entry point ends here."""

from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from django.utils.translation import gettext as _

from ratelimits.core.decision import Budget, Charge, Decision, Refusal, longest_wait
from ratelimits.core.orders import Action, Entry, Order, Verdict
from ratelimits.core.policies import LOCAL, REFUSE
from ratelimits.engine import outages
from ratelimits.engine.activity import Recorder, recorder
from ratelimits.engine.amending import keep_for_return
from ratelimits.engine.bans import apply_bans, peek_at_ban, start_bans
from ratelimits.engine.charges import Charges
from ratelimits.engine.refusals import RecentRefusals
from ratelimits.engine.reporting import follow, peeks_beside, report, report_after
from ratelimits.engine.reservations import Reservation
from ratelimits.engine.resets import count_reset
from ratelimits.engine.two_stores import TwoStores
from ratelimits.rules.cache import aget_rules, get_rules
from ratelimits.rules.loading import RuleSet
from ratelimits.stores import get_durable_store, get_store
from ratelimits.stores.base import BATCH_SIZE, StoreDown, StoreError
from ratelimits.stores.failover import FailoverStore
from ratelimits.utils.aio import run_sync, run_to_the_end
from ratelimits.utils.batches import batched
from ratelimits.utils.clock import now_ms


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
        self.durable_policies = {policy.pk for policy in rules.policies.values() if policy.is_durable}
        self.two_stores = None
        if self.durable_policies and durable_store and durable_store is not store:
            self.two_stores = TwoStores(store, durable_store, self.durable_policies, self._ask)

    def store_for(self, budget: Budget) -> FailoverStore:
        return self.two_stores.database if self.two_stores and self.two_stores.is_durable(budget) else self.store

    def decide(self, charges: Charges, reservation: Reservation | None = None) -> Decision:
        """Make all of the charges or none. Slots and provisional charges go into the reservation."""
        now = run_sync(self.charge(charges, aio=False))
        decision = self.conclude(charges, now, reservation)
        return decision if charges.is_plain else report(decision)

    async def adecide(self, charges: Charges, reservation: Reservation | None = None) -> Decision:
        must_finish = not charges.is_plain and any(map(_may_need_more_steps, charges.budgets))
        if not (must_finish or charges.needs_reservation):
            return self.conclude(charges, await self.charge(charges, aio=True))

        async def decide() -> Decision:
            return self.conclude(charges, await self.charge(charges, aio=True), reservation)

        # If the task is cancelled meanwhile, a slot must still reach its reservation and a warning its receivers.
        return await report_after(run_to_the_end(decide()), charges.budgets)

    def charge(self, charges: Charges, *, aio: bool) -> Coroutine[Any, Any, int]:
        """Give each budget its verdict, and drop those that get none. Returns the time of the verdicts."""
        if self.two_stores and any(map(self.two_stores.is_durable, charges.budgets)):
            return self.two_stores.charge(charges, aio=aio)
        return self._ask(self.store, charges, aio)

    async def _ask(self, own_store: FailoverStore, charges: Charges, aio: bool, veto: Order | None = None) -> int:
        """One call to this store or, while it is unavailable, to one that stands in for it."""
        store: FailoverStore | None = own_store
        failure: StoreError | None = None  # That of the budgets' own store.
        while store and charges.budgets and not charges.refusal:
            orders = _orders(charges)
            if veto:
                orders["veto"] = veto
            entries = list(orders.items())
            recalled = self._refusals.recall(entries)
            try:
                now, answered = recalled or await store.run(entries, aio)
            except StoreError as error:
                failure = failure or error
                _follow_on_outage(charges)
                await outages.prepare_fallback(store, charges.budgets, aio=aio)
                store = store.fallback
                continue
            verdicts = dict(zip(orders, answered, strict=False))
            _take_verdicts(charges, verdicts, store, now_ms() - now)
            if not charges.is_plain:
                await _follow_verdicts(charges, verdicts, now, own_store, failure, aio=aio)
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

    def read(self, charges: Charges) -> int:
        """Give each budget of these peeks its verdict, however many would refuse. Returns the time of the verdicts.

        During an outage, those that have no fallback are dropped.
        """
        for budget in charges.budgets:
            budget.order = budget.order._replace(stage=0, shadow=True)  # A shadow's refusal stops nothing.
        now = self._clock()
        answered = []
        for budgets in batched(charges.budgets, BATCH_SIZE):
            batch = charges.part(budgets)
            now = run_sync(self.charge(batch, aio=False))
            answered += batch.budgets
        charges.budgets = answered
        return now

    async def clear(self, entries: Sequence[Entry], *, aio: bool) -> bool:
        """Empty budgets. False if a store is unavailable: then only its fallback is cleared now."""
        self.forget_refusals()
        outages.forget(entries)
        calls: dict[FailoverStore, list[Entry]] = {self.store: []}
        for key, order in entries:
            is_quota = order.policy in self.durable_policies
            store = self.two_stores.database if self.two_stores and is_quota else self.store
            # The cache is cleared of a durable budget too, in case it has a count that is yet to be moved.
            for each in {self.store, store}:
                calls.setdefault(each, []).append((key, order._replace(action=Action.CLEAR)))
            is_budget = order.action is Action.CHARGE  # A ban's order is a peek.
            if is_budget:
                calls[store].append(count_reset(key, order, is_quota=is_quota))
        return False not in [await store.clear(call, aio=aio) for store, call in calls.items()]

    def forget_refusals(self) -> None:
        self._refusals.clear()


def _may_need_more_steps(budget: Budget) -> bool:
    """Whether a warning, a usage record or a ban may have to follow its verdict."""
    return bool(budget.origin or budget.is_quota or budget.ban_key)


def _orders(charges: Charges) -> dict[str, Order]:
    """By key, the budgets' orders, each followed by the peeks that go with it."""
    orders = {}
    for budget in charges.budgets:
        orders[budget.key] = budget.order
        if not charges.is_plain:
            orders.update(peeks_beside(budget, budget.order))
            if budget.ban_key:
                orders[budget.ban_key] = peek_at_ban(budget.order)
    return orders


def _take_verdicts(charges: Charges, verdicts: dict[str, Verdict], store: FailoverStore, clock_difference: int) -> None:
    answered = []
    for budget in charges.budgets:
        verdict = verdicts.get(budget.key)
        if verdict is None:  # A refusal leaves the later stages unanswered.
            break
        order = budget.order
        budget.verdict = verdict
        budget.store = store
        budget.charge = None
        # A charge of 0 has no receipt. It is kept too, because settle() may give it a cost later.
        if verdict.receipt or (order.cost == 0 and order.action is Action.CHARGE):
            budget.charge = Charge(order.cost, verdict.receipt, order.provisional, verdict.receipt + clock_difference)
        charges.refused |= verdict.refused
        answered.append(budget)
    charges.budgets = answered


async def _follow_verdicts(
    charges: Charges,
    verdicts: dict[str, Verdict],
    now: int,
    own_store: FailoverStore,
    failure: StoreError | None,
    *,
    aio: bool,
) -> None:
    for budget in charges.budgets:
        if not (failure and budget.is_quota):
            await follow(budget, budget.order, verdicts, now, aio=aio)
    if charges.refused:
        await start_bans(charges.budgets, verdicts, now, aio=aio)
    apply_bans(charges.budgets, verdicts, now)
    for budget in charges.budgets:
        charges.refused |= budget.refused
        outages.remember(budget, verdicts)
        if failure and budget.is_quota:
            # The fallback has only decided. The charge belongs to the quota's own store, unless that may have it.
            budget.store = own_store
            if budget.receipt and isinstance(failure, StoreDown):
                keep_for_return(budget, budget.order._replace(receipt=budget.receipt))


def _follow_on_outage(charges: Charges) -> None:
    """Keep only the budgets that the fallback is to count."""
    for budget in charges.budgets:
        if budget.policy.on_outage == REFUSE and not (budget.order.shadow or charges.refusal):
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
