"""A new operator's mistakes in Chromium: each is named before it is saved, and what was typed stays."""

import pytest
from playwright.sync_api import expect

from tests import settings as base
from tests.admin.test_browser import fill, press
from tests.servers import wait_until
from tests.sites import Site

pytestmark = [pytest.mark.live, pytest.mark.browser]
SET_UP = """
from django.contrib.auth.models import Group, Permission, User
User.objects.create_superuser("operator", password="operator")
support = User.objects.create_user("support", password="support", is_staff=True)
support.user_permissions.set(Permission.objects.filter(codename__endswith="_override"))
User.objects.create_user("alice")
Group.objects.create(name="paying")
make_policy("global", "1200/min", routes=["/**"])
make_policy("codes", "15/min", routes=["/api/items"])
make_policy("health", "1/day", routes=["/health"], per=["ip"])
"""


@pytest.fixture(scope="module")
def web(tmp_path_factory):
    middleware = ["tests.support.console_site.strict_csp", *base.MIDDLEWARE]
    settings = {"ROOT_URLCONF": "tests.support.console_site", "RATELIMITS": {"TRUSTED_PROXY_COUNT": 1}}
    site = Site(tmp_path_factory.mktemp("effects"), MIDDLEWARE=middleware, TIME_ZONE="Europe/Oslo", **settings)
    site.set_up(SET_UP)
    with site.gunicorn("--threads", 4, "--keep-alive", 600, workers=1) as web:
        yield web


@pytest.fixture
def sign_in(web, chromium):
    with chromium.new_context(base_url=f"{web.url}/back-office/ratelimits/") as context:

        def sign_in(name, path):
            page = context.new_page()
            page.goto(path)
            fill(page, username=name, password=name)
            press(page, "Log in")
            return page

        yield sign_in


def test_a_mistyped_route(sign_in):
    page = sign_in("operator", "policy/add/")
    fill(page, name="search", routes="/serch", **{"limits-0-amount": "5", "limits-0-period": "min"})
    press(page, "Save and continue editing")
    expect(page.get_by_role("alert")).to_contain_text("Did you mean “/search”?")
    with page.expect_navigation():
        page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("Nothing has been saved yet")
    page.get_by_label("This is what I mean").check()
    press(page, "Save now")
    expect(page.locator(".field-what_it_does")).to_contain_text("matches no URL")
    fill(page, routes="/search")
    press(page, "Save and continue editing")
    expect(page.locator(".field-what_it_does")).to_contain_text("It limits requests to /search")


def test_support_means_to_raise_a_limit(sign_in):
    page = sign_in("support", "override/add/")
    fill(page, subject="alice", rate="100/min")
    page.get_by_label("Action").select_option(label="Set a different rate")
    page.get_by_label("Ends:").select_option(label="In 1 day")
    press(page, "Save")
    expect(page.get_by_role("alert")).to_contain_text("lowers this caller's limit under global from 1,200 per minute")
    page.get_by_label("Policy:").select_option(label="codes")
    press(page, "Save")
    expect(page.locator("#result_list tr", has_text="user:alice")).to_contain_text("codes")


def test_a_block_in_the_console(sign_in, web):
    scraper = {"X-Forwarded-For": "203.0.113.66"}
    assert web.flood("/health", 2, headers=scraper) == {200: 1, 429: 1}
    page = sign_in("operator", "policy/usage/?q=203.0.113.66")
    expect(page.get_by_role("form", name="Change a limit").get_by_label("Policy")).to_have_value("health")
    form = page.get_by_role("form", name="Block or exempt")
    expect(form).to_contain_text("Europe/Oslo")
    form.get_by_label("Action").select_option("block")
    form.get_by_label("Ends").fill("tomorow")
    form.get_by_label("Reason").fill("Scraping")
    form.get_by_role("button", name="Apply").click()
    expect(form).to_contain_text("'tomorow' is not a time")
    form.get_by_label("Ends").fill("1 hour")
    press(page, "Apply")
    for words in ("blocked under all policies, until", "Scraping"):
        expect(page.get_by_role("table", name="Overrides")).to_contain_text(words)
    wait_until(lambda: web.get("/search", headers=scraper).status == 403)


def test_a_block_of_the_operators_own_address(sign_in, web):
    page = sign_in("operator", "policy/usage/?q=127.0.0.0/8")
    form = page.get_by_role("form", name="Block or exempt")
    form.get_by_label("Action").select_option("block")
    form.get_by_role("button", name="Apply").click()
    expect(page.get_by_role("alert")).to_contain_text("This blocks your own address, 127.0.0.1")
    page.get_by_role("link", name="Cancel").click()
    expect(page.get_by_role("form", name="Change a limit")).to_be_visible()
    assert web.get("/back-office/login/").status == 200
