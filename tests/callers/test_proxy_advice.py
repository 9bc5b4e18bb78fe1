"""A site whose callers share a proxy's address is told what to write, and a forged header does not mislead it."""

from html import unescape

import pytest

from ratelimits import peek
from tests.helpers import make_policy
from tests.support.clients import url
from tests.support.commands import command

CALLER, CDN, STRANGER = "203.0.113.5", "198.51.100.7", "192.0.2.66"


@pytest.fixture(autouse=True)
def send(console_site, client, clock, settings):
    settings.SILENCED_SYSTEM_CHECKS = ["ratelimits.W004", "ratelimits.W005"]  # Its views name other policies.
    make_policy("all", "1000/hour", routes=["/search"], per=["ip"])

    def send(peer, forwarded=None, times=1, **headers):
        headers |= {"HTTP_X_FORWARDED_FOR": forwarded} if forwarded else {}
        for _ in range(times):
            assert client.get("/search", REMOTE_ADDR=peer, **headers).status_code == 200

    return send


def advice():
    return command("status").partition("Proxy settings: ")[2].partition("\n")[0]


def count_of(number):
    return f"RATELIMITS['TRUSTED_PROXY_COUNT'] = {number}"


@pytest.mark.parametrize(("ours", "counted"), [({}, CALLER), ({"TRUSTED_PROXY_COUNT": 0}, "10.0.0.1")])
def test_num_proxies_serves_while_our_count_is_unset(settings, send, ours, counted):
    settings.RATELIMITS = ours
    settings.REST_FRAMEWORK = settings.REST_FRAMEWORK | {"NUM_PROXIES": 1}
    send("10.0.0.1", CALLER)
    assert peek("all", key=counted).remaining == 999


@pytest.mark.parametrize(
    ("count", "peer", "forwarded", "headers", "likely", "words"),
    [
        (0, "10.0.0.1", CALLER, {}, 1, "likely setting"),
        (0, "169.254.1.1", f"10.0.0.8, 10.0.0.9, {CALLER}", {}, 1, "likely setting"),
        (0, "", f"{CALLER}, unix:", {}, 2, "likely setting"),
        (1, "10.0.0.1", f"{CALLER}, 100.64.0.9", {"HTTP_X_REAL_IP": "100.64.0.9"}, 2, "likely setting"),
        (1, CDN, CALLER, {}, 1, "published ranges"),
        (2, "10.0.0.1", f"{CALLER}, {CDN}", {}, 2, "published ranges"),
        (0, CDN, CALLER, {}, 1, "published ranges"),
        (1, "10.0.0.1", f"{CALLER}, {CDN}", {}, 2, "published ranges"),
        (0, "10.0.0.1", None, {"HTTP_X_REAL_IP": CALLER}, 1, "First make it"),
        (1, "10.0.0.1", None, {"HTTP_FORWARDED": f"for={CALLER}"}, 1, "First make it"),
        (0, "10.0.0.1", STRANGER, {"HTTP_X_REAL_IP": CALLER}, 1, "First make it"),
        (0, "", None, {"HTTP_HOST": "example.com"}, 1, "First make it"),
    ],
)
def test_the_log_the_status_and_the_admin_agree(
    settings, send, caplog, admin_client, count, peer, forwarded, headers, likely, words
):
    settings.RATELIMITS = {"TRUSTED_PROXY_COUNT": count}
    send(peer, forwarded, times=21, **headers)
    assert caplog.messages == [text := advice()]
    assert count_of(likely) in text
    assert words in text
    assert CDN not in text
    for name in ("policy_changelist", "tier_changelist", "activity", "status"):
        assert unescape(admin_client.get(url(name)).text).count(text) == 1


@pytest.mark.parametrize(
    ("keys", "peer", "forwarded", "headers"),
    [
        ({}, "127.0.0.1", None, {}),
        ({}, STRANGER, "10.0.0.1", {}),
        ({}, STRANGER, None, {"HTTP_X_REAL_IP": CALLER}),
        ({}, CALLER, f"{STRANGER}, {CALLER}", {}),  # uvicorn has read the header.
        ({}, "10.0.0.1", "junk", {}),
        ({"TRUSTED_PROXY_COUNT": 1}, "10.0.0.1", "10.2.3.4", {"HTTP_X_REAL_IP": "10.2.3.4"}),
        ({"TRUSTED_PROXY_COUNT": 1, "TRUSTED_PROXIES": ["0.0.0.0/0"]}, CDN, f"{CALLER}, {STRANGER}", {}),
    ],
)
def test_no_advice(settings, send, caplog, keys, peer, forwarded, headers):
    settings.RATELIMITS = keys
    send(peer, forwarded, times=21, **headers)
    assert (advice(), caplog.messages) == ("", [])


def test_a_few_forged_headers_from_a_public_address_prove_nothing(send, caplog):
    send(STRANGER, CALLER, times=19)
    assert (advice(), caplog.messages) == ("", [])


@pytest.mark.parametrize(("peer", "real"), [("10.0.0.1", ", 10.6.6.6"), ("10.0.0.1", f", {STRANGER}"), (STRANGER, "")])
def test_one_honest_request_outweighs_a_flood_of_forged_ones(settings, send, clock, caplog, peer, real):
    settings.RATELIMITS = {"TRUSTED_PROXY_COUNT": 1}
    send("10.0.0.1", CALLER)
    clock.tick(300)
    send(peer, f"{CDN}{real}", times=30)
    assert (advice(), caplog.messages) == ("", [])
    clock.tick(301)
    send(peer, f"{CDN}{real}", times=30)
    assert advice()
    send("10.0.0.1", CALLER)
    assert not advice()


def test_a_longer_forged_chain_does_not_raise_the_count(send):
    send("10.0.0.1", CALLER)
    send("10.0.0.1", f"{STRANGER}, 10.0.0.3, 10.6.6.6")
    assert count_of(1) in advice()


def test_health_probes_and_explain_do_not_end_the_advice_but_new_settings_do(settings, send):
    send("10.0.0.1", CALLER)
    command("explain", "GET", "/search", CALLER)
    send("10.0.0.1")
    assert advice()
    settings.RATELIMITS = {"TRUSTED_PROXY_COUNT": 1}
    assert not advice()


def test_headers_that_are_pasted_into_explain_start_no_advice():
    command("explain", "GET", "/search", "10.0.0.1", "--header", f"X-Forwarded-For: {CALLER}")
    assert not advice()


def test_the_operators_own_request_is_enough(admin_client):
    page = admin_client.get(url("policy_changelist"), REMOTE_ADDR=CDN, HTTP_X_FORWARDED_FOR=CALLER)
    assert count_of(1) in unescape(page.text)
