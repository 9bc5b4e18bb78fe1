"""Every way to sign in, and what a site could do before it listed the backend."""

import sys

import pytest
from asgiref.sync import async_to_sync
from django.contrib.auth import BACKEND_SESSION_KEY, authenticate, get_user, login
from django.contrib.auth.models import Group
from django.core import checks
from django.db import connection
from django.test import Client
from django.test.utils import CaptureQueriesContext
from freezegun import freeze_time

from ratelimits.lockout import AccountLocked, LockoutBackend, aguard, alock_status, aunlock, guard, lock_status
from ratelimits.models import SignInCounter
from tests.support.lockout import LOCKOUT, MODEL, fail, sign_in

pytestmark = pytest.mark.usefixtures("lockout_site")

FORMS = {
    "/admin/login/": (200, 302),
    "/login/": (200, 302),
    "/basic/": (401, 200),
    "/token/": (400, 200),
    "/jwt/": (401, 200),
    "/own/": (401, 200),
    "/own/?write": (401, 200),
    "/async/": (401, 200),
    "/code/": (401, 200),
}


class Subclass(LockoutBackend):
    pass


@pytest.mark.parametrize("path", FORMS)
def test_a_success_clears_the_count_and_five_failures_lock(alice, with_or_without_atomic_requests, client, path):
    wrong, right = FORMS[path]
    assert fail(client, 4, path=path) == [wrong] * 4
    assert sign_in(Client(), "right", path=path).status_code == right
    assert not SignInCounter.objects.exists()
    assert fail(client, 5, path=path) == [wrong] * 4 + [423]
    response = sign_in(client, "right", path=path)
    assert (response.status_code, response.json()["code"]) == (423, "SIGN_IN_ACCOUNT_LOCKED")
    assert response["Cache-Control"] == "no-store"
    assert not get_user(client).is_authenticated


def test_a_success_clears_the_count_though_the_view_rolls_back(alice, with_or_without_atomic_requests, client):
    fail(client, 4)
    assert sign_in(client, "right", path="/basic/?missing").status_code == 404
    assert lock_status(alice).failures == 0


def test_under_asgi(alice, async_client):
    async def story():
        return [(await sign_in(async_client, password, path="/async/")).status_code for password in "abcde"]

    assert async_to_sync(story)() == [401] * 4 + [423]


def test_a_browser_is_told_when_to_come_back(alice, client):
    with freeze_time("2030-01-01 10:00"):
        fail(client)
        response = sign_in(client, "right", path="/admin/login/", headers={"Accept": "text/html"})
    assert (response.status_code, response["Content-Type"]) == (423, "text/html; charset=utf-8")
    assert "10:15" in response.text


def test_a_lock_leaves_sessions_and_tokens_alone(alice, client):
    token = sign_in(client, "right").json()["token"]
    sign_in(client, "right", path="/login/")
    fail(Client())
    assert client.get("/basic/").status_code == 200
    assert Client().get("/basic/", headers={"Authorization": f"Token {token}"}).status_code == 200


def test_credentials_without_a_password_pass_untouched(alice, client, settings):
    settings.AUTHENTICATION_BACKENDS = [LOCKOUT, MODEL, "django.contrib.auth.backends.RemoteUserBackend"]
    fail(client)
    assert authenticate(remote_user="alice") == alice
    assert SignInCounter.objects.get().failures == 5


def test_the_test_client_signs_in(alice, client):
    assert client.login(username="alice", password="right")
    assert client.session[BACKEND_SESSION_KEY] == MODEL
    client.logout()
    fail(client)
    assert not client.login(username="alice", password="right")
    client.force_login(alice)
    assert (get_user(client), client.session[BACKEND_SESSION_KEY]) == (alice, MODEL)


def test_a_sign_up_view_needs_to_name_no_backend(client):
    assert client.get("/sign-up/").status_code == 200
    assert client.get("/basic/").json() == "new"


def test_with_two_backends_of_its_own_a_site_must_still_name_one(alice, client, settings, rf):
    settings.AUTHENTICATION_BACKENDS = [LOCKOUT, MODEL, "tests.support.lockout_site.AnyCaseBackend"]
    request = rf.get("/")
    request.session = client.session
    with pytest.raises(ValueError, match="multiple authentication backends"):
        login(request, alice)
    assert (
        authenticate(username="alice@example.com", password="right").backend
        == "tests.support.lockout_site.AnyCaseBackend"
    )


@pytest.mark.parametrize(("before", "after"), [([MODEL], [LOCKOUT, MODEL]), ([LOCKOUT, MODEL], [MODEL])])
def test_sessions_outlive_listing_and_removing_the_backend(alice, client, settings, before, after):
    settings.AUTHENTICATION_BACKENDS = before
    sign_in(client, "right", path="/login/")
    settings.AUTHENTICATION_BACKENDS = after
    assert client.get("/basic/").json() == "alice"


