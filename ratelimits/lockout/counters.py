"""The statements that change a count. Each decides and writes in one step, so workers cannot race.

They are SQL because the ORM has no upsert that computes from the old row and returns the new one.
"""

import secrets
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from django.db import OperationalError

from ratelimits.isolation import unseen_queries
from ratelimits.lockout.database import in_transaction
from ratelimits.lockout.sqlite import keep
from ratelimits.models import LockoutRule, SignInCounter

LEASE_MS = 45_000
_MYSQL_DEADLOCK = 1213
_TABLE = SignInCounter._meta.db_table


def _rule(name: str) -> str:
    default = getattr(LockoutRule(), name)
    return f"COALESCE((SELECT {name} FROM {LockoutRule._meta.db_table} WHERE id = 1), {default})"


# The row as it is now: a lock that has ended takes its failures with it, and reservations expire.
_FAILURES = f"CASE WHEN {_TABLE}.locked_until_ms BETWEEN 1 AND %(now)s THEN 0 ELSE {_TABLE}.failures END"
_RESERVED = f"CASE WHEN {_TABLE}.reserved_until_ms <= %(now)s THEN 0 ELSE {_TABLE}.reserved END"
_LOCKED_UNTIL = f"CASE WHEN {_TABLE}.locked_until_ms <= %(now)s THEN 0 ELSE {_TABLE}.locked_until_ms END"
_OPEN = f"{_TABLE}.locked_until_ms <= %(now)s"
_RELEASED = f"{_TABLE}.reserved - CASE WHEN {_TABLE}.batch = %(batch)s AND {_TABLE}.reserved > 0 THEN 1 ELSE 0 END"


class Target(NamedTuple):
    """A counter's ``account`` and ``user_pk``, and the one to use instead if the rule trusts browsers."""

    account: str
    user_pk: str = ""
    browser: str = ""


@dataclass(slots=True)
class Row:
    """A counter as a statement left it and, from `reserve`, the rule."""

    pk: int
    account: str
    user_pk: str
    failures: int
    locked_until_ms: int
    batch: int
    won: bool  # The statement reserved the attempt, or began the lock.
    limit: int = 0
    minutes: int = 0
    trust_devices: bool = False


def reserve(connection: Any, target: Target, now: int, address: str) -> Row:
    """Take one of the attempts that are left, unless the account is locked or all of them are taken."""
    values = {"account": target.account, "browser": target.browser, "user_pk": target.user_pk}
    return _upsert(connection, _reserving(connection.vendor, bool(target.browser)), values, now, address)


def fail(connection: Any, row: Row, now: int, address: str) -> Row:
    values = {"account": row.account, "user_pk": row.user_pk, "batch": row.batch, "limit": row.limit}
    values["until"] = now + row.minutes * 60_000
    return _upsert(connection, _failing(connection.vendor), values, now, address)


def release(connection: Any, row: Row, clear: bool) -> None:
    """Give the attempt back and, if ``clear``, start the count from zero."""
    values = {"account": row.account, "batch": row.batch}
    alone = "account = %(account)s AND batch = %(batch)s AND reserved <= 1" + ("" if clear else " AND failures = 0")
    if not _run(connection, f"DELETE FROM {_TABLE} WHERE {alone}", values)[0]:
        cleared = ", failures = 0, locked_until_ms = 0" if clear else ""
        _run(connection, f"UPDATE {_TABLE} SET reserved = {_RELEASED}{cleared} WHERE account = %(account)s", values)


def remove(connection: Any, accounts: list[str], now: int) -> tuple[bool, bool]:
    """Delete counters. Returns whether any had failures, and whether any was locked."""
    values: dict[str, Any] = {f"a{number}": account for number, account in enumerate(accounts)}
    source = f"FROM {_TABLE} WHERE account IN ({', '.join(f'%({name})s' for name in values)})"
    rows = _run(connection, f"SELECT {_FAILURES}, {_LOCKED_UNTIL} {source}", values | {"now": now})[1]
    if rows:
        _run(connection, f"DELETE {source}", values)
    return any(row[0] for row in rows), any(row[1] for row in rows)


class _Upsert(NamedTuple):
    write: str
    columns: str
    account: str


