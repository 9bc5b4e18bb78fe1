"""Counting what the limiter decides, in memory, and adding it to the store every few seconds."""

import random
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from hashlib import blake2b
from typing import TYPE_CHECKING, Any

from django.http import HttpRequest
from django.utils.crypto import salted_hmac

from ratelimits.callers.addresses import client_address, get_monitor
from ratelimits.callers.caller import Caller
from ratelimits.callers.readable import readable_values
from ratelimits.conf import get_conf
from ratelimits.core.decision import Refusal
from ratelimits.engine import activity_documents as documents
from ratelimits.engine.activity_documents import ALLOWED, MINUTE, REFUSED, WOULD_REFUSE, Batch, Refused
from ratelimits.engine.refusal_log import log_refusal
from ratelimits.rules.policies import LivePolicy
from ratelimits.stores import get_store
from ratelimits.stores.base import StoreError
from ratelimits.utils.tenants import tenant_suffix
from ratelimits.utils.threads import Job, after_fork

if TYPE_CHECKING:  # That module imports this one.
    from ratelimits.engine.charges import Charges

FLUSH_EVERY = 2.0
ID_LENGTH = 16  # Of a record's id: too long for two callers to meet on one, by chance or by design.
_MOST_RECORDS = 1000  # Of refusals in one batch.
_MOST_UNSENT = 500

# Each is given every batch's counts once, on the flushing thread. Optional integrations add to this.
count_observers: list[Callable[[documents.Counts], None]] = []


