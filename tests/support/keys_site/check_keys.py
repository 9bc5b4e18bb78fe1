"""Run by ``tests/callers/test_credentials.py``, or with ``pytest --ds tests.support.keys_site.settings THIS_FILE``."""

import logging
import shlex
from base64 import b64encode
from datetime import timedelta
from secrets import token_hex
from unittest import mock

import pytest
from asgiref.sync import async_to_sync
from django.contrib import admin
from django.contrib.admin.models import LogEntry
from django.contrib.auth.hashers import make_password
from django.http import HttpResponse
from django.test import Client
from django.urls import include, path
from django.utils import timezone
from knox.auth import TokenAuthentication as KnoxAuthentication
from knox.models import AuthToken
from oauth2_provider.contrib.rest_framework import OAuth2Authentication, TokenHasScope
from oauth2_provider.models import AccessToken, Application
from rest_framework.authentication import BaseAuthentication
from rest_framework.permissions import BasePermission, IsAuthenticated
from rest_framework_api_key.crypto import KeyGenerator
from rest_framework_api_key.models import APIKey, APIKeyManager
from rest_framework_api_key.permissions import BaseHasAPIKey, HasAPIKey

from ratelimits import acharge, charge, peek
from ratelimits.models import Change, Override
from ratelimits.testing import load_policies
from ratelimits.views import my_usage
from tests.helpers import make_policy, statuses
from tests.support.clients import Caller, budget, left, token, url, wrong_token
from tests.support.commands import command, import_policies, run
from tests.support.keys_site.models import OwnToken, PartnerKey
from tests.support.manual import block
from tests.support.urlconfs import api, urlconf

PAGE = "docs/recipes.md"


class HasPartnerKey(BaseHasAPIKey):
    model = PartnerKey


class OwnPermission(BasePermission):
    def has_permission(self, request, view):
        return APIKey.objects.is_valid(request.headers["Authorization"].split()[1])


class KeyAuthentication(BaseAuthentication):
    def authenticate(self, request):
        return None, APIKey.objects.get_from_key(request.headers["Authorization"].split()[1])


def like_ninja(request, returns):
    secret = request.headers["Authorization"].split()[1]
    assert APIKey.objects.is_valid(secret)
    request.auth, request.ratelimits_credential = {"text": secret, "true": True}[returns], secret
    charge("keys", request=request)
    return HttpResponse()


@pytest.fixture(autouse=True)
def _site(db, settings):
    oauth = {"authentication_classes": [OAuth2Authentication], "permission_classes": [TokenHasScope]}
    settings.ROOT_URLCONF = urlconf(
        path("admin/", admin.site.urls),
        path("o/", include("oauth2_provider.urls")),
        path("api/orders", api(permission_classes=[HasAPIKey])),
        path("api/oauth", api(**oauth, required_scopes=["read"])),
        path("usage", my_usage),
        path("api/partners", api(permission_classes=[HasPartnerKey])),
        path("api/either", api(permission_classes=[HasPartnerKey | HasAPIKey | IsAuthenticated])),
        path("api/both", api(permission_classes=[HasAPIKey & IsAuthenticated])),
        path("api/no-throttle", api(permission_classes=[HasAPIKey], throttle_classes=[])),
        path("api/key-only", api(permission_classes=[HasAPIKey], authentication_classes=[])),
        path("api/own", api(permission_classes=[OwnPermission])),
        path("api/row", api(authentication_classes=[KeyAuthentication])),
        path("api/knox", api(authentication_classes=[KnoxAuthentication])),
        path("ninja/<returns>", like_ninja),
    )


# djangorestframework-api-key


def load(folder, holding):
    (folder / "limits.toml").write_text(block(PAGE, "toml", holding))
    load_policies(folder / "limits.toml").enable()  # The test's rollback undoes it.


@pytest.fixture
def key(tmp_path):
    load(tmp_path, "[policies.no-key]")
    return issue()


