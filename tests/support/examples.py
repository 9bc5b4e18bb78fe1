"""An example site inside the test process."""

from importlib import import_module

from django.contrib.auth.models import Group, User

from testproject.demo.catalogue import create_users, site_file
from tests.support.commands import import_policies


def install(name, settings):
    site = import_module(f"testproject.{name}.settings")
    for setting in ("DEMO_SITE", "ROOT_URLCONF", "AUTHENTICATION_BACKENDS", "TOKEN_PAUSE"):
        if hasattr(site, setting):
            setattr(settings, setting, getattr(site, setting))
    settings.RATELIMITS = site.RATELIMITS | {"TRUSTED_PROXY_COUNT": 0}
    import_policies(site_file("policies.toml"))
    create_users()


def join(user, group):
    User.objects.get(username=user).groups.add(Group.objects.get(name=group))
