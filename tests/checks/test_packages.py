"""What the checks say when another package is not as we expect."""

import subprocess
import sys
from functools import wraps

import pytest
from django.core.checks import run_checks
from django.urls import path
from ninja import NinjaAPI

from ratelimits import ratelimit
from tests.sites import ROOT
from tests.support.urlconfs import urlconf

CHANGED_SITE = """
import django
from django.conf import settings
from django.core.management import call_command
from tests import settings as site

options = {name: getattr(site, name) for name in dir(site) if name.isupper()}
options["INSTALLED_APPS"] += ["drf_spectacular"]
options["AUTHENTICATION_BACKENDS"] = ["ratelimits.lockout.LockoutBackend", "django.contrib.auth.backends.ModelBackend"]
settings.configure(**options)

import ninja.operation, ninja.security
from django.contrib.auth import password_validation

del ninja.operation.Operation._run_checks, password_validation.password_changed
%s
django.setup()
call_command("check")
"""


@pytest.mark.live
@pytest.mark.parametrize(
    ("change", "named"), [("", "password_changed"), ("del ninja.security.HttpBearer", "HttpBearer")]
)
def test_the_site_starts_without_a_name_that_we_need_and_the_check_gives_it(change, named):
    done = subprocess.run([sys.executable, "-c", CHANGED_SITE % change], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "(ratelimits.W050) ninja.operation.Operation._run_checks is missing" in done.stderr
    assert named in done.stderr


def test_an_attribute_of_an_instance_is_missed_too(monkeypatch):
    monkeypatch.setattr("django.utils.log.log_response", lambda *args, **kwargs: None)
    [finding] = [each for each in run_checks(tags=["ratelimits"]) if each.id == "ratelimits.W050"]
    assert "HttpResponse._has_been_logged" in finding.msg


def test_a_decorator_that_ninja_never_calls(settings):
    api = NinjaAPI(urls_namespace="unattached")

    def route(view):
        """A site's own decorator, which gives Ninja a wrapper and returns the bare function."""
        api.get("/report")(wraps(view)(lambda request: view(request)))
        return view

    @ratelimit("named")
    @route
    def report(request):
        return {}

    settings.ROOT_URLCONF = urlconf(path("api/", api.urls))
    [finding] = [each for each in run_checks(tags=["ratelimits"]) if each.id == "ratelimits.E050"]
    assert "named" in finding.msg
    assert "<locals>.report" in finding.msg
