"""Counting inside a site's SQLite transaction, whose locks would keep a second connection from committing."""

import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

from ratelimits.logs import report

_START = "SAVEPOINT ratelimits"


class _Transaction:
    """What Python cannot ask SQLite about the transaction that has just begun."""

    def __init__(self, raw: sqlite3.Connection, savepoints: Iterable[str] = ()) -> None:
        self.changes_before = raw.total_changes
        self.kept: list[tuple[str, Any]] = []
        # The statement that opened each savepoint, and how many statements had been kept by then.
        self.savepoints = dict.fromkeys([_START, *savepoints], 0)
        for statement in self.savepoints:
            raw.execute(statement)


def watch_transactions(connection: Any) -> None:
    if connection.vendor == "sqlite" and _watch not in connection.execute_wrappers:
        connection.execute_wrappers.insert(0, _watch)  # A site's `execute_wrapper` block pops the last.
        connection._rollback = partial(
            _roll_back, connection, connection._rollback
        )  # Django has no hook for a rollback.


def _watch(execute: Callable[..., Any], sql: str, params: Any, many: bool, context: dict[str, Any]) -> Any:
    result, connection = execute(sql, params, many, context), context["connection"]
    if sql.startswith("BEGIN"):
        connection.ratelimits_transaction = _Transaction(connection.connection)
    elif sql.startswith(("SAVEPOINT", "RELEASE", "ROLLBACK TO")) and (transaction := _current(connection)):
        verb, _, name = sql.partition("SAVEPOINT")
        if not verb:
            transaction.savepoints[sql] = len(transaction.kept)
        elif verb == "RELEASE ":
            transaction.savepoints.pop(f"SAVEPOINT{name}", None)
        elif (start := transaction.savepoints.get(f"SAVEPOINT{name}")) is not None:
            _repeat(connection, transaction.kept[start:])
    return result


def _current(connection: Any) -> _Transaction | None:
    """Only `atomic` sends a BEGIN that can be seen, and only if autocommit was on."""
    if connection.in_atomic_block and connection.commit_on_exit:
        return getattr(connection, "ratelimits_transaction", None)
    return None


def is_unwritten(connection: Any) -> bool:
    transaction = _current(connection)
    return transaction is not None and transaction.changes_before == connection.connection.total_changes


@contextmanager
def stepped_out(connection: Any, will_write: Callable[[], bool]) -> Iterator[None]:
    """End a transaction that has written nothing, and begin it again afterwards."""
    raw, savepoints = connection.connection, list(connection.ratelimits_transaction.savepoints)
    with connection.wrap_database_errors:
        raw.execute("COMMIT")
    try:
        yield
    finally:
        # A transaction that reads and then writes fails at once if another worker is counting. IMMEDIATE waits.
        mode = connection.transaction_mode or ("IMMEDIATE" if will_write() else "DEFERRED")
        try:
            raw.execute(f"BEGIN {mode}")
        except sqlite3.OperationalError:  # Still busy. The rest of the view must be atomic all the same.
            raw.execute("BEGIN")
        connection.ratelimits_transaction = _Transaction(raw, savepoints)


def keeps_counts(connection: Any) -> bool:
    """Whether a count written now outlasts a rollback. A test's rows must go with its transaction."""
    return bool(
        _current(connection) and connection.connection.in_transaction and not connection.atomic_blocks[0]._from_testcase
    )


def keep(connection: Any, sql: str, values: Any) -> None:
    """Have a statement repeated after each rollback that undoes it."""
    if keeps_counts(connection):
        connection.ratelimits_transaction.kept.append((sql, values))


def _roll_back(connection: Any, roll_back: Callable[[], None]) -> None:
    """Undo the site's writes and commit ours, without letting go of the lock that keeps other guesses waiting."""
    transaction = vars(connection).pop("ratelimits_transaction", None)
    try:
        if transaction and transaction.kept and connection.connection and connection.connection.in_transaction:
            connection.connection.execute(f"ROLLBACK TO {_START}")
            _repeat(connection, transaction.kept)
            connection.connection.commit()
    except sqlite3.Error:
        report("A sign-in's count could not be kept through a rollback.", exc_info=True)
    finally:
        roll_back()


def _repeat(connection: Any, statements: list[tuple[str, Any]]) -> None:
    with closing(connection.create_cursor()) as cursor:
        for sql, values in statements:
            cursor.execute(sql, values).fetchall()
