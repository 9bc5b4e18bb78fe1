"""Less usual ways in which a site's code calls ``authenticate()``."""

import asyncio
import sys
from contextlib import suppress
from unittest import mock

import pytest
from asgiref.sync import async_to_sync
from django.contrib.auth import aauthenticate, authenticate, get_user_model, login
from django.contrib.auth.backends import ModelBackend
from django.contrib.auth.forms import PasswordChangeForm
from django.contrib.auth.models import Group
from django.db import IntegrityError, connections, transaction
from django.http import HttpResponse
from django.urls import path
from django.views.debug import ExceptionReporter

from ratelimits import peek, ratelimit
from ratelimits.lockout import guard, lock_status, unlock
from ratelimits.models import LockoutRule, SignInCounter
from tests.helpers import make_policy
from tests.support.lockout import LOCKOUT, MODEL, fail, sign_in

pytestmark = pytest.mark.usefixtures("lockout_site")


class BadgeBackend(ModelBackend):
    def authenticate(self, request, company, badge, password, otp=None):
        return super().authenticate(request, {"1": "alice"}.get(badge, "nobody"), password)


def by_name_or_alias(request):
    name, password = request.POST["username"], request.POST["password"]
    user = authenticate(request, username=name, password=password) or authenticate(
        request, username={"al": "alice"}.get(name, name), password=password
    )
    if user:
        login(request, user)
    return HttpResponse(status=200 if user else 401)


def by_name_or_email(request):
    fields = {key: request.POST[key] for key in ("username", "email", "password")}
    return HttpResponse(status=200 if authenticate(request, **fields) else 401)


urlpatterns = [path("alias/", by_name_or_alias), path("either/", by_name_or_email)]


@pytest.mark.parametrize("path", ["/token/", "/async/"])
def test_the_guess_that_locks_is_charged_to_the_address_and_unchecked_ones_are_not(client, path):
    LockoutRule(max_failed_attempts=1).save()
    make_policy("guesses", "3/hour", routes=["/**"], counts="bad_credentials", per=["ip"])
    assert fail(client, 5, path=path) == [423] * 5
    assert [sign_in(client, name=f"user{n}", path=path).status_code for n in range(3)] == [423, 423, 429]


def test_a_view_that_tries_a_second_name_keeps_signing_in(client, settings):
    settings.ROOT_URLCONF = __name__
    assert [sign_in(client, "right", "al", "/alias/").status_code for _ in range(7)] == [200] * 7


def test_a_blank_name_beside_another_does_not_reveal_who_has_an_account(client, settings):
    settings.ROOT_URLCONF = __name__

    def post(email):
        return client.post("/either/", {"username": "", "email": email, "password": "wrong"}).status_code

    assert [post("ghost@example.com") for _ in range(5)][-1] == 423
    assert post("alice@example.com") == post("nobody@example.com")


def test_a_credential_that_people_share_does_not_lock_them_all(settings, alice):
    settings.AUTHENTICATION_BACKENDS = [LOCKOUT, f"{__name__}.BadgeBackend"]
    for _ in range(5):
        authenticate(company="acme", badge="2", password="wrong")
    assert authenticate(company="acme", badge="1", password="right") == alice
    for otp in range(5):
        authenticate(company="acme", badge="1", password="wrong", otp=otp)
    assert authenticate(company="acme", badge="1", password="right") is None


def test_an_error_report_hides_the_credentials(settings, rf):
    settings.AUTHENTICATION_BACKENDS = [LOCKOUT, "tests.support.lockout_site.RaisingBackend"]
    try:
        authenticate(username="alice", password="secret"[::-1])
    except ConnectionError:
        page = ExceptionReporter(rf.get("/"), *sys.exc_info(), is_email=True).get_traceback_data()
    assert "terces" not in str([frame["vars"] for frame in page["frames"]])


@pytest.mark.django_db(transaction=True)
class TestTransactionsOutsideARequest:
    @pytest.mark.parametrize("writes_first", [False, True])
    @pytest.mark.parametrize("commits", [False, True])
    def test_a_failure_is_counted_once_whatever_is_rolled_back(self, alice, writes_first, commits):
        with transaction.atomic():
            if writes_first:
                Group.objects.create(name="before")
            savepoint = transaction.get_connection().savepoint()
            with suppress(KeyError), transaction.atomic():
                authenticate(username="alice", password="wrong")
                Group.objects.create(name="inner")
                raise KeyError
            transaction.savepoint_rollback(savepoint)
            with suppress(KeyError), transaction.atomic():
                raise KeyError
            transaction.set_rollback(not commits)
        assert lock_status(alice).failures == SignInCounter.objects.get().failures == 1
        assert [group.name for group in Group.objects.all()] == ["before"] * (writes_first and commits)
        with transaction.atomic():
            transaction.set_rollback(True)
        assert lock_status(alice).failures == 1

    def test_a_guarded_block_that_writes_and_rolls_back(self, alice):
        with suppress(KeyError), transaction.atomic(), guard(alice):
            get_user_model().objects.update(first_name="Lost")
            raise KeyError
        assert lock_status(alice).failures == 1
        assert list(SignInCounter.objects.values_list("failures", flat=True)) == [1, 1]
        assert get_user_model().objects.get().first_name == ""

    def test_failures_in_one_transaction_lock_and_an_unlock_there_holds(self, alice):
        with transaction.atomic():
            for _ in range(5):
                authenticate(username="alice", password="wrong")
            assert authenticate(username="alice", password="right") is None
            assert unlock(alice)
        assert authenticate(username="alice", password="right") == alice

    def test_a_new_password_that_is_rolled_back_ends_no_lock(self, alice, client):
        fail(client)
        with transaction.atomic():
            alice.set_password("new")
            alice.save()
            assert authenticate(username="alice", password="new") == alice
            transaction.set_rollback(True)
        assert lock_status(alice).locked

    def test_a_commit_that_fails(self, alice):
        if not connections["default"].features.can_defer_constraint_checks:
            pytest.skip("This database checks foreign keys before the commit.")

        def view():
            alice.groups.add(999)
            authenticate(username="alice", password="wrong")

        with pytest.raises(IntegrityError):
            transaction.atomic(view)()
        assert (lock_status(alice).failures, alice.groups.through.objects.count()) == (1, 0)


