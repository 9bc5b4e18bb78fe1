"""A reset raises a number beside its budget, so that a charge from before it can leave the new budget alone."""

from ratelimits.core.decision import Budget
from ratelimits.core.ledger import DAY_MS, MOST_USED
from ratelimits.core.orders import Action, Entry, Order, Window

_QUOTA_LIFE = 3650 * DAY_MS  # A quota's number is part of each record's identity, so it must not fall.


def resets_key(key: str) -> str:
    return f"resets:{key}"


def count_reset(key: str, order: Order, *, is_quota: bool) -> Entry:
    life = _QUOTA_LIFE if is_quota else order.period + DAY_MS
    return resets_key(key), Order(Action.CHARGE, Window.FIXED, MOST_USED, MOST_USED, life, stage=order.stage)


def peek_at_resets(budget: Budget, order: Order) -> Entry:
    """Beside an amendment, it does not fit if the number has risen since the charge, and so stops that amendment."""
    is_guard = order.action is Action.AMEND and budget.resets is not None
    capacity = (budget.resets or 0) + 1 if is_guard else MOST_USED
    peek = Order(Action.PEEK, Window.FIXED, 1, capacity, DAY_MS, stage=order.stage, policy=order.policy, shadow=True)
    return resets_key(budget.key), peek
