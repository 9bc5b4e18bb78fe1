"""A user's tier by group, without reading the groups on every request."""

import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from django.contrib.auth import get_user_model
from django.core.exceptions import ValidationError
from django.db import Error

from ratelimits.utils import hooks
from ratelimits.utils.clock import LONG_AGO, is_within
from ratelimits.utils.log import report
from ratelimits.utils.tenants import tenant_suffix

REMEMBER_SECONDS = 10
_MOST_USERS = 10_000


class _Groups(NamedTuple):
    read_at: float = LONG_AGO
    group_tiers: Mapping[str, str] | None = None  # As they were then. Renaming a group changes them.
    by_pk: Mapping[Any, str] = {}
    names: frozenset[str] = frozenset()


_groups: dict[str, _Groups] = {}


def tier_by_groups(user_pk: str | None, group_tiers: Mapping[str, str]) -> tuple[str | None, str]:
    if user_pk is not None and group_tiers:
        groups = _groups_of(user_pk, group_tiers)
        for group, tier in group_tiers.items():
            if group in groups:
                return tier, f"group {group}"
    return None, ""


def _groups_of(user_pk: str, group_tiers: Mapping[str, str]) -> frozenset[str]:
    key = user_pk + tenant_suffix()
    read_at, known_tiers, by_pk, names = _groups.get(key) or _Groups()
    if (known_tiers is group_tiers and is_within(REMEMBER_SECONDS, read_at)) or not hasattr(get_user_model(), "groups"):
        return names
    users = get_user_model()._default_manager
    try:
        with hooks.own_queries(users.db):
            old, by_pk = by_pk, dict(users.filter(pk=user_pk).values_list("groups__pk", "groups__name"))
        # This process's rules may still have the name that a group had a moment ago.
        names = frozenset([*by_pk.values(), *(old[pk] for pk in by_pk if pk in old and known_tiers is group_tiers)])
    except (ValueError, ValidationError):
        pass  # Code gave a key that is no user's.
    except Error:
        report("A user's groups cannot be read, so the last known tier applies.", exc_info=True)
    if len(_groups) >= _MOST_USERS:
        _groups.clear()
    _groups[key] = _Groups(time.monotonic(), group_tiers, by_pk, names)
    return names
