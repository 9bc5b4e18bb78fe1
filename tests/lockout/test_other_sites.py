"""Sites whose apps and models differ from those of the tests, so each runs in a process of its own."""

from textwrap import dedent

import pytest

from tests import settings as base
from tests.sites import Site
from tests.support.lockout import LOCKOUT, MODEL

pytestmark = pytest.mark.live


@pytest.mark.quick
def test_allauth(tmp_path):
    site = Site(
        tmp_path,
        INSTALLED_APPS=[*base.INSTALLED_APPS, "allauth", "allauth.account"],
        MIDDLEWARE=[*base.MIDDLEWARE, "allauth.account.middleware.AccountMiddleware"],
        AUTHENTICATION_BACKENDS=[LOCKOUT, MODEL, "allauth.account.auth_backends.AuthenticationBackend"],
        ROOT_URLCONF="tests.support.allauth_urls",
        ACCOUNT_LOGIN_METHODS={"username", "email"},
        ACCOUNT_EMAIL_VERIFICATION="none",
        ACCOUNT_RATE_LIMITS={"login_failed": None},
    )
    story = """
        from allauth.account.models import EmailAddress
        from django.contrib.auth import authenticate
        from django.contrib.auth.models import User
        from django.core.management import call_command
        from django.test import Client
        from ratelimits.lockout import lock_status, unlock

        call_command("migrate", verbosity=0)
        alice = User.objects.create_user("alice", "alice@example.com", "right")
        EmailAddress.objects.create(user=alice, email="second@example.com", verified=True)
        client = Client()

        def sign_in(name, password, client=client):
            return client.post("/accounts/login/", {"login": name, "password": password}).status_code

        names = ["alice", "ALICE", "Alice@example.com", "Second@example.com", "alice"]
        print(*[sign_in(name, "wrong") for name in names], sign_in("second@example.com", "right"))
        unlock(alice)
        print(sign_in("alice", "wrong"), sign_in("second@example.com", "right"), lock_status(alice).failures)
        print(client.session["_auth_user_backend"].split(".")[0])

        User.objects.create_user("second@example.com")  # allauth tries Alice's password first all the same.
        authenticate(username="second@example.com", password="wrong")
        print(lock_status(alice).failures)
        fields = {"username": "bob", "password1": "a fine password", "password2": "a fine password"}
        print(Client().post("/accounts/signup/", fields).status_code)
    """
    assert site.python(dedent(story)).splitlines() == ["200 200 200 200 423 423", "200 302 0", "allauth", "1", "302"]


@pytest.fixture(scope="module")
def allauth_site(tmp_path_factory):
    """With allauth's own limits, and a cache that each process has to itself."""
    site = Site(
        tmp_path_factory.mktemp("allauth"),
        INSTALLED_APPS=[*base.INSTALLED_APPS, "allauth", "allauth.account", "allauth.mfa"],
        MIDDLEWARE=[*base.MIDDLEWARE, "allauth.account.middleware.AccountMiddleware"],
        AUTHENTICATION_BACKENDS=[LOCKOUT, "allauth.account.auth_backends.AuthenticationBackend"],
        ROOT_URLCONF="tests.support.allauth_urls",
        ACCOUNT_LOGIN_METHODS={"username", "email"},
        ACCOUNT_EMAIL_VERIFICATION="none",
    )
    return site.migrate()


ALLAUTH_USER = """
import subprocess, sys
from allauth.account.models import EmailAddress
from django.contrib.auth.models import User
from django.test import Client
from ratelimits.lockout import unlock
from ratelimits.models import SignInCounter

User.objects.all().delete()
user = User.objects.create_user("Alice", "alice@example.com", "right")
EmailAddress.objects.create(user=user, email="second@example.com", verified=True)

def sign_in(name, password, client=None):
    response = (client or Client()).post("/accounts/login/", {"login": name, "password": password})
    return "allauth" if "Too many failed" in response.text else response.status_code

def in_the_admin():
    (client := Client()).force_login(User.objects.create_superuser("root"))
    chosen = [*SignInCounter.objects.values_list("pk", flat=True)]
    client.post("/admin/ratelimits/signincounter/", {"action": "unlock", "_selected_action": chosen})

def by_the_command():
    subprocess.run([sys.executable, "-m", "django", "ratelimits", "unlock", "Alice"], capture_output=True, check=True)

def by_a_new_password():
    user.set_password("right")
    user.save()
"""


@pytest.mark.parametrize("way", ["unlock(user)", "in_the_admin()", "by_the_command()", "by_a_new_password()"])
def test_an_unlock_clears_allauths_counts_for_each_login_and_the_address_once(allauth_site, way):
    story = f"""
        for name in ["alice", "Second@example.com"] * 5:
            sign_in(name, "wrong")
        print(sign_in("alice", "right"), sign_in("nobody", "wrong"))
        {way}
        print(sign_in("second@example.com", "right"), sign_in("ALICE", "right"))
        print(*[sign_in("alice", "wrong") for _ in range(6)][-2:])
    """
    lines = allauth_site.python(ALLAUTH_USER + dedent(story)).splitlines()
    assert lines == ["allauth allauth", "302 302", "423 allauth"]


