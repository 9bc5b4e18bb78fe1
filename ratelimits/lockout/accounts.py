"""Which counters a sign-in is counted on, found before any password is checked.

A name that matches no account is counted too, under the same spellings as a real one and for the same work. Otherwise
the answers, or the time that they take, would tell who has an account.
"""

import re
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from typing import Any

from django.apps import apps
from django.conf import settings
from django.contrib.auth import get_user_model, load_backend
from django.contrib.auth.backends import BaseBackend, ModelBackend
from django.contrib.auth.base_user import BaseUserManager
from django.core.exceptions import MultipleObjectsReturned, ObjectDoesNotExist, ValidationError
from django.db import Error, connections
from django.db.models import CharField, Manager, Q, QuerySet, TextField, Value
from django.http import HttpRequest
from django.utils.crypto import salted_hmac
from django.utils.module_loading import import_string
from django.views.decorators.debug import sensitive_variables

from ratelimits.conf import get_conf
from ratelimits.lockout.browsers import password_target
from ratelimits.lockout.counters import Target
from ratelimits.utils import hooks
from ratelimits.utils.log import report
from ratelimits.utils.tenants import user_key

LONGEST_NAME = 1000
MOST_MATCHES = 20
_IMPOSSIBLE = re.compile(r"[\0\ud800-\udfff]")
_SECRET = re.compile("otp|token|secret|password|captcha", re.IGNORECASE)

Match = tuple[Any, str | None]  # A user's primary key and password hash.


def site_backends() -> dict[str, Any]:
    """All but ours, by path."""
    backends = {path: load_backend(path) for path in settings.AUTHENTICATION_BACKENDS}
    return {path: backend for path, backend in backends.items() if not hasattr(backend, "counts_sign_ins")}


def name_fields() -> list[Any]:
    """The user name's field, then the e-mail address's if that is another."""
    model: Any = get_user_model()
    names = dict.fromkeys([model.USERNAME_FIELD, model.get_email_field_name()])
    return [field for name in names for field in model._meta.fields if field.name == name]


def is_possible(name: str) -> bool:
    """False for text that no user table holds, and on which database drivers raise."""
    return len(name) <= LONGEST_NAME and not _IMPOSSIBLE.search(name)


def _unknown_account(name: str, *, exact: bool) -> str:
    spelling = name[:LONGEST_NAME] if exact else _tidy(name).casefold()
    # People type passwords into the name field, so the hash's key is not in the database.
    digest = salted_hmac("ratelimits.lockout.accounts", spelling.encode(errors="surrogatepass"), algorithm="sha256")
    return "name:" + user_key(digest.hexdigest()[:32])


def name_accounts(name: str) -> list[str]:
    """The counters that a name with no account may be on."""
    return [_unknown_account(name, exact=False), _unknown_account(name, exact=True)]


