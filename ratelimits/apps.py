import sys
from importlib.util import find_spec
from typing import Any

from django.apps import AppConfig, apps
from django.core.checks import Error, register
from django.db.models.signals import m2m_changed, post_delete, post_migrate, post_save, pre_save
from django.utils.translation import gettext_lazy as _


class RateLimitsConfig(AppConfig):
    name = "ratelimits"
    verbose_name = _("Rate limits")
    default_auto_field = "django.db.models.BigAutoField"

    def ready(self) -> None:
        if not apps.is_installed("django.contrib.auth"):  # The rest cannot even be imported then.
            register(_needs_auth, "ratelimits")
            return
        from ratelimits import checks  # noqa: F401
        from ratelimits.contrib import test_runners
        from ratelimits.lockout import wiring
        from ratelimits.models import Limit, Override, Policy, Tier
        from ratelimits.models.revision import note_changed_row, revised
        from ratelimits.operations import groups, moving, unlocking
        from ratelimits.operations.defaults import create_defaults
        from ratelimits.signals import account_unlocked

        for model in (Policy, Limit, Tier, Override):
            post_save.connect(note_changed_row, model)
            post_delete.connect(note_changed_row, model)
        m2m_changed.connect(note_changed_row, Policy.replaced_by.through)
        post_migrate.connect(create_defaults, self)
        post_migrate.connect(moving.after_migrate, self)
        revised.connect(moving.after_change)
        for group in filter(groups.is_group, apps.get_models()):
            pre_save.connect(groups.note_group_name, group)
            post_save.connect(groups.follow_group_name, group)
        account_unlocked.connect(unlocking.record_other_unlock)
        wiring.connect()
        test_runners.install()
        _adapt_other_packages()


def _adapt_other_packages() -> None:
    from ratelimits.checks.packages import adapting

    # It cannot wait until Ninja is seen to be in use: an operation keeps the methods that it finds when it is made.
    with adapting("django-ninja"):
        if find_spec("ninja") and find_spec("ninja.operation"):  # The build tool has a package called ninja too.
            from ratelimits.contrib import ninja

            ninja.install()
    with adapting("djangorestframework-api-key"):
        if apps.is_installed("rest_framework_api_key"):
            from ratelimits.contrib import api_key

            api_key.install()
    with adapting("drf-spectacular"):
        if apps.is_installed("drf_spectacular"):
            from ratelimits.contrib import spectacular

            spectacular.install()
    with adapting("uvicorn"):
        if "uvicorn" in sys.modules:
            from ratelimits.contrib import uvicorn

            uvicorn.install()


def _needs_auth(**kwargs: Any) -> list[Error]:
    hint = "Add 'django.contrib.auth' and 'django.contrib.contenttypes' to INSTALLED_APPS."
    return [Error("ratelimits needs django.contrib.auth.", hint, id="ratelimits.E003")]
