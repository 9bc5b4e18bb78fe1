"""What a valid override will do, or fail to do, that its author may not expect, in sentences."""

import sys
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from ipaddress import ip_network
from typing import Any

from django.utils.translation import gettext as _

from ratelimits.callers.caller import UNKNOWN, Caller
from ratelimits.callers.credentials import find_key
from ratelimits.core.addresses import parse_address
from ratelimits.core.errors import InvalidValue
from ratelimits.core.policies import ANONYMOUS, OFF, SHADOW
from ratelimits.core.rates import Rate
from ratelimits.core.subjects import Subject
from ratelimits.engine.evaluator import deciding_override
from ratelimits.models import Override, Policy, Tier
from ratelimits.models.overrides import USER_KEY, find_user, timestamp
from ratelimits.operations.coverage import coverage
from ratelimits.operations.identity import Identity, PretendCaller, identify, typed_key
from ratelimits.operations.overrides import in_words
from ratelimits.operations.policy_effects import dropped_rates, rates_in_words, reach_of
from ratelimits.operations.wider_policies import known_terms, most_allowed, rates_of, tighter_policies
from ratelimits.rules.cache import get_cache, get_rules
from ratelimits.rules.loading import RuleSet
from ratelimits.rules.overrides import BLOCK, EXEMPT, RATE, TIER, LiveOverride, Overrides, Row, stored_ident
from ratelimits.rules.policies import ORDINARY, LivePolicy

_MOST_NAMED = 10  # In one list.


def override_effects(
    override: Override, typed: str, *, replaced: Collection[Override] = (), request: Any = None
) -> list[str]:
    """For one that is about to be saved. ``typed`` is its subject as it was given, and ``request`` the operator's."""
    get_cache().expire()  # Another worker may have saved a policy a moment ago.
    if not (before := get_rules()).enabled:
        return []
    pk = override.pk or sys.maxsize
    end = timestamp(override.expires_at) if override.expires_at else None
    row = pk, override.subject, override.action, override.policy_id, override.rate, override.tier_id, end
    after = replace(before, overrides=before.overrides.updated([row], [pk, *(each.pk for each in replaced)]))
    who = _identity(Subject.parse(override.subject), before)
    with suppress(InvalidValue):  # A plan is found by the value, of which the override may keep only a fingerprint.
        who.values = identify(before, typed).values
    caller = PretendCaller(after, who)
    found = caller.overrides() if who.user else _in_force(override, after)

    effects = [_own_policy_fault(override, after), _unknown_key(typed)]
    if override.action == BLOCK:
        effects.append(_blocks_operator(override, row, after, request))
    if override.action in (BLOCK, EXEMPT):
        effects += [_("It replaces this caller's override: %s.") % in_words(each) for each in replaced]
        for each in found:
            if each.pk != pk and each.action == override.action and each.policy in (None, override.policy_id):
                copy = _("This caller is already %s. That override stays, even when this one ends or is deleted.")
                effects.append(copy % _words(each, after))
    if override.action in (RATE, TIER):
        effects += _limit_changes(override, pk, PretendCaller(before, who), caller)
    effects += [_comes_first(each, after) for each in _in_its_place(override, pk, found, after) if each]
    effects.append(_out_of_reach(override, after))
    return list(dict.fromkeys(filter(None, effects)))


def why_no_effect(override: Override, rules: RuleSet) -> str:
    """For a saved one that has not expired, or "". It makes no query, so it knows nothing of a user's keys."""
    if override.is_grant:
        return ""
    if override.is_for_deleted_user:
        return _("No effect: this user has been deleted.")
    others = _in_its_place(override, override.pk, _in_force(override, rules), rules)
    if others and None not in others:
        return _comes_first(next(filter(None, others)), rules)
    return _own_policy_fault(override, rules)


