"""What the limiter has decided lately, summed over all workers."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from operator import attrgetter
from typing import Any, NamedTuple

from django.contrib.auth import get_user_model
from django.core.exceptions import ValidationError
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy

from ratelimits.core.decision import as_datetime
from ratelimits.recorder import HOUR, MINUTE, RECENT, Refused, document_name, parse_document, recorder
from ratelimits.snapshot.loading import Snapshot
from ratelimits.snapshot.policies import LivePolicy
from ratelimits.stores import get_store
from ratelimits.stores.base import StoreDown, now_ms

MOST_SHOWN = 25


class Span(NamedTuple):
    label: Any
    step: int
    steps: int

    def numbers(self) -> range:
        """The minutes or hours that it covers now."""
        last = now_ms() // self.step
        return range(last - self.steps + 1, last + 1)


SPANS = {
    "hour": Span(gettext_lazy("Last hour"), MINUTE, 60),
    "day": Span(gettext_lazy("Last day"), HOUR, 24),
    "week": Span(gettext_lazy("Last week"), HOUR, 168),
}


class Tally(NamedTuple):
    allowed: int = 0
    refused: int = 0
    would_refuse: int = 0

    @classmethod
    def total(cls, points: Iterable[Sequence[int]]) -> "Tally":
        return cls(*map(sum, zip(*points, strict=True)))


class RefusedCaller(NamedTuple):
    record: Refused
    policy: LivePolicy | None  # None for a block on the whole site.
    name: str  # Whose budget it was: subjects, with spaces between.
    user: str
    last: datetime


@dataclass
class Activity:
    span: Span
    times: list[datetime]
    series: list[Tally]
    policies: list[tuple[LivePolicy | None, Tally]]  # Those that decided anything; the most refusals first.
    most_refused: list[RefusedCaller]
    recent: list[RefusedCaller]

    @property
    def total(self) -> Tally:
        return Tally.total(self.series)


def read_documents(names: Sequence[str]) -> list[dict[str, Any]]:
    """One read of the store, which raises `StoreError` if it is away."""
    recorder.flush()
    guarded = get_store()
    if guarded.down_since:
        raise StoreDown(guarded.error)
    return [parse_document(data) for data in guarded.store.read(names)]


def last_hour(uids: Iterable[str]) -> dict[str, list[Tally]]:
    """Minute by minute, for each of these policies."""
    documents = read_documents([document_name(MINUTE, number) for number in SPANS["hour"].numbers()])
    steps = [document.get("counts", {}) for document in documents]
    return {uid: [Tally(*counts.get(uid, ())) for counts in steps] for uid in uids}


def _records(documents: Iterable[dict[str, Any]]) -> list[Refused]:
    return [Refused(*row) for document in documents for row in document.get("callers", ())]


def _summed(records: list[Refused]) -> list[Refused]:
    by_id: dict[str, Refused] = {}
    for each in sorted(records, key=attrgetter("last_ms")):
        by_id[each.id] = replace(each, count=each.count + by_id[each.id].count) if each.id in by_id else each
    return list(by_id.values())


def kept_refusals() -> list[Refused]:
    """The latest record for each caller and policy that the last day's documents hold, the newest first."""
    names = [document_name(HOUR, number) for number in SPANS["day"].numbers()]
    records = sorted(_records(read_documents([RECENT, *names])), key=attrgetter("last_ms"))
    return sorted({each.id: each for each in records}.values(), key=attrgetter("last_ms"), reverse=True)


def activity(snapshot: Snapshot, span: Span, only: LivePolicy | None = None) -> Activity:
    numbers = span.numbers()
    since = numbers[0] * span.step
    # Callers are kept by the hour, so the last hour's are those of two documents.
    hours = [document_name(HOUR, number) for number in range(since // HOUR, numbers[-1] * span.step // HOUR + 1)]
    steps = [document_name(span.step, number) for number in numbers]
    names = list(dict.fromkeys([RECENT, *hours, *steps]))
    documents = dict(zip(names, read_documents(names), strict=True))

    policies = {only.uid: only} if only else {"": None, **by_uid(snapshot)}
    series, points = [], defaultdict(list)
    for name in steps:
        counts = {uid: point for uid, point in documents[name].get("counts", {}).items() if uid in policies}
        series.append(Tally.total(counts.values()))
        for uid, point in counts.items():
            points[uid].append(point)
    totals = [(policies[uid], Tally.total(each)) for uid, each in points.items()]
    totals.sort(key=lambda pair: (pair[1].refused + pair[1].would_refuse, pair[1].allowed), reverse=True)

    def top(names: list[str], rank: str) -> list[RefusedCaller]:
        records = _summed([each for each in _records(documents[name] for name in names) if each.policy in policies])
        records = [each for each in records if each.last_ms >= since]
        return describe(snapshot, sorted(records, key=attrgetter(rank), reverse=True)[:MOST_SHOWN])

    times = [as_datetime(number * span.step) for number in numbers]
    return Activity(span, times, series, totals, top(hours, "count"), top([RECENT], "last_ms"))


def by_uid(snapshot: Snapshot) -> dict[str, LivePolicy]:
    return {policy.uid: policy for policy in snapshot.policies.values()}


def user_names(marks: Iterable[str]) -> dict[str, str]:
    """For each ``user:KEY`` among the marks, the user's subject. One query at most."""
    model = get_user_model()
    keys = []
    for mark in set(marks):
        if mark.startswith("user:"):
            try:
                keys.append(model._meta.pk.to_python(mark.removeprefix("user:")))
            except ValidationError:
                continue  # Code gave a key that is no user's.
    return {f"user:{pk}": f"user:{user.get_username()}" for pk, user in model._default_manager.in_bulk(keys).items()}


def name_marks(policy: LivePolicy | None, marks: str, users: dict[str, str]) -> str:
    """A budget's key as the subjects that an operator would type."""
    if policy and not policy.parts:
        return _("everyone")
    each = marks.split(",")
    parts = policy.parts if policy and len(policy.parts) == len(each) else ("user",) * len(each)
    return " ".join(
        f"{part.removesuffix('_or_ip')}:{mark}"
        if mark.startswith("#")
        else users.get(mark, mark.replace("user:", "user:pk="))
        for part, mark in zip(parts, each, strict=True)
    )


def describe(snapshot: Snapshot, records: list[Refused]) -> list[RefusedCaller]:
    policies = by_uid(snapshot)
    marks = [mark for each in records for mark in each.marks.split(",")]
    users = user_names([*marks, *(f"user:{each.user_pk}" for each in records if each.user_pk)])
    return [
        RefusedCaller(
            each,
            policies.get(each.policy),
            # A block is noted under the caller, whatever the policy counts by.
            name_marks(policies.get(each.policy) if each.status == 429 else None, each.marks, users),
            users.get(f"user:{each.user_pk}", ""),
            as_datetime(each.last_ms),
        )
        for each in records
    ]
