"""Tiers and overrides, as requests meet them."""

from datetime import timedelta

import pytest
from asgiref.sync import async_to_sync
from django.contrib.auth.models import Group

from ratelimits.models import Override, Policy, Tier
from tests.helpers import make_policy, statuses
from tests.sites import Site
from tests.support import views
from tests.support.clients import START, left, token

pytestmark = pytest.mark.usefixtures("tiers")


@pytest.fixture
def tiers(configure, alice):
    configure(TIER=f"{views.HERE}.plan")
    rates = {"pro": ["20/min"], "gold": ["30/min"], "partner": ["40/min"], "staff": ["unlimited"]}
    make_policy("p", "10/min", routes=["/api", "/plain", "/async"], tiers=rates)
    Tier.objects.filter(name="pro").update(groups=["paying"])


def join(user, group):
    user.groups.add(Group.objects.get_or_create(name=group)[0])


def override(subject, action, policy=None, tier=None, **fields):
    policy, tier = Policy.objects.filter(name=policy).first(), Tier.objects.filter(name=tier).first()
    return Override.objects.create(subject=subject, action=action, policy=policy, tier=tier, **fields)


def terms(response):
    """The amount that the caller is held to, or else the status."""
    return response.get("X-RateLimit-Limit", response.status_code)


def test_token_and_session_users_get_their_groups_tier(client, async_client, alice, bob):
    join(alice, "paying")
    assert [terms(client.get("/api", **each)) for each in (token(alice), token(bob), {})] == ["20", "10", "10"]
    async_client.force_login(alice)
    assert terms(async_to_sync(async_client.get)("/async")) == "20"


@pytest.mark.live
def test_a_change_of_groups_is_seen_within_ten_seconds(tmp_path):
    """In a process of its own, because under test a change is seen at once."""
    story = """
        from django.contrib.auth.models import Group, User
        from django.test import Client
        from freezegun import freeze_time
        from ratelimits.models import Tier

        make_policy("p", "10/min", routes="/**", tiers={"pro": ["20/min"]})
        Tier.objects.update(groups=["paying"])
        client, alice = Client(), User.objects.create_user("alice")
        client.force_login(alice)
        with freeze_time() as clock:
            client.get("/plain")
            alice.groups.add(Group.objects.create(name="paying"))
            for seconds in (9, 1):
                clock.tick(seconds)
                print(client.get("/plain")["X-RateLimit-Limit"])
    """
    assert Site(tmp_path, ROOT_URLCONF="tests.support.urls").set_up(story).split() == ["10", "20"]


@pytest.mark.live
def test_renaming_a_group_never_drops_its_members_tier(tmp_path):
    """An update of the group alone is what a worker sees until its rules have caught up."""
    story = """
        from django.contrib.auth.models import Group, User
        from django.test import Client
        from freezegun import freeze_time
        from ratelimits.models import Tier
        make_policy("p", "10/min", routes="/plain", tiers={"pro": ["20/min"]})
        Tier.objects.update(groups=["paying"])
        client, alice = Client(), User.objects.create_user("alice")
        alice.groups.add(group := Group.objects.create(name="paying"))
        client.force_login(alice)
        with freeze_time() as clock:
            client.get("/plain")
            group.name = "customers"
            group.save()
            print(client.get("/plain")["X-RateLimit-Limit"])
            Group.objects.update(name="clients")
            clock.tick(10)
            print(client.get("/plain")["X-RateLimit-Limit"])
    """
    assert Site(tmp_path, ROOT_URLCONF="tests.support.urls").set_up(story).split() == ["20", "20"]


def test_of_several_groups_the_tier_with_the_highest_priority_wins(client, alice):
    join(alice, "paying")
    join(alice, "golden")
    for priority, amount in [(5, "30"), (0, "20")]:
        Tier.objects.filter(name="pro").update(priority=1)
        Tier.objects.filter(name="gold").update(groups=["golden"], priority=priority)
        assert terms(client.get("/api", **token(alice))) == amount


def test_precedence(client, alice):
    client.force_login(alice)
    headers = {}
    steps = [
        (lambda: None, "10"),
        (lambda: join(alice, "paying"), "20"),
        (lambda: headers.update({"X-Plan": "gold"}), "30"),
        (lambda: override("user:alice", "tier", tier="partner"), "40"),
        (lambda: override("user:alice", "rate", rate="50/min"), "50"),
        (lambda: override("ip:127.0.0.1", "exempt"), 200),
        (lambda: override("ip:127.0.0.0/8", "block", "p"), 403),
    ]
    for step, expected in steps:
        step()
        assert terms(client.get("/plain", headers=headers)) == expected


