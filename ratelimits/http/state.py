"""One request's way through the limiter. Every door works on the same visit, so nothing is charged twice."""

from collections.abc import Callable
from contextvars import ContextVar
from itertools import filterfalse
from typing import Any

from django.http import HttpRequest, HttpResponseBase
from rest_framework.request import Request

from ratelimits.callers.caller import Caller, is_plainly_anonymous
from ratelimits.core.decision import Budget, Decision, Refusal
from ratelimits.core.policies import BAD_CREDENTIALS, FAILURES, SUCCESSES
from ratelimits.engine.limiter import Charges, applicable, rule
from ratelimits.engine.reporting import conclude
from ratelimits.engine.reservations import Reservation
from ratelimits.exceptions import missing_policy
from ratelimits.http.headers import add_headers, refusal_response, take_place
from ratelimits.http.streaming import release_when_sent
from ratelimits.responses import Responder
from ratelimits.rules.cache import live
from ratelimits.rules.loading import RuleSet
from ratelimits.rules.matching import RouteMatch
from ratelimits.rules.policies import LivePolicy
from ratelimits.signals import request_refused
from ratelimits.utils.aio import off_loop, run_sync
from ratelimits.utils.clock import now_ms

OUTCOMES = (SUCCESSES, FAILURES, BAD_CREDENTIALS)

# The request that the middleware or a decorator is serving, for code that is not handed it.
current_request: ContextVar[HttpRequest | None] = ContextVar("ratelimits_request", default=None)


def unwrap(request: Any) -> HttpRequest:
    """Django's request, from under DRF's if need be."""
    found: HttpRequest = request._request if isinstance(request, Request) else request
    return found


