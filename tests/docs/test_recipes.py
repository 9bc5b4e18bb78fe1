"""Each recipe's blocks, as the page has them, do what its text says."""

import sys
from types import ModuleType

import pytest
from asgiref.sync import async_to_sync
from channels.auth import AuthMiddlewareStack
from channels.routing import URLRouter
from channels.testing import WebsocketCommunicator
from django.contrib import admin
from django.contrib.auth.models import Group, User
from django.contrib.auth.views import LoginView
from django.http import StreamingHttpResponse
from django.urls import path
from rest_framework.authtoken.models import Token
from rest_framework.decorators import api_view
from rest_framework.response import Response
from strawberry.django.views import GraphQLView

from ratelimits import RateLimited, charge, hold
from ratelimits.models import Policy
from tests.helpers import make_policy
from tests.support.clients import Caller, budget, hang_up, left, wait, wrong_token
from tests.support.commands import command, import_policies, run
from tests.support.lockout import LOCKOUT, MODEL
from tests.support.manual import read_blocks

BLOCKS = read_blocks("docs/recipes.md")
WITH_ROUTES = [
    *("Per-plan API limits", "A monthly quota", "Protecting sign-in and one-time codes"),
    *("Banning scanners", "Limiting crawlers or a country", "A cooldown", "GraphQL"),
]
FIREFOX = "Mozilla/5.0 (X11; Linux x86_64; rv:140.0) Gecko/20100101 Firefox/140.0"
BROWSERS_ASK_FOR = [
    *("/static/app.css", "/static/data", "/uploads/talk.mp4", "/assets/app.js.map", "/fonts/Sans.WOFF2"),
    *("/favicon.ico", "/apple-touch-icon-120x120-precomposed.png", "/manifest.json", "/robots.txt"),
    "/.well-known/appspecific/com.chrome.devtools.json",
]


@api_view(["GET", "POST"])
def endpoint(request, **ids):
    return Response(status=400 if "fail" in request.data else 200)


@api_view()
def no_such_message(request, id):
    return Response(status=404)


def export(request):
    return StreamingHttpResponse(["a,b\n"])


@pytest.fixture
def follow(db, settings, monkeypatch, clock):
    """Apply a recipe to a small site, and return the module of its code."""
    clock.move_to("2030-03-31 23:00")

    def module(name, code=""):
        monkeypatch.setitem(sys.modules, name, made := ModuleType(name))
        exec(code, vars(made))
        return made

    def apply(heading):
        blocks = [block for block in BLOCKS if block.heading == heading]
        assert blocks
        module("shop")
        code = None
        for block in (each for each in blocks if each.language == "python"):
            made = module(f"shop.{block.file.removeprefix('shop/').removesuffix('.py')}", block.code)
            if block.file != "settings.py":
                code = made
            for name in filter(str.isupper, vars(made)):
                setattr(settings, name, getattr(made, name))
        module("shop.urls").urlpatterns = [
            path("admin/", admin.site.urls),
            path("api/messages", endpoint),
            path("api/messages/<int:id>", no_such_message),
            path("servers/<int:id>/rebuild", endpoint),
            path("accounts/login/", LoginView.as_view(template_name="admin/login.html")),
            path("confirm", endpoint),
            path("export", export),
            *([path("graphql", GraphQLView.as_view(schema=code.schema))] if hasattr(code, "schema") else []),
        ]
        settings.ROOT_URLCONF = "shop.urls"
        for block in (each for each in blocks if each.language == "toml"):
            import_policies(block.code)
        return code

    return apply


def customer(name, *groups, session=False):
    user = User.objects.create_user(name, password="right")
    user.groups.set(Group.objects.get_or_create(name=group)[0] for group in groups)
    Token.objects.create(user=user)
    return Caller(name, session=session)


