"""Limits in code: tasks, commands, consumers and the middle of a view."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any

from ratelimits.callers.caller import Caller, is_plainly_anonymous
from ratelimits.core.decision import Decision
from ratelimits.core.orders import AT_ONCE, CHARGE, PEEK
from ratelimits.core.policies import FAILURES, OFF, SUCCESSES
from ratelimits.core.rates import MAX_AMOUNT
from ratelimits.engine.limiter import Charges, applicable, clear, rule, terms
from ratelimits.engine.reporting import conclude
from ratelimits.engine.reservations import Reservation
from ratelimits.exceptions import REFUSALS, PolicyMissing, RateLimited
from ratelimits.http.state import OUTCOMES, RequestState, announce, current_request, unwrap
from ratelimits.rules.cache import live
from ratelimits.rules.loading import RuleSet
from ratelimits.rules.policies import LivePolicy
from ratelimits.utils.aio import off_loop, run_sync
from ratelimits.utils.clock import now_ms


def charge(policy: str, *, key: Any = None, request: Any = None, cost: int | None = None) -> Decision:
    """Spend from a budget, or raise `RateLimited`.

    ``key`` is the value of the policy's ``per``, or a tuple for several parts; ``request`` works them out.
    The cost is 1 unless it is given, or the policy has a cost function and there is a request.
    """
    return run_sync(_decide(policy, key, request, cost, CHARGE, False))


async def acharge(policy: str, *, key: Any = None, request: Any = None, cost: int | None = None) -> Decision:
    return await _decide(policy, key, request, cost, CHARGE, True)


def peek(policy: str, *, key: Any = None, request: Any = None, cost: int | None = None) -> Decision:
    """Whether a charge would pass now. It spends nothing, and a refusal is returned, not raised."""
    return run_sync(_decide(policy, key, request, cost, PEEK, False))


async def apeek(policy: str, *, key: Any = None, request: Any = None, cost: int | None = None) -> Decision:
    return await _decide(policy, key, request, cost, PEEK, True)


@contextmanager
def hold(policy: str, *, key: Any = None, request: Any = None, cost: int | None = None) -> Iterator[Decision]:
    """Charge the policy and keep its slots until the block ends. An exception is a failure; none, a success."""
    holding = Reservation()
    try:
        yield run_sync(_decide(policy, key, request, cost, CHARGE, False, holding))
    except BaseException as error:
        run_sync(_let_go(holding, error, False))
        raise
    run_sync(_let_go(holding, None, False))


@asynccontextmanager
async def ahold(
    policy: str, *, key: Any = None, request: Any = None, cost: int | None = None
) -> AsyncIterator[Decision]:
    holding = Reservation()
    try:
        yield await _decide(policy, key, request, cost, CHARGE, True, holding)
    except BaseException as error:
        await _let_go(holding, error, True)
        raise
    await _let_go(holding, None, True)


def reset(policy: str, *, key: Any = None, request: Any = None) -> None:
    """Make a caller's budgets under the policy whole."""
    run_sync(_reset(policy, key, request, False))


async def areset(policy: str, *, key: Any = None, request: Any = None) -> None:
    await _reset(policy, key, request, True)


async def _let_go(holding: Reservation, error: BaseException | None, aio: bool) -> None:
    happened = () if isinstance(error, REFUSALS) else (SUCCESSES if error is None else FAILURES,)
    await holding.release(aio)
    await holding.settle(happened, OUTCOMES, aio)


def _note_raised(request: Any, decision: Decision) -> None:
    """Let the door answer in the responder's words, even if DRF handles the exception first."""
    if request := request or current_request.get():
        RequestState.of(request).raised = decision


def _find(rules: RuleSet, name: str, request: Any) -> LivePolicy | None:
    if not rules.enabled:
        return None
    if name not in rules.policies:
        error = PolicyMissing(name)
        _note_raised(request, error.decision)
        raise error
    return rules.policies[name]


def _caller(rules: RuleSet, policy: LivePolicy, key: Any, request: Any) -> Caller:
    caller = Caller(rules, request, request and rules.matcher.plan(unwrap(request)))
    if request is not None:
        caller.identify(is_plainly_anonymous(request))
    per = policy.spec.per
    if per and (key is not None or request is None):
        values = key if isinstance(key, tuple) else (key,)
        if len(values) != len(per) or None in values:
            raise ValueError(
                f"The policy {policy.name!r} counts per {', '.join(per)}: give request=, or key= with a value for each."
            )
        for part, value in zip(per, values, strict=True):
            caller.supply(part, value)
    return caller


async def _decide(
    name: str,
    key: Any,
    request: Any,
    cost: int | None,
    action: int,
    aio: bool,
    holding: Reservation | None = None,
) -> Decision:
    if cost is not None:
        if not isinstance(cost, int) or cost < 0:
            raise ValueError(f"A cost is a whole number of 0 or more, not {cost!r}.")
        cost = min(cost, MAX_AMOUNT + 1)
    rules = live.fresh() or await live.refresh(aio)
    policy = _find(rules, name, request)
    if policy is None or policy.spec.mode == OFF:
        return Decision(now_ms(), [])

    def prepare() -> tuple[Caller, Charges]:
        caller = _caller(rules, policy, key, request)
        return caller, Charges(caller, applicable(caller, (policy,), set()), cost, action)

    caller, bill = await off_loop(aio, prepare) if aio and (request or policy.tiers) else prepare()
    if action == CHARGE and holding is None and bill.needs_settling:
        _make_final(bill, name)
    await (holding.take(bill, aio) if holding else rule(bill, aio))
    decision = conclude(caller, bill, None, record=action == CHARGE)
    if action == CHARGE and decision.refusal:
        _note_raised(request, decision)
        await announce(request, decision, aio)
        raise RateLimited(decision)
    if action == CHARGE and request is not None:
        RequestState.of(request).take_over(decision)
    if caller.api_error:
        raise caller.api_error
    return decision


def _make_final(bill: Charges, name: str) -> None:
    """Nothing will settle a plain charge: it stays whatever the policy counts, and takes no slot."""
    for budget in bill.budgets:
        budget.order = budget.order._replace(unsettled=False)
    bill.keep([budget for budget in bill.budgets if budget.order.window != AT_ONCE])
    if not (bill.budgets or bill.refusal):
        raise ValueError(f"The policy {name!r} has only slots. Use hold(), which gives them back.")


async def _reset(name: str, key: Any, request: Any, aio: bool) -> None:
    rules = live.fresh() or await live.refresh(aio)
    if (policy := _find(rules, name, request)) is None:
        return

    def entries() -> dict[str, Any]:
        caller = _caller(rules, policy, key, request)
        marks = caller.key(policy)
        every = (policy.limits, *policy.tiers.values(), terms(policy, caller).limits)
        return {limit.key(marks): limit.order for limits in every for limit in limits} if marks else {}

    if found := await off_loop(aio, entries):
        await clear(list(found.items()), aio)
