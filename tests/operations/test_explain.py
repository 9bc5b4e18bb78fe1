import pytest
from django.core.management import CommandError
from django.test import Client
from django.urls import path

from ratelimits.throttling import PolicyThrottle
from tests.helpers import make_policy, statuses
from tests.support.clients import token, url
from tests.support.commands import run
from tests.support.examples import install
from tests.support.lockout import fail, sign_in
from tests.support.urlconfs import api, urlconf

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
    lines = run("explain", "get", "https://example.com/api/export?x=1", "alice", "--credential", "session").splitlines()
    assert {
        "It depends on the IP address.",
        "Nothing else would refuse it now.",
        "the IP address ip:ADDRESS Needed for: edge. Give the address that the request comes from.",
        "edge 9 per hour; counted per IP address - Before authentication Its route /** matches.",
        "export 2 per hour; counted per user (or IP address, if not signed in) 2 of 2 After authentication "
        "The view names it.",
        "off It is off.",
        "excluding It excludes /api/**.",
        "guests It is only for anonymous callers.",
        "keys It counts per API key, and this request has none.",
        "replaced It is replaced by export.",
        "writes Its route POST /api/** is for other methods.",
        "elsewhere None of its routes matches.",
        "contact It has no routes, and the view does not name it.",
    } <= set(lines)
    assert "keys 1 per hour; counted per API key" in run("explain", "GET", "/api/export", "alice", "api_key:any")


def test_nothing_is_asked_for_a_policy_that_is_replaced(alice_client):
    make_policy("export", "2/hour")
    make_policy("guests", "1/hour", per=["body:email"], routes=["/api/**"], replaced_by=["export"])
    assert "Allowed now." in run("explain", "POST", "/api/export", "alice").splitlines()


@pytest.mark.parametrize("per", ["body:email", "header:X-Team"])
def test_what_a_policy_needs_is_not_needed_for_the_one_that_it_replaces(per):
    make_policy("export", "2/hour", per=[per])
    make_policy("general", "1/hour", routes=["/api/**"], replaced_by=["export"])
    answer = run("explain", "POST", "/api/export", "127.0.0.1")
    assert "Needed for: export." in answer
    assert "general It is replaced by export." in answer


def size(request):
    return len(request.POST.get("prompt", ""))


def test_a_cost_is_worked_out_on_the_body_that_is_given_or_assumed(settings, client):
    settings.RATELIMITS = {"COSTS": {"size": f"{__name__}.size"}}
    make_policy("tokens", "10/hour", cost="size", routes=["/search"])
    client.post("/search", {"prompt": "seven.."})
    answer = run("explain", "POST", "/search", "127.0.0.1")
    assert "Allowed now. This assumes no body and no other headers." in answer
    assert " 3 of 10 " in answer
    assert "Refused (429) by tokens" in run("explain", "POST", "/search", "127.0.0.1", "--body", "prompt=four")


def test_an_override_for_an_address_that_was_not_given_is_an_assumption():
    run("override", "203.0.113.5", "--block")
    assert "assumes no override" in run("explain", "GET", "/search")
    assert "Allowed: no policy applies." in run("explain", "GET", "/search", "127.0.0.1").splitlines()


def team_in_header(request):
    return request.headers.get("X-Team")


def test_an_answer_that_rests_on_a_key_function_states_its_assumption(settings, client):
    settings.RATELIMITS = {"KEYS": {"team": f"{__name__}.team_in_header"}}
    make_policy("teams", "9/hour", per=["team"], routes=["/search"])
    make_policy("general", "1/hour", routes=["/search"], replaced_by=["teams"])
    client.get("/search")
    outcome = run("explain", "GET", "/search", "127.0.0.1").splitlines()[3]
    assert outcome.startswith("Refused (429) by general") and outcome.endswith("This assumes no other headers.")
    assert "Allowed now." in run("explain", "GET", "/search", "127.0.0.1", "--header", "X-Team: acme")
    assert "Refused (429) by general" in run("explain", "GET", "/search", "127.0.0.1", "--header", "X-Team:")


