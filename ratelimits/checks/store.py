"""Checks that call a store. They are not registered with Django, so that `migrate` and `runserver` never wait."""

from django.core import checks

from ratelimits.checks.wiring import Findings
from ratelimits.conf import read_settings
from ratelimits.operations.status import separate_durable_store
from ratelimits.stores import get_store
from ratelimits.stores.base import Store, StoreError
from ratelimits.stores.redis.store import RedisStore


def check_stores(*, has_tables: bool) -> Findings:
    conf, problems = read_settings()
    if problems or not conf.enabled:
        return
    yield from _check(get_store().store)
    if has_tables and (durable := separate_durable_store()):
        yield from _check(durable.store)


def _check(store: Store) -> Findings:
    try:
        store.probe()
        policies = store.eviction_policies() if isinstance(store, RedisStore) else ()
    except StoreError as error:
        yield checks.Warning(
            f"The store ({store.description}) is unavailable: {str(error).rstrip('.')}.",
            hint="Until that is fixed, each policy does what its on_outage says.",
            id="ratelimits.W030",
        )
        return
    if policies:
        yield checks.Warning(
            f"The store ({store.description}) evicts keys when its memory is full (maxmemory-policy "
            f"{', '.join(sorted(policies))}). A caller whose count is evicted starts again with a full budget.",
            hint="Set maxmemory-policy to noeviction, or name a cache on such a server in RATELIMITS['CACHE'].",
            id="ratelimits.W031",
        )
