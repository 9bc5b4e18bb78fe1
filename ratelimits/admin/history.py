"""The history of values: for one row, and for all of them."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

from django.apps import apps
from django.contrib import admin, messages
from django.contrib.admin.utils import unquote
from django.contrib.admin.views.main import PAGE_VAR
from django.core.exceptions import PermissionDenied, ValidationError
from django.db.models import Q
from django.forms import model_to_dict
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.template.defaultfilters import linebreaksbr
from django.urls import URLPattern, path, reverse
from django.utils.html import format_html
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from ratelimits.admin.base import BaseAdmin, never, search_users
from ratelimits.admin.merging import NOTHING, OPENED, Page, merge
from ratelimits.admin.tenants import visible_changes
from ratelimits.admin.transfer import preview
from ratelimits.core.errors import InvalidValue
from ratelimits.models import Change
from ratelimits.models.overrides import USER_KEY, shown_subjects, stored_subject
from ratelimits.models.revision import one_change, primary_database
from ratelimits.models.users import by_users
from ratelimits.operations.history import Difference, Values, record_change, record_changes
from ratelimits.operations.policy_effects import change_effects
from ratelimits.operations.undo import plan_undo
from ratelimits.utils.times import time_with_zone

_ROW_KEY = re.compile(r"[0-9]{1,18}")
_USER = re.compile(rf'{USER_KEY}[^\s":]+')
_FIELD = re.compile(r"^\w+(?=: )", re.MULTILINE)


def _with_labels(values: str, kind: str) -> str:
    """The lines of a `Difference`, with the fields' labels in place of their names."""
    fields = apps.get_model("ratelimits", kind)._meta.get_fields()
    labels = {field.name: str(getattr(field, "verbose_name", field.name)) for field in fields}
    return _FIELD.sub(lambda name: labels.get(name[0], name[0]), values)


def _with_users(text: str, shown: Mapping[str, str]) -> str:
    """With the users' names in place of their keys."""
    return _USER.sub(lambda key: shown[key[0]], text)


def _describe(changes: Iterable[Any]) -> None:
    """Give each change ``who`` made it and ``how``, and put its name and values in words. One query."""
    mentioned = [key for change in changes for key in _USER.findall(f"{change.name} {change.values}")]
    shown = shown_subjects([*mentioned, *(change.author for change in changes)])
    for change in changes:
        if not change.author:
            change.who = gettext("Command or code")
        elif shown[change.author] == change.author:
            change.who = gettext("Deleted user %s") % change.user_pk
        else:
            change.who = shown[change.author].removeprefix("user:")
        change.how = (gettext("%s by import") if change.imported else "%s") % change.get_action_display()
        change.name = _with_users(change.name, shown)
        change.values = _with_users(_with_labels(change.values, change.kind), shown)


def _undo_link(change: Change, site: admin.AdminSite) -> str:
    if not change.undo_label:
        return ""
    url = reverse(f"{site.name}:ratelimits_change_undo", args=[change.pk])
    # The classes are django-unfold's, whose page of one row's history does not load our styles.
    return format_html('<a class="text-primary-600 dark:text-primary-500" href="{}">{}</a>', url, change.undo_label)


