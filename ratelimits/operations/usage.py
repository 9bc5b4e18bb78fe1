"""Looking a caller up, and resetting its budgets."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from ratelimits import lockout
from ratelimits.core.errors import InvalidValue
from ratelimits.core.policies import NAMED_PARTS
from ratelimits.engine.activity import Refused
from ratelimits.engine.charges import terms
from ratelimits.engine.limiter import get_limiter
from ratelimits.models import Override, Policy
from ratelimits.models.overrides import USER_KEY, name_subjects
from ratelimits.operations.activity import RefusedCaller, by_uid, describe, ident_names, kept_refusals, name_idents
from ratelimits.operations.budgets import BATCH, Gauge, find_keys, find_source, gauges_for, read_gauges
from ratelimits.operations.history import Difference, record_changes
from ratelimits.operations.identity import Identity, PretendCaller, current_rules, find_policy, identify
from ratelimits.rules.overrides import TIER
from ratelimits.rules.policies import LivePolicy
from ratelimits.stores.base import StoreError
from ratelimits.utils.tenants import user_key

MOST_KEYS = 2000
MOST_IN_USE, MOST_UNTOUCHED, MOST_REFUSALS, MOST_OVERRIDES = 200, 20, 10, 100
_MOST_RESET, _MOST_IN_HISTORY = 1_000_000, 20


@dataclass
class Usage:
    who: Identity
    tier: str  # And why.
    overrides: list[Override]
    lock: lockout.LockStatus | None
    gauges: list[Gauge]  # The emptiest first.
    left_out: int
    refusals: list[RefusedCaller]
    notes: list[str]
    outage: str


def tier_in_words(caller: PretendCaller) -> str:
    for each in caller.overrides():
        if each.action == TIER and each.policy is None:
            return _("%s, by an override") % caller.rules.tier_names.get(each.tier or 0)
    tier, why = caller.tier()
    if tier is None:
        return _("none")
    words = _("%(tier)s, by RATELIMITS['TIER']") if why == "TIER" else _("%(tier)s, by group %(group)s")
    return words % {"tier": tier, "group": why.removeprefix("group ")}


def unanswered_notes(caller: PretendCaller) -> list[str]:
    note = _("The site's function for %s needs a real request, so it is left out here.")
    return [note % name for name in sorted(caller.unanswered)]


def _refusals(caller: PretendCaller, with_users: bool) -> list[Refused]:
    """Those of the caller's budgets or requests. ``with_users`` adds those of an address's signed-in users."""
    policies = by_uid(caller.rules)
    return [
        each
        for each in kept_refusals(caller.rules)
        if caller.owns(policies.get(each.policy), each.idents)
        or caller.owns(None, f"user:{each.user_pk}" if each.user_pk else f"ip:{each.address}")
        or (with_users and caller.owns(None, f"ip:{each.address}"))
        or (caller.who.refusal and caller.who.refusal.record.id == each.id)
    ]


def look_up(text: str) -> Usage:
    rules = current_rules()
    who = identify(rules, text)
    caller = PretendCaller(rules, who)
    source = find_source(rules)
    records = [] if source.outage else _refusals(caller, with_users=not who.refusal)[:MOST_KEYS]
    pairs, note = find_keys(source, caller, rules.policies.values(), records, MOST_KEYS)
    gauges = [gauge for pair in pairs for gauge in gauges_for(caller, *pair)]
    read_gauges(source, gauges)
    in_use = sorted((gauge for gauge in gauges if gauge.used), key=lambda gauge: gauge.left / gauge.capacity)
    untouched = [gauge for gauge in gauges if not gauge.used and _is_expected(gauge, who, caller)]
    untouched.sort(key=lambda gauge: not gauge.why)
    shown = in_use[:MOST_IN_USE] + untouched[:MOST_UNTOUCHED]
    names = ident_names(ident for gauge in shown for ident in gauge.idents.split(","))
    for gauge in shown:
        gauge.name = name_idents(gauge.policy, gauge.idents, names)

    in_force = [each.pk for each in caller.overrides()][:MOST_OVERRIDES]
    overrides = list(Override.objects.filter(pk__in=in_force).select_related("policy", "tier"))
    name_subjects(overrides)
    return Usage(
        who,
        tier_in_words(caller),
        overrides,
        lockout.lock_status(who.user) if who.user and lockout.is_on() else None,
        shown,
        len(in_use) + len(untouched) - len(shown),
        describe(rules, records[:MOST_REFUSALS]),
        [*source.notes, *filter(None, [note]), *(unanswered_notes(caller) if who.user else ())],
        source.outage,
    )


def _is_expected(gauge: Gauge, who: Identity, caller: PretendCaller) -> bool:
    """Whether an untouched budget is one that this caller would use, and not a mere stand-in for a missing part."""
    parts = [part for part in gauge.policy.parts if part not in who.idents]
    return (
        not any(part.partition(":")[0] in (*NAMED_PARTS, "route") for part in parts)
        and (caller.is_among(gauge.policy.spec.who) or not (who.user or who.network))
        and bool(gauge.policy.parts)
    )


def reset(text: str, policy_name: str = "", user: Any = None, key: str | None = None) -> list[str]:
    """Clear the caller's own budgets or, under one policy, those that it shares too. Returns what to tell.

    With a ``key``, clear only that one of the budgets that `look_up` shows.
    """
    rules = current_rules()
    only = find_policy(rules, policy_name) if policy_name else None
    who = identify(rules, text)
    caller = PretendCaller(rules, who)
    source = find_source(rules)
    if source.outage:
        raise InvalidValue(_("Nothing was reset. %s") % source.outage)
    records = _refusals(caller, with_users=key is not None)
    pairs, note = find_keys(source, caller, [only] if only else rules.policies.values(), records, _MOST_RESET)
    gauges: dict[str, Gauge] = {}
    for policy, idents in pairs:
        held = terms(policy, caller.holding(idents.split(",")))
        # Those of other tiers too, since the caller may have been in one, or come to be.
        for limits in (held.limits, policy.limits, *policy.tiers.values()):
            for limit in limits:
                gauges.setdefault(limit.key(idents), Gauge(policy, idents, limit, held))
    if key is not None:
        if key not in gauges:
            raise InvalidValue(_("Nothing was reset. That budget is not one of those in use by %s.") % who)
        gauges, note = {key: gauges[key]}, ""
    read_gauges(source, list(gauges.values()))
    refused_by = who.refusal and (who.refusal.policy, who.refusal.record.idents)
    cleared, shared = [], set()
    for gauge in (each for each in gauges.values() if each.used):
        if key or only or (gauge.policy, gauge.idents) == refused_by or caller.owns(gauge.policy, gauge.idents):
            cleared.append(gauge)
        else:
            shared.add(gauge.policy.name)
    entries = [(gauge.key, gauge.limit.order) for gauge in cleared]
    for start in range(0, len(entries), BATCH):
        if not get_limiter(rules).clear(entries[start : start + BATCH]):
            raise StoreError(_("It failed during the reset. Try again."))

    _record_reset(who, cleared, user)
    done = ngettext("Reset %(count)d budget of %(who)s.", "Reset %(count)d budgets of %(who)s.", len(cleared))
    told = [done % {"count": len(cleared), "who": who}, *source.notes, *filter(None, [note])]
    if shared:
        left = _("Budgets shared with others were left, under: %s. Name a policy to reset it.")
        told.append(left % ", ".join(sorted(shared)))
    return told


def _record_reset(who: Identity, cleared: list[Gauge], user: Any) -> None:
    """One entry for each policy, which names its budgets. The history keeps a user by primary key."""
    asked = str(who)
    if who.user:
        asked = asked.replace(f"user:{who.user.get_username()}", USER_KEY + user_key(who.user.pk))
    by_policy: defaultdict[LivePolicy, list[str]] = defaultdict(list)
    for gauge in cleared:
        names = {ident: ident.replace("user:", USER_KEY, 1) for ident in gauge.idents.split(",")}
        name = name_idents(gauge.policy, gauge.idents, names)
        for kind, ident in () if who.refusal else who.idents.items():  # As it was typed, in place of its fingerprint.
            name = name.replace(f"{kind}:{ident}", asked)
        by_policy[gauge.policy].append(
            f"budget of {name} ({gauge.limit.rate})" + ("" if asked in name else f" for {asked}")
        )
    changes = []
    for policy, lines in by_policy.items():
        if more := lines[_MOST_IN_HISTORY:]:
            lines[_MOST_IN_HISTORY:] = [f"{len(more)} more budgets for {asked}"]
        change = dict.fromkeys(lines, "in use"), dict.fromkeys(lines, "reset")
        changes.append((policy.pk, Difference(Policy, policy.name, *change)))
    record_changes(user, changes)
