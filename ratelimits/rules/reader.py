"""A thread that reads the database on a connection of its own.

So it sees only what is committed, and cannot break a request's transaction.
"""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future

from django.db import close_old_connections, connections

from ratelimits.models.revision import primary_database
from ratelimits.utils.clock import LONG_AGO, is_within
from ratelimits.utils.log import report
from ratelimits.utils.threads import Job, after_fork

SILENCE = 3.0  # After this many seconds with no answer, a connection is given up.


class Reader:
    def __init__(self, name: str) -> None:
        self._name = name
        self._start_afresh()
        after_fork(self._start_afresh)

    def _start_afresh(self) -> None:
        self._queue: deque[tuple[Callable[[], object], Future[None]]] = deque()
        self._job = Job(self._name, 0, self._work)
        self._running: set[Job] = set()  # The present one while it works, and those that are stuck.
        self.heard_at = LONG_AGO  # When the database last answered, or was asked.

    def submit(self, work: Callable[[], object]) -> Future[None]:
        if self.is_silent():  # A blocked read cannot be interrupted, so its thread is left to end by itself.
            report("The database is slow to answer, so changes to the policies may not have arrived.")
            self._job.stop()
            self._job = Job(self._name, 0, self._work)
        future = Future[None]()
        self._queue.append((work, future))
        self._job.ask()
        return future

    def is_silent(self) -> bool:
        """Each thread that is still stuck doubles the wait, so that a frozen database costs few of them."""
        return self._job in self._running and not is_within(SILENCE * 2 ** (len(self._running) - 1), self.heard_at)

    def _work(self) -> None:
        job = self._job
        while self._queue and not job.stopped:
            work, future = self._queue.popleft()
            self.heard_at = time.monotonic()
            self._running.add(job)
            try:
                connection = connections[primary_database()]
                if connection.connection and not connection.is_usable():
                    connection.close()  # A persistent connection may be cut during a quiet spell.
                work()
            finally:
                self._running.discard(job)
                if future.set_running_or_notify_cancel():
                    future.set_result(None)
                if job.stopped:
                    connections.close_all()
                else:
                    close_old_connections()
