import json

import pytest
from freezegun import freeze_time

from ratelimits.callers import caller as callers
from ratelimits.engine.activity import MOST_CALLERS, RECENT, recorder
from ratelimits.stores import get_store
from tests.console.kit import run, url
from tests.helpers import make_policy, statuses

pytestmark = pytest.mark.usefixtures("site")


def test_each_span_sums_its_own_time_and_then_forgets(client):
    make_policy("contact", "1/min")
    make_policy("export", "1/min")
    make_policy("live", "3/min", routes=["/search"])
    make_policy("trial", "1/min", mode="shadow", routes=["/search"])
    with freeze_time("2031-01-01 10:30") as clock:
        statuses(lambda: client.get("/search"), 3)
        assert "trial shadow 1 0 2" in run("activity")
        assert "ip:127.0.0.1 trial 2 would refuse" in run("activity")
        assert "live" not in run("activity", "--policy", "trial")
        for hours, gone, kept in ((2, "hour", "day"), (24, "day", "week")):
            clock.tick(hours * 3600)
            assert "live" not in run("activity", "--last", gone)
            assert "live enforce 3 0 0" in run("activity", "--last", kept)
        clock.tick(9 * 86_400)
        assert get_store().store.find("activity", 10) == []


def test_a_flood_is_bounded_and_keeps_no_raw_value(client):
    make_policy("all", "1/hour", per=["header:x-key"], routes=["/**"])
    for number in range(MOST_CALLERS + 50):
        statuses(lambda: client.get("/plugins/SECRET/logs/1?k=SECRET", HTTP_X_KEY=f"SECRET{number}"), 2)  # noqa: B023
    recorder.flush()
    store = get_store().store
    assert b"secret" not in b"".join(store.read(store.find("activity", 100))).lower()
    assert len(json.loads(store.read([RECENT])[0])["callers"]) == MOST_CALLERS
    shown = run("activity")
    assert "all enforce 250 250 0" in shown
    assert "GET /plugins/{plugin}/logs/{id}" in shown


def test_status_tells_of_forwarded_headers_that_any_request_had(client, admin_client, settings, monkeypatch):
    monkeypatch.setattr(callers, "_warned", set())
    make_policy("all", "9/hour", routes=["/search"])
    client.get("/search")
    assert "not believed" not in admin_client.get(url("status")).text
    client.get("/search", HTTP_X_FORWARDED_FOR="203.0.113.5")
    assert "not believed" in admin_client.get(url("status")).text
    settings.RATELIMITS = {"TRUSTED_PROXY_COUNT": 1}
    page = admin_client.get(url("status"), HTTP_X_FORWARDED_FOR="<b>, 203.0.113.5").text
    assert "not believed" not in page
    assert "<td>203.0.113.5</td>" in page
    assert "<td>&lt;b&gt;, 203.0.113.5</td>" in page
