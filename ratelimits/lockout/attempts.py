"""One attempt: reserved before the secret is checked, which is what stops parallel guesses, and settled after."""

import asyncio
import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from django.contrib.auth import get_user_model
from django.db import Error
from django.http import HttpRequest
from django.utils.translation import gettext, ngettext

from ratelimits.callers import client_address
from ratelimits.clock import now_ms
from ratelimits.core.decision import Decision, Refusal, as_datetime
from ratelimits.exceptions import RateLimited
from ratelimits.isolation import unseen_queries
from ratelimits.lockout import counters, pruning
from ratelimits.lockout.browsers import remember
from ratelimits.lockout.counters import Row, Target
from ratelimits.lockout.database import apart, in_transaction, may_roll_back
from ratelimits.lockout.sqlite import keeps_counts
from ratelimits.logs import Quota, logger, report
from ratelimits.models import SignInCounter
from ratelimits.signals import account_locked
from ratelimits.visits import Visit, current_request, unwrap
from ratelimits.waiting import off_loop

PATIENCE = 10.0
_unknown_locks = Quota(10)


class AccountLocked(RateLimited):
    """The 423. Raised in a view, it becomes the responder's answer."""


def _refused(kind: type[RateLimited], refusal: Refusal) -> RateLimited:
    error = kind(Decision(now_ms(), [], refusal))
    if request := current_request.get():
        Visit.of(request).raised = error.decision  # DRF would answer in its own words.
    return error


def _locked(until_ms: int) -> RateLimited:
    wait = max(until_ms - now_ms(), 1)
    minutes = -(-wait // 60_000)
    message = ngettext(
        "This account is locked after too many failed sign-ins. Try again in %(minutes)d minute.",
        "This account is locked after too many failed sign-ins. Try again in %(minutes)d minutes.",
        minutes,
    )
    return _refused(AccountLocked, Refusal(423, "SIGN_IN_ACCOUNT_LOCKED", message % {"minutes": minutes}, wait))


def _busy() -> RateLimited:
    message = gettext("Other sign-ins to this account are being checked. Try again in a moment.")
    return _refused(RateLimited, Refusal(429, "SIGN_IN_BUSY", message, 1000))


@contextmanager
def refusing_on_outage() -> Iterator[None]:
    """A guess that cannot be counted gets no verdict."""
    try:
        yield
    except Error as error:
        # Only its kind: a driver's message may quote the name that was looked up.
        report("Sign-ins are refused, since the database raised %s. Has `migrate` run?", type(error).__name__)
        message = gettext("Sign-in is not available just now. Try again later.")
        raise _refused(RateLimited, Refusal(503, "SIGN_IN_UNAVAILABLE", message, 5000)) from None


def http_request(request: Any) -> HttpRequest | None:
    """The request that the middleware is serving, whatever the site's code has passed."""
    found = current_request.get() or (request and hasattr(request, "__dict__") and unwrap(request))
    return found if isinstance(found, HttpRequest) else None


class Attempt:
    """Settle it as a failure if the check raises, since that error is an answer too."""

    def __init__(self, targets: list[Target], request: HttpRequest | None) -> None:
        self._user: Any = None
        self._wanted, self._request = list(targets), request
        self._held: list[Row] = []
        self._address = client_address(request).text if request else ""
        self._visit = visit if request and (visit := Visit.of(request)).owned else None

    async def reserve(self, aio: bool) -> None:
        started, slept = time.monotonic(), 0.0
        try:
            while self._wanted and not await off_loop(aio, self._try_to_reserve):
                if max(time.monotonic() - started, slept) >= PATIENCE:  # A site's tests may freeze the clock.
                    raise _busy()
                pause = random.uniform(0.01, min(0.02 + slept / 4, 0.15))
                slept += pause
                await asyncio.sleep(pause) if aio else time.sleep(pause)
        except RateLimited:
            if self._held:
                await off_loop(aio, self._give_back)
            raise

    def _try_to_reserve(self) -> bool:
        with refusing_on_outage(), apart() as connection:
            while self._wanted:
                row = counters.reserve(connection, self._wanted[0], now_ms(), self._address)
                if row.locked_until_ms:
                    raise _locked(row.locked_until_ms)
                if not row.won:
                    if in_transaction(connection):  # It holds the lock that the others need in order to settle.
                        raise _busy()
                    return False
                self._held.append(row)
                del self._wanted[0]
        return True

    def _give_back(self) -> None:
        with refusing_on_outage(), apart() as connection:
            for row in self._held:
                counters.release(connection, row, clear=False)

    def settle(self, user: Any) -> None:
        """``user`` is who has signed in, or None for a failure. Raises `AccountLocked` if that locks the account."""
        if not self._held:
            return
        self._user = user
        with refusing_on_outage(), apart() as connection:
            rows = self._write(connection)
            changed = rows or any(row.failures for row in self._held)
            if self._visit and may_roll_back(connection) and not keeps_counts(connection) and changed:
                self._write_again_if_rolled_back(connection)
        if self._visit and self._request and any(map(self._trusts, self._held)):
            self._visit.after_view += (partial(remember, self._request, self._user),)
        for row in {row.user_pk: row for row in rows if row.won}.values():
            self._later(partial(self._announce, row))
        if any(map(pruning.is_due, rows)):
            self._later(pruning.prune_in_passing)
        if until := max((row.locked_until_ms for row in rows), default=0):
            raise _locked(until)

    def _trusts(self, row: Row) -> bool:
        return bool(row.trust_devices) and row.user_pk == str(getattr(self._user, "pk", None))

    def _write(self, connection: Any) -> list[Row]:
        if self._user is None:
            return [counters.fail(connection, row, now_ms(), self._address) for row in self._held]
        for row in self._held:
            # Signing in to one account says nothing for another that shares its e-mail address.
            counters.release(connection, row, clear=row.user_pk in ("", str(getattr(self._user, "pk", ""))))
        return []

    def _write_again_if_rolled_back(self, connection: Any) -> None:
        """For a `TestCase`, and for SQLite with autocommit off."""
        committed: list[bool] = []
        connection.on_commit(witness := partial(committed.append, True))

        def write_again() -> None:
            # Under `TestCase` nothing commits, but a rollback still drops its callbacks.
            if not committed and not any(entry[1] is witness for entry in connection.run_on_commit):
                self._write(connection)

        self._later(write_again)

    def _later(self, work: Callable[[], None]) -> None:
        """After the view's transaction, if there is a view."""

        def run(response: object = None) -> None:
            try:
                work()
            except Error:
                report("The lockout could not finish its work after a sign-in.", exc_info=True)

        if self._visit:
            self._visit.after_view += (run,)
        else:
            run()

    def _announce(self, row: Row) -> None:
        until = as_datetime(row.locked_until_ms)
        if row.user_pk or _unknown_locks.admits(row.account):
            # The key, not the user name, which may be an e-mail address.
            logger.warning(
                "Locked %s until %s after %d failed sign-ins, the last from %s.",
                *(row.account, until.isoformat(timespec="seconds"), row.failures, self._address or "no address"),
            )
        if row.user_pk and account_locked.has_listeners(SignInCounter):
            users = get_user_model()._base_manager.filter(pk=row.user_pk)
            with unseen_queries(users.db):
                user = users.first()
            if user is not None:
                account_locked.send_robust(SignInCounter, user=user, request=self._request, locked_until=until)
