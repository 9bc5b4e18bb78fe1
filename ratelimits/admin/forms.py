"""What the forms share, and the policy's form with its limits, which are validated together."""

from collections.abc import Mapping, Sequence
from hashlib import sha256
from typing import Any

from django import forms
from django.utils.text import capfirst
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from ratelimits.conf import read_settings
from ratelimits.core.errors import InvalidValue
from ratelimits.core.rates import parse_number
from ratelimits.models import Limit, Policy
from ratelimits.models.policies import stored_policies
from ratelimits.operations.coverage import part_in_words
from ratelimits.operations.history import Difference
from ratelimits.operations.policy_effects import change_effects
from ratelimits.utils.urlconf import all_endpoints

_PARTS = {
    "user_or_ip": _("Signed-in user, or IP address for everyone else"),
    "ip": _("IP address"),
    "user": _("Signed-in user (other callers are not counted)"),
    "api_key": _("API key (callers without one are not counted)"),
    "route": _("Endpoint"),
}


def confirmation(effects: Sequence[str]) -> str:
    """What a page posts as ``_confirmed``. It holds only for the effects that the operator has seen."""
    return " ".join(sha256(ascii(effect).encode()).hexdigest()[:12] for effect in effects)


def is_confirmed(effects: Sequence[str], posted: Mapping[str, Any]) -> bool:
    return set(confirmation(effects).split()) <= set(posted.get("_confirmed", "").split())


class ConfirmedForm(forms.BaseForm):
    """Comes back unsaved, as if it had an error, until the operator has confirmed each effect that it names."""

    effects: Sequence[str] = ()

    def find_effects(self) -> Sequence[str]:
        """Asked once the form has no errors."""
        raise NotImplementedError

    def is_valid(self) -> bool:
        if not super().is_valid():
            return False
        self.effects = self.find_effects()
        return is_confirmed(self.effects, self.data)

    @property
    def button(self) -> str:
        """The admin's button that was pressed. The one beside the question takes its name, to lead to the same page."""
        return next((name for name in ("_continue", "_addanother") if name in self.data), "_save")

    @property
    def confirmation(self) -> str:
        return confirmation(self.effects)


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


class RoutesWidget(forms.Textarea):
    template_name = "admin/ratelimits/routes_widget.html"

    def get_context(self, *args: Any) -> dict[str, Any]:
        context = super().get_context(*args)
        # A route can spell only a path whose arguments are whole segments.
        paths = {each.path for each in all_endpoints() if each.has_plain_segments and not each.in_admin}
        context["widget"]["site_paths"] = sorted(paths)
        return context


class CommasField(forms.CharField):
    def prepare_value(self, value: Any) -> str:
        return ", ".join(as_texts(value))

    def to_python(self, value: Any) -> Any:
        return [part.strip() for part in (value or "").split(",") if part.strip()]


class AmountField(forms.IntegerField):
    """Takes 1,000 too. In a number box, browsers drop the comma or read it as a decimal point."""

    def widget_attrs(self, widget: Any) -> dict[str, Any]:
        widget.input_type = "text"
        return {"inputmode": "numeric", "size": 12}

    def to_python(self, value: Any) -> Any:
        try:
            return parse_number(str(value).strip())
        except InvalidValue as error:
            raise forms.ValidationError(str(error)) from error
        except ValueError:  # It is empty, or Django says what is wrong with it.
            return super().to_python(value)


class LimitForm(forms.ModelForm):  # type: ignore[type-arg]
    class Meta:
        field_classes = {"amount": AmountField, "burst": AmountField}
        labels = {"period": _("Per (min, hour, day…)")}
        widgets = {"period": forms.TextInput({"size": 10})}


