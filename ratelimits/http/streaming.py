"""Keeping a request's slots until its response has been sent, or never will be."""

import weakref
from collections.abc import AsyncIterator, Iterator
from typing import Any

from django.core.handlers.asgi import ASGIRequest
from django.http import HttpRequest, HttpResponseBase, StreamingHttpResponse

from ratelimits.engine.reservations import Reservation
from ratelimits.utils.internals import call_when_closed

_FITS_SOCKET = 65_536


def is_small(response: Any) -> bool:
    """A small body is as good as sent. Freeing its slot first lets the client's next request find it free."""
    return not response.streaming and (not getattr(response, "is_rendered", True) or response.tell() <= _FITS_SOCKET)


def release_when_sent(reservation: Reservation, request: HttpRequest, response: HttpResponseBase) -> None:
    call_when_closed(request, reservation.close)
    # A response is dropped unclosed if the server rejects its headers. Under ASGI that also happens if its stream
    # raises, or if the client goes before it starts.
    owner: Any = response
    if isinstance(request, ASGIRequest) and isinstance(response, StreamingHttpResponse):
        watch: Any = _awatch if response.is_async else _watch
        owner = response.streaming_content = watch(reservation, response.streaming_content)
    reservation.owner = weakref.ref(owner)


def _watch(reservation: Reservation, chunks: Iterator[bytes]) -> Iterator[bytes]:
    try:
        yield from chunks
    except Exception:
        reservation.close()
        raise


async def _awatch(reservation: Reservation, chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    try:
        async for chunk in chunks:
            yield chunk
    except Exception:
        await reservation.aclose()
        raise
