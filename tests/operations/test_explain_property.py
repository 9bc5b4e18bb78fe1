"""On random sites, Explain is asked about each request just before it is sent."""

import json
import re
from base64 import b64encode
from random import Random
from urllib.parse import urlencode

import pytest
from django.contrib.auth.models import Group, User
from django.test import Client
from django.urls import path
from ninja import NinjaAPI
from ninja.security import django_auth
from rest_framework.authentication import SessionAuthentication, TokenAuthentication
from rest_framework.authtoken.models import Token
from rest_framework.permissions import IsAuthenticated

from ratelimits import ratelimit
from ratelimits.models import Override, Policy, Tier
from tests.helpers import make_policy
from tests.support.clients import MIDDLEWARE
from tests.support.commands import run
from tests.support.console_site import page
from tests.support.urlconfs import api

pytestmark = [pytest.mark.urls(__name__), pytest.mark.usefixtures("db", "alice", "bob")]

ninja = NinjaAPI(urls_namespace="explained")
ninja.api_operation(["GET", "POST"], "/open")(ratelimit("p0")(lambda request: {}))
ninja.get("/private", auth=django_auth, url_name="private")(lambda request: {})
urlpatterns = [
    path("plain/<int:id>", page),
    path("plain/named", ratelimit("p0")(page)),
    path("plain/slash/", page),
    path("api/any/<int:id>", api()),
    path("api/scoped", api(throttle_scope="p1")),
    path("api/token", api(authentication_classes=[TokenAuthentication])),
    path("api/session", api(authentication_classes=[SessionAuthentication])),
    path("api/nobody", api(authentication_classes=[], throttle_classes=[])),
    path("api/private", api(permission_classes=[IsAuthenticated])),
    path("api/wrapped", ratelimit("p1")(api(throttle_classes=[]))),
    path("ninja/", ninja.urls),
]
PATHS = ["/plain/1", "/plain/02", "/plain/named", "/plain/slash", "/nowhere", "/ninja/open", "/ninja/private"]
PATHS += [f"/api/{name}" for name in ("any/1", "scoped", "token", "session", "nobody", "private", "wrapped")]
PARTS = ["ip", "user", "user_or_ip", "api_key", "route", "url:id", "query:q", "header:x-agent", "body:email"]
PARTS += ["team", "network"]
ADDRESSES = ["192.0.2.1", "192.0.2.2", "2001:db8::1"]


def team(request):
    return request.headers.get("X-Team", "home") if request.user.is_authenticated else None


def network(request):
    return request.META["REMOTE_ADDR"][:3]


def size(request):
    return int(request.headers.get("X-Size", 1))


def make_site(random, settings):
    keys = {"team": f"{__name__}.team", "network": f"{__name__}.network"}
    settings.RATELIMITS = {"KEYS": keys, "COSTS": {"size": f"{__name__}.size"}}
    if random.random() < 0.25:
        settings.MIDDLEWARE = [each for each in settings.MIDDLEWARE if each != MIDDLEWARE]
    for number in range(4):
        make_policy(
            f"p{number}",
            random.choice(["1/hour", "2/hour fixed", "3/hour bucket", "4/month", "5/min"]),
            routes=random.sample(["/**", "/**", "/api/**", "POST /**", "/plain/{id}"], 1),
            exclude=random.choice([[], [], ["/api/token"]]),
            per=random.sample(PARTS, random.choice([0, 1, 1, 1, 2])),
            who=random.choice(["anyone"] * 4 + ["anonymous", "signed_in", "api_key"]),
            mode=random.choice(["enforce"] * 6 + ["shadow", "off"]),
            counts=random.choice(["requests"] * 4 + ["successes", "failures"]),
            cost=random.choice(["", "", "", "size"]),
            tiers=random.choice([{}, {}, {"pro": ["6/hour"]}, {"pro": "unlimited"}]),
            replaced_by=[f"p{other}" for other in range(number) if random.random() < 0.2],
        )
    Tier.objects.update(groups=["pro"])
    User.objects.get(username="bob").groups.add(Group.objects.create(name="pro"))
    for subject in random.sample(
        ["user:alice", "user:bob", "ip:192.0.2.2", "team:away", "team:home"], random.randrange(3)
    ):
        action = random.choice(["block", "block", "exempt", "rate"])
        policy = random.choice([None, random.choice(Policy.objects.order_by("pk"))])
        Override.objects.create(subject=subject, action=action, rate="2/hour" * (action == "rate"), policy=policy)


