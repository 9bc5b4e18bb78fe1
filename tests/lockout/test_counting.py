"""What is counted, on which counter, and for how long."""

import json
import logging
import socket
from datetime import UTC, datetime
from unittest import mock

import pytest
import redis
import urllib3
from asgiref.sync import async_to_sync
from django.contrib.auth import aauthenticate, authenticate
from django.contrib.auth.hashers import MD5PasswordHasher
from django.db import OperationalError, connection
from django.test import Client
from freezegun import freeze_time

from ratelimits.lockout import attempts, guard, lock_status, unlock
from ratelimits.models import LockoutRule, SignInCounter
from tests.support.commands import run
from tests.support.lockout import LOCKOUT, MODEL, fail, invent_names, sign_in

pytestmark = pytest.mark.usefixtures("lockout_site")
LOCKS = [400, 400, 400, 400, 423]


@pytest.fixture
def hashes():
    with mock.patch.object(MD5PasswordHasher, "encode", autospec=True, side_effect=MD5PasswordHasher.encode) as spy:
        yield spy


@pytest.fixture
def statements():
    """The SQL of sign-ins, with what `assertNumQueries` is not shown."""
    seen = []

    def note(execute, sql, *rest):
        if "auth_user" in sql or "signincounter" in sql:
            seen.append(sql)
        return execute(sql, *rest)

    with connection.execute_wrapper(note):
        yield seen


def test_a_lock_opens_on_time_whatever_is_tried_meanwhile(client, alice):
    with freeze_time("2030-01-01 10:00:00") as clock:
        assert fail(client) == LOCKS
        assert lock_status(alice).locked_until == datetime(2030, 1, 1, 10, 15, tzinfo=UTC)
        for time, password, wait in [("00:00", "right", "900"), ("10:00", "wrong", "300"), ("14:59.8", "right", "1")]:
            clock.move_to(f"2030-01-01 10:{time}")
            response = sign_in(client, password)
            assert (response.status_code, response["Retry-After"]) == (423, wait)
        clock.move_to("2030-01-01 10:15:00")
        assert (lock_status(alice).locked, lock_status(alice).failures) == (False, 0)
        assert fail(client) == LOCKS
        clock.move_to("2030-01-01 10:30:00")
        assert sign_in(client, "right").status_code == 200


@pytest.mark.parametrize("limit", [1, 2, 100])
def test_the_rule_sets_the_limit_and_the_time(client, limit):
    LockoutRule.objects.create(max_failed_attempts=limit, minutes=1440)
    with freeze_time():
        assert fail(client, limit) == [400] * (limit - 1) + [423]
        assert sign_in(client, "right")["Retry-After"] == "86400"


@pytest.mark.parametrize(("password", "status"), [("right", 200), ("wrong", 423)])
def test_a_limit_lowered_below_the_count_leaves_one_try(client, password, status):
    fail(client, 4)
    LockoutRule(max_failed_attempts=2).save()
    assert sign_in(client, password).status_code == status


def test_any_spelling_that_reaches_the_account_has_one_counter(client, settings, alice):
    settings.AUTHENTICATION_BACKENDS = [LOCKOUT, "tests.support.lockout_site.AnyCaseBackend"]
    for name in ["alice", "ALICE", " Alice ", "Alice@Example.COM", "\uff41lice"]:
        assert authenticate(username=name, password="wrong") is None
    assert SignInCounter.objects.get().failures == 5
    assert sign_in(client, "right", "ALICE@example.com").status_code == 423


def test_case_outside_ascii_reaches_the_same_counter(client, settings, django_user_model):
    settings.AUTHENTICATION_BACKENDS = [LOCKOUT, "tests.support.lockout_site.AnyCaseBackend"]
    user = django_user_model.objects.create_user("émile")
    fail(client, 1, "ÉMILE")
    assert lock_status(user).failures == 1


def test_an_exact_name_is_not_counted_on_another_account(client, alice, django_user_model):
    other = django_user_model.objects.create_user("alice@example.com")
    fail(client, 5, "alice@example.com")
    assert (lock_status(other).locked, lock_status(alice).failures) == (True, 0)


