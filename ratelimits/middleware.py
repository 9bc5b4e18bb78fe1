"""The entry point for a whole site."""

from collections.abc import Callable
from typing import Any

from asgiref.sync import iscoroutinefunction, markcoroutinefunction
from django.http import HttpRequest, HttpResponseBase

from ratelimits.contrib import drf
from ratelimits.exceptions import REFUSALS
from ratelimits.http import flow
from ratelimits.http.state import state_of


class RateLimitMiddleware:
    """List it after ``AuthenticationMiddleware``."""

    sync_capable = async_capable = True

    def __init__(self, get_response: Callable[[HttpRequest], Any]) -> None:
        self.get_response = get_response
        self.async_mode = iscoroutinefunction(get_response)
        if self.async_mode:
            markcoroutinefunction(self)
            self.process_view = self.aprocess_view  # type: ignore[assignment]
        drf.install()

    def __call__(self, request: HttpRequest) -> Any:
        return (flow.aserve if self.async_mode else flow.serve)(request, self.get_response)

    def process_view(self, request: HttpRequest, view: Any, args: Any, kwargs: Any) -> HttpResponseBase | None:
        state = state_of(request)
        allowed = flow.check(state, request, authenticated=flow.is_plain(view, request))
        return None if allowed else flow.refuse(state, request)

    async def aprocess_view(self, request: HttpRequest, view: Any, args: Any, kwargs: Any) -> HttpResponseBase | None:
        state = state_of(request)
        allowed = await flow.acheck(state, request, authenticated=flow.is_plain(view, request))
        return None if allowed else await flow.arefuse(state, request)

    def process_exception(self, request: HttpRequest, exception: Exception) -> HttpResponseBase | None:
        if not isinstance(exception, REFUSALS):
            return None
        state = state_of(request)
        state.add(exception.decision)
        return flow.refuse(state, request)
