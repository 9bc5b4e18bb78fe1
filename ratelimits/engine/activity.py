"""Counting what the limiter decides, in memory, and adding it to the store every few seconds."""

import atexit
import json
import logging
import random
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from hashlib import blake2b
from operator import attrgetter
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, unquote

from django.contrib.auth import SESSION_KEY
from django.http import HttpRequest
from django.utils.crypto import salted_hmac
from django.utils.functional import SimpleLazyObject
from rest_framework.permissions import SAFE_METHODS

from ratelimits.callers import credentials
from ratelimits.callers.addresses import client_address, get_monitor
from ratelimits.callers.caller import Caller
from ratelimits.conf import get_conf
from ratelimits.core.decision import Budget, Refusal
from ratelimits.core.subjects import Subject
from ratelimits.engine.charges import Charges
from ratelimits.rules.policies import LivePolicy
from ratelimits.stores import get_store
from ratelimits.stores.base import StoreError
from ratelimits.utils.internals import parsed_bodies
from ratelimits.utils.log import Quota
from ratelimits.utils.tenants import tenant_suffix
from ratelimits.utils.threads import Job, after_fork

ALLOWED, REFUSED, WOULD_REFUSE = range(3)
MINUTE, HOUR = 60_000, 3_600_000
KEEP_SECONDS = {MINUTE: 2 * 3600, HOUR: 8 * 86_400}
FLUSH_EVERY = 2.0
MOST_CALLERS = 200  # In each hour's document, and in the lists of recent refusals and of low budgets.
RECENT, LOW = "activity:recent", "activity:low"
_KEEP_LOW_SECONDS = 32 * 86_400
ID_LENGTH = 16  # Of a record's id: too long for two callers to meet on one, by chance or by design.
# In place of a policy's uid, for the refusals that no policy makes.
SITE_BLOCK, LOCKOUT, MISSING_POLICY = "", "lockout", "missing"
_MOST_UNSENT = 500
_NO_IDS: Mapping[str, str] = {}
names_a_secret = re.compile(
    "api|auth|code|cookie|credential|invit|key|nonce|otp|pass|secret|session|signature|token", re.IGNORECASE
).search

# By the minute's number, the policy's name and its uid, and the outcome.
Counts = Mapping[tuple[int, str, str, int], int]
# The minute's number, the keys that lead to a count in its document, and what to add to that count.
_Total = tuple[int, tuple[Any, ...], int]
_Edit = tuple[str, Callable[[bytes | None], bytes], int]
# Given each batch of counts once, on the flushing thread. Optional integrations add to this.
count_observers: list[Callable[[Counts], None]] = []
refusal_log = logging.getLogger("ratelimits.refusals")
_log_quota = Quota(30)


@dataclass(slots=True)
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
    values: dict[str, str] = field(default_factory=dict)  # By fingerprint, those that are no secret.


# A stored row has all but the values. The previous release shares the store during a deploy, and reads no other shape.
_ROW = attrgetter(*Refused.__slots__[:-1])
# An hour's list sums these, and names the last caller.
SAME_ANSWER = attrgetter("policy", "idents", "shadow", "status")


class LowBudget(NamedTuple):
    """A budget as it stood when it reached its policy's ``warn_at``."""

    key: str
    values: dict[str, str]  # As in `Refused`.
    rate: str
    capacity: int
    left: int
    at_ms: int
    reset_ms: int


def document_name(span: int, number: int) -> str:
    """The document of one minute or hour, in which any of these keys may be absent.

    - ``counts``: ``{uid: [allowed, refused, would refuse]}``
    - ``requests``: ``{answer: count}``, where the answer is `ALLOWED`, `WOULD_REFUSE` or a refusal's status
    - ``missed``: ``{uid: {key part: count}}``, for the requests that a policy could not count
    - ``callers`` and ``values``: what `records_in` reads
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


def requests_in(document: dict[str, Any]) -> dict[str, int]:
    """The previous release counted only for each policy, so for its documents these are the policies' sums."""
    sums = map(sum, zip(*document.get("counts", {}).values(), strict=True))
    return dict(document["requests"]) if "requests" in document else {str(n): count for n, count in enumerate(sums)}


def records_in(document: dict[str, Any]) -> list[Refused]:
    records = [Refused(*row) for row in document.get("callers", ())]
    if values := document.get("values"):
        for each in records:
            each.values = {name: values[name] for name in each.idents.split(",") if name in values}
    return records