def test_of_two_own_rates_the_more_particular_wins(client, alice):
    steps = [("ip:127.0.0.1", None), ("team:acme", None), ("user:alice", None), ("ip:127.0.0.0/8", "p")]
    steps += [("ip:127.0.0.0/24", "p"), ("ip:127.0.0.0/24", "p")]
    client.force_login(alice)
    for amount, (subject, policy) in enumerate(steps, 100):
        override(subject, "rate", policy, rate=f"{amount}/min")
        assert terms(client.get("/plain", headers={"X-Team": "acme"})) == str(amount)


@pytest.mark.parametrize(("plan", "expected"), [("staff", 200), ("no-such-tier", "10"), ("", "20")])
def test_what_the_tier_function_returns(client, alice, plan, expected):
    join(alice, "paying")
    client.force_login(alice)
    assert terms(client.get("/plain", headers={"X-Plan": plan})) == expected


def test_a_tier_function_that_raises_leaves_the_ordinary_limits(client, configure, caplog):
    configure(TIER=f"{views.HERE}.broken")
    assert terms(client.get("/plain")) == "10"
    assert "The TIER function failed" in caplog.text


def test_a_new_tier_keeps_the_counts(client):
    statuses(lambda: client.get("/plain"), 15)
    assert left(client.get("/plain", headers={"X-Plan": "pro"})) == 9


@pytest.mark.parametrize(
    ("fields", "meanwhile"),
    [
        ({"action": "block"}, 403),
        ({"action": "exempt"}, 200),
        ({"action": "rate", "rate": "5/min"}, "5"),
        ({"action": "rate", "rate": "unlimited"}, 200),
        ({"action": "tier", "tier": "gold"}, "30"),
    ],
)
def test_an_override_holds_for_its_subject_until_it_expires(client, clock, alice, bob, fields, meanwhile):
    override("user:alice", expires_at=START + timedelta(seconds=5), **fields)
    clock.tick(4.999)
    assert [terms(client.get("/api", **token(user))) for user in (alice, bob)] == [meanwhile, "10"]
    clock.tick(0.001)
    assert terms(client.get("/api", **token(alice))) == "10"


def test_an_override_follows_a_user_who_is_renamed(client, alice):
    override("user:alice", "block")
    alice.username = "alicia"
    alice.save()
    assert client.get("/api", **token(alice)).status_code == 403


def test_a_block_says_when_it_ends_and_never_why(client, clock, site):
    override("ip:127.0.0.1", "block", reason="Suspected fraud", expires_at=START + timedelta(hours=1))
    response = client.get("/plain")
    assert (response.status_code, response.json()["code"], response["Retry-After"]) == (403, "blocked", "3600")
    assert "fraud" not in response.text
    assert site == []


@pytest.mark.parametrize("subject", ["ip:127.0.0.0/8", "user:alice", "team:acme"])
@pytest.mark.parametrize("protocol", ["wsgi", "asgi"])
def test_a_block_for_all_policies_covers_the_whole_site(client, async_client, alice, subject, protocol):
    override(subject, "block")
    client = client if protocol == "wsgi" else async_client
    client.force_login(alice)
    get = client.get if protocol == "wsgi" else async_to_sync(client.get)
    paths = ["/health", "/private", "/unthrottled", "/staff", "/nowhere"]
    assert [get(path, headers={"X-Team": "acme"}).json()["code"] for path in paths] == ["blocked"] * 5


def test_a_block_for_one_policy_covers_only_its_requests(client):
    make_policy("trial", "1/min", routes="/health", mode="shadow")
    for policy in ("p", "trial"):
        override("ip:127.0.0.1", "block", policy)
    assert [client.get(path).status_code for path in ("/plain", "/health")] == [403, 200]


def test_an_ipv6_override_covers_the_callers_network(client):
    override("ip:2001:db8::1", "block")
    peers = ["2001:db8::2", "2001:db8:0:1::1"]
    assert [client.get("/plain", REMOTE_ADDR=peer).status_code for peer in peers] == [403, 200]


@pytest.mark.usefixtures("with_or_without_middleware")
def test_an_early_policy_sees_only_address_overrides(client, alice):
    make_policy("early", "5/min", routes="/private", per="ip")
    override("user:alice", "exempt")
    assert terms(client.get("/private", **token(alice))) == "5"
    override("ip:127.0.0.1", "exempt")
    assert terms(client.get("/private", **token(alice))) == 200


def test_a_rate_for_all_policies_leaves_slots_as_they_are(client):
    make_policy("slots", "2 at once", routes="/health")
    override("ip:127.0.0.1", "rate", rate="500/min")
    assert [terms(client.get(path)) for path in ("/plain", "/health")] == ["500", "2"]


def test_a_superuser_can_reach_the_admin_to_lift_a_block(client, admin_client):
    override("ip:127.0.0.1", "block")
    assert [each.get("/admin/").status_code for each in (admin_client, client)] == [200, 403]
    assert admin_client.get("/plain").status_code == 403
