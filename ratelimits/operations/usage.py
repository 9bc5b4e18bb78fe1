"""Looking a caller up, and resetting its budgets."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy, ngettext

from ratelimits.callers.caller import UNKNOWN, Caller
from ratelimits.callers.plans import UNKNOWN_PLAN
from ratelimits.core.errors import InvalidValue
from ratelimits.core.policies import NAMED_PARTS, PLAIN_PARTS, parse_text
from ratelimits.core.routes import METHODS
from ratelimits.core.subjects import MAX_SUBJECT_LENGTH, Subject
from ratelimits.engine.activity import Refused, names_a_secret, readable_values, values_in
from ratelimits.engine.charges import terms
from ratelimits.engine.limiter import get_limiter
from ratelimits.lockout.accounts import name_accounts, name_fields
from ratelimits.lockout.service import LockStatus, failing_counters, is_on, user_accounts
from ratelimits.models import Override, Policy
from ratelimits.models.overrides import USER_KEY, name_subjects
from ratelimits.operations.activity import by_uid, kept_refusals, subjects_of, user_names
from ratelimits.operations.budgets import BATCH, Gauge, find_keys, find_source, gauges_for, read_gauges
from ratelimits.operations.history import Difference, record_changes
from ratelimits.operations.identity import (
    Identity,
    PretendCaller,
    current_rules,
    find_policy,
    identify,
    personal_idents,
    subject_in,
    without_secret,
)
from ratelimits.rules.loading import RuleSet
from ratelimits.rules.overrides import BLOCK, TIER
from ratelimits.rules.policies import LivePolicy
from ratelimits.stores.base import StoreError
from ratelimits.utils.tenants import user_key
from ratelimits.utils.urlconf import all_endpoints

MOST_KEYS = 2000
_MOST_RESET, _MOST_IN_HISTORY = 1_000_000, 20
_names_a_user = re.compile("user|login|mail|account|identifier", re.IGNORECASE).search
# By how a sign-in counter's account begins.
SIGN_IN_KINDS = {
    "user": gettext_lazy("Password"),
    "name": gettext_lazy("Password, for an unknown name"),
    "browser": gettext_lazy("Password, in a known browser"),
    "check": gettext_lazy("One-time code"),
}


@dataclass
class Usage:
    who: Identity
    subjects: list[str]  # As readable as they can be made.
    tier: str  # And why.
    obstacles: list[str]  # What would refuse the caller now.
    overrides: list[Override]
    sign_ins: list[tuple[Any, LockStatus]] | None  # Each kind that has failures. None where there can be no lock.
    gauges: list[Gauge]  # The emptiest first.
    to_reset: list[Gauge]  # Those that `reset` would clear.
    refusals: list[Refused]
    notes: list[str]
    outage: str


def tier_in_words(caller: Caller) -> str:
    for each in caller.overrides():
        if each.action == TIER and each.policy is None:
            return _("%s, by an override") % caller.rules.tier_names.get(each.tier or 0)
    plans = {name: caller.plan(name, ident) for name in caller.rules.conf.plans if (ident := caller.ident(name))}
    words = _("%(tier)s, by the plan, in policies counted per %(key)s")
    if planned := [words % {"tier": plan.tier, "key": name} for name, plan in plans.items() if plan.tier]:
        return "; ".join(planned)
    for name, plan in plans.items():
        if plan is UNKNOWN_PLAN:
            return _("unknown: RATELIMITS['PLANS'] needs the value of %s, or its function has failed") % name
    tier, why = caller.tier()
    if why == UNKNOWN:
        return _("unknown: only the site's TIER or key function can tell, from a real request")
    if tier is None:
        return _("none")
    words = _("%(tier)s, by RATELIMITS['TIER']") if why == "TIER" else _("%(tier)s, by group %(group)s")
    return words % {"tier": tier, "group": why.removeprefix("group ")}


def reach_in_words(subject: str) -> str:
    """Whom an override for this subject applies to."""
    kind, _colon, value = subject.partition(":")
    words = {
        "user": _("This applies to the user %(value)s only, from any address."),
        "api_key": _("This applies to every request that is made with this API key."),
        "ip": _("This applies to everyone who connects from %(value)s, whether or not they are signed in."),
    }.get(kind, _("This applies to everyone whose %(kind)s is %(value)s."))
    return words % {"kind": kind, "value": value}


def _find_caller(rules: RuleSet, text: str) -> tuple[PretendCaller, InvalidValue | None]:
    """A name that is no user's may still have budgets or a lock. Then the error comes too, for if it has neither."""
    unknown = None
    try:
        who = identify(rules, text)
        names = [str(getattr(who.user, field.name) or "") for field in name_fields()] if who.user else []
    except InvalidValue as error:
        if ":" in text or not text.strip():
            raise
        who, unknown, names = Identity(), error, [parse_text(text, MAX_SUBJECT_LENGTH)]
    # A budget per body:email is that person's, although the requests that spend it are anonymous.
    parts = {part for policy in rules.policies.values() for part in policy.parts if part not in PLAIN_PARTS}
    for part, name in product(sorted(parts), filter(None, names)):
        if "@" in name or (":" in part and _names_a_user(part)):
            (supplied := Caller(rules)).supply(part, name)
            [(ident, _part, who.values[ident])] = supplied.values
            who.fields[ident] = part
    who.own.update(who.fields)
    return PretendCaller(rules, who), unknown


