"""What we need of Django and DRF that they do not make public. Check these when supporting a new version."""

from collections.abc import Callable, Mapping
from typing import IO, Any

from django.http import HttpRequest, HttpResponseBase
from django.utils.functional import SimpleLazyObject


def unwrap(request: Any) -> HttpRequest:
    """Django's request, from under DRF's if need be."""
    found: HttpRequest = getattr(request, "_request", request)
    return found


def is_plainly_anonymous(request: HttpRequest) -> bool:
    """True where there is no user to load. Asking ``request.user`` costs more, and marks the session as used."""
    user = getattr(request, "user", None)
    if type(user) is not SimpleLazyObject:
        return user is None
    load = object.__getattribute__(user, "_setupfunc")
    if getattr(load, "__module__", "") != "django.contrib.auth.middleware":
        return False
    session = request.session
    return not session.accessed and session.session_key is None


def parsed_bodies(request: Any) -> list[Any]:
    """What Django and DRF have made of the body so far. Asking for it would make them read the body."""
    return [vars(unwrap(request)).get("_post"), vars(request).get("_full_data")]


def body_stream(request: HttpRequest) -> IO[bytes] | None:
    """None for a request that was made by hand."""
    return vars(request).get("_stream")


def replace_body_stream(request: HttpRequest, stream: IO[bytes]) -> None:
    vars(request)["_stream"] = stream
    if "wsgi.input" in request.META:
        request.META["wsgi.input"] = stream


def call_when_closed(request: HttpRequest, callback: Callable[[], object]) -> None:
    """Django closes the request when it closes the response, even one that middleware has replaced."""
    close = request.close

    def close_both() -> None:
        callback()
        close()

    request.close = close_both  # type: ignore[method-assign]


def set_headers_unchecked(response: HttpResponseBase, headers: Mapping[str, str]) -> None:
    """Only for ASCII text of our own making. Django's checks of it would add a tenth to the cost of a refusal."""
    store = response.headers._store
    for name, value in headers.items():
        store[name.lower()] = name, value


def keep_out_of_log(response: HttpResponseBase) -> None:
    response._has_been_logged = True  # type: ignore[attr-defined]
