"""How a ``user_pk`` column names one of the site's users."""

from collections.abc import Iterable
from typing import Any

from django.contrib.auth import get_user_model
from django.db.models import Q

from ratelimits.utils.tenants import user_key


def key_of(user: Any) -> str:
    """It is empty for anyone who has no row."""
    return user_key(user.pk) if isinstance(user, get_user_model()) else ""


def by_users(pks: Iterable[Any]) -> Q:
    return Q(user_pk__in=[user_key(pk) for pk in pks])