def readable_values(caller: Caller) -> Iterator[tuple[str, str]]:
    """Those of the caller's fingerprints that stand for no secret, each with its value."""
    for fingerprint, part, value in caller.values:
        if part == "route" or _is_readable(caller, part, value.removesuffix(tenant_suffix())):
            yield fingerprint, value
    if (name := credentials.public_name(caller.auth)) and (key := caller.idents.get("api_key")):
        yield key, name


def _is_readable(caller: Caller, part: str, value: str) -> bool:
    """Whether the value of a KEYS function or of a URL's argument is a name, such as a team's, and no credential."""
    if part.startswith(("header:", "query:", "body:")) or names_a_secret(part):
        return False
    if Subject(part, value).may_be_secret or not value.isprintable() or value != value.strip() or value[:1] in "#":
        return False
    if (request := caller.http or caller.current_request) is None:
        return True
    value, meta = value.lower(), request.META
    if not (caller.user_pk is not None or _is_signed_in(request) or caller.auth or vars(request).get("auth")):
        # The URL may be all that lets this caller in, and people type passwords in place of names.
        may_be_signing_in = request.method not in SAFE_METHODS or "HTTP_AUTHORIZATION" in meta
        if may_be_signing_in or ":" in part or _holds(unquote(request.get_full_path()), value):
            return False
    sent = [meta, getattr(request.resolver_match, "kwargs", None), *parsed_bodies(caller.request or request)]
    pairs = [pair for each in sent if isinstance(each, Mapping) for pair in each.items()]
    pairs += parse_qsl(meta.get("QUERY_STRING", ""))
    return not any(isinstance(text, str) and _holds(text, value) and names_a_secret(str(name)) for name, text in pairs)


def _is_signed_in(request: Any) -> bool:
    """As far as can be told without a query."""
    if type(user := getattr(request, "user", None)) is not SimpleLazyObject:
        return bool(user and user.is_authenticated)
    with suppress(Exception):  # There are no sessions, or their backend is down.
        return bool(request.session.accessed) and SESSION_KEY in request.session
    return False


def _holds(text: str, value: str) -> bool:
    """Whether the value, in lower case, is the whole text or one of its words."""
    return value in (text := text.lower()) and value in (text, *re.split(r"[\s;=&?/]", text))