@pytest.mark.parametrize("model", [APIKey, PartnerKey])
def test_a_key_sees_its_own_usage(client, model):
    make_policy("keys", "5/min", routes="/**", per="api_key")
    ours, theirs = ({"Authorization": f"Api-Key {issue(model).secret}"} for _ in range(2))
    client.get("/api/either", headers=ours)
    answers = [client.get("/usage", headers=each) for each in (ours, theirs, {"Authorization": "Api-Key a.b"})]
    assert [[each["used"] for each in answer.json()["budgets"]] for answer in answers] == [[1], [0], []]


def test_the_starter_file_limits_wrong_keys_on_a_view_with_no_authenticators(client, settings):
    settings.ROOT_URLCONF = urlconf(path("orders", api(permission_classes=[HasAPIKey], authentication_classes=[])))
    import_policies(command("init"))
    right = {"Authorization": f"Api-Key {issue().secret}"}
    assert statuses(lambda: client.get("/orders", headers=right), 31) == [200] * 31
    assert statuses(lambda: client.get("/orders", **wrong_token("Api-Key")), 31) == [403] * 30 + [429]


def issue(model=APIKey, **fields):
    row, row.secret = model.objects.create_key(name="Acme", **fields)
    return row


def get(secret, path="/api/orders"):
    return Client().get(path, headers={"Authorization": f"Api-Key {secret}"})


def test_each_verified_key_has_a_budget(key, with_or_without_middleware, clock):
    Caller(headers={"Authorization": f"Api-Key {key.secret}"}).drain(100, "GET /api/orders")
    assert budget(get(issue().secret)) == (100, 99)


def test_a_key_that_is_not_accepted_is_anonymous(key):
    old = issue(expiry_date=timezone.now() - timedelta(days=1)), issue(revoked=True)
    for number, secret in enumerate([f"{key.prefix}.wrong", key.prefix, *(each.secret for each in old)]):
        response = get(secret)
        assert (response.status_code, budget(response)) == (401, (10, 9 - number))
    assert [peek("keys", key=each).remaining for each in (key, *old)] == [100] * 3


def test_who_agrees_with_the_key(key):
    make_policy("keys", "5/min", routes="/api/**", who="api_key", per="ip")
    assert [budget(get(each)) for each in (key.secret, f"{key.prefix}.wrong")] == [(5, 4), (10, 9)]


def test_own_models_and_compositions(key, alice, with_or_without_middleware):
    partner = issue(PartnerKey)
    assert [left(get(partner.secret, path)) for path in ("/api/partners", "/api/either")] == [99, 98]
    assert left(get(key.secret, "/api/either")) == 99
    assert get(key.secret, "/api/partners").status_code == 401
    assert peek("keys", key=key).remaining == 99


def test_a_key_has_one_budget_however_it_is_verified(key):
    paths = ["/api/orders", "/api/no-throttle", "/api/own", "/api/row", "/api/both", "/ninja/text", "/ninja/true"]
    assert [left(get(key.secret, path)) for path in paths] == list(range(99, 92, -1))


def test_a_custom_header_beside_a_users_token(key, alice, settings):
    settings.API_KEY_CUSTOM_HEADER = "HTTP_X_KEY"
    assert left(Client().get("/api/orders", HTTP_X_KEY=key.secret)) == 99
    Client().get("/api/both", HTTP_X_KEY=key.secret, **token(alice))
    assert [peek("keys", key=each).remaining for each in (key, alice.auth_token)] == [99, 99]
    run("override", key.prefix, "--block")
    assert Client().get("/api/both", HTTP_X_KEY=key.secret, **token(alice)).status_code == 403


def test_a_key_is_hashed_and_read_once(key, with_or_without_middleware, django_assert_num_queries):
    APIKey.objects.update(hashed_key=make_password(key.secret))
    with mock.patch.object(KeyGenerator, "verify", autospec=True, side_effect=KeyGenerator.verify) as verify:
        assert left(get(key.secret)) == 99
        with django_assert_num_queries(1):
            assert left(get(key.secret)) == 98
    assert verify.call_count == 2


