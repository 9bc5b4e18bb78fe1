"""The Usage page and its CSV, what Look up says of a quota, and ``READABLE_KEYS``."""

import csv
from datetime import UTC, datetime
from unittest.mock import patch

import pytest
from django.core.exceptions import ImproperlyConfigured
from django.core.management import CommandError

from ratelimits import Plan, RateLimited, charge, grant
from ratelimits.models import Change, Override, Policy
from tests.helpers import make_policy
from tests.operations.test_look_up import paste, words
from tests.support import billing
from tests.support.clients import url
from tests.support.commands import command, run

UUID = "0b9f6c1e-7a52-4d0e-9c3b-5f2a8e41d7aa"


@pytest.fixture(autouse=True)
def _quota(configure, clock, monkeypatch):
    configure(PLANS=billing.PLANS)
    monkeypatch.setattr(billing, "subscriptions", {})
    make_policy("tokens", "1000/month", per="team", tiers={"pro": ["5000/month"]})


def rows(*options, policy="tokens"):
    head, *found = csv.reader(command("usage", "--policy", policy, "--csv", *options).splitlines())
    assert head == ["customer", "used", "limit", "plan", "starts", "ends"]
    return [row[:4] for row in found]


def page(staff, **query):
    return words(staff("view_policy").get(url("quotas"), query))


def test_the_largest_comes_first_with_the_limit_and_plan_of_now(staff):
    charge("tokens", key="small co", cost=10)
    charge("tokens", key="acme", cost=900)
    billing.subscriptions["acme"] = Plan(tier="pro")
    run("override", "team:small co", "--rate", "70/month", "--policy", "tokens")
    assert rows() == [["team:acme", "900", "5000", "pro"], ["team:small co", "10", "70", "own rate"]]
    assert "team:acme 900 5,000 4,100 of 5,000 left pro Jan 1" in page(staff)
    assert "small" not in page(staff, q="ACM")


def test_a_top_up_and_a_plans_own_limit_show_before_the_next_charge():
    charge("tokens", key="acme", cost=900)
    grant("tokens", key="acme", amount=500, id="order-9")
    assert rows()[0][:3] == ["team:acme", "900", "1500"]
    billing.subscriptions["acme"] = Plan(tier="pro", limits={"tokens": ["7000/month"]})
    assert rows() == [["team:acme", "900", "7500", "pro"]]


def test_a_quota_that_everyone_shares_shows_its_top_up(staff):
    make_policy("all", "100/month", per=[])
    charge("all", cost=7)
    grant("all", amount=5)
    assert rows(policy="all")[0][1:3] == ["7", "105"]
    assert "everyone 7 105 98 of 105 left" in page(staff, policy="all").lower()


def test_a_site_without_time_zones(staff, settings, clock):
    settings.USE_TZ = False
    settings.TIME_ZONE = "Pacific/Auckland"
    charge("tokens", key="acme", cost=900)
    grant("tokens", key="acme", amount=500)
    assert "team:acme 900 1,500 600 of 1,500 left" in page(staff)
    assert "Jan 1, 13:00 \N{EN DASH} Feb 1 2030, 13:00" in page(staff)
    clock.move_to(datetime(2030, 2, 1, tzinfo=UTC))
    charge("tokens", key="acme", cost=5)
    assert [rows()[0][1:3], rows("--on", "2030-01-31")[0][1]] == [["5", "1000"], "900"]


def test_use_before_a_reset_is_in_the_same_row(staff):
    charge("tokens", key="acme", cost=400)
    run("reset", "team:acme")
    assert "400 0 of it counts now 1,000 1,000 of 1,000 left" in page(staff)
    charge("tokens", key="acme", cost=300)
    assert rows() == [["team:acme", "700", "1000", ""]]
    assert "700 300 of it counts now" in page(staff)


