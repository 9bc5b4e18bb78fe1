"""What follows from a change to a budget, beside its verdict: warnings, and its usage record."""

from collections.abc import Awaitable, Sequence

from asgiref.sync import sync_to_async

from ratelimits.core.decision import Budget, Decision
from ratelimits.core.orders import Entry, Order, Verdict
from ratelimits.engine import records
from ratelimits.engine.low_budgets import peeks_at_notes, signal_low, update_notes
from ratelimits.engine.resets import peek_at_resets, resets_key
from ratelimits.utils.aio import run_to_the_end
from ratelimits.utils.clock import now_ms


def peeks_beside(budget: Budget, order: Order) -> list[Entry]:
    """What the call that carries out this order has to look at too."""
    peeks = [peek_at_resets(budget, order)] if budget.watches_resets else []
    return peeks + peeks_at_notes(budget) if budget.origin and order.cost else peeks


async def follow(budget: Budget, order: Order, verdicts: dict[str, Verdict], now: int, *, aio: bool) -> None:
    """Called once the budget has its verdict on the order."""
    if budget.watches_resets:
        budget.resets = verdicts[resets_key(budget.key)].used
    if budget.origin and order.cost:
        final_cost = order.cost if budget.verdict.receipt and not order.provisional else 0
        old_final_cost = 0 if order.was_provisional else order.old_cost
        await update_notes(budget, final_cost - old_final_cost, verdicts, now, aio=aio)
    if budget.recording and (budget.verdict.receipt or order.count_refused):
        records.note(budget, now, budget.verdict.receipt)


def report(decision: Decision) -> Decision:
    """This runs the site's receivers and may query the database, so it comes after the store's coroutines."""
    for budget in decision.counted:
        if budget.unwritten:
            records.write_now(budget)
        if budget.marks_reached:
            signal_low(budget, decision)
    return decision


async def report_after(work: Awaitable[Decision], budgets: Sequence[Budget]) -> Decision:
    """Only one worker is told of a warning, so it reports even if its task is cancelled."""
    decision = Decision(now_ms(), list(budgets), None, budgets)
    try:
        decision = await work
    finally:
        if any(budget.marks_reached or budget.unwritten for budget in budgets):
            await run_to_the_end(sync_to_async(report)(decision))
    return decision
