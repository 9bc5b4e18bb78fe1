"""What an import will do, or leave undone, that the file does not show, in sentences."""

from collections.abc import Iterator, Sequence

from ratelimits.core.policies import OFF, parse_policy
from ratelimits.core.rates import Rate
from ratelimits.core.translation import gettext as _
from ratelimits.models import Change, Policy
from ratelimits.models.overrides import shown_subjects
from ratelimits.models.revision import primary_database
from ratelimits.operations.history import Difference
from ratelimits.operations.policy_effects import change_effects, rates_in_words
from ratelimits.operations.policy_file import ImportPlan
from ratelimits.rules.policies import budget_prefix
from ratelimits.utils.times import time_with_zone


def import_effects(plan: ImportPlan) -> list[str]:
    """Call this before the plan is saved, since what it overwrites is gone afterwards."""
    differences = plan.differences
    effects = [*_overwritten_edits(differences), *change_effects(differences)]
    policies = [each for each in differences if each.model is Policy]
    for each in policies:
        if each.before and each.after:
            effects += _restarted_counts(each)
        elif each.before and not all(other.before for other in policies):
            effect = _("Policy %s is deleted. If a new one is to keep its counts, give that one renamed_from.")
            effects.append(effect % each.name)
    handled = {*plan.document.policies, *(each.before.get("name", each.name) for each in policies)}
    if others := [policy.name for policy in Policy.objects.exclude(mode=OFF) if policy.name not in handled]:
        effects.append(_("These policies are not in the file, and stay in force: %s.") % ", ".join(others))
    return effects


def _restarted_counts(difference: Difference) -> Iterator[str]:
    old = parse_policy(difference.name, difference.before)[0]
    new = parse_policy(difference.name, difference.after)[0]
    restarted: list[Rate] = []
    for tier in ("", *new.tiers):
        rates = new.tiers.get(tier, new.limits)
        counted = {budget_prefix("", rate) for rate in old.tiers.get(tier, old.limits)}
        if set(old.per) != set(new.per):
            restarted += rates
        elif counted - {budget_prefix("", rate) for rate in rates}:  # A limit that is merely added restarts nothing.
            restarted += [rate for rate in rates if budget_prefix("", rate) not in counted]
    if restarted:
        effect = _("Policy %(policy)s restarts its counts under %(rates)s, unless this undoes a recent change.")
        yield effect % {"policy": new.name, "rates": rates_in_words(dict.fromkeys(restarted))}


def _fields(lines: list[str]) -> set[str]:
    return {line.partition(":")[0] for line in lines}


def _overwritten_edits(differences: Sequence[Difference]) -> Iterator[str]:
    """For each field that the import changes, its latest change, if someone made that by hand."""
    history = Change.objects.using(primary_database())
    edited = set(history.filter(imported=False).values_list("name", flat=True))
    for each in differences:
        name = each.before.get("name", each.name)
        changes = history.filter(kind=each.model._meta.model_name)
        if name:  # The lockout rule has none.
            changes = changes.filter(name=name) if name in edited else changes.none()
        fields = _fields(each.lines)
        for change in changes:
            overwritten = fields & _fields(change.values.splitlines())
            fields -= overwritten
            if overwritten and change.author and not change.imported:
                yield _(
                    "This overwrites an edit of %(row)s (%(fields)s) that %(who)s made in the admin at %(when)s.",
                    row=f"{each.kind} {name}".strip(),
                    fields=", ".join(sorted(overwritten)),
                    who=shown_subjects([change.author])[change.author].removeprefix("user:"),
                    when=time_with_zone(change.made_at, "Y-m-d H:i"),
                )
