"""What a caller owes: which policies count it, and under which limits. This may run the site's code."""

import time
from collections.abc import Sequence
from copy import copy

from django.utils.translation import gettext as _

from ratelimits.callers.caller import UNREADABLE, Caller
from ratelimits.core.decision import Budget, Refusal
from ratelimits.core.orders import AT_ONCE, CHARGE, Verdict
from ratelimits.engine.evaluator import Applies, evaluate, site_wide_block
from ratelimits.rules.overrides import BLOCK, LiveOverride
from ratelimits.rules.policies import LivePolicy
from ratelimits.stores.failover import FailoverStore

Held = tuple[FailoverStore, Budget]  # A charge settles in the store that took it.


def applicable(caller: Caller, policies: Sequence[LivePolicy], applied: set[str]) -> list[Applies]:
    """`evaluate` for a real request, which notes for the activity record what the caller lacked."""
    applying, skipped = evaluate(caller, policies, applied)
    for each in skipped:
        if each.missing:
            caller.miss(each.policy, each.missing)
    return applying


class Charges:
    """The budgets of one decision, or a refusal that no budget has a say in."""

    __slots__ = ("action", "budgets", "caller", "has_bans", "needs_settling", "parts", "refusal", "refused", "store")

    def __init__(
        self, caller: Caller, applying: Sequence[Applies], cost: int | None = None, action: int = CHARGE
    ) -> None:
        """With no ``cost``, each policy's cost function is asked."""
        self.caller, self.action = caller, action
        self.budgets: list[Budget] = []  # Those of shadow policies too.
        self.store: FailoverStore | None = None  # The one that answered.
        self.parts: Sequence[Charges] = ()  # Where two stores share the budgets, the charges of each call.
        self.refused = 0  # Whether any budget has.
        self.has_bans = False
        self.needs_settling = False  # Some are slots, or await an outcome.
        block = site_wide_block(caller) if caller.rules.overrides.blocks else None
        self.refusal = _blocked(block, None) if block else None
        for each in applying:
            self.refusal = self.refusal or self._add(each, cost)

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

    def _add(self, applies: Applies, cost: int | None) -> Refusal | None:
        policy, key, (basis, limits, override, _tier) = applies
        caller, spec = self.caller, policy.spec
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


def _blocked(override: LiveOverride, policy: str | None) -> Refusal:
    wait = None if override.until is None else max(int((override.until - time.time()) * 1000), 1)
    return Refusal(403, "blocked", _("Access is blocked."), wait, policy)


def _unreadable(policy: LivePolicy) -> Refusal:
    message = _("The request gives too many values for %s, or its body is too large or too deeply nested to read.")
    return Refusal(400, "request_unreadable", message % ", ".join(policy.parts), None, policy.name)
