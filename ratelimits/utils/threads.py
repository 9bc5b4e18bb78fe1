"""Work that no request should wait for."""

import os
import threading
import time
import weakref
from collections.abc import Callable

from ratelimits.utils.log import logger, report

_jobs: "weakref.WeakSet[Job]" = weakref.WeakSet()


def after_fork(callback: Callable[[], object]) -> None:
    """Call this in each child process. Windows does not fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=callback)


class Job:
    """Calls ``work`` on a thread, ``delay`` seconds after it is asked to, and again while that returns true.

    The thread starts on first use, which is after a server has forked and gevent has patched.
    """

    def __init__(self, name: str, delay: float, work: Callable[[], bool | None]) -> None:
        self._name, self._delay, self._work = name, delay, work
        self._events: dict[None, threading.Event] = {}
        self.due = self.stopped = False
        _jobs.add(self)

    def ask(self) -> None:
        self.due = True
        if self.stopped:
            return
        mine = threading.Event()
        wanted = self._events.setdefault(None, mine)  # Atomic, so only one caller starts the thread.
        wanted.set()
        if wanted is mine:
            try:
                threading.Thread(target=self._loop, args=(mine,), name=f"ratelimits-{self._name}", daemon=True).start()
            except RuntimeError:  # The process is out of threads, or is ending. The next caller tries again.
                report("The background job %r cannot be started.", self._name, exc_info=True)
                self.forget_thread()

    def stop(self) -> None:
        """Start no more work. What is running finishes."""
        self.stopped = True

    def forget_thread(self) -> None:
        self._events.clear()
        self.due = False

    def _loop(self, wanted: threading.Event) -> None:
        while not self.stopped and wanted.wait():
            time.sleep(self._delay)
            wanted.clear()
            self.due = False
            try:
                if not self.stopped and self._work():
                    self.ask()
            except Exception:  # The thread must outlive any one failure.
                logger.exception("The background job %r failed.", self._name)


@after_fork
def _forget_threads() -> None:
    for job in _jobs:
        job.forget_thread()
