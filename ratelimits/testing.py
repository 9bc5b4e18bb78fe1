"""Helpers for a site's own tests."""

from ratelimits import logs, reporting
from ratelimits.isolation import under_test
from ratelimits.limiter import forget_refusals
from ratelimits.recorder import recorder
from ratelimits.stores import use_store


def reset() -> None:
    """Clear all counts."""
    if not under_test():
        raise RuntimeError("ratelimits.testing works only under Django's test runner or pytest-django.")
    use_store(None)
    forget_refusals()
    recorder.clear()
    logs.errors.clear()
    reporting.log_quota.clear()
