"""The console's URLs, and the permission that each needs."""

from collections.abc import Callable
from typing import Any

from django.contrib.admin import AdminSite
from django.core.exceptions import PermissionDenied
from django.http import HttpRequest, HttpResponse
from django.template.response import TemplateResponse
from django.urls import URLPattern, path
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy
from django.views.decorators.http import require_POST, require_safe

from ratelimits.admin.console import actions, pages
from ratelimits.core.errors import InvalidValue
from ratelimits.core.routes import METHODS
from ratelimits.stores.base import StoreError

_PAGES = {
    "activity": (gettext_lazy("Activity"), pages.activity_page),
    "usage": (gettext_lazy("Look up a caller"), pages.usage_page),
    "explain": (gettext_lazy("Explain a request"), pages.explain_page),
    "coverage": (gettext_lazy("Coverage"), pages.coverage_page),
    "docs": (gettext_lazy("Public page"), pages.docs_page),
    "status": (gettext_lazy("Status"), pages.status_page),
}
_ACTIONS = {
    "reset": ("reset_budget", actions.reset_budgets),
    "set_override": ("add_override", actions.add_override),
    "remove_override": ("delete_override", actions.remove_override),
    "unlock": ("unlock_signincounter", actions.unlock_account),
}


class ConsoleMixin:
    """For the ModelAdmin of policies. A URL name that starts with ``ratelimits_`` lets a superuser through."""

    admin_site: AdminSite
    has_view_permission: Callable[..., bool]

    def get_urls(self) -> list[URLPattern]:
        views = [(name, require_safe(self._console_page)) for name in _PAGES]
        views += [(name, require_POST(self._console_action)) for name in _ACTIONS]
        own = [
            path(f"{name}/", self.admin_site.admin_view(view), {"name": name}, name=f"ratelimits_{name}")
            for name, view in views
        ]
        return [*own, *super().get_urls()]  # type: ignore[misc]

    def _console_page(self, request: HttpRequest, name: str) -> HttpResponse:
        if not self.has_view_permission(request):
            raise PermissionDenied
        request.current_app = self.admin_site.name
        title, fill = _PAGES[name]
        context: dict[str, Any] = {**self.admin_site.each_context(request), "title": title}
        context["methods"] = METHODS
        try:
            context |= fill(request)
        except InvalidValue as error:
            context["error"] = str(error)
        except StoreError as error:
            context["error"] = _("The store cannot be reached: %s") % error
        return TemplateResponse(request, f"admin/ratelimits/console/{name}.html", context)

    def _console_action(self, request: Any, name: str) -> HttpResponse:
        permission, act = _ACTIONS[name]
        if not request.user.has_perm(f"ratelimits.{permission}"):
            raise PermissionDenied
        return actions.perform(act, request, self.admin_site.name)
