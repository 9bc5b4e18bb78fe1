"""From the store's ruling to a decision, telling the activity record and the log on the way."""

import logging

from ratelimits.callers import Caller
from ratelimits.core.decision import Budget, Decision, Refusal, longest_wait
from ratelimits.limiter import Bill, Ruling
from ratelimits.logs import Quota
from ratelimits.recorder import ALLOWED, REFUSED, WOULD_REFUSE, Refused, recorder, request_id_for
from ratelimits.snapshot.policies import LivePolicy

refusal_log = logging.getLogger("ratelimits.refusals")
log_quota = Quota(30)


def conclude(caller: Caller, bill: Bill, ruling: Ruling, earlier: list[Budget], record: bool = True) -> Decision:
    """``earlier`` are the budgets that have already counted this request."""
    now, budgets, _, refusal = ruling
    shown, refusing, last = earlier.copy(), {}, None
    for (policy, _rate), budget in zip(bill.lines, budgets, strict=False):
        if policy.enforced:
            shown.append(budget)
        if budget.refused:
            refusing[policy] = budget
        elif budget.receipt and record and policy is not last:
            recorder.count(now, policy.name, policy.uid, ALLOWED)
            last = policy
    if refusal and record:
        refuser = caller.snapshot.policies.get(refusal.policy or "")
        refusal.request_id = _record(caller, refuser, caller.mark("user_or_ip") or "", refusal.status, now)
    ids = {
        policy.name: _record(caller, policy, budget.key.partition("{")[2][:-1], 429, now)
        for policy, budget in refusing.items()
        if record
    }
    if any(policy.enforced for policy in refusing):
        worst = longest_wait(shown)
        refusal = Refusal.over_budget(worst, shown, ids.get(worst.policy.name, ""))
    return Decision(now, shown, refusal)


def _record(caller: Caller, policy: LivePolicy | None, marks: str, status: int, now: int) -> str:
    """Note one refusal, real or shadow, and return its request id."""
    name, uid, shadow = (policy.name, policy.uid, not policy.enforced) if policy else ("", "", False)
    request_id = request_id_for(uid, marks)
    address, route = caller.address.caller if caller.address else "", caller.plan.route if caller.plan else ""
    # A key that code supplied may be anything, even where it stands in a user's place.
    user_pk = caller.user_pk if caller.user_pk and caller.mark("user") == f"user:{caller.user_pk}" else None
    recorder.count(now, name, uid, WOULD_REFUSE if shadow else REFUSED)
    recorder.note(Refused(request_id[:8], uid, marks, address, user_pk, route, shadow, status, 1, now))
    if log_quota.admits((uid, marks)):
        refusal_log.log(
            logging.INFO if shadow else logging.WARNING,
            "%s: status=%s policy=%s caller=%s route=%r request_id=%s",
            *("Would refuse" if shadow else "Refused", status, name or "-", marks, route, request_id),
            extra={
                "status_code": status,
                "policy": name,
                "caller": marks,
                "address": address,
                "user_pk": user_pk,
                "route": route,
                "shadow": shadow,
                "request_id": request_id,
            },
        )
    return request_id
