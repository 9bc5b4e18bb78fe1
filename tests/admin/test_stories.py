"""An operator's bad day on four workers: once in Chromium under a strict CSP, and once from a shell."""

import re
from collections import Counter

import pytest
from playwright.sync_api import expect

from tests import settings as base
from tests.servers import Redis, wait_until
from tests.sites import Site

pytestmark = pytest.mark.live

SET_UP = """
from django.contrib.auth.models import User
from rest_framework.authtoken.models import Token
User.objects.create_superuser("operator", password="operator")
Token.objects.create(user=User.objects.create_user("alice", "alice@example.com"), key="alice")
make_policy("api", "5/day", routes=["/api/items"])
make_policy("search", "10/day", routes=["/search"], per=["ip"])
make_policy("contact", "1/day")
make_policy("export", "1/day")
"""
ALICE = {"Authorization": "Token alice"}
SCRAPER, VISITOR = ({"X-Forwarded-For": f"203.0.113.{last}"} for last in (66, 7))
TRIAL = '[policies.trial]\nmode = "shadow"\nroutes = ["/health"]\nlimits = ["3/day"]\n'


def start(folder, **settings):
    middleware = ["tests.support.console_site.strict_csp", *base.MIDDLEWARE]
    limits = {"TRUSTED_PROXY_COUNT": 1, "TIMEOUT": 10}
    site = Site(folder, ROOT_URLCONF="tests.support.console_site", MIDDLEWARE=middleware, RATELIMITS=limits, **settings)
    site.set_up(SET_UP)
    return site


def until_all(web, path, status, headers):
    """Each worker takes a change up within two seconds."""
    wait_until(lambda: web.flood(path, 16, headers=headers) == {status: 16})


@pytest.fixture(scope="module")
def shell(tmp_path_factory):
    site = start(tmp_path_factory.mktemp("shell"))
    with site.gunicorn("--preload") as web:
        web.folder = site.folder
        yield web, lambda *arguments: re.sub(" +", " ", site.manage("ratelimits", *arguments).stdout)


def test_shell_a_customer_gets_429s(shell):
    web, run = shell
    assert web.flood("/api/items", 20, headers=ALICE) == {200: 5, 429: 15}
    request_id = web.get("/api/items", headers=ALICE).json()["requestId"]
    wait_until(lambda: "api enforce 5 16 0" in run("activity"))
    assert re.search("Caller: user:alice.*api 5/day 0 of 5", run("usage", request_id), re.S)
    assert "Refused (429) by api" in run("explain", "GET", "/api/items", "alice")
    run("reset", "alice@example.com")
    assert web.flood("/api/items", 20, headers=ALICE) == {200: 5, 429: 15}
    run("override", "alice", "--rate", "9999/day", "--policy", "api", "--until", "2h")
    until_all(web, "/api/items", 200, ALICE)


def test_shell_a_scraper_hammers_one_endpoint(shell):
    web, run = shell
    assert web.flood("/search", 200, headers=SCRAPER) == {200: 10, 429: 190}
    # By policy, since the customer of another story on this site may have been refused more often.
    wait_until(
        lambda: re.search(r"Refused most\n.*\n ip:203.0.113.66 search 190 429", run("activity", "--policy", "search"))
    )
    run("override", "203.0.113.66", "--block", "--until", "1d")
    until_all(web, "/search", 403, SCRAPER)
    assert web.get("/search", headers=VISITOR).status == 200


def test_shell_a_new_limit_goes_live_without_hurting(shell):
    web, run = shell
    file = web.folder / "trial.toml"
    file.write_text(TRIAL)
    run("import", file)

    def shows_whom():
        assert web.flood("/health", 16, headers=VISITOR) == {200: 16}
        return re.search(r"ip:203.0.113.7 trial \d+ would refuse", run("activity", "--policy", "trial"))

    wait_until(shows_whom)
    assert "trial" not in run("docs")
    file.write_text(TRIAL.replace("shadow", "enforce"))
    run("import", file)
    until_all(web, "/health", 429, VISITOR)
    assert "3 per day" in run("docs")
    assert "all processes of this machine" in run("status")


