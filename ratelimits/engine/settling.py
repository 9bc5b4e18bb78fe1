"""``settle``: making a cost count, whether or not it fits."""

from ratelimits.core.decision import Budget, Decision
from ratelimits.core.orders import AT_ONCE, GIVE_BACK
from ratelimits.engine.charges import Charges
from ratelimits.engine.limiter import Limiter
from ratelimits.engine.reservations import settle_at
from ratelimits.stores import all_stores
from ratelimits.stores.failover import FailoverStore
from ratelimits.utils.clock import now_ms


async def add_cost(limiter: Limiter, charges: Charges, *, aio: bool) -> Decision:
    """For a cost that nothing was charged for."""
    counted = charges.budgets  # While the store is unavailable, only these know what it is owed.
    now = await limiter.charge(charges, None, aio=aio)
    limiter.forget_refusals()
    return Decision(now, [budget for budget in charges.budgets if not budget.order.shadow], None, counted)


async def replace_cost(limiter: Limiter, earlier: list[Budget], cost: int, *, aio: bool) -> Decision:
    """In place of the charges that these budgets took."""
    counted = [budget for budget in earlier if budget.order.window != AT_ONCE and budget.order.action != GIVE_BACK]
    if any(budget.refused and budget.order.shadow for budget in earlier):  # If enforced, there would be no cost.
        counted = [budget for budget in counted if budget.receipt]
    await settle_at([(_store_of(budget, limiter), budget) for budget in counted], cost, aio=aio)
    limiter.forget_refusals()
    shown = {budget.key: budget for budget in counted if not budget.order.shadow}
    return Decision(now_ms(), list(shown.values()), None, counted)


def _store_of(budget: Budget, limiter: Limiter) -> FailoverStore:
    stores = [*all_stores(limiter.store), *([limiter.durable.database] if limiter.durable else [])]
    return next((each for each in stores if each.store.description == budget.store), limiter.store)
