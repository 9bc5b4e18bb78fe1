"""Which store the site's settings ask for."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import redis
from django.conf import settings
from django.core.cache import caches
from django.core.cache.backends.memcached import BaseMemcachedCache
from django.core.cache.backends.redis import RedisCache
from django.db import connections
from django.utils.module_loading import import_string
from django_redis.cache import RedisCache as DjangoRedisCache
from redis.backoff import NoBackoff
from redis.retry import Retry
from redis.sentinel import SentinelConnectionPool

from ratelimits.conf import Conf
from ratelimits.stores.base import Store, Unusable
from ratelimits.stores.cache import CacheStore
from ratelimits.stores.redis.cluster import ClusterStore, Node
from ratelimits.stores.redis.connections import Links
from ratelimits.stores.redis.server import RedisStore
from ratelimits.stores.sqlite import LocalStore
from ratelimits.stores.sqlite_file import default_path

# Of the cache's options we take only those that say where the server is and how to get in.
_WAY_IN = ("host", "port", "path", "db", "username", "password", "credential_provider", "client_name", "ssl_")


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
    params = settings.CACHES[alias]
    prefix = f"{params['KEY_PREFIX']}:" if params.get("KEY_PREFIX") else ""
    if conf.cluster:
        return _cluster_store(redis.ConnectionPool.from_url(conf.cluster), prefix, conf.timeout)
    backend = import_string(params["BACKEND"])
    if issubclass(backend, RedisCache | DjangoRedisCache):
        cache: Any = caches.create_connection(alias)
        client = cache._cache if isinstance(cache, RedisCache) else cache.client
        return _redis_store(client.get_client(write=True).connection_pool, prefix, conf.timeout)
    if conf.cache or issubclass(backend, BaseMemcachedCache):
        return CacheStore(alias, conf.timeout)
    return None


def _options(theirs: Mapping[str, Any], timeout: float) -> dict[str, Any]:
    patience = {"socket_timeout": timeout, "socket_connect_timeout": timeout, "retry": Retry(NoBackoff(), 0)}
    return {key: value for key, value in theirs.items() if key.startswith(_WAY_IN)} | patience | {"protocol": 2}


def _cluster_store(pool: Any, prefix: str, timeout: float) -> ClusterStore:
    options = _options(pool.connection_kwargs, timeout)

    def links_to(node: Node) -> Links:
        return Links(lambda: pool.connection_class(**options | {"host": node[0], "port": node[1]}), timeout)

    return ClusterStore((options.get("host", "localhost"), options.get("port", 6379)), links_to, prefix)


def _redis_store(pool: Any, prefix: str, timeout: float) -> RedisStore:
    options = _options(pool.connection_kwargs, timeout)
    if not isinstance(pool, SentinelConnectionPool):
        where = options.get("path") or f"{options.get('host', 'localhost')}:{options.get('port', 6379)}"
        links = Links(lambda: pool.connection_class(**options), timeout)
        return RedisStore(links, prefix, f"Redis at {where}")

    known = [client.connection_pool.connection_kwargs for client in pool.sentinel_manager.sentinels]
    theirs = pool.sentinel_manager.sentinel_kwargs
    sentinel: Any = redis.Sentinel(
        [(each["host"], each["port"]) for each in known],
        min_other_sentinels=pool.sentinel_manager.min_other_sentinels,
        sentinel_kwargs=_options(theirs, timeout) | {"ssl": theirs.get("ssl", False)},
    )
    plain = redis.SSLConnection if issubclass(pool.connection_class, redis.SSLConnection) else redis.Connection

    def to_primary() -> redis.Connection:
        host, port = sentinel.discover_master(pool.service_name)
        return plain(**options | {"host": host, "port": port})

    return RedisStore(Links(to_primary, timeout), prefix, f"Redis {pool.service_name!r}, through Sentinel")


def local_store(conf: Conf, database: str) -> LocalStore:
    if conf.local_path:
        return LocalStore(Path(conf.local_path))
    connection = connections[database]
    where = [str(connection.settings_dict[key]) for key in ("HOST", "PORT", "NAME")]
    if connection.vendor == "sqlite":
        where = [str(Path(where[-1]).resolve())]
    return LocalStore(default_path("\n".join([connection.vendor, *where])))
