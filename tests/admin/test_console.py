import pytest
from django.contrib.auth import authenticate
from django.db import connection
from django.test.utils import CaptureQueriesContext

from ratelimits.lockout import lock_status
from ratelimits.models import Change, Override
from tests.helpers import make_policy, statuses
from tests.support.clients import url
from tests.support.commands import run

PAGES = ("activity", "quotas", "usage", "explain", "coverage", "docs", "status")
pytestmark = pytest.mark.usefixtures("console_site")
FILLED = {"q": "alice", "path": "/api/items", "caller": "alice"}


def open_all(client, query=FILLED):
    policies = client.get(url("policy_changelist"))
    return {policies.status_code, *(client.get(url(name), query).status_code for name in PAGES)}


def test_looking_needs_the_view_permission(staff, alice_client):
    assert open_all(alice_client) == {302}
    assert open_all(staff()) == {403}
    client = staff("view_policy")
    assert open_all(client) == open_all(client, {}) == {200}
    assert "Apply" not in client.get(url("usage"), FILLED).text


def test_each_action_needs_a_post_and_its_own_permission(staff, alice_client, settings):
    settings.AUTHENTICATION_BACKENDS = ["ratelimits.lockout.LockoutBackend", *settings.AUTHENTICATION_BACKENDS]
    make_policy("api", "1/hour", routes=["/api/**"])
    alice_client.get("/api/items")
    client, granted = staff(), []
    authenticate(username="alice", password="wrong")
    old = Override.objects.create(subject="10.0.0.1", action="block")
    form = {"q": "alice", "subject": "alice", "action": "block", "override": old.pk, "user": alice_client.user.pk}
    for name, permission, done in (
        ("reset", "reset_budget", lambda: alice_client.get("/api/items").status_code == 200),
        ("remove_override", "delete_override", lambda: not Override.objects.exists()),
        ("set_override", "add_override", lambda: alice_client.get("/api/items").status_code == 403),
        ("unlock", "unlock_signincounter", lambda: not lock_status(alice_client.user).failures),
    ):
        assert client.post(url(name), form).status_code == 403
        granted.append(permission)
        staff(*granted)
        assert client.get(url(name), form).status_code == 405
        assert not done()
        assert client.post(url(name), form).status_code == 302
        assert done()
    assert Change.objects.exclude(user_pk="").count() == 4
    # Shortening a block changes it, which the right to add one does not allow.
    assert "permission to change overrides" in client.post(url("set_override"), form | {"until": "1s"}).text
    assert Override.objects.get().expires_at is None


def test_nothing_shuts_a_superuser_out(admin_client, alice_client, count_in, redis_server):
    count_in(redis_server)
    make_policy("all", "1/day", per=[], routes=["/**"], on_outage="refuse")
    assert statuses(lambda: admin_client.get("/health"), 2) == [200, 429]
    assert open_all(admin_client) == {200}
    redis_server.stop()
    assert open_all(admin_client) == {200}
    assert admin_client.get("/health").status_code == 503
    for subject in ("0.0.0.0/0", "user:admin"):
        run("override", subject, "--block")
    assert admin_client.get("/health").status_code == 403
    assert open_all(admin_client) == {200}
    assert "cannot be reached" in admin_client.get(url("usage"), FILLED).text
    assert "Nothing was reset" in admin_client.post(url("reset"), FILLED, follow=True).text
    for override in Override.objects.all():
        admin_client.post(url("remove_override"), {"override": override.pk})
    assert not Override.objects.exists()


def test_the_way_back_in_from_a_shell(client):
    make_policy("all", "1/day", per=["ip"], routes=["/**"])
    run("override", "127.0.0.1", "--block")
    assert client.get("/back-office/login/").status_code == 403
    run("override", "127.0.0.1", "--remove")
    assert statuses(lambda: client.get("/back-office/login/"), 2) == [200, 429]
    run("override", "127.0.0.1", "--exempt", "--until", "1h")
    assert client.get("/back-office/login/").status_code == 200


@pytest.mark.slow
@pytest.mark.parametrize(
    "junk", ["<script>x", "team:<script>x", "\x00", "9" * 5000, "user:pk=" + "9" * 30, "²", "%ff", "::/0"]
)
def test_junk_is_shown_as_text_and_breaks_nothing(admin_client, junk):
    make_policy("all", "1/day", per=["ip", "route"], routes=["/search"])
    for name in ("q", "path", "caller", "method", "policy", "last", "p"):
        for page in ("activity", "usage", "explain"):
            response = admin_client.get(url(page), {"path": "/search", name: junk})
            assert (response.status_code, "<script>x" in response.text) == (200, False)
    for name in ("q", "subject", "action", "rate", "policy", "until", "reason", "override", "user"):
        form = {"q": "::1", "subject": "::1", "action": "rate", "rate": "1/s", name: junk}
        for action in ("reset", "set_override", "remove_override", "unlock"):
            response = admin_client.post(url(action), form)
            assert response.status_code in (200, 302) and "<script>x" not in response.text
    assert "<script>x" not in admin_client.get(url("usage"), {"q": "::1"}).text


def test_a_deleted_policys_refusals_are_not_taken_for_blocks(admin_client, alice_client):
    policy = make_policy("teams", "1/day", per=["team"], routes=["/api/**"])
    assert statuses(lambda: alice_client.get("/api/items"), 2) == [200, 429]
    assert "Recent refusals" in admin_client.get(url("usage"), FILLED).text
    policy.delete()
    assert "Recent refusals" not in admin_client.get(url("usage"), FILLED).text


def test_pages_say_when_limits_are_off(admin_client, alice_client, settings):
    settings.RATELIMITS = {"ENABLED": False}
    for name in PAGES:
        assert "turned off" in admin_client.get(url(name), FILLED).text


def test_queries_do_not_grow_with_policies_overrides_or_callers(admin_client, alice_client, client, django_user_model):
    def queries(numbers):
        for number in numbers:
            make_policy(f"p{number}", "1/hour", routes=["/api/**"], tiers={"pro": ["2/hour"]})
            run("override", "alice", "--rate", "1/hour", "--policy", f"p{number}")
            client.force_login(django_user_model.objects.create_user(f"u{number}"))
            for caller in (client, alice_client):
                statuses(lambda: caller.get("/api/items"), 2)  # noqa: B023
        with CaptureQueriesContext(connection) as captured:
            assert open_all(admin_client) == {200}
        return len(captured)

    assert queries(range(2)) == queries(range(2, 12))
