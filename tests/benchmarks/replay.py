"""How fast `ratelimits replay` reads a log, and how much memory it takes. ``BENCH_LINES`` sets the sizes."""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.benchmarks.harness import print_table
from tests.sites import Site

SIZES = [int(each) for each in os.environ.get("BENCH_LINES", "1000000,10000000").split(",")]
PER_SECOND, VISITORS = 100, 500
AGENT = "Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/140.0.0.0 Safari/537.36"
ONE = 'policies.site = { routes = ["/**"], per = ["ip"], limits = ["120/min"] }\n'
THREE = """
policies.site = { routes = ["/**"], per = ["ip"], limits = ["120/min", "3000/hour"] }
policies.sign-in = { routes = ["POST /sign-in"], per = ["ip"], limits = ["10/min"] }
policies.misses = { routes = ["/vps/**"], per = ["ip"], counts = "failures", limits = ["20/min"] }
"""
SCANNERS = ONE.replace('"120/min"]', '"20/min"], counts = "failures", statuses = [404], ban = ["10min", "1h", "1d"]')


def log(lines, *, as_json=False, slugs=False):
    """Visitors come and go, about 50 requests each. One request in 20 is a scraper's, and one in 4 has a new id."""
    dice = random.Random(0)
    for number in range(lines):
        if number % PER_SECOND == 0:
            when = time.strftime("%d/%b/%Y:%H:%M:%S +0000", time.gmtime(1_893_456_000 + number // PER_SECOND))
        visitor = number // 50 + dice.randrange(VISITORS) if number % 20 else 2**24 - 1
        address = "11." + ".".join(map(str, visitor.to_bytes(3)))
        new = f"/files/{''.join(dice.choices('abcdefghij', k=9))}" if slugs else f"/vps/{number}/console"
        request = dice.choice(["GET /plain", "GET /api?page=2", "GET /things/", f"GET {new}"])
        request, status = "POST /sign-in" if number % 101 == 0 else request, 404 if number % 37 == 0 else 200
        if as_json:
            fields = {"time_local": when, "remote_addr": address, "request": f"{request} HTTP/1.1", "status": status}
            yield json.dumps(fields | {"http_referer": "https://example.com/", "http_user_agent": AGENT}) + "\n"
        else:
            yield f'{address} - - [{when}] "{request} HTTP/1.1" {status} 512 "https://example.com/" "{AGENT}"\n'


def measure(site, lines, *options):
    """The command's CPU seconds, and its peak memory in MB."""
    command = [sys.executable, "-m", "django", "ratelimits", "replay", "-", *options]
    process = subprocess.Popen(
        command, env=site.env, cwd=site.folder, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True
    )
    with process.stdin:
        process.stdin.writelines(lines)
    _, process.returncode, usage = os.wait4(process.pid, 0)
    assert process.returncode == 0
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def main():
    with tempfile.TemporaryDirectory() as name:
        site, rows = Site(folder := Path(name), ROOT_URLCONF="tests.support.urls").migrate(), []
        (folder / "one.toml").write_text(ONE)
        (folder / "three.toml").write_text(THREE)
        (folder / "scanners.toml").write_text(SCANNERS)
        (folder / "two.toml").write_text(ONE.replace('"120/min"', '"120/min", "3000/hour"'))
        cases = [("One limit", size, {}, "--policies=one.toml") for size in SIZES]
        cases += [
            ("One limit, JSON lines", SIZES[0], {"as_json": True}, "--policies=one.toml"),
            ("One limit, a quarter of the paths new slugs", SIZES[0], {"slugs": True}, "--policies=one.toml"),
            ("Two limits", SIZES[0], {}, "--policies=two.toml"),
            ("Three policies, one counting failures", SIZES[0], {}, "--policies=three.toml"),
            ("A ban for 404s", SIZES[0], {}, "--policies=scanners.toml"),
            ("`--suggest`", SIZES[0], {}, "--suggest"),
        ]
        for title, size, kind, option in cases:
            seconds, memory = measure(site, log(size, **kind), option)
            rows.append((title, f"{size:,}", round(size / seconds, -3), memory))
        print_table(("Replay", "Lines", "Lines per CPU second, with start-up", "Peak memory, MB"), rows)


if __name__ == "__main__":
    main()
