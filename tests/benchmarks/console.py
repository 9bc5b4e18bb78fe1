"""Time and queries of each admin page and command, on a small site and on a large one."""

import re
import statistics
import time
from functools import partial
from io import StringIO
from itertools import count, cycle

from django.core.management import call_command
from django.db import connection
from django.http import HttpResponse
from django.urls import clear_url_caches, path

from ratelimits import Plan
from tests.benchmarks.harness import print_table, site_on_redis

urlpatterns = []
SIZES = ((10, 100, 100), (1000, 10_000, 100_000))  # Policies, overrides and a quota's customers.
PAGES = (
    "policy/",
    "override/",
    "policy/activity/",
    "policy/activity/?last=week",
    "policy/quotas/",
    "policy/usage/?q=alice",
    "policy/explain/?path=/api/7/1&caller=alice",
    "policy/coverage/",
    "policy/docs/",
    "policy/status/",
)
COMMANDS = (
    "usage alice",
    "usage --policy tokens --csv",
    "reset alice",
    "override alice --exempt --policy p1",
    "explain GET /api/7/1 alice",
    "activity",
    "activity --last week",
    "status",
    "docs",
)


def team(request):
    return None


def plan(team):
    return Plan(tier="pro") if team.endswith("0") else None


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
        for n in range(Policy.objects.exclude(name="tokens").count(), policies)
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


def fill_quota(customers):
    """One team is charged, and the others' records are copies of its record."""
    from ratelimits import charge
    from ratelimits.core.subjects import ident
    from ratelimits.models import UsageRecord
    from ratelimits.operations.policy_file import import_policies
    from ratelimits.rules.cache import get_rules

    import_policies(
        'tiers.pro = {}\npolicies.tokens = {per = "team", limits = "9000/month", tiers.pro = "90000/month"}'
    )
    charge("tokens", key="acme")
    first = UsageRecord.objects.values().get(customer="team:acme")
    salt = get_rules().salt
    UsageRecord.objects.bulk_create(
        UsageRecord(**first | {"id": n, "customer": f"team:t{n}", "idents": ident("team", f"t{n}", salt), "used": n})
        for n in range(UsageRecord.objects.count(), customers)
    )


def run(command):
    call_command("ratelimits", *command.split(), stdout=StringIO(), stderr=StringIO())


def changes(client, folder):
    """The rows that write. Each call has something to change."""
    from ratelimits import grant
    from ratelimits.models import Change
    from ratelimits.operations.policy_file import export_policies
    from ratelimits.operations.usage import Usage

    ids = count(time.time_ns())
    [gauge] = Usage("team:acme").gauges
    for amount in (101, 102):
        text = re.sub(r"\d+/hour", f"{amount}/hour", export_policies(), count=1)
        (folder / f"{amount}.toml").write_text(text)
    files = cycle(sorted(folder.glob("*.toml")))

    def grant_on_page():
        form = {"q": "team:acme", "budget": gauge.key, "amount": 5, "id": next(ids)}
        assert client.post("/admin/ratelimits/policy/grant/", form).status_code == 302

    def revert():
        page = f"/admin/ratelimits/change/{Change.objects.first().pk}/undo/"
        digest = re.search(r'name="apply" value="(\w+)"', client.get(page).text)[1]
        assert client.post(page, {"apply": digest}).status_code == 302

    return {
        "A grant on the Look up page": grant_on_page,
        "`grant()`": lambda: grant("tokens", key="acme", amount=5, id=next(ids)),
        "`ratelimits import` of all policies, with one change": lambda: run(f"import {next(files)}"),
        "Revert of that change: the preview, and then Apply": revert,
    }


def measure(work):
    """The first call's milliseconds, the median of five more, their CPU time, and the last one's queries."""
    times, cpu, queries = [], [], []

    def note(execute, *arguments):
        queries.append(None)
        return execute(*arguments)

    with connection.execute_wrapper(note):
        for _ in range(6):
            queries.clear()
            started, cpu_started = time.perf_counter(), time.process_time()
            work()
            times.append((time.perf_counter() - started) * 1000)
            cpu.append((time.process_time() - cpu_started) * 1000)
    return times[0], statistics.median(times[1:]), statistics.median(cpu[1:]), len(queries)


def main():
    with site_on_redis() as (_server, folder):
        from django.conf import settings
        from django.test import Client, override_settings

        def load(page):
            assert client.get(f"/admin/ratelimits/{page}").status_code == 200

        teams = {"KEYS": {"team": f"{__name__}.team"}, "PLANS": {"team": f"{__name__}.plan"}}
        override_settings(RATELIMITS=settings.RATELIMITS | teams).enable()
        work = {f"`{page}`": partial(load, page) for page in PAGES}
        work |= {f"`ratelimits {command}`": partial(run, command) for command in COMMANDS}
        client, results = Client(), []
        for policies, overrides, customers in SIZES:
            client.force_login(fill(policies, overrides))
            fill_quota(customers)
            work |= changes(client, folder)
            results.append([measure(each) for each in work.values()])
        print("Small: 10 policies, 100 overrides, 100 customers.")
        print("Large: 1,000 policies and endpoints, 10,000 overrides, 100,000 customers.")
        print("Commands are timed without Python's start. The rules' thread makes one more query.")
        head = ["Page or command", "Small, ms", "Queries", "Large, first time, ms", "Large, ms", "CPU, ms", "Queries"]
        print_table(head, ([name, *small[1::2], *large] for name, small, large in zip(work, *results, strict=True)))


if __name__ == "__main__":
    main()
