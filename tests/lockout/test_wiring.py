"""Listing the backend, on a site that starts without it."""

import inspect

from django.contrib.auth import authenticate, password_validation
from django.contrib.auth.forms import PasswordChangeForm
from django.contrib.auth.models import UserManager

from tests.support.lockout import LOCKOUT, MODEL


def test_a_test_without_a_database_can_still_authenticate(settings):
    settings.AUTHENTICATION_BACKENDS = [LOCKOUT, "tests.support.lockout_site.RowlessBackend"]
    assert authenticate(username="someone", password="right").username == "someone"


def test_nothing_of_django_is_patched_unless_the_backend_is_listed(settings, django_user_model):
    def patched():
        methods = [UserManager.with_perm, PasswordChangeForm.clean_old_password, password_validation.password_changed]
        files = [each.__code__.co_filename for method in methods for each in unwrapped(method)]
        return hasattr(django_user_model, "backend"), any("ratelimits/lockout" in each for each in files)

    def unwrapped(method):
        cells = [cell.cell_contents for cell in method.__closure__ or ()]
        return [method, *filter(inspect.isfunction, cells)]

    assert patched() == (False, False)
    settings.AUTHENTICATION_BACKENDS = [LOCKOUT, MODEL]
    assert patched() == (True, True)
    settings.AUTHENTICATION_BACKENDS = [MODEL]
    assert patched() == (False, False)
