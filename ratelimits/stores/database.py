"""Counts in a table of the site's PostgreSQL, MariaDB or MySQL database."""

import random
import secrets
import threading
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar, cast

from django.db import connections
from django.utils.translation import gettext_noop

from ratelimits.core.translation import Translatable
from ratelimits.stores.base import Change, LastSeen, LockingStore, StoreDown, StoreError
from ratelimits.stores.database_table import ABSENT, SWEEP_ROWS, PostgresTable, Row, Table
from ratelimits.utils.threads import Job

T = TypeVar("T")

TABLES = {"postgresql": PostgresTable, "mysql": Table}
SWEEP_EVERY = 60.0
_SWEEP_DELAY = 1.0  # So that a short command does not exit in the middle of one.
_LONGEST_SCAN = 10.0
_MOST_CALLS = 64
_MYSQL_DEADLOCK = 1213  # The statement has changed nothing.
_NO_RESULT = object()


@dataclass(slots=True)
class _Call:
    keys: Sequence[str]
    change: Change[Any]
    now: int
    is_done: bool = False
    result: Any = _NO_RESULT
    error: StoreError | None = None


class DatabaseStore(LockingStore):
    """A process has one connection. Calls that find it in use queue up, and then share one statement, in order.
    So a crowd on one budget costs the database no more than one caller does.

    A decision is worked out from the rows as this process last saw them, and written on condition that they are
    still so.
    """

    reach = gettext_noop("all machines")

    def __init__(self, alias: str, timeout: float) -> None:
        super().__init__()
        self.description, self._timeout = Translatable(gettext_noop("database %(alias)r"), alias=alias), timeout
        self._open = partial(TABLES[connections[alias].vendor], alias)
        self._patience = timeout + 5  # While the database keeps answering, others' writes are no outage.
        self._table: Table | None = None
        self._proven: Table | None = None  # The last connection on which a statement succeeded.
        self._queue: list[_Call] = []
        self._lock, self._is_busy = threading.Lock(), False
        self._turn = threading.Condition(self._lock)
        self._seen = LastSeen[Row]()
        self._contested: set[str] = set()  # Keys that other processes write too, so that reading first is quicker.
        self._sweeping, self._sweep_at = Job("expiry", _SWEEP_DELAY, self._sweep), 0.0

    def update(self, keys: Sequence[str], change: Change[T], now: int = 0) -> T:
        call = _Call(keys, change, now)
        with self._lock:
            is_free = not (self._is_busy or self._queue)
            if is_free:
                self._is_busy = True
            else:
                self._queue.append(call)
        if is_free:
            self._answer([call])
        while not call.is_done and (calls := self._wait_for_turn(call)):
            self._answer(calls)
        if call.result is _NO_RESULT:
            raise call.error or StoreError("The thread that carried the call was interrupted.")
        return cast(T, call.result)

    def _wait_for_turn(self, call: _Call) -> list[_Call]:
        """The calls that this thread is to answer, or none once its own has been answered."""
        with self._turn:
            if not self._turn.wait_for(lambda: call.is_done or not self._is_busy, 2 * self._patience):
                raise StoreError("The connection stayed busy.")
            if call.is_done:
                return []
            calls, self._queue, self._is_busy = self._queue[:_MOST_CALLS], self._queue[_MOST_CALLS:], True
            return calls

    def _answer(self, calls: list[_Call]) -> None:
        table = None
        try:
            table = self._connected()
            for call, result in zip(calls, self._carry_out(calls, table), strict=True):
                call.result = result
        except Exception as error:  # Each driver has its own.
            failure = self._describe(error)
            with self._lock:
                self._failures += 1
                for call in calls:
                    call.error = StoreError(failure) if table else StoreDown(failure)
                for call in self._queue:  # They must not each wait as long again.
                    call.error = StoreDown(failure)
                calls, self._queue = calls + self._queue, []
        finally:
            with self._lock:
                for call in calls:
                    call.is_done = True
                self._is_busy = False
                self._turn.notify_all()

    def _describe(self, error: Exception) -> str:
        if isinstance(error, TimeoutError):
            return f"No answer within {self._timeout} s"
        advice = ". Run `migrate`" if type(error).__name__ in ("UndefinedTable", "ProgrammingError") else ""
        return (str(error).partition("\n")[0] or repr(error)) + advice

    def _connected(self) -> Table:
        if not self._table or self._table.is_closed:
            self._table = self._open(self._timeout)
        if self._table is not self._proven:
            self._table.wait_until_open()
        return self._table

    def _exchange(self, old: dict[str, Row], new: dict[str, Row]) -> dict[str, Row]:
        table = self._connected()
        try:
            rows = table.exchange(old, new)
        except Exception as error:
            table.close()
            if table.silence() >= self._timeout:
                raise TimeoutError from error
            if table is not self._proven:
                raise
            # A write that took place after all is not repeated, since the rows are no longer the old ones.
            rows = self._exchange(old, new)
            is_unknown = new and all(rows[key].version not in (old[key].version, new[key].version) for key in new)
            if is_unknown and error.args[:1] != (_MYSQL_DEADLOCK,):
                raise StoreError("The connection broke during a write, which may have taken place.") from error
            return rows
        except BaseException:
            table.close()  # Its answer may yet come.
            raise
        self._proven = table
        return rows

    def _carry_out(self, calls: list[_Call], table: Table) -> list[Any]:
        started, misses = time.monotonic(), 0
        rows = seen = {key: self._seen.get(key, ABSENT) for call in calls for key in call.keys}
        if is_read := not self._contested.isdisjoint(rows) or table.may_be_broken():  # A read can always be repeated.
            rows = self._exchange(rows, {})
            self._contested -= {key for key in rows if rows[key] == seen[key]}
        while True:
            results, writes = self._decide(calls, rows, table.now())
            if is_read and not writes:
                break
            rows, is_read = self._exchange(tried := rows, writes), True
            if any(rows[key].version == row.version for key, row in writes.items()):
                break
            if (waited := time.monotonic() - started) > self._patience:
                raise StoreError("Other processes kept writing the same budget.")
            if writes:
                self._contested |= {key for key in rows if rows[key] != tried[key]}
                misses += 1
            if misses > 1:  # Other processes are writing these rows now. Make way, so that fewer statements are lost.
                time.sleep(random.uniform(0, 0.04 if waited < 0.15 else 0.01))  # Who has waited long goes first.
                rows = self._exchange(rows, {})
        for key, row in rows.items():
            self._seen.put(key, row)
        if len(self._contested) > len(self._seen):
            self._contested.clear()
        if started > self._sweep_at:
            self._sweep_at = started + SWEEP_EVERY
            self._sweeping.ask()
        return results

    def _decide(self, calls: list[_Call], rows: dict[str, Row], clock: int) -> tuple[list[Any], dict[str, Row]]:
        """Each call's result, if the table holds these rows, and the rows to write."""
        results = []
        writes: dict[str, Row] = {}
        for call in calls:
            now, old = call.now or clock, [writes.get(key) or rows[key] for key in call.keys]
            result, changed = call.change([row.value or None if row.expires_ms > now else None for row in old], now)
            results.append(result)
            for at, (value, expiry) in changed.items():
                if value or old[at].value:
                    expiry = expiry + -expiry % 60_000 if value else old[at].expires_ms
                    writes[call.keys[at]] = Row(2 + secrets.randbits(62), expiry, value)
        return results, writes

    def _sweep(self) -> None:
        """On a connection of its own, like `find`, so that no decision queues behind it."""
        with suppress(Exception), closing(self._open(_LONGEST_SCAN)) as table:  # Decisions report an outage.
            table.wait_until_open()
            while table.sweep() == SWEEP_ROWS:
                time.sleep(0.05)

    def find(self, text: str, most: int) -> list[str]:
        self.read(["probe"])  # A scan may take longer than the timeout. An outage must not.
        try:
            with closing(self._open(_LONGEST_SCAN)) as table:
                table.wait_until_open()
                return table.find(text, most)
        except Exception as error:
            raise StoreError(str(error) or repr(error)) from error
