"""Support staff paste whatever the customer sent, and find all that holds the customer back."""

import re
from html import unescape

import pytest
from django.contrib.auth.models import User
from django.core.management import CommandError
from django.test import Client
from freezegun import freeze_time

from ratelimits.models import Change, LockoutRule, Override, Policy
from tests.helpers import make_policy, statuses
from tests.support.clients import url
from tests.support.commands import run
from tests.support.examples import install
from tests.support.lockout import fail, sign_in

HEADER = "X-Refused-Request-Id"
ANOTHER_ID = "5d41402abc4b2a76b9719d911017c592"


def paste(client, text):
    response = client.post(url("usage"), {"q": text}, follow=True)
    assert response.status_code == 200
    return response


def words(response):
    return " ".join(unescape(re.sub("<[^>]*>", " ", response.text)).split())


@pytest.fixture
def refusal(console_site, alice_client):
    make_policy("api", "1/day", routes=["/api/**"])
    alice_client.get("/api/items")
    return alice_client.get("/api/items")


@pytest.mark.parametrize(
    "text",
    [
        "requestId: {id}",
        "requestId:{id}",
        '"requestId": "{id}",',
        "{body}",
        "HTTP/1.1 429\r\nX-Request-Id: {other}\r\nServer: 192.0.2.9\r\n{headers}\r\n\r\n{body}",
        "If you write to us about this, quote {id}.",
        "From: Alice <Alice@example.com>\nTo: help@example.org\nIt broke at 10:15:00.",
        "mailto:alice@example.com",
        "curl -H 'Authorization: Token {key}' https://example.org/api/items",
        "my id is {other}, and I am alice@example.com.",
    ],
)
def test_whatever_is_pasted_finds_the_caller(refusal, admin_client, alice, text):
    headers, key = refusal.serialize_headers().decode(), alice.auth_token.key
    text = text.format(id=refusal[HEADER], other=ANOTHER_ID, body=refusal.text, headers=headers, key=key)
    page = paste(admin_client, text)
    for shown in (words(page), run("usage", text)):
        assert "Has reached a limit of the policy api." in shown
        assert key not in shown + page.text + str(page.redirect_chain)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (f"requestId: {ANOTHER_ID} from 192.0.2.9", "No refusal on record"),
        ("my password is hunter2", "holds no request ID"),
        ("hunter2 \x00 a\x00@b.c " + "k" * 30 + "\x00", "holds no request ID"),
        ("hunter2 " * 100_000, "holds no request ID"),
        ("hunter2" * 10_000, "at most 255"),
        ("hunter2", "No user has the name"),
        ("eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxIn0.hunter2", "No user has the name"),
        ("https://example.org/reset/MQ/hunter2/", "is not one of"),
    ],
    ids=range(8),
)
def test_a_text_that_names_nobody_says_so_and_reaches_no_url(console_site, admin_client, text, said):
    page = paste(admin_client, text)
    assert said in page.text
    assert not page.redirect_chain
    assert "messages" not in page.cookies


@pytest.mark.parametrize(("header", "value"), [("X-Agent-Token", "hunter2"), ("X-Agent", "hunter2" * 4)])
def test_a_secret_that_keys_a_budget_is_found_and_reaches_no_url(console_site, admin_client, client, header, value):
    make_policy("agents", "1/hour", per=[f"header:{header}"], routes=["/search"])
    client.get("/search", headers={header: value})
    page = paste(admin_client, f"header:{header}:{value}")
    assert "Has reached a limit of the policy agents." in page.text
    assert "hunter2" not in page.text + str(page.redirect_chain)


def test_an_address_in_a_message_is_found(console_site, admin_client):
    run("override", "203.0.113.0/24", "--block")
    assert "ip:203.0.113.5 Blocked from the whole site." in words(paste(admin_client, "We are at 203.0.113.5."))


