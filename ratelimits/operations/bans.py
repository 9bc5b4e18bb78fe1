"""The bans in force. Each began with a refusal, so the record of refusals says whom to ask the store about."""

from datetime import datetime

from ratelimits.core.policies import OFF
from ratelimits.engine.activity import HOUR, KEEP_SECONDS
from ratelimits.engine.charges import ORDINARY, Terms
from ratelimits.operations.activity import Span, describe, kept_refusals
from ratelimits.operations.budgets import Gauge, find_source, read_gauges
from ratelimits.rules.loading import RuleSet
from ratelimits.rules.policies import LivePolicy

MOST_ASKED = 2000


def bans_in_force(rules: RuleSet, only: LivePolicy | None = None) -> list[tuple[Gauge, datetime]]:
    """One budget of each banned caller, and when the ban ends. The caller who was refused last comes first."""
    among = [only] if only else rules.policies.values()
    if not (policies := {each.uid: each for each in among if each.spec.ban and each.spec.mode != OFF and each.limits}):
        return []
    longest = min(max(each.spec.ban[-1].seconds for each in policies.values()), KEEP_SECONDS[HOUR])
    refusals = kept_refusals(rules, Span("", HOUR, longest // 3600 + 2))
    records = {(each.policy, each.idents): each for each in refusals if each.policy in policies and each.status == 429}
    gauges = []
    for refused in describe(rules, [*records.values()][:MOST_ASKED]):
        policy = policies[refused.record.policy]
        gauges.append(Gauge(policy, refused.record.idents, policy.limits[0], Terms(ORDINARY), refused.subjects))
    read_gauges(find_source(rules), gauges)
    return [(gauge, gauge.banned_until) for gauge in gauges if gauge.banned_until]
