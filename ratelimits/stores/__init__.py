"""Where the counts are kept. `get_store` gives this process's store."""

from collections.abc import Iterator
from typing import Any

from django.core.signals import setting_changed
from django.dispatch import receiver

from ratelimits.conf import get_conf
from ratelimits.stores.base import Store
from ratelimits.stores.config import database_store, local_store, own_store, shared_store
from ratelimits.stores.database import DatabaseStore
from ratelimits.stores.failover import FailoverStore
from ratelimits.stores.sqlite import LocalStore
from ratelimits.utils import hooks
from ratelimits.utils.threads import Job, after_fork

_opened: dict[str, FailoverStore] = {}
_inherited: list[FailoverStore] = []


def get_store() -> FailoverStore:
    return _opened.get("main") or _open()


def get_durable_store() -> FailoverStore:
    """The database store, whatever the cache. It is `get_store()` itself where that is no cache."""
    return _opened.get("durable") or _opened.setdefault("durable", _open_durable())


def _open() -> FailoverStore:
    hooks.before_use()
    return _opened.setdefault("main", open_store())


def open_memory() -> FailoverStore:
    return with_failover(LocalStore(None))


def open_store() -> FailoverStore:
    memory = open_memory()
    conf = get_conf()
    local = local_store(conf)
    store = shared_store(conf) or own_store(conf) or local
    return with_failover(store, memory if store is local else with_failover(local, memory))


def _open_durable() -> FailoverStore:
    main = get_store()
    if not main.fallback or isinstance(main.store, DatabaseStore | LocalStore):
        return main
    database = database_store(get_conf())
    return with_failover(database, main.fallback) if database else main.fallback


def with_failover(store: Store, fallback: FailoverStore | None = None) -> FailoverStore:
    return FailoverStore(store, fallback, _probing.ask)


def all_stores(first: FailoverStore | None = None) -> Iterator[FailoverStore]:
    """The store, or else ``first``, and then each that stands in for the one before."""
    store: FailoverStore | None = first or get_store()
    while store:
        yield store
        store = store.fallback


def find_store(description: str) -> FailoverStore:
    """This process's store of that description, or else the main one."""
    stores = (*all_stores(), get_durable_store())
    return next((each for each in stores if each.store.description == description), get_store())


def use_store(store: FailoverStore | None) -> None:
    """Count in this store from now on. None opens the configured one anew, which under test is empty."""
    _opened.clear()
    if store:
        _opened["main"] = store


def has_outage() -> bool:
    """Whether this process has found its store unavailable, or that of the durable policies."""
    return any(store.down_since for store in tuple(_opened.values()))


def _probe() -> bool:
    stores = dict.fromkeys([*all_stores(), *_opened.values()])
    for store in stores:
        store.probe()
    return any(store.down_since for store in stores)


_probing = Job("probe", 1.0, _probe)


@receiver(setting_changed)
def settings_changed(setting: str, **kwargs: Any) -> None:
    if setting in ("RATELIMITS", "CACHES"):
        use_store(None)


def _after_fork() -> None:
    _inherited.extend(_opened.values())  # Closing a parent's connections would break them for the parent.
    use_store(None)


after_fork(_after_fork)