def test_a_request_id_of_some_days_ago_is_found(console_site, client):
    make_policy("all", "1/week", per=["ip"], routes=["/search"])
    with freeze_time("2031-01-01") as clock:
        client.get("/search")
        request_id = client.get("/search")[HEADER]
        run("activity")
        clock.tick(3 * 86_400)
        for number in range(201):
            statuses(lambda: client.get("/search", REMOTE_ADDR=f"10.0.0.{number}"), 2)  # noqa: B023
        assert "Has reached a limit of the policy all." in run("usage", request_id)


@pytest.mark.parametrize("kind", ["", "Laravel", "JsonRpc", "Ietf"])
def test_every_refusal_has_its_id_in_a_header(console_site, client, settings, kind):
    settings.RATELIMITS = {"RESPONDERS": {"/**": f"ratelimits.responses.{kind}Responder"}}
    make_policy("all", "1/day", routes=["/search"])
    assert HEADER not in client.get("/search")
    refused = [client.get("/search"), client.get("/contact")]
    run("override", "127.0.0.1", "--block")
    refused.append(client.get("/health", headers={"Origin": "https://example.org"}))
    assert HEADER in refused[-1]["Access-Control-Expose-Headers"]
    for response, cause in zip(refused, ("all 1 429", "A missing policy 1 503", "Site-wide block 1 403"), strict=True):
        assert kind == "Laravel" or response[HEADER] in response.text
        assert re.search(f"Recent refusals\n.*\nip:127.0.0.1 {cause}", run("usage", response[HEADER]))


def test_the_reference_on_the_lock_page_finds_the_account(lockout_site, admin_client, client):
    fail(client, 4)
    page = sign_in(client, path="/login/", headers={"Accept": "text/html"})
    shown = words(paste(admin_client, words(page)))
    assert "Signing in is locked" in shown
    assert "Unlock alice" in shown
    assert "alice" in admin_client.get(url("signincounter_changelist"), {"q": page[HEADER]}).text
    assert "Requests: 0 allowed, 1 refused, 0 would be refused\n423 account locked: 1" in run("activity")


def test_the_lock_of_a_mistyped_name_is_explained(lockout_site, client):
    fail(client, 4, "alcie")
    assert "matches no account" in run("usage", sign_in(client, name="alcie")[HEADER])
    assert "Signing in is locked" in run("usage", "alcie")
    assert "alcie" not in run("activity")


def test_a_locks_id_does_not_tell_a_real_name_from_an_invented_one(lockout_site, client, settings):
    def start(name):
        fail(client, 5, name)
        return sign_in(client, name=name)[HEADER][:16]

    real = start("alice")
    assert len({real, start("ghost"), start("phantom")}) == 3
    settings.SECRET_KEY = "Nobody outside can work out whose id it is."
    assert start("alice") != real


def test_a_lock_in_a_trusted_browser_is_shown_and_can_be_ended(lockout_site, admin_client, client, alice):
    LockoutRule.objects.create(trust_devices=True)
    sign_in(client, "right", path="/login/")
    assert fail(client)[-1] == 423
    shown = words(paste(admin_client, "alice"))
    assert "Signing in is locked" in shown
    assert "in a known browser 5" in shown
    admin_client.post(url("unlock"), {"q": "alice", "user": alice.pk})
    assert "The account is not locked" in words(paste(admin_client, "alice"))
    assert sign_in(client, "right").status_code == 200


def test_a_lock_by_wrong_codes_is_shown(lockout_site, client):
    fail(client, 4, path="/code/")
    sign_in(client, "right")
    assert fail(client, 1, path="/code/") == [423]
    assert re.search(r"Signing in is locked.*One-time code 5 20", run("usage", "alice"), re.S)


