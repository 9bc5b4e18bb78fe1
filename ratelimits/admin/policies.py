"""Policies and their limits."""

from collections.abc import Iterable
from typing import Any

from django.contrib import admin, messages
from django.db.models import prefetch_related_objects
from django.forms import model_to_dict
from django.http import HttpRequest, HttpResponse
from django.utils.html import format_html, format_html_join
from django.utils.text import Truncator, get_text_list
from django.utils.translation import gettext, ngettext
from django.utils.translation import gettext_lazy as _

from ratelimits.admin.base import BaseInline
from ratelimits.admin.console.charts import sparklines
from ratelimits.admin.console.views import ConsoleMixin
from ratelimits.admin.forms import LimitForm, LimitFormSet, PolicyForm, as_texts, confirmation, is_confirmed
from ratelimits.admin.history import HistoryAdmin
from ratelimits.admin.summary import summary
from ratelimits.admin.tenants import has_hidden_overrides
from ratelimits.admin.transfer import TransferMixin
from ratelimits.core.errors import InvalidValue
from ratelimits.core.policies import ANYONE, ENFORCE, OFF, REQUESTS, SHADOW
from ratelimits.core.rates import ROLLING, UNLIMITED, Rate
from ratelimits.models import Limit, Override, Policy
from ratelimits.models.policies import stored_policies, validate_stored
from ratelimits.operations.coverage import part_in_words
from ratelimits.operations.history import Difference, Values
from ratelimits.operations.overrides import delete_overrides
from ratelimits.operations.policy_effects import change_effects
from ratelimits.operations.policy_file import policy_values
from ratelimits.operations.simulation import policies_covering
from ratelimits.rules.cache import get_rules
from ratelimits.utils.urlconf import named_policies

_MOST_ROUTES = 4
_SHOWS = {"excluded_lines": "exclude", "counted_for": "per"}  # The field that each read-only line stands for.
_NO_ROUTES = _("Only where the site's code uses it by name")


def _lines(lines: Iterable[object]) -> str:
    return format_html_join("", "<div>{}</div>", ((line,) for line in lines))


def _in_words(limit: Limit) -> str:
    try:
        rate = Rate.parse(str(limit))
        window = limit.get_window_display().lower()
        words = rate.in_words() + (f" ({window})" if rate.period and rate.window != ROLLING else "")
    except InvalidValue:
        words = gettext("unlimited") if str(limit) == UNLIMITED else str(limit)
    return f"{limit.tier}: {words}" if limit.tier else words


class LimitInline(BaseInline):
    model = Limit
    form = LimitForm
    formset = LimitFormSet
    fields = ["amount", "period", "window", "burst", "tier"]
    extra, min_num = 0, 1

    def formfield_for_dbfield(self, db_field: Any, request: HttpRequest, **kwargs: Any) -> Any:
        field: Any = super().formfield_for_dbfield(db_field, request, **kwargs)
        if db_field.name == "tier":  # The cross would seem to remove the row, but deletes the tier.
            field.widget.can_change_related = field.widget.can_delete_related = field.widget.can_view_related = False
        return field

    def has_view_permission(self, request: Any, obj: Any = None) -> bool:
        """A limit is a part of its policy, and so has the policy's permissions."""
        return any(map(request.user.has_perm, ("ratelimits.view_policy", "ratelimits.change_policy")))

    def has_change_permission(self, request: Any, obj: Any = None) -> bool:
        return bool(request.user.has_perm("ratelimits.change_policy" if obj else "ratelimits.add_policy"))

    has_add_permission = has_delete_permission = has_change_permission


