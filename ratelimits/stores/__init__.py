"""Where the counts are kept. `get_store` gives this process's store."""

from collections.abc import Iterator
from typing import Any

from django.apps import apps
from django.core.signals import setting_changed
from django.db import router
from django.dispatch import receiver

from ratelimits.conf import get_conf
from ratelimits.stores.base import Store
from ratelimits.stores.config import local_store, shared_store
from ratelimits.stores.failover import FailoverStore
from ratelimits.stores.sqlite import LocalStore
from ratelimits.utils import hooks
from ratelimits.utils.threads import Job, after_fork

_opened: dict[None, FailoverStore] = {}
_inherited: list[FailoverStore] = []


def get_store() -> FailoverStore:
    return _opened.get(None) or _open()


def _open() -> FailoverStore:
    hooks.before_use()
    return _opened.setdefault(None, open_store())


def open_memory() -> FailoverStore:
    return guard(LocalStore(None))


def open_store() -> FailoverStore:
    memory = open_memory()
    conf = get_conf()
    database = router.db_for_write(apps.get_model("ratelimits.Revision"))
    local = guard(local_store(conf, database), memory)
    shared = shared_store(conf)
    return guard(shared, local) if shared else local


def guard(store: Store, fallback: FailoverStore | None = None) -> FailoverStore:
    return FailoverStore(store, fallback, _probing.ask)


def all_stores() -> Iterator[FailoverStore]:
    """The store, and then each that stands in for the one before."""
    guarded: FailoverStore | None = get_store()
    while guarded:
        yield guarded
        guarded = guarded.fallback


def use_store(guarded: FailoverStore | None) -> None:
    """Count in this store from now on. None opens the configured one anew, which under test is empty."""
    _opened.clear()
    if guarded:
        _opened[None] = guarded


def _probe() -> bool:
    for guarded in all_stores():
        guarded.probe()
    return any(guarded.down_since for guarded in all_stores())


_probing = Job("probe", 1.0, _probe)


@receiver(setting_changed)
def settings_changed(setting: str, **kwargs: Any) -> None:
    if setting in ("RATELIMITS", "CACHES"):
        use_store(None)


def _after_fork() -> None:
    _inherited.extend(_opened.values())  # SQLite forbids even closing a parent's connection.
    use_store(None)


after_fork(_after_fork)
