"""Overrides. The table keeps a user's key, and these pages show the name."""

from contextlib import suppress
from copy import copy
from typing import Any

from django import forms
from django.contrib import admin, messages
from django.db.models import Q
from django.http import HttpRequest
from django.utils import timezone
from django.utils.decorators import method_decorator
from django.utils.html import format_html
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _
from django.views.decorators.debug import sensitive_post_parameters

from ratelimits.admin.base import search_users
from ratelimits.admin.history import HistoryAdmin
from ratelimits.core.errors import InvalidValue
from ratelimits.models import Override
from ratelimits.models.overrides import USER_KEY, name_subjects, stored_subject
from ratelimits.operations.history import Values
from ratelimits.operations.identity import without_secret
from ratelimits.operations.overrides import out_of_reach, unknown_key
from ratelimits.rules.cache import get_rules
from ratelimits.utils.tenants import user_key

_KEY_HELP = _("For an API key, write api_key: and then its prefix, its client id or the key. No secret is kept.")


class OverrideForm(forms.ModelForm):  # type: ignore[type-arg]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.instance.pk:
            self.initial["subject"] = self.instance.shown_subject
        self.typed = self.data.get("subject", "")
        if field := self.fields.get("subject"):
            field.help_text = f"{field.help_text} {_KEY_HELP}"
            if self.typed:  # The form may be shown again.
                data: Any = copy(self.data)
                self.data = data
                try:
                    data["subject"] = without_secret(self.typed)
                except InvalidValue as error:
                    data["subject"], field.error_messages["required"] = "", str(error)

    def clean_subject(self) -> Any:
        return self.cleaned_data["subject"] if "subject" in self.changed_data else self.instance.subject

    def clean_expires_at(self) -> Any:
        moment = self.cleaned_data["expires_at"]
        if moment and "expires_at" in self.changed_data and moment <= timezone.now():
            raise forms.ValidationError(gettext("This time has passed. To end an override now, delete it."))
        return moment


class ExpiryFilter(admin.SimpleListFilter):
    title = _("expiry")
    parameter_name = "expired"

    def lookups(self, request: HttpRequest, model_admin: Any) -> Any:
        return [("no", _("In force")), ("yes", _("Expired"))]

    def queryset(self, request: HttpRequest, queryset: Any) -> Any:
        expired = Q(expires_at__lte=timezone.now())
        return queryset.filter(expired if self.value() == "yes" else ~expired) if self.value() else queryset


@method_decorator(sensitive_post_parameters("subject"), name="changeform_view")
class OverrideAdmin(HistoryAdmin):
    form = OverrideForm
    fields = ["subject", "action", "rate", "tier", "policy", "reason", "expires_at"]
    list_display = ["who", "effect", "scope", "reason", "expires_at", "in_force"]
    list_filter = ["action", ExpiryFilter]
    list_select_related = ["policy", "tier"]
    search_fields = ["subject", "reason", "policy__name", "tier__name"]
    search_help_text = _("A user's name or e-mail address, a subject, a reason, a policy or a tier.")
    autocomplete_fields = ["policy"]
    change_list_template = "admin/ratelimits/list.html"

    def prepare_rows(self, rows: list[Any]) -> None:
        name_subjects(rows)
        rules = get_rules()
        for override in rows:
            override.note = out_of_reach(override, rules) if override.policy else ""

    def get_fields(self, request: HttpRequest, obj: Any = None) -> Any:
        # A page that cannot be edited has no form to put the user's name in.
        return self.fields if obj is None or self.has_change_permission(request, obj) else ["who", *self.fields[1:]]

    def get_search_results(self, request: HttpRequest, queryset: Any, search_term: str) -> Any:
        found, duplicates = super().get_search_results(request, queryset, search_term)
        if not (term := search_term.strip()):
            return found, duplicates
        name = term.removeprefix("user:")
        subjects = [USER_KEY + user_key(pk) for pk in search_users(name)]
        # A fingerprint, another spelling of an address, one user among many, or a key's prefix.
        for exact in (term, f"user:{name}", f"api_key:{term}"):
            with suppress(InvalidValue):
                subjects.append(str(stored_subject(exact)))
        return found | queryset.filter(subject__in=subjects), duplicates

    def read_values(self, rows: Any) -> dict[Any, Values]:
        return {row.pk: row.history_values() for row in rows.select_related("policy", "tier")}

    def save_model(self, request: HttpRequest, obj: Any, form: Any, change: bool) -> None:
        rules = get_rules()
        super().save_model(request, obj, form, change)
        for note in filter(None, [out_of_reach(obj, rules), unknown_key(form.typed)]):
            self.message_user(request, note, messages.WARNING)

    @admin.display(description=_("subject"), ordering="subject")
    def who(self, override: Override) -> str:
        return override.shown_subject

    @admin.display(description=_("action"), ordering="action")
    def effect(self, override: Override) -> str:
        detail = override.rate or override.tier
        return f"{override.get_action_display()}: {detail}" if detail else override.get_action_display()

    @admin.display(description=_("policy"), ordering="policy__name")
    def scope(self, override: Any) -> str:
        return format_html('{}<div class="quiet">{}</div>', override.policy or gettext("All policies"), override.note)

    @admin.display(description=_("in force"), boolean=True)
    def in_force(self, override: Override) -> bool:
        return override.expires_at is None or override.expires_at > timezone.now()
