"""Seeing and ending locks: the admin, the commands, new passwords, signals and the log."""

import logging
from io import StringIO
from unittest import mock

import pytest
from django.contrib.admin.models import LogEntry
from django.contrib.auth.hashers import MD5PasswordHasher
from django.contrib.auth.models import Permission
from django.contrib.auth.tokens import default_token_generator
from django.core.management import CommandError, call_command
from django.test import Client
from django.utils.http import urlsafe_base64_encode
from freezegun import freeze_time

from ratelimits.lockout import lock_status, unlock
from ratelimits.models import Change, LockoutRule, SignInCounter
from ratelimits.signals import account_locked, account_unlocked
from tests.support.commands import run
from tests.support.lockout import MODEL, fail, invent_names, sign_in

pytestmark = pytest.mark.usefixtures("lockout_site")

LIST = "/admin/ratelimits/signincounter/"
RULE = "/admin/ratelimits/lockoutrule/"


@pytest.fixture
def locked(alice):
    assert fail(Client())[-1] == 423
    return alice


def listed(client, **query):
    response = client.get(LIST, query)
    return [str(each.user) for each in response.context["cl"].result_list]


def test_the_list_does_not_call_an_open_account_locked(alice, admin_client):
    sign_in(Client(), password="wrong")
    assert "1 account with failed sign-ins" in " ".join(admin_client.get(LIST).text.split())
    assert ">Locked accounts<" in admin_client.get("/admin/").text


def test_the_list_shows_the_time_left_and_the_last_failure(alice, admin_client):
    with freeze_time("2020-01-01 10:00") as clock:
        fail(Client())
        clock.tick(150)
        sign_in(Client(), REMOTE_ADDR="203.0.113.5")
        page = admin_client.get(LIST).text
        assert all(text in page for text in ["alice", "12 min 30 s", "127.0.0.1", "Jan. 1, 2020, 10 a.m."])
        assert "203.0.113.5" not in page
        clock.tick(750)
        assert listed(admin_client) == []


def test_search_and_filters(locked, client, admin_client, django_user_model):
    django_user_model.objects.create_user("<b>bob</b>", "bob@example.org")
    sign_in(client, name="<b>bob</b>", REMOTE_ADDR="203.0.113.5")
    fail(client, 1, "ghost")
    assert "<b>bob" not in admin_client.get(LIST).text
    assert listed(admin_client) == ["alice", "<b>bob</b>"]
    assert listed(admin_client, q=" ALI ") == listed(admin_client, state="locked") == ["alice"]
    assert listed(admin_client, q="example.org") == listed(admin_client, q="203.0.113.5") == ["<b>bob</b>"]
    assert listed(admin_client, state="failing") == ["<b>bob</b>"]
    assert listed(admin_client, state="unknown") == listed(admin_client, q="Ghost") == ["None"]
    assert listed(admin_client, q="x" * 5000) == []


def test_a_full_table_costs_the_list_no_more_queries(
    locked, admin_client, django_user_model, django_assert_num_queries
):
    users = django_user_model.objects.bulk_create(django_user_model(username=f"user{n}") for n in range(50))
    rows = [SignInCounter(account=f"user:{user.pk}", user_pk=user.pk, failures=1) for user in users]
    SignInCounter.objects.bulk_create(rows + [SignInCounter(account=f"name:{n}", failures=1) for n in range(500)])
    with django_assert_num_queries(8, exact=False):
        assert len(listed(admin_client)) == 51


@pytest.mark.parametrize(("codename", "unlocks"), [("view_signincounter", False), ("unlock_signincounter", True)])
def test_unlocking_needs_its_permission_and_is_recorded(locked, client, django_user_model, codename, unlocks):
    staff = django_user_model.objects.create_user("staff", is_staff=True)
    client.force_login(staff)
    assert client.get(LIST).status_code == client.get(RULE).status_code == 403
    staff.user_permissions.add(Permission.objects.get(codename=codename))
    assert listed(client) == ["alice"]
    client.post(LIST, {"action": "unlock", "_selected_action": SignInCounter.objects.get().pk})
    assert lock_status(locked).locked != unlocks
    assert [(entry.user, entry.get_edited_object()) for entry in LogEntry.objects.all()] == [(staff, locked)] * unlocks


def test_unlocking_an_unknown_name_in_the_admin(client, admin_client):
    fail(client, 5, "ghost")
    admin_client.post(f"{LIST}?state=unknown", {"action": "unlock", "_selected_action": SignInCounter.objects.get().pk})
    assert fail(client, 1, "ghost") == [400]


