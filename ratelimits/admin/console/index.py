"""The console's pages on the admin's index. It lists only models, so a proxy model stands for each page."""

from django.apps.registry import Apps
from django.http import HttpRequest
from django.urls import URLPattern, path
from django.utils.translation import gettext_lazy as _

from ratelimits.admin.base import BaseAdmin, never, opens_for_sign_in_log
from ratelimits.models import Policy

_APPS = Apps()  # Outside the site's registry, a model needs no migration and gets no permissions.


class Activity(Policy):
    class Meta:
        apps, proxy, verbose_name_plural = _APPS, True, _("Activity")


class Quotas(Policy):
    class Meta:
        apps, proxy, verbose_name_plural = _APPS, True, _("Usage")


class Usage(Policy):
    class Meta:
        apps, proxy, verbose_name_plural = _APPS, True, _("Look up a caller")


class PageAdmin(BaseAdmin):
    """Serves the console's page of the model's name as its list, if the site has the console."""

    has_add_permission = has_change_permission = has_delete_permission = never

    def get_urls(self) -> list[URLPattern]:
        name, site = f"ratelimits_{self.opts.model_name}", self.admin_site
        console = site.get_model_admin(Policy).urls if site.is_registered(Policy) else []
        # Taking the page's name too sends its tab here, so that the sidebar marks the right entry.
        return [
            path("", page.callback, page.default_args, name=alias)
            for page in console
            if page.name == name
            for alias in (name, f"{name}_changelist")
        ]

    def has_view_permission(self, request: HttpRequest, obj: object = None) -> bool:
        site = self.admin_site
        if not site.is_registered(Policy):
            return False
        sees_policies = site.get_model_admin(Policy).has_view_permission(request)
        return sees_policies or opens_for_sign_in_log(request, self.opts.model_name)
