"""Short ways to set up what a test needs."""

from django.db import transaction

from ratelimits.core.policies import parse_policy
from ratelimits.models import Limit, Policy, Tier
from ratelimits.models.policies import COLUMNS


@transaction.atomic
def make_policy(name, *limits, **fields):
    """Save a policy from the file's fields, replacing the fields and limits of one with that name."""
    spec, faults = parse_policy(name, {"limits": list(limits), **fields})
    assert not faults, faults
    values = spec.to_fields()
    columns = {column: values[column] for column in COLUMNS}
    columns["capped_by"] = Policy.objects.filter(name=spec.capped_by).first()
    policy, _ = Policy.objects.update_or_create(name=name, defaults=columns)
    policy.replaced_by.set(Policy.objects.filter(name__in=spec.replaced_by))
    policy.limits.all().delete()
    rows = [Limit.of(rate, policy) for rate in spec.limits]
    for tier_name, rates in spec.tiers.items():
        tier, _ = Tier.objects.get_or_create(name=tier_name)
        rows += [Limit.of(rate, policy, tier) for rate in rates or [None]]
    Limit.objects.bulk_create(rows)
    return policy


def statuses(send, times):
    return [send().status_code for _ in range(times)]
