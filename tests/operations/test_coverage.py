import re

import pytest
from django.contrib import admin
from django.urls import path
from rest_framework.authentication import RemoteUserAuthentication

from tests.helpers import make_policy, statuses
from tests.support.clients import Caller, url
from tests.support.examples import install
from tests.support.urlconfs import api, urlconf

pytestmark = pytest.mark.usefixtures("console_site")


def coverage(admin_client):
    """The text of each row and note of the coverage page."""
    parts = re.findall(r"<tr>.*?</tr>|<p.*?</p>", admin_client.get(url("coverage")).text, re.DOTALL)
    return [" ".join(re.sub("<.*?>", " ", part).split()).replace(" &ndash;", ":") for part in parts]


def row(admin_client, start):
    [found] = [each for each in coverage(admin_client) if each.startswith(f"{start} ")]
    return found.removeprefix(f"{start} ")


def test_it_flags_gaps_strays_and_missing_policies(admin_client):
    make_policy("writes", "1/hour", per=["ip"], routes=["POST /api/**", "/gone", "DELETE /api/items"])
    make_policy("mail", "1/hour", per=[], routes=["/plugins/mail/**", "/api/items/7"])
    make_policy("trial", "1/hour", per=["ip"], mode="shadow", routes=["/search", "/static/:file"])
    assert set(coverage(admin_client)) >= {
        "/api/items POST Limited for everyone. writes: counted per IP address",
        "/api/items GET Not limited.",
        "/api/items/7 GET Limited for everyone. mail: counted for all callers together",
        "/plugins/mail/logs/{id} any Limited for everyone. mail: counted for all callers together",
        "/search any Not limited. trial shadow: counted per IP address",
        "The policy contact does not exist, but views name it: /contact",
        "The policy export does not exist, but views name it: /api/export, /audited",
    }
    strays = [row for row in coverage(admin_client) if row.startswith(("writes ", "mail ", "trial "))]
    assert strays == ["trial shadow /static/:file", "writes /gone", "writes DELETE /api/items"]


def test_a_policy_per_user_does_not_limit_wrong_tokens(settings, admin_client):
    install("monitoring", settings)
    wrong = Caller(headers={"Authorization": "Token wrong"})
    assert wrong.repeat(61, "POST /mcp") == {401: 61}
    assert "Not limited for anonymous callers and wrong credentials." in row(admin_client, "/mcp POST")
    assert "Limited for signed-in users and callers with a token or API key." in row(admin_client, "/mcp POST")
    assert row(admin_client, "/api/v1/certificate-agent/report POST").startswith("Limited for everyone.")


def test_a_policy_that_is_always_replaced_is_not_listed(settings, admin_client):
    install("controlpanel", settings)
    assert "plugin-default" not in row(admin_client, "/api/plugins/{plugin}/search GET")
    assert "plugin-default" in row(admin_client, "/api/plugins/{plugin}/logs GET")


@pytest.mark.parametrize("other", [{"who": "signed_in"}, {"per": ["team"]}, {"mode": "shadow"}])
def test_one_that_is_replaced_for_some_callers_is(admin_client, other):
    make_policy("other", "1/hour", routes=["/search"], **other)
    make_policy("default", "1/hour", routes=["/search"], replaced_by=["other"])
    assert re.match("Limited for everyone.* default:", row(admin_client, "/search any"))


@pytest.mark.parametrize(
    ("fields", "verdict"),
    [
        ({"per": ["api_key"]}, "Not limited."),  # A plain view reads no token.
        ({"who": "anonymous"}, "Not limited for signed-in users. Limited for anonymous callers."),
        ({"per": ["team"]}, "Not limited for requests with no team. Otherwise limited for everyone."),
        ({"counts": "failures"}, "Not limited."),
        ({"counts": "successes"}, "Limited for everyone."),
        ({"tiers": {"pro": "unlimited"}}, "Not limited for the tier pro. Otherwise limited for everyone."),
    ],
)
def test_it_says_for_whom_an_endpoint_is_limited(admin_client, fields, verdict):
    make_policy("p", "1/hour", routes=["/search"], **fields)
    assert row(admin_client, "/search any").startswith(verdict)


def test_a_user_whom_the_web_server_signs_in_has_no_token(settings, admin_client):
    remote = path("remote", api(authentication_classes=[RemoteUserAuthentication]))
    settings.ROOT_URLCONF = urlconf(path("admin/", admin.site.urls), remote)
    make_policy("p", "1/hour", routes=["/remote"], per=["user"])
    assert "Limited for signed-in users. Not limited for anonymous callers." in row(admin_client, "/remote GET, POST")


@pytest.mark.usefixtures("no_middleware")
def test_without_the_middleware_only_the_throttle_limits(admin_client, client):
    make_policy("all", "1/hour", routes=["/**"])
    assert statuses(lambda: client.get("/api/items", headers={"Authorization": "Token wrong"}), 2) == [401, 401]
    assert "Not limited for wrong credentials." in row(admin_client, "/api/items GET, POST")
    assert row(admin_client, "/search any") == "Not limited."


def test_a_policy_that_counts_only_404s_does_not_limit_wrong_tokens(admin_client):
    make_policy("scanners", "1/min", per=["ip"], counts="failures", statuses=[404, 410], routes=["/**"])
    assert Caller(headers={"Authorization": "Token wrong"}).repeat(3, "GET /api/items")[429] == 0
    assert row(admin_client, "/api/items GET, POST").startswith("Not limited.")


@pytest.mark.parametrize(
    ("rate", "fields"),
    [
        ("1/hour", {"counts": "failures", "statuses": [404]}),
        ("1/hour", {"counts": "failures"}),
        ("1/hour", {"counts": "bad_credentials"}),
        ("1 at once", {}),
    ],
)
def test_an_endpoint_is_not_limited_if_a_normal_request_can_be_repeated(admin_client, client, rate, fields):
    make_policy("p", rate, per=["ip"], routes=["/**"], **fields)
    assert statuses(lambda: client.get("/api/items"), 3) == [200] * 3
    assert ", 0 limited only for some callers or requests, 0 limited for everyone." in " ".join(coverage(admin_client))


def test_callers_who_escape_are_flagged(admin_client):
    make_policy("p", "1/hour", per=["team"], routes=["/search"])
    assert 'class="rl-bad">Not limited for requests with no team.' in admin_client.get(url("coverage")).text
