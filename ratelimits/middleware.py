"""The door for a whole site."""

from collections.abc import Callable
from typing import Any

from asgiref.sync import iscoroutinefunction, markcoroutinefunction
from django.http import HttpRequest, HttpResponseBase

from ratelimits.exceptions import REFUSALS
from ratelimits.http import credentials
from ratelimits.http.state import RequestState, serve
from ratelimits.throttling import add_door
from ratelimits.utils.aio import run_sync


class RateLimitMiddleware:
    """List it after ``AuthenticationMiddleware``."""

    sync_capable = async_capable = True

    def __init__(self, get_response: Callable[[HttpRequest], Any]) -> None:
        self.get_response = get_response
        self._aio = iscoroutinefunction(get_response)
        if self._aio:
            markcoroutinefunction(self)
            self.process_view = self._before_view  # type: ignore[assignment]

    def __call__(self, request: HttpRequest) -> Any:
        work = serve(request, self._aio, self.get_response)
        return work if self._aio else run_sync(work)

    def process_view(self, request: HttpRequest, *view: Any) -> HttpResponseBase | None:
        return run_sync(self._before_view(request))

    async def _before_view(self, request: HttpRequest, *view: Any) -> HttpResponseBase | None:
        visit = RequestState.of(request)
        if not await visit.admit(request, self._aio):
            return await visit.answer(request, self._aio)
        if (plan := visit.plan) and plan.endpoint and plan.endpoint.is_drf:
            if plan.counts_credentials:
                credentials.watch(plan.endpoint.view_class)
            if plan.needs_door:  # It may pick no throttle for this request, yet its late policies are left to one.
                add_door(plan.endpoint.view)
        return None

    def process_exception(self, request: HttpRequest, exception: Exception) -> HttpResponseBase | None:
        if not isinstance(exception, REFUSALS):
            return None
        visit = RequestState.of(request)
        visit.take_over(exception.decision)
        return run_sync(visit.answer(request, False))
