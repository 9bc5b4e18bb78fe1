"""Writing to the site's SQLite database without making one of its transactions fail.

By default, a transaction takes its write lock only when it first writes. If it has read by then and another connection
holds that lock, it fails at once with "database is locked". A write that waits for it to end would be that connection.
"""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from django.db import OperationalError, transaction

_POLL_MS = 20


@contextmanager
def after_other_transactions(connection: Any) -> Iterator[None]:
    """Where that can happen, wait with no lock until the database is free, and keep it so for the block."""
    with ExitStack() as stack:
        if _could_fail_a_transaction(connection):
            _begin_when_free(connection, stack)
        yield


def _could_fail_a_transaction(connection: Any) -> bool:
    if connection.vendor != "sqlite" or connection.is_in_memory_db():
        return False
    mode = connection.settings_dict["OPTIONS"].get("transaction_mode") or "deferred"
    return mode.lower() == "deferred" and connection.get_autocommit()


def _begin_when_free(connection: Any, stack: ExitStack) -> None:
    with connection.cursor() as cursor:
        [timeout_ms] = cursor.execute("PRAGMA busy_timeout").fetchone()
        cursor.execute("PRAGMA busy_timeout = 0")
        mode = connection.transaction_mode
        connection.transaction_mode = "EXCLUSIVE"
        try:
            for left_ms in range(timeout_ms, 0, -_POLL_MS):
                try:
                    stack.enter_context(transaction.atomic(connection.alias))
                    return
                except OperationalError as error:
                    if left_ms <= _POLL_MS or "is locked" not in str(error):
                        raise
                time.sleep(_POLL_MS / 1000)
        finally:
            connection.transaction_mode = mode
            cursor.execute(f"PRAGMA busy_timeout = {timeout_ms}")
