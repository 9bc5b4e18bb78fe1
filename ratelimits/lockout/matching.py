"""Finding users by name in one query.

It is SQL around the user manager's own. The ORM takes longer to build this than the rest of an attempt takes,
and on SQLite its ``iexact`` is a LIKE, which reads every name that merely starts the same.
"""

from typing import Any

from django.contrib.auth import get_user_model
from django.core.exceptions import EmptyResultSet, ValidationError
from django.db import connections
from django.db.models import CharField, Q, TextField

from ratelimits.isolation import unseen_queries

MOST_MATCHES = 20
# MySQL's usual collations ignore case, and Django's `iexact` relies on that too.
_ANY_CASE = {"sqlite": "{} = %s COLLATE NOCASE", "mysql": "{} = %s"}


def name_fields() -> list[Any]:
    """The user name's field, then the e-mail address's if that is another."""
    model: Any = get_user_model()
    fields = {field.name: field for field in model._meta.fields}
    return [
        fields[name] for name in dict.fromkeys([model.USERNAME_FIELD, model.get_email_field_name()]) if name in fields
    ]


def matching_users(exact: str | None, spellings: list[str], others: Q | None) -> list[tuple[Any, str]]:
    """The key and password hash of the user named ``exact`` or, with none, of those that match more loosely."""
    fields = name_fields()
    # The site's manager may hide users, such as those of other tenants.
    users = get_user_model()._default_manager.values_list("pk", "password", *[field.attname for field in fields])
    users.query.clear_ordering(force=True)
    connection = connections[users.db]
    compiler = users.query.get_compiler(connection=connection)
    try:
        source, params = compiler.as_sql()
    except EmptyResultSet:
        return []
    columns = [connection.ops.quote_name(field.attname) for field in fields]
    select = f"SELECT u.* FROM ({source}) u WHERE"
    parts: list[tuple[str, list[Any]]] = []

    same = _ANY_CASE.get(connection.vendor, "UPPER({}) = UPPER(%s)")
    texts = [column for column, field in zip(columns, fields, strict=True) if isinstance(field, CharField | TextField)]
    loose = " OR ".join(same.format(f"u.{column}") for column in texts for _ in spellings) or "1 = 0"
    loose_params = [*params, *spellings * len(texts)]
    if (value := _prepared(fields[0], exact, connection)) is None:
        parts.append((f"{select} {loose}", loose_params))
    else:
        found = f"{select} u.{columns[0]} = %s"
        # The loose match reads the whole table unless the site has indexed it, so it must not even start.
        if connection.vendor == "sqlite":  # Which would test a plain NOT EXISTS row by row.
            gated = f"SELECT u.* FROM (SELECT 1 WHERE NOT EXISTS ({found})) CROSS JOIN ({source}) u WHERE {loose}"
            parts.append((gated, [*params, value, *loose_params]))
        else:
            parts.append((f"{select} ({loose}) AND NOT EXISTS ({found})", [*loose_params, *params, value]))
        parts.append((found, [*params, value]))
    if others is not None:
        more, more_params = users.filter(others).query.get_compiler(connection=connection).as_sql()
        parts.append((more, list(more_params)))

    union = " UNION ".join(sql for sql, _ in parts)
    with unseen_queries(connection.alias), connection.cursor() as cursor:
        cursor.execute(
            f"SELECT * FROM ({union}) found ORDER BY 1 LIMIT {MOST_MATCHES}", [each for _, own in parts for each in own]
        )
        return [(row[0], row[1]) for row in compiler.results_iter([cursor.fetchall()])]


def _prepared(field: Any, name: str | None, connection: Any) -> Any:
    try:
        value = None if name is None else field.get_db_prep_value(name, connection)
    except (ValueError, ValidationError):  # The user name is a number or a UUID, and this is not.
        return None
    return None if isinstance(value, int) and value.bit_length() > 63 else value
