"""What the admin prints can be typed back and searched for, and its times name their zone."""

from datetime import datetime

import pytest
from django.utils import timezone

from ratelimits.management.output import local_time
from ratelimits.models import Change, Limit, Override
from tests.admin.test_effects import POLICY, words
from tests.helpers import make_policy
from tests.support.clients import url
from tests.support.commands import import_policies, run

pytestmark = pytest.mark.usefixtures("console_site")


def found(client, model, term):
    return {str(row) for row in client.get(url(f"{model}_changelist"), {"q": term}).context["cl"].result_list}


def test_thousands_in_the_form_the_file_and_the_command(admin_client):
    form = POLICY | {"routes": "/search"}
    assert "misplaced comma" in admin_client.post(url("policy_add"), form | {"limits-0-amount": "1,00"}).text
    assert "whole number" in admin_client.post(url("policy_add"), form | {"limits-0-amount": "1.5"}).text
    admin_client.post(url("policy_add"), form | {"limits-0-amount": "1,000"})
    import_policies('policies.q = { limits = "2,000/min", routes = ["/health"] }')
    assert {limit.amount for limit in Limit.objects.all()} == {1000, 2000}
    run("override", "192.0.2.1", "--rate=10/s,1,000/min, 50,000/day")
    assert Override.objects.get().rate == "10/s, 1000/min, 50000/day"


def test_a_path_finds_the_policies_that_cover_it(admin_client):
    make_policy("wide", "9/s", routes=["/api/**"], exclude=["/api/export"])
    make_policy("writes", "9/s", routes=["POST /api/items/{id}"], mode="off")
    make_policy("export", "9/s")
    assert found(admin_client, "policy", "/api/items/7") == {"wide", "writes"}
    assert found(admin_client, "policy", "GET /api/items/7") == {"wide"}
    assert "export" in found(admin_client, "policy", "/api/export")
    for term in ("/search", "http://[", "/%00\ud7ff"):
        assert not found(admin_client, "policy", term)


def test_an_address_finds_the_ranges_that_hold_it(admin_client):
    for subject in ("203.0.113.0/24", "203.0.114.0/24", "2001:db8::/32"):
        Override.objects.create(subject=subject, action="block")
    for term in ("203.0.113.77", "ip:203.0.113.77", "203.0.113.128/25"):
        assert found(admin_client, "override", term) == {"ip:203.0.113.0/24: block"}
    assert found(admin_client, "override", "2001:DB8:1::5") == {"ip:2001:db8::/32: block"}


@pytest.mark.parametrize("use_tz", [True, False])
def test_times_name_their_zone(admin_client, settings, use_tz):
    settings.USE_TZ = use_tz
    settings.TIME_ZONE = "Europe/Berlin"
    assert "until 2099-07-01 18:00 CEST" in run("override", "192.0.2.1", "--block", "--until=2099-07-01 18:00")
    assert "July 1, 2099, 6 p.m. CEST" in words(admin_client.get(url("override_changelist")))
    assert local_time(Override.objects.get().expires_at) == "2099-07-01 18:00:00 CEST"
    winter = datetime.fromisoformat("2020-01-01 09:00")
    Change.objects.update(made_at=timezone.make_aware(winter) if use_tz else winter)
    assert "Jan. 1, 2020, 9 a.m. CET" in words(admin_client.get(url("change_changelist")))
    history = f"{url('override_changelist')}{Override.objects.get().pk}/history/"
    assert "The time zone is Europe/Berlin." in words(admin_client.get(history))
