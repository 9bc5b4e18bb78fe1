"""Checks that call a store. They are not registered with Django, so that `migrate` and `runserver` never wait."""

from collections.abc import Iterator

from django.core import checks

from ratelimits.conf import read_settings
from ratelimits.operations.status import separate_durable_store
from ratelimits.stores import get_store
from ratelimits.stores.base import Store, StoreError, Unusable
from ratelimits.stores.redis.store import RedisStore


def _unavailable(store: Store, error: StoreError) -> checks.CheckMessage:
    return checks.Warning(
        f"The store ({store.description}) is unavailable: {str(error).rstrip('.')}.",
        hint="Until that is fixed, each policy does what its on_outage says.",
        id="ratelimits.W030",
    )


def check_durable_store() -> Iterator[checks.CheckMessage]:
    if not read_settings()[1] and (durable := separate_durable_store()):
        try:
            durable.store.probe()
        except StoreError as error:
            yield _unavailable(durable.store, error)


def check_redis() -> Iterator[checks.CheckMessage]:
    conf, problems = read_settings()
    if problems or not conf.enabled or not isinstance(store := get_store().store, RedisStore | Unusable):
        return
    try:
        store.probe()
        policies = store.eviction_policies() if isinstance(store, RedisStore) else ()
    except StoreError as error:
        yield _unavailable(store, error)
        return
    if policies:
        yield checks.Warning(
            f"The store ({store.description}) evicts keys when its memory is full (maxmemory-policy "
            f"{', '.join(sorted(policies))}). A caller whose count is evicted starts again with a full budget.",
            hint="Set maxmemory-policy to noeviction, or name a cache on such a server in RATELIMITS['CACHE'].",
            id="ratelimits.W031",
        )
