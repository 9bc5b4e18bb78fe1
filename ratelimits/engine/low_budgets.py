"""``warn_at``: the call that charges a budget also asks whether it has just run low, so only one worker is told."""

from collections.abc import Awaitable, Sequence
from dataclasses import dataclass
from typing import Any

from asgiref.sync import sync_to_async

from ratelimits.callers.caller import Caller
from ratelimits.callers.readable import readable_values
from ratelimits.core.decision import Budget, Decision
from ratelimits.core.orders import AT_ONCE
from ratelimits.engine.activity import recorder
from ratelimits.engine.charges import Charges
from ratelimits.signals import budget_low
from ratelimits.utils.aio import run_to_the_end
from ratelimits.utils.clock import now_ms
from ratelimits.utils.tenants import tenant_suffix


@dataclass(slots=True)
class Origin:
    """Whom a charge was made for. A caller holds its request and cannot be pickled, so its values go in its place."""

    caller: Caller | dict[str, str]
    key: Any

    @property
    def values(self) -> dict[str, str]:
        """By fingerprint, those that are no secret."""
        return dict(readable_values(self.caller)) if isinstance(self.caller, Caller) else self.caller

    def __reduce__(self) -> tuple[Any, ...]:
        return Origin, (self.values, self.key)


def watch(charges: Charges, key: Any = None) -> bool:
    """Note whom each budget's warning would be about. False if none has a warning."""
    found = False
    for budget in charges.budgets:
        if budget.policy.warn_at and not (budget.order.shadow or budget.order.window == AT_ONCE):
            budget.origin, found = budget.origin or Origin(charges.caller, key), True
    return found


def signal_low(decision: Decision) -> Decision:
    for budget in decision.counted:
        if budget.ran_low:
            budget.ran_low, origin = False, budget.origin
            request, values = getattr(origin.caller, "http", None), origin.values
            key = _key_of(budget, values) if request is None and origin.key is None else origin.key
            recorder.record_low(budget, values, decision.now_ms)
            budget_low.send_robust(Decision, request=request, key=key, decision=decision, budget=budget)
    return decision


async def signal_low_after(work: Awaitable[Decision], budgets: Sequence[Budget]) -> Decision:
    """The store tells only once, so the signal is sent even if the task is cancelled."""
    decision = None
    try:
        return (decision := await work)
    finally:
        if any(budget.ran_low for budget in budgets):
            await run_to_the_end(sync_to_async(signal_low)(decision or Decision(now_ms(), [*budgets], None, budgets)))


def _key_of(budget: Budget, values: dict[str, str]) -> Any:
    """The ``key=`` that names this budget, or None if a part of it may be a secret."""
    per = budget.policy.per
    idents = dict(zip(sorted(per), budget.key.partition("{")[2].removesuffix("}").split(","), strict=False))
    key = [values.get(idents[part], idents[part].partition(":")[2]).removesuffix(tenant_suffix()) for part in per]
    return None if not (key and all(key)) else key[0] if len(key) == 1 else tuple(key)