def test_the_outcome_is_what_the_request_then_gets(client):
    make_policy("item", "1/hour", per=["ip", "url:id"], routes=["/api/items/{id}"])
    make_policy("trial", "1/hour", mode="shadow", routes=["/**"])
    seen = []
    for each in ("/api/items/7", "/api/items/007", "/api/items/8", "/contact", "block", "/health"):
        if each == "block":
            run("override", "127.0.0.1", "--block")
            continue
        outcome = run("explain", "GET", each, "127.0.0.1").splitlines()[3]
        seen.append(status := client.get(each).status_code)
        assert outcome.startswith("Allowed" if status == 200 else f"Refused ({status})")
    assert seen == [200, 429, 200, 503, 403]


def test_any_key_is_the_users_own_token(alice_client):
    make_policy("keys", "1/hour", per=["api_key"], routes=["/api/**"])
    alice_client.get("/api/items")
    lines = run("explain", "GET", "/api/items", "alice").splitlines()
    assert lines[3:5] == ["It depends on how the user signs in.", "Browser session: Allowed: no policy applies."]
    assert lines[5].startswith("Token or API key: Refused (429) by keys")
    assert "Refused (429) by keys" in run("explain", "GET", "/api/items", "alice", "api_key:any")
    assert "Allowed now" in run("explain", "GET", "/api/items", "alice", "api_key:another")


def test_a_view_that_may_pick_its_scope_is_covered_by_its_usual_one(alice_client):
    make_policy("export", "1/hour")
    assert statuses(lambda: alice_client.get("/audited"), 2) == [200, 429]
    assert "Refused (429) by export" in run("explain", "GET", "/audited", "alice")
    assert "- `GET,POST /audited`" in run("docs")


def test_a_view_that_picks_its_scope_by_the_user_is_asked_about_that_user(settings, alice_client):
    def get_throttles(view):
        view.throttle_scope = "members" if view.request.user.is_authenticated else "guests"
        return [PolicyThrottle()]

    settings.ROOT_URLCONF = urlconf(path("picky", api(get_throttles=get_throttles)))
    make_policy("members", "1/hour")
    assert statuses(lambda: alice_client.get("/picky"), 2) == [200, 429]
    assert "Refused (429) by members" in run("explain", "GET", "/picky", "alice")


def test_a_block_misses_a_token_that_the_view_does_not_read(alice_client):
    run("override", "alice", "--block")
    assert alice_client.get("/search").status_code == 200
    text = run("explain", "GET", "/search", "alice", "--credential", "token")
    assert "Allowed: no policy applies." in text
    assert "does not read that credential" in text


def test_a_block_needs_no_address(alice):
    make_policy("members", "1/hour", per=["ip", "user"], routes=["/search"])
    run("override", "alice", "--block", "--policy", "members")
    assert "Refused (403) by members" in run("explain", "GET", "/search", "alice")


def test_it_asks_for_the_body_and_for_what_only_the_site_can_find(settings, client):
    install("monitoring", settings)
    client.post("/forgot-password", {"email": "ada@example.com"})
    assert "It depends on the body." in run("explain", "POST", "/forgot-password")
    assert "Refused (429) by password-reset" in run(
        "explain", "POST", "/forgot-password", "--body", "email=Ada@example.com"
    )
    assert "no body" in run("explain", "POST", "/ai/ask", "team:acme")
    assert "as in pending_account:VALUE" in run("explain", "POST", "/two-factor", "::1")
    assert "Allowed now." in run("explain", "POST", "/two-factor", "::1", "pending_account:7", "--credential", "none")
    assert "It depends on who sends it." in run("explain", "GET", "/api/v1/hosts", "team:acme")
    assert "who sends it" in run("explain", "GET", "/api/v1/hosts", "--header", "Authorization: Token x")


def test_a_function_of_the_address_gets_the_address_that_was_given(settings, alice):
    install("hosting", settings)
    settings.RATELIMITS |= {"TRUSTED_PROXY_COUNT": 1}
    Client().get("/api/v2/vps/1/console", REMOTE_ADDR="10.0.0.1", **token(alice))
    given = "GET", "/api/v2/vps/1/console", "alice", "10.0.0.1", "api_key:any"
    assert "9 of 10" in run("explain", *given, "--header", "X-Forwarded-For: 192.0.2.1")
    assert "vps-console" not in (shown := run("usage", "alice"))
    assert "function for client needs a real request" in shown


