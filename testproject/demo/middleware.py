"""Two of the sites do not publish which policy refused a request. The home page asks, to link to the right one."""

from collections.abc import Callable
from typing import Any

from django.dispatch import receiver
from django.http import HttpRequest, HttpResponse

from ratelimits.signals import request_refused


@receiver(request_refused)
def note_refusal(request: Any, decision: Any, **kwargs: Any) -> None:
    if request:
        request.refused_by = decision.refusal.policy


def name_refusing_policy(get_response: Callable[[HttpRequest], HttpResponse]) -> Callable[[HttpRequest], HttpResponse]:
    def middleware(request: HttpRequest) -> HttpResponse:
        response = get_response(request)
        if "X-Demo" in request.headers and (policy := getattr(request, "refused_by", None)):
            response["X-Demo-Policy"] = policy
        return response

    return middleware
