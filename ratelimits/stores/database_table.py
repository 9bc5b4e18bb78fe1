"""The database store's statements, on a connection of its own. None leaves a lock or a transaction open."""

import atexit
import select
import selectors
import socket
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from functools import lru_cache
from hashlib import blake2b
from typing import Any, NamedTuple
from weakref import WeakSet

from django.apps import apps
from django.db import connections

from ratelimits.stores.base import FORMAT
from ratelimits.utils.tenants import django_tenants
from ratelimits.utils.threads import after_fork

SWEEP_ROWS = 1000
IDLE_SECONDS = 200  # Then the connection is closed, before a NAT forgets it.
TRUSTED_SECONDS = 10  # A connection that is idle for longer may have been dropped without a word.
_OPENING_SECONDS = 1.0  # With TLS and a password, opening takes a dozen round trips.
_TICKS_PER_TIMEOUT = 5
_PLACES = "({}, {}, {}, {}, {})"


class Row(NamedTuple):
    version: int
    expires_ms: int
    value: bytes


ABSENT = Row(0, 0, b"")


@lru_cache(64)  # A decision asks for each key several times.
def _id(key: str) -> int:
    return int.from_bytes(blake2b((FORMAT + key).encode(), digest_size=8).digest()) >> 1


def _columns(key: str, row: Row) -> tuple[int | bytes, ...]:
    return _id(key), row.version, row.expires_ms, (FORMAT + key).encode(), row.value


