"""Putting a responder's work on a response, with what holds for every responder."""

from collections.abc import Collection
from typing import Any

from django.http import HttpRequest, HttpResponse, HttpResponseBase
from django.http.response import ResponseHeaders

from ratelimits.core.decision import Decision, Refusal
from ratelimits.responses import Responder
from ratelimits.utils.internals import call_when_closed, keep_out_of_log, set_headers_unchecked
from ratelimits.utils.log import report

REQUEST_ID_HEADER = "X-Refused-Request-Id"  # Not X-Request-Id, which proxies and sites set to ids of their own.
_EXPOSE = "Access-Control-Expose-Headers"
_FAILED = "The responder %s failed, so the default one answers."


class _LimitHeaders(ResponseHeaders):
    """Django's caches pickle a response. Our headers describe one caller, so they are left out."""

    ours: Collection[str]

    def __reduce__(self) -> tuple[Any, ...]:
        return ResponseHeaders, ({name: value for name, value in self.items() if name not in self.ours},)


class _ExposedLimitHeaders(_LimitHeaders):
    """CORS middleware further out assigns its own list of exposed headers. This makes that an addition."""

    def __setitem__(self, key: str, value: str | bytes | int) -> None:
        if key.lower() == _EXPOSE.lower() and key in self and isinstance(value, str):
            value = ", ".join(dict.fromkeys(name.strip() for name in f"{self[key]},{value}".split(",")))
        super().__setitem__(key, value)


def add_headers(responder: Responder, request: HttpRequest, decision: Decision, response: HttpResponseBase) -> None:
    try:
        headers = responder.headers(request, decision)
        if decision.refusal and decision.refusal.request_id:
            headers = {**headers, REQUEST_ID_HEADER: decision.refusal.request_id}
        if type(responder) is Responder:
            set_headers_unchecked(response, headers)
        else:
            for name, value in headers.items():
                response.headers[name] = value
    except Exception:  # A site's responder must not turn a response into a 500.
        if type(responder) is _PlainResponder:
            raise
        report(_FAILED, type(responder).__name__, exc_info=True)
        return add_headers(_PlainResponder(), request, decision, response)
    all_headers: Any = response.headers
    all_headers.__class__, all_headers.ours = _LimitHeaders, headers  # Cheaper than a copy.
    if "HTTP_ORIGIN" in request.META and (headers or decision.refusal):
        all_headers.__class__ = _ExposedLimitHeaders
        response.headers[_EXPOSE] = ", ".join([*headers, "Retry-After"])
    return None


def refusal_response(responder: Responder, request: HttpRequest, decision: Decision, refusal: Refusal) -> HttpResponse:
    try:
        response = responder.refuse(request, decision, refusal)
        if not isinstance(response, HttpResponseBase):
            raise TypeError("refuse() must return a response.")
    except Exception:  # A site's responder or template must not turn a refusal into a 500.
        report(_FAILED, type(responder).__name__, exc_info=True)
        response = _PlainResponder().refuse(request, decision, refusal)
    headers = {"Cache-Control": "no-store"}
    if wait := decision.retry_after:
        headers["Retry-After"] = str(wait)
    set_headers_unchecked(response, headers)
    keep_out_of_log(response)  # Django would log each refusal with its raw path. Ours are logged within bounds.
    return response


class _PlainResponder(Responder):
    template_name = None


def take_place(request: HttpRequest, replaced: HttpResponseBase, refusal: HttpResponseBase) -> HttpResponseBase:
    """Give a refusal the CORS headers of the response that it replaces, and see that one's file closed."""
    if replaced.streaming:
        call_when_closed(request, replaced.close)
    for name, value in replaced.items():
        if name.lower().startswith("access-control-") or name.lower() == "vary":
            refusal[name] = value
    return refusal
