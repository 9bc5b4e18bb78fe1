"""A user's tier by group, without reading the groups on every request."""

import time
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from django.contrib.auth import get_user_model
from django.core.exceptions import ValidationError
from django.db import Error

from ratelimits.utils import hooks
from ratelimits.utils.caches import BoundedDict
from ratelimits.utils.clock import LONG_AGO, is_within
from ratelimits.utils.log import report

REMEMBER_SECONDS = 10


class _Groups(NamedTuple):
    """One user's groups, as they were last read."""

    read_at: float = LONG_AGO
    group_tiers: Mapping[str, str] | None = None  # Those of the rules at that time. Renaming a group changes them.
    by_pk: Mapping[Any, str] = {}
    names: frozenset[str] = frozenset()


_groups: BoundedDict[Hashable, _Groups] = BoundedDict()


def tier_by_groups(user_pk: str, user_key: Hashable, group_tiers: Mapping[str, str]) -> tuple[str | None, str]:
    """The user's tier of the highest priority, and the group that gives it."""
    groups = _groups.get(user_key) or _Groups()
    if groups.group_tiers is not group_tiers or not is_within(REMEMBER_SECONDS, groups.read_at):
        groups = _groups[user_key] = _read_groups(user_pk, group_tiers, groups)
    for group, tier in group_tiers.items():
        if group in groups.names:
            return tier, f"group {group}"
    return None, ""


def _read_groups(user_pk: str, group_tiers: Mapping[str, str], known: _Groups) -> _Groups:
    users = get_user_model()._default_manager
    by_pk = known.by_pk
    try:
        if hasattr(users.model, "groups"):
            with hooks.own_queries(users.db):
                by_pk = dict(users.filter(pk=user_pk).values_list("groups__pk", "groups__name"))
    except (ValueError, ValidationError):
        pass  # Code gave a key that is no user's.
    except Error:
        report("A user's groups cannot be read, so the last known tier applies.", exc_info=True)
    names = frozenset(by_pk.values())
    if known.group_tiers is group_tiers:
        # These rules may still have the name that a group had a moment ago.
        names |= {name for pk, name in known.by_pk.items() if pk in by_pk}
    return _Groups(time.monotonic(), group_tiers, by_pk, names)
