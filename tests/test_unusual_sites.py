"""A site with a UUID user, naive local times and a replica that lags, with its own AdminSite or with none."""

import pytest

from tests import settings as base
from tests.sites import Site

APP = "tests.support.unusual_site"


@pytest.mark.live
@pytest.mark.parametrize("admin", [True, False], ids=["its own AdminSite", "no admin"])
def test_an_operators_day(tmp_path, admin):
    left_out = ["rest_framework.authtoken", *["django.contrib.admin", "django.contrib.messages"] * (not admin)]
    sqlite = {"ENGINE": "django.db.backends.sqlite3"}
    site = Site(
        tmp_path,
        INSTALLED_APPS=[APP, *(app for app in base.INSTALLED_APPS if app not in left_out)],
        AUTH_USER_MODEL="unusual_site.Member",
        AUTHENTICATION_BACKENDS=["ratelimits.lockout.LockoutBackend", "django.contrib.auth.backends.ModelBackend"],
        REST_FRAMEWORK=base.REST_FRAMEWORK
        | {"DEFAULT_AUTHENTICATION_CLASSES": ["rest_framework.authentication.BasicAuthentication"]},
        MIGRATION_MODULES={"unusual_site": "member_migrations"},
        ROOT_URLCONF=f"{APP}.urls",
        USE_TZ=False,
        TIME_ZONE="Asia/Kolkata",
        DATABASES={
            "default": sqlite | {"NAME": "db.sqlite3"},
            "replica": sqlite | {"NAME": "file:replica.sqlite3?mode=ro"},
        },
        DATABASE_ROUTERS=[f"{APP}.routers.Replica"],
        **({} if admin else {"TEMPLATES": []}),
    )
    (tmp_path / "replica.sqlite3").touch()
    (tmp_path / "member_migrations").mkdir()
    (tmp_path / "member_migrations/__init__.py").touch()
    site.manage("makemigrations", "unusual_site")
    pages = site.set_up(f"from {APP}.day import main; main()").split()
    assert bool(pages) == admin
