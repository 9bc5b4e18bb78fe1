"""All that we know of Django's test runner and pytest-django: how to keep out of the way of a site's own tests."""

import os
import sys
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, wraps
from typing import Any

from django.core.signals import setting_changed
from django.db import connections, transaction

from ratelimits import stores
from ratelimits.callers import plans, tiers
from ratelimits.engine import activity, outages, records
from ratelimits.lockout import events, progress, recent, saving
from ratelimits.models.revision import primary_database
from ratelimits.rules import cache as rules_cache
from ratelimits.rules.loading import RuleSet, load
from ratelimits.utils import hooks, log

_last_test: object = None
_tests_started = 0
_main_connections: dict[str, Any] = {}  # The main thread's, by alias.
_lock = threading.RLock()


def install() -> None:
    """Neither runner tells an installed app that it has started, so we look each time that we are used."""
    hooks.before_use = notice_test
    hooks.own_queries = _own_queries
    hooks.is_deployed = _is_deployed


def under_test() -> bool:
    """It stays true after the teardown, so that what is flushed at exit cannot reach the site's store."""
    # A shell may set up the test environment too, to use the test client on real data: so ask for a runner.
    return _last_test is not None or (
        hasattr(getattr(sys.modules.get("django.test.utils"), "_TestState", None), "saved_data")
        and ("django.test.runner" in sys.modules or "pytest_django" in sys.modules)
    )


def notice_test() -> None:
    """Give each test empty counts. A policy that `migrate` created outlives a test, and its counts must not."""
    global _last_test
    if under_test():
        with _lock:  # Or one of a test's threads could clear what another has just counted.
            last, _last_test = _last_test, _current_test()
            if last != _last_test:
                _isolate()
                clear_counts()


def clear_counts() -> None:
    stores.use_store(None)
    activity.recorder.clear()
    saving.discard()
    events.discard()
    records.discard()
    outages.clear()
    progress.last_saves.clear()
    plans.forget()
    log.clear_quotas()


def _current_test() -> object:
    """Something that differs from one test to the next."""
    if name := os.environ.get("PYTEST_CURRENT_TEST"):
        name = name.rpartition(" ")[0]  # Without "(setup)" or "(call)".
    return name, _tests_started


def _count_tests() -> None:
    """Under pytest too, which takes ``setUpTestData`` for a part of the class's first test."""
    from unittest import TestCase

    run = TestCase.run

    @wraps(run)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        global _tests_started
        _tests_started += 1
        return run(*args, **kwargs)

    TestCase.run = wrapper  # type: ignore[method-assign]


@cache
def _isolate() -> None:
    _count_tests()
    stores.open_store = stores.open_memory
    rules_cache.use(_TestRuleCache)
    tiers.REMEMBER_SECONDS = 0  # Tests reuse primary keys, so one user's groups would be taken for another's.
    plans.REMEMBER_SECONDS = 0
    activity.recorder.job.stop()  # Whoever reads the activity flushes it first.
    saving.job.stop()  # A test's rows must go with its transaction.
    records.job.stop()
    events.job.stop()
    recent.job.stop()
    hooks.under_test = True
    hooks.in_transaction = _in_transaction
    hooks.is_beside_test = _is_beside_test
    setting_changed.disconnect(stores.settings_changed)


class _TestRuleCache(rules_cache.RuleCache):
    """Reads on each request and on the test's own connection, so that the test's uncommitted rows count."""

    _read_in: object = None
    _tests_connection: Any = None  # The main thread's, once this test has read the rules on it.

    def needs_connection(self) -> bool:
        return True

    def check_here(self) -> RuleSet:
        notice_test()
        connection = connections[primary_database()]
        own = self._tests_connection if self._read_in == _last_test else None
        if own not in (None, connection) and own.in_atomic_block:
            return self.rules  # This is another of the test's threads, whose connection cannot see the test's rows.
        try:
            with _own_queries(primary_database()):
                self.rules, self._read_in = load(self.rules, self.schemas), _last_test
            self._tests_connection = connection if threading.current_thread() is threading.main_thread() else own
        except Exception:  # The test may not use the database, or has mocked it to raise whatever it likes.
            if self._read_in != _last_test:
                return RuleSet.empty(self.rules.conf, enabled=False)
        return self.rules


@contextmanager
def _own_queries(alias: str, *, optional: bool = False) -> Iterator[None]:
    """Keep our queries out of the log that ``assertNumQueries`` counts."""
    if not under_test():
        yield
        return
    notice_test()
    connection = connections[alias]
    if threading.current_thread() is threading.main_thread():
        _main_connections[alias] = connection
    queries, connection.queries_log = connection.queries_log, deque(maxlen=connection.queries_limit)
    try:
        yield
    except (AssertionError, RuntimeError):  # How the two runners forbid a test the database.
        if not optional:
            raise
    finally:
        connection.queries_log = queries


def _in_transaction(connection: Any) -> bool:
    """The blocks that a ``TestCase`` opens are not the site's. Django allows a durable block inside those alone."""
    if not connection.in_atomic_block:
        return not connection.get_autocommit()
    with suppress(RuntimeError), transaction.atomic(connection.alias, savepoint=False, durable=True):
        return False
    return True


def _is_beside_test(connection: Any) -> bool:
    own = _main_connections.get(connection.alias, connection)
    return own is not connection and own.in_atomic_block


def _is_deployed() -> bool:
    """Django's runner checks a site whose tables are empty and whose store will be private. pytest runs no checks."""
    return not under_test() or "pytest_django" in sys.modules
