"""A connection to the site's database that only the database store uses."""

import atexit
import math
import select
import socket
import threading
import time
from abc import ABC, abstractmethod
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, cast
from weakref import WeakSet

from django.db import connections
from django.db.backends.signals import connection_created

from ratelimits.utils.threads import after_fork

IDLE_SECONDS = 200  # Then the connection is closed, before a NAT forgets it.
TRUSTED_SECONDS = 10  # A connection that is idle for longer may have been dropped without a word.
_OPENING_SECONDS = 1.0  # With TLS and a password, opening takes a dozen round trips.
_TICKS_PER_TIMEOUT = 5
_MOST_PREPARED_VALUES = 5
# No privilege, no table, a lock's timeout, a deadlock, a read-only server, and MariaDB's statement timeout.
_MYSQL_REJECTIONS = (1142, 1146, 1205, 1213, 1290, 1969)
# The site's options that would put the connection in a pool, or make the driver prepare statements by itself.
_UNWANTED_OPTIONS = {
    "pool",
    "pool_name",
    "pool_size",
    "pool_reset_session",
    "prepare_threshold",
    "server_side_binding",
    "cursor_factory",
}


class Connection(ABC):
    """For one thread at a time. It raises the driver's errors.

    Most drivers cannot limit their waits to a fraction of a second. So a thread opens the connection, and then stays
    to cut it if an answer is overdue.
    """

    BYTES: str  # How SQL spells bytes, given in hexadecimal.
    CLOCK: str  # SQL for the time in Unix milliseconds.

    def __init__(self, alias: str, timeout: float) -> None:
        self._timeout = timeout
        # The server gives up before we do, because only its error proves that nothing was written.
        self.statement_timeout = 0.8 * timeout
        self._backend = cast(Any, connections.create_connection(alias))
        self._driver = self._backend.Database.__name__
        settings = self._backend.settings_dict
        options = {name: value for name, value in settings["OPTIONS"].items() if name not in _UNWANTED_OPTIONS}
        options["connect_timeout"] = int(timeout) + 2
        self._backend.settings_dict = settings | {"AUTOCOMMIT": True, "OPTIONS": options}
        self._lock = threading.Lock()
        self._opened = Future[None]()
        self._socket = 0  # It stays 0 with a driver that does not show its socket.
        self._asked_at = time.monotonic()
        self._is_waiting = True
        self.is_closed = False
        _connections.add(self)
        threading.Thread(target=self._open_and_watch, name="ratelimits-database", daemon=True).start()

    @abstractmethod
    def _connect(self, parameters: dict[str, Any]) -> Any:
        """A new connection of the driver's, in autocommit mode."""

    @abstractmethod
    def _set_up(self) -> None:
        """Choose the isolation level and the server's timeouts."""

    @abstractmethod
    def is_rejection(self, error: Any) -> bool:
        """Whether this is the server's word that the statement has changed nothing."""

    def wait_for_server(self) -> None:  # noqa: B027
        """Make sure that the next statement will not wait in a pooler's queue."""

    def _open(self) -> None:
        """The steps of the backend's ``connect()``, except that the connection comes straight from the driver.

        The backend might take it from a pool, through which our settings would reach the site's queries.
        """
        backend = self._backend
        backend.inc_thread_sharing()
        backend.connection = self._connect(backend.get_connection_params())
        backend.autocommit = True
        if hasattr(backend.connection, "fileno"):
            self._socket = self._duplicate_socket()
        # A site may choose its role or its schema in either of these.
        backend.init_connection_state()
        connection_created.send(sender=type(backend), connection=backend)
        self._cursor = backend.connection.cursor()
        self._set_up()
        self._read_clock()

    def _open_and_watch(self) -> None:
        try:
            self._open()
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
            is_still_waiting = self._is_waiting and self._asked_at == asked_at
            ticks = ticks + 1 if is_still_waiting else 0
            if ticks >= _TICKS_PER_TIMEOUT:
                self._cut()
            self.close_if_idle(IDLE_SECONDS)

    def wait_until_open(self) -> None:
        """A connection that is only slow goes on opening after this gives up, for a later call."""
        if self.silence() > self._timeout + 3:
            self._cut()
        self._opened.result(max(self._timeout, _OPENING_SECONDS))

    def _read_clock(self) -> None:
        [(self._clock_ms,)] = self.execute(f"SELECT {self.CLOCK}").fetchall()
        self._clock_read_at = time.monotonic()

    def sync_clock(self) -> None:
        """Read the database's clock again, once a minute."""
        if time.monotonic() - self._clock_read_at > 60:
            self._read_clock()

    def now(self) -> int:
        """On the database's clock, which all machines share."""
        return int(self._clock_ms + (time.monotonic() - self._clock_read_at) * 1000)

    def silence(self) -> float:
        """For how long an answer has been awaited."""
        return time.monotonic() - self._asked_at if self._is_waiting else 0

    def may_be_broken(self) -> bool:
        """Whether it may have been closed while idle. A server sends nothing unasked, except when it closes."""
        idle = time.monotonic() - self._asked_at
        if self._socket:
            with suppress(OSError, ValueError):  # It has just been closed, or its number is too high for `select`.
                return idle > TRUSTED_SECONDS or bool(select.select([self._socket], [], [], 0)[0])
        return idle > 1

    def _duplicate_socket(self) -> int:
        """Unlike the driver's own descriptor, this cannot be closed and reused while we hold it."""
        return socket.dup(self._socket or self._backend.connection.fileno())

    def _cut(self) -> None:
        with self._lock, suppress(OSError):
            if self._socket:
                with socket.socket(fileno=self._duplicate_socket()) as duplicate:
                    duplicate.shutdown(socket.SHUT_RDWR)

    def close_if_idle(self, seconds: float) -> None:
        with self._lock:
            if not self._is_waiting and time.monotonic() - self._asked_at >= seconds:
                self._close()

    def close(self) -> None:
        with self._lock:
            if self._opened.done():  # Otherwise its thread is still opening it, and closes it once it is idle.
                self._close()

    def _close(self) -> None:
        self.is_closed = True
        if self._backend.connection:
            with suppress(self._backend.Database.Error):
                self._backend.connection.close()
            self._backend.connection = None
        if self._socket:
            socket.close(self._socket)
            self._socket = 0

    def _send(self, statement: str) -> None:
        """One round trip, which the connection's thread cuts short if it takes too long."""
        with self._lock:
            self._asked_at = time.monotonic()
            self._is_waiting = True
        self._cursor.execute(statement)
        self._is_waiting = False

    def execute(self, *statements: str) -> Any:
        """Returns the cursor, with the last statement's result."""
        for statement in statements:
            self._send(statement)
        return self._cursor

    def run(self, statement: str, *values: int | bytes) -> Any:
        """Like `execute`, for a statement that is often used, with a ``{}`` for each value."""
        return self.execute(self.fill(statement, *values))

    def fill(self, statement: str, *values: int | bytes) -> str:
        literals = [self.BYTES.format(value.hex()) if isinstance(value, bytes) else value for value in values]
        return statement.format(*literals)


