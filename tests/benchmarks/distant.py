"""Time added to a whole request when Redis is half a millisecond away."""

from tests.benchmarks.harness import ROUNDS, print_table, site_on_redis
from tests.benchmarks.requests import ENTRY_POINTS, HEAD, PEER_RATES, compare, one, several


def rows():
    from tests.benchmarks.contenders import Traffic

    for work, rates, policies in ("One limit", PEER_RATES[:1], one()), ("Three policies", PEER_RATES, several(3)):
        traffic = Traffic(callers=200)
        ours = [traffic.ours(entry, policies) for entry in ENTRY_POINTS if entry != "decorator"]
        yield from compare(f"{work}, Redis 0.5 ms away", traffic.peers(rates), ours, rounds=ROUNDS // 4)


if __name__ == "__main__":
    with site_on_redis(delay=0.0005):
        print_table(HEAD, rows())
