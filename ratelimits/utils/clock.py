"""This machine's time, in the unit that budgets and sign-in counters keep."""

import time


def now_ms() -> int:
    return int(time.time() * 1000)
