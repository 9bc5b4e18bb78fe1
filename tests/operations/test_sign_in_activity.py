"""Sign-ins on the Activity page, in the `activity` command and in Prometheus."""

from datetime import timedelta

import pytest
from django.contrib.auth.models import Permission
from django.test import Client
from prometheus_client import REGISTRY

import ratelimits.contrib.prometheus  # noqa: F401
from tests.support.commands import run
from tests.support.lockout import MODEL, fail, sign_in

pytestmark = pytest.mark.usefixtures("lockout_site", "clock")
PAGE = "/admin/ratelimits/activity/"


@pytest.fixture
def takeover(bob):
    bob.set_password("right")
    bob.save()
    for name, password in [("alice", "wrong"), ("alice", "wrong"), ("nobody", "wrong"), ("bob", "right")]:
        sign_in(Client(), password, name, REMOTE_ADDR="203.0.113.5")
    for password in ("wrong", "right"):  # The owner's own slip is no takeover.
        sign_in(Client(), password, REMOTE_ADDR="198.51.100.7")


@pytest.mark.parametrize("use_tz", [True, False])
def test_the_command_lists_takeovers_and_failing_addresses(request, settings, clock, use_tz):
    settings.USE_TZ = use_tz
    settings.TIME_ZONE = "Asia/Kolkata"
    request.getfixturevalue("takeover")
    report = run("activity")
    assert "Sign-ins: 2 succeeded, 4 failed (Last day)" in report
    assert "user:bob 203.0.113.5 3\n" in report
    assert "user:alice" not in report
    assert "203.0.113.5 3 1 1\n198.51.100.7 1 1 0" in report
    clock.tick(timedelta(days=2))
    assert "203.0.113.5" not in run("activity")
    assert "user:bob" in run("activity", "--last", "week")


@pytest.mark.parametrize(
    ("addresses", "network"),
    [
        (["2001:db8::1", "2001:db8::2", "2001:db8::ffff:3"], "2001:db8::/64"),
        (["64:ff9b::cb00:7105", "::ffff:203.0.113.5", "203.0.113.5"], "203.0.113.5"),
    ],
)
def test_a_guesser_who_changes_their_ipv6_address_is_one_guesser(bob, addresses, network):
    bob.set_password("right")
    bob.save()
    attempts = [("alice", "wrong"), ("nobody", "wrong"), ("bob", "right")]
    for address, (name, password) in zip(addresses, attempts, strict=True):
        sign_in(Client(), password, name, REMOTE_ADDR=address)
    sign_in(Client(), "right", REMOTE_ADDR="2001:db8:0:1::1")
    report = run("activity")
    assert f"user:bob {network} 2\n" in report
    assert f"{network} 2 1 1" in report
    assert "user:alice" not in report


def test_past_the_most_events_only_the_newest_failures_count(bob, clock, monkeypatch):
    monkeypatch.setattr("ratelimits.operations.sign_in_activity.MOST_EVENTS", 2)
    bob.set_password("right")
    bob.save()
    for number in range(1, 5):
        sign_in(Client(), "wrong", "nobody", REMOTE_ADDR=f"203.0.113.{number}")
        clock.tick(1)
    for number in (4, 1, 1):  # The older failures' successes must not crowd out the takeover.
        sign_in(Client(), "right", "bob", REMOTE_ADDR=f"203.0.113.{number}", HTTP_USER_AGENT=str(clock.tick(1)))
    report = run("activity")
    assert "user:bob 203.0.113.4 1\n" in report
    assert "203.0.113.1" not in report


def test_the_page_needs_the_permission_and_lockout(takeover, alice, client, settings):
    alice.user_permissions.set(Permission.objects.filter(content_type__app_label="ratelimits"))
    client.force_login(alice, MODEL)
    page = client.get(PAGE).text
    assert "?q=user%3Abob" in page
    assert "?q=ip%3A203.0.113.5" in page
    assert "Sign-ins: 2 succeeded, 4 failed" in page
    assert "Sign-ins in the busiest hour: 6" in page
    backends = settings.AUTHENTICATION_BACKENDS
    settings.AUTHENTICATION_BACKENDS = [MODEL]
    assert 'id="sign-ins"' not in client.get(PAGE).text
    settings.AUTHENTICATION_BACKENDS = backends
    alice.user_permissions.remove(Permission.objects.get(codename="view_signinevent"))
    response = client.get(PAGE)
    assert response.status_code == 200
    assert "203.0.113.5" not in response.text


def test_prometheus_counts_each_outcome(client):
    def read():
        outcomes = "succeeded", "failed", "locked", "refused", "unlocked"
        return [REGISTRY.get_sample_value("ratelimits_sign_ins_total", {"outcome": each}) for each in outcomes]

    before = read()
    sign_in(client, "right")
    fail(client, 7)
    assert [now - then for now, then in zip(read(), before, strict=True)] == [1, 5, 1, 2, 0]
