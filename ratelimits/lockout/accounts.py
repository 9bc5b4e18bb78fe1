"""Which counters a sign-in is counted on, found before any password is checked.

A name that matches no account is counted too, under the same spellings as a real one and for the same work. Otherwise
the answers, or the time that they take, would tell who has an account.
"""

import re
import unicodedata
from contextlib import suppress
from functools import reduce
from operator import or_
from typing import Any

from django.apps import apps
from django.conf import settings
from django.contrib.auth import get_user_model, load_backend
from django.contrib.auth.backends import BaseBackend, ModelBackend
from django.contrib.auth.base_user import BaseUserManager
from django.core.exceptions import MultipleObjectsReturned, ObjectDoesNotExist, ValidationError
from django.db import connections
from django.db.models import CharField, Manager, Q, TextField, Value
from django.http import HttpRequest
from django.utils.crypto import salted_hmac
from django.utils.module_loading import import_string
from django.views.decorators.debug import sensitive_variables

from ratelimits.conf import get_conf
from ratelimits.lockout.browsers import browser_account
from ratelimits.lockout.counters import Target
from ratelimits.utils import hooks
from ratelimits.utils.log import report
from ratelimits.utils.tenants import tenant_suffix, user_key

LONGEST_NAME = 1000
MOST_MATCHES = 20
_SECRET = re.compile("otp|token|secret|password|captcha", re.IGNORECASE)

Match = tuple[Any, str | None]  # A user's primary key and password hash.


def site_backends() -> dict[str, Any]:
    backends = {path: load_backend(path) for path in settings.AUTHENTICATION_BACKENDS}
    return {path: backend for path, backend in backends.items() if not hasattr(backend, "counts_sign_ins")}


def target_of(pk: Any, password_hash: str | None, request: HttpRequest | None) -> Target:
    return Target(f"user:{user_key(pk)}", user_key(pk), browser_account(request, pk, password_hash))


def name_fields() -> list[Any]:
    """The user name's field, then the e-mail address's if that is another."""
    model: Any = get_user_model()
    names = dict.fromkeys([model.USERNAME_FIELD, model.get_email_field_name()])
    return [field for name in names for field in model._meta.fields if field.name == name]


def is_possible(name: str) -> bool:
    """False for text that no user table holds, and on which database drivers raise."""
    return len(name) <= LONGEST_NAME and not any(char == "\0" or "\ud800" <= char <= "\udfff" for char in name)


def unknown_name(name: str, *, exact: bool = False) -> Target:
    # People type passwords into the name field, so the hash's key is not in the database.
    text = (name[:LONGEST_NAME] if exact else _tidy(name).casefold()).encode(errors="surrogatepass")
    digest = salted_hmac("ratelimits.lockout.accounts", text, algorithm="sha256").hexdigest()
    return Target(f"name:{digest[:32]}{tenant_suffix()}")


def name_accounts(name: str) -> list[str]:
    """The counters that a name with no account may be on."""
    return [unknown_name(name).account, unknown_name(name, exact=True).account]


class Search:
    """The search for the accounts that the backends may try one password on."""

    @sensitive_variables()
    def __init__(self, credentials: dict[str, Any], backends: list[Any]) -> None:
        given = {key: value for key, value in credentials.items() if key != "password" and value is not None}
        # The credentials that name the account: the usual ones or, failing those, all that are no secrets.
        keys = [key for key in _usual_keys() if key in given] or [key for key in given if not _SECRET.search(key)]
        self.names = {key: str(given[key]) for key in keys or given}
        self.matches: list[Match] = []
        self._djangos_only = all(map(_is_djangos, backends))
        self._skipped: list[str] = []

    @sensitive_variables()
    def targets(self, request: Any, http: HttpRequest | None, credentials: dict[str, Any]) -> list[Target]:
        """Sorted, so that attempts take their slots in one order."""
        by_site = _by_site(request, credentials)
        with hooks.own_queries(_users().db):
            self.matches = sorted(set(self._by_names()))[:MOST_MATCHES] if by_site is None else by_site
        if self.matches or not self.names:
            return sorted({target_of(pk, password_hash, http) for pk, password_hash in self.matches})
        return [unknown_name(self._whole_name(), exact=by_site is None and self._djangos_only and _is_exact())]

    @sensitive_variables()
    def finish(self) -> None:
        """After a refusal, run the slow queries that an exact name was spared and an invented one was not."""
        with hooks.own_queries(_users().db):
            for name in self._skipped:
                self._loosely(name, [])

    def _by_names(self) -> list[Match]:
        names = {key: name for key, name in self.names.items() if is_possible(name) and _tidy(name)}
        if not self._djangos_only:
            return [match for key, name in names.items() for match in self._by_any_name(key, name)]
        if not (name := names.get("username") or names.get(name_fields()[0].name)):
            return []
        if _is_exact() and _is_plain_table():
            return _by_column(name)
        spellings = [name] if _is_exact() else dict.fromkeys([name, _tidy(name).casefold()])
        return [match for spelling in spellings for match in _by_natural_key(spelling)][:1]

    def _by_any_name(self, key: str, name: str) -> list[Match]:
        username, *email = (field.name for field in name_fields())
        others = _by_allauth(key, _tidy(name))
        # Where a backend tries e-mail addresses first, taking someone's as a user name must not divert the count.
        by_email = others is not None or (key in ("email", *email) and key != username)
        if not by_email and (exact := _exactly(name)):
            self._skipped.append(name)
            return exact
        return self._loosely(name, others or [])

    def _loosely(self, name: str, others: list[Match]) -> list[Match]:
        by_manager = _by_natural_key(name) if _has_own_natural_key() else []
        return _in_any_case(name) + others or by_manager

    def _whole_name(self) -> str:
        if next(iter(self.names)) in _usual_keys():  # Alternatives, of which a form leaves some blank.
            return next(filter(_tidy, self.names.values()), "")
        # Parts, such as a company and a badge. One alone may be shared by many people.
        parts = [_tidy(name) for key, name in sorted(self.names.items()) if not _SECRET.search(key)]
        return "\n".join(parts) or min(self.names.values())


