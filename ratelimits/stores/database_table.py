"""The database store's statements, on a connection of its own. None leaves a lock or a transaction open."""

import socket
import threading
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from hashlib import blake2b
from typing import Any, NamedTuple

from django.apps import apps
from django.db import connections

from ratelimits.stores.base import FORMAT
from ratelimits.utils.tenants import django_tenants

SWEEP_ROWS = 1000


class Row(NamedTuple):
    version: int
    expires_ms: int
    value: bytes


ABSENT = Row(0, 0, b"")


def _id(key: str) -> int:
    return int.from_bytes(blake2b((FORMAT + key).encode(), digest_size=8).digest()) >> 1


class Table:
    """For MariaDB and MySQL. It raises the driver's errors. One thread uses it, but any may `interrupt`."""

    SET_UP = "SET innodb_lock_wait_timeout = {seconds}, lock_wait_timeout = {seconds}"
    CLOCK = "TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(3)) DIV 1000"
    INSERT = "INSERT IGNORE INTO {} (id, version, expires_ms, name, value) VALUES {}"
    BYTES = "x'{}'"
    SWEEP = "DELETE FROM {table} WHERE expires_ms < {now} LIMIT {most}"

    def __init__(self, alias: str, timeout: float) -> None:
        self._alias, self._timeout = alias, timeout
        self._database: Any = None
        self._table = apps.get_model("ratelimits.Count")._meta.db_table
        self._clock_offset, self.clock_read_at = 0, 0.0
        self.asked_at = 0.0  # When the database was asked for what it has not answered yet, or else 0.

    def now(self) -> int:
        """On the database's clock, which all machines share."""
        return int(time.monotonic() * 1000) + self._clock_offset

    def _options(self, theirs: dict[str, Any]) -> dict[str, Any]:
        waits = dict.fromkeys(("connect_timeout", "read_timeout", "write_timeout"), int(self._timeout) + 2)
        return theirs | waits | {"isolation_level": "read committed"}

    def connect(self) -> None:
        if self._database:
            return
        self.asked_at = time.monotonic()
        self._database = database = connections.create_connection(self._alias)
        options = self._options(database.settings_dict["OPTIONS"])
        database.settings_dict = database.settings_dict | {"AUTOCOMMIT": True, "OPTIONS": options}
        database.connect()
        self._execute(self.SET_UP.format(seconds=int(self._timeout) + 1))
        self.read_clock()

    def close(self) -> None:
        database, self._database, self.asked_at = self._database, None, 0.0
        if database and database.connection:
            with suppress(database.Database.Error):
                database.connection.close()

    def interrupt(self) -> None:
        """End the wait for an answer. Here the driver's own timeout soon does."""

    def _execute(self, *statements: str) -> Any:
        """Returns a cursor with the last one's result."""
        self.asked_at = time.monotonic()
        cursor = self._database.connection.cursor()
        for statement in statements:
            cursor.execute(statement)
        self.asked_at = 0.0
        return cursor

    def read_clock(self) -> None:
        [(now,)] = self._execute(f"SELECT {self.CLOCK}").fetchall()
        self.clock_read_at = time.monotonic()
        self._clock_offset = now - int(self.clock_read_at * 1000)

    def read(self, keys: Iterable[str]) -> dict[str, Row]:
        ids = {_id(key): key for key in keys}
        rows = self._execute(f"SELECT id, version, expires_ms, value FROM {self._table} WHERE id IN ({_listed(ids)})")
        found = {pk: Row(version, expires_ms, bytes(value)) for pk, version, expires_ms, value in rows.fetchall()}
        return {key: found.get(pk, ABSENT) for pk, key in ids.items()}

    def _insert(self, rows: Mapping[str, Row]) -> str:
        values = (
            f"({pk}, {row.version}, {row.expires_ms}, {self._bytes((FORMAT + key).encode())}, {self._bytes(row.value)})"
            for pk, key, row in sorted((_id(key), key, row) for key, row in rows.items())
        )
        return self.INSERT.format(self._table, ", ".join(values))

    def _bytes(self, value: bytes) -> str:
        return self.BYTES.format(value.hex())

    def swap(self, old: Mapping[str, Row], new: Mapping[str, Row]) -> dict[str, Row]:
        """Write all of ``new`` if the table holds all of ``old``, and otherwise none. Returns what it then holds."""
        ids, first = [*map(_id, old)], []
        versions = sum(row.version for row in old.values())
        absent = [key for key, row in old.items() if row is ABSENT]
        if len(old) == 1 and absent:
            write = self._insert(new)
        elif len(old) == 1:
            [row] = new.values()
            columns = f"version = {row.version}, expires_ms = {row.expires_ms}, value = {self._bytes(row.value)}"
            write = f"UPDATE {self._table} SET {columns} WHERE id = {_listed(ids)} AND version = {versions}"
        else:
            if absent:  # Only rows can be locked, so empty ones stand in.
                first = [self._insert(dict.fromkeys(absent, Row(1, self.now() + 60_000, b"")))]
            cells = {_id(key): (row.version, row.expires_ms, self._bytes(row.value)) for key, row in new.items()}
            columns = ", ".join(
                f"{column} = CASE id {' '.join(f'WHEN {pk} THEN {row[at]}' for pk, row in cells.items())} END"
                for at, column in enumerate(Row._fields)
            )
            # Versions are random, so their sum stands for them all. Locks taken in order cannot deadlock.
            held = f"SELECT version FROM {self._table} WHERE id IN ({_listed(ids)}) ORDER BY id LIMIT {len(ids)}"
            unchanged = f"(SELECT SUM(version) FROM ({held} FOR UPDATE) held) = {versions + len(absent)}"
            write = f"UPDATE {self._table} SET {columns} WHERE id IN ({_listed(cells)}) AND {unchanged}"
        return {**old, **new} if self._execute(*first, write).rowcount else self.read(old)

    def find(self, text: str, most: int) -> list[str]:
        prefix, wanted = self._bytes(FORMAT.encode()), self._bytes(text.encode())
        names = self._execute(
            f"SELECT name FROM {self._table} WHERE POSITION({wanted} IN name) > 0 AND POSITION({prefix} IN name) = 1 "
            f"AND LENGTH(value) > 0 AND expires_ms > {self.now()} LIMIT {most}"
        )
        return [bytes(name).decode().removeprefix(FORMAT) for (name,) in names.fetchall()]

    def sweep(self) -> int:
        """Delete some of the expired rows. Returns how many."""
        return int(self._execute(self.SWEEP.format(table=self._table, now=self.now(), most=SWEEP_ROWS)).rowcount)


