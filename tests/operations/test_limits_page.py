from pathlib import Path

import pytest

from tests.helpers import make_policy
from tests.support.commands import import_policies, run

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
    assert "5 wrong passwords in a row lock an account for 15 minutes" in sections["Sign-in lockout"]


def test_it_follows_a_change_and_the_sites_responder(client, settings):
    settings.RATELIMITS = {"RESPONDERS": {"/api/**": "ratelimits.responses.LaravelResponder"}}
    assert "No rate limits" in client.get("/limits").text
    make_policy("api", "7/min", routes=["/api/items"])
    assert "<code>GET,POST /api/items</code>" in client.get("/limits").text
    assert "Too Many Attempts." in client.get("/limits?format=markdown").text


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
