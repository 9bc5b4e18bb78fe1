"""Django Ninja, with the middleware alone."""

import json

import pytest
from asgiref.sync import async_to_sync
from django.contrib.auth.models import Group
from ninja.testing import TestClient

from ratelimits.models import Override, Tier
from tests.helpers import make_policy, statuses
from tests.support import ninja_site
from tests.support.commands import command

pytestmark = [pytest.mark.urls("tests.support.ninja_site"), pytest.mark.usefixtures("db", "alice", "bob")]
NAMED = ["named", "named-async", "named-outside", "named-above", "named-above-too", "named-above-async"]
NAMED += ["operation/size", "view/size"]


@pytest.fixture(params=["wsgi", "asgi"])
def get(request, client, async_client):
    send = client.get if request.param == "wsgi" else async_to_sync(async_client.get)
    ninja_site.ran.clear()
    return lambda path, token="", **more: send(f"/api/{path}", headers={"Authorization": f"Bearer {token}"} | more)


@pytest.mark.parametrize("per", ["user", "user_or_ip"])
@pytest.mark.parametrize("path", ["sync", "async"])
def test_token_users_have_a_budget_each(get, path, per):
    make_policy("p", "1/min", routes=["/api/**"], per=[per])
    responses = [get(path, name) for name in ("alice", "alice", "bob")]
    assert [response.status_code for response in responses] == [200, 429, 200]
    assert (responses[1].json()["policy"], responses[2]["X-RateLimit-Remaining"], len(ninja_site.ran)) == ("p", "0", 2)


@pytest.mark.parametrize("path", ["sums/add", "async-sums/add"])
def test_a_path_parameter_may_be_called_operation(get, path):
    assert get(path, "alice").status_code == 200


@pytest.mark.parametrize("path", ["sync", "async"])
def test_they_have_their_tiers_and_overrides(get, alice, path):
    make_policy("p", "1/min", routes=["/api/**"], tiers={"pro": ["7/min"]})
    Tier.objects.update(groups=["pro"])
    alice.groups.add(Group.objects.create(name="pro"))
    Override.objects.create(subject="user:bob", action="block")
    assert (get(path, "alice")["X-RateLimit-Limit"], get(path, "bob").status_code) == ("7", 403)


def test_wrong_tokens_count_by_address_and_spend_no_users_budget(get):
    make_policy("p", "2/min", routes=["/api/**"])
    assert statuses(lambda: get("sync", "nobody"), 3) == [401, 401, 429]
    assert get("sync", "alice").status_code == 200


@pytest.mark.parametrize("path", ["sync", "async"])
def test_bad_credentials(get, path):
    make_policy("p", "2/min", routes=["/api/**"], per=["ip"], counts="bad_credentials")
    sent = ["alice", "", "", "alice", "wrong", "other", "alice"]
    assert [get(path, token).status_code for token in sent] == [200, 401, 401, 200, 401, 401, 429]


@pytest.mark.parametrize(
    ("path", "right", "wrong"),
    [("basic", "Basic YTpyaWdodA==", "Basic YTpi"), ("optional", "Bearer alice", "Bearer wrong")],
)
def test_bad_credentials_of_other_kinds(get, path, right, wrong):
    make_policy("p", "2/min", routes=["/api/**"], per=["ip"], counts="bad_credentials")
    refused = [
        get(path, Authorization=each).status_code == 429 for each in (right, "", wrong, right, wrong + "YWJj", right)
    ]
    assert refused == [False] * 5 + [True]


def test_a_user_that_is_no_model_is_known_by_its_id(get):
    make_policy("p", "1/min", routes=["/api/**"])
    assert [get("principal", name).status_code for name in ("alice", "bob", "alice")] == [200, 200, 429]


def test_a_session_user(client, alice):
    make_policy("p", "1/min", routes=["/api/**"], per=["user"])
    client.force_login(alice)
    assert statuses(lambda: client.get("/api/session"), 2) == [200, 429]