class LimitFormSet(forms.BaseInlineFormSet):  # type: ignore[type-arg]
    natural_key = ("tier", "period")  # By these a limit is known again after an import has given it a new key.
    limits: Sequence[Limit] = ()  # All that the policy will have, once they are valid.

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.instance.limit_formset = self

    def clean(self) -> None:
        """The admin validates the policy's form first, so the instance has its new values."""
        super().clean()
        if any(self.errors):
            return
        rows = [row for row in self.forms if row.cleaned_data and row not in self.deleted_forms]
        shown = {row.instance.pk for row in self.initial_forms}
        limits = [row.instance for row in rows]
        limits += [each for each in self.instance.saved_limits() if each.pk not in shown]
        general = []
        for limit, fault in self.instance.limit_faults(limits):
            if row := next((row for row in rows if row.instance is limit), None):
                row.add_error("amount", fault.message)
            else:
                general.append(fault.message)
        if general:
            raise forms.ValidationError(general)
        self.limits = limits


class PolicyForm(ConfirmedForm, forms.ModelForm):  # type: ignore[type-arg]
    routes = LinesField(widget=RoutesWidget(LinesField.widget.attrs), **described(Policy, "routes"))
    exclude = LinesField(**described(Policy, "exclude"))
    per = forms.MultipleChoiceField(widget=forms.CheckboxSelectMultiple, **described(Policy, "per"))
    per_values = forms.CharField(
        label=_("And for each value of"),
        required=False,
        widget=forms.TextInput({"class": "vTextField"}),
        help_text=_(
            "Optional. Parts of the request, with commas between them, such as body:email, query:q, header:X-Team, "
            "or url:id for the {id} in a route. A caller can get a fresh budget by sending another value, "
            "so keep a second policy on the same routes that counts by IP address alone."
        ),
    )
    cost = forms.ChoiceField(**described(Policy, "cost"))
    statuses = CommasField(**described(Policy, "statuses"))
    warn_at = CommasField(**described(Policy, "warn_at"))
    ban = CommasField(**described(Policy, "ban"))

    class Meta:
        widgets = {name: forms.Textarea({"rows": 2, "class": "vLargeTextField"}) for name in ("description", "message")}

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        conf, fields = read_settings()[0], dict[str, Any](self.fields)
        parts = _PARTS | {key: capfirst(part_in_words(key)) for key in conf.keys}
        fields["per"].choices = list(parts.items())
        self.initial["per"] = [part for part in as_texts(self.instance.per) if part in parts]
        # What the settings no longer offer stays on show, so that a save reports it and does not drop it.
        self.initial["per_values"] = ", ".join(part for part in as_texts(self.instance.per) if part not in parts)
        costs = dict.fromkeys(filter(None, [*conf.costs, self.instance.cost]))
        fields["cost"].choices = [("", gettext("1 for each request")), *((name, name) for name in costs)]

    def clean(self) -> None:
        super().clean()
        data = self.cleaned_data
        if "per" in data:
            parts = [*data["per"], *data.get("per_values", "").replace(": ", ":").replace(",", " ").split()]
            # Code gives `key=` in the order of the parts, so those that stay keep their order.
            data["per"] = list(dict.fromkeys([part for part in as_texts(self.instance.per) if part in parts] + parts))
        self.instance.new_replaced_by = data.get("replaced_by", ())
        if any(not (row.instance.pk or row["DELETE"].data) for row in self.instance.limit_formset.initial_forms):
            self.add_error(None, gettext("The limits have changed since this page was opened. Open it again."))

    def find_effects(self) -> list[str]:
        policy, formset = self.instance, self.instance.limit_formset
        if not formset.is_valid():
            return []
        saved = ({"name": name} | row.fields for name, row in stored_policies().items() if row.pk == policy.pk)
        fields = policy.file_fields(formset.limits) | {"replaced_by": [each.name for each in policy.new_replaced_by]}
        return change_effects([Difference(Policy, policy.name, next(saved, {}), fields)])

    def add_error(self, field: str | None, error: Any) -> None:
        """The model's ``per`` is two fields here, and a mistake is in the one that is typed."""
        if "per" in getattr(error, "error_dict", ()) and self.cleaned_data.get("per_values"):
            error.error_dict["per_values"] = error.error_dict.pop("per")
        super().add_error(field, error)
