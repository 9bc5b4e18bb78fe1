"""Requests a second of the hosting example on gunicorn and Redis under wrk, with no limiter and with ours."""

import re
import shutil
import statistics
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

from testproject import settings
from tests.benchmarks.harness import OURS, print_table
from tests.examples.test_live import on_redis
from tests.servers import Redis
from tests.sites import Site

PATH, SECONDS, ROUNDS = "/api/v2/domains", 3, 5
RAISE_LIMITS = """
from django.db.models import F
from ratelimits.models import Limit
Limit.objects.update(amount=F("amount") * 100_000)
"""


def wrk(server, token):
    """Requests a second, and the share of them that were refused."""
    command = ["wrk", "-t1", "-c8", f"-d{SECONDS}", "-H", f"Authorization: Token {token}", server.url + PATH]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    refused = re.search(r"Non-2xx or 3xx responses: (\d+)", printed)
    total = int(re.search(r"(\d+) requests in", printed)[1])
    return float(re.search(r"Requests/sec: +([\d.]+)", printed)[1]), int(refused[1] if refused else 0) / total


def without_limiter(site):
    bare = Site(
        site.folder / "bare",
        "testproject.hosting.settings",
        DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": str(site.folder / "db.sqlite3")}},
        MIDDLEWARE=[each for each in settings.MIDDLEWARE if each != OURS],
        REST_FRAMEWORK=settings.REST_FRAMEWORK | {"DEFAULT_THROTTLE_CLASSES": []},
    )
    bare.env = site.env | {"PYTHONPATH": bare.env["PYTHONPATH"]}
    return bare


def main():
    if not shutil.which("wrk"):
        print("wrk is not installed. Install it with: apt-get install wrk")
        return
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        redis = stack.enter_context(Redis(folder))
        roomy, roomy_tokens = on_redis("hosting", folder / "roomy", redis)
        roomy.python(RAISE_LIMITS)
        published, published_tokens = on_redis("hosting", folder / "published", redis)
        sites = {
            "No limiter": (without_limiter(roomy), roomy_tokens),
            "Ours, with the amounts raised so that all pass": (roomy, roomy_tokens),
            "Ours, as published": (published, published_tokens),
        }
        servers = {name: stack.enter_context(site.gunicorn(workers=2)) for name, (site, _) in sites.items()}
        runs = {name: [] for name in sites}
        for _ in range(ROUNDS + 1):
            for name, (_site, tokens) in sites.items():
                runs[name].append(wrk(servers[name], tokens["alice"]))
    rates = {name: statistics.median(rate for rate, _ in results[1:]) for name, results in runs.items()}
    rows = [
        (name, rate, f"{rate / rates['No limiter']:.0%}", f"{runs[name][-1][1]:.0%}") for name, rate in rates.items()
    ]
    print_table((f"`GET {PATH}` with a token", "Requests a second", "Of no limiter's", "Refused"), rows)


if __name__ == "__main__":
    main()