class Recorder:
    def __init__(self) -> None:
        self.job = Job("activity", FLUSH_EVERY, lambda: not self.flush())
        self.clear()

    def clear(self) -> None:
        self.batches: defaultdict[int, Batch] = defaultdict(Batch)  # By the minute's number.
        self._unsent: list[documents.Edit] = []
        get_monitor.cache_clear()

    def record(self, charges: "Charges", now: int) -> dict[str, str]:
        """Note one decision. Returns a request id for each policy that refuses, and "" for each that would."""
        caller = charges.caller
        minute = now // MINUTE
        batch = self.batches[minute]
        request_ids = self._record_refusals(charges, now) if charges.refused or charges.refusal else {}
        # A policy counts once, however many budgets it has. They follow each other in the list.
        allowed_by = None
        for budget in charges.budgets:
            name = budget.policy.name
            if budget.verdict.receipt and name != allowed_by and name not in request_ids:
                batch.counts[caller.rules.policies[name]][ALLOWED] += 1
                allowed_by = name
        if allowed_by and not request_ids:
            self._count_request(caller.http or caller.current_request, minute, ALLOWED)
        for policy, part in caller.missed:
            batch.missed[policy.uid, part] += 1
        if not self.job.due:
            self.job.ask()
        return request_ids

    def _count_request(self, request: Any, minute: int, answer: int) -> int:
        """A request counts once, however many decisions it takes, and under the harshest answer, which is returned."""
        if request is not None:
            if "_ratelimits_counted" in request.__dict__:
                earlier_minute, earlier_answer = request._ratelimits_counted
                if answer <= earlier_answer:
                    return int(earlier_answer)
                self.batches[earlier_minute].requests[earlier_answer] -= 1
                # The request is refused after all, so the shadow policies would have changed nothing.
                for shadow_refusal in request.__dict__.pop("_ratelimits_shadowed", ()):
                    self._record_refusal(*shadow_refusal, times=-1)
            request._ratelimits_counted = minute, answer
        self.batches[minute].requests[answer] += 1
        return answer

    def _record_refusals(self, charges: "Charges", now: int) -> dict[str, str]:
        caller = charges.caller
        policies = caller.rules.policies
        request = caller.http or caller.current_request
        answer = WOULD_REFUSE
        request_ids: dict[str, str] = {}
        shadowed = []
        for budget in charges.budgets:
            name = budget.policy.name
            if budget.verdict.refused and name not in request_ids:
                details = caller, policies[name], budget.idents, 429, now, budget.order.cost
                if budget.order.shadow:
                    request_ids[name] = ""
                    shadowed.append(details)
                else:
                    request_ids[name] = self._record_refusal(*details)
                    answer = 429
        if refusal := charges.refusal:
            answer = refusal.status
            idents = caller.ident("user_or_ip") or ""
            refusal.request_id = self._record_refusal(caller, policies.get(refusal.policy or ""), idents, answer, now)
        if self._count_request(request, now // MINUTE, answer) == WOULD_REFUSE:
            for details in shadowed:
                self._record_refusal(*details)
            if request is not None:
                request.__dict__.setdefault("_ratelimits_shadowed", []).extend(shadowed)
        return request_ids

    def _record_refusal(
        self,
        caller: Caller,
        policy: LivePolicy | None,
        idents: str,
        status: int,
        now: int,
        cost: int = 1,
        *,
        times: int = 1,
    ) -> str:
        """Returns the request id. Those of one record all start with its id, so a flood needs only that record.

        With ``times=-1`` it takes back a refusal that was recorded, even if that has been sent to the store.
        """
        uid = policy.uid if policy else documents.SITE_BLOCK
        shadow = policy is not None and not policy.enforced
        address = caller.address.caller if caller.address else ""
        route = caller.match.route if caller.match else ""
        # A key that code supplied may be a secret, even where it stands in a user's place.
        is_user = caller.user_pk and caller.ident("user") == f"user:{caller.user_key}"
        user = caller.user_key if is_user else None

        batch = self.batches[now // MINUTE]
        batch.counts[policy or uid][WOULD_REFUSE if shadow else REFUSED] += times
        key = uid, idents, user or address, shadow, status, caller.tenant
        ending = random.getrandbits(64).to_bytes(8).hex()
        if record := batch.refused.get(key):
            record.count += times
            record.last_ms = now
            record.route = route
            record.address = address
        else:
            record_id = blake2b(repr(key).encode(), digest_size=ID_LENGTH // 2).hexdigest()
            record = Refused(
                record_id, uid, idents, address, user, route, shadow, status, times, now, tenant=caller.tenant
            )
            if len(batch.refused) < _MOST_RECORDS:
                record.values = {found: value for found, value in readable_values(caller) if found in idents}
                batch.refused[key] = record
            log_refusal(record, policy.name if policy else "", record_id + ending)
        record.cost = cost
        return record.id + ending

    def record_other(self, request: HttpRequest, route: str, refusal: Refusal, now: int) -> None:
        """Note a refusal by the lockout or for a missing policy, which the limiter never sees, and give it its id."""
        uid = documents.MISSING_POLICY if refusal.code == "policy_missing" else documents.LOCKOUT
        address = client_address(request).caller
        user = refusal.user_pk or None
        idents = f"user:{user}" if user else f"ip:{address}"
        tenant = tenant_suffix()
        # The hash has a secret key, or the id would tell whether a name has an account, and which.
        digest = salted_hmac(__name__, f"{refusal.code} {address} {tenant} {refusal.account}", algorithm="sha256")
        record_id = digest.hexdigest()[:ID_LENGTH]
        refusal.request_id = record_id + refusal.request_id[ID_LENGTH:]

        batch = self.batches[now // MINUTE]
        batch.counts[uid][REFUSED] += 1
        self._count_request(request, now // MINUTE, refusal.status)
        record = Refused(record_id, uid, idents, address, user, route, False, refusal.status, 1, now, tenant=tenant)
        if earlier := batch.refused.get(record_id):
            record.count += earlier.count
        if earlier or len(batch.refused) < _MOST_RECORDS:
            batch.refused[record_id] = record
        if not self.job.due:
            self.job.ask()

    def flush(self) -> bool:
        """Send what has been counted, and return whether all of it went. The rest is kept for the store's return."""
        # Another thread may be flushing too, so each takes its share away in one step.
        batches, self.batches = self.batches, defaultdict(Batch)
        unsent, self._unsent = self._unsent, []
        for minute, batch in sorted(batches.items()):
            unsent += batch.edits(minute)
            for observe in count_observers:
                observe(batch.counts.copy())
        if batches:
            unsent += _news_of_proxies()
        with suppress(StoreError):
            while unsent and not get_store().down_since:
                get_store().store.edit(*unsent.pop(0))  # Once sent it may have run, so it is not sent again.
        self._unsent += unsent[-_MOST_UNSENT:]
        return not unsent


def _news_of_proxies() -> list[documents.Edit]:
    """What this process has found out about the proxy settings, for `status` and the admin to read."""
    monitor = get_monitor(get_conf().proxies)
    if not monitor.unsent:
        return []
    monitor.unsent = False
    name = documents.proxies_document_name()
    return [
        documents.edit(name, documents.KEEP_SECONDS[MINUTE], lambda found: found.update(diagnosis=monitor.diagnosis))
    ]


recorder = Recorder()
after_fork(recorder.clear)
recorder.job.at_exit(recorder.flush)
