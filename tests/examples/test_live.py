"""The example sites with their own settings, on real servers."""

import json
import os
import re
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from tests.servers import Server, free_port, wait_until
from tests.sites import ROOT, Site

pytestmark = pytest.mark.live


def on_redis(name, folder, module_redis, **settings):
    """The site, set up, and its users' tokens."""
    settings["PASSWORD_HASHERS"] = ["django.contrib.auth.hashers.MD5PasswordHasher"]
    site = Site(folder, f"testproject.{name}.settings", RATELIMITS={"TIMEOUT": 10}, **settings)
    site.env |= {"DEMO_DIR": str(folder), "REDIS_URL": module_redis.url}
    site.manage("demo", "--no-serve")
    printed = site.python("""
        import json
        from testproject.demo.catalogue import tokens
        from tests.support.commands import command

        command("check")
        print(json.dumps(tokens()))
    """)
    return site, json.loads(printed)


def test_the_control_panel_on_gunicorn_and_redis(tmp_path, module_redis):
    site, tokens = on_redis("controlpanel", tmp_path, module_redis, STREAM_PAUSE=600)
    alice = {"Authorization": f"Token {tokens['alice']}"}

    def sign_in(server, password):
        return server.request("POST", "/api/auth/sign-in", json={"username": "carol", "password": password}).status

    with site.gunicorn("--threads", 8, workers=2) as server:
        assert server.flood("/api/domains/whois", 100, headers=alice) == {200: 60, 429: 40}
        exports = [server.get("/api/reports/export", headers=alice, preload_content=False) for _ in range(8)]
        assert [each.status for each in exports] == [200] * 5 + [429] * 3
        assert {each.headers["Retry-After"] for each in exports if each.status == 429} == {"1"}
        assert [sign_in(server, "wrong") for _ in range(3)] == [400] * 3
    assert module_redis.client.keys("controlpanel:*")
    with site.gunicorn(workers=1) as one, site.gunicorn(workers=1) as another:
        assert [sign_in(one, "wrong"), sign_in(another, "wrong"), sign_in(one, "demo")] == [400, 423, 423]


def test_monitoring_on_gunicorn_and_redis(tmp_path, module_redis):
    site, tokens = on_redis("monitoring", tmp_path, module_redis)
    alice, bob = ({"Authorization": f"Token {tokens[name]}"} for name in ("alice", "bob"))
    with site.gunicorn("--preload", workers=2) as server:
        assert server.flood("/api/v1/billing", 20, headers=alice) == {403: 20}
        assert server.flood("/api/v1/hosts", 150, headers=bob) == {200: 100, 429: 50}
        assert server.get("/api/v1/hosts", headers=alice).data == b'{"message": "Too Many Attempts."}'
        wrong = {"email": "alice@example.com", "password": "wrong"}
        assert server.flood("/login", 20, method="POST", json=wrong) == {422: 5, 429: 15}
    assert module_redis.client.keys("monitoring:*")


def test_hosting_on_gunicorn_and_redis(tmp_path, module_redis):
    site, tokens = on_redis("hosting", tmp_path, module_redis)
    alice = {"Authorization": f"Token {tokens['alice']}"}
    with site.gunicorn("--preload", workers=2) as server:
        assert server.flood("/api/v2/vps/1/console", 30, headers=alice) == {200: 10, 429: 20}
        rebuilds = server.flood(
            "/api/v2/vps/1/actions/rebuild", 20, method="POST", headers=alice, json={"image": "debian"}
        )
        assert rebuilds == {202: 1, 429: 19}
        assert server.flood("/api/v2/domains", 300, headers=alice) == {200: 250, 429: 50}
        refusal = server.request("POST", "/mcp", headers=alice, json={"id": 7})
        assert (refusal.status, refusal.json()["id"], refusal.headers["X-RateLimit-Remaining"]) == (429, 7, "0")
    assert module_redis.client.keys("hosting:*")


def demo_environment(folder):
    unwanted = ("DJANGO_SETTINGS_MODULE", "REDIS_URL")
    return {name: value for name, value in os.environ.items() if name not in unwanted} | {"DEMO_DIR": str(folder)}


def manage(folder, *arguments):
    command = [sys.executable, ROOT / "manage.py", *arguments]
    done = subprocess.run(command, env=demo_environment(folder), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def password_in(output):
    return re.search(r"Password: (\w+)", output)[1]


@pytest.mark.browser
def test_a_visitor_is_refused_raises_the_limit_and_keeps_the_edit(tmp_path, chromium):
    port = free_port()
    command = [sys.executable, ROOT / "manage.py", "demo", "--port", port]
    with Server(command, port, tmp_path, env=demo_environment(tmp_path)) as demo:
        password = password_in(demo.log())
        page = chromium.new_page()
        page.goto(f"http://127.0.0.1:{port}/")
        contact = page.locator('[data-path="/api/contact"]')
        contact.get_by_role("button", name="Drain").click()
        expect(contact).to_contain_text(re.compile(r"0 of 5 left\s+429\s+Wait \d+ s"))
        expect(page.locator("#response")).to_contain_text("HOSTPANEL_RATE_LIMITED")

        with page.expect_popup() as opened:
            contact.get_by_role("link").click()
        admin = opened.value
        admin.get_by_label("Username").fill("operator")
        admin.get_by_label("Password").fill(password)
        admin.get_by_role("button", name="Log in").click()
        admin.locator('[name="limits-0-amount"]').fill("77")
        admin.locator('[name="_save"]').click()

        def passes():
            contact.get_by_role("button", name="Send").click()
            return re.search(r"of 77 left\s+200", contact.inner_text())

        wait_until(passes)
        expect(contact.get_by_role("link")).to_contain_text("77/60s")

    assert password_in(manage(tmp_path, "demo", "--no-serve")) == password
    assert "77/60s sliding" in manage(tmp_path, "ratelimits", "export")
    assert "answered 200" in manage(tmp_path, "traffic", "--seconds", "0.5")
    activity = manage(tmp_path, "ratelimits", "activity")
    assert "strict" in activity and "ip:203.0.113.99" in activity.partition("BANNED UNTIL")[2]


@pytest.mark.browser
def test_the_usage_bar_shows_what_the_models_answers_cost(tmp_path, chromium):
    port, settings = free_port(), {"DJANGO_SETTINGS_MODULE": "testproject.monitoring.settings"}
    command = [sys.executable, ROOT / "manage.py", "demo", "--port", port]
    with Server(command, port, tmp_path, env=demo_environment(tmp_path) | settings):
        page = chromium.new_page()
        page.goto(f"http://127.0.0.1:{port}/")
        bar, ask = page.locator("#usage"), page.locator('[data-path="/ai/ask"]')
        expect(bar).to_contain_text("0 of 2,000 used")
        ask.get_by_role("button", name="Send").click()
        expect(bar).not_to_contain_text("2,000 left")
        answer = page.locator("#response").inner_text().partition("\n\n")[2]
        expect(bar.locator("meter")).to_have_attribute("value", str(4 + len(answer.split())))
        page.get_by_label("Call as").select_option(label="carol, with a token")
        expect(bar).to_contain_text("0 of 500 used")