@cache
def _reserving(vendor: str, known_browser: bool) -> _Upsert:
    # With nothing reserved there is always room: a lowered limit must not leave an account neither open nor locked.
    room = f"{_OPEN} AND ({_RESERVED} = 0 OR {_FAILURES} + {_RESERVED} < {_rule('max_failed_attempts')})"
    account = "%(account)s"
    if known_browser:
        account = f"CASE WHEN {_rule('trust_devices')} THEN %(browser)s ELSE {account} END"
    until = f"%(now)s + {LEASE_MS}"
    new = {"account": account, "reserved": "1", "reserved_until_ms": until, "batch": "%(ticket)s"}
    changes = {
        "batch": f"CASE WHEN {_OPEN} AND {_RESERVED} = 0 THEN %(ticket)s ELSE {_TABLE}.batch END",
        "reserved": f"{_RESERVED} + CASE WHEN WON THEN 1 ELSE 0 END",
        "reserved_until_ms": f"CASE WHEN WON THEN {until} ELSE {_TABLE}.reserved_until_ms END",
        "failures": _FAILURES,
        "locked_until_ms": _LOCKED_UNTIL,
    }
    rule = [_rule(name) for name in ("max_failed_attempts", "minutes", "trust_devices")]
    return _compose(vendor, new | {"ticket": "%(ticket)s"}, room, changes, *rule)


@cache
def _failing(vendor: str) -> _Upsert:
    new = {
        "account": "%(account)s",
        "failures": "1",
        "locked_until_ms": "CASE WHEN %(limit)s <= 1 THEN %(until)s ELSE 0 END",
        "ticket": "CASE WHEN %(limit)s <= 1 THEN %(ticket)s ELSE 0 END",
    }
    changes = {
        "reserved": _RELEASED,
        "failures": f"{_FAILURES} + 1",
        "locked_until_ms": f"CASE WHEN WON THEN %(until)s ELSE {_LOCKED_UNTIL} END",
    }
    return _compose(vendor, new, f"{_OPEN} AND {_FAILURES} + 1 >= %(limit)s", changes)


def _compose(vendor: str, new: dict[str, str], wins: str, changes: dict[str, str], *more: str) -> _Upsert:
    """Insert ``new``, or else make the ``changes``, in which WON stands for ``wins``. Also returns ``more``."""
    seen = {"last_attempt_ms": "%(second)s", "last_address": "%(address)s"}
    zeros = dict.fromkeys(("failures", "locked_until_ms", "reserved", "reserved_until_ms", "batch"), "0")
    new = zeros | seen | {"user_pk": "%(user_pk)s"} | new
    changes = {"ticket": f"CASE WHEN {wins} THEN %(ticket)s ELSE {_TABLE}.ticket END"} | changes | seen
    # In MySQL an assignment sees those before it. So the ticket goes first, and each column after its readers.
    won = f"{_TABLE}.ticket = %(ticket)s" if vendor == "mysql" else wins
    clause = "ON DUPLICATE KEY UPDATE" if vendor == "mysql" else "ON CONFLICT (account) DO UPDATE SET"
    assignments = ", ".join(f"{name} = {value.replace('WON', f'({won})')}" for name, value in changes.items())
    return _Upsert(
        f"INSERT INTO {_TABLE} ({', '.join(new)}) VALUES ({', '.join(new.values())}) {clause} {assignments}",
        ", ".join(["id, account, user_pk, failures, locked_until_ms, batch, ticket = %(ticket)s", *more]),
        new["account"],
    )


def _upsert(connection: Any, upsert: _Upsert, values: dict[str, Any], now: int, address: str) -> Row:
    # In whole seconds, so that most of a flood on a locked account changes nothing on disk.
    values |= {"now": now, "second": now - now % 1000, "address": address, "ticket": secrets.randbits(62) + 1}
    if connection.features.can_return_columns_from_insert:
        return Row(*_run(connection, f"{upsert.write} RETURNING {upsert.columns}", values)[1][0])
    own = not in_transaction(connection)  # MySQL has no RETURNING, so hold the row until it has been read.
    if own:
        _run(connection, "BEGIN")
    try:
        _run(connection, upsert.write, values)
        read = f"SELECT {upsert.columns} FROM {_TABLE} WHERE account = {upsert.account}"
        return Row(*_run(connection, read, values)[1][0])
    finally:
        if own:
            _run(connection, "COMMIT")


def _run(connection: Any, sql: str, values: dict[str, Any] | None = None, retries: int = 5) -> tuple[int, list[Any]]:
    """The number of rows changed, and the rows returned."""
    try:
        with unseen_queries(connection.alias), connection.cursor() as cursor:
            cursor.execute(sql, values)
            if sql.startswith(("INSERT", "UPDATE", "DELETE")):
                keep(connection, sql, values)
            return cursor.rowcount, cursor.fetchall() if cursor.description else []
    except OperationalError as error:
        # InnoDB's locks on gaps let an insert and a delete of one key deadlock. The loser has changed nothing.
        if error.args[:1] != (_MYSQL_DEADLOCK,) or not retries or in_transaction(connection):
            raise
        return _run(connection, sql, values, retries - 1)
