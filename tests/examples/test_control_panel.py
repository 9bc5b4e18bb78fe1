"""The control panel's published limits."""

import pytest
from django.core import checks
from django.core.management import CommandError, call_command
from django.db import IntegrityError, transaction

from ratelimits.models import Limit, Policy
from tests.support.clients import T0, Caller, budget, hang_up, wait
from tests.support.commands import import_policies
from tests.support.examples import install

SIGN_IN = "POST /api/auth/sign-in"
RIGHT = {"username": "carol", "password": "demo"}
WRONG = {"username": "carol", "password": "wrong"}


@pytest.fixture(autouse=True)
def _site(db, settings, clock):
    install("controlpanel", settings)


def check_refusal(response, policy, limit, seconds):
    assert response.status_code == 429
    assert (response.json()["code"], response.json()["policy"]) == ("HOSTPANEL_RATE_LIMITED", policy)
    assert (budget(response), wait(response)) == ((limit, 0), seconds)


@pytest.mark.slow
def test_global_covers_every_request_but_the_health_probe():
    visitor = Caller()
    assert visitor.send("GET /no-such-page").status_code == 404
    check_refusal(visitor.drain(1199, "GET /api/servers"), "global", 1200, 60)
    check_refusal(visitor.send("POST /api/contact"), "global", 1200, 60)
    probe = visitor.send("GET /health")
    assert probe.status_code == 200
    assert "X-RateLimit-Limit" not in probe


@pytest.mark.parametrize(
    ("policy", "limit", "first", "others"),
    [
        ("auth", 15, "POST /api/auth/one-time-code", ["POST /api/auth/reset-password", SIGN_IN]),
        ("upstream", 60, "GET /api/domains/whois", ["POST /api/domains/register"]),
        ("strict", 5, "POST /api/contact", ["POST /api/guest-checkout"]),
        ("ssh-keys", 20, "POST /api/ssh-keys", ["DELETE /api/ssh-keys/1"]),
        ("plugin-default", 120, "GET /api/plugins/backup/status", []),
        ("plugin-strict", 20, "GET /api/plugins/backup/search", []),
        ("plugin-heavy", 6, "POST /api/plugins/backup/reindex", []),
    ],
)
def test_a_policy_is_one_budget_for_its_endpoints_and_each_user(policy, limit, first, others, clock):
    alice = Caller("alice")
    check_refusal(alice.drain(limit, first), policy, limit, 60)
    for request in others:
        check_refusal(alice.send(request, RIGHT), policy, limit, 60)
    check_refusal(Caller("alice", "192.0.2.2", session=True).send(first), policy, limit, 60)
    assert budget(Caller("bob").send(first)) == (limit, limit - 1)
    assert alice.send("GET /api/ssh-keys").status_code == 200
    clock.tick(60)
    assert budget(alice.send(first)) == (limit, limit - 1)


def test_without_a_credential_the_address_is_counted():
    Caller().drain(5, "POST /api/contact")
    assert Caller(address="192.0.2.2").send("POST /api/contact").status_code == 200
    assert Caller("alice").send("POST /api/contact").status_code == 200


def test_the_window_slides_in_six_steps(clock):
    alice = Caller("alice")
    clock.tick(7)
    assert alice.repeat(2, "POST /api/contact") == {200: 2}
    clock.tick(18)
    assert wait(alice.drain(3, "POST /api/contact")) == 35
    clock.tick(34.8)
    assert wait(alice.send("POST /api/contact")) == 1
    clock.tick(0.2)
    refusal = alice.drain(2, "POST /api/contact")
    assert (wait(refusal), refusal["X-RateLimit-Reset"]) == (20, str(T0 + 80))


def test_global_counts_what_a_named_policy_refuses():
    alice = Caller("alice")
    assert alice.repeat(10, "POST /api/contact") == {200: 5, 429: 5}
    assert budget(alice.send("GET /api/servers")) == (1200, 1189)


@pytest.mark.slow
def test_plugins_have_a_budget_each_and_a_named_tier_replaces_the_default():
    alice = Caller("alice")
    alice.drain(6, "POST /api/plugins/backup/reindex")
    alice.drain(20, "GET /api/plugins/backup/search")
    alice.drain(120, "GET /api/plugins/backup/status")
    assert budget(alice.send("POST /api/plugins/firewall/reindex")) == (6, 5)
    assert budget(alice.send("GET /api/plugins/firewall/search")) == (20, 19)
    assert budget(alice.send("GET /api/plugins/firewall/status")) == (120, 119)


