"""Policies and their limits."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from django import forms
from django.contrib import admin, messages
from django.contrib.admin.views.main import ChangeList
from django.contrib.auth import get_permission_codename
from django.http import HttpRequest
from django.utils.html import format_html, format_html_join
from django.utils.text import Truncator
from django.utils.translation import gettext, ngettext
from django.utils.translation import gettext_lazy as _

from ratelimits.admin.console import ConsoleMixin, sparklines
from ratelimits.admin.forms import LimitFormSet, PolicyForm, as_texts
from ratelimits.admin.history import HistoryAdmin
from ratelimits.admin.transfer import TransferMixin
from ratelimits.core.errors import InvalidValue
from ratelimits.core.policies import ANYONE, ENFORCE, OFF, REQUESTS, SHADOW
from ratelimits.core.rates import ROLLING, Rate
from ratelimits.models import Limit, Override, Policy
from ratelimits.models.policies import stored_policies, stored_tiers
from ratelimits.models.revision import one_change
from ratelimits.models.validation import validate
from ratelimits.operations.history import Difference, Values, record_changes
from ratelimits.operations.overrides import delete_overrides
from ratelimits.operations.policy_file.exporting import policy_values
from ratelimits.rules.cache import get_rules
from ratelimits.utils.urlconf import named_policies

if TYPE_CHECKING:
    TabularInline = admin.TabularInline[Any, Any]
else:  # Django's classes take no type arguments at run time.
    TabularInline = admin.TabularInline

_MOST_ROUTES = 4
_CALLER_PICKS = _(
    "The caller picks header, query and body values, and gets a new budget with each. "
    "Keep a second policy on the same routes that is counted per ip alone."
)


def _lines(lines: Iterable[object]) -> str:
    return format_html_join("", "<div>{}</div>", ((line,) for line in lines))


def _caller_picks_key(policy: Policy) -> bool:
    return any(part.startswith(("header:", "query:", "body:")) for part in as_texts(policy.per))


def _in_words(limit: Limit) -> str:
    try:
        rate = Rate.parse(str(limit))
        words = rate.in_words() + (f" ({rate.window})" if rate.period and rate.window != ROLLING else "")
    except InvalidValue:
        words = str(limit)
    return f"{limit.tier}: {words}" if limit.tier else words


class LimitInline(TabularInline):
    model = Limit
    formset = LimitFormSet
    fields = ["amount", "period", "window", "burst", "tier"]
    extra, min_num = 0, 1

    def formfield_for_dbfield(self, db_field: Any, request: HttpRequest, **kwargs: Any) -> Any:
        if db_field.name == "period":
            kwargs["widget"] = forms.TextInput({"size": 10, "placeholder": "min"})
        return super().formfield_for_dbfield(db_field, request, **kwargs)

    def _may(self, request: Any, *actions: str) -> bool:
        """A limit is a part of its policy, and so has the policy's permissions."""
        return any(request.user.has_perm(f"ratelimits.{get_permission_codename(a, Policy._meta)}") for a in actions)

    def has_view_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return self._may(request, "view", "change")

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return self._may(request, "change" if obj else "add")

    has_add_permission = has_delete_permission = has_change_permission


class _PolicyList(ChangeList):
    def get_results(self, request: HttpRequest) -> None:
        super().get_results(request)
        self.result_list = self.result_list.prefetch_related("limits__tier")
        lines = sparklines(self.result_list)
        for policy in self.result_list:
            policy.sparkline = lines.get(policy.pk, "")


