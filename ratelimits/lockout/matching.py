"""Finding users by name in one query.

It is SQL around the user manager's own. The ORM takes longer to build this than the rest of an attempt takes,
and on SQLite its ``iexact`` is a LIKE, which reads every name that merely starts the same.
"""

from typing import Any

from django.contrib.auth import get_user_model
from django.core.exceptions import EmptyResultSet, ValidationError
from django.db import connections, router
from django.db.models import CharField, Manager, Q, TextField, Value

from ratelimits.isolation import unseen_queries

MOST_MATCHES = 20
_MOST_READ = 100_000
# MySQL's usual collations ignore case, and Django's `iexact` relies on that too.
_ANY_CASE = {"sqlite": "{} = %s COLLATE NOCASE", "mysql": "{} = %s"}
_SCANS = ("SCAN {}", "Seq Scan on {}", "{} ALL")  # In the words of SQLite, PostgreSQL and MySQL.


def name_fields() -> list[Any]:
    """The user name's field, then the e-mail address's if that is another."""
    model: Any = get_user_model()
    fields = {field.name: field for field in model._meta.fields}
    return [
        fields[name] for name in dict.fromkeys([model.USERNAME_FIELD, model.get_email_field_name()]) if name in fields
    ]


def matching_users(exact: str | None, spellings: list[str], others: Q | None) -> list[tuple[Any, str]]:
    """The key and password hash of the user named ``exact`` or, with none, of those that match more loosely."""
    try:
        compiler, sql, params = _query(exact, spellings, others)
    except EmptyResultSet:
        return []
    with unseen_queries(compiler.connection.alias), compiler.connection.cursor() as cursor:
        cursor.execute(sql, params)
        return [(row[0], row[1]) for row in compiler.results_iter([cursor.fetchall()])]


def reads_every_user() -> bool:
    """Whether the database would scan the table to match a name loosely."""
    compiler, sql, params = _query(None, ["name"], None)
    with compiler.connection.cursor() as cursor:
        cursor.execute(f"{compiler.connection.ops.explain_query_prefix()} {sql}", params)
        plan = " ".join(str(cell) for row in cursor.fetchall() for cell in row).replace('"', "")
    table = get_user_model()._meta.db_table
    return any(words.format(table) in plan for words in _SCANS)


def _query(exact: str | None, spellings: list[str], others: Q | None) -> tuple[Any, str, list[Any]]:
    fields = name_fields()
    connection: Any = connections[router.db_for_read(get_user_model())]
    users, compiler, source, params = _all_users(fields, connection)
    select = f"SELECT u.* FROM ({source}) u WHERE"
    columns = {field: f"u.{connection.ops.quote_name(field.attname)}" for field in fields}
    texts = [column for field, column in columns.items() if isinstance(field, CharField | TextField)]
    same = _ANY_CASE.get(connection.vendor, "UPPER({}) = UPPER(%s)")
    loose = " OR ".join(same.format(column) for column in texts for _ in spellings) or "1 = 0"
    loose_params = [*params, *spellings * len(texts)]

    parts = [(f"{select} {loose}", loose_params)]
    if (value := _prepared(fields[0], exact, connection)) is not None:
        found, found_params = f"{select} {columns[fields[0]]} = %s", [*params, value]
        # The loose match reads the whole table unless the site has indexed it, so it must not even start.
        # A LIMIT of 0 is the way to say so that neither scans in SQLite nor starts workers in PostgreSQL.
        gated = f"SELECT * FROM ({select} {loose} LIMIT CASE WHEN EXISTS ({found}) THEN 0 ELSE {_MOST_READ} END) loose"
        if connection.vendor == "mysql":  # Whose LIMIT takes only a number.
            gated = f"{select} ({loose}) AND NOT EXISTS ({found})"
        parts = [(gated, loose_params + found_params)]
        parts.append((found, found_params))
    if others is not None:
        parts.append(users.filter(others).query.get_compiler(connection=connection).as_sql())
    union = " UNION ".join(sql for sql, _ in parts)
    all_params = [each for _, own in parts for each in own]
    # The oldest accounts first. The inner LIMIT keeps a planner from walking the primary key for that order.
    return compiler, f"SELECT * FROM ({union} LIMIT {_MOST_READ}) matches ORDER BY 1 LIMIT {MOST_MATCHES}", all_params


def _all_users(fields: list[Any], connection: Any) -> Any:
    manager = get_user_model()._default_manager
    # A site's own manager may hide other users from each request, such as those of other tenants.
    constant = type(manager).get_queryset is Manager.get_queryset
    kept = vars(connection).setdefault("ratelimits_users", {}) if constant else {}
    if manager.model not in kept:
        # A site whose directory keeps the passwords may have dropped the field.
        password = "password" if getattr(manager.model, "password", None) else Value(None, CharField())
        users = manager.order_by().values_list("pk", password, *[field.attname for field in fields])
        compiler = users.query.get_compiler(connection=connection)
        kept[manager.model] = users, compiler, *compiler.as_sql()
    return kept[manager.model]


def _prepared(field: Any, name: str | None, connection: Any) -> Any:
    try:
        value = None if name is None else field.get_db_prep_value(name, connection)
    except (ValueError, ValidationError):  # The user name is a number or a UUID, and this is not.
        return None
    return None if isinstance(value, int) and value.bit_length() > 63 else value
