"""Limits in code: tasks, commands, consumers and the middle of a view."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from io import BytesIO
from typing import Any

from asgiref.sync import sync_to_async
from django.core.handlers.asgi import ASGIRequest

from ratelimits.callers.caller import Caller
from ratelimits.core.decision import Budget, Charge, Decision
from ratelimits.core.orders import Action, Entry
from ratelimits.core.policies import FAILURES, OFF, SUCCESSES
from ratelimits.core.rates import MAX_AMOUNT, MAX_PERIOD
from ratelimits.engine.bans import ban_key, peek_at_ban
from ratelimits.engine.charges import Charges, applicable
from ratelimits.engine.evaluator import terms
from ratelimits.engine.limiter import Limiter, aget_limiter, get_limiter
from ratelimits.engine.reporting import report, report_after
from ratelimits.engine.reservations import Reservation
from ratelimits.engine.settling import settle_budgets
from ratelimits.engine.waiting import Waiter
from ratelimits.exceptions import REFUSALS, PolicyMissing, RateLimited
from ratelimits.http.flow import signal_refusal
from ratelimits.http.state import counted_for, current_request, state_of
from ratelimits.rules.loading import RuleSet
from ratelimits.rules.policies import LivePolicy
from ratelimits.utils.aio import run_sync, run_to_the_end
from ratelimits.utils.internals import unwrap


def charge(
    policy: str,
    *,
    key: Any = None,
    request: Any = None,
    cost: int | None = None,
    estimate: int | None = None,
    wait: float | None = None,
) -> Decision:
    """Spend from a budget, or raise `RateLimited`.

    ``key`` is the value of the policy's ``per``, or a tuple for several parts; ``request`` works them out, and
    may be a Channels consumer's ``scope``.
    The cost is 1 unless it is given, or the policy has a cost function and there is a request.
    An ``estimate`` is a cost that is provisional until it is settled.
    With ``wait``, it waits up to so many seconds for room, and raises at once if that cannot be enough.
    """
    return _Call(policy, key, request, cost, estimate=estimate, wait=wait).decide()


async def acharge(
    policy: str,
    *,
    key: Any = None,
    request: Any = None,
    cost: int | None = None,
    estimate: int | None = None,
    wait: float | None = None,
) -> Decision:
    return await _Call(policy, key, request, cost, estimate=estimate, wait=wait).adecide()


def peek(policy: str, *, key: Any = None, request: Any = None, cost: int | None = None) -> Decision:
    """Whether a charge would pass now. It spends nothing, and a refusal is returned, not raised."""
    return _Call(policy, key, request, cost, Action.PEEK).decide()


async def apeek(policy: str, *, key: Any = None, request: Any = None, cost: int | None = None) -> Decision:
    return await _Call(policy, key, request, cost, Action.PEEK).adecide()


@contextmanager
def hold(
    policy: str,
    *,
    key: Any = None,
    request: Any = None,
    cost: int | None = None,
    estimate: int | None = None,
    wait: float | None = None,
) -> Iterator[Decision]:
    """Charge the policy and keep its slots until the block ends. An exception is a failure; none, a success."""
    reservation = Reservation()
    try:
        yield _Call(policy, key, request, cost, estimate=estimate, reservation=reservation, wait=wait).decide()
    except BaseException as error:
        reservation.close([] if isinstance(error, REFUSALS) else [FAILURES])
        raise
    reservation.close([SUCCESSES])


@asynccontextmanager
async def ahold(
    policy: str,
    *,
    key: Any = None,
    request: Any = None,
    cost: int | None = None,
    estimate: int | None = None,
    wait: float | None = None,
) -> AsyncIterator[Decision]:
    reservation = Reservation()
    try:
        yield await _Call(policy, key, request, cost, estimate=estimate, reservation=reservation, wait=wait).adecide()
    except BaseException as error:
        await reservation.aclose([] if isinstance(error, REFUSALS) else [FAILURES])
        raise
    await reservation.aclose([SUCCESSES])


def settle(
    policy: str, *, cost: int, key: Any = None, request: Any = None, decision: Decision | None = None, id: object = None
) -> Decision:
    """Make the true cost of some work count, whether or not it fits. It never raises `RateLimited`.

    The cost replaces the charge that made the ``decision``, or all that the ``request`` was charged under the policy.
    With only a ``key``, it is added, or replaces the cost that was last given with the same ``id``.
    """
    call = _Call(policy, key, request, cost, Action.AMEND)
    limiter = get_limiter()
    budgets = call.to_settle(limiter.rules, decision, id)
    return report(run_sync(call.settle(limiter, budgets, aio=False)))


async def asettle(
    policy: str, *, cost: int, key: Any = None, request: Any = None, decision: Decision | None = None, id: object = None
) -> Decision:
    call = _Call(policy, key, request, cost, Action.AMEND)
    limiter = await aget_limiter()
    # Finding the earlier charges needs no thread. Working out new ones may.
    budgets = call.earlier(decision) if key is None and id is None else []
    budgets = budgets or await sync_to_async(call.to_settle)(limiter.rules, decision, id)
    return await report_after(run_to_the_end(call.settle(limiter, budgets, aio=True)), budgets)


def reset(policy: str, *, key: Any = None, request: Any = None) -> None:
    """Empty a caller's budgets under the policy."""
    limiter = get_limiter()
    entries = _Call(policy, key, request).entries(limiter.rules)
    if entries:
        run_sync(limiter.clear(entries, aio=False))


