"""Who is calling: addresses and every key part."""

import json
import logging
import os
import uuid
from contextlib import ExitStack

import pytest
from django.core.files.uploadedfile import SimpleUploadedFile
from django.test.client import BOUNDARY, MULTIPART_CONTENT, encode_multipart
from rest_framework.authtoken.models import Token
from rest_framework_simplejwt.tokens import AccessToken

from ratelimits import RateLimited, charge, peek
from tests.helpers import make_policy, statuses
from tests.support.clients import left, token
from tests.support.commands import run

pytestmark = pytest.mark.usefixtures("site")
JSON, FORM = "application/json", "application/x-www-form-urlencoded"


def limit(*per):
    make_policy("p", "10/min", routes="/**", per=list(per))


@pytest.mark.parametrize(
    ("count", "peer", "forwarded", "caller"),
    [
        (0, "10.0.0.1", "1.1.1.1", "10.0.0.1"),
        (1, "10.0.0.1", "1.1.1.1, 203.0.113.5", "203.0.113.5"),
        (1, "198.51.100.9", "1.1.1.1, 203.0.113.5", "198.51.100.9"),
        (1, "10.0.0.1", "1.1.1.1, 10.0.0.2", "10.0.0.2"),
        (2, "10.0.0.1", "1.1.1.1,203.0.113.5,10.0.0.2", "203.0.113.5"),
        (2, "10.0.0.1", "1.1.1.1, 203.0.113.5", "203.0.113.5"),
        (3, "10.0.0.1", "10.0.0.2", "10.0.0.2"),
        (1, "10.0.0.1", "", "10.0.0.1"),
        (1, "10.0.0.1", "203.0.113.5:4001", "203.0.113.5"),
        (1, "10.0.0.1", "::ffff:203.0.113.5", "203.0.113.5"),
        (1, "10.0.0.1", "[::FFFF:cb00:7105]:443", "203.0.113.5"),
        (1, "::ffff:10.0.0.1", "203.0.113.5", "203.0.113.5"),
        (1, "::1", "[2001:DB8::1]:4002", "2001:db8::2"),
        (1, "::1", "2001:db8::1%eth0", "2001:db8::2"),
        (0, "2001:db8::1", "", "2001:db8::ffff:2"),
        (1, "", "203.0.113.5", "203.0.113.5"),
        (1, "169.254.1.1", "203.0.113.5", "203.0.113.5"),
        (2, "fe80::1%eth0", "203.0.113.5, 100.64.0.9", "203.0.113.5"),
        (2, "", "1.1.1.1, 203.0.113.5, unix:", "203.0.113.5"),
        (2, "unix:", "203.0.113.5, unix:", "203.0.113.5"),
        (2, "10.0.0.1", "1.1.1.1,203.0.113.5,, ,10.0.0.2, ", "203.0.113.5"),
        (1, "10.0.0.1", ", ,", "10.0.0.1"),
        (2, "10.0.0.1", "junk, 10.0.0.2", "10.0.0.2"),
        *[
            (1, "10.0.0.1", f"1.1.1.1, {junk}", "10.0.0.1")
            for junk in ("unknown", "1.2.3", "01.2.3.4", "1.2.3.4/8", "[", "::::", "\0", "é", "9" * 9000)
        ],
    ],
    ids=lambda value: str(value)[:30],
)
def test_the_address_that_is_counted(client, configure, count, peer, forwarded, caller):
    configure(TRUSTED_PROXY_COUNT=count)
    limit("ip")
    assert client.get("/plain", REMOTE_ADDR=peer, HTTP_X_FORWARDED_FOR=forwarded).status_code == 200
    assert peek("p", key=caller).remaining == 9


def test_other_addresses_and_networks_have_their_own_budgets(client):
    limit("ip")
    peers = ["203.0.113.5", "203.0.113.6", "2001:db8::1", "2001:db8:0:1::1"]
    assert [left(client.get("/plain", REMOTE_ADDR=peer)) for peer in peers] == [9] * 4


def test_only_the_listed_proxies_are_believed(client, configure):
    configure(TRUSTED_PROXY_COUNT=1, TRUSTED_PROXIES=["198.51.100.0/24"])
    limit("ip")
    for peer in ("198.51.100.9", "10.0.0.1", ""):
        client.get("/plain", REMOTE_ADDR=peer, HTTP_X_FORWARDED_FOR="203.0.113.5")
    assert peek("p", key="203.0.113.5").remaining == 9


