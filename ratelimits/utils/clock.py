"""This machine's time."""

import time

LONG_AGO = float("-inf")  # A monotonic time before all others.


def now_ms() -> int:
    """In the unit that budgets and sign-in counters keep."""
    return int(time.time() * 1000)


def is_within(seconds: float, moment: float) -> bool:
    """Whether the monotonic time ``moment`` is less than ``seconds`` ago. A test may have moved the clock back."""
    return 0 <= time.monotonic() - moment < seconds


def next_minute(milliseconds: int) -> int:
    """Rounded up to a whole minute, an expiry changes with few charges, and so a table's index on it rests."""
    return milliseconds + -milliseconds % 60_000
