"""Finding a key's node while a cluster changes."""

import asyncio
from contextlib import suppress
from types import SimpleNamespace

import pytest
from redis.crc import key_slot

from ratelimits.stores.base import StoreError
from ratelimits.utils.aio import run_sync
from tests.helpers import make_policy
from tests.servers import wait_until
from tests.support.commands import run
from tests.support.stores import charge, decide, new_key, open_store, order
from tests.topologies import Cluster, Relay


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as running:
        yield running


def key_on(cluster, number):
    return next(key for key in iter(new_key, None) if cluster.node_of(key) is cluster.nodes[number])


def test_budgets_spread_over_the_nodes_even_with_braces_in_the_prefix(cluster):
    store = open_store({"BACKEND": "unused", "KEY_PREFIX": "{site}"}, CLUSTER=cluster.url)
    for number in range(3):
        charge(store, key_on(cluster, number))
    assert [len(node.client.keys("?site*")) for node in cluster.nodes] == [1, 1, 1]


def test_a_decision_over_several_nodes_may_overcount_but_admits_no_more(cluster):
    store, rates = open_store(CLUSTER=cluster.url), ("9/hour", "2/hour", "9/hour")
    entries = [(key_on(cluster, number), order(rate, policy=number)) for number, rate in enumerate(rates)]
    answers = [[seen[:2] for seen in run_sync(decide(store, entries))] for _ in range(3)]
    assert answers == [[(0, 8), (0, 1), (0, 8)], [(0, 7), (0, 0), (0, 7)], [(0, 6), (1, 0)]]


@pytest.mark.parametrize(
    "backend",
    [
        "django_redis.cache.RedisCache",
        "django.core.cache.backends.redis.RedisCache",
        "django_valkey.cluster_cache.cache.ClusterValkeyCache",
    ],
)
def test_a_cache_that_points_at_a_node_counts_in_the_cluster(cluster, backend):
    def new_store():
        """Each kind of call may be a process's first."""
        return open_store({"BACKEND": backend, "LOCATION": cluster.url, "KEY_PREFIX": backend})

    entries = [(key_on(cluster, number), order("9/hour", policy=number)) for number in range(3)]
    assert [seen.left for seen in run_sync(decide(new_store(), entries))] == [8, 8, 8]
    assert [seen.left for seen in asyncio.run(decide(new_store(), entries, aio=True))] == [7, 7, 7]
    assert new_store().find("budget", 9) == sorted(key for key, _ in entries)
    new_store().edit("name", lambda old: b"text", 60)
    assert new_store().read(["name"]) == [b"text"]


def test_a_ban_is_decided_with_its_budgets(cluster, count_in, db, client):
    count_in(SimpleNamespace(cache={"BACKEND": "django.core.cache.backends.redis.RedisCache", "LOCATION": cluster.url}))
    make_policy("a", "9/min", routes="/**", per="route")
    make_policy("b", "2/min", "9/day", routes="/**", per="ip", counts="failures", statuses=404, ban="1h")
    assert [client.get("/.env").get("Retry-After") for _ in range(3)] == [None, None, "3600"]
    assert "Redis Cluster" in run("status") and "ip:127.0.0.1 b banned" in run("activity")


def test_a_cluster_that_takes_a_servers_place_is_used_without_a_restart(cluster, redis_server):
    entries = [(key_on(cluster, number), order("9/hour", policy=number)) for number in range(3)]
    with Relay(redis_server) as relay:
        (store := open_store(relay.cache)).probe()
        relay.target = "127.0.0.1", cluster.nodes[0].port
        redis_server.stop()
        wait_until(lambda: not_failing(lambda: run_sync(store.run(entries, aio=False))))
        assert store.description.startswith("Redis Cluster")


def not_failing(call):
    with suppress(StoreError):
        return call()


def test_a_frozen_node_gets_a_call_once_and_fails_the_probe(cluster):
    store, key = open_store(CLUSTER=cluster.url, TIMEOUT=1), key_on(cluster, 2)
    charge(store, key)
    cluster.nodes[2].freeze()
    try:
        for call in (lambda: charge(store, key), store.probe):
            with pytest.raises(StoreError):
                call()
    finally:
        cluster.nodes[2].thaw()
    store.probe()
    assert charge(store, key).left == 97


def test_counts_follow_a_slot_that_moves(cluster):
    store, key = open_store(CLUSTER=cluster.url), key_on(cluster, 0)
    slot, (source, target, _) = key_slot(key.encode()), cluster.nodes
    assert charge(store, key).left == 99
    target.client.execute_command("CLUSTER", "SETSLOT", slot, "IMPORTING", source.id)
    source.client.execute_command("CLUSTER", "SETSLOT", slot, "MIGRATING", target.id)
    source.client.migrate("127.0.0.1", target.port, f"rl1:{key}", 0, 20_000)
    assert charge(store, key).left == 98
    with pytest.raises(StoreError, match="being moved"):  # Redis runs nothing whose keys are not all in one place.
        run_sync(store.run([(key, order("100/hour")), (f"new{key}", order("100/hour"))], False))
    for node in (target, source):
        node.client.execute_command("CLUSTER", "SETSLOT", slot, "NODE", target.id)
    assert charge(store, key).left == 97


@pytest.mark.slow
def test_a_replica_takes_over_from_the_node_in_the_url(tmp_path):
    with Cluster(tmp_path) as cluster:
        replica = cluster.add_replica(cluster.nodes[0])
        store, key = open_store(CLUSTER=cluster.url), key_on(cluster, 0)
        charge(store, key)
        wait_until(lambda: replica.client.keys(f"*{key}"))
        cluster.nodes[0].stop()
        with pytest.raises(StoreError):
            charge(store, key)
        replica.client.execute_command("CLUSTER", "FAILOVER", "TAKEOVER")
        cluster.nodes[0] = replica
        for node in cluster.nodes:
            wait_until(lambda node=node: b"slave" not in node.client.execute_command("CLUSTER", "NODES"))
        wait_until(cluster.is_healthy)
        store.probe()
        assert charge(store, key).left == 98
