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
from ratelimits.engine.records import recording_for
from ratelimits.rules.overrides import BLOCK, LiveOverride
from ratelimits.rules.policies import LiveLimit, LivePolicy


def applicable(caller: Caller, policies: Sequence[LivePolicy], applied: set[str]) -> list[Applies]:
    """`evaluate` for a real request, which notes for the activity record what the caller lacked."""
    applying, skipped = evaluate(caller, policies, applied)
    for each in skipped:
        if each.missing:
            caller.miss(each.policy, each.missing)
    return applying


class Charges:
    """The budgets of one decision, or a refusal that no budget has a say in."""

    __slots__ = ("action", "budgets", "caller", "is_plain", "needs_reservation", "refusal", "refused")

    def __init__(
        self, caller: Caller, applying: Sequence[Applies], cost: int | None = None, action: Action = Action.CHARGE
    ) -> None:
        """With no ``cost``, each policy's cost function is asked for an estimate."""
        self.caller = caller
        self.action = action
        self.budgets: list[Budget] = []  # Those of shadow policies too.
        self.refusal: Refusal | None = None
        self.refused = False  # Whether any of the budgets has.
        self.is_plain = True  # Nothing follows from the verdicts: no ban, warning or record, and nothing to settle.
        self.needs_reservation = False  # Some of the charges are slots, or provisional.
        if caller.rules.overrides.blocks and (block := site_wide_block(caller)):
            self.refusal = _blocked(block, None)
        for each in applying:
            if not self.refusal:
                self._add(each, cost)

    def _add(self, applies: Applies, cost: int | None) -> None:
        policy, key, terms = applies
        if not terms.limits:
            if terms.override and terms.basis == BLOCK and policy.enforced:
                self.refusal = _blocked(terms.override, policy.name)
            return
        if key == UNREADABLE:
            if policy.enforced:
                self.refusal = _unreadable(policy)
            return
        is_estimate = cost is None and bool(policy.spec.cost and self.caller.request)
        if cost is None:
            cost = self.caller.cost(policy.spec.cost) if is_estimate else 1
        for limit in terms.limits:
            order = limit.order
            if cost != 1 or self.action is not order.action:
                order = order._replace(action=self.action, cost=cost)
            budget = Budget(policy.spec, limit.rate, limit.key(key), order)
            self.budgets.append(budget)
            self.needs_reservation |= limit.needs_reservation
            if not policy.is_plain:
                self._describe(budget, applies, limit)
            if is_estimate:
                self.make_estimate(budget)

    def _describe(self, budget: Budget, applies: Applies, limit: LiveLimit) -> None:
        """Say on the budget what is to follow from its verdict."""
        policy = applies.policy
        self.is_plain = False
        if policy.spec.ban and can_be_banned(self.caller, applies.key):
            budget.ban_key = ban_key(policy, applies.key)
        if budget.is_slot:
            return
        budget.is_quota = policy.is_durable
        if self.action is Action.PEEK:
            return
        budget.awaits_outcome = budget.order.provisional
        budget.watches_resets = policy.is_durable or bool(policy.spec.warn_at)
        if policy.spec.warn_at and policy.enforced:
            budget.origin = Origin(self.caller)
        if policy.is_durable:
            budget.recording = recording_for(applies, limit, self.caller)

    def allow_settling(self, budget: Budget) -> None:
        if not (budget.is_slot or self.action is Action.PEEK):
            budget.watches_resets = True
            self.is_plain = False

    def make_estimate(self, budget: Budget) -> None:
        self.allow_settling(budget)
        if self.action is Action.CHARGE and not budget.is_slot:
            budget.order = budget.order._replace(provisional=True)
            budget.is_estimate = self.needs_reservation = True

    def part(self, budgets: list[Budget]) -> "Charges":
        """The same decision, about only these budgets, none of which has answered yet."""
        part = copy(self)
        part.budgets = budgets
        part.refused = False
        return part

    def expect_no_outcome(self, *, keep_estimates: bool = False) -> None:
        """The charges stay whatever their policies count, and take no slot."""
        self.budgets = [budget for budget in self.budgets if not budget.is_slot]
        for budget in self.budgets:
            budget.awaits_outcome = False
            budget.is_estimate &= keep_estimates
            budget.order = budget.order._replace(provisional=budget.is_estimate)

    @property
    def is_admitted(self) -> bool:
        return not self.refusal and not any(each.refused and not each.order.shadow for each in self.budgets)


def _blocked(override: LiveOverride, policy: str | None) -> Refusal:
    wait = None if override.until is None else max(int((override.until - time.time()) * 1000), 1)
    return Refusal(403, "blocked", _("Access is blocked."), wait, policy)


def _unreadable(policy: LivePolicy) -> Refusal:
    message = _("The request gives too many values for %s, or its body is too large or too deeply nested to read.")
    return Refusal(400, "request_unreadable", message % ", ".join(policy.parts), None, policy.name)
