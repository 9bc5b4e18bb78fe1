"""The Redis server that the site's settings name."""

import socket
from collections.abc import Mapping
from inspect import iscoroutinefunction, signature
from typing import Any

import redis
from django.conf import settings
from django.core.cache import caches
from django.core.cache.backends.redis import RedisCache
from django.utils.module_loading import import_string
from django.utils.translation import gettext_noop
from django_redis.cache import RedisCache as DjangoRedisCache
from redis.backoff import NoBackoff
from redis.retry import Retry

from ratelimits.conf import Conf
from ratelimits.core.translation import Translatable
from ratelimits.stores.base import Store
from ratelimits.stores.redis.cluster import Cluster, Node
from ratelimits.stores.redis.connections import Pool
from ratelimits.stores.redis.store import RedisStore

# Of the cache's options we take only those that say where the server is and how to get in.
_ADDRESS = ("host", "port", "path", "db", "ssl_", "socket_keepalive_options")
_SIGN_IN = ("username", "password", "credential_provider", "client_name", "redis_connect_func")
# Probe a connection after 15 idle seconds, and not the system's two hours. macOS has no such option.
_KEEPALIVE = {socket.TCP_KEEPIDLE: 15} if hasattr(socket, "TCP_KEEPIDLE") else {}


def redis_store(conf: Conf, alias: str) -> Store | None:
    """None where the settings name no Redis. It does not connect, and raises if the settings cannot be used."""
    params = settings.CACHES[alias]
    prefix = f"{params['KEY_PREFIX']}:" if params.get("KEY_PREFIX") else ""
    if conf.cluster:
        # Braces in the prefix would become the hash tag, and put every budget on one node.
        prefix = prefix.replace("{", "(").replace("}", ")")
        store = _direct_store(redis.ConnectionPool.from_url(conf.cluster), prefix, conf.timeout)
        store.use_cluster()
        return store
    pool = _cache_pool(alias, params)
    if not pool:
        return None
    make_store = _sentinel_store if hasattr(pool, "sentinel_manager") else _direct_store
    return make_store(pool, prefix, conf.timeout)


def _cache_pool(alias: str, params: Mapping[str, Any]) -> Any:
    """The cache's pool of connections to its primary, which we read for its options. None for other backends."""
    backend = import_string(params["BACKEND"])
    is_valkey = any(each.__module__.startswith("django_valkey.") for each in backend.__mro__)
    if not is_valkey and not issubclass(backend, RedisCache | DjangoRedisCache):
        return None
    cache: Any = caches.create_connection(alias)
    if is_valkey:
        return _valkey_pool(cache.client.connection_factory, params["LOCATION"])
    client = cache._cache if isinstance(cache, RedisCache) else cache.client
    return client.get_client(write=True).connection_pool


def _valkey_pool(factory: Any, location: str | list[str]) -> Any:
    """A new pool of django-valkey's sync, async or cluster backend, changed to name redis-py's class and options."""
    import valkey

    url = location.split(",")[0] if isinstance(location, str) else next(iter(location))
    pool = factory.get_connection_pool(factory.make_connection_params(url))
    options = pool.connection_kwargs
    kinds = {each.__name__ for each in pool.connection_class.__mro__}
    if issubclass(factory.base_client_cls, valkey.ValkeyCluster):  # A cluster's client keeps its options apart.
        options.update(factory.base_client_cls_kwargs)
    on_connect = options.get("valkey_connect_func")
    if on_connect and not iscoroutinefunction(on_connect):
        options["redis_connect_func"] = on_connect
    if "SSLConnection" in kinds or options.get("ssl"):
        pool.connection_class = redis.SSLConnection
        default = signature(valkey.SSLConnection).parameters["ssl_check_hostname"].default  # redis-py's differs.
        options.setdefault("ssl_check_hostname", default)
    else:
        pool.connection_class = redis.UnixDomainSocketConnection if "path" in options else redis.Connection
    return pool


def _options(theirs: Mapping[str, Any], timeout: float) -> dict[str, Any]:
    taken = {key: value for key, value in theirs.items() if key.startswith(_ADDRESS + _SIGN_IN)}
    ours = {"socket_timeout": timeout, "socket_connect_timeout": timeout, "retry": Retry(NoBackoff(), 0), "protocol": 2}
    keepalive = {} if "path" in taken else {"socket_keepalive": True, "socket_keepalive_options": _KEEPALIVE}
    return keepalive | taken | ours


def _at(place: str) -> Translatable:
    return Translatable(gettext_noop("Redis at %(place)s"), place=place)


def _direct_store(pool: Any, prefix: str, timeout: float) -> RedisStore:
    options = _options(pool.connection_kwargs, timeout)
    if path := options.get("path"):
        return RedisStore(Pool(lambda: pool.connection_class(**options), timeout), prefix, _at(path))

    seed = options.get("host", "localhost"), options.get("port", 6379)

    def new_pool(node: Node) -> Pool:
        address = {} if node == seed else {"host": node[0], "port": node[1]}
        return Pool(lambda: pool.connection_class(**options | address), timeout)

    cluster = Cluster(seed, new_pool)
    return RedisStore(cluster.pool(seed), prefix, _at("{}:{}".format(*seed)), cluster)


def _sentinel_store(pool: Any, prefix: str, timeout: float) -> RedisStore:
    options = _options(pool.connection_kwargs, timeout)
    manager = pool.sentinel_manager
    known = [client.connection_pool.connection_kwargs for client in manager.sentinels]
    theirs = {"ssl_check_hostname": known[0].get("ssl_check_hostname", True), **manager.sentinel_kwargs}
    sentinel: Any = redis.Sentinel(  # type: ignore[no-untyped-call,unused-ignore]
        [(each["host"], each["port"]) for each in known],
        min_other_sentinels=manager.min_other_sentinels,
        sentinel_kwargs=_options(theirs, timeout) | {"ssl": theirs.get("ssl", False)},
    )
    connection_class = (
        redis.SSLConnection if issubclass(pool.connection_class, redis.SSLConnection) else redis.Connection
    )

    def to_primary() -> redis.Connection:
        host, port = sentinel.discover_master(pool.service_name)
        return connection_class(**options | {"host": host, "port": port})

    description = Translatable(gettext_noop("Redis %(name)r, through Sentinel"), name=pool.service_name)
    return RedisStore(Pool(to_primary, timeout), prefix, description)