class PostgresTable(Table):
    SET_UP = ""
    CLOCK = "(date_part('epoch', clock_timestamp()) * 1000)::bigint"
    INSERT = "INSERT INTO {} (id, version, expires_ms, name, value) VALUES {} ON CONFLICT DO NOTHING"
    BYTES = r"E'\\x{}'::bytea"
    SWEEP = (
        "DELETE FROM {table} WHERE id = ANY(ARRAY("
        "SELECT id FROM {table} WHERE expires_ms < {now} ORDER BY expires_ms LIMIT {most} FOR UPDATE SKIP LOCKED))"
    )

    def __init__(self, alias: str, timeout: float) -> None:
        super().__init__(alias, timeout)
        self._closing = threading.Lock()
        if tenants := django_tenants():
            self._table = f'"{tenants.get_public_schema_name()}".{self._table}'
        # These last for one transaction, so a pooler passes none of them on.
        self._settings = (
            "SET TRANSACTION ISOLATION LEVEL READ COMMITTED; SET LOCAL synchronous_commit = off; "
            f"SET LOCAL statement_timeout = {int(timeout * 1000) + 1000}"
        )

    def _options(self, theirs: dict[str, Any]) -> dict[str, Any]:
        unwanted = ("pool", "prepare_threshold", "server_side_binding", "cursor_factory")
        ours = {"connect_timeout": int(self._timeout) + 2, "keepalives_idle": 30}
        return {name: value for name, value in theirs.items() if name not in unwanted} | ours

    def close(self) -> None:
        with self._closing:
            super().close()

    def interrupt(self) -> None:
        with self._closing:
            if (database := self._database) and database.connection:
                with (
                    suppress(OSError, database.Database.Error),
                    socket.fromfd(database.connection.fileno(), socket.AF_INET, socket.SOCK_STREAM) as duplicate,
                ):
                    duplicate.shutdown(socket.SHUT_RDWR)

    def _execute(self, *statements: str) -> Any:
        cursor = super()._execute("; ".join([self._settings, *statements]))
        while self._database.Database.__name__ == "psycopg" and cursor.nextset():
            pass  # psycopg 2 starts at the last statement's result, and psycopg 3 at the first.
        return cursor


def _listed(ids: Iterable[int]) -> str:
    return ", ".join(map(str, ids))
