"""One attempt, from taking its slots to saving its verdict.

It takes a slot before the secret is checked, which is what stops parallel guesses.
"""

import asyncio
import math
import random
import re
import secrets
import socket
import time
from collections.abc import Iterator
from contextvars import ContextVar
from functools import partial
from typing import Any, NoReturn, Self

from asgiref.sync import sync_to_async
from django.contrib.auth import get_user_model
from django.db import Error
from django.http import HttpRequest
from django.utils.translation import gettext, ngettext

from ratelimits.callers import client_address
from ratelimits.core.decision import Decision, Refusal, as_datetime
from ratelimits.engine.reservations import Reservation
from ratelimits.exceptions import RateLimited
from ratelimits.http import credentials
from ratelimits.http.state import RequestState, current_request, state_of
from ratelimits.lockout import counters, events, progress, pruning, recent, saving
from ratelimits.lockout.browsers import remember
from ratelimits.lockout.counters import Row, Target
from ratelimits.lockout.events import Outcome
from ratelimits.lockout.progress import Failure, Progress
from ratelimits.models import SignInCounter
from ratelimits.signals import account_locked
from ratelimits.utils import hooks
from ratelimits.utils.clock import now_ms
from ratelimits.utils.internals import unwrap
from ratelimits.utils.log import Quota, logger, report
from ratelimits.utils.tenants import local_key, user_key

MOST_WAIT_SECONDS = 10.0
# HTTP and LDAP clients each have classes of their own for these, which do not derive from Python's.
_UNREACHABLE = re.compile("Connect(ion)?Error|Timeout|TIMEOUT|SERVER_DOWN|LDAPCommunicationError")
_unknown_locks = Quota(10)
# The accounts that the code around us is checking, each with its request.
_in_progress: ContextVar[frozenset[object]] = ContextVar("ratelimits_accounts", default=frozenset())


class AccountLocked(RateLimited):
    """The 423. Raised in a view, it becomes the responder's answer."""


def _locked(row: Row, until_ms: int) -> RateLimited:
    wait_ms = max(until_ms - now_ms(), 1)
    minutes = math.ceil(wait_ms / 60_000)
    message = ngettext(
        "This account is locked after too many failed sign-ins. Try again in %(minutes)d minute.",
        "This account is locked after too many failed sign-ins. Try again in %(minutes)d minutes.",
        minutes,
    )
    message %= {"minutes": minutes}
    refusal = Refusal(423, "SIGN_IN_ACCOUNT_LOCKED", message, wait_ms, account=row.account, user_pk=row.user_pk)
    return AccountLocked(Decision(now_ms(), [], refusal))


def _busy() -> RateLimited:
    message = gettext("Other sign-ins to this account are being checked. Try again in a moment.")
    return RateLimited(Decision(now_ms(), [], Refusal(429, "SIGN_IN_BUSY", message, 1000)))


def unavailable(error: Error) -> RateLimited:
    """A guess is not checked while nobody can tell whether its account is locked."""
    # Only the error's kind is logged: a driver's message may quote the name that was looked up.
    report("Sign-ins are refused, since the database raised %s. Has `migrate` run?", type(error).__name__)
    message = gettext("Sign-in is not available just now. Try again later.")
    return RateLimited(Decision(now_ms(), [], Refusal(503, "SIGN_IN_UNAVAILABLE", message, 5000)))


def _is_outage(error: BaseException | None) -> bool:
    """Whether the error, or one that led to it, says that a server could not be reached."""
    for _ in range(10):  # The causes may form a loop.
        if error is None:
            break
        is_unreachable = any(_UNREACHABLE.search(kind.__name__) for kind in type(error).__mro__)
        if is_unreachable or isinstance(error, Error | socket.gaierror):
            return True
        error = error.__cause__ or error.__context__
    return False


def http_request(request: Any) -> HttpRequest | None:
    """The request that the middleware is serving, whatever the site's code has passed."""
    found = current_request.get()
    if not found and hasattr(request, "__dict__"):
        found = unwrap(request)
    return found if isinstance(found, HttpRequest) else None


