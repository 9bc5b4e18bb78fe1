"""What the limiter has decided lately, summed over all workers."""

from collections import ChainMap, Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from operator import attrgetter
from typing import Any, NamedTuple

from django.utils.formats import number_format
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy, ngettext

from ratelimits.core.decision import as_datetime
from ratelimits.core.policies import OFF
from ratelimits.engine.activity import (
    ALLOWED,
    HOUR,
    LOCKOUT,
    LOW,
    MINUTE,
    MISSING_POLICY,
    RECENT,
    SAME_ANSWER,
    SITE_BLOCK,
    WOULD_REFUSE,
    LowBudget,
    Refused,
    document_name,
    low_budgets_in,
    parse_document,
    recorder,
    records_in,
    requests_in,
    summed,
)
from ratelimits.models.overrides import USER_KEY, shown_subjects
from ratelimits.rules.loading import RuleSet
from ratelimits.rules.policies import LivePolicy
from ratelimits.stores import get_store
from ratelimits.stores.base import StoreDown
from ratelimits.utils.clock import now_ms
from ratelimits.utils.tenants import local_key

NOT_POLICIES = {
    SITE_BLOCK: gettext_lazy("Site-wide block"),
    LOCKOUT: gettext_lazy("Sign-in lockout"),
    MISSING_POLICY: gettext_lazy("A missing policy"),
}
_ANSWERS = {
    400: gettext_lazy("400 unreadable request"),
    403: gettext_lazy("403 blocked"),
    423: gettext_lazy("423 account locked"),
    429: gettext_lazy("429 too many requests"),
    503: gettext_lazy("503 unavailable"),
}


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
    policy: LivePolicy | None
    subjects: list[str]  # Whose budget it was. Empty for a budget that everyone shares.
    user: str
    last: datetime

    @property
    def name(self) -> str:
        return " ".join(self.subjects) or _("everyone")

    @property
    def refused_by(self) -> str:
        return self.policy.name if self.policy else str(NOT_POLICIES[self.record.policy])

    @property
    def answer(self) -> str:
        return _("would refuse (was allowed)") if self.record.shadow else str(_ANSWERS[self.record.status])


class NearLimit(NamedTuple):
    budget: LowBudget
    policy: LivePolicy
    subjects: list[str]
    at: datetime


@dataclass
class Activity:
    span: Span
    times: list[datetime]
    series: list[Tally]  # Each request is in it once.
    answers: list[tuple[Any, int]]  # How many of the refused requests got each.
    # Those that decided anything, the most refusals first. A label stands for what is not a policy.
    policies: list[tuple[Any, Tally]]
    most_refused: list[Refused]
    most_refused_since: datetime  # Callers are kept by the clock hour, so this may be before the span.
    unlisted: int  # Refusals since then whose callers were too many to keep.
    recent: list[Refused]
    uncounted: list[tuple[LivePolicy, str]]

    @property
    def total(self) -> Tally:
        return Tally.total(self.series)


def read_documents(names: Sequence[str]) -> Iterator[dict[str, Any]]:
    """One read, or `StoreError` if the store is unavailable. A week's are large, so each is parsed in turn."""
    recorder.flush()
    store = get_store()
    if store.down_since:
        raise StoreDown(store.error)
    return map(parse_document, store.store.read(names))


def last_hour(uids: Iterable[str]) -> tuple[dict[str, list[Tally]], Uncounted]:
    """Minute by minute, for each of these policies."""
    series: dict[str, list[Tally]] = {uid: [] for uid in uids}
    uncounted = Uncounted()
    for document in read_documents([document_name(MINUTE, number) for number in SPANS["hour"].numbers()]):
        uncounted.add(document)
        for uid, points in series.items():
            points.append(Tally(*document.get("counts", {}).get(uid, ())))
    return series, uncounted


def kept_refusals(rules: RuleSet, span: Span = SPANS["day"]) -> list[Refused]:
    """The latest record for each caller, budget and answer, the newest first."""
    names = [document_name(HOUR, number) for number in span.numbers()]
    latest = {each.id: each for document in read_documents([*names, RECENT]) for each in records_in(document)}
    known = {*NOT_POLICIES, *by_uid(rules)}  # Without its policy, nothing tells what a record's idents stand for.
    return sorted((each for each in latest.values() if each.policy in known), key=attrgetter("last_ms"), reverse=True)


def _requests(answers: Mapping[str, int]) -> Tally:
    allowed, would_refuse = answers.get(str(ALLOWED), 0), answers.get(str(WOULD_REFUSE), 0)
    # A count that is taken back may have been lost in an outage.
    return Tally(max(allowed, 0), sum(answers.values()) - allowed - would_refuse, max(would_refuse, 0))