def test_callers_without_an_address_share_one_budget(client):
    limit("ip")
    assert [left(client.get("/plain", REMOTE_ADDR=peer)) for peer in ("", None, "junk", "other")] == [9, 8, 7, 6]


def test_a_user_has_one_budget_wherever_and_however_it_signs_in(client, alice):
    limit("user")
    assert left(client.get("/api")) is None
    assert left(client.get("/api", REMOTE_ADDR="203.0.113.5", **token(alice))) == 9
    client.force_login(alice)
    assert [left(client.get("/api")), left(client.get("/plain"))] == [8, 7]


@pytest.mark.skipif(os.environ.get("TEST_DATABASE") == "mariadb", reason="MariaDB has no primary key 0.")
def test_the_user_with_primary_key_zero_is_counted_by_it(client, django_user_model):
    limit("user")
    client.get("/api", **token(django_user_model.objects.create_user("root", pk=0)))
    assert peek("p", key=0).remaining == 9


def test_each_users_stored_token_has_a_budget(client, alice, bob):
    limit("api_key")
    assert [left(client.get("/api", **token(user))) for user in (alice, alice, bob)] == [9, 8, 9]
    stored = Token.objects.get(user=alice)
    assert peek("p", key=stored).remaining == peek("p", key=stored.key).remaining == 8


def test_a_new_jwt_is_no_new_budget(client, alice, bob):
    limit("api_key")
    sent = [{"Authorization": f"Bearer {AccessToken.for_user(user)}"} for user in (alice, alice, bob)]
    assert [left(client.get("/jwt", headers=headers)) for headers in sent] == [9, 8, 9]
    assert peek("p", key=alice).remaining == 8
    with pytest.raises(ValueError, match="give its user"):
        peek("p", key=str(AccessToken.for_user(alice)))


def test_sessions_basic_and_plain_views_have_no_api_key(client, alice):
    limit("api_key")
    assert left(client.get("/plain", **token(alice))) is None
    assert left(client.get("/api", headers={"Authorization": "Basic YWxpY2U6cmlnaHQ="})) is None
    assert left(client.get("/api", headers={"Authorization": "Token wrong"})) is None
    client.force_login(alice)
    assert left(client.get("/api")) is None


ID = uuid.UUID("a8098c1a-f86e-11da-bd1a-00112444be1e")


@pytest.mark.parametrize(
    ("key", "spellings"),
    [
        (7, ["7", "007", "+7", "0" * 31 + "7", "0" * 200 + "7", "%D9%A7"]),
        (ID, [ID, ID.hex, str(ID).upper(), f"urn:uuid:{ID}", "-" * 40 + ID.hex]),
    ],
)
def test_url_arguments_that_reach_one_object_are_one(client, key, spellings):
    limit("url:id")
    for spelling in spellings:
        client.get(f"/vps/{spelling}/reboot")
    assert peek("p", key=key).remaining == 10 - len(spellings)
    assert left(client.get("/vps/8/console")) == 9


def test_a_url_argument_that_the_view_lacks_comes_from_the_route(client):
    make_policy("p", "10/min", routes=["/files/{folder}/**", "/years/{folder}"], per="url:folder")
    paths = ["/files/a/1", "/files/a/2", "/files/b/1", "/files/7/x", "/years/007"]
    assert [left(client.get(path)) for path in paths] == [9, 8, 9, 9, 8]


@pytest.mark.parametrize(
    ("part", "send"),
    [
        ("header:X-Account", lambda client, value: client.get("/plain", headers={"x-account": value})),
        ("query:account", lambda client, value: client.get("/plain", {"account": value})),
        ("body:account", lambda client, value: client.post("/plain", {"account": value})),
    ],
)
def test_a_value_that_the_caller_chooses(client, part, send):
    limit(part)
    assert [left(send(client, value)) for value in ("ann", " ANN ", "\uff41nn", "ben")] == [9, 8, 7, 9]
    assert peek("p", key="Ann").remaining == 7
    by_address = [client.get("/plain"), send(client, ""), send(client, "x" * 2000), send(client, "y" * 2000)]
    assert [left(response) for response in by_address] == [9, 8, 7, 6]
    assert left(client.get("/plain", REMOTE_ADDR="203.0.113.5")) == 9


