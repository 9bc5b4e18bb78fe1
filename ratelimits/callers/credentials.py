"""What we know of API keys: which one a request has, and what tells one from another.

A key is a row or a string. djangorestframework-api-key and django-oauth-toolkit are optional, so their models are
recognised by the names of their abstract base classes.
"""

import re
from contextvars import ContextVar
from functools import cache, wraps
from hashlib import sha256
from typing import Any
from uuid import UUID

from django.apps import apps
from django.contrib.auth import get_user_model
from django.db.models import Model
from django.http import HttpRequest
from django.utils.module_loading import import_string
from django.utils.translation import gettext as _
from django.views.decorators.debug import sensitive_variables

from ratelimits.core.errors import InvalidValue
from ratelimits.core.subjects import ident
from ratelimits.utils.internals import unwrap
from ratelimits.utils.tenants import SEPARATOR, current_schema, has_table, schema_of, tenant_suffix, user_key

_API_KEY = "rest_framework_api_key.models.AbstractAPIKey"
_APPLICATION = "oauth2_provider.models.AbstractApplication"
_ACCESS_TOKEN = "oauth2_provider.models.AbstractAccessToken"
_DRF_TOKEN = "rest_framework.authtoken.models.Token"
_JWT = re.compile(r"eyJ[\w-]*\.[\w-]*\.[\w.-]*")


@cache
def _bases(model: type) -> set[str]:
    return {f"{base.__module__}.{base.__name__}" for base in model.__mro__}


def watch_api_keys(current_request: ContextVar[HttpRequest | None]) -> None:
    """djangorestframework-api-key tells nobody which key it has verified, so note that on the request."""
    from rest_framework_api_key.models import AbstractAPIKey
    from rest_framework_api_key.permissions import BaseHasAPIKey

    verify, permit = AbstractAPIKey.is_valid, BaseHasAPIKey.has_permission

    @wraps(verify)
    def is_valid(self: Any, key: str) -> bool:
        valid = verify(self, key)
        if valid and not (self.revoked or self.has_expired) and (request := current_request.get()):
            vars(request)["_ratelimits_key"] = self
        return valid

    @wraps(permit)
    def has_permission(self: Any, request: Any, view: Any) -> bool:
        token = current_request.set(http := unwrap(request))  # There may be no middleware to do it.
        try:
            allowed = permit(self, request, view)
        finally:
            current_request.reset(token)
        if not allowed and self.get_key(request):
            vars(http).setdefault("ratelimits_sent_secrets", []).append(self.get_key(request))
        if allowed and "_ratelimits_key" not in vars(http):  # The site's manager has answered from a cache.
            prefix = self.get_key(request).partition(".")[0]
            vars(http)["_ratelimits_key"] = self.model.objects.filter(prefix=prefix).first()
        return allowed

    AbstractAPIKey.is_valid = is_valid  # type: ignore[method-assign]
    BaseHasAPIKey.has_permission = has_permission  # type: ignore[method-assign]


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
    verified = getattr(request, "_ratelimits_key", None)
    if auth is None:
        return verified
    if isinstance(auth, Model):
        return auth
    if (text := credential(auth)) is None:
        return verified or getattr(request, "ratelimits_credential", None) or auth
    return verified if verified and text.startswith(f"{verified.prefix}.") else auth


def credential(key: Any) -> str | None:
    """What tells one stored key from another. None for a self-contained one, which costs nothing to renew."""
    if isinstance(key, Model):
        return _grant(key) or _row(type(key), key.pk)
    if isinstance(key, bytes):
        key = key.decode("latin-1")
    if isinstance(key, str | int | UUID) and not isinstance(key, bool) and not _JWT.fullmatch(str(key)):
        return user_key(key)
    return None


def _row(model: Any, pk: object) -> str:
    schema = schema_of(model)
    if type(pk) is int:
        return f"{model._meta.label} {pk}{schema and SEPARATOR}{schema}"
    return f"{pk}{schema and tenant_suffix()}"  # As for the same key given as text.


def _application(key: Any) -> str | None:
    if _ACCESS_TOKEN in _bases(key.__class__) and key.application_id is not None:
        return _row(key._meta.get_field("application").related_model, key.application_id)
    return None


def _grant(key: Any) -> str | None:
    """An OAuth token costs nothing to renew either, so it stands for its application and its user."""
    if _ACCESS_TOKEN in _bases(key.__class__) and key.user_id is not None:
        return f"{_application(key) or 'OAuth'} for {user_key(key.user_id)}"
    return _application(key)


def key_ident(key: object, salt: bytes) -> str:
    if (text := credential(key)) is None:
        raise InvalidValue(_("Give a stored token or its key; for a self-contained token, give its user."))
    return ident("api_key", text, salt)


def other_idents(request: HttpRequest | None, key: object, salt: bytes) -> list[str]:
    """What else an override may name to reach this caller: a second key, or the application of a user's token."""
    others = getattr(request, "_ratelimits_key", None), getattr(request, "ratelimits_credential", None)
    texts = [*map(credential, others), _application(key)]
    if tenant_suffix():  # An override in the public schema names the text in every tenant.
        texts += [each for each in (key, *others) if isinstance(each, str) and credential(each)]
    return [ident("api_key", text, salt) for text in texts if text]


def _tables(base: str) -> list[Any]:
    models = (model for model in apps.get_models() if base in _bases(model) and not model._meta.proxy)
    return [model._base_manager for model in models if has_table(current_schema(), model) or has_table("", model)]


def _first(base: str, **lookup: str) -> Any:
    return next((row for table in _tables(base) for row in table.filter(**lookup)[:1]), None)


@sensitive_variables()
def find_by_secret(text: str) -> Any:
    """The row of a key that is not counted by its text, or None. A public name finds nothing: anyone can send it."""
    if not text.isprintable():
        return None
    if "." in text and (row := _first(_API_KEY, prefix=text.partition(".")[0])):
        return row if type(row).objects.key_generator.verify(text, row.hashed_key) else None
    for table in _tables(_ACCESS_TOKEN):
        has_checksum = hasattr(table.model, "token_checksum")  # Since django-oauth-toolkit 3.
        lookup = {"token_checksum": sha256(text.encode()).hexdigest()} if has_checksum else {"token": text}
        return table.filter(**lookup).first()
    return None


@sensitive_variables()
def find_key(text: str) -> Any:
    """The row that an operator means by a secret, a prefix or a client id, or None."""
    if not text.isprintable():
        return None
    named = _first(_API_KEY, prefix=text) or _first(_APPLICATION, client_id=text)
    return named or find_by_secret(text) or _first(_DRF_TOKEN, key=text)


def public_name(key: Any) -> str | None:
    """A name that is no secret, and by which `find_key` finds the row."""
    bases = _bases(key.__class__)
    return key.prefix if _API_KEY in bases else key.client_id if _APPLICATION in bases else None


def user_of(key: Any) -> Any:
    """The user that a token signs in, or None."""
    return key.user if _bases(key.__class__) & {_DRF_TOKEN, _ACCESS_TOKEN} else None


def oauth_tokens(user: Any) -> list[Any]:
    """One for each application that acts for the user."""
    tables = _tables(_ACCESS_TOKEN) if user else []
    return list({token.application_id: token for table in tables for token in table.filter(user=user)}.values())
