import re
from pathlib import Path

import pytest
from django.urls import include, path, re_path

from ratelimits.models import LockoutRule
from ratelimits.responses import Responder
from tests.helpers import make_policy
from tests.support.clients import url
from tests.support.commands import import_policies, run
from tests.support.examples import install
from tests.support.lockout import LOCKOUT, MODEL
from tests.support.urlconfs import api, urlconf

pytestmark = pytest.mark.usefixtures("console_site")


def test_the_control_panels_endpoints_are_listed_from_its_code(settings):
    settings.ROOT_URLCONF = "testproject.controlpanel.urls"
    settings.AUTHENTICATION_BACKENDS = ["ratelimits.lockout.LockoutBackend", *settings.AUTHENTICATION_BACKENDS]
    import_policies((Path(__file__).parents[2] / "testproject/controlpanel/policies.toml").read_text())
    sections = dict(section.split("\n", 1) for section in run("docs").split("\n## "))
    assert "5 per 60 seconds" in sections["strict"]
    assert "- `POST /api/contact`\n- `POST /api/guest-checkout`" in sections["strict"]
    assert "every endpoint but" in sections["global"]
    assert "/health" in sections["global"]
    assert '"code": "HOSTPANEL_RATE_LIMITED"' in sections["Headers and refusals"]
    assert "Retry-After: 30" in sections["Headers and refusals"]
    assert "Split the request" not in sections["How to back off"]  # No policy has a cost.
    assert re.search("5 wrong.*15 minutes", sections["Sign-in lockout"])


def test_it_follows_a_change_and_the_sites_responder(client, settings):
    settings.RATELIMITS = {"RESPONDERS": {"/api/**": "ratelimits.responses.LaravelResponder"}}
    assert "No rate limits" in client.get("/limits").text
    make_policy("api", "7/min", routes=["/api/items"])
    assert "<code>GET,POST /api/items</code>" in client.get("/limits").text
    assert "Too Many Attempts." in client.get("/limits?format=markdown").text


def test_a_site_with_no_template_engine_gets_the_page(client, settings):
    settings.TEMPLATES = []
    make_policy("api", "7/min", routes=["/api/items"])
    assert "<code>GET,POST /api/items</code>" in client.get("/limits").text


def test_it_tells_nothing_private(client):
    make_policy("hidden-shadow", "1/min", mode="shadow", routes=["/**"])
    make_policy("hidden-off", "1/min", mode="off", routes=["/**"])
    make_policy("hidden-admin", "1/min", routes=["/back-office/login"])
    make_policy("all", "9/min", routes=["/**"], exclude=["/back-office/auth/**"], replaced_by=["hidden-admin"])
    make_policy("reads", "9/min", routes=["GET /**"], replaced_by=["hidden-shadow"])
    run("override", "198.51.100.7", "--rate", "4321/min", "--reason", "hidden")
    for text in (run("docs"), run("docs", "--format", "html"), client.get("/limits").text):
        assert "9 per minute" in text
        assert not [secret for secret in ("hidden", "back-office", "198.51.100.7", "4321") if secret in text]


def test_an_operators_text_stays_text(client):
    make_policy("api", "1/min", description="# <b>x</b> [a](b)\n\n```\x1b[2J", message="```\n<i>")
    assert r"\# &lt;b&gt;x&lt;/b&gt; \[a\](b) \`\`\`\\x1b\[2J" in run("docs")
    assert "\n````\nHTTP/1.1 429" in run("docs")
    page = client.get("/limits").text
    assert "<b>" not in page
    assert "<i>" not in page


def test_on_the_monitoring_site_only_a_refusal_has_a_reset(settings):
    install("monitoring", settings)
    page = run("docs")
    assert "X-RateLimit-Reset on a refusal: when to try again, in Unix seconds." in page
    assert page.count("X-RateLimit-Reset: when") == 1  # Under /ai, which has the default responder.
    assert "Counted per account that is signing in" in page
    assert "Split the request" in page  # Tokens have a cost.


def test_on_the_hosting_site_the_headers_leave_limits_out(settings):
    install("hosting", settings)
    page = run("docs")
    hidden = page.partition("refuse a request without warning: ")[2].partition(".")[0].split(", ")
    assert {"key", "lookups", "address"}.intersection(hidden) == {"key", "lookups"}
    assert "X-RateLimit-Reset on a refusal: when to try again, as an ISO 8601 time." in page
    assert "X-RateLimit-Reset: when" not in page  # It is a whole window from now.
    assert '"jsonrpc": "2.0"' in page.partition("### Different responses for /mcp")[2]


class Silent(Responder):
    def headers(self, request, decision):
        return {}


class Roomiest(Responder):
    def shown(self, decision):
        return max(decision.budgets, key=lambda budget: budget.remaining)


@pytest.mark.parametrize(
    ("responder", "true", "untrue"),
    [
        ("ratelimits.responses.Responder", "X-RateLimit-Reset: when all of that limit", "leave out"),
        ("ratelimits.responses.IetfResponder", "RateLimit-Policy and RateLimit:", "X-RateLimit"),
        (f"{__name__}.Silent", "has no headers about the limits", "X-RateLimit"),
        (f"{__name__}.Roomiest", "X-RateLimit-Limit: 7", "closest to running out"),
    ],
)
def test_it_says_of_the_headers_only_what_the_responder_does(settings, responder, true, untrue):
    settings.RATELIMITS = {"RESPONDERS": {"/**": responder}}
    make_policy("api", "7/min", routes=["/api/items"])
    assert (true in run("docs"), untrue in run("docs")) == (True, False)


def test_it_writes_words_and_not_names(settings):
    settings.AUTHENTICATION_BACKENDS = [LOCKOUT, MODEL]
    settings.RATELIMITS = {"KEYS": {"sales_team": "tests.support.console_site.team"}}
    LockoutRule.objects.create(max_failed_attempts=1, minutes=1)
    make_policy("api", "7/min", routes=["/api/items"], per=["sales_team", "ip", "header:x-agent"])
    assert "Counted per sales team, IP address and X-Agent header" in run("docs")
    assert "1 wrong password locks an account for 1 minute." in run("docs")


def test_the_preview_says_when_a_policy_covers_the_page_itself(admin_client):
    assert "cannot open it" not in admin_client.get(url("docs")).text
    make_policy("all", "7/min", routes=["/**"])
    assert "cannot open it" in admin_client.get(url("docs")).text


def test_its_paths_are_those_that_a_client_must_send(settings, client):
    inner = [path("", api()), path("bare", api()), path("token/", api()), re_path("^old/$", api())]
    inner += [path("router/", include([re_path("^$", api())]))]
    settings.ROOT_URLCONF = urlconf(path("api/", include(inner)))
    make_policy("api", "9/min", routes=["/api/**"])
    page = run("docs")
    for each in ("/api/", "/api/bare", "/api/token/", "/api/old/", "/api/router/"):
        assert f"- `GET,POST {each}`" in page
        assert client.post(each).status_code == 200
