"""The policy's form. It and its limits go through the one validation together."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from django import forms
from django.utils.text import capfirst
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from ratelimits.conf import read_settings
from ratelimits.core.errors import InvalidValue
from ratelimits.core.policies import PLAIN_PARTS, Fault, PolicySpec
from ratelimits.core.rates import AT_ONCE, UNLIMITED, Period, Rate
from ratelimits.endpoints import named_policies
from ratelimits.models import Limit, Policy
from ratelimits.models.policies import COLUMNS, limit_fields, rate_text, stored_policies, stored_tiers
from ratelimits.validation import validate_change

if TYPE_CHECKING:
    ModelForm = forms.ModelForm[Any]
    InlineFormSet = forms.BaseInlineFormSet[Any, Any, Any]
else:  # Django's classes take no type arguments at run time.
    ModelForm, InlineFormSet = forms.ModelForm, forms.BaseInlineFormSet

_PARTS = {
    "user_or_ip": _("the user, or the address of an anonymous caller"),
    "ip": _("the address"),
    "user": _("the user; anonymous callers are left alone"),
    "api_key": _("the token that the API accepted"),
    "route": _("the method and endpoint"),
}


def described(model: Any, name: str) -> dict[str, Any]:
    """The label and help of a model's optional field, for the form field that stands in for it."""
    field = model._meta.get_field(name)
    return {"label": capfirst(field.verbose_name), "help_text": field.help_text, "required": False}


def as_texts(value: object) -> list[str]:
    """A JSON column as a list, whatever a broken row holds."""
    return [str(item) for item in (value if isinstance(value, list) else [value] if value else [])]


class LinesField(forms.CharField):
    widget = forms.Textarea({"rows": 3, "class": "vLargeTextField", "spellcheck": "false"})

    def prepare_value(self, value: Any) -> str:
        return "\n".join(as_texts(value))

    def to_python(self, value: Any) -> Any:
        return [line.strip() for line in (value or "").replace("\ufeff", "").splitlines() if line.strip()]


class LimitForm(ModelForm):
    def clean(self) -> None:
        super().clean()
        if self.errors:
            return
        data = self.cleaned_data
        amount, window, burst = data["amount"], data["window"], data["burst"]
        self.text = UNLIMITED
        if window == UNLIMITED:
            if not data["tier"]:
                self.add_error("tier", gettext("Only a tier can be unlimited. Choose one."))
            for name in ("amount", "period", "burst"):
                if data[name] not in (None, ""):
                    self.add_error(name, gettext("Leave this empty for an unlimited tier."))
            return
        # One column is added at a time, so that each error lands beside the column that causes it.
        column = "amount"
        try:
            Rate(amount or 0, None, AT_ONCE)
            column = "period"
            period = Period.parse(data["period"]) if data["period"] else None
            Rate(amount, period, window)
            column = "burst"
            self.text, data["period"] = str(Rate(amount, period, window, burst)), str(period or "")
        except InvalidValue as error:
            self.add_error(column, str(error))

    @property
    def tier_name(self) -> str | None:
        return getattr(self.cleaned_data.get("tier"), "name", None)


class LimitFormSet(InlineFormSet):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # The admin builds this before it validates the policy's form, and the instance is all that the two share.
        self.instance.limit_formset = self


