"""Charging each guess to the policies that count ``bad_credentials``.

A request is charged for one guess before its view runs. That charge is given back when a credential is accepted and
kept when one is wrong, so each further guess needs a charge of its own.
"""

import re
from typing import Any

from django.conf import settings
from django.contrib.auth.signals import user_logged_in, user_login_failed
from django.dispatch import receiver
from django.http import HttpRequest

from ratelimits.callers.readable import names_a_secret
from ratelimits.core.policies import BAD_CREDENTIALS
from ratelimits.core.subjects import ident
from ratelimits.engine.charges import Charges, applicable
from ratelimits.engine.reservations import Reservation
from ratelimits.http.state import RequestState, current_request, state_of

# Proxies and tracing libraries give each request its own value of these.
_is_for_tracing = re.compile("trace|baggage|request-(id|start)|correlation|-ray$|-cf-id$|-b3-", re.IGNORECASE).search


def charge_guess(state: RequestState) -> Reservation | None:
    """The charges for one guess, to be settled by its outcome. None if a budget has no room for it."""
    if not (state.match.counts_credentials and state.limiter and state.caller and state.reservation):
        return Reservation()
    due = [
        policy
        for policy in state.match.policies
        if policy.spec.counts == BAD_CREDENTIALS
        and policy.name in state.applied
        and not state.reservation.awaits_outcome(policy.name)
    ]
    if due:
        charges = Charges(state.caller, applicable(state.caller, due, state.applied))
        state.add(decision := state.limiter.decide(charges, state.reservation))
        if not decision.allowed:
            return None
    return state.reservation.split_off(BAD_CREDENTIALS)


def accepted(state: RequestState) -> None:
    if state.reservation:
        state.reservation.split_off(BAD_CREDENTIALS).apply_outcome(())


def rejected(state: RequestState, guess: Reservation | None = None, *, token: str | None = None) -> None:
    """A guess was checked and was wrong. It stays charged whatever the response.

    Repeating a ``token`` is no new guess. It must hold all that was checked, or the rest could be guessed for free.
    """
    state.wrong_guesses += 1
    guess = guess or charge_guess(state)
    if guess is None:
        return
    if token and state.limiter:
        guess.cancel_repeats(ident("token", token, state.limiter.rules.salt))
    guess.apply_outcome([BAD_CREDENTIALS])


def known_tokens(request: HttpRequest) -> str | None:
    """For where a package that we know has checked the ``Authorization`` header, or an API key that we have noted."""
    tokens = [request.META.get("HTTP_AUTHORIZATION"), *getattr(request, "ratelimits_sent_secrets", ())]
    return repr(tokens) if any(tokens) and not _has_password(request) else all_that_was_sent(request)


def all_that_was_sent(request: HttpRequest) -> str | None:
    """For where the site's own code reads the token, from any part of the request. None if there may be a password."""
    has_body = request.META.get("CONTENT_LENGTH") not in (None, "", "0") or "Transfer-Encoding" in request.headers
    if has_body or _has_password(request):
        return None
    headers = sorted(header for header in request.headers.items() if not _is_for_tracing(header[0]))
    return repr([request.get_full_path(), headers])


def _has_password(request: HttpRequest) -> bool:
    return request.headers.get("Authorization", "").strip().lower().startswith("basic")


def may_have_token(request: HttpRequest) -> bool:
    """Going by the names of its headers and cookies, and its query. Django's own session is no token."""
    djangos = ("Cookie", "X-Csrftoken", settings.SESSION_COOKIE_NAME, settings.CSRF_COOKIE_NAME)
    names = (*request.headers, *request.COOKIES, request.META.get("QUERY_STRING", ""))
    return any(names_a_secret(name) for name in names if name not in djangos)


@receiver(user_login_failed)
def _sign_in_failed(**kwargs: Any) -> None:
    if request := current_request.get():
        state = state_of(request)
        if not state.sign_in_counted:
            # Given no credentials, as by django-oauth-toolkit's middleware, a backend reads a token off the request.
            rejected(state, token=None if kwargs.get("credentials") else all_that_was_sent(request))
        state.sign_in_counted = False


@receiver(user_logged_in)
def _signed_in(**kwargs: Any) -> None:
    if request := current_request.get():
        accepted(state_of(request))