@pytest.fixture(scope="module")
def browser(tmp_path_factory, chromium):
    folder = tmp_path_factory.mktemp("browser")
    # Chromium holds idle connections open, and gunicorn must not close one just as a client reuses it.
    options = "--preload", "--threads", 2, "--keep-alive", 600
    with (
        Redis(folder) as redis,
        start(folder, CACHES={"default": redis.cache}).gunicorn(*options) as web,
    ):
        page, complaints = chromium.new_page(), Counter()
        page.on("console", lambda message: complaints.update([message.text] * ("Security Policy" in message.text)))
        page.goto(f"{web.url}/back-office/ratelimits/policy/")
        page.get_by_label("Username").fill("operator")
        page.get_by_label("Password").fill("operator")
        page.get_by_role("button", name="Log in").click()
        yield web, page
        assert not complaints


def open_tab(page, name):
    page.get_by_role("navigation", name="Rate limits").get_by_role("link", name=name).click()
    page.wait_for_load_state()


def reload_until(page, locator, meanwhile=lambda: None):
    wait_until(lambda: (meanwhile(), page.reload()) and locator.count())


@pytest.mark.browser
def test_browser_a_customer_gets_429s(browser):
    web, page = browser
    assert web.flood("/api/items", 20, headers=ALICE) == {200: 5, 429: 15}
    open_tab(page, "Look up a caller")
    page.get_by_label("request ID").fill(web.get("/api/items", headers=ALICE).json()["requestId"])
    with page.expect_navigation():
        page.keyboard.press("Enter")
    reload_until(page, page.get_by_text("0 of 5 left"))
    page.get_by_role("button", name="Reset api").click()
    expect(page.get_by_text("5 of 5 left")).to_be_visible()
    assert web.flood("/api/items", 20, headers=ALICE) == {200: 5, 429: 15}
    page.reload()
    page.get_by_label("Rate, such as").fill("9999/day")
    page.get_by_role("form", name="Change a limit").get_by_role("button", name="Apply").click()
    expect(page.get_by_role("table", name="Overrides")).to_contain_text("own rate 9999/day under api, until")
    expect(page.get_by_text("9,994 of 9,999 left")).to_be_visible()
    until_all(web, "/api/items", 200, ALICE)


@pytest.mark.browser
def test_browser_a_scraper_hammers_one_endpoint(browser):
    web, page = browser
    assert web.flood("/search", 200, headers=SCRAPER) == {200: 10, 429: 190}
    open_tab(page, "Activity")
    page.goto(f"{page.url}?policy=search")  # The customer of another story may have been refused more often.
    worst = page.get_by_role("table", name="Refused most").locator("tbody tr").first
    reload_until(page, worst.get_by_role("cell", name="190", exact=True))
    worst.get_by_role("link", name="ip:203.0.113.66").click()
    form = page.get_by_role("form", name="Block or exempt")
    form.get_by_label("Action").select_option("block")
    form.get_by_role("button", name="Apply").click()
    expect(page.get_by_role("table", name="Overrides")).to_contain_text("blocked")
    until_all(web, "/search", 403, SCRAPER)
    assert web.get("/search", headers=VISITOR).status == 200


@pytest.mark.browser
def test_browser_a_new_limit_goes_live_without_hurting(browser):
    web, page = browser
    page.goto(f"{web.url}/back-office/ratelimits/policy/add/")
    for name, value in {"name": "trial", "routes": "/health", "limits-0-amount": "3", "limits-0-period": "day"}.items():
        page.locator(f"#id_{name}").fill(value)
    page.locator("#id_mode").select_option("shadow")
    page.get_by_role("button", name="Save", exact=True).click()
    open_tab(page, "Activity")

    def nobody_is_hurt():
        assert web.flood("/health", 16, headers=VISITOR) == {200: 16}

    row = page.get_by_role("table", name="Refused most").get_by_role(
        "row", name=re.compile("203.0.113.7.*would refuse")
    )
    reload_until(page, row, nobody_is_hurt)
    page.get_by_role("button", name="Enforce trial").click()
    until_all(web, "/health", 429, VISITOR)
    for tab in ("Explain a request", "Coverage", "Status", "Public page"):
        open_tab(page, tab)
    expect(page.get_by_text("3 per day")).to_be_visible()