def _usual_keys() -> tuple[str, ...]:
    return "username", "email", *(field.name for field in name_fields()), "phone"


def _tidy(name: str) -> str:
    return unicodedata.normalize("NFKC", name[:LONGEST_NAME]).strip()


def _users() -> Any:
    return get_user_model()._default_manager


def _is_djangos(backend: Any) -> bool:
    """Whether the backend finds users as `ModelBackend` does, or signs nobody in."""
    return all(
        getattr(type(backend), name, None) in (getattr(ModelBackend, name), getattr(BaseBackend, name))
        for name in ("authenticate", "aauthenticate")
    )


def _is_exact() -> bool:
    """Whether only one spelling of a name reaches its account by ``get_by_natural_key``."""
    field, connection = name_fields()[0], connections[_users().db]
    return (
        not _has_own_natural_key()
        and type(field).get_prep_value in (CharField.get_prep_value, TextField.get_prep_value)
        and not (field.db_collation or connection.vendor == "mysql" or field.db_type(connection) == "citext")
    )


def _is_plain_table() -> bool:
    meta = _users().model._meta
    hides_none = type(_users()).get_queryset is Manager.get_queryset
    return hides_none and not meta.parents and not hasattr(meta.pk, "from_db_value")


def _matches(wanted: Q) -> list[Match]:
    # A site whose directory keeps the passwords may have dropped the field.
    password = "password" if getattr(get_user_model(), "password", None) else Value(None, CharField())
    return list(_users().filter(wanted).order_by().values_list("pk", password))


def _by_column(name: str) -> list[Match]:
    """What `_by_natural_key` finds in a plain table. The ORM would add half again to a successful sign-in's time."""
    meta, connection = _users().model._meta, connections[_users().db]
    columns = {field.name: connection.ops.quote_name(field.column) for field in meta.concrete_fields}
    with connection.cursor() as cursor:
        cursor.execute(
            f"SELECT {columns[meta.pk.name]}, {columns.get('password', 'NULL')} "
            f"FROM {connection.ops.quote_name(meta.db_table)} WHERE {columns[name_fields()[0].name]} = %s",
            [name],
        )
        return [(meta.pk.to_python(pk), password_hash) for pk, password_hash in cursor.fetchall()]


def _by_site(request: Any, credentials: dict[str, Any]) -> list[Match] | None:
    if (find := get_conf().find_account) is None:
        return None
    try:
        user = find(request, dict(credentials))
        return [] if user is None else [(user.pk, user.password)]
    except Exception as error:  # The site's code. Its message may quote the credentials.
        report("FIND_ACCOUNT raised %s, so the account is looked up by name.", type(error).__name__)
        return None


def _exactly(name: str) -> list[Match]:
    with suppress(ValidationError, ValueError):  # The user name is a number or a UUID, and this is not.
        return _matches(Q((name_fields()[0].name, name)))
    return []


def _has_own_natural_key() -> bool:
    """A site may have taught its user manager other spellings, as of a phone number."""
    return getattr(type(_users()), "get_by_natural_key", None) not in (None, BaseUserManager.get_by_natural_key)


def _by_natural_key(name: str) -> list[Match]:
    if not _has_own_natural_key():
        return _exactly(name)
    with suppress(ObjectDoesNotExist, MultipleObjectsReturned, ValidationError, ValueError, TypeError):
        if user := _users().get_by_natural_key(name):
            return [(user.pk, user.password)]
    return []


def _in_any_case(name: str) -> list[Match]:
    # Databases differ on the case of letters outside ASCII, and a backend may fold it in Python.
    tidy = _tidy(name)
    spellings = [tidy] if name.isascii() else {name, tidy, tidy.lower(), tidy.casefold()}
    fields = [field.name for field in name_fields() if isinstance(field, CharField | TextField)]
    lookups = [Q((f"{field}__iexact", spelling)) for field in fields for spelling in spellings]
    return _matches(reduce(or_, lookups)) if lookups else []


def _by_allauth(key: str, name: str) -> list[Match] | None:
    """django-allauth also signs in by a user's other e-mail addresses, and by phone. None where it does neither."""
    if not apps.is_installed("allauth.account"):
        return None
    if key == "phone":
        adapter = import_string("allauth.account.adapter.get_adapter")()
        with suppress(NotImplementedError):
            return [(user.pk, user.password)] if (user := adapter.get_user_by_phone(name)) else []
    return _matches(Q(emailaddress__email=name.lower())) if "@" in name else None
