"""Writing a valid import, in a number of queries that hardly grows with the file."""

from collections.abc import Mapping
from typing import Any

from django.db import connections

from ratelimits.core.policies import PolicySpec
from ratelimits.models import Limit, LockoutRule, Policy, Tier
from ratelimits.models.policies import COLUMNS
from ratelimits.models.revision import primary_database
from ratelimits.operations.history import Difference, record_changes

_BATCH = 500


def _pks(model: Any) -> dict[str, int]:
    return dict(model.objects.values_list("name", "pk"))


def _upsert(model: Any, rows: list[Any], fields: list[str]) -> None:
    """A row that exists keeps its key and its uid, and so its overrides and its counts."""
    names_target = connections[primary_database()].features.supports_update_conflicts_with_target
    model.objects.bulk_create(
        rows, _BATCH, update_conflicts=True, update_fields=fields, unique_fields=["name"] if names_target else None
    )


def save(differences: list[Difference], specs: Mapping[str, PolicySpec], user: Any) -> None:
    if not differences:
        return
    policies = {each.name: each.after for each in differences if each.model is Policy}
    tiers = {each.name: each.after for each in differences if each.model is Tier}
    pks: dict[Any, dict[str, int]] = {Policy: _pks(Policy), Tier: _pks(Tier)}

    # Deleting comes first, since a database may take a new name for a pruned one that differs in case.
    touched = [pks[Policy][name] for name in policies if name in pks[Policy]]
    Limit.objects.filter(policy__in=touched).delete()
    Policy.replaced_by.through.objects.filter(from_policy__in=touched).delete()
    Policy.objects.filter(pk__in=touched).update(capped_by=None)
    for model, changes in ((Policy, policies), (Tier, tiers)):
        model.objects.filter(pk__in=[pks[model][name] for name, after in changes.items() if not after]).delete()

    _upsert(Tier, [Tier(name=name, **after) for name, after in tiers.items() if after], ["groups", "priority"])
    rows = [Policy(name=name, **{key: after[key] for key in COLUMNS}) for name, after in policies.items() if after]
    uids = dict(Policy.objects.values_list("name", "uid"))
    for row in rows:  # MySQL takes a clash on any unique column for the row to update.
        row.uid = uids.get(row.name, row.uid)
    _upsert(Policy, rows, list(COLUMNS))
    for model in pks:
        pks[model] |= _pks(model)
    _relate([specs[row.name] for row in rows], pks[Policy], pks[Tier])

    for each in differences:
        if each.model is LockoutRule:
            rule = LockoutRule(**each.after)
            rule.save()
            pks[LockoutRule] = {each.name: rule.pk}
    record_changes(user, ((pks[each.model][each.name], each) for each in differences), imported=True)


def _relate(specs: list[PolicySpec], policies: Mapping[str, int], tiers: Mapping[str, int]) -> None:
    """Write what points from these policies to other rows, now that all have keys."""
    through: Any = Policy.replaced_by.through
    limits: list[Limit] = []
    replacements, capped = [], []
    for spec in specs:
        policy = Policy(pk=policies[spec.name], capped_by_id=policies.get(spec.capped_by))
        limits += (Limit.of(rate, policy) for rate in spec.limits)
        for name, rates in spec.tiers.items():
            limits += (Limit.of(rate, policy, Tier(pk=tiers[name])) for rate in rates or [None])
        replacements += [through(from_policy_id=policy.pk, to_policy_id=policies[name]) for name in spec.replaced_by]
        if spec.capped_by:
            capped.append(policy)
    Limit.objects.bulk_create(limits, _BATCH)
    through.objects.bulk_create(replacements, _BATCH)
    Policy.objects.bulk_update(capped, ["capped_by"], _BATCH)
