"""What we know of API keys: which one a request has, and what tells one from another.

A key is a row or a string. djangorestframework-api-key, django-oauth-toolkit and django-rest-knox are optional, so
their models are recognised by the names of their abstract base classes.

A token that costs nothing to renew must not bring a new budget, so it is counted by whom it stands for.
"""

import re
from functools import cache
from hashlib import sha256
from typing import Any
from uuid import UUID

from django.apps import apps
from django.contrib.auth import get_user_model
from django.core.exceptions import ValidationError
from django.db import Error
from django.db.models import CharField, Model, UUIDField
from django.http import HttpRequest
from django.utils.module_loading import import_string
from django.utils.translation import gettext as _
from django.views.decorators.debug import sensitive_variables

from ratelimits.core.errors import InvalidValue
from ratelimits.core.subjects import ident
from ratelimits.utils.log import report
from ratelimits.utils.tenants import SEPARATOR, current_schema, has_table, schema_of, tenant_suffix, user_key

_API_KEY = "rest_framework_api_key.models.AbstractAPIKey"
_APPLICATION = "oauth2_provider.models.AbstractApplication"
_ACCESS_TOKEN = "oauth2_provider.models.AbstractAccessToken"
_KNOX_TOKEN = "knox.models.AbstractAuthToken"
_LIKE_A_SIGN_IN_TOKEN = re.compile(r"[0-9a-f]{40}\Z")  # Those of DRF and django-rest-knox end so.
_JWT = re.compile(r"eyJ[\w-]*\.[\w-]*\.[\w.-]*")


@cache
def _bases(model: type) -> set[str]:
    return {f"{base.__module__}.{base.__name__}" for base in model.__mro__}


@cache
def _user_field(model: Any) -> Any:
    """The field that holds the user, if the rows are sign-in tokens: a user has one, or one for each sign-in."""
    if _KNOX_TOKEN in _bases(model):
        return model._meta.get_field("user")
    for field in model._meta.fields:
        if field.is_relation and field.unique and field.related_model is get_user_model():
            return field
    return None


def verify_api_key(request: Any, view: Any) -> None:
    """djangorestframework-api-key finds a request's key only in a permission. This is for a view that has none."""
    for table in _tables(_API_KEY):
        permission = import_string("rest_framework_api_key.permissions.BaseHasAPIKey")()
        permission.model = table.model
        if permission.has_permission(request, view):
            return


def is_user(auth: object) -> bool:
    """A key's model may have ``is_authenticated`` too, to get past a permission class."""
    return isinstance(auth, get_user_model()) if isinstance(auth, Model) else hasattr(auth, "is_authenticated")


def api_key(request: HttpRequest, auth: object) -> object:
    """The key of a request whose authentication gave ``auth``. None if it has no key."""
    verified = getattr(request, "_ratelimits_key", None)  # `contrib/api_key.py` sets it.
    if auth is None:
        return verified
    if isinstance(auth, Model):
        return auth
    text = credential(auth)
    if text is None:  # It is self-contained, such as a JWT, so any stored key that came with it says more.
        return verified or getattr(request, "ratelimits_credential", None) or auth
    return verified if verified and text.startswith(f"{verified.prefix}.") else auth


def credential(key: Any) -> str | None:
    """What tells one stored key from another. None for a self-contained one, which costs nothing to renew."""
    if isinstance(key, Model):
        return _oauth_grant(key) or _sign_in(key) or _row(type(key), key.pk)
    if isinstance(key, bytes):
        key = key.decode("latin-1")
    is_plain_value = isinstance(key, str | int | UUID) and not isinstance(key, bool)
    if is_plain_value and not _JWT.fullmatch(str(key)):
        return user_key(key)
    return None


def _row(model: Any, pk: object) -> str:
    schema = schema_of(model)
    if type(pk) is int:  # Each table has a row 1, so the table is part of the name.
        return f"{model._meta.label} {pk}{schema and SEPARATOR}{schema}"
    return user_key(pk) if schema else str(pk)  # As for the same key given as text.


def _application(key: Any) -> str | None:
    if _ACCESS_TOKEN in _bases(key.__class__) and key.application_id is not None:
        return _row(key._meta.get_field("application").related_model, key.application_id)
    return None


def _oauth_grant(key: Any) -> str | None:
    """An OAuth token costs nothing to renew either, so it stands for its application and its user."""
    if _ACCESS_TOKEN in _bases(key.__class__) and key.user_id is not None:
        return f"{_application(key) or 'OAuth'} for {user_key(key.user_id)}"
    return _application(key)


def _sign_in(key: Any) -> str | None:
    """Signing out and in gives a new token, so a sign-in token stands for its user."""
    field = _user_field(key.__class__)
    user_pk = field and field.value_from_object(key)
    return None if user_pk is None else _signed_in_as(key.__class__, user_pk)


def _signed_in_as(model: Any, user_pk: object) -> str:
    return f"{model._meta.concrete_model._meta.label} for {user_key(user_pk)}"


def row_ident(token: Any, salt: bytes) -> str:
    """What version 0.2 knew a sign-in token by, in budgets and in overrides."""
    return ident("api_key", _row(type(token), token.pk), salt)