class Recorder:
    def __init__(self) -> None:
        self.job = Job("activity", FLUSH_EVERY, lambda: not self.flush())
        self.clear()

    def clear(self) -> None:
        # By the minute's number, how often each event happened. `_totals` says what each kind of event adds to.
        self.events: defaultdict[int, defaultdict[Any, int]] = defaultdict(partial(defaultdict, int))
        self.refused: dict[object, Refused] = {}
        self._low: dict[str, LowBudget] = {}
        self._unsent: list[_Edit] = []
        get_monitor.cache_clear()

    def record(self, charges: Charges, now: int) -> Mapping[str, str]:
        """Note one decision. Returns a request id for each policy that refuses, or would."""
        caller, minute, last = charges.caller, now // MINUTE, None
        events = self.events[minute]
        request_ids = self._refusals(charges, now) if charges.refused or charges.refusal else _NO_IDS
        for budget in charges.budgets:
            if budget.receipt and (name := budget.policy.name) is not last and name not in request_ids:
                events[caller.rules.policies[last := name]] += 1
        # A request counts once, however many decisions it takes.
        request: Any = caller.http or caller.current_request
        if last and not request_ids and (request is None or "_ratelimits_counted" not in request.__dict__):
            events[ALLOWED] += 1
            if request is not None:
                request._ratelimits_counted = minute, ALLOWED
        if caller.missed:
            for policy, part in caller.missed:
                events["missed", policy.uid, part] += 1
        if not self.job.due:
            self.job.ask()
        return request_ids

    def _refusals(self, charges: Charges, now: int) -> dict[str, str]:
        caller, policies, answer = charges.caller, charges.caller.rules.policies, WOULD_REFUSE
        request_ids: dict[str, str] = {}
        for budget in charges.budgets:
            if budget.refused and (name := budget.policy.name) not in request_ids:
                request_ids[name] = self._refusal(caller, policies[name], budget.key.partition("{")[2][:-1], 429, now)
                answer = answer if budget.order.shadow else 429
        if refusal := charges.refusal:
            idents, answer = caller.ident("user_or_ip") or "", refusal.status
            refusal.request_id = self._refusal(caller, policies.get(refusal.policy or ""), idents, answer, now)
        self._count_refused(caller.http or caller.current_request, now // MINUTE, answer)
        return request_ids

    def _count_refused(self, request: Any, minute: int, answer: int) -> None:
        """In place of what the request has been counted as, if that is milder."""
        if request is not None:
            if earlier := request.__dict__.get("_ratelimits_counted"):
                if answer <= earlier[1]:
                    return
                self.events[earlier[0]][earlier[1]] -= 1
            request._ratelimits_counted = minute, answer
        self.events[minute][answer] += 1

    def _refusal(self, caller: Caller, policy: LivePolicy | None, idents: str, status: int, now: int) -> str:
        name, uid, shadow = (policy.name, policy.uid, not policy.enforced) if policy else ("", SITE_BLOCK, False)
        address, route = caller.address.caller if caller.address else "", caller.match.route if caller.match else ""
        # A key that code supplied may be anything, even where it stands in a user's place.
        user = caller.user_key if caller.user_pk and caller.ident("user") == f"user:{caller.user_key}" else None
        key, ending = (uid, idents, user or address, shadow, status), random.getrandbits(64).to_bytes(8).hex()
        self.events[now // MINUTE]["counts", uid, WOULD_REFUSE if shadow else REFUSED, name] += 1
        if known := self.refused.get(key):
            known.count, known.last_ms, known.route, known.address = known.count + 1, now, route, address
            return known.id + ending
        # All of a record's request ids start alike, so that a flood needs no more than that record.
        start = blake2b(repr(key).encode(), digest_size=ID_LENGTH // 2).hexdigest()
        request_id = start + ending
        if len(self.refused) < MOST_CALLERS * 5:
            values = {name: value for name, value in readable_values(caller) if name in idents}
            self.refused[key] = Refused(start, uid, idents, address, user, route, shadow, status, 1, now, values)
        if _log_quota.admits((uid, idents)):
            details = {"status_code": status, "policy": name, "caller": idents, "address": address, "user_pk": user}
            refusal_log.log(
                logging.INFO if shadow else logging.WARNING,
                "%s: status=%s policy=%s caller=%s route=%r request_id=%s",
                *("Would refuse" if shadow else "Refused", status, name or "-", idents, route, request_id),
                extra=details | {"route": route, "shadow": shadow, "request_id": request_id},
            )
        return request_id

    def record_other(self, request: HttpRequest, route: str, refusal: Refusal, now: int) -> None:
        """Note a refusal by the lockout or for a missing policy, which the limiter never sees, and give it its id."""
        uid = MISSING_POLICY if refusal.code == "policy_missing" else LOCKOUT
        address, user = client_address(request).caller, refusal.user_pk or None
        # With a secret key, or the id would tell whether a name has an account, and which.
        key = salted_hmac(__name__, f"{refusal.code} {address} {refusal.account}", algorithm="sha256").hexdigest()
        key, idents = key[:ID_LENGTH], f"user:{user}" if user else f"ip:{address}"
        refusal.request_id = key + refusal.request_id[ID_LENGTH:]
        self.events[now // MINUTE]["counts", uid, REFUSED] += 1
        self._count_refused(request, now // MINUTE, refusal.status)
        if (known := self.refused.get(key)) or len(self.refused) < MOST_CALLERS * 5:
            count = known.count + 1 if known else 1
            self.refused[key] = Refused(key, uid, idents, address, user, route, False, refusal.status, count, now)
        if not self.job.due:
            self.job.ask()

    def record_low(self, budget: Budget, readable: dict[str, str], now: int) -> None:
        if len(self._low) < MOST_CALLERS * 5:
            values = {name: value for name, value in readable.items() if name in budget.key}
            figures = str(budget.rate), budget.limit, budget.remaining, now, budget.reset_ms
            self._low[budget.key] = LowBudget(budget.key, values, *figures)
        if not self.job.due:
            self.job.ask()

    def flush(self) -> bool:
        """Send what has been counted. What the store cannot take now is kept for its return."""
        events, self.events = self.events, defaultdict(partial(defaultdict, int))
        refused, self.refused = self.refused, {}
        low, self._low = self._low, {}
        totals, counts = _totals(events)
        for observe in count_observers:
            observe(counts)
        unsent, self._unsent = self._unsent, []
        unsent += _edits(totals, list(refused.values()))
        if low:
            unsent.append((LOW, partial(_merge_low, list(low.values())), _KEEP_LOW_SECONDS))
        if counts and (monitor := get_monitor(get_conf().proxies)).unsent:
            monitor.unsent, document = False, json.dumps({"diagnosis": monitor.diagnosis}).encode()
            unsent.append((proxies_document_name(), lambda _: document, KEEP_SECONDS[MINUTE]))
        store = get_store() if unsent else None
        with suppress(StoreError):
            while store and unsent and not store.down_since:
                store.store.edit(*unsent.pop(0))  # Once sent it may have run, so it is not sent again.
        self._unsent += unsent[-_MOST_UNSENT:]
        return not unsent


def _totals(events: Mapping[int, Mapping[Any, int]]) -> tuple[list[_Total], Counts]:
    """An event is the keys that lead to its count. The two that every request has are shorter, to be cheap."""
    totals: list[_Total] = []
    counts: defaultdict[tuple[int, str, str, int], int] = defaultdict(int)
    for minute, counted in dict(events).items():  # Copies, since another thread may be adding its last one.
        for event, count in dict(counted).items():
            if isinstance(event, LivePolicy):
                event = "counts", event.uid, ALLOWED, event.name
            elif isinstance(event, int):
                event = "requests", str(event)
            totals.append((minute, event[:3], count))
            if event[3:]:  # A policy's name, for the observers.
                counts[minute, event[3], event[1], event[2]] += count
    return totals, counts


def _edits(totals: list[_Total], refused: list[Refused]) -> list[_Edit]:
    added: defaultdict[tuple[int, int], list[_Total]] = defaultdict(list)
    refusals: defaultdict[tuple[int, int], list[Refused]] = defaultdict(list)
    for total in totals:
        for span in KEEP_SECONDS:
            added[span, total[0] * MINUTE // span].append(total)
    for each in refused:
        refusals[HOUR, each.last_ms // HOUR].append(each)
    edits: list[_Edit] = [
        (document_name(*key), partial(_merge, added[key], refusals[key], SAME_ANSWER, "count"), KEEP_SECONDS[key[0]])
        for key in {*added, *refusals}
    ]
    if refused:
        edits.append((RECENT, partial(_merge, [], refused, attrgetter("id"), "last_ms"), KEEP_SECONDS[HOUR]))
    return edits


def summed(records: list[Refused], key: Callable[[Refused], object]) -> list[Refused]:
    """Of those with the same key the latest, with the count and the values of all."""
    groups: defaultdict[object, list[Refused]] = defaultdict(list)
    for each in sorted(records, key=attrgetter("last_ms")):
        groups[key(each)].append(each)
    return [
        replace(group[-1], count=sum(each.count for each in group), values=values_in(group)) if group[1:] else group[0]
        for group in groups.values()
    ]


def values_in(records: list[Refused]) -> dict[str, str]:
    return {fingerprint: value for each in records for fingerprint, value in each.values.items()}


def _merge(
    totals: list[_Total], refused: list[Refused], key: Callable[[Refused], object], rank: str, data: bytes | None
) -> bytes:
    document = parse_document(data)
    if totals:
        document["requests"] = requests_in(document)
    for _minute, (section, *path, last), count in totals:
        place = document.setdefault(section, {})
        if section == "counts":
            place.setdefault(path[0], [0, 0, 0])[last] += count
        else:
            place = place.setdefault(path[0], {}) if path else place
            place[last] = place.get(last, 0) + count
    if refused:
        known = summed(records_in(document) + refused, key)
        kept = sorted(known, key=attrgetter(rank, "last_ms"), reverse=True)[:MOST_CALLERS]
        document["callers"] = [*map(_ROW, kept)]
        document["values"] = values_in(kept)
    return json.dumps(document, separators=(",", ":")).encode()


def low_budgets_in(document: dict[str, Any]) -> list[LowBudget]:
    """The latest first."""
    return [LowBudget(*row) for row in document.get("budgets", ())]


def _merge_low(new: list[LowBudget], data: bytes | None) -> bytes:
    known = sorted(low_budgets_in(parse_document(data)) + new, key=attrgetter("at_ms"))
    kept = sorted({each.key: each for each in known}.values(), key=attrgetter("at_ms"), reverse=True)
    return json.dumps({"budgets": kept[:MOST_CALLERS]}, separators=(",", ":")).encode()


recorder = Recorder()
after_fork(recorder.clear)
atexit.register(recorder.flush)
