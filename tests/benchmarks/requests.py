"""Time added to a whole request, by entry point, store, window, caller and size, beside the Django peers."""

import itertools
import sys
from functools import partial

from tests.benchmarks.harness import BLOCK, ROUNDS, print_table, race, site_on_redis, times_less
from tests.servers import Memcached

ENTRY_POINTS = ("middleware", "throttle", "decorator", "middleware and throttle")
HEAD = ("Work", "Limiter", "Added, median µs", "Added, p99 µs", "Added CPU, µs", "Times less than the fastest peer")
PEER_RATES = ("100000/m", "200000/h", "300000/d")


def one(rate="100000/min", **fields):
    return [{"limits": [rate], **fields}]


def several(count):
    """Policies as a site has them: some by address, some by user or address."""
    return [one(PEER_RATES[n % 3], per=["ip" if n % 2 else "user_or_ip"])[0] for n in range(count)]


def compare(work, peers, ours, extra=(), rounds=ROUNDS, block=BLOCK):
    race([*peers, *ours, *extra], rounds, block)
    fastest = min(peers, key=lambda peer: peer.added)
    for each in (*extra, *peers, *ours):
        yield work, each.name, each.added, each.p99, each.added_cpu, times_less(fastest, each) if each in ours else ""


def take_turns(contenders, stores):
    """Each block of a contender counts in the next of these stores, which stand for processes."""
    from ratelimits.stores import use_store

    for each in contenders:
        each.before = lambda turns=itertools.cycle(stores): use_store(next(turns))  # noqa: B008


