"""Many policies, overrides and callers. ``BENCH_CALLERS`` sets how many callers (a million)."""

import os
import statistics
import time
from datetime import timedelta
from functools import partial
from itertools import count
from pathlib import Path
from threading import Thread

from django.db import transaction
from django.http import HttpRequest, HttpResponse
from django.utils import timezone

from tests.benchmarks.harness import ROUNDS, Contender, print_table, race, site_on_redis
from tests.servers import wait_until

CALLERS = int(os.environ.get("BENCH_CALLERS", "1000000"))
_callers = count()


def timed_request(address="192.0.2.1"):
    """Nanoseconds in the middleware, and the status."""
    from ratelimits.middleware import RateLimitMiddleware

    middleware = RateLimitMiddleware(
        lambda request: middleware.process_view(request, HttpResponse, (), {}) or HttpResponse()
    )
    request = HttpRequest()
    request.method, request.META["REMOTE_ADDR"] = "GET", address
    request.path = request.path_info = "/area0/7"
    started = time.perf_counter_ns()
    status = middleware(request).status_code
    return time.perf_counter_ns() - started, status


def grow(policies, overrides):
    """Add rows up to these numbers, and return the rules. A quarter of the overrides expire, half are ranges."""
    from ratelimits.models import Override, Policy
    from ratelimits.rules.cache import get_rules
    from tests.helpers import make_policy

    def override(n):
        single = f"ip:10.{n >> 16}.{n >> 8 & 255}.{n & 255}"
        ranges = [
            f"ip:{20 + (n >> 16)}.{n >> 8 & 255}.{n & 255}.0/{24 + n % 7}",
            f"ip:2001:{n >> 16:x}:{n & 65535:x}::/48",
        ]
        expiry = timezone.now() + timedelta(days=1) if n % 4 == 0 else None
        return Override(subject=[single, single, *ranges][n % 4], action="block", expires_at=expiry)

    with transaction.atomic():
        for n in range(Policy.objects.count(), policies):
            make_policy(f"area{n}", "1000000000/min fixed", routes=f"/area{n}/{{id}}", per="ip")
        Override.objects.bulk_create(map(override, range(Override.objects.count(), overrides)))
    wait_until(lambda: (len(get_rules().policies), len(get_rules().overrides)) == (policies, overrides), 120)
    return get_rules()


def time_per_request():
    from ratelimits.engine import limiter

    get_rules = limiter.get_rules

    def serve(rules):
        limiter.get_rules = lambda: rules  # So that the sizes can take turns in one run.

    sizes = [(10, 100), (100, 100), (1000, 100), (1000, 10_000), (1000, 100_000)]
    contenders = [
        Contender("", lambda n: [timed_request()[0] for _ in range(n)], before=partial(serve, grow(*size)))
        for size in sizes
    ]
    race(contenders, 6 * ROUNDS)  # Long enough that no one background check of the rules decides the median.
    limiter.get_rules = get_rules
    rows = [(f"{p:,}", f"{o:,}", each.median) for (p, o), each in zip(sizes, contenders, strict=True)]
    print_table(["Policies", "Overrides", "Request (µs)"], rows)


def reloads():
    """Changes as another process would make them, while this one serves a request every millisecond."""
    from ratelimits.models import Limit, Override
    from ratelimits.models.revision import revised
    from ratelimits.rules.cache import get_cache, get_rules

    live = get_cache()

    def sweep():
        (thread := Thread(target=live._sweep)).start()
        return lambda: not thread.is_alive()

    def changing(change):
        def start():
            before = get_rules()
            change()
            return lambda: get_rules() is not before

        return start

    changes = {
        "One override saved": changing(Override(subject="ip:198.51.100.1", action="block").save),
        "One limit changed": changing(lambda: Limit.objects.filter(policy__name="area1").update(amount=5)),
        "One override changed by `update()`": changing(lambda: Override.objects.filter(pk=1).update(action="exempt")),
        "All overrides changed by `update()`": changing(lambda: Override.objects.update(action="exempt")),
        "The look for changes made by raw SQL": sweep,
    }
    receivers, revised.receivers = revised.receivers, []
    rows = []
    for name, start in changes.items():
        checked = live.checked_at
        while live.checked_at == checked:  # The worst moment for a change is just after a check.
            timed_request()
        done, started, times = start(), time.monotonic(), []
        while not times or not done():
            due = time.perf_counter() + 0.001
            time.sleep(0.001)
            timed_request()
            times.append((time.perf_counter() - due) * 1000)
        rows.append((name, f"{time.monotonic() - started:.2f}", f"{statistics.median(times):.1f}", max(times)))
    revised.receivers = receivers
    print_table(
        ["With 1,000 policies and 100,000 overrides", "Done after (s)", "Median request (ms)", "Longest (ms)"], rows
    )


def resident_mb():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def many_callers(folder):
    """Two crowds on the local file, the second after the first's budgets have expired."""
    from ratelimits import stores
    from ratelimits.stores import sqlite as local

    store = local.LocalStore(folder / "crowd.sqlite3")
    stores.use_store(stores.with_failover(store))
    rows, start, clock = [], local.now_ms(), local.now_ms
    for hour, sizes in enumerate([(CALLERS // 10, CALLERS - CALLERS // 10), (CALLERS // 5,)]):
        local.now_ms = lambda hour=hour: start + hour * 3_600_000
        for size in sizes:
            for _ in range(size):
                n = next(_callers)
                assert timed_request(f"100.{n >> 16}.{n >> 8 & 255}.{n & 255}")[1] == 200
            rows.append((f"{n + 1:,}", f"{n % CALLERS + 1:,}", resident_mb(), store.path.stat().st_size / 1e6))
    local.now_ms = clock
    stores.use_store(None)
    print_table(["Callers so far", "Of them live", "Process (MB)", "Local file (MB)"], rows)


def main():
    with site_on_redis() as (_, folder):
        grow(10, 100)
        many_callers(folder)
        time_per_request()
        reloads()


if __name__ == "__main__":
    main()
