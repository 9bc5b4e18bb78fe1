"""The functions in ``RATELIMITS["KEYS"]`` and ``RATELIMITS["COSTS"]``."""

from typing import Any

from django.contrib.admin import display

from ratelimits.callers import client_address
from testproject.hosting.views import domains_asked, is_critical


def account(request: Any) -> str | None:
    """Accounts are groups. Each member has an API key."""
    name: str | None = request.user.groups.values_list("name", flat=True).first()
    return name


@display(description="IP address (with an API key) or user (in a browser)")
def client(request: Any) -> str | None:
    """API keys count by address, whichever account they belong to; browser sessions by user."""
    if getattr(request, "auth", None):
        return client_address(request).caller
    return f"user-{request.user.pk}" if request.user.is_authenticated else None


def names(request: Any) -> int:
    return len(domains_asked(request))


def critical(request: Any) -> int:
    return int(is_critical(request))
