"""The counters: what they are called, and their rows, which are read and written on the site's own connection.

The two statements of a failed sign-in are SQL, because the ORM has no upsert that adds to the old row and needs two
queries for the row and the rule.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

from django.contrib.auth import get_user_model
from django.db import connections, router
from django.db.models import F, QuerySet

from ratelimits.models import LockoutRule, SignInCounter
from ratelimits.utils import hooks, sqlite_writes, tenants
from ratelimits.utils.clock import now_ms

_TABLE = SignInCounter._meta.db_table
_READ = f"""
    SELECT COALESCE(c.failures, 0), COALESCE(c.locked_until_ms, 0),
        COALESCE((SELECT id FROM {_TABLE} ORDER BY id DESC LIMIT 1), 0),
        r.max_failed_attempts, r.minutes, r.trust_devices
    FROM (SELECT 1) one
    LEFT JOIN {LockoutRule._meta.db_table} r ON r.id = 1
    LEFT JOIN {_TABLE} c ON c.account = {{}}
"""
_BY_TRUST = "CASE WHEN r.trust_devices THEN %(browser)s ELSE %(account)s END"
# A lock that has ended takes its failures with it. In MySQL an assignment sees those before it, so the order matters.
_ADD_FAILURE = f"""
    INSERT INTO {_TABLE} (account, user_pk, failures, locked_until_ms, last_attempt_ms, last_address)
    VALUES (%(account)s, %(user_pk)s, 1, %(until)s, %(now)s, %(address)s) {{}}
    failures = CASE WHEN {_TABLE}.locked_until_ms BETWEEN 1 AND %(now)s THEN 1 ELSE {_TABLE}.failures + 1 END,
    locked_until_ms = CASE WHEN {_TABLE}.locked_until_ms > %(now)s THEN {_TABLE}.locked_until_ms ELSE %(until)s END,
    last_attempt_ms = %(now)s, last_address = %(address)s
"""


class Target(NamedTuple):
    """A counter that an attempt is counted on."""

    account: str  # The counter's name, as in `SignInCounter`.
    user_pk: str = ""  # Empty for a name that matches no user.
    browser_account: str = ""  # That of a known browser, which is used instead if the rule trusts browsers.


class Row(NamedTuple):
    """A counter as the site's connection sees it, with the rule."""

    account: str
    user_pk: str
    failures: int
    locked_until_ms: int  # 0 unless it is locked.
    highest_pk: int  # Of the whole table, which therefore has no more rows than this.
    rule: LockoutRule
    schema: str  # The tenant whose table was read. Empty on most sites.
    # A transaction may read the database as it was when it began. This is how early that can be; None outside one.
    snapshot_ms: int | None


def user_target(pk: Any, kind: str = "user") -> Target:
    key = tenants.user_key(pk)
    return Target(f"{kind}:{key}", key)


def site_connection() -> Any:
    return connections[router.db_for_write(SignInCounter)]


def counters_schema() -> str:
    """A user whom all tenants share has one count, in the shared table if there is one."""
    schema = tenants.schema_of(SignInCounter)
    if schema and _users_are_shared() and tenants.has_table("", SignInCounter):
        return ""
    return schema


def _users_are_shared() -> bool:
    return not tenants.schema_of(get_user_model())


def all_counters() -> QuerySet[SignInCounter]:
    """On the primary: a replica may lag."""
    return SignInCounter.objects.using(router.db_for_write(SignInCounter))


@contextmanager
def counters_table(*, after_other_transactions: bool = False) -> Iterator[Any]:
    """Wraps our queries of the table, and gives the connection.

    With ``ATOMIC_REQUESTS``, every sign-in is a transaction while its password is checked. So the writes that a wrong
    password causes come ``after_other_transactions``.
    """
    connection = site_connection()
    must_wait = after_other_transactions and connection.settings_dict["ATOMIC_REQUESTS"]
    waiting = sqlite_writes.after_other_transactions(connection) if must_wait else nullcontext()
    with tenants.use_schema(counters_schema()), hooks.own_queries(connection.alias), waiting:
        yield connection


def read(target: Target, request_began_ms: int) -> Row:
    browser_account = target.browser_account or target.account
    with counters_table() as connection, connection.cursor() as cursor:
        sql = _READ.format(_BY_TRUST if target.browser_account else "%(account)s")  # A constant is planned sooner.
        cursor.execute(sql, {"browser": browser_account, "account": target.account})
        failures, locked_until_ms, highest_pk, *rule_fields = cursor.fetchone()
    if 0 < locked_until_ms <= now_ms():  # The lock has ended, and its failures with it.
        failures = 0
        locked_until_ms = 0
    schema = counters_schema()
    rule = _default_rule(schema) if None in rule_fields else LockoutRule(1, *rule_fields)
    account = browser_account if rule.trust_devices else target.account
    snapshot_ms = request_began_ms if hooks.in_transaction(connection) else None
    return Row(account, target.user_pk, failures, locked_until_ms, highest_pk, rule, schema, snapshot_ms)


def _default_rule(schema: str) -> LockoutRule:
    """For a table with no rule. A tenant follows the public schema's."""
    if schema and tenants.has_table("", LockoutRule):
        with tenants.use_schema(""):
            return LockoutRule.current()
    return LockoutRule()


def remove(accounts: Collection[str]) -> dict[str, SignInCounter]:
    """Delete counters. Returns those that existed, by account."""
    schemas = [counters_schema()]
    if schemas[0] and _users_are_shared():  # Each tenant has a table, and any of them may hold a count of this user.
        schemas = tenants.all_tenants()
    removed = {}
    for schema in schemas:
        with tenants.use_schema(schema), counters_table():
            rows = all_counters().filter(account__in=accounts)
            if rows:
                removed.update({row.account: row for row in rows})
                rows.delete()
    return removed


def on_conflict(connection: Any, column: str) -> str:
    return "ON DUPLICATE KEY UPDATE" if connection.vendor == "mysql" else f"ON CONFLICT ({column}) DO UPDATE SET"


def add_failure(row: Row, locked_until_ms: int, now: int, address: str) -> None:
    values = {"account": row.account, "user_pk": row.user_pk, "until": locked_until_ms, "now": now, "address": address}
    with counters_table(after_other_transactions=True) as connection, connection.cursor() as cursor:
        cursor.execute(_ADD_FAILURE.format(on_conflict(connection, "account")), values)


def subtract_failures(row: Row, failures: int) -> None:
    """Take off those that a success has cleared. Later ones may have been saved first, and they stay."""
    with counters_table():
        counter = all_counters().filter(account=row.account)
        deleted, _ = counter.filter(failures__lte=failures).delete()
        if not deleted:
            counter.filter(failures__gt=failures).update(failures=F("failures") - failures)
