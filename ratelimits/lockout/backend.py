"""The authentication backend that every password goes through."""

import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from asgiref.sync import sync_to_async
from django.contrib.auth import load_backend
from django.contrib.auth.backends import BaseBackend, ModelBackend
from django.contrib.auth.hashers import is_password_usable
from django.core.exceptions import PermissionDenied
from django.db import Error
from django.views.decorators.debug import sensitive_variables

from ratelimits.conf import get_conf
from ratelimits.exceptions import RateLimited
from ratelimits.http.state import state_of
from ratelimits.lockout.accounts import Search, is_possible, site_backends
from ratelimits.lockout.attempts import Attempt, http_request, unavailable
from ratelimits.lockout.browsers import password_target
from ratelimits.lockout.counters import site_connection
from ratelimits.utils import hooks
from ratelimits.utils.tenants import user_key

if sys.version_info >= (3, 14):
    from annotationlib import Format

    _UNEVALUATED = {"annotation_format": Format.FORWARDREF}  # An annotation may name what only a type checker imports.
else:
    _UNEVALUATED: dict[str, Any] = {}


class LockoutBackend(BaseBackend):
    """List it first. It calls the site's backends itself, since Django tells nobody when one of them succeeds.

    It returns None for credentials with no password, and Django then asks the other backends as usual. For a wrong
    password it raises `PermissionDenied`, so that Django does not ask them a second time.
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


class _SignIn:
    """The steps that the sync and the async backend share."""

    def __init__(self, request: Any, credentials: dict[str, Any]) -> None:
        self._request = request  # As the site has passed it, which may be DRF's or None.
        self._http = http_request(request)
        self._credentials = credentials

    @sensitive_variables()
    def prepare(self) -> bool:
        """Find the accounts. False for credentials that are not ours to count."""
        if self._credentials.get("password") is None or not get_conf().enabled:
            return False
        self.backends = {path: backend for path, backend in site_backends().items() if self._fits(backend)}
        self._search = Search(self._credentials, self.backends.values())
        targets = []  # A site's test that allows no queries cuts the search short.
        try:
            with hooks.own_queries(site_connection().alias, optional=True):
                targets = self._search.targets(self._request, self._http, self._credentials)
        except Error as error:
            raise unavailable(error) from None
        if not all(map(is_possible, self._search.names.values())):
            self.backends = {}  # Their queries would raise, so the attempt fails without them.
        self._counted_users = [target.user_pk for target in targets]
        self.attempt = Attempt(targets, self._http)
        return bool(targets)

    @contextmanager
    def answering(self) -> Iterator[None]:
        """Leave a refusal to the middleware. To the site's code it looks like a wrong password."""
        try:
            yield
        except (RateLimited, PermissionDenied) as error:
            if self._http:
                state = state_of(self._http)
                state.sign_in_counted = True
                if isinstance(error, RateLimited):
                    state.set_refusal(error.refusal)
            raise PermissionDenied from None

    def _fits(self, backend: Any) -> bool:
        """Like Django, skip a backend that does not take these credentials."""
        if type(backend) is ModelBackend:  # It takes any, and reading a signature is slow.
            return True
        try:
            inspect.signature(backend.authenticate, **_UNEVALUATED).bind(self._request, **self._credentials)
        except TypeError:
            return False
        return True

    def accept(self, path: str, user: Any) -> bool:
        """Take one backend's answer. True if it has signed the user in."""
        if user is None:
            # A password that this site keeps has been tried. If the next backend is down, it was still a guess.
            self.attempt.rejected = any(hashed and is_password_usable(hashed) for _, hashed in self._search.matches)
            return False
        user.backend = path
        self.attempt.user = user
        self.attempt.succeed()
        return True

    def even_out(self) -> None:
        """Make a failure take as long for a real name as for an invented one."""
        if not self.attempt.succeeded:
            self._search.finish()

    def result(self) -> Any:
        user = self.attempt.user
        if user is None:
            raise PermissionDenied
        pk = getattr(user, "pk", None)
        if pk is not None and user_key(pk) not in self._counted_users:
            # A backend knows this account by a name that we do not. Its lock holds all the same.
            target = password_target(pk, getattr(user, "password", ""), self._http)
            with Attempt([target], self._http, user) as attempt:
                attempt.succeed()
        if self._http:
            # A view may try one name after another. It has signed the user in, so an earlier refusal would be a lie.
            state = state_of(self._http)
            if state.refusal and state.refusal.code.startswith("SIGN_IN_"):
                state.set_refusal(None)
        return user
