"""Changing charges after they were made. Each change goes to the store that took the charge."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable

from ratelimits.core.decision import Budget
from ratelimits.core.orders import Action, Order
from ratelimits.engine.low_budgets import peek_at_note, update_note
from ratelimits.stores.failover import FailoverStore

Amendment = tuple[Budget, Order]


def amend(budget: Budget, cost: int, *, provisional: bool) -> Amendment:
    """Note what the budget's charge now is. Returns the order that tells the store, for `send`."""
    charge = budget.charge
    assert charge
    # Once a charge has expired, the store may have forgotten that it was provisional. Saying so again would make
    # another's charge pass for final, which could get its caller banned.
    was_provisional = charge.is_provisional and not (budget.ban_key and time.monotonic() >= charge.expires)
    order = budget.order._replace(
        action=Action.AMEND,
        cost=cost,
        provisional=provisional,
        max_wait=0,
        receipt=charge.receipt,
        old_cost=charge.cost,
        was_provisional=was_provisional,
    )
    charge.cost = cost
    charge.is_provisional = provisional
    return budget, order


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
    """One call for each store, unless a budget comes twice. If a store is unavailable, its call waits for it."""
    calls: defaultdict[tuple[FailoverStore, int], list[Amendment]] = defaultdict(list)
    times_seen: Counter[str] = Counter()
    for budget, order in amendments:
        times_seen[budget.key] += 1
        calls[budget.store, times_seen[budget.key]].append((budget, order))
    for (store, _), call in calls.items():
        await _send_to(store, call, aio=aio)


async def _send_to(store: FailoverStore, amendments: list[Amendment], *, aio: bool) -> None:
    entries = []
    for budget, order in amendments:
        entries.append((budget.key, order))
        if budget.origin and order.cost:
            entries.append(peek_at_note(budget))
    answer = await store.run_or_queue(entries, aio)
    if answer is None:
        return
    now, answered = answer
    verdicts = {entry[0]: verdict for entry, verdict in zip(entries, answered, strict=True)}
    for budget, order in amendments:
        if budget.is_slot:
            continue  # A response's headers show its slot as taken.
        budget.verdict = verdicts[budget.key]
        if budget.charge and not budget.charge.is_given_back:
            budget.charge.receipt = budget.verdict.receipt
        if budget.origin:
            final_cost = 0 if order.provisional else order.cost
            old_final_cost = 0 if order.was_provisional else order.old_cost
            await update_note(budget, final_cost - old_final_cost, verdicts, now, aio=aio)
