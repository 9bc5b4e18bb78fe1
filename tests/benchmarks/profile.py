"""Where our time in a request goes, from samples of the stack taken on a timer."""

import signal
from collections import Counter
from time import perf_counter

from tests.benchmarks.harness import print_table, site_on_redis
from tests.benchmarks.requests import one, several

# By module or package. The first that fits counts.
PARTS = {
    "Sending to Redis, waiting and reading": ("stores.redis.connections",),
    "Packing the call and unpacking its reply": ("stores",),
    "Headers and body": ("http.headers", "responses", "utils.internals"),
    "The caller and the charges": ("callers", "core.addresses", "engine.charges", "rules.policies"),
    "The decision and activity": ("engine", "core"),
    "The entry point and route matching": ("",),
}
NOT_OURS = ("django/core/handlers/", "django/utils/deprecation", "rest_framework/views", "asyncio/")


def sample(contender, requests):
    """Microseconds per request by part. What a module calls in Django counts as its own."""
    hits = Counter()

    def note(number, frame):
        while frame and not any(part in frame.f_code.co_filename for part in NOT_OURS):
            package, _, module = frame.f_globals["__name__"].partition(".")
            if package == "ratelimits":
                hits[next(part for part, starts in PARTS.items() if module.startswith(starts))] += 1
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
    return {part: each * count / hits.total() for part, count in hits.items()}


def main():
    with site_on_redis():
        from tests.benchmarks.contenders import Traffic

        columns = {
            "One limit": sample(Traffic().ours("middleware", one()), 30_000),
            "Three policies": sample(Traffic().ours("middleware", several(3)), 30_000),
            "Flood": sample(Traffic(callers=1, status=429).ours("middleware", one("60/hour")), 30_000),
            "One limit, ASGI": sample(Traffic(asgi=True).ours("middleware", one()), 5000),
        }
        rows = [(part, *(times.get(part, 0.0) for times in columns.values())) for part in PARTS]
        print_table(("Middleware, mean µs", *columns), rows)


if __name__ == "__main__":
    main()
