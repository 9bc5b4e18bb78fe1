import re

import pytest
from django.core.management import CommandError

from tests.helpers import make_policy, statuses
from tests.support.clients import url
from tests.support.commands import run

pytestmark = pytest.mark.usefixtures("console_site")


def test_each_policy_applies_or_has_its_reason(alice_client):
    everywhere = {"routes": ["/**"]}
    make_policy("export", "2/hour")
    make_policy("edge", "9/hour", per=["ip"], **everywhere)
    make_policy("off", "1/hour", mode="off", **everywhere)
    make_policy("excluding", "1/hour", exclude=["/api/**"], **everywhere)
    make_policy("guests", "1/hour", who="anonymous", **everywhere)
    make_policy("keys", "1/hour", per=["api_key"], **everywhere)
    make_policy("replaced", "1/hour", replaced_by=["export"], **everywhere)
    make_policy("writes", "1/hour", routes=["POST /api/**"])
    make_policy("elsewhere", "1/hour", routes=["/search"])
    make_policy("contact", "1/hour")
    lines = run("explain", "get", "https://example.com/api/export?x=1", "alice").splitlines()
    assert {
        "Allowed now.",
        "edge 9/hour per ip - before authentication route /**",
        "export 2/hour per user_or_ip 2 of 2 after DRF has authenticated named by the view",
        "off It is off.",
        "excluding It excludes /api/**.",
        "guests It is only for anonymous callers.",
        "keys It counts per api_key, which this caller has not got.",
        "replaced It is replaced by export.",
        "writes Its route POST /api/** is for other methods.",
        "elsewhere None of its routes matches.",
        "contact It has no routes, and the view does not name it.",
    } <= set(lines)
    assert "keys 1/hour per api_key" in run("explain", "GET", "/api/export", "alice", "api_key:any")


def test_the_outcome_is_what_the_request_then_gets(client):
    make_policy("item", "1/hour", per=["ip", "url:id"], routes=["/api/items/{id}"])
    make_policy("trial", "1/hour", mode="shadow", routes=["/**"])
    seen = []
    for path in ("/api/items/7", "/api/items/007", "/api/items/8", "/contact", "block", "/health"):
        if path == "block":
            run("override", "127.0.0.1", "--block")
            continue
        outcome = run("explain", "GET", path, "127.0.0.1").splitlines()[3]
        seen.append(status := client.get(path).status_code)
        assert outcome.startswith("Allowed" if status == 200 else f"Refused ({status})")
    assert seen == [200, 429, 200, 503, 403]


def test_any_key_is_the_users_own_token(alice_client):
    make_policy("keys", "1/hour", per=["api_key"], routes=["/api/**"])
    alice_client.get("/api/items")
    assert "add api_key:any" in run("explain", "GET", "/api/items", "alice")
    assert "Refused (429) by keys" in run("explain", "GET", "/api/items", "alice", "api_key:any")
    assert "Allowed now" in run("explain", "GET", "/api/items", "alice", "api_key:another")


def test_a_view_that_may_pick_its_scope_is_covered_by_its_usual_one(alice_client):
    make_policy("export", "1/hour")
    assert statuses(lambda: alice_client.get("/audited"), 2) == [200, 429]
    assert "Refused (429) by export" in run("explain", "GET", "/audited", "alice")
    assert "- `GET,POST /audited`" in run("docs")


def coverage(admin_client):
    """The text of each row and note of the coverage page."""
    parts = re.findall(r"<tr>.*?</tr>|<p.*?</p>", admin_client.get(url("coverage")).text, re.DOTALL)
    return [" ".join(re.sub("<.*?>", " ", part).split()) for part in parts]


def test_nothing_applies_where_no_entry_point_is(settings, admin_client):
    make_policy("all", "1/hour", routes=["/**"])
    settings.MIDDLEWARE = settings.MIDDLEWARE[:-1]
    assert "there is no RateLimitMiddleware" in run("explain", "GET", "/search")
    rows = coverage(admin_client)
    assert "/api/items GET, POST all" in rows, rows
    assert "/search any Not limited" in rows


@pytest.mark.parametrize(("method", "path"), [("FETCH", "/"), ("GET", "http://[bad"), ("GET", "/" * 3000)])
def test_bad_input_is_refused(method, path):
    with pytest.raises(CommandError, match=r"is not a|at most"):
        run("explain", method, path)


def test_coverage_flags_gaps_strays_and_missing_policies(admin_client):
    make_policy("writes", "1/hour", routes=["POST /api/**", "/gone", "DELETE /api/items"])
    make_policy("mail", "1/hour", routes=["/plugins/mail/**", "/api/items/7"])
    make_policy("trial", "1/hour", mode="shadow", routes=["/search"])
    assert set(coverage(admin_client)) >= {
        "/api/items POST writes",
        "/api/items GET Not limited",
        "/api/items/7 GET mail",
        "/plugins/mail/logs/{id} any mail",
        "/search any Not limited trial shadow",
        "The policy contact does not exist, but views name it: /contact",
        "The policy export does not exist, but views name it: /api/export, /audited",
    }, coverage(admin_client)
    strays = [row for row in coverage(admin_client) if row.startswith(("writes ", "mail ", "trial "))]
    assert strays == ["writes /gone", "writes DELETE /api/items"]
