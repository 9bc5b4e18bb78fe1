"""When counts move to another store: once, at ``migrate`` or when a change of ``durable`` is committed."""

import sys
import time
from typing import Any

from django.db import DatabaseError, connections

from ratelimits.conf import get_conf
from ratelimits.core.policies import parse_policy
from ratelimits.models import DurablePolicy, Revision
from ratelimits.models.policies import stored_policies
from ratelimits.models.revision import primary_database
from ratelimits.operations.token_counts import move_token_counts
from ratelimits.rules.cache import OVERDUE
from ratelimits.stores import get_durable_store, get_store
from ratelimits.stores.base import Store, StoreError
from ratelimits.stores.moving import COPIED, move
from ratelimits.stores.upgrade import carry_over
from ratelimits.utils.log import logger

_FAILED = "Some counts were not moved to the store that counts them now. Run migrate to move them: %s"
_UPGRADED = "*"  # In place of a policy's uid: what earlier versions left in the other store has been moved.
_followed: str | None = None  # The revision of the policies that this process last followed.


def after_migrate(using: str, **kwargs: Any) -> None:
    if (
        using != primary_database()
        or DurablePolicy._meta.db_table not in connections[using].introspection.table_names()
    ):
        return
    try:
        if get_durable_store() is get_store():
            carry_over(get_conf(), get_store().store)
        else:
            noted = DurablePolicy.objects.using(using)
            _follow_durable(is_upgrade=not noted.filter(uid=_UPGRADED).exists())
            noted.get_or_create(uid=_UPGRADED)
        move_token_counts()
    except (StoreError, DatabaseError, OSError) as error:
        logger.warning(_FAILED, error)


def after_change(**kwargs: Any) -> None:
    """Receives `revised`, which a transaction sends once for each row that it has changed."""
    global _followed
    if not get_conf().enabled or get_durable_store() is get_store():
        return
    try:
        revision = Revision.load().policies
        if revision != _followed:
            _followed = revision
            _follow_durable(is_upgrade=False)
    except (StoreError, DatabaseError) as error:
        logger.error(_FAILED, error)


def _follow_durable(*, is_upgrade: bool) -> None:
    """Earlier versions did not note where a policy's counts were, so an upgrade looks in the other store for all."""
    cache = get_store().store
    database = get_durable_store().store
    noted = DurablePolicy.objects.using(primary_database())
    in_database = set(noted.values_list("uid", flat=True))
    for name, row in stored_policies().items():
        is_durable = parse_policy(name, row.fields)[0].is_durable
        if is_durable and row.uid not in in_database:
            _move_policy(row.uid, cache, database)
            noted.get_or_create(uid=row.uid)
        elif not is_durable and (row.uid in in_database or is_upgrade):
            _move_policy(row.uid, database, cache)
            if row.uid in in_database and not cache.can_list_keys:
                time.sleep(OVERDUE + 0.5)  # Until then, a worker with the old rules may fetch a count back.
                _move_policy(row.uid, database, cache)
            noted.filter(uid=row.uid).delete()


def _move_policy(uid: str, source: Store, target: Store) -> None:
    """If the source cannot list its keys, `TwoStores` moves each count when its caller returns."""
    for key in source.find(f"{uid}:", sys.maxsize) or ():
        is_slot = f"{uid}:0{{" in key  # A request in progress releases its slot where it took it.
        if not (is_slot or key.startswith((COPIED, "from:"))):
            move(key, source, target)
