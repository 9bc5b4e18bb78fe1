"""A site in this process, on a real Redis, and a way to time many contenders in one interleaved run."""

import os
import random
import signal
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from multiprocessing import SimpleQueue, get_context
from pathlib import Path

import django
from django.conf import settings
from django.core.management import call_command

from tests import settings as base
from tests.servers import Redis
from tests.topologies import Relay

ROUNDS = int(os.environ.get("BENCH_ROUNDS", "120"))
BLOCK = 25
# What `startproject` writes.
MIDDLEWARE = [
    "django.middleware.security.SecurityMiddleware",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
]
OURS = "ratelimits.middleware.RateLimitMiddleware"


@contextmanager
def reached(server, delay):
    """Yields the port of the server, or of a relay. That has a process of its own, so its CPU time is not ours."""
    if not delay:
        yield server.port
        return
    ports = SimpleQueue()

    def relay():
        ports.put(Relay(server, delay).server_address[1])
        signal.pause()

    (process := get_context("fork").Process(target=relay, daemon=True)).start()
    try:
        yield ports.get()
    finally:
        process.kill()


@contextmanager
def site_on_redis(*, delay=0, **changes):
    """Yields the Redis server and a scratch folder. Our settings are the defaults, but for the local file's place.

    With a ``delay``, each of the server's replies takes so many seconds longer.
    """
    with tempfile.TemporaryDirectory() as name, Redis(folder := Path(name)) as server, reached(server, delay) as port:
        values = {key: getattr(base, key) for key in dir(base) if key.isupper()}
        values |= {
            "DATABASES": {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": folder / "db.sqlite3"}},
            "CACHES": {"default": server.cache | {"LOCATION": f"redis://127.0.0.1:{port}/0"}},
            "MIDDLEWARE": [*MIDDLEWARE, OURS],
            "RATELIMITS": {"LOCAL_PATH": folder / "counts.sqlite3"},
            "RATELIMIT_BACKEND": "redis",
            "RATELIMIT_REDIS": {"host": "127.0.0.1", "port": port},
            "RATELIMIT_VIEW": "tests.benchmarks.contenders.too_many",
            "LOGGING": {
                "version": 1,
                "disable_existing_loggers": False,
                "handlers": {"file": {"class": "logging.FileHandler", "filename": os.devnull}},
                "root": {"handlers": ["file"], "level": "WARNING"},
            },
        }
        settings.configure(**values | changes)
        django.setup()
        call_command("migrate", verbosity=0)
        try:
            yield server, folder
        finally:
            with suppress(ImportError):  # Version 0.1 has it elsewhere.
                from ratelimits.engine.activity import recorder

                recorder.clear()


@dataclass(eq=False)
class Contender:
    """``block(n)`` makes n calls and returns the nanoseconds of each."""

    name: str
    block: Callable[[int], list[int]]
    baseline: "Contender | None" = None
    before: Callable[[], None] = lambda: None
    samples: list[int] = field(default_factory=list)
    cpu_samples: list[float] = field(default_factory=list)  # For each block, the process's CPU time per call.

    @property
    def median(self):
        return statistics.median(self.samples) / 1000

    @property
    def added(self):
        return self.median - (self.baseline.median if self.baseline else 0)

    @property
    def added_cpu(self):
        own, without = (statistics.median(each.cpu_samples) / 1000 if each else 0 for each in (self, self.baseline))
        return own - without

    @property
    def p99(self):
        """Of the whole call, less the baseline's median."""
        return statistics.quantiles(self.samples, n=100)[-1] / 1000 - self.median + self.added


def race(contenders, rounds=ROUNDS, block=BLOCK):
    """Each round gives every contender and baseline one block, in a new order. The first rounds only warm up."""
    everyone = list(dict.fromkeys([*contenders, *(each.baseline for each in contenders if each.baseline)]))
    dice = random.Random(0)
    for each in everyone:
        each.samples, each.cpu_samples = [], []
    for number in range(-4, rounds):
        for each in dice.sample(everyone, len(everyone)):
            each.before()
            started = time.process_time_ns()
            times = each.block(block)
            if number >= 0:
                each.cpu_samples.append((time.process_time_ns() - started) / len(times))
                each.samples += times


def print_table(head, rows):
    print("", f"| {' | '.join(head)} |", "|---" * len(head) + "|", sep="\n")
    for row in rows:
        print(f"| {' | '.join(f'{cell:,.0f}' if isinstance(cell, float) else str(cell) for cell in row)} |")
    print(flush=True)


def times_less(peer, ours):
    return f"{peer.added / ours.added:.1f}×" if ours.added >= 1 else "adds under 1 µs"
