"""Looking a caller up, and resetting its budgets."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from itertools import chain, product
from typing import Any

from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy, ngettext

from ratelimits.callers.caller import UNKNOWN, Caller
from ratelimits.callers.plans import NO_PLAN, UNKNOWN_PLAN
from ratelimits.callers.readable import names_a_secret, readable_values
from ratelimits.core.errors import InvalidValue
from ratelimits.core.policies import OFF, PLAIN_PARTS, parse_text
from ratelimits.core.routes import METHODS
from ratelimits.core.subjects import MAX_SUBJECT_LENGTH, Subject
from ratelimits.engine.activity_documents import Refused, values_in
from ratelimits.engine.evaluator import evaluate, site_wide_block, terms
from ratelimits.engine.limiter import get_limiter
from ratelimits.lockout.accounts import name_accounts, name_fields
from ratelimits.lockout.service import failing_counters, is_on, user_accounts
from ratelimits.models import Override, Policy, UsageRecord
from ratelimits.models.overrides import name_subjects, user_subject
from ratelimits.operations.activity import by_uid, kept_refusals, stored_name
from ratelimits.operations.budgets import Gauge, Pairs, Stores, name_gauges
from ratelimits.operations.history import Difference, record_changes
from ratelimits.operations.identity import (
    UNKNOWN_ADDRESS,
    Identity,
    PretendCaller,
    current_rules,
    find_policy,
    identify,
    personal_idents,
    subject_in,
    without_secret,
)
from ratelimits.operations.unlocking import other_spellings
from ratelimits.rules.overrides import BLOCK, TIER
from ratelimits.rules.policies import ORDINARY, LivePolicy, Terms
from ratelimits.stores.base import BATCH_SIZE, StoreError
from ratelimits.utils.aio import run_sync
from ratelimits.utils.batches import batched
from ratelimits.utils.tenants import tenant_suffix
from ratelimits.utils.urlconf import all_endpoints

_MOST_KEYS = 2000
_MOST_RESET = 1_000_000
_MOST_IN_HISTORY = 20
_names_a_user = re.compile("user|login|mail|account|identifier", re.IGNORECASE).search
# By how a sign-in counter's account begins.
SIGN_IN_KINDS: dict[str, Any] = {
    "user": gettext_lazy("Password"),
    "name": gettext_lazy("Password, for an unknown name"),
    "browser": gettext_lazy("Password, in a known browser"),
    "check": gettext_lazy("One-time code"),
}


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


class _Search:
    """Finds the caller whom a text names, and that caller's budgets."""

    def __init__(self, text: str) -> None:
        self.rules = rules = current_rules()
        self.unknown = None  # A name that is no user's may still have budgets or a lock. If not, this is the error.
        try:
            who = identify(rules, text)
            names = [str(getattr(who.user, field.name) or "") for field in name_fields()] if who.user else []
        except InvalidValue as error:
            if ":" in text or not text.strip():
                raise
            who = Identity()
            self.unknown = error
            names = [parse_text(text, MAX_SUBJECT_LENGTH)]
        # A budget per body:email is that person's, although the requests that spend it are anonymous.
        parts = {part for policy in rules.policies.values() for part in policy.parts if part not in PLAIN_PARTS}
        for part, name in product(sorted(parts), filter(None, names)):
            if "@" in name or (":" in part and _names_a_user(part)):
                supplied = Caller(rules)
                supplied.supply(part, name)
                [(ident, _part, who.values[ident])] = supplied.values
                who.fields[ident] = part
        who.own.update(who.fields)
        self.who = who
        self.caller = PretendCaller(rules, who)
        self.stores = Stores(rules)
        self.notes = [*self.stores.notes]
        # An address tells nothing of who sends from it, and neither does a refusal that came before authentication.
        policy = who.refusal and who.refusal.policy
        is_identified = who.user or (policy and policy.needs_identity)
        self.unseen = []
        if (who.network or who.refusal) and not is_identified:
            self.unseen.append(
                _(
                    "An address, or a refusal before authentication, does not tell who is calling. A user's or an API "
                    "key's budgets and blocks are not shown or reset here, and may still refuse the caller. "
                    "Look up the user or the key too."
                )
            )
        # With what the operator typed in place of its fingerprint.
        split = [subject.rpartition(":") for subject in who.all_subjects]
        self.subjects = [f"{part}:{who.values.get(value, value)}" for part, _colon, value in split] or [text.strip()]

    def find_refusals(self, *, with_users: bool) -> list[Refused]:
        """Those of the caller's budgets or requests. ``with_users`` adds those of an address's signed-in users."""
        policies = by_uid(self.rules)
        owns = self.caller.owns
        found = {self.who.refusal.record.id: self.who.refusal.record} if self.who.refusal else {}
        for each in kept_refusals(self.rules):
            is_own = owns(policies.get(each.policy), each.idents) or owns(None, f"user:{each.user_pk}")
            counts_by_address = with_users or not each.user_pk
            if is_own or (counts_by_address and owns(None, f"ip:{each.address}")):
                found.setdefault(each.id, each)
        return list(found.values())

    def find_budgets(self, refusals: list[Refused], most: int, only: LivePolicy | None = None) -> Pairs:
        """Those that the caller owns or shares."""
        caller = self.caller
        policies = by_uid(self.rules, only)
        pairs = []
        for policy in policies.values() if not self.who.is_range else ():
            idents = caller.key(policy) or ""
            applying, _skipped = evaluate(caller, [policy], set())
            if (applying and UNKNOWN_ADDRESS not in idents) or caller.owns(policy, idents):
                pairs.append((policy, idents))
            guesses = [ident for ident, part in self.who.fields.items() if policy.parts == (part,)]
            # A plan function is asked only about a value that its key function has given.
            pairs += [(policy, ident) for ident in guesses if not policy.plans or self._is_used(policy, ident)]
        keys, note = self.stores.search(self._search_texts(policies.values()), most)
        if note:
            self.notes.append(note)
        pairs += [(policies[uid], key) for uid, key in keys if uid in policies and caller.owns(policies[uid], key)]
        # A refusal also tells of budgets that no search finds, such as that of a key which only a request gives.
        for each in refusals:
            found = policies.get(each.policy) if each.status == 429 else None
            if found and (caller.owns(found, each.idents) or not personal_idents(found, each.idents)):
                pairs.append((found, each.idents))
        return [pair for pair in dict.fromkeys(pairs) if not self.unknown or caller.owns(*pair)]

    def _is_used(self, policy: LivePolicy, idents: str) -> bool:
        limits = {limit.key(idents): limit for limit in chain(policy.limits, *policy.tiers.values())}
        gauges = [Gauge(policy, idents, limit, Terms(ORDINARY)) for limit in limits.values()]
        self.stores.read(gauges)
        return any(gauge.used for gauge in gauges)

    def _search_texts(self, policies: Collection[LivePolicy]) -> list[str]:
        """What the keys hold that cannot be worked out from the caller. Each search is slow."""
        if self.who.is_range:
            start, _slash, bits = self.who.network.partition("/")
            prefix = start.split(":")[: int(bits) >= 16] if ":" in start else start.split(".")[: int(bits) // 8]
            return [f"ip:{'.'.join(prefix)}"]
        combined = {part for policy in policies if len(policy.parts) > 1 for part in policy.parts}
        needless = {ident for ident, part in self.who.fields.items() if part not in combined}
        has_other_keys = self.caller.token_idents and any("api_key" in policy.parts for policy in policies)
        own = self.caller.own - needless if combined or has_other_keys else ()
        # With what follows it, so that ip:10.0.0.1 does not find ip:10.0.0.12.
        return [ident + end for ident in own for end in ([""] if ident.startswith("#") else [",", "}"])]

    def readable(self, refusals: list[Refused], gauges: list[Gauge]) -> dict[str, str]:
        """By fingerprint, the values that are known and are no secret."""
        values = values_in(refusals) | dict(readable_values(self.caller))
        if any("route" in gauge.policy.parts for gauge in gauges):
            routes = (f"{method} {endpoint.path}" for endpoint, method in product(all_endpoints(), METHODS))
            values |= {Subject("route", route).ident(self.rules.salt): route for route in routes}
        return values

    def resets(self, gauge: Gauge) -> bool:
        """Whether resetting the caller clears it: it is their own, or the one that refused the request."""
        refusal = self.who.refusal
        refused = refusal is not None and (gauge.policy, gauge.idents) == (refusal.policy, refusal.record.idents)
        return refused or self.caller.owns(gauge.policy, gauge.idents)


class Usage(_Search):
    """All that holds a caller back. Looking spends nothing."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        who = self.who
        caller = self.caller
        self.refusals = [] if self.stores.outage else self.find_refusals(with_users=not who.refusal)
        self.gauges = self._read_gauges()
        accounts = user_accounts(who.user) if who.user else name_accounts(text.strip()) if self.unknown else []
        counters = failing_counters(accounts)
        self.sign_ins = [(SIGN_IN_KINDS[name.partition(":")[0]], status) for name, status in counters.items()]
        self.is_locked = any(status.locked for status in counters.values())
        spellings = other_spellings(who.user, text) if who.user else {}
        self.misspelt = {spellings[name]: status for name, status in failing_counters(list(spellings)).items()}
        self.sign_ins += [(_("Password, for the spelling %s") % name, status) for name, status in self.misspelt.items()]
        if self.unknown and not (self.gauges or self.sign_ins or self.refusals):
            raise self.unknown

        name_gauges(self.gauges, self.readable(self.refusals, self.gauges) | who.values)
        for record in self.refusals:
            record.values |= who.values
        self.to_reset = [gauge for gauge in self.gauges if gauge.used and self.resets(gauge)]
        self.tier = tier_in_words(caller)
        self.can_be_locked = who.user and is_on()
        grants = [self.rules.overrides.grants(gauge.policy.pk, gauge.idents) for gauge in self.gauges]
        in_force = Override.objects.filter(pk__in=[each.pk for each in chain(caller.overrides(), *grants)])
        self.overrides = list(in_force.select_related("policy", "tier"))
        name_subjects(self.overrides)
        self.obstacles = list(self._obstacles())
        if who.refusal:
            self.obstacles += self.unseen
        else:
            self.notes += self.unseen
        self.is_stranger = self._is_stranger()
        self.similar = self._similar_subjects() if self.is_stranger else []
        if self.is_stranger and (self.similar or not self._has_plan()):
            self.gauges = []

        if self.unknown:
            self.notes.append(str(self.unknown))
        unanswered = _("The site's function for %s needs a real request, so what depends on it may be missing here.")
        self.notes += [unanswered % name for name in sorted(caller.unanswered) if who.user]
        if not who.network:
            note = _("Limits and blocks on an IP address are not shown here. Look up the address or a request ID.")
            self.notes.append(note)

    def _is_stranger(self) -> bool:
        """Whether the subject is a key's value that has left no trace. Any typo would have a full budget."""
        who = self.who
        is_key = bool(who.idents) and who.idents.keys() <= self.rules.conf.keys.keys()
        has_trace = self.refusals or self.overrides or any(gauge.used for gauge in self.gauges)
        if not is_key or has_trace or self.stores.outage:
            return False
        return not UsageRecord.objects.filter(idents__in=who.own).exists()

    def _has_plan(self) -> bool:
        idents = self.who.idents
        return any(self.caller.plan(name, idents[name]) != NO_PLAN for name in idents.keys() & self.rules.conf.plans)

    def _similar_subjects(self) -> list[str]:
        """Known ones that differ from the subject only in case."""
        typed = self.subjects[0]
        records = UsageRecord.objects.filter(customer__iexact=typed + tenant_suffix()).order_by()
        if recorded := list(records.values_list("customer", flat=True)[:1]):
            return [recorded[0].removesuffix(tenant_suffix())]
        return [typed.lower()] if typed != typed.lower() and not Usage(typed.lower()).is_stranger else []

    def _read_gauges(self) -> list[Gauge]:
        """The emptiest first."""
        gauges = []
        for policy, idents in self.find_budgets(self.refusals[:_MOST_KEYS], _MOST_KEYS):
            if policy.spec.mode != OFF:
                held = terms(policy, self.caller.holding(policy, idents), idents)
                shared = self._is_shared(policy, idents)
                gauges += [Gauge(policy, idents, limit, held, shared=shared) for limit in held.limits]
        self.stores.read(gauges)
        costs = {(each.policy, each.idents): each.cost for each in reversed(self.refusals) if each.status == 429}
        for gauge in gauges:
            gauge.refused_cost = costs.get((gauge.policy.uid, gauge.idents), 1)
        gauges = [gauge for gauge in gauges if gauge.used or self._is_expected(gauge)]
        return sorted(gauges, key=lambda gauge: (gauge.left / gauge.capacity, not gauge.why))

    def _is_shared(self, policy: LivePolicy, idents: str) -> bool:
        """Whether others spend it too, as all the members of a team do."""
        who = self.who
        return not personal_idents(policy, idents) and not any(
            each in who.fields or "@" in who.values.get(each, "") or (each.startswith("ip:") and not who.user)
            for each in idents.split(",")
        )

    def _is_expected(self, gauge: Gauge) -> bool:
        """Whether an untouched budget is one that this caller would use, and no mere stand-in for a missing part."""
        who = self.who
        policy = gauge.policy
        lacks_part = any(":" in part or part == "route" for part in policy.parts - who.idents.keys())
        is_for_others = (who.user or who.network) and not self.caller.is_among(policy.spec.who)
        is_guess = who.fields.keys() & gauge.idents.split(",")
        return bool(policy.parts) and not (lacks_part or is_for_others or is_guess)

    def _obstacles(self) -> Iterator[str]:
        """What would refuse the caller now."""
        refusal = self.who.refusal
        if refusal and refusal.record.status == 423 and not refusal.record.user_pk:
            yield _("The name that was typed to sign in matches no account. Ask the customer to check it.")
        if self.is_locked:
            yield _("Signing in is locked after too many failed attempts.")
        for spelling, status in self.misspelt.items():
            if status.locked:
                words = _("Signing in as %(spelling)s is locked. Ask the customer to sign in as %(name)s.")
                yield words % {"spelling": spelling, "name": self.who.user.get_username()}
        enforced = [policy for policy in self.rules.policies.values() if policy.enforced]
        if site_wide_block(self.caller):
            yield _("Blocked from the whole site.")
        elif blocked := [policy.name for policy in enforced if terms(policy, self.caller).basis == BLOCK]:
            words = ngettext("Blocked under the policy %s.", "Blocked under the policies %s.", len(blocked))
            yield words % ", ".join(blocked)
        used = [gauge for gauge in self.gauges if gauge.policy.enforced and gauge.used]
        for name in dict.fromkeys(gauge.policy.name for gauge in used if gauge.banned_until):
            yield _("Banned by the policy %s. Lift the ban to let the caller back in.") % name
        empty = [gauge for gauge in used if not gauge.left and not gauge.banned_until]
        spent = dict.fromkeys(gauge.policy.name for gauge in empty if gauge.terms.basis != UNKNOWN)
        words = ngettext("Has reached a limit of the policy %s.", "Has reached limits of the policies %s.", len(spent))
        if spent:
            yield words % ", ".join(spent)
        for name in dict.fromkeys(gauge.policy.name for gauge in empty if gauge.policy.name not in spent):
            yield _("Has reached an ordinary limit of the policy %s, but may be in a tier that allows more.") % name
        for gauge in used:
            if 0 < gauge.left < gauge.refused_cost:
                words = _("The policy %(name)s last refused a request that needed %(cost)s, and only %(left)s is left.")
                yield words % {"name": gauge.policy.name, "cost": f"{gauge.refused_cost:,}", "left": f"{gauge.left:,}"}


def subject_for_url(pasted: str) -> str:
    """The subject in a pasted text, with no secret in it. A text that names nobody may be one, so it is an error."""
    rules = current_rules()
    subject = without_secret(subject_in(pasted), with_user=True)
    try:
        who = identify(rules, subject)
    except InvalidValue:
        Usage(subject)  # It raises too, unless this name, which is no user's, has budgets or a lock.
        return subject
    for part, ident in who.idents.items():
        value = who.values.get(ident, "")
        is_name = "@" in value or part in ("route", *rules.conf.plans, *rules.conf.readable_keys)
        if value and not is_name and (names_a_secret(part) or Subject(part, value).may_be_secret):
            return f"{part}:{ident}"
    return subject


def reset(text: str, policy_name: str = "", user: Any = None, key: str | None = None) -> list[str]:
    """Clear the caller's own budgets or, under one policy, those that it shares too. Returns what to tell.

    With a ``key``, clear only that one of the budgets that `Usage` shows. A budget's ban ends with it.
    """
    search = _Search(text)
    only = find_policy(search.rules, policy_name) if policy_name else None
    shown = " ".join(search.subjects)
    if search.stores.outage:
        raise InvalidValue(_("Nothing was reset. %s") % search.stores.outage)
    refusals = search.find_refusals(with_users=key is not None)
    gauges: dict[str, Gauge] = {}
    for policy, idents in search.find_budgets(refusals, _MOST_RESET, only):
        held = terms(policy, search.caller.holding(policy, idents))
        # Those of other tiers too, since the caller may have been in one, or come to be.
        for limit in chain(held.limits, policy.limits, *policy.tiers.values()):
            gauges.setdefault(limit.key(idents), Gauge(policy, idents, limit, held))
    if key is not None:
        if not (row := gauges.get(key)):
            raise InvalidValue(_("Nothing was reset. That budget is not one of those in use by %s.") % shown)
        # Another limit that stayed spent would bring a ban straight back.
        gauges = {name: gauge for name, gauge in gauges.items() if gauge is row or (row.ban and gauge.ban == row.ban)}
    search.stores.read(gauges.values())
    used = [gauge for gauge in gauges.values() if gauge.used]
    cleared = [gauge for gauge in used if key or only or search.resets(gauge)]
    if search.unknown and not cleared:
        raise search.unknown
    entries = [(gauge.key, gauge.limit.order) for gauge in cleared]
    entries += dict.fromkeys(gauge.ban for gauge in cleared if gauge.ban)
    for batch in batched(entries, BATCH_SIZE):
        if not run_sync(get_limiter(search.rules).clear(batch, aio=False)):
            raise StoreError(_("It failed during the reset. Try again."))

    _record_reset(search.who, cleared, search.readable(refusals, cleared), user)
    done = ngettext("Reset %(count)d budget of %(who)s.", "Reset %(count)d budgets of %(who)s.", len(cleared))
    if any(gauge.banned_until for gauge in cleared):
        done = _("Lifted the ban of %(who)s. Budgets that were reset: %(count)d.")
    told = [done % {"count": len(cleared), "who": shown}]
    told += search.unseen + (search.stores.notes if key else search.notes)
    if len(cleared) < len(used):
        left = _("Budgets that are shared with others were not reset, under: %s. Reset each by its row or its policy.")
        told.append(left % ", ".join(sorted({gauge.policy.name for gauge in used if not search.resets(gauge)})))
    return told


def _record_reset(who: Identity, cleared: list[Gauge], values: dict[str, str], user: Any) -> None:
    """One entry for each policy, which names its budgets. The history keeps a user by primary key."""
    asked = str(who)
    if who.user:
        asked = asked.replace(f"user:{who.user.get_username()}", user_subject(who.user.pk))
    by_policy: defaultdict[LivePolicy, list[str]] = defaultdict(list)
    for gauge in cleared:
        name = stored_name(gauge.policy, gauge.idents, values)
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
