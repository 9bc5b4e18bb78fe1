"""What a decision costs Redis: its own CPU time, and the bytes of one caller's budget."""

from tests.benchmarks.harness import print_table, site_on_redis

BUDGETS = (
    ("1200/min fixed", 1200),
    ("1200/min calendar", 1200),
    ("1200/min sliding", 1200),
    ("1200/min bucket", 1200),
    ("5 at once", 5),
    ("10/min", 10),
    ("2500/15min", 2500),
    ("100000/hour", 100_000),
)


def main():
    with site_on_redis() as (server, _):
        from django.core.cache import cache

        from ratelimits.core.rates import Rate
        from ratelimits.rules.cache import get_rules
        from ratelimits.stores import get_store
        from ratelimits.utils.aio import run_sync
        from ratelimits.utils.clock import now_ms
        from tests.helpers import make_policy

        store, rows, start = get_store().store, [], now_ms()
        for text, charges in BUDGETS:
            make_policy("p", text)
            [limit] = get_rules().policies["p"].limits
            server.client.flushall()
            server.client.config_resetstat()
            span, callers = (Rate.parse(text).seconds or 1) * 1000, max(5000 // charges, 1)
            for caller in range(callers):
                key = limit.key(f"ip:203.0.{113 + caller // 256}.{caller % 256}")
                for number in range(charges):
                    run_sync(store.run([(key, limit.order)], False, start + number * span // charges))
            cpu = server.client.info("commandstats")["cmdstat_evalsha"]["usec_per_call"]
            rows.append((f"ours, {text}", charges, server.client.memory_usage(store.prefix + key), f"{cpu:.1f}"))
        cache.set("throttle_user_203.0.113.5", [start / 1000 + number * 0.36 for number in range(2500)], 900)
        rows.append(
            ("DRF's throttle, 2500/15min", 2500, server.client.memory_usage(":1:throttle_user_203.0.113.5"), "")
        )
        print_table(("Budget", "Charges, spread over one period", "Bytes (`MEMORY USAGE`)", "Redis µs per call"), rows)


if __name__ == "__main__":
    main()
