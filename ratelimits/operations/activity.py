"""What the limiter has decided lately, summed over all workers."""

from collections import ChainMap, Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from operator import attrgetter
from typing import Any, NamedTuple

from django.utils.formats import number_format
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy, ngettext

from ratelimits.core.decision import as_datetime
from ratelimits.core.policies import OFF
from ratelimits.engine.activity import recorder
from ratelimits.engine.activity_documents import (
    ALLOWED,
    HOUR,
    LOCKOUT,
    MINUTE,
    MISSING_POLICY,
    RECENT,
    SAME_ANSWER,
    SITE_BLOCK,
    WOULD_REFUSE,
    Refused,
    document_name,
    parse_document,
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
from ratelimits.utils.tenants import is_other_tenants, local_key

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


def read_documents(names: Sequence[str]) -> Iterator[dict[str, Any]]:
    """One read, or `StoreError` if the store is unavailable. A week's are large, so each is parsed in turn."""
    recorder.flush()
    store = get_store()
    if store.down_since:
        raise StoreDown(store.error)
    return map(parse_document, store.store.read(names))


def is_visible(idents: str) -> bool:
    """A tenant's staff do not see the budgets of another tenant's users."""
    return not any(map(is_other_tenants, idents.split(",")))


def _visible(records: Iterable[Refused]) -> list[Refused]:
    return [each for each in records if is_visible(each.idents) and not is_other_tenants(each.tenant)]


def kept_refusals(rules: RuleSet, span: Span = SPANS["day"]) -> list[Refused]:
    """The latest record for each caller, budget and answer, the newest first."""
    names = [document_name(HOUR, number) for number in span.numbers()]
    latest = {each.id: each for document in read_documents([*names, RECENT]) for each in records_in(document)}
    known = {*NOT_POLICIES, *by_uid(rules)}  # Without its policy, nothing tells what a record's idents stand for.
    records = _visible(each for each in latest.values() if each.policy in known)
    return sorted(records, key=attrgetter("last_ms"), reverse=True)


def _tally(answers: Mapping[str, int]) -> Tally:
    allowed = answers.get(str(ALLOWED), 0)
    would_refuse = answers.get(str(WOULD_REFUSE), 0)
    # A count that is taken back may have been lost in an outage.
    return Tally(max(allowed, 0), sum(answers.values()) - allowed - would_refuse, max(would_refuse, 0))


class Activity:
    """What happened in a span, under some policies or on the whole site. It takes one read of the store."""

    def __init__(self, policies: dict[str, LivePolicy], span: Span = SPANS["hour"], *, whole_site: bool = True) -> None:
        """``policies`` are by uid. The whole site's totals count requests, and the refusals that no policy makes."""
        self.span = span
        self._live = policies
        self._whole_site = whole_site
        self._labels: dict[str, Any] = {**NOT_POLICIES, **policies} if whole_site else {**policies}
        numbers = span.numbers()
        self._since = numbers[0] * span.step
        self.times = [as_datetime(number * span.step) for number in numbers]
        self.most_refused_since = as_datetime(self._since // HOUR * HOUR)  # Callers are kept by the clock hour.
        self.unlisted = 0  # Refusals since then whose callers were too many to keep.

        hours = [document_name(HOUR, number * span.step // HOUR) for number in numbers]
        steps = [document_name(span.step, number) for number in numbers]
        names = [*dict.fromkeys(hours + steps)]
        documents = read_documents([RECENT, *names])
        self.recent = _visible(each for each in self._records(next(documents)) if each.last_ms >= self._since)
        self._counts: list[dict[str, list[int]]] = []  # For each minute or hour, by uid.
        self._requests: list[dict[str, int]] = []  # For each minute or hour, by answer.
        self._missed: defaultdict[str, Counter[str]] = defaultdict(Counter)  # By uid and key part.
        callers: list[Refused] = []
        for name, document in zip(names, documents, strict=True):
            counts = {uid: point for uid, point in document.get("counts", {}).items() if uid in self._labels}
            if name in hours:
                records = self._records(document)
                total = Tally.total(counts.values())
                self.unlisted += max(total.refused + total.would_refuse - sum(each.count for each in records), 0)
                callers += _visible(each for each in records if each.last_ms >= self._since)
            if name in steps:
                self._counts.append(counts)
                self._requests.append(requests_in(document) if whole_site else {})
                for uid, parts in document.get("missed", {}).items():
                    self._missed[uid].update(parts)
        self.most_refused = sorted(summed(callers, SAME_ANSWER), key=attrgetter("count", "last_ms"), reverse=True)

    def _records(self, document: dict[str, Any]) -> list[Refused]:
        return [each for each in records_in(document) if each.policy in self._labels]

    def series_of(self, uid: str) -> list[Tally]:
        return [Tally(*step.get(uid, ())) for step in self._counts]

    @cached_property
    def series(self) -> list[Tally]:
        if self._whole_site:
            return [_tally(step) for step in self._requests]
        return [Tally.total(step.values()) for step in self._counts]

    @cached_property
    def total(self) -> Tally:
        return Tally.total(self.series)

    @cached_property
    def answers(self) -> list[tuple[Any, int]]:
        """How many of the site's refused requests got each."""
        counts = {words: sum(step.get(str(status), 0) for step in self._requests) for status, words in _ANSWERS.items()}
        return [(words, count) for words, count in counts.items() if count > 0]

    @cached_property
    def policies(self) -> list[tuple[Any, Tally]]:
        """Those that decided anything, the most refusals first. A label stands for what is not a policy."""
        points = {uid: [step[uid] for step in self._counts if uid in step] for uid in self._labels}
        totals = [(self._labels[uid], Tally.total(each)) for uid, each in points.items() if each]
        return sorted(totals, key=lambda pair: (pair[1].refused + pair[1].would_refuse, pair[1].allowed), reverse=True)

    @cached_property
    def uncounted(self) -> dict[LivePolicy, str]:
        """The policies that covered requests and counted none, because each request lacked a key part."""
        return {
            policy: _uncounted_in_words(self._missed[uid])
            for uid, policy in self._live.items()
            if uid in self._missed and policy.spec.mode != OFF and not any(uid in step for step in self._counts)
        }


def _uncounted_in_words(missed: Counter[str]) -> str:
    reasons = {"user": _("no user was found"), "api_key": _("no API key was found")}
    why = [reasons.get(part) or _("the key function %s returned None") % part for part in sorted(missed)]
    return ngettext(
        "covered %(count)s request, and counted none: %(why)s",
        "covered %(count)s requests, and counted none: %(why)s",
        missed.total(),
    ) % {"count": number_format(missed.total(), force_grouping=True), "why": _(", or ").join(why)}


def by_uid(rules: RuleSet, only: LivePolicy | None = None) -> dict[str, LivePolicy]:
    return {only.uid: only} if only else {policy.uid: policy for policy in rules.policies.values()}


def split_key(key: str) -> tuple[str, str]:
    """The policy's uid and the idents in the key of a budget or a ban."""
    return key.partition(":")[0], key.partition("{")[2].removesuffix("}")


def _users_in(idents: str) -> dict[str, str]:
    """By ident, each user in a budget's key as the database keeps that subject."""
    return {ident: ident.replace("user:", USER_KEY, 1) for ident in idents.split(",") if ident.startswith("user:")}


def user_names(keys: Iterable[str]) -> dict[str, str]:
    """Each user in these budgets' idents, as the subject that an operator would type. One query at most."""
    subjects = _users_in(",".join(keys))
    shown = shown_subjects(subjects.values())
    return {ident: shown[subject] for ident, subject in subjects.items()}


def stored_name(policy: LivePolicy, idents: str, values: dict[str, str]) -> str:
    """Whose budget it is, as a grant and the history keep that. ``values`` are those behind fingerprints."""
    return " ".join(subjects_of(policy, idents, ChainMap(values, _users_in(idents)))) or "everyone"


def subjects_of(policy: LivePolicy | None, idents: str, names: Mapping[str, str]) -> list[str]:
    """A budget's key as the subjects that an operator would type. ``names`` has users, and fingerprints' values."""
    if policy and not policy.parts:
        return []
    each = idents.split(",")
    subjects = []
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
    users = user_names(f"{each.idents},user:{each.user_pk}" if each.user_pk else each.idents for each in records)
    described = []
    for each in records:
        policy = policies.get(each.policy)
        # A block is noted under the caller, whatever the policy counts by.
        subjects = subjects_of(policy if each.status == 429 else None, each.idents, ChainMap(each.values, users))
        sender = users.get(f"user:{each.user_pk}", "")
        described.append(RefusedCaller(each, policy, subjects, sender, as_datetime(each.last_ms)))
    return described