def test_an_ended_period_keeps_its_limit_and_outlives_the_policy(staff, clock):
    charge("tokens", key="acme", cost=400)
    clock.move_to(datetime(2030, 2, 3, tzinfo=UTC))
    billing.subscriptions["acme"] = Plan(tier="pro")
    assert rows() == []
    assert "team:acme 400 1,000" in page(staff, on="2030-01-15")
    Policy.objects.all().delete()
    assert rows("--on", "2030-01-15") == [["team:acme", "400", "1000", ""]]


def test_a_user_is_shown_and_found_by_name(staff, alice, bob):
    make_policy("seats", "9/month", per="user")
    charge("seats", key=alice.pk)
    charge("seats", key=bob.pk)
    shown = page(staff, policy="seats", q="lic")
    assert ("user:alice 1 9" in shown, "bob" in shown) == (True, False)


def test_a_name_stays_text(staff):
    charge("tokens", key="<b>;=1+1")
    assert rows()[0][0] == "team:<b>;'=1+1"
    assert "<b>;" not in staff("view_policy").get(url("quotas")).text


def test_bad_input_and_permission(staff):
    assert "Enter a valid date" in page(staff, on="soon")
    assert "Null characters" in page(staff, q="\0")
    assert "Nobody has used" in page(staff, on="0001-01-01")
    assert "There is no durable policy" in page(staff, policy="tokns")
    assert staff().get(url("quotas")).status_code == 403
    with pytest.raises(CommandError, match="Give either"):
        run("usage", "team:acme", "--csv")


def test_look_up_shows_use_and_allows_for_costs(staff):
    charge("tokens", key="acme", cost=900)
    assert "900 100 of 1,000 left only if it costs 100 or less" in words(paste(staff("view_policy"), "team:acme"))
    with pytest.raises(RateLimited):
        charge("tokens", key="acme", cost=250)
    assert "needed 250, and only 100 is left" in run("usage", "team:acme")


@pytest.mark.parametrize(("real", "typo"), [("acme", "Acme"), ("Acme", "ACME")])
def test_a_typo_is_no_team(staff, real, typo):
    charge("tokens", key=real)
    for shown in run("usage", f"team:{typo}"), words(paste(staff("view_policy"), f"team:{typo}")):
        assert f"Nothing is known of team:{typo}" in shown
        assert f"Did you mean team:{real}" in shown
        assert "1000/month" not in shown


@pytest.mark.parametrize("value", [UUID, "billing@example.com"])
def test_a_readable_key_is_shown_everywhere(configure, staff, value):
    subject = f"team:{value}"
    run("override", subject, "--rate", "3/month", "--policy", "tokens")
    assert value not in Override.objects.get().subject
    configure(READABLE_KEYS=["team"])
    run("override", subject, "--rate", "5/month", "--policy", "tokens")
    assert Override.objects.get().subject == subject
    charge("tokens", key=value, cost=5)
    with pytest.raises(RateLimited):
        charge("tokens", key=value)
    assert rows()[0][:3] == [subject, "5", "5"]
    assert subject in run("activity")
    assert paste(staff("view_policy"), subject).request["QUERY_STRING"].count("%23") == 0
    run("reset", subject)
    assert subject in str(Change.objects.order_by("pk").values().last())


@pytest.mark.parametrize("value", ["team", ["teem"], ["api_key"], [1]])
def test_readable_keys_must_be_from_keys(configure, value):
    configure(READABLE_KEYS=value)
    with pytest.raises(ImproperlyConfigured, match=r"READABLE_KEYS.*from KEYS"):
        charge("tokens", key="acme")


def test_the_csv_translates_nothing_for_each_customer():
    def translations():
        with patch("django.utils.translation._trans.gettext", side_effect=str) as gettext:
            rows()
        return gettext.call_count

    charge("tokens", key="acme")
    rows()  # The first run imports modules, which translate too.
    for_one = translations()
    charge("tokens", key="small co")
    assert translations() == for_one
