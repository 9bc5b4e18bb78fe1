"""What the admin's pages share."""

from copy import copy
from typing import TYPE_CHECKING, Any

from django.apps import apps
from django.contrib import messages
from django.contrib.admin.options import IncorrectLookupParameters
from django.contrib.auth import get_user_model
from django.db.models import Q
from django.http import HttpRequest
from django.template.response import TemplateResponse

from ratelimits.lockout.accounts import name_fields
from ratelimits.operations.status import proxy_advice

if not TYPE_CHECKING and apps.is_installed("unfold"):  # Its templates show no Add or Run button to Django's classes.
    from unfold.admin import ModelAdmin, TabularInline
else:
    from django.contrib.admin import ModelAdmin, TabularInline

_MOST_USERS = 2000


class BaseInline(TabularInline):  # type: ignore[type-arg]
    # A heading on each row would only repeat its columns. Older and newer versions of unfold each read one of these.
    hide_title, show_title = True, False


class BaseAdmin(ModelAdmin):  # type: ignore[type-arg]
    list_title: Any = None  # In place of Django's "Select ... to change".
    row_names: Any = None  # Singular and plural, where the list cannot count its rows by the name that the index has.

    class Media:
        css = {"all": ["ratelimits/policies.css"]}
        js = ["ratelimits/forms.js"]

    def prepare_rows(self, rows: list[Any]) -> None:
        """Give the rows on one page of the list what its columns need, without a query for each."""

    def get_changelist_instance(self, request: HttpRequest) -> Any:
        if "%00" in request.GET.urlencode():  # Django would put it in a query, and PostgreSQL's drivers raise.
            raise IncorrectLookupParameters
        changelist = super().get_changelist_instance(request)
        changelist.title = self.list_title or changelist.title
        if self.row_names:
            opts = changelist.opts = copy(self.opts)
            opts.verbose_name, opts.verbose_name_plural = self.row_names
        self.prepare_rows(list(changelist.result_list))
        warn_of_proxies(request)
        return changelist

    def render(self, request: HttpRequest, template: str, context: dict[str, Any]) -> TemplateResponse:
        request.current_app = self.admin_site.name
        context = self.admin_site.each_context(request) | context
        return TemplateResponse(request, f"admin/ratelimits/{template}", context)

    def own_page(self, request: HttpRequest, template: str, title: str, context: dict[str, Any]) -> TemplateResponse:
        """For a template that extends ``admin/ratelimits/page.html``."""
        context |= {"title": title, "opts": self.opts, "media": self.media}
        context |= {"original": title, "has_view_permission": True}  # For the admin's own breadcrumbs.
        return self.render(request, template, context)


def warn_of_proxies(request: HttpRequest) -> None:
    if request.method == "GET" and (advice := proxy_advice(request)):
        messages.warning(request, advice, fail_silently=True)


def opens_for_sign_in_log(request: Any, page: str | None = "usage") -> bool:
    """Look up shows the sign-in log, so that permission opens it too, without the parts about limits."""
    return page == "usage" and bool(request.user.has_perm("ratelimits.view_signinevent"))


def never(self: Any, request: HttpRequest, obj: Any = None) -> bool:
    """A permission that nobody has, not even a superuser."""
    return False


def search_users(term: str) -> list[Any]:
    """The primary keys of users whose name or e-mail address contains the term."""
    matches = Q(pk__in=[])
    for field in name_fields():
        if not field.is_relation:
            matches |= Q(**{f"{field.name}__icontains": term})
    return list(get_user_model()._base_manager.filter(matches).order_by().values_list("pk", flat=True)[:_MOST_USERS])
