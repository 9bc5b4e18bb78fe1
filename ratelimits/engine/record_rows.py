"""Writing figures into `UsageRecord` rows. Times are Unix milliseconds."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from django.conf import settings
from django.db import connections, router, transaction
from django.db.models import Q
from django.utils import timezone

from ratelimits.core.decision import Budget, as_datetime
from ratelimits.core.ledger import DAY_MS
from ratelimits.core.orders import Order, Window
from ratelimits.core.rates import billing_period
from ratelimits.models import UsageRecord
from ratelimits.utils.clock import now_ms
from ratelimits.utils.hashing import row_id
from ratelimits.utils.sqlite_writes import after_other_transactions
from ratelimits.utils.tenants import use_schema

CLOCK_ERROR_MS = 50  # Two figures that are nearer in time than this may have come in either order.
_KEEP_DAYS = 400
_FIRST_MONDAY = datetime(2001, 1, 1, tzinfo=UTC)  # Periods that are counted from here are those of the calendar.
_UPDATED = ["policy", "customer", "used", "provisional", "limit", "plan", "as_of_ms"]
_budget_of = attrgetter("policy_uid", "idents", "period", "resets")


class Recording(NamedTuple):
    """What a budget's record needs to know, apart from its verdicts."""

    customer: str
    per: str
    plan: str
    started: datetime | None
    schema: str
    is_in_request: bool


@dataclass(slots=True)
class Figure:
    budget: Budget  # As it stood.
    as_of: int
    ends: int
    is_final: bool = False  # Its period has ended or been reset, so the budget could not be looked at again.
    # In place of the budget's verdict, an amendment whose cost is what the record is to hold of the charge.
    correction: Order | None = None


def write(figures: list[Figure]) -> None:
    for schema, group in groupby(figures, lambda figure: figure.budget.recording.schema):
        with _writing(schema):
            _write([(figure, _blank_row(figure)) for figure in group])


@contextmanager
def _writing(schema: str) -> Iterator[None]:
    using = router.db_for_write(UsageRecord)
    with use_schema(schema), after_other_transactions(connections[using]), transaction.atomic(using):
        yield


def _write(pairs: list[tuple[Figure, UsageRecord]]) -> None:
    using = router.db_for_write(UsageRecord)
    table = UsageRecord.objects.using(using)
    pairs.sort(key=lambda pair: pair[1].pk)  # All workers lock in one order.
    # A row has to exist to be locked. What is only provisional gets none yet.
    table.bulk_create([row for figure, row in pairs if _used(figure)], ignore_conflicts=True)
    own = Q(pk__in=[row.pk for _, row in pairs])
    running = Q(idents__in=[row.idents for _, row in pairs], ends__gt=as_stored(now_ms()))
    rows = {row.pk: row for row in table.filter(own | running).select_for_update().order_by("pk")}
    changed = {}
    for figure, blank in pairs:
        row = rows.get(blank.pk)
        if row is None:
            continue
        if figure.correction:
            _correct(row, figure.correction)
        elif _is_later(figure, row):
            _set(row, figure, blank)
            if row.period:
                _allow_for_new_billing_day(row, rows.values())
        changed[row.pk] = row
    unique = ["id"] if connections[using].features.supports_update_conflicts_with_target else None
    table.bulk_create(changed.values(), update_conflicts=True, update_fields=_UPDATED, unique_fields=unique)


def _used(figure: Figure) -> int:
    """Without what is provisional."""
    verdict = figure.budget.verdict
    return figure.correction.cost if figure.correction else verdict.used - verdict.provisional_used


def lateness(figure: Figure) -> tuple[int, int, int]:
    """For ordering one worker's figures. Within a millisecond, settled use mostly grows."""
    return figure.as_of, _used(figure), figure.budget.verdict.provisional_used


def _is_later(figure: Figure, row: UsageRecord) -> bool:
    if figure.is_final and abs(figure.as_of - row.as_of_ms) < CLOCK_ERROR_MS:
        # Settled use mostly grows.
        return (_used(figure), figure.budget.verdict.provisional_used) >= (row.used, row.provisional)
    return figure.as_of >= row.as_of_ms


def _set(row: UsageRecord, figure: Figure, blank: UsageRecord) -> None:
    row.used = _used(figure)
    row.provisional = figure.budget.verdict.provisional_used
    row.as_of_ms = figure.as_of
    row.policy = blank.policy
    row.limit = blank.limit
    row.plan = blank.plan
    if ":#" not in blank.customer:  # A name that was once found to be no secret is kept.
        row.customer = blank.customer


def _correct(row: UsageRecord, correction: Order) -> None:
    """An estimate whose lease had lapsed is no longer among the row's provisional use."""
    uncounted = min(row.provisional, correction.old_cost) if correction.was_provisional else 0
    row.provisional -= uncounted
    row.used = max(row.used - (correction.old_cost - uncounted), 0) + correction.cost


def _allow_for_new_billing_day(row: UsageRecord, rows: Iterable[UsageRecord]) -> None:
    """The budget still holds what was used under the old billing day, and no use may be in two records."""
    taken_at = as_stored(row.as_of_ms)
    for other in rows:
        if other is row or other.ends <= taken_at or _budget_of(other) != _budget_of(row):
            continue
        if other.ends < row.ends:
            row.used = max(row.used - other.used, 0)
        else:  # Its charges now expire with this row's.
            UsageRecord.objects.filter(pk=other.pk).delete()


def _blank_row(figure: Figure) -> UsageRecord:
    budget = figure.budget
    period = budget.rate.seconds if budget.has_periods else 0
    starts = figure.ends - (period * 1000 or DAY_MS)
    if budget.order.window is Window.CALENDAR:
        starts, _ = billing_period(period, budget.recording.started or _FIRST_MONDAY, starts)
    name = f"{budget.key} {figure.ends} {budget.resets or 0}"
    return UsageRecord(
        id=row_id(name),
        policy=budget.policy.name,
        policy_uid=budget.key.partition(":")[0],
        per=budget.recording.per,
        idents=budget.idents,
        customer=budget.recording.customer,
        period=period,
        starts=as_stored(starts),
        ends=as_stored(figure.ends),
        resets=budget.resets or 0,
        limit=budget.limit,
        plan=budget.recording.plan[:100],
    )


def as_stored(milliseconds: int) -> datetime:
    """The time as a ``DateTimeField`` holds it, which is naive if ``USE_TZ`` is off."""
    moment = as_datetime(milliseconds)
    return moment if settings.USE_TZ else timezone.make_naive(moment, timezone.get_default_timezone())


@lru_cache(maxsize=10_000)
def delete_old(schema: str, today: int) -> None:
    """The cache makes this happen once a day."""
    with _writing(schema):
        UsageRecord.objects.filter(ends__lt=as_stored((today - _KEEP_DAYS) * DAY_MS)).delete()