def test_five_exports_and_migrations_run_at_once():
    alice = Caller("alice")
    running = [alice.send(each) for each in ["GET /api/reports/export"] * 3 + ["POST /api/migrations/run"] * 2]
    assert [each.status_code for each in running] == [200] * 5
    check_refusal(alice.send("GET /api/reports/export"), "concurrent", 5, 1)
    running.append(Caller("bob").send("GET /api/reports/export"))
    hang_up(running.pop(0))
    running.append(alice.send("POST /api/migrations/run"))
    assert [each.status_code for each in running] == [200] * 6
    hang_up(*running)


@pytest.mark.slow
def test_three_streams_per_plugin_on_top_of_the_routes_tier():
    alice = Caller("alice")
    streams = [alice.send("GET /api/plugins/backup/logs") for _ in range(3)]
    check_refusal(alice.send("GET /api/plugins/backup/logs"), "plugin-stream", 3, 1)
    streams += [alice.send("GET /api/plugins/firewall/logs"), Caller("bob").send("GET /api/plugins/backup/logs")]
    assert [each.status_code for each in streams] == [200] * 5
    hang_up(*streams)
    alice.drain(117, "GET /api/plugins/backup/status")
    check_refusal(alice.send("GET /api/plugins/backup/logs"), "plugin-default", 120, 60)


def test_the_admins_sign_in_shares_the_auth_budget():
    visitor = Caller()
    assert visitor.repeat(14, "POST /api/auth/one-time-code") == {200: 14}
    assert visitor.post("/admin/login/", WRONG).status_code == 200
    check_refusal(visitor.post("/admin/login/", WRONG), "auth", 15, 60)
    assert visitor.get("/admin/login/").status_code == 200


@pytest.mark.parametrize("amount", [1201, 0, -1])
class TestALimitAboveGlobalOrNotPositive:
    def test_the_import_refuses_it(self, amount):
        with pytest.raises(CommandError, match="strict"):
            import_policies(f'[policies.strict]\ncapped_by = "global"\nlimits = ["{amount}/60s sliding"]')
        assert budget(Caller().send("POST /api/contact")) == (5, 4)

    @pytest.mark.slow
    def test_the_admin_refuses_it(self, amount, admin_client):
        assert set_amount(admin_client, "strict", amount).context["errors"]
        assert budget(Caller().send("POST /api/contact")) == (5, 4)
        assert set_amount(admin_client, "strict", 6).status_code == 302
        assert budget(Caller().send("POST /api/contact")) == (6, 4)

    def test_the_database_refuses_it_or_the_checks_fail(self, amount):
        call_command("ratelimits", "check")
        if amount < 1:
            with pytest.raises(IntegrityError), transaction.atomic():
                Limit.objects.filter(policy__name="strict").update(amount=amount)
            return
        Limit.objects.filter(policy__name="strict").update(amount=amount)
        with pytest.raises(CommandError):
            call_command("ratelimits", "check")
        errors = [each for each in checks.run_checks(databases=["default"]) if each.is_serious()]
        assert any("strict" in str(error) for error in errors)


def set_amount(client, policy, amount):
    """Submit the policy's form as the admin shows it, with another amount."""
    url = f"/admin/ratelimits/policy/{Policy.objects.get(name=policy).pk}/change/"
    context = client.get(url).context
    limits = context["inline_admin_formsets"][0].formset
    forms = [context["adminform"].form, limits.management_form, *limits.forms]
    data = {each.html_name: each.value() for form in forms for each in form if each.value() not in (None, False)}
    return client.post(url, data | {limits.forms[0]["amount"].html_name: amount})


def test_five_wrong_passwords_lock_the_account_for_fifteen_minutes(clock):
    assert Caller().repeat(5, SIGN_IN, WRONG) == {400: 4, 423: 1}
    clock.tick(600)
    for credentials in (RIGHT, WRONG):
        locked = Caller(address="192.0.2.2").send(SIGN_IN, credentials)
        assert (locked.status_code, locked.json()["code"], wait(locked)) == (423, "SIGN_IN_ACCOUNT_LOCKED", 300)
    clock.tick(300)
    assert Caller().send(SIGN_IN, RIGHT).status_code == 200


@pytest.mark.parametrize(("name", "most"), [("max_failed_attempts", 100), ("minutes", 1440)])
def test_the_lockout_rule_has_ranges(name, most):
    for value in (1, most):
        import_policies(f"[lockout]\n{name} = {value}")
    for value in (0, most + 1):
        with pytest.raises(CommandError, match=name):
            import_policies(f"[lockout]\n{name} = {value}")
