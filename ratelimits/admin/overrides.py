"""Overrides. The table keeps a user's key, and these pages show the name."""

from contextlib import suppress
from copy import copy
from datetime import datetime
from ipaddress import ip_network
from typing import Any

from django import forms
from django.contrib import admin
from django.db.models import BLANK_CHOICE_DASH, Q
from django.http import HttpRequest
from django.utils import timezone
from django.utils.decorators import method_decorator
from django.utils.html import format_html
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _
from django.views.decorators.debug import sensitive_post_parameters

from ratelimits.admin.base import search_users
from ratelimits.admin.forms import ConfirmedForm
from ratelimits.admin.history import HistoryAdmin
from ratelimits.admin.tenants import check_tenant, visible_overrides
from ratelimits.core.addresses import parse_address
from ratelimits.core.errors import InvalidValue
from ratelimits.core.subjects import Subject
from ratelimits.models import Override
from ratelimits.models.overrides import name_subjects, stored_subject, user_subject
from ratelimits.operations.history import Values
from ratelimits.operations.identity import without_secret
from ratelimits.operations.override_effects import override_effects, why_no_effect
from ratelimits.operations.overrides import parse_until, repeated_override
from ratelimits.rules.cache import get_rules
from ratelimits.utils.times import time_with_zone


def _has_expired(moment: datetime | None) -> bool:
    return moment is not None and moment <= timezone.now()


class OverrideForm(ConfirmedForm, forms.ModelForm):  # type: ignore[type-arg]
    request: HttpRequest  # `HistoryAdmin` sets it.
    lasts = forms.ChoiceField(
        label=_("Ends"),
        required=False,
        choices=[
            ("", _("At the time below, or never")),
            ("1h", _("In 1 hour")),
            ("1d", _("In 1 day")),
            ("7d", _("In 1 week")),
        ],
        help_text=_("Counted from when you save. This takes the place of any time below."),
    )

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if "subject" not in self.fields:  # The operator may only view it.
            return
        if self.instance.pk:
            self.initial["subject"] = self.instance.shown_subject
        fields: Any = self.fields
        zone = gettext("The time zone is %s.") % timezone.get_current_timezone_name()
        fields["expires_at"].help_text = f"{zone} {fields['expires_at'].help_text}"
        fields["policy"].empty_label = gettext("All policies")
        # A grant is made on the customer's page, which knows their period.
        offered = [choice for choice in Override.Action.choices if choice[0] != Override.Action.GRANT]
        fields["action"].choices = BLANK_CHOICE_DASH + offered  # django-unfold would preselect a block.
        self.typed = self.data.get("subject", "")
        if self.typed:  # The form may be shown again, and must not hold an API key then.
            data: Any = copy(self.data)
            self.data = data
            try:
                check_tenant(self.typed)
                data["subject"] = without_secret(self.typed)
            except InvalidValue as error:
                data["subject"] = ""
                fields["subject"].error_messages["required"] = str(error)

    def clean_subject(self) -> Any:
        if "subject" not in self.changed_data:
            return self.instance.subject
        text = self.cleaned_data["subject"]
        return text if ":" in text or parse_address(text.partition("/")[0]) else f"user:{text}"

    def clean_expires_at(self) -> Any:
        moment = parse_until(self.cleaned_data.get("lasts", "")) or self.cleaned_data["expires_at"]
        if "expires_at" in self.changed_data and _has_expired(moment):
            raise forms.ValidationError(gettext("This time has passed. To end an override now, delete it."))
        return moment

    def full_clean(self) -> None:
        """A form that is sent twice saves the same row twice."""
        super().full_clean()
        if self.is_bound and not self.errors and not self.instance.pk:
            self.instance = repeated_override(self.instance) or self.instance

    def find_effects(self) -> list[str]:
        """A new reason or end for one that is in force has no effect that was not named when it was added."""
        changed = {*self.changed_data} - {"reason", "lasts", "expires_at"}
        if _has_expired(self.instance.expires_at) or not (changed or _has_expired(self.initial.get("expires_at"))):
            return []
        return override_effects(self.instance, self.typed, request=self.request)


