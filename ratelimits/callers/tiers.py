"""A user's tier by group, without reading the groups on every request."""

import time
from collections.abc import Mapping

from django.contrib.auth import get_user_model
from django.core.exceptions import ValidationError
from django.db import Error

from ratelimits.utils import hooks
from ratelimits.utils.clock import NEVER, is_within
from ratelimits.utils.log import report
from ratelimits.utils.tenants import tenant_suffix

REMEMBER_SECONDS = 10
_MOST_USERS = 10_000
_groups: dict[str, tuple[float, frozenset[str]]] = {}


def tier_by_groups(user_pk: str | None, group_tiers: Mapping[str, str]) -> tuple[str | None, str]:
    if user_pk is not None and group_tiers:
        groups = _groups_of(user_pk)
        for group, tier in group_tiers.items():
            if group in groups:
                return tier, f"group {group}"
    return None, ""


def _groups_of(user_pk: str) -> frozenset[str]:
    key = user_pk + tenant_suffix()
    read_at, groups = _groups.get(key) or (NEVER, frozenset())
    if is_within(REMEMBER_SECONDS, read_at) or not hasattr(get_user_model(), "groups"):
        return groups
    users = get_user_model()._default_manager
    try:
        with hooks.own_queries(users.db):
            groups = frozenset(users.filter(pk=user_pk).values_list("groups__name", flat=True))
    except (ValueError, ValidationError):
        pass  # Code gave a key that is no user's.
    except Error:
        report("A user's groups cannot be read, so the last known tier applies.", exc_info=True)
    if len(_groups) >= _MOST_USERS:
        _groups.clear()
    _groups[key] = time.monotonic(), groups
    return groups
