"""The Redis server that the site's settings name."""

from collections.abc import Mapping
from typing import Any

import redis
from django.conf import settings
from django.core.cache import caches
from django.core.cache.backends.redis import RedisCache
from django.utils.module_loading import import_string
from django_redis.cache import RedisCache as DjangoRedisCache
from redis.backoff import NoBackoff
from redis.retry import Retry
from redis.sentinel import SentinelConnectionPool

from ratelimits.conf import Conf
from ratelimits.stores.base import Store
from ratelimits.stores.redis.cluster import Cluster, Node
from ratelimits.stores.redis.connections import Pool
from ratelimits.stores.redis.store import RedisStore

# Of the cache's options we take only those that say where the server is and how to get in.
_WAY_IN = ("host", "port", "path", "db", "username", "password", "credential_provider", "client_name", "ssl_")


def redis_store(conf: Conf, alias: str) -> Store | None:
    """None where the settings name no Redis. It does not connect, and raises if the settings cannot be used."""
    params = settings.CACHES[alias]
    prefix = f"{params['KEY_PREFIX']}:" if params.get("KEY_PREFIX") else ""
    if conf.cluster:
        return _cluster_store(redis.ConnectionPool.from_url(conf.cluster), prefix, conf.timeout)
    if not issubclass(import_string(params["BACKEND"]), RedisCache | DjangoRedisCache):
        return None
    cache: Any = caches.create_connection(alias)
    client = cache._cache if isinstance(cache, RedisCache) else cache.client
    return _redis_store(client.get_client(write=True).connection_pool, prefix, conf.timeout)


def _options(theirs: Mapping[str, Any], timeout: float) -> dict[str, Any]:
    patience = {"socket_timeout": timeout, "socket_connect_timeout": timeout, "retry": Retry(NoBackoff(), 0)}
    return {key: value for key, value in theirs.items() if key.startswith(_WAY_IN)} | patience | {"protocol": 2}


def _cluster_store(pool: Any, prefix: str, timeout: float) -> RedisStore:
    options = _options(pool.connection_kwargs, timeout)

    def new_pool(node: Node) -> Pool:
        return Pool(lambda: pool.connection_class(**options | {"host": node[0], "port": node[1]}), timeout)

    seed = options.get("host", "localhost"), options.get("port", 6379)
    # Braces in the prefix would become the hash tag, and put every budget on one node.
    prefix = prefix.replace("{", "(").replace("}", ")")
    cluster = Cluster(seed, new_pool)
    return RedisStore(cluster.pool(seed), prefix, "Redis Cluster at {}:{}".format(*seed), cluster)


def _redis_store(pool: Any, prefix: str, timeout: float) -> RedisStore:
    options = _options(pool.connection_kwargs, timeout)
    if not isinstance(pool, SentinelConnectionPool):
        where = options.get("path") or f"{options.get('host', 'localhost')}:{options.get('port', 6379)}"
        connections = Pool(lambda: pool.connection_class(**options), timeout)
        return RedisStore(connections, prefix, f"Redis at {where}")

    known = [client.connection_pool.connection_kwargs for client in pool.sentinel_manager.sentinels]
    theirs = pool.sentinel_manager.sentinel_kwargs
    sentinel: Any = redis.Sentinel(  # type: ignore[no-untyped-call]
        [(each["host"], each["port"]) for each in known],
        min_other_sentinels=pool.sentinel_manager.min_other_sentinels,
        sentinel_kwargs=_options(theirs, timeout) | {"ssl": theirs.get("ssl", False)},
    )
    plain = redis.SSLConnection if issubclass(pool.connection_class, redis.SSLConnection) else redis.Connection

    def to_primary() -> redis.Connection:
        host, port = sentinel.discover_master(pool.service_name)
        return plain(**options | {"host": host, "port": port})

    return RedisStore(Pool(to_primary, timeout), prefix, f"Redis {pool.service_name!r}, through Sentinel")
