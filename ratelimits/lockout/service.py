"""The lockout, for a site's own code."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from typing import Any

from asgiref.sync import sync_to_async
from django.conf import settings

from ratelimits.conf import get_conf, is_listed
from ratelimits.core.decision import as_datetime
from ratelimits.lockout import allauth, counters, progress, saving
from ratelimits.lockout.accounts import target_of
from ratelimits.lockout.attempts import Attempt, http_request
from ratelimits.lockout.backend import LockoutBackend
from ratelimits.lockout.browsers import browser_accounts
from ratelimits.models import SignInCounter
from ratelimits.signals import account_unlocked
from ratelimits.utils.clock import now_ms
from ratelimits.utils.log import logger
from ratelimits.utils.tenants import user_key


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


def lock_status(user: Any) -> LockStatus:
    """The account as a browser that it does not know would find it."""
    if not is_on():
        return LockStatus()
    saving.save_waiting()
    return _status(f"user:{user_key(user.pk)}")


def user_accounts(user: Any) -> list[str]:
    """All of a user's counters: of passwords, of passwords in each known browser, and of codes."""
    return [f"user:{user_key(user.pk)}", *browser_accounts(user.pk), f"check:{user_key(user.pk)}"]


def failing_counters(accounts: list[str]) -> dict[str, LockStatus]:
    """Those of these counters that have failures which count."""
    if not is_on():
        return {}
    saving.save_waiting()
    with counters.counters_table():
        saved = set(counters.all_counters().filter(account__in=accounts).values_list("account", flat=True))
    used = [account for account, state in progress.read(*accounts).items() if state.failures or account in saved]
    return {account: status for account in used if (status := _status(account)).failures}


def _status(account: str) -> LockStatus:
    row = counters.read(counters.Target(account), now_ms(), now_ms())
    if account.startswith("browser:") and not row.rule.trust_devices:
        return LockStatus()
    state = progress.read(account)[account]
    if row.locked_until_ms or not state.is_ahead_of(row):
        state.take_count(row)
    return LockStatus(state.failures, as_datetime(state.locked_until_ms) if state.locked_until_ms else None)


def unlock(user: Any) -> bool:
    """End the account's lock and clear all its counts. False if there was nothing to clear."""
    return clear_passwords(user, and_codes=True)


def clear_passwords(user: Any, *, and_codes: bool = False) -> bool:
    """Remove the counts of wrong passwords, and perhaps of wrong codes."""
    locks = remove_counters(*(each for each in user_accounts(user) if and_codes or not each.startswith("check:")))
    if allauth.is_installed() and is_on():
        # Anyone can change a password of their own, so that alone must not buy their address more guesses.
        wanted = {allauth.LOGIN: True, allauth.ADDRESS: and_codes or any(locks), allauth.CODES: and_codes}
        allauth.note_unlock(user, [count for count in wanted if wanted[count]])
    if any(locks):
        logger.info("Unlocked user:%s.", user_key(user.pk))
        account_unlocked.send_robust(SignInCounter, user=user)
    return bool(locks)


def remove_counters(*accounts: str) -> list[int]:
    """Delete counters, as a part of the site's transaction. For each that had failures: the end of its lock, or 0."""
    saving.save_waiting()
    schema, states = counters.counters_schema(), progress.read(*accounts)
    found = counters.remove(accounts)
    for account, state in states.items():
        if state.unsaved:
            found[account] = [state.failures, state.locked_until_ms]
        if state.failures or account in found:
            progress.update(account, lambda each: each.unlock(schema))
    return [until for failures, until in found.values() if failures and not 0 < until <= now_ms()]


alock_status = sync_to_async(lock_status)
aunlock = sync_to_async(unlock)


def guard(user: Any, request: Any = None) -> Attempt:
    """Count a check of the site's own, such as a one-time code. It fails unless the block calls ``succeed()``.

    Raises `AccountLocked` before the block if the account is locked, and after it if this failure locks it.
    """
    http, key = http_request(request), user_key(user.pk)
    # The first count is one that a right password does not clear, or knowing it would buy endless guesses.
    targets = [counters.Target(f"check:{key}", key), target_of(user.pk, user.password, http)]
    return Attempt(targets if is_on() else [], http, user)


@asynccontextmanager
async def aguard(user: Any, request: Any = None) -> AsyncIterator[Attempt]:
    async with await sync_to_async(guard)(user, request) as attempt:
        yield attempt
