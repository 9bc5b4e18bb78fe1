"""What a valid change to policies and tiers will do that its author may not expect, in sentences."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from difflib import get_close_matches

from django.db.models import Count
from django.utils import timezone
from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from ratelimits.callers.caller import Caller
from ratelimits.conf import has_middleware
from ratelimits.core.policies import ENFORCE, PolicySpec, parse_policy
from ratelimits.core.rates import Rate
from ratelimits.core.routes import REST, Route
from ratelimits.models import Override, Policy, Tier
from ratelimits.models.policies import stored_policies
from ratelimits.operations.coverage import (
    COLON_ARGUMENT,
    SECOND_ROUTE,
    SESSION,
    Coverage,
    Covered,
    bare_rules,
    covers_site,
    find_coverage,
    matcher_of,
)
from ratelimits.operations.groups import group_names
from ratelimits.operations.history import Difference
from ratelimits.operations.wider_policies import tighter_policies
from ratelimits.rules.overrides import BLOCK
from ratelimits.utils.urlconf import Endpoint, all_endpoints, named_policies

_MOST_SUGGESTIONS = 50  # Each compares a route with every URL of the site.
_REQUESTS_TO_UNDO = 10  # Signing in to the admin, opening a policy and saving it takes about this many.
_PAGES_TO_UNDO = {"admin:index", "admin:ratelimits_policy_changelist", "admin:ratelimits_policy_change"}

Specs = list[PolicySpec]


def reach_of(specs: Iterable[PolicySpec]) -> Coverage:
    """What each of these policies covers when it is on and nothing replaces it."""
    matcher = matcher_of(replace(spec, mode=ENFORCE, replaced_by=()) for spec in specs)
    return find_coverage(matcher, only=set(matcher.policies))


def covers_unknown_paths(spec: PolicySpec) -> bool:
    return covers_site(spec) and has_middleware()


def rates_in_words(rates: Iterable[Rate]) -> str:
    return ", ".join(rate.in_words() for rate in rates) or _("unlimited")


def dropped_rates(old: Iterable[Rate], new: Collection[Rate]) -> list[Rate]:
    """Those for whose period the new ones have no limit. ``unlimited`` drops them on purpose."""
    return [rate for rate in old if new and rate.seconds not in {each.seconds for each in new}]


def change_effects(differences: Sequence[Difference]) -> list[str]:
    effects = []
    policies = [each for each in differences if each.model is Policy]
    if changed := [each for each in policies if each.after]:
        before = [parse_policy(each.name, each.before)[0] for each in changed if each.before]
        after = [parse_policy(each.name, each.after)[0] for each in changed]
        touched = {each.before.get("name", each.name) for each in policies}
        others = [parse_policy(name, row.fields)[0] for name, row in stored_policies().items() if name not in touched]
        effects += _only_new(policy_effects, before, after)
        effects += _lifted_blocks(changed)
        effects += _only_new(_tiers_held_down, others + before, others + after)
    tiers = {each.name: each.after["groups"] for each in differences if each.model is Tier and each.after}
    return [*effects, *missing_groups(tiers)]


def _only_new(find_effects: Callable[[Specs], Iterator[str]], before: Specs, after: Specs) -> list[str]:
    """What was so before the change has been named then."""
    effects = list(find_effects(after))
    known = set(find_effects(before)) if effects else ()
    return [each for each in effects if each not in known]


def policy_effects(specs: Specs) -> Iterator[str]:
    reach = reach_of(specs)
    named = named_policies()
    yield from stray_routes(reach)
    for spec in specs:
        if not (reach.by_policy[spec.name] or covers_unknown_paths(spec)) and (spec.routes or spec.name not in named):
            effect = _("Policy %s covers no URL, so it limits nothing unless the site's code uses it by name.")
            yield effect % spec.name
        yield from missing_url_parts([spec], reach)
        yield from _keeping_staff_out(spec, reach.by_policy[spec.name])
        for tier, rates in spec.tiers.items():
            if dropped := dropped_rates(spec.limits, rates):
                effect = _(
                    "Under policy %(policy)s, tier %(tier)s is not held to %(dropped)s: a tier's limits replace all "
                    "of the ordinary ones. To keep that limit, give it to the tier too."
                )
                yield effect % {"policy": spec.name, "tier": tier, "dropped": rates_in_words(dropped)}


class _InTier(Caller):
    """A caller of whom nothing is known but the tier."""

    tier_name = ""

    def tier(self) -> tuple[str, str]:
        return self.tier_name, ""


def _tiers_held_down(specs: Specs) -> Iterator[str]:
    matcher = matcher_of(specs)
    found = find_coverage(matcher, only={spec.name for spec in specs if spec.tiers})
    caller = _InTier(bare_rules(matcher))
    effect = _(
        "Policy %(policy)s gives tier %(tier)s %(rates)s, but policy %(other)s covers these requests too, "
        "and allows that tier only %(allowed)s."
    )
    for policy in matcher.policies.values():
        for tier, rates in policy.spec.tiers.items():
            caller.tier_name = tier
            values = {"policy": policy.name, "tier": tier, "rates": rates_in_words(rates)}
            for other, allowed in tighter_policies(found, policy, rates, caller, is_signed_in=True):
                yield effect % (values | {"other": other, "allowed": rates_in_words(allowed)})


def _keeping_staff_out(spec: PolicySpec, rows: list[Covered]) -> Iterator[str]:
    tight = [rate for rate in spec.limits if rate.capacity <= _REQUESTS_TO_UNDO and rate.seconds >= 60]
    needed = (row for row in rows if _PAGES_TO_UNDO.intersection(row.endpoint.url_names))
    is_counting = spec.mode == ENFORCE and not spec.counts_faults
    if tight and is_counting and any(dict(row.callers).get(SESSION) for row in needed):
        effect = _(
            "Policy %(policy)s allows only %(rates)s in the admin too, which can keep staff from their work. "
            "To prevent that, exclude the admin's URLs."
        )
        yield effect % {"policy": spec.name, "rates": rates_in_words(tight)}


def stray_routes(reach: Coverage) -> Iterator[str]:
    endpoints = list(all_endpoints())
    for number, (policy, route) in enumerate(reach.stray_routes if endpoints else ()):
        values = {"policy": policy.name, "route": route}
        effect = _("The route “%(route)s” of policy %(policy)s matches no URL of this site.") % values
        yield f"{effect} {_advice(route, endpoints) if number < _MOST_SUGGESTIONS else ''}".rstrip()


def _advice(route: Route, endpoints: list[Endpoint]) -> str:
    if SECOND_ROUTE.search(str(route)):
        return _("It looks like several routes: give each one separately.")
    if route.view:
        names = {name for endpoint in endpoints for name in endpoint.url_names}
        unqualified = sorted(name for name in names if name.endswith(f":{route.view}"))
        near = [replace(route, view=name) for name in unqualified or get_close_matches(route.view, names, 1)]
        same = [endpoint for endpoint in endpoints if route.view in endpoint.url_names]
    else:
        paths = {endpoint.path for endpoint in endpoints}
        folder = "/".join(route.path.split("/")[:2]) + "/"
        paths = {path for path in paths if path.startswith(folder)} or paths
        if route.path.endswith(REST):
            paths = {"/".join([*path.split("/")[: len(route.segments)], REST]) for path in paths}
        typed = COLON_ARGUMENT.sub(r"{\1}", route.path).removesuffix("/") or "/"
        below = [f"{typed}/{REST}"] if any(path.startswith(f"{typed}/") for path in paths) else []
        near = [replace(route, path=path) for path in below or get_close_matches(typed, paths, 1)]
        same = [endpoint for endpoint in endpoints if endpoint.path == route.path.removesuffix("/")]
    if methods := dict.fromkeys(method for endpoint in same for method in endpoint.methods):
        return _("That URL answers only %s.") % ", ".join(methods)
    if near and near[0] != route:
        return _("Did you mean “%s”?") % near[0]
    return _("Write {name} for a part of the path that varies.") if COLON_ARGUMENT.search(route.path) else ""


def missing_url_parts(specs: Iterable[PolicySpec], reach: Coverage) -> Iterator[str]:
    """Of the policies that cover a URL. Code that uses any other gives the values itself."""
    for spec in specs:
        rows = reach.by_policy[spec.name]
        for name in (part.removeprefix("url:") for part in spec.per if part.startswith("url:") and rows):
            in_route = any(route.position(name) is not None for route in spec.routes)
            if not in_route and not any(_takes(row.endpoint, name) for row in rows):
                effect = _(
                    "Policy %(policy)s is counted per url:%(name)s, which none of its URLs has, so it counts by IP "
                    "address instead. Write {%(name)s} in a route, or use the name of the view's argument."
                )
                yield effect % {"policy": spec.name, "name": name}


def _takes(endpoint: Endpoint, argument: str) -> bool:
    return any(
        argument in part.pattern.regex.groupindex
        or argument in getattr(part, "default_args", getattr(part, "default_kwargs", ()))
        for part in endpoint.chain
    )


def _lifted_blocks(changed: Iterable[Difference]) -> Iterator[str]:
    stopped = [each for each in changed if each.before.get("mode") == ENFORCE != each.after["mode"]]
    names = [each.before.get("name", each.name) for each in stopped]
    blocks = Override.objects.filter(action=BLOCK, policy__name__in=names).exclude(expires_at__lte=timezone.now())
    for name, count in blocks.order_by("policy__name").values_list("policy__name").annotate(Count("pk")):
        effect = ngettext(
            "Policy %(policy)s stops being enforced, and so the %(count)d block under it blocks nothing.",
            "Policy %(policy)s stops being enforced, and so the %(count)d blocks under it block nothing.",
            count,
        )
        yield effect % {"policy": name, "count": count}


def missing_groups(tiers: dict[str, list[str]]) -> Iterator[str]:
    existing = group_names() if any(tiers.values()) else set()
    for tier, groups in tiers.items():
        for group in (name for name in groups if name not in existing):
            effect = _(
                "Tier %(tier)s lists the group “%(group)s”, which does not exist, so it puts nobody in the tier."
            )
            advice = [_("Did you mean “%s”?") % name for name in get_close_matches(group, existing, 1)]
            yield " ".join([effect % {"tier": tier, "group": group}, *advice])


def group_deletion_effects(groups: Iterable[str]) -> list[str]:
    effect = _("The group “%(group)s” puts its members in the rate limit tier %(tier)s. Deleting it ends that.")
    tiers = [tier for tier in Tier.objects.all() if isinstance(tier.groups, list)]
    return [effect % {"group": group, "tier": tier} for group in groups for tier in tiers if group in tier.groups]
