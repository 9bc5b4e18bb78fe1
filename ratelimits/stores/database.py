"""Counts in a table of the site's PostgreSQL, MariaDB or MySQL database."""

import asyncio
import random
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import Any, cast

from django.db import connections
from django.utils.translation import gettext_noop

from ratelimits.core.translation import Translatable
from ratelimits.stores import short_ledger
from ratelimits.stores.base import Change, LastSeen, LockingStore, StoreError, T
from ratelimits.stores.database_queue import Call, CallQueue
from ratelimits.stores.database_table import ABSENT, SWEEP_ROWS, MySQLTable, PostgresTable, Row, Table
from ratelimits.utils.clock import next_minute
from ratelimits.utils.threads import Job

TABLES = {"postgresql": PostgresTable, "mysql": MySQLTable}
SWEEP_EVERY = 60.0
_SWEEP_DELAY = 1.0  # So that a short command does not exit in the middle of a sweep.
_LONGEST_SCAN = 10.0
_MYSQL_DEADLOCK = 1213


class _LostRace(Exception):
    """Another process wrote these keys between our read and our write."""

    def __init__(self, keys: set[str]) -> None:
        self.keys = keys


class DatabaseStore(LockingStore):
    """A process decides on one connection. Calls that find it in use queue up, and then share one statement.
    So a crowd on one budget costs the database no more than one caller does.

    A decision is worked out from the rows as this process last saw them, and written on condition that they are
    still so. A failure is a `StoreDown` unless a write was sent and the server did not reject it.
    """

    reach = gettext_noop("all machines")
    run_ledger = staticmethod(short_ledger.run)

    def __init__(self, alias: str, timeout: float) -> None:
        super().__init__()
        self.description = Translatable(gettext_noop("database %(alias)r"), alias=alias)
        self._timeout = timeout
        self._open = partial(TABLES[connections[alias].vendor], alias)
        self._patience = timeout + 5  # While the database keeps answering, others' writes are no outage.
        self._table: Table | None = None
        self._proven: Table | None = None  # The last connection on which a statement succeeded.
        self._queue = CallQueue(2 * self._patience)
        self._versions = random.Random()  # Not the module's own, which a site may seed alike in all processes.
        self._seen = LastSeen[Row]()
        self._contested: set[str] = set()  # Keys that other processes write too, so that reading first is quicker.
        self._sweeping = Job("expiry", _SWEEP_DELAY, self._sweep)
        self._sweep_at = 0.0

    def update(self, keys: Sequence[str], change: Change[T], now: int = 0) -> T:
        call = Call(keys, change, now)
        self._queue.add(call)
        self._work_until_answered(call)
        return cast(T, call.result())

    async def aupdate(self, keys: Sequence[str], change: Change[T], now: int = 0) -> T:
        """The call is queued at once, so that threads that wait for a hot budget can answer it meanwhile."""
        answered: Future[None] = Future()
        answered.set_running_or_notify_cancel()  # The call may share a statement, so it cannot be cancelled.
        call = Call(keys, change, now)
        call.on_answer = partial(answered.set_result, None)
        self._queue.add(call)
        self._waiters.submit(self._work_until_answered, call)
        await asyncio.wrap_future(answered)
        return cast(T, call.result())

    def _work_until_answered(self, call: Call) -> None:
        while not call.is_answered and (batch := self._queue.wait_for_turn(call)):
            self._take_turn(batch)

    def _take_turn(self, calls: list[Call]) -> None:
        """Answer each of the calls, or put it back in the queue."""
        lost: list[Call] = []
        hot_keys: set[str] = set()
        try:
            for call, result in zip(calls, self._carry_out(calls), strict=True):
                call.answer(result)
        except _LostRace as race:
            hot_keys = race.keys
            for call in calls:
                if time.monotonic() - call.made_at < self._patience:
                    lost.append(call)
                else:
                    call.fail("Other processes kept writing the same budget.")
        except Exception as error:  # Each driver has its own.
            # Those in the queue fail too. Otherwise each would wait for its own timeout.
            for call in calls + self._queue.take_all():
                call.fail(self._describe(error))
        except BaseException:
            _note_write(calls)
            for call in calls:
                call.fail("The thread that carried the call was interrupted.")
            raise
        finally:
            self._queue.end_turn(lost, hot_keys)

    def _describe(self, error: Exception) -> str:
        if isinstance(error, TimeoutError):
            return f"No answer within {self._timeout} s"
        advice = ". Run `migrate`" if type(error).__name__ in ("UndefinedTable", "ProgrammingError") else ""
        return (str(error).partition("\n")[0] or repr(error)) + advice

    def _connected(self) -> Table:
        if not self._table or self._table.connection.is_closed:
            self._table = self._open(self._timeout)
        if self._table is not self._proven:
            self._table.connection.wait_until_open()
        return self._table

    def _exchange(
        self, calls: list[Call], old: dict[str, Row], new: dict[str, Row], *, reread: bool = True
    ) -> dict[str, Row]:
        """`Table.exchange`, tried again on a new connection if one that used to work has broken."""
        table = self._connected()
        try:
            rows = table.exchange(old, new, reread=reread)
        except Exception as error:
            is_rejected = table.is_writing and table.connection.is_rejection(error)
            is_in_doubt = table.is_writing and not is_rejected
            if is_in_doubt:
                _note_write(calls)  # Even if a read does not find it, it may still be on its way.
            table.connection.close()
            if table.connection.silence() >= table.connection.statement_timeout:
                raise TimeoutError from error
            would_fail_again = is_rejected and error.args[0] != _MYSQL_DEADLOCK
            if would_fail_again or table is not self._proven:
                raise
            # A write that took place after all is not repeated, since the rows are no longer the old ones.
            rows = self._exchange(calls, old, new)
            if is_in_doubt and all(rows[key].version not in (old[key].version, new[key].version) for key in new):
                raise StoreError("The connection broke during a write, which may have taken place.") from error
            return rows
        except BaseException:
            table.connection.close()  # Its answer may yet come.
            raise
        self._proven = table
        return rows

    def _carry_out(self, calls: list[Call]) -> list[Any]:
        """Each call's result. It raises `_LostRace` rather than keep the connection for a further try."""
        table = self._connected()
        seen = {key: self._seen.get(key, ABSENT) for call in calls for key in call.keys}
        rows = seen
        hot_keys = self._queue.hot_keys(calls[0])
        is_likely_stale = bool(hot_keys) or not self._contested.isdisjoint(rows)
        # A doubtful connection starts with a read too, because a read can always be repeated.
        is_fresh = is_likely_stale or table.connection.may_be_broken()
        if is_fresh:
            rows = self._exchange(calls, rows, {})
            self._contested -= {key for key in rows if rows[key] == seen[key]}
        while True:
            results, writes = self._decide(calls, rows, table.connection.now())
            if is_fresh and not writes:
                break
            expected = rows
            rows = self._exchange(calls, expected, writes, reread=not hot_keys)
            was_written = any(rows[key].version == row.version for key, row in writes.items())
            if was_written:
                _note_write(calls)
                break
            if writes:
                changed = hot_keys | {key for key in rows if rows[key].value != expected[key].value}
                self._contested |= changed
                if is_fresh:
                    self._remember(rows)
                    raise _LostRace(changed)
            is_fresh = True
        self._remember(rows)
        if time.monotonic() > self._sweep_at:
            self._sweep_at = time.monotonic() + SWEEP_EVERY
            self._sweeping.ask()
        return results

    def _remember(self, rows: dict[str, Row]) -> None:
        for key, row in rows.items():
            self._seen.put(key, row)
        if len(self._contested) > len(self._seen):
            self._contested.clear()

    def _decide(self, calls: list[Call], rows: dict[str, Row], clock: int) -> tuple[list[Any], dict[str, Row]]:
        """Each call's result, if the table holds these rows, and the rows to write."""
        results = []
        writes: dict[str, Row] = {}
        for call in calls:
            now = call.now or clock
            old = [writes.get(key) or rows[key] for key in call.keys]
            values = [row.value if row.value and row.expires_ms > now else None for row in old]
            result, changed = call.change(values, now)
            results.append(result)
            for at, (value, expiry) in changed.items():
                if value or old[at].value:
                    expires_ms = next_minute(expiry) if value else old[at].expires_ms
                    version = 2 + self._versions.getrandbits(62)  # 0 and 1 stand for rows that are absent.
                    writes[call.keys[at]] = Row(version, expires_ms, value)
        return results, writes

    @contextmanager
    def _table_for_scan(self) -> Iterator[Table]:
        """On a connection of its own, so that no decision queues behind the scan."""
        table = self._open(_LONGEST_SCAN)
        with closing(table.connection):
            table.connection.wait_until_open()
            yield table

    def _sweep(self) -> None:
        with suppress(Exception), self._table_for_scan() as table:  # Decisions report an outage.
            while table.sweep() == SWEEP_ROWS:
                time.sleep(0.05)

    def find(self, text: str, most: int) -> list[str]:
        self.read(["probe"])  # This reports an outage within the timeout, where a scan would wait much longer.
        try:
            with self._table_for_scan() as table:
                return table.find(text, most)
        except Exception as error:
            raise StoreError(str(error) or repr(error)) from error


def _note_write(calls: list[Call]) -> None:
    """From now on, a failure of these calls must not say that they were not carried out."""
    for call in calls:
        call.may_have_run = True
