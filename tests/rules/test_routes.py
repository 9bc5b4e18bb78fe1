"""Which policies cover a request."""

import pytest

from tests.helpers import make_policy, statuses
from tests.support.clients import left, token

pytestmark = pytest.mark.usefixtures("site")


@pytest.fixture
def languages(settings):
    settings.LANGUAGE_CODE, settings.LANGUAGES = "en", [("en", "English"), ("fr", "French")]
    settings.MIDDLEWARE = ["django.middleware.locale.LocaleMiddleware", *settings.MIDDLEWARE]


def send(client, line):
    method, _, path = line.rpartition(" ")
    return client.generic(method or "GET", path)


@pytest.mark.parametrize(
    ("route", "covered", "free"),
    [
        ("/**", ["/", "/plain", "/no/such/page", "BREW /plain"], []),
        ("/plain", ["/plain", "/plain?x=1", "POST /plain", "OPTIONS /plain"], ["/alias", "/plain/x", "/plainer"]),
        ("GET /plain", ["/plain", "HEAD /plain"], ["POST /plain"]),
        ("POST,DELETE /plain", ["POST /plain", "DELETE /plain"], ["/plain", "PUT /plain"]),
        ("POST /form", ["POST /form", "PUT /form"], ["DELETE /form"]),
        ("/vps/{id}/console", ["/vps/1/console", "/vps/22/console"], ["/vps/1/reboot", "/vps/console"]),
        ("/vps/7/**", ["/vps/7/console", "/vps/007/console", "/vps/07/reboot"], ["/vps/8/console", "/vps/70/reboot"]),
        ("/files/secret/**", ["/files/secret/a/b", "/files/secret"], ["/files/public/a/b", "/files/secrets"]),
        ("/years/2020", ["/years/2020", "/years/02020"], ["/years/2021"]),
        ("/things/me", ["/things/me/", "/things/me.json"], ["/things/you/", "/things/you.json"]),
        ("/welcome", ["/en/welcome/", "/fr/welcome/"], ["/fr/orders/1/"]),
        ("/fr/**", ["/fr/welcome/", "/fr/orders/1/"], ["/en/welcome/", "/en/orders/1/"]),
        ("view:plain", ["/plain", "POST /plain"], ["/alias"]),
        ("POST view:plain", ["POST /plain"], ["/plain"]),
        ("view:eu:cart", ["/shop/cart"], ["/plain"]),
        ("view:shop:cart", ["/shop/cart"], ["/plain"]),
        ("view:cart", [], ["/shop/cart"]),
        ("view:thing-detail", ["/things/1/", "/things/2.json"], ["/things/"]),
    ],
)
@pytest.mark.parametrize("order", [list, reversed])
def test_what_a_route_covers(client, languages, route, covered, free, order):
    make_policy("p", "100/min", routes=route)
    counted = {line for line in order(covered + free) if left(send(client, line)) is not None}
    assert counted == set(covered)


@pytest.mark.parametrize("per", [["ip"], ["route"], ["user_or_ip", "route"]])
@pytest.mark.parametrize(
    ("route", "forms"),
    [
        ("/login", ["/login/", "/login.json", "/login.json/", "HEAD /login/"]),
        ("/login/", ["/login/", "/login.json"]),
        ("GET /things", ["/things/", "/things.json", "/things.json/", "/things/?format=json", "HEAD /things.json"]),
        ("/things/{pk}", ["/things/1/", "/things/2.json"]),
        ("/welcome/", ["/en/welcome/", "/fr/welcome/"]),
        ("/orders/{id}", ["/en/orders/1/", "/fr/orders/02/"]),
        ("/optional", ["/optional", "/optional/", "/%6Fptional"]),
        ("/loose", ["/loose", "/loose-ends", "/loose/ly"]),
        ("/plain", ["BREW /plain", "STEEP /plain"]),
    ],
)
def test_forms_of_a_request_that_run_the_same_code_share_a_budget(client, languages, route, forms, per):
    make_policy("p", "10/min", routes=route, per=per)
    assert [left(send(client, form)) for form in forms] == list(range(9, 9 - len(forms), -1))


