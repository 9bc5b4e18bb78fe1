"""Policies compiled for the request path."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from ratelimits.core.orders import Order
from ratelimits.core.policies import ENFORCE, PLAIN_PARTS, REQUESTS, SHADOW, PolicySpec, parse_policy
from ratelimits.core.rates import AT_ONCE, BUCKET, Rate, parse_rates
from ratelimits.models.policies import StoredPolicy
from ratelimits.utils.log import report


@dataclass(slots=True, frozen=True)
class LiveLimit:
    rate: Rate
    prefix: str
    order: Order
    needs_settling: bool  # Its charge is a slot, or awaits an outcome.

    def key(self, marks: str) -> str:
        """The key of one caller's budget. The braces make the marks a cluster's hash tag."""
        return f"{self.prefix}{{{marks}}}"


def budget_prefix(uid: str, rate: Rate) -> str:
    """It leaves out the amount and the window, so that changing them keeps the counts."""
    return f"{uid}:{rate.seconds}{'b' if rate.window == BUCKET else ''}"


class LivePolicy:
    def __init__(self, pk: int, uid: str, spec: PolicySpec, late: bool) -> None:
        self.pk, self.uid, self.spec, self.late = pk, uid, spec, late
        self.name = spec.name
        self.enforced = spec.mode == ENFORCE
        self.parts = tuple(sorted(spec.per))  # Reordering `per` keeps the counts.
        # Whether billing it may run the site's code, query the database or parse a body.
        self.may_block = bool(spec.cost or spec.tiers) or any(
            part.startswith("body:") or (part not in PLAIN_PARTS and ":" not in part) for part in spec.per
        )
        self.limits = self._compile(spec.limits)
        self.tiers = {tier: self._compile(rates) for tier, rates in spec.tiers.items()}
        self._own: dict[str, tuple[LiveLimit, ...]] = {}

    def _compile(self, rates: tuple[Rate, ...]) -> tuple[LiveLimit, ...]:
        return tuple(
            LiveLimit(
                rate,
                budget_prefix(self.uid, rate),
                Order.of(rate)._replace(
                    policy=self.pk,
                    stage=int(self.late),
                    shadow=self.spec.mode == SHADOW,
                    count_refused=self.spec.count_refused,
                    unsettled=self.spec.counts != REQUESTS and rate.window != AT_ONCE,
                ),
                self.spec.counts != REQUESTS or rate.window == AT_ONCE,
            )
            for rate in rates
        )

    def own_limits(self, rates: str) -> tuple[LiveLimit, ...]:
        """An override's rates, as limits of this policy."""
        if rates not in self._own:
            self._own[rates] = self._compile(parse_rates(rates))
        return self._own[rates]


def _late(specs: Mapping[str, PolicySpec]) -> set[str]:
    """Those that need an identity, and those that one of them may replace and so cannot be decided before it."""
    replaces = defaultdict(list)
    for name, spec in specs.items():
        for other in spec.replaced_by:
            replaces[other].append(name)
    late, waiting = set(), [name for name, spec in specs.items() if spec.needs_identity]
    while waiting:
        late.add(name := waiting.pop())
        if specs[name].mode == ENFORCE:
            waiting += replaces.pop(name, ())
    return late


def compile_policies(stored: Mapping[str, StoredPolicy], previous: Mapping[str, LivePolicy]) -> dict[str, LivePolicy]:
    """A row that cannot be read keeps its last good version, or else counts as missing."""
    specs: dict[str, PolicySpec] = {}
    for name, row in stored.items():
        spec, faults = parse_policy(name, row.fields)
        if not faults:
            specs[name] = spec
            continue
        kept = name in previous and previous[name].uid == row.uid
        report("%s %s", str(faults[0]), "Its last good version serves." if kept else "It is not enforced.")
        if kept:
            specs[name] = previous[name].spec
    late = _late(specs)
    return {name: LivePolicy(stored[name].pk, stored[name].uid, spec, name in late) for name, spec in specs.items()}