async def areset(policy: str, *, key: Any = None, request: Any = None) -> None:
    limiter = await aget_limiter()
    entries = await sync_to_async(_Call(policy, key, request).entries)(limiter.rules)
    if entries:
        await limiter.clear(entries, aio=True)


def _socket_request(scope: dict[str, Any]) -> ASGIRequest:
    """The request that opened a consumer's connection."""
    query = scope.get("query_string", b"").decode(errors="replace")
    request = ASGIRequest({"method": "GET", "path": "/", **scope, "query_string": query}, BytesIO())
    vars(request).update({name: scope[name] for name in ("user", "auth", "session") if name in scope})
    return request


class _Call:
    wait = 0.0

    def __init__(
        self,
        name: str,
        key: Any,
        request: Any,
        cost: int | None = None,
        action: Action = Action.CHARGE,
        reservation: Reservation | None = None,
        wait: float | None = None,
        estimate: int | None = None,
    ) -> None:
        self.is_estimate = estimate is not None
        if self.is_estimate:
            if cost is not None:
                raise ValueError("Give cost= or estimate=, but not both.")
            cost = estimate
        is_missing = action is Action.AMEND and (cost is None or isinstance(cost, bool))
        if is_missing or (cost is not None and (not isinstance(cost, int) or cost < 0)):
            raise ValueError(f"A cost is a whole number of 0 or more, not {cost!r}.")
        if wait is not None:
            if isinstance(wait, bool) or not isinstance(wait, int | float) or not wait >= 0:
                raise ValueError(f"A wait is a number of seconds, 0 or more, not {wait!r}.")
            self.wait = min(wait, MAX_PERIOD)
        self.url_arguments: dict[str, Any] = {}
        if isinstance(request, dict):
            self.url_arguments = request.get("url_route", {}).get("kwargs", {})
            request = _socket_request(request)
        self.name = name
        self.key = key
        self.request = request
        self.action = action
        self.reservation = reservation
        self.cost = cost and min(cost, MAX_AMOUNT + 1)

    def decide(self) -> Decision:
        limiter = get_limiter()
        charges = self._charges(limiter.rules)
        if self.wait:
            decision = report(run_sync(Waiter(limiter, charges, self.wait, aio=False).wait(self.reservation)))
        else:
            decision = limiter.decide(charges, self.reservation)
        return self._result(charges, decision)

    async def adecide(self) -> Decision:
        limiter = await aget_limiter()
        policy = self._policy(limiter.rules)
        # These may read the database.
        varies = policy and policy.varies
        if self.request or limiter.rules.matcher.needs_thread or varies or (policy and "api_key" in policy.parts):
            charges = await sync_to_async(self._charges)(limiter.rules)
        else:
            charges = self._charges(limiter.rules)
        if self.wait:
            waiter = Waiter(limiter, charges, self.wait, aio=True)
            decision = await report_after(waiter.wait(self.reservation), charges.budgets)
        else:
            decision = await limiter.adecide(charges, self.reservation)
        if decision.refusal:  # Its signal's receivers may too.
            return await sync_to_async(self._result)(charges, decision)
        return self._result(charges, decision)

    def earlier(self, decision: Decision | None) -> list[Budget]:
        """The budgets that have counted the decision, or else the request, under the policy."""
        if not isinstance(decision, Decision | None):
            raise ValueError(f"decision= takes what charge() or hold() returned, not {type(decision).__name__}.")
        counted = decision.counted if decision else [] if self.request is None else counted_for(self.request)
        return [budget for budget in dict.fromkeys(counted) if budget.policy.name == self.name]

    def to_settle(self, rules: RuleSet, decision: Decision | None, id: object) -> list[Budget]:
        """The budgets whose earlier charges the cost replaces or, if there are none, those that it is added to."""
        earlier = self.earlier(decision)
        if decision and not (self.key is None and id is None):
            raise ValueError("Give decision= to replace a charge, or key= or id= to add a cost, but not both.")
        if decision and not earlier and self._policy(rules) and decision.counted:
            raise ValueError(f"This decision was not made by the policy {self.name!r}.")
        if id == "":
            raise ValueError("An id cannot be empty.")
        if decision or (earlier and self.key is None and id is None):
            return earlier
        budgets = self._charges(rules).budgets
        if id is not None:
            for budget in budgets:
                budget.charge = Charge(0, 0, id=f"id:{id}")
            return budgets
        keys = {budget.key for budget in budgets}
        return [budget for budget in earlier if budget.key in keys] or budgets

    async def settle(self, limiter: Limiter, budgets: list[Budget], *, aio: bool) -> Decision:
        is_new = not any(budget.store for budget in budgets)  # Otherwise they are the request's, and change in place.
        decision = await settle_budgets(limiter, budgets, self.cost or 0, aio=aio)
        if is_new and self.request is not None:
            state_of(self.request).add(decision)
        return decision

    def entries(self, rules: RuleSet) -> list[Entry]:
        """Every budget that the caller may have under the policy, in any tier, and its ban."""
        policy = self._policy(rules)
        if policy is None:
            return []
        caller = self._caller(rules, policy)
        key = caller.key(policy)
        if key is None:
            return []
        every = (policy.limits, *policy.tiers.values(), terms(policy, caller).limits)
        entries = list({limit.key(key): limit.order for limits in every for limit in limits}.items())
        if policy.spec.ban and entries:
            _, order = entries[0]
            entries.append((ban_key(policy, key), peek_at_ban(order)))
        return entries

    def _policy(self, rules: RuleSet) -> LivePolicy | None:
        if rules.enabled and self.name not in rules.policies:
            raise PolicyMissing(self.name)
        return rules.policies.get(self.name)

    def _caller(self, rules: RuleSet, policy: LivePolicy) -> Caller:
        request = self.request
        caller = Caller(rules, request, request and rules.matcher.match(unwrap(request)))
        caller.current_request = current_request.get()
        if request is not None:
            caller.identify()
        for name, value in self.url_arguments.items():
            caller.supply(f"url:{name}", value)
        if self.key is not None or request is None:
            caller.supply_key(policy.name, policy.spec.per, self.key)
        return caller

    def _charges(self, rules: RuleSet) -> Charges:
        policy = self._policy(rules)
        if policy is None or policy.spec.mode == OFF:
            return Charges(Caller(rules), [])
        caller = self._caller(rules, policy)
        charges = Charges(caller, applicable(caller, (policy,), set()), self.cost, self.action)
        if self.wait and (charges.refusal or not policy.enforced):
            self.wait = 0
        for budget in charges.budgets:
            charges.allow_settling(budget)
            if self.is_estimate:
                charges.make_estimate(budget)
            if budget.origin:
                budget.origin.key = self.key
        if charges.needs_reservation and self.action is not Action.PEEK and not self.reservation:
            state = state_of(self.request) if self.request is not None else None
            # A cost function's estimate ends with the response.
            if state and state.will_close and not self.is_estimate:
                self.reservation = state.reservation = state.reservation or Reservation()
            charges.expect_no_outcome(keep_estimates=self.is_estimate or bool(self.reservation))
            if self.action is Action.CHARGE and not (charges.budgets or charges.refusal):
                raise ValueError(f"The policy {self.name!r} has only slots. Use hold(), which gives them back.")
        return charges

    def _result(self, charges: Charges, decision: Decision) -> Decision:
        if self.action is Action.CHARGE and decision.refusal:
            signal_refusal(self.request, decision)
            raise RateLimited(decision)
        if self.action is Action.CHARGE and self.request is not None:
            state_of(self.request).add(decision)
        if charges.caller.api_error:
            raise charges.caller.api_error
        return decision
