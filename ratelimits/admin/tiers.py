"""Tiers."""

from typing import Any

from django import forms
from django.contrib import admin
from django.db.models import Count
from django.http import HttpRequest
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from ratelimits.admin.forms import as_texts, described
from ratelimits.admin.history import HistoryAdmin
from ratelimits.models import Tier
from ratelimits.operations.groups import group_names


class TierForm(forms.ModelForm):  # type: ignore[type-arg]
    groups = forms.MultipleChoiceField(widget=forms.CheckboxSelectMultiple, **described(Tier, "groups"))

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        choices = {name: gettext("%s (no such group)") % name for name in as_texts(self.instance.groups)}
        field: Any = self.fields["groups"]
        field.choices = sorted((choices | {name: name for name in group_names()}).items())


class TierAdmin(HistoryAdmin):
    form = TierForm
    fields = ["name", "groups", "priority"]
    list_display = ["name", "members", "priority", "policies"]
    search_fields = ["name"]
    ordering = ["-priority", "name"]

    def get_queryset(self, request: HttpRequest) -> Any:
        return super().get_queryset(request).annotate(policy_count=Count("limits__policy", distinct=True))

    @admin.display(description=_("groups"))
    def members(self, tier: Tier) -> str:
        return ", ".join(as_texts(tier.groups))

    @admin.display(description=_("policies with limits for it"), ordering="policy_count")
    def policies(self, tier: Any) -> Any:
        return tier.policy_count
