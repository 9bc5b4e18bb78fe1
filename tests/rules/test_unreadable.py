"""A policy whose row was spoilt before the process started is never unlimited."""

import pytest

from ratelimits.models import Limit, Policy
from tests.helpers import make_policy, statuses

pytestmark = pytest.mark.usefixtures("site")


def test_unreadable_limits_refuse_what_the_policy_covers(client):
    make_policy("p", "1/min", routes=["/plain"])
    Limit.objects.update(period="fortnight")
    assert client.get("/plain").json()["code"] == "policy_missing"
    assert client.get("/api").status_code == 200
    Limit.objects.update(period="min")
    assert statuses(lambda: client.get("/plain"), 2) == [200, 429]


@pytest.mark.parametrize(
    "spoilt", [{"routes": ["plain"]}, {"per": ["no such: part"]}, {"mode": "on"}, {"who": "?"}, {"code": "two words"}]
)
def test_with_another_field_unreadable_the_limits_still_hold(client, spoilt):
    make_policy("p", "1/min", routes=["/plain"])
    Policy.objects.update(**spoilt)
    assert statuses(lambda: client.get("/plain"), 2) == [200, 429]


def test_an_unreadable_tier_gets_the_ordinary_limits(client, configure):
    configure(TIER="tests.support.views.plan")
    make_policy("p", "1/min", routes=["/plain"], tiers={"pro": ["5/min"]})
    Limit.objects.exclude(tier=None).update(period="fortnight")
    assert statuses(lambda: client.get("/plain", headers={"X-Plan": "pro"}), 2) == [200, 429]


@pytest.mark.parametrize("mode", ["shadow", "off"])
def test_a_policy_that_is_not_enforced_refuses_nothing(client, mode):
    make_policy("p", "1/min", routes=["/plain"], mode=mode)
    Limit.objects.update(period="fortnight")
    assert statuses(lambda: client.get("/plain"), 2) == [200, 200]


def test_the_admin_stays_open(client, admin_user, settings):
    settings.ROOT_URLCONF = "tests.urls"
    policy = make_policy("p", "1/min", routes=["/**"])
    Limit.objects.update(period="fortnight")
    assert client.post("/admin/login/", {"username": "admin", "password": "password"}).status_code == 302
    assert client.get(f"/admin/ratelimits/policy/{policy.pk}/change/").status_code == 200
