"""A site with a few policies, and what to ask of it."""

import secrets
from concurrent.futures import ThreadPoolExecutor

from tests.servers import wait_until
from tests.sites import Site

WORKERS, LIMIT = 2, 20
THREADS = ("--preload", "--threads", 4)
POLICIES = f"""
make_policy("hundred", "100/min", routes="/hundred/{{key}}", per="url:key")
make_policy("named", "1000000/hour")
for outage in ("local", "allow", "refuse"):
    make_policy(outage, "{LIMIT}/hour", routes=f"/{{outage}}/{{{{key}}}}", per="url:key", on_outage=outage)
"""


def make_site(folder, cache=None, limits=(), setup="", **settings):
    if cache:
        settings["CACHES"] = {"default": cache}
    limits = {"TIMEOUT": 1.5, **dict(limits)}
    site = Site(folder, ROOT_URLCONF="tests.support.outage_site", RATELIMITS=limits, **settings)
    site.set_up(f"{POLICIES}\n{setup}")
    return site


def new_path(policy="local"):
    return f"/{policy}/{secrets.token_hex(8)}"


def states(web, workers=WORKERS):
    """What each worker says of itself, by process id."""
    seen = {}

    def all_answered():
        with ThreadPoolExecutor(12) as pool:
            answers = pool.map(lambda _: web.get("/state", headers={"Connection": "close"}).json(), range(12))
            seen.update((answer["pid"], answer) for answer in answers)
        return len(seen) >= workers

    wait_until(all_answered, 60)
    return seen


def wait_for_recovery(web, workers=WORKERS):
    wait_until(lambda: not any(True in state["down"] for state in states(web, workers).values()))


def wait_for_more(results, count=30):
    enough = len(results) + count
    wait_until(lambda: len(results) >= enough)


def assert_exact(web):
    assert web.flood(new_path(), LIMIT * 3, clients=12) == {200: LIMIT, 429: LIMIT * 2}


def assert_bounded(results, budgets):
    """No error, and no more admitted than one limit for each place where the caller was counted afresh."""
    statuses = [status for status, _ in results]
    assert set(statuses) == {200, 429}
    assert LIMIT <= statuses.count(200) <= LIMIT * budgets
