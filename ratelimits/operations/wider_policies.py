"""The policies that keep a caller from reaching the limits that another policy gives."""

from collections.abc import Iterator, Sequence
from math import inf

from ratelimits.callers.caller import Caller
from ratelimits.core.rates import Rate
from ratelimits.engine.evaluator import terms
from ratelimits.operations.coverage import NONE, WRONG, Coverage
from ratelimits.operations.identity import UNKNOWN_ADDRESS
from ratelimits.rules.policies import LiveLimit, LivePolicy, Terms


def rates_of(limits: Sequence[LiveLimit]) -> list[Rate]:
    return [limit.rate for limit in limits]


def most_allowed(rates: Sequence[Rate], seconds: int) -> float:
    """The most requests that the rates let through in that time or, for 0 seconds, at once."""
    return min((rate.most_in(seconds) for rate in rates if bool(rate.seconds) == bool(seconds)), default=inf)


def known_terms(policy: LivePolicy, caller: Caller) -> Terms:
    """An address stands in for each part that the caller lacks, so that a team's plan counts without a user."""
    return terms(policy, caller, ",".join(caller.ident(part, policy) or UNKNOWN_ADDRESS for part in policy.parts))


def tighter_policies(
    found: Coverage, policy: LivePolicy, rates: Sequence[Rate], caller: Caller, *, is_signed_in: bool
) -> Iterator[tuple[str, list[Rate]]]:
    """Each policy that counts all that this one does and allows less than ``rates``, with what it does allow."""
    samples = {sample for row in found.by_policy[policy.name] for sample in row.callers}
    left_out = (NONE, WRONG) if is_signed_in else ()
    together = [set(each) for credential, each in samples if policy in each and credential not in left_out]
    wider = set.intersection(*together) - {policy} if together else set()
    if cap := caller.rules.policies.get(policy.spec.capped_by):
        wider.add(cap)
    for other in sorted(wider, key=lambda each: each.name):
        allowed = rates_of(known_terms(other, caller).limits)
        counts_each_request = other.enforced and not (other.spec.depends_on_outcome or other.spec.cost)
        is_alternative = policy.name in other.spec.replaced_by or other.name in policy.spec.replaced_by
        is_tighter = any(rate.amount > most_allowed(allowed, rate.seconds) for rate in rates) if rates else allowed
        if counts_each_request and is_tighter and not is_alternative:
            yield other.name, allowed
