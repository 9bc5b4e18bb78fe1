"""Which store the site's settings ask for."""

import os
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

from django.apps import apps
from django.conf import settings
from django.core.cache.backends.db import DatabaseCache
from django.core.cache.backends.memcached import BaseMemcachedCache, PyMemcacheCache
from django.db import connections, router
from django.utils.module_loading import import_string
from django.utils.translation import gettext_noop

from ratelimits.conf import Conf
from ratelimits.core.translation import Translatable
from ratelimits.stores.base import Store, Unusable
from ratelimits.stores.cache import CacheStore
from ratelimits.stores.database import TABLES, DatabaseStore
from ratelimits.stores.redis.config import redis_store
from ratelimits.stores.sqlite import LocalStore
from ratelimits.stores.sqlite_file import temp_path

_OPTIONS_THAT_LOCATE = ("service", "options", "assume_role", "read_default_file", "read_default_group")


def shared_store(conf: Conf) -> Store | None:
    """The Redis or other cache that the settings name, if any. It does not connect."""
    alias = conf.cache or "default"
    try:
        return _shared_store(conf, alias)
    except Exception as error:  # Each backend has its own, and a web server runs no system checks.
        name = Translatable("Redis Cluster" if conf.cluster else gettext_noop("cache %(alias)r"), alias=alias)
        # A URL parser's message quotes the part that it could not read, which may be the password.
        cause = (
            "a URL or an option is not valid. Percent-encode the password."
            if isinstance(error, ValueError)
            else repr(error)
        )
        return Unusable(name, f"Its settings cannot be used: {cause}")


def _shared_store(conf: Conf, alias: str) -> Store | None:
    if store := redis_store(conf, alias):
        return store
    backend = import_string(settings.CACHES[alias]["BACKEND"])
    # A subclass may store its values in a way of its own, and a key function may depend on the thread that calls it.
    if backend is PyMemcacheCache and not settings.CACHES[alias].get("KEY_FUNCTION"):
        from ratelimits.stores.memcached import MemcachedStore

        return MemcachedStore(alias, conf.timeout)
    if issubclass(backend, BaseMemcachedCache) or (conf.cache and not issubclass(backend, DatabaseCache)):
        return CacheStore(alias, conf.timeout)
    return None


def names_database_cache(conf: Conf) -> bool:
    if not conf.cache or conf.cluster:
        return False
    return issubclass(import_string(settings.CACHES[conf.cache]["BACKEND"]), DatabaseCache)


def _database() -> Any:
    return connections[router.db_for_write(apps.get_model("ratelimits.Count"))]


def database_store(conf: Conf) -> DatabaseStore | None:
    """None on a database for which the local file counts instead."""
    return DatabaseStore(_database().alias, conf.timeout) if _database().vendor in TABLES else None


def own_store(conf: Conf) -> DatabaseStore | None:
    """What counts where no shared cache does, unless that is the local file."""
    return None if conf.local_path and not names_database_cache(conf) else database_store(conf)


def old_local_path() -> Path:
    """Where version 0.1 kept the local file."""
    return _temp_path(connections[router.db_for_write(apps.get_model("ratelimits.Revision"))])


def local_store(conf: Conf) -> LocalStore:
    if conf.local_path:
        return LocalStore(Path(conf.local_path))
    database = _database()
    if database.vendor in TABLES:
        return LocalStore(temp_path(database_location(database), "-outage"))
    if database.vendor != "sqlite":
        return LocalStore(_temp_path(database))
    name = str(database.settings_dict["NAME"])
    file = url2pathname(urlsplit(name).path) if name.startswith("file:") else name
    if not file or file == ":memory:" or database.is_in_memory_db():
        return LocalStore(None)
    path = Path(file).resolve()
    if not os.access(path.parent, os.W_OK, effective_ids=os.access in os.supports_effective_ids):
        return LocalStore(_temp_path(database))
    return LocalStore(Path(f"{path}-ratelimits"), path)


def database_location(database: Any) -> str:
    """A text that differs for any two sites' databases, even if only by their schema or service file."""
    where = [database.settings_dict[key] for key in ("HOST", "PORT", "NAME", "USER")]
    where += [database.settings_dict["OPTIONS"].get(name) for name in _OPTIONS_THAT_LOCATE]
    return "\n".join(map(str, [database.vendor, *where]))


def _temp_path(database: Any) -> Path:
    where = [str(database.settings_dict[key]) for key in ("HOST", "PORT", "NAME")]
    if database.vendor == "sqlite":
        where = [os.path.realpath(where[-1])]
    return temp_path("\n".join([database.vendor, *where]))
