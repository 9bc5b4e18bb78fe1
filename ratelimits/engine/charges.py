"""What a caller owes: which policies count it, and under which limits. This may run the site's code."""

import time
from collections.abc import Sequence
from copy import copy
from typing import NamedTuple

from django.utils.translation import gettext as _

from ratelimits.callers.caller import UNKNOWN, Caller
from ratelimits.callers.plans import UNKNOWN_PLAN, Plan
from ratelimits.core.decision import Budget, Refusal
from ratelimits.core.orders import AT_ONCE, CHARGE, Verdict
from ratelimits.core.policies import ANONYMOUS, ANYONE, SIGNED_IN
from ratelimits.core.rates import CALENDAR
from ratelimits.rules.overrides import BLOCK, EXEMPT, RATE, TIER, LiveOverride
from ratelimits.rules.policies import LiveLimit, LivePolicy
from ratelimits.stores.failover import FailoverStore

ORDINARY = "ordinary"
UNREADABLE = ""  # In place of a key that cannot be told.
Held = tuple[FailoverStore, Budget]  # A charge settles in the store that took it.


class Terms(NamedTuple):
    """What one policy holds one caller to, and why."""

    basis: str  # BLOCK, EXEMPT, RATE, TIER, ORDINARY, or UNKNOWN for the ordinary limits where the tier cannot be told.
    limits: tuple[LiveLimit, ...] = ()
    override: LiveOverride | None = None
    tier: str | None = None


def terms(policy: LivePolicy, caller: Caller, key: str | None = None) -> Terms:
    """Precedence: a block, an exemption, an own rate, a tier, the ordinary limits.

    Plans belong to the budget's ``key``, by default the caller's own, so they are the same for whoever asks.
    """
    found = _overrides(policy, caller)
    if BLOCK in found:
        return Terms(BLOCK, (), found[BLOCK])
    if EXEMPT in found:
        return Terms(EXEMPT, (), found[EXEMPT])
    basis, limits, override, tier, plans = ORDINARY, policy.limits, None, None, None
    if RATE in found:
        basis, limits, override = RATE, policy.own_limits(found[RATE].rate), found[RATE]
    elif policy.tiers:
        plans = _plans(policy, caller, key) if policy.plans else ()
        name, why = _tier(caller, found.get(TIER), plans)
        if name in policy.tiers:
            basis, limits, override, tier = TIER, policy.tiers[name], found.get(TIER), name
        elif why == UNKNOWN:
            basis = UNKNOWN
    if policy.plans and any(limit.rate.window == CALENDAR for limit in limits):
        limits = _from_billing_day(limits, plans or _plans(policy, caller, key))
    return Terms(basis, limits, override, tier)


def _plans(policy: LivePolicy, caller: Caller, key: str | None) -> list[Plan]:
    idents = (key or caller.key(policy) or "").split(",")
    if not idents[0] or len(idents) != len(policy.parts):  # The console may have a key from before `per` was edited.
        return []
    return [caller.plan(name, idents[position]) for name, position in policy.plans.items()]


def _tier(caller: Caller, override: LiveOverride | None, plans: Sequence[Plan]) -> tuple[str | None, str]:
    """Precedence: an override, a plan, the ``TIER`` function, the user's groups. The answer is as `Caller.tier`'s."""
    if override:
        return caller.rules.tier_names.get(override.tier or 0), "override"
    is_unknown = False
    for plan in plans:
        if plan.tier:
            return str(plan.tier), "plan"
        is_unknown |= plan is UNKNOWN_PLAN
    found = caller.tier()
    return (None, UNKNOWN) if is_unknown and not found[0] else found


def _from_billing_day(limits: tuple[LiveLimit, ...], plans: Sequence[Plan]) -> tuple[LiveLimit, ...]:
    started = next((plan.started for plan in plans if plan.started), None)
    return tuple(limit.counted_from(started) for limit in limits) if started else limits


def _overrides(policy: LivePolicy, caller: Caller) -> dict[str, LiveOverride]:
    """By action, the override that counts: one for this policy before one for all."""
    found: dict[str, LiveOverride] = {}
    if caller.rules.overrides.any and (overrides := caller.overrides(policy)):
        for wanted in (policy.pk, None):
            for each in overrides:
                if each.policy == wanted and (wanted or each.action != RATE or _same_kind(policy, each.rate)):
                    found.setdefault(each.action, each)
    return found


def _same_kind(policy: LivePolicy, rates: str) -> bool:
    """A rate given for all policies does not take the place of slots, nor slots that of a rate."""
    kinds = {limit.order.window == AT_ONCE for limit in policy.own_limits(rates)}
    return not kinds or any((limit.order.window == AT_ONCE) in kinds for limit in policy.limits)


