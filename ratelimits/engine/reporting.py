"""From the store's verdicts to a decision, telling the activity record and the log on the way."""

import logging

from ratelimits.callers.caller import Caller
from ratelimits.core.decision import Decision, Refusal, longest_wait
from ratelimits.engine.activity import ALLOWED, ID_LENGTH, REFUSED, WOULD_REFUSE, Refused, recorder, request_id_for
from ratelimits.engine.limiter import Charges
from ratelimits.rules.policies import LivePolicy
from ratelimits.utils.log import Quota

refusal_log = logging.getLogger("ratelimits.refusals")
log_quota = Quota(30)


def conclude(caller: Caller, bill: Charges, earlier: Decision | None, record: bool = True) -> Decision:
    """``earlier`` holds the budgets that have already counted this request."""
    policies, now, last = caller.rules.matcher.policies, bill.now, None
    decision = Decision(now, earlier.budgets.copy() if earlier else [], bill.refusal)
    request_ids: dict[str, str] = {}  # By each policy that refuses, or would.
    for budget in bill.budgets:
        policy = policies[budget.policy.name]
        if policy.enforced:
            decision.budgets.append(budget)
        if budget.refused and policy.name not in request_ids:
            marks = budget.key.partition("{")[2][:-1]
            request_ids[policy.name] = _record(caller, policy, marks, 429, now) if record else ""
        elif budget.receipt and record and policy is not last:
            recorder.count(now, policy.name, policy.uid, ALLOWED)
            last = policy
    if request_ids and (worst := longest_wait(decision.budgets)):
        decision.refusal = Refusal.over_budget(worst, decision.budgets, request_ids[worst.policy.name])
    elif record and (refusal := bill.refusal):
        marks = caller.mark("user_or_ip") or ""
        refusal.request_id = _record(caller, policies.get(refusal.policy or ""), marks, refusal.status, now)
    return decision


def _record(caller: Caller, policy: LivePolicy | None, marks: str, status: int, now: int) -> str:
    """Note one refusal, real or shadow, and return its request id."""
    name, uid, shadow = (policy.name, policy.uid, not policy.enforced) if policy else ("", "", False)
    address, route = caller.address.caller if caller.address else "", caller.plan.route if caller.plan else ""
    # A key that code supplied may be anything, even where it stands in a user's place.
    user_pk = caller.user_pk if caller.user_pk and caller.mark("user") == f"user:{caller.user_pk}" else None
    request_id = request_id_for(uid, marks, user_pk or address)
    recorder.count(now, name, uid, WOULD_REFUSE if shadow else REFUSED)
    recorder.note(Refused(request_id[:ID_LENGTH], uid, marks, address, user_pk, route, shadow, status, 1, now))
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
