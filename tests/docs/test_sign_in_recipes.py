"""The recipes for a CAPTCHA and for mail about a lock, as the page has them, do what their text says."""

import re
import sys
from types import ModuleType

import pytest
from celery import Task
from django.apps import apps
from django.contrib.auth.models import User
from django.db import connection
from django.test import Client

from ratelimits.lockout import lock_status, recent_failures
from ratelimits.models import SignInEvent
from ratelimits.signals import account_locked
from tests.support.commands import import_policies
from tests.support.lockout import LOCKOUT, MODEL
from tests.support.manual import block

PAGE = "docs/recipes.md"
LOGIN = "/accounts/login/"


@pytest.fixture
def load(transactional_db, settings, monkeypatch, tmp_path, alice):
    """Turns lockout on. The value makes a module of the block that holds some text."""
    (tmp_path / "registration").mkdir()
    (tmp_path / "registration/login.html").write_text("{{ form }}")
    settings.TEMPLATES = [settings.TEMPLATES[0] | {"DIRS": [tmp_path]}]
    settings.AUTHENTICATION_BACKENDS = [LOCKOUT, MODEL]

    def load(name, holding):
        module = ModuleType(name)
        monkeypatch.setitem(sys.modules, name, module)
        exec(block(PAGE, "python", holding), vars(module))
        return module

    return load


@pytest.fixture
def solve(load, settings):
    """Follows the CAPTCHA recipe. The value gives the fields that answer a page's CAPTCHA."""
    settings.INSTALLED_APPS = [*settings.INSTALLED_APPS, "captcha"]
    challenges = apps.get_model("captcha.CaptchaStore")
    load("shop.forms", "class SignInForm")
    settings.ROOT_URLCONF = load("shop.urls", "captcha.urls")

    def solve(page):
        key = re.search(r'name="captcha_0" value="(\w+)"', page.text)[1]
        assert Client().get(f"/captcha/image/{key}/")["Content-Type"] == "image/png"
        return {"captcha_0": key, "captcha_1": challenges.objects.get(hashkey=key).response}

    with connection.schema_editor() as editor:
        editor.create_model(challenges)
    yield solve
    with connection.schema_editor() as editor:
        editor.delete_model(challenges)


def sign_in(name, password, address="192.0.2.1", **fields):
    return Client(REMOTE_ADDR=address).post(LOGIN, {"username": name, "password": password, **fields})


def asks(page):
    return 'name="captcha_1"' in page.text


def without_key(page):
    return re.sub(r"[0-9a-f]{40}", "", page.text)


def test_an_ordinary_visitor_sees_no_captcha(solve):
    pages = [Client().get(LOGIN), sign_in("", ""), sign_in("a\0", "x"), sign_in("a" * 5000, "x")]
    pages += [sign_in("alice", "mistyped") for _ in range(2)]
    assert [(page.status_code, asks(page)) for page in pages] == [(200, False)] * 6
    assert sign_in("alice", "right").status_code == 302


def test_no_password_is_checked_until_the_captcha_is_solved(solve, alice, bob, monkeypatch):
    for number in range(3):
        sign_in("alice", "wrong", f"198.51.100.{number}")
    with monkeypatch.context() as patch:
        patch.setattr(User, "check_password", lambda *args: pytest.fail("The password was checked."))
        page = sign_in("alice", "right")
        assert asks(page)
        assert without_key(page) == without_key(sign_in("alice", "wrong"))
        assert asks(sign_in(" alice ", "right"))
        assert asks(sign_in("\N{FULLWIDTH LATIN SMALL LETTER A}lice", "right"))
        page = sign_in("alice", "right", **solve(page) | {"captcha_1": "not it"})
        assert "Invalid CAPTCHA" in page.text
    assert lock_status(alice).failures == 3
    assert sign_in("bob", "right").status_code == 302
    answer = solve(page)
    assert sign_in("alice", "right", **answer).status_code == 302
    assert "Invalid CAPTCHA" in sign_in("alice", "right", **answer).text


def test_an_invented_name_gets_the_same_pages(solve):
    def guess(name, address):
        pages = [sign_in(name, "wrong", address) for _ in range(4)]
        pages.append(sign_in(name, "wrong", address, **solve(pages[-1])))
        assert sign_in(name, "wrong", address, **solve(pages[-1])).status_code == 423
        assert [asks(page) for page in pages] == [False, False, False, True, True]
        return [without_key(page).replace(name, "") for page in pages]

    assert guess("alice", "192.0.2.1") == guess("nobody", "192.0.2.2")


@pytest.mark.slow
def test_an_address_and_then_the_site_come_under_attack(solve, clock):
    for number in range(10):
        sign_in(f"user{number}", "wrong")
    assert asks(Client(REMOTE_ADDR="192.0.2.1").get(LOGIN))
    assert not asks(Client().get(LOGIN))
    for number in range(10, 200):
        sign_in(f"user{number}", "wrong", f"198.51.100.{number}")
    assert recent_failures().site == 200
    assert sign_in("alice", "right", "203.0.113.1", **solve(Client().get(LOGIN))).status_code == 302
    clock.tick(3700)
    assert not asks(Client().get(LOGIN))


def test_the_owner_gets_one_mail_a_day_from_a_worker(load, settings, monkeypatch, clock, mailoutbox, request):
    settings.ROOT_URLCONF = "tests.support.lockout_site"
    settings.RATELIMITS = {"TRUSTED_PROXY_COUNT": 1}
    import_policies(block(PAGE, "toml", "policies.lock-mail"))
    tasks = load("shop.tasks", "def send_lock_mail")
    request.addfinalizer(lambda: account_locked.disconnect(tasks.queue_lock_mail))
    queue = []

    def enqueue(task, user_pk):
        # A worker may start at once, so the log must already hold the failure that locked the account.
        failures = SignInEvent.objects.for_user(User(pk=user_pk)).filter(outcome="failed")
        assert sum(event.count for event in failures) % 5 == 0
        queue.append((task, user_pk))

    monkeypatch.setattr(Task, "delay", enqueue)

    def lock(name, addresses):
        for address in addresses:
            headers = {"User-Agent": "Call 555-0100", "X-Forwarded-For": address}
            answer = Client(headers=headers).post("/admin/login/", {"username": name, "password": "wrong"})
        assert answer.status_code == 423

    def work():
        task, user_pk = queue.pop()
        task(user_pk)

    lock("nobody", ["203.0.113.1"] * 5)
    assert not queue
    lock("alice", ["192.0.2.1"] * 3 + ["192.0.2.2", "2001:db8::1%call-555-0100"])
    assert not mailoutbox
    work()
    [mail] = mailoutbox
    assert mail.to == ["alice@example.com"]
    assert "555" not in mail.body
    assert {"3 from 192.0.2.1", "1 from 192.0.2.2"} < set(mail.body.splitlines())
    assert len(mail.body.splitlines()) == 4

    clock.tick(1000)
    lock("alice", ["192.0.2.3"] * 5)
    work()
    assert len(mailoutbox) == 1
    clock.tick(86_400)
    lock("alice", ["192.0.2.4"] * 5)
    work()
    assert mailoutbox[1].body.splitlines()[1:] == ["5 from 192.0.2.4"]
