"""Keeping this process's snapshot within two seconds of the database.

A request that finds the snapshot a second old asks a thread to check it, and goes on. Only one that finds it
nearly two seconds old, as after a quiet spell, waits for the answer. The thread has its own connection, so
it sees only what is committed and cannot break a request's transaction.
"""

import asyncio
import os
import time
from collections import deque
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any

from django.core.signals import setting_changed
from django.db import Error, close_old_connections, connections
from django.dispatch import receiver

from ratelimits.conf import get_conf
from ratelimits.models.revision import primary_database, revised
from ratelimits.rules.loading import RuleSet, load, unannounced
from ratelimits.utils.aio import off_loop, run_sync
from ratelimits.utils.log import logger, report
from ratelimits.utils.testmode import notice_test, under_test, unseen_queries
from ratelimits.utils.threads import Job

CHECK_EVERY = 1.0
OVERDUE = 1.9
THOROUGH_EVERY = 45.0
SWEEP_EVERY = 30.0
# The longest that requests wait for one check, with and without a snapshot to fall back on.
PATIENCE, FIRST_PATIENCE = 0.75, 5.0
_NEVER = float("-inf")
_UNREADABLE = (Error, ValueError, TypeError, AttributeError)  # Raw SQL can leave a value that Django cannot convert.


def _within(seconds: float, moment: float) -> bool:
    return 0 <= time.monotonic() - moment < seconds


class Live:
    def __init__(self) -> None:
        self._job = Job("snapshot", 0, self._answer)
        self._sweeping = Job("sweep", SWEEP_EVERY, self._sweep)
        self.forget()

    def forget(self) -> None:
        self._rules: RuleSet | None = None
        self._thorough_at = _NEVER
        self._waiting: deque[Future[None]] = deque()
        self._suspects: list[int] = []
        self.error = ""  # Why the last check failed.
        self.expire()

    def expire(self) -> None:
        """Make the next request wait for a check that starts after now."""
        self.checked_at = self._tried_at = self._asked_at = _NEVER
        self._asked: Future[None] | None = None

    def fresh(self) -> RuleSet | None:
        return self._rules if 0 <= time.monotonic() - self._tried_at < CHECK_EVERY else None

    async def refresh(self, aio: bool) -> RuleSet:
        conf = get_conf()
        if self._rules is None:
            self._rules = RuleSet.empty(conf, conf.enabled)
        rules = self._rules
        if not conf.enabled:
            self._tried_at = time.monotonic()
            return rules
        if under_test():
            return await off_loop(aio, self._check_under_test)
        if getattr(connections[primary_database()], "is_in_memory_db", bool)():  # No other thread can see it.
            await off_loop(aio, self._check)
            return self._rules or rules
        if (asked := self._asked) is None or asked.done():
            self._asked_at = time.monotonic()
            asked = self._asked = Future()
            self._waiting.append(asked)
            self._job.ask()
        elif not _within(2 * FIRST_PATIENCE, self._asked_at):
            report("The database is slow to answer, so changes to the policies may not have arrived.")
        if not _within(OVERDUE, self.checked_at) and not (self.error and rules.tokens):
            patience = PATIENCE if rules.tokens or self.error else FIRST_PATIENCE
            if (left := min(self._asked_at + patience - time.monotonic(), patience)) > 0:
                if aio:
                    await asyncio.wait([asyncio.wrap_future(asked)], timeout=left)
                else:
                    wait([asked], left)
        return self._rules or rules

    def _answer(self) -> None:
        waiting = [self._waiting.popleft() for _ in range(len(self._waiting))]
        try:
            if waiting:
                connection = connections[primary_database()]
                if connection.connection and not connection.is_usable():
                    connection.close()  # A persistent connection may be cut during a quiet spell.
                self._check()
                if self._rules and self._rules.has_many_overrides and not self._sweeping.due:
                    self._sweeping.ask()
        finally:
            for future in waiting:
                if future.set_running_or_notify_cancel():
                    future.set_result(None)
            close_old_connections()

    def _sweep(self) -> bool:
        """Look through many overrides on a thread of their own, where it holds up neither a check nor a request."""
        if not (rules := self._rules) or not rules.has_many_overrides:
            return False
        with suppress(*_UNREADABLE):  # The checks report an outage.
            self._suspects = unannounced(rules, primary_database())
        close_old_connections()
        return True

    def _check(self) -> None:
        started, asked, old, suspects = time.monotonic(), self._asked, self._rules, self._suspects
        if old is None:
            return
        thorough = not _within(THOROUGH_EVERY, self._thorough_at)
        try:
            new = load(old, primary_database(), thorough, suspects)
        except _UNREADABLE as error:
            if not self.error:
                serves = "The last snapshot serves." if old.tokens else "Views that name one answer 503."
                logger.error("The policies cannot be read from the database: %s. %s", error, serves)
            self.error, self._tried_at = str(error) or type(error).__name__, time.monotonic()
            return
        if self.error:
            logger.warning("The policies can be read from the database again.")
        if self._rules is old:
            self._rules, self.error = new, ""
            suspects.clear()
            self._thorough_at = started if thorough else self._thorough_at
            if self._asked is asked:  # Else a change was committed meanwhile.
                self.checked_at = self._tried_at = started

    def _check_under_test(self) -> RuleSet:
        """Look at each request and on the test's own connection, so that its uncommitted rows count."""
        notice_test()
        conf = get_conf()
        try:
            with unseen_queries(primary_database()):
                self._check()
        except (AssertionError, RuntimeError):  # How the two runners forbid a test the database.
            return RuleSet.empty(conf, enabled=False)
        finally:
            self._tried_at = _NEVER
        return self._rules or RuleSet.empty(conf, enabled=False)


live = Live()


def get_rules() -> RuleSet:
    return live.fresh() or run_sync(live.refresh(False))


@receiver(revised)
def _expire(**kwargs: Any) -> None:
    live.expire()


@receiver(setting_changed)
def _forget(setting: str, **kwargs: Any) -> None:
    if setting in ("RATELIMITS", "CACHES", "ROOT_URLCONF", "REST_FRAMEWORK"):
        live.forget()


os.register_at_fork(after_in_child=live.expire)