ENCODINGS = {
    JSON: lambda email: json.dumps({"email": email}),
    FORM: lambda email: f"email={email}",
    MULTIPART_CONTENT: lambda email: encode_multipart(BOUNDARY, {"email": email}),
    "text/plain": lambda email: f"email: {email}",
}


@pytest.mark.parametrize("per", [["body:email"], ["body:email", "user_or_ip"]])
@pytest.mark.parametrize(
    ("method", "path", "kind"),
    [
        *[("POST", "/echo", kind) for kind in (JSON, FORM, MULTIPART_CONTENT)],
        *[(m, path, kind) for m in ("POST", "PUT") for path in ("/api-echo", "/parses-first") for kind in ENCODINGS],
    ],
)
def test_a_field_of_the_body_is_counted_and_the_view_still_reads_it(client, method, path, kind, per):
    limit(*per)
    for email, remaining in [("ann@example.com", 9), ("ben@example.com", 9), ("Ann@Example.com", 8)]:
        response = client.generic(method, path, ENCODINGS[kind](email), kind)
        assert (left(response), email in response.text) == (remaining, True)


@pytest.mark.parametrize("size", [10, 5000])
def test_an_upload_beside_the_field_reaches_the_view(client, settings, size):
    settings.DATA_UPLOAD_MAX_MEMORY_SIZE = 1000
    limit("body:email")
    response = client.post("/echo", {"email": "ann", "file": SimpleUploadedFile("a.txt", b"x" * size)})
    assert response.json() == {"email": "ann", "file": "x" * size}
    assert peek("p", key="ann").remaining == 9


@pytest.mark.parametrize("path", ["/echo", "/api-echo"])
def test_a_body_without_a_usable_field_is_counted_by_address(client, path):
    make_policy("p", "100/min", routes="/**", per="body:email")
    fields = [None, ["a"], ["b"], {"a": 1}, "x" * 100_000]
    bodies = ["{", "[]", "7", '"email"', "", b"\xff\xfe\0", '{"email": ' + "9" * 5000 + "}"]
    bodies += [json.dumps({"email": field}) for field in fields]
    responses = [client.post(path, body, JSON) for body in bodies]
    assert [left(response) for response in responses] == list(range(99, 99 - len(bodies), -1))
    assert {response.status_code for response in responses} <= {200, 400}


def test_a_number_in_the_body_is_its_text(client):
    limit("body:email")
    assert [left(client.post("/api-echo", {"email": value}, JSON)) for value in (7, "7")] == [9, 8]


def test_a_body_that_reads_in_two_ways_earns_no_budget_of_its_own(client):
    limit("body:email")
    bodies = [json.dumps({"email": "ann", "x": f"&email=decoy{n}&"}) for n in range(2)]
    assert [left(client.post("/echo", body, FORM)) for body in bodies] == [9, 8]


def test_key_parts_cannot_run_into_each_other(client):
    limit("query:x", "query:y")
    pairs = [("a:b", "c"), ("a", "b:c"), ("a,b", "c"), ("a", "b,c"), ("c", "a:b"), ("a:b", "c")]
    assert [left(client.get("/plain", {"x": x, "y": y})) for x, y in pairs] == [9, 9, 9, 9, 9, 8]


def test_no_key_parts_is_one_budget_for_everyone(client, alice):
    limit()
    assert [left(client.get("/api", REMOTE_ADDR="203.0.113.5")), left(client.get("/api", **token(alice)))] == [9, 8]


def test_a_key_of_the_site(client):
    limit("team", "ip")
    assert [left(client.get("/api", headers={"X-Team": team})) for team in ("a", "b", "a")] == [9, 9, 8]
    assert left(client.get("/api")) is None
    assert peek("p", key=("a", "127.0.0.1")).remaining == 8


@pytest.mark.parametrize("key", ["broken", "not-in-keys"])
def test_a_key_that_fails_counts_by_address_and_is_logged_once(client, caplog, key):
    make_policy("p", "2/min", routes="/**", per=key)
    assert statuses(lambda: client.get("/api"), 3) == [200, 200, 429]
    assert caplog.text.count(f"The key {key!r} failed") == 1