class HistoryAdmin(BaseAdmin):
    """Records the values before and after each save and deletion, and shows them as the row's history.

    A form carries the values that it was opened with, so that saving it undoes nothing that has changed since.
    """

    def formfield_for_dbfield(self, db_field: Any, request: Any, **kwargs: Any) -> Any:
        field: Any = super().formfield_for_dbfield(db_field, request, **kwargs)
        if db_field.is_relation:  # The cross would seem to clear the field, but deletes the policy or tier.
            field.widget.can_delete_related = False
        if db_field.name in self.autocomplete_fields:  # Django's widget queries for whatever was posted, and raises.
            widget = getattr(field.widget, "widget", field.widget)
            widget.format_value = lambda value: [*filter(_ROW_KEY.fullmatch, type(widget).format_value(widget, value))]
        return field

    def read_values(self, rows: Any) -> dict[Any, Values]:
        """By primary key, what the database holds for the rows of a queryset."""
        return {row.pk: model_to_dict(row, exclude=["id"]) for row in rows}

    def _saved(self, *pks: Any) -> Any:
        return self.model._default_manager.using(primary_database()).filter(pk__in=pks)

    def _values_of(self, obj: Any) -> Values:
        return self.read_values(self._saved(obj.pk)).get(obj.pk, {})

    @contextmanager
    def recording(self, request: HttpRequest, queryset: Any) -> Iterator[None]:
        """Keep in the history whatever the block does to these rows."""
        with one_change():
            rows = list(queryset)
            before = self.read_values(queryset)
            yield
            after = self.read_values(self._saved(*before))
            changes = [(row.pk, Difference.of(row, before[row.pk], after.get(row.pk, {}))) for row in rows]
            record_changes(request.user, changes)

    def changeform_view(
        self, request: HttpRequest, object_id: str | None = None, form_url: str = "", extra_context: Any = None
    ) -> Any:
        if request.method != "POST":
            return super().changeform_view(request, object_id, form_url, extra_context)
        with one_change():
            context = {}
            if object_id is not None and "_saveasnew" not in request.POST:
                context = self._catch_up(request, self.get_object(request, unquote(object_id)))
            if context.get("deleted_meanwhile"):
                object_id, form_url = None, reverse(f"{self.admin_site.name}:ratelimits_{self.opts.model_name}_add")
            return super().changeform_view(request, object_id, form_url, context | (extra_context or {}))

    def _catch_up(self, request: Any, obj: Any) -> dict[str, Any]:
        """Bring what has changed since the form was opened into the POST. Returns what the page must say of it."""
        if not self.has_change_permission(request, obj):
            return {}
        if obj is None and not (OPENED in request.POST and self.has_add_permission(request)):
            return {}

        def forms(data: Any) -> tuple[Any, list[Any]]:
            formsets = [formset(data, instance=obj) for formset, _ in self.get_formsets_with_inlines(request, obj)]
            return self.get_form(request, obj, change=bool(obj))(data, instance=obj), formsets

        if obj is None:
            request.POST = merge(request.POST, *forms(request.POST), NOTHING, NOTHING)[0]
            request.ratelimits_stale = True
            return {"deleted_meanwhile": True}
        now = Page.of(*forms(None), self._shown_values(obj))
        context: dict[str, Any] = {"opened": now.sign(obj)}
        if OPENED in request.POST:
            opened, bound = Page.unsign(request.POST[OPENED], obj), forms(request.POST)
            request.POST, clashes = merge(request.POST, *bound, opened, now)
            lines = "\n".join(Difference.of(obj, opened.values, now.values).lines)
            # A form that holds just what is saved, as after a double click, can undo nothing.
            if (lines or clashes) and not Page.of(*bound).holds_the_same(now):
                request.ratelimits_stale = True
                users = shown_subjects(_USER.findall(lines))
                changes = _with_users(_with_labels(lines, obj._meta.model_name), users).splitlines()
                context |= {"stale": True, "changed_meanwhile": changes, "clashes": clashes}
        return context

    def _shown_values(self, obj: Any) -> Any:
        """The row's values as they come back from a page. The lockout rule has them before it is first saved."""
        values = self._values_of(obj) or model_to_dict(obj, exclude=["id"])
        return json.loads(json.dumps(values, default=str))

    def get_form(self, request: HttpRequest, obj: Any = None, change: bool = False, **kwargs: Any) -> Any:
        form: Any = super().get_form(request, obj, change, **kwargs)
        form.request = request  # The class is made for this request.
        if not hasattr(request, "ratelimits_stale"):
            return form
        # The admin shows it again, with whatever errors it has, and saves nothing.
        return type(form.__name__, (form,), {"is_valid": lambda self: form.is_valid(self) and False})

    def render_change_form(self, request: HttpRequest, context: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        form, obj = context["adminform"].form, context["original"]
        if obj and not form.is_bound and self.has_change_permission(request, obj):
            formsets = [inline.formset for inline in context["inline_admin_formsets"]]
            context["opened"] = Page.of(form, formsets, self._shown_values(obj)).sign(obj)
        return super().render_change_form(request, context, *args, **kwargs)

    def save_model(self, request: HttpRequest, obj: Any, form: Any, change: bool) -> None:
        form.values_before = self._values_of(obj)
        super().save_model(request, obj, form, change)

    def save_related(self, request: HttpRequest, form: Any, formsets: Any, change: bool) -> None:
        super().save_related(request, form, formsets, change)
        record_change(request.user, form.instance, form.values_before, self._values_of(form.instance))

    def delete_model(self, request: HttpRequest, obj: Any) -> None:
        self.delete_queryset(request, self._saved(obj.pk))

    def delete_queryset(self, request: HttpRequest, queryset: Any) -> None:
        with self.recording(request, queryset):
            queryset.delete()

    def history_view(self, request: HttpRequest, object_id: str, extra_context: Any = None) -> HttpResponse:
        row = self.get_object(request, unquote(object_id))
        # A policy that has been restored has a new primary key, but its old uid.
        of_row = Q(object_pk=str(row and row.pk)) | Q(uid=getattr(row, "uid", None))
        changes = visible_changes().filter(of_row, kind=str(self.opts.model_name))
        page = self.get_paginator(request, changes, 100).get_page(request.GET.get(PAGE_VAR))
        _describe(page)
        for change in page:  # What the admin's own template reads of a `LogEntry`.
            change.action_time, change.user = change.made_at, {"get_username": change.who}
            change.get_change_message = linebreaksbr(f"{change.how}\n{change.values}\n")
            change.get_change_message += _undo_link(change, self.admin_site)
        pages = page.paginator.get_elided_page_range(page.number)
        context = {"action_list": page, "page_range": pages, "pagination_required": page.has_other_pages()}
        return super().history_view(request, object_id, context | (extra_context or {}))


class ChangeAdmin(BaseAdmin):
    """Every change, deletions and unlocks too. Nobody can edit it."""

    list_title = _("History")
    row_names = _("change"), _("changes")
    list_display = ["time", "who", "how", "kind", "name", "difference", "undo"]
    list_display_links = None
    list_filter = ["kind", "action"]
    search_fields = ["name", "values"]
    search_help_text = _("Who made the change, or the policy, tier, user or address that it concerns.")
    fields = ["time", "action", "kind", "name", "values"]
    has_add_permission = has_change_permission = has_delete_permission = never

    def get_queryset(self, request: HttpRequest) -> Any:
        return visible_changes()

    def prepare_rows(self, rows: list[Any]) -> None:
        _describe(rows)

    def get_urls(self) -> list[URLPattern]:
        view = self.admin_site.admin_view(self.undo_view)
        return [path("<int:pk>/undo/", view, name="ratelimits_change_undo"), *super().get_urls()]

    def undo_view(self, request: HttpRequest, pk: int) -> HttpResponse:
        change = get_object_or_404(visible_changes(), pk=pk)
        if not (self.has_view_permission(request) and change.undo_label):
            raise PermissionDenied
        try:
            with one_change() if "apply" in request.POST else nullcontext():
                plans = plan_undo(change)
                differences = [each for plan in plans for each in plan.differences]
                context = preview(request, differences, change_effects(differences))
                if context["confirmed"]:
                    for plan in plans:
                        plan.save(request.user)
                    messages.success(request, gettext("The change has been undone."))
                    return redirect(f"{self.admin_site.name}:ratelimits_change_changelist")
            users = shown_subjects(_USER.findall(" ".join(each.name for each in differences)))
            context["differences"] = [each._replace(name=_with_users(each.name, users)) for each in differences]
        except InvalidValue as error:
            context = {"faults": [error]}
        except ValidationError as error:
            context = {"faults": error.messages}
        return self.own_page(request, "undo.html", change.undo_label, context)

    def get_search_results(self, request: HttpRequest, queryset: Any, search_term: str) -> Any:
        found, duplicates = super().get_search_results(request, queryset, search_term)
        if not (term := search_term.strip().removeprefix("user:")):
            return found, duplicates
        wanted = by_users(search_users(term))
        with suppress(InvalidValue):  # A user's overrides, unlocks and resets are kept under the primary key.
            key = str(stored_subject(f"user:{term}"))
            wanted |= Q(name=key) | Q(name__startswith=f"{key}:")
            wanted |= Q(values__contains=f"{key} ") | Q(values__contains=f"{key}:")
        return found | queryset.filter(wanted), duplicates

    @admin.display(description=_("time"), ordering="made_at")
    def time(self, change: Change) -> str:
        return time_with_zone(change.made_at)

    @admin.display(description=_("made by"))
    def who(self, change: Any) -> Any:
        return change.who

    @admin.display(description=_("action"))
    def how(self, change: Any) -> Any:
        return change.how

    @admin.display(description=_("details"))
    def difference(self, change: Change) -> str:
        return linebreaksbr(change.values)

    @admin.display(description=_("undo"))
    def undo(self, change: Change) -> str:
        return _undo_link(change, self.admin_site)
