"""What callers may know of their own budgets."""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from asgiref.sync import sync_to_async

from ratelimits.callers.caller import Caller
from ratelimits.core.decision import Budget, as_datetime
from ratelimits.core.ledger import calendar_end
from ratelimits.core.orders import Action, Window
from ratelimits.core.policies import API_KEY, PLAIN_PARTS
from ratelimits.core.rates import Rate
from ratelimits.engine.charges import Charges
from ratelimits.engine.evaluator import Applies, evaluate, terms
from ratelimits.engine.limiter import get_limiter
from ratelimits.exceptions import PolicyMissing
from ratelimits.rules.loading import RuleSet
from ratelimits.rules.policies import LivePolicy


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


def usage(*policies: str, request: Any = None, key: Any = None) -> list[Usage]:
    """The caller's own budgets, used or not, under these policies or else all. It spends nothing.

    Code that has no request names the policies, and gives the value of their ``per`` as ``key``.
    """
    limiter = get_limiter()
    peeks = _peeks(limiter.rules, policies, request, key)
    now = limiter.read(peeks)
    found = [_describe(budget, now) for budget in peeks.budgets]
    return sorted(found, key=lambda each: (each.policy, each.rate.seconds))


async def ausage(*policies: str, request: Any = None, key: Any = None) -> list[Usage]:
    return await sync_to_async(usage)(*policies, request=request, key=key)


class _Viewer(Caller):
    """A key function may work only on its policy's routes. That it fails here is nothing to log."""

    def _failed(self, error: Exception, message: str, *args: str) -> None:
        if not args:
            super()._failed(error, message)


def _peeks(rules: RuleSet, names: Collection[str], request: Any, key: Any) -> Charges:
    missing = set(names) - rules.policies.keys()
    if rules.enabled and missing:
        raise PolicyMissing(min(missing))
    if request is None or key is not None:
        return _peeks_by_key(rules, names, key)
    caller = _Viewer(rules, request)
    caller.identify()
    own = [each for policy in rules.policies.values() for each in _own_budgets(policy, caller)]
    policies = [each.policy for each in own]
    wanted = [each for each in own if each.terms.limits and (not names or each.policy.name in names)]
    shown = [each for each in wanted if not _is_replaced(each.policy, policies, caller)]
    shown.sort(key=lambda each: each.key)  # A cluster takes one call for each key.
    return Charges(caller, shown, cost=0, action=Action.PEEK)


def _peeks_by_key(rules: RuleSet, names: Collection[str], key: Any) -> Charges:
    policies = [policy for policy in rules.policies.values() if policy.name in names]
    if rules.enabled and len({policy.spec.per for policy in policies}) != 1:
        raise ValueError("Give request=, or give key= and name one or more policies that have the same `per`.")
    caller = Caller(rules)
    for policy in policies:
        caller.supply_key(policy.name, policy.spec.per, key)
    applying, _ = evaluate(caller, [policy for policy in policies if policy.enforced], set())
    return Charges(caller, applying, cost=0, action=Action.PEEK)


def _own_budgets(policy: LivePolicy, caller: Caller) -> list[Applies]:
    if not (policy.enforced and policy.is_in_usage):
        return []
    applying, _ = evaluate(caller, [policy], set())
    # What a user's or a team's API keys have spent belongs on the account page too.
    is_keys_owner = policy.spec.who == API_KEY and caller.user_pk is not None and policy.parts != ("ip",)
    if is_keys_owner and (key := caller.key(policy)):
        applying = [Applies(policy, key, terms(policy, caller, key))]
    return [each for each in applying if not _has_failed_key(each)]


def _has_failed_key(applies: Applies) -> bool:
    """Whether the address stands in for a key function that has raised."""
    pairs = zip(applies.policy.parts, applies.key.split(","), strict=True)
    return any(part not in PLAIN_PARTS and ident.startswith("ip:") for part, ident in pairs)


def _is_replaced(policy: LivePolicy, own: Collection[LivePolicy], caller: Caller) -> bool:
    """Whether another of the caller's policies takes its place on all of its routes."""
    spec = policy.spec
    return bool(spec.routes and spec.replaced_by) and any(
        caller.is_among(other.who)
        and set(other.exclude) <= set(spec.exclude)
        and (set(spec.routes) <= set(other.routes) or "/**" in map(str, other.routes))
        for other in (each.spec for each in own if each.name in spec.replaced_by)
    )


def _describe(budget: Budget, now: int) -> Usage:
    used = budget.verdict.used
    reset_at = None
    if budget.banned_until or (used and not budget.is_slot):
        reset_at = as_datetime(budget.reset_ms)
    elif budget.order.window is Window.CALENDAR:
        reset_at = as_datetime(calendar_end(budget.order.period, budget.order.anchor, now))
    policy = budget.policy
    return Usage(policy.name, policy.description, budget.rate, budget.limit, used, budget.remaining, reset_at)
