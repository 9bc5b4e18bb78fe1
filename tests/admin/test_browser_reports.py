"""Explain, Coverage, History and the public page in Chromium, on the hosting site, as a new operator uses them."""

import re

import pytest
from playwright.sync_api import expect

from tests.servers import free_port
from tests.sites import Site, WebServer

pytestmark = [pytest.mark.live, pytest.mark.browser]
PHONE = {"width": 360, "height": 740}
SET_UP = """
from django.contrib.auth import authenticate
from django.contrib.auth.models import User
from django.core.management import call_command
call_command("demo", "--no-serve")
User.objects.create_superuser("olga", password="olga")
for _ in range(5):
    authenticate(username="bob", password="wrong")
"""


@pytest.fixture(scope="module")
def page(tmp_path_factory, chromium):
    folder, port = tmp_path_factory.mktemp("reports"), free_port()
    site = Site(
        folder,
        "testproject.hosting.settings",
        AUTHENTICATION_BACKENDS=["ratelimits.lockout.LockoutBackend", "django.contrib.auth.backends.ModelBackend"],
        PASSWORD_HASHERS=["django.contrib.auth.hashers.MD5PasswordHasher"],
    )
    site.env |= {"DEMO_DIR": str(folder), "REDIS_URL": ""}
    site.python(SET_UP)
    with WebServer(["django", "runserver", port, "--noreload", "--insecure"], port, site):
        page = chromium.new_page(base_url=f"http://127.0.0.1:{port}")
        page.goto("/admin/")
        page.get_by_label("Username").fill("olga")
        page.get_by_label("Password").fill("olga")
        press(page, "Log in")
        yield page


def press(page, name):
    with page.expect_navigation():
        page.get_by_role("button", name=name, exact=True).click()


def open_tab(page, name):
    page.goto("/admin/ratelimits/policy/")
    page.get_by_role("navigation", name="Rate limits").get_by_role("link", name=name).click()


def drain(page, path):
    page.goto("/")
    stop = page.locator(f'[data-path="{path}"]')
    stop.get_by_role("button", name="Drain").click()
    expect(stop.locator(".verdict")).to_have_text("429", timeout=90_000)  # It may take 300 requests.
    return stop


def test_explain_asks_for_what_it_needs_and_then_gives_the_real_answer(page):
    drain(page, "/api/v2/mail-relay/actions/unblock")
    open_tab(page, "Explain a request")
    page.get_by_label("Method").select_option("POST")
    page.get_by_label("Path or URL").fill("/api/v2/mail-relay/actions/unblock")
    page.get_by_label("Caller").fill("alice")
    press(page, "Explain")
    outcome = page.locator("#rl-outcome")
    expect(outcome).to_have_text("It depends on the IP address and the body.")
    page.get_by_role("link", name="The body").click()
    page.keyboard.type('{"sender": "shop@example.com"}')
    page.get_by_role("textbox", name="IP address").fill("127.0.0.1")
    press(page, "Explain")
    expect(outcome).to_contain_text(re.compile(r"Refused \(429\) by relay-unblocks .*6 days, 23 hours"))
    assert "shop" not in page.url
    page.get_by_label("Body").fill('{"sender": "news@example.com"}')
    press(page, "Explain")
    expect(outcome).to_have_text("Allowed now. This assumes no other headers.")


def test_coverage_says_who_is_limited(page):
    open_tab(page, "Coverage")
    expect(page.get_by_role("row", name="/mcp POST")).to_contain_text("Limited for everyone.")
    expect(page.get_by_role("row", name="/limits/ any")).to_contain_text("Not limited.")


def test_an_unlock_is_found_in_the_history_by_its_operator(page):
    page.goto("/admin/ratelimits/signincounter/")
    page.locator("#action-toggle").check()
    page.locator("[name=action]").select_option("unlock")
    with page.expect_navigation():
        page.locator("[name=index]").click()
    page.goto("/admin/ratelimits/change/")
    page.locator("#searchbar").fill("olga")
    press(page, "Search")
    expect(page.locator("#result_list tbody tr")).to_have_text([re.compile(r"olga\s*Unlocked\s*Account\s*user:bob")])


def test_the_public_page_fits_a_phone(page):
    open_tab(page, "Public page")
    expect(page.get_by_text("This is what your customers read at /limits.")).to_be_visible()
    with page.context.browser.new_context(viewport=PHONE) as phone:
        customer = phone.new_page()
        customer.goto(page.url.partition("/admin/")[0] + "/limits/")
        expect(customer.get_by_role("heading", name="Headers and refusals")).to_be_visible()
        assert customer.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]


def test_the_home_page_links_to_the_limit_that_refused(page):
    lookups = drain(page, "/api/v2/domains/availability")
    expect(lookups.locator(".left")).to_have_text("0 of 300 left")
    orders = page.locator('[data-path="/api/v2/orders"]')
    orders.get_by_role("button", name="Send").click()
    expect(orders.locator(".left")).to_contain_text("(another limit)")
    expect(drain(page, "/api/v2/orders").get_by_role("link")).to_contain_text("address:")