class Attempt:
    """A ``with`` or ``async with`` block around one check. It is a failure unless the block calls `succeed`.

    Raises `AccountLocked` before the block if the account is locked, and after it if this failure locks it.
    """

    succeeded = False
    rejected = False  # The secret was found wrong, so this counts even if the block then meets an outage.
    _address = ""
    _state: RequestState | None = None  # None unless the middleware or a decorator is serving the request.
    _guess: Reservation | None = None  # The charge to the policies that count bad credentials.
    _write_failed = False

    def __init__(self, targets: list[Target], request: HttpRequest | None, user: Any = None) -> None:
        self.user = user  # Whom a success signs in.
        self._id = secrets.token_hex(6)
        self._request = request
        self._pauses = _pauses()
        # A check inside another on the same account, as by a backend that calls `authenticate()`, is a part of that.
        self._outer_checks = _in_progress.get()
        self._checks = self._outer_checks | {(target.account, request) for target in targets}
        # The counters that still need a slot, and the rows of those that have one.
        self._wanted = [target for target in targets if (target.account, request) not in self._outer_checks]
        self._held: list[Row] = []
        if request:
            self._address = client_address(request).text
            state = state_of(request)
            if state.will_close:
                self._state = state

    def succeed(self) -> None:
        self.succeeded = True

    def __enter__(self) -> Self:
        try:
            while not self._begin():
                time.sleep(next(self._pauses))
        except BaseException:
            self._give_up()
            raise
        _in_progress.set(self._checks)
        return self

    async def __aenter__(self) -> Self:
        try:
            while not await sync_to_async(self._begin)():
                await asyncio.sleep(next(self._pauses))
        except BaseException:
            await sync_to_async(self._give_up)()
            raise
        _in_progress.set(self._checks)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        _in_progress.set(self._outer_checks)
        if self.succeeded:
            self._record_success()
        elif _is_outage(error) and not self.rejected:
            self._give_up()
        elif self._held:
            self._record_failure()

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        _in_progress.set(self._outer_checks)
        await sync_to_async(self.__exit__)(kind, error, traceback)

    def _begin(self) -> bool:
        """Take the slots that are still wanted, and then charge the guess. False if it has to wait for a slot."""
        while self._wanted:
            if not self._take_slot(self._wanted[0]):
                return False
            del self._wanted[0]
        if self._held and self._state:
            self._guess = credentials.charge_guess(self._state)
            if not self._guess and self._state.decision:
                raise RateLimited(self._state.decision)
        return True

    def _take_slot(self, target: Target, *, may_reread: bool = True) -> bool:
        saving.save_waiting()
        # These are noted before the row is read, and only the row says which of the two counters is used.
        accounts = (target.account, target.browser_account)
        known_saves = {account: progress.last_saves.get(account, progress.NO_SAVE) for account in accounts}
        try:
            row = counters.read(target, self._state.began_ms if self._state else 0)
        except Error as error:
            raise unavailable(error) from None
        if row.locked_until_ms:
            self._refuse(row, row.locked_until_ms)
        current = progress.update(row.account, Progress.start, self._id, row, known_saves[row.account])
        if current is None:  # Another worker has saved a verdict, perhaps since the row was read.
            return may_reread and self._take_slot(target, may_reread=False)
        if current.locked_until_ms:
            self._refuse(row, current.locked_until_ms)
        if self._id in current.checking:
            self._held.append(row)
            return True
        if not current.may_wait(self._id):
            raise _busy()
        return False

    def _refuse(self, row: Row, until_ms: int) -> NoReturn:
        self._log(Outcome.REFUSED, [row])
        raise _locked(row, until_ms)

    def _log(self, outcome: str, rows: list[Row]) -> None:
        """Once for each account, though a code is counted on two counters of one user."""
        for row in {row.user_pk: row for row in rows}.values():
            events.add(outcome, row, self._request, self._state)

    def _give_up(self) -> None:
        """There is no verdict, so nothing is counted."""
        for row in self._held:
            progress.update(row.account, Progress.release, self._id, row)
        if self._guess:
            self._guess.apply_outcome(())

    def _record_success(self) -> None:
        user_pk = user_key(getattr(self.user, "pk", None))
        if self._guess:
            self._guess.apply_outcome(())
        for row in self._held:
            # Signing in to one account says nothing for another that shares its e-mail address.
            is_anothers = row.user_pk not in ("", user_pk)
            method = Progress.release if is_anothers else Progress.succeed
            saved_failures = progress.update(row.account, method, self._id, row)
            if saved_failures:
                saving.save(self._state, self._save_success, row, saved_failures)
        own_rows = [row for row in self._held if row.user_pk == user_pk]
        self._log(Outcome.SUCCEEDED, own_rows)
        if any(row.rule.trust_devices for row in own_rows) and self._state:
            self._state.after_view += (partial(remember, self._request, self.user),)

    def _record_failure(self) -> None:
        if self._state:
            credentials.rejected(self._state, self._guess)
        locks = []
        new_locks: dict[str, tuple[Row, Failure]] = {}  # By user: a code is on two counters, and may lock both.
        for row in self._held:
            failure = progress.update(row.account, Progress.fail, self._id, row)
            saving.save(self._state, self._save_failure, row, failure, now_ms())
            if failure.began_lock:
                new_locks.setdefault(row.user_pk, (row, failure))
            if pruning.is_due(row):
                saving.save(self._state, pruning.drop_spent)
            if failure.locked_until_ms:
                locks.append((row, failure.locked_until_ms))
        self._log(Outcome.FAILED, self._held)
        recent.add(self._held, self._request)
        for row, failure in new_locks.values():
            self._log(Outcome.LOCKED, [row])
            saving.save(self._state, self._announce_lock, row, failure)
        if locks:
            row, until_ms = max(locks, key=lambda lock: lock[1])
            raise _locked(row, until_ms)

    def _save_success(self, row: Row, failures: int) -> None:
        counters.subtract_failures(row, failures)
        progress.update(row.account, Progress.note_saved, self._id, row.schema)

    def _save_failure(self, row: Row, failure: Failure, now: int) -> None:
        was_delayed = row.snapshot_ms is not None or self._write_failed
        if was_delayed and self._id in progress.read(row.account)[0].cancelled:
            return
        try:
            counters.add_failure(row, failure.locked_until_ms, now, self._address)
        except Error:
            self._write_failed = True
            progress.update(row.account, Progress.keep_unsaved, self._id)
            raise
        progress.update(row.account, Progress.note_saved, self._id, row.schema)

    def _announce_lock(self, row: Row, failure: Failure) -> None:
        until = as_datetime(failure.locked_until_ms)
        if row.user_pk or _unknown_locks.admits(row.account):
            logger.warning(
                "Locked %s until %s after %d failed sign-ins, the last from %s.",
                row.account,  # Not the user name, which may be an e-mail address.
                until.isoformat(timespec="seconds"),
                failure.number,
                self._address or "no address",
            )
        if row.user_pk and account_locked.has_listeners(SignInCounter):
            users = get_user_model()._base_manager.filter(pk=str(local_key(row.user_pk)))
            with hooks.own_queries(users.db):
                user = users.first()
            if user is not None:
                account_locked.send_robust(SignInCounter, user=user, request=self._request, locked_until=until)


def _pauses() -> Iterator[float]:
    """Growing waits for a slot. Raises the 429 once they have lasted too long."""
    started = time.monotonic()
    slept = 0.0  # Counted as well, since a site's tests may freeze the clock.
    while max(time.monotonic() - started, slept) < MOST_WAIT_SECONDS:
        pause = random.uniform(0.01, min(0.02 + slept / 4, 0.15))
        yield pause
        slept += pause
    raise _busy()
