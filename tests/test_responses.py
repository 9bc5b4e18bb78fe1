"""Headers, bodies, responders, the browsers' page and CORS."""

import json
import re
from dataclasses import replace

import pytest
from asgiref.sync import async_to_sync
from django.http import HttpResponse
from django.utils import timezone

from ratelimits import RateLimited, charge, hold
from ratelimits.responses import Responder
from tests.helpers import make_policy, statuses
from tests.support.clients import MIDDLEWARE, T0, left

pytestmark = pytest.mark.usefixtures("site")
BROWSER = {"Accept": "text/html,application/xhtml+xml,application/xml;q=0.9,*/*;q=0.8"}
ORIGIN = {"Origin": "https://app.example"}
PREFLIGHT = ORIGIN | {"Access-Control-Request-Method": "GET"}
ENTRY_POINTS = ["/plain", "/function", "/scope"]


def limit_headers(response):
    return {name: value for name, value in response.items() if re.search("ratelimit|retry", name, re.IGNORECASE)}


@pytest.fixture
def respond_with(configure):
    def respond_with(name):
        module = __name__ if name in globals() else "ratelimits.responses"
        configure(RESPONDERS={"/**": f"{module}.{name}"})
        make_policy("named", "1/min", routes="/**")

    return respond_with


def test_the_default_headers_and_body(client, clock):
    make_policy("p", "2/min", routes="/**")
    client.get("/plain")
    clock.tick(10.25)
    headers = {"X-RateLimit-Limit": "2", "X-RateLimit-Remaining": "0"}
    assert limit_headers(client.get("/plain")) == headers | {"X-RateLimit-Reset": str(T0 + 71)}
    refused = client.get("/files/é x?secret=1")
    assert limit_headers(refused) == headers | {"X-RateLimit-Reset": str(T0 + 60), "Retry-After": "50"}
    body = refused.json()
    assert re.fullmatch("[0-9a-f]{32}", body["requestId"])
    assert body.pop("requestId") != client.get("/plain").json()["requestId"]
    assert body == {
        "type": "about:blank",
        "title": "Too Many Requests",
        "status": 429,
        "detail": "Too many requests. Try again in 50 seconds.",
        "instance": "/files/%C3%A9%20x",
        "code": "rate_limit_exceeded",
        "policy": "p",
        "timestamp": "2030-01-01T12:00:10.250Z",
    }


class WithTraceId(Responder):
    def refuse(self, request, decision, refusal):
        return super().refuse(request, decision, replace(refusal, request_id=request.headers["X-Trace"]))


def test_a_request_id_of_the_sites_own_stays_text(client, respond_with):
    respond_with("WithTraceId")
    client.get("/plain")
    assert client.get("/plain", headers={"X-Trace": 'a"\\'}).json()["requestId"] == 'a"\\'


FEBRUARY = "You can try again at Feb. 1, 2030, midnight (UTC)."


@pytest.mark.parametrize(
    ("rates", "fields", "spent", "message"),
    [
        (["5000/month"], {}, 5000, f"Your quota is used up. {FEBRUARY}"),
        (["5000/month"], {}, 3500, f"This request costs 4,000, and you have only 1,500 left. {FEBRUARY}"),
        (["5000/month"], {"message": "100% used."}, 3500, "100% used."),
        (["5000/min", "90000/month"], {}, 3500, "Too many requests. Try again in 60 seconds."),
        (["5000/hour"], {}, 5000, "Too many requests. You can try again at Jan. 1, 2030, 1 p.m. (UTC)."),
        (
            ["5000/min"],
            {"ban": "90s"},
            5000,
            "You are temporarily banned for going over a limit. Try again in 90 seconds.",
        ),
    ],
)
def test_the_message_says_why_and_until_when(clock, rates, fields, spent, message):
    make_policy("p", *rates, per="user", **fields)
    charge("p", key=1, cost=spent)
    with pytest.raises(RateLimited) as caught:
        charge("p", key=1, cost=4000)
    assert caught.value.refusal.message == message


