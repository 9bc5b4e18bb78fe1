"""The ways to reach a Redis, and what a call does when its connection fails."""

import asyncio
import random
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis
import valkey

from ratelimits.conf import get_conf
from ratelimits.core.orders import Action
from ratelimits.stores.base import StoreError
from ratelimits.stores.config import shared_store
from ratelimits.stores.redis import connections
from ratelimits.stores.redis.connections import MAX_CONNECTIONS
from tests.servers import Redis, free_port, program
from tests.sites import ROOT
from tests.support.stores import acharge, charge, new_key, open_store, order
from tests.topologies import Cluster, Relay, sentinel_cache

DJANGO_REDIS, DJANGO = "django_redis.cache.RedisCache", "django.core.cache.backends.redis.RedisCache"
VALKEY, ASYNC_VALKEY = "django_valkey.cache.ValkeyCache", "django_valkey.async_cache.cache.AsyncValkeyCache"
backends = pytest.mark.parametrize("backend", [DJANGO_REDIS, DJANGO, VALKEY, ASYNC_VALKEY])


def counts(store):
    """Whether everything that we ask of a store works."""
    key = new_key()
    store.probe()
    store.edit(key, lambda old: b"text", 60)
    lefts = [charge(store, key).left, asyncio.run(acharge(store, key)).left]
    return (lefts, store.read([key]), store.find(key[:-1], 9)[0]) == ([99, 98], [b"text"], key)


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    path = str(tmp_path_factory.mktemp("tls") / "loopback")
    new = ["req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-subj", "/CN=tests"]
    files = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", f"{path}.key", "-out", f"{path}.crt"]
    subprocess.run([program("openssl"), *new, *files], check=True, capture_output=True)
    return {"ssl_ca_certs": f"{path}.crt", "ssl_certfile": f"{path}.crt", "ssl_keyfile": f"{path}.key"}


def tls(certificate, port):
    authority, own, key = certificate.values()
    return ["--tls-port", port, "--tls-ca-cert-file", authority, "--tls-cert-file", own, "--tls-key-file", key]


@backends
def test_tls_with_a_client_certificate(tmp_path, certificate, backend):
    with Redis(tmp_path, *tls(certificate, port := free_port())):
        options = certificate if backend == DJANGO else {"CONNECTION_POOL_KWARGS": certificate}
        assert counts(open_store({"BACKEND": backend, "LOCATION": f"rediss://127.0.0.1:{port}/2", "OPTIONS": options}))
        with pytest.raises(StoreError, match="CERTIFICATE_VERIFY_FAILED"):
            open_store({"BACKEND": backend, "LOCATION": f"rediss://127.0.0.1:{port}/3"}).probe()


@pytest.mark.parametrize("backend", [DJANGO_REDIS, VALKEY])
def test_sentinel_with_tls_and_passwords_of_its_own(tmp_path, certificate, backend):
    port, watcher_port = free_port(), free_port()
    config = f"sentinel monitor main 127.0.0.1 {port} 1\nsentinel auth-pass main data\nrequirepass watch\n"
    watcher = Redis(tmp_path, "--sentinel", *tls(certificate, watcher_port), "--tls-replication", "yes", config=config)
    with Redis(tmp_path, *tls(certificate, port), "--requirepass", "data"), watcher:
        cache = sentinel_cache(
            [free_port(), watcher_port],  # The first is down.
            "redis://main/5",
            PASSWORD="data",
            SENTINEL_KWARGS={"password": "watch", "ssl": True, **certificate},
            CONNECTION_POOL_KWARGS={"connection_class": redis.SentinelManagedSSLConnection, **certificate},
        )
        if backend == VALKEY:
            cache["BACKEND"] = VALKEY
            cache["OPTIONS"]["CLIENT_CLASS"] = "django_valkey.client.SentinelClient"
            cache["OPTIONS"]["CONNECTION_FACTORY"] = "django_valkey.pool.SentinelConnectionFactory"
            cache["OPTIONS"]["CONNECTION_POOL_KWARGS"]["connection_class"] = valkey.SentinelManagedSSLConnection
        assert counts(open_store(cache))


@backends
def test_a_unix_socket_and_a_database_number(tmp_path_factory, backend):
    folder = tmp_path_factory.mktemp("unix")
    with Redis(folder, "--unixsocket", folder / "s") as server:
        assert counts(open_store({"BACKEND": backend, "LOCATION": f"unix://{folder}/s?db=3"}))
        assert list(server.client.info("keyspace")) == ["db3"]


