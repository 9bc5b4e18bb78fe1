"""What a store is asked to do to a budget, and what it answers. Times are in milliseconds."""

import struct
from collections.abc import Sequence
from typing import NamedTuple, Self

from ratelimits.core.rates import DAY_SECONDS, WINDOWS, Rate

# Actions. One call holds only charges and peeks, or only the others.
CHARGE, PEEK, GIVE_BACK, KEEP, RENEW, CLEAR, SETTLE = range(7)
# Windows, numbered as in `rates.WINDOWS`.
ROLLING, SLIDING, FIXED, CALENDAR, BUCKET, AT_ONCE = range(6)
# In place of a window: the key notes that the budget of the order before has reached the mark in `capacity`.
# The verdict's receipt is 1 if that is news.
WARNING = 6
# In place of a window: a peek at one caller's ban, after that caller's orders under the policy. It does not fit while
# the ban lasts, and a charge that is refused there starts one.
BAN = 7
# What a ban's ledger holds until the ban ends, and until the budgets have room. Below these, it counts offences.
IN_FORCE, SAME_OFFENCE = 4096, 64
MAX_BANS = 10
LENGTHS = struct.Struct(f"<{MAX_BANS}I")
BANNED = 2  # As a budget's `refused`, where a ban is the reason.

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
    lengths: bytes = b""  # If its policy bans, the seconds for each offence, as `LENGTHS` packs them.

    @classmethod
    def of(cls, rate: Rate, action: int = CHARGE) -> Self:
        period = rate.seconds * 1000 or LEASE
        return cls(action, WINDOWS.index(rate.window), rate.amount, rate.capacity, period)

    @classmethod
    def of_ban(cls, seconds: Sequence[int]) -> Self:
        """Its period is the time without an offence after which earlier ones are forgotten."""
        lengths = LENGTHS.pack(*seconds, *[seconds[-1]] * (MAX_BANS - len(seconds)))
        return cls(PEEK, BAN, IN_FORCE, IN_FORCE, max(*seconds, DAY_SECONDS) * 1000, lengths=lengths)


# A budget's key, and what to do to it.
Entry = tuple[str, Order]

# Whether the order did not fit, what is left, the wait before another like it fits (0 for none, or NEVER),
# when the budget is reset, and the receipt of the charge (0 if there is nothing to give back).
Verdict = tuple[int, int, int, int, int]