def _refusals(caller: PretendCaller, *, with_users: bool) -> list[Refused]:
    """Those of the caller's budgets or requests. ``with_users`` adds those of an address's signed-in users."""
    policies, asked = by_uid(caller.rules), [caller.who.refusal.record] if caller.who.refusal else []
    return asked + [
        each
        for each in kept_refusals(caller.rules)
        if not (asked and each.id == asked[0].id)
        and (
            caller.owns(policies.get(each.policy), each.idents)
            or caller.owns(None, f"user:{each.user_pk}" if each.user_pk else f"ip:{each.address}")
            or (with_users and caller.owns(None, f"ip:{each.address}"))
        )
    ]


def _readable(caller: PretendCaller, records: list[Refused], gauges: list[Gauge]) -> dict[str, str]:
    """By fingerprint, the values that are known and are no secret."""
    values = values_in(records) | dict(readable_values(caller))
    if any("route" in gauge.policy.parts for gauge in gauges):
        routes = (f"{method} {endpoint.path}" for endpoint, method in product(all_endpoints(), METHODS))
        values |= {Subject("route", route).ident(caller.rules.salt): route for route in routes}
    return values


def look_up(text: str) -> Usage:
    rules = current_rules()
    caller, unknown = _find_caller(rules, text)
    who, source = caller.who, find_source(rules)
    records = [] if source.outage else _refusals(caller, with_users=not who.refusal)
    pairs, note = find_keys(source, caller, rules.policies.values(), records[:MOST_KEYS], MOST_KEYS)
    gauges = [gauge for pair in pairs if not unknown or caller.owns(*pair) for gauge in gauges_for(caller, *pair)]
    read_gauges(source, gauges)
    gauges = [gauge for gauge in gauges if gauge.used or _is_expected(caller, gauge)]
    gauges.sort(key=lambda gauge: (gauge.left / gauge.capacity, not gauge.why))
    accounts = user_accounts(who.user) if who.user else name_accounts(text.strip()) if unknown else []
    sign_ins = [(SIGN_IN_KINDS[name.partition(":")[0]], each) for name, each in failing_counters(accounts).items()]
    if unknown and not (gauges or sign_ins or records):
        raise unknown

    names = user_names(ident for gauge in gauges for ident in gauge.idents.split(","))
    names |= _readable(caller, records, gauges) | who.values
    for gauge in gauges:
        gauge.subjects, gauge.shared = subjects_of(gauge.policy, gauge.idents, names), _is_shared(caller, gauge)
    for record in records:
        record.values |= who.values
    in_force = Override.objects.filter(pk__in=[each.pk for each in caller.overrides()])
    name_subjects(overrides := list(in_force.select_related("policy", "tier")))
    notes = [
        *source.notes,
        note,
        str(unknown or ""),
    ]
    unanswered = _("The site's function for %s needs a real request, so what depends on it may be missing here.")
    notes += [unanswered % name for name in sorted(caller.unanswered) if who.user]
    if not who.network:
        notes.append(_("Limits and blocks on an IP address are not shown here. Look up the address or a request ID."))
    return Usage(
        who,
        _shown(who, text),
        tier_in_words(caller),
        list(_obstacles(caller, sign_ins, gauges)),
        overrides,
        sign_ins if sign_ins or (who.user and is_on()) else None,
        gauges,
        [gauge for gauge in gauges if gauge.used and _is_reset_with(caller, gauge)],
        records,
        list(filter(None, notes)),
        source.outage,
    )


