"""One attempt. It takes a slot before the secret is checked, which is what stops parallel guesses."""

import asyncio
import random
import re
import secrets
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, Self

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
from ratelimits.http.state import current_request, state_of
from ratelimits.lockout import counters, progress, pruning, saving
from ratelimits.lockout.browsers import remember
from ratelimits.lockout.counters import Row, Target
from ratelimits.lockout.progress import Progress
from ratelimits.models import SignInCounter
from ratelimits.signals import account_locked
from ratelimits.utils import hooks
from ratelimits.utils.clock import now_ms
from ratelimits.utils.internals import unwrap
from ratelimits.utils.log import Quota, logger, report
from ratelimits.utils.tenants import local_key, user_key

PATIENCE = 10.0
# HTTP and LDAP clients each have classes of their own for these, which do not derive from Python's.
_UNREACHABLE = re.compile("Connect(ion)?Error|Timeout|TIMEOUT|SERVER_DOWN|LDAPCommunicationError")
_unknown_locks = Quota(10)
_in_progress: ContextVar[frozenset[object]] = ContextVar("ratelimits_accounts", default=frozenset())


class AccountLocked(RateLimited):
    """The 423. Raised in a view, it becomes the responder's answer."""


def _locked(row: Row, until_ms: int) -> RateLimited:
    wait = max(until_ms - now_ms(), 1)
    minutes = -(-wait // 60_000)
    message = ngettext(
        "This account is locked after too many failed sign-ins. Try again in %(minutes)d minute.",
        "This account is locked after too many failed sign-ins. Try again in %(minutes)d minutes.",
        minutes,
    )
    message %= {"minutes": minutes}
    refusal = Refusal(423, "SIGN_IN_ACCOUNT_LOCKED", message, wait, account=row.account, user_pk=row.user_pk)
    return AccountLocked(Decision(now_ms(), [], refusal))


def _busy() -> RateLimited:
    message = gettext("Other sign-ins to this account are being checked. Try again in a moment.")
    return RateLimited(Decision(now_ms(), [], Refusal(429, "SIGN_IN_BUSY", message, 1000)))


@contextmanager
def refusing_on_outage() -> Iterator[None]:
    """A guess is not checked while nobody can tell whether its account is locked."""
    try:
        yield
    except Error as error:
        # Only its kind: a driver's message may quote the name that was looked up.
        report("Sign-ins are refused, since the database raised %s. Has `migrate` run?", type(error).__name__)
        message = gettext("Sign-in is not available just now. Try again later.")
        raise RateLimited(Decision(now_ms(), [], Refusal(503, "SIGN_IN_UNAVAILABLE", message, 5000))) from None


def is_outage(error: BaseException | None) -> bool:
    """Whether the error, or one that led to it, says that a server could not be reached."""
    for _ in range(10):
        if error is None:
            break
        if isinstance(error, Error | socket.gaierror) or any(
            _UNREACHABLE.search(kind.__name__) for kind in type(error).__mro__
        ):
            return True
        error = error.__cause__ or error.__context__
    return False


def http_request(request: Any) -> HttpRequest | None:
    """The request that the middleware is serving, whatever the site's code has passed."""
    found = current_request.get() or (request and hasattr(request, "__dict__") and unwrap(request))
    return found if isinstance(found, HttpRequest) else None


class Attempt:
    """A ``with`` or ``async with`` block around one check. It is a failure unless the block calls `succeed`.

    Raises `AccountLocked` before the block if the account is locked, and after it if this failure locks it.
    """

    def __init__(self, targets: list[Target], request: HttpRequest | None, user: Any = None) -> None:
        self.user = user  # Whom a success signs in.
        self.succeeded = False
        self.rejected = False  # The secret was found wrong, so this counts even if the block then meets an outage.
        # A check inside another on the same account, as by a backend that calls `authenticate()`, is a part of that.
        self._outer = _in_progress.get()
        self._wanted, self._request = [each for each in targets if (each.account, request) not in self._outer], request
        self._accounts = self._outer | {(each.account, request) for each in targets}
        self._guess: Reservation | None = None
        self._held: list[Row] = []
        self._write_failed = False
        self._id = secrets.token_hex(6)
        self._address = client_address(request).text if request else ""
        self._state = state if request and (state := state_of(request)).will_close else None

    def succeed(self) -> None:
        self.succeeded = True

    def __enter__(self) -> Self:
        try:
            pauses = _pauses()
            while pause := self._take_slots(pauses):
                time.sleep(pause)
        except BaseException:
            self._give_up()
            raise
        _in_progress.set(self._accounts)
        return self

    async def __aenter__(self) -> Self:
        try:
            pauses = _pauses()
            while pause := await sync_to_async(self._take_slots)(pauses):
                await asyncio.sleep(pause)
        except BaseException:
            await sync_to_async(self._give_up)()
            raise
        _in_progress.set(self._accounts)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        _in_progress.set(self._outer)
        if self.succeeded:
            self._succeed()
        elif is_outage(error) and not self.rejected:
            self._give_up()
        elif self._held:
            self._fail()

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        _in_progress.set(self._outer)
        await sync_to_async(self.__exit__)(kind, error, traceback)

    def _take_slots(self, pauses: Iterator[float]) -> float:
        """Returns 0 once there is a slot for every target, and otherwise how long to wait before the next try."""
        while self._wanted and self._take_slot(self._wanted[0]):
            del self._wanted[0]
        if self._wanted:
            if pause := next(pauses, 0):
                return pause
            raise _busy()
        if self._held and self._state:
            self._guess = credentials.charge_guess(self._state)
            if not self._guess and self._state.decision:
                raise RateLimited(self._state.decision)
        return 0

    def _take_slot(self, target: Target, tries: int = 2) -> bool:
        saving.save_waiting()
        saves = {name: progress.last_saves.get(name, progress.NO_SAVE) for name in (target.account, target.browser)}
        with refusing_on_outage():
            row = counters.read(target, now_ms(), self._state.began_ms if self._state else 0)
        if row.locked_until_ms:
            if row.last_attempt_ms // 1000 != now_ms() // 1000:  # So that most of a flood writes nothing.
                saving.save(partial(counters.note_attempt, row, now_ms(), self._address), self._state)
            raise _locked(row, row.locked_until_ms)
        found = progress.update(row.account, lambda each: each.start(self._id, row, saves[row.account]))
        if found is None:  # Now the last save is known, so read the row again.
            return tries > 1 and self._take_slot(target, tries - 1)
        if found.locked_until_ms:
            raise _locked(row, found.locked_until_ms)
        if self._id in found.checking:
            self._held.append(row)
            return True
        if not found.may_wait(self._id):
            raise _busy()
        return False

    def _give_up(self) -> None:
        """There is no verdict, so nothing is counted."""
        for row in self._held:
            progress.update(row.account, lambda each: each.checking.pop(self._id, None))
        if self._guess:
            self._guess.settle(())

    def _succeed(self) -> None:
        key = user_key(getattr(self.user, "pk", None))
        if self._guess:
            self._guess.settle(())
        for row in self._held:
            # Signing in to one account says nothing for another that shares its e-mail address.
            end: Any = Progress.succeed if row.user_pk in ("", key) else Progress.end
            if failures := progress.update(row.account, partial(end, attempt_id=self._id, row=row)):
                saving.save(partial(self._save_success, row, failures), self._state)
        if self._state and self._request and any(row.rule.trust_devices and row.user_pk == key for row in self._held):
            self._state.after_view += (partial(remember, self._request, self.user),)

    def _fail(self) -> None:
        locked, locked_until, announced = None, 0, set()
        if self._state:
            credentials.rejected(self._state, self._guess)
        for row in self._held:
            failures, until, locks = progress.update(row.account, partial(Progress.fail, attempt_id=self._id, row=row))
            saving.save(partial(self._save_failure, row, until, now_ms()), self._state)
            if locks and row.user_pk not in announced:
                announced.add(row.user_pk)
                saving.save(partial(self._announce, row, failures, until), self._state)
            if pruning.is_due(row):
                saving.save(pruning.drop_spent, self._state)
            if until > locked_until:
                locked, locked_until = row, until
        if locked:
            raise _locked(locked, locked_until)

    def _save_success(self, row: Row, failures: int) -> None:
        counters.subtract_failures(row, failures)
        progress.update(row.account, lambda each: each.note_saved(row.schema, self._id))

    def _save_failure(self, row: Row, locked_until: int, now: int) -> None:
        delayed = row.snapshot_ms is not None or self._write_failed
        if delayed and self._id in progress.read(row.account)[row.account].cancelled:
            return
        try:
            counters.add_failure(row, locked_until, now, self._address)
        except Error:
            self._write_failed = True
            progress.update(row.account, lambda each: each.keep_unsaved(self._id))
            raise
        progress.update(row.account, lambda each: each.note_saved(row.schema, self._id))

    def _announce(self, row: Row, failures: int, until_ms: int) -> None:
        until = as_datetime(until_ms)
        if row.user_pk or _unknown_locks.admits(row.account):
            # The key, not the user name, which may be an e-mail address.
            logger.warning(
                "Locked %s until %s after %d failed sign-ins, the last from %s.",
                *(row.account, until.isoformat(timespec="seconds"), failures, self._address or "no address"),
            )
        if row.user_pk and account_locked.has_listeners(SignInCounter):
            users = get_user_model()._base_manager.filter(pk=str(local_key(row.user_pk)))
            with hooks.own_queries(users.db):
                user = users.first()
            if user is not None:
                account_locked.send_robust(SignInCounter, user=user, request=self._request, locked_until=until)


def _pauses() -> Iterator[float]:
    """Growing waits, until the patience is spent."""
    started, slept = time.monotonic(), 0.0
    while max(time.monotonic() - started, slept) < PATIENCE:  # A site's tests may freeze the clock.
        yield (pause := random.uniform(0.01, min(0.02 + slept / 4, 0.15)))
        slept += pause
