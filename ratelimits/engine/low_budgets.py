"""``warn_at``: the call that charges a budget also asks whether it has just run low, so only one worker is told."""

from collections.abc import Sequence

from asgiref.sync import sync_to_async

from ratelimits.core.decision import Budget, Decision
from ratelimits.core.orders import AT_ONCE, CHARGE, KEEP, SETTLE, WARNING, Entry, Verdict
from ratelimits.signals import budget_low


def with_warnings(budgets: Sequence[Budget], entries: Sequence[Entry]) -> list[Entry]:
    """The budgets' entries, each followed by one for its warning if it needs that."""
    extended = []
    for budget, (key, order) in zip(budgets, entries, strict=True):
        extended.append((key, order))
        counts = order.action in (CHARGE, KEEP, SETTLE) and order.window != AT_ONCE and not order.shadow
        if counts and budget.origin and budget.policy.warn_at:
            mark = -(-order.capacity * budget.policy.warn_at // 100)
            # The key has the mark in it, so a caller whose limit is raised is warned again.
            extended.append((f"warned:{mark}:{key}", order._replace(window=WARNING, capacity=mark, cost=0)))
    return extended


def take_warnings(budgets: Sequence[Budget], entries: Sequence[Entry], verdicts: list[Verdict]) -> list[Verdict]:
    """Flag the budgets that have just run low. Returns the budgets' own verdicts."""
    own: list[Verdict] = []
    for (_, order), verdict in zip(entries, verdicts, strict=False):
        if order.window != WARNING:
            own.append(verdict)
        elif verdict[-1]:
            budgets[len(own) - 1].ran_low = True
    return own


def signal_low(decision: Decision) -> None:
    for budget in decision.counted:
        if budget.ran_low and (origin := budget.origin):
            budget.ran_low, request = False, origin.request and origin.request()
            budget_low.send_robust(Decision, request=request, key=origin.key, decision=decision, budget=budget)


async def asignal_low(decision: Decision) -> None:
    if any(budget.ran_low for budget in decision.counted):
        await sync_to_async(signal_low)(decision)
