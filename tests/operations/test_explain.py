import pytest
from django.core.management import CommandError

from ratelimits.operations.coverage import coverage
from ratelimits.rules.cache import get_rules
from tests.console.kit import run
from tests.helpers import make_policy, statuses

pytestmark = pytest.mark.usefixtures("site")


def test_each_policy_applies_or_has_its_reason(alice):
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
        "edge 9/hour per ip - early, before authentication route /**",
        "export 2/hour per user_or_ip 2 of 2 late, once DRF has authenticated named by the view",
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


def test_any_key_is_the_users_own_token(alice):
    make_policy("keys", "1/hour", per=["api_key"], routes=["/api/**"])
    alice.get("/api/items")
    assert "add api_key:any" in run("explain", "GET", "/api/items", "alice")
    assert "Refused (429) by keys" in run("explain", "GET", "/api/items", "alice", "api_key:any")
    assert "Allowed now" in run("explain", "GET", "/api/items", "alice", "api_key:another")


def test_a_view_that_may_pick_its_scope_is_covered_by_its_usual_one(alice):
    make_policy("export", "1/hour")
    assert statuses(lambda: alice.get("/audited"), 2) == [200, 429]
    assert "Refused (429) by export" in run("explain", "GET", "/audited", "alice")
    assert "- `GET,POST /audited`" in run("docs")


def test_nothing_applies_where_no_door_is(settings):
    make_policy("all", "1/hour", routes=["/**"])
    settings.MIDDLEWARE = settings.MIDDLEWARE[:-1]
    assert "there is no RateLimitMiddleware" in run("explain", "GET", "/search")
    limited = {row.path for row in coverage(get_rules().matcher).rows if row.is_limited}
    assert "/api/items" in limited
    assert "/search" not in limited


@pytest.mark.parametrize(("method", "path"), [("FETCH", "/"), ("GET", "http://[bad"), ("GET", "/" * 3000)])
def test_bad_input_is_refused(method, path):
    with pytest.raises(CommandError, match=r"is not a|at most"):
        run("explain", method, path)


def test_coverage_flags_gaps_strays_and_missing_policies():
    make_policy("writes", "1/hour", routes=["POST /api/**", "/gone", "DELETE /api/items"])
    make_policy("mail", "1/hour", routes=["/plugins/mail/**", "/api/items/7"])
    make_policy("trial", "1/hour", mode="shadow", routes=["/search"])
    found = coverage(get_rules().matcher)
    rows = {str(row): (row.is_limited, [policy.name for policy in row.policies]) for row in found.rows}
    assert rows["POST /api/items"] == (True, ["writes"])
    assert rows["GET /api/items"] == (False, [])
    assert rows["GET /api/items/7"] == rows["/plugins/mail/logs/{id}"] == (True, ["mail"])
    assert rows["/search"] == (False, ["trial"])
    assert [str(route) for _, route in found.stray_routes] == ["/gone", "DELETE /api/items"]
    assert (found.missing["contact"], found.missing["export"]) == (["/contact"], ["/api/export", "/audited"])
