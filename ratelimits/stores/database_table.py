"""The database store's statements. None leaves a lock behind."""

import re
from collections.abc import Callable, Iterable, Mapping
from hashlib import blake2b
from typing import Any, NamedTuple

from django.apps import apps

from ratelimits.stores.base import FORMAT
from ratelimits.stores.database_connection import Connection, MySQLConnection, PostgresConnection
from ratelimits.utils.tenants import django_tenants

SWEEP_ROWS = 1000
_PLACES = "({}, {}, {}, {}, {})"
_LONG_RUN_OF_ZEROS = re.compile(b"\0{32,}")


class Row(NamedTuple):
    version: int
    expires_ms: int
    value: bytes


ABSENT = Row(0, 0, b"")


def _id(key: str) -> int:
    """The primary key of a key's row: a hash that fits a signed 64-bit column."""
    return int.from_bytes(blake2b((FORMAT + key).encode(), digest_size=8).digest()) >> 1


def _columns(key: str, row: Row) -> tuple[int | bytes, ...]:
    return _id(key), row.version, row.expires_ms, (FORMAT + key).encode(), row.value


def _listed(values: Iterable[object]) -> str:
    return ", ".join(map(str, values))


class Table:
    """The counts' table, on a new connection. It raises the driver's errors."""

    CONNECTION: Callable[[str, float], Connection]
    INSERT: str
    DELETE: str

    def __init__(self, alias: str, timeout: float) -> None:
        self._name = apps.get_model("ratelimits.Count")._meta.db_table
        if tenants := django_tenants():
            self._name = f'"{tenants.get_public_schema_name()}".{self._name}'
        self.connection = self.CONNECTION(alias, timeout)
        self.is_writing = False  # It stays true after a write that raises.

    def exchange(self, old: Mapping[str, Row], new: Mapping[str, Row], *, reread: bool) -> dict[str, Row]:
        """Write all of ``new`` if the table holds all of ``old``, and otherwise none. Returns what it then holds.

        Without ``reread``, a write that does not take place returns ``old``, which saves a statement.
        """
        self.connection.sync_clock()
        if new:
            self.connection.wait_for_server()
            self.is_writing = True
            cursor = self._write(old, new)
            self.is_writing = False
            if cursor.rowcount:
                return {**old, **new}
        return self._read(old) if reread else dict(old)

    def _read(self, keys: Iterable[str]) -> dict[str, Row]:
        ids = {_id(key): key for key in keys}
        places = _listed(["{}"] * len(ids))
        select = f"SELECT id, version, expires_ms, value FROM {self._name} WHERE id IN ({places})"
        rows = self.connection.run(select, *ids).fetchall()
        found = {pk: Row(version, expires_ms, bytes(value)) for pk, version, expires_ms, value in rows}
        return {key: found.get(pk, ABSENT) for pk, key in ids.items()}

    def _value_sql(self, old: bytes, new: bytes) -> tuple[str, list[int | bytes]]:
        """An expression for a row's new value, and what fills each ``{}`` in it."""
        return "{}", [new]

    def _write(self, old: Mapping[str, Row], new: Mapping[str, Row]) -> Any:
        if len(old) > 1:
            return self._write_several(old, new)
        [(key, row)] = new.items()
        if old[key] is ABSENT:
            return self.connection.run(self.INSERT.format(self._name, _PLACES), *_columns(key, row))
        value, parts = self._value_sql(old[key].value, row.value)
        update = f"UPDATE {self._name} SET version = {{}}, expires_ms = {{}}, value = {value}"
        update += " WHERE id = {} AND version = {}"
        return self.connection.run(update, row.version, row.expires_ms, *parts, _id(key), old[key].version)

    def _write_several(self, old: Mapping[str, Row], new: Mapping[str, Row]) -> Any:
        fill = self.connection.fill
        # Only rows can be locked, so empty ones stand in for those that are absent.
        empty = Row(1, self.connection.now() + 60_000, b"")
        absent = [fill(_PLACES, *_columns(key, empty)) for key in sorted(old, key=_id) if old[key] is ABSENT]
        inserts = [self.INSERT.format(self._name, _listed(absent))] if absent else []
        cells = {}
        for key, row in new.items():
            value, parts = self._value_sql(old[key].value, row.value)
            cells[_id(key)] = row.version, row.expires_ms, fill(value, *parts)
        columns = ", ".join(
            f"{column} = CASE id {' '.join(f'WHEN {pk} THEN {row[at]}' for pk, row in cells.items())} END"
            for at, column in enumerate(Row._fields)
        )
        # Versions are random, so their sum stands for them all. Locks taken in order cannot deadlock.
        held = f"SELECT version FROM {self._name} WHERE id IN ({_listed(map(_id, old))}) ORDER BY id LIMIT {len(old)}"
        versions = sum(row.version for row in old.values()) + len(absent)
        unchanged = f"(SELECT SUM(version) FROM ({held} FOR UPDATE) held) = {versions}"
        write = f"UPDATE {self._name} SET {columns} WHERE id IN ({_listed(cells)}) AND {unchanged}"
        return self.connection.execute(*inserts, write)

    def find(self, text: str, most: int) -> list[str]:
        matches = self.connection.fill(
            "POSITION({} IN name) > 0 AND POSITION({} IN name) = 1", text.encode(), FORMAT.encode()
        )
        is_live = f"LENGTH(value) > 0 AND expires_ms > {self.connection.now()}"
        names = self.connection.execute(f"SELECT name FROM {self._name} WHERE {matches} AND {is_live} LIMIT {most}")
        return [bytes(name).decode().removeprefix(FORMAT) for (name,) in names.fetchall()]

    def sweep(self) -> int:
        """Delete some of the expired rows. Returns how many it found."""
        now = self.connection.now()
        expired = self.connection.execute(
            f"SELECT id FROM {self._name} WHERE expires_ms < {now} ORDER BY expires_ms LIMIT {SWEEP_ROWS}"
        )
        ids = [pk for (pk,) in expired.fetchall()]
        if ids:
            # Adding 0 keeps the statement off the index of expiries.
            # Rows locked in that order could deadlock with a decision.
            still_expired = f"id IN ({_listed(ids)}) AND expires_ms + 0 < {now}"
            self.connection.execute(self.DELETE.format(self._name, still_expired))
        return len(ids)


class MySQLTable(Table):
    CONNECTION = MySQLConnection
    INSERT = "INSERT IGNORE INTO {} (id, version, expires_ms, name, value) VALUES {}"
    DELETE = "DELETE FROM {0} WHERE {1}"

    def _value_sql(self, old: bytes, new: bytes) -> tuple[str, list[int | bytes]]:
        """MariaDB copies each statement into its binary log, so a long stretch that has not changed is left out."""
        size = min(len(old), len(new))
        differences = (int.from_bytes(old[:size]) ^ int.from_bytes(new[:size])).to_bytes(size)
        unchanged = max(_LONG_RUN_OF_ZEROS.finditer(differences), key=lambda run: len(run[0]), default=None)
        if not unchanged:
            return super()._value_sql(old, new)
        start, end = unchanged.span()
        return "CONCAT({}, MID(value, {}, {}), {})", [new[:start], start + 1, end - start, new[end:]]


class PostgresTable(Table):
    CONNECTION = PostgresConnection
    INSERT = "INSERT INTO {} (id, version, expires_ms, name, value) VALUES {} ON CONFLICT DO NOTHING"
    DELETE = "DELETE FROM {0} WHERE id = ANY(ARRAY(SELECT id FROM {0} WHERE {1} FOR UPDATE SKIP LOCKED))"