def test_signing_in_to_an_account_with_the_same_email_buys_no_guesses(client, settings, alice, django_user_model):
    settings.AUTHENTICATION_BACKENDS = [LOCKOUT, "tests.support.lockout_site.AnyCaseBackend"]
    twin = django_user_model.objects.create_user("twin", "alice@example.com", "twin's")
    fail(client, 4, "alice@example.com")
    assert sign_in(client, "twin's", "alice@example.com").status_code == 200
    assert (lock_status(alice).failures, lock_status(twin).failures) == (4, 0)
    assert fail(client, 1, "alice@example.com") == [423]


def test_find_account_joins_other_credentials_to_the_account(settings, alice):
    settings.AUTHENTICATION_BACKENDS = [LOCKOUT, MODEL, "tests.support.lockout_site.NicknameBackend"]
    settings.RATELIMITS = {"FIND_ACCOUNT": "tests.support.lockout_site.by_nickname"}
    alice.first_name = "Al"
    alice.save()
    assert authenticate(nickname="al", password="wrong") is None
    assert authenticate(username="alice", password="wrong") is None  # The function raises KeyError here.
    assert lock_status(alice).failures == 2


def test_a_lock_holds_for_a_name_that_only_the_backend_knows(client, settings, alice):
    settings.AUTHENTICATION_BACKENDS = [LOCKOUT, MODEL, "tests.support.lockout_site.NicknameBackend"]
    alice.first_name = "Al"
    alice.save()
    fail(client)
    assert authenticate(nickname="al", password="right") is None
    unlock(alice)
    assert authenticate(nickname="al", password="right") == alice
    for _ in range(5):
        authenticate(nickname="al", password="wrong")
    assert authenticate(nickname="AL", password="right") is None


@pytest.mark.parametrize("more", [[], ["tests.support.lockout_site.NoOneBackend"]], ids=["Django's", "another"])
@pytest.mark.parametrize("real", ["alice", "Bob"])
def test_an_invented_name_gets_the_same_answers_for_the_same_work(
    client, settings, hashes, statements, django_user_model, more, real
):
    settings.AUTHENTICATION_BACKENDS = [LOCKOUT, MODEL, *more]
    django_user_model.objects.create_user("Bob", password="right")

    def story(name):
        for spelling in [name, name.upper(), f" {name}", name.lower(), name, name, name, name]:
            hashes.reset_mock()
            statements.clear()
            response = sign_in(client, "wrong", spelling)
            body = {key: value for key, value in response.json().items() if key != "requestId"}
            headers = dict(response.headers) | {"X-Refused-Request-Id": len(response.get("X-Refused-Request-Id", ""))}
            yield response.status_code, headers, body, hashes.call_count, sorted(statements)

    with freeze_time():
        assert list(story(real)) == list(story({"alice": "ghost", "Bob": "Ghost"}[real]))


def test_a_site_with_only_djangos_backend_scans_no_table(statements):
    for name in ("alice", "ghost", "Ghost@example.com"):
        authenticate(username=name, password="wrong")
    lookups = [sql.partition("WHERE")[2] for sql in statements if "auth_user" in sql]
    assert lookups
    assert not [each for each in lookups if "email" in each or "LIKE" in each or "UPPER" in each]


def test_an_inactive_account_does_not_tell_a_right_password(client, alice):
    alice.is_active = False
    alice.save()
    assert [sign_in(client, "right").status_code for _ in range(5)] == LOCKS


def test_a_password_typed_as_the_name_is_not_kept_or_logged(client, caplog):
    caplog.set_level(logging.DEBUG)
    attempts._unknown_locks.clear()
    assert fail(client, 5, "hunter2-secret") == LOCKS
    assert "Locked name:" in caplog.text
    assert "hunter2" not in caplog.text + str(list(SignInCounter.objects.values()))


