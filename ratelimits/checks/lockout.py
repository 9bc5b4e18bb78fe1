"""Checks of the lockout's wiring."""

from typing import Any

from django.apps import apps
from django.conf import settings
from django.core import checks

from ratelimits.checks.wiring import ADD_MIDDLEWARE, Findings
from ratelimits.conf import has_middleware, read_settings
from ratelimits.lockout.accounts import site_backends
from ratelimits.lockout.counters import site_connection
from ratelimits.lockout.service import is_wired


@checks.register("ratelimits")
def check_lockout(**kwargs: Any) -> list[checks.CheckMessage]:
    return list(_findings()) if is_wired() and read_settings()[0].enabled else []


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
