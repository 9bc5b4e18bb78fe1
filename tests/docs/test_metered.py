"""The code of "Metered APIs", and the recipes for task queues, do what their pages say."""

import sys
from datetime import UTC, datetime, timedelta
from types import ModuleType, SimpleNamespace

import django
import pytest
from celery import Celery
from celery.contrib.testing.app import setup_default_app
from celery.contrib.testing.worker import start_worker
from celery.signals import task_retry
from django.contrib.admin.models import LogEntry
from django.contrib.auth.models import User
from django.db.models import F
from django.urls import path
from django.utils import timezone

from ratelimits import charge, peek, reset, settle
from ratelimits.models import UsageRecord
from ratelimits.signals import budget_low
from tests.helpers import make_policy
from tests.servers import wait_until
from tests.support.clients import hang_up, left
from tests.support.commands import import_policies
from tests.support.internals import instead_of_waiting
from tests.support.manual import block, read_blocks

pytestmark = pytest.mark.django_db


@pytest.fixture
def module(monkeypatch):
    def make(name, code=""):
        monkeypatch.setitem(sys.modules, name, made := ModuleType(name))
        exec(code, vars(made))
        return made

    return make


def generate(prompt):
    if prompt == "down":
        raise ConnectionError
    return ((word.upper(), 1000) for word in prompt.split())


@pytest.fixture
def billing(module, settings, monkeypatch, client, alice):
    """The page's app. Each user is a team, and each word of a prompt is answered with 1,000 tokens."""
    monkeypatch.setattr(User, "team_id", property(lambda user: user.pk), raising=False)
    app = module("billing")
    vars(module("billing.assistant")).update(generate=generate, Unavailable=ConnectionError)
    module("billing.models").Team = User
    headings = ["Charging an estimate", "Settling the true cost", "Warning before the limit", "Pacing your own calls"]
    blocks = [each for each in read_blocks("docs/metered.md") if each.heading in headings]
    for each in (each for each in blocks if each.language == "python"):
        name = each.file.removeprefix("billing/").removesuffix(".py")
        setattr(app, name, module(f"billing.{name}", each.code))
    module("billing.urls").urlpatterns = [path("api/chat", app.views.chat)]
    settings.ROOT_URLCONF, settings.RATELIMITS = "billing.urls", app.settings.RATELIMITS
    import_policies("".join(each.code for each in blocks if each.language == "toml"))
    client.force_login(alice)
    yield app
    budget_low.disconnect(app.receivers.warn_team)


def test_from_the_estimate_to_the_next_month(billing, client, alice, mailoutbox, clock):
    def chat(words):
        return client.post("/api/chat", {"prompt": " ".join("a" * words)})

    client.force_login(alice)  # At the clock's time.
    response = chat(2)
    assert (left(response), response.getvalue()) == (9500, b"AA")
    next(iter(response := chat(2)))
    hang_up(response)
    assert (peek("tokens", key=alice.pk).remaining, mailoutbox) == (7000, [])
    chat(6).getvalue()
    assert [(mail.to, mail.body) for mail in mailoutbox] == [([alice.email], "1000 of 10000 are left.")]
    assert billing.tasks.summarize(alice.pk, "a b c") == "ABC"
    assert chat(1).status_code == 429
    clock.tick(timedelta(days=31))
    billing.tasks.summarize(alice.pk, "a " * 8)
    assert [mail.body for mail in mailoutbox[1:]] == ["2000 of 10000 are left."]


def test_errors_cost_nothing_and_a_user_with_no_team_gets_nothing(billing, client, alice, monkeypatch):
    assert [client.post("/api/chat", {"prompt": each}).status_code for each in ("", "down")] == [400, 502]
    with pytest.raises(ConnectionError):
        billing.tasks.summarize(alice.pk, "down")
    assert (peek("tokens", key=alice.pk).remaining, UsageRecord.objects.exists()) == (10_000, False)
    monkeypatch.setattr(User, "team_id", None)
    assert client.post("/api/chat", {"prompt": "a"}).status_code == 403