@backends
def test_the_first_of_several_servers_is_the_primary(redis_server, backend):
    assert counts(open_store({"BACKEND": backend, "LOCATION": [redis_server.url, f"redis://127.0.0.1:{free_port()}"]}))


class SigningInPool(redis.ConnectionPool):
    def __init__(self, **options):
        super().__init__(password="secret", **options)


@pytest.mark.parametrize("pool_class", [SigningInPool, f"{__name__}.SigningInPool"])
def test_the_options_of_djangos_backend(tmp_path, pool_class):
    with Redis(tmp_path, "--requirepass", "secret") as server:
        options = {"pool_class": pool_class, "db": 4}
        location = f"redis://127.0.0.1:{server.port};redis://127.0.0.1:{free_port()}"
        assert counts(open_store({"BACKEND": DJANGO, "LOCATION": location, "OPTIONS": options}))


@pytest.mark.parametrize("backend", [VALKEY, ASYNC_VALKEY])
def test_django_valkey_with_its_own_scheme_and_a_password(tmp_path, backend):
    with Redis(tmp_path, "--requirepass", "secret") as server:
        cache = {"BACKEND": backend, "LOCATION": f"valkey://127.0.0.1:{server.port}/1"}
        assert counts(open_store(cache | {"OPTIONS": {"PASSWORD": "secret"}}))


@pytest.mark.slow
def test_a_nat_that_resets_idle_connections_causes_no_failure(redis_server, monkeypatch):
    monkeypatch.setattr(connections, "MAX_IDLE_SECONDS", 0.2)
    with Relay(redis_server, forgets_after=0.5) as relay:
        store = open_store(relay.cache)
        for left in (99, 98, 97):
            assert charge(store, "nat{a}").left == left
            time.sleep(0.6)


@pytest.mark.parametrize("backend", [DJANGO_REDIS, DJANGO, VALKEY])
def test_connections_have_keep_alive_and_the_sites_name_and_connect_function(tmp_path, backend):
    seen = []

    def connect(connection):
        connection.password = "secret"
        connection.on_connect()
        connection.send_command("CLIENT", "GETNAME")
        seen.append((connection.read_response(), connection.socket_keepalive))

    options = {"client_name": "shop", "valkey_connect_func" if backend == VALKEY else "redis_connect_func": connect}
    with Redis(tmp_path, "--requirepass", "secret") as server:
        options = options if backend == DJANGO else {"CONNECTION_POOL_KWARGS": options}
        assert counts(open_store({"BACKEND": backend, "LOCATION": server.url, "OPTIONS": options}))
    assert seen == [(b"shop", True)]


@pytest.mark.slow
def test_the_acl_in_the_docs_is_enough(tmp_path):
    [rule] = [line for line in (ROOT / "docs/stores.md").read_text().splitlines() if line.startswith("ACL SETUSER")]
    with Cluster(tmp_path) as cluster, Redis(tmp_path) as single:
        for server in (single, *cluster.nodes):
            server.client.execute_command(*rule.split())
        login = "redis://ratelimits:PASSWORD@127.0.0.1:{}".format
        cache = single.cache | {"LOCATION": login(single.port) + "/1"}
        for store in open_store(cache), open_store(CLUSTER=login(cluster.nodes[0].port)):
            assert counts(store)
            assert "PASSWORD" not in store.description
            asyncio.run(long_ledger(store, new_key()))


async def long_ledger(store, key):
    """Long enough to be written in place, and then emptied."""
    for second in range(1, 100):
        await store.run([(key, order("1000/hour"))], True, 1_800_000_000_000 + second * 1000)
    await store.run([(key, order("1000/hour", action=Action.CLEAR))], True)


def test_sites_with_different_prefixes_never_meet(redis_server):
    stores = [open_store(redis_server.cache | {"KEY_PREFIX": prefix}) for prefix in ("", "a", "a*", "ab")]
    for number, store in enumerate(stores):
        assert charge(store, "same{key}").left == 99
        assert store.read(["document"]) == [None]
        store.edit("document", lambda old: b"x", 60)
        charge(store, f"own{{{number}}}")
    assert [store.find("own", 9) for store in stores] == [[f"own{{{number}}}"] for number in range(4)]


