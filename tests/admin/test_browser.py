"""The pages of policies, tiers and overrides in Chromium, where the admin's own scripts run, under a strict CSP."""

import pytest
from playwright.sync_api import expect

from tests import settings as base
from tests.sites import Site

pytestmark = [pytest.mark.live, pytest.mark.browser]
SET_UP = """
from django.contrib.auth.models import Group, User
User.objects.create_superuser("operator", password="operator")
User.objects.create_user("alice")
Group.objects.create(name="paying")
make_policy("wide", "100/min", routes=["/api/**"])
"""
MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def signed_in(tmp_path_factory, chromium):
    middleware = ["tests.support.console_site.strict_csp", *base.MIDDLEWARE]
    site = Site(tmp_path_factory.mktemp("admin"), ROOT_URLCONF="tests.support.console_site", MIDDLEWARE=middleware)
    site.set_up(SET_UP)
    with site.gunicorn("--threads", 4, "--keep-alive", 600, workers=1) as web:
        page = chromium.new_page(base_url=f"{web.url}/back-office/ratelimits/")
        page.goto("policy/")
        fill(page, username="operator", password="operator")
        press(page, "Log in")
        yield page


@pytest.fixture
def page(signed_in):
    complaints = []
    signed_in.on("pageerror", lambda error: complaints.append(error))
    signed_in.on("console", lambda message: "Security Policy" in message.text and complaints.append(message.text))
    yield signed_in
    assert not complaints


def fill(page, **fields):
    for name, value in fields.items():
        page.locator(f"#id_{name}").fill(value)


def press(page, name):
    with page.expect_navigation():
        page.get_by_role("button", name=name, exact=True).click()


def open_section(page, title):
    page.locator("summary", has_text=title).click()


def pick(page, field, name):
    page.locator(f".field-{field} .select2-selection").click()
    page.locator(".select2-results").get_by_text(name, exact=True).click()


def test_a_policy_with_a_second_limit_for_a_tier(page):
    page.goto("tier/add/")
    fill(page, name="pro")
    page.get_by_label("paying").check()
    press(page, "Save")

    page.goto("policy/add/")
    page.get_by_text("Add another Limit").click()
    open_section(page, "Description")
    fill(page, name="search", description=MARKUP, routes="/search")
    for row, amount in enumerate(["5", "500"]):
        fill(page, **{f"limits-{row}-amount": amount, f"limits-{row}-period": "min"})
    page.locator("#id_limits-1-tier").select_option(label="pro")
    open_section(page, "Other policies")
    pick(page, "capped_by", "wide")
    press(page, "Save")
    expect(page.locator("#limits-1 .field-amount")).to_contain_text("at most 100")
    fill(page, **{"limits-1-amount": "50"})
    press(page, "Save")

    row = page.locator("#result_list tr", has_text="/search")
    for words in ("5 per minute", "pro: 50 per minute", MARKUP):
        expect(row).to_contain_text(words)
    row.locator(".action-select").check()
    page.locator("[name=action]").select_option("turn_off")
    with page.expect_navigation():
        page.locator("[name=index]").click()
    expect(row.locator(".field-state")).to_have_text("Off")


def test_an_override_and_its_history(page):
    page.goto("override/add/")
    fill(page, subject="user:Alice", rate="900/min", reason=MARKUP)
    page.locator("#id_action").select_option("rate")
    page.locator("#id_policy").select_option(label="wide")
    press(page, "Save and continue editing")
    expect(page.locator(".messagelist")).to_contain_text("user:alice: rate")
    page.locator(".historylink").click()
    for words in ('caller: "user:alice"', 'policy: "wide"', MARKUP):
        expect(page.locator("#change-history")).to_contain_text(words)


def test_a_file_is_previewed_imported_and_exported(page, tmp_path):
    (file := tmp_path / "policies.toml").write_text('[policies.uploads]\nlimits = ["7/day"]\n')
    page.goto("policy/import/")
    page.locator("#id_file").set_input_files(file)
    press(page, "Preview")
    expect(page.get_by_role("table", name="What would change")).to_contain_text('limits: ["7/day"]')
    press(page, "Apply these changes")
    expect(page.locator(".messagelist")).to_contain_text("Imported: 1 change.")
    with page.expect_download() as export:
        page.get_by_role("link", name="Export", exact=True).click()
    assert "[policies.uploads]" in export.value.path().read_text()


def test_a_stale_save_undoes_nothing(page):
    page.goto("policy/add/")
    fill(page, name="shared", routes="/health", **{"limits-0-amount": "60", "limits-0-period": "min"})
    press(page, "Save and continue editing")
    with page.context.browser.new_context(storage_state=page.context.storage_state()) as context:
        other = context.new_page()
        other.goto(page.url)
        other.get_by_text("Add another Limit").click()
        open_section(other, "When it refuses a request")
        fill(other, message="Theirs", **{"limits-0-amount": "600", "limits-1-amount": "9", "limits-1-period": "s"})
        press(other, "Save")
    open_section(page, "Description")
    open_section(page, "When it refuses a request")
    fill(page, description=MARKUP, message="Mine")
    press(page, "Save")
    for words in ('["60/min"] -> ["600/min", "9/s"]', "in place of the new ones: Error message."):
        expect(page.get_by_role("alert")).to_contain_text(words)
    page.get_by_text("Add another Limit").click()
    fill(page, **{"limits-2-amount": "7000", "limits-2-period": "day"})
    press(page, "Save")
    for words in ("600 per minute", "9 per second", "7,000 per day", MARKUP):
        expect(page.locator("#result_list tr", has_text="shared")).to_contain_text(words)
