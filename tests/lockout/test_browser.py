import pytest
from playwright.sync_api import expect

from tests.servers import free_port
from tests.sites import Site, WebServer
from tests.support.lockout import LOCKOUT, MODEL

pytestmark = [pytest.mark.live, pytest.mark.browser]
USERS = """
from django.contrib.auth.models import User
User.objects.create_superuser("support", password="right")
User.objects.create_superuser("alice", password="right")
"""


def test_support_unlocks_an_administrator_and_edits_the_rule(tmp_path, chromium):
    site = Site(tmp_path, AUTHENTICATION_BACKENDS=[LOCKOUT, MODEL], DEBUG=True)
    site.set_up(USERS)
    port = free_port()
    command = ["django", "runserver", "--noreload", f"127.0.0.1:{port}"]
    with WebServer(command, port, site) as server:
        alice, support = chromium.new_page(), chromium.new_page()

        def sign_in(page, name, password):
            page.goto(f"{server.url}/admin/login/")
            page.fill("#id_username", name)
            page.fill("#id_password", password)
            with page.expect_navigation():
                page.click("[type=submit]")

        for _ in range(5):
            sign_in(alice, "alice", "wrong")
        expect(alice.locator("main")).to_contain_text("You can try again at")
        alice.screenshot(path=tmp_path / "locked.png")

        sign_in(support, "support", "right")
        support.click("text=Locked accounts")
        support.check(".action-select")
        support.screenshot(path=tmp_path / "list.png")
        support.select_option("[name=action]", "unlock")
        support.click("[name=index]")
        expect(support.locator(".messagelist")).to_contain_text("Unlocked 1 account.")
        sign_in(alice, "alice", "right")
        expect(alice.locator("#user-tools")).to_contain_text("alice")

        support.click("text=Lockout rule")
        support.fill("#id_minutes", "30")
        support.click("[name=_save]")
        expect(support.locator(".messagelist")).to_contain_text("changed successfully")
        expect(support.locator("#id_minutes")).to_have_value("30")
        support.screenshot(path=tmp_path / "rule.png")
        support.click(".historylink")
        expect(support.locator("#content")).to_contain_text("minutes locked: 30")