def batch(request):
    """Tries each password in turn, as a GraphQL request with several mutations does."""
    users = [authenticate(request, username=name, password=word) for name, word in request.POST.items()]
    return HttpResponse(status=200 if any(users) else 401)


urlpatterns += [path("batch/", batch)]


@pytest.mark.urls(__name__)
class TestSeveralGuessesInOneRequest:
    @pytest.fixture(autouse=True)
    def policy(self, lockout_site, settings):
        settings.ROOT_URLCONF = __name__
        make_policy("guesses", "5/hour", routes=["/**"], counts="bad_credentials", per=["ip"])

    def guesses(self, client, number, **more):
        return client.post("/batch/", {f"user{n}": "wrong" for n in range(number)} | more)

    @pytest.mark.parametrize("signed_in", [False, True])
    def test_none_is_checked_past_the_budget(self, client, alice, signed_in):
        if signed_in:
            client.force_login(alice)
        with mock.patch.object(ModelBackend, "authenticate", autospec=True, return_value=None) as checks:
            assert [self.guesses(client, 6).status_code for _ in range(2)] == [429, 429]
        assert checks.call_count == 5

    @pytest.mark.parametrize("backends", [[LOCKOUT, MODEL], [MODEL]], ids=["lockout", "no lockout"])
    def test_each_wrong_one_is_charged(self, client, settings, backends):
        settings.AUTHENTICATION_BACKENDS = backends
        response = self.guesses(client, 3, alice="right")
        assert (response.status_code, response["X-RateLimit-Remaining"]) == (200, "2")
        assert self.guesses(client, 3, alice="right").status_code == 429
        assert peek("guesses", key="127.0.0.1").remaining == 0

    def test_guesses_that_run_side_by_side(self, rf):
        async def view(request):
            await asyncio.gather(*(aauthenticate(request, username=f"user{n}", password="wrong") for n in range(30)))
            return HttpResponse()

        with mock.patch.object(ModelBackend, "aauthenticate", autospec=True, return_value=None) as checks:
            response = async_to_sync(ratelimit("guesses")(view))(rf.post("/"))
        assert (response.status_code, checks.call_count) == (429, 5)


def test_a_check_inside_another_on_the_same_account_counts_once(alice):
    def change(old):
        with guard(alice) as attempt:
            if PasswordChangeForm(alice, {"old_password": old, "new_password1": "a", "new_password2": "a"}).is_valid():
                attempt.succeed()
        return lock_status(alice).failures

    assert [change(old) for old in ["wrong"] * 4 + ["right"]] == [1, 2, 3, 4, 0]


def test_a_secret_among_the_credentials_names_no_account(settings, bob):
    settings.AUTHENTICATION_BACKENDS = [LOCKOUT, f"{__name__}.BadgeBackend"]
    for _ in range(5):
        authenticate(company="acme", badge="1", password="wrong", otp="bob")
    assert lock_status(bob).failures == 0
    assert authenticate(company="acme", badge="1", password="right", otp="x" * 2000) is None


def test_a_manager_whose_natural_key_has_two_parts(settings, alice, monkeypatch):
    settings.AUTHENTICATION_BACKENDS = [LOCKOUT, "tests.support.lockout_site.AnyCaseBackend"]
    monkeypatch.setattr(type(get_user_model().objects), "get_by_natural_key", lambda self, firm, name: None)
    assert (authenticate(username="ghost", password="x"), authenticate(username="ALICE", password="right")) == (
        None,
        alice,
    )


def test_a_name_that_very_many_share_is_counted_on_twenty(settings):
    settings.AUTHENTICATION_BACKENDS = [LOCKOUT, "tests.support.lockout_site.NoOneBackend"]
    get_user_model().objects.bulk_create(get_user_model()(username=n, email="info@example.com") for n in range(30))
    authenticate(username="info@example.com", password="wrong")
    assert SignInCounter.objects.count() == 20


@pytest.mark.django_db(transaction=True)
def test_failures_that_a_success_has_cleared_are_not_saved_afterwards(alice):
    with transaction.atomic():
        for _ in range(4):
            authenticate(username="alice", password="wrong")
        assert authenticate(username="alice", password="right") == alice
        authenticate(username="alice", password="wrong")
    assert lock_status(alice).failures == SignInCounter.objects.get().failures == 1