def _identity(subject: Subject, rules: RuleSet) -> Identity:
    if subject.kind == "ip":
        return Identity(network=subject.value)
    try:
        user = find_user(subject.value) if str(subject).startswith(USER_KEY) else None
    except InvalidValue:  # The user has been deleted, or is another tenant's.
        user = None
    return Identity(user=user, idents={subject.kind: stored_ident(subject, rules.salt)})


def _in_force(override: Override, rules: RuleSet) -> list[LiveOverride]:
    """Those that hold for all of the override's subject, in the limiter's order."""
    kind, _colon, value = override.subject.partition(":")
    if kind != "ip":
        return rules.overrides.find(None, [stored_ident(Subject(kind, value), rules.salt)])
    try:
        network = ip_network(value)
    except ValueError:  # Raw SQL wrote it.
        return []
    first, last = (rules.overrides.find(parse_address(str(network[end])), ()) for end in (0, -1))
    return [each for each in first if each in last]


def _in_its_place(override: Override, pk: int, found: list[LiveOverride], rules: RuleSet) -> list[LiveOverride | None]:
    """For each policy that the override is meant for, the one that counts instead, or None if it has its way."""
    own = [each for each in found if each.pk == pk]
    others = []
    for policy in _policies(override, rules) if len(found) > 1 else ():
        if deciding_override(policy, own) and (first := deciding_override(policy, found)):
            has_same_effect = first.pk == pk or first.action == override.action in (BLOCK, EXEMPT)
            others.append(None if has_same_effect else first)
    return others


def _words(override: LiveOverride, rules: RuleSet) -> str:
    row = Override(action=override.action, rate=override.rate)
    row.policy = next((Policy(name=each.name) for each in rules.policies.values() if each.pk == override.policy), None)
    row.tier = Tier(name=rules.tier_names.get(override.tier or 0, ""))
    row.expires_at = datetime.fromtimestamp(override.until, UTC) if override.until else None
    return in_words(row)


def _comes_first(other: LiveOverride, rules: RuleSet) -> str:
    return _("Another override comes first while it lasts: %s.") % _words(other, rules)


def _policies(override: Override, rules: RuleSet) -> list[LivePolicy]:
    """Those that the override is meant for, and that are not off."""
    live = (each for each in rules.policies.values() if each.spec.mode != OFF)
    return [each for each in live if override.policy_id in (None, each.pk)]


def _own_policy_fault(override: Override, rules: RuleSet) -> str:
    if policy := rules.policies.get(override.policy.name if override.policy else ""):
        if policy.spec.mode == OFF:
            return _("No effect: policy %s is turned off.") % policy.name
        if policy.spec.mode == SHADOW and override.action == BLOCK:
            return _("No effect: policy %s is in shadow mode, so a block under it blocks nothing.") % policy.name
        if not (policy.needs_identity or override.subject.startswith("ip:")):
            effect = _("No effect: %s is checked before authentication, so it sees only overrides for an address.")
            return effect % policy.name
    if override.tier and not any(override.tier.name in each.tiers for each in _policies(override, rules)):
        return _("No effect on limits: no policy that it applies to has limits for tier %s.") % override.tier
    return ""


def _out_of_reach(override: Override, rules: RuleSet) -> str:
    missed = [each.name for each in _policies(override, rules) if not each.needs_identity]
    if override.policy or override.subject.startswith("ip:") or override.action not in (EXEMPT, RATE) or not missed:
        return ""
    effect = _("It does not reach %s: a policy that is checked before authentication sees only addresses.")
    return effect % ", ".join(missed[:_MOST_NAMED] + ["…"] * (len(missed) > _MOST_NAMED))


def _unknown_key(typed: str) -> str:
    if (key := typed_key(typed)) and not find_key(key):
        return _("No stored API key matches. The override applies only if the site accepts exactly this text as a key.")
    return ""


