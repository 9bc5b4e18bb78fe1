"""Hooks into Django, so that a site behaves as it did before it listed one more backend.

Nothing of Django is patched unless the backend is listed.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from typing import Any

from django.apps import apps
from django.conf import settings
from django.contrib.auth import BACKEND_SESSION_KEY, get_user_model, password_validation
from django.contrib.auth.models import UserManager
from django.contrib.auth.signals import user_logged_in
from django.core.exceptions import ValidationError
from django.core.signals import setting_changed
from django.db import Error, transaction
from django.db.models.signals import post_delete, post_save
from django.utils.module_loading import import_string
from django.views.decorators.debug import sensitive_variables

from ratelimits.exceptions import RateLimited
from ratelimits.http.state import state_of
from ratelimits.lockout import allauth, events
from ratelimits.lockout.accounts import site_backends
from ratelimits.lockout.attempts import Attempt, http_request
from ratelimits.lockout.backend import first_with_sessions
from ratelimits.lockout.browsers import password_target
from ratelimits.lockout.counters import site_connection
from ratelimits.lockout.service import clear_counts, is_on, is_wired
from ratelimits.utils import hooks
from ratelimits.utils.log import report
from ratelimits.utils.tenants import user_key

_patches = ExitStack()


def connect() -> None:
    for model in apps.get_models():
        if issubclass(model, get_user_model()):  # A proxy sends signals in its own name.
            post_save.connect(_user_saved, model)
            post_delete.connect(_user_deleted, model)
    user_logged_in.connect(_signed_in)
    setting_changed.connect(_patch_django)
    _patch_django()


def _patch_django(setting: str = "AUTHENTICATION_BACKENDS", **kwargs: Any) -> None:
    if setting != "AUTHENTICATION_BACKENDS":
        return
    _patches.close()
    if not is_wired():
        return
    from django.contrib.auth.forms import PasswordChangeForm

    _wrap(PasswordChangeForm, "clean_old_password", _counting_old_password)
    _wrap(password_validation, "password_changed", _unlocking)
    if allauth.is_installed():
        _wrap(
            import_string("allauth.account.adapter.DefaultAccountAdapter"),
            "pre_authenticate",
            allauth.clearing_after_unlock,
        )
    user_model: Any = get_user_model()
    if not hasattr(user_model, "backend"):
        user_model.backend = property(_get_backend, _set_backend, _delete_backend)
        _patches.callback(delattr, user_model, "backend")
        _wrap(UserManager, "with_perm", _with_sole_backend)


def _wrap(owner: object, name: str, decorator: Callable[[Any], Any]) -> None:
    method = getattr(owner, name, None)
    if method:  # A system check reports what is missing.
        _patches.callback(setattr, owner, name, method)
        setattr(owner, name, wraps(method)(decorator(method)))


def _counting_old_password(clean: Callable[[Any], str]) -> Any:
    """Django's password change form checks a password without asking any backend."""

    @sensitive_variables()
    def wrapper(form: Any) -> str:
        user = form.user
        if not is_on() or user.pk is None:
            return clean(form)
        request = http_request(None)
        try:
            with Attempt([password_target(user.pk, user.password, request)], request, user) as attempt:
                password = clean(form)
                attempt.succeed()
        except RateLimited as error:
            # The middleware answers with the refusal. To the form it looks like a wrong password.
            if request:
                state_of(request).set_refusal(error.refusal)
            raise ValidationError(form.error_messages["password_incorrect"], "password_incorrect") from None
        return password

    return wrapper


def _user_saved(instance: Any, created: bool, **kwargs: Any) -> None:
    if is_wired():
        instance._ratelimits_existed = not created  # A new user has no counts.


def _user_deleted(instance: Any, **kwargs: Any) -> None:
    events.delete_for(user_key(instance.pk))


def _unlocking(password_changed: Callable[..., None]) -> Any:
    """Django calls this once it has saved a user's new password, but not after a hash upgrade."""

    @sensitive_variables()
    def wrapper(password: str, user: Any = None, *args: Any, **kwargs: Any) -> None:
        if getattr(user, "_ratelimits_existed", False):
            _clear_password_counts(user)
        password_changed(password, user, *args, **kwargs)

    return wrapper


def _clear_password_counts(user: Any) -> None:
    alias = site_connection().alias
    try:
        # With a savepoint, so that an error leaves the site's transaction usable.
        with hooks.own_queries(alias, optional=True), transaction.atomic(alias):
            clear_counts(user, and_codes=False)
    except Error:
        report("A password was changed, but the account's count could not be cleared.", exc_info=True)


def _is_ours(path: Any) -> bool:
    return path in settings.AUTHENTICATION_BACKENDS and path not in site_backends()


def _sole_backend() -> str | None:
    """The backend that Django would take for granted if ours were not listed."""
    paths = list(site_backends())
    return paths[0] if len(paths) == 1 else None


def _get_backend(user: Any) -> Any:
    if "backend" in user.__dict__:
        return user.__dict__["backend"]
    path = _sole_backend()
    if path:  # Without this, `login(request, new_user)` raises.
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
