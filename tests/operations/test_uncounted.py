"""A policy that never finds its key says so."""

import pytest
from django.contrib import admin
from django.urls import path

from ratelimits import ratelimit
from ratelimits.models import Policy
from tests.helpers import make_policy, statuses
from tests.support.clients import url
from tests.support.commands import run
from tests.support.urlconfs import api, urlconf


def team(request):
    return getattr(request.user, "last_name", None)


@pytest.fixture
def reports(admin_client, settings):
    settings.RATELIMITS = {"KEYS": {"team": f"{__name__}.team"}}
    settings.ROOT_URLCONF = urlconf(
        path("admin/", admin.site.urls), path("api/items", api()), path("api/twice", ratelimit("p")(api()))
    )

    def read():
        pages = [admin_client.get(url(name)).text for name in ("policy_changelist", "activity", "status")]
        return [*pages, run("status"), run("activity"), run("activity", "--last", "week")]

    return read


@pytest.mark.parametrize(
    ("fields", "why"),
    [
        ({"per": "api_key"}, "no API key was found"),
        ({"who": "api_key"}, "no API key was found"),
        ({"per": ["ip", "user"]}, "no user was found"),
        ({"who": "signed_in", "mode": "shadow"}, "no user was found"),
        ({"per": "team"}, "the key function team returned None"),
    ],
)
def test_it_says_what_was_missing_until_it_counts_a_request(reports, client, alice_client, fields, why):
    make_policy("p", "5/min", routes="/api/**", **fields)
    statuses(lambda: client.get("/api/items"), 2)
    run("activity")  # The next ones are added to what is stored.
    client.get("/api/items", headers={"Authorization": "Token wrong"})
    for report in reports():
        assert f"covered 3 requests, and counted none: {why}" in report
    alice_client.get("/api/items")
    assert "counted none" not in str(reports())


def test_a_request_is_one_however_many_entry_points_see_it(reports, client):
    make_policy("p", "5/min", routes="/**", per="api_key")
    client.get("/api/twice")
    assert "covered 1 request, and" in run("status")


def test_nothing_is_said_without_cause(reports, client, alice_client):
    make_policy("visitors", "5/min", routes="/api/**", who="anonymous")
    make_policy("p", "5/min", routes="/api/**", per="api_key")
    run("explain", "GET", "/api/items")
    assert "counted none" not in str(reports())
    client.force_login(alice_client.user)
    client.get("/api/items")
    Policy.objects.filter(name="p").update(mode="off")
    assert "counted none" not in str(reports())
