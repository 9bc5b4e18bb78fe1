"""What a store is asked to do to a budget, and what it answers. Times and lengths of time are in milliseconds."""

from enum import IntEnum
from typing import NamedTuple, Self

from ratelimits.core.rates import WINDOWS, Rate

LEASE = 60_000  # How long a slot is held, and a charge is provisional, unless it is renewed.
NEVER = -1  # As a wait: the cost is more than the whole budget.


class Action(IntEnum):
    CHARGE = 0  # Add the cost if it fits.
    PEEK = 1  # Say whether it would fit. If not, it refuses as a charge would, and stops its policy's amendments.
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
    period: int  # Its length.
    anchor: int = 0  # For a calendar window with a billing day: when a period of exactly that length starts.

    # The charge, as it is to be.
    cost: int = 1
    provisional: bool = False  # It is an estimate or awaits an outcome, so it may yet be given back.
    max_wait: int = 0  # If its stage fits within this time, it is made now for that moment. The first order decides.

    ahead_of: int = 0  # A peek counts only the charges that expire before this time, such as those ahead in a queue.

    # The earlier charge that is to be amended or renewed.
    receipt: int = 0  # With none, amending makes a new charge.
    old_cost: int = 0
    was_provisional: bool = False

    # How it is decided with the other orders of its call.
    # A stage is charged whole or not at all, and after a refusal later ones are left unanswered. Policies that need no
    # identity are in stage 0, and the others in stage 1.
    stage: int = 0
    policy: int = 0  # Any number, usually a policy's primary key. Orders with the same one refuse together.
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
    provisional_used: int = 0  # The part of `used` that provisional charges make up.
    wait: int = 0  # Until the same cost fits, or NEVER. After an amendment, until anything fits.
    reset_at: int = 0  # When all of the budget's charges will have expired. For slots, a second from now.
    receipt: int = 0  # Names the charge by its expiry. It is 0 if there is nothing that could be given back.
    delay: int = 0  # For an order with `max_wait`: the time until the moment that its charge was made for.


# A key in the store, and what to do to it.
Entry = tuple[str, Order]