def test_an_invoice_with_overage(billing, module, alice, clock):
    invoices = module("invoices", block("docs/metered.md", "python", "def overage_in_cents"))
    billing.tasks.summarize(alice.pk, "a b c")
    reset("tokens", key=alice.pk)
    billing.tasks.summarize(alice.pk, "a b")
    clock.move_to(february := datetime(2030, 2, 1, tzinfo=UTC))
    billing.tasks.summarize(alice.pk, "a")
    assert invoices.overage_in_cents(alice.pk, february) == 90


def test_prepaid_credit(billing, module, settings, alice, clock):
    # A table with a number and a time stands in for the site's accounts.
    accounts = LogEntry.objects.annotate(credit=F("action_flag"), closed_at=F("action_time"))
    LogEntry.objects.create(pk=alice.pk, user=alice, action_flag=5000, action_time=timezone.now())
    sys.modules["billing.models"].Account = SimpleNamespace(objects=accounts)
    code = block("docs/metered.md", "python", "def close_periods")
    credit = module("credit", code.replace("credit=F", "action_flag=F").replace("closed_at=until", "action_time=until"))
    settings.RATELIMITS |= {"PLANS": {"team": "credit.plan"}}
    billing.tasks.summarize(alice.pk, "a b c")
    for days in (0, 31, 10):
        clock.tick(timedelta(days=days))
        credit.close_periods(accounts.get())
        assert peek("tokens", key=alice.pk).remaining == 2000
    assert accounts.get().credit == 2000


def test_calls_to_a_partner_reach_its_rate(billing, clock, monkeypatch):
    instead_of_waiting(monkeypatch, clock.tick)
    began, partner = timezone.now(), SimpleNamespace(translate=lambda text: (timezone.now() - began).total_seconds())
    assert list(billing.partner.translate_all(partner, "a" * 30)) == pytest.approx(
        [n / 10 for n in range(30)], abs=0.002
    )


@pytest.mark.slow
def test_a_celery_worker_waits_for_a_near_turn_and_retries_for_a_far_one(module, mailoutbox, monkeypatch):
    def note_retry(reason, **arguments):
        countdowns.append(reason.when)

    monkeypatch.delenv("DJANGO_SETTINGS_MODULE")  # Or Celery would close the test's database connection.
    make_policy("mail-provider", "5/s bucket burst 1", per=[])
    charge("mail-provider")
    countdowns = []
    task_retry.connect(note_retry)
    app = Celery(broker="memory://", backend="cache+memory://", set_as_current=False)
    with setup_default_app(app):  # Or later tests would register their tasks with a closed app.
        app.conf.update(broker_transport_options={"polling_interval": 0.05}, worker_hijack_root_logger=False)
        send_receipt = module("shop_tasks", block("docs/recipes.md", "python", "def send_receipt(self")).send_receipt
        with start_worker(app, perform_ping_check=False, loglevel="WARNING"):
            for result in [send_receipt.delay("ann@example.com") for _ in range(3)]:
                result.get(timeout=30, interval=0.05)
            assert (len(mailoutbox), countdowns) == (3, [])
            settle("mail-provider", cost=300)
            send_receipt.delay("bob@example.com")
            wait_until(lambda: countdowns)
    task_retry.disconnect(note_retry)
    assert len(mailoutbox) == 3
    assert 30 < countdowns[0] <= 61


def test_a_django_task_waits_for_a_near_turn_and_is_enqueued_for_a_far_one(
    module, settings, mailoutbox, clock, monkeypatch
):
    package = "django.tasks" if django.VERSION >= (6,) else "django_tasks"
    settings.TASKS = {"default": {"BACKEND": f"{package}.backends.dummy.DummyBackend"}}
    instead_of_waiting(monkeypatch, clock.tick)
    code = block("docs/recipes.md", "python", "django.tasks").replace("django.tasks", package)
    task = module("shop_tasks", code).send_receipt
    make_policy("mail-provider", "1/5s", "2/min", per=[])
    began = timezone.now()
    for address in "ann", "bob", "cy":
        task.call(address)
    [later] = task.get_backend().results
    assert (timezone.now() - began, later.task.run_after - began) == (timedelta(seconds=5), timedelta(seconds=60))
    clock.move_to(later.task.run_after)
    later.task.call(*later.args)
    assert [mail.to for mail in mailoutbox] == [["ann"], ["bob"], ["cy"]]