def test_a_manager_that_answers_from_a_cache(key):
    assert left(get(key.secret)) == 99
    with mock.patch.object(APIKeyManager, "is_valid", return_value=True):
        assert left(get(key.secret)) == 98


def test_code_charges_the_same_budget_but_only_with_the_secret(key):
    get(key.secret)
    for wrong in (key.prefix, f"{key.prefix}.wrong", "a.\0"):
        charge("keys", key=wrong)
    assert charge("keys", key=key).remaining == 98
    assert async_to_sync(acharge)("keys", key=key.secret).remaining == 97


def test_the_recipes_override(key):
    run(*shlex.split(block(PAGE, "sh", "Xk29fLq0").replace("Xk29fLq0", key.prefix))[3:])
    assert [budget(get(each.secret))[0] for each in (key, issue())] == [1000, 100]
    assert "own rate 1000/min" in run("usage", key.secret)
    assert "Override" not in run("check")
    run("override", f"api_key:{key.secret}", "--remove")
    assert budget(get(key.secret)) == (100, 98)


@pytest.mark.parametrize("typed", ["api_key:{0.secret}", "{0.secret}", "API_KEY: {0.prefix}", "{0.prefix}"])
@pytest.mark.parametrize("way", ["command", "form", "console"])
def test_an_override_keeps_and_shows_no_secret(key, admin_client, caplog, way, typed):
    caplog.set_level(logging.INFO)
    typed = typed.format(key)
    if way == "command":
        shown = run("override", typed, "--block")
    elif way == "form":
        shown = admin_client.post(url("override_add"), {"subject": typed, "action": "rate"}).text
        assert "Give a rate" in shown
        shown += admin_client.post(url("override_add"), {"subject": typed, "action": "block"}, follow=True).text
    else:
        page = admin_client.post(url("usage"), {"q": typed}, follow=True)
        fields = {"subject": page.context["subject"], "action": "block"}
        shown = f"{page.redirect_chain} {page.text} {admin_client.post(url('set_override'), fields, follow=True).text}"
    assert [get(each.secret).status_code for each in (key, issue())] == [403, 200]
    assert "No stored API key" not in shown
    kept = [list(model.objects.values()) for model in (Override, Change, LogEntry)]
    assert key.secret.partition(".")[2] not in f"{shown} {kept} {caplog.text}"
    assert admin_client.get(url("override_changelist"), {"q": key.prefix}).context["cl"].result_count == 1


# django-oauth-toolkit


@pytest.fixture
def application(bob, tmp_path):
    load(tmp_path, "[policies.keys]")
    return register(bob)


def register(owner):
    grant = {"client_type": "confidential", "authorization_grant_type": "client-credentials"}
    return Application.objects.create(user=owner, client_secret="secret", **grant)


def grant(application, user=None):
    fields = {"token": token_hex(15), "scope": "read", "expires": timezone.now() + timedelta(hours=1)}
    return AccessToken.objects.create(application=application, user=user, **fields).token


def call(text):
    return Client().get("/api/oauth", headers={"Authorization": f"Bearer {text}"})


def test_a_new_token_is_no_new_budget(application, with_or_without_middleware):
    headers = {"Authorization": f"Basic {b64encode(f'{application.client_id}:secret'.encode()).decode()}"}
    for expected in (99, 98):
        issued = Client().post("/o/token/", {"grant_type": "client_credentials"}, headers=headers)
        assert left(call(issued.json()["access_token"])) == expected
    assert left(call(grant(register(application.user)))) == 99


def test_each_user_of_an_application_has_a_budget(application, alice, bob):
    grants = [(application, alice)] * 2 + [(application, bob), (application, None), (register(bob), alice)]
    assert [left(call(grant(*each))) for each in grants] == [99, 98, 99, 99, 99]


