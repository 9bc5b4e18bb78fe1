"""The door for Django REST framework's views."""

from typing import Any

from django.http import HttpRequest, HttpResponseBase
from rest_framework.throttling import BaseThrottle

from ratelimits.core.decision import Decision
from ratelimits.exceptions import REFUSALS, RateLimited
from ratelimits.http.state import RequestState, unwrap
from ratelimits.utils.aio import run_sync
from ratelimits.utils.urlconf import as_names


class PolicyThrottle(BaseThrottle):
    """Enforces the policies that cover the request's route, and those in the view's ``throttle_scope``."""

    enforces_policies = True

    def allow_request(self, request: Any, view: Any) -> bool:
        admit_to_api(request, view, as_names(getattr(view, "throttle_scope", None)))
        return True


def admit_to_api(request: Any, view: Any, names: tuple[str, ...], required: bool = False) -> None:
    """Raise `RateLimited` unless the request, which DRF has authenticated, may go on."""
    visit = RequestState.of(request)
    allowed = run_sync(visit.admit(request, False, names, required, identified=True))
    if not (allowed and visit.owned):
        _Exit(visit, view)
    if not allowed and visit.decision:
        raise RateLimited(visit.decision)
    if visit.api_error:
        raise visit.api_error


def check_throttles(request: Any) -> None:
    """Stands in for this method in a view that needs a door and may have no `PolicyThrottle`."""
    view = request.parser_context["view"]
    type(view).check_throttles(view, request)
    admit_to_api(request, view, ())


def add_door(view: Any) -> bool:
    """Make sure that what ``as_view()`` returned has a door once DRF has authenticated. False if it is not DRF's."""
    if is_api := hasattr(getattr(view, "cls", None), "check_throttles"):
        # An APIView is built from the first of these, a ViewSet from the second.
        for options in (getattr(view, "view_initkwargs", {}), getattr(view, "initkwargs", {})):
            options["check_throttles"] = check_throttles
    return is_api


async def answer_raised(visit: RequestState, request: HttpRequest, decision: Decision, aio: bool) -> HttpResponseBase:
    """Answer a refusal that the view raised, and do to ``ATOMIC_REQUESTS`` what the exception would have done."""
    from rest_framework.views import set_rollback  # That module imports this one, through DRF's settings.

    visit.take_over(decision)
    response = await visit.answer(request, aio)  # First, since a site's template may read the database.
    set_rollback()
    return response


class _Exit:
    """Stands in for two methods of one view instance, since DRF lets a throttle say only yes or no."""

    __slots__ = ("_finalize", "_handle", "_request", "_visit")

    def __init__(self, visit: RequestState, view: Any) -> None:
        self._visit, self._request, self._handle = visit, unwrap(view.request), view.handle_exception
        view.handle_exception = self.handle_exception
        if not visit.owned:
            visit.owned = True
            self._finalize, view.finalize_response = view.finalize_response, self.finalize_response
            if visit.holding:  # An exception would get past us, so only the middleware can hold anything.
                visit.abandon()

    def handle_exception(self, exc: Exception) -> Any:
        if not isinstance(exc, REFUSALS):
            return self._handle(exc)
        if exc.decision is self._visit.decision:
            return run_sync(self._visit.answer(self._request, False))
        return run_sync(answer_raised(self._visit, self._request, exc.decision, False))

    def finalize_response(self, *args: Any, **kwargs: Any) -> HttpResponseBase:
        return run_sync(self._visit.leave(self._request, self._finalize(*args, **kwargs), False))
