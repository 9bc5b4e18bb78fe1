"""The cookie by which a browser shows that it has signed in to an account before (OWASP's device cookie)."""

import hashlib
import secrets
from typing import Any

from django.conf import settings
from django.http import HttpRequest, HttpResponseBase

from ratelimits.lockout.counters import Target, user_target

# Each browser draws one of this many counts. So signing in again and again buys neither rows nor guesses.
NUMBERS = 16
MAX_AGE = 365 * 24 * 3600


def _cookie(pk: Any) -> str:
    return f"ratelimits_browser_{hashlib.sha256(str(pk).encode()).hexdigest()[:8]}"


def _salt(pk: Any, password_hash: str | None) -> str:
    return f"ratelimits.lockout.browsers {pk} {password_hash}"  # A new password ends the trust in all browsers.


def _number(request: HttpRequest, pk: Any, password_hash: str | None) -> str | None:
    return request.get_signed_cookie(_cookie(pk), None, _salt(pk, password_hash), MAX_AGE)


def password_target(pk: Any, password_hash: str | None, request: HttpRequest | None) -> Target:
    """The counter of a user's wrong passwords, with that of this browser if it has signed in before."""
    target = user_target(pk)
    number = request and request.COOKIES and _number(request, pk, password_hash)
    if number:
        return target._replace(browser_account=user_target(pk, f"browser:{number}").account)
    return target


def remember(request: Any, user: Any, response: HttpResponseBase | None) -> None:
    if response is not None:
        response.set_signed_cookie(
            _cookie(user.pk),
            _number(request, user.pk, user.password) or str(secrets.randbelow(NUMBERS)),
            _salt(user.pk, user.password),
            max_age=MAX_AGE,
            domain=settings.SESSION_COOKIE_DOMAIN,
            path=settings.SESSION_COOKIE_PATH,
            secure=settings.SESSION_COOKIE_SECURE or request.is_secure(),
            httponly=True,
            samesite=settings.SESSION_COOKIE_SAMESITE,
        )
