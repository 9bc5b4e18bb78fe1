"""Time added to a whole request while other processes keep every core busy."""

import os
import statistics
import subprocess
import sys
from contextlib import ExitStack

from tests.benchmarks.harness import print_table, race, site_on_redis
from tests.benchmarks.requests import ENTRY_POINTS, PEER_RATES, one


def added(contender):
    """The mean, since a median would hide the requests that lose their core for milliseconds."""
    return (statistics.fmean(contender.samples) - statistics.fmean(contender.baseline.samples)) / 1000


def main():
    with site_on_redis(), ExitStack() as cleanup:
        from tests.benchmarks.contenders import Traffic

        traffic = Traffic()
        peers, ours = traffic.peers(PEER_RATES[:1]), [traffic.ours(entry, one()) for entry in ENTRY_POINTS[:2]]
        for _ in range(os.cpu_count()):
            process = cleanup.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            cleanup.callback(process.kill)
        race([*peers, *ours])
    fastest = min(map(added, peers))
    rows = [(each.name, added(each), f"{fastest / added(each):.1f}×" if each in ours else "") for each in peers + ours]
    print_table(("One limit, every core busy", "Added, mean µs", "Times less than the fastest peer"), rows)


if __name__ == "__main__":
    main()
