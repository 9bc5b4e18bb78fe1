"""Keeping each `UsageRecord` equal to what its quota holds.

A record is set, never added to, and the later figure wins. A request only notes its verdict. A background job then
looks at the budget again, because two workers' clocks cannot tell which of two verdicts a moment apart came last.
"""

import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import groupby

from django.db import Error, close_old_connections, connections, router

from ratelimits.callers.caller import Caller
from ratelimits.callers.readable import readable_values
from ratelimits.core.decision import Budget
from ratelimits.core.ledger import DAY_MS
from ratelimits.core.orders import Action, Order
from ratelimits.engine.evaluator import Applies
from ratelimits.engine.record_rows import CLOCK_ERROR_MS, Figure, Recording, delete_old, lateness, write
from ratelimits.engine.resets import peek_at_resets, resets_key
from ratelimits.models import UsageRecord
from ratelimits.models.usage import SITE_WIDE
from ratelimits.rules.policies import LiveLimit
from ratelimits.stores.base import StoreError
from ratelimits.utils import hooks
from ratelimits.utils.aio import run_sync
from ratelimits.utils.clock import now_ms
from ratelimits.utils.log import report
from ratelimits.utils.tenants import schema_of, tenant_suffix
from ratelimits.utils.threads import Job, after_fork

_BATCH = 50
_CORRECTION_DELAY_MS = 1500  # By then, other workers have written their last figures, which would overwrite it.

_lock = threading.RLock()
_noted: dict[tuple[str, int, int | None], Figure] = {}  # The latest for each record.
_corrections: deque[Figure] = deque()


def recording_for(applies: Applies, limit: LiveLimit, caller: Caller) -> Recording | None:
    """Only a policy's longest limit has a record, and not if it is an address's."""
    idents = applies.key.split(",")
    is_longest = all(other.rate.seconds <= limit.rate.seconds for other in applies.terms.limits)
    if not (is_longest and applies.policy.enforced) or any(ident.startswith("ip:") for ident in idents):
        return None
    values = dict(readable_values(caller))
    pairs = zip(applies.policy.parts, idents, strict=False)
    customer = " ".join(f"{part}:{values.get(ident, ident)}" if ident[0] == "#" else ident for part, ident in pairs)
    per = ",".join(applies.policy.spec.per)
    if per not in SITE_WIDE:
        per += tenant_suffix()
    is_in_request = (caller.http or caller.current_request) is not None
    return Recording(customer, per, applies.terms.tier or "", limit.started, schema_of(UsageRecord), is_in_request)


def note(budget: Budget, now: int, receipt: int) -> None:
    """The budget has just been changed, by the charge with this receipt or by its amendment."""
    figure = Figure(budget.snapshot(), now, _period_end(budget, now, receipt))
    if figure.ends > now:
        _keep_if_latest(figure)
        _ask_for(budget, figure)


def _keep_if_latest(figure: Figure) -> None:
    """Threads note their verdicts in any order, and once a period has ended its last one cannot be asked for again."""
    place = figure.budget.key, figure.ends, figure.budget.resets
    with _lock:
        _noted[place] = max(figure, _noted.get(place, figure), key=lateness)


def correct(budget: Budget, amendment: Order, cost: int) -> None:
    """A charge has changed after its period ended or was reset, so no verdict will bring its record up to date.

    ``cost`` is what that record is to hold of it.
    """
    if budget.recording and budget.has_periods and amendment.receipt:
        figure = Figure(budget.snapshot(), now_ms(), amendment.receipt, correction=amendment._replace(cost=cost))
        _corrections.append(figure)
        _ask_for(budget, figure)


def _period_end(budget: Budget, now: int, receipt: int) -> int:
    if not budget.has_periods:
        return now - now % DAY_MS + DAY_MS
    return budget.verdict.reset_at if budget.verdict.used else receipt


def _ask_for(budget: Budget, figure: Figure) -> None:
    if hooks.under_test or not budget.recording.is_in_request:  # A test or a task may read the record at once.
        budget.unwritten += (figure,)
    if not job.due:
        job.ask()


def write_now(budget: Budget) -> None:
    """Inside the site's transaction it is left to the job, which neither holds rows locked nor is rolled back.

    The job looks again in any case, since another worker may be writing a figure of the same moment.
    """
    figures = [figure for figure in budget.unwritten if not figure.correction]
    budget.unwritten = ()
    using = router.db_for_write(UsageRecord)
    with hooks.own_queries(using, optional=True), suppress(Error):  # The job tries again, and reports a failure.
        if not (hooks.is_beside_test(connections[using]) or hooks.in_transaction(connections[using])):
            write(figures)
            _write_corrections()


def _write_corrections(delay_ms: int = 0) -> None:
    with suppress(IndexError):
        while abs(now_ms() - _corrections[0].as_of) >= delay_ms:
            figure = _corrections.popleft()
            try:
                write([figure])
            except Error:
                _corrections.appendleft(figure)
                raise


def flush(correction_delay_ms: int = _CORRECTION_DELAY_MS) -> bool:
    """Write what has been noted. Returns whether any of it is left for another try."""
    if not (_noted or _corrections):
        return False
    figures = sorted((_noted.pop(place) for place in list(_noted)), key=lambda figure: id(figure.budget.store))
    schemas = {figure.budget.recording.schema for figure in figures}
    time.sleep(CLOCK_ERROR_MS / 1000)  # So that, on any worker's clock, our look comes after our last verdict.
    try:
        while figures:
            write(list(_look_again(figures[:_BATCH])))
            del figures[:_BATCH]
        _write_corrections(correction_delay_ms)
        for schema in schemas:
            delete_old(schema, now_ms() // DAY_MS)
    except (StoreError, Error) as error:
        report("Usage records cannot be written yet: %s. They are kept meanwhile.", type(error).__name__)
        for figure in figures:
            _keep_if_latest(figure)
    finally:
        close_old_connections()
    return bool(_noted or _corrections)


def _look_again(figures: list[Figure]) -> Iterator[Figure]:
    for store, group in groupby(figures, lambda figure: figure.budget.store):
        own = list(group)
        peeks: dict[str, Order] = {}
        for figure in own:
            peek = figure.budget.order._replace(action=Action.PEEK, cost=0, max_wait=0, stage=0)
            peeks.update([(figure.budget.key, peek), peek_at_resets(figure.budget, peek)])
        now, answered = run_sync(store.run(list(peeks.items()), aio=False))
        verdicts = dict(zip(peeks, answered, strict=True))
        for figure in own:
            budget = figure.budget.snapshot()
            if now >= figure.ends or verdicts[resets_key(budget.key)].used != budget.resets:
                yield replace(figure, is_final=True)
            else:
                budget.verdict = verdicts[budget.key]
                yield Figure(budget, now, _period_end(budget, now, figure.ends))


def discard() -> None:
    _noted.clear()
    _corrections.clear()


job = Job("records", 0.8, flush)
after_fork(discard)
job.at_exit(lambda: flush(correction_delay_ms=0))
