"""Saving verdicts once the site's transaction has ended, so that we neither hold it up nor go down with it."""

import atexit
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from django.db import Error, connections

from ratelimits.http.state import RequestState
from ratelimits.lockout.counters import in_transaction, site_connection
from ratelimits.utils import hooks
from ratelimits.utils.log import report
from ratelimits.utils.tenants import current_schema, use_schema
from ratelimits.utils.threads import Job, after_fork

MOST_TRIES = 900


@dataclass(eq=False)
class _Write:
    run: Callable[[], None]
    connection: Any = field(default_factory=site_connection)
    schema: str = field(default_factory=current_schema)
    tries: int = 0


_waiting: list[_Write] = []


def save(write: Callable[[], None], state: RequestState | None) -> None:
    """Call ``write`` as soon as this thread is outside a transaction."""
    _waiting.append(waiting := _Write(write))
    if not in_transaction():
        _run([waiting])
        return
    if state:
        state.after_view += (lambda response: save_waiting(),)
    elif waiting.connection.in_atomic_block:
        waiting.connection.on_commit(save_waiting)
    job.ask()  # Django has no hook for a rollback.


def save_waiting() -> None:
    """Run what this thread's transactions have left."""
    hooks.before_use()
    if _waiting and not in_transaction():
        _run([write for write in _waiting.copy() if write.connection is site_connection() and not write.tries])


def discard() -> None:
    _waiting.clear()


def _take(write: _Write) -> bool:
    """Whoever takes a write off the list owns it, so two threads cannot both run it."""
    with suppress(ValueError):
        _waiting.remove(write)
        return True
    return False


def _run(writes: list[_Write]) -> None:
    for write in filter(_take, writes):
        try:
            with use_schema(write.schema):
                write.run()
        except Error:
            report("A sign-in's count cannot be saved yet. The store keeps it meanwhile.", exc_info=True)
            write.tries += 1
            if write.tries < MOST_TRIES:
                _waiting.append(write)
                job.ask()
            if write.tries > 1:  # The database still refuses. The others can wait for the next round.
                return


def _save_leftovers() -> bool:
    """Those of a transaction that was rolled back outside a request, and those that the database has refused."""
    if not job.stopped and (due := [write for write in _waiting.copy() if not write.connection.in_atomic_block]):
        with suppress(Error):
            site_connection().set_autocommit(True)
        _run(due)
        connections.close_all()
    return bool(_waiting)


job = Job("sign-ins", 1.0, _save_leftovers)
after_fork(discard)
atexit.register(_save_leftovers)
