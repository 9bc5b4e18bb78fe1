"""What the limiter has decided lately, summed over all workers."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from heapq import nlargest
from operator import attrgetter
from typing import Any, NamedTuple

from django.utils.formats import number_format
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy, ngettext

from ratelimits.core.decision import as_datetime
from ratelimits.core.policies import OFF
from ratelimits.engine.activity import BUDGET_OF, HOUR, MINUTE, RECENT, Refused, document_name, parse_document, recorder
from ratelimits.models.overrides import USER_KEY, shown_subjects
from ratelimits.rules.loading import RuleSet
from ratelimits.rules.policies import LivePolicy
from ratelimits.stores import get_store
from ratelimits.stores.base import StoreDown
from ratelimits.utils.clock import now_ms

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


class Uncounted:
    """Finds the policies that covered requests and counted none, because each request lacked a key part."""

    def __init__(self) -> None:
        self._missed: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._counted: set[str] = set()

    def add(self, document: dict[str, Any]) -> None:
        self._counted.update(document.get("counts", ()))
        for uid, parts in document.get("missed", {}).items():
            self._missed[uid].update(parts)

    def in_words(self, uid: str) -> str:
        """Empty if there is nothing to tell."""
        if uid in self._counted or uid not in self._missed:
            return ""
        count, reasons = (
            self._missed[uid].total(),
            {"user": _("no user was found"), "api_key": _("no API key was found")},
        )
        why = [reasons.get(part) or _("the key function %s returned None") % part for part in sorted(self._missed[uid])]
        return ngettext(
            "covered %(count)s request, and counted none: %(why)s",
            "covered %(count)s requests, and counted none: %(why)s",
            count,
        ) % {"count": number_format(count, force_grouping=True), "why": _(", or ").join(why)}

    def among(self, policies: Iterable[LivePolicy]) -> list[tuple[LivePolicy, str]]:
        return [(each, words) for each in policies if each.spec.mode != OFF and (words := self.in_words(each.uid))]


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
    uncounted: list[tuple[LivePolicy, str]]

    @property
    def total(self) -> Tally:
        return Tally.total(self.series)


def read_documents(names: Sequence[str]) -> Iterator[dict[str, Any]]:
    """One read, or `StoreError` if the store is unavailable. A week's are large, so each is parsed in turn."""
    recorder.flush()
    guarded = get_store()
    if guarded.down_since:
        raise StoreDown(guarded.error)
    return map(parse_document, guarded.store.read(names))


def last_hour(uids: Iterable[str]) -> tuple[dict[str, list[Tally]], Uncounted]:
    """Minute by minute, for each of these policies."""
    series: dict[str, list[Tally]] = {uid: [] for uid in uids}
    uncounted = Uncounted()
    for document in read_documents([document_name(MINUTE, number) for number in SPANS["hour"].numbers()]):
        uncounted.add(document)
        for uid, points in series.items():
            points.append(Tally(*document.get("counts", {}).get(uid, ())))
    return series, uncounted


def _records(document: dict[str, Any]) -> list[Refused]:
    return [Refused(*row) for row in document.get("callers", ())]


def kept_refusals(rules: RuleSet) -> list[Refused]:
    """The latest record for each caller and budget that the last day's documents hold, the newest first."""
    names = [document_name(HOUR, number) for number in SPANS["day"].numbers()]
    latest = {each.id: each for document in read_documents([*names, RECENT]) for each in _records(document)}
    known = {"", *by_uid(rules)}  # Without its policy, nothing tells what a record's idents stand for.
    return sorted((each for each in latest.values() if each.policy in known), key=attrgetter("last_ms"), reverse=True)


def activity(rules: RuleSet, span: Span, only: LivePolicy | None = None) -> Activity:
    numbers = span.numbers()
    since = numbers[0] * span.step
    # Callers are kept by the hour, so the last hour's are those of two documents.
    hours = [document_name(HOUR, number) for number in range(since // HOUR, numbers[-1] * span.step // HOUR + 1)]
    steps = [document_name(span.step, number) for number in numbers]
    names = list(dict.fromkeys([*hours, *steps, RECENT]))
    policies: dict[str, LivePolicy | None] = {only.uid: only} if only else {"": None, **by_uid(rules)}

    series: list[Tally] = []
    sums: dict[str, tuple[int, int, int]] = {}
    callers: dict[object, Refused] = {}
    uncounted = Uncounted()
    for name, document in zip(names, read_documents(names), strict=True):
        records = [each for each in _records(document) if each.policy in policies and each.last_ms >= since]
        if name in steps:
            uncounted.add(document)
            counts = {uid: point for uid, point in document.get("counts", {}).items() if uid in policies}
            series.append(Tally.total(counts.values()))
            for uid, (allowed, refused, would_refuse) in counts.items():
                before = sums.get(uid, (0, 0, 0))
                sums[uid] = before[0] + allowed, before[1] + refused, before[2] + would_refuse
        for each in records if name in hours else ():
            each.count += earlier.count if (earlier := callers.get(BUDGET_OF(each))) else 0
            callers[BUDGET_OF(each)] = each
    totals = [(policies[uid], Tally(*each)) for uid, each in sums.items()]
    totals.sort(key=lambda pair: (pair[1].refused + pair[1].would_refuse, pair[1].allowed), reverse=True)
    most = nlargest(MOST_SHOWN, callers.values(), attrgetter("count"))
    described = describe(rules, most + records[:MOST_SHOWN])  # The last document read was RECENT.
    times = [as_datetime(number * span.step) for number in numbers]
    idle = uncounted.among(filter(None, policies.values()))
    return Activity(span, times, series, totals, described[: len(most)], described[len(most) :], idle)


def by_uid(rules: RuleSet) -> dict[str, LivePolicy]:
    return {policy.uid: policy for policy in rules.policies.values()}


def ident_names(idents: Iterable[str]) -> dict[str, str]:
    """Each ident as the subject that an operator would type. One query at most."""
    subjects = {ident: ident.replace("user:", USER_KEY, 1) for ident in idents}
    shown = shown_subjects(subjects.values())
    return {ident: shown[subject] for ident, subject in subjects.items()}


def name_idents(policy: LivePolicy | None, idents: str, names: dict[str, str]) -> str:
    """A budget's key as the subjects that an operator would type."""
    if policy and not policy.parts:
        return _("everyone")
    each = idents.split(",")
    parts = policy.parts if policy and len(policy.parts) == len(each) else ("user",) * len(each)
    return " ".join(
        f"{part.removesuffix('_or_ip')}:{ident}" if ident.startswith("#") else names[ident]
        for part, ident in zip(parts, each, strict=True)
    )


def describe(rules: RuleSet, records: list[Refused]) -> list[RefusedCaller]:
    policies = by_uid(rules)
    idents = [ident for each in records for ident in each.idents.split(",")]
    names = ident_names([*idents, *(f"user:{each.user_pk}" for each in records if each.user_pk)])
    return [
        RefusedCaller(
            each,
            policies.get(each.policy),
            # A block is noted under the caller, whatever the policy counts by.
            name_idents(policies.get(each.policy) if each.status == 429 else None, each.idents, names),
            names.get(f"user:{each.user_pk}", ""),
            as_datetime(each.last_ms),
        )
        for each in records
    ]
