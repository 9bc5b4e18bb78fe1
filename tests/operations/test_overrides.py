import pytest
from django.core.management import CommandError
from freezegun import freeze_time

from ratelimits.models import Change, Override
from tests.helpers import make_policy, statuses
from tests.support.clients import url
from tests.support.commands import run


@pytest.fixture(autouse=True)
def _api(console_site):
    make_policy("api", "1/day", routes=["/api/**"])


def limit(client):
    return client.get("/api/items").headers.get("X-RateLimit-Limit")


def test_a_raise_ends_and_leaves_the_standing_rate(alice_client):
    with freeze_time("2031-01-01 10:00") as clock:
        run("override", "user:alice", "--rate", "5/day")
        assert "until 2031-01-01 12:00 UTC" in run("override", "alice", "--rate", "9/day", "--until", "2h")
        assert limit(alice_client) == "9"
        clock.tick(7201)
        assert limit(alice_client) == "5"


def test_a_new_block_takes_the_place_of_the_old(client):
    with freeze_time("2031-01-01 10:00") as clock:
        run("override", "127.0.0.0/24", "--block")
        run("override", "127.0.0.0/24", "--block", "--until", "2031-01-01T12:00+01:00")
        assert client.get("/health").status_code == 403
        clock.tick(3601)
        assert client.get("/health").status_code == 200


def test_exempt_then_remove_with_history(alice_client):
    run("override", "team:acme", "--exempt", "--policy", "API", "--reason", "migration")
    assert statuses(lambda: alice_client.get("/api/items"), 3) == [200] * 3
    assert "team:acme exempt under api, until removed migration" in run("usage", "alice")
    run("override", "team:acme", "--remove")
    assert statuses(lambda: alice_client.get("/api/items"), 2) == [200, 429]
    assert sorted(Change.objects.values_list("action", flat=True)) == ["add", "delete"]


def test_it_warns_of_an_override_that_will_not_count(alice_client):
    make_policy("edge", "1/day", per=["ip"])
    assert "does not reach edge" in run("override", "alice", "--exempt")
    assert "comes first while it lasts: exempt" in run("override", "alice", "--rate", "5/day")


def test_an_override_for_another_policy_does_not_come_first(alice_client):
    make_policy("other", "1/day")
    run("override", "alice", "--block", "--policy", "other")
    assert "comes first" not in run("override", "alice", "--rate", "5/day", "--policy", "api")
    assert "comes first" in run("override", "alice", "--rate", "5/day", "--policy", "other")


def test_the_history_keeps_a_users_key_and_shows_the_name(alice_client, admin_client):
    alice_client.get("/api/items")
    run("reset", "alice")
    run("override", "alice", "--block")
    assert "alice" not in str(list(Change.objects.values()))
    page = admin_client.get(url("change_changelist")).text
    assert "budget of user:alice" in page and "user:alice: block" in page and "user:pk" not in page
    found = admin_client.get(url("change_changelist"), {"q": "alice"}).context["cl"].result_list
    assert {change.kind for change in found} == {"policy", "override"}  # The reset and the block.


def test_a_deleted_users_override_is_removed_by_its_key(alice_client):
    run("override", "alice", "--block")
    alice_client.user.delete()
    run("override", Override.objects.get().subject, "--remove")
    assert not Override.objects.exists()


def test_a_request_id_names_whom_to_block(alice_client):
    alice_client.get("/api/items")
    assert "user:alice: blocked" in run("override", alice_client.get("/api/items").json()["requestId"], "--block")
    assert alice_client.get("/api/items").status_code == 403


def test_a_time_is_local_without_time_zones(settings):
    settings.USE_TZ, settings.TIME_ZONE = False, "Asia/Tokyo"
    assert "until 2099-01-01 09:00 JST" in run("override", "::1", "--block", "--until", "2099-01-01T00:00Z")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--rate", "5/fortnight"], "not a unit"),
        (["--rate", ""], "Give a rate"),
        (["--tier", "gold"], "no tier 'gold'"),
        (["--block", "--policy", "nope"], "no policy 'nope'"),
        (["--block", "--until", "2001-01-01"], "in the past"),
        (["--block", "--until", "2099"], "not a time"),
        (["--block", "--until", "2099-13-01"], "not a time"),
        (["--block", "--until", "9999-12-31T23:59-12:00"], "not a time"),
        (["--remove"], "no such override"),
        (["--block", "--exempt"], "not allowed with"),
    ],
)
def test_bad_input_changes_nothing(arguments, cause):
    with pytest.raises(CommandError, match=cause):
        run("override", "10.0.0.1", *arguments)
    assert not Override.objects.exists()