def test_the_message_says_that_requests_are_in_progress():
    make_policy("p", "1 at once", per="user")
    with hold("p", key=1), pytest.raises(RateLimited, match=r"in progress fill the limit\. Try again in 1 second"):
        hold("p", key=1).__enter__()


def test_a_long_wait_is_rounded_up_and_the_page_gives_it_in_the_current_time_zone(client, clock, settings):
    settings.TIME_ZONE = "Europe/London"
    make_policy("p", "1/hour", routes="/**")
    clock.tick(1)
    client.get("/plain")
    for zone, said in {"Europe/Berlin": "2:01 p.m. (CET)", "Asia/Tokyo": "10:01 p.m. (JST)"}.items():
        with timezone.override(zone):
            assert client.get("/plain").json()["detail"].endswith("Jan. 1, 2030, 1:01 p.m. (GMT).")
            assert client.get("/plain", headers=BROWSER).text.count(said) == 1


def test_the_headers_describe_the_budget_with_the_fewest_left(client):
    make_policy("wide", "5/min", routes="/**", per="ip")
    make_policy("narrow", "3/min", routes="/api")
    assert client.get("/api")["X-RateLimit-Limit"] == "3"
    statuses(lambda: client.get("/plain"), 3)
    assert client.get("/api")["X-RateLimit-Limit"] == "5"


def test_of_two_spent_budgets_the_headers_describe_the_later(client, clock):
    make_policy("p", "1/min", "1/hour", routes="/**")
    assert client.get("/plain")["X-RateLimit-Reset"] == str(T0 + 3600)


def test_a_hidden_policy_shows_only_when_it_refuses(client):
    make_policy("hidden", "2/min", routes="/**", show_in_headers=False)
    make_policy("shown", "9/min", routes="/api")
    responses = [client.get(path) for path in ("/plain", "/api", "/api")]
    assert [(r.get("X-RateLimit-Limit"), left(r)) for r in responses] == [(None, None), ("9", 8), ("2", 0)]


@pytest.mark.parametrize("path", ENTRY_POINTS)
def test_laravel(client, clock, respond_with, path):
    respond_with("LaravelResponder")
    headers = {"X-RateLimit-Limit": "1", "X-RateLimit-Remaining": "0"}
    assert limit_headers(client.get(path)) == headers
    refused = client.get(path)
    assert limit_headers(refused) == headers | {"X-RateLimit-Reset": str(T0 + 60), "Retry-After": "60"}
    assert (refused["Content-Type"], refused.text) == ("application/json", '{"message": "Too Many Attempts."}')


@pytest.mark.parametrize("path", ENTRY_POINTS)
@pytest.mark.parametrize(
    ("sent", "ids"),
    [
        ({"id": 7}, 7),
        ({"id": "a"}, "a"),
        ({"id": {"not": "an id"}}, None),
        ({"id": float("nan")}, None),
        ({}, None),
        ([{"id": 1}, {"method": "notification"}, 5, {"id": 2}], [1, 2]),
        ([{"id": 1}] * 101, None),
        ([], None),
    ],
)
def test_json_rpc(client, respond_with, path, sent, ids):
    respond_with("JsonRpcResponder")
    client.get(path)
    refused = client.post(path, json.dumps(sent), "application/json", headers=BROWSER)
    answers = refused.json() if isinstance(ids, list) else [refused.json()]
    assert (refused.status_code, "Retry-After" in refused) == (429, True)
    assert [answer["id"] for answer in answers] == (ids if isinstance(ids, list) else [ids])
    assert {(answer["jsonrpc"], answer["error"]["code"]) for answer in answers} == {("2.0", -32000)}