class PolicyAdmin(TransferMixin, ConsoleMixin, HistoryAdmin):
    form = PolicyForm
    inlines = [LimitInline]
    actions = ["enforce", "shadow", "turn_off"]
    list_display = ["name", "state", "allows", "counted", "covers", "activity"]
    search_fields = ["name", "description", "routes", "=mode"]
    search_help_text = _("A name, a route, a covered path, words of a description, or a mode such as shadow.")
    autocomplete_fields = ["replaced_by", "capped_by"]
    readonly_fields = ["what_it_does", "notes"]
    change_list_template = "admin/ratelimits/policy_list.html"
    change_form_template = "admin/ratelimits/policy_form.html"

    def get_fieldsets(self, request: HttpRequest, obj: Any = None) -> Any:
        routes = "routes"
        exclude = "exclude"
        per = ["per", "per_values"]
        if obj and not self.has_change_permission(request, obj):  # The admin would show these as JSON.
            routes = "route_lines"
            exclude = "excluded_lines"
            per = ["counted_for"]
        return [
            (None, {"fields": ["name", "mode"]}),
            (None, {"fields": [routes, *(self.readonly_fields if obj else [])]}),
            (_("Description"), {"fields": ["description"]}),
            (_("Routes to leave out"), {"fields": [exclude]}),
            (_("Who is counted"), {"fields": ["who", *per]}),
            (_("What counts"), {"fields": ["counts", "statuses", "count_refused", "cost", "durable", "warn_at"]}),
            (_("Other policies"), {"fields": ["replaced_by", "capped_by"]}),
            (_("When it refuses a request"), {"fields": ["ban", "code", "message", "show_in_headers", "on_outage"]}),
        ]

    def render_change_form(self, request: HttpRequest, context: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        """Fold each titled section that is not in use. The admin itself unfolds one that has an error."""
        form = context["adminform"].form
        defaults = model_to_dict(Policy())
        values = model_to_dict(form.instance)  # After a POST, it holds what was typed, except for `replaced_by`.
        values["replaced_by"] = form.data.get("replaced_by", values["replaced_by"])
        values["warn_at"] = values["warn_at"] or None
        in_use = {name for name in values if values[name] != defaults[name]}
        for title, options in context["adminform"].fieldsets:
            if title and in_use.isdisjoint(_SHOWS.get(name, name) for name in options["fields"]):
                options["classes"] = ["collapse"]
        return super().render_change_form(request, context, *args, **kwargs)

    def prepare_rows(self, rows: list[Any]) -> None:
        prefetch_related_objects(rows, "limits__tier")
        lines = sparklines(rows, with_notes=True)
        named = named_policies()
        for policy in rows:
            policy.sparkline = lines.get(policy.pk, "")
            policy.named_paths = dict.fromkeys(endpoint.path for endpoint in named.get(policy.name, ()))

    def get_search_results(self, request: HttpRequest, queryset: Any, search_term: str) -> Any:
        found, duplicates = super().get_search_results(request, queryset, search_term)
        return found | queryset.filter(name__in=policies_covering(search_term.strip())), duplicates

    def read_values(self, rows: Any) -> dict[Any, Values]:
        stored = stored_policies()
        names = rows.values_list("name", flat=True)
        return {stored[name].pk: {"name": name} | policy_values(name, stored[name].fields) for name in names}

    def delete_queryset(self, request: HttpRequest, queryset: Any) -> None:
        """Their overrides go with them, and so does their place in others' ``replaced_by``. The history keeps both."""
        pks = list(queryset.values_list("pk", flat=True))
        with self.recording(request, Policy.objects.filter(replaced_by__in=pks).exclude(pk__in=pks).distinct()):
            delete_overrides(Override.objects.filter(policy__in=pks), request.user)
            super().delete_queryset(request, queryset)

    def get_deleted_objects(self, objs: Any, request: HttpRequest) -> Any:
        deleted, counts, lacking, protected = super().get_deleted_objects(objs, request)
        if has_hidden_overrides(policy__in=objs):  # The summary still counts them.
            deleted = [policy.name for policy in objs]
        named = named_policies()
        reason = gettext("%(views)s names the policy %(name)s in the site's code. Change that first.")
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
        for words, values in (gettext("Only status %s"), policy.statuses), (gettext("Bans for %s"), policy.ban):
            notes += [words % ", ".join(as_texts(values))] if values else []
        return format_html('{}<div class="quiet">{}</div>', self.counted_for(policy), _lines(notes))

    @admin.display(description=_("counted per"))
    def counted_for(self, policy: Policy) -> str:
        parts = [part_in_words(part) for part in as_texts(policy.per)] or [gettext("everyone together")]
        return str(get_text_list([*parts], gettext("and")))

    @admin.display(description=_("routes"))
    def route_lines(self, policy: Policy) -> str:
        return _lines(as_texts(policy.routes) or [_NO_ROUTES])

    @admin.display(description=_("except these routes"))
    def excluded_lines(self, policy: Policy) -> str:
        return _lines(as_texts(policy.exclude) or [self.get_empty_value_display()])

    @admin.display(description=_("covers"))
    def covers(self, policy: Any) -> str:
        routes = [*dict.fromkeys([*as_texts(policy.routes), *policy.named_paths])] or [str(_NO_ROUTES)]
        routes += [gettext("except %s") % route for route in as_texts(policy.exclude)]
        if len(routes) > _MOST_ROUTES + 1:
            routes[_MOST_ROUTES:] = [gettext("and %d more") % (len(routes) - _MOST_ROUTES)]
        return format_html('{}<div class="quiet">{}</div>', _lines(routes), Truncator(policy.description).chars(120))

    @admin.display(description=_("activity"))
    def activity(self, policy: Any) -> Any:
        return policy.sparkline

    @admin.display(description=_("what it does now"))
    def what_it_does(self, policy: Policy) -> str:
        return summary(policy.pk)

    @admin.display(description=_("Notes"))
    def notes(self, policy: Policy) -> str:
        # The instance may hold a form's rejected values, and these notes are about what is saved.
        saved = Policy.objects.get(pk=policy.pk)
        notes: list[object] = []
        if live := get_rules().policies.get(saved.name):
            after = gettext("It is checked after authentication, so overrides for users and keys apply too.")
            before = gettext(
                "It is checked before authentication, so requests with a wrong password or key count, "
                "and only overrides for an address apply."
            )
            notes.append(after if live.needs_identity else before)
        if saved.name in named_policies():
            notes.append(gettext("A view names it in the site's code, so it cannot be renamed or deleted."))
        return _lines(notes)

    @admin.action(
        description=_("Enforce the selected policies: refuse requests over the limit"), permissions=["change"]
    )
    def enforce(self, request: HttpRequest, queryset: Any) -> HttpResponse | None:
        return self._set_mode(request, queryset, ENFORCE)

    @admin.action(description=_("Shadow the selected policies: count, but refuse nobody"), permissions=["change"])
    def shadow(self, request: HttpRequest, queryset: Any) -> HttpResponse | None:
        return self._set_mode(request, queryset, SHADOW)

    @admin.action(description=_("Turn off the selected policies"), permissions=["change"])
    def turn_off(self, request: HttpRequest, queryset: Any) -> HttpResponse | None:
        return self._set_mode(request, queryset, OFF)

    def _set_mode(self, request: HttpRequest, queryset: Any, mode: str) -> HttpResponse | None:
        chosen = queryset.exclude(mode=mode)
        with self.recording(request, chosen):
            names = {policy.name for policy in chosen}
            faults = [fault for fault in validate_stored()[1] if fault.policy in names and fault.field != "mode"]
            if faults and mode != OFF:  # A broken policy can always be turned off.
                message = gettext("Nothing was changed. %s") % " ".join(map(str, faults[:5]))
                self.message_user(request, message, messages.ERROR)
                return None
            before = self.read_values(chosen).values()
            effects = change_effects([Difference(Policy, row["name"], row, {**row, "mode": mode}) for row in before])
            if not is_confirmed(effects, request.POST):
                context = {"effects": effects, "confirmation": confirmation(effects), "posted": request.POST.lists()}
                return self.own_page(request, "confirm_action.html", gettext("Are you sure?"), context)
            count = chosen.update(mode=mode)
        message = ngettext("%d policy was changed.", "%d policies were changed.", count)
        self.message_user(request, message % count, messages.SUCCESS)
        return None