def make_request(random, sessions):
    """A way to send it, the request line, and each further fact as arguments of the command."""
    method, target = random.choice(["GET", "POST"]), random.choice(PATHS) + random.choice(["", "?q=a", "?q=a&q=b"])
    address, name = random.choice(ADDRESSES), random.choice(["alice", "bob"])
    credential = random.choice(["none", "session", "token", "password"])
    headers = {"X-Team": random.choice(["", "away"]), "X-Agent": random.choice(["", "a"])}
    headers["X-Size"] = random.choice(["", "", "0", "2"])
    facts = [[address], *([f"--header={header}: {value}"] for header, value in headers.items())]
    headers = {header: value for header, value in headers.items() if value}
    if credential == "token":
        headers["Authorization"] = f"Token {Token.objects.get(user__username=name).key}"
    elif credential == "password":
        headers["Authorization"] = f"Basic {b64encode(f'{name}:right'.encode()).decode()}"
    body, content_type = "", "application/json"
    if method == "POST":
        fields = random.choice([{"email": "a@example.com"}, {"email": "b@example.com"}, {"other": "x"}])
        body, content_type = random.choice(
            [(json.dumps(fields), content_type), (urlencode(fields), "application/x-www-form-urlencoded")]
        )
        facts.append([f"--body={body}"])
    client = sessions[name] if credential == "session" else Client()

    def send():
        return client.generic(method, target, body, content_type, headers=headers, REMOTE_ADDR=address)

    return send, [method, target, *[name] * (credential != "none"), f"--credential={credential}"], facts


def ask(line, facts):
    arguments = sorted([*line, *(each for fact in facts for each in fact)], key=lambda each: each.startswith("--"))
    text = run("explain", *arguments)
    heading, below = text.splitlines()[3:5] if "No such page" in text else (text.splitlines()[3], "")
    return below.removeprefix("As for the limits: ") or heading, text


def refusal_in(response):
    is_ours = response.headers.get("Content-Type") == "application/problem+json"
    return (response.status_code, response.json()["policy"]) if is_ours else None


def refusal_of(outcome):
    found = re.match(r"Refused \((\d+)\)(?: by (\w+))?", outcome)
    assert found or outcome.startswith("Allowed"), outcome
    return found and (int(found[1]), found[2])


@pytest.mark.parametrize("seed", range(20))
def test_explain_gives_the_real_answer_or_says_what_it_assumes_or_depends_on(settings, clock, seed):
    random, sessions = Random(seed), {}
    make_site(random, settings)
    for user in User.objects.all():
        Token.objects.create(user=user)
        sessions[user.username] = Client()
        sessions[user.username].force_login(user)
    for _ in range(30):
        clock.tick(1)  # A worker repeats a refusal from memory for a moment.
        send, line, facts = make_request(random, sessions)
        outcome, text = ask(line, facts)
        guess, told_less = ask(line, [fact for fact in facts if random.random() < 0.5])
        response = send()
        real = refusal_in(response)
        if not real and response.status_code in (401, 403) and "own 401 or 403 would come first" in text:
            continue
        assert refusal_of(outcome) == real, (line, facts, text)
        if wait := re.search(r"another (\d+) s", outcome):
            assert int(wait[1]) <= int(response["Retry-After"])
        if "This assumes" in guess:
            continue
        if "refused in any case" in told_less:
            assert real, (line, facts, told_less)
        elif guess.startswith("It depends"):
            assert "Not given" in told_less
        else:
            assert refusal_of(guess) == real, (line, facts, told_less)
