"""The bans in force."""

from collections import ChainMap
from datetime import datetime

from ratelimits.core.policies import OFF
from ratelimits.engine.activity import HOUR, KEEP_SECONDS
from ratelimits.engine.charges import ORDINARY, Terms
from ratelimits.operations.activity import Span, kept_refusals, subjects_of, user_names
from ratelimits.operations.budgets import Gauge, find_source, read_gauges
from ratelimits.rules.loading import RuleSet
from ratelimits.rules.policies import LivePolicy

MOST_ASKED = 5000


def bans_in_force(rules: RuleSet, only: LivePolicy | None = None) -> list[tuple[Gauge, datetime]]:
    """One budget of each banned caller, and when the ban ends. The caller who was refused last comes first."""
    among = [only] if only else rules.policies.values()
    if not (policies := {each.uid: each for each in among if each.spec.ban and each.spec.mode != OFF and each.limits}):
        return []
    # A ban's refusal has the caller's readable values, and is all there is where a store cannot list its keys.
    longest = min(max(each.spec.ban[-1].seconds for each in policies.values()), KEEP_SECONDS[HOUR])
    refusals = kept_refusals(rules, Span("", HOUR, longest // 3600 + 2))
    callers = {(each.policy, each.idents): each.values for each in refusals if each.status == 429}
    source = find_source(rules)
    for store in dict.fromkeys(source.stores):
        for key in store.find("ban{", MOST_ASKED) or ():
            callers.setdefault((key.partition(":")[0], key.partition("{")[2][:-1]), {})
    asked = [(policies[uid], idents) for uid, idents in callers if uid in policies][:MOST_ASKED]
    gauges = [Gauge(policy, idents, policy.limits[0], Terms(ORDINARY)) for policy, idents in asked]
    read_gauges(source, gauges)
    bans = [(gauge, gauge.banned_until) for gauge in gauges if gauge.banned_until]
    names = user_names(ident for gauge, _ in bans for ident in gauge.idents.split(","))
    for gauge, _ in bans:
        values = ChainMap(callers[gauge.policy.uid, gauge.idents], names)
        gauge.subjects = subjects_of(gauge.policy, gauge.idents, values)
    return bans
