"""An example site inside the test process."""

from importlib import import_module

from django.contrib.auth.models import Group, User

from ratelimits.testing import load_policies
from testproject.demo.catalogue import create_users
from tests.sites import ROOT


def install(name, settings):
    site = import_module(f"testproject.{name}.settings")
    for setting in ("DEMO_SITE", "ROOT_URLCONF", "AUTHENTICATION_BACKENDS", "TOKEN_PAUSE"):
        if hasattr(site, setting):
            setattr(settings, setting, getattr(site, setting))
    settings.RATELIMITS = site.RATELIMITS | {"TRUSTED_PROXY_COUNT": 0}
    load_policies(ROOT / "testproject" / name / "policies.toml").enable()  # The test's rollback undoes it.
    create_users()


def join(user, group):
    User.objects.get(username=user).groups.add(Group.objects.get(name=group))
