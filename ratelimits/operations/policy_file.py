"""The policy file: TOML that carries policies, tiers and the lockout rule between installations."""

import re
import tomllib
from collections.abc import Collection, Iterator, Mapping
from typing import IO, Any

import tomli_w
from django.core.exceptions import ValidationError
from django.db import connections
from django.db.models import Count
from django.utils.timezone import now
from django.utils.translation import ngettext

from ratelimits.core.errors import InvalidValue, quote
from ratelimits.core.policies import Fault, PolicySpec, parse_name, parse_policy, parse_tier
from ratelimits.core.translation import gettext as _
from ratelimits.lockout import is_on
from ratelimits.models import Change, Limit, LockoutRule, Override, Policy, Tier
from ratelimits.models.policies import COLUMNS, after_rename, new_uid, stored_policies, stored_tiers
from ratelimits.models.revision import one_change, primary_database
from ratelimits.models.validation import check_names, validate, validate_change
from ratelimits.operations.history import Difference, record_changes
from ratelimits.operations.overrides import delete_overrides
from ratelimits.utils.urlconf import named_policies

MAX_FILE_SIZE = 10_000_000
# tomllib takes quadratic time and memory over the parts of a dotted key.
_ENDLESS_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){100}""")
_BATCH = 500
_DEFAULTS = PolicySpec("").to_fields() | {"groups": [], "priority": 0}


def policy_values(name: str, fields: Mapping[str, Any]) -> dict[str, Any]:
    """A stored policy in its one spelling. One that cannot be read stays as it is, so that it can be fixed."""
    spec, faults = parse_policy(name, fields)
    return dict(fields) if faults else spec.to_fields()


def lockout_values(rule: LockoutRule) -> dict[str, Any]:
    return {name: getattr(rule, name) for name in ("max_failed_attempts", "minutes", "trust_devices")}


def _writable(value: Any) -> Any:
    """TOML has no null, which a broken row's JSON may hold."""
    if isinstance(value, dict):
        return {key: _writable(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_writable(item) for item in value]
    return "" if value is None else value


def _without_defaults(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: _writable(value) for key, value in values.items() if value != _DEFAULTS[key]}


def export_policies() -> str:
    """The file that, imported here, would change nothing."""
    document = {}
    if tiers := stored_tiers():
        document["tiers"] = {name: _without_defaults(tiers[name]) for name in sorted(tiers)}
    policies = sorted(stored_policies().items())
    document["policies"] = {name: _without_defaults(policy_values(name, row.fields)) for name, row in policies}
    rule = LockoutRule.current()
    if rule.pk or is_on():
        document["lockout"] = lockout_values(rule)
    return tomli_w.dumps(document)


def _check_size(content: str | bytes) -> None:
    if len(content) > MAX_FILE_SIZE:
        raise InvalidValue(_("A policy file can have at most %(most)d MB.", most=MAX_FILE_SIZE // 10**6))


def read_text(file: IO[bytes]) -> str:
    data = file.read(MAX_FILE_SIZE + 1)
    _check_size(data)
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InvalidValue(_("Line %(line)d of the file is not UTF-8. Save the file as UTF-8.", line=line)) from None


def _parse_toml(text: str) -> dict[str, Any]:
    _check_size(text)
    too_deep = InvalidValue(_("The file nests too deeply to be a policy file."))
    if _ENDLESS_KEY.search(text):
        raise too_deep
    try:
        return tomllib.loads(text.removeprefix("\ufeff"))
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        place = re.search(r"at line (\d+), column \d+\)$", str(error))
        line = f": {quote(text.split(chr(10))[int(place[1]) - 1])}" if place else ""
        raise InvalidValue(_("The file is not valid TOML. %(error)s", error=str(error)[:300] + line)) from None


class Document:
    """A file's three tables, and what is wrong with them, apart from the policies' fields. This touches no database."""

    def __init__(self, given: dict[str, Any]) -> None:
        self.is_blank = not given
        self.faults: list[str] = []
        self.policies = self._named_tables("policies", given.pop("policies", {}))
        self.old_names: dict[str, str] = {}  # By the new name.
        for name, fields in self.policies.items():
            if "renamed_from" in fields:
                self._read_old_name(name, fields.pop("renamed_from"))
        self.tiers = self._named_tables("tiers", given.pop("tiers", {}))
        for name, fields in self.tiers.items():
            self.tiers[name], faults = parse_tier(name, fields)
            self.faults += map(str, faults)
        self.lockout = self._read_lockout(given.pop("lockout")) if isinstance(given.get("lockout"), dict) else None
        message = _("The file has only [policies.NAME], [tiers.NAME] and [lockout] tables.")
        self.faults += [f"{quote(key)} = {quote(value)}: {message}" for key, value in given.items()]

    def _read_lockout(self, given: Mapping[str, Any]) -> dict[str, Any]:
        values = lockout_values(LockoutRule())
        for key, value in given.items():
            try:
                if key not in values:
                    advice = _("The fields are: %(fields)s.", fields=", ".join(values))
                    raise ValidationError(_("There is no such field. %(advice)s", advice=advice))
                if isinstance(values[key], bool) and not isinstance(value, bool):
                    raise ValidationError(_("This must be true or false, without quotes."))
                if type(value) is not type(values[key]):
                    raise ValidationError(_("This must be a whole number, without quotes."))
                field: Any = LockoutRule._meta.get_field(key)
                values[key] = field.clean(value, None)
            except ValidationError as error:
                self.faults.append(_("Lockout") + f", {quote(key)[1:-1]} = {quote(value)}: {error.messages[0]}")
        return values

    def _read_old_name(self, name: str, given: object) -> None:
        try:
            old_name = parse_name(given)
            if old_name in self.old_names.values():
                raise InvalidValue(_("The file has this name twice."))
            self.old_names[name] = old_name
        except InvalidValue as error:
            self.faults.append(str(Fault(name, "renamed_from", given, str(error))))

    def _named_tables(self, section: str, given: object) -> dict[str, dict[str, Any]]:
        if not isinstance(given, Mapping):
            message = _("Start each one with a line like [%(key)s.NAME].", key=section)
            self.faults.append(f"{section} = {quote(given)}: {message}")
            return {}
        tables = {}
        for name, table in given.items():
            if not isinstance(table, dict):
                message = _("This belongs under [%(key)s.NAME].", key=section)
                self.faults.append(f"{section}, {quote(name)} = {quote(table)}: {message}")
            elif name.strip() in tables:
                self.faults.append(f"{section}, {quote(name)}: " + _("The file has this name twice."))
            else:
                tables[name.strip()] = table
        return tables


def _listed(faults: list[Any]) -> str:
    count = ngettext("The file has %(n)s error:", "The file has %(n)s errors:", len(faults))
    return "\n".join([count % {"n": f"{len(faults):,}"}, *map(str, faults)])


def validate_policies(text: str) -> None:
    """Raise `InvalidValue` if the file is empty, or a new site could not import it. It needs no database."""
    document = Document(_parse_toml(text))
    if document.is_blank:  # What a failed command leaves in a pipe.
        raise InvalidValue(_("The file is empty. For a site with no policies, give it the line [policies]."))
    _specs, faults = validate(document.policies, document.tiers)
    if all_faults := [*document.faults, *check_names(document.tiers, "Tier"), *faults]:
        raise InvalidValue(_listed(all_faults))


def plan_import(text: str, *, prune: bool = False) -> "ImportPlan":
    """Raises `InvalidValue` with every fault of the file."""
    plan = ImportPlan(Document(_parse_toml(text)), prune=prune, from_file=True)
    if plan.faults:
        raise InvalidValue(_("Nothing was imported.") + " " + _listed(plan.faults))
    return plan


def import_policies(text: str) -> None:
    with one_change():
        plan_import(text).save()


def _last_changes() -> dict[str, Change]:
    """By each name that a policy has had, the latest change to a policy of that name."""
    changes = {}
    for change in Change.objects.using(primary_database()).exclude(uid="").order_by("pk"):
        renamed = re.match(r'name: "(.+)" -> ', change.values)
        changes[renamed[1] if renamed else change.name] = change
    return changes


class ImportPlan:
    """How a document differs from the site. One that is to be saved must be made and saved inside `one_change`.

    With ``prune``, the policies and tiers that the document leaves out are deleted.
    """

    def __init__(self, document: Document, *, prune: bool, from_file: bool) -> None:
        self.document = document
        self.from_file = from_file
        self.faults = list(document.faults)
        self.differences: list[Difference] = []
        stored = stored_policies()
        tiers = stored_tiers()
        self.uids = {name: row.uid for name, row in stored.items()}
        new_names = self._recognize(document, prune=prune)
        policies = {new_names.get(name, name): row.fields for name, row in stored.items()}
        for old, new in new_names.items():
            policies = {name: after_rename(fields, old, new) for name, fields in policies.items()}
            if old not in document.policies and old in named_policies():
                message = _("A view names this policy in the site's code, so it cannot be renamed.")
                self.faults.append(str(Fault(old, "name", new, message)))
        pruned = [name for name in policies if prune and name not in document.policies]
        pruned_tiers = [name for name in tiers if prune and name not in document.tiers]
        if document.is_blank and (pruned or pruned_tiers):  # What a failed command leaves in a pipe.
            self.faults.append(_("The file is empty. To delete every policy and tier, give it the line [policies]."))

        clashes = check_names([*(() if prune else tiers), *document.tiers], "Tier")
        self.faults += [str(fault) for fault in clashes if fault.policy not in tiers]
        self._compare(Tier, tiers, document.tiers, pruned_tiers)

        # A tier that is pruned while in use is reported as that, below, and not as unknown.
        self.specs, faults = validate_change(policies, document.policies, pruned, {*tiers, *document.tiers})
        self.faults += map(str, faults)
        if not faults:
            touched = [name for name in (*document.policies, *pruned) if name in policies]
            before = {name: policy_values(name, policies[name]) for name in touched}
            after = {name: self.specs[name].to_fields() for name in document.policies}
            for old, new in new_names.items():
                before[new] = {"name": old} | before[new]
                after[new] = {"name": new} | after[new]
            self._compare(Policy, before, after, pruned)

        advice = _(", or keep it in the file.") if from_file else "."
        self.faults += [reason + advice for reason in self._still_needed(set(pruned), set(pruned_tiers))]
        if document.lockout:
            self._compare(LockoutRule, {"": lockout_values(LockoutRule.current())}, {"": document.lockout}, [])

    def _recognize(self, document: Document, *, prune: bool) -> dict[str, str]:
        """Give each name that the site lacks the uid that its counts are under. Returns the new names by the old."""
        names = {uid: name for name, uid in self.uids.items()}
        added = [name for name in document.policies if name not in self.uids]
        new_names = {old: new for new, old in document.old_names.items() if new in added and old in self.uids}
        for old, new in new_names.items():
            self.uids[new] = self.uids.pop(old)
        last_changes = _last_changes() if added else {}
        for name in added:
            if name in self.uids or name not in last_changes:
                continue
            change = last_changes[name]
            holder = names.get(change.uid)
            if holder:
                # Only `prune` undoes a rename that was made in the admin: otherwise the name may mean a new policy.
                is_taken = holder in document.policies or holder in new_names
                if is_taken or not (prune or change.imported):
                    continue
                new_names[holder] = name
            self.uids[name] = change.uid
            names[change.uid] = name
        return new_names

    def _compare(self, model: Any, before: Mapping[str, Any], after: Mapping[str, Any], pruned: list[str]) -> None:
        for name in (*after, *pruned):
            if before.get(name) != after.get(name):
                uid = self.uids.get(name, new_uid()) if model is Policy else ""
                self.differences.append(Difference(model, name, before.get(name, {}), after.get(name, {}), uid))

    def _still_needed(self, policies: Collection[str], tiers: Collection[str]) -> Iterator[str]:
        """Why some of these cannot be deleted."""
        policy_stays = _("Policy %(name)r cannot be deleted: ")
        tier_stays = _("Tier %(name)r cannot be deleted: ")
        for name in named_policies() if policies else ():
            if name in policies:
                yield policy_stays % {"name": name} + _("a view names it in the site's code. Change that first")
        overrides = Override.objects.exclude(expires_at__lte=now()).order_by()
        for field, names, stays in ("policy__name", policies, policy_stays), ("tier__name", tiers, tier_stays):
            for name, count in overrides.filter((f"{field}__in", names)).values_list(field).annotate(Count("pk")):
                yield stays % {"name": name} + _("it has overrides (%(count)s). Delete them first", count=f"{count:,}")
        for spec in self.specs.values():
            for name in spec.tiers:
                if name in tiers:
                    reason = _("policy %(name)r has limits for it. Remove them", name=spec.name)
                    yield tier_stays % {"name": name} + reason

    def save(self, user: Any = None) -> None:
        """In a number of queries that hardly grows with the document."""
        if not self.differences:
            return
        policies = [each for each in self.differences if each.model is Policy]
        tiers = [each for each in self.differences if each.model is Tier]
        pks = {Policy: _pks(Policy), Tier: _pks(Tier), LockoutRule: {}}

        # Deleting comes first, since a database may take a new name for a pruned one that differs in case.
        touched = Policy.objects.filter(uid__in=[each.uid for each in policies])
        Limit.objects.filter(policy__in=touched).delete()
        Policy.replaced_by.through.objects.filter(from_policy__in=touched).delete()
        touched.update(capped_by=None)
        for model, changes in (Policy, policies), (Tier, tiers):
            pruned = [pks[model][each.name] for each in changes if not each.after]
            ended = Override.objects.filter((f"{model._meta.model_name}__in", pruned))
            delete_overrides(ended, user)
            model.objects.filter(pk__in=pruned).delete()

        _upsert(Tier, [Tier(name=each.name, **each.after) for each in tiers if each.after], ["groups", "priority"])
        rows = []
        for each in policies:
            if "name" in each.after:
                Policy.objects.filter(uid=each.uid).update(name=each.name)
            if each.after:
                rows.append(Policy(name=each.name, uid=each.uid, **{key: each.after[key] for key in COLUMNS}))
        _upsert(Policy, rows, list(COLUMNS))
        pks[Policy] |= _pks(Policy)
        pks[Tier] |= _pks(Tier)
        _relate([self.specs[row.name] for row in rows], pks[Policy], pks[Tier])

        for each in self.differences:
            if each.model is LockoutRule:
                rule = LockoutRule(**each.after)
                rule.save()
                pks[LockoutRule][each.name] = rule.pk
        record_changes(user, ((pks[each.model][each.name], each) for each in self.differences), imported=self.from_file)


def _pks(model: Any) -> dict[str, int]:
    return dict(model.objects.values_list("name", "pk"))


def _upsert(model: Any, rows: list[Any], fields: list[str]) -> None:
    """A row that exists keeps its key and its uid, and so its overrides and its counts."""
    names_target = connections[primary_database()].features.supports_update_conflicts_with_target
    model.objects.bulk_create(
        rows, _BATCH, update_conflicts=True, update_fields=fields, unique_fields=["name"] if names_target else None
    )


def _relate(specs: list[PolicySpec], policies: Mapping[str, int], tiers: Mapping[str, int]) -> None:
    """Write what points from these policies to other rows, now that all have keys."""
    through: Any = Policy.replaced_by.through
    limits: list[Limit] = []
    replacements = []
    capped = []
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
