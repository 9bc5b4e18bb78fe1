"""``settle``: making the true cost of some work count, whether or not it fits."""

from ratelimits.core.decision import Budget, Charge, Decision
from ratelimits.engine.amending import amend, send
from ratelimits.engine.charges import Charges
from ratelimits.engine.limiter import Limiter
from ratelimits.stores import find_store
from ratelimits.utils.clock import now_ms


async def add_cost(limiter: Limiter, charges: Charges, *, aio: bool) -> Decision:
    """For a cost that nothing was charged for."""
    counted = charges.budgets  # The limiter drops those whose cost is waiting for an unavailable store.
    now = await limiter.charge(charges, aio=aio)
    limiter.forget_refusals()
    return Decision(now, [budget for budget in charges.budgets if not budget.order.shadow], None, counted)


async def replace_cost(limiter: Limiter, earlier: list[Budget], cost: int, *, aio: bool) -> Decision:
    """Make the charges to each budget add up to the cost. Where there are several, the last changes first."""
    # If a shadow policy that refused had been enforced, there would have been no work to pay for.
    is_shadow_refusal = any(budget.refused and budget.order.shadow for budget in earlier)
    counted = []
    for budget in earlier:
        is_given_back = budget.charge and budget.charge.is_given_back
        if not (budget.is_slot or is_given_back) and (budget.receipt or not is_shadow_refusal):
            counted.append(budget)
    last = {budget.key: budget for budget in counted}
    left = dict.fromkeys(last, cost)
    amendments = []
    for budget in counted:
        budget.store = find_store(budget.store.store.description)  # The decision may have been made before a fork.
        charge = budget.charge = budget.charge or Charge(0, 0)  # A peek or a refusal made none.
        is_last = budget is last[budget.key]
        share = left[budget.key] if is_last else min(charge.cost, left[budget.key])
        left[budget.key] -= share
        if is_last or share != charge.cost:
            amendments.append(amend(budget, share, provisional=charge.is_provisional))
    await send(amendments, aio=aio)
    limiter.forget_refusals()
    return Decision(now_ms(), [budget for budget in last.values() if not budget.order.shadow], None, counted)
