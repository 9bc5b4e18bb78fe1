"""Customers' plans, without asking the site's function on every request."""

import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from ratelimits.core.rates import parse_rates
from ratelimits.utils.caches import BoundedDict
from ratelimits.utils.clock import LONG_AGO, is_within
from ratelimits.utils.log import report

REMEMBER_SECONDS = 5


@dataclass(frozen=True, slots=True)
class Plan:
    """A customer's tier, the moment from which their ``calendar`` windows are counted, and their own limits."""

    tier: str | None = None
    started: datetime | None = None
    limits: Mapping[str, Sequence[str]] = field(default_factory=dict, hash=False)  # By policy name.

    def __post_init__(self) -> None:
        started = self.started
        if started is not None and (not isinstance(started, datetime) or started.utcoffset() is None):
            raise ValueError(f"A plan's `started` must be a datetime with a time zone, not {started!r}.")
        try:
            for rates in filter(None, self.limits.values()):
                parse_rates("; ".join(rates))
        except (AttributeError, TypeError, ValueError) as error:
            raise ValueError(f"A plan's `limits` must be like {{'tokens': ['1000/month']}}: {error}") from None


NO_PLAN = Plan()
UNKNOWN_PLAN = Plan()  # The customer may have one, but it cannot be found out. Compare with `is`.

_plans: BoundedDict[Hashable, tuple[float, Plan]] = BoundedDict()  # Each with the time at which it was read.
forget = _plans.clear


def find_plan(name: str, function: Callable[[str], object], customer: Hashable, value: str) -> Plan:
    """What the function answers for the value. It is remembered under ``customer``, since the value may be a secret."""
    read_at, plan = _plans.get((function, customer), (LONG_AGO, UNKNOWN_PLAN))
    if is_within(REMEMBER_SECONDS, read_at):
        return plan
    try:
        found = function(value) or NO_PLAN
        if not isinstance(found, Plan):
            raise TypeError(f"It must return a Plan or None, not a {type(found).__name__}.")
        plan = found
    except Exception:  # The site's code.
        report("The function in PLANS[%r] failed, so the last known plan applies.", name, exc_info=True)
    _plans[function, customer] = time.monotonic(), plan
    return plan
