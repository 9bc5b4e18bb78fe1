"""Counts in a table of the site's PostgreSQL, MariaDB or MySQL database."""

import queue
import random
import secrets
import time
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import closing, suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

from django.db import connections

from ratelimits.stores.base import Change, LockingStore, StoreDown, StoreError
from ratelimits.stores.database_table import ABSENT, SWEEP_ROWS, PostgresTable, Row, Table
from ratelimits.utils.threads import Job

T = TypeVar("T")

TABLES = {"postgresql": PostgresTable, "mysql": Table}
SWEEP_EVERY = 60.0
_IDLE_SECONDS = 200  # Then the connection is closed, before a NAT forgets it.
_LONGEST_QUEUE = 3.0  # Seconds past the timeout that a call may wait while the database keeps answering.
_LONGEST_SCAN = 10.0
_MOST_CALLS = 64
_MOST_REMEMBERED = 4_000_000  # Bytes.


class _Call(NamedTuple):
    keys: Sequence[str]
    change: Change[Any]
    now: int
    future: Future[Any]


class DatabaseStore(LockingStore):
    """One thread with one connection carries out all of a process's calls, in order. Those that have queued up
    share a statement, so a crowd on one budget costs the database no more than one caller does.

    It works a decision out from the rows as it last saw them, and writes on condition that they are still so.
    """

    reach = "all machines"

    def __init__(self, alias: str, timeout: float) -> None:
        super().__init__()
        self.description = f"database {alias!r}"
        self._open = partial(TABLES[connections[alias].vendor], alias)
        self._table, self._timeout = self._open(timeout), timeout
        self._calls: queue.SimpleQueue[_Call] = queue.SimpleQueue()
        self._serving, self._sweeping = Job("database", 0, self._serve), Job("expiry", 0, self._sweep)
        self._is_serving = False
        self._seen: dict[str, Row] = {}
        self._seen_bytes = 0
        self._contested: set[str] = set()  # Keys that other processes write too, so that reading first is quicker.
        self._sweep_at = 0.0

    def update(self, keys: Sequence[str], change: Change[T], now: int = 0) -> T:
        future: Future[T] = Future()
        self._calls.put(_Call(keys, change, now, future))
        if not self._is_serving:
            self._serving.ask()
        started, left = time.monotonic(), self._timeout
        while left > 0 and time.monotonic() - started < self._timeout + _LONGEST_QUEUE:
            with suppress(TimeoutError):
                return future.result(left)
            # Only silence is an outage. A database that answers, while others' writes come first, is not.
            left = self._timeout - (time.monotonic() - asked if (asked := self._table.asked_at) else 0)
        if future.done():
            return future.result()
        self._failures += 1
        message = "The database stayed busy." if left > 0 else f"No answer within {self._timeout} s"
        unsent = future.cancel()
        # A connection that is only slow to open gets longer, or it might never be of use.
        if left <= (-_LONGEST_QUEUE if unsent else 0):
            self._table.interrupt()
        raise (StoreDown if unsent else StoreError)(message)

    def _serve(self) -> None:
        self._is_serving = True
        try:
            with closing(self._table), suppress(queue.Empty):
                while True:
                    calls = [self._calls.get(timeout=_IDLE_SECONDS)]
                    while len(calls) < _MOST_CALLS and not self._calls.empty():
                        calls.append(self._calls.get())
                    self._answer([call for call in calls if not call.future.cancelled()])
        finally:
            self._is_serving = False
            if not self._calls.empty():
                self._serving.ask()

    def _answer(self, calls: list[_Call]) -> None:
        try:
            self._table.connect()
            if calls := [call for call in calls if call.future.set_running_or_notify_cancel()]:
                for call, result in zip(calls, self._carry_out(calls), strict=True):
                    call.future.set_result(result)
        except Exception as error:  # The site's own database backend may raise anything.
            self._failures += 1
            self._table.close()
            text = str(error).partition("\n")[0] or repr(error)
            text += ". Has `migrate` run?" if type(error).__name__ in ("UndefinedTable", "ProgrammingError") else ""
            for call in calls:
                if call.future.running():
                    call.future.set_exception(StoreError(text))
                elif call.future.set_running_or_notify_cancel():
                    call.future.set_exception(StoreDown(text))

    def _carry_out(self, calls: list[_Call]) -> list[Any]:
        failures, started, misses = self._failures, time.monotonic(), 0
        rows = seen = {key: self._seen.get(key, ABSENT) for call in calls for key in call.keys}
        if is_read := not self._contested.isdisjoint(rows):
            rows = self._send(rows, {}, failures)
            self._contested -= {key for key in rows if rows[key] == seen[key]}
        while True:
            results, writes = self._decide(calls, rows)
            if is_read and not writes:
                break
            rows, is_read = self._send(tried := rows, writes, failures), True
            if any(rows[key].version == row.version for key, row in writes.items()):
                break
            self._give_up_if_failed(failures)
            if writes:
                self._contested |= {key for key in rows if rows[key] != tried[key]}
                misses += 1
            if misses > 1:  # Other processes are writing these rows now. Make way, so that fewer statements are lost.
                time.sleep(random.uniform(0, min(0.001 * misses, 0.01)))
                rows = self._send(rows, {}, failures)
        self._remember(rows)
        if writes and started > self._sweep_at:
            self._sweep_at = started + SWEEP_EVERY
            self._sweeping.ask()
        return results

    def _decide(self, calls: list[_Call], rows: dict[str, Row]) -> tuple[list[Any], dict[str, Row]]:
        """Each call's result, if the table holds these rows, and the rows to write."""
        results, clock = [], self._table.now()
        writes: dict[str, Row] = {}
        for keys, change, now, _ in calls:
            now, old = now or clock, [writes.get(key) or rows[key] for key in keys]
            result, changed = change([row.value or None if row.expires_ms > now else None for row in old], now)
            results.append(result)
            for at, (value, expiry) in changed.items():
                if value or old[at].value:
                    expiry = expiry + -expiry % 60_000 if value else old[at].expires_ms
                    writes[keys[at]] = Row(2 + secrets.randbits(62), expiry, value)
        return results, writes

    def _send(self, rows: dict[str, Row], writes: dict[str, Row], failures: int) -> dict[str, Row]:
        """What the table holds afterwards. A connection may be cut while idle, so a second one gets a try."""
        send = partial(self._table.swap, rows, writes) if writes else partial(self._table.read, rows)
        try:
            if time.monotonic() - self._table.clock_read_at > 60:
                self._table.read_clock()
            return send()
        except Exception:
            if failures != self._failures:  # Its caller has stopped waiting.
                raise
            self._table.close()
            self._table.connect()
            return send()  # If the first took place after all, this writes nothing and finds our versions.

    def _remember(self, rows: dict[str, Row]) -> None:
        if self._seen_bytes > _MOST_REMEMBERED:
            self._seen, self._seen_bytes, self._contested = {}, 0, set()
        for key, row in rows.items():
            self._seen_bytes += len(row.value) - (len(self._seen[key].value) if key in self._seen else -300)
            self._seen[key] = row

    def _sweep(self) -> None:
        """On a connection of its own, like `find`, so that no decision queues behind it."""
        with suppress(Exception), closing(self._open(_LONGEST_SCAN)) as table:  # Decisions report an outage.
            table.connect()
            while table.sweep() == SWEEP_ROWS:
                time.sleep(0.05)

    def find(self, text: str, most: int) -> list[str]:
        self.read(["probe"])  # A scan may take longer than the timeout. An outage must not.
        try:
            with closing(self._open(_LONGEST_SCAN)) as table:
                table.connect()
                return table.find(text, most)
        except Exception as error:
            raise StoreError(str(error)) from error

    def read(self, names: Sequence[str]) -> list[bytes | None]:
        return self.update(names, lambda values, now: (values, {})) if names else []
