"""Counting a request that another policy has refused: ``counts = "attempts"``, and ``statuses = [429]``."""

from collections.abc import Iterator, Sequence

from ratelimits.callers.caller import Caller
from ratelimits.core.decision import Decision
from ratelimits.engine.charges import Charges, applicable
from ratelimits.rules.policies import LivePolicy


def owed_for_refusal(decision: Decision, policies: Sequence[LivePolicy]) -> list[LivePolicy]:
    """Those of the policies that count this refusal, and have neither counted the request yet nor refused it."""
    refusal = decision.refusal
    if refusal is None or refusal.policy is None or refusal.status >= 500:
        return []  # A blocked caller has no budgets, and a 503 is no fault of the caller's.
    owed = [policy for policy in policies if policy.spec.counts_refusal(refusal.status)]
    if not owed:
        return []
    decided = {budget.policy.name for budget in decision.counted if budget.receipt or budget.refused}
    return [policy for policy in owed if policy.name not in decided and policy.name != refusal.policy]


def charges_for_refusal(
    caller: Caller, owed: Sequence[LivePolicy], policies: Sequence[LivePolicy], cost: int | None = None
) -> Iterator[Charges]:
    """Each policy is charged by itself, so that one which is spent does not spare the others.

    ``policies`` are all that cover the request, since any of them may replace one that is owed.
    """
    applying = applicable(caller, policies, set()) if owed else []
    for policy in owed:
        charges = Charges(caller, [each for each in applying if each.policy is policy], cost)
        charges.expect_no_outcome()
        if charges.budgets:
            yield charges
