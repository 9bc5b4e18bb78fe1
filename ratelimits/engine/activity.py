"""Counting what the limiter decides, in memory, and adding it to the store every few seconds."""

import atexit
import json
import logging
import random
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from hashlib import blake2b
from operator import attrgetter
from typing import Any

from ratelimits.callers import caller as callers
from ratelimits.callers.addresses import get_monitor
from ratelimits.conf import get_conf
from ratelimits.engine.charges import Charges
from ratelimits.rules.policies import LivePolicy
from ratelimits.stores import get_store
from ratelimits.stores.base import StoreError
from ratelimits.utils.log import Quota
from ratelimits.utils.threads import Job, after_fork

ALLOWED, REFUSED, WOULD_REFUSE = range(3)
MINUTE, HOUR = 60_000, 3_600_000
KEEP_SECONDS = {MINUTE: 2 * 3600, HOUR: 8 * 86_400}
FLUSH_EVERY = 2.0
MOST_CALLERS = 200  # In each hour's document, and in the list of recent refusals.
RECENT = "activity:recent"
ID_LENGTH = 16  # Of a record's id: too long for two callers to meet on one, by chance or by design.
_MOST_UNSENT = 500

# By the minute's number, the policy's name and its uid, and the outcome.
Counts = Mapping[tuple[int, str, str, int], int]
# Requests that a policy could not count, by the minute's number, its uid and the key part that they lacked.
_Missed = Mapping[tuple[int, str, str], int]
_Edit = tuple[str, Callable[[bytes | None], bytes], int]
# Given each batch of counts once, on the flushing thread. Optional integrations add to this.
count_observers: list[Callable[[Counts], None]] = []
refusal_log = logging.getLogger("ratelimits.refusals")
_log_quota = Quota(30)


@dataclass(slots=True)
class Refused:
    """The refusals of one caller by one budget. It holds no raw path, and no value that the caller chose."""

    id: str  # How the `requestId` of each of these refusals begins.
    policy: str  # Its uid, or "" for a block on the whole site.
    idents: str
    address: str
    user_pk: str | None
    route: str
    shadow: bool
    status: int
    count: int
    last_ms: int


BUDGET_OF = attrgetter("policy", "idents")  # An hour's list sums the callers who share one, and names the last.


def document_name(span: int, number: int) -> str:
    """The document of one minute or hour, in which any of these may be absent:

    ``{"counts": {uid: [allowed, refused, would refuse]}, "missed": {uid: {key part: count}}, "callers": []}``
    """
    return f"activity:{span // 1000}:{number}"


def proxies_document_name() -> str:
    """Of the workers' diagnosis. It depends on the settings, so that changing them ends the old advice."""
    settings = f"{get_conf().proxies.count} {sorted(get_conf().trusted_proxies)}"
    return f"activity:proxies:{blake2b(settings.encode(), digest_size=4).hexdigest()}"


def parse_document(data: bytes | None) -> dict[str, Any]:
    with suppress(ValueError):
        if data and isinstance(found := json.loads(data), dict):
            return found
    return {}


