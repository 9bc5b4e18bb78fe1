"""Working out what a file would change, and every reason why it may not."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import nullcontext
from typing import Any

from django.core.exceptions import ValidationError
from django.db.models import Count
from django.utils.translation import ngettext

from ratelimits.core.errors import InvalidValue, quote
from ratelimits.core.policies import parse_tier
from ratelimits.core.translation import gettext as _
from ratelimits.models import LockoutRule, Override, Policy, Tier
from ratelimits.models.policies import stored_policies, stored_tiers
from ratelimits.models.revision import one_change
from ratelimits.models.validation import check_names, validate_change
from ratelimits.operations.history import Difference
from ratelimits.operations.policy_file.exporting import LOCKOUT_FIELDS, lockout_values, policy_values
from ratelimits.operations.policy_file.reading import Document, read_document
from ratelimits.operations.policy_file.saving import save
from ratelimits.utils.urlconf import named_policies


def import_policies(text: str, *, dry_run: bool = False, prune: bool = False, user: Any = None) -> list[Difference]:
    """Apply a whole file and return what differed, or change nothing and raise `InvalidValue` with every fault.

    With ``prune``, policies and tiers that the file leaves out are deleted.
    """
    document = read_document(text)
    with nullcontext() if dry_run else one_change():
        plan = _Plan(document, prune=prune)
        if faults := plan.faults:
            count = ngettext("The file has %(n)s error:", "The file has %(n)s errors:", len(faults))
            heading = _("Nothing was imported.") + " " + count % {"n": f"{len(faults):,}"}
            raise InvalidValue("\n".join([heading, *faults]))
        if not dry_run:
            save(plan.differences, plan.specs, user)
    return plan.differences


class _Plan:
    def __init__(self, document: Document, *, prune: bool) -> None:
        self.faults = list(document.faults)
        self.differences: list[Difference] = []
        policies, tiers = {name: row.fields for name, row in stored_policies().items()}, stored_tiers()
        pruned = [name for name in policies if prune and name not in document.policies]
        pruned_tiers = [name for name in tiers if prune and name not in document.tiers]
        if document.is_blank and (pruned or pruned_tiers):  # What a failed command leaves in a pipe.
            self.faults.append(_("The file is empty. To delete every policy and tier, give it the line [policies]."))

        new_tiers = {name: parse_tier(name, fields) for name, fields in document.tiers.items()}
        self.faults += [str(fault) for _values, found in new_tiers.values() for fault in found]
        clashes = check_names([*(() if prune else tiers), *new_tiers], "Tier")
        self.faults += [str(fault) for fault in clashes if fault.policy not in tiers]
        self._compare(Tier, tiers, {name: values for name, (values, _faults) in new_tiers.items()}, pruned_tiers)

        # A tier that is pruned while in use is reported as that, below, and not as unknown.
        self.specs, faults = validate_change(policies, document.policies, pruned, {*tiers, *new_tiers})
        self.faults += map(str, faults)
        if not faults:
            touched = [name for name in (*document.policies, *pruned) if name in policies]
            before = {name: policy_values(name, policies[name]) for name in touched}
            self._compare(Policy, before, {name: self.specs[name].to_fields() for name in document.policies}, pruned)

        self.faults += self._still_needed(set(pruned), set(pruned_tiers))
        if document.lockout is not None:
            self._plan_lockout(document.lockout)

    def _compare(self, model: Any, before: Mapping[str, Any], after: Mapping[str, Any], pruned: list[str]) -> None:
        for name in (*after, *pruned):
            if before.get(name) != after.get(name):
                self.differences.append(Difference(model, name, before.get(name, {}), after.get(name, {})))

    def _still_needed(self, policies: Collection[str], tiers: Collection[str]) -> Iterator[str]:
        def refusal(kind: str, name: str, reason: str) -> str:
            values = {"name": quote(name), "reason": reason}
            if kind == "Tier":
                return _("Tier %(name)s cannot be deleted: %(reason)s, or keep it in the file.", **values)
            return _("Policy %(name)s cannot be deleted: %(reason)s, or keep it in the file.", **values)

        for name in named_policies() if policies else ():
            if name in policies:
                yield refusal("Policy", name, _("a view names it in the site's code. Change that first"))
        for kind, names in (("Policy", policies), ("Tier", tiers)):
            overrides = Override.objects.order_by().values_list(f"{kind.lower()}__name")
            for name, count in overrides.annotate(Count("pk")) if names else ():
                if name in names:
                    yield refusal(kind, name, _("it has overrides (%(count)s). Delete them first", count=f"{count:,}"))
        for spec in self.specs.values():
            for name in spec.tiers:
                if name in tiers:
                    reason = _("policy %(name)s has limits for it. Remove them", name=quote(spec.name))
                    yield refusal("Tier", name, reason)

    def _plan_lockout(self, given: Mapping[str, Any]) -> None:
        values = lockout_values(LockoutRule())
        for key, value in given.items():
            try:
                if key not in values:
                    advice = _("The fields are: %(fields)s.", fields=", ".join(LOCKOUT_FIELDS))
                    raise ValidationError(_("There is no such field. %(advice)s", advice=advice))
                if isinstance(values[key], bool) and not isinstance(value, bool):
                    raise ValidationError(_("This must be true or false, without quotes."))
                if type(value) is not type(values[key]):
                    raise ValidationError(_("This must be a whole number, without quotes."))
                field: Any = LockoutRule._meta.get_field(key)
                values[key] = field.clean(value, None)
            except ValidationError as error:
                self.faults.append(_("Lockout") + f", {quote(key)[1:-1]} = {quote(value)}: {error.messages[0]}")
        self._compare(LockoutRule, {"": lockout_values(LockoutRule.current())}, {"": values}, [])