def _blocks_operator(override: Override, row: Row, rules: RuleSet, request: Any) -> str:
    policy = None
    few_pages = ""
    if override.policy:
        policy = rules.policies.get(override.policy.name)
        if not (policy and policy.enforced):
            return ""
        pages = [each for each in reach_of([policy.spec]).by_policy[policy.name] if each.in_admin]
        if not pages:
            return ""
        few_pages = ", ".join(map(str, pages)) if len(pages) <= _MOST_NAMED else ""
    where = few_pages or _("the admin and its sign-in page")
    if request is None:  # A command cannot know from where its operator opens the admin.
        effect = _("Any staff in this range are blocked too: %s will answer them 403.") % where
        return effect if _identity(Subject.parse(override.subject), rules).is_range else ""
    operator = Caller(replace(rules, overrides=Overrides(rules.salt).updated([row])), request)
    operator.identify()
    if not operator.overrides(policy):
        return ""
    if operator.address and override.subject.startswith("ip:"):
        effect = _("This blocks your own address, %(address)s: %(where)s will answer you 403.")
        effect %= {"address": operator.address.text, "where": where}
    else:
        effect = _("This blocks your own account: %s will answer you 403.") % (few_pages or _("the admin"))
    if few_pages:
        return effect
    if request.user.has_perm("ratelimits.delete_override"):
        return effect + " " + _("You keep the rate limit pages, but only until you are signed out.")
    return effect + " " + _("You will not be able to undo it here.")


def _allows_more(rates: Sequence[Rate], others: Sequence[Rate]) -> bool:
    return any(most_allowed(rates, other.seconds) > other.amount for other in others)


def _limit_changes(override: Override, pk: int, before: PretendCaller, after: PretendCaller) -> list[str]:
    """A raise under the one policy that was chosen is what its author expects. Any other change is named."""
    is_rate_for_all = override.action == RATE and not override.policy
    lowered = []
    others = []
    raised = {}
    for policy in _policies(override, after.rules):
        deciding = deciding_override(policy, after.overrides(policy))
        is_for_others = policy.spec.who == ANONYMOUS and after.who.user
        if is_for_others or not deciding or deciding.pk != pk:
            continue
        old = known_terms(policy, before)
        rates = rates_of(known_terms(policy, after).limits)
        usual = {policy.name: old.limits}
        # Whoever uses an address or a key may be in any tier, unless only its plan can give it one.
        has_only_plan = not (after.rules.group_tiers or policy.plans.keys().isdisjoint(after.who.idents))
        if old.basis == UNKNOWN or (old.basis == ORDINARY and not (after.who.user or has_only_plan)):
            label = _("%(policy)s (for tier %(tier)s)")
            usual |= {label % {"policy": policy.name, "tier": tier}: each for tier, each in policy.tiers.items()}
        for name, limits in usual.items():
            was = rates_of(limits)
            values = {"policy": name, "old": rates_in_words(was), "new": rates_in_words(rates)}
            lowers = _allows_more(was, rates)
            raises = _allows_more(rates, was)
            if raises:
                raised[policy] = rates
            if lowers and not raises:
                lowered.append(_("It lowers this caller's limit under %(policy)s from %(old)s to %(new)s.") % values)
            elif lowers or (override.action == RATE and dropped_rates(was, rates)):
                others.append(
                    _("It replaces all of this caller's limits under %(policy)s (%(old)s) with %(new)s.") % values
                )
            elif raises and is_rate_for_all:
                others.append(_("It raises this caller's limit under %(policy)s from %(old)s to %(new)s.") % values)
    effects = lowered + others
    if effects and is_rate_for_all:
        effects.insert(0, _("No policy is chosen, so this rate is for all policies. To change only one, choose it."))
    held = _("Policy %(policy)s covers these requests too, and still allows this caller only %(rates)s.")
    for policy, rates in raised.items():
        found = coverage(after.rules.matcher)
        for name, allowed in tighter_policies(found, policy, rates, after, is_signed_in=bool(after.who.user)):
            effects.append(held % {"policy": name, "rates": rates_in_words(allowed)})
    return effects
