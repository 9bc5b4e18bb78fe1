import re

import pytest
from django.contrib.auth import authenticate
from django.contrib.auth.models import Group

from ratelimits.models import Policy, SignInCounter, Tier
from tests.helpers import make_policy
from tests.support.clients import url
from tests.support.commands import import_policies, run
from tests.support.lockout import LOCKOUT, MODEL

pytestmark = pytest.mark.usefixtures("console_site")


@pytest.fixture
def fail(settings):
    settings.AUTHENTICATION_BACKENDS = [LOCKOUT, MODEL]

    def fail(name, times=5):
        for _ in range(times):
            authenticate(username=name, password="wrong")

    return fail


def history(admin_client, **query):
    """Each row without its time, the oldest first."""
    rows = re.findall(r'<td class="field-who">.*?</tr>', admin_client.get(url("change_changelist"), query).text, re.S)
    rows = [row.partition('<td class="field-undo">')[0] for row in rows]
    return [" ".join(re.sub("<.*?>", " ", row).split()).removesuffix(" -") for row in reversed(rows)]


@pytest.mark.usefixtures("with_or_without_middleware")
def test_each_unlock_is_listed_once_with_its_operator(fail, admin_client, alice, bob):
    def unlock_all(query=""):
        chosen = list(SignInCounter.objects.values_list("pk", flat=True))
        admin_client.post(url("signincounter_changelist") + query, {"action": "unlock", "_selected_action": chosen})

    fail("alice")
    unlock_all()
    fail("bob", 2)
    admin_client.post(url("unlock"), {"user": bob.pk})
    fail("hunter2")
    unlock_all("?state=unknown")
    fail("alice")
    run("unlock", "alice")
    run("unlock", "alice")
    fail("bob")
    bob.set_password("new")
    bob.save()
    assert [row.partition(" by a new password")[0] for row in history(admin_client)] == [
        "admin Unlocked Account user:alice",
        "admin Unlocked Account user:bob",
        "admin Unlocked Account (no such account)",
        "Command or code Unlocked Account user:alice",
        "Command or code Unlocked Account user:bob",
    ]


def test_the_search_finds_what_a_user_did_and_what_was_done_to_them(fail, admin_client, alice_client, bob):
    make_policy("api", "1/hour", routes=["/api/**"])
    alice_client.get("/api/items")
    admin_client.post(url("reset"), {"q": "alice"})
    admin_client.post(url("set_override"), {"subject": "bob", "action": "exempt"})
    run("override", "203.0.113.5", "--exempt")
    fail("alice")
    run("unlock", "alice")
    reset, bobs, address, unlock = history(admin_client)
    assert history(admin_client, q="admin") == history(admin_client, q="ADMIN@example") == [reset, bobs]
    assert history(admin_client, q="alice") == [reset, unlock]
    assert history(admin_client, q="user:bob") == [bobs]
    assert history(admin_client, q="203.0.113.5") == [address]
    assert history(admin_client, kind="signincounter") == [unlock]
    for junk in ("\x00", "user:", "%", "pk=" + "9" * 30):
        assert admin_client.get(url("change_changelist"), {"q": junk, "kind": junk}, follow=True).status_code == 200
    assert admin_client.get(url("override_changelist"), {"action": "\x00"}).status_code == 302


def test_a_group_that_is_renamed_in_the_admin_is_credited_to_the_operator(admin_client):
    group = Group.objects.create(name="paying")
    Tier.objects.create(name="pro", groups=["paying"])
    admin_client.post(f"/back-office/auth/group/{group.pk}/change/", {"name": "customers"})
    assert history(admin_client)[0].startswith("admin Changed Tier pro")


def test_the_list_counts_its_rows_as_changes(admin_client):
    import_policies("[tiers.pro]\n[tiers.team]")
    assert "2 changes" in " ".join(admin_client.get(url("change_changelist")).text.split())


def test_a_rows_history_goes_by_the_row_that_the_url_finds(admin_client):
    import_policies('policies.p = { limits = "1/s", description = "<b>bold</b>" }')
    rows, pk = url("policy_changelist"), Policy.objects.get().pk
    assert "&lt;b&gt;bold" in admin_client.get(f"{rows}0{pk}/history/").text
    assert admin_client.get(f"{rows}%00/history/").status_code == 302  # PostgreSQL refuses a NUL in a query.