class RequestState:
    def __init__(self) -> None:
        self.began_ms = now_ms()
        self.owned = False  # A door around the view will call `leave`.
        self.rules: RuleSet | None = None
        self.plan: RouteMatch | None = None
        self.decision: Decision | None = None
        self.holding: Reservation | None = None
        # A refusal that code in the view raised. DRF may have answered it in its own words.
        self.raised: Decision | None = None
        # Each is called with the final response, or None if there is none, outside the view's transaction.
        self.after_view: tuple[Callable[[HttpResponseBase | None], None], ...] = ()
        self.bad_credentials = False
        # What DRF raised in a site's function, such as for a broken body. It raises that only once, so the door must.
        self.api_error: Exception | None = None

        self._names: tuple[str, ...] = ()
        self._decided: tuple[LivePolicy, ...] = ()
        self._applied: set[str] = set()
        self._admitted = False  # A door before the view has been passed.
        self._complete = False  # The late moment has come.
        self._answered = False  # The refusal has been rendered.

    @staticmethod
    def of(request: Any) -> "RequestState":
        if isinstance(request, Request):
            request = request._request
        visit: RequestState | None = getattr(request, "_ratelimits", None)
        if visit is None:
            visit = request._ratelimits = RequestState()
        return visit

    @property
    def refusal(self) -> Refusal | None:
        return self.decision.refusal if self.decision else None

    @property
    def responder(self) -> Responder:
        return self.plan.responder if self.plan else Responder()

    @property
    def budgets(self) -> list[Budget]:
        return self.decision.budgets if self.decision else []

    def refuse(self, refusal: Refusal) -> None:
        """Answer with this, whatever the view returns."""
        self.decision, self._answered = Decision(now_ms(), self.budgets, refusal), False

    def withdraw_refusal(self, code_prefix: str) -> None:
        if self.refusal and self.refusal.code.startswith(code_prefix):
            self.decision, self.raised = Decision(now_ms(), self.budgets), None

    def take_over(self, decision: Decision) -> None:
        """Show the budgets that code in the view has charged, and answer with its refusal if it raised one."""
        budgets = list({budget.key: budget for budget in (*self.budgets, *decision.budgets)}.values())
        refusal = decision.refusal
        if refusal and refusal.budget:  # The retry has to pass the doors' budgets too.
            refusal = Refusal.over_budget(refusal.budget, budgets, refusal.request_id)
        self.decision = Decision(decision.now_ms, budgets, refusal or self.refusal)
        self._answered = False

    async def admit(
        self,
        request: Any,
        aio: bool,
        names: tuple[str, ...] = (),
        required: bool = False,
        identified: bool = False,
        around_api: bool = False,
    ) -> bool:
        """Decide whatever can be decided at this door and has not been. False means refused.

        ``names`` are the policies that the door's view names, which must exist if they are ``required``.
        ``identified`` says that authentication is over; ``around_api``, that a door further in will say so.
        """
        rules = self.rules = self.rules or live.fresh() or await live.refresh(aio)
        self._admitted = True
        if not rules.enabled:
            self._complete = True
            return True
        matcher, plan = rules.matcher, self.plan
        if plan is None or (names and not plan.names.issuperset(names)):
            self._names += names
            plan = self.plan = matcher.plan(unwrap(request), self._names)
        missing = plan.missing or (required and matcher.missing(names))
        if not (plan.policies or missing or rules.overrides.blocks) or (
            plan.is_console and await off_loop(aio, _is_superuser, request)
        ):
            self._complete = identified or not plan.likely_names
            return True
        if self.decision and self.decision.refusal:
            return False
        if missing:
            self.refuse(missing_policy(missing))
            return False

        late = identified or not (plan.late_in_view or around_api)
        # With no user to load, the two moments can share one call to the store.
        anonymous = late and is_plainly_anonymous(request)
        if not (identified or anonymous) and not await self._decide(request, rules, plan, False, False, aio):
            return False
        return not late or await self._decide(request, rules, plan, True, anonymous, aio)

    async def _decide(
        self, request: Any, rules: RuleSet, plan: RouteMatch, late: bool, anonymous: bool, aio: bool
    ) -> bool:
        policies = plan.policies if late else plan.early
        if self._decided:
            policies = tuple(filterfalse(self._decided.__contains__, policies))
        self._complete = self._complete or late
        overrides = rules.overrides
        identify = late and (
            bool(policies and policies[-1].late) or overrides.blocks_by_identity or plan.counts_credentials
        )
        if not (policies or overrides.blocks or identify):
            return True

        caller = Caller(rules, request, plan)
        if aio and ((identify and (not anonymous or overrides.identity_kinds)) or _may_block(policies)):
            bill = await off_loop(aio, self._bill, caller, policies, identify, anonymous)
        else:
            bill = self._bill(caller, policies, identify, anonymous)
        self.api_error = self.api_error or caller.api_error
        if bill.needs_settling:
            self.holding = self.holding or Reservation()
            await self.holding.take(bill, aio)
        else:
            await rule(bill, aio)
        decision = self.decision = conclude(caller, bill, self.decision)
        if decision.refusal is None:
            if plan.counts_credentials and caller.user_pk is not None:
                await self.credentials_accepted(aio)
            return True
        await announce(request, decision, aio)
        return False

    def _bill(self, caller: Caller, policies: tuple[LivePolicy, ...], identify: bool, anonymous: bool) -> Charges:
        if identify:
            caller.identify(anonymous)
        found = applicable(caller, policies, self._applied)
        # A policy that did not apply stays open: a door that nobody foresaw may yet know a token's user.
        self._decided += tuple(dict(found))
        return Charges(caller, found)

    async def credentials_accepted(self, aio: bool) -> None:
        if self.holding and not self.bad_credentials:
            await self.holding.excuse(aio)

    async def credentials_rejected(self, aio: bool) -> None:
        """Keep the ``bad_credentials`` charges, whatever the answer: a guess was checked."""
        if self.holding:
            await self.holding.charge_again(aio)
            await self.holding.settle((BAD_CREDENTIALS,), (), aio)

    async def answer(self, request: HttpRequest, aio: bool) -> HttpResponseBase:
        """Render the refusal. Its limit headers are added on the way out."""
        assert self.decision
        assert self.decision.refusal
        self._answered = True
        responder = self.responder
        arguments = responder, request, self.decision, self.decision.refusal
        if aio and responder.wants_page(request):  # A site's template may read the database.
            return await off_loop(aio, refusal_response, *arguments)
        return refusal_response(*arguments)

    async def leave(self, request: HttpRequest, response: HttpResponseBase, aio: bool) -> HttpResponseBase:
        """Charge what the request never reached, settle, and finish the response."""
        if not self._complete and not self.refusal and (self._admitted or not _is_preflight(request)):
            view_ran = self._admitted and response.status_code < 400
            names = self.plan.likely_names if self.plan and response.status_code in (401, 403) else ()
            if not await self.admit(_best_known(request, response), aio, names, identified=True) and view_ran:
                self.decision = Decision(now_ms(), self.budgets)  # Too late: a 429 would say that nothing was done.
        raised = self.raised
        if (
            raised
            and raised.refusal
            and raised.refusal.status == response.status_code
            and getattr(response, "exception", False)
        ):
            self.take_over(raised)
        if self.decision and self.decision.refusal and not self._answered:
            replaced, response = response, await self.answer(request, aio)
            take_place(replaced, response)
        if self.holding:
            await self._settle(self.holding, request, response, aio)
        if self.after_view:
            await off_loop(aio, self._call_after_view, response)
        if self.decision:
            add_headers(self.plan.responder if self.plan else Responder(), request, self.decision, response)
        request._ratelimits = None  # type: ignore[attr-defined]  # A test may hand one request to a view many times.
        return response

    async def _settle(self, holding: Reservation, request: HttpRequest, response: HttpResponseBase, aio: bool) -> None:
        refusal = self.refusal
        happened = [] if refusal else [SUCCESSES if response.status_code < 400 else FAILURES]
        # A wrong guess stays counted when a budget then refuses it, since a right one would have passed.
        if self.bad_credentials and (refusal is None or refusal.budget):
            await self.credentials_rejected(aio)
        await holding.settle(happened, OUTCOMES, aio)
        if holding.has_slots:
            await release_when_sent(holding, request, response, aio)

    def abandon(self) -> None:
        """The request ends with no response. Its outcome is unknown, so its charges stay."""
        if self.holding:
            run_sync(self.holding.settle(OUTCOMES, (), False))
            run_sync(self.holding.release(False))
        self._call_after_view(None)

    def _call_after_view(self, response: HttpResponseBase | None) -> None:
        callbacks, self.after_view = self.after_view, ()  # A request may be abandoned while it is leaving.
        for callback in callbacks:
            callback(response)


