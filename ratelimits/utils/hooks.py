"""Where an adapter can change how we use the site's process. ``contrib/test_runners.py`` replaces these."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

under_test = False  # Then no background job writes, so whatever a test may read is written at once.


def before_use() -> None:
    """Called before the store is opened or the rules are read."""


def own_queries(alias: str, *, optional: bool = False) -> AbstractContextManager[Any]:
    """Wraps the queries that we add to the site's own work. An ``optional`` block may be cut short."""
    return nullcontext()


def in_transaction(connection: Any) -> bool:
    """Whether the site could roll back what is written now."""
    return bool(connection.in_atomic_block or not connection.get_autocommit())


def is_beside_test(connection: Any) -> bool:
    """Whether a test's transaction is open on another connection, so that a write might wait for it for ever."""
    return False


def is_deployed() -> bool:
    """Whether the system checks are looking at the site's real tables and store."""
    return True
