"""The console's URLs and views, and the permission that each needs."""

from typing import Any

from django.contrib import messages
from django.core.exceptions import PermissionDenied
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.urls import URLPattern, path, reverse
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy
from django.views.decorators.debug import sensitive_post_parameters
from django.views.decorators.http import require_POST, require_safe

from ratelimits.admin.base import BaseAdmin, opens_for_sign_in_log, warn_of_proxies
from ratelimits.admin.console import actions, pages
from ratelimits.core.errors import InvalidValue
from ratelimits.core.subjects import MAX_SUBJECT_LENGTH
from ratelimits.stores.base import StoreError

_PAGES = {
    "activity": (gettext_lazy("Activity"), pages.activity_page),
    "quotas": (gettext_lazy("Usage"), pages.quotas_page),
    "usage": (gettext_lazy("Look up a caller"), pages.usage_page),
    "explain": (gettext_lazy("Explain a request"), pages.explain_page),
    "coverage": (gettext_lazy("Coverage"), pages.coverage_page),
    "docs": (gettext_lazy("Public page"), pages.docs_page),
    "status": (gettext_lazy("Status"), pages.status_page),
}
_POSTED = ("usage", "explain")  # So that a pasted secret gets into no URL, and so into no log.
_ACTIONS = {
    "reset": ("reset_budget", actions.reset_budgets),
    "set_override": ("add_override", actions.add_override),
    "grant": ("add_override", actions.grant_more),
    "remove_override": ("delete_override", actions.remove_override),
    "unlock": ("unlock_signincounter", actions.unlock_account),
}


def _reason(error: InvalidValue | StoreError) -> str:
    return _("The store cannot be reached: %s") % error if isinstance(error, StoreError) else str(error)


class ConsoleMixin(BaseAdmin):
    """For the ModelAdmin of policies. A URL name that starts with ``ratelimits_`` is open to operators."""

    def get_urls(self) -> list[URLPattern]:
        page = self._console_page
        views = [(name, page if name in _POSTED else require_safe(page)) for name in _PAGES]
        views += [(name, require_POST(self._console_action)) for name in _ACTIONS]
        sensitive = sensitive_post_parameters("subject", "q", "caller", "path", "headers", "body")
        own = [
            path(f"{name}/", sensitive(self.admin_site.admin_view(view)), {"name": name}, name=f"ratelimits_{name}")
            for name, view in views
        ]
        return [*own, *super().get_urls()]

    def _console_page(self, request: HttpRequest, name: str) -> HttpResponse:
        only_sign_ins = not self.has_view_permission(request)
        if only_sign_ins and not opens_for_sign_in_log(request, name):
            raise PermissionDenied
        title, fill = _PAGES[name]
        context = pages.form_values(request)
        try:
            if name == "usage" and (subject := pages.subject_to_open(request)):
                return self._to_look_up(subject)
            context |= fill(request)
        except (InvalidValue, StoreError) as error:
            context["error"] = _reason(error)
        if name != "status":  # It has the advice in its table.
            warn_of_proxies(request)
        return self.render(request, f"console/{name}.html", {"title": title, "only_sign_ins": only_sign_ins, **context})

    def _console_action(self, request: Any, name: str) -> HttpResponse:
        permission, act = _ACTIONS[name]
        if not request.user.has_perm(f"ratelimits.{permission}"):
            raise PermissionDenied
        try:
            outcome = act(request)
        except (InvalidValue, StoreError) as error:
            messages.error(request, _reason(error))
        else:
            if isinstance(outcome, actions.OverrideForm):
                title = _("Override for %s") % request.POST.get("subject", "")
                return self.render(request, "console/override.html", {"title": title, "form": outcome})
            messages.success(request, _("Done. %s") % outcome[0])
            for warning in outcome[1:]:
                messages.warning(request, warning)
        return self._to_look_up(request.POST.get("q", "")[:MAX_SUBJECT_LENGTH])

    def _to_look_up(self, subject: str) -> HttpResponse:
        return redirect(reverse("admin:ratelimits_usage", current_app=self.admin_site.name, query={"q": subject}))
