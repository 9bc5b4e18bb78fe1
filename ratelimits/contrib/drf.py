"""All that we do to Django REST framework at request time.

DRF authenticates inside the view, tells nobody, and lets a throttle say only yes or no. So a few methods of each view
instance are wrapped while it serves a request.
"""

from functools import cache, partial
from typing import Any

from django.http import HttpResponseBase
from rest_framework.exceptions import AuthenticationFailed, NotAuthenticated, PermissionDenied, Throttled
from rest_framework.permissions import SAFE_METHODS

from ratelimits.exceptions import REFUSALS, RateLimited
from ratelimits.http import credentials, flow
from ratelimits.http.state import RequestState, current_request, forget_state, state_of
from ratelimits.utils.internals import parsed_bodies, unwrap

# The modules whose authentication classes reject nothing but the `Authorization` header.
_READ_AUTHORIZATION = (
    "rest_framework.authentication",
    "rest_framework_simplejwt.authentication",
    "knox.auth",
    "oauth2_provider.contrib.rest_framework.authentication",
)


def is_view(view: Any) -> bool:
    """For what ``as_view()`` returns, and for an instance."""
    return hasattr(getattr(view, "cls", view), "check_throttles")


@cache
def install() -> None:
    """Watch every DRF view that runs inside the middleware or a decorator, whatever throttles it lists."""
    from rest_framework.views import APIView  # That module imports this one, through DRF's settings.

    own = vars(APIView).get("__init__")  # DRF defines none, but another package may have.

    def __init__(view: Any, *args: Any, **kwargs: Any) -> None:
        """The one method that every way of dispatching goes through."""
        wrapped = partial(own, view) if own else super(APIView, view).__init__
        wrapped(*args, **kwargs)
        if current_request.get():
            watch(view)

    APIView.__init__ = __init__  # type: ignore[method-assign,assignment]


def watch(view: Any) -> None:
    if not hasattr(view, "_ratelimits"):
        _Watcher(view).watch_initial()


def check(request: Any, view: Any, *, scopes: flow.Names = (), required: flow.Names = ()) -> bool:
    """Decide a request that DRF has authenticated. False means that a budget refuses; other refusals are raised."""
    state = state_of(request)
    allowed = flow.check(state, request, authenticated=True, scopes=scopes, required=required)
    if view is None:
        return allowed
    watcher = getattr(view, "_ratelimits", None) or _Watcher(view)
    watcher.checked = True
    if not state.will_close:
        watcher.close_with_view(state)
    if state.refusal and state.refusal.budget:
        watcher.watch_throttled()
    elif state.refusal:
        raise _refusal(state)
    elif state.caller and state.caller.api_error:  # DRF raises it only once, and the site's function was the first.
        raise state.caller.api_error
    return allowed


def require(request: Any, view: Any, names: flow.Names = ()) -> None:
    if not check(request, view, required=names):
        raise _refusal(state_of(request))


def _refusal(state: RequestState) -> RateLimited:
    assert state.decision
    return RateLimited(state.decision)


def _has_unknown_secret(request: Any, error: Exception) -> bool:
    """django-oauth-toolkit and djangorestframework-api-key treat a wrong secret as a missing one."""
    sent = " " in request.META.get("HTTP_AUTHORIZATION", "").strip() or hasattr(request, "ratelimits_sent_secrets")
    anonymous = isinstance(error, NotAuthenticated) or not request.authenticators
    return sent and anonymous and not hasattr(request, "_ratelimits_key")


def _rejected_token(request: Any) -> str | None:
    """What a view's authentication has checked."""
    modules = [type(authenticator).authenticate.__module__ for authenticator in request.authenticators]
    if all(module in _READ_AUTHORIZATION for module in modules):
        return credentials.known_tokens(request)
    return credentials.all_that_was_sent(request)


def _refreshed_token(request: Any, error: Exception) -> str | None:
    """What Simple JWT's refresh view has rejected. Any other view may have checked a password."""
    is_bad_jwt = getattr(error, "default_code", None) == "token_not_valid"
    return repr([parsed_bodies(request), request.COOKIES]) if is_bad_jwt else None


