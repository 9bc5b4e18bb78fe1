"""After a graceful stop, uvicorn ends its process by raising SIGTERM again, so Python runs no exit handlers."""

from typing import Any

from asgiref.sync import sync_to_async
from uvicorn import Server

from ratelimits.utils.threads import exit_handlers


def install() -> None:
    """Make our own handlers run once the last request has been answered."""
    shutdown = Server.shutdown

    async def wrapper(*args: Any, **kwargs: Any) -> None:
        await shutdown(*args, **kwargs)
        for handler in exit_handlers:
            await sync_to_async(handler)()

    Server.shutdown = wrapper  # type: ignore[method-assign]
