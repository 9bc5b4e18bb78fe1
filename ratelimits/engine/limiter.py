"""A caller and policies in, a decision out."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from ratelimits.callers.caller import Caller
from ratelimits.core.decision import Budget, Refusal
from ratelimits.core.orders import AT_ONCE, CHARGE, CLEAR, Entry, Verdict
from ratelimits.core.policies import ANYONE, LOCAL, REFUSE
from ratelimits.rules.overrides import BLOCK, EXEMPT, RATE, TIER, LiveOverride
from ratelimits.rules.policies import LiveLimit, LivePolicy
from ratelimits.stores import all_stores, get_store
from ratelimits.stores.base import StoreError
from ratelimits.stores.failover import FailoverStore
from ratelimits.utils.clock import now_ms

ORDINARY = "ordinary"
REMEMBER_MS = 100
_MOST_REMEMBERED = 10_000


class Terms(NamedTuple):
    """What one policy holds one caller to, and why."""

    basis: str  # BLOCK, EXEMPT, RATE, TIER or ORDINARY.
    limits: tuple[LiveLimit, ...] = ()
    override: LiveOverride | None = None
    tier: str | None = None


def terms(policy: LivePolicy, caller: Caller) -> Terms:
    """Precedence: a block, an exemption, an own rate, a tier, the ordinary limits."""
    found = overrides_for(policy, caller)
    if BLOCK in found:
        return Terms(BLOCK, (), found[BLOCK])
    if EXEMPT in found:
        return Terms(EXEMPT, (), found[EXEMPT])
    if RATE in found:
        return Terms(RATE, policy.own_limits(found[RATE].rate), found[RATE])
    if policy.tiers:
        override = found.get(TIER)
        tier = caller.rules.tier_names.get(override.tier or 0) if override else caller.plan_tier()[0]
        if tier in policy.tiers:
            return Terms(TIER, policy.tiers[tier], override, tier)
    return Terms(ORDINARY, policy.limits)


def overrides_for(policy: LivePolicy, caller: Caller) -> dict[str, LiveOverride]:
    """By action, the override that counts: one for this policy before one for all."""
    found: dict[str, LiveOverride] = {}
    if caller.rules.overrides.any and (overrides := caller.overrides(policy.late)):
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
    """The policies that count this caller, once for each of its keys. Adds the enforced ones to ``applied``."""
    found = []
    replaceable = False
    for policy in policies:
        spec, parts = policy.spec, policy.parts
        if spec.who != ANYONE and not caller.is_among(spec.who):
            continue
        simple = len(parts) == 1 and ":" not in parts[0]
        for key in (caller.mark(parts[0], policy),) if simple else caller.keys(policy):
            if not key:
                continue
            found.append((policy, key))
            if spec.replaced_by:
                replaceable = True
            if policy.enforced:
                applied.add(policy.name)
    return _not_replaced(found, applied) if replaceable else found


def _not_replaced(found: list[tuple[LivePolicy, str]], applied: set[str]) -> list[tuple[LivePolicy, str]]:
    return [pair for pair in found if applied.isdisjoint(pair[0].spec.replaced_by)]


class Charges:
    """The budgets of one decision. `rule` fills in their verdicts, the time, and the store that holds them."""

    __slots__ = ("budgets", "entries", "needs_settling", "now", "refusal", "store")

    def __init__(
        self,
        caller: Caller,
        policies: Sequence[tuple[LivePolicy, str]],
        cost: int | None = None,
        action: int = CHARGE,
    ) -> None:
        """This may call the site's functions and read the database."""
        self.budgets: list[Budget] = []  # Those of shadow policies too.
        self.entries: list[Entry] = []
        self.needs_settling = False
        self.now = 0
        self.store: FailoverStore | None = None
        self.refusal: Refusal | None = None  # For what is not a matter of budgets: a block or an outage.
        overrides = caller.rules.overrides
        if overrides.blocks:
            for each in caller.overrides():
                if each.action == BLOCK and each.policy is None:
                    self._block(each, None)
                    return
        for policy, marks in policies:
            limits, spec, price = policy.limits, policy.spec, cost
            if policy.tiers or (overrides.any and caller.overrides(policy.late)):
                basis, limits, override, _ = terms(policy, caller)
                if override and basis == BLOCK and policy.enforced:
                    self._block(override, policy.name)
                    return
            if price is None:
                price = caller.cost(spec.cost) if spec.cost and limits and caller.request else 1
            for limit in limits:
                key, order = limit.key(marks), limit.order
                if price != 1 or action != CHARGE:
                    order = order._replace(action=action, cost=price)
                self.entries.append((key, order))
                self.budgets.append(Budget(spec, limit.rate, key, order))
                self.needs_settling |= limit.needs_settling

    def _block(self, override: LiveOverride, policy: str | None) -> None:
        wait = None if override.until is None else max(int((override.until - time.time()) * 1000), 1)
        self.refuse(Refusal(403, "blocked", "Access is blocked.", wait, policy))

    def refuse(self, refusal: Refusal) -> None:
        self.refusal = refusal
        self.keep([])

    def keep(self, budgets: list[Budget]) -> None:
        self.budgets, self.entries = budgets, [(budget.key, budget.order) for budget in budgets]


