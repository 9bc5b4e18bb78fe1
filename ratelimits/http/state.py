"""What is known of one request. Every entry point works on the same state, so nothing is charged twice."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from django.http import HttpRequest, HttpResponseBase

from ratelimits.callers.caller import Caller
from ratelimits.core.decision import Budget, Decision, Refusal
from ratelimits.engine.limiter import Limiter
from ratelimits.engine.reservations import Reservation
from ratelimits.rules.matching import NO_MATCH, RouteMatch
from ratelimits.utils.clock import now_ms
from ratelimits.utils.internals import unwrap

ATTRIBUTE = "_ratelimits"  # Removed when the request closes, since a test may hand it to a view again.
_CLOSED = "_ratelimits_decision"  # What is left of it then, for a stream that settles its cost.

# The request that the middleware or a decorator is serving, for code that is not handed it.
current_request: ContextVar[HttpRequest | None] = ContextVar("ratelimits_request", default=None)


# How far a request's checks have come. At the second, the policies that need no identity have been decided.
UNCHECKED, ADDRESS_CHECKED, IDENTITY_CHECKED = range(3)


@dataclass(slots=True, eq=False, repr=False)
class RequestState:
    began_ms: int
    applied: set[str]  # The policies that have counted the request.

    # The limiter is the first check's, so that a request sees one version of the rules.
    checked: int = UNCHECKED
    limiter: Limiter | None = None
    match: RouteMatch = NO_MATCH
    caller: Caller | None = None
    api_request: Any = None  # As the API framework has it, and as the site's functions expect it from then on.

    # What the checks have decided.
    decision: Decision | None = None
    refusal: Refusal | None = None
    reservation: Reservation | None = None
    _counted: list[Budget] | None = None  # Of all decisions. It grows in place, since a view may charge in a loop.

    # For the way out.
    will_close: bool = False  # An entry point around the view will call `close`.
    rendered: Refusal | None = None  # The refusal that has been turned into a response.
    wrong_guesses: int = 0
    sign_in_counted: bool = False  # The lockout has dealt with the failure that Django is about to signal.
    # Each is called with the final response, or None if there is none, outside the view's transaction.
    after_view: tuple[Callable[[HttpResponseBase | None], None], ...] = ()

    def add(self, decision: Decision) -> None:
        """Join a further decision's budgets to those that have counted the request, and take on its refusal."""
        if self.decision and decision is not self.decision:
            budgets = list({budget.key: budget for budget in (*self.decision.budgets, *decision.budgets)}.values())
            refusal = decision.refusal or self.refusal
            if refusal and refusal.budget:  # The retry has to pass all of the budgets.
                refusal = Refusal.over_budget(refusal.budget, budgets, refusal.request_id, decision.now_ms)
            self._counted = self._counted or list(self.decision.counted)
            self._counted += decision.counted
            decision = Decision(decision.now_ms, budgets, refusal, self._counted)
        self.decision = decision
        self.refusal = decision.refusal

    def reopen(self) -> None:
        """Give back what was charged after authentication, so that it can be charged to another caller."""
        self.checked = ADDRESS_CHECKED
        names = {policy.name for policy in self.match.policies if policy.needs_identity}
        self.applied -= names
        if self.decision:
            undone = [budget for budget in self.decision.counted if budget.policy.name in names]
            (self.reservation or Reservation()).cancel(undone)
            self.decision.budgets = [budget for budget in self.decision.budgets if budget not in undone]

    def set_refusal(self, refusal: Refusal | None) -> None:
        """Answer with this, whatever the view returns. None withdraws a refusal."""
        before = self.decision or Decision(0, [])
        self.decision = Decision(now_ms(), before.budgets, refusal, before.counted)
        self.refusal = refusal


def state_of(request: Any) -> RequestState:
    """``request`` may be in DRF's wrapper."""
    state: RequestState | None = request.__dict__.get(ATTRIBUTE)
    if state is None:
        inner = unwrap(request)
        state = RequestState(now_ms(), set()) if inner is request else state_of(inner)
        request.__dict__[ATTRIBUTE] = state
    return state


def forget_state(request: HttpRequest) -> None:
    attributes = request.__dict__
    attributes[_CLOSED] = attributes.pop(ATTRIBUTE).decision


def counted_for(request: Any) -> list[Budget]:
    """The budgets of all charges that have been made for the request, even if its response has begun."""
    state = state_of(request)
    closed = None if state.will_close else vars(unwrap(request)).get(_CLOSED)
    return [budget for each in (closed, state.decision) if each for budget in each.counted]
