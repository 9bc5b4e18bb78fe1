"""The checkout beside an earlier commit. Each runs in a process of its own, and they take turns block by block."""

import os
import subprocess
import sys
import tempfile
from multiprocessing import get_context

from tests.benchmarks.harness import ROUNDS, Contender, print_table, race, site_on_redis
from tests.benchmarks.requests import one, several

# The traffic, the policies and the entry points of each row.
BOTH = ("middleware", "throttle")
WORK = {
    "One limit": ({}, one(), BOTH),
    "One limit, 3 ms idle": ({"idle": 0.003}, one(), BOTH),
    "Three policies": ({}, several(3), BOTH),
    "A flood": ({"callers": 1, "status": 429}, one("60/hour"), BOTH),
    "New callers": ({"callers": 1_000_000}, one(), BOTH),
    "5 at once": ({}, one("5 at once"), BOTH[:1]),
    "A monthly quota": ({}, one("100000/month"), BOTH[:1]),
    "ASGI": ({"asgi": True}, one(), BOTH),
}


def serve(folder, pipe):
    """Run the blocks that the parent asks for, with the package that is in this folder."""
    sys.path.insert(0, folder)
    with site_on_redis():
        from tests.benchmarks.contenders import Traffic

        contenders = {}
        for work, entry, is_baseline, count in iter(pipe.recv, None):
            if (work, entry) not in contenders:
                traffic, policies, _ = WORK[work]
                contenders[work, entry] = Traffic(**traffic).ours(entry, policies)
            contender = contenders[work, entry]
            pipe.send((contender.baseline if is_baseline else contender).block(count))


def remote(pipe, work, entry, is_baseline=False):
    def block(count):
        pipe.send((work, entry, is_baseline, count + 5))
        return pipe.recv()[5:]  # The first few run on a core that the other process has just used.

    return Contender(entry, block, None if is_baseline else remote(pipe, work, entry, True))


def main(commit, *chosen):
    with tempfile.TemporaryDirectory() as earlier:
        archive = subprocess.run(["git", "archive", commit, "ratelimits"], capture_output=True, check=True).stdout
        subprocess.run(["tar", "-x", "-C", earlier], input=archive, check=True)
        context, pipes, processes = get_context("spawn"), [], []
        for folder in (earlier, os.getcwd()):
            ours, theirs = context.Pipe()
            pipes.append(ours)
            processes.append(context.Process(target=serve, args=(folder, theirs)))
            processes[-1].start()
            theirs.close()

        def rows():
            for work in chosen or WORK:
                traffic, _, entries = WORK[work]
                for entry in entries:
                    then, now = (remote(pipe, work, entry) for pipe in pipes)
                    race([then, now], ROUNDS // 4 if "idle" in traffic else ROUNDS)
                    yield work, entry, then.added, now.added, f"{now.added / then.added - 1:+.0%}"

        try:
            print_table(("Work", "Entry point", f"{commit}, added µs", "Checkout, added µs", "Change"), rows())
        finally:
            for pipe, process in zip(pipes, processes, strict=True):
                pipe.send(None)
                process.join()


if __name__ == "__main__":
    main(*sys.argv[1:])
