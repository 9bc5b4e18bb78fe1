"""``charge()`` beside the plain Python limiters, each returning what is left and when it resets."""

import itertools

from tests.benchmarks.harness import Contender, print_table, race, site_on_redis


def main():
    with site_on_redis() as (server, _):
        import limits
        import throttled

        from ratelimits import charge
        from tests.benchmarks.contenders import FLOOR, empty_script, timed
        from tests.helpers import make_policy

        make_policy("rolling", "100000/min")
        make_policy("fixed", "100000/min fixed")
        item, storage = limits.parse("100000/minute"), limits.storage.RedisStorage(server.url)
        store = throttled.RedisStore(server=server.url)
        throttle = throttled.Throttled(using="fixed_window", quota=throttled.per_min(100_000), store=store)

        def with_ours(policy, key):
            decision = charge(policy, key=key)
            return decision.remaining, decision.reset_at

        def with_limits(strategy, key):
            assert strategy.hit(item, type(strategy).__name__, key)
            return strategy.get_window_stats(item, type(strategy).__name__, key)

        def contender(name, call, *arguments):
            keys = itertools.cycle(map(str, range(1000)))
            return Contender(name, timed(lambda: call(*arguments, next(keys))))

        contenders = [
            Contender(FLOOR, timed(empty_script(server))),
            contender("limits, fixed window", with_limits, limits.strategies.FixedWindowRateLimiter(storage)),
            contender("limits, moving window", with_limits, limits.strategies.MovingWindowRateLimiter(storage)),
            contender("throttled-py, fixed window", lambda key: throttle.limit(key).state),
            contender("ours, fixed", with_ours, "fixed"),
            contender("ours, rolling", with_ours, "rolling"),
        ]
        race(contenders)
        best = min(each.median for each in contenders[1:3])
        rows = [(each.name, each.median, each.p99, f"{each.median / best:.2f}") for each in contenders]
        print_table(("Call", "Median µs", "p99 µs", "Share of the faster `limits` time"), rows)


if __name__ == "__main__":
    main()
