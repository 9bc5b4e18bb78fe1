"""Sentinel and Cluster under load."""

import pytest

from tests.servers import wait_until
from tests.support import ways
from tests.support.outages import (
    THREADS,
    WORKERS,
    assert_bounded,
    assert_exact,
    make_site,
    new_path,
    states,
    wait_for_more,
    wait_for_recovery,
)
from tests.topologies import Cluster, sentinel

pytestmark = pytest.mark.live


def test_a_sentinel_failover(tmp_path):
    with sentinel(tmp_path) as group, make_site(tmp_path, group.cache).gunicorn(*THREADS, workers=WORKERS) as web:
        states(web)
        assert_exact(web)
        with web.load(new_path()) as results:
            wait_for_more(results, 40)
            wait_until(lambda: len(group.replica.client.keys("rl1:*:3600{*")) == 2)
            group.primary.stop()
            wait_until(lambda: group.replica.client.role()[0] == b"master", 60)
            wait_until(lambda: web.flood(new_path("refuse"), 12) == {200: 12})
            wait_for_recovery(web)
            wait_for_more(results)
        assert_bounded(results, 2)
        before = len(group.replica.client.keys("rl1:*:3600{*"))
        assert_exact(web)
        assert len(group.replica.client.keys("rl1:*:3600{*")) == before + 1


def test_a_cluster_is_exact_and_outlasts_a_node(tmp_path):
    wide = "make_policy('wide', '100000/day', routes='/hundred/**', per='ip')"
    with (
        Cluster(tmp_path) as cluster,
        make_site(tmp_path, limits={"CLUSTER": cluster.url}, setup=wide).gunicorn(*THREADS) as web,
    ):
        assert web.flood(new_path("hundred"), 1000) == {200: 100, 429: 900}
        with web.load(new_path()) as results:
            with ways.frozen(cluster.nodes[1]):
                wait_until(lambda: web.flood_each(new_path() for _ in range(40)) and web.log().count("has failed") >= 4)
                assert_exact(web)
            wait_for_recovery(web, 4)
            wait_for_more(results)
        assert_bounded(results, 2)
        assert_exact(web)
        assert (web.log().count("has failed"), web.log().count("is back")) == (4, 4), web.log()


def test_a_cache_in_cluster_mode_needs_no_setting(tmp_path):
    wide = "make_policy('wide', '100000/day', routes='/hundred/**', per='ip')"
    with Cluster(tmp_path) as cluster:
        site = make_site(tmp_path, cluster.nodes[0].cache, setup=wide)
        with site.gunicorn(*THREADS, workers=WORKERS) as web:
            assert web.flood(new_path("hundred"), 300) == {200: 100, 429: 200}
            assert "has failed" not in web.log()
        cluster.nodes[2].client.config_set("maxmemory", "1gb", "maxmemory-policy", "allkeys-lfu")
        shown = site.manage("ratelimits", "status").stdout
    assert "Counts are kept in: Redis Cluster at" in shown
    assert "maxmemory-policy allkeys-lfu" in shown
