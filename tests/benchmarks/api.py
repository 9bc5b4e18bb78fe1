"""``charge()`` beside the plain Python limiters, each returning what is left and when it resets. Then quotas."""

import asyncio
import itertools
from datetime import UTC, datetime
from time import perf_counter_ns

from tests.benchmarks.harness import ROUNDS, Contender, print_table, race, site_on_redis


def team(request):
    return request.META["REMOTE_ADDR"]


def plan(team):
    from ratelimits import Plan

    return Plan("pro", datetime(2024, 1, 31, 9, 30, tzinfo=UTC))


def metering():
    """Groups of contenders. Each makes its own policies, since `usage` reads all that exist."""
    from django.test import RequestFactory

    from ratelimits import acharge, asettle, charge, settle, usage
    from ratelimits.models import Tier
    from ratelimits.views import my_usage
    from tests.benchmarks.contenders import Traffic, timed
    from tests.helpers import make_policy

    keys, loop = itertools.cycle(map(str, range(1000))), asyncio.new_event_loop()

    def settles(count):
        decisions = [charge("tokens", key=next(keys), cost=5) for _ in range(count)]
        return timed(lambda: settle("tokens", decision=decisions.pop(), cost=9))(count)

    async def awaited(count, *, settling):
        times = []
        for _ in range(count):
            started = perf_counter_ns()
            decision = await acharge("tokens", key=next(keys), cost=5)
            if settling:
                started = perf_counter_ns()
                await asettle("tokens", decision=decision, cost=9)
            times.append(perf_counter_ns() - started)
        return times

    make_policy("tokens", "100000/min")
    yield [
        Contender("`charge`", timed(lambda: charge("tokens", key=next(keys), cost=5))),
        Contender("`settle` of a decision", settles),
        Contender("`settle` of a key", timed(lambda: settle("tokens", key=next(keys), cost=9))),
        Contender("`acharge`", lambda count: loop.run_until_complete(awaited(count, settling=False))),
        Contender("`asettle` of a decision", lambda count: loop.run_until_complete(awaited(count, settling=True))),
    ]

    Tier.objects.create(name="pro")
    daily = {"limits": ["100000/day calendar"], "per": ["team"]}
    kinds = {
        "": daily | {"per": ["no_plan"]},
        " under a plan": daily | {"tiers": {"pro": ["200000/day calendar"]}},
        " with `warn_at`": daily | {"per": ["no_plan"], "warn_at": 80},
    }
    yield [Traffic().ours("middleware", [fields], f"A request{kind}, added") for kind, fields in kinds.items()]

    for budgets in 5, 50:
        for name in map(str, range(budgets)):
            charge(make_policy(f"p{name}", "100000/day").name, key="127.0.0.1")
        request = RequestFactory().get("/")
        assert len(usage(request=request)) == budgets
        yield [
            Contender(f"`usage`, {budgets} budgets", timed(lambda request=request: usage(request=request))),
            Contender(f"`my_usage`, {budgets} budgets", timed(lambda request=request: my_usage(request).render())),
        ]


def quotas():
    """Pairs of contenders: a quota with usage records, and one with none, since an address is a part of its key."""
    from ratelimits import acharge, charge
    from tests.benchmarks.contenders import Traffic, timed
    from tests.helpers import make_policy

    keys, loop = itertools.cycle(map(str, range(1000))), asyncio.new_event_loop()
    kinds = {"recorded": ["no_plan"], "unrecorded": ["no_plan", "ip"]}

    def key_for(policy):
        return next(keys) if policy == "recorded" else (next(keys), "192.0.2.1")

    async def awaited(policy, count):
        times = []
        for _ in range(count):
            started = perf_counter_ns()
            await acharge(policy, key=key_for(policy))
            times.append(perf_counter_ns() - started)
        return times

    for policy, per in kinds.items():
        make_policy(policy, "100000/month", per=per)
    yield [
        Contender("`charge`, outside a request", timed(lambda policy=policy: charge(policy, key=key_for(policy))))
        for policy in kinds
    ]
    yield [
        Contender("`acharge`, outside a request", lambda n, policy=policy: loop.run_until_complete(awaited(policy, n)))
        for policy in kinds
    ]
    for entry in "middleware", "throttle":
        policies = [{"limits": ["100000/month"], "per": per} for per in kinds.values()]
        yield [Traffic().ours(entry, [fields], f"The {entry}, added") for fields in policies]


def main():
    hooks = {"KEYS": dict.fromkeys(["team", "no_plan"], f"{__name__}.team"), "PLANS": {"team": f"{__name__}.plan"}}
    with site_on_redis(RATELIMITS=hooks) as (server, _):
        import limits
        import throttled

        from ratelimits import charge
        from ratelimits.models import Policy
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

        rows = []
        Policy.objects.all().delete()
        for contenders in metering():
            race(contenders)
            rows += [(each.name, each.added, each.p99) for each in contenders]
            Policy.objects.all().delete()
        print_table(("Metering", "Median µs", "p99 µs"), rows)

        rows = []
        for recorded, unrecorded in quotas():
            race([recorded, unrecorded], ROUNDS // 3)
            rows.append((recorded.name, recorded.added, recorded.p99, unrecorded.added, unrecorded.p99))
        print_table(("Quota", "With records, median µs", "p99 µs", "Without, median µs", "p99 µs"), rows)


if __name__ == "__main__":
    main()