def test_ietf(client, clock, respond_with):
    respond_with("IetfResponder")
    make_policy("two", "10/min", "100/day", routes="/**")
    make_policy("slots", "3 at once", routes="/**")
    make_policy("hidden", "50/min", routes="/**", show_in_headers=False)
    assert limit_headers(client.get("/plain")) == {
        "RateLimit-Policy": '"named";q=1;w=60, "two/min";q=10;w=60, "two/day";q=100;w=86400, '
        '"slots";q=3;qu="concurrent-requests"',
        "RateLimit": '"named";r=0;t=60, "two/min";r=9;t=60, "two/day";r=99;t=86400, "slots";r=2;t=1',
    }
    clock.tick(15)
    refused = client.get("/plain")
    assert (refused["RateLimit"].split(", ")[0], refused["Retry-After"]) == ('"named";r=0;t=45', "45")


class Iso(Responder):
    reset_format = "iso"


class Seconds(Responder):
    reset_format = "seconds"


class Lists(Responder):
    def headers(self, request, decision):
        return {"X-Counted": ",".join(budget.policy.name for budget in decision.budgets)}

    def refuse(self, request, decision, refusal):
        return HttpResponse("no", status=refusal.status)


class Raises(Responder):
    def headers(self, request, decision):
        return {"X-Bad": "a\nb"}

    def body(self, request, decision, refusal):
        raise RuntimeError


class ReturnsNothing(Responder):
    def refuse(self, request, decision, refusal):
        pass


@pytest.mark.parametrize(("name", "expected"), [("Iso", "2030-01-01T12:01:00.000Z"), ("Seconds", "60")])
def test_the_format_of_reset_is_a_class_attribute(client, clock, respond_with, name, expected):
    respond_with(name)
    assert [client.get("/plain")["X-RateLimit-Reset"] for _ in range(2)] == [expected] * 2


@pytest.mark.usefixtures("with_or_without_middleware")
@pytest.mark.parametrize("path", ["/function", "/scope", "/every-entry-point"])
def test_a_sites_responder_sees_every_budget_and_renders_every_refusal(client, respond_with, path):
    respond_with("Lists")
    make_policy("early", "9/min", routes="/**", per="ip", show_in_headers=False)
    make_policy("trial", "9/min", routes="/**", mode="shadow")
    assert client.get(path)["X-Counted"] == "early,named"
    refused = client.get(path)
    assert (refused.text, "Retry-After" in refused, refused["Cache-Control"]) == ("no", True, "no-store")


@pytest.mark.parametrize("name", ["Raises", "ReturnsNothing"])
def test_the_default_responder_answers_for_one_that_fails(client, respond_with, caplog, name):
    respond_with(name)
    allowed, refused = client.get("/plain"), client.get("/plain")
    assert (allowed.status_code, left(allowed), refused.status_code, refused.json()["policy"]) == (200, 0, 429, "named")
    assert f"The responder {name} failed" in caplog.text


def test_the_first_route_that_matches_picks_the_responder(client, clock, configure):
    configure(RESPONDERS={"POST /vps/**": f"{__name__}.Iso", "/vps/{id}/console": f"{__name__}.Seconds"})
    make_policy("p", "9/min", routes="/**")
    responses = [client.post("/vps/1/console"), client.get("/vps/1/console"), client.get("/vps/1/reboot")]
    assert [r["X-RateLimit-Reset"] for r in responses] == ["2030-01-01T12:01:00.000Z", "60", str(T0 + 60)]


@pytest.mark.parametrize("path", ENTRY_POINTS)
@pytest.mark.parametrize("protocol", ["wsgi", "asgi"])
def test_a_browser_gets_a_page(client, clock, async_client, path, protocol):
    make_policy("named", "1/hour", routes="/**", message="<b>Easy</b> & slow")
    client.get(path)
    page = (client.get if protocol == "wsgi" else async_to_sync(async_client.get))(path, headers=BROWSER)
    assert (page.status_code, page["Content-Type"], page["Retry-After"]) == (429, "text/html; charset=utf-8", "3600")
    assert "&lt;b&gt;Easy&lt;/b&gt; &amp; slow" in page.text
    assert "Jan. 1, 2030, 1 p.m. (UTC)" in page.text


