"""The authentication backend that every password goes through."""

import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from asgiref.sync import sync_to_async
from django.contrib.auth import load_backend
from django.contrib.auth.backends import BaseBackend
from django.contrib.auth.hashers import is_password_usable
from django.core.exceptions import PermissionDenied
from django.db import Error
from django.http import HttpRequest
from django.views.decorators.debug import sensitive_variables

from ratelimits.conf import get_conf
from ratelimits.exceptions import RateLimited
from ratelimits.http.state import state_of
from ratelimits.lockout.accounts import Search, is_possible, site_backends, target_of
from ratelimits.lockout.attempts import Attempt, http_request, refusing_on_outage
from ratelimits.lockout.counters import Target, site_connection
from ratelimits.utils import hooks
from ratelimits.utils.tenants import user_key

if sys.version_info >= (3, 14):
    from annotationlib import Format

    _UNEVALUATED = {"annotation_format": Format.FORWARDREF}  # An annotation may name what only a type checker imports.
else:
    _UNEVALUATED: dict[str, Any] = {}


class LockoutBackend(BaseBackend):
    """List it first. It calls the site's backends itself, since Django tells nobody when one of them succeeds.

    None leaves the credentials to Django's own loop. `PermissionDenied` keeps that from checking them again.
    """

    counts_sign_ins = True

    @sensitive_variables()
    def authenticate(self, request: Any, **credentials: Any) -> Any:
        sign_in = _SignIn(request, credentials)
        with sign_in.answering():
            if not sign_in.prepare():
                return None
            try:
                with sign_in.attempt:
                    for path, backend in sign_in.backends.items():
                        if sign_in.accept(path, backend.authenticate(request, **credentials)):
                            break
            finally:
                sign_in.even_out()
            return sign_in.result()

    @sensitive_variables()
    async def aauthenticate(self, request: Any, **credentials: Any) -> Any:
        sign_in = _SignIn(request, credentials)
        with sign_in.answering():
            if not await sync_to_async(sign_in.prepare)():
                return None
            try:
                async with sign_in.attempt:
                    for path, backend in sign_in.backends.items():
                        if sign_in.accept(path, await backend.aauthenticate(request, **credentials)):
                            break
            finally:
                await sync_to_async(sign_in.even_out)()
            return await sync_to_async(sign_in.result)()

    def get_user(self, user_id: Any) -> Any:
        """For code that names the first backend, and so means the first of the site's own."""
        path = first_with_sessions()
        return load_backend(path).get_user(user_id) if path else None


def first_with_sessions() -> str | None:
    return next((path for path, backend in site_backends().items() if hasattr(backend, "get_user")), None)


@contextmanager
def answering(request: HttpRequest | None, instead: Exception) -> Iterator[None]:
    """Leave a refusal to the middleware, and give the site's code the error that it expects of a wrong password."""
    try:
        yield
    except RateLimited as refused:
        if request:
            state_of(request).set_refusal(refused.refusal)
        raise instead from None


class _SignIn:
    """The steps that the sync and the async backend share."""

    attempt: Attempt

    def __init__(self, request: Any, credentials: dict[str, Any]) -> None:
        self.request, self.credentials, self.http = request, credentials, http_request(request)
        self._targets: list[Target] = []

    @sensitive_variables()
    def prepare(self) -> bool:
        """Find the accounts. False for credentials that are not ours to count."""
        if self.credentials.get("password") is None or not get_conf().enabled:
            return False
        self.backends = {path: backend for path, backend in site_backends().items() if self._fits(backend)}
        self._search = Search(self.credentials, list(self.backends.values()))
        with refusing_on_outage(), hooks.own_queries(site_connection().alias, optional=True):
            self._targets = self._search.targets(self.request, self.http, self.credentials)
        if not all(map(is_possible, self._search.names.values())):
            self.backends = {}
        self.attempt = Attempt(self._targets, self.http)
        return bool(self._targets)

    @contextmanager
    def answering(self) -> Iterator[None]:
        try:
            with answering(self.http, PermissionDenied()):
                yield
        except PermissionDenied:
            if self.http:
                state_of(self.http).sign_in_counted = True
            raise

    def _fits(self, backend: Any) -> bool:
        try:
            inspect.signature(backend.authenticate, **_UNEVALUATED).bind(self.request, **self.credentials)
        except TypeError:
            return False
        return True

    def accept(self, path: str, user: Any) -> bool:
        """Take one backend's answer. True if it has signed the user in."""
        if user is None:
            # A password that this site keeps has been tried. If the next backend is down, it was still a guess.
            self.attempt.rejected = any(each and is_password_usable(each) for _, each in self._search.matches)
            return False
        user.backend, self.attempt.user = path, user
        self.attempt.succeed()
        return True

    def even_out(self) -> None:
        if not self.attempt.succeeded:
            with suppress(Error):  # The attempt has met the same outage, and answers for it.
                self._search.finish()

    def result(self) -> Any:
        if (user := self.attempt.user) is None:
            raise PermissionDenied
        pk = getattr(user, "pk", None)
        if pk is not None and all(target.user_pk != user_key(pk) for target in self._targets):
            # A backend knows this account by a name that we do not. Its lock holds all the same.
            with Attempt([target_of(pk, getattr(user, "password", ""), self.http)], self.http, user) as own:
                own.succeed()
        if self.http and (refusal := state_of(self.http).refusal) and refusal.code.startswith("SIGN_IN_"):
            # A view may try one name after another. It has signed the user in, so an earlier refusal would be a lie.
            state_of(self.http).set_refusal(None)
        return user
