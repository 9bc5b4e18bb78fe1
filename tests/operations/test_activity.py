import json
import re
import time

import pytest
from django.http import HttpResponse
from django.urls import path
from freezegun import freeze_time

from ratelimits import charge
from tests.helpers import make_policy, statuses
from tests.servers import wait_until
from tests.sites import Site
from tests.support import internals
from tests.support.clients import url
from tests.support.commands import run
from tests.support.urlconfs import api, urlconf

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


def test_each_answer_is_counted_apart(client):
    with freeze_time("2031-01-01 10:30"):
        for mode, times in (("shadow", 16), ("enforce", 3)):
            make_policy("trial", "1/hour", mode=mode, routes=["/search"])
            statuses(lambda: client.get("/search"), times)
        run("override", "127.0.0.1", "--block", "--policy", "trial")
        statuses(lambda: client.get("/search"), 2)
        shown = run("activity")
    for answer in ("15 would refuse", "3 429", "2 403"):
        assert shown.count(f"ip:127.0.0.1 trial {answer}") == 2  # In both lists.
    assert "1 allowed, 5 refused, 15 would be refused\n403 blocked: 2\n429 too many requests: 3" in shown


def test_a_request_counts_once_in_the_totals(alice_client):
    make_policy("before", "9/hour", per=["ip"], routes=["/api/**"])
    make_policy("after", "5/hour", routes=["/api/**"])
    make_policy("also", "5/hour", per=["team"], routes=["/api/**"])
    make_policy("trial", "4/hour", per=["ip"], mode="shadow", routes=["/api/**"])
    assert statuses(lambda: alice_client.get("/api/items"), 7) == [200] * 5 + [429] * 2
    shown = run("activity")
    assert "Requests: 4 allowed, 2 refused, 1 would be refused" in shown
    assert "before enforce 7 0 0" in shown
    assert "Requests: 7 allowed, 0 refused" in run("activity", "--policy", "before")


def test_a_charge_in_a_view_belongs_to_its_request_and_one_in_a_task_counts_alone(client, monkeypatch):
    make_policy("pages", "9/hour", routes=["/search"])
    make_policy("mail", "9/hour")

    def send_mail(text):
        charge("mail", key="provider")
        run("activity")  # The counts may be sent in the middle of a request.
        return HttpResponse(text)

    monkeypatch.setattr("tests.support.console_site.HttpResponse", send_mail)
    client.get("/search")
    assert "Requests: 1 allowed" in run("activity")
    charge("mail", key="provider")
    assert "Requests: 2 allowed" in run("activity")


def test_a_policy_that_counts_refused_requests_does_not_call_them_allowed(client):
    make_policy("strict", "9/min", "1/hour", count_refused=True, routes=["/search"])
    statuses(lambda: client.get("/search"), 3)
    assert "strict enforce 1 2 0" in run("activity")


def refuse_callers(client, count):
    make_policy("all", "1/day", per=["ip"], routes=["/search"])
    for number in (*range(count), *range(count)):
        client.get("/search", REMOTE_ADDR=f"10.0.0.{number}")


def test_a_shortened_list_says_how_many_more_there_are(client, admin_client):
    refuse_callers(client, 42)
    assert run("activity").count("and 17 more, which --all lists") == 2
    assert run("activity", "--all").count(" all 1 429") == 84
    for name in ("most", "recent"):
        pages = [admin_client.get(url("activity"), {"list": name, "p": number}).text for number in (1, 2)]
        assert "Showing 1 to 25 of 42." in pages[0]
        assert pages[1].count("Showing 26 to 42 of 42.") == 1
        assert len(set(re.findall(r">ip:([\d.]+)<", "".join(pages)))) == 42


def test_callers_who_were_too_many_to_keep_are_counted(client, admin_client):
    with freeze_time("2020-01-01 10:30"):
        refuse_callers(client, 230)
        assert "30 more refusals are not listed" in admin_client.get(url("activity")).text
        assert "too many to keep: 30." in run("activity")


def test_what_the_first_release_recorded_opens_and_is_added_to(client, admin_client):
    uid = make_policy("api", "1/day", routes=["/search"]).uid
    with freeze_time("2020-01-01 10:30"):
        now = int(time.time() * 1000)
        counts = {"counts": {uid: [5, 3, 0], "": [0, 2, 0]}}
        callers = {
            "callers": [
                ["0a1b2c3d", uid, "ip:10.0.0.1", "10.0.0.1", None, "GET /search", False, 429, 3, now],
                ["ffeeddcc", "", "ip:10.0.0.2", "10.0.0.2", None, "GET /search", False, 403, 2, now],
            ]
        }
        internals.store_document(f"activity:60:{now // 60_000}", json.dumps(counts))
        internals.store_document(f"activity:3600:{now // 3_600_000}", json.dumps(counts | callers))
        internals.store_document("activity:recent", json.dumps(callers))
        assert "Requests: 5 allowed, 5 refused" in run("activity")
        assert "Site-wide block" in admin_client.get(url("activity")).text
        assert "Caller: ip:10.0.0.1" in run("usage", "0a1b2c3d" + "0" * 24)
        statuses(lambda: client.get("/search", REMOTE_ADDR="10.0.0.1"), 2)
        for span in ("hour", "day"):
            shown = run("activity", "--last", span)
            assert "Requests: 6 allowed, 6 refused" in shown
            assert "ip:10.0.0.1 api 4 429" in shown


