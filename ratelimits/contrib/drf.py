"""All that we do to Django REST framework at request time.

DRF authenticates inside the view, tells nobody, and lets a throttle say only yes or no. So a few methods of each view
instance are wrapped while it serves a request.
"""

from functools import cache, wraps
from typing import Any

from django.http import HttpResponseBase
from rest_framework.exceptions import AuthenticationFailed, Throttled
from rest_framework.permissions import SAFE_METHODS

from ratelimits.exceptions import REFUSALS, RateLimited
from ratelimits.http import credentials, flow
from ratelimits.http.state import RequestState, current_request, forget_state, state_of
from ratelimits.utils.internals import unwrap


def is_view(view: Any) -> bool:
    """For what ``as_view()`` returns, and for an instance."""
    return hasattr(getattr(view, "cls", view), "check_throttles")


@cache
def install() -> None:
    """Watch every DRF view that runs inside the middleware or a decorator, whatever throttles it lists."""
    from rest_framework.views import APIView  # That module imports this one, through DRF's settings.

    initialize = APIView.initialize_request

    @wraps(initialize)
    def initialize_request(view: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        api_request = initialize(view, request, *args, **kwargs)
        if current_request.get() and (state := state_of(request)).will_close:
            _Watcher(view, api_request, state).watch_authentication()
        return api_request

    APIView.initialize_request = initialize_request  # type: ignore[method-assign,assignment]


def check(request: Any, view: Any, *, scopes: flow.Names = (), required: flow.Names = ()) -> bool:
    """Decide a request that DRF has authenticated. False means that a budget refuses; other refusals are raised."""
    state = state_of(request)
    allowed = flow.check(request, authenticated=True, scopes=scopes, required=required)
    if view is None:
        return allowed
    watcher = view.__dict__.get("_ratelimits") or _Watcher(view, request, state)
    watcher.checked = True
    if not state.will_close:
        watcher.close_with_view()
    if state.refusal and state.refusal.budget:
        watcher.watch_throttled()
    elif state.refusal:
        raise watcher.refusal()
    elif state.caller and state.caller.api_error:  # DRF raises it only once, and the site's function was the first.
        raise state.caller.api_error
    return allowed


def require(request: Any, view: Any, names: flow.Names = ()) -> None:
    if not check(request, view, required=names):
        raise _Watcher.refusal(view._ratelimits)


class _Watcher:
    """Stands in for methods of one view instance."""

    checked = False

    def __init__(self, view: Any, request: Any, state: RequestState) -> None:
        self._view, self._request, self._state = view, request, state
        self._handle_exception, view.handle_exception = view.handle_exception, self.handle_exception
        view._ratelimits = self

    def refusal(self) -> RateLimited:
        assert self._state.decision
        return RateLimited(self._state.decision)

    def handle_exception(self, error: Exception) -> Any:
        if isinstance(error, REFUSALS):
            return flow.answer_raised(unwrap(self._request), error)
        # Once a site's handler has written the response, a wrong token cannot be told from a missing one.
        if isinstance(error, AuthenticationFailed) and not (self._state.wrong_guesses or self._state.refusal):
            credentials.rejected(self._state)
        return self._handle_exception(error)

    def watch_authentication(self) -> None:
        view = self._view
        flow.enter_api(self._state, self._request)
        self._initial, view.initial = view.initial, self.initial
        if self._state.match.counts_credentials:
            self._authenticate, view.perform_authentication = view.perform_authentication, self.perform_authentication

    def initial(self, request: Any, *args: Any, **kwargs: Any) -> None:
        self._initial(request, *args, **kwargs)
        if not self.checked or self._state.refusal:
            require(request, self._view)

    def perform_authentication(self, request: Any) -> None:
        self._authenticate(request)
        # An anonymous POST may still carry a password for the view to check. A lazy view has not set `auth` yet.
        if hasattr(unwrap(request), "auth") and (request.successful_authenticator or request.method in SAFE_METHODS):
            credentials.accepted(self._state)

    def watch_throttled(self) -> None:
        self._view.throttled = self.throttled

    def throttled(self, request: Any, wait: float | None) -> None:
        """``wait`` is the longest of all the view's throttles. A view's own hook may answer in place of ours."""
        state, hook = self._state, type(self._view).throttled
        assert state.decision and state.refusal
        if wait and state.decision.retry_after and wait > state.decision.retry_after:
            state.set_refusal(state.refusal.lasting(round(wait * 1000)))
        if not hook.__module__.startswith("rest_framework."):
            try:
                hook(self._view, request, wait)
            except Exception as error:
                if type(error) is not Throttled or error.detail != Throttled(wait).detail:
                    state.rendered = state.refusal
                    raise
        raise self.refusal()

    def close_with_view(self) -> None:
        """For the throttle alone. An exception would get past it, so it cannot hold anything."""
        self._state.will_close = True
        self._finalize, self._view.finalize_response = self._view.finalize_response, self.finalize_response
        if self._state.reservation:
            flow.abandon(self._state)

    def finalize_response(self, *args: Any, **kwargs: Any) -> HttpResponseBase:
        response = flow.close(request := unwrap(self._request), self._finalize(*args, **kwargs))
        forget_state(request)
        return response