class MySQLConnection(Connection):
    """To MariaDB or MySQL, with mysqlclient, PyMySQL or MySQL Connector/Python."""

    BYTES = "x'{}'"
    CLOCK = "TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(3)) DIV 1000"

    def _connect(self, parameters: dict[str, Any]) -> Any:
        # Only mysqlclient shows its socket, so the other two drivers must give up by themselves.
        seconds: float = int(self._timeout) + 2
        if self._driver == "pymysql":
            seconds = self._timeout
        elif self._driver == "mysql.connector":
            seconds = math.ceil(self._timeout)
            parameters["raise_on_warnings"] = False  # INSERT IGNORE warns of a row that is there already.
        parameters |= {"autocommit": True, "read_timeout": seconds, "write_timeout": seconds}
        return self._backend.Database.connect(**parameters)

    def _set_up(self) -> None:
        seconds = int(self._timeout) + 1
        self.execute(
            "SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED",
            f"SET innodb_lock_wait_timeout = {seconds}, lock_wait_timeout = {seconds}"
            # Only MariaDB reads this part. MySQL has no such timeout for writes.
            f" /*M! , max_statement_time = {self.statement_timeout:f} */",
        )

    def is_rejection(self, error: Any) -> bool:
        return bool(error.args) and error.args[0] in _MYSQL_REJECTIONS