def test_the_route_key_is_the_method_and_the_endpoint(client):
    make_policy("p", "10/min", routes="/**", per="route")
    lines = ["/vps/1/console", "/vps/2/console", "POST /vps/1/console", "/plain", "/alias", "/no/1", "/no/2"]
    assert [left(send(client, line)) for line in lines] == [9, 8, 9, 9, 9, 9, 8]


def test_routes_leave_out_the_prefix_that_the_site_is_mounted_at(client):
    make_policy("p", "10/min", routes="/plain")
    assert left(client.get("/plain", SCRIPT_NAME="/mounted")) == 9


def test_exclusions(client):
    make_policy("p", "100/min", routes="/**", exclude=["/health", "GET /things/**", "view:eu:cart"])
    free = ["/health", "/things/1.json", "HEAD /things/", "/shop/cart"]
    assert [left(send(client, line)) for line in free] == [None] * 4
    assert [left(send(client, line)) for line in ("/plain", "POST /things/", "/healthy")] == [99, 98, 97]


def test_a_policy_that_covers_a_request_in_several_ways_charges_once(client):
    make_policy("named", "10/min", routes=["/**", "/function", "GET /{any}"])
    assert left(client.get("/function")) == 9


@pytest.mark.parametrize("wide", ["ip", "user_or_ip"])
@pytest.mark.parametrize("narrow", ["ip", "user_or_ip"])
@pytest.mark.parametrize("path", ["/function", "/scope", "/api-handler"])
def test_a_policy_stands_in_for_another(client, wide, narrow, path):
    make_policy("named", "3/min", per=narrow)
    make_policy("wide", "1/min", routes="/**", per=wide, replaced_by="named")
    assert statuses(lambda: client.get(path), 4) == [200, 200, 200, 429]
    assert statuses(lambda: client.get("/plain"), 2) == [200, 429]


def test_a_policy_stands_in_only_for_callers_to_whom_it_applies(client, alice):
    make_policy("members", "3/min", routes="/api", per="user")
    make_policy("wide", "1/min", routes="/**", per="ip", replaced_by="members")
    assert statuses(lambda: client.get("/api", **token(alice)), 4) == [200, 200, 200, 429]
    assert statuses(lambda: client.get("/api"), 2) == [200, 429]


@pytest.mark.parametrize("mode", ["shadow", "off"])
def test_a_policy_that_is_not_enforced_stands_in_for_none(client, mode):
    make_policy("narrow", "5/min", routes="/plain", mode=mode)
    make_policy("wide", "1/min", routes="/**", replaced_by="narrow")
    assert statuses(lambda: client.get("/plain"), 2) == [200, 429]


@pytest.mark.parametrize(
    ("who", "counted"),
    [
        ("anyone", {"nobody", "session", "basic", "token"}),
        ("anonymous", {"nobody"}),
        ("signed_in", {"session", "basic", "token"}),
        ("api_key", {"token"}),
    ],
)
def test_who(client, alice, who, counted):
    make_policy("p", "100/min", routes="/api", per="ip", who=who)
    responses = {
        "nobody": client.get("/api"),
        "basic": client.get("/api", headers={"Authorization": "Basic YWxpY2U6cmlnaHQ="}),
        "token": client.get("/api", **token(alice)),
    }
    client.force_login(alice)
    responses["session"] = client.get("/api")
    assert {name for name, response in responses.items() if left(response)} == counted


def test_an_edit_of_the_routes_applies_to_paths_seen_before(client):
    make_policy("p", "10/min", routes="/plain")
    assert [left(client.get("/plain")), left(client.get("/alias"))] == [9, None]
    make_policy("p", "10/min", routes="/alias")
    assert [left(client.get("/plain")), left(client.get("/alias"))] == [None, 8]


def test_a_chain_of_replacements_waits_for_the_user_that_its_last_link_needs(client, alice):
    make_policy("members", "30/min", routes="/api", per="user")
    make_policy("middle", "20/min", routes="/api", per="ip", replaced_by="members")
    make_policy("wide", "10/min", routes="/**", per="ip", replaced_by="middle")
    responses = [client.get("/api", **token(alice)), client.get("/api"), client.get("/plain")]
    assert [left(response) for response in responses] == [29, 19, 9]
