"""``ban`` and ``statuses``."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from datetime import timedelta
from html import unescape

import pytest
from asgiref.sync import async_to_sync
from django.core.exceptions import ValidationError
from django.core.management import CommandError
from django.http import HttpResponse
from django.test import AsyncClient, Client
from django.urls import path
from django.utils import timezone

from ratelimits import RateLimited, charge, hold, peek, reset, usage
from ratelimits.models import Change, Policy
from ratelimits.testing import override_policy
from tests.admin.test_stale_forms import Tab
from tests.helpers import make_policy, statuses
from tests.support import internals
from tests.support.clients import START, url
from tests.support.commands import export_policies, import_policies, run
from tests.support.logs import SCANNERS
from tests.urls import urlpatterns as site_patterns

pytestmark = [pytest.mark.django_db, pytest.mark.urls(__name__)]
ADDRESS, DAY = "203.0.113.9", 86_400


def nested(request, depth):
    """So many requests of one visitor are in progress at once."""
    return Client(REMOTE_ADDR=ADDRESS).get(f"/nested/{depth - 1}") if depth else HttpResponse()


def leave(request):
    raise KeyboardInterrupt


urlpatterns = [
    path("status/<int:status>", lambda request, status: HttpResponse(status=status)),
    path("nested/<int:depth>", nested),
    path("leave", leave),
    *site_patterns,
]


@pytest.fixture
def visitor():
    return Client(REMOTE_ADDR=ADDRESS)


def banning(*limits, **fields):
    return make_policy("p", *limits, **{"per": "ip", "ban": ["10min", "1h"]} | fields)


def wait_after(times=1, **arguments):
    """The last charge's Retry-After, which is 0 if it was allowed."""
    for _ in range(times):
        try:
            decision = charge("p", **{"key": ADDRESS} | arguments)
        except RateLimited as error:
            decision = error.decision
    return decision.retry_after


@pytest.mark.parametrize("is_async", [False, True])
def test_a_scanner_is_banned_from_every_page(client, clock, is_async):
    import_policies(SCANNERS)
    get = async_to_sync(AsyncClient().get) if is_async else client.get
    for status in 200, 401, 500:
        assert statuses(lambda status=status: get(f"/status/{status}"), 21) == [status] * 21
    assert statuses(lambda: get("/.env"), 21) == [404] * 20 + [429]
    clock.tick(120)
    for page in "/status/200", "/.env":
        response = get(page)
        assert (response.status_code, response["Retry-After"], response["X-RateLimit-Remaining"]) == (429, "480", "0")
    assert Client(REMOTE_ADDR=ADDRESS).get("/status/200").status_code == 200
    clock.tick(480)
    assert get("/status/200").status_code == 200


def test_visitors_whose_requests_are_parallel_or_abandoned_are_not_banned(visitor):
    banning("3/min", routes="/**", counts="failures", statuses=[404])
    assert visitor.get("/nested/5")["Retry-After"] == "1"
    for _ in range(4):
        with suppress(KeyboardInterrupt):
            visitor.get("/leave")
    assert visitor.get("/nested/2").status_code == 200


@pytest.mark.parametrize("window", ["rolling", "fixed", "bucket"])
def test_a_request_that_outlasts_its_charge_does_not_get_the_next_one_banned(clock, window):
    banning(f"1/s {window}", counts="failures")
    with ExitStack() as second:
        with hold("p", key=ADDRESS):
            clock.tick(1)
            second.enter_context(hold("p", key=ADDRESS))
        assert wait_after() == 1


def test_a_request_that_runs_for_minutes_gets_nobody_banned(clock):
    banning("1/hour", counts="failures", ban="1d")
    with hold("p", key=ADDRESS):
        for _ in range(4):
            clock.tick(30)
            internals.renew_leases()
        assert wait_after() == 1
    clock.tick(1)
    assert (wait_after(), wait_after()) == (0, DAY)


def test_statuses_narrow_successes_too(visitor):
    make_policy("p", "1/min", routes="/**", counts="successes", statuses=[201])
    assert [visitor.get(f"/status/{each}").status_code for each in (200, 404, 201, 200)] == [200, 404, 201, 429]


@pytest.mark.parametrize("count_refused", [False, True])
@pytest.mark.parametrize("window", ["rolling", "sliding", "fixed", "calendar", "bucket"])
def test_bans_grow_until_a_day_passes_without_one(clock, window, count_refused):
    banning(f"2/min {window}", "100/day", count_refused=count_refused, warn_at=50)
    for pause, length in (0, 600), (0, 3600), (DAY - 1, 3600), (DAY, 600):
        clock.tick(pause)
        assert (wait_after(2), wait_after()) == (0, length)
        clock.tick(length - 1)
        assert (wait_after(5), wait_after(cost=0)) == (1, 1)
        clock.tick(1)