def test_tokens_of_another_server_have_no_application(application, alice, bob):
    assert [left(call(grant(None, user))) for user in (alice, alice, bob, None, None)] == [99, 98, 99, 99, 99]


def test_code_and_the_console_agree(application, alice):
    own, alices = grant(application), grant(application, alice)
    call(own), call(alices), call(alices)
    keys = [application, own, alices, AccessToken(application=application, user=alice), application.client_id]
    assert [peek("keys", key=each).remaining for each in keys] == [99, 99, 98, 98, 100]
    assert "99 of 100" in run("usage", application.client_id)
    for subject in ("alice", f"api_key:{alices}"):
        assert "98 of 100" in run("usage", subject)
    run("reset", "alice")
    assert [left(call(each)) for each in (own, alices)] == [98, 99]


def test_an_override_for_a_client_id_reaches_its_users(application, alice, bob):
    run(*shlex.split(block(PAGE, "sh", "CLIENT_ID").replace("CLIENT_ID", application.client_id))[3:])
    run("override", grant(application, bob), "--rate", "5/min", "--policy", "keys")
    grants = [(application, None), (application, alice), (application, bob), (register(bob), alice)]
    assert [budget(call(grant(*each)))[0] for each in grants] == [1000, 1000, 5, 100]
    assert "999 of 1000" in run("usage", "alice")
    assert "99 of 100 " in run("usage", "alice")


def test_an_override_from_a_refusal(application, alice, admin_client):
    run("override", application.client_id, "--rate", "1/min")
    call(grant(application, alice))
    request_id = call(grant(application, alice)).json()["requestId"]
    [row] = admin_client.get(url("activity")).context["recent"]
    for subject in (row.name, request_id):
        assert "0 of 1 " in run("usage", subject)
        assert admin_client.get(url("usage"), {"q": subject}).context["subject"] == row.name
    run("override", request_id, "--rate", "7/min")
    assert [budget(call(grant(application, user)))[0] for user in (alice, None)] == [7, 1]


# Sign-in tokens


def test_all_of_a_users_knox_tokens_have_one_budget(alice, bob):
    make_policy("quota", "3/month", routes="/api/**", per="api_key")

    def sign_in(user):
        return AuthToken.objects.create(user)[1]

    def send(user):
        return Client().get("/api/knox", headers={"Authorization": f"Token {sign_in(user)}"}).status_code

    charge("quota", key=sign_in(alice))
    assert [send(alice), send(alice), send(alice), send(bob)] == [200, 200, 429, 200]
    assert "0 of 3 " in run("usage", "alice")
    assert "0 of 3 " in run("usage", sign_in(alice))
    run("reset", "alice")
    assert send(alice) == 200


def test_so_have_those_of_a_model_with_one_row_for_each_user(alice, bob):
    make_policy("quota", "3/month", per="api_key")

    def spend(user):
        OwnToken.objects.filter(owner=user).delete()
        return charge("quota", key=OwnToken.objects.create(owner=user)).remaining

    assert [spend(alice), spend(alice), spend(bob)] == [2, 1, 2]
    assert "1 of 3 " in run("usage", "alice")


# Both


@pytest.mark.parametrize("path", ["/api/orders", "/api/key-only", "/api/both", "/api/oauth", "custom header"])
def test_wrong_keys_and_tokens_are_bad_credentials(application, settings, path):
    make_policy("guesses", "2/min", routes="/api/**", per="ip", counts="bad_credentials")
    header, scheme, right = "Authorization", "Api-Key ", issue().secret
    if path == "/api/oauth":
        scheme, right = "Bearer ", grant(application, application.user)
    elif path == "custom header":
        path, header, scheme, settings.API_KEY_CUSTOM_HEADER = "/api/orders", "X-Key", "", "HTTP_X_KEY"
    sent = [{header: scheme + each} if each else {} for each in (right, "", "a.b", right, "a.c", right)]
    assert [Client().get(path, headers=each).status_code == 429 for each in sent] == [False] * 5 + [True]