def test_permissions_work_as_before(alice, admin_user, django_user_model):
    assert list(django_user_model.objects.with_perm("auth.add_group")) == [admin_user]
    assert not alice.has_perm("auth.add_group")
    assert LockoutBackend().get_user(alice.pk) == alice


def test_a_sites_query_counts_stay_the_same(alice, settings, with_or_without_atomic_requests):
    def queries():
        with CaptureQueriesContext(connection) as seen:
            assert Client().login(username="alice", password="right")
            alice.set_password("right")
            alice.save()
        return len(seen)

    with_lockout = queries()
    settings.AUTHENTICATION_BACKENDS = [MODEL]
    assert with_lockout == queries()


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("path", ["/own/?write", "/own/?nested"])
def test_the_views_own_writes_stay_atomic(alice, client, monkeypatch, path):
    monkeypatch.setitem(connection.settings_dict, "ATOMIC_REQUESTS", True)
    assert fail(client, 2, path=path) == [401, 401]
    assert (Group.objects.count(), lock_status(alice).failures) == (0, 2)
    assert sign_in(client, "right", path=path).status_code == 200
    assert (Group.objects.exists(), lock_status(alice).failures) == (True, 0)


def test_a_right_password_buys_no_more_guesses_at_a_code(alice, client):
    fail(client, 4, path="/code/")
    assert sign_in(client, "right").status_code == 200
    assert fail(client, 1, path="/code/") == [423]
    with pytest.raises(AccountLocked), guard(alice):
        pytest.fail("The block ran.")


def test_the_async_service(alice):
    async def wrong_code():
        async with aguard(alice):
            pass

    async def story():
        for _ in range(4):
            await wrong_code()
        with pytest.raises(AccountLocked) as raised:
            await wrong_code()
        assert raised.value.wait == pytest.approx(900, abs=60)
        assert (await alock_status(alice)).locked
        assert await aunlock(alice)
        await wrong_code()
        async with aguard(alice) as attempt:
            attempt.succeed()

    async_to_sync(story)()
    assert not SignInCounter.objects.exists()


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, []),
        ({"AUTHENTICATION_BACKENDS": [f"{__name__}.Subclass", MODEL]}, []),
        ({"AUTHENTICATION_BACKENDS": [MODEL, f"{__name__}.Subclass"]}, ["ratelimits.E020"]),
        ({"AUTHENTICATION_BACKENDS": [LOCKOUT]}, ["ratelimits.E021"]),
        ({"AUTHENTICATION_BACKENDS": [LOCKOUT, "no.Such"]}, ["ratelimits.E021"]),
        ({"MIDDLEWARE": []}, ["ratelimits.E022"]),
        ({"MIDDLEWARE": [], "RATELIMITS": {"ENABLED": False}}, []),
    ],
)
def test_the_system_checks(settings, changes, expected):
    for name, value in changes.items():
        setattr(settings, name, value)
    assert [each.id for each in checks.run_checks(tags=["ratelimits"]) if each.id[-3:-1] == "02"] == expected


def test_the_check_for_another_database(monkeypatch):
    monkeypatch.setattr(connection, "vendor", "oracle")
    assert "ratelimits.E023" in [each.id for each in checks.run_checks(tags=["ratelimits"])]


@pytest.mark.parametrize("page", ["/change/", "/admin/password_change/"])
def test_an_old_password_is_a_guess_like_any(alice, client, page):
    def change(old):
        return client.post(page, {"old_password": old, "new_password1": "new", "new_password2": "other"}).status_code

    client.force_login(alice)
    assert [change("wrong"), change("right"), lock_status(alice).failures] == [200, 200, 0]
    assert [change("wrong") for _ in range(6)] == [200] * 4 + [423] * 2
    fields = {"old_password": "right", "new_password1": "new", "new_password2": "new"}
    assert client.post(page, fields).status_code == sign_in(Client(), "right").status_code == 423
    alice.refresh_from_db()
    assert alice.check_password("right")


@pytest.mark.skipif(sys.version_info < (3, 14), reason="Earlier versions evaluate annotations at once.")
def test_a_backend_whose_annotations_only_a_type_checker_imports(alice, settings, tmp_path, monkeypatch):
    (tmp_path / "annotated.py").write_text(
        "from django.contrib.auth.backends import ModelBackend\n"
        "class Backend(ModelBackend):\n"
        "    def authenticate(self, request: HttpRequest, **credentials) -> User | None:\n"
        "        return super().authenticate(request, **credentials)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    settings.AUTHENTICATION_BACKENDS = [LOCKOUT, "annotated.Backend"]
    assert authenticate(username="alice", password="right") == alice
