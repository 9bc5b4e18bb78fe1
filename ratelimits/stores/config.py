"""Which store the site's settings ask for."""

from pathlib import Path

from django.conf import settings
from django.core.cache.backends.memcached import BaseMemcachedCache
from django.db import connections
from django.utils.module_loading import import_string

from ratelimits.conf import Conf
from ratelimits.stores.base import Store, Unusable
from ratelimits.stores.cache import CacheStore
from ratelimits.stores.redis.config import redis_store
from ratelimits.stores.sqlite import LocalStore
from ratelimits.stores.sqlite_file import default_path


def shared_store(conf: Conf) -> Store | None:
    """The store that the settings name, or None where only the local file will do. It does not connect."""
    alias = conf.cache or "default"
    try:
        return _shared_store(conf, alias)
    except Exception as error:  # Each backend has its own, and a web server runs no system checks.
        name = "Redis Cluster" if conf.cluster else f"cache {alias!r}"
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
    if conf.cache or issubclass(import_string(settings.CACHES[alias]["BACKEND"]), BaseMemcachedCache):
        return CacheStore(alias, conf.timeout)
    return None


def local_store(conf: Conf, database: str) -> LocalStore:
    if conf.local_path:
        return LocalStore(Path(conf.local_path))
    connection = connections[database]
    where = [str(connection.settings_dict[key]) for key in ("HOST", "PORT", "NAME")]
    if connection.vendor == "sqlite":
        where = [str(Path(where[-1]).resolve())]
    return LocalStore(default_path("\n".join([connection.vendor, *where])))
