"""Checks of the lockout's wiring."""

from typing import Any

from django.apps import apps
from django.conf import settings
from django.contrib.auth import get_user_model
from django.core import checks
from django.db import Error

from ratelimits.checks.wiring import ADD_MIDDLEWARE, Findings
from ratelimits.conf import has_middleware, read_settings
from ratelimits.lockout.backend import site_backends
from ratelimits.lockout.database import site_connection
from ratelimits.lockout.matching import reads_every_user
from ratelimits.lockout.service import is_wired

MANY_USERS = 20_000


@checks.register("ratelimits")
def check_lockout(**kwargs: Any) -> list[checks.CheckMessage]:
    return list(_findings()) if is_wired() and read_settings()[0].enabled else []


@checks.register("ratelimits", checks.Tags.database)
def check_user_indexes(databases: Any = None, **kwargs: Any) -> list[checks.CheckMessage]:
    if not (databases and is_wired() and read_settings()[0].enabled):
        return []
    users = get_user_model()._default_manager.order_by().values("pk")
    try:
        if not (users[MANY_USERS : MANY_USERS + 1] and reads_every_user()):
            return []
    except Error:  # Before `migrate`.
        return []
    return [
        checks.Warning(
            "A sign-in that is not by exact user name reads every user. That is slow, and the delay tells an "
            "invented name from a real one.",
            hint="Index the user name and e-mail address without regard to case, as the manual's Lockout page shows.",
            id="ratelimits.W021",
        )
    ]


def _findings() -> Findings:
    try:
        others = site_backends()
    except ImportError as error:
        yield checks.Error(f"AUTHENTICATION_BACKENDS cannot be loaded: {error}", id="ratelimits.E021")
        return
    if (first := settings.AUTHENTICATION_BACKENDS[0]) in others:
        yield checks.Error(
            f"{first} comes before LockoutBackend, so it can sign a locked account in.",
            hint="List 'ratelimits.lockout.LockoutBackend' first in AUTHENTICATION_BACKENDS.",
            id="ratelimits.E020",
        )
    if not others:
        yield checks.Error(
            "LockoutBackend is the only authentication backend, and it checks no passwords itself.",
            hint="List 'django.contrib.auth.backends.ModelBackend', or the site's own backend, after it.",
            id="ratelimits.E021",
        )
    if not has_middleware():
        yield checks.Error(
            "Lockout needs RateLimitMiddleware, which gives its 423.", hint=ADD_MIDDLEWARE, id="ratelimits.E022"
        )
    if (connection := site_connection()).vendor not in ("sqlite", "postgresql", "mysql"):
        yield checks.Error(
            f"Lockout cannot keep its counts in {connection.display_name}.",
            hint="Route the ratelimits app to PostgreSQL, MariaDB, MySQL or SQLite.",
            id="ratelimits.E023",
        )
    if apps.is_installed("axes") and getattr(settings, "AXES_ENABLED", True):
        yield checks.Warning(
            "django-axes is on too. It keeps locks of its own, which `ratelimits unlock` does not end.",
            hint="Remove its app, backend and middleware.",
            id="ratelimits.W020",
        )
