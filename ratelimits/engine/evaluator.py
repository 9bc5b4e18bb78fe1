"""Whether a policy applies to a caller, and on what terms. Requests and the console both ask here.

This may run the site's key, tier and plan functions.
"""

from collections.abc import Sequence
from enum import Enum, auto
from itertools import product
from typing import NamedTuple

from ratelimits.callers.caller import UNKNOWN, Caller
from ratelimits.callers.plans import UNKNOWN_PLAN, Plan
from ratelimits.core.policies import ANYONE, API_KEY, SIGNED_IN
from ratelimits.core.rates import AT_ONCE
from ratelimits.rules.overrides import BLOCK, EXEMPT, RATE, TIER, LiveOverride
from ratelimits.rules.policies import ORDINARY, PLAN, LivePolicy, Terms

_PRECEDENCE = (BLOCK, EXEMPT, RATE, TIER)
_PART_NEEDED = {SIGNED_IN: "user", API_KEY: "api_key"}  # By a policy's `who`.


class Applies(NamedTuple):
    """A policy that counts the caller under one key. A request that names several values has one for each."""

    policy: LivePolicy
    key: str
    terms: Terms


class Reason(Enum):
    OTHER_CALLERS = auto()  # The caller is not among the policy's `who`.
    NO_KEY = auto()  # The caller lacks a part of the policy's `per`.
    REPLACED = auto()  # A policy in its `replaced_by` applies instead.


class Skipped(NamedTuple):
    """A policy that does not count the caller."""

    policy: LivePolicy
    reason: Reason
    missing: str = ""  # The key part that the caller would need, if that is all.


def evaluate(caller: Caller, policies: Sequence[LivePolicy], applied: set[str]) -> tuple[list[Applies], list[Skipped]]:
    """Sort the policies that cover a request into those that count this caller and those that do not.

    ``applied`` has the names of the policies that an earlier check found to be for this caller. These are added to it.
    """
    skipped = []
    keys_by_policy = {}
    for policy in policies:
        who = policy.spec.who
        if who != ANYONE and not caller.is_among(who):
            skipped.append(Skipped(policy, Reason.OTHER_CALLERS, _PART_NEEDED.get(who, "")))
        elif keys := caller.keys(policy):
            keys_by_policy[policy] = keys
            applied.add(policy.name)
        else:
            skipped.append(Skipped(policy, Reason.NO_KEY, caller.missing_part(policy)))
    applying = []
    for policy, keys in keys_by_policy.items():
        if policy.spec.replaced_by and replacements(policy, caller, applied):
            skipped.append(Skipped(policy, Reason.REPLACED))
            continue
        for key in keys:
            applying.append(Applies(policy, key, terms(policy, caller, key)))
    return applying, skipped


def replacements(policy: LivePolicy, caller: Caller, applied: set[str]) -> list[str]:
    """The names of the policies that count the caller in this one's place. One in shadow mode replaces nothing."""
    return [name for name in policy.spec.replaced_by if name in applied and caller.rules.policies[name].enforced]


def site_wide_block(caller: Caller) -> LiveOverride | None:
    for override in caller.overrides():
        if override.action == BLOCK and override.policy is None:
            return override
    return None


def terms(policy: LivePolicy, caller: Caller, key: str | None = None) -> Terms:
    """Precedence: a block, an exemption, an own rate, a plan's own limits, a tier, the ordinary limits. Grants add.

    Plans and grants belong to the budget's ``key``, by default the caller's own, so they are the same for whoever asks.
    """
    overrides = caller.rules.overrides
    if not (overrides.any or policy.varies):
        return policy.ordinary_terms
    key = key or caller.key(policy) or ""
    override = deciding_override(policy, caller.overrides(policy)) if overrides.any else None
    if override and override.action in (BLOCK, EXEMPT):
        return Terms(override.action, (), override)
    plans = plans_for(policy, caller, key) if policy.plans else []
    if override and override.action == RATE:
        found = Terms(RATE, policy.own_limits(override.rate), override)
    else:
        found = _by_tier(policy, caller, override, plans)
    if plans:
        found = from_billing_day(_with_own_limits(found, policy, plans), plans)
    grants = overrides.grants(policy.pk, key)
    return _with_grants(found, grants) if grants else found


def deciding_override(policy: LivePolicy, overrides: Sequence[LiveOverride]) -> LiveOverride | None:
    """Which of a caller's overrides counts. Of two with the same action, one for this policy beats one for all."""
    if not overrides:
        return None
    for action, scope in product(_PRECEDENCE, (policy.pk, None)):
        for override in overrides:
            if override.action != action or override.policy != scope:
                continue
            is_rate_for_all = action == RATE and scope is None
            if not is_rate_for_all or _is_same_kind(policy, override.rate):
                return override
    return None


def _is_same_kind(policy: LivePolicy, rates: str) -> bool:
    """A rate given for all policies does not take the place of slots, nor slots that of a rate."""
    kinds = {limit.rate.window == AT_ONCE for limit in policy.own_limits(rates)}
    return not kinds or any((limit.rate.window == AT_ONCE) in kinds for limit in policy.limits)


def plans_for(policy: LivePolicy, caller: Caller, key: str) -> list[Plan]:
    idents = key.split(",")
    if not idents[0] or len(idents) != len(policy.parts):  # The console may have a key from before `per` was edited.
        return []
    return [caller.plan(name, idents[position]) for name, position in policy.plans.items()]


def _by_tier(policy: LivePolicy, caller: Caller, override: LiveOverride | None, plans: list[Plan]) -> Terms:
    """Precedence: an override, a plan, the ``TIER`` function, the user's groups."""
    if not policy.tiers:
        return policy.ordinary_terms
    planned = [str(plan.tier) for plan in plans if plan.tier]
    is_unknown = False
    if override:
        tier = caller.rules.tier_names.get(override.tier or 0)
    elif planned:
        tier = planned[0]
    else:
        tier, chosen_by = caller.tier()
        has_unknown_plan = any(plan is UNKNOWN_PLAN for plan in plans)
        is_unknown = chosen_by == UNKNOWN or (has_unknown_plan and not tier)
    if tier in policy.tiers:
        return Terms(TIER, policy.tiers[tier], override, tier)
    return Terms(UNKNOWN if is_unknown else ORDINARY, policy.limits)


def _with_own_limits(found: Terms, policy: LivePolicy, plans: list[Plan]) -> Terms:
    """Each of a plan's rates replaces the limit of the same period, unless an override has decided the limits."""
    for plan in plans:
        rates = plan.limits.get(policy.name)
        if rates and not found.override:
            own = policy.own_limits("; ".join(rates))
            by_period = {limit.rate.seconds: limit for limit in (*found.limits, *own)}
            return found._replace(basis=PLAN, limits=tuple(by_period.values()) if own else ())
    return found


def _with_grants(found: Terms, grants: list[LiveOverride]) -> Terms:
    granted = sum(int(each.rate) for each in grants)
    longest = found.longest
    limits = tuple(limit.raised_by(granted) if limit is longest else limit for limit in found.limits)
    return found._replace(limits=limits, granted=granted)


def from_billing_day(found: Terms, plans: list[Plan]) -> Terms:
    for plan in plans:
        if plan.started:
            return found._replace(limits=tuple(limit.counted_from(plan.started) for limit in found.limits))
    return found
