"""API keys: what an API framework may leave on a request, and overrides for one key."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
from django.contrib.auth.models import AnonymousUser, Group
from django.db import connection
from django.test import RequestFactory
from rest_framework_simplejwt.tokens import AccessToken

from ratelimits import charge, peek
from ratelimits.models import Override
from tests.helpers import make_policy, statuses
from tests.sites import ROOT
from tests.support.clients import url
from tests.support.commands import run

pytestmark = pytest.mark.usefixtures("console_site")


@pytest.mark.quick
@pytest.mark.live
def test_a_site_with_the_api_key_and_oauth_packages():
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    arguments = ["-q", "--ds", "tests.support.keys_site.settings", "tests/support/keys_site/check_keys.py"]
    done = subprocess.run([sys.executable, "-m", "pytest", *arguments], env=env, cwd=ROOT, capture_output=True)
    assert done.returncode == 0, (done.stdout + done.stderr).decode()


def spend(auth, secret=None, **attributes):
    """What is left after a request as Django Ninja leaves it."""
    request = RequestFactory().get("/")
    vars(request).update({"user": AnonymousUser(), "auth": auth, "ratelimits_credential": secret} | attributes)
    return charge("p", request=request).remaining


def test_a_user_in_auth_is_the_user_and_no_key(alice, bob):
    make_policy("p", "10/min", per="user")
    stateless = SimpleNamespace(pk=alice.pk, is_authenticated=True)
    assert [spend(alice), spend(alice, user=bob), spend(stateless), spend(bob)] == [9, 8, 7, 9]
    for fields in ({"per": "api_key"}, {"who": "api_key"}, {"who": "anonymous"}):
        make_policy("p", "10/min", **fields)
        assert spend(alice, "secret") is None
    assert spend(AnonymousUser()) == 9


@pytest.mark.parametrize("auth", [True, {"scope": "read"}, object()])
def test_any_other_result_is_counted_by_the_verified_secret(auth, alice):
    make_policy("p", "10/min", per="api_key")
    assert [spend(auth, secret) for secret in ("one", "one", "two")] == [9, 8, 9]
    assert peek("p", key="one").remaining == 8
    assert [spend(auth, str(AccessToken.for_user(alice))), spend(auth)] == [9, 8]  # By address.


def test_a_row_or_a_string_is_the_key():
    make_policy("p", "10/min", per="api_key")
    row = Group.objects.create(name="key")
    assert [spend(row, "one"), spend(row, "two"), spend("acme", "one"), spend("acme", "two")] == [9, 8, 9, 8]
    assert "No stored API key matches" in run("override", "api_key:two", "--rate", "100/min")
    assert [spend(row, "two"), spend(row, "one")] == [97, 6]


def test_an_override_for_a_token(alice_client, admin_client):
    make_policy("keys", "1/hour", per="api_key", routes="/api/**")
    secret = alice_client.user.auth_token.key
    page = admin_client.get(url("usage"), {"q": f"api_key:{secret}"}, follow=True)
    Override.objects.create(subject=f"api_key:{secret}", action="rate", rate="2/hour")
    assert Override.objects.get().subject == page.context["subject"]
    assert statuses(lambda: alice_client.get("/api/items"), 3) == [200, 200, 429]
    explained = admin_client.post(url("explain"), {"path": "/api/items", "caller": secret}, follow=True)
    assert "2 per hour; counted per API key" in explained.text
    assert "user:alice" in explained.text
    assert secret not in page.text + explained.text + str(explained.redirect_chain) + run("usage", "alice")


@pytest.mark.parametrize("secret", ["eyJsecret.b.c", "secret" * 100, "secret\tx", "secret\0"])
def test_what_is_no_key_is_not_shown_again(admin_client, secret):
    typed = f"api_key:{secret}"
    for name, data in [("override_add", {"subject": typed, "action": "block"}), ("usage", {"q": typed})]:
        page = admin_client.post(url(name), data, follow=True).text
        assert "This is no stored API key" in page
        assert secret[:9] not in page
    assert not Override.objects.exists()


def test_a_key_that_raw_sql_stored_is_reported_but_not_shown(admin_client):
    Override.objects.create(subject="api_key:secret", action="block")
    with connection.cursor() as cursor:
        cursor.execute("UPDATE ratelimits_override SET subject = 'api_key:secret'")
    page = admin_client.get(url("status")).text
    assert "W011" in page
    assert "secret" not in page