def test_per_plan_api_limits(follow, monkeypatch):
    pro, both = customer("pro", "paying-customers"), customer("both", "paying-customers", "enterprise-customers")
    follow("Per-plan API limits")
    Caller().drain(60, "GET /api/messages")
    assert budget(customer("free").send("GET /api/messages")) == (60, 59)
    assert budget(pro.send("GET /api/messages")) == (600, 599)
    assert "X-RateLimit-Limit" not in both.send("GET /api/messages")
    monkeypatch.setattr(User, "plan", "pro", raising=False)
    assert budget(Caller("free").send("GET /api/messages")) == (600, 598)


def test_graphql(follow):
    follow("GraphQL")
    alice = customer("alice", session=True)
    query = {"query": "{ __typename " + " ".join(f'a{n}: search(text: "x")' for n in range(11)) + " }"}
    for caller in (alice, Caller()):
        answer = caller.send("POST /graphql", query).json()
        assert list(answer["data"].values()) == ["Query", *[["x"]] * 10, None]
        assert [error["extensions"] for error in answer["errors"]] == [{"retryAfter": 60}]
    alice.drain(119, "POST /graphql", {"query": "{ __typename }"})


@pytest.fixture
def chat(transactional_db, follow):
    """Opens a socket and sends messages. Returns the answers, or None if the connection is refused."""
    consumer = follow("WebSockets with Channels").Chat
    application = AuthMiddlewareStack(URLRouter([path("chat/<room>", consumer.as_asgi())]))

    @async_to_sync
    async def chat(messages, room="a", headers=None, **scope):
        lines = [(name.encode(), value.encode()) for name, value in (headers or {}).items()]
        socket = WebsocketCommunicator(application, f"/chat/{room}", lines)
        socket.scope |= {"client": ["192.0.2.1", 4000], **scope}
        is_connected, _ = await socket.connect(30)
        if not is_connected:
            return None
        answers = []
        for _ in range(messages):
            await socket.send_json_to("hello")
            answers.append(await socket.receive_json_from(30))
        await socket.disconnect(timeout=30)
        return answers

    return chat


def test_an_anonymous_socket_is_counted_by_its_address(chat, settings):
    refused = {"error": "rate_limited", "retryAfter": 60}
    assert chat(31) == ["hello"] * 30 + [refused]
    assert chat(1, room="b", query_string=b"\xff") == chat(1, client=["192.0.2.2", 1]) == ["hello"]
    assert chat(1, client=None) == ["hello"]
    settings.RATELIMITS = {"TRUSTED_PROXY_COUNT": 1}
    assert chat(1, client=["10.0.0.1", 1], headers={"x-forwarded-for": "192.0.2.1"}) == [refused]
    assert [chat(0, client=["192.0.2.3", 1]) for _ in range(11)] == [[]] * 10 + [None]


def test_a_signed_in_socket_is_counted_as_its_user(chat):
    cookie = {"cookie": f"sessionid={customer('alice', session=True).cookies['sessionid'].value}"}
    run("override", "alice", "--rate", "2/min", "--policy", "chat")
    assert chat(2, headers=cookie) == ["hello"] * 2
    assert chat(1, headers=cookie, client=["192.0.2.2", 1])[0]["error"] == "rate_limited"
    assert chat(3) == ["hello"] * 3


def test_a_monthly_quota(follow, clock):
    follow("A monthly quota")
    alice, send = customer("alice"), "POST /api/messages"
    assert budget(alice.send(send, {"to": ["a"] * 9990})) == (10_000, 10)
    assert budget(alice.send(send, {"to": ["a"] * 5, "fail": True})) == (10_000, 10)
    refusal = alice.send(send, {"to": ["a"] * 11})
    assert (refusal.json()["code"], wait(refusal)) == ("quota_exceeded", 3600)
    assert budget(alice.send(send, {})) == (10_000, 9)
    clock.tick(3600)
    assert budget(alice.send(send, {"to": ["a"] * 11})) == (10_000, 9989)