class Table:
    """One connection to MariaDB or MySQL, for one thread at a time. It raises the driver's errors.

    Only PyMySQL can limit its waits to a fraction of a second. So a thread opens the connection, and then stays to
    cut it if an answer is overdue.
    """

    CLOCK = "TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(3)) DIV 1000"
    INSERT = "INSERT IGNORE INTO {} (id, version, expires_ms, name, value) VALUES {}"
    BYTES = "x'{}'"
    DELETE = "DELETE FROM {0} WHERE {1}"

    def __init__(self, alias: str, timeout: float) -> None:
        self._timeout, self._table = timeout, apps.get_model("ratelimits.Count")._meta.db_table
        if tenants := django_tenants():
            self._table = f'"{tenants.get_public_schema_name()}".{self._table}'
        database: Any = connections.create_connection(alias)
        self._database, self._driver = database, database.Database.__name__
        options = self._options(database.settings_dict["OPTIONS"]) | {"connect_timeout": int(timeout) + 2}
        database.settings_dict = database.settings_dict | {"AUTOCOMMIT": True, "OPTIONS": options}
        self._lock, self._opened, self._socket = threading.Lock(), Future[None](), 0
        self._asked_at, self._is_waiting, self.is_closed = time.monotonic(), True, False
        self._resources = ExitStack()  # What must be closed before the socket is.
        _tables.add(self)
        threading.Thread(target=self._watch, name="ratelimits-database", daemon=True).start()

    def _options(self, theirs: dict[str, Any]) -> dict[str, Any]:
        seconds = self._timeout if self._driver == "pymysql" else int(self._timeout) + 2
        return theirs | {"isolation_level": "read committed", "read_timeout": seconds, "write_timeout": seconds}

    def _set_up(self) -> None:
        self._execute("SET innodb_lock_wait_timeout = {0}, lock_wait_timeout = {0}".format(int(self._timeout) + 1))

    def _watch(self) -> None:
        try:
            self._database.inc_thread_sharing()
            self._database.connect()
            self._socket = 0 if self._driver == "pymysql" else self._duplicate_socket()
            self._cursor = self._database.connection.cursor()
            self._set_up()
            self._read_clock()
        except Exception as error:  # The site's own database backend may raise anything.
            with self._lock:
                self._close()
            self._opened.set_exception(error)
            return
        self._opened.set_result(None)
        ticks = 0  # Counted, and not read from a clock, so that a stall of this process is not blamed on the database.
        while not self.is_closed:
            asked_at = self._asked_at
            time.sleep(max(self._timeout / _TICKS_PER_TIMEOUT, 0.01))
            ticks = ticks + 1 if self._is_waiting and self._asked_at == asked_at else 0
            if ticks >= _TICKS_PER_TIMEOUT:
                self._cut()
            self.close_if_idle(IDLE_SECONDS)

    def close_if_idle(self, seconds: float) -> None:
        with self._lock:
            if not self._is_waiting and time.monotonic() - self._asked_at >= seconds:
                self._close()

    def wait_until_open(self) -> None:
        """A connection that is only slow goes on opening after this gives up, for a later call."""
        if self.silence() > self._timeout + 3:
            self._cut()
        self._opened.result(max(self._timeout, _OPENING_SECONDS))

    def silence(self) -> float:
        """For how long an answer has been awaited."""
        return time.monotonic() - self._asked_at if self._is_waiting else 0

    def may_be_broken(self) -> bool:
        """Whether it may have been closed while idle. A server sends nothing unasked, except when it closes."""
        idle = time.monotonic() - self._asked_at
        if self._socket:  # PyMySQL does not show its socket.
            with suppress(OSError, ValueError):  # It has just been closed, or its number is too high for `select`.
                return idle > TRUSTED_SECONDS or bool(select.select([self._socket], [], [], 0)[0])
        return idle > 1

    def _duplicate_socket(self) -> int:
        """Unlike the driver's own descriptor, this cannot be closed and reused while we hold it."""
        return socket.dup(self._socket or self._database.connection.fileno())

    def _cut(self) -> None:
        # It may be closed, not yet open, or PyMySQL's.
        with self._lock, suppress(Exception), socket.socket(fileno=self._duplicate_socket()) as duplicate:
            duplicate.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        with self._lock:
            if self._opened.done():  # Or else its thread is using it, and closes it once it is idle.
                self._close()

    def _close(self) -> None:
        connection, self._database.connection, self.is_closed = self._database.connection, None, True
        self._resources.close()
        if connection:
            with suppress(self._database.Database.Error):
                connection.close()
        if self._socket:
            socket.close(self._socket)
            self._socket = 0

    def _ask(self, send: Callable[..., Any], *arguments: Any) -> Any:
        """One round trip, which the connection's thread cuts short if it takes too long."""
        with self._lock:
            self._asked_at, self._is_waiting = time.monotonic(), True
        answer = send(*arguments)
        self._is_waiting = False
        return answer

    def _execute(self, *statements: str) -> Any:
        """Returns the cursor, with the last one's result."""
        for statement in statements:
            self._ask(self._cursor.execute, statement)
        return self._cursor

    def _run(self, statement: str, *values: int | bytes) -> Any:
        """Like `_execute`, for a statement with a ``{}`` for each value."""
        return self._execute(self._fill(statement, *values))

    def _fill(self, statement: str, *values: int | bytes) -> str:
        return statement.format(*(self._bytes(value) if isinstance(value, bytes) else value for value in values))

    def _read_clock(self) -> None:
        [(now,)] = self._execute(f"SELECT {self.CLOCK}").fetchall()
        self._clock = now, time.monotonic()

    def now(self) -> int:
        """On the database's clock, which all machines share."""
        return int(self._clock[0] + (time.monotonic() - self._clock[1]) * 1000)

    def exchange(self, old: Mapping[str, Row], new: Mapping[str, Row]) -> dict[str, Row]:
        """Write all of ``new`` if the table holds all of ``old``, and otherwise none. Returns what it then holds."""
        if time.monotonic() - self._clock[1] > 60:
            self._read_clock()
        return {**old, **new} if new and self._write(old, new).rowcount else self._read(old)

    def _read(self, keys: Iterable[str]) -> dict[str, Row]:
        ids = {_id(key): key for key in keys}
        places = ", ".join(["{}"] * len(ids))
        rows = self._run(f"SELECT id, version, expires_ms, value FROM {self._table} WHERE id IN ({places})", *ids)
        found = {pk: Row(version, expires_ms, bytes(value)) for pk, version, expires_ms, value in rows.fetchall()}
        return {key: found.get(pk, ABSENT) for pk, key in ids.items()}

    def _bytes(self, value: bytes) -> str:
        return self.BYTES.format(value.hex())

    def _write(self, old: Mapping[str, Row], new: Mapping[str, Row]) -> Any:
        if len(old) > 1:
            return self._write_several(old, new)
        [(key, row)] = new.items()
        if old[key] is ABSENT:
            return self._run(self.INSERT.format(self._table, _PLACES), *_columns(key, row))
        update = f"UPDATE {self._table} SET version = {{}}, expires_ms = {{}}, value = {{}}"
        return self._run(update + " WHERE id = {} AND version = {}", *row, _id(key), old[key].version)

    def _write_several(self, old: Mapping[str, Row], new: Mapping[str, Row]) -> Any:
        empty = Row(1, self.now() + 60_000, b"")  # Only rows can be locked, so these stand in for absent ones.
        absent = [self._fill(_PLACES, *_columns(key, empty)) for key in sorted(old, key=_id) if old[key] is ABSENT]
        first = [self.INSERT.format(self._table, _listed(absent))] if absent else []
        cells = {_id(key): (row.version, row.expires_ms, self._bytes(row.value)) for key, row in new.items()}
        columns = ", ".join(
            f"{column} = CASE id {' '.join(f'WHEN {pk} THEN {row[at]}' for pk, row in cells.items())} END"
            for at, column in enumerate(Row._fields)
        )
        # Versions are random, so their sum stands for them all. Locks taken in order cannot deadlock.
        held = f"SELECT version FROM {self._table} WHERE id IN ({_listed(map(_id, old))}) ORDER BY id LIMIT {len(old)}"
        versions = sum(row.version for row in old.values()) + len(absent)
        unchanged = f"(SELECT SUM(version) FROM ({held} FOR UPDATE) held) = {versions}"
        write = f"UPDATE {self._table} SET {columns} WHERE id IN ({_listed(cells)}) AND {unchanged}"
        return self._execute(*first, write)

    def find(self, text: str, most: int) -> list[str]:
        prefix, wanted = self._bytes(FORMAT.encode()), self._bytes(text.encode())
        names = self._execute(
            f"SELECT name FROM {self._table} WHERE POSITION({wanted} IN name) > 0 AND POSITION({prefix} IN name) = 1 "
            f"AND LENGTH(value) > 0 AND expires_ms > {self.now()} LIMIT {most}"
        )
        return [bytes(name).decode().removeprefix(FORMAT) for (name,) in names.fetchall()]

    def sweep(self) -> int:
        """Delete some of the expired rows. Returns how many it found."""
        expired = self._execute(
            f"SELECT id FROM {self._table} WHERE expires_ms < {self.now()} ORDER BY expires_ms LIMIT {SWEEP_ROWS}"
        )
        if ids := [pk for (pk,) in expired.fetchall()]:
            # The sum keeps it off the index of expiries: rows locked in that order could deadlock with a decision.
            self._execute(self.DELETE.format(self._table, f"id IN ({_listed(ids)}) AND expires_ms + 0 < {self.now()}"))
        return len(ids)


