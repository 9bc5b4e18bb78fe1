"""Customers' plans, without asking the site's function on every request."""

import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime

from ratelimits.utils.clock import LONG_AGO, is_within
from ratelimits.utils.log import report
from ratelimits.utils.tenants import current_schema

REMEMBER_SECONDS = 5
_MOST_REMEMBERED = 10_000


@dataclass(frozen=True, slots=True)
class Plan:
    """A customer's tier, and the moment from which their ``calendar`` windows are counted."""

    tier: str | None = None
    started: datetime | None = None

    def __post_init__(self) -> None:
        started = self.started
        if started is not None and (not isinstance(started, datetime) or started.utcoffset() is None):
            raise ValueError(f"A plan's `started` must be a datetime with a time zone, not {started!r}.")


NO_PLAN = Plan()
UNKNOWN_PLAN = Plan()  # The customer may have one, but it cannot be found out. Compare with `is`.

_plans: OrderedDict[Hashable, tuple[float, Plan]] = OrderedDict()  # The longest unread first.
forget = _plans.clear


def find_plan(name: str, function: Callable[[str], object], ident: str, value: str) -> Plan:
    """It is remembered under the ident, since the value may be long or secret."""
    key = function, ident, current_schema()
    read_at, plan = _plans.get(key) or (LONG_AGO, UNKNOWN_PLAN)
    if is_within(REMEMBER_SECONDS, read_at):
        return plan
    try:
        found = function(value) or NO_PLAN
        if not isinstance(found, Plan):
            raise TypeError(f"It must return a Plan or None, not a {type(found).__name__}.")
        plan = found
    except Exception:  # The site's code.
        report("The function in PLANS[%r] failed, so the last known plan applies.", name, exc_info=True)
    _plans[key] = time.monotonic(), plan
    with suppress(KeyError):  # Another thread has removed it.
        _plans.move_to_end(key)
        if len(_plans) > _MOST_REMEMBERED:
            _plans.popitem(last=False)
    return plan