@pytest.mark.parametrize("per", [["body:email"], ["body:email", "ip"]])
@pytest.mark.parametrize(
    ("sent", "typed"),
    [
        ("Alice@example.com", "alice"),
        ("alice@example.com", "alice@example.com"),
        ("ada@example.com", "ADA@example.com"),
    ],
)
def test_an_email_address_finds_the_budgets_that_it_keys(console_site, alice, client, per, sent, typed):
    make_policy("mail", "1/hour", per=per, routes=["/api/items"])

    def answers():
        return [client.post("/api/items", {"email": each}).status_code for each in (sent, "other@example.com")]

    answers()
    shown = run("usage", typed)
    assert "Has reached a limit of the policy mail." in shown
    assert shown.count("0 of 1") == 1
    assert f"body:email:{sent.lower()}" in shown
    client.post("/api/items", {"email": sent})
    assert "body:email:#" not in run("usage", typed)
    assert "Reset 1 budget" in run("reset", typed)
    assert answers() == [200, 429]
    assert "@" not in Change.objects.latest("pk").values


def test_a_user_name_finds_the_budgets_that_it_keys_and_no_others(console_site, alice, client):
    make_policy("names", "1/hour", per=["body:username"], routes=["/api/items"])
    make_policy("words", "1/hour", per=["body:text"], routes=["/api/items"])
    client.post("/api/items", {"username": "alice", "text": "alice"})
    assert "Has reached a limit of the policy names." in run("usage", "alice")
    for name in ("usage", "reset"):
        with pytest.raises(CommandError, match="No user has"):
            run(name, "nobody@example.com")


def test_only_what_would_refuse_is_said_to_hold_the_caller_back(console_site, client):
    make_policy("trial", "1/day", mode="shadow", routes=["/search"])
    make_policy("live", "9/day", routes=["/search"])
    statuses(lambda: client.get("/search"), 2)
    assert "No lock, block or reached limit" in run("usage", "127.0.0.1")
    Override.objects.create(subject="127.0.0.1", action="block", policy=make_policy("idle", "1/day", mode="shadow"))
    assert "No lock, block or reached limit" in run("usage", "127.0.0.1")
    run("override", "127.0.0.1", "--block", "--policy", "live")
    assert "Blocked under the policy live." in run("usage", "127.0.0.1")


def test_a_request_that_was_too_large_for_what_is_left_is_explained(settings, client, db):
    install("hosting", settings)
    Policy.objects.filter(name="lookups").update(count_refused=False)
    with freeze_time("2031-01-01"):
        client.force_login(User.objects.get(username="alice"))
        for _ in range(2):
            answer = client.get("/client/domain-search", {"names": [*range(50)], "extensions": [*"abcd"]})
        assert "a request that needed 200, and only 100 is left" in run("usage", answer[HEADER])


def test_an_override_from_a_teams_refusal_is_for_the_member_who_was_refused(
    console_site, admin_client, alice_client, bob
):
    make_policy("teams", "1/day", per=["team"], routes=["/api/**"])
    alice_client.get("/api/items")
    request_id = alice_client.get("/api/items")[HEADER]
    shown = words(paste(admin_client, request_id))
    assert "This applies to the user alice only" in shown
    assert "team:acme shared Reset for all who share it" in shown
    assert "share the budget of team:acme" in shown
    assert "Reset all of" not in words(paste(admin_client, "alice"))  # It would reset nothing.
    assert "everyone whose team is acme" in words(paste(admin_client, "team:acme"))
    run("override", request_id, "--block")
    bob.last_name = "acme"
    bob.save()
    (teammate := Client()).force_login(bob)
    assert teammate.get("/health").status_code == 200
    assert alice_client.get("/api/items").status_code == 403


def test_long_lists_have_pages(console_site, admin_client, client):
    make_policy("all", "1/day", per=["ip"], routes=["/search"])
    for number in (*range(60), *range(60)):
        client.get("/search", REMOTE_ADDR=f"10.0.0.{number}")
    for name, page in (("budgets", 2), ("recent", 3)):
        assert "51 to 60 of 60" in admin_client.get(url("usage"), {"q": "10.0.0.0/24", "list": name, "p": page}).text
    assert "and 35 more" in run("usage", "10.0.0.0/24")
    assert "more" not in run("usage", "10.0.0.0/24", "--all")