def test_the_rule_is_edited_in_the_admin(alice, admin_client):
    assert 'value="15"' in admin_client.get(RULE).text
    for attempts, minutes in [(0, 15), (101, 15), (5, 0), (5, 1441)]:
        assert admin_client.post(RULE, {"max_failed_attempts": attempts, "minutes": minutes}).context["errors"]
    assert not LockoutRule.objects.exists()
    for attempts in (3, 2):
        assert admin_client.post(RULE, {"max_failed_attempts": attempts, "minutes": 15}).status_code == 302
    assert fail(Client(), 2) == [400, 423]
    assert Change.objects.first().values == "max_failed_attempts: 3 -> 2"


def test_the_admin_says_when_lockout_is_off(admin_client, settings):
    settings.AUTHENTICATION_BACKENDS = [MODEL]
    assert "Lockout is off" in admin_client.get(RULE).text


@pytest.mark.parametrize("name", ["alice", " ALICE@example.com ", "user:alice"])
def test_the_unlock_command(locked, client, name):
    assert run("unlock", name).startswith("Unlocked")
    assert sign_in(client, "right").status_code == 200
    assert "no lock" in run("unlock", name)


@pytest.mark.parametrize("subcommand", ["unlock", "usage"])
def test_a_user_copied_from_the_log_leads_to_the_subject_to_write(alice, subcommand):
    with pytest.raises(CommandError, match=f"write user:pk={alice.pk}"):
        run(subcommand, f"user:{alice.pk}")
    assert "No user" not in run(subcommand, f"user:pk={alice.pk}")
    with pytest.raises(CommandError, match="No user has the primary key '0'"):
        run(subcommand, "user:pk=0")


@pytest.mark.parametrize("name", ["ghost", "user:ghost"])
def test_the_unlock_command_and_names_with_no_user(client, name):
    fail(client, 5, "ghost")
    assert run("unlock", name).startswith("Unlocked")
    with pytest.raises(CommandError, match="No user has"):
        run("unlock", "ghost")


def test_prune_keeps_what_still_counts(client, django_user_model):
    for name in ("ended", "deleted", "locked"):
        django_user_model.objects.create_user(name)
    with freeze_time() as clock:
        fail(client, 1)
        fail(client, 5, "ended")
        clock.tick(900)
        for name, times in [("deleted", 1), ("locked", 5), ("ghost1", 1), ("ghost2", 1), ("ghost3", 2)]:
            fail(client, times, name)
        django_user_model.objects.get(username="deleted").delete()
        invent_names(9999, failures=3)  # The newest 10,000 are kept.
        assert run("prune") == "Deleted 4 sign-in counters."
    assert sorted(SignInCounter.objects.values_list("failures", flat=True)) == [1, 2, *[3] * 9999, 5]


def test_a_reset_link_ends_the_lock(locked, client):
    link = f"/reset/{urlsafe_base64_encode(str(locked.pk).encode())}/{default_token_generator.make_token(locked)}/"
    client.post(client.get(link).url, {"new_password1": "new", "new_password2": "new"})
    assert sign_in(client, "new").status_code == 200


def test_a_password_set_in_the_admin_ends_the_lock(locked, client, admin_client):
    admin_client.post(f"/admin/auth/user/{locked.pk}/password/", {"password1": "new", "password2": "new"})
    assert sign_in(client, "new").status_code == 200


def test_changepassword_ends_the_lock(locked, client):
    with mock.patch("getpass.getpass", return_value="new"):
        call_command("changepassword", "alice", stdout=StringIO())
    assert sign_in(client, "new").status_code == 200


def test_saving_a_user_adds_nothing_that_looks_like_a_field(alice, django_user_model):
    copy = django_user_model(**{name: value for name, value in vars(alice).items() if not name.startswith("_")})
    assert copy == alice


def test_a_hash_upgrade_or_another_edit_does_not(locked):
    weak = locked.password = MD5PasswordHasher().encode("right", "short")
    locked.save()
    assert locked.check_password("right")
    locked.refresh_from_db()
    assert locked.password != weak
    assert lock_status(locked).locked


def test_each_lock_and_unlock_sends_one_signal_and_logs_one_line(alice, client, caplog):
    caplog.set_level(logging.INFO, "ratelimits")
    heard = []

    def hear(signal, user, **details):
        heard.append((signal, user, details.get("locked_until")))

    account_locked.connect(hear)
    account_unlocked.connect(hear)
    try:
        fail(client, 7)
        until = lock_status(alice).locked_until
        assert (unlock(alice), unlock(alice)) == (True, False)
    finally:
        account_locked.disconnect(hear)
        account_unlocked.disconnect(hear)
    assert heard == [(account_locked, alice, until), (account_unlocked, alice, None)]
    lines = [record.getMessage() for record in caplog.records if record.name == "ratelimits"]
    assert [line[: len(f"Unlocked user:{alice.pk}")].split()[:2] for line in lines] == [
        ["Locked", f"user:{alice.pk}"],
        ["Unlocked", f"user:{alice.pk}"],
    ]