@lru_cache(maxsize=1024)
def record_id(uid: str, idents: str, sender: str) -> str:
    """How each ``requestId`` of one caller's refusals by one budget starts, so that a flood needs one record."""
    return blake2b(f"{uid} {idents} {sender}".encode(), digest_size=ID_LENGTH // 2).hexdigest()


class Recorder:
    def __init__(self) -> None:
        self.job = Job("activity", FLUSH_EVERY, lambda: not self.flush())
        self.clear()

    def clear(self) -> None:
        self.counts: defaultdict[tuple[int, str, str, int], int] = defaultdict(int)
        self._missed: defaultdict[tuple[int, str, str], int] = defaultdict(int)
        self._refused: dict[str, Refused] = {}
        self._unsent: list[_Edit] = []
        get_monitor.cache_clear()

    def record(self, charges: Charges, now: int) -> dict[str, str]:
        """Note one decision. Returns a request id for each policy that refuses, or would."""
        caller, policies, last = charges.caller, charges.caller.rules.policies, None
        request_ids: dict[str, str] = {}
        for budget in charges.budgets:
            policy = policies[budget.policy.name]
            if budget.refused and policy.name not in request_ids:
                request_ids[policy.name] = self._refusal(caller, policy, budget.key.partition("{")[2][:-1], 429, now)
            elif budget.receipt and policy is not last:
                self.counts[now // MINUTE, policy.name, policy.uid, ALLOWED] += 1
                last = policy
        for policy, part in caller.missed:
            self._missed[now // MINUTE, policy.uid, part] += 1
        if refusal := charges.refusal:
            idents = caller.ident("user_or_ip") or ""
            refusal.request_id = self._refusal(caller, policies.get(refusal.policy or ""), idents, refusal.status, now)
        if not self.job.due:
            self.job.ask()
        return request_ids

    def _refusal(self, caller: callers.Caller, policy: LivePolicy | None, idents: str, status: int, now: int) -> str:
        name, uid, shadow = (policy.name, policy.uid, not policy.enforced) if policy else ("", "", False)
        address, route = caller.address.caller if caller.address else "", caller.match.route if caller.match else ""
        # A key that code supplied may be anything, even where it stands in a user's place.
        user = caller.user_key if caller.user_pk and caller.ident("user") == f"user:{caller.user_key}" else None
        key = record_id(uid, idents, user or address)
        request_id = key + f"{random.getrandbits(64):016x}"
        self.counts[now // MINUTE, name, uid, WOULD_REFUSE if shadow else REFUSED] += 1
        if known := self._refused.get(key):
            known.count, known.last_ms, known.route, known.address = known.count + 1, now, route, address
            return request_id
        if len(self._refused) < MOST_CALLERS * 5:
            self._refused[key] = Refused(key, uid, idents, address, user, route, shadow, status, 1, now)
        if _log_quota.admits((uid, idents)):
            details = {"status_code": status, "policy": name, "caller": idents, "address": address, "user_pk": user}
            refusal_log.log(
                logging.INFO if shadow else logging.WARNING,
                "%s: status=%s policy=%s caller=%s route=%r request_id=%s",
                *("Would refuse" if shadow else "Refused", status, name or "-", idents, route, request_id),
                extra=details | {"route": route, "shadow": shadow, "request_id": request_id},
            )
        return request_id

    def flush(self) -> bool:
        """Send what has been counted. What the store cannot take now is kept for its return."""
        counts, self.counts = self.counts, defaultdict(int)
        missed, self._missed = self._missed, defaultdict(int)
        refused, self._refused = self._refused, {}
        counts = counts.copy()  # Another thread may be adding its last one.
        for observe in count_observers:
            observe(counts)
        unsent, self._unsent = self._unsent, []
        unsent += _edits(counts, missed.copy(), list(refused.values()))
        if counts and (monitor := get_monitor(get_conf().proxies)).unsent:
            monitor.unsent, document = False, json.dumps({"diagnosis": monitor.diagnosis}).encode()
            unsent.append((proxies_document_name(), lambda _: document, KEEP_SECONDS[MINUTE]))
        store = get_store() if unsent else None
        with suppress(StoreError):
            while store and unsent and not store.down_since:
                store.store.edit(*unsent.pop(0))  # Once sent it may have run, so it is not sent again.
        self._unsent += unsent[-_MOST_UNSENT:]
        return not unsent


def _edits(counts: Counts, missed: _Missed, refused: list[Refused]) -> list[_Edit]:
    totals: defaultdict[tuple[int, int], list[tuple[str, int | str, int]]] = defaultdict(list)
    refusals: defaultdict[tuple[int, int], list[Refused]] = defaultdict(list)
    rows: list[tuple[int, str, int | str, int]] = [(*key, count) for key, count in missed.items()]
    rows += [(minute, uid, outcome, count) for (minute, _, uid, outcome), count in counts.items()]
    for minute, uid, outcome, count in rows:
        for span in KEEP_SECONDS:
            totals[span, minute * MINUTE // span].append((uid, outcome, count))
    for each in refused:
        refusals[HOUR, each.last_ms // HOUR].append(each)
    edits: list[_Edit] = [
        (document_name(*key), partial(_merge, totals[key], refusals[key], BUDGET_OF, "count"), KEEP_SECONDS[key[0]])
        for key in {*totals, *refusals}
    ]
    if refused:
        edits.append((RECENT, partial(_merge, [], refused, attrgetter("id"), "last_ms"), KEEP_SECONDS[HOUR]))
    return edits


def _merge(
    totals: list[tuple[str, int | str, int]],  # The outcome, or the key part that was missing.
    refused: list[Refused],
    key: Callable[[Refused], object],
    rank: str,
    data: bytes | None,
) -> bytes:
    document = parse_document(data)
    for uid, outcome, count in totals:
        if isinstance(outcome, str):
            parts = document.setdefault("missed", {}).setdefault(uid, {})
            parts[outcome] = parts.get(outcome, 0) + count
        else:
            document.setdefault("counts", {}).setdefault(uid, [0, 0, 0])[outcome] += count
    if refused:
        known: dict[object, Refused] = {}
        for each in [*(Refused(*row) for row in document.get("callers", ())), *refused]:
            before = known.get(key(each))
            known[key(each)] = replace(each, count=each.count + before.count) if before else each
        kept = sorted(known.values(), key=attrgetter(rank, "last_ms"), reverse=True)[:MOST_CALLERS]
        document["callers"] = [[getattr(each, name) for name in Refused.__slots__] for each in kept]
    return json.dumps(document, separators=(",", ":")).encode()


recorder = Recorder()
after_fork(recorder.clear)
atexit.register(recorder.flush)
