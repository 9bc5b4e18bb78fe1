"""Changing charges after they were made. Each change goes to the store that took the charge."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from functools import partial

from ratelimits.core.decision import Budget
from ratelimits.core.orders import Action, Order, Window
from ratelimits.core.policies import LOCAL
from ratelimits.engine import outages, records
from ratelimits.engine.reporting import follow, peeks_beside
from ratelimits.engine.resets import resets_key
from ratelimits.stores.base import BATCH_SIZE, StoreDown, StoreError
from ratelimits.stores.failover import FailoverStore
from ratelimits.utils.aio import run_sync
from ratelimits.utils.batches import batched
from ratelimits.utils.clock import now_ms

Amendment = tuple[Budget, Order]
_MOST_CLOCK_LAG_MS = 1000  # Except on Redis, each worker keeps the store's time for itself.


def amend(budget: Budget, cost: int, *, provisional: bool) -> Amendment:
    """Note what the budget's charge now is. Returns the order that tells the store, for `send`.

    A refund goes to its charge. What a charge's period never counted before it ended is a new charge, made now.
    """
    charge = budget.charge
    assert charge
    order = budget.order._replace(
        action=Action.AMEND,
        cost=max(cost - charge.expired_cost, 0),
        provisional=provisional,
        max_wait=0,
        receipt=charge.receipt,
        old_cost=charge.cost,
        was_provisional=charge.is_provisional,
    )
    charge.cost = order.cost
    charge.is_provisional = provisional
    if not charge.receipt or now_ms() < charge.expires_ms:
        return budget, order
    if order.window is not Window.BUCKET:  # It has no periods.
        is_uncounted = order.was_provisional and budget.recording and budget.has_periods
        counted = 0 if is_uncounted else order.old_cost
        _leave_in_ended_period(budget, order, min(order.cost, counted))
        if budget.has_periods:
            order = order._replace(cost=charge.cost, old_cost=0)
    if budget.has_periods or budget.ban_key:
        # The store may have forgotten that it was provisional. Saying so again would make another's charge pass for
        # final, which could get its caller banned.
        order = order._replace(was_provisional=False)
    return budget, order


def _leave_in_ended_period(budget: Budget, order: Order, cost: int) -> None:
    records.correct(budget, order, cost)
    if budget.charge:
        budget.charge.expired_cost += cost
        budget.charge.cost -= cost


def refunds(budgets: Iterable[Budget]) -> list[Amendment]:
    """The amendments that give these budgets' charges back."""
    amendments = []
    for budget in budgets:
        if budget.charge:
            if budget.charge.receipt:
                amendments.append(amend(budget, 0, provisional=False))
            budget.charge.receipt = 0
            budget.charge.is_given_back = True
    return amendments


async def give_back(budgets: Iterable[Budget], *, aio: bool) -> None:
    await send(refunds(budgets), aio=aio)


async def send(amendments: list[Amendment], *, aio: bool) -> None:
    """One call for each store, unless a budget comes twice."""
    calls: defaultdict[tuple[FailoverStore, int], list[Amendment]] = defaultdict(list)
    times_seen: defaultdict[str, int] = defaultdict(int)
    for budget, order in amendments:
        times_seen[budget.key] += 1
        calls[budget.store, times_seen[budget.key]].append((budget, order))
    for (store, _), call in calls.items():
        try:
            await _send_to(store, call, aio=aio)
        except StoreError as error:
            for budget, order in call:
                await _follow_outage(budget, order, error, aio=aio)


async def _send_to(store: FailoverStore, amendments: list[Amendment], *, aio: bool) -> None:
    orders = {}
    for number, (budget, order) in enumerate(amendments):
        order = order._replace(policy=number)  # So that a reset stops only its own budget's amendment.
        orders[budget.key] = order
        orders.update(peeks_beside(budget, order))
    now, answered = await store.run(list(orders.items()), aio)
    verdicts = dict(zip(orders, answered, strict=True))
    for budget, order in amendments:
        if budget.is_slot:
            continue  # A response's headers show its slot as taken.
        budget.verdict = verdicts[budget.key]
        if budget.watches_resets and verdicts[resets_key(budget.key)].refused:
            final_cost = 0 if order.provisional else order.cost
            records.correct(budget, order, final_cost)
            continue
        if order.old_cost and _ended_meanwhile(budget, order.receipt, now):
            has_new_charge = budget.verdict.receipt != order.receipt  # That is for what it cost beyond the old one.
            _leave_in_ended_period(budget, order, order.old_cost if has_new_charge else order.cost)
        if budget.charge and not budget.charge.is_given_back:
            budget.charge.take_receipt(budget.verdict.receipt, now_ms() - now)
        outages.remember(budget, verdicts)
        await follow(budget, order, verdicts, now, aio=aio)


def _ended_meanwhile(budget: Budget, receipt: int, now: int) -> bool:
    """Whether a charge's period ended while its amendment was sent, by our clock or by another worker's."""
    if not (budget.has_periods and receipt):
        return False
    next_has_begun = receipt < budget.verdict.reset_at and receipt <= now + _MOST_CLOCK_LAG_MS
    return receipt <= now or next_has_begun


async def _follow_outage(budget: Budget, order: Order, error: StoreError, *, aio: bool) -> None:
    store = budget.store
    counts_locally = store.fallback and budget.policy.on_outage == LOCAL
    if counts_locally and not (budget.is_quota or order.receipt):  # A new cost goes where a new charge would.
        budget.store = store.fallback
        await send([(budget, order)], aio=aio)
        return
    if counts_locally and budget.is_quota:
        await outages.prepare_fallback(store, [budget], aio=aio)
        with suppress(StoreError):
            now, [budget.verdict] = await store.fallback.run([(budget.key, order)], aio)
            outages.remember(budget, {budget.key: budget.verdict})
            if budget.charge and not order.receipt:
                order = order._replace(receipt=budget.verdict.receipt)
                budget.charge.take_receipt(order.receipt, now_ms() - now)
    if isinstance(error, StoreDown):  # An amendment that may have been carried out is not repeated.
        keep_for_return(budget, order)


def keep_for_return(budget: Budget, amendment: Order) -> None:
    if outages.add_unsent(budget, amendment):
        budget.store.call_on_return(partial(_send_unsent, budget.store))


def _send_unsent(store: FailoverStore) -> None:
    amendments = outages.take_unsent(store)
    for batch in batched(amendments, BATCH_SIZE):
        run_sync(send(batch, aio=False))
