"""The JSON documents in which the store keeps all workers' activity, and how a worker adds to them.

There is one for each minute and each hour, and one of recent refusals. Any key may be absent.

- ``counts``: ``{uid: [allowed, refused, would refuse]}``
- ``requests``: ``{answer: count}``, where the answer is `ALLOWED`, `WOULD_REFUSE` or a refusal's status
- ``missed``: ``{uid: {key part: count}}``, for the requests that a policy could not count
- ``callers``: a row of `Refused` each
"""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from hashlib import blake2b
from operator import attrgetter
from typing import Any

from ratelimits.conf import get_conf
from ratelimits.rules.policies import LivePolicy

ALLOWED, REFUSED, WOULD_REFUSE = range(3)
MINUTE = 60_000
HOUR = 3_600_000
KEEP_SECONDS = {MINUTE: 2 * 3600, HOUR: 8 * 86_400}
RECENT = "activity:recent"
MOST_CALLERS = 200  # How many rows one document keeps.

# These stand in for a policy's uid, for the refusals that no policy makes.
SITE_BLOCK = ""
LOCKOUT = "lockout"
MISSING_POLICY = "missing"

Document = dict[str, Any]
# By policy, or by what stands in for one: how many requests it allowed, refused and would refuse.
Counts = dict[LivePolicy | str, list[int]]
# The arguments of `Store.edit`: a document's name, what to make of its bytes, and how many seconds to keep it.
Edit = tuple[str, Callable[[bytes | None], bytes], int]


@dataclass
class Refused:
    """The refusals of one caller by one budget, with one answer. It holds no raw path and no secret."""

    id: str  # How the `requestId` of each of these refusals begins.
    policy: str  # Its uid, or one of the names that stand in for one.
    idents: str
    address: str
    user_pk: str | None
    route: str
    shadow: bool
    status: int
    count: int
    last_ms: int
    values: dict[str, str] = field(default_factory=dict)  # What the fingerprints stand for, where that is no secret.
    cost: int = 1  # Of the latest request.
    tenant: str = ""  # The suffix of the tenant in which they were made.


# An hour's document sums the records that agree in these, and names the last caller.
SAME_ANSWER = attrgetter("policy", "idents", "shadow", "status", "tenant")


def document_name(span: int, number: int) -> str:
    """Of one minute or hour, numbered from 1970."""
    return f"activity:{span // 1000}:{number}"


def proxies_document_name() -> str:
    """Of the workers' diagnosis. It depends on the settings, so that changing them ends the old advice."""
    settings = f"{get_conf().proxies.count} {sorted(get_conf().trusted_proxies)}"
    return f"activity:proxies:{blake2b(settings.encode(), digest_size=4).hexdigest()}"


def parse_document(data: bytes | None) -> Document:
    with suppress(ValueError):
        found = json.loads(data or b"")
        if isinstance(found, dict):
            return found
    return {}


def requests_in(document: Document) -> dict[str, int]:
    if "requests" in document:
        return dict(document["requests"])
    # Version 0.1 counted only for each policy, so the policies' sums stand in.
    by_outcome = zip(*document.get("counts", {}).values(), strict=True)
    return {str(outcome): sum(counts) for outcome, counts in enumerate(by_outcome)}


def records_in(document: Document) -> list[Refused]:
    records = [Refused(*row) for row in document.get("callers", ())]
    if values := document.get("values"):  # Version 0.2 kept them beside the rows.
        for each in records:
            each.values |= {name: values[name] for name in each.idents.split(",") if name in values}
    return records


def summed(records: list[Refused], key: Callable[[Refused], object]) -> list[Refused]:
    """Of those with the same key the latest, with the count and the values of all."""
    latest: dict[object, Refused] = {}
    for record in sorted(records, key=attrgetter("last_ms")):
        if earlier := latest.get(key(record)):
            record = replace(record, count=earlier.count + record.count, values=earlier.values | record.values)
        latest[key(record)] = record
    return list(latest.values())


def values_in(records: list[Refused]) -> dict[str, str]:
    return {fingerprint: value for each in records for fingerprint, value in each.values.items()}


def edit(name: str, keep_seconds: int, *changes: Callable[[Document], object]) -> Edit:
    def apply(data: bytes | None) -> bytes:
        document = parse_document(data)
        for change in changes:
            change(document)
        return json.dumps(document, separators=(",", ":")).encode()

    return name, apply, keep_seconds


class Batch:
    """What one process has yet to add to the documents, all from the same minute.

    A request's thread may still be counting in it while it is sent, so the methods go through copies.
    """

    def __init__(self) -> None:
        self.counts: Counts = defaultdict(lambda: [0, 0, 0])
        self.requests: defaultdict[int, int] = defaultdict(int)  # By answer.
        self.missed: defaultdict[tuple[str, str], int] = defaultdict(int)  # By a policy's uid and a key part.
        self.refused: dict[object, Refused] = {}

    def edits(self, minute: int) -> Iterator[Edit]:
        hour = minute * MINUTE // HOUR
        add_most_refused = partial(self._add_refused, SAME_ANSWER, "count")
        yield edit(document_name(MINUTE, minute), KEEP_SECONDS[MINUTE], self._add_counts)
        yield edit(document_name(HOUR, hour), KEEP_SECONDS[HOUR], self._add_counts, add_most_refused)
        if self.refused:
            yield edit(RECENT, KEEP_SECONDS[HOUR], partial(self._add_refused, attrgetter("id"), "last_ms"))

    def _add_counts(self, document: Document) -> None:
        requests = document["requests"] = requests_in(document)
        for answer, count in self.requests.copy().items():
            requests[str(answer)] = requests.get(str(answer), 0) + count
        for policy, counts in self.counts.copy().items():
            uid = policy if isinstance(policy, str) else policy.uid
            totals = document.setdefault("counts", {}).setdefault(uid, [0, 0, 0])
            for outcome, count in enumerate(counts):
                totals[outcome] += count
        for (uid, part), count in self.missed.copy().items():
            parts = document.setdefault("missed", {}).setdefault(uid, {})
            parts[part] = parts.get(part, 0) + count

    def _add_refused(self, key: Callable[[Refused], object], rank_by: str, document: Document) -> None:
        if self.refused:
            records = summed([*records_in(document), *self.refused.values()], key)
            records.sort(key=attrgetter(rank_by, "last_ms"), reverse=True)
            document["callers"] = [list(vars(each).values()) for each in records[:MOST_CALLERS] if each.count > 0]
