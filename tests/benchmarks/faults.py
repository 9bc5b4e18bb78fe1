"""What callers notice when the store fails under load: 4 gunicorn workers, 8 clients, the default ``TIMEOUT``."""

import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from ratelimits.conf import Conf
from tests.benchmarks.harness import print_table
from tests.servers import Memcached, Redis, wait_until
from tests.support import ways
from tests.support.outages import make_site, states, wait_for_recovery
from tests.topologies import Cluster, sentinel

WORKERS, OUTAGE_SECONDS = 4, 3
SPREAD = "make_policy('spread', '1000000/hour', routes='/named', per='route')"


@contextmanager
def serving(folder, cache=None, **limits):
    with make_site(folder, cache, {"TIMEOUT": Conf.timeout, **limits}, SPREAD).gunicorn(workers=WORKERS) as web:
        states(web, WORKERS)
        yield web


def measure(name, web, failure):
    """The store is back once the failure's context ends; counting is back once the last worker has logged so."""
    wait_for_recovery(web, WORKERS)
    logged = len(web.log())
    with web.load("/named", clients=8) as results:
        time.sleep(0.5)
        with failure:
            time.sleep(OUTAGE_SECONDS)
        returned = time.monotonic()
        wait_until(lambda: (log := web.log()[logged:]).count("is back") == log.count("has failed"))
        back = time.monotonic() - returned
        time.sleep(1)
    seconds = [took for _, took in results]
    errors, slow = sum(status != 200 for status, _ in results), sum(took > 0.2 for took in seconds)
    return name, len(results), errors, slow, max(seconds) * 1000, f"{back:.1f}"


@contextmanager
def failing_over(group):
    group.primary.stop()
    yield
    wait_until(lambda: group.replica.client.role()[0] == b"master")


def rows(folder):
    with Redis(folder) as server, serving(folder / "redis", server.cache) as web:
        for way in ways.WAYS:
            yield measure(f"Redis {way.__name__.replace('_', ' ')}", web, way(server))
    with sentinel(folder) as group, serving(folder / "sentinel", group.cache) as web:
        yield measure("Sentinel's primary killed", web, failing_over(group))
    with Cluster(folder) as cluster, serving(folder / "cluster", CLUSTER=cluster.url) as web:
        node = next(node for node in cluster.nodes if web.get("/named") and node.client.keys("*:3600{*"))
        for way in (ways.frozen, ways.stopped):
            yield measure(f"A cluster's node {way.__name__}", web, until_healthy(way(node), cluster))
    with Memcached(folder) as server, serving(folder / "memcached", server.cache) as web:
        for way in (ways.frozen, ways.stopped):
            yield measure(f"memcached {way.__name__}", web, way(server))


@contextmanager
def until_healthy(failure, cluster):
    with failure:
        yield
    wait_until(cluster.is_healthy)


def main():
    head = ["Fault", "Requests", "Not 200", "Took over 0.2 s", "Longest (ms)", "Counting back after (s)"]
    with tempfile.TemporaryDirectory() as name:
        print_table(head, list(rows(Path(name))))


if __name__ == "__main__":
    main()
