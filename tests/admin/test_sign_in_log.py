"""An account's and an address's sign-ins, in Look up and in `ratelimits usage`."""

from datetime import timedelta
from io import StringIO

import pytest
from django.contrib import admin
from django.contrib.auth import authenticate
from django.contrib.auth.models import Permission, User
from django.core.management import call_command
from django.test import Client, RequestFactory
from django.urls import path

from tests.support.lockout import LOCKOUT, MODEL
from tests.support.urlconfs import urlconf

LOOK_UP = "/admin/ratelimits/usage/"
GUESSER = "2001:db8::5"
OWNER = "198.51.100.7"


@pytest.fixture(autouse=True)
def site(db, settings, clock):
    settings.ROOT_URLCONF = urlconf(path("admin/", admin.site.urls))
    settings.AUTHENTICATION_BACKENDS = [LOCKOUT, MODEL]
    User.objects.create_user("ann", "ann@example.com", "right")


def attempt(address, name="ann", password="wrong", times=1):
    for _ in range(times):
        request = RequestFactory().post("/", REMOTE_ADDR=address, HTTP_USER_AGENT="<b>curl</b>")
        authenticate(request, username=name, password=password)


def staff(*permissions):
    user = User.objects.create_user("-".join(permissions), is_staff=True)
    user.user_permissions.set(Permission.objects.filter(codename__in=permissions))
    client = Client()
    client.force_login(user)
    return client


def command(*arguments):
    output = StringIO()
    call_command("ratelimits", *arguments, stdout=output)
    return output.getvalue()


def lists(response):
    return [
        {(account, event.address, event.outcome, event.count) for event, account in events}
        for *_, events in response.context["sign_in_log"]
    ]


def test_the_guesser_is_told_from_the_owner_a_day_later(clock):
    attempt(OWNER, password="right")
    attempt(GUESSER, times=5)
    attempt(GUESSER, name="nobody")
    attempt(OWNER, password="right", times=2)
    clock.tick(timedelta(days=1))
    client = staff("view_signinevent", "add_override")
    guesses = {("user:ann", GUESSER, "failed", 5), ("user:ann", GUESSER, "locked", 1)}
    page = client.get(LOOK_UP, {"q": "ann"})
    assert lists(page) == [guesses, {("user:ann", OWNER, "succeeded", 1), ("user:ann", OWNER, "refused", 2)}]
    assert "&lt;b&gt;curl" in page.text
    assert f'value="ip:{GUESSER}"' in page.text
    assert f'value="ip:{OWNER}"' not in page.text
    assert lists(client.get(LOOK_UP, {"q": f"ip:{GUESSER}"})) == [guesses | {("", GUESSER, "failed", 1)}, set()]
    others, own = command("usage", "ann").split("has signed in")
    assert GUESSER in others
    assert OWNER in own


def test_an_owner_whose_ipv6_address_has_changed_is_no_guesser():
    attempt("2001:db8:0:1::a", password="right")
    attempt("2001:db8:0:1::b")
    attempt(GUESSER)
    assert lists(staff("view_signinevent").get(LOOK_UP, {"q": "ann"})) == [
        {("user:ann", GUESSER, "failed", 1)},
        {("user:ann", "2001:db8:0:1::a", "succeeded", 1), ("user:ann", "2001:db8:0:1::b", "failed", 1)},
    ]


@pytest.mark.parametrize("typed", ["ip:2001:db8::/64", GUESSER, " IP:2001:DB8::77 "])
def test_an_ipv6_address_shows_all_that_its_network_tried(typed):
    attempt(GUESSER)
    attempt("2001:db8::6", name="nobody")
    attempt("2001:db8:0:1::5")
    tried = {("user:ann", GUESSER, "failed", 1), ("", "2001:db8::6", "failed", 1)}
    assert lists(staff("view_signinevent").get(LOOK_UP, {"q": typed})) == [tried, set()]


def test_the_log_and_the_limits_each_need_their_own_permission():
    attempt(GUESSER, times=5)
    without = staff("view_policy", "unlock_signincounter").get(LOOK_UP, {"q": "ann"}).text
    assert GUESSER not in without
    client = staff("view_signinevent")
    assert LOOK_UP in client.get("/admin/").text
    page = client.get(LOOK_UP, {"q": "ann"}).text
    assert GUESSER in page
    assert not any(words in page for words in ("Budgets", "Tier:", "Block for a day", "Unlock ann"))
    assert client.get("/admin/ratelimits/activity/").status_code == 403


def test_locked_accounts_links_only_for_staff_who_may_follow():
    attempt(OWNER, times=5)
    url = "/admin/ratelimits/signincounter/"
    assert staff("view_signincounter", "view_signinevent").get(url).text.count(f"{LOOK_UP}?q=") == 2
    assert LOOK_UP not in staff("view_signincounter").get(url).text


@pytest.mark.parametrize(("spelling", "typed"), [("ann@example.com", "ann"), ("Ann", "ann"), ("aNN", "aNN")])
def test_a_locked_spelling_is_explained_and_cleared(spelling, typed):
    if User.objects.filter(username=spelling):
        pytest.skip("This database ignores letter case, so the spelling signs in.")
    attempt(OWNER, name=spelling, password="right", times=5)
    assert f"Signing in as {spelling} is locked" in command("usage", typed)
    assert "Unlocked" in command("unlock", typed)
    assert "No lock" in command("usage", typed)


def test_a_name_that_was_locked_before_it_had_an_account_is_not_called_locked():
    attempt(OWNER, name="bea", times=5)
    User.objects.create_user("bea")
    assert "No lock" in command("usage", "bea")


def test_the_page_does_not_deny_the_failures_that_it_lists(clock):
    attempt(GUESSER, times=5)
    clock.tick(timedelta(days=1))
    response = staff("view_signinevent").get(LOOK_UP, {"q": "ann"})
    assert "no failed sign-ins count towards a lock" in response.text
    assert GUESSER in response.text