class Search:
    """The search for the accounts that the backends may try one password on."""

    @sensitive_variables()
    def __init__(self, credentials: dict[str, Any], backends: Iterable[Any]) -> None:
        self._users: Any = get_user_model()._default_manager
        self._fields = [field.name for field in name_fields()]
        self._only_model_backend = all(map(_is_like_model_backend, backends))
        self._spared_names: list[str] = []  # Those that matched exactly, and so were not searched for loosely.
        self.matches: list[Match] = []

        given = {key: str(value) for key, value in credentials.items() if key != "password" and value is not None}
        usual = {key: given[key] for key in ("username", "email", *self._fields, "phone") if key in given}
        parts = {key: given[key] for key in sorted(given) if not _SECRET.search(key)}
        self.names = usual or parts or given  # The credentials that name the account.
        # What is counted if they match nobody.
        if usual:  # These are alternatives, of which a form leaves some blank.
            self._whole_name = next(filter(_tidy, usual.values()), "")
        else:  # Parts are such as a company and a badge. One alone may be shared by many people.
            self._whole_name = "\n".join(map(_tidy, parts.values())) or min(self.names.values(), default="")

    @sensitive_variables()
    def targets(self, request: Any, http: HttpRequest | None, credentials: dict[str, Any]) -> list[Target]:
        """Sorted, so that attempts take their slots in one order."""
        exact = False  # Whether only one spelling of a name reaches its account.
        matches = _by_find_account(request, credentials)
        if matches is None:
            names = {key: name for key, name in self.names.items() if is_possible(name) and _tidy(name)}
            alias = self._users.db
            with hooks.own_queries(alias):
                if self._only_model_backend:
                    exact = not self._has_own_natural_key() and _compares_exactly(name_fields()[0], alias)
                    matches = self._as_model_backend(names, exact=exact)
                else:
                    matches = [match for key, name in names.items() for match in self._by_any_name(key, name)]
        self.matches = sorted(set(matches))[:MOST_MATCHES]
        if self.names and not self.matches:
            return [Target(_unknown_account(self._whole_name, exact=exact))]
        return sorted({password_target(pk, password_hash, http) for pk, password_hash in self.matches})

    @sensitive_variables()
    def finish(self) -> None:
        """After a refusal, run the slow queries that an exact name was spared and an invented one was not."""
        for name in self._spared_names:
            # If the database is down, the attempt has met the same outage and answers for it.
            with suppress(Error), hooks.own_queries(self._users.db):
                self._loosely(name, [])

    def _as_model_backend(self, names: dict[str, str], *, exact: bool) -> list[Match]:
        name = names.get("username") or names.get(self._fields[0])
        if not name:
            return []
        matches = self._by_natural_key(name)
        # An invented name is counted under this spelling, so a real one must be too.
        folded = _tidy(name).casefold()
        if not exact and folded != name:
            matches += self._by_natural_key(folded)
        return matches[:1]

    def _by_any_name(self, key: str, name: str) -> list[Match]:
        by_allauth = self._by_allauth(key, _tidy(name))
        is_email = key in ("email", *self._fields) and key != self._fields[0]
        # Where a backend tries e-mail addresses first, taking someone's as a user name must not divert the count.
        if by_allauth is None and not is_email:
            matches = self._exactly(name)
            if matches:
                self._spared_names.append(name)
                return matches
        return self._loosely(name, by_allauth or [])

    def _exactly(self, name: str) -> list[Match]:
        alias = self._users.db
        sql = _sql_for_exact_name(self._users.model, alias)
        if sql and self._has_plain_manager():
            with connections[alias].cursor() as cursor:
                cursor.execute(sql, [name])
                return [(self._users.model._meta.pk.to_python(pk), password) for pk, password in cursor.fetchall()]
        try:
            return self._where(**{self._fields[0]: name})
        except (ValidationError, ValueError):  # The user name is a number or a UUID, and this is not.
            return []

    def _has_plain_manager(self) -> bool:
        return type(self._users).get_queryset is Manager.get_queryset and type(self._users.all()) is QuerySet

    def _loosely(self, name: str, by_allauth: list[Match]) -> list[Match]:
        # The manager is asked whether or not it is needed, so that all names take the same time.
        by_manager = self._by_natural_key(name) if self._has_own_natural_key() else []
        return (self._in_any_case(name) + by_allauth) or by_manager

    def _has_own_natural_key(self) -> bool:
        """A site may have taught its user manager other spellings, as of a phone number."""
        return getattr(type(self._users), "get_by_natural_key", None) not in (None, BaseUserManager.get_by_natural_key)

    def _by_natural_key(self, name: str) -> list[Match]:
        if not self._has_own_natural_key():
            return self._exactly(name)
        try:
            return _as_matches(self._users.get_by_natural_key(name))
        except (ObjectDoesNotExist, MultipleObjectsReturned, ValidationError, ValueError, TypeError):
            return []

    def _in_any_case(self, name: str) -> list[Match]:
        # Databases differ on the case of letters outside ASCII, and a backend may fold it in Python.
        tidy = _tidy(name)
        spellings = [tidy] if name.isascii() else {name, tidy, tidy.lower(), tidy.casefold()}
        wanted = Q()
        for field in name_fields():
            if isinstance(field, CharField | TextField):
                for spelling in spellings:
                    wanted |= Q((f"{field.name}__iexact", spelling))
        return self._where(wanted) if wanted else []

    def _by_allauth(self, key: str, name: str) -> list[Match] | None:
        """django-allauth also signs in by other e-mail addresses, and by phone. None where it does neither."""
        if not apps.is_installed("allauth.account"):
            return None
        if key == "phone":
            with suppress(NotImplementedError):
                return _as_matches(import_string("allauth.account.adapter.get_adapter")().get_user_by_phone(name))
        return self._where(emailaddress__email=name.lower()) if "@" in name else None

    def _where(self, *conditions: Q, **lookups: str) -> list[Match]:
        # A site whose directory keeps the passwords may have dropped the field.
        password = "password" if getattr(self._users.model, "password", None) else Value(None, CharField())
        return list(self._users.filter(*conditions, **lookups).values_list("pk", password))


def _tidy(name: str) -> str:
    return unicodedata.normalize("NFKC", name[:LONGEST_NAME]).strip()


def _as_matches(user: Any) -> list[Match]:
    return [] if user is None else [(user.pk, user.password)]


def _is_like_model_backend(backend: Any) -> bool:
    """Whether the backend finds users as `ModelBackend` does, or signs nobody in."""
    return all(
        getattr(type(backend), name, None) in (getattr(ModelBackend, name), getattr(BaseBackend, name))
        for name in ("authenticate", "aauthenticate")
    )


@cache
def _sql_for_exact_name(model: Any, alias: str) -> str | None:
    """A short cut, since building this query takes a fifth of a sign-in's added time.

    None if the site's own fields, or a parent model, could make the ORM's query differ.
    """
    meta = model._meta
    fields = [meta.pk, *(field for field in meta.fields if field.name == "password"), name_fields()[0]]
    has_plain_fields = all(type(field).__module__ == CharField.__module__ for field in fields)
    if not (has_plain_fields and isinstance(fields[-1], CharField)) or meta.parents or len(fields) != 3:
        return None
    names = [field.column for field in fields] + [meta.db_table]
    pk, password, name, table = map(connections[alias].ops.quote_name, names)
    return f"SELECT {pk}, {password} FROM {table} WHERE {name} = %s"


@cache
def _compares_exactly(field: Any, alias: str) -> bool:
    """Whether both the field and the database tell all spellings of a name apart."""
    connection = connections[alias]
    is_plain_text = type(field).get_prep_value in (CharField.get_prep_value, TextField.get_prep_value)
    if not is_plain_text or field.db_collation:
        return False
    return connection.vendor != "mysql" and field.db_type(connection) != "citext"


def _by_find_account(request: Any, credentials: dict[str, Any]) -> list[Match] | None:
    """None if the site has no such function, or it has failed."""
    find_account = get_conf().find_account
    if find_account is None:
        return None
    try:
        return _as_matches(find_account(request, dict(credentials)))
    except Exception as error:  # The site's code. Its message may quote the credentials.
        report("FIND_ACCOUNT raised %s, so the account is looked up by name.", type(error).__name__)
        return None
