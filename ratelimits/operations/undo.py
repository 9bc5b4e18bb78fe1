"""Undoing one row of the history: as an import would, and directly for what a policy file cannot say."""

from datetime import timedelta
from typing import Any

from django.core.exceptions import ValidationError
from django.db.models import Q
from django.forms import model_to_dict
from django.utils.translation import gettext as _

from ratelimits.models import Change, LockoutRule, Override, Policy, Tier
from ratelimits.models.policies import stored_policies, stored_tiers
from ratelimits.operations.history import Difference, Values, record_change, recorded_values
from ratelimits.operations.overrides import find_named
from ratelimits.operations.policy_file import Document, ImportPlan, lockout_values

# What the same person changed this close to the deletion of a policy, and that names it, was a part of the deletion.
_TOGETHER = timedelta(seconds=5)


class _RowPlan:
    """Saving one tier or override or, if it has no values afterwards, deleting it."""

    def __init__(self, row: Any, before: Values, after: Values) -> None:
        self.row = row
        self.differences = [Difference.of(row, before, after)] if before != after else []

    def save(self, user: Any) -> None:
        for each in self.differences:
            record_change(user, self.row, each.before, each.after)
            if policy := each.after.get("policy"):  # An earlier plan may only just have restored it.
                self.row.policy = find_named(Policy, policy)
            if each.after:
                self.row.save()
            else:
                self.row.delete()


def _reverted(now: Values, before: Values, after: Values) -> dict[str, Any]:
    """The present values, with the earlier ones in place of those that the change touched."""
    values = dict(now)
    for key in {*before, *after}:
        if key == "tiers":  # The limits of each tier are a value of their own.
            values[key] = _reverted(now.get(key, {}), before.get(key, {}), after.get(key, {}))
        elif before.get(key) != after.get(key):
            values[key] = before.get(key)
    return {key: value for key, value in values.items() if value is not None}


def _earlier_values(change: Change, now: Values | None) -> dict[str, Any]:
    """What a row has once the change is undone. ``now`` is None if the row is gone."""
    if change.action == Change.Action.DELETE:
        now = {}
    if now is None:
        raise ValidationError(_("It has been deleted since. Restore it first."))
    return _reverted(now, *recorded_values(change))


def plan_undo(change: Change) -> list[ImportPlan | _RowPlan]:
    """What to save, in this order."""
    if change.kind == "override":
        return [_undo_override(change)]
    if change.kind == "lockoutrule":
        return [_import({"lockout": _earlier_values(change, lockout_values(LockoutRule.current()))})]

    site = {"policies": {name: row.fields for name, row in stored_policies().items()}, "tiers": stored_tiers()}
    model, section = (Policy, "policies") if change.kind == "policy" else (Tier, "tiers")
    # A policy keeps its uid when it is renamed or restored. A tier has none, and once restored is found by its name.
    same_row = Q(uid=change.uid) if change.uid else Q(pk=change.object_pk)
    row = model.objects.filter(same_row).first() or model.objects.filter(name=change.name).first()
    name = row.name if row else change.name
    tables = site[section]
    if change.action == Change.Action.ADD:
        tables.pop(name, None)
        return [_import(site, prune=True)]

    table = _earlier_values(change, tables.get(name))
    old_name = table.pop("name", name)
    if row and old_name != name:
        return [_undo_rename(row, old_name, table)]
    changed = {name: table}
    overrides = []
    for other in _part_of_deletion(change):
        if other.kind == "override":
            overrides.append(_undo_override(other, restored=row or Policy(name=name)))
        elif other.name in tables and name not in tables:
            changed[other.name] = tables[other.name]
            changed[other.name]["replaced_by"].append(name)
    return [_import({section: changed}), *overrides]


def _undo_rename(row: Policy | Tier, old_name: str, table: Values) -> ImportPlan | _RowPlan:
    now = model_to_dict(row, ["name", "groups", "priority"])
    row.name = old_name
    row.full_clean()  # Another row may have taken the name.
    if isinstance(row, Policy):
        return _import({"policies": {old_name: {**table, "renamed_from": now["name"]}}})
    # A file cannot rename a tier.
    row.groups = table.get("groups", [])
    row.priority = table.get("priority", 0)
    return _RowPlan(row, now, model_to_dict(row, list(now)))


def _import(tables: dict[str, Any], *, prune: bool = False) -> ImportPlan:
    plan = ImportPlan(Document(tables), prune=prune, from_file=False)
    if plan.faults:
        raise ValidationError(plan.faults)
    return plan


def _part_of_deletion(change: Change) -> Any:
    """For a deleted policy: the deletions of its overrides, and its removal from other policies' ``replaced_by``."""
    if change.kind != "policy" or change.action != Change.Action.DELETE:
        return []
    overrides = Q(kind="override", action=Change.Action.DELETE, values__endswith=f'policy: "{change.name}"')
    replaced = Q(values__startswith="replaced_by: ", values__contains=f'"{change.name}"', pk__gt=change.pk)
    moments = (change.made_at - _TOGETHER, change.made_at + _TOGETHER)
    return Change.objects.filter(overrides | replaced, user_pk=change.user_pk, made_at__range=moments)


def _undo_override(change: Change, restored: Any = None) -> _RowPlan:
    """``restored`` is the override's policy, which is unsaved if it is not back yet."""
    saved = Override.objects.filter(pk=change.object_pk).first()
    now = saved.history_values() if saved else {}
    if change.action == Change.Action.ADD:
        return _RowPlan(saved, now, {})

    values = _earlier_values(change, now or None)
    values["policy"] = restored or find_named(Policy, values.get("policy", ""))
    values["tier"] = find_named(Tier, values.get("tier", ""))
    # With its old key, it keeps its precedence and cannot be restored twice.
    override = Override(pk=int(change.object_pk), **values)
    override._state.adding = not saved
    # The subject was checked when it was saved, and its user may have been deleted since.
    override.full_clean(exclude=["subject"])
    return _RowPlan(override, now, override.history_values())
