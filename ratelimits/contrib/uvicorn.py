"""After a graceful stop, uvicorn ends its process by raising SIGTERM again, so Python runs no exit handlers."""

import asyncio
import threading
from typing import Any

from uvicorn import Server

from ratelimits.utils.threads import exit_handlers

_LONGEST_WAIT = 10  # Seconds. A database may never answer, and meanwhile uvicorn heeds no further signal.


def _run_handlers() -> None:
    for handler in exit_handlers:
        handler()


def install() -> None:
    """Make our own handlers run once the last request has been answered."""
    shutdown = Server.shutdown

    async def wrapper(*args: Any, **kwargs: Any) -> None:
        await shutdown(*args, **kwargs)
        thread = threading.Thread(target=_run_handlers, daemon=True)
        thread.start()
        await asyncio.to_thread(thread.join, _LONGEST_WAIT)

    Server.shutdown = wrapper  # type: ignore[method-assign]
