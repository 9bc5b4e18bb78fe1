"""The one validation of policies, shared by ``full_clean()``, the admin, the policy file and the system checks."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from django.core.exceptions import ValidationError
from django.db import models

from ratelimits.conf import has_middleware, read_settings
from ratelimits.core.errors import quote
from ratelimits.core.policies import PLAIN_PARTS, Fault, PolicySpec, parse_policy
from ratelimits.core.rates import UNLIMITED
from ratelimits.core.translation import gettext as _
from ratelimits.models.revision import NotingManager

MAX_POLICIES = 10_000
_MIDDLEWARE = "ratelimits.middleware.RateLimitMiddleware"

Policies = Mapping[str, Mapping[str, object]]  # The file's fields, by name.


class ValidatedModel(models.Model):
    objects = NotingManager()

    class Meta:
        abstract = True
        base_manager_name = "objects"  # Django writes through that one for ``policy.overrides.add()``.

    def full_clean(self, exclude: Iterable[str] | None = None, *args: Any, **kwargs: Any) -> None:
        """``exclude`` holds for ``clean()`` too. A form names in it the fields that it lacks or has refused already."""
        excluded = set(exclude or ())
        try:
            super().full_clean(excluded, *args, **kwargs)
        except ValidationError as error:
            if errors := {field: each for field, each in error.error_dict.items() if field not in excluded}:
                raise ValidationError(errors) from None


def validate(policies: Policies, tiers: Collection[str]) -> tuple[dict[str, PolicySpec], list[Fault]]:
    """Check the site's whole set of policies, as it would be if saved."""
    if len(policies) > MAX_POLICIES:
        message = _("A site can have at most %(most)s policies.", most=f"{MAX_POLICIES:,}")
        return {}, [Fault([*policies][-1], "name", None, message)]
    specs: dict[str, PolicySpec] = {}
    faults: list[Fault] = []
    for name, fields in policies.items():
        specs[name], found = parse_policy(name, fields)
        faults += found
    faults += check_names(policies, "Policy")
    faults += _check_wiring(specs, tiers)
    faults += _check_references("replaced_by", {name: spec.replaced_by for name, spec in specs.items()})
    faults += _check_references("capped_by", {name: [*filter(None, [spec.capped_by])] for name, spec in specs.items()})
    for spec in specs.values():
        if spec.capped_by in specs:
            faults += _check_cap(spec, specs[spec.capped_by])
    return specs, faults


def validate_change(
    stored: Policies, given: Policies, removed: Iterable[str], tiers: Collection[str]
) -> tuple[dict[str, PolicySpec], list[Fault]]:
    """The faults of the given policies, and those that they cause in others. Others' old faults do not count."""
    replaced = {*given, *removed}
    specs, faults = validate({name: stored[name] for name in stored if name not in replaced} | dict(given), tiers)
    if any(fault.policy not in given for fault in faults):
        old = {repr(fault[:3]) for fault in validate(stored, tiers)[1]}
        faults = [fault for fault in faults if fault.policy in given or repr(fault[:3]) not in old]
    return specs, faults


def check_names(names: Iterable[str], kind: str) -> Iterator[Fault]:
    """Some databases take two names that differ in case for one, and so do people."""
    spellings: dict[str, str] = {}
    for name in names:
        if (first := spellings.setdefault(name.strip().lower(), name)) != name:
            message = _("This name is taken: it differs from %(other)s only in case or spaces.", other=quote(first))
            yield Fault(name, "name", name, message, kind)


def _one_of(names: Collection[str]) -> str:
    if not 0 < len(names) <= 20:
        return ""
    return " " + _("Choose from: %(names)s.", names=", ".join(quote(name)[1:-1] for name in sorted(names)))


def _check_wiring(specs: Mapping[str, PolicySpec], tiers: Collection[str]) -> Iterator[Fault]:
    conf, _problems = read_settings()
    middleware = has_middleware()
    for name, spec in specs.items():
        for part in spec.per:
            if part not in PLAIN_PARTS and ":" not in part and part not in conf.keys:
                message = _(
                    "The site cannot count by this: it is not in RATELIMITS['KEYS']. A part of the request "
                    "starts with body:, query:, header: or url:."
                )
                yield Fault(name, "per", part, message + _one_of([*PLAIN_PARTS, *conf.keys]))
        if spec.cost and spec.cost not in conf.costs:
            yield Fault(name, "cost", spec.cost, _("This is not in RATELIMITS['COSTS'].") + _one_of(conf.costs))
        for tier in spec.tiers:
            if tier not in tiers:
                yield Fault(name, f"tiers.{tier}", tier, _("There is no such tier.") + _one_of(tiers))
        if spec.depends_on_outcome and not middleware:
            message = _("To count only some results, the site needs %(path)s in MIDDLEWARE.", path=_MIDDLEWARE)
            yield Fault(name, "counts", spec.counts, message)
        if spec.has_slots and not middleware:
            message = _("For an “at once” limit, the site needs %(path)s in MIDDLEWARE.", path=_MIDDLEWARE)
            yield Fault(name, "limits", "at once", message)


def _check_references(field: str, references: Mapping[str, Collection[str]]) -> Iterator[Fault]:
    circle = _("This leads back to the policy itself, directly or through other policies.")
    for name, others in references.items():
        is_in_circle = name in _reachable(references, others)
        for other in others:
            if other not in references:
                yield Fault(name, field, other, _("There is no such policy.") + _one_of(references))
            elif is_in_circle and name in _reachable(references, [other]):
                yield Fault(name, field, other, circle)


def _reachable(references: Mapping[str, Collection[str]], start: Iterable[str]) -> set[str]:
    seen = set()
    waiting = list(start)
    while waiting:
        name = waiting.pop()
        if name not in seen:
            seen.add(name)
            waiting += references.get(name, ())
    return seen


def _check_cap(spec: PolicySpec, wider: PolicySpec) -> Iterator[Fault]:
    """A rate that the wider policy would never let a caller reach is a mistake in one of the two."""
    for tier in ("", *sorted({*spec.tiers, *wider.tiers})):
        field = f"tiers.{tier}" if tier in spec.tiers else "limits"
        rates = spec.tiers.get(tier, spec.limits)
        for cap in wider.tiers.get(tier, wider.limits):
            if not cap.seconds:
                continue
            allows = _("%(policy)r, which caps it, allows %(rate)s")
            if tier:
                allows = _("%(policy)r, which caps it, allows %(rate)s in tier %(tier)r")
            allows %= {"policy": wider.name, "rate": cap, "tier": tier}
            where = (f"tiers.{tier}" if tier in wider.tiers else "limits", str(cap))
            if not rates and tier in spec.tiers:
                yield Fault(spec.name, field, UNLIMITED, _("This is too high: %(reason)s.", reason=allows), cap=where)
            for rate in rates:
                most = cap.most_in(rate.seconds)
                if rate.seconds and rate.amount > most:
                    message = _("This can be at most %(most)s: %(reason)s.", most=f"{most:,}", reason=allows)
                    yield Fault(spec.name, field, str(rate), message, cap=where)
