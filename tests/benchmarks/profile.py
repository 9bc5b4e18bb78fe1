"""Where our time in a request goes, from samples of the stack taken on a timer."""

import signal
from collections import Counter
from pathlib import Path
from time import perf_counter

from tests.benchmarks.harness import print_table, site_on_redis
from tests.benchmarks.requests import one, several

PARTS = {
    "Sending to Redis, waiting and reading": ("links",),
    "Packing the call and unpacking its reply": ("redis", "failover"),
    "The door, the visit and the plan": ("middleware", "throttling", "visits", "waiting", "live", "plans"),
    "The caller and the bill": ("callers", "addresses", "limiter", "policies"),
    "The decision and activity": ("reporting", "recorder", "decision", "logs"),
    "Headers and body": ("answers", "responses"),
}
NOT_OURS = ("django/core/handlers/", "django/utils/deprecation", "rest_framework/views", "asyncio/")


def sample(contender, requests):
    """Microseconds per request by module. What a module calls in Django counts as its own."""
    hits = Counter()

    def note(number, frame):
        while frame and not any(part in frame.f_code.co_filename for part in NOT_OURS):
            if frame.f_globals["__name__"].startswith("ratelimits."):
                hits[Path(frame.f_code.co_filename).stem] += 1
                return
            frame = frame.f_back
        hits[None] += 1

    contender.block(2000)
    signal.signal(signal.SIGALRM, note)
    signal.setitimer(signal.ITIMER_REAL, 0.0011, 0.0011)
    started = perf_counter()
    contender.block(requests)
    each = (perf_counter() - started) / requests * 1e6
    signal.setitimer(signal.ITIMER_REAL, 0)
    return {module: each * count / hits.total() for module, count in hits.items()}


def main():
    with site_on_redis():
        from tests.benchmarks.contenders import Traffic

        columns = {
            "One limit": sample(Traffic().ours("middleware", one()), 30_000),
            "Three policies": sample(Traffic().ours("middleware", several(3)), 30_000),
            "Flood": sample(Traffic(callers=1, status=429).ours("middleware", one("60/hour")), 30_000),
            "One limit, ASGI": sample(Traffic(asgi=True).ours("middleware", one()), 5000),
        }
        rows = [
            (part, *(float(sum(times.get(module, 0) for module in modules)) for times in columns.values()))
            for part, modules in PARTS.items()
        ]
        print_table(("Middleware, mean µs", *columns), rows)


if __name__ == "__main__":
    main()