class PolicyAdmin(TransferMixin, ConsoleMixin, HistoryAdmin):
    form = PolicyForm
    inlines = [LimitInline]
    actions = ["enforce", "shadow", "turn_off"]
    list_display = ["name", "state", "allows", "counted", "covers", "activity"]
    search_fields = ["name", "description", "routes", "=mode"]
    search_help_text = _("A name, a route, words of a description, or a mode such as shadow.")
    autocomplete_fields = ["replaced_by", "capped_by"]
    readonly_fields = ["notes"]
    change_list_template = "admin/ratelimits/policy_list.html"
    change_form_template = "admin/ratelimits/policy_form.html"

    def get_fieldsets(self, request: HttpRequest, obj: Any = None) -> Any:
        return [
            (None, {"fields": ["name", "description", "mode", *(["notes"] if obj else [])]}),
            (_("Where it applies"), {"fields": ["routes", "exclude"]}),
            (_("Who is counted"), {"fields": ["per", "per_values", "who"]}),
            (_("What counts"), {"fields": ["counts", "count_refused", "cost"]}),
            (_("Other policies"), {"fields": ["replaced_by", "capped_by"]}),
            (_("Refusals"), {"fields": ["code", "message", "show_in_headers", "on_outage"]}),
        ]

    def get_changelist(self, request: HttpRequest, **kwargs: Any) -> type[ChangeList]:
        return _PolicyList

    def read_values(self, rows: Any) -> dict[Any, Values]:
        stored = stored_policies()
        names = rows.values_list("name", flat=True)
        return {stored[name].pk: {"name": name} | policy_values(name, stored[name].fields) for name in names}

    def save_model(self, request: HttpRequest, obj: Any, form: Any, change: bool) -> None:
        super().save_model(request, obj, form, change)
        if _caller_picks_key(obj) and not _caller_picks_key(Policy(per=form.values_before.get("per"))):
            self.message_user(request, _CALLER_PICKS, messages.WARNING)

    def delete_queryset(self, request: HttpRequest, queryset: Any) -> None:
        """Their overrides go with them, and so does their place in others' ``replaced_by``. The history keeps both."""
        with one_change():
            pks = list(queryset.values_list("pk", flat=True))
            before = self.read_values(Policy.objects.filter(replaced_by__in=pks).exclude(pk__in=pks))
            delete_overrides(Override.objects.filter(policy__in=pks), request.user)
            super().delete_queryset(request, queryset)
            after = self.read_values(Policy.objects.filter(pk__in=before))
            changes = [(pk, Difference(Policy, now["name"], before[pk], now)) for pk, now in after.items()]
            record_changes(request.user, changes)

    def get_deleted_objects(self, objs: Any, request: HttpRequest) -> Any:
        deleted, counts, lacking, protected = super().get_deleted_objects(objs, request)
        named, reason = named_policies(), gettext("%(views)s names the policy %(name)s. Change the view first.")
        for name in (policy.name for policy in objs if policy.name in named):
            views = ", ".join(dict.fromkeys(endpoint.path for endpoint in named[name])) or gettext("A view")
            protected = [*protected, reason % {"views": views, "name": name}]
        return deleted, counts, lacking, protected

    @admin.display(description=_("mode"), ordering="mode")
    def state(self, policy: Policy) -> str:
        return format_html('<span class="ratelimits-mode {}">{}</span>', policy.mode, policy.get_mode_display())

    @admin.display(description=_("limits"))
    def allows(self, policy: Policy) -> str:
        return _lines(map(_in_words, sorted(policy.limits.all(), key=lambda limit: limit.tier_id or 0)))

    @admin.display(description=_("counted per"))
    def counted(self, policy: Policy) -> str:
        notes = [policy.get_who_display()] if policy.who != ANYONE else []
        notes += [policy.get_counts_display()] if policy.counts != REQUESTS else []
        parts = " + ".join(as_texts(policy.per)) or gettext("everyone together")
        return format_html('{}<div class="quiet">{}</div>', parts, _lines(notes))

    @admin.display(description=_("covers"))
    def covers(self, policy: Policy) -> str:
        routes = as_texts(policy.routes) or [gettext("Whatever names it")]
        routes += [gettext("except %s") % route for route in as_texts(policy.exclude)]
        if len(routes) > _MOST_ROUTES + 1:
            routes[_MOST_ROUTES:] = [gettext("and %d more") % (len(routes) - _MOST_ROUTES)]
        return format_html('{}<div class="quiet">{}</div>', _lines(routes), Truncator(policy.description).chars(120))

    @admin.display(description=_("activity"))
    def activity(self, policy: Any) -> Any:
        return policy.sparkline

    @admin.display(description=_("Notes"))
    def notes(self, policy: Policy) -> str:
        # The instance may hold a form's rejected values, and these notes are about what is saved.
        saved = Policy.objects.using(policy._state.db).get(pk=policy.pk)
        notes: list[object] = []
        if live := get_rules().policies.get(saved.name):
            late = gettext("It is checked once the caller's identity is known, and sees every override.")
            early = gettext(
                "It is checked early, before authentication, so wrong tokens count and it sees only ip: overrides."
            )
            notes.append(late if live.needs_identity else early)
        if saved.name in named_policies():
            notes.append(gettext("A view names it, so it cannot be renamed or deleted."))
        if _caller_picks_key(saved):
            notes.append(_CALLER_PICKS)
        return _lines(notes)

    @admin.action(description=_("Turn on: enforce the selected policies"), permissions=["change"])
    def enforce(self, request: HttpRequest, queryset: Any) -> None:
        self._set_mode(request, queryset, ENFORCE)

    @admin.action(description=_("Shadow the selected policies: count, but refuse nobody"), permissions=["change"])
    def shadow(self, request: HttpRequest, queryset: Any) -> None:
        self._set_mode(request, queryset, SHADOW)

    @admin.action(description=_("Turn off the selected policies"), permissions=["change"])
    def turn_off(self, request: HttpRequest, queryset: Any) -> None:
        self._set_mode(request, queryset, OFF)

    def _set_mode(self, request: HttpRequest, queryset: Any, mode: str) -> None:
        with one_change():
            stored = stored_policies()
            chosen = {name: stored[name] for name in queryset.exclude(mode=mode).values_list("name", flat=True)}
            fields = {name: row.fields | ({"mode": mode} if name in chosen else {}) for name, row in stored.items()}
            # A broken policy can always be turned off.
            faults = [] if mode == OFF else [f for f in validate(fields, stored_tiers())[1] if f.policy in chosen]
            if faults:
                message = gettext("Nothing was changed. %s") % " ".join(map(str, faults[:5]))
                self.message_user(request, message, messages.ERROR)
                return
            Policy.objects.filter(pk__in=[row.pk for row in chosen.values()]).update(mode=mode)
            record_changes(
                request.user,
                (
                    (row.pk, Difference(Policy, name, {"mode": row.fields["mode"]}, {"mode": mode}))
                    for name, row in chosen.items()
                ),
            )
        message = ngettext("%d policy was changed.", "%d policies were changed.", len(chosen))
        self.message_user(request, message % len(chosen), messages.SUCCESS)