def subject_for_url(pasted: str) -> str:
    """The subject in a pasted text, with no secret in it. A text that names nobody may be one, so it is an error."""
    rules, subject = current_rules(), without_secret(subject_in(pasted), with_user=True)
    try:
        who = identify(rules, subject)
    except InvalidValue:
        look_up(subject)  # It raises too, unless this name, which is no user's, has budgets or a lock.
        return subject
    for part, ident in who.idents.items():
        value = who.values.get(ident, "")
        is_name = "@" in value or part in ("route", *rules.conf.plans)
        if value and not is_name and (names_a_secret(part) or Subject(part, value).may_be_secret):
            return f"{part}:{ident}"
    return subject


def _is_shared(caller: PretendCaller, gauge: Gauge) -> bool:
    """Whether others spend it too, as all the members of a team do."""
    who = caller.who
    return not personal_idents(gauge.policy, gauge.idents) and not any(
        each in who.fields or "@" in who.values.get(each, "") or (each.startswith("ip:") and not who.user)
        for each in gauge.idents.split(",")
    )


def _is_reset_with(caller: PretendCaller, gauge: Gauge) -> bool:
    """Whether resetting the caller clears it: it is their own, or the one that refused the request."""
    refusal = caller.who.refusal
    refused = refusal is not None and (gauge.policy, gauge.idents) == (refusal.policy, refusal.record.idents)
    return refused or caller.owns(gauge.policy, gauge.idents)


def _shown(who: Identity, text: str) -> list[str]:
    """The subjects, with what the operator typed in place of its fingerprint."""
    split = [subject.rpartition(":") for subject in who.all_subjects]
    return [f"{part}:{who.values.get(value, value)}" for part, _colon, value in split] or [text.strip()]


def _obstacles(caller: PretendCaller, sign_ins: list[tuple[Any, LockStatus]], gauges: list[Gauge]) -> Iterator[str]:
    refusal = caller.who.refusal
    if refusal and refusal.record.status == 423 and not refusal.record.user_pk:
        yield _("The name that was typed to sign in matches no account. Ask the customer to check it.")
    if any(status.locked for _kind, status in sign_ins):
        yield _("Signing in is locked after too many failed attempts.")
    if any(each.action == BLOCK and each.policy is None for each in caller.overrides()):
        yield _("Blocked from the whole site.")
    elif blocked := [p.name for p in caller.rules.policies.values() if p.enforced and terms(p, caller).basis == BLOCK]:
        words = ngettext("Blocked under the policy %s.", "Blocked under the policies %s.", len(blocked))
        yield words % ", ".join(blocked)
    empty = [gauge for gauge in gauges if gauge.policy.enforced and not gauge.left]
    for name in dict.fromkeys(gauge.policy.name for gauge in empty if gauge.banned_until):
        yield _("Banned by the policy %s. Resetting its budget ends the ban.") % name
    if spent := dict.fromkeys(gauge.policy.name for gauge in empty if not gauge.banned_until):
        words = ngettext("Has reached a limit of the policy %s.", "Has reached limits of the policies %s.", len(spent))
        yield words % ", ".join(spent)
    policy = refusal.policy if refusal and refusal.record.status == 429 and not refusal.record.shadow else None
    if policy and policy.spec.cost and policy.name not in spent and any(g.used for g in gauges if g.policy is policy):
        yield _("The policy %s counts requests by size, and refuses one that needs more than is left.") % policy.name


def _is_expected(caller: PretendCaller, gauge: Gauge) -> bool:
    """Whether an untouched budget is one that this caller would use, and not a mere stand-in for a missing part."""
    who = caller.who
    parts = [part for part in gauge.policy.parts if part not in who.idents]
    return (
        not any(part.partition(":")[0] in (*NAMED_PARTS, "route") for part in parts)
        and (caller.is_among(gauge.policy.spec.who) or not (who.user or who.network))
        and bool(gauge.policy.parts)
        and who.fields.keys().isdisjoint(gauge.idents.split(","))
    )


