"""Work that no request should wait for."""

import atexit
import os
import threading
import time
import weakref
from collections.abc import Callable
from functools import partial

from ratelimits.utils.log import logger, report

_jobs: "weakref.WeakSet[Job]" = weakref.WeakSet()
_LONGEST_WAIT_AT_EXIT = 5  # Seconds.
exit_handlers: list[Callable[[], None]] = []  # For a server that skips `atexit`.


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
        self.stopped = False
        self.forget_thread()
        _jobs.add(self)

    def ask(self) -> None:
        self.due = True
        if self.stopped:
            return
        mine = threading.Event()
        wanted = self._events.setdefault(None, mine)  # Atomic, so only one caller starts the thread.
        wanted.set()
        if wanted is mine:
            self._working = threading.Lock()  # Anew, as gevent may have patched since.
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
        self._working = threading.Lock()
        self.due = False

    def at_exit(self, work: Callable[[], object]) -> None:
        """Call this when the process ends, but first let the thread finish what it has begun."""
        handler = partial(self._finish, work)
        exit_handlers.append(handler)
        atexit.register(handler)

    def _finish(self, work: Callable[[], object]) -> None:
        working = self._working
        if working.acquire(timeout=_LONGEST_WAIT_AT_EXIT):
            self._try(work)
            working.release()

    def _try(self, work: Callable[[], object]) -> object:
        try:
            return not self.stopped and work()
        except Exception:  # The thread must outlive any one failure.
            logger.exception("The background job %r failed.", self._name)
            return False

    def _loop(self, wanted: threading.Event) -> None:
        while not self.stopped and wanted.wait():
            time.sleep(self._delay)
            wanted.clear()
            self.due = False
            with self._working:
                if self._try(self._work):
                    self.ask()


@after_fork
def _forget_threads() -> None:
    for job in _jobs:
        job.forget_thread()
