"""Each way that Redis fails, under load from several workers."""

import json
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest

from tests.servers import Redis, wait_until
from tests.support import crowd, ways
from tests.support.outages import (
    LIMIT,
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
from tests.topologies import Relay

pytestmark = pytest.mark.live


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Redis(tmp_path_factory.mktemp("redis")) as running:
        yield running


@pytest.fixture(scope="module")
def site(tmp_path_factory, server):
    return make_site(tmp_path_factory.mktemp("site"), server.cache)


@pytest.fixture(scope="module")
def web(site):
    with site.gunicorn(*THREADS, workers=WORKERS) as running:
        states(running)
        yield running


def assert_counts_on(server, web):
    before = set(server.client.keys("rl1:*:3600{*"))
    assert_exact(web)
    assert len(set(server.client.keys("rl1:*:3600{*")) - before) == 1


def go_through(web, server, failure, workers=WORKERS, budgets=2):
    logged = len(web.log())
    with web.load(new_path()) as results:
        wait_for_more(results, 5)
        with failure:
            wait_until(lambda: web.flood(new_path(), 12) and web.log()[logged:].count("has failed") >= workers)
            assert_exact(web)
            assert web.flood(new_path("allow"), LIMIT * 2) == {200: LIMIT * 2}
            refusal = web.get(new_path("refuse"))
            assert (refusal.status, refusal.headers["Retry-After"]) == (503, "1")
        wait_for_recovery(web, workers)
        wait_for_more(results)
    assert_bounded(results, budgets)
    assert_counts_on(server, web)
    log = web.log()[logged:]
    assert (log.count("has failed"), log.count("is back"), log.count("Traceback")) == (workers, workers, 0), log


@pytest.mark.parametrize("way", [pytest.param(ways.stopped, marks=pytest.mark.quick), *ways.WAYS[1:]])
def test_limits_hold_through_an_outage(web, server, way):
    go_through(web, server, way(server), budgets=3 if way is ways.stopped else 2)


@pytest.mark.parametrize("kind", ["uvicorn", "gevent", "gevent, preloaded"])
def test_other_kinds_of_worker(site, server, kind):
    (site.folder / "patch.py").write_text("from gevent import monkey\nmonkey.patch_all()")
    options = ["--preload", "-c", "patch.py"] if "preloaded" in kind else []
    with site.uvicorn() if kind == "uvicorn" else site.gunicorn("-k", "gevent", *options, workers=1) as web:
        assert web.flood(new_path("hundred"), 300, clients=60) == {200: 100, 429: 200}
        go_through(web, server, ways.frozen(server), workers=1)


@pytest.mark.parametrize("kind", ["gevent", "threads", "asgi"])
def test_a_distant_redis_serves_more_clients_than_there_are_connections(tmp_path, server, kind):
    patch = ["-m", "gevent.monkey"] if kind == "gevent" else []
    command = [sys.executable, *patch, crowd.__file__, "asgi" if kind == "asgi" else "wsgi", new_path()]
    with Relay(server, delay=0.05) as relay:
        site = make_site(tmp_path, relay.cache)
        # Linux shares the CPU out by session. In the test run's own, the other tests' processes could starve it.
        done = subprocess.run(
            command, env=site.env, capture_output=True, text=True, timeout=300, start_new_session=True
        )
    assert (done.returncode, "has failed" in done.stderr) == (0, False), done.stderr[-2000:]
    clients = json.loads(done.stdout)
    assert {status for statuses in clients for status in statuses} == {200, 429}
    assert sum(statuses.count(200) for statuses in clients) == LIMIT
    assert min(map(len, clients)) >= max(map(len, clients)) // 3


def test_a_gevent_worker_notices_that_its_idle_connections_were_cut(site, server):
    with site.gunicorn("-k", "gevent", workers=1) as web:
        for _ in range(3):
            assert_exact(web)
            server.client.client_kill_filter(_type="normal")
        assert "has failed" not in web.log()


def test_replies_cut_in_the_middle(tmp_path, server):
    @contextmanager
    def cutting():
        relay.cutting = True
        yield
        relay.cutting = False

    with Relay(server) as relay, make_site(tmp_path, relay.cache).gunicorn(*THREADS, workers=WORKERS) as web:
        go_through(web, server, cutting())


def test_flushed_scripts_and_idle_connections_cut_cost_no_count(web, server):
    path, logged = new_path(), len(web.log())
    for _ in range(4):
        assert web.flood(path, LIMIT // 4) == {200: LIMIT // 4}
        server.client.script_flush()
        server.client.client_kill_filter(_type="normal")
    assert web.flood(path, 10) == {429: 10}
    assert "has failed" not in web.log()[logged:]


def test_a_key_of_the_wrong_type_is_replaced(web, server):
    before, path = set(server.client.keys("rl1:*:3600{*")), new_path()
    web.get(path)
    [key] = set(server.client.keys("rl1:*:3600{*")) - before
    server.client.pipeline().delete(key).lpush(key, "x").execute()
    assert web.flood(path, LIMIT * 2) == {200: LIMIT, 429: LIMIT}
    assert server.client.ttl(key) > 0


def test_a_site_starts_and_takes_edits_while_redis_is_down(site, server):
    with ways.stopped(server), site.gunicorn(workers=WORKERS) as web:
        assert_exact(web)
        site.python("make_policy('new', '3/hour', routes='/new/{key}', per='url:key')")
        time.sleep(2)
        assert web.flood(new_path("new"), 12) == {200: 3, 429: 9}