class PostgresConnection(Connection):
    """With psycopg 2 or 3."""

    BYTES = r"E'\\x{}'::bytea"
    CLOCK = "(date_part('epoch', clock_timestamp()) * 1000)::bigint"

    def _connect(self, parameters: dict[str, Any]) -> Any:
        connection = self._backend.Database.connect(**parameters)
        connection.autocommit = True
        return connection

    def _set_up(self) -> None:
        settings = [
            "synchronous_commit = off",  # A crash of the server may lose the last 0.6 s of counts.
            f"statement_timeout = {math.ceil(self.statement_timeout * 1000)}",
        ]
        self._local_settings: list[str] = []
        self._prepared: dict[str, str] = {}
        [(pid,)] = self.execute("SELECT pg_backend_pid()").fetchall()
        is_behind_pooler = pid != self._backend.connection.info.backend_pid  # A pooler makes up a number.
        if is_behind_pooler:
            # It would pass a session's settings on to the site, so these end with each statement.
            settings.append("transaction_isolation = 'read committed'")
            self._local_settings = [f"SET LOCAL {setting}" for setting in settings]
        else:
            settings.append("default_transaction_isolation = 'read committed'")
            settings.append("enable_seqscan = off")  # A plan prepared for an empty table must do for a full one.
            self.execute(*(f"SET {setting}" for setting in settings))

    def is_rejection(self, error: Any) -> bool:
        """An error that ends the session is FATAL, and may come after the commit."""
        return hasattr(error, "diag") and error.diag.severity_nonlocalized == "ERROR"

    def wait_for_server(self) -> None:
        """A write that timed out in a pooler's queue could still run, so an empty transaction queues in its place."""
        if self._local_settings:
            self._send("BEGIN")

    def execute(self, *statements: str) -> Any:
        # A pooler takes its server back only after the whole message, so the empty transaction can end first.
        is_in_transaction = self._local_settings and self._backend.connection.info.transaction_status
        ending = ["COMMIT"] if is_in_transaction else []
        self._send("; ".join([*ending, *self._local_settings, *statements]))
        while self._driver == "psycopg" and self._cursor.nextset():
            pass  # psycopg 2 starts at the last statement's result, and psycopg 3 at the first.
        return self._cursor

    def run(self, statement: str, *values: int | bytes) -> Any:
        """Planning takes as long as running, so short statements are prepared where the session is our own."""
        if self._local_settings or len(values) > _MOST_PREPARED_VALUES:
            return super().run(statement, *values)
        if statement not in self._prepared:
            name = f"ratelimits_{len(self._prepared)}"
            parameters = [f"${number + 1}" for number in range(len(values))]
            self.execute(f"PREPARE {name} AS {statement.format(*parameters)}")
            self._prepared[statement] = f"EXECUTE {name}({', '.join(['{}'] * len(values))})"
        return super().run(self._prepared[statement], *values)


_connections: WeakSet[Connection] = WeakSet()
after_fork(_connections.clear)  # They are the parent's to close.


@atexit.register  # This runs after the exit handlers of the modules that import the stores.
def _close_all() -> None:
    """MariaDB and MySQL log a warning for each connection that is left open."""
    for connection in list(_connections):
        connection.close_if_idle(0)
