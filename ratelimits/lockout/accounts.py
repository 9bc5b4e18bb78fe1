"""Which counters a sign-in is counted on, found before any password is checked."""

import re
import unicodedata
from contextlib import suppress
from typing import Any

from django.apps import apps
from django.contrib.auth import get_user_model
from django.contrib.auth.base_user import BaseUserManager
from django.core.exceptions import MultipleObjectsReturned, ObjectDoesNotExist, ValidationError
from django.db.models import Q
from django.http import HttpRequest
from django.utils.crypto import salted_hmac
from django.utils.module_loading import import_string
from django.views.decorators.debug import sensitive_variables

from ratelimits.conf import get_conf
from ratelimits.isolation import unseen_queries
from ratelimits.lockout.browsers import browser_account
from ratelimits.lockout.counters import Target
from ratelimits.lockout.matching import matching_users
from ratelimits.logs import report

LONGEST_NAME = 1000
_SECRET = re.compile("otp|token|secret|password|captcha", re.IGNORECASE)


def target_of(pk: Any, password_hash: str, request: HttpRequest | None) -> Target:
    return Target(f"user:{pk}", str(pk), browser_account(request, pk, password_hash))


@sensitive_variables()
def names_in(credentials: dict[str, Any]) -> dict[str, str]:
    """The credentials that name the account: the usual ones or, failing those, all but the password."""
    given = {key: value for key, value in credentials.items() if key != "password" and value is not None}
    return {key: str(given[key]) for key in [key for key in _usual_keys() if key in given] or given}


def _usual_keys() -> tuple[str, ...]:
    model: Any = get_user_model()
    return "username", model.USERNAME_FIELD, "email", model.get_email_field_name(), "phone"


def is_possible(name: str) -> bool:
    """False for text that no user table holds, and on which database drivers raise."""
    return len(name) <= LONGEST_NAME and not any(char == "\0" or "\ud800" <= char <= "\udfff" for char in name)


@sensitive_variables()
def find_targets(request: Any, http: HttpRequest | None, credentials: dict[str, Any]) -> list[Target]:
    """Every account that the backends may try the password on. Sorted, so that attempts reserve in one order."""
    names = names_in(credentials)
    found = _by_site(request, credentials)
    if found is None:
        found = [match for key, name in names.items() if is_possible(name) for match in _by_name(key, name)]
    targets = {target_of(pk, password_hash, http) for pk, password_hash in found}
    return sorted(targets) or ([unknown_name(_whole_name(names))] if names else [])


def _whole_name(names: dict[str, str]) -> str:
    if next(iter(names)) in _usual_keys():  # Alternatives, of which a form leaves some blank.
        return next(filter(_tidy, names.values()), "")
    # Parts, such as a company and a badge. One alone may be shared by many people, and a secret changes at will.
    return "\n".join(_tidy(name) for key, name in sorted(names.items()) if not _SECRET.search(key)) or min(
        names.values()
    )


def _tidy(name: str) -> str:
    return unicodedata.normalize("NFKC", name[:LONGEST_NAME]).strip()


def unknown_name(name: str) -> Target:
    # People type passwords into the name field, so the hash's key is not in the database.
    text = _tidy(name).casefold().encode(errors="surrogatepass")
    return Target(f"name:{salted_hmac(__name__, text, algorithm='sha256').hexdigest()[:32]}")


def _by_site(request: Any, credentials: dict[str, Any]) -> list[Any] | None:
    if (find := get_conf().find_account) is None:
        return None
    try:
        user = find(request, dict(credentials))
        return [] if user is None else [(user.pk, user.password)]
    except Exception as error:  # The site's code. Its message may quote the credentials.
        report("FIND_ACCOUNT raised %s, so the account is looked up by name.", type(error).__name__)
        return None


def _by_name(key: str, name: str) -> list[Any]:
    if not (tidy := _tidy(name)):
        return []
    model: Any = get_user_model()
    # Databases differ on the case of letters outside ASCII, and a backend may fold it in Python.
    spellings = [tidy] if name.isascii() else list({name, tidy, tidy.lower(), tidy.casefold()})
    others = _by_allauth(key, tidy)
    # Where a backend tries e-mail addresses first, taking someone's as a user name must not divert the count.
    by_email = others is not None or (key in ("email", model.get_email_field_name()) and key != model.USERNAME_FIELD)
    return matching_users(None if by_email else name, spellings, others) or _by_natural_key(name)


def _by_natural_key(name: str) -> list[Any]:
    """`ModelBackend` asks the user manager, which a site may have taught other spellings, as of a phone number."""
    manager: Any = get_user_model()._default_manager
    if getattr(type(manager), "get_by_natural_key", None) not in (None, BaseUserManager.get_by_natural_key):
        with (
            suppress(ObjectDoesNotExist, MultipleObjectsReturned, ValidationError, ValueError),
            unseen_queries(manager.db),
        ):
            user = manager.get_by_natural_key(name)
            return [(user.pk, user.password)] if user else []
    return []


def _by_allauth(key: str, name: str) -> Q | None:
    """django-allauth also signs in by a user's other e-mail addresses, and by phone."""
    if not apps.is_installed("allauth.account"):
        return None
    if key == "phone":
        adapter = import_string("allauth.account.adapter.get_adapter")()
        with suppress(NotImplementedError):
            return Q(pk=user.pk) if (user := adapter.get_user_by_phone(name)) else None
    return Q(emailaddress__email=name.lower()) if "@" in name else None