def test_protecting_sign_in(follow, settings):
    settings.AUTHENTICATION_BACKENDS = [LOCKOUT, MODEL]
    follow("Protecting sign-in and one-time codes")
    alice = customer("alice")
    customer("bob")

    def sign_in(name, password):
        return Caller().post("/accounts/login/", {"username": name, "password": password}).status_code

    assert [sign_in("bob", "right") for _ in range(25)] == [302] * 25
    assert [sign_in(f"user{n}", "wrong") for n in range(10)] == [200] * 10
    assert [Caller().send("GET /api/messages", **wrong_token()).status_code for _ in range(11)] == [401] * 10 + [429]
    assert (sign_in("bob", "right"), alice.send("GET /api/messages").status_code) == (429, 429)
    guesser = Caller(address="192.0.2.2")
    guesses = [guesser.post("/accounts/login/", {"username": "alice", "password": "wrong"}) for _ in range(5)]
    assert [each.status_code for each in guesses] == [200, 200, 200, 200, 423]


def test_protecting_one_time_codes(follow, clock):
    follow("Protecting sign-in and one-time codes")
    alice = customer("alice")
    assert alice.repeat(6, "POST /confirm", {}) == {200: 6}
    alice.drain(5, "POST /confirm", {"fail": True}, status=400)
    assert alice.send("POST /confirm", {}).status_code == 429
    clock.tick(600)
    assert alice.send("POST /confirm", {}).status_code == 200


def test_costly_exports(follow):
    follow("Costly exports")
    users = [customer(f"user{n}", session=True) for n in range(6)]
    running = [users[0].get("/export") for _ in range(2)]
    assert wait(users[0].get("/export")) == 1
    running += [user.get("/export") for user in users[1:5] for _ in range(2)]
    assert [each.status_code for each in running] == [200] * 10
    assert users[5].get("/export").json()["policy"] == "all-exports"
    hang_up(*running)
    assert [users[0].get("/export").getvalue() for _ in range(18)] == [b"a,b\n"] * 18
    assert wait(users[0].get("/export")) == 86_400


def test_banning_scanners(follow, clock):
    follow("Banning scanners")
    for length in 600, 3600, 86_400, 86_400:
        assert Caller().repeat(21, "GET /.env") == {404: 20, 429: 1}
        assert wait(Caller().send("GET /api/messages")) == length
        clock.tick(length)


@pytest.mark.slow
@pytest.mark.parametrize("who", ["anonymous", "anyone"], ids=["as it is", "as it was in 0.2"])
def test_what_browsers_fetch_bans_nobody(follow, settings, who):
    settings.MEDIA_URL = "/uploads/"
    follow("Banning scanners")
    Policy.objects.update(who=who)
    visitor = Caller()
    for missing in BROWSERS_ASK_FOR:
        assert visitor.repeat(21, f"GET {missing}") == {404: 21}, missing
    assert visitor.send("GET /api/messages").status_code == 200
    # Paths of the same shape still count, and so does anything that is not a GET.
    assert visitor.repeat(10, "GET /wp-login.php") + visitor.repeat(11, "POST /logo.png") == {404: 20, 429: 1}


def test_a_narrower_route_counts_missing_files(follow):
    follow("Banning scanners")
    Policy.objects.update(routes=["/**", "/static/**"])
    Caller().drain(20, "GET /static/app.css", status=404)


def test_customers_are_not_taken_for_scanners(follow):
    follow("Banning scanners")
    customers = [customer("alice"), customer("bob", session=True)]
    for each in customers:
        assert each.repeat(25, "GET /api/messages/7") == {404: 25}
    Caller().drain(20, "GET /.env", status=404)  # From the same office.
    assert [each.send("GET /api/messages").status_code for each in customers] == [200, 200]