@pytest.mark.parametrize(("rate", "said"), [("1/30s", "again in 30 seconds"), ("1/day", "again at Jan. 2, 2030, noon")])
def test_the_page_gives_the_wait_once(client, clock, rate, said):
    make_policy("p", rate, routes="/**")
    client.get("/plain")
    page = client.get("/plain", headers=BROWSER).text
    assert (said in page, page.count("again")) == (True, 1)


@pytest.mark.parametrize("accept", ["", "*/*", "application/json, text/html;q=0.5", "application/xml"])
def test_other_clients_get_json(client, accept):
    make_policy("p", "1/min", routes="/**")
    client.get("/plain")
    assert client.get("/plain", headers={"Accept": accept}).json()["status"] == 429


def test_a_site_can_replace_the_page_or_have_no_templates_at_all(client, clock, settings, tmp_path):
    (tmp_path / "ratelimits").mkdir()
    (tmp_path / "ratelimits/refused.html").write_text("{{ request.path }} waits {{ decision.retry_after }}")
    make_policy("p", "1/min", routes="/**")
    client.get("/plain")
    settings.TEMPLATES = [settings.TEMPLATES[0] | {"DIRS": [tmp_path]}]
    assert client.get("/plain", headers=BROWSER).text == "/plain waits 60"
    settings.TEMPLATES = []
    assert "<h1>Too Many Requests</h1>" in client.get("/plain", headers=BROWSER).text


@pytest.fixture(params=["before ours", "after ours"])
def cors(request, settings):
    middleware = list(settings.MIDDLEWARE)
    position = 0 if request.param == "before ours" else middleware.index(MIDDLEWARE) + 1
    middleware.insert(position, "corsheaders.middleware.CorsMiddleware")
    settings.MIDDLEWARE = middleware
    settings.CORS_ALLOWED_ORIGINS, settings.CORS_EXPOSE_HEADERS = [ORIGIN["Origin"]], ["X-Own"]


@pytest.mark.parametrize("per", ["ip", "user_or_ip"])
def test_a_preflight_is_never_charged_or_refused(client, cors, per):
    make_policy("p", "1/min", routes="/**", per=per)
    sent = [client.options("/api", headers=PREFLIGHT), client.get("/api", headers=ORIGIN)]
    sent.append(client.options("/api", headers=PREFLIGHT))
    assert [(r.status_code, left(r)) for r in sent] == [(200, None), (200, 0), (200, None)]


@pytest.mark.parametrize("path", ["/plain", "/api", "/private"])
@pytest.mark.parametrize("headers", [{}, PREFLIGHT])
def test_an_options_request_that_reaches_a_view_is_no_free_ride(client, path, headers):
    make_policy("p", "1/min", routes="/**")
    assert statuses(lambda: client.options(path, headers=headers), 2)[1] == 429


@pytest.mark.parametrize("path", [*ENTRY_POINTS, "/private", "/nowhere"])
def test_scripts_of_another_origin_can_read_the_headers(client, cors, path):
    make_policy("named", "1/min", routes="/**")
    first, refused = client.get(path, headers=ORIGIN), client.get(path, headers=ORIGIN)
    assert refused.status_code == 429
    for response in (first, refused):
        assert response["Access-Control-Allow-Origin"] == ORIGIN["Origin"]
        assert "origin" in response["Vary"].lower()
        exposed = sorted(response["Access-Control-Expose-Headers"].split(", "))
        assert response is first or exposed.pop() == "X-Refused-Request-Id"
        assert exposed == ["Retry-After", "X-Own", "X-RateLimit-Limit", "X-RateLimit-Remaining", "X-RateLimit-Reset"]


def test_we_allow_no_origin_ourselves(client, cors):
    make_policy("p", "1/min", routes="/**")
    for _ in range(2):
        assert "Access-Control-Allow-Origin" not in client.get("/plain", headers={"Origin": "https://other.example"})
