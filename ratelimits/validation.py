"""The one validation of policies, shared by the admin, the policy file and the system checks."""

from collections.abc import Collection, Iterator, Mapping

from ratelimits.conf import has_middleware, read_settings
from ratelimits.core.policies import PLAIN_PARTS, REQUESTS, Fault, PolicySpec, parse_policy
from ratelimits.core.rates import UNLIMITED

MAX_POLICIES = 10_000
_NEEDS_MIDDLEWARE = "acts after the view, so add ratelimits.middleware.RateLimitMiddleware to MIDDLEWARE."


def validate(
    policies: Mapping[str, Mapping[str, object]], tiers: Collection[str]
) -> tuple[dict[str, PolicySpec], list[Fault]]:
    """Check the site's whole set of policies, given as the file's fields by name, as it would be if saved."""
    specs: dict[str, PolicySpec] = {}
    faults: list[Fault] = []
    spellings: dict[str, str] = {}
    for name, fields in policies.items():
        spec, found = parse_policy(name, fields)
        faults += found
        # Some databases take the two for one name, and so do people.
        if (first := spellings.setdefault(spec.name.lower(), name)) != name:
            faults.append(Fault(name, "name", name, f"This differs from {first!r} only in case or spaces."))
        specs[spec.name] = spec
    if len(specs) > MAX_POLICIES:
        return specs, [Fault(name, "name", None, f"A site can have at most {MAX_POLICIES:,} policies.")]
    faults += _check_wiring(specs, tiers)
    for spec in specs.values():
        faults += _check_links(spec, specs)
    return specs, faults


def _one_of(names: Collection[str]) -> str:
    return f" Choose from: {', '.join(sorted(names))}." if 0 < len(names) <= 20 else ""


def _check_wiring(specs: Mapping[str, PolicySpec], tiers: Collection[str]) -> Iterator[Fault]:
    conf, _ = read_settings()
    middleware = has_middleware()
    for name, spec in specs.items():
        for part in spec.per:
            if part not in PLAIN_PARTS and ":" not in part and part not in conf.keys:
                known = _one_of([*PLAIN_PARTS, *conf.keys])
                yield Fault(name, "per", part, f"This is not built in, nor in RATELIMITS['KEYS'].{known}")
        if spec.cost and spec.cost not in conf.costs:
            yield Fault(name, "cost", spec.cost, f"This is not in RATELIMITS['COSTS'].{_one_of(conf.costs)}")
        for tier in spec.tiers:
            if tier not in tiers:
                yield Fault(name, f"tiers.{tier}", tier, f"There is no such tier.{_one_of(tiers)}")
        if spec.counts != REQUESTS and not middleware:
            yield Fault(name, "counts", spec.counts, f"Counting by outcome {_NEEDS_MIDDLEWARE}")
        if spec.has_slots and not middleware:
            yield Fault(name, "limits", "at once", f"A slot {_NEEDS_MIDDLEWARE}")


def _check_links(spec: PolicySpec, specs: Mapping[str, PolicySpec]) -> Iterator[Fault]:
    for field in ("replaced_by", "capped_by"):
        for other in _links(spec, field):
            if other not in specs:
                yield Fault(spec.name, field, other, f"There is no such policy.{_one_of(specs)}")
            elif _leads_to(other, spec.name, field, specs):
                yield Fault(spec.name, field, other, "This leads back to the policy itself.")
    if spec.capped_by in specs:
        yield from _check_cap(spec, specs[spec.capped_by])


def _links(spec: PolicySpec, field: str) -> tuple[str, ...]:
    return spec.replaced_by if field == "replaced_by" else tuple(filter(None, [spec.capped_by]))


def _leads_to(start: str, goal: str, field: str, specs: Mapping[str, PolicySpec]) -> bool:
    seen, waiting = set(), [start]
    while waiting:
        if (name := waiting.pop()) == goal:
            return True
        if name in specs and name not in seen:
            seen.add(name)
            waiting += _links(specs[name], field)
    return False


def _check_cap(spec: PolicySpec, wider: PolicySpec) -> Iterator[Fault]:
    """A rate that the wider policy would never let a caller reach is a mistake in one of the two."""
    for tier in ("", *sorted({*spec.tiers, *wider.tiers})):
        field = f"tiers.{tier}" if tier in spec.tiers else "limits"
        rates = spec.tiers.get(tier, spec.limits)
        for cap in wider.tiers.get(tier, wider.limits):
            if not cap.seconds:
                continue
            allows = f"{wider.name!r}, which caps it, allows {cap}{f' in tier {tier!r}' if tier else ''}"
            if not rates and tier in spec.tiers:
                yield Fault(spec.name, field, UNLIMITED, f"This is too high: {allows}.")
            for rate in rates:
                most = cap.amount * -(-rate.seconds // cap.seconds)
                if rate.seconds and rate.amount > most:
                    yield Fault(spec.name, field, str(rate), f"This can be at most {most:,}: {allows}.")
