"""What callers may know of their own budgets."""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from asgiref.sync import sync_to_async

from ratelimits.callers.caller import Caller
from ratelimits.core.decision import Budget, as_datetime
from ratelimits.core.ledger import MOST_USED, calendar_end
from ratelimits.core.orders import BAN, BUCKET, CALENDAR, PEEK
from ratelimits.core.policies import API_KEY, PLAIN_PARTS
from ratelimits.core.rates import Rate
from ratelimits.engine.charges import Charges
from ratelimits.engine.evaluator import terms
from ratelimits.engine.limiter import aget_limiter, get_limiter
from ratelimits.exceptions import PolicyMissing
from ratelimits.rules.loading import RuleSet
from ratelimits.rules.policies import LivePolicy

_BATCH = 100  # The cache store must lock all the keys of one call within its timeout.


@dataclass(frozen=True, slots=True)
class Usage:
    """One of a caller's budgets."""

    policy: str
    description: str
    rate: Rate
    limit: int
    used: int  # It may be more than the limit, except in a bucket.
    remaining: int
    reset_at: datetime | None  # None for slots, and where nothing is used and no calendar says.


def usage(*policies: str, request: Any) -> list[Usage]:
    """The caller's own budgets, used or not, under these policies or else all. It spends nothing."""
    limiter = get_limiter()
    batches = _batches(limiter.rules, policies, request)
    return _report([(each, limiter.read(each)) for each in batches])


async def ausage(*policies: str, request: Any) -> list[Usage]:
    limiter = await aget_limiter()
    batches = await sync_to_async(_batches)(limiter.rules, policies, request)
    return _report([(each, await limiter.aread(each)) for each in batches])


class _Viewer(Caller):
    """A key function may work only on its policy's routes. That it fails here is nothing to log."""

    def _failed(self, error: Exception, message: str, *args: str) -> None:
        if not args:
            super()._failed(error, message)


def _batches(rules: RuleSet, names: Collection[str], request: Any) -> list[Charges]:
    """This may load the user and run the site's functions."""
    if rules.enabled and (missing := set(names) - rules.policies.keys()):
        raise PolicyMissing(min(missing))
    caller = _Viewer(rules, request)
    caller.identify()
    keys = {policy: key for policy in rules.policies.values() if (key := _own_key(policy, caller))}
    budgets = []
    for policy in sorted(keys, key=lambda policy: keys[policy]):  # A cluster takes one call for each key.
        if (not names or policy.name in names) and not _is_replaced(policy, keys, caller):
            for limit in (limits := terms(policy, caller, keys[policy]).limits):
                # A shadow that costs nothing refuses nothing, even while its store is unavailable.
                order = limit.order._replace(action=PEEK, cost=0, stage=0, shadow=True)
                if order.window != BUCKET:  # A verdict says only what is left, which would hide an overdraft.
                    order = order._replace(amount=MOST_USED, capacity=MOST_USED)
                budgets.append(Budget(policy.spec, limit.rate, limit.key(keys[policy]), order))
            if limits and (ban := caller.ban(policy, keys[policy])):  # Read as a budget, so that `used` stays true.
                budgets.append(Budget(policy.spec, limits[0].rate, ban[0], ban[1]._replace(stage=0, shadow=True)))
    charges = Charges(caller, [], action=PEEK)
    return [charges.part(budgets[start : start + _BATCH]) for start in range(0, len(budgets), _BATCH)]


def _own_key(policy: LivePolicy, caller: Caller) -> str | None:
    if not (policy.enforced and policy.is_in_usage):
        return None
    # What a user's or a team's API keys have spent belongs on the account page too.
    is_keys_owner = policy.spec.who == API_KEY and caller.user_pk is not None and policy.parts != ("ip",)
    if not (caller.is_among(policy.spec.who) or is_keys_owner) or not (key := caller.key(policy)):
        return None
    pairs = zip(policy.parts, key.split(","), strict=True)
    return None if any(part not in PLAIN_PARTS and ident.startswith("ip:") for part, ident in pairs) else key


def _is_replaced(policy: LivePolicy, own: Collection[LivePolicy], caller: Caller) -> bool:
    """Whether another of the caller's policies takes its place on all of its routes."""
    spec = policy.spec
    return bool(spec.routes and spec.replaced_by) and any(
        caller.is_among(other.who)
        and set(other.exclude) <= set(spec.exclude)
        and (set(spec.routes) <= set(other.routes) or "/**" in map(str, other.routes))
        for other in (each.spec for each in own if each.name in spec.replaced_by)
    )


def _report(answers: list[tuple[Charges, int]]) -> list[Usage]:
    read = [(budget, now) for charges, now in answers for budget in charges.budgets]
    bans = {each.policy.name: now + each.wait_ms for each, now in read if each.order.window == BAN and each.refused}
    found = [_describe(each, now, bans.get(each.policy.name)) for each, now in read if each.order.window != BAN]
    return sorted(found, key=lambda each: (each.policy, each.rate.seconds))


def _describe(budget: Budget, now: int, banned_until: int | None) -> Usage:
    spec, order, used = budget.policy, budget.order, budget.limit - budget.remaining
    reset_at = as_datetime(budget.reset_ms) if used and budget.rate.period else None
    if not used and order.window == CALENDAR:
        reset_at = as_datetime(calendar_end(order.period, order.anchor, now))
    limit = budget.rate.capacity
    remaining = max(limit - used, 0)
    if banned_until:
        remaining, reset_at = 0, as_datetime(max(banned_until, budget.reset_ms))
    return Usage(spec.name, spec.description, budget.rate, limit, used, remaining, reset_at)
