"""Keeping a request's slots until its response has been sent, or never will be."""

import weakref
from collections.abc import AsyncIterator, Iterator
from typing import Any

from django.core.handlers.asgi import ASGIRequest
from django.http import HttpRequest, HttpResponseBase, StreamingHttpResponse

from ratelimits.engine.reservations import Reservation
from ratelimits.utils.aio import run_sync

_FITS_SOCKET = 65_536


async def release_when_sent(holding: Reservation, request: HttpRequest, response: HttpResponseBase, aio: bool) -> None:
    # A small body is as good as sent. Freeing its slot first lets the client's next request find it free.
    if not response.streaming and sum(map(len, getattr(response, "_container", ()))) <= _FITS_SOCKET:
        await holding.release(aio)
        return
    close = request.close  # Django calls this when the response closes, even if middleware has replaced it.

    def release_and_close() -> None:
        run_sync(holding.release(False))
        close()

    request.close = release_and_close  # type: ignore[method-assign]
    # A response is dropped unclosed if the server rejects its headers. Under ASGI that also happens if its stream
    # raises, or if the client goes before it starts.
    owner: Any = response
    if isinstance(request, ASGIRequest) and isinstance(response, StreamingHttpResponse):
        watch: Any = _watch_async if response.is_async else _watch
        owner = response.streaming_content = watch(holding, response.streaming_content)
    holding.owner = weakref.ref(owner)


def _watch(holding: Reservation, chunks: Iterator[bytes]) -> Iterator[bytes]:
    try:
        yield from chunks
    except Exception:
        run_sync(holding.release(False))
        raise


async def _watch_async(holding: Reservation, chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    try:
        async for chunk in chunks:
            yield chunk
    except Exception:
        await holding.release(True)
        raise
