"""What a store is asked to do to a budget, and what it answers. Times are in milliseconds."""

from typing import NamedTuple, Self

from ratelimits.core.rates import WINDOWS, Rate

# Actions. One call holds only charges and peeks, or only the others.
CHARGE, PEEK, GIVE_BACK, KEEP, RENEW, CLEAR, SETTLE = range(7)
# Windows, numbered as in `rates.WINDOWS`.
ROLLING, SLIDING, FIXED, CALENDAR, BUCKET, AT_ONCE = range(6)
# In place of a window: the key notes that the budget of the order before has reached the mark in `capacity`.
# The verdict's receipt is 1 if that is news.
WARNING = 6

LEASE = 60_000
NEVER = -1


class Order(NamedTuple):
    action: int
    window: int
    amount: int
    capacity: int
    period: int
    cost: int = 1  # To settle, the difference from what was charged, which may be negative.
    # Which charge to give back, renew or settle. A peek at slots counts only the charges before it.
    # A new charge has none, and gives how long it may wait for room. Its verdict's wait is then how long it must.
    receipt: int = 0
    policy: int = 0  # The orders of one policy refuse together.
    stage: int = 0  # A refusal leaves earlier stages charged, and later ones unanswered.
    shadow: bool = False  # Its refusal binds no other policy.
    count_refused: bool = False
    unsettled: bool = False  # The charge may yet be given back.
    anchor: int = 0  # When a calendar window turns over, if not in UTC. `period` is then the time to the next turn.

    @classmethod
    def of(cls, rate: Rate, action: int = CHARGE) -> Self:
        period = rate.seconds * 1000 or LEASE
        return cls(action, WINDOWS.index(rate.window), rate.amount, rate.capacity, period)


# A budget's key, and what to do to it.
Entry = tuple[str, Order]

# Whether the order did not fit, what is left, the wait before another like it fits (0 for none, or NEVER),
# when the budget is reset, and the receipt of the charge (0 if there is nothing to give back).
Verdict = tuple[int, int, int, int, int]