class ExpiryFilter(admin.SimpleListFilter):
    title = _("expiry")
    parameter_name = "expired"

    def lookups(self, request: HttpRequest, model_admin: Any) -> Any:
        return [("no", _("Not expired")), ("yes", _("Expired"))]

    def queryset(self, request: HttpRequest, queryset: Any) -> Any:
        expired = Q(expires_at__lte=timezone.now())
        return queryset.filter(expired if self.value() == "yes" else ~expired) if self.value() else queryset


@method_decorator(sensitive_post_parameters("subject"), name="changeform_view")
class OverrideAdmin(HistoryAdmin):
    form = OverrideForm
    list_display = ["who", "effect", "scope", "reason", "end", "in_force"]
    list_filter = ["action", ExpiryFilter]
    list_select_related = ["policy", "tier"]
    search_fields = ["subject", "reason", "grant_id", "policy__name", "tier__name"]
    search_help_text = _("A user's name or e-mail address, an IP address, a key, a reason, a policy or a tier.")
    change_list_template = "admin/ratelimits/list.html"

    def get_queryset(self, request: HttpRequest) -> Any:
        return visible_overrides()

    def prepare_rows(self, rows: list[Any]) -> None:
        name_subjects(rows)
        rules = get_rules()
        for override in rows:
            override.note = gettext("Expired.") if _has_expired(override.expires_at) else why_no_effect(override, rules)

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return not (obj and obj.is_grant) and super().has_change_permission(request, obj)

    def get_fields(self, request: HttpRequest, obj: Any = None) -> Any:
        if obj and not self.has_change_permission(request, obj):  # There is no form to put the user's name in.
            return ["who", "effect", "scope", "reason", "end", *(["grant_id"] if obj.grant_id else [])]
        return ["subject", "action", "rate", "tier", "policy", "reason", "lasts", "expires_at"]

    def get_search_results(self, request: HttpRequest, queryset: Any, search_term: str) -> Any:
        found, duplicates = super().get_search_results(request, queryset, search_term)
        if not (term := search_term.strip()):
            return found, duplicates
        name = term.removeprefix("user:")
        subjects = [user_subject(pk) for pk in search_users(name)]
        # A fingerprint, another spelling of an address, one user among many, or a key's prefix.
        for exact in (term, f"user:{name}", f"api_key:{term}"):
            with suppress(InvalidValue):
                subjects.append(str(stored_subject(exact)))
        with suppress(ValueError):  # The ranges that hold an address, or a narrower range.
            network = ip_network(Subject.parse(term).value)
            subjects += [f"ip:{network.supernet(bits)}" for bits in range(network.prefixlen + 1)]
        return found | queryset.filter(subject__in=subjects), duplicates

    def read_values(self, rows: Any) -> dict[Any, Values]:
        return {row.pk: row.history_values() for row in rows.select_related("policy", "tier")}

    @admin.display(description=_("caller"), ordering="subject")
    def who(self, override: Override) -> str:
        return override.shown_subject

    @admin.display(description=_("action"), ordering="action")
    def effect(self, override: Override) -> str:
        detail = f"{override.amount:,}" if override.is_grant else override.rate or override.tier
        return f"{override.get_action_display()}: {detail}" if detail else override.get_action_display()

    @admin.display(description=_("policy"), ordering="policy__name")
    def scope(self, override: Override) -> str:
        return str(override.policy or gettext("All policies"))

    @admin.display(description=_("ends at"), ordering="expires_at")
    def end(self, override: Override) -> str:
        return time_with_zone(override.expires_at)

    @admin.display(description=_("in force"))
    def in_force(self, override: Any) -> str:
        if override.note:
            return format_html('{}<div class="quiet">{}</div>', gettext("No"), override.note)
        return gettext("Yes")