@pytest.mark.parametrize(
    "name",
    [
        "",
        " ",
        "a\0b",
        "\ud800",
        "x" * 100_000,
        "\ufdfa" * 999,
        "%",
        "' OR 1=1 --",
        "😀",
        7,
        1e300,
        True,
        [],
        {"a": [1]},
    ],
    ids=lambda name: ascii(name)[:20],
)
def test_an_odd_name_is_counted(client, name, alice):
    body = json.dumps({"username": name, "password": "wrong"})
    assert [client.post("/own/", body, "application/json").status_code for _ in range(5)] == [401] * 4 + [423]
    assert lock_status(alice).failures == 0


@pytest.mark.slow
def test_a_flood_of_names_drops_only_invented_ones(client):
    fail(client, 4)
    fail(client, 5, "locked-ghost")
    invent_names(10_000)
    for number in range(520):
        authenticate(username=f"ghost{number}", password="wrong")
        assert SignInCounter.objects.count() <= 10_000 + 250 + 2
    assert fail(client, 1) == fail(client, 1, "locked-ghost") == [423]


def test_the_query_budget(hashes, statements):
    def cost(name, password):
        statements.clear()
        hashes.reset_mock()
        authenticate(username=name, password=password)
        return len(statements), hashes.call_count

    backends_own = 1
    assert cost("alice", "right") == (backends_own + 2, 1)
    assert cost("alice", "wrong") == cost("alice", "right") == cost("ghost", "wrong") == (backends_own + 3, 1)
    with freeze_time():
        assert {cost("alice", "wrong") for _ in range(5)} == {(backends_own + 3, 1)}
        assert cost("alice", "right") == (2, 0)


def test_attempts_in_flight_give_a_429_until_they_are_abandoned(client, alice, monkeypatch, hashes):
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # An attempt first waits for its turn.
    with freeze_time() as clock:
        fail(client, 4)
        with guard(alice):
            hashes.reset_mock()
            response = sign_in(client, "right")
            assert (response.status_code, response["Retry-After"], hashes.call_count) == (429, "1", 0)
            clock.tick(59)
            assert sign_in(client, "right").status_code == 200
        assert lock_status(alice).failures == 1


def raising(error):
    return mock.patch("tests.support.lockout_site.RaisingBackend.authenticate", autospec=True, side_effect=error)


def caused_by(cause):
    error = RuntimeError("The directory's client failed.")
    error.__cause__ = cause
    return error


OUTAGES = [
    ConnectionRefusedError(),
    TimeoutError(),
    OperationalError(),
    socket.gaierror(),
    urllib3.exceptions.ReadTimeoutError(None, "/", "slow"),
    redis.ConnectionError(),
    caused_by(ConnectionResetError()),
]


@pytest.mark.parametrize("error", OUTAGES, ids=lambda error: type(error).__name__)
@pytest.mark.parametrize("call", [authenticate, async_to_sync(aauthenticate)], ids=["sync", "async"])
def test_a_directory_that_cannot_be_reached_gives_no_verdict(settings, alice, error, call):
    settings.AUTHENTICATION_BACKENDS = [LOCKOUT, "tests.support.lockout_site.RaisingBackend", MODEL]
    with raising(error):
        for _ in range(6):
            with pytest.raises(type(error)):
                call(username="alice", password="right")
    assert lock_status(alice).failures == 0
    with raising([None]):
        assert authenticate(username="alice", password="right") == alice


@pytest.mark.parametrize(("local_password", "failures"), [("right", 1), (None, 0)])
def test_an_outage_gives_no_free_guess_at_a_local_password(settings, alice, local_password, failures):
    settings.AUTHENTICATION_BACKENDS = [LOCKOUT, MODEL, "tests.support.lockout_site.RaisingBackend"]
    alice.set_password(local_password)
    alice.save()
    with pytest.raises(ConnectionError):
        authenticate(username="alice", password="wrong")
    assert lock_status(alice).failures == failures


def test_any_other_exception_counts(settings, alice):
    settings.AUTHENTICATION_BACKENDS = [LOCKOUT, "tests.support.lockout_site.RaisingBackend"]
    with raising(KeyError), pytest.raises(KeyError):
        authenticate(username="alice", password="wrong")
    assert lock_status(alice).failures == 1


