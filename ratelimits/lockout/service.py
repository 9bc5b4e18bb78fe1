"""The lockout, for a site's own code."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from asgiref.sync import sync_to_async
from django.db import Error
from django.views.decorators.debug import sensitive_variables

from ratelimits.conf import get_conf, is_listed
from ratelimits.core.decision import as_datetime
from ratelimits.lockout import allauth, counters, events, progress, recent, saving
from ratelimits.lockout.accounts import Search, site_backends
from ratelimits.lockout.attempts import Attempt, http_request, unavailable
from ratelimits.lockout.browsers import NUMBERS, password_target
from ratelimits.lockout.counters import Target, user_target
from ratelimits.models import SignInCounter
from ratelimits.signals import account_unlocked
from ratelimits.utils.clock import now_ms
from ratelimits.utils.log import logger


def is_wired() -> bool:
    return is_listed("AUTHENTICATION_BACKENDS", "ratelimits.lockout.backend.LockoutBackend")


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


def lock_status(user: Any) -> LockStatus:
    """The account as a browser that it does not know would find it."""
    if not is_on():
        return LockStatus()
    saving.save_waiting()
    return _status(user_target(user.pk).account)


def user_accounts(user: Any, *, and_codes: bool = True) -> list[str]:
    """A user's counters: of passwords, of passwords in each known browser, and of codes."""
    kinds = ["user"] + [f"browser:{number}" for number in range(NUMBERS)]
    if and_codes:
        kinds.append("check")
    return [user_target(user.pk, kind).account for kind in kinds]


def failing_counters(accounts: list[str]) -> dict[str, LockStatus]:
    """Those of these counters that have failures which count."""
    if not is_on():
        return {}
    saving.save_waiting()
    with counters.counters_table():
        saved = set(counters.all_counters().filter(account__in=accounts).values_list("account", flat=True))
    statuses = {
        account: _status(account)
        for account, current in zip(accounts, progress.read(*accounts), strict=True)
        if current.failures or account in saved
    }
    return {account: status for account, status in statuses.items() if status.failures}


def _status(account: str) -> LockStatus:
    row = counters.read(Target(account), now_ms())
    if account.startswith("browser:") and not row.rule.trust_devices:
        return LockStatus()
    [current] = progress.read(account)
    if row.locked_until_ms or not current.is_ahead_of(row):
        current.take_count(row)
    return LockStatus(current.failures, as_datetime(current.locked_until_ms) if current.locked_until_ms else None)


def unlock(user: Any) -> bool:
    """End the account's lock and clear all its counts. False if there was nothing to clear."""
    return clear_counts(user, and_codes=True)


def clear_counts(user: Any, *, and_codes: bool) -> bool:
    """Remove the counts of wrong passwords, and perhaps of wrong codes. False if there were none."""
    lock_ends = remove_counters(*user_accounts(user, and_codes=and_codes))
    was_locked = any(lock_ends)
    if allauth.is_installed() and is_on():
        counts = [allauth.LOGIN]
        # Anyone can change a password of their own, so that alone must not buy their address more guesses.
        if and_codes or was_locked:
            counts.append(allauth.ADDRESS)
        if and_codes:
            counts.append(allauth.CODES)
        allauth.note_unlock(user, counts)
    if was_locked:
        logger.info("Unlocked %s.", user_target(user.pk).account)
        events.add(events.Outcome.UNLOCKED, user_target(user.pk), http_request(None))
        account_unlocked.send_robust(SignInCounter, user=user)
    return bool(lock_ends)


def remove_counters(*accounts: str) -> list[int]:
    """Delete counters, as a part of the site's transaction. For each that had failures: the end of its lock, or 0."""
    saving.save_waiting()
    in_store = progress.read(*accounts)
    rows = counters.remove(accounts)
    lock_ends = []
    for account, current in zip(accounts, in_store, strict=True):
        if current.failures or current.unsaved or account in rows:
            progress.update(account, progress.Progress.unlock, counters.counters_schema())
        count = current if current.unsaved else rows.get(account)
        if count and count.failures and not 0 < count.locked_until_ms <= now_ms():
            lock_ends.append(count.locked_until_ms)
    return lock_ends


@sensitive_variables()
def recent_failures(request: Any = None, *, username: Any = None) -> recent.RecentFailures:
    """The failed sign-ins of the last hour: to this name's account, from this request's address, and on the site."""
    if not is_on():
        return recent.RecentFailures()
    http = http_request(request)
    targets = []
    if username:
        credentials = {"username": username}
        search = Search(credentials, site_backends().values())
        try:
            targets = search.targets(request, http, credentials)
        except Error as error:
            raise unavailable(error) from None
        search.finish()
    return recent.read(targets, http)


arecent_failures = sync_to_async(recent_failures)
alock_status = sync_to_async(lock_status)
aunlock = sync_to_async(unlock)


def guard(user: Any, request: Any = None) -> Attempt:
    """Count a check of the site's own, such as a one-time code. It fails unless the block calls ``succeed()``.

    Raises `AccountLocked` before the block if the account is locked, and after it if this failure locks it.
    """
    http = http_request(request)
    # The first count is one that a right password does not clear, or knowing it would buy endless guesses.
    targets = [user_target(user.pk, "check"), password_target(user.pk, user.password, http)]
    return Attempt(targets if is_on() else [], http, user)


@asynccontextmanager
async def aguard(user: Any, request: Any = None) -> AsyncIterator[Attempt]:
    async with await sync_to_async(guard)(user, request) as attempt:
        yield attempt
