"""Keeping the table small. An account's count is never dropped while it means something."""

from itertools import count
from typing import Any

from django.contrib.auth import get_user_model
from django.db import router
from django.db.models import Q

from ratelimits.lockout.counters import Row, all_counters, counters_table
from ratelimits.utils.batches import batched
from ratelimits.utils.clock import now_ms
from ratelimits.utils.tenants import local_key

# Names that match no account: this many locked ones are kept, and as many that are not.
MOST_UNKNOWN = 10_000
EVERY = 250
_CHUNK = 500
_new_names = count()


def is_due(row: Row) -> bool:
    """True for a process's first new unknown name, since it may not live long, and for one in `EVERY` after."""
    is_new_name = not row.user_pk and not row.failures
    return is_new_name and row.highest_pk >= MOST_UNKNOWN and next(_new_names) % EVERY == 0


def drop_spent() -> None:
    with counters_table(after_other_transactions=True):
        _drop_spent()


def prune() -> int:
    """Delete the counters that are spent or whose user is gone, and say how many."""
    dropped = _drop_spent()
    model: Any = get_user_model()
    users = model._base_manager.using(router.db_for_write(model))
    all_keys = all_counters().exclude(user_pk="").values_list("user_pk", flat=True).distinct()
    keys = [key for key in all_keys if local_key(key)]  # Other tenants' users are not in this table.
    for batch in batched(keys, _CHUNK):
        chunk = {local_key(key): key for key in batch}
        present = {str(pk) for pk in users.filter(pk__in=chunk).values_list("pk", flat=True)}
        gone = [key for pk, key in chunk.items() if pk not in present]
        dropped += all_counters().filter(user_pk__in=gone).delete()[0]
    return dropped


def _drop_spent() -> int:
    """Delete the counters with no failures or whose lock has ended, and the oldest of too many unknown names."""
    dropped = all_counters().filter(Q(failures=0) | Q(locked_until_ms__range=(1, now_ms()))).delete()[0]
    unknown = all_counters().filter(user_pk="")
    for group in (unknown.filter(locked_until_ms=0), unknown.exclude(locked_until_ms=0)):
        first_too_many = group.order_by("-last_attempt_ms", "-pk")[MOST_UNKNOWN:].first()
        if first_too_many:
            moment = first_too_many.last_attempt_ms
            no_newer = Q(last_attempt_ms__lt=moment) | Q(last_attempt_ms=moment, pk__lte=first_too_many.pk)
            dropped += group.filter(no_newer).delete()[0]
    return dropped