class PostgresTable(Table):
    CLOCK = "(date_part('epoch', clock_timestamp()) * 1000)::bigint"
    INSERT = "INSERT INTO {} (id, version, expires_ms, name, value) VALUES {} ON CONFLICT DO NOTHING"
    BYTES = r"E'\\x{}'::bytea"
    DELETE = "DELETE FROM {0} WHERE id = ANY(ARRAY(SELECT id FROM {0} WHERE {1} FOR UPDATE SKIP LOCKED))"

    def _options(self, theirs: dict[str, Any]) -> dict[str, Any]:
        unwanted = ("pool", "prepare_threshold", "server_side_binding", "cursor_factory")
        return {name: value for name, value in theirs.items() if name not in unwanted}

    def _set_up(self) -> None:
        settings = (
            "SET {0} synchronous_commit = off",  # A crash of the server may lose the last 0.6 s of counts.
            f"SET {{0}} statement_timeout = {int(self._timeout * 1000) + 1000}",
            "SET {1} TRANSACTION ISOLATION LEVEL READ COMMITTED; ",
        )
        self._prefix = ""
        self._prepared: dict[str, str] = {}
        self._selector = self._resources.enter_context(selectors.DefaultSelector())
        self._selector.register(self._socket, selectors.EVENT_READ)
        [(pid,)] = self._execute("SELECT pg_backend_pid()").fetchall()
        if pid == self._database.connection.info.backend_pid:  # A pooler makes up a number.
            self._execute("; ".join(settings).format("SESSION", "SESSION CHARACTERISTICS AS"))
            self._execute("SET enable_seqscan = off")  # A plan prepared for an empty table must do for a full one.
        else:  # A pooler would pass a session's settings on to the site, so these end with each statement.
            self._prefix = "; ".join(settings).format("LOCAL", "")

    def _run(self, statement: str, *values: int | bytes) -> Any:
        """Planning takes as long as running, so short statements are prepared where the session is our own."""
        if self._prefix or len(values) > 5:
            return super()._run(statement, *values)
        if not (name := self._prepared.get(statement)):
            name = self._prepared[statement] = f"ratelimits_{len(self._prepared)}"
            self._execute(f"PREPARE {name} AS {statement.format('$1', '$2', '$3', '$4', '$5')}")
        if self._driver == "psycopg":
            return self._ask(self._send_prepared, name, values)
        return super()._run(f"EXECUTE {name}({_listed(['{}'] * len(values))})", *values)

    def _send_prepared(self, name: str, values: Iterable[int | bytes]) -> "_Result":
        """Through psycopg 3's libpq wrapper, in binary: its cursors take as long as the server does."""
        psycopg, libpq = self._database.Database, self._database.connection.pgconn
        binary = [value if isinstance(value, bytes) else value.to_bytes(8) for value in values]
        libpq.send_query_prepared(name.encode(), binary, [1] * len(binary), 1)
        while libpq.flush():  # The value is larger than the socket's buffer.
            time.sleep(0.001)
        result = self._next_result(libpq)
        if result.status == psycopg.pq.ExecStatus.FATAL_ERROR:
            raise psycopg.DatabaseError(result.error_message.decode(errors="replace"))
        self._next_result(libpq)  # There is none, but libpq takes no other statement until it has said so.
        return _Result(result)

    def _next_result(self, libpq: Any) -> Any:
        while libpq.is_busy():
            self._selector.select()
            libpq.consume_input()
        return libpq.get_result()

    def _execute(self, *statements: str) -> Any:
        cursor = super()._execute(self._prefix + "; ".join(statements))
        while self._driver == "psycopg" and cursor.nextset():
            pass  # psycopg 2 starts at the last statement's result, and psycopg 3 at the first.
        return cursor


class _Result:
    """A cursor's view of a libpq result. Its rows are `Table._read`'s: three numbers and a value."""

    def __init__(self, result: Any) -> None:
        self._cell, self.rowcount = result.get_value, result.command_tuples

    def fetchall(self) -> list[tuple[int | bytes, ...]]:
        cell, number = self._cell, int.from_bytes
        return [(number(cell(n, 0)), number(cell(n, 1)), number(cell(n, 2)), cell(n, 3)) for n in range(self.rowcount)]


def _listed(values: Iterable[object]) -> str:
    return ", ".join(map(str, values))


_tables: WeakSet[Table] = WeakSet()
after_fork(_tables.clear)  # They are the parent's to close.


@atexit.register  # This runs after the exit handlers of the modules that import the stores.
def _close_all() -> None:
    """MariaDB and MySQL log a warning for each connection that is left open."""
    for table in list(_tables):
        table.close_if_idle(0)
