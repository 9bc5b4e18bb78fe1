"""Putting a responder's work on a response, with what holds for every responder."""

from django.http import HttpRequest, HttpResponse, HttpResponseBase
from django.http.response import ResponseHeaders

from ratelimits.core.decision import Decision, Refusal
from ratelimits.responses import Responder
from ratelimits.utils.log import report

_EXPOSE = "Access-Control-Expose-Headers"
_FAILED = "The responder %s failed, so the default one answers."


class _Exposing(ResponseHeaders):
    """CORS middleware further out assigns its own list of exposed headers. This makes that an addition."""

    def __setitem__(self, key: str, value: str | bytes | int) -> None:
        if key.lower() == _EXPOSE.lower() and key in self and isinstance(value, str):
            value = ", ".join(dict.fromkeys(name.strip() for name in f"{self[key]},{value}".split(",")))
        super().__setitem__(key, value)


def _set_unchecked(response: HttpResponseBase, headers: dict[str, str]) -> None:
    """For our own words and numbers, which need none of Django's checks."""
    stored = response.headers._store
    for name in headers:
        stored[name.lower()] = name, headers[name]


def add_headers(responder: Responder, request: HttpRequest, decision: Decision, response: HttpResponseBase) -> None:
    try:
        headers = responder.headers(request, decision)
        if type(responder) is Responder:
            _set_unchecked(response, headers)
        else:
            for name, value in headers.items():
                response.headers[name] = value
    except Exception:  # A site's responder must not turn a response into a 500.
        if type(responder) is _PlainResponder:
            raise
        report(_FAILED, type(responder).__name__, exc_info=True)
        return add_headers(_PlainResponder(), request, decision, response)
    if "HTTP_ORIGIN" in request.META and (headers or decision.refusal):
        response.headers = _Exposing(dict(response.headers))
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
    wait = decision.retry_after
    _set_unchecked(
        response, {"Cache-Control": "no-store", "Retry-After": str(wait)} if wait else {"Cache-Control": "no-store"}
    )
    # Django would log each refusal with its raw path. Ours are logged within bounds, without it.
    response._has_been_logged = True  # type: ignore[attr-defined]
    return response


class _PlainResponder(Responder):
    template_name = None


def take_place(source: HttpResponseBase, target: HttpResponseBase) -> None:
    """Give a refusal the CORS headers of the response that it replaces, and that one's files to close."""
    target._resource_closers += source._resource_closers  # type: ignore[attr-defined]
    for name, value in source.items():
        if name.lower().startswith("access-control-") or name.lower() == "vary":
            target[name] = value
