"""Undoing one row of the history: by importing a policy file, and directly for overrides, which no file has."""

import tomllib
from datetime import timedelta
from typing import Any

import tomli_w
from django.db.models import Q
from django.forms import model_to_dict
from django.utils.translation import gettext as _

from ratelimits.core.errors import InvalidValue
from ratelimits.models import Change, Override, Policy, Tier
from ratelimits.operations.history import Difference, Values, record_change, recorded_values
from ratelimits.operations.overrides import delete_overrides, find_named
from ratelimits.operations.policy_file import export_policies, import_policies, writable

# What the same person changed this close to the deletion of a policy, and that names it, was a part of the deletion.
_TOGETHER = timedelta(seconds=5)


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
        raise InvalidValue(_("It has been deleted since. Restore it first."))
    return _reverted(now, *recorded_values(change))


def undo(change: Change, user: Any, *, dry_run: bool) -> list[Difference]:
    """Return what differs, and apply it unless this is a dry run. To apply it, call this inside `one_change`."""
    if change.kind == "override":
        return _undo_override(change, user, dry_run)
    site = tomllib.loads(export_policies())
    if change.kind == "lockoutrule":
        return _import({"lockout": _earlier_values(change, site.get("lockout", {}))}, user, dry_run)

    model, section = (Policy, "policies") if change.kind == "policy" else (Tier, "tiers")
    # A policy keeps its uid when it is renamed or restored. A tier has none, and once restored is found by its name.
    same_row = Q(uid=change.uid) if change.uid else Q(pk=change.object_pk)
    row = model.objects.filter(same_row).first() or model.objects.filter(name=change.name).first()
    name = row.name if row else change.name
    tables = site.get(section, {})
    if change.action == Change.Action.ADD:
        tables.pop(name, None)
        return _import(site, user, dry_run, prune=True)

    table = _earlier_values(change, tables.get(name))
    old_name = table.pop("name", name)
    if row and old_name != name:
        return _undo_rename(row, old_name, table, user, dry_run)
    changed = {name: table}
    overrides = []
    for other in _part_of_deletion(change):
        if other.kind == "override":
            overrides.append(other)
        elif other.name in tables and name not in tables:
            changed[other.name] = tables[other.name]
            changed[other.name].setdefault("replaced_by", []).append(name)
    differences = _import({section: changed}, user, dry_run)
    for override in overrides:
        differences += _undo_override(override, user, dry_run, restored_policy=name)
    return differences


def _undo_rename(row: Policy | Tier, old_name: str, table: Values, user: Any, dry_run: bool) -> list[Difference]:
    now = model_to_dict(row, ["name", "groups", "priority"])
    row.name = old_name
    row.full_clean()  # Another row may have taken the name.
    if isinstance(row, Policy):
        return _import({"policies": {old_name: {**table, "renamed_from": now["name"]}}}, user, dry_run)
    # A file cannot rename a tier.
    row.groups = table.get("groups", [])
    row.priority = table.get("priority", 0)
    return _save(row, now, model_to_dict(row, list(now)), user, dry_run)


def _save(row: Tier | Override, before: Values, after: Values, user: Any, dry_run: bool) -> list[Difference]:
    if before == after:
        return []
    if not dry_run:
        row.save()
        record_change(user, row, before, after)
    return [Difference.of(row, before, after)]


def _import(file: Values, user: Any, dry_run: bool, prune: bool = False) -> list[Difference]:
    text = tomli_w.dumps(writable(file))
    return import_policies(text, dry_run=dry_run, prune=prune, user=user, imported=False)


def _part_of_deletion(change: Change) -> Any:
    """For a deleted policy: the deletions of its overrides, and its removal from other policies' ``replaced_by``."""
    if change.kind != "policy" or change.action != Change.Action.DELETE:
        return []
    overrides = Q(kind="override", action=Change.Action.DELETE, values__endswith=f'policy: "{change.name}"')
    replaced = Q(values__startswith="replaced_by: ", values__contains=f'"{change.name}"', pk__gt=change.pk)
    moments = (change.made_at - _TOGETHER, change.made_at + _TOGETHER)
    return Change.objects.filter(overrides | replaced, user_pk=change.user_pk, made_at__range=moments)


def _undo_override(change: Change, user: Any, dry_run: bool, restored_policy: str = "") -> list[Difference]:
    """A restored override has its old key, so it keeps its precedence and cannot be restored twice."""
    rows = Override.objects.filter(pk=change.object_pk)
    saved = rows.first()
    if change.action == Change.Action.ADD:
        gone = rows if dry_run else delete_overrides(rows, user)
        return [Difference.of(each, each.history_values(), {}) for each in gone]

    now = saved.history_values() if saved else {}
    values = _earlier_values(change, now or None)
    policy = values.pop("policy", "")
    tier = values.pop("tier", "")
    override = Override(pk=int(change.object_pk), tier=find_named(Tier, tier), **values)
    override._state.adding = not saved
    # During the preview, the policy that is being restored is not there yet.
    override.policy = Policy(name=policy) if dry_run and restored_policy else find_named(Policy, policy)
    # The subject was checked when it was saved, and its user may have been deleted since.
    override.full_clean(exclude=["subject"])
    return _save(override, now, override.history_values(), user, dry_run)
