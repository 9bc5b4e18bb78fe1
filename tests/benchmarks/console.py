"""Time and queries of each admin page and command, on a small site and with 1,000 policies and 10,000 overrides."""

import statistics
import time
from functools import partial
from io import StringIO

from django.core.management import call_command
from django.db import connection
from django.http import HttpResponse
from django.urls import clear_url_caches, path

from tests.benchmarks.harness import print_table, site_on_redis

urlpatterns = []
SIZES = ((10, 100), (1000, 10_000))
PAGES = (
    "policy/",
    "override/",
    "policy/activity/",
    "policy/activity/?last=week",
    "policy/usage/?q=alice",
    "policy/explain/?path=/api/7/1&caller=alice",
    "policy/coverage/",
    "policy/docs/",
    "policy/status/",
)
COMMANDS = (
    "usage alice",
    "reset alice",
    "override alice --exempt --policy p1",
    "explain GET /api/7/1 alice",
    "activity",
    "activity --last week",
    "status",
    "docs",
)


def fill(policies, overrides):
    """One endpoint for each policy, and every policy busy in each minute and hour of the last week."""
    from django.conf import settings
    from django.contrib import admin
    from django.contrib.auth.models import User

    from ratelimits import charge
    from ratelimits.engine.activity import recorder
    from ratelimits.engine.activity_documents import HOUR, MINUTE, MOST_CALLERS, Refused
    from ratelimits.models import Limit, Override, Policy
    from ratelimits.utils.clock import now_ms

    settings.ROOT_URLCONF = __name__
    urlpatterns[:] = [path("admin/", admin.site.urls)]
    urlpatterns.extend(path(f"api/{n}/<int:id>", lambda request, id: HttpResponse()) for n in range(policies))
    clear_url_caches()
    alice, _ = User.objects.get_or_create(username="alice", is_staff=True, is_superuser=True)
    added = Policy.objects.bulk_create(
        Policy(name=f"p{n}", routes=[f"/api/{n}/**"], per=["user_or_ip", "route"] if n == 0 else ["user_or_ip"])
        for n in range(Policy.objects.count(), policies)
    )
    Limit.objects.bulk_create(Limit(policy=policy, amount=100, period="hour") for policy in added)
    Override.objects.bulk_create(
        Override(subject=f"ip:10.0.{n // 256}.{n % 256}", action="block")
        for n in range(Override.objects.count(), overrides)
    )
    Override.objects.get_or_create(subject=f"user:pk={alice.pk}", action="exempt", policy=Policy.objects.get(name="p1"))
    now = now_ms()
    for moment in [now - n * MINUTE for n in range(60)] + [now - n * HOUR for n in range(1, 168)]:
        batch = recorder.batches[moment // MINUTE]
        for policy in added:
            batch.counts[policy.uid] = [1000 + moment // MINUTE % 7 * 99, 100, 0]
        for n in range(MOST_CALLERS):
            uid, mark = added[n % len(added)].uid, f"user:{n + 1}"
            batch.refused[n] = Refused(f"{n:08x}", uid, mark, "::1", str(n + 1), "GET /api", False, 429, 5, moment)
        recorder.flush()
    for policy in added[1:]:
        charge(policy.name, key=alice)
    return alice


def measure(work):
    """The first call's milliseconds, the median of five more, their CPU time, and the last one's queries."""
    times, cpu, queries = [], [], []

    def count(execute, *arguments):
        queries.append(None)
        return execute(*arguments)

    with connection.execute_wrapper(count):
        for _ in range(6):
            queries.clear()
            started, cpu_started = time.perf_counter(), time.process_time()
            work()
            times.append((time.perf_counter() - started) * 1000)
            cpu.append((time.process_time() - cpu_started) * 1000)
    return times[0], statistics.median(times[1:]), statistics.median(cpu[1:]), len(queries)


def main():
    with site_on_redis():
        from django.test import Client

        def load(page):
            assert client.get(f"/admin/ratelimits/{page}").status_code == 200

        def run(command):
            call_command("ratelimits", *command.split(), stdout=StringIO())

        work = {f"`{page}`": partial(load, page) for page in PAGES}
        work |= {f"`ratelimits {command}`": partial(run, command) for command in COMMANDS}
        client, results = Client(), []
        for size in SIZES:
            client.force_login(fill(*size))
            results.append([measure(each) for each in work.values()])
        print("Small: 10 policies, 100 overrides. Large: 1,000 policies and endpoints, 10,000 overrides.")
        print("Commands are timed without Python's start. The rules' thread makes one more query.")
        head = ["Page or command", "Small, ms", "Queries", "Large, first time, ms", "Large, ms", "CPU, ms", "Queries"]
        print_table(head, ([name, *small[1::2], *large] for name, small, large in zip(work, *results, strict=True)))


if __name__ == "__main__":
    main()
