"""``warn_at``: the call that charges a budget also asks whether it has just run low, so only one worker is told."""

from collections.abc import Sequence
from typing import Any

from asgiref.sync import sync_to_async

from ratelimits.core.decision import Budget, Decision, Origin
from ratelimits.core.orders import AT_ONCE, CHARGE, KEEP, SETTLE, WARNING, Entry, Verdict
from ratelimits.engine.activity import recorder
from ratelimits.engine.charges import Charges
from ratelimits.signals import budget_low


def watch(charges: Charges, key: Any = None) -> None:
    """Pick the budgets that have a warning, and note whom it would be about."""
    for budget in charges.budgets:
        if budget.policy.warn_at and not (budget.origin or budget.order.shadow or budget.order.window == AT_ONCE):
            budget.origin = Origin(charges.caller, key)


def with_warnings(budgets: Sequence[Budget], entries: Sequence[Entry]) -> list[Entry]:
    """The budgets' entries, each followed by one for its warning if it needs that."""
    extended = []
    for budget, (key, order) in zip(budgets, entries, strict=True):
        extended.append((key, order))
        if budget.origin and budget.policy.warn_at and order.action in (CHARGE, KEEP, SETTLE):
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
            budget.ran_low, request = False, origin.caller and origin.caller.http
            recorder.record_low(budget, origin.caller, decision.now_ms)
            budget_low.send_robust(Decision, request=request, key=origin.key, decision=decision, budget=budget)


async def asignal_low(decision: Decision) -> None:
    if any(budget.ran_low for budget in decision.counted):
        await sync_to_async(signal_low)(decision)