def key_ident(key: object, salt: bytes) -> str:
    text = credential(key)
    if text is None:
        raise InvalidValue(_("Give a stored token or its key; for a self-contained token, give its user."))
    return ident("api_key", text, salt)


def other_idents(request: HttpRequest | None, key: object, salt: bytes) -> list[str]:
    """What else an override may name to reach this caller: a second key, or the application of a user's token."""
    others = getattr(request, "_ratelimits_key", None), getattr(request, "ratelimits_credential", None)
    texts = [*map(credential, others), _application(key)]
    if isinstance(key, str):  # It may be a sign-in token, whose budget goes by another name.
        texts.append(credential(key))
    elif isinstance(key, Model) and _sign_in(key):  # An override that version 0.2 stored names the row.
        texts.append(_row(type(key), key.pk))
    if tenant_suffix():  # An override in the public schema names the text in every tenant.
        texts += [each for each in (key, *others) if isinstance(each, str) and credential(each)]
    return [ident("api_key", text, salt) for text in texts if text]


def _tables(base: str) -> list[Any]:
    return _managers([model for model in apps.get_models() if base in _bases(model)])


def sign_in_tables() -> list[Any]:
    """Those of all models whose rows would stand for their users, if a site's authentication gave one as the key."""
    return _managers([model for model in apps.get_models() if _user_field(model)])


def _managers(models: list[Any]) -> list[Any]:
    """Of those models that have a table of their own which a query can reach now."""
    with_tables = (model for model in models if has_table(current_schema(), model) or has_table("", model))
    return [model._base_manager for model in with_tables if not model._meta.proxy]


def _token_tables() -> list[Any]:
    """Those whose primary key is the token or its digest. A user's profile, say, has a number there."""
    return [table for table in sign_in_tables() if isinstance(table.model._meta.pk, CharField | UUIDField)]


@sensitive_variables()
def _find_sign_in_token(text: str) -> Any:
    for table in _token_tables():
        is_knox = _KNOX_TOKEN in _bases(table.model)
        pk = import_string("knox.crypto.hash_token")(text) if is_knox else text
        try:
            if row := table.filter(pk=pk).first():
                return row
        except ValidationError:  # The text is no UUID.
            continue
        except Error:
            report("The tokens cannot be read from the database, so a token is counted by its text.")
    return None


@sensitive_variables()
def as_stored(key: object) -> object:
    """The row of a sign-in token, where a site's authentication has given only its text. Otherwise the key itself."""
    if isinstance(key, str) and key.isprintable() and _LIKE_A_SIGN_IN_TOKEN.search(key):
        return _find_sign_in_token(key) or key
    return key


def _first(base: str, **lookup: str) -> Any:
    for table in _tables(base):
        if row := table.filter(**lookup).first():
            return row
    return None


@sensitive_variables()
def find_by_secret(text: str) -> Any:
    """The row of a key that is not counted by its text, or None. A public name finds nothing: anyone can send it."""
    if not text.isprintable():
        return None
    prefix, dot, _secret = text.partition(".")
    if dot and (row := _first(_API_KEY, prefix=prefix)):
        return row if type(row).objects.key_generator.verify(text, row.hashed_key) else None
    for table in _tables(_ACCESS_TOKEN):
        has_checksum = hasattr(table.model, "token_checksum")  # Since django-oauth-toolkit 3.
        lookup = {"token_checksum": sha256(text.encode()).hexdigest()} if has_checksum else {"token": text}
        if row := table.filter(**lookup).first():
            return row
    return _find_sign_in_token(text)


@sensitive_variables()
def find_key(text: str) -> Any:
    """The row that an operator means by a secret, a prefix or a client id, or None."""
    if not text.isprintable():
        return None
    named = _first(_API_KEY, prefix=text) or _first(_APPLICATION, client_id=text)
    return named or find_by_secret(text)


def public_name(key: Any) -> str | None:
    """A name that is no secret, and by which `find_key` finds the row."""
    bases = _bases(key.__class__)
    if _API_KEY in bases:
        return str(key.prefix)
    return key.client_id if _APPLICATION in bases else None


def user_of(key: Any) -> Any:
    """The user that a token signs in, or None."""
    if _ACCESS_TOKEN in _bases(key.__class__):
        return key.user
    field = isinstance(key, Model) and _user_field(type(key))
    return getattr(key, field.name) if field else None


def sign_in_token(user: Any) -> Any:
    """One of the user's, or None."""
    for table in _token_tables() if user else []:
        if row := table.filter(**{_user_field(table.model).name: user}).first():
            return row
    return None


def sign_in_idents(user: Any, salt: bytes) -> set[str]:
    """Those of the budgets that the user's sign-in tokens spend, even while the user is signed out and has none."""
    return {ident("api_key", _signed_in_as(table.model, user.pk), salt) for table in sign_in_tables()}


def oauth_tokens(user: Any) -> list[Any]:
    """One for each application that acts for the user."""
    tables = _tables(_ACCESS_TOKEN) if user else []
    return list({token.application_id: token for table in tables for token in table.filter(user=user)}.values())