def test_a_new_password_alone_keeps_allauths_counts_of_the_address_and_of_codes(allauth_site):
    story = """
        from allauth.mfa.recovery_codes.internal.auth import RecoveryCodes
        from allauth.mfa.totp.internal.auth import TOTP, generate_totp_secret

        TOTP.activate(user, generate_totp_secret())
        right = RecoveryCodes.activate(user).get_unused_codes()[0]

        def enter(*codes):
            sign_in("alice", "right", client := Client())
            return [client.post("/accounts/2fa/authenticate/", {"code": code}).status_code for code in codes][-1]

        enter(*["wrong"] * 5)
        by_a_new_password()
        print(enter(right), *[sign_in(f"name{n}", "wrong") for n in range(5)][-1:])
        by_a_new_password()
        print(sign_in("alice", "right"))
        unlock(user)
        print(enter(right))
    """
    assert allauth_site.python(ALLAUTH_USER + dedent(story)).split() == ["200", "allauth", "allauth", "302"]


def test_uuid_keys_local_time_a_replica_and_no_admin(tmp_path):
    databases = {
        alias: {"ENGINE": "django.db.backends.sqlite3", "NAME": str(tmp_path / alias), "ATOMIC_REQUESTS": True}
        for alias in ("default", "replica", "members")
    }
    (tmp_path / "urls.py").write_text(
        dedent("""
            from django.urls import path
            from rest_framework.views import APIView
            from rest_framework.response import Response

            class View(APIView):
                def get(self, request):
                    return Response()

            urlpatterns = [path("basic/", View.as_view())]
        """)
    )
    site = Site(
        tmp_path,
        INSTALLED_APPS=["django.contrib.auth", "django.contrib.contenttypes", "tests.support.members", "ratelimits"],
        MIDDLEWARE=["ratelimits.middleware.RateLimitMiddleware"],
        REST_FRAMEWORK={"DEFAULT_AUTHENTICATION_CLASSES": ["rest_framework.authentication.BasicAuthentication"]},
        AUTHENTICATION_BACKENDS=[LOCKOUT, MODEL],
        AUTH_USER_MODEL="members.Member",
        DATABASES=databases,
        DATABASE_ROUTERS=["tests.support.members.models.Router"],
        ROOT_URLCONF="urls",
        USE_TZ=False,
        TIME_ZONE="Pacific/Auckland",
    )
    story = """
        import time
        from django.core.management import call_command
        from django.db import connections
        from django.test import Client
        from ratelimits.lockout import lock_status
        from ratelimits.models import LockoutRule
        from tests.support.lockout import basic_header
        from tests.support.members.models import Member

        call_command("migrate", verbosity=0)
        with connections["members"].schema_editor() as editor:
            editor.create_model(Member)
        LockoutRule(max_failed_attempts=3).save()
        member = Member(address="alice@example.com")
        member.set_password("right")
        member.save()

        def sign_in(password, name="alice@example.com"):
            return Client().get("/basic/", headers=basic_header(name, password)).status_code

        print(sign_in("wrong"), sign_in("wrong"), sign_in("wrong"), sign_in("right"))
        print(round((lock_status(member).locked_until.timestamp() - time.time()) / 300))
        call_command("ratelimits", "prune")
        call_command("ratelimits", "unlock", "alice@example.com")
        print(sign_in("right"))
    """
    assert site.python(dedent(story)).splitlines() == [
        "401 401 423 423",
        "3",
        "Deleted 0 sign-in counters.",
        "Unlocked 'alice@example.com'.",
        "200",
    ]


def test_users_with_a_number_for_a_name_and_no_password_field(tmp_path):
    (tmp_path / "staff").mkdir()
    (tmp_path / "staff/models.py").write_text(
        dedent("""
            from django.contrib.auth.base_user import AbstractBaseUser
            from django.db import models

            class Employee(AbstractBaseUser):
                USERNAME_FIELD = "number"
                number = models.IntegerField(primary_key=True, db_column="NR")
                email = models.EmailField(db_column="MAIL")
                password = None

            class Directory:
                def authenticate(self, request, username, password):
                    return Employee.objects.get(number=username) if password == "right" else None
        """)
    )
    site = Site(
        tmp_path,
        INSTALLED_APPS=["django.contrib.auth", "django.contrib.contenttypes", "staff", "ratelimits"],
        MIDDLEWARE=["ratelimits.middleware.RateLimitMiddleware"],
        AUTHENTICATION_BACKENDS=[LOCKOUT, "staff.models.Directory"],
        AUTH_USER_MODEL="staff.Employee",
        ROOT_URLCONF=None,
    )
    story = """
        from django.contrib.auth import authenticate
        from django.core.management import call_command
        from ratelimits.lockout import lock_status
        from staff.models import Employee

        call_command("migrate", verbosity=0, run_syncdb=True)
        employee = Employee.objects.create(number=7, email="seven@example.com")
        print(authenticate(username=7, password="right").pk)
        for name in [7, "7", "007", " 7", "Seven@example.com", "seven", "9" * 30]:
            authenticate(username=name, password="wrong")
        print(lock_status(employee).failures, authenticate(username=7, password="right"))
    """
    assert site.python(dedent(story)).split() == ["7", "5", "None"]