@pytest.mark.parametrize("path", ["key", "either-key"])
def test_a_key_that_is_only_said_to_be_true(get, path):
    make_policy("p", "1/min", routes=["/api/**"], per=["api_key"])
    sent = enumerate(["one", "one", "two", "wrong"])
    answers = [get(path, **{"X-Key": key, "X-Other-Key": f"junk{n}"}).status_code for n, key in sent]
    assert answers == [200, 429, 200, 401]


def test_a_key_in_a_cookie(client):
    make_policy("p", "1/min", routes=["/api/**"], per=["api_key"])
    answers = [client.get("/api/cookie", headers={"Cookie": f"key={key}"}) for key in ("one", "two", "one")]
    assert [each.status_code for each in answers] == [200, 200, 429]


@pytest.mark.usefixtures("with_or_without_middleware")
@pytest.mark.parametrize("debug", [False, True])
@pytest.mark.parametrize("path", [*NAMED, "charges", "charges-async"])
def test_the_decorator_and_charge_give_the_proper_429(get, settings, path, debug):
    settings.DEBUG = debug
    make_policy("named", "1/min")
    first, refused, other = (get(f"{path}?size=3", name) for name in ("alice", "alice", "bob"))
    assert (first.json(), other.status_code) == ({"size": 3}, 200)
    assert (refused.status_code, refused["Content-Type"]) == (429, "application/problem+json")
    assert (refused["Retry-After"], refused["X-RateLimit-Remaining"]) in (("60", "0"), ("59", "0"))


@pytest.mark.usefixtures("with_or_without_middleware")
def test_the_policy_is_known_wherever_the_decorator_is_and_nowhere_else(client):
    make_policy("named", "1/min")
    page, schema = command("docs"), client.get("/api/openapi.json").json()["paths"]
    for path in (*NAMED, "free/size"):
        assert (
            (f"`GET /api/{path}`" in page) == ("429" in schema[f"/api/{path}"]["get"]["responses"]) == (path in NAMED)
        )
    assert statuses(lambda: client.get("/api/free/size", headers={"Authorization": "Bearer bob"}), 2) == [200, 200]


def test_the_decorator_keeps_annotations_that_are_strings(client):
    make_policy("named", "1/min")
    response = client.post("/api/orders", {"size": 3}, "application/json", headers={"Authorization": "Bearer alice"})
    assert response.json() == {"size": 3}


def test_each_operation_of_a_path_has_its_own_name(client):
    make_policy("writes", "1/min", routes=["view:api:write"])
    headers = {"Authorization": "Bearer alice"}
    assert statuses(lambda: client.get("/api/sync", headers=headers), 2) == [200, 200]
    assert statuses(lambda: client.post("/api/sync", headers=headers), 2) == [200, 429]


def test_ninjas_own_test_client():
    make_policy("named", "1/min")
    client = TestClient(ninja_site.api, headers={"Authorization": "Bearer alice"})
    assert statuses(lambda: client.get("/sync"), 2) == [200, 200]
    assert statuses(lambda: client.get("/named"), 2) == [200, 429]


def test_explain_and_the_public_page_know_its_operations(client):
    make_policy("named", "1/min")
    make_policy("writes", "1/min", routes=["POST /api/**"])
    assert "After authentication" in command("explain", "GET", "/api/named", "alice")
    page = client.get("/limits?format=markdown").text
    assert all(line in page for line in ["`GET /api/named`", "`GET /api/named-async`", "`POST /api/sync`"])
    assert "POST /api/async" not in page


def test_its_schema_has_the_429_and_the_headers(client):
    make_policy("named", "1/min")
    paths = json.loads(client.get("/api/openapi.json").content)["paths"]
    responses = paths["/api/named"]["get"]["responses"]
    assert "X-RateLimit-Limit" in responses["200"]["headers"]
    assert "code" in responses["429"]["content"]["application/problem+json"]["schema"]["properties"]
    assert "429" not in paths["/api/sync"]["get"]["responses"]


def test_repeating_a_rejected_token_is_one_guess(get):
    make_policy("p", "2/min", routes=["/api/**"], per="ip", counts="bad_credentials")
    assert [get("sync", each).status_code for each in ("old", "old", "old", "other", "alice")] == [401] * 4 + [429]