def _note_wrong_guess(state: RequestState, token: str | None = None) -> None:
    """Once a site's handler has written the response, a wrong token cannot be told from a missing one."""
    if not (state.wrong_guesses or state.refusal):
        credentials.rejected(state, token=token)


class _Watcher:
    """Stands in for methods of one view instance."""

    def __init__(self, view: Any) -> None:
        self._view = view
        self.checked = False
        self._handle_exception = view.handle_exception
        view.handle_exception = self.handle_exception
        view._ratelimits = self

    def handle_exception(self, error: Exception) -> Any:
        request = unwrap(self._view.request)
        state = state_of(request)
        if not state.will_close:
            return self._handle_exception(error)
        if isinstance(error, REFUSALS):
            return flow.answer_raised(state, request, error)
        if isinstance(error, AuthenticationFailed):
            _note_wrong_guess(state, _refreshed_token(self._view.request, error))
        return self._handle_exception(error)

    def watch_initial(self) -> None:
        self._initial = self._view.initial
        self._view.initial = self.initial

    def initial(self, request: Any, *args: Any, **kwargs: Any) -> None:
        """DRF authenticates here, and checks permissions and throttles."""
        view = self._view
        state = state_of(request)
        watching = state.will_close  # False for a request that the site's code has made up.
        if watching:
            flow.enter_api(state, request)
        if state.match.counts_credentials:
            self._authenticate = view.perform_authentication
            view.perform_authentication = self.perform_authentication
        try:
            self._initial(request, *args, **kwargs)
        except (AuthenticationFailed, NotAuthenticated, PermissionDenied) as error:
            # An async view handles it on the event loop, so count it here.
            if isinstance(error, AuthenticationFailed):
                _note_wrong_guess(state, credentials.all_that_was_sent(request))
            elif _has_unknown_secret(request, error):
                _note_wrong_guess(state, _rejected_token(request))
            raise
        if watching and (state.refusal or not self.checked):
            require(request, view)

    def perform_authentication(self, request: Any) -> None:
        try:
            self._authenticate(request)
        except AuthenticationFailed:
            _note_wrong_guess(state_of(request), _rejected_token(request))
            raise
        if not hasattr(unwrap(request), "auth"):  # A lazy view has not set it yet.
            return
        state = state_of(request)
        # An anonymous POST may still carry a password for the view to check, and middleware may have rejected a token.
        if request.successful_authenticator or (request.method in SAFE_METHODS and not state.wrong_guesses):
            credentials.accepted(state)

    def watch_throttled(self) -> None:
        self._view.throttled = self.throttled

    def throttled(self, request: Any, wait: float | None) -> None:
        """``wait`` is the longest of all the view's throttles. A view's own hook may answer in place of ours."""
        state = state_of(request)
        hook = type(self._view).throttled
        assert state.decision and state.refusal
        ours = state.decision.retry_after
        if wait and ours and wait > ours:
            state.set_refusal(state.refusal.lasting(round(wait * 1000), state.decision.now_ms))
        if not hook.__module__.startswith("rest_framework."):
            try:
                hook(self._view, request, wait)
            except Exception as error:
                if type(error) is not Throttled or error.detail != Throttled(wait).detail:
                    state.rendered = state.refusal
                    raise
        raise _refusal(state)

    def close_with_view(self, state: RequestState) -> None:
        """For the throttle alone. An exception would get past it, so it cannot hold a slot."""
        self._state = state
        state.will_close = True
        self._finalize = self._view.finalize_response
        self._view.finalize_response = self.finalize_response
        if state.reservation and not state.reservation.has_estimates:
            flow.abandon(state)

    def finalize_response(self, *args: Any, **kwargs: Any) -> HttpResponseBase:
        request = unwrap(self._view.request)
        response = flow.close(self._state, request, self._finalize(*args, **kwargs))
        forget_state(request)
        return response