def test_a_budget_that_outlasts_the_ban_is_one_offence(clock):
    banning("1/day")
    assert wait_after(2) == DAY
    clock.tick(DAY - 60)
    assert wait_after() == 60
    banning("2/day")
    assert wait_after() == 0


def test_what_is_no_offence(clock):
    banning("2/min", "1 at once")
    assert wait_after(cost=3) is None
    with hold("p", key=ADDRESS), pytest.raises(RateLimited), hold("p", key=ADDRESS):
        pass
    assert (wait_after(), peek("p", key=ADDRESS).retry_after, wait_after(wait=1)) == (0, 60, 60)
    assert wait_after() == 600
    clock.tick(100)
    assert (peek("p", key=ADDRESS).retry_after, wait_after(wait=100)) == (500, 500)
    with pytest.raises(RateLimited), hold("p", key=ADDRESS, wait=100):
        pass
    assert peek("p", key=ADDRESS).retry_after == 500


def test_callers_with_no_address_are_not_banned_together(clock):
    banning("1/min", routes="/**")
    assert [Client(REMOTE_ADDR="").get("/status/200").get("Retry-After") for _ in range(2)] == [None, "60"]


def test_only_the_spent_one_of_several_values_is_banned(visitor, clock):
    banning("1/min", routes="/**", per="query:q")
    answers = [visitor.get(f"/status/200?{query}").get("Retry-After") for query in ("q=a", "q=b&q=a", "q=b", "q=a")]
    assert answers == [None, "600", None, "600"]


@pytest.mark.parametrize("counts", ["requests", "failures"])
def test_a_crowd_is_one_offence_on_every_store(each_store, counts, rf):
    banning("5/min", durable=each_store == "durable", counts=counts)
    wait_after()
    with ThreadPoolExecutor(8) as threads:
        waits = sorted(threads.map(wait_after, [1] * 24))
    assert waits[:4] == [0] * 4 and 570 < waits[4] <= waits[-1] == 600
    assert f"ip:{ADDRESS}" in run("activity").partition("BANNED UNTIL")[2]
    [budget] = usage(request=rf.get("/", REMOTE_ADDR=ADDRESS))
    assert budget.reset_at > timezone.now() + timedelta(minutes=9)
    reset("p", key=ADDRESS)
    assert (wait_after(5), wait_after()) == (0, 600)


def test_a_banned_callers_flood_takes_hardly_any_call(visitor, count_in, redis_server, clock):
    count_in(redis_server)
    banning("3/min", routes="/**", counts="failures", count_refused=True)
    statuses(lambda: visitor.get("/.env"), 3)
    redis_server.client.config_resetstat()
    assert statuses(lambda: visitor.get("/.env"), 30) == [429] * 30
    assert redis_server.client.info("commandstats")["cmdstat_evalsha"]["calls"] == 1
    assert all(redis_server.client.pttl(key) > 0 for key in redis_server.client.scan_iter())


def test_usage_shows_nothing_left_until_a_ban_ends(rf, clock):
    banning("1/min", "9/hour", ban="2h")
    make_policy("q", "5/min", per="ip")
    wait_after(2)
    clock.tick(61)
    minute, hour, other = usage(request=rf.get("/", REMOTE_ADDR=ADDRESS))
    assert [(each.used, each.remaining) for each in (minute, hour, other)] == [(0, 0), (1, 0), (0, 5)]
    assert minute.reset_at == hour.reset_at == START + timedelta(hours=2)
    clock.tick(7200 - 61)
    assert [each.remaining for each in usage("p", request=rf.get("/", REMOTE_ADDR=ADDRESS))] == [1, 9]


def test_more_bans_are_listed_than_refusals_are_kept(clock):
    banning("1/min")
    for number in range(210):
        wait_after(2, key=f"198.51.100.{number}")
    assert run("activity", "--all").count(" p banned ") == 210


def test_an_exemption_holds():
    banning("1/min")
    wait_after(2)
    run("override", ADDRESS, "--exempt")
    assert wait_after(3) == 0


def test_a_shadow_shows_its_bans_and_keeps_them_to_itself(clock):
    banning("1/min", mode="shadow")
    assert wait_after(2) == 0
    clock.tick(61)
    assert f"ip:{ADDRESS} p would be banned 2030-01-01 12:10:00" in run("activity")
    banning("1/min")
    assert (wait_after(), "BANNED UNTIL" in run("activity")) == (0, False)


