"""Support for django-tenants, under which "user 1" is a different person in each tenant's schema.

A schema is named by a string, which is empty for the public schema and on a site without tenants.
"""

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from importlib import import_module
from typing import Any

from django.apps import apps
from django.contrib.auth import get_user_model
from django.db import connections, router

SEPARATOR = "~"


@cache
def django_tenants() -> Any:
    """Its ``utils`` module, or None on a site that has not installed it."""
    return import_module("django_tenants.utils") if apps.is_installed("django_tenants") else None


def current_schema() -> str:
    """That of this thread's connection. An event loop's thread has none of its own, so do not ask there."""
    if not (utils := django_tenants()):
        return ""
    schema: str = connections[utils.get_tenant_database_alias()].schema_name  # type: ignore[attr-defined]
    return "" if schema == utils.get_public_schema_name() else schema


def use_schema(schema: str) -> AbstractContextManager[Any]:
    if schema == current_schema():
        return nullcontext()
    return django_tenants().schema_context(schema or django_tenants().get_public_schema_name())  # type: ignore[no-any-return]


def all_tenants() -> list[str]:
    schemas = django_tenants().get_tenant_model().objects.values_list("schema_name", flat=True)
    return [schema for schema in schemas if schema != django_tenants().get_public_schema_name()]


@cache
def has_table(schema: str, model: Any) -> bool:
    with use_schema(schema):
        return not django_tenants() or router.allow_migrate_model(django_tenants().get_tenant_database_alias(), model)


def schema_of(model: Any) -> str:
    """The schema whose table a query of the model reaches now."""
    return schema if (schema := current_schema()) and has_table(schema, model) else ""


def schemas_of(model: Any) -> list[str]:
    """Those whose rows of the model apply now: the public schema, a tenant's own, or both in that order."""
    own = schema_of(model)
    return ["", own] if own and has_table("", model) else [own]


def tenant_suffix() -> str:
    """What we add to a user's key, or any other name of a caller, in a tenant that has users of its own."""
    return SEPARATOR + schema if django_tenants() and (schema := schema_of(get_user_model())) else ""


@cache
def subfolder_prefix() -> str:
    """Such as ``clients/``, where each tenant is served under ``/clients/NAME/``. Otherwise empty."""
    prefix = django_tenants() and django_tenants().get_subfolder_prefix()
    return f"{prefix}/" if prefix else ""


def without_subfolder(path: str) -> str:
    if (prefix := subfolder_prefix()) and path.startswith(prefix, 1):
        return "/" + path[1 + len(prefix) :].partition("/")[2]
    return path


def user_key(pk: Any) -> str:
    return f"{pk}{tenant_suffix()}"


def is_tenants(key: str) -> bool:
    return bool(django_tenants()) and SEPARATOR in key


def local_key(key: str) -> str | None:
    """The key without its suffix, or None if it is another tenant's."""
    if suffix := tenant_suffix():
        return key.removesuffix(suffix) if key.endswith(suffix) else None
    return None if is_tenants(key) else key


def is_other_tenants(key: str) -> bool:
    """Whether, inside a tenant, a stored key has another's suffix."""
    return is_tenants(key) and not key.endswith(tenant_suffix())


def names_other_tenant(text: str) -> bool:
    """Whether, inside a tenant, the text ends with another's suffix. A value may have a separator of its own."""
    return is_other_tenants(text) and text.rpartition(SEPARATOR)[2] in all_tenants()