def test_it_follows_the_policys_choice_for_an_outage(client, count_in, redis_server):
    count_in(redis_server)
    make_policy("strict", "9/hour", per=[], routes=["/search"], on_outage="refuse")
    redis_server.stop()
    assert client.get("/search").status_code == 503
    assert "Refused (503) by strict" in run("explain", "GET", "/search")


def heading(*arguments):
    return run("explain", *arguments).splitlines()[3]


@pytest.mark.parametrize("typed", ["example.com/api/items/7", "localhost:8000/api/items/7", "/api/items/{id}"])
def test_a_url_with_no_scheme_and_a_pattern_get_the_real_answer(client, typed):
    make_policy("items", "1/hour", per=["ip"], routes=["/api/items/{id}"])
    assert statuses(lambda: client.get("/api/items/7"), 2) == [200, 429]
    outcome = heading("GET", typed, "127.0.0.1")
    assert outcome.startswith("Refused (429) by items")
    assert outcome.endswith("This assumes the path /api/items/1.") == ("{" in typed)


def test_a_locked_accounts_sign_in_is_refused(lockout_site, client):
    fail(client)
    assert sign_in(client, "right").status_code == sign_in(client, "right", path="/basic/").status_code == 423
    assert heading("POST", "/token/", "alice").startswith("Refused (423)")
    assert heading("POST", "/token/", "--body", "username=alice").startswith("Refused (423)")
    assert heading("GET", "/basic/", "alice", "--credential", "password").startswith("Refused (423)")
    assert heading("POST", "/token/", "--body", "username=bob").startswith("Allowed")
    assert "not locked" in heading("POST", "/token/")


def test_it_says_when_the_path_or_method_is_not_the_sites():
    assert heading("GET", "example.com/api/itemz").startswith("No such page")
    assert "code only for GET, POST" in run("explain", "GET", "DELETE /api/items")


def test_what_is_typed_reaches_no_url(admin_client, alice_client):
    make_policy("agents", "1/hour", per=["header:x-agent"], routes=["/search"])
    Client().get("/search", headers={"X-Agent": "secret"})
    page = admin_client.post(url("explain"), {"path": "/search", "headers": "X-Agent: secret"})
    assert (page.status_code, "Refused (429) by agents" in page.text) == (200, True)
    assert admin_client.post(url("explain"), {"path": "/reset/secret?token=secret"}).status_code == 200
    key = alice_client.user.auth_token.key
    for body in ("", "{}"):
        for address in ("", "junk"):
            form = {"path": "/search", "caller": key, "body": body, "address": address}
            assert key not in admin_client.post(url("explain"), form).text


@pytest.mark.parametrize(
    "junk", ["<script>x", "\x00", "é: é", "{" * 9999, "Host: [", "Content-Type: a;b*=c'd'%e", "none"]
)
@pytest.mark.parametrize("name", ["address", "credential", "headers", "body", "path"])
def test_junk_is_shown_as_text(admin_client, name, junk):
    make_policy("all", "1/day", per=["body:a", "header:host"], routes=["/api/**"])
    form = {"method": "POST", "path": "/api/items", "body": "{}", name: junk}
    page = admin_client.post(url("explain"), form, follow=True)
    assert (page.status_code, "<script>x" in page.text) == (200, False)


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        (["/api/items", "alice"], "Give the method first"),
        (["GET", "http://[bad"], "is not a path"),
        (["GET", "/" * 3000], "at most"),
        (["GET", "/", "10.0.0.0/8"], "one IP address"),
        (["GET", "/", "--header", "secret"], "Line 1 of the headers"),
        (["GET", "/", "--credential", "session"], "Name the user"),
    ],
)
def test_bad_input_is_refused(arguments, error):
    with pytest.raises(CommandError, match=error):
        run("explain", *arguments)