def applicable(caller: Caller, policies: Sequence[LivePolicy], applied: set[str]) -> list[tuple[LivePolicy, str]]:
    """The policies that count this caller, once for each of its keys. Their names are added to ``applied``."""
    found, replaceable = [], False
    for policy in policies:
        if policy.spec.who != ANYONE and not caller.is_among(policy.spec.who):
            if policy.spec.who != ANONYMOUS:
                caller.miss(policy, "user" if policy.spec.who == SIGNED_IN else "api_key")
            continue
        keys = [caller.ident(policy.only_part)] if policy.only_part else caller.keys(policy)
        for key in [UNREADABLE] if keys is None else keys:
            if key is not None:
                found.append((policy, key))
                applied.add(policy.name)
                replaceable = replaceable or bool(policy.spec.replaced_by)
            else:
                caller.miss(policy, policy.only_part)
    if replaceable:
        enforced = {name for name in applied if caller.rules.policies[name].enforced}
        return [pair for pair in found if enforced.isdisjoint(pair[0].spec.replaced_by)]
    return found


class Charges:
    """The budgets of one decision, or a refusal that no budget has a say in."""

    __slots__ = ("action", "budgets", "caller", "has_bans", "needs_settling", "parts", "refusal", "refused", "store")

    def __init__(
        self, caller: Caller, policies: Sequence[tuple[LivePolicy, str]], cost: int | None = None, action: int = CHARGE
    ) -> None:
        """With no ``cost``, each policy's cost function is asked."""
        self.caller, self.action = caller, action
        self.budgets: list[Budget] = []  # Those of shadow policies too.
        self.store: FailoverStore | None = None  # The one that answered.
        self.parts: Sequence[Charges] = ()  # Where two stores share the budgets, the charges of each call.
        self.refused = 0  # Whether any budget has.
        self.has_bans = False
        self.needs_settling = False  # Some are slots, or await an outcome.
        self.refusal = _site_wide_block(caller) if caller.rules.overrides.blocks else None
        for policy, key in policies:
            self.refusal = self.refusal or self._add(policy, key, cost)

    def part(self, budgets: list[Budget]) -> "Charges":
        part = copy(self)
        part.budgets, part.refused = budgets, 0
        return part

    @property
    def held(self) -> list[Held]:
        return [(part.store, budget) for part in self.parts or [self] if part.store for budget in part.budgets]

    @property
    def is_admitted(self) -> bool:
        return not self.refusal and not any(each.refused and not each.order.shadow for each in self.budgets)

    def make_final(self) -> None:
        """Nothing will settle these charges, so they stay whatever their policies count, and take no slot."""
        self.budgets = [budget for budget in self.budgets if budget.order.window != AT_ONCE]
        for budget in self.budgets:
            budget.order = budget.order._replace(unsettled=False)
        self.needs_settling = False

    def take(self, verdicts: list[Verdict], store: FailoverStore) -> None:
        del self.budgets[len(verdicts) :]  # A refusal before authentication leaves the rest unanswered.
        self.store = store
        for position, budget in enumerate(self.budgets):
            budget.refused, budget.remaining, budget.wait_ms, budget.reset_ms, budget.receipt = verdicts[position]
            self.refused |= budget.refused

    def _add(self, policy: LivePolicy, key: str, cost: int | None) -> Refusal | None:
        caller, spec, limits = self.caller, policy.spec, policy.limits
        if policy.varies or (caller.rules.overrides.any and caller.overrides(policy)):
            basis, limits, override, _name = terms(policy, caller, key)
            if override and basis == BLOCK and policy.enforced:
                return _blocked(override, policy.name)
        if key == UNREADABLE:
            return _unreadable(policy) if limits and policy.enforced else None
        if cost is None:
            cost = caller.cost(spec.cost) if spec.cost and limits and caller.request else 1
        for limit in limits:
            order = limit.order
            if cost != 1 or self.action != CHARGE:
                order = order._replace(action=self.action, cost=cost)
            self.budgets.append(Budget(spec, limit.rate, limit.key(key), order))
            self.needs_settling |= limit.needs_settling
        if spec.ban and limits:
            self.has_bans, ban = True, caller.ban(policy, key)
            for budget in self.budgets[-len(limits) :]:
                budget.ban = ban
        return None


def _site_wide_block(caller: Caller) -> Refusal | None:
    blocks = [each for each in caller.overrides() if each.action == BLOCK and each.policy is None]
    return _blocked(blocks[0], None) if blocks else None


def _blocked(override: LiveOverride, policy: str | None) -> Refusal:
    wait = None if override.until is None else max(int((override.until - time.time()) * 1000), 1)
    return Refusal(403, "blocked", _("Access is blocked."), wait, policy)


def _unreadable(policy: LivePolicy) -> Refusal:
    message = _("The request gives too many values for %s, or its body is too large or too deeply nested to read.")
    return Refusal(400, "request_unreadable", message % ", ".join(policy.parts), None, policy.name)
