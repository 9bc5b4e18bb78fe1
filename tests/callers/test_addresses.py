"""IPv4 and IPv6 stay apart, and an IPv6 address that stands for an IPv4 client is that client."""

import pytest

from ratelimits import peek
from ratelimits.models import Override
from tests.helpers import make_policy
from tests.support.clients import left

pytestmark = pytest.mark.usefixtures("site")
CLIENT = "203.0.113.5"
TRANSLATED = [
    "64:ff9b::203.0.113.5",
    "64:ff9b:1::203.0.113.5",
    "64:ff9b:1:fffe::cb00:7105",
    "2002:cb00:7105::1",
    "2002:cb00:7105:ffff::2",
    "2001:0:4136:e378:8000:63bf:34ff:8efa",
    "2001:0:102:304:0:1:34ff:8efa",
    "::203.0.113.5",
    "::ffff:0:203.0.113.5",
]


def blocked(client, *peers):
    return [peer for peer in peers if client.get("/plain", REMOTE_ADDR=peer).status_code == 403]


@pytest.mark.parametrize("subject", ["ip:::1", "ip:::/0", "ip:::/80"])
def test_an_ipv6_override_covers_no_ipv4_caller(client, subject):
    Override.objects.create(subject=subject, action="block")
    assert blocked(client, "::1", CLIENT, f"::ffff:{CLIENT}", "", *TRANSLATED) == ["::1"]


def test_an_ipv4_override_covers_no_ipv6_caller(client):
    Override.objects.create(subject="0.0.0.0/0", action="block")
    assert blocked(client, "::1", "::", "2001:db8::1", "", CLIENT, *TRANSLATED) == [CLIENT, *TRANSLATED]


@pytest.mark.parametrize(
    ("typed", "kept"),
    [
        ("::ffff:203.0.113.0/120", "ip:203.0.113.0/24"),
        ("::ffff:203.0.113.0/24", "ip:203.0.113.0/24"),
        ("::ffff:203.0.113.5/128", "ip:203.0.113.5"),
        *[(each, "ip:203.0.113.5") for each in TRANSLATED],
    ],
)
def test_a_subject_that_means_ipv4_is_kept_as_ipv4(client, typed, kept):
    assert Override.objects.create(subject=typed, action="block").subject == kept
    assert blocked(client, CLIENT, "198.51.100.1") == [CLIENT]


@pytest.mark.parametrize(
    ("subject", "peer"),
    [
        ("ip:2002:cb00:7105::/64", "2002:cb00:7105::1"),
        ("ip:2002::/16", "2002:cb00:7105::1"),
        ("ip:2001:0:4136:e378::/64", "2001:0:4136:e378:8000:63bf:34ff:8efa"),
        ("ip:64:ff9b::/96", "64:ff9b::203.0.113.5"),
        ("ip:64:ff9b::cb00:7100/120", "64:ff9b::203.0.113.5"),
    ],
)
def test_a_range_within_a_prefix_covers_only_those_who_come_through_it(client, subject, peer):
    assert Override.objects.create(subject=subject, action="block").subject == subject
    assert blocked(client, peer, CLIENT) == [peer]


@pytest.mark.parametrize("peer", TRANSLATED)
def test_an_address_that_stands_for_an_ipv4_client_is_counted_as_it(client, peer):
    make_policy("p", "10/min", routes="/**", per="ip")
    assert [left(client.get("/plain", REMOTE_ADDR=each)) for each in (CLIENT, peer)] == [9, 8]
    assert peek("p", key=peer).remaining == 8


@pytest.mark.parametrize(
    "peers",
    [
        ("64:ff9b::198.51.100.1", "64:ff9b::203.0.113.9"),
        ("64:ff9b:1:0:cb:71:500:0", "64:ff9b:1:0:cb:71:600:0"),
        ("64:ff9b::10.0.0.1", "64:ff9b::10.0.0.2", "10.0.0.1"),
        ("2001:db8::200:5efe:203.0.113.5", CLIENT),
        ("2002:7f00:1::1", "::127.0.0.1", "127.0.0.1"),
    ],
)
def test_other_clients_have_their_own_budgets(client, peers):
    make_policy("p", "10/min", routes="/**", per="ip")
    assert {left(client.get("/plain", REMOTE_ADDR=peer)) for peer in peers} == {9}


@pytest.mark.parametrize(
    ("proxy", "peer", "trusted"),
    [
        ("::/0", "198.51.100.1", False),
        ("::/64", "::ffff:198.51.100.1", False),
        ("::/0", "64:ff9b::198.51.100.1", False),
        ("::/0", "2001:db8::1", True),
        ("10.0.0.0/8", "64:ff9b:1::10.0.0.1", False),
        ("198.51.100.0/24", "2002:c633:6401::1", False),
        ("::ffff:198.51.100.0/120", "198.51.100.1", True),
        ("64:ff9b::198.51.100.0/120", "64:ff9b::198.51.100.1", True),
        ("64:ff9b::198.51.100.1", "64:ff9b::198.51.100.1", True),
        ("64:ff9b::198.51.100.1", "198.51.100.1", False),
    ],
)
def test_a_proxy_is_trusted_as_it_connects(client, configure, proxy, peer, trusted):
    configure(TRUSTED_PROXY_COUNT=1, TRUSTED_PROXIES=[proxy])
    make_policy("p", "10/min", routes="/**", per="ip")
    client.get("/plain", REMOTE_ADDR=peer, HTTP_X_FORWARDED_FOR=CLIENT)
    assert peek("p", key=CLIENT).remaining == 10 - trusted