def headline(server, folder):
    from tests.benchmarks.contenders import Traffic

    traffic = Traffic()
    ours = [traffic.ours(entry, one()) for entry in ENTRY_POINTS]
    ours += [traffic.ours(entry, one()) for entry in ("middleware, DRF view", "middleware, Ninja view")]
    ours.append(traffic.ours("middleware", [], "ours, a request that no policy covers"))
    yield from compare("One limit", traffic.peers(PEER_RATES[:1]), ours, [traffic.floor(server)])
    idle = Traffic(idle=0.003)
    ours = [idle.ours(entry, one()) for entry in ENTRY_POINTS[:2]]
    peers = idle.peers(PEER_RATES[:1])
    yield from compare("One limit, 3 ms idle between requests", peers, ours, [idle.floor(server)], ROUNDS // 4)
    ours = [traffic.ours(entry, several(3)) for entry in ENTRY_POINTS]
    yield from compare("Three policies", traffic.peers(PEER_RATES), ours)
    flood = Traffic(callers=1, status=429)
    yield from compare("A flood", flood.peers(["60/h"]), [flood.ours(entry, one("60/hour")) for entry in ENTRY_POINTS])


def quiet(server, folder):
    """Each contender sends one request in turn, so ours mostly finds that its rules are due for a check."""
    from tests.benchmarks.contenders import Traffic

    traffic = Traffic(idle=0.5, callers=1)
    ours = [traffic.ours("middleware", one())]
    peers = traffic.peers(PEER_RATES[:1])
    yield from compare("One limit, about 3 s between requests", peers, ours, rounds=ROUNDS // 4, block=1)


def asgi(server, folder):
    from tests.benchmarks.contenders import Traffic

    traffic = Traffic(asgi=True)
    ours = [traffic.ours(entry, one()) for entry in ENTRY_POINTS[:3]]
    yield from compare("One limit, ASGI", traffic.peers(PEER_RATES[:1]), ours, [traffic.floor(server)])


def stores(server, folder):
    from django.conf import settings
    from django.test import override_settings
    from django_smart_ratelimit.backends import get_backend

    from ratelimits.stores import get_store, open_store, use_store
    from tests.benchmarks.contenders import Traffic

    traffic, redis, ours = Traffic(), get_store(), []
    for name, store in {"Redis": redis, "local": redis.fallback}.items():
        ours.append(traffic.ours("middleware", one(), f"ours, {name}"))
        ours[-1].before = partial(use_store, store)
    yield from compare("Stores", traffic.peers(PEER_RATES[:1]), ours)

    with Memcached(folder) as memcached:
        patient = settings.RATELIMITS | {"TIMEOUT": 5}
        smart = {"RATELIMIT_BACKEND": "memcached", "RATELIMIT_MEMCACHED": {"PORT": memcached.port}}
        with override_settings(CACHES={"default": memcached.cache}, RATELIMITS=patient, **smart):
            assert get_backend().name == "memcached"
            own, others, few = [get_store()], [open_store() for _ in range(3)], Traffic(callers=BLOCK)
            for work, callers, rates, policies, processes in (
                ("one limit", traffic, PEER_RATES[:1], one(), own),
                ("one limit, last charged by another process", few, PEER_RATES[:1], one(), others),
                ("three policies", traffic, PEER_RATES, several(3), own),
            ):
                ours = [callers.ours(entry, policies) for entry in ENTRY_POINTS[:2]]
                take_turns(ours, processes)
                yield from compare(f"memcached, {work}", callers.peers(rates), ours)
            assert not any(store.error for store in own + others)


def windows(server, folder):
    from tests.benchmarks.contenders import Traffic

    traffic = Traffic()
    rates = {window: f"100000/min {window}" for window in ("rolling", "sliding", "fixed", "calendar", "bucket")}
    rates["at once (two calls)"] = "5 at once"
    ours = [traffic.ours("middleware", one(rate), f"ours, {name}") for name, rate in rates.items()]
    ours.append(traffic.ours("middleware", one(ban=["10min", "1h", "1d"]), "ours, rolling with a ban"))
    yield from compare("Windows", traffic.peers(PEER_RATES[:1]), ours)


def users(server, folder):
    from django.contrib.auth.models import Group, User
    from rest_framework.authtoken.models import Token

    from ratelimits.models import Tier
    from tests.benchmarks.contenders import Traffic

    people = User.objects.bulk_create(User(username=f"user{number}") for number in range(200))
    Group.objects.create(name="paying").user_set.set(people)
    Tier.objects.create(name="pro", groups=["paying"])
    traffic = Traffic(token=[Token.objects.create(user=user).key for user in people])
    ours = [
        traffic.ours("throttle", one(), "ours, throttle, per user"),
        traffic.ours("throttle", one(per=["api_key"]), "ours, throttle, per API key"),
        traffic.ours("throttle", one("1/min", tiers={"pro": ["100000/min"]}), "ours, throttle, tier by group"),
        traffic.ours("middleware, DRF view", one("1/min", tiers={"pro": ["100000/min"]}), "ours, middleware, tier"),
    ]
    yield from compare("Token users", traffic.peers(PEER_RATES[:1]), ours)


def sizes(server, folder):
    from django.db import transaction

    from ratelimits.models import Policy
    from ratelimits.rules.cache import get_rules
    from ratelimits.stores import get_store
    from ratelimits.utils.aio import run_sync
    from ratelimits.utils.clock import now_ms
    from tests.benchmarks.contenders import Traffic
    from tests.helpers import make_policy

    traffic = Traffic()
    ours = [traffic.ours(entry, several(10)) for entry in ENTRY_POINTS[:2]]
    yield from compare("Ten policies", traffic.peers([PEER_RATES[n % 3] for n in range(10)]), ours, rounds=ROUNDS // 2)
    for work, traffic in {"100,000 callers": Traffic(callers=100_000), "An id in each path": Traffic(ids=True)}.items():
        yield from compare(
            work, traffic.peers(PEER_RATES[:1]), [traffic.ours(entry, one()) for entry in ENTRY_POINTS[:2]]
        )

    traffic = Traffic(callers=1)
    busy = traffic.ours("middleware", one("1000000/hour"))
    busy.block(1)
    policy, store = get_rules().policies[busy.policies[0]], get_store().store
    [key] = store.find(policy.uid, 1)
    server.client.delete(store.prefix + key)
    start = now_ms() - 3_000_000
    for number in range(100_000):
        run_sync(store.run([(key, policy.limits[0].order)], False, start + number * 30))
    yield from compare("One caller, 100,000 live charges", traffic.peers(["1000000/h"])[1:], [busy])

    for count in (10, 1000):
        Policy.objects.all().delete()
        with transaction.atomic():
            for number in range(count - 2):
                make_policy(f"other{number}", "10/min", routes=[f"/api/v1/other{number}/{{id}}"])
        traffic = Traffic()
        ours = [traffic.ours(entry, one()) for entry in ENTRY_POINTS[:2]]
        yield from compare(f"One limit of {count:,} policies", traffic.peers(PEER_RATES[:1]), ours)


PARTS = {part.__name__: part for part in (headline, quiet, asgi, stores, windows, users, sizes)}


def main():
    with site_on_redis() as (server, folder):
        print_table(HEAD, (row for name in sys.argv[1:] or PARTS for row in PARTS[name](server, folder)))


if __name__ == "__main__":
    main()
