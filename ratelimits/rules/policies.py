"""Policies compiled for the request path."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from functools import lru_cache
from typing import NamedTuple

from ratelimits.core.orders import Order
from ratelimits.core.policies import ENFORCE, PLAIN_PARTS, SHADOW, PolicySpec, parse_policy
from ratelimits.core.rates import AT_ONCE, BUCKET, CALENDAR, MAX_AMOUNT, MAX_PERIOD, Rate, billing_period, parse_rates
from ratelimits.core.routes import Route
from ratelimits.models.policies import StoredPolicy
from ratelimits.rules.overrides import LiveOverride
from ratelimits.utils.caches import BoundedDict
from ratelimits.utils.clock import now_ms
from ratelimits.utils.log import report

ORDINARY = "ordinary"
PLAN = "plan"


@dataclass(slots=True, frozen=True)
class LiveLimit:
    rate: Rate
    prefix: str
    order: Order
    needs_reservation: bool  # Its charge is a slot, or provisional.
    started: datetime | None = None  # Where its calendar is counted from, if that is a customer's billing day.

    def key(self, idents: str) -> str:
        """The key of one caller's budget. The braces make the idents a cluster's hash tag."""
        return f"{self.prefix}{{{idents}}}"

    def raised_by(self, extra: int) -> "LiveLimit":
        """This limit with room for so much more. A bucket holds more, but refills no faster."""
        rate = self.rate
        capacity = min(rate.capacity + extra, MAX_AMOUNT)
        if rate.window == BUCKET:
            rate = replace(rate, burst=min(capacity, rate.amount * MAX_PERIOD // rate.seconds))
        else:
            rate = replace(rate, amount=capacity)
        return replace(self, rate=rate, order=self.order._replace(amount=rate.amount, capacity=rate.capacity))

    def counted_from(self, started: datetime) -> "LiveLimit":
        """This limit as it stands now for a customer whose plan began then."""
        if self.rate.window != CALENDAR:
            return self
        now = now_ms()
        tenth = self.rate.seconds * 100  # Of the period, in milliseconds. Rounding the time lets the cache answer.
        order = _billed_from(self.order, started, id(started.tzinfo), now - now % tenth)
        return LiveLimit(self.rate, self.prefix, order, self.needs_reservation, started)


@lru_cache(maxsize=10_000)
def _billed_from(order: Order, started: datetime, zone: int, now: int) -> Order:
    """``zone`` is for the cache, since the same moment in two zones is equal."""
    anchor, period = billing_period(order.period // 1000, started, now)
    return order._replace(anchor=anchor, period=period)


class Terms(NamedTuple):
    """What one policy holds one caller to, and why."""

    # BLOCK, EXEMPT, RATE, PLAN, TIER, ORDINARY, or UNKNOWN for the ordinary limits where the tier cannot be told.
    basis: str
    limits: tuple[LiveLimit, ...] = ()
    override: LiveOverride | None = None
    tier: str | None = None
    granted: int = 0  # How much of the longest limit comes from grants.

    @property
    def longest(self) -> LiveLimit | None:
        """The limit that grants raise. Slots have no period, so it is never they."""
        with_period = (limit for limit in self.limits if limit.rate.seconds)
        return max(with_period, key=lambda limit: limit.rate.seconds, default=None)


def budget_prefix(uid: str, rate: Rate) -> str:
    """It leaves out the amount and the window, so that changing them keeps the counts."""
    return f"{uid}:{rate.seconds}{'b' if rate.window == BUCKET else ''}"


class LivePolicy:
    def __init__(
        self, pk: int, uid: str, spec: PolicySpec, *, needs_identity: bool = False, plans: Collection[str] = ()
    ) -> None:
        """``plans`` are the names in ``PLANS``."""
        self.pk = pk
        self.uid = uid
        self.spec = spec
        self.is_durable = spec.is_durable
        self.is_plain = not (self.is_durable or spec.ban or spec.warn_at or spec.cost or spec.depends_on_outcome)
        self.needs_identity = needs_identity  # It is checked after authentication.
        self.name = spec.name
        self.enforced = spec.mode == ENFORCE
        self.parts = tuple(sorted(spec.per))  # Reordering `per` keeps the counts.
        self.only_part = spec.per[0] if len(spec.per) == 1 and ":" not in spec.per[0] else ""
        # The names in `PLANS` that it is counted per, each with its position among the parts.
        kinds = ["user" if part == "user_or_ip" else part for part in self.parts]
        self.plans = {name: kinds.index(name) for name in plans if name in kinds}
        # Whether callers with no override may have different limits or billing days.
        self.varies = bool(spec.tiers or self.plans)
        # Whether working out its charges may run the site's code, query the database or parse a body.
        self.may_block = bool(spec.cost or self.varies) or any(
            part == "api_key" or part.startswith("body:") or (part not in PLAIN_PARTS and ":" not in part)
            for part in spec.per
        )
        # Whether `usage` may show it: a budget for everyone, or for a value that a request names, is not one's own.
        self.is_in_usage = (
            spec.show_in_headers and bool(spec.per) and not any(part == "route" or ":" in part for part in spec.per)
        )
        self.limits = self._compile(spec.limits)
        self.ordinary_terms = Terms(ORDINARY, self.limits)
        self.tiers = {tier: self._compile(rates) for tier, rates in spec.tiers.items()}
        self._own: BoundedDict[str, tuple[LiveLimit, ...]] = BoundedDict()

    def _compile(self, rates: tuple[Rate, ...]) -> tuple[LiveLimit, ...]:
        limits = []
        for rate in rates:
            is_slot = rate.window == AT_ONCE
            order = Order.of(rate)._replace(
                provisional=self.spec.depends_on_outcome and not is_slot,
                stage=int(self.needs_identity),
                policy=self.pk,
                shadow=self.spec.mode == SHADOW,
                count_refused=self.spec.count_refused,
            )
            limits.append(LiveLimit(rate, budget_prefix(self.uid, rate), order, order.provisional or is_slot))
        return tuple(limits)

    def own_limits(self, rates: str) -> tuple[LiveLimit, ...]:
        """An override's or a plan's rates, as limits of this policy."""
        limits = self._own.get(rates)
        if limits is None:
            limits = self._own[rates] = self._compile(parse_rates(rates))
        return limits


def _needing_identity(specs: Mapping[str, PolicySpec]) -> set[str]:
    """Those that need an identity, and those that one of them may replace and so cannot be decided before it."""
    replaces = defaultdict(list)
    for name, spec in specs.items():
        for other in spec.replaced_by:
            replaces[other].append(name)
    found = set()
    waiting = [name for name, spec in specs.items() if spec.needs_identity]
    while waiting:
        name = waiting.pop()
        found.add(name)
        if specs[name].mode == ENFORCE:
            waiting += replaces.pop(name, ())
    return found


def compile_policies(
    stored: Mapping[str, StoredPolicy], previous: Mapping[str, LivePolicy], plans: Collection[str]
) -> tuple[dict[str, LivePolicy], dict[str, PolicySpec]]:
    """The policies, and the enforced ones whose limits cannot be read. No fault in a row makes anything unlimited."""
    specs: dict[str, PolicySpec] = {}
    unreadable: dict[str, PolicySpec] = {}
    for name, row in stored.items():
        spec, faults = parse_policy(name, row.fields)
        fields = {fault.field for fault in faults}
        if "routes" in fields:  # Nobody can tell what it was meant to cover.
            spec = replace(spec, routes=(Route.parse("/**"),))
        if not faults:
            specs[name] = spec
        elif name in previous and previous[name].uid == row.uid and spec.mode == previous[name].spec.mode:
            report("%s Its last good version serves.", str(faults[0]))
            specs[name] = previous[name].spec
        elif "limits" in fields and spec.mode == ENFORCE:
            report("%s What it covers is refused until it is fixed.", str(faults[0]))
            unreadable[name] = spec
        else:
            report("%s What can be read of it serves.", str(faults[0]))
            tiers = {tier: rates for tier, rates in spec.tiers.items() if f"tiers.{tier}" not in fields}
            specs[name] = replace(spec, name=name, tiers=tiers)
    identified = _needing_identity(specs)
    return {
        name: LivePolicy(stored[name].pk, stored[name].uid, spec, needs_identity=name in identified, plans=plans)
        for name, spec in specs.items()
    }, unreadable
