"""The sign-in log, and `recent_failures()`."""

from datetime import timedelta

import pytest
from asgiref.sync import async_to_sync
from django.contrib.auth import aauthenticate, authenticate
from django.db import OperationalError, connection, transaction
from django.test import Client, RequestFactory

from ratelimits import RateLimited
from ratelimits.lockout import RecentFailures, arecent_failures, guard, recent_failures, unlock
from ratelimits.models import SignInEvent
from tests.support.lockout import fail, sign_in

pytestmark = pytest.mark.usefixtures("lockout_site", "clock")


def story(user):
    return [(event.outcome, event.address, event.count) for event in SignInEvent.objects.for_user(user)]


def address(number):
    return f"198.18.{number // 250}.{number % 250 + 1}"


def test_a_lock_can_be_told_a_day_after_it_ended(alice, clock):
    for _ in range(5):
        sign_in(Client(), REMOTE_ADDR="203.0.113.5", HTTP_USER_AGENT="curl/8\x00")
    clock.tick(60)
    for _ in range(3):
        sign_in(Client(), "right")
    clock.tick(60)
    unlock(alice)
    clock.tick(60)
    assert sign_in(Client(), "right").status_code == 200
    clock.tick(timedelta(days=1))
    *later, one, other = story(alice)
    assert later == [("succeeded", "127.0.0.1", 1), ("unlocked", "", 1), ("refused", "127.0.0.1", 3)]
    assert {one, other} == {("failed", "203.0.113.5", 5), ("locked", "203.0.113.5", 1)}
    failed = SignInEvent.objects.get(outcome="failed")
    assert (failed.user_agent, failed.route) == ("curl/8?", "POST /token")


def test_a_sign_in_before_the_url_is_resolved_names_no_route(alice, rf):
    authenticate(rf.post("/token/"), username="alice", password="wrong")
    assert SignInEvent.objects.get().route == ""


def test_a_repeated_success_adds_no_query_and_is_counted(alice, clock):
    queries = []

    def note(execute, sql, *args):
        queries.append(sql)
        return execute(sql, *args)

    sign_in(Client(), "right", path="/basic/")
    with connection.execute_wrapper(note):
        for _ in range(3):
            clock.tick(60)
            sign_in(Client(), "right", path="/basic/")
    assert queries and not any("signinevent" in sql for sql in queries)
    [event] = SignInEvent.objects.for_user(alice)
    assert (event.count, event.last_at - event.first_at) == (4, timedelta(minutes=3))
    clock.tick(3600)
    sign_in(Client(), "right", path="/basic/")
    assert [count for *_, count in story(alice)] == [1, 4]


def test_a_flood_is_bounded_and_pushes_nothing_out(alice, monkeypatch):
    monkeypatch.setattr("ratelimits.lockout.events.MOST_FOR_UNKNOWN_NAMES", 30)
    fail(Client())
    for number in range(80):
        sign_in(Client(), REMOTE_ADDR=address(number))
        sign_in(Client(), name=f"invented-{number}", REMOTE_ADDR=address(number), HTTP_USER_AGENT=f"bot {number}")
    refused = [count for outcome, _, count in story(alice) if outcome == "refused"]
    assert (len(refused), sum(refused)) == (51, 80)
    assert ("failed", "127.0.0.1", 5) in story(alice)
    unknown = SignInEvent.objects.filter(user_pk="")
    assert (len(unknown), sum(event.count for event in unknown)) == (31, 80)
    assert "invented" not in str(list(SignInEvent.objects.values()))


@pytest.mark.parametrize("name", ["alice", "invented-{}"])
def test_an_ipv6_networks_failures_share_a_row(alice, name):
    for number in range(1, 4):
        sign_in(Client(), name=name.format(number), REMOTE_ADDR=f"2001:db8::{number}")
    event = SignInEvent.objects.get()
    assert (event.address, event.network, event.count) == ("2001:db8::1", "2001:db8::/64", 3)


@pytest.mark.django_db(transaction=True)
def test_an_event_survives_a_rollback(alice):
    with transaction.atomic():
        authenticate(username="alice", password="wrong")
        transaction.set_rollback(True)
    async_to_sync(aauthenticate)(username="alice", password="wrong")
    assert story(alice) == [("failed", "", 2)]


def test_an_unlock_that_is_rolled_back_is_not_logged(alice):
    fail(Client())
    with transaction.atomic():
        unlock(alice)
        transaction.set_rollback(True)
    assert not SignInEvent.objects.filter(outcome="unlocked")


def test_a_log_that_cannot_be_written_fails_no_sign_in(alice, caplog):
    def refuse(execute, sql, *args):
        if "signinevent" in sql:
            raise OperationalError
        return execute(sql, *args)

    with connection.execute_wrapper(refuse):
        assert sign_in(Client(), "right").status_code == 200
        assert fail(Client())[-1] == 423
    assert "The sign-in log cannot be written" in caplog.text


def test_recent_failures_answer_an_outage_as_a_sign_in_does(alice):
    def refuse(*args):
        raise OperationalError

    with connection.execute_wrapper(refuse), pytest.raises(RateLimited) as raised:
        recent_failures(username="alice")
    assert raised.value.refusal.code == "SIGN_IN_UNAVAILABLE"


def test_a_wrong_code_is_one_failure(alice):
    with guard(alice):
        pass
    assert story(alice) == [("failed", "", 1)]
    assert recent_failures(username="alice") == RecentFailures(account=1, site=1)


def test_events_expire_and_go_with_their_user(alice, clock):
    fail(Client(), 1)
    clock.tick(timedelta(days=30, seconds=1))
    assert story(alice) == []
    fail(Client(), 1, name="nobody")
    assert SignInEvent.objects.count() == 1
    for _ in range(2):
        sign_in(Client(), "right")
    alice.delete()
    assert [event.user_pk for event in SignInEvent.objects.current()] == [""]


def test_no_log_is_kept_for_0_days(alice, settings):
    settings.RATELIMITS = {"SIGN_IN_LOG_DAYS": 0}
    fail(Client(), 2)
    assert not SignInEvent.objects.exists()
    assert recent_failures(username="alice").account == 2


@pytest.mark.parametrize("name", ["alice", "invented"])
def test_recent_failures_are_those_of_the_last_hour_for_any_name(alice, clock, name):
    request = RequestFactory().get("/", REMOTE_ADDR="203.0.113.5")
    sign_in(Client(), name=name, REMOTE_ADDR="203.0.113.5")
    clock.tick(1800)
    sign_in(Client(), name=name)
    sign_in(Client(), name="other", REMOTE_ADDR="203.0.113.5")
    sign_in(Client(), "right")
    assert recent_failures(request, username=name) == RecentFailures(account=2, address=2, site=3)
    clock.tick(1801)
    assert async_to_sync(arecent_failures)(request, username=name) == RecentFailures(1, 1, 2)
    assert recent_failures(request, username="\0") == RecentFailures(0, 1, 2)
