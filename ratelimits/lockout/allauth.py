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
from ratelimits.utils.tenants import tenant_suffix

LOGIN, ADDRESS, CODES = "login", "address", "codes"  # allauth's counts.
KEEP_SECONDS = 86_400


def is_installed() -> bool:
    return apps.is_installed("allauth.account")


def _note(count: str, login: str) -> str:
    text = f"{count} {login.lower()}{tenant_suffix()}".encode(errors="surrogatepass")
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
    names = [_note(count, login) for login in _logins(user) for count in counts]
    try:
        get_store().call(lambda store: [store.edit(name, lambda _: note, KEEP_SECONDS) for name in names])
    except StoreError:
        report("The store is unavailable, so an unlock leaves django-allauth's counts to expire.")


def clearing_after_unlock(pre_authenticate: Callable[..., None]) -> Any:
    """Wraps the adapter's hook in which allauth refuses a sign-in, before any backend is asked."""

    @sensitive_variables()
    def wrapper(adapter: Any, request: Any, **credentials: Any) -> None:
        login = str(credentials.get("email") or credentials.get("username") or credentials.get("phone") or "")
        names = {count: _note(count, login) for count in (LOGIN, ADDRESS, CODES)}
        with suppress(StoreError):
            for count, note in zip(names, get_store().call(lambda store: store.read([*names.values()])), strict=True):
                if note:
                    note_id, user_pk = json.loads(note)
                    # Once in each cache: for every login of the user's, but for one address only.
                    if cache.add(
                        f"ratelimits:{names[count] if count == LOGIN else count}:{note_id}", True, KEEP_SECONDS
                    ):
                        _clear(adapter, request, count, login, user_pk)
        pre_authenticate(adapter, request, **credentials)

    return wrapper


def _clear(adapter: Any, request: Any, count: str, login: str, user_pk: str) -> None:
    """allauth's public `clear` always takes the address's count too, so a login's alone needs a private method."""
    if count == LOGIN:
        adapter._delete_login_attempts_cached_email(request, email=login)
    else:
        key = f"mfa-auth-user-{user_pk}" if count == CODES else ADDRESS  # It wants a key, and any will do for that.
        import_string("allauth.core.ratelimit.clear")(request, action="login_failed", key=key)
