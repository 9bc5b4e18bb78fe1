"""Saving verdicts once the site's transaction has ended, so that we neither hold it up nor go down with it."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from django.db import Error, connections

from ratelimits.http.state import RequestState
from ratelimits.lockout.counters import site_connection
from ratelimits.utils import hooks, tenants
from ratelimits.utils.log import report
from ratelimits.utils.threads import Job, after_fork

MOST_TRIES = 900  # One a second, for 15 minutes.


@dataclass(eq=False)
class _Write:
    run: Callable[[], None]
    schema: str  # The tenant in which it runs, on whichever thread.
    connection: Any  # The one whose transaction it waits for.
    tries: int = 0


_waiting: list[_Write] = []
discard = _waiting.clear


def save(state: RequestState | None, write: Callable[..., None], *args: Any) -> None:
    """Call ``write`` as soon as this thread is outside a transaction."""
    connection = site_connection()
    pending = _Write(partial(write, *args), tenants.current_schema(), connection)
    if not hooks.in_transaction(connection):
        _run(pending)
        return
    _waiting.append(pending)
    if state:
        state.after_view += (lambda response: save_waiting(),)
    elif connection.in_atomic_block:
        connection.on_commit(save_waiting)
    job.ask()  # Django has no hook for a rollback.


def save_waiting() -> None:
    """Run what this thread's transactions have left."""
    hooks.before_use()
    if not _waiting:
        return
    connection = site_connection()
    if not hooks.in_transaction(connection):
        _run_waiting([write for write in _waiting.copy() if write.connection is connection and not write.tries])


def _run(write: _Write) -> bool:
    """False if the database has refused it. It is then tried again later."""
    try:
        with tenants.use_schema(write.schema):
            write.run()
    except Error:
        report("A sign-in's count cannot be saved yet. The store keeps it meanwhile.", exc_info=True)
        write.tries += 1
        if write.tries < MOST_TRIES:
            _waiting.append(write)
            job.ask()
        return False
    return True


def _run_waiting(writes: list[_Write]) -> None:
    for write in writes:
        try:
            _waiting.remove(write)
        except ValueError:  # Another thread has taken it, and runs it.
            continue
        if not _run(write) and write.tries > 1:  # The database still refuses. The others can wait for the next round.
            return


def _save_leftovers() -> bool:
    """Those of a transaction that was rolled back outside a request, and those that the database has refused."""
    due = [write for write in _waiting.copy() if not write.connection.in_atomic_block]
    if due:
        with suppress(Error):
            site_connection().set_autocommit(True)
        _run_waiting(due)
        connections.close_all()
    return bool(_waiting)


job = Job("sign-ins", 1.0, _save_leftovers)
after_fork(discard)
job.at_exit(_save_leftovers)