def reset(text: str, policy_name: str = "", user: Any = None, key: str | None = None) -> list[str]:
    """Clear the caller's own budgets or, under one policy, those that it shares too. Returns what to tell.

    With a ``key``, clear only that one of the budgets that `look_up` shows. A budget's ban ends with it.
    """
    rules = current_rules()
    only = find_policy(rules, policy_name) if policy_name else None
    caller, unknown = _find_caller(rules, text)
    who, source = caller.who, find_source(rules)
    if source.outage:
        raise InvalidValue(_("Nothing was reset. %s") % source.outage)
    records, shown = _refusals(caller, with_users=key is not None), " ".join(_shown(who, text))
    pairs, note = find_keys(source, caller, [only] if only else rules.policies.values(), records, _MOST_RESET)
    gauges: dict[str, Gauge] = {}
    for policy, idents in (pair for pair in pairs if not unknown or caller.owns(*pair)):
        held = terms(policy, caller.holding(idents.split(",")))
        # Those of other tiers too, since the caller may have been in one, or come to be.
        for limits in (held.limits, policy.limits, *policy.tiers.values()):
            for limit in limits:
                gauges.setdefault(limit.key(idents), Gauge(policy, idents, limit, held))
    if key is not None:
        if key not in gauges:
            raise InvalidValue(_("Nothing was reset. That budget is not one of those in use by %s.") % shown)
        # Another limit that stayed spent would bring a ban straight back.
        ban, note = gauges[key].policy.ban(gauges[key].idents), ""
        gauges = {name: g for name, g in gauges.items() if name == key or (ban and g.policy.ban(g.idents) == ban)}
    read_gauges(source, list(gauges.values()))
    cleared, shared = [], set()
    for gauge in (each for each in gauges.values() if each.used):
        if key or only or _is_reset_with(caller, gauge):
            cleared.append(gauge)
        else:
            shared.add(gauge.policy.name)
    if unknown and not cleared:
        raise unknown
    entries = [(gauge.key, gauge.limit.order) for gauge in cleared]
    entries += dict.fromkeys(filter(None, (gauge.policy.ban(gauge.idents) for gauge in cleared)))
    for start in range(0, len(entries), BATCH):
        if not get_limiter(rules).clear(entries[start : start + BATCH]):
            raise StoreError(_("It failed during the reset. Try again."))

    _record_reset(who, cleared, _readable(caller, records, cleared), user)
    done = ngettext("Reset %(count)d budget of %(who)s.", "Reset %(count)d budgets of %(who)s.", len(cleared))
    told = [done % {"count": len(cleared), "who": shown}, *source.notes, *filter(None, [note])]
    if shared:
        left = _("Budgets that are shared with others were not reset, under: %s. Reset each by its row or its policy.")
        told.append(left % ", ".join(sorted(shared)))
    return told


def _record_reset(who: Identity, cleared: list[Gauge], values: dict[str, str], user: Any) -> None:
    """One entry for each policy, which names its budgets. The history keeps a user by primary key."""
    asked = str(who)
    if who.user:
        asked = asked.replace(f"user:{who.user.get_username()}", USER_KEY + user_key(who.user.pk))
    by_policy: defaultdict[LivePolicy, list[str]] = defaultdict(list)
    for gauge in cleared:
        names = {ident: values.get(ident, ident.replace("user:", USER_KEY, 1)) for ident in gauge.idents.split(",")}
        name = " ".join(subjects_of(gauge.policy, gauge.idents, names)) or "everyone"
        for kind, ident in () if who.refusal else who.idents.items():  # As it was typed, in place of its fingerprint.
            name = name.replace(f"{kind}:{ident}", asked)
        what = f"{'ban and ' if gauge.banned_until else ''}budget of {name} ({gauge.limit.rate})"
        by_policy[gauge.policy].append(what + ("" if asked in name else f" for {asked}"))
    changes = []
    for policy, lines in by_policy.items():
        if more := lines[_MOST_IN_HISTORY:]:
            lines[_MOST_IN_HISTORY:] = [f"{len(more)} more budgets for {asked}"]
        change = dict.fromkeys(lines, "in use"), dict.fromkeys(lines, "reset")
        changes.append((policy.pk, Difference(Policy, policy.name, *change)))
    record_changes(user, changes)
