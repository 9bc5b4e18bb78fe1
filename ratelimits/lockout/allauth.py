"""django-allauth limits failed sign-ins too, and an unlock must clear its counts as well as ours.

They are in Django's default cache, which may be each worker's own, under the login and the address as allauth sees it.
So an unlock leaves a note in the store, and the user's next sign-in clears them from within its own request.
"""

import json
import secrets
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

from django.apps import apps
from django.core.cache import cache
from django.utils.crypto import salted_hmac
from django.utils.module_loading import import_string
from django.views.decorators.debug import sensitive_variables

from ratelimits.lockout.accounts import name_fields
from ratelimits.stores import get_store
from ratelimits.stores.base import StoreError
from ratelimits.utils import hooks
from ratelimits.utils.log import report
from ratelimits.utils.tenants import user_key

# allauth's counts: of one login, of one address, and of a user's second-factor codes.
LOGIN = "login"
ADDRESS = "address"
CODES = "codes"
KEEP_SECONDS = 86_400


def is_installed() -> bool:
    return apps.is_installed("allauth.account")


def _note_name(count: str, login: str) -> str:
    text = user_key(f"{count} {login.lower()}").encode(errors="surrogatepass")
    return f"unlock:{salted_hmac('ratelimits.lockout.allauth', text, algorithm='sha256').hexdigest()[:32]}"


def _logins(user: Any) -> set[str]:
    logins = [getattr(user, field.name) for field in name_fields()]
    emails = user.emailaddress_set.values_list("email", flat=True)
    with hooks.own_queries(emails.db), suppress(NotImplementedError, AttributeError):  # The site has no phone numbers.
        logins += emails
        logins += (import_string("allauth.account.adapter.get_adapter")().get_phone(user) or ())[:1]
    return {str(login).lower() for login in logins if login}


def note_unlock(user: Any, counts: Collection[str]) -> None:
    note = json.dumps([secrets.token_hex(8), str(user.pk)]).encode()
    names = [_note_name(count, login) for login in _logins(user) for count in counts]
    try:
        get_store().call(lambda store: [store.edit(name, lambda _: note, KEEP_SECONDS) for name in names])
    except StoreError:
        report("The store is unavailable, so an unlock leaves django-allauth's counts to expire.")


def clearing_after_unlock(pre_authenticate: Callable[..., None]) -> Any:
    """Wraps the adapter's hook in which allauth refuses a sign-in, before any backend is asked."""

    @sensitive_variables()
    def wrapper(adapter: Any, request: Any, **credentials: Any) -> None:
        login = str(credentials.get("email") or credentials.get("username") or credentials.get("phone") or "")
        with suppress(StoreError):
            _follow_notes(adapter, request, login)
        pre_authenticate(adapter, request, **credentials)

    return wrapper


def _follow_notes(adapter: Any, request: Any, login: str) -> None:
    counts = (LOGIN, ADDRESS, CODES)
    names = [_note_name(count, login) for count in counts]
    notes = get_store().call(lambda store: store.read(names))
    for count, name, note in zip(counts, names, notes, strict=True):
        if not note:
            continue
        note_id, user_pk = json.loads(note)
        # An unlock is followed once in each cache: for every login of the user's, but for one address only.
        subject = name if count == LOGIN else count
        is_first = cache.add(f"ratelimits:{subject}:{note_id}", True, KEEP_SECONDS)
        if not is_first:
            continue
        if count == LOGIN:
            # allauth's public `clear` always takes the address's count too, so this needs a private method.
            adapter._delete_login_attempts_cached_email(request, email=login)
        else:
            key = f"mfa-auth-user-{user_pk}" if count == CODES else ADDRESS  # For the address, any key will do.
            import_string("allauth.core.ratelimit.clear")(request, action="login_failed", key=key)
