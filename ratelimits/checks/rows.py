"""Checks of what the database holds."""

import inspect
from collections.abc import Iterable
from typing import Any

from django.core import checks
from django.core.exceptions import ValidationError
from django.core.management.commands import migrate
from django.db import Error, connections, transaction

from ratelimits.checks.urls import check_against_urls
from ratelimits.checks.wiring import Findings
from ratelimits.conf import read_settings
from ratelimits.core.errors import InvalidValue, quote
from ratelimits.core.policies import PolicySpec, parse_tier
from ratelimits.core.rates import parse_rates
from ratelimits.core.subjects import Subject
from ratelimits.models import Limit, LockoutRule, Override, Policy, Tier
from ratelimits.models.overrides import USER_KEY
from ratelimits.models.policies import stored_tiers, validate_stored
from ratelimits.models.revision import primary_database
from ratelimits.operations.policy_effects import missing_groups
from ratelimits.rules.cache import READ_ERRORS
from ratelimits.utils import hooks

UNREADABLE = "ratelimits.W003"
_FIX = (
    "Correct or delete it in the admin, or run `manage.py ratelimits import FILE --prune`, which corrects the "
    "policies and tiers that are in the file and deletes all others."
)
_FIX_LOCKOUT = "Correct it in the admin, or import a policy file that has a [lockout] table."


def _has_tables() -> bool:
    """False until ``migrate`` has created the tables that these checks read, or added an upgrade's columns."""
    connection = connections[primary_database()]
    tables = connection.introspection.table_names()
    with connection.cursor() as cursor:
        for meta in (model._meta for model in (Policy, Limit, Tier, Override, LockoutRule)):
            if meta.db_table not in tables:
                return False
            cursor.execute(f"SELECT * FROM {connection.ops.quote_name(meta.db_table)} WHERE 1 = 0")
            if {field.column for field in meta.fields} - {column[0] for column in cursor.description}:
                return False
    return True


@checks.register(checks.Tags.database)
def check_database(databases: Iterable[str] | None = None, **kwargs: Any) -> list[checks.CheckMessage]:
    if primary_database() not in (databases or ()):
        return []
    findings = check_rows(needs_tables=False)
    if _is_migrating():
        # A deploy or a rollback must be able to finish, or there would be no admin in which to correct the row.
        return [checks.Warning(each.msg, each.hint, id=each.id) for each in findings]
    return findings


def _is_migrating() -> bool:
    """Django gives a check the same arguments for ``migrate`` as for ``check --database``. Only the stack differs."""
    return any(isinstance(call.frame.f_locals.get("self"), migrate.Command) for call in inspect.stack(context=0))


def check_rows(*, needs_tables: bool) -> list[checks.CheckMessage]:
    if not hooks.is_deployed():
        return []
    try:
        with transaction.atomic(primary_database()):
            if _has_tables():
                return list(_findings())
        if needs_tables:
            raise Error("their tables are missing or out of date.")
    except Error as error:
        return [checks.Warning(f"The policies cannot be read: {error}", "Run `manage.py migrate`.", id=UNREADABLE)]
    except READ_ERRORS as error:
        hint = "If SQL has stored a value of the wrong type in one of the app's tables, correct it with SQL."
        return [checks.Error(f"A row cannot be checked: {error!r}", hint, id="ratelimits.E007")]
    return []


def _findings() -> Findings:
    specs, faults = validate_stored()
    groups = {}
    for name, fields in stored_tiers().items():
        values, found = parse_tier(name, fields)
        faults += found
        groups[name] = values["groups"]
    for fault in faults:
        yield checks.Error(str(fault), hint=_FIX, id="ratelimits.E007")
    try:
        LockoutRule.current().clean_fields()
    except ValidationError as error:
        for field, messages in error.message_dict.items():
            yield checks.Error(f"Lockout, {field}: {messages[0]}", hint=_FIX_LOCKOUT, id="ratelimits.E007")
    yield from _check_overrides()
    for effect in missing_groups(groups):
        yield checks.Warning(effect, "Create the group, or correct its name in the tier.", id="ratelimits.W007")
    yield from _check_plans(specs.values())
    yield from check_against_urls(specs)


def _check_overrides() -> Findings:
    kinds = {"ip", "user", "api_key", *read_settings()[0].keys}
    # The expiry is read because one that Django cannot convert keeps every rule from loading.
    overrides = Override.objects.exclude(action=Override.Action.GRANT)
    rows = overrides.values_list("pk", "subject", "action", "rate", "tier", "expires_at")
    strays = set()
    for pk, subject, action, rate, tier, _expiry in rows.iterator(2000):
        try:
            parsed = Subject.parse(subject)
            prefix = USER_KEY if parsed.kind == "user" and not parsed.is_fingerprint else f"{parsed.kind}:"
            if parsed.kind == "api_key" and not parsed.is_fingerprint:
                message = f"Override {pk}: an API key was stored as typed, where operators can read it."
                yield checks.Warning(message, "Save it again in the admin.", id="ratelimits.W011")
            if parsed.kind not in kinds:
                strays.add(parsed.kind)
            elif not subject.startswith(prefix):
                message = f"Override {pk}: {quote(subject)} was stored as typed, so it misses its caller."
                yield checks.Warning(message, "Save it again in the admin.", id="ratelimits.W011")
            if action == Override.Action.RATE:
                parse_rates(rate)
            elif action not in Override.Action.values or (action == Override.Action.TIER and tier is None):
                raise InvalidValue(f"The action {quote(action)} is unknown, or has no tier.")
        except InvalidValue as error:
            yield checks.Error(f"Override {pk}: {error}", "Fix or delete it in the admin.", id="ratelimits.E008")
    for kind in sorted(strays):
        yield checks.Warning(
            f"Overrides for {quote(kind)} subjects have no effect, since RATELIMITS['KEYS'] has no such key.",
            hint="Restore the key, or delete them in the admin.",
            id="ratelimits.W010",
        )


def _check_plans(specs: Iterable[PolicySpec]) -> Findings:
    parts = {"user" if part == "user_or_ip" else part for spec in specs for part in spec.per}
    for name in sorted(read_settings()[0].plans.keys() - parts) if parts else ():
        yield checks.Warning(
            f"RATELIMITS['PLANS'][{name!r}] has no effect, since no policy is counted per {name}.",
            hint=f"Add {name} to `per` in the policies whose limits depend on the plan.",
            id="ratelimits.W012",
        )