# Refusals that charged nothing, so that a flood needs no store call: by its entries, when, and the answer.
_remembered: dict[tuple[Entry, ...], tuple[int, int, int, list[Verdict]]] = {}


def forget_refusals() -> None:
    _remembered.clear()


def _recall(entries: list[Entry]) -> tuple[int, list[Verdict]] | None:
    if found := _remembered.get(tuple(entries)):
        since, good_for, now, verdicts = found
        if 0 <= (passed := now_ms() - since) < good_for:
            return now + passed, [(no, left, wait and wait - passed, whole, 0) for no, left, wait, whole, _ in verdicts]
        _remembered.pop(tuple(entries), None)
    return None


def _remember(entries: list[Entry], now: int, verdicts: list[Verdict]) -> None:
    for (_, order), verdict in zip(entries, verdicts, strict=False):
        if verdict[4] or order.count_refused or order.unsettled or order.window == AT_ONCE or order.action != CHARGE:
            return
    if len(_remembered) >= _MOST_REMEMBERED:
        _remembered.clear()
    good_for = min(REMEMBER_MS, *(verdict[2] for verdict in verdicts if verdict[0]))
    _remembered[tuple(entries)] = now_ms(), good_for, now, verdicts


async def rule(bill: Charges, aio: bool) -> None:
    """Put a bill to the store, in one call."""
    store: FailoverStore | None = get_store()
    while store and bill.entries:
        recalled = _remembered and _recall(bill.entries)
        try:
            bill.now, verdicts = recalled or await store.run(bill.entries, aio)
        except StoreError:
            _follow_on_outage(bill)
            store = store.fallback
            continue
        bill.store, budgets, position, refused = store, bill.budgets, 0, 0
        for verdict in verdicts:
            budget = budgets[position]
            budget.refused, budget.remaining, budget.wait_ms, budget.reset_ms, budget.receipt = verdict
            position, refused = position + 1, refused or budget.refused
        if refused:
            del budgets[position:]  # A refusal leaves later stages unanswered.
            if not recalled:
                _remember(bill.entries, bill.now, verdicts)
        return
    bill.now, bill.budgets = now_ms(), []


def _follow_on_outage(bill: Charges) -> None:
    for budget in bill.budgets:
        if budget.policy.on_outage == REFUSE and not budget.order.shadow:
            message = "The service cannot count requests right now. Try again shortly."
            bill.refuse(Refusal(503, "store_unavailable", message, 1000, budget.policy.name))
            return
    bill.keep([budget for budget in bill.budgets if budget.policy.on_outage == LOCAL])


async def clear(entries: Sequence[Entry], aio: bool) -> bool:
    """Empty budgets. False if the store is away: then only its stand-in is cleared now."""
    forget_refusals()
    entries = [(key, order._replace(action=CLEAR)) for key, order in entries]
    for position, store in enumerate(all_stores()):
        if await store.settle(entries, aio):
            return position == 0
    return False
