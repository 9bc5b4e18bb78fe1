"""The lockout, for a site's own code."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, nullcontext
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from typing import Any

from asgiref.sync import sync_to_async
from django.conf import settings

from ratelimits.clock import now_ms
from ratelimits.conf import get_conf, is_listed
from ratelimits.core.decision import as_datetime
from ratelimits.lockout import counters
from ratelimits.lockout.accounts import target_of
from ratelimits.lockout.attempts import Attempt, http_request, refusing_on_outage
from ratelimits.lockout.backend import LockoutBackend
from ratelimits.lockout.browsers import browser_accounts
from ratelimits.lockout.counters import Target
from ratelimits.lockout.database import apart
from ratelimits.lockout.pruning import all_counters
from ratelimits.logs import logger
from ratelimits.models import SignInCounter
from ratelimits.signals import account_unlocked
from ratelimits.waiting import finish


def is_wired() -> bool:
    return _is_wired(tuple(settings.AUTHENTICATION_BACKENDS))


@lru_cache(maxsize=1)
def _is_wired(backends: tuple[str, ...]) -> bool:
    return is_listed("AUTHENTICATION_BACKENDS", f"{LockoutBackend.__module__}.{LockoutBackend.__name__}")


def is_on() -> bool:
    """Whether the backend is listed and ``ENABLED`` is true."""
    return is_wired() and get_conf().enabled


@dataclass(frozen=True)
class LockStatus:
    failures: int = 0
    locked_until: datetime | None = None  # In UTC.

    @property
    def locked(self) -> bool:
        return self.locked_until is not None

    @classmethod
    def of(cls, counter: SignInCounter | None) -> "LockStatus":
        if counter is None or 0 < counter.locked_until_ms <= now_ms():
            return cls()
        return cls(counter.failures, as_datetime(counter.locked_until_ms) if counter.locked_until_ms else None)


def lock_status(user: Any) -> LockStatus:
    """The account as a browser that it does not know would find it."""
    return LockStatus.of(all_counters().filter(account=f"user:{user.pk}").first() if is_on() else None)


def unlock(user: Any) -> bool:
    """End the account's lock and clear all its counts. False if there was nothing to clear."""
    return clear(user, f"check:{user.pk}")


def clear(user: Any, *more: str) -> bool:
    """Remove the counts of wrong passwords, and ``more``."""
    with apart() as connection:
        failing, locked = counters.remove(connection, [f"user:{user.pk}", *browser_accounts(user.pk), *more], now_ms())
    if locked:
        logger.info("Unlocked user:%s.", user.pk)
        account_unlocked.send_robust(SignInCounter, user=user)
    return failing


def forget(account: str) -> bool:
    """Remove a counter that has no user: that of an unknown name, or of a deleted account."""
    with apart() as connection:
        return counters.remove(connection, [account], now_ms())[0]


alock_status = sync_to_async(lock_status)
aunlock = sync_to_async(unlock)


class Guarded:
    """What `guard` yields."""

    succeeded = False

    def succeed(self) -> None:
        self.succeeded = True


@contextmanager
def guard(user: Any, request: Any = None) -> Iterator[Guarded]:
    """Count a check of the site's own, such as a one-time code. It fails unless the block calls ``succeed()``.

    Raises `AccountLocked` before the block if the account is locked, and after it if this failure locks it.
    """
    attempt, guarded = _attempt(user, request), Guarded()
    with refusing_on_outage(), apart(lambda: True) if is_on() else nullcontext():
        finish(attempt.reserve(False))
    try:
        yield guarded
    finally:
        attempt.settle(user if guarded.succeeded else None)


@asynccontextmanager
async def aguard(user: Any, request: Any = None) -> AsyncIterator[Guarded]:
    attempt, guarded = _attempt(user, request), Guarded()
    await attempt.reserve(True)
    try:
        yield guarded
    finally:
        await sync_to_async(attempt.settle)(user if guarded.succeeded else None)


def _attempt(user: Any, request: Any) -> Attempt:
    http = http_request(request)
    # The first count is one that a right password does not clear, or knowing it would buy endless guesses.
    targets = [Target(f"check:{user.pk}", str(user.pk)), target_of(user.pk, user.password, http)]
    return Attempt(targets if is_on() else [], http)
