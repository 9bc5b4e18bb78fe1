"""The counts in the database, read and written on the site's own connection.

The two statements of a failed sign-in are SQL, because the ORM has no upsert that adds to the old row and needs two
queries for the row and the rule.
"""

import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from django.contrib.auth import get_user_model
from django.db import OperationalError, connections, router
from django.db.models import F, QuerySet

from ratelimits.models import LockoutRule, SignInCounter
from ratelimits.utils import hooks
from ratelimits.utils.tenants import all_tenants, has_table, schema_of, use_schema

_POLL_MS = 20
_TABLE = SignInCounter._meta.db_table
_READ = f"""
    SELECT c.failures, c.locked_until_ms, c.last_attempt_ms, (SELECT MAX(id) FROM {_TABLE}),
        r.max_failed_attempts, r.minutes, r.trust_devices
    FROM (SELECT 1) one
    LEFT JOIN {LockoutRule._meta.db_table} r ON r.id = 1
    LEFT JOIN {_TABLE} c ON c.account = CASE WHEN r.trust_devices THEN %s ELSE %s END
"""
# A lock that has ended takes its failures with it. In MySQL an assignment sees those before it, so the order matters.
_ADD_FAILURE = f"""
    INSERT INTO {_TABLE} (account, user_pk, failures, locked_until_ms, last_attempt_ms, last_address)
    VALUES (%(account)s, %(user_pk)s, 1, %(until)s, %(now)s, %(address)s) {{}}
    failures = CASE WHEN {_TABLE}.locked_until_ms BETWEEN 1 AND %(now)s THEN 1 ELSE {_TABLE}.failures + 1 END,
    locked_until_ms = CASE WHEN {_TABLE}.locked_until_ms > %(now)s THEN {_TABLE}.locked_until_ms ELSE %(until)s END,
    last_attempt_ms = %(now)s, last_address = %(address)s
"""


class Target(NamedTuple):
    """A counter's ``account`` and ``user_pk``, and the one to use instead if the rule trusts browsers."""

    account: str
    user_pk: str = ""
    browser: str = ""


class Row(NamedTuple):
    """A counter as the site's connection sees it, with the rule."""

    account: str
    user_pk: str
    failures: int
    locked_until_ms: int
    last_attempt_ms: int
    highest_pk: int  # Of the whole table, which therefore has no more rows than this.
    rule: LockoutRule
    schema: str
    # A transaction may read the database as it was when it began. This is how early that can be; None outside one.
    snapshot_ms: int | None


def site_connection() -> Any:
    return connections[router.db_for_write(SignInCounter)]


def in_transaction() -> bool:
    return hooks.in_transaction(site_connection())


def counters_schema() -> str:
    """A user whom all tenants share has one count, in the shared table if there is one."""
    own = schema_of(SignInCounter)
    return "" if own and not schema_of(get_user_model()) and has_table("", SignInCounter) else own


def all_counters() -> QuerySet[SignInCounter]:
    """On the primary: a replica may lag."""
    return SignInCounter.objects.using(router.db_for_write(SignInCounter))


@contextmanager
def counters_table() -> Iterator[Any]:
    connection = site_connection()
    with use_schema(counters_schema()), hooks.own_queries(connection.alias):
        yield connection


@contextmanager
def after_other_transactions() -> Iterator[Any]:
    """`counters_table`, for the writes that a wrong password causes.

    On SQLite, a write that waits for a transaction to end holds a lock, so that transaction's own write then fails.
    With ``ATOMIC_REQUESTS``, every sign-in is such a transaction while its password is checked.
    """
    with counters_table() as connection:
        database = connection.settings_dict
        is_deferred = (database["OPTIONS"].get("transaction_mode") or "deferred").lower() == "deferred"
        if (
            connection.vendor == "sqlite"
            and database["ATOMIC_REQUESTS"]
            and is_deferred
            and connection.get_autocommit()
        ):
            _wait_without_lock(connection)
        yield connection


def _wait_without_lock(connection: Any) -> None:
    with connection.cursor() as cursor:
        [timeout_ms] = cursor.execute("PRAGMA busy_timeout").fetchone()
        cursor.execute("PRAGMA busy_timeout = 0")
        try:
            for left_ms in range(timeout_ms, 0, -_POLL_MS):
                try:
                    cursor.execute("BEGIN EXCLUSIVE")
                    cursor.execute("COMMIT")
                    return
                except OperationalError as error:
                    if left_ms <= _POLL_MS or "is locked" not in str(error):
                        raise
                time.sleep(_POLL_MS / 1000)
        finally:
            cursor.execute(f"PRAGMA busy_timeout = {timeout_ms}")


def read(target: Target, now: int, request_began_ms: int = 0) -> Row:
    with counters_table() as connection, connection.cursor() as cursor:
        cursor.execute(_READ, [target.browser or target.account, target.account])
        found = cursor.fetchone()
    failures, locked_until, last_attempt, highest_pk = (value or 0 for value in found[:4])
    rule = _shared_rule() if found[4] is None else LockoutRule(1, *found[4:])
    if 0 < locked_until <= now:
        failures = locked_until = 0
    account = (rule.trust_devices and target.browser) or target.account
    snapshot = request_began_ms if in_transaction() else None
    return Row(
        account, target.user_pk, failures, locked_until, last_attempt, highest_pk, rule, counters_schema(), snapshot
    )


def _shared_rule() -> LockoutRule:
    """For a table with no rule: the defaults or, in a tenant, the public schema's."""
    if not (counters_schema() and has_table("", LockoutRule)):
        return LockoutRule()
    with use_schema(""):
        return LockoutRule.current()


def remove(accounts: Collection[str]) -> dict[str, list[int]]:
    """Delete counters. Returns the failures and the end of the lock of each that existed."""
    found: dict[str, list[int]] = {}
    # Where each tenant has our table but the users are shared, any of them may hold a count.
    scattered = counters_schema() and not schema_of(get_user_model())
    for schema in all_tenants() if scattered else [counters_schema()]:
        with use_schema(schema), counters_table():
            rows = all_counters().filter(account__in=accounts)
            if here := {name: rest for name, *rest in rows.values_list("account", "failures", "locked_until_ms")}:
                rows.delete()
            found |= here
    return found


def add_failure(row: Row, locked_until: int, now: int, address: str) -> None:
    values = {"account": row.account, "user_pk": row.user_pk, "until": locked_until, "now": now, "address": address}
    with after_other_transactions() as connection, connection.cursor() as cursor:
        upsert = "ON DUPLICATE KEY UPDATE" if connection.vendor == "mysql" else "ON CONFLICT (account) DO UPDATE SET"
        cursor.execute(_ADD_FAILURE.format(upsert), values)


def subtract_failures(row: Row, failures: int) -> None:
    """Take off those that a success has cleared. Later ones may have been saved first, and they stay."""
    with counters_table():
        counter = all_counters().filter(account=row.account)
        if not counter.filter(failures__lte=failures).delete()[0]:
            counter.filter(failures__gt=failures).update(failures=F("failures") - failures)


def note_attempt(row: Row, now: int, address: str) -> None:
    with after_other_transactions():
        all_counters().filter(account=row.account).update(last_attempt_ms=now, last_address=address)