class PolicyForm(ModelForm):
    routes = LinesField(**described(Policy, "routes"))
    exclude = LinesField(**described(Policy, "exclude"))
    per = forms.MultipleChoiceField(widget=forms.CheckboxSelectMultiple, **described(Policy, "per"))
    per_values = forms.CharField(
        label=_("And per value"),
        required=False,
        widget=forms.TextInput({"class": "vTextField"}),
        help_text=_("Values of the request, with commas between: url:NAME, header:NAME, query:NAME or body:NAME."),
    )
    cost = forms.ChoiceField(**described(Policy, "cost"))

    class Meta:
        widgets = {name: forms.Textarea({"rows": 2, "class": "vLargeTextField"}) for name in ("description", "message")}

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        conf, fields = read_settings()[0], dict[str, Any](self.fields)
        parts = {part: f"{part}: {_PARTS[part]}" for part in PLAIN_PARTS} | {key: key for key in conf.keys}
        fields["per"].choices = list(parts.items())
        self.initial["per"] = [part for part in as_texts(self.instance.per) if part in parts]
        # What the settings no longer offer stays on show, so that a save reports it and does not drop it.
        self.initial["per_values"] = ", ".join(part for part in as_texts(self.instance.per) if part not in parts)
        costs = dict.fromkeys(filter(None, [*conf.costs, self.instance.cost]))
        fields["cost"].choices = [("", gettext("1 for each request")), *((name, name) for name in costs)]

    def clean(self) -> None:
        super().clean()
        data, old_name = self.cleaned_data, self.instance.name
        if "per" in data:
            parts = [*data["per"], *data.get("per_values", "").replace(",", " ").split()]
            # Code gives `key=` in the order of the parts, so those that stay keep their order.
            data["per"] = list(dict.fromkeys([part for part in as_texts(self.instance.per) if part in parts] + parts))
        if self.instance.pk and data.get("name", old_name) != old_name and old_name in named_policies():
            self.add_error("name", gettext("A view names this policy, so it cannot be renamed. Change the view first."))

        stored = {name: row.fields for name, row in stored_policies().items()}
        name = data["name"] if "name" in data and data["name"] not in stored else old_name or "new policy"
        stored = _renamed(stored, old_name, name)
        rows, limits = self._limits()
        given = {key: data[key] for key in COLUMNS if key in data} | (limits or {})
        given["replaced_by"] = [name if each == self.instance else each.name for each in data.get("replaced_by", ())]
        if wider := data.get("capped_by"):
            given["capped_by"] = name if wider == self.instance else wider.name
        specs, faults = validate_change(stored, {name: given}, (), stored_tiers())
        for fault in faults:
            if fault.cap or fault.field == "limits" or fault.field.startswith("tiers"):
                if limits:
                    self._blame_limit(fault, name, rows)
            elif fault.policy == name:
                self._blame_field(fault)
            elif not any(each.policy == name for each in faults):
                self.add_error(None, str(fault))
        if not self.errors and name in specs:
            self.spec: PolicySpec = specs[name]
            data.update({key: value for key, value in self.spec.to_fields().items() if key in COLUMNS})

    def _limits(self) -> tuple[list[Any], dict[str, Any] | None]:
        """The inline's rows, and the limits that saving them would leave. None while a row has errors."""
        formset = self.instance.limit_formset
        if not formset.is_valid():
            if any("id" in errors for errors in formset.errors):
                self.add_error(None, gettext("The limits have changed since this page was opened. Open it again."))
            return [], None
        rows = [row for row in formset.forms if row.cleaned_data and row not in formset.deleted_forms]
        pairs = [(row.tier_name, row.text) for row in rows]
        if self.instance.pk:  # Someone may have added a limit since the page was opened.
            unseen: Any = Limit.objects.using(self.instance._state.db).filter(policy=self.instance)
            unseen = unseen.exclude(pk__in=[row.instance.pk for row in formset.initial_forms if row.instance.pk])
            columns = unseen.values_list("tier__name", "amount", "period", "window", "burst")
            pairs += [(tier, rate_text(*rate)) for tier, *rate in columns]
        return rows, limit_fields(pairs)

    def _blame_field(self, fault: Fault) -> None:
        field = "per_values" if fault.field == "per" and self.cleaned_data.get("per_values") else fault.field
        one_of_many = field in ("routes", "exclude", "per_values", "replaced_by") and isinstance(fault.value, str)
        named = not one_of_many or repr(fault.value) in fault.message
        if field != "name" or not self.has_error("name"):
            self.add_error(field, fault.message if named else f"{fault.value}: {fault.message}")

    def _blame_limit(self, fault: Fault, name: str, rows: list[Any]) -> None:
        message, place = fault.message, (fault.field, fault.value)
        if fault.policy != name and fault.cap:
            message = gettext("This caps %(policy)r, which allows %(value)s. Lower that policy first.")
            message, place = message % fault._asdict(), fault.cap
        for row in rows:
            if place == (f"tiers.{row.tier_name}" if row.tier_name else "limits", row.text):
                row.add_error("amount", message)
                return
        self.instance.limit_formset.non_form_errors().append(message)


def _renamed(stored: Mapping[str, dict[str, Any]], old: str, new: str) -> dict[str, dict[str, Any]]:
    def now(name: str) -> str:
        return new if name and name == old else name

    return {
        now(name): fields | {"capped_by": now(fields["capped_by"]), "replaced_by": [*map(now, fields["replaced_by"])]}
        for name, fields in stored.items()
    }
