"""What a store is asked to do to a budget, and what it answers. Times and lengths of time are in milliseconds."""

from enum import IntEnum
from typing import NamedTuple, Self

from ratelimits.core.rates import WINDOWS, Rate

LEASE = 60_000  # How long a slot is held, and a charge is provisional, unless it is renewed.
NEVER = -1  # As a wait: the cost is more than the whole budget.


class Action(IntEnum):
    CHARGE = 0  # Add the cost if it fits.
    PEEK = 1  # Say whether it would fit. One that would not refuses its stage's charges, as a charge would.
    AMEND = 2  # Give a charge another cost, whether or not that fits. A cost of 0 gives it back.
    RENEW = 3  # Move a slot to the end of a new lease.
    CLEAR = 4  # Empty the budget.


class Window(IntEnum):
    """In the order of `rates.WINDOWS`."""

    ROLLING = 0
    SLIDING = 1
    FIXED = 2
    CALENDAR = 3
    BUCKET = 4
    AT_ONCE = 5


class Order(NamedTuple):
    action: Action

    # The limit.
    window: Window
    amount: int  # For each period.
    capacity: int  # The most that the budget holds: the amount, or a bucket's burst.
    period: int
    anchor: int = 0  # When a calendar window turns over, if not in UTC. `period` is then the time to the next turn.

    # The charge, as it is to be.
    cost: int = 1
    provisional: bool = False  # It awaits an outcome, so it may yet be given back.
    max_wait: int = 0  # If it fits within this time, it is made now for that moment.

    # An earlier charge: the one to amend or renew, or the one before which a peek stops counting.
    receipt: int = 0  # With none, amending makes a new charge.
    old_cost: int = 0
    was_provisional: bool = False

    # How it is decided with the other orders of its call.
    stage: int = 0  # A stage is charged whole or not at all. After a refusal, later stages are left unanswered.
    policy: int = 0  # The orders of one policy refuse together.
    shadow: bool = False  # Its refusal binds no other policy.
    count_refused: bool = False  # It is charged even if its own policy refuses.

    @classmethod
    def of(cls, rate: Rate) -> Self:
        """The order that charges 1 under this rate."""
        window = Window(WINDOWS.index(rate.window))
        period = rate.seconds * 1000 or LEASE
        return cls(Action.CHARGE, window, rate.amount, rate.capacity, period)


class Verdict(NamedTuple):
    """The answer to an order, and its budget as the order has left it."""

    refused: bool = False  # The cost did not fit.
    busy: bool = False  # It did not fit only because of work in progress: slots, or provisional charges.
    used: int = 0  # It may be more than the capacity, except in a bucket.
    provisional: int = 0  # How much of `used` is.
    wait: int = 0  # Until the same cost fits, or NEVER. After an amendment, until anything fits.
    reset_at: int = 0  # When all of the budget's charges will have expired.
    receipt: int = 0  # Names the charge by its expiry. It is 0 if there is nothing that could be given back.
    delay: int = 0  # For an order with `max_wait`: the time until the moment that its charge was made for.


# A key in the store, and what to do to it.
Entry = tuple[str, Order]
