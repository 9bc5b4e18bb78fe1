"""Looking a caller up, and making its budgets whole."""

from dataclasses import dataclass
from typing import Any

from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from ratelimits import lockout
from ratelimits.core.errors import InvalidValue
from ratelimits.core.policies import NAMED_PARTS
from ratelimits.limiter import clear, terms
from ratelimits.models import Override, Policy
from ratelimits.models.overrides import USER_KEY, name_subjects
from ratelimits.operations.activity import RefusedCaller, describe, kept_refusals, mark_names, name_marks
from ratelimits.operations.budgets import BATCH, Gauge, find_keys, find_source, gauges_for, is_own, read_gauges
from ratelimits.operations.history import Difference, record_changes
from ratelimits.operations.identity import Identity, PretendCaller, current_snapshot, find_policy, identify
from ratelimits.snapshot.overrides import TIER
from ratelimits.snapshot.policies import LivePolicy
from ratelimits.stores.base import StoreError
from ratelimits.waiting import finish

MOST_KEYS = 2000
MOST_IN_USE, MOST_UNTOUCHED, MOST_REFUSALS, MOST_OVERRIDES = 200, 20, 10, 100
_MOST_RESET = 1_000_000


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
            return _("%s, by an override") % caller.snapshot.tier_names.get(each.tier or 0)
    tier, why = caller.plan_tier()
    if tier is None:
        return _("none")
    return _("%(tier)s, by %(why)s") % {"tier": tier, "why": "RATELIMITS['TIER']" if why == "TIER" else why}


def unanswered_notes(caller: PretendCaller) -> list[str]:
    note = _("The site's function for %s needs a real request, so it is left out here.")
    return [note % name for name in sorted(caller.unanswered)]


def look_up(text: str) -> Usage:
    snapshot = current_snapshot()
    who = identify(snapshot, text)
    caller = PretendCaller(snapshot, who)
    source = find_source()
    pairs, note = find_keys(source.store, who, caller, snapshot.policies.values(), MOST_KEYS)
    records = [
        each
        for each in (() if source.outage else kept_refusals(snapshot))
        if is_own(who, caller, f"{each.marks},user:{each.user_pk},ip:{each.address}")
    ]
    refusals = describe(snapshot, records[:MOST_REFUSALS])
    # A refusal also tells of budgets that no search finds, such as that of a key which only a request gives.
    pairs += [(each.policy, each.record.marks) for each in refusals if each.policy and each.record.status == 429]

    gauges = [gauge for pair in dict.fromkeys(pairs) for gauge in gauges_for(caller, *pair)]
    read_gauges(source.store, gauges)
    in_use = sorted((gauge for gauge in gauges if gauge.used), key=lambda gauge: gauge.left / gauge.capacity)
    untouched = [gauge for gauge in gauges if not gauge.used and _is_expected(gauge, who, caller)]
    untouched.sort(key=lambda gauge: not gauge.why)
    shown = in_use[:MOST_IN_USE] + untouched[:MOST_UNTOUCHED]
    names = mark_names(mark for gauge in shown for mark in gauge.marks.split(","))
    for gauge in shown:
        gauge.name = name_marks(gauge.policy, gauge.marks, names)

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
        refusals,
        [*source.notes, *filter(None, [note]), *(unanswered_notes(caller) if who.user else ())],
        source.outage,
    )


def _is_expected(gauge: Gauge, who: Identity, caller: PretendCaller) -> bool:
    """Whether an untouched budget is one that this caller would use, and not a mere stand-in for a missing part."""
    parts = [part for part in gauge.policy.parts if part not in who.marks]
    return (
        not any(part.partition(":")[0] in (*NAMED_PARTS, "route") for part in parts)
        and (caller.is_among(gauge.policy.spec.who) or not (who.user or who.network))
        and bool(gauge.policy.parts)
    )


def reset(text: str, policy_name: str = "", user: Any = None) -> list[str]:
    """Clear the caller's own budgets or, under one policy, those that it shares too. Returns what to tell."""
    snapshot = current_snapshot()
    only = find_policy(snapshot, policy_name) if policy_name else None
    who = identify(snapshot, text)
    caller = PretendCaller(snapshot, who)
    source = find_source()
    if source.outage:
        raise InvalidValue(_("Nothing was reset. %s") % source.outage)
    pairs, note = find_keys(source.store, who, caller, [only] if only else snapshot.policies.values(), _MOST_RESET)
    if only:
        refused = [each for each in kept_refusals(snapshot) if each.policy == only.uid and each.status == 429]
        pairs += [(only, r.marks) for r in refused if is_own(who, caller, f"user:{r.user_pk},ip:{r.address}")]
    elif who.refusal and who.refusal.policy:
        pairs.append((who.refusal.policy, who.refusal.record.marks))

    gauges: dict[str, Gauge] = {}
    for policy, marks in pairs:
        held = terms(policy, caller.holding(marks.split(",")))
        # Those of other tiers too, since the caller may have been in one, or come to be.
        for limits in (held.limits, policy.limits, *policy.tiers.values()):
            for limit in limits:
                gauges.setdefault(limit.key(marks), Gauge(policy, marks, limit, held))
    read_gauges(source.store, list(gauges.values()))
    named = who.refusal and who.refusal.record.marks
    used = [gauge for gauge in gauges.values() if gauge.used]
    cleared = [gauge for gauge in used if only or gauge.marks == named or is_own(who, caller, gauge.marks)]
    entries = [(gauge.limit.key(gauge.marks), gauge.limit.order) for gauge in cleared]
    for start in range(0, len(entries), BATCH):
        if not finish(clear(entries[start : start + BATCH], False)):
            raise StoreError(_("It failed during the reset. Try again."))

    policies = list(dict.fromkeys(gauge.policy for gauge in cleared))
    _record_reset(who, policies, user)
    done = ngettext("Reset %(count)d budget of %(who)s.", "Reset %(count)d budgets of %(who)s.", len(cleared))
    told = [done % {"count": len(cleared), "who": who}, *source.notes, *filter(None, [note])]
    if shared := sorted({gauge.policy.name for gauge in used if not only} - {policy.name for policy in policies}):
        told.append(
            _("Budgets shared with others were left, under: %s. Name a policy to reset it.") % ", ".join(shared)
        )
    return told


def _record_reset(who: Identity, policies: list[LivePolicy], user: Any) -> None:
    keys = {f"user:{who.user.get_username()}": f"{USER_KEY}{who.user.pk}"} if who.user else {}
    what = "budget of " + " ".join(keys.get(each, each) for each in dict.fromkeys(who.subjects))
    change = {what: "in use"}, {what: "reset"}
    record_changes(user, [(policy.pk, Difference(Policy, policy.name, *change)) for policy in policies])
