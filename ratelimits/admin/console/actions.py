"""What the buttons of a caller's page do. Each returns what was done, and then any warnings."""

from contextlib import suppress
from typing import Any

from django import forms
from django.contrib.admin.models import CHANGE, LogEntry
from django.http import HttpRequest
from django.utils import timezone
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy

from ratelimits.admin.forms import ConfirmedForm
from ratelimits.admin.tenants import check_tenant, visible_overrides
from ratelimits.core.errors import InvalidValue
from ratelimits.core.policies import parse_text
from ratelimits.models import Override, Policy, Tier
from ratelimits.models.overrides import find_user
from ratelimits.operations.grants import add_grant
from ratelimits.operations.override_effects import override_effects
from ratelimits.operations.overrides import delete_overrides, in_words, new_override, replaced_overrides, set_override
from ratelimits.operations.unlocking import unlock_user
from ratelimits.operations.usage import Usage, reset
from ratelimits.rules.overrides import BLOCK, EXEMPT, RATE, TIER

_NARROW = forms.TextInput({"size": 12})


def _names(model: type[Policy | Tier]) -> list[tuple[str, str]]:
    return list(model.objects.values_list("name", "name"))


class OverrideForm(ConfirmedForm, forms.Form):
    """For a rate or a tier, or else for a block or an exemption, as ``action`` says."""

    subject = forms.CharField(widget=forms.HiddenInput)
    q = forms.CharField(widget=forms.HiddenInput, required=False)
    action = forms.ChoiceField(label=gettext_lazy("Action"))
    rate = forms.CharField(label=gettext_lazy("Rate, such as 1000/min"), required=False, widget=_NARROW)
    tier = forms.ChoiceField(label=gettext_lazy("Tier"), required=False)
    policy = forms.ChoiceField(label=gettext_lazy("Policy"), required=False)
    until = forms.CharField(label=gettext_lazy("Ends"), required=False, initial="1 day", widget=_NARROW)
    reason = forms.CharField(label=gettext_lazy("Reason"), required=False, max_length=500, widget=_NARROW)

    def __init__(self, request: HttpRequest, action: str, data: Any = None, **initial: str) -> None:
        super().__init__(data, initial={"action": action, **initial}, label_suffix="")
        self.request = request
        fields: Any = self.fields
        fields["policy"].choices = [("", _("All policies")), *_names(Policy)]
        ends = _("Ends: write 1 hour, 1 day, or a time such as 2031-01-31 18:00 (%s). If empty, it never ends.")
        fields["until"].help_text = ends % timezone.get_current_timezone_name()
        if action in (RATE, TIER):
            self.title = _("Change a limit")
            self.auto_id = "rl-limit-%s"
            actions = [RATE]
        else:
            self.title = _("Block or exempt")
            self.auto_id = "rl-block-%s"
            actions = ["", BLOCK, EXEMPT]  # With no blank, pressing Enter would block the caller.
            del fields["rate"]
        if RATE in actions and (tiers := _names(Tier)):
            actions.append(TIER)
            fields["tier"].choices = [("", "-"), *tiers]
        else:
            del fields["tier"]
        fields["action"].choices = [(each, Override.Action(each).label if each else "-") for each in actions]

    def clean(self) -> None:
        if self.errors:
            return
        unused = {"q", RATE, TIER} - {self.cleaned_data["action"]}  # The form has a box for both.
        try:
            check_tenant(self.cleaned_data["subject"])
            self.override = new_override(**{k: v for k, v in self.cleaned_data.items() if k not in unused})
            self.replaced = replaced_overrides(self.override, self.request.user)
        except InvalidValue as error:
            raise forms.ValidationError(str(error)) from error

    def find_effects(self) -> list[str]:
        typed = self.cleaned_data["subject"]
        return override_effects(self.override, typed, replaced=self.replaced, request=self.request)


def reset_budgets(request: HttpRequest) -> list[str]:
    return reset(request.POST.get("q", ""), request.POST.get("policy", ""), request.user, request.POST.get("budget"))


def add_override(request: HttpRequest) -> list[str] | OverrideForm:
    """A form that has errors, or effects to confirm, is returned to be shown again."""
    form = OverrideForm(request, request.POST.get("action", ""), request.POST)
    return [set_override(form.override, form.replaced, request.user)] if form.is_valid() else form


def grant_more(request: HttpRequest) -> list[str]:
    posted = request.POST
    usage = Usage(posted.get("q", ""))
    gauge = next((each for each in usage.gauges if each.key == posted.get("budget")), None)
    if gauge is None:
        raise InvalidValue(_("Nothing was added. This caller no longer has that budget."))
    amount: Any = posted.get("amount", "")
    with suppress(ValueError):  # `add_grant` says what is wrong with it.
        amount = int(amount)
    caller = usage.caller.holding(gauge.policy, gauge.idents)
    added = add_grant(gauge.policy, caller, gauge.idents, amount, posted.get("id"), posted.get("reason", ""))
    return [f"{gauge.name}: {in_words(added)}." if added else _("This had already been added.")]


def remove_override(request: HttpRequest) -> list[str]:
    pk = request.POST.get("override", "")
    rows = visible_overrides().filter(pk__in=[int(pk)] if pk.isdecimal() and len(pk) < 19 else [])
    if not (gone := delete_overrides(rows, request.user)):
        raise InvalidValue(_("That override has already been removed."))
    return [_("Removed: %s.") % in_words(gone[0])]


def unlock_account(request: HttpRequest) -> list[str]:
    user = find_user(f"pk={parse_text(request.POST.get('user', ''))}")
    unlock_user(user, request.user, request.POST.get("q", ""))
    done = _("Unlocked, and failed sign-ins cleared.")
    LogEntry.objects.log_actions(request.user.pk or 0, [user], CHANGE, done)
    return [done]