def activity(rules: RuleSet, span: Span, only: LivePolicy | None = None) -> Activity:
    numbers = span.numbers()
    since = numbers[0] * span.step
    hours = {document_name(HOUR, number): None for number in range(since // HOUR, numbers[-1] * span.step // HOUR + 1)}
    steps = {document_name(span.step, number): None for number in numbers}
    names = [*(hours | steps), RECENT]
    policies: dict[str, Any] = {only.uid: only} if only else {**NOT_POLICIES, **by_uid(rules)}

    series: list[Tally] = []
    answers: Counter[str] = Counter()
    points: defaultdict[str, list[Sequence[int]]] = defaultdict(list)
    callers: list[Refused] = []
    unlisted, uncounted = 0, Uncounted()
    for name, document in zip(names, read_documents(names), strict=True):
        records = [each for each in records_in(document) if each.policy in policies]
        counts = {uid: point for uid, point in document.get("counts", {}).items() if uid in policies}
        total = Tally.total(counts.values())
        if name in hours:
            unlisted += max(total.refused + total.would_refuse - sum(each.count for each in records), 0)
            callers += (each for each in records if each.last_ms >= since)
        if name in steps:
            uncounted.add(document)
            requests = {} if only else requests_in(document)
            answers.update(requests)
            series.append(total if only else _requests(requests))
            for uid, point in counts.items():
                points[uid].append(point)
    totals = [(policies[uid], Tally.total(each)) for uid, each in points.items()]
    totals.sort(key=lambda pair: (pair[1].refused + pair[1].would_refuse, pair[1].allowed), reverse=True)
    return Activity(
        span,
        [as_datetime(number * span.step) for number in numbers],
        series,
        [(words, count) for status, words in _ANSWERS.items() if (count := answers[str(status)]) > 0],
        totals,
        sorted(summed(callers, SAME_ANSWER), key=attrgetter("count", "last_ms"), reverse=True),
        as_datetime(since // HOUR * HOUR),
        unlisted,
        [each for each in records if each.last_ms >= since],  # The last document read was RECENT.
        uncounted.among(each for each in policies.values() if isinstance(each, LivePolicy)),
    )


def near_a_limit(rules: RuleSet, span: Span, only: LivePolicy | None = None) -> list[NearLimit]:
    """The budgets that reached their ``warn_at`` in the span, or before it and have not expired since."""
    policies, since, now = {only.uid: only} if only else by_uid(rules), span.numbers()[0] * span.step, now_ms()
    found = [
        (each, policy, each.key.partition("{")[2][:-1])
        for each in low_budgets_in(*read_documents([LOW]))
        if (policy := policies.get(each.key.partition(":")[0])) and (each.at_ms >= since or each.reset_ms > now)
    ]
    names = user_names(ident for *_, idents in found for ident in idents.split(","))
    return [
        NearLimit(each, policy, subjects_of(policy, idents, ChainMap(each.values, names)), as_datetime(each.at_ms))
        for each, policy, idents in found
    ]


def by_uid(rules: RuleSet) -> dict[str, LivePolicy]:
    return {policy.uid: policy for policy in rules.policies.values()}


def user_names(idents: Iterable[str]) -> dict[str, str]:
    """Each user's ident as the subject that an operator would type. One query at most."""
    subjects = {ident: ident.replace("user:", USER_KEY, 1) for ident in idents if ident.startswith("user:")}
    shown = shown_subjects(subjects.values())
    return {ident: shown[subject] for ident, subject in subjects.items()}


def subjects_of(policy: LivePolicy | None, idents: str, names: Mapping[str, str]) -> list[str]:
    """A budget's key as the subjects that an operator would type. ``names`` has users, and fingerprints' values."""
    if policy and not policy.parts:
        return []
    each, subjects = idents.split(","), []
    parts = policy.parts if policy and len(policy.parts) == len(each) else ("user",) * len(each)
    for part, ident in zip(parts, each, strict=True):
        name = names.get(ident, ident)
        if ident.startswith("#"):
            value = name if part in ("route", "api_key") else local_key(name) or ident  # Not another tenant's.
            name = f"{part.removesuffix('_or_ip')}:{value}"
        subjects.append(name)
    return subjects


def describe(rules: RuleSet, records: Sequence[Refused]) -> list[RefusedCaller]:
    policies = by_uid(rules)
    idents = [ident for each in records for ident in each.idents.split(",")]
    names = user_names([*idents, *(f"user:{each.user_pk}" for each in records if each.user_pk)])
    return [
        RefusedCaller(
            each,
            policies.get(each.policy),
            # A block is noted under the caller, whatever the policy counts by.
            subjects_of(
                policies.get(each.policy) if each.status == 429 else None, each.idents, ChainMap(each.values, names)
            ),
            names.get(f"user:{each.user_pk}", ""),
            as_datetime(each.last_ms),
        )
        for each in records
    ]
