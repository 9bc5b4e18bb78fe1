"""The budgets that one decision is about. Working them out may run the site's code."""

import time
from collections.abc import Sequence
from copy import copy

from django.utils.translation import gettext as _

from ratelimits.callers.caller import UNREADABLE, Caller
from ratelimits.core.decision import Budget, Refusal
from ratelimits.core.orders import Action
from ratelimits.engine.bans import ban_key, can_be_banned
from ratelimits.engine.evaluator import Applies, evaluate, site_wide_block
from ratelimits.engine.low_budgets import Origin
from ratelimits.rules.overrides import BLOCK, LiveOverride
from ratelimits.rules.policies import LivePolicy


def applicable(caller: Caller, policies: Sequence[LivePolicy], applied: set[str]) -> list[Applies]:
    """`evaluate` for a real request, which notes for the activity record what the caller lacked."""
    applying, skipped = evaluate(caller, policies, applied)
    for each in skipped:
        if each.missing:
            caller.miss(each.policy, each.missing)
    return applying


class Charges:
    """The budgets of one decision, or a refusal that no budget has a say in."""

    __slots__ = ("action", "budgets", "caller", "has_bans", "has_warnings", "needs_reservation", "refusal", "refused")

    def __init__(
        self, caller: Caller, applying: Sequence[Applies], cost: int | None = None, action: Action = Action.CHARGE
    ) -> None:
        """With no ``cost``, each policy's cost function is asked."""
        self.caller = caller
        self.action = action
        self.budgets: list[Budget] = []  # Those of shadow policies too.
        self.refusal: Refusal | None = None
        self.refused = False  # Whether any of the budgets has.
        self.has_bans = False
        self.has_warnings = False
        self.needs_reservation = False  # Some of the charges are slots, or provisional.
        if caller.rules.overrides.blocks and (block := site_wide_block(caller)):
            self.refusal = _blocked(block, None)
        for each in applying:
            if not self.refusal:
                self._add(each, cost)

    def _add(self, applies: Applies, cost: int | None) -> None:
        policy, key, terms = applies
        spec = policy.spec
        if not terms.limits:
            if terms.override and terms.basis == BLOCK and policy.enforced:
                self.refusal = _blocked(terms.override, policy.name)
            return
        if key == UNREADABLE:
            if policy.enforced:
                self.refusal = _unreadable(policy)
            return
        if cost is None:
            cost = self.caller.cost(spec.cost) if spec.cost and self.caller.request else 1
        for limit in terms.limits:
            order = limit.order
            if cost != 1 or self.action is not order.action:
                order = order._replace(action=self.action, cost=cost)
            budget = Budget(spec, limit.rate, limit.key(key), order)
            if spec.ban and can_be_banned(self.caller, key):
                budget.ban_key = ban_key(policy, key)
                self.has_bans = True
            if spec.warn_at and policy.enforced and not budget.is_slot and self.action is not Action.PEEK:
                budget.origin = Origin(self.caller)
                self.has_warnings = True
            self.needs_reservation |= limit.needs_reservation
            self.budgets.append(budget)

    def part(self, budgets: list[Budget]) -> "Charges":
        """The same decision, about only these budgets, none of which has answered yet."""
        part = copy(self)
        part.budgets = budgets
        part.refused = False
        return part

    def make_final(self) -> None:
        """No outcome will follow, so the charges stay whatever their policies count, and take no slot."""
        self.budgets = [budget for budget in self.budgets if not budget.is_slot]
        for budget in self.budgets:
            budget.order = budget.order._replace(provisional=False)
        self.needs_reservation = False

    @property
    def is_admitted(self) -> bool:
        return not self.refusal and not any(each.refused and not each.order.shadow for each in self.budgets)


def _blocked(override: LiveOverride, policy: str | None) -> Refusal:
    wait = None if override.until is None else max(int((override.until - time.time()) * 1000), 1)
    return Refusal(403, "blocked", _("Access is blocked."), wait, policy)


def _unreadable(policy: LivePolicy) -> Refusal:
    message = _("The request gives too many values for %s, or its body is too large or too deeply nested to read.")
    return Refusal(400, "request_unreadable", message % ", ".join(policy.parts), None, policy.name)
