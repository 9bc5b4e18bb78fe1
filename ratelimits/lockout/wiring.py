"""Hooks into Django, so that a site behaves as it did before it listed one more backend."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from django.apps import apps
from django.conf import settings
from django.contrib.auth import BACKEND_SESSION_KEY, get_user_model
from django.contrib.auth.models import UserManager
from django.contrib.auth.signals import user_logged_in
from django.db import Error
from django.db.backends.signals import connection_created
from django.db.models.signals import post_save

from ratelimits.isolation import under_test
from ratelimits.lockout.backend import NO_DATABASE_IN_TEST, first_with_sessions, site_backends
from ratelimits.lockout.service import clear, is_wired
from ratelimits.lockout.sqlite import watch_transactions
from ratelimits.logs import report


def connect() -> None:
    user_model: Any = get_user_model()
    for model in apps.get_models():
        if issubclass(model, user_model):  # A proxy sends signals in its own name.
            post_save.connect(_user_saved, model)
    user_logged_in.connect(_signed_in)
    connection_created.connect(_connected)
    if not hasattr(user_model, "backend"):
        user_model.backend = property(_get_backend, _set_backend, _delete_backend)
        UserManager.with_perm = _with_sole_backend(UserManager.with_perm)  # type: ignore[method-assign]


def _connected(connection: Any, **kwargs: Any) -> None:
    if is_wired():
        watch_transactions(connection)


def _user_saved(instance: Any, created: bool, **kwargs: Any) -> None:
    # `set_password` leaves `_password` until the save is over. A hash upgrade does not.
    if created or getattr(instance, "_password", None) is None or not is_wired():
        return
    try:
        clear(instance)
    except Error:
        report("A password was changed, but the account's count could not be cleared.", exc_info=True)
    except NO_DATABASE_IN_TEST:
        if not under_test():
            raise


def _is_ours(path: Any) -> bool:
    return is_wired() and path in settings.AUTHENTICATION_BACKENDS and path not in site_backends()


def _sole_backend() -> str | None:
    """The backend that Django would take for granted if ours were not listed."""
    paths = list(site_backends()) if is_wired() else []
    return paths[0] if len(paths) == 1 else None


def _get_backend(user: Any) -> Any:
    if "backend" in user.__dict__:
        return user.__dict__["backend"]
    if path := _sole_backend():  # Without this, `login(request, new_user)` raises.
        return path
    raise AttributeError(f"{type(user).__name__!r} object has no attribute 'backend'")


def _set_backend(user: Any, path: Any) -> None:
    """Django credits the user to our backend. Keep the one that checked the password."""
    if _is_ours(path):
        path = user.__dict__.get("backend") or first_with_sessions()
    user.__dict__["backend"] = path


def _delete_backend(user: Any) -> None:
    user.__dict__.pop("backend", None)


def _signed_in(request: Any, user: Any, **kwargs: Any) -> None:
    """No session names our backend, so that taking it off the list signs nobody out."""
    session = getattr(request, "session", None)
    if is_wired() and session is not None and _is_ours(session.get(BACKEND_SESSION_KEY)):
        session[BACKEND_SESSION_KEY] = first_with_sessions()


def _with_sole_backend(with_perm: Callable[..., Any]) -> Any:
    @wraps(with_perm)
    def wrapper(
        self: Any,
        perm: Any,
        is_active: Any = True,
        include_superusers: Any = True,
        backend: Any = None,
        obj: Any = None,
    ) -> Any:
        return with_perm(self, perm, is_active, include_superusers, backend or _sole_backend(), obj)

    return wrapper
