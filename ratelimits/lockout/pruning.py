"""Keeping the table small. An account's count is never dropped while it means something."""

from itertools import count
from typing import Any

from django.contrib.auth import get_user_model
from django.db import router
from django.db.models import Q

from ratelimits.lockout.counters import Row, after_other_transactions, all_counters
from ratelimits.utils.clock import now_ms
from ratelimits.utils.tenants import local_key

# Names that match no account: this many locked ones are kept, and as many that are not.
MOST_UNKNOWN = 10_000
EVERY = 250
_CHUNK = 500
_new_names = count()


def is_due(row: Row) -> bool:
    """True for a process's first new unknown name, since it may not live long, and for one in `EVERY` after."""
    return not (row.user_pk or row.failures) and row.highest_pk >= MOST_UNKNOWN and next(_new_names) % EVERY == 0


def drop_spent() -> None:
    with after_other_transactions():
        _drop_spent()


def prune() -> int:
    """Delete the counters that are spent or whose user is gone, and say how many."""
    dropped = _drop_spent()
    model: Any = get_user_model()
    users = model._base_manager.using(router.db_for_write(model))
    keys = list(all_counters().exclude(user_pk="").values_list("user_pk", flat=True).distinct())
    for start in range(0, len(keys), _CHUNK):
        chunk = {pk: key for key in keys[start : start + _CHUNK] if (pk := local_key(key))}
        present = set(map(str, users.filter(pk__in=chunk).values_list("pk", flat=True)))
        gone = [key for pk, key in chunk.items() if pk not in present]
        dropped += all_counters().filter(user_pk__in=gone).delete()[0]
    return dropped


def _drop_spent() -> int:
    dropped = all_counters().filter(Q(failures=0) | Q(locked_until_ms__range=(1, now_ms()))).delete()[0]
    unknown = all_counters().filter(user_pk="")
    for group in (unknown.filter(locked_until_ms=0), unknown.exclude(locked_until_ms=0)):
        newest_first = group.order_by("-last_attempt_ms", "-pk").values_list("last_attempt_ms", "pk")
        for moment, pk in newest_first[MOST_UNKNOWN : MOST_UNKNOWN + 1]:
            dropped += group.filter(Q(last_attempt_ms__lt=moment) | Q(last_attempt_ms=moment, pk__lte=pk)).delete()[0]
    return dropped
