"""The functions in ``RATELIMITS["KEYS"]``."""

from typing import Any

from django.contrib.admin import display


def team(request: Any) -> str | None:
    """Teams are groups. A member of several picks one with ``X-Team``."""
    teams: list[str] = list(request.user.groups.order_by("pk").values_list("name", flat=True))
    wanted = request.headers.get("X-Team")
    return wanted if wanted in teams else next(iter(teams), None)


@display(description="account that is signing in")
def pending_account(request: Any) -> int | None:
    """The account whose password was right, and whose two-factor code is awaited."""
    account: int | None = request.session.get("pending_account")
    return account
