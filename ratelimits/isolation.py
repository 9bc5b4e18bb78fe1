"""Keeping out of the way of a site's own tests."""

import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from django.db import connections


def under_test() -> bool:
    """Whether Django's runner or pytest-django has set up its test environment in this process."""
    utils = sys.modules.get("django.test.utils")
    # A shell may set that environment up too, to use the test client on real data: so ask for a runner.
    return hasattr(getattr(utils, "_TestState", None), "saved_data") and (
        "django.test.runner" in sys.modules or "pytest_django" in sys.modules
    )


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
