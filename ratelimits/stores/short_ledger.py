"""Keeps rolling ledgers short, for the database store: a database logs the whole of each row that it changes.

Once a ledger is too long, all its expiries are rounded up to a hundredth of the period, so that charges share entries.
"""

from collections.abc import Sequence

from ratelimits.core import ledger
from ratelimits.core.ledger import Ledger, Write
from ratelimits.core.orders import Action, Order, Verdict, Window

STEPS_PER_PERIOD = 100
MOST_ENTRIES = 105  # A few more than a rounded ledger has, so that rounding is seldom needed.


def run(orders: Sequence[Order], stored: Sequence[bytes | None], now: int) -> tuple[list[Verdict], dict[int, Write]]:
    """Like `ledger.run`."""
    orders_now = [_follow_rounding(order, value, now) for order, value in zip(orders, stored, strict=True)]
    verdicts, writes = ledger.run(orders_now, stored, now)
    too_long = [at for at, (value, _) in writes.items() if _is_too_long(orders[at], value, now)]
    if not too_long:
        return verdicts, writes
    # Decide again, so that the verdicts' waits are true of what is written.
    shortened = list(stored)
    for at in too_long:
        shortened[at] = _shorten(orders[at], stored[at], now)
        orders_now[at] = _follow_rounding(orders[at], shortened[at], now)
    return ledger.run(orders_now, shortened, now)


def _round_up(expiry: int, order: Order) -> int:
    return expiry + -expiry % (order.period // STEPS_PER_PERIOD)


def _is_too_long(order: Order, value: bytes, now: int) -> bool:
    if order.window is not Window.ROLLING or len(value) < MOST_ENTRIES:
        return False
    charges = Ledger(value, now)
    entries: int = charges.stop - charges.first
    return entries > MOST_ENTRIES


def _shorten(order: Order, value: bytes | None, now: int) -> bytes:
    exact = Ledger(value, now)
    rounded = Ledger(None, now)
    rounded.provisional = exact.provisional
    rounded.provisional_until = exact.provisional_until
    for expiry, amount in reversed(exact.cut(0)):
        rounded.append(_round_up(expiry, order), amount)
    return rounded.dump()[0]


def _follow_rounding(order: Order, value: bytes | None, now: int) -> Order:
    """A receipt is its charge's expiry. If that has been rounded since, so must the receipt be."""
    names_live_charge = order.action is Action.AMEND and order.receipt > now
    if order.window is not Window.ROLLING or not names_live_charge:
        return order
    expiries = dict(Ledger(value, now).cut(order.receipt))
    rounded = _round_up(order.receipt, order)
    if order.receipt not in expiries and rounded in expiries:
        return order._replace(receipt=rounded)
    return order
