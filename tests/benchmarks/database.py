"""The database store: time added beside DRF's throttle on the database cache, a hot budget, a million callers."""

import itertools
import os
import statistics
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

from django.core.management import call_command
from django.db import connection

from tests.benchmarks.harness import ROUNDS, print_table, site_on_redis
from tests.benchmarks.requests import HEAD, PEER_RATES, compare, one, several, take_turns
from tests.databases import MariaDB, Postgres
from tests.servers import wait_until

CALLERS = int(os.environ.get("BENCH_CALLERS", "1000000"))
SERVERS = {"postgres": Postgres, "mariadb": MariaDB}
CACHE = {"BACKEND": "django.core.cache.backends.db.DatabaseCache", "LOCATION": "cache", "OPTIONS": {"MAX_ENTRIES": 1e6}}
SECONDS = 3


def added():
    from ratelimits.stores import get_store, with_failover
    from ratelimits.stores.database import DatabaseStore
    from tests.benchmarks.contenders import Traffic

    def rows(work, traffic, rates, policies, stores):
        peer, ours = traffic.drf(rates), [traffic.ours(entry, policies) for entry in ("middleware", "throttle")]
        take_turns(ours, stores)
        for each in (peer, *ours):  # So that every caller is known.
            each.before()
            each.block(traffic.callers)
        with connection.cursor() as cursor:  # The cache counts its rows at each write.
            yield from compare(work, [peer], ours, rounds=ROUNDS // 3)
            cursor.execute("TRUNCATE cache")

    ours, others = [get_store()], [with_failover(DatabaseStore("default", 5)) for _ in range(3)]
    yield from rows("One limit", Traffic(), PEER_RATES[:1], one(), ours)
    yield from rows("One limit, last charged by another process", Traffic(callers=25), PEER_RATES[:1], one(), others)
    yield from rows("Three policies", Traffic(callers=300), PEER_RATES, several(3), ours)
    yield from rows("A flood", Traffic(callers=1, status=429), ["60/h"], one("60/hour"), ours)


def durable():
    """With Redis as the cache. The peer counts there too, so it loses its counts with the cache."""
    from tests.benchmarks.contenders import Traffic

    traffic = Traffic()
    kinds = {"in Redis": one(), "durable": one("100000/month"), "one of each": one() + one("100000/month")}
    ours = [traffic.ours("middleware", policies, f"ours, {name}") for name, policies in kinds.items()]
    for each in ours:
        each.block(traffic.callers)
    yield from compare("Durable policies", [traffic.drf(PEER_RATES[:1])], ours, rounds=ROUNDS // 3)


def timed_charge(key, rate):
    from ratelimits.stores import get_store
    from tests.support.stores import charge

    started = time.perf_counter()
    assert not charge(get_store().store, key, rate).refused
    return time.perf_counter() - started


def hammer(key, threads, start):
    def client(_):
        time.sleep(max(start - time.time(), 0))
        return [*iter(lambda: time.time() < start + SECONDS and timed_charge(key, "1000000/hour"), False)]

    with ThreadPoolExecutor(threads) as pool:
        return [*itertools.chain(*pool.map(client, range(threads)))]


def hot_budget():
    from ratelimits.stores import get_store
    from tests.support.stores import charge, new_key

    for processes, threads in (1, 32), (4, 8), (32, 1):
        key = new_key()
        connection.close()
        with ProcessPoolExecutor(processes, get_context("fork")) as pool:
            start = time.time() + 1
            work = [pool.submit(hammer, key, threads, start) for _ in range(processes)]
            times = sorted(seconds * 1000 for each in work for seconds in each.result())
        counted = 1_000_000 - charge(get_store().store, key, "1000000/hour", cost=0).left
        milliseconds = (f"{times[int(share * (len(times) - 1))]:.1f}" for share in (0.5, 0.99, 1))
        yield f"{processes} × {threads}", len(times) / SECONDS, *milliseconds, counted - len(times)


def crowds():
    """The second comes after the first's budgets have expired."""
    from ratelimits.models import Count
    from ratelimits.stores import get_store
    from ratelimits.stores.database_connection import Connection

    numbers, rows, is_postgres = itertools.count(), Count._base_manager, connection.vendor == "postgresql"
    size = "SELECT data_length + index_length FROM information_schema.tables WHERE table_name = 'ratelimits_count'"

    def arrive(title, callers):
        times = [timed_charge(f"0123456789ab:3600{{ip:{next(numbers):015}}}", "5/hour") for _ in range(callers)]
        started = time.perf_counter()
        get_store().store.find("nobody", 100)
        search = (time.perf_counter() - started) * 1000
        with connection.cursor() as cursor:  # As the server soon would by itself.
            cursor.execute("VACUUM ratelimits_count" if is_postgres else "ANALYZE TABLE ratelimits_count")
            cursor.execute("SELECT pg_total_relation_size('ratelimits_count')" if is_postgres else size)
            return (
                title,
                f"{rows.count():,}",
                cursor.fetchone()[0] / 1e6,
                statistics.median(times[-1000:]) * 1e6,
                search,
            )

    rows.all().delete()
    yield arrive("1,000 callers", 1000)
    yield arrive(f"{CALLERS:,} more", CALLERS)
    clock = Connection.now
    Connection.now = lambda ours: clock(ours) + 2 * 3_600_000
    wait_until(lambda: time.sleep(1) or (timed_charge("one", "1000000/hour") and rows.count() == 1), 900)
    yield arrive("They have gone, and 1,000 have come", 1000)
    yield arrive(f"{CALLERS // 5:,} more", CALLERS // 5)


PARTS = {
    added: HEAD[1:],
    hot_budget: ("Decisions a second", "Median ms", "p99 ms", "Longest ms", "Miscounted"),
    crowds: ("Rows", "Table and indexes, MB", "A new caller, µs", "A search, ms"),
}


def main(name=None, *parts):
    if not name:  # Settings can be configured once in a process.
        for name in SERVERS:
            subprocess.run([sys.executable, "-m", __spec__.name, name], check=True)
        subprocess.run([sys.executable, "-m", __spec__.name, "postgres", "durable"], check=True)
        return
    with SERVERS[name]() as server:
        databases = {"default": server.create() | {"CONN_MAX_AGE": None}}
        if parts == ("durable",):
            with site_on_redis(DATABASES=databases, RATELIMITS={"TIMEOUT": 5}):
                print_table(HEAD, durable())
            return
        with site_on_redis(DATABASES=databases, CACHES={"default": CACHE}, RATELIMITS={"TIMEOUT": 5}):
            call_command("createcachetable")
            for part, head in PARTS.items():
                if part.__name__ in parts or not parts:
                    title = f"{connection.display_name}{', processes × threads' if part is hot_budget else ''}"
                    print_table((title, *head), part())


if __name__ == "__main__":
    main(*sys.argv[1:])