def broken(*verbs):
    def break_down(execute, sql, *rest):
        if "signincounter" in sql and sql.split()[0] in verbs:
            raise OperationalError
        return execute(sql, *rest)

    return connection.execute_wrapper(break_down)


@pytest.mark.parametrize("password", ["right", "wrong"])
def test_no_guess_is_checked_while_the_count_cannot_be_read(client, hashes, password):
    hashes.reset_mock()
    with broken("SELECT"):
        response = sign_in(client, password)
    assert (response.status_code, response.json()["code"], hashes.call_count) == (503, "SIGN_IN_UNAVAILABLE", 0)


def test_failures_that_cannot_be_saved_yet_still_lock(client, alice):
    with broken("INSERT"):
        assert fail(client, 6) == [*LOCKS, 423]
    assert lock_status(alice).locked


def test_such_a_lock_lasts_its_time(client):
    with freeze_time() as clock, broken("INSERT"):
        fail(client)
        clock.tick(14 * 60)
        assert sign_in(client, "right").status_code == 423
        clock.tick(60)
        assert sign_in(client, "right").status_code == 200


def test_the_off_switch(client, settings, alice):
    fail(client)
    settings.RATELIMITS = {"ENABLED": False}
    assert "Sign-in lockout: off" in run("status")
    assert not lock_status(alice).locked
    assert fail(client, 6) == [400] * 6
    assert sign_in(client, "right").status_code == 200


class TestKnownBrowsers:
    @pytest.fixture
    def owner(self):
        LockoutRule(trust_devices=True).save()
        owner = Client()
        (cookie,) = sign_in(owner, "right").cookies.values()
        assert cookie["httponly"]
        return owner

    def test_off_by_default(self, client):
        assert not sign_in(client, "right").cookies

    def test_a_stranger_cannot_lock_the_owner_out_or_gain_from_her_sign_in(self, client, owner):
        assert fail(client) == LOCKS
        assert sign_in(owner, "right").status_code == 200
        assert sign_in(client, "right").status_code == 423

    def test_the_browser_has_a_limit_of_its_own(self, client, owner, alice):
        assert fail(owner) == LOCKS
        assert (sign_in(owner, "right").status_code, sign_in(client, "right").status_code) == (423, 200)
        unlock(alice)
        assert sign_in(owner, "right").status_code == 200

    def test_a_cookie_is_good_for_its_account_alone(self, client, owner, django_user_model):
        django_user_model.objects.create_user("bob", password="right")
        (bobs,), (name,) = sign_in(client, "right", "bob").cookies.values(), owner.cookies
        client.cookies[name] = bobs.value
        fail(Client())
        assert sign_in(client, "right").status_code == 423

    def test_a_new_password_ends_the_trust(self, client, owner, alice):
        alice.set_password("new")
        alice.save()
        fail(client)
        assert sign_in(owner, "new").status_code == 423

    def test_turning_the_option_off_ends_the_trust(self, client, owner):
        LockoutRule().save()
        fail(client)
        assert sign_in(owner, "right").status_code == 423


def test_a_user_that_the_sites_manager_hides_is_not_counted(client, alice, django_user_model, monkeypatch):
    manager = type(django_user_model._default_manager)
    everyone, tenant = manager.get_queryset, {"last_name": ""}
    monkeypatch.setattr(manager, "get_queryset", lambda self: everyone(self).filter(**tenant), raising=False)
    fail(client, 1)
    tenant["last_name"] = "Another"
    fail(client, 1)
    assert lock_status(alice).failures == 1


def test_spellings_that_the_sites_manager_knows_have_one_counter(client, alice, django_user_model, monkeypatch):
    manager = type(django_user_model._default_manager)
    monkeypatch.setattr(manager, "get_by_natural_key", lambda self, name: self.get(username=name.replace(".", "")))
    assert [sign_in(client, name=f"a{'.' * dots}lice").status_code for dots in range(5)] == LOCKS
    assert lock_status(alice).locked
    assert fail(client, 5, "ghost") == LOCKS
