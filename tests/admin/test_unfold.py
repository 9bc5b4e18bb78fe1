"""An operator's jobs in Chromium under django-unfold, and how our pages look there and in Django's own admin."""

import pytest
from playwright.sync_api import expect

from tests import settings as base
from tests.admin.test_browser import fill, open_section, pick, press
from tests.servers import wait_until
from tests.sites import Site
from tests.support.lockout import LOCKOUT, MODEL

pytestmark = [pytest.mark.live, pytest.mark.browser]
SET_UP = """
from django.contrib.auth import authenticate
from django.contrib.auth.models import Group, User
from ratelimits.models import Override, Tier
User.objects.create_superuser("operator", password="operator")
for name in ("alice", "bob", "carol"):
    User.objects.create_user(name)
    for _ in range(5):
        authenticate(username=name, password="wrong")
make_policy("search", "2/day", routes=["/search"], per=["ip"])
make_policy("wide", "1000/min", "9000/hour", "20000/day", routes=["/api/**"])
Override.objects.create(subject="192.0.2.9", action="block", policy=make_policy("old", "1/s", routes=["/contact"]))
Tier.objects.create(name="pro", groups=[Group.objects.create(name="paying").name])
"""
PAGES = [
    *("policy/", "policy/add/", "policy/1/change/", "policy/1/history/", "policy/1/delete/", "policy/import/?starter"),
    *("activity/", "usage/?q=203.0.113.1", "usage/?q=carol", "policy/explain/?method=GET&path=/search"),
    *("policy/coverage/", "policy/docs/", "policy/status/"),
    *("override/", "override/add/", "tier/", "tier/add/", "change/", "lockoutrule/", "signincounter/"),
]
in_both_admins = pytest.mark.parametrize("theme", ["unfold", "django"])


def caller(last):
    return {"X-Forwarded-For": f"203.0.113.{last}"}


def serve(folder, chromium, *themes):
    site = Site(
        folder,
        INSTALLED_APPS=[*themes, *base.INSTALLED_APPS],
        AUTHENTICATION_BACKENDS=[LOCKOUT, MODEL],
        ROOT_URLCONF="tests.support.console_site",
        RATELIMITS={"TRUSTED_PROXY_COUNT": 1, "TIMEOUT": 10},
    )
    site.set_up(SET_UP)
    with site.gunicorn("--threads", 4, "--keep-alive", 600, workers=1) as web:
        web.flood("/search", 3, headers=caller(1))
        page = chromium.new_page(base_url=f"{web.url}/back-office/ratelimits/")
        page.goto("policy/")
        fill(page, username="operator", password="operator")
        with page.expect_navigation():
            page.keyboard.press("Enter")
        yield web, page


@pytest.fixture(scope="module")
def unfold(tmp_path_factory, chromium):
    yield from serve(tmp_path_factory.mktemp("unfold"), chromium, "unfold")


@pytest.fixture(scope="module")
def django(tmp_path_factory, chromium):
    yield from serve(tmp_path_factory.mktemp("django"), chromium)


@pytest.fixture
def theme():
    return "unfold"


@pytest.fixture
def web(request, theme):
    return request.getfixturevalue(theme)[0]


@pytest.fixture
def page(request, theme):
    page, errors = request.getfixturevalue(theme)[1], []
    page.on("pageerror", lambda error: errors.append(error))
    page.set_viewport_size({"width": 1280, "height": 800})
    page.emulate_media(color_scheme="light")
    page.goto("../")
    yield page
    assert not errors


def follow(page, *links):
    for name in links:
        with page.expect_navigation():
            page.locator("#main").get_by_role("link", name=name, exact=True).first.click()


def look_up(page, text):
    follow(page, "Look up a caller")
    page.locator("#content [name=q]:visible").fill(text)
    press(page, "Look up")


def run_action(page, row, action):
    page.locator("#result_list tr", has_text=row).locator(".action-select").check()
    page.locator("[name=action]").select_option(action)
    press(page, "Run")


def test_add_a_policy_and_turn_it_off(web, page):
    follow(page, "Policies")
    page.get_by_title("Add policy").click()
    page.get_by_text("Add another Limit").click()
    fill(page, name="health", routes="/health")
    for row, (amount, period) in enumerate([("1", "min"), ("5", "day")]):
        fill(page, **{f"limits-{row}-amount": amount, f"limits-{row}-period": period})
    open_section(page, "Other policies")
    pick(page, "capped_by", "wide")
    press(page, "Save")
    expect(page.locator("#result_list tr", has_text="/health")).to_contain_text("5 per day")
    wait_until(lambda: web.get("/health").status == 429)
    run_action(page, "/health", "turn_off")
    wait_until(lambda: web.get("/health").status == 200)


