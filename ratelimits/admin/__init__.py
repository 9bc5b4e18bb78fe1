"""The admin pages: thin, over ``operations``."""

from typing import Any

from django.contrib import admin

from ratelimits.admin.console.index import Activity, PageAdmin, Quotas, Usage
from ratelimits.admin.history import ChangeAdmin
from ratelimits.admin.lockout import LockoutRuleAdmin, SignInCounterAdmin
from ratelimits.admin.overrides import OverrideAdmin
from ratelimits.admin.policies import PolicyAdmin
from ratelimits.admin.tiers import TierAdmin
from ratelimits.models import Change, LockoutRule, Override, Policy, SignInCounter, Tier

__all__ = ["register"]

_ADMINS: dict[Any, Any] = {
    Policy: PolicyAdmin,
    Tier: TierAdmin,
    Override: OverrideAdmin,
    Change: ChangeAdmin,
    LockoutRule: LockoutRuleAdmin,
    SignInCounter: SignInCounterAdmin,
    Activity: PageAdmin,
    Quotas: PageAdmin,
    Usage: PageAdmin,
}


def register(site: admin.AdminSite) -> None:
    """Add our pages to a site's own ``AdminSite``. A model that it has registered itself is left alone."""
    for model, model_admin in _ADMINS.items():
        if not site.is_registered(model):
            site.register(model, model_admin)


register(admin.site)
