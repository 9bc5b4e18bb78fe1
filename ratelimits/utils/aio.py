"""One body of code for sync and async callers, inside ``engine`` and ``stores``.

Whatever may wait for the store is a coroutine that takes ``aio``. With ``aio`` true it waits on the event loop. With
``aio`` false it blocks instead and so never suspends, and `run_sync` runs it without a loop. A site's own code must not
run in such a coroutine: Django's error reports could not see its ``@sensitive_variables`` from there.
"""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


def run_sync(work: Coroutine[Any, Any, T]) -> T:
    try:
        work.send(None)
    except StopIteration as done:
        result: T = done.value
        return result
    raise RuntimeError("A coroutine given aio=False waited for the event loop.")


async def run_to_the_end(work: Coroutine[Any, Any, T]) -> T:
    """A client that leaves cancels its request. A store call cut short by that would strand a slot for its lease."""
    task = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        await asyncio.wait([task])
        raise