def test_values_that_the_second_release_kept_beside_its_rows_stay_readable(client):
    uid = make_policy("teams", "1/day", per=["team"], routes=["/plain"]).uid
    row = ["0a1b2c3d" * 2, uid, "#abc", "10.0.0.1", None, "GET /plain", False, 429, 3, int(time.time() * 1000)]
    internals.store_document("activity:recent", json.dumps({"callers": [row], "values": {"#abc": "acme"}}))
    assert "team:acme teams 3 429" in run("activity")
    make_policy("api", "1/day", routes=["/search"])
    statuses(lambda: client.get("/search"), 2)
    assert "team:acme teams 3 429" in run("activity")


@pytest.mark.parametrize(
    ("part", "name"),
    [("team", "team:acme"), ("url:plugin", "url:plugin:maps"), ("route", "route:GET /plugins/{plugin}/logs/{id}")],
)
def test_a_value_that_is_no_secret_is_readable_and_can_be_looked_up(alice_client, client, part, name):
    make_policy("logs", "1/hour", per=[part], who="signed_in", routes=["/plugins/**"])
    client.force_login(alice_client.user)
    statuses(lambda: client.get("/plugins/maps/logs/1"), 2)
    assert f"{name} logs 1 429" in run("activity")
    assert f"Caller: {name}\nTier: none\nHas reached a limit of the policy logs." in run("usage", name)


def sent(request):
    given = {**request.headers, **request.POST.dict(), **request.GET.dict(), **request.COOKIES}
    return next(filter(None, map(given.get, ["X-Api-Key", "X-Team", "name", "token", "id"])))


@pytest.mark.parametrize(
    ("part", "options"),
    [
        ("client", {"HTTP_X_API_KEY": "hunter2"}),
        ("client", {"HTTP_COOKIE": "a=b; id=hunter2"}),
        ("client", {"QUERY_STRING": "a=b&token=hunter2"}),
        ("client", {"QUERY_STRING": "name=hunter2"}),
        ("client", {"HTTP_X_TEAM": "hunter2@example.com"}),
        ("client", {"HTTP_X_TEAM": "hunter2" * 4}),
        ("client", {"data": {"name": "hunter2"}}),
        ("client", {"HTTP_X_TEAM": "hunter2", "HTTP_AUTHORIZATION": "Basic aHVudGVyMjp4"}),
        ("token", {"HTTP_X_TEAM": "hunter2"}),
        ("header:x-team", {"HTTP_X_TEAM": "hunter2"}),
        ("url:plugin", {}),
    ],
)
def test_a_value_that_may_be_a_secret_is_not_kept(client, settings, part, options):
    settings.RATELIMITS = {"KEYS": dict.fromkeys(["client", "token"], f"{__name__}.sent")}
    make_policy("logs", "1/hour", per=[part], routes=["/plugins/**"])
    send = client.post if "data" in options else client.get
    plugin = "hunter2" if part == "url:plugin" else "maps"
    assert statuses(lambda: send(f"/plugins/{plugin}/logs/1", **options), 2) == [200, 429]
    assert f"{part}:#" in (shown := run("activity"))
    assert "hunter2" not in shown


def from_url(request):
    return request.resolver_match.kwargs["code"].upper()


def from_body(request):
    return request.data["password"]


@pytest.mark.parametrize("part", ["url:code", "from_url", "from_body"])
def test_a_signed_in_users_secret_is_not_kept(alice_client, settings, part):
    settings.RATELIMITS = {"KEYS": {name: f"{__name__}.{name}" for name in ("from_url", "from_body")}}
    settings.ROOT_URLCONF = urlconf(path("confirm/<code>", api()))
    make_policy("tries", "1/hour", per=[part], who="signed_in", routes=["/confirm/**"])
    assert statuses(lambda: alice_client.post("/confirm/hunter2", {"password": "hunter2x"}), 2) == [200, 429]
    assert f"{part}:#" in (shown := run("activity"))
    assert "hunter2" not in shown.lower()


@pytest.mark.parametrize("signed_in", [False, True])
def test_a_key_that_a_view_charges_is_readable_unless_it_may_be_a_mistyped_password(client, alice, settings, signed_in):
    def view(request):
        assert request.user.is_authenticated == signed_in
        charge("tries", key=request.POST["name"])
        return HttpResponse()

    settings.ROOT_URLCONF = urlconf(path("try", view))
    make_policy("tries", "1/hour", per=["team"])
    if signed_in:
        client.force_login(alice)
    assert statuses(lambda: client.post("/try", {"name": "hunter2"}), 2) == [200, 429]
    assert ("team:hunter2" in run("activity")) == signed_in


def test_what_is_recorded_expires(client, count_in, redis_server):
    count_in(redis_server)
    make_policy("live", "1/min", routes=["/search"])
    statuses(lambda: client.get("/search"), 2)
    run("activity")
    lifetimes = [redis_server.client.ttl(key) for key in redis_server.client.keys("*activity*")]
    assert 0 < min(lifetimes) <= max(lifetimes) < 9 * 86_400


@pytest.mark.slow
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


@pytest.mark.parametrize("per", ["ip", "user"])  # It refuses in the shadow's own check, or in a later one.
@pytest.mark.parametrize("sent_between", [False, True])
def test_a_shadow_would_refuse_only_requests_that_were_allowed(alice_client, monkeypatch, per, sent_between):
    make_policy("trial", "1/hour", per=["ip"], mode="shadow", routes=["/api/**"])
    make_policy("live", "3/hour", per=[per], routes=["/api/**"])
    if sent_between:
        monkeypatch.setattr("tests.support.console_site.Items.check_permissions", lambda *_: run("activity"))
    assert statuses(lambda: alice_client.get("/api/items"), 8) == [200] * 3 + [429] * 5
    assert "1 allowed, 5 refused, 2 would be refused" in run("activity")
    shown = run("activity", "--policy", "trial")
    assert "1 allowed, 0 refused, 2 would be refused" in shown
    assert shown.count("ip:127.0.0.1 trial 2 would refuse") == 2  # In both lists.
