"""One body of code for sync and async callers.

Whatever may wait is a coroutine that takes ``aio``. With ``aio`` true it waits on the event loop. With
``aio`` false it blocks instead and so never suspends, and `run_sync` runs it without a loop.
"""

from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from asgiref.sync import sync_to_async

T = TypeVar("T")


def run_sync(work: Coroutine[Any, Any, T]) -> T:
    try:
        work.send(None)
    except StopIteration as done:
        result: T = done.value
        return result
    raise RuntimeError("A coroutine given aio=False waited for the event loop.")


async def off_loop(aio: bool, function: Callable[..., T], *args: Any) -> T:
    """Call code that may use the database, on the thread where Django runs this request's sync code."""
    return await sync_to_async(function)(*args) if aio else function(*args)