@pytest.mark.slow
@pytest.mark.parametrize("heading", [*WITH_ROUTES, "init"])
def test_an_office_behind_one_address_is_never_refused(follow, settings, clock, heading):
    settings.MEDIA_URL = "/uploads/"
    follow("A cooldown" if heading == "init" else heading)
    if heading == "init":
        import_policies(command("init"))
    for number in range(30):
        clock.tick(5)
        with_token = customer(f"user{number}")
        browser = Caller()
        answers = [browser.get(missing) for missing in BROWSERS_ASK_FOR]
        passwords = ["right"] if number % 5 else ["mistyped", "right"]
        answers += [browser.post("/accounts/login/", {"username": f"user{number}", "password": p}) for p in passwords]
        for caller in (browser, with_token):
            answers += [caller.get("/api/messages/7"), caller.send("POST /api/messages", {"to": ["a"]})]
        assert {each.status_code for each in answers} <= {200, 302, 404}, number


def test_a_crawler_has_one_budget_for_all_its_addresses(follow):
    follow("Limiting crawlers or a country")
    agents = ["Mozilla/5.0 (compatible; GPTBot/1.2)", "gptbot", "GPTBOT"]
    for number, agent in enumerate(agents):
        crawler = Caller(address=f"192.0.2.{number}", headers={"User-Agent": agent})
        assert crawler.repeat(20, "GET /api/messages") == {200: 20}
    assert crawler.get("/export").json()["policy"] == "crawlers"
    assert budget(crawler.get("/api/messages", headers={"User-Agent": "Bytespider"})) == (60, 59)
    assert crawler.get("/api/messages", headers={"User-Agent": FIREFOX}).status_code == 200


def test_each_address_in_a_listed_country_has_a_budget(follow):
    follow("Limiting crawlers or a country")
    assert Caller(headers={"CF-IPCountry": "AQ"}).drain(30, "GET /api/messages").json()["policy"] == "countries"
    assert Caller(headers={"cf-ipcountry": "aq"}).get("/export").status_code == 429
    assert budget(Caller(address="192.0.2.2", headers={"Cf-Ipcountry": "AQ"}).get("/api/messages")) == (30, 29)


@pytest.mark.slow
@pytest.mark.parametrize(
    "headers",
    [
        {},
        {"User-Agent": "", "CF-IPCountry": ""},
        {"User-Agent": FIREFOX},
        {"User-Agent": FIREFOX, "CF-IPCountry": "DE"},
        {"user-agent": FIREFOX.lower(), "cf-ipcountry": "de"},
        {"User-Agent": "Mozilla/5.0 (Linux; Android 13; CUBOT P80)", "Cf-Ipcountry": "XX"},
    ],
)
def test_ordinary_visitors_are_not_counted_as_crawlers_or_by_country(follow, caplog, headers):
    follow("Limiting crawlers or a country")
    Caller(headers={"User-Agent": "GPTBot", "CF-IPCountry": "AQ"}).drain(30, "GET /api/messages")  # The same address.
    caplog.clear()
    customer("alice")
    for visitor in Caller(headers=headers), Caller("alice", headers=headers):
        answers = [visitor.get(page) for page in ("/api/messages", "/accounts/login/") for _ in range(31)]
        assert {(each.status_code, left(each)) for each in answers} == {(200, None)}
    assert not caplog.records


def test_a_cooldown(follow, clock):
    follow("A cooldown")
    assert Caller().repeat(2, "POST /servers/1/rebuild", {"fail": True}) == {400: 2}
    assert Caller().drain(1, "POST /servers/1/rebuild").json()["code"] == "cooldown_active"
    assert wait(customer("alice").send("POST /servers/1/rebuild")) == 600
    assert Caller().send("POST /servers/2/rebuild").status_code == 200
    clock.tick(600)
    assert Caller().send("POST /servers/1/rebuild").status_code == 200


def test_tasks_share_a_rate_and_run_one_at_a_time(db, clock):
    """The task itself is run in test_metered.py."""
    import_policies(next(block.code for block in BLOCKS if "policies.mail-provider" in block.code))
    assert [charge("mail-provider").remaining for _ in range(2)] == [9, 8]
    make_policy("imports", "1 at once", per=[])
    with hold("imports"), pytest.raises(RateLimited), hold("imports"):
        pytest.fail("A second task ran.")
