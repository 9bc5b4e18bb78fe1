"""The door that every password goes through."""

import inspect
from contextlib import ExitStack
from typing import Any

from django.conf import settings
from django.contrib.auth import load_backend
from django.contrib.auth.backends import BaseBackend
from django.core.exceptions import PermissionDenied
from django.http import HttpRequest
from django.views.decorators.debug import sensitive_variables
from rest_framework.permissions import SAFE_METHODS

from ratelimits.conf import get_conf
from ratelimits.exceptions import RateLimited
from ratelimits.isolation import under_test
from ratelimits.lockout.accounts import find_targets, is_possible, names_in, target_of
from ratelimits.lockout.attempts import AccountLocked, Attempt, http_request, refusing_on_outage
from ratelimits.lockout.database import apart
from ratelimits.visits import Visit
from ratelimits.waiting import finish, off_loop

# What Django's runner and pytest-django raise in a test that may not use the database.
NO_DATABASE_IN_TEST = (AssertionError, RuntimeError)


class LockoutBackend(BaseBackend):
    """List it first. It calls the site's backends itself, since Django tells nobody when one of them succeeds."""

    @sensitive_variables()
    def authenticate(self, request: Any, **credentials: Any) -> Any:
        return finish(_SignIn(request, credentials, aio=False).run())

    @sensitive_variables()
    async def aauthenticate(self, request: Any, **credentials: Any) -> Any:
        return await _SignIn(request, credentials, aio=True).run()

    def get_user(self, user_id: Any) -> Any:
        """For code that names the first backend, and so means the first of the site's own."""
        path = first_with_sessions()
        return load_backend(path).get_user(user_id) if path else None


def site_backends() -> dict[str, Any]:
    backends = {path: load_backend(path) for path in settings.AUTHENTICATION_BACKENDS}
    return {path: backend for path, backend in backends.items() if not isinstance(backend, LockoutBackend)}


def first_with_sessions() -> str | None:
    return next((path for path, backend in site_backends().items() if hasattr(backend, "get_user")), None)


class _SignIn:
    def __init__(self, request: Any, credentials: dict[str, Any], aio: bool) -> None:
        self.request, self.credentials, self.aio = request, credentials, aio
        self.http = http_request(request)
        self.user: Any = None
        self.checked = False

    async def run(self) -> Any:
        """None leaves the credentials to Django's own loop. `PermissionDenied` keeps it from checking them again."""
        if self.credentials.get("password") is None or not get_conf().enabled:
            return None
        try:
            with ExitStack() as stack:
                if not await self._counted(stack):
                    return None
        except RateLimited as refused:
            if self.http:
                Visit.of(self.http).refuse(refused.refusal)
                if self.checked and isinstance(refused, AccountLocked):
                    await Visit.of(self.http).credentials_rejected(self.aio)
            raise PermissionDenied from None
        if self.user is None:
            raise PermissionDenied
        if self.http:
            # A view may try one name after another. It has signed the user in, so an earlier refusal would be a lie.
            Visit.of(self.http).withdraw_refusal("SIGN_IN_")
        return self.user

    async def _counted(self, stack: ExitStack) -> bool:
        try:
            with refusing_on_outage():
                if not self.aio:  # Async views have no transaction.
                    stack.enter_context(apart(lambda: self.user is not None and _may_write(self.http)))
                # Not as arguments, which an error report would show.
                targets = await off_loop(self.aio, lambda: find_targets(self.request, self.http, self.credentials))
            if not targets:
                return False
            attempt = Attempt(targets, self.http)
            await attempt.reserve(self.aio)
        except NO_DATABASE_IN_TEST:
            if under_test():
                return False
            raise
        user, self.checked = None, True
        try:
            user = await self._ask_backends()
        finally:
            await off_loop(self.aio, attempt.settle, user)
        if getattr(user, "pk", None) is not None and all(target.user_pk != str(user.pk) for target in targets):
            # A backend knows this account by a name that we do not. Its lock holds all the same.
            own = Attempt([target_of(user.pk, getattr(user, "password", ""), self.http)], self.http)
            await own.reserve(self.aio)
            await off_loop(self.aio, own.settle, user)
        self.user = user
        return True

    async def _ask_backends(self) -> Any:
        if not all(map(is_possible, names_in(self.credentials).values())):
            return None
        for path, backend in site_backends().items():
            if not _accepts(backend, self.request, self.credentials):
                continue
            try:
                if self.aio:
                    user = await backend.aauthenticate(self.request, **self.credentials)
                else:
                    user = _ask(backend, self.request, self.credentials)
            except PermissionDenied:
                return None
            if user is not None:
                user.backend = path
                return user
        return None


def _accepts(backend: Any, request: Any, credentials: dict[str, Any]) -> bool:
    try:
        inspect.signature(backend.authenticate).bind(request, **credentials)
    except TypeError:
        return False
    return True


@sensitive_variables()
def _ask(backend: Any, request: Any, credentials: dict[str, Any]) -> Any:
    """An error report looks for that decorator up the stack, and cannot see past a coroutine."""
    return backend.authenticate(request, **credentials)


def _may_write(request: HttpRequest | None) -> bool:
    return request is not None and request.method not in SAFE_METHODS