async def serve(request: HttpRequest, aio: bool, respond: Callable[[HttpRequest], Any]) -> HttpResponseBase:
    """Be the door around ``respond``: the one that sees the request out."""
    visit = RequestState.of(request)
    visit.owned = True
    token = current_request.set(request)
    try:
        return await visit.leave(request, await respond(request) if aio else respond(request), aio)
    except BaseException:
        if visit.holding or visit.after_view:
            # When an ASGI client leaves, a sync view runs on. This waits behind it, on its thread.
            await off_loop(aio, visit.abandon)
        request._ratelimits = None  # type: ignore[attr-defined]
        raise
    finally:
        current_request.reset(token)


async def announce(request: Any, decision: Decision, aio: bool) -> None:
    if request_refused.receivers:
        arguments = {"request": request and unwrap(request), "decision": decision}
        await off_loop(aio, lambda: request_refused.send_robust(Decision, **arguments))


def _may_block(policies: tuple[LivePolicy, ...]) -> bool:
    return any(policy.may_block for policy in policies)


def _is_superuser(request: Any) -> bool:
    return bool(getattr(getattr(request, "user", None), "is_superuser", False))


def _is_preflight(request: HttpRequest) -> bool:
    return request.method == "OPTIONS" and "HTTP_ACCESS_CONTROL_REQUEST_METHOD" in request.META


def _best_known(request: HttpRequest, response: HttpResponseBase) -> Any:
    """DRF's request if it got as far as authenticating, since the site's functions expect that one."""
    wrapper = (getattr(response, "renderer_context", None) or {}).get("request")
    return wrapper if wrapper is not None and "_user" in wrapper.__dict__ else request
