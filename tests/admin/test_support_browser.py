"""A support worker's day in Chromium, at a desk and on a phone, under a strict CSP."""

import pytest
from playwright.sync_api import expect

from tests import settings as base
from tests.servers import wait_until
from tests.sites import Site
from tests.support.lockout import LOCKOUT, MODEL

pytestmark = [pytest.mark.live, pytest.mark.browser]
SET_UP = """
from django.contrib.auth.models import Permission, User
from rest_framework.authtoken.models import Token
from ratelimits.models import LockoutRule
may = ["view_policy", "reset_budget", "add_override", "delete_override", "unlock_signincounter"]
support = User.objects.create_user("support", password="right", is_staff=True)
support.user_permissions.set(Permission.objects.filter(codename__in=may))
for name in ("alice", "bob"):
    user = User.objects.create_user(name, f"{name}@example.com", "right", last_name="acme", is_staff=True)
    Token.objects.create(user=user, key=name)
LockoutRule.objects.create(trust_devices=True)
make_policy("teams", "3/day", routes=["GET /api/items"], per=["team"])
make_policy("mail", "1/hour", routes=["POST /api/items"], per=["body:email"])
make_policy("search", "1/day", routes=["/search"], per=["ip"])
make_policy("trial", "1/day", routes=["/health"], mode="shadow")
make_policy("contact", "1/day")
make_policy("export", "1/day")
"""
ALICE, BOB = ({"Authorization": f"Token {name}"} for name in ("alice", "bob"))


@pytest.fixture(scope="module")
def web(tmp_path_factory):
    site = Site(
        tmp_path_factory.mktemp("support"),
        ROOT_URLCONF="tests.support.console_site",
        MIDDLEWARE=["tests.support.console_site.strict_csp", *base.MIDDLEWARE],
        AUTHENTICATION_BACKENDS=[LOCKOUT, MODEL],
        RATELIMITS={"KEYS": {"team": "tests.support.console_site.team"}, "TRUSTED_PROXY_COUNT": 1, "TIMEOUT": 10},
    )
    site.set_up(SET_UP)
    with site.gunicorn("--threads", 4, "--keep-alive", 600, workers=1) as web:
        yield web


@pytest.fixture
def page(web, chromium):
    with chromium.new_context(base_url=f"{web.url}/back-office/ratelimits/policy/") as context:
        page = context.new_page()
        sign_in(page, web, "support", "right")
        yield page


def press(page, name, role="button"):
    with page.expect_navigation():
        page.get_by_role(role, name=name).first.click()


def sign_in(page, web, name, password):
    page.goto(f"{web.url}/back-office/login/")
    page.get_by_label("Username").fill(name)
    page.get_by_label("Password").fill(password)
    press(page, "Log in")


def look_up(page, text):
    page.goto("usage/")
    page.get_by_label("request ID").click()
    page.keyboard.insert_text(text)
    press(page, "Look up")


def test_a_pasted_response_leads_to_the_team_and_each_action_says_whom_it_reaches(web, page, tmp_path):
    assert web.flood("/api/items", 5, headers=BOB) == {200: 3, 429: 2}
    refused = web.get("/api/items", headers=ALICE)
    headers = "\n".join(f"{name}: {value}" for name, value in refused.headers.items())
    look_up(page, f"Hi, we keep getting this:\n\nHTTP/1.1 429\n{headers}\n\n{refused.data.decode()}\nThanks!")
    page.screenshot(path=tmp_path / "pasted.png", full_page=True)
    for words in ("Has reached a limit of the policy teams.", "This applies to the user alice only"):
        expect(page.get_by_text(words)).to_be_visible()
    press(page, "team:acme", "link")
    expect(page.get_by_text("This applies to everyone whose team is acme.")).to_be_visible()
    press(page, "Reset for all who share it")
    expect(page.get_by_text("No lock, block or reached limit was found.")).to_be_visible()
    wait_until(lambda: web.get("/api/items", headers=BOB).status == 200)


def test_the_lock_pages_reference_unlocks_a_trusted_browser(web, page, chromium, tmp_path):
    with chromium.new_context() as context:
        alice = context.new_page()
        sign_in(alice, web, "alice", "right")
        context.clear_cookies(name="sessionid")
        for _ in range(5):
            sign_in(alice, web, "alice", "wrong")
        look_up(page, alice.locator("main").inner_text())
        page.screenshot(path=tmp_path / "locked.png", full_page=True)
        expect(page.get_by_role("table", name="Failed sign-ins")).to_contain_text("known browser")
        page.goto("../signincounter/")
        page.screenshot(path=tmp_path / "accounts.png", full_page=True)
        expect(page.locator("#result_list")).to_contain_text("alice")
        page.go_back()
        press(page, "Unlock alice")
        expect(page.get_by_text("The account is not locked")).to_be_visible()
        sign_in(alice, web, "alice", "right")
        expect(alice.locator("#user-tools")).to_contain_text("alice")


def test_an_email_address_with_no_account_is_found_and_reset(web, page):
    def ask():
        return web.request("POST", "/api/items", json={"email": "ada@example.org"}).status

    assert [ask(), ask()] == [200, 429]
    look_up(page, "Ada <ada@example.org>")
    expect(page.get_by_role("table", name="Budgets")).to_contain_text("body:email:ada@example.org")
    press(page, "Reset mail")
    expect(page.locator(".messagelist")).to_contain_text("Reset 1 budget of ada@example.org")
    expect(page.locator(".rl-page").get_by_role("alert")).to_have_count(0)
    wait_until(lambda: ask() == 200)


def test_every_refused_caller_can_be_reached(web, page, tmp_path):
    for number in (*range(42), *range(42)):
        web.get("/search", headers={"X-Forwarded-For": f"203.0.113.{number}"})
    web.flood("/health", 16)
    page.goto("activity/")
    page.screenshot(path=tmp_path / "activity.png", full_page=True)
    page.goto("activity/?policy=search")
    expect(page.locator(".rl-figures")).to_contain_text("42 requests refused")
    press(page, "Next", "link")
    expect(page.get_by_text("Showing 26 to 42 of 42.")).to_be_visible()
    expect(page.get_by_role("table", name="Refused most").locator("tbody tr")).to_have_count(17)


@pytest.mark.parametrize("width", [360, 1280])
def test_no_page_needs_sideways_scrolling(web, page, width):
    web.flood("/api/items", 5, headers=BOB)
    web.flood("/search", 2, headers={"X-Forwarded-For": "2001:db8:aaaa:bbbb::1"})
    page.set_viewport_size({"width": width, "height": 740})
    callers = ["usage/?q=bob", "usage/?q=2001:db8:aaaa:bbbb::1"]
    for path in ("status/", "activity/", "coverage/", "explain/?path=/api/items&caller=bob", *callers):
        page.goto(path)
        shown = page.locator(".rl-page :visible")
        assert max(shown.evaluate_all("all => all.map(each => each.getBoundingClientRect().right)")) <= width, path
        tables = page.locator(".rl-scroll")
        assert not tables.evaluate_all("all => all.some(each => each.scrollWidth > each.clientWidth)"), path
