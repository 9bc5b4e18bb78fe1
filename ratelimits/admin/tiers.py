"""Tiers."""

from typing import Any

from django import forms
from django.contrib import admin
from django.db.models import Count
from django.http import HttpRequest
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from ratelimits.admin.forms import ConfirmedForm, as_texts, described
from ratelimits.admin.history import HistoryAdmin
from ratelimits.admin.tenants import has_hidden_overrides
from ratelimits.models import Tier
from ratelimits.operations.groups import group_names
from ratelimits.operations.policy_effects import missing_groups


def _label(group: str, existing: set[str]) -> str:
    return group if group in existing else gettext("%s (no such group)") % group


class TierForm(ConfirmedForm, forms.ModelForm):  # type: ignore[type-arg]
    groups = forms.MultipleChoiceField(widget=forms.CheckboxSelectMultiple, **described(Tier, "groups"))

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        field: Any = self.fields["groups"]
        existing = group_names()
        field.choices = [
            (name, _label(name, existing)) for name in sorted({*existing, *as_texts(self.instance.groups)})
        ]

    def find_effects(self) -> list[str]:
        return list(missing_groups({self.instance.name: self.instance.groups}))


class TierAdmin(HistoryAdmin):
    form = TierForm
    list_display = ["name", "members", "priority", "policies"]
    search_fields = ["name"]
    ordering = ["-priority", "name"]

    def get_fields(self, request: HttpRequest, obj: Any = None) -> Any:
        return ["name", "members" if obj and not self.has_change_permission(request, obj) else "groups", "priority"]

    def prepare_rows(self, rows: list[Any]) -> None:
        existing = group_names()
        for tier in rows:
            tier.existing_groups = existing

    def get_queryset(self, request: HttpRequest) -> Any:
        return super().get_queryset(request).annotate(policy_count=Count("limits__policy", distinct=True))

    def get_deleted_objects(self, objs: Any, request: HttpRequest) -> Any:
        deleted, counts, lacking, protected = super().get_deleted_objects(objs, request)
        if has_hidden_overrides(tier__in=objs):
            protected = [gettext("Overrides of other tenants")]
        return deleted, counts, lacking, protected

    @admin.display(description=_("groups"))
    def members(self, tier: Any) -> str:
        existing = tier.existing_groups if hasattr(tier, "existing_groups") else group_names()
        return ", ".join(_label(name, existing) for name in as_texts(tier.groups))

    @admin.display(description=_("policies with limits for it"), ordering="policy_count")
    def policies(self, tier: Any) -> Any:
        return tier.policy_count