@pytest.fixture
def everything_kept(count_in, redis_server, caplog):
    """Returns all that the store was sent and the log was told."""
    count_in(redis_server)
    with ExitStack() as watching:
        sent = watching.enter_context(redis_server.commands())

        def read():
            assert "Recent refusals" in run("activity")  # It sends what has been recorded.
            watching.close()
            assert sent
            return repr([sent, [vars(record) for record in caplog.records]]).lower()

        yield read


@pytest.mark.parametrize("part", ["api_key", "header:authorization", "query:q", "body:email", "url:pk", "team"])
def test_secrets_and_email_addresses_reach_no_store_and_no_log(client, alice, caplog, everything_kept, part):
    caplog.set_level(logging.INFO)
    make_policy("p", "1/min", routes="/**", per=part)
    secret = Token.objects.create(user=alice).key
    headers = {"Authorization": f"Token {secret}", "X-Team": "ann@private.example"}
    path, body = "/things/ann@private/?q=ann@private.example", json.dumps({"email": "ann@private.example"})
    assert statuses(lambda: client.generic("GET", path, body, JSON, headers=headers), 2) == [200, 429]
    kept = everything_kept()
    assert "refused: status=429 policy=p" in caplog.text.lower()
    assert secret not in kept
    assert "private" not in kept


@pytest.mark.parametrize("key", ["ann@private.example", "private-reset-code"])
def test_a_key_given_in_code_reaches_no_store_and_no_log(caplog, everything_kept, key):
    make_policy("p", "1/min")
    charge("p", key=key)
    with pytest.raises(RateLimited):
        charge("p", key=key)
    assert "private" not in everything_kept()


ODD_REQUESTS = [
    {"path": "/%00%ff%fe/\u2603"},
    {"path": "/files/" + "a/" * 5000},
    {"path": "/vps/" + "9" * 5000 + "/reboot"},
    {"path": "//plain//"},
    {"path": "/plain", "PATH_INFO": "*", "method": "OPTIONS"},
    {"path": "/plain", "method": "\u2603" * 400},
    {"path": "/api", "method": "__CLASS__"},
    {"path": "/things/", "method": "SCHEMA"},
    {"path": "/api", "QUERY_STRING": "q=%ff%00&" * 5},
    {"path": "/echo", "QUERY_STRING": "q=1&" * 2000},
    {"path": "/plain", "HTTP_X_Q": "\udcff\0", "HTTP_X_TEAM": "\udcff"},
    {"path": "/plain", "HTTP_ACCEPT": "text/html;q=nan, */*;q=x, ;;;, text/html;a*=b'c'%ff"},
    {"path": "/plain", "HTTP_ACCEPT": "text/html", "HTTP_ORIGIN": "null\n", "HTTP_COOKIE": "sessionid=" + "\1" * 9},
    {"path": "/echo", "data": '{"q": "\\ud800"}', "content_type": JSON},
    {"path": "/echo", "data": "[" * 100_000, "content_type": JSON},
    {"path": "/plain", "data": "x", "content_type": "multipart/form-data"},
    {"path": "/plain", "data": "q=1", "content_type": f"{FORM}; charset=utf-16"},
    {"path": "/api", "data": "{}", "content_type": "application/json; charset=hex"},
    {"path": "/api", "data": "{}", "content_type": JSON, "CONTENT_LENGTH": "many"},
]


@pytest.mark.parametrize("responder", ["Responder", "JsonRpcResponder"])
@pytest.mark.parametrize("odd", ODD_REQUESTS, ids=range(len(ODD_REQUESTS)))
def test_an_odd_request_is_counted_and_refused_like_any_other(client, configure, caplog, odd, responder):
    configure(RESPONDERS={"/**": f"ratelimits.responses.{responder}"})
    make_policy("early", "5/min", routes="/**", per=["route", "url:id", "header:x-q", "query:q", "body:q"])
    make_policy("team", "5/min", routes="/**", per="team")
    make_policy("late", "1/min", routes="/**")
    first, second = statuses(lambda: client.generic(**{"method": "PATCH"} | odd), 2)
    assert (first < 500, first != 429, second) == (True, True, 429)
    assert not [record for record in caplog.records if record.name == "ratelimits" and record.exc_info]