@pytest.mark.parametrize("per", [["ip"], ["route", "ip"], ["header:x-key"]])
def test_the_console_shows_a_ban_and_ends_it(admin_client, visitor, per):
    banning("1/min", "1/hour", routes="/status/**", per=per, ban="2h", counts="failures", statuses=404)
    assert statuses(lambda: visitor.get("/status/404", headers={"X-Key": "k"}), 2) == [404, 429]
    form = admin_client.get(url("activity")).text.partition("Bans in force")[2]
    posted = {name: unescape(value) for name, value in re.findall('name="(q|budget)" value="(.*?)"', form)}
    assert "Banned by the policy p" in admin_client.get(url("usage"), {"q": posted["q"]}).text
    asked = {"path": "/status/404", "address": ADDRESS, "headers": "X-Key: k"}
    assert "this caller is banned" in admin_client.post(url("explain"), asked).text
    page = admin_client.get(url("docs")).text
    assert ("Only the status 404 counts" in page, "brings a ban of 2h" in page) == (True, True)
    assert "Bans in force" not in admin_client.post(url("reset"), posted, follow=True).text
    assert "Bans in force" not in admin_client.get(url("activity")).text
    assert "ban and budget of" in Change.objects.latest("pk").values
    assert visitor.get("/status/200", headers={"X-Key": "k"}).status_code == 200


def test_the_reset_command_ends_a_ban_whose_budget_is_empty_again(clock):
    banning("1/min")
    wait_after(2)
    clock.tick(61)
    run("reset", ADDRESS)
    assert (wait_after(), wait_after()) == (0, 600)


@pytest.mark.parametrize(
    ("given", "field", "stored"),
    [
        ('ban = "10 Minutes"', "ban", ["10min"]),
        ('ban = "10m, 1 hour; day"', "ban", ["10min", "1h", "1d"]),
        ('ban = [600, "1w", "1w"]', "ban", ["600s", "1week", "1week"]),
        ("statuses = 404", "statuses", [404]),
        ('statuses = ["410", "404 410"]', "statuses", [404, 410]),
    ],
)
def test_spellings(given, field, stored):
    import_policies(f'[policies.p]\nlimits = ["1/min"]\ncounts = "failures"\n{given}\n[policies.q]\nlimits = "1/s"')
    exported = export_policies()
    import_policies(exported)
    assert getattr(Policy.objects.get(name="p"), field) == stored
    assert len(re.findall("^(?:ban|statuses) =", exported, re.MULTILINE)) == 1


@pytest.mark.parametrize(
    ("given", "error"),
    [
        ('ban = "forever"', "not a unit of time"),
        ("ban = 0", "between 1 second and 366 days"),
        ("ban = true", "a text or a whole number"),
        ('ban = ["1h", "1min"]', "shortest ban first"),
        (f"ban = {[60] * 11}", "at most 10"),
        ('ban = "1h"\nper = []', "All callers share"),
        ('ban = "1h"\nper = ["route"]', "All callers share"),
        ("statuses = [404]", "counts failures or successes"),
        ('statuses = [200]\ncounts = "failures"', "400 or more"),
        ('statuses = ["4xx"]\ncounts = "failures"', "from 100 to 599"),
        ('statuses = [[404]]\ncounts = "failures"', "a text or a whole number"),
    ],
)
def test_bad_values(given, error):
    with pytest.raises(CommandError, match=f"{given.split()[0]}.*{error}"):
        import_policies(f'[policies.p]\nlimits = ["1/min"]\n{given}')


def test_a_broken_row_bans_no_shared_budget(clock):
    banning("1/min")
    Policy.objects.update(per=[], name="shared")
    charge("shared")
    with pytest.raises(RateLimited) as error:
        charge("shared")
    assert error.value.decision.retry_after == 60


def test_the_admin_the_model_and_the_test_helper(clock, admin_client):
    policy = make_policy("p", "1/min", per="ip", counts="failures")
    with override_policy("p", ban="5min", statuses=[404]):
        assert wait_after(2) == 300
    Tab(admin_client, policy).save(ban="10 min, 1 hour", statuses="410, 404")
    policy.refresh_from_db()
    assert (policy.ban, policy.statuses) == (["10min", "1h"], [404, 410])
    assert 'ban: [] -> ["10min", "1h"]' in Change.objects.latest("pk").values
    policy.per, policy.counts = [], "requests"
    with pytest.raises(ValidationError) as error:
        policy.full_clean()
    assert set(error.value.message_dict) == {"ban", "statuses"}