def test_a_call_that_timed_out_is_not_sent_again_and_its_reply_answers_no_other(redis_server):
    store = open_store(redis_server.cache, TIMEOUT=1)
    charge(store, "late{a}")
    redis_server.freeze()
    with pytest.raises(StoreError, match="did not answer"):
        charge(store, "late{a}")
    redis_server.thaw()
    assert charge(store, "other{a}", "7/hour").left == 6
    assert charge(store, "late{a}").left == 97


def test_a_cancelled_call_leaves_no_reply_behind(redis_server):
    store = open_store(redis_server.cache)
    charge(store, "late{a}")
    redis_server.freeze()
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(store.run([("late{a}", order("100/hour"))], True), 0.05))
    redis_server.thaw()
    assert charge(store, "other{a}", "7/hour").left == 6


def test_a_call_cut_in_mid_reply_is_not_sent_again(redis_server):
    with Relay(redis_server) as relay:
        store = open_store(relay.cache)
        charge(store, "cut{a}")
        relay.cutting = True
        with pytest.raises(StoreError, match="closed by server"):
            charge(store, "cut{a}")
        relay.cutting = False
        assert charge(store, "cut{a}").left == 97


def test_connections_are_reused_and_bounded(redis_server):
    store = open_store(redis_server.cache)
    redis_server.client.client_pause(300)
    with ThreadPoolExecutor(100) as pool:
        assert sum(pool.map(lambda _: charge(store, "busy{a}").refused, range(400))) == 300
    others = redis_server.client.info("stats")["total_connections_received"] - MAX_CONNECTIONS
    assert others <= 2  # The test's own client, and the look at whether the server had started.


def test_garbage_under_our_keys_reads_as_an_empty_budget(redis_server):
    store, client, dice = open_store(redis_server.cache), redis_server.client, random.Random(0)
    for rate in ("5/hour", "5/hour bucket", "5 at once"):
        for size in (0, 1, 39, 40, 41, 48, 49, 52, 256, 257, 5000):
            for value in (bytes(size), b"\xff" * size, b"x" * size):
                client.set("rl1:junk{a}", value)
                assert [charge(store, "junk{a}", rate).left for _ in range(2)] == [4, 3], (rate, value)
                assert client.pttl("rl1:junk{a}") > 0
            for _ in range(20):  # Now and then these spell a full bucket, which drains like any other.
                client.set("rl1:junk{a}", dice.randbytes(size))
                assert 0 <= charge(store, "junk{a}", rate).left <= 4


def test_a_document_of_the_wrong_type_is_replaced(redis_server):
    store = open_store(redis_server.cache)
    redis_server.client.lpush("rl1:{documents}name", "x")
    store.edit("name", lambda old: old or b"new", 60)
    assert store.read(["name"]) == [b"new"]


def test_an_edit_is_one_trip_unless_the_document_has_changed_meanwhile(redis_server):
    store = open_store(redis_server.cache)
    store.edit("name", lambda old: b"a", 60)
    redis_server.client.config_resetstat()
    store.edit("name", lambda old: old + b"b", 60)
    commands = redis_server.client.info("commandstats")
    assert commands["cmdstat_eval"]["calls"] == 1
    assert "cmdstat_mget" not in commands

    open_store(redis_server.cache).edit("name", lambda old: old + b"c", 60)
    store.edit("name", lambda old: old[:2], 60)  # This would change nothing in what the store last wrote.
    assert store.read(["name"]) == [b"ab"]

    redis_server.client.flushall()
    store.edit("name", lambda old: old or b"new", 60)
    assert store.read(["name"]) == [b"new"]


def test_settings_that_cannot_be_used_are_an_outage():
    options = {"CLIENT_CLASS": "django_redis.client.ShardClient"}
    store = open_store({"BACKEND": DJANGO_REDIS, "LOCATION": [f"redis://127.0.0.1:{free_port()}"], "OPTIONS": options})
    for call in (store.probe, lambda: store.read(["a"]), lambda: store.find("a", 1), lambda: store.edit("a", bytes, 1)):
        with pytest.raises(StoreError, match="settings cannot be used"):
            call()


@backends
def test_a_password_that_breaks_the_url_is_not_quoted(settings, backend):
    settings.CACHES = {"default": {"BACKEND": backend, "LOCATION": "redis://:hunter2/x@127.0.0.1:1/0"}}
    with pytest.raises(StoreError, match="Percent-encode") as raised:
        shared_store(get_conf()).probe()
    assert "hunter2" not in str(raised.value)
