import json

import pytest
from freezegun import freeze_time

from tests.helpers import make_policy, statuses
from tests.servers import wait_until
from tests.sites import Site
from tests.support.clients import url
from tests.support.commands import run

pytestmark = pytest.mark.usefixtures("console_site")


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
        assert "live" not in run("activity", "--last", "week")


def test_what_is_recorded_expires(client, count_in, redis_server):
    count_in(redis_server)
    make_policy("live", "1/min", routes=["/search"])
    statuses(lambda: client.get("/search"), 2)
    run("activity")
    lifetimes = [redis_server.client.ttl(key) for key in redis_server.client.keys("*activity*")]
    assert 0 < min(lifetimes) <= max(lifetimes) < 9 * 86_400


def test_a_flood_is_bounded_and_keeps_no_raw_value(client, count_in, redis_server):
    count_in(redis_server)
    make_policy("all", "1/hour", per=["header:x-key"], routes=["/**"])
    for number in range(250):
        statuses(lambda: client.get("/plugins/SECRET/logs/1?k=SECRET", HTTP_X_KEY=f"SECRET{number}"), 2)  # noqa: B023
    shown = run("activity")
    documents = redis_server.client.mget(redis_server.client.keys("*activity*"))
    assert b"secret" not in b"".join(documents).lower()
    assert max(len(json.loads(document).get("callers", ())) for document in documents) == 200
    assert "all enforce 250 250 0" in shown
    assert "GET /plugins/{plugin}/logs/{id}" in shown


@pytest.mark.live
def test_forwarded_headers_that_are_not_believed_are_logged_once_and_shown_in_the_status(tmp_path):
    site = Site(tmp_path)
    before = site.set_up("""
        from django.test import Client
        from tests.support.commands import run

        make_policy("all", "9/hour", routes=["/admin/**"], per="ip")
        Client().get("/admin/login/")
        run("activity")
        print(run("status"))
    """)
    assert "not believed" not in before
    with site.gunicorn(workers=1) as web:
        assert web.flood("/admin/login/", 3, headers={"X-Forwarded-For": "203.0.113.5"}) == {200: 3}
        assert web.log().count("TRUSTED_PROXY_COUNT") == 1
        wait_until(lambda: "not believed" in site.manage("ratelimits", "status").stdout)


def test_status_tells_of_the_operators_own_forwarded_header(admin_client, settings):
    assert "not believed" in admin_client.get(url("status"), HTTP_X_FORWARDED_FOR="203.0.113.5").text
    settings.RATELIMITS = {"TRUSTED_PROXY_COUNT": 1}
    page = admin_client.get(url("status"), HTTP_X_FORWARDED_FOR="<b>, 203.0.113.5").text
    assert "not believed" not in page
    assert "<td>203.0.113.5</td>" in page
    assert "<td>&lt;b&gt;, 203.0.113.5</td>" in page