@in_both_admins
def test_an_action_that_lifts_a_block_asks_first(page):
    follow(page, "Policies")
    page.locator("#result_list tr", has_text="old").locator(".action-select").check()
    page.locator("[name=action]").select_option("shadow")
    with page.expect_navigation():
        page.locator("button[name=index]").click()
    expect(page.get_by_role("alert")).to_contain_text("the 1 block under it blocks nothing")
    press(page, "Change the mode")
    expect(page.locator("#result_list tr", has_text="old")).to_contain_text("Shadow")


def test_the_warning_on_a_groups_delete_page_stands_out(page):
    page.goto("../auth/group/1/delete/")
    expect(page.get_by_role("alert")).not_to_have_css("background-color", "rgba(0, 0, 0, 0)")


def test_explain_a_request(page):
    follow(page, "Policies", "Explain a request")
    page.locator("[name=path]").fill("/search")
    page.locator("[name=caller]").fill("ip:203.0.113.1")
    press(page, "Explain")
    expect(page.locator("#content")).to_contain_text("429")


def test_look_up_a_caller_and_reset_a_budget(web, page):
    assert web.flood("/search", 3, headers=caller(2)) == {200: 2, 429: 1}
    look_up(page, "203.0.113.2")
    with page.expect_navigation():
        page.get_by_role("button", name="Reset search").click()
    assert web.get("/search", headers=caller(2)).status == 200


def test_block_a_caller(web, page):
    look_up(page, "203.0.113.3")
    form = page.locator("form:has(option[value=block])")
    form.locator("[name=action]").select_option("block")
    with page.expect_navigation():
        form.get_by_role("button", name="Apply").click()
    wait_until(lambda: web.get("/search", headers=caller(3)).status == 403)


@in_both_admins
def test_pressing_enter_blocks_nobody(page):
    page.goto("override/add/")
    fill(page, subject="bob")
    with page.expect_navigation():
        page.keyboard.press("Enter")
    expect(page.locator("#content")).to_contain_text("This field is required")
    page.goto("usage/?q=bob")
    form = page.get_by_role("form", name="Block or exempt")
    form.get_by_label("Reason").press("Enter")
    expect(form.locator("[name=action]:invalid")).to_be_focused()
    page.goto("override/?q=bob")
    expect(page.locator("#result_list .field-who")).to_have_count(0)


def test_unlock_from_the_list_and_from_a_callers_page(page):
    look_up(page, "alice")
    with page.expect_navigation():
        page.get_by_role("button", name="Unlock").click()
    page.goto("../")
    follow(page, "Locked accounts")
    run_action(page, "bob", "unlock")
    expect(page.locator("#result_list .field-who")).to_have_text(["carol"])


def test_import_and_export(page):
    follow(page, "Policies", "Import")
    expect(page.get_by_role("heading", level=1)).to_have_text("Import policies")
    fill(page, text='[policies.items]\nroutes = ["/api/items"]\nlimits = ["7/day"]\n')
    press(page, "Preview")
    press(page, "Apply these changes")
    with page.expect_download() as export:
        page.get_by_role("link", name="Export", exact=True).click()
    assert "[policies.items]" in export.value.path().read_text()


@in_both_admins
def test_every_page_fits_a_phone(page):
    page.set_viewport_size({"width": 390, "height": 800})
    for path in PAGES:
        assert page.goto(path).ok, path
        expect(page.locator("#content")).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") <= 390, path
        cells = page.locator("#result_list td")
        assert not cells.evaluate_all("cells => cells.some(cell => cell.scrollHeight > cell.clientHeight + 1)"), path


@in_both_admins
def test_the_console_takes_the_themes_colours(page):
    def style(selector, name):
        return page.locator(selector).first.evaluate(f"element => getComputedStyle(element).{name}")

    follow(page, "Activity")
    wait_until(lambda: page.reload() and page.locator(".rl-chart .rl-refused").count())
    assert len({style(".rl-chart .rl-allowed", "fill"), style(".rl-chart .rl-refused", "fill"), "rgb(0, 0, 0)"}) == 3
    assert style(".rl-page a", "color") != style(".rl-page", "color")
    light = style(".rl-note", "backgroundColor")
    page.emulate_media(color_scheme="dark")
    page.reload()
    expect(page.locator(".rl-note").first).not_to_have_css("background-color", light)


@in_both_admins
def test_a_bad_edit_and_a_deletion_are_undone_in_three_clicks(web, page):
    def undo(link):
        page.goto("../")
        follow(page, "History")
        follow(page, link)
        press(page, "Apply these changes")
        expect(page.get_by_text("The change has been undone.")).to_be_visible()

    page.goto("policy/2/change/")
    fill(page, **{"limits-0-amount": "999"})
    press(page, "Save")
    page.goto("policy/2/history/")
    undo("Revert")
    page.goto("policy/3/delete/")
    with page.expect_navigation():
        page.get_by_role("button", name="Yes").click()
    undo("Restore")
    expect(page.locator("#result_list tbody tr").first).to_contain_text("192.0.2.9")
    page.goto("policy/")
    expect(page.locator("#result_list tr", has_text="/api/**")).to_contain_text("1,000 per minute")
