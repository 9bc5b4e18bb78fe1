"""Tokens that a caller renews by signing out and in. django-rest-knox's are tested in ``keys_site``."""

import pytest
from asgiref.sync import async_to_sync
from django.core.management import call_command
from django.urls import path
from ninja import NinjaAPI
from ninja.security import HttpBearer
from rest_framework.authtoken.models import Token

from ratelimits import charge, peek, reset
from ratelimits.models import Override
from tests.helpers import make_policy
from tests.support.clients import Caller
from tests.support.commands import run
from tests.support.internals import as_version_0_2_knew_tokens
from tests.support.urlconfs import api


class TokenText(HttpBearer):
    async def authenticate(self, request, token):
        return await Token.objects.filter(key=token).aexists()


ninja = NinjaAPI(auth=TokenText(), urls_namespace="tokens")


@ninja.get("/ninja")
async def operation(request):
    return {}


urlpatterns = [path("api/drf", api()), path("api/", ninja.urls)]
pytestmark = [pytest.mark.urls(__name__), pytest.mark.usefixtures("db")]


def sign_in(user):
    Token.objects.filter(user=user).delete()
    return Token.objects.create(user=user)


def status(user):
    return Caller(user.username).get("/api/drf").status_code


@pytest.fixture(autouse=True)
def _quota(db):
    make_policy("quota", "2/month", per="api_key", routes="/api/**")


def test_a_renewed_token_has_the_same_budget(alice, bob):
    sign_in(alice)
    sign_in(bob)
    assert [status(alice) for _ in range(3)] == [200, 200, 429]
    sign_in(alice)
    assert (status(alice), status(bob)) == (429, 200)


def test_so_it_has_where_authentication_leaves_only_its_text(alice, async_client):
    def send():
        headers = {"Authorization": f"Bearer {sign_in(alice).key}"}
        return async_to_sync(async_client.get)("/api/ninja", headers=headers).status_code

    assert [send(), send(), send(), status(alice)] == [200, 200, 429, 429]


def test_code_and_operators_find_that_budget(alice):
    charge("quota", key=sign_in(alice))
    charge("quota", key=sign_in(alice).key)
    assert status(alice) == 429
    reset("quota", key=sign_in(alice).key)
    assert [status(alice) for _ in range(3)] == [200, 200, 429]
    run("reset", f"api_key:{sign_in(alice).key}")
    assert [status(alice) for _ in range(3)] == [200, 200, 429]
    Token.objects.all().delete()
    assert "quota" in run("usage", "alice")
    run("reset", "alice")
    assert peek("quota", key=sign_in(alice)).remaining == 2


def test_a_renewal_escapes_no_override(alice):
    run("override", f"api_key:{sign_in(alice).key}", "--block")
    sign_in(alice)
    assert status(alice) == 403


def test_what_version_0_2_stored_for_a_token_still_holds(alice):
    token = sign_in(alice)
    with as_version_0_2_knew_tokens():
        Override.objects.create(subject=f"api_key:{token.key}", action="rate", rate="5/month")
        assert [status(alice), status(alice)] == [200, 200]
    assert status(alice) == 200
    for _ in range(2):
        call_command("migrate", verbosity=0)
        assert peek("quota", key=token).remaining == 2
    run("override", f"api_key:{token.key}", "--remove")
    sign_in(alice)
    assert status(alice) == 429
