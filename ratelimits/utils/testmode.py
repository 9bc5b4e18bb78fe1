"""Keeping out of the way of a site's own tests."""

import os
import sys
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from django.db import connections
from django.dispatch import Signal

# Sent before a test's first decision, if another test has run in this process.
test_changed = Signal()

_testing = False
_last_test: object = None
_noticing = threading.RLock()


def under_test() -> bool:
    """Whether Django's runner or pytest-django has set up its test environment in this process.

    It stays true after the teardown, so that what is flushed at exit cannot reach the site's store.
    """
    global _testing
    # A shell may set that environment up too, to use the test client on real data: so ask for a runner.
    _testing = _testing or (
        hasattr(getattr(sys.modules.get("django.test.utils"), "_TestState", None), "saved_data")
        and ("django.test.runner" in sys.modules or "pytest_django" in sys.modules)
    )
    return _testing


def _current_test() -> object:
    """Something that differs from one test to the next. Neither runner has a hook for an installed app."""
    if name := os.environ.get("PYTEST_CURRENT_TEST"):
        name = name.rpartition(" ")[0]  # Without "(setup)" or "(call)".
    results = getattr(sys.modules.get("unittest.signals"), "_results", ())
    return name, [(result, result.testsRun) for result in list(results)]


def notice_test() -> None:
    """A policy that `migrate` created outlives each test. Its counts must not."""
    global _last_test
    with _noticing:  # Or one of a test's threads could clear what another has just counted.
        last, _last_test = _last_test, _current_test()
        if last not in (None, _last_test):
            test_changed.send(None)


@contextmanager
def unseen_queries(alias: str) -> Iterator[None]:
    """Under test, keep our queries out of the log that ``assertNumQueries`` counts."""
    if not under_test():
        yield
        return
    connection = connections[alias]
    log, connection.queries_log = connection.queries_log, deque(maxlen=connection.queries_limit)
    try:
        yield
    finally:
        connection.queries_log = log
