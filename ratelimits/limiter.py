"""A caller and policies in, a decision out."""

import time
from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

from ratelimits.callers import Caller
from ratelimits.core.decision import Budget, Refusal
from ratelimits.core.orders import AT_ONCE, CHARGE, CLEAR, Entry, Verdict
from ratelimits.core.policies import LOCAL, REFUSE
from ratelimits.core.rates import Rate
from ratelimits.snapshot.overrides import BLOCK, EXEMPT, RATE, TIER, LiveOverride
from ratelimits.snapshot.policies import LiveLimit, LivePolicy
from ratelimits.stores import all_stores, get_store
from ratelimits.stores.base import StoreError, now_ms
from ratelimits.stores.failover import Guarded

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
        tier = caller.snapshot.tier_names.get(override.tier or 0) if override else caller.plan_tier()[0]
        if tier in policy.tiers:
            return Terms(TIER, policy.tiers[tier], override, tier)
    return Terms(ORDINARY, policy.limits)


def overrides_for(policy: LivePolicy, caller: Caller) -> dict[str, LiveOverride]:
    """By action, the override that counts: one for this policy before one for all."""
    found: dict[str, LiveOverride] = {}
    if caller.snapshot.overrides.any and (overrides := caller.overrides(policy.late)):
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
    """The policies that count this caller, each with the caller's key. Adds the enforced ones to ``applied``."""
    found = []
    replaceable = False
    for policy in policies:
        if caller.is_among(policy.spec.who) and (key := caller.key(policy)):
            found.append((policy, key))
            replaceable = replaceable or bool(policy.spec.replaced_by)
            if policy.enforced:
                applied.add(policy.name)
    return [pair for pair in found if applied.isdisjoint(pair[0].spec.replaced_by)] if replaceable else found


class Bill:
    """The orders of one decision, or the block that makes them needless."""

    __slots__ = ("block", "entries", "lines")

    def __init__(
        self,
        caller: Caller,
        policies: Sequence[tuple[LivePolicy, str]],
        cost: int | None = None,
        action: int = CHARGE,
    ) -> None:
        """This may call the site's functions and read the database."""
        self.entries: list[Entry] = []
        self.lines: list[tuple[LivePolicy, Rate]] = []
        self.block: tuple[LiveOverride, LivePolicy | None] | None = None
        overrides = caller.snapshot.overrides
        if overrides.blocks:
            for each in caller.overrides():
                if each.action == BLOCK and each.policy is None:
                    self.block = each, None
                    return
        for policy, key in policies:
            limits = policy.limits
            if overrides.any or policy.tiers:
                basis, limits, override, _ = terms(policy, caller)
                if override and basis == BLOCK and policy.enforced:
                    self.block = override, policy
                    return
            price = cost
            if price is None:
                price = caller.cost(policy.spec.cost) if policy.spec.cost and limits and caller.request else 1
            for limit in limits:
                order = limit.order
                if price != 1 or action != CHARGE:
                    order = order._replace(action=action, cost=price)
                self.entries.append((limit.key(key), order))
                self.lines.append((policy, limit.rate))

    @property
    def needs_settling(self) -> bool:
        for _, order in self.entries:  # noqa: SIM110  # Each request asks, and a generator costs more.
            if order.unsettled or order.window == AT_ONCE:
                return True
        return False

    def keep(self, wanted: Sequence[bool]) -> None:
        self.entries = list(compress(self.entries, wanted))
        self.lines = list(compress(self.lines, wanted))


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


def _remember(entries: list[Entry], since: int, now: int, verdicts: list[Verdict]) -> None:
    for (_, order), verdict in zip(entries, verdicts, strict=False):
        if verdict[4] or order.count_refused or order.unsettled or order.window == AT_ONCE or order.action != CHARGE:
            return
    if len(_remembered) >= _MOST_REMEMBERED:
        _remembered.clear()
    good_for = min(REMEMBER_MS, *(verdict[2] for verdict in verdicts if verdict[0]))
    _remembered[tuple(entries)] = since, good_for, now, verdicts


class Ruling(NamedTuple):
    now: int
    budgets: list[Budget]  # Those of shadow policies too.
    store: Guarded | None = None  # Where the charges are.
    refusal: Refusal | None = None  # For what is not a matter of budgets: a block or an outage.


async def rule(bill: Bill, aio: bool) -> Ruling:
    """Put a bill to the store, in one call."""
    if bill.block:
        override, policy = bill.block
        wait = None if override.until is None else max(int((override.until - time.time()) * 1000), 1)
        return Ruling(
            now_ms(), [], None, Refusal(403, "blocked", "Access is blocked.", wait, policy.name if policy else None)
        )
    store: Guarded | None = get_store()
    while store and bill.entries:
        try:
            if not _remembered or not (answer := _recall(bill.entries)):
                since = now_ms()
                answer = await store.run(bill.entries, aio)
                for verdict in answer[1]:
                    if verdict[0]:
                        _remember(bill.entries, since, *answer)
                        break
        except StoreError:
            for policy, _ in bill.lines:
                if policy.enforced and policy.spec.on_outage == REFUSE:
                    message = "The service cannot count requests right now. Try again shortly."
                    return Ruling(now_ms(), [], None, Refusal(503, "store_unavailable", message, 1000, policy.name))
            bill.keep([policy.spec.on_outage == LOCAL for policy, _ in bill.lines])
            store = store.fallback
        else:
            now, verdicts = answer
            budgets = [
                Budget(policy.spec, rate, *entry, *verdict)
                for (policy, rate), entry, verdict in zip(bill.lines, bill.entries, verdicts, strict=False)
            ]
            return Ruling(now, budgets, store)
    return Ruling(now_ms(), [])


async def clear(entries: Sequence[Entry], aio: bool) -> bool:
    """Empty budgets. False if the store is away: then only its stand-in is cleared now."""
    forget_refusals()
    entries = [(key, order._replace(action=CLEAR)) for key, order in entries]
    for position, store in enumerate(all_stores()):
        if await store.settle(entries, aio):
            return position == 0
    return False
