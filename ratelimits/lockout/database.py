"""Writing outside the site's transaction, where other workers see a count at once and no rollback loses it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from django.db import connections, router

from ratelimits.isolation import under_test
from ratelimits.lockout.sqlite import is_unwritten, stepped_out
from ratelimits.models import SignInCounter


def site_connection() -> Any:
    return connections[router.db_for_write(SignInCounter)]


def in_transaction(connection: Any) -> bool:
    if connection.vendor == "sqlite":  # Django does not know when `stepped_out` has ended one.
        return bool(connection.connection and connection.connection.in_transaction)
    return bool(connection.in_atomic_block or not connection.get_autocommit())


def may_roll_back(connection: Any) -> bool:
    """Whether the site's code may undo what is written now. The blocks of a ``TestCase`` are not its code."""
    return in_transaction(connection) and not all(block._from_testcase for block in connection.atomic_blocks)


@contextmanager
def apart(will_write: Callable[[], bool] = bool) -> Iterator[Any]:
    """A connection that commits each statement or, where none can be had, the site's own. Uses may nest.

    ``will_write`` is asked at the end whether the site's transaction is about to write.
    """
    connection = site_connection()
    # A test's rows must go with its transaction.
    if not in_transaction(connection) or any(block._from_testcase for block in connection.atomic_blocks):
        yield connection
    elif connection.vendor != "sqlite":
        with _second(connection) as second:
            yield second
    elif is_unwritten(connection):
        with stepped_out(connection, will_write):
            yield connection
    else:
        yield connection


@contextmanager
def _second(connection: Any) -> Iterator[Any]:
    if (second := getattr(connection, "ratelimits_second", None)) is None:
        second = connection.ratelimits_second = connection.copy()
        second.settings_dict["AUTOCOMMIT"] = True
        # Requests that each hold one of a pool's connections would wait on each other for another.
        second.settings_dict["OPTIONS"].pop("pool", None)
        second.in_use = False
    if second.in_use:
        yield second
        return
    second.close_if_unusable_or_obsolete()
    second.in_use = True
    try:
        yield second
    finally:
        second.in_use = False
        if second.settings_dict["CONN_MAX_AGE"] == 0 or under_test():
            second.close()
