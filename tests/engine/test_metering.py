"""``settle``: a cost that is known only after the work."""

import asyncio
import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from threading import Barrier

import pytest
from asgiref.sync import async_to_sync
from django.http import HttpResponse, StreamingHttpResponse
from django.test import AsyncClient, RequestFactory
from django.urls import path
from rest_framework.views import APIView

import ratelimits
from ratelimits import PolicyMissing, RateLimited, acharge, asettle, charge, hold, peek, ratelimit, reset
from ratelimits.models import Override
from ratelimits.throttling import PolicyThrottle
from tests.helpers import make_policy
from tests.servers import free_port, wait_until
from tests.support.clients import hang_up, left

pytestmark = pytest.mark.django_db
WINDOWS = ["rolling", "sliding", "fixed", "calendar", "bucket"]
KEY = "127.0.0.1"


def estimate(request):
    return int(request.GET.get("estimate", 100))


def costs(request):
    return map(int, request.GET.getlist("used"))


@ratelimit("tokens")
def answer(request):
    for more in request.GET.getlist("charge"):
        charge("tokens", request=request, cost=int(more))
    for cost in costs(request):
        ratelimits.settle("tokens", request=request, cost=cost)
    return HttpResponse(status=int(request.GET.get("status", 200)))


def uncovered(request):
    return answer.__wrapped__(request)


def chunks(request):
    for cost in costs(request):
        yield "word "
        ratelimits.settle("tokens", request=request, cost=cost)


@ratelimit("tokens")
def stream(request):
    return StreamingHttpResponse(chunks(request), status=int(request.GET.get("status", 200)))


@ratelimit("tokens")
async def async_stream(request):
    async def chunks():
        for cost in costs(request):
            yield "word "
            await asettle("tokens", request=request, cost=cost)

    return StreamingHttpResponse(chunks())


class ApiStream(APIView):
    throttle_classes, throttle_scope, permission_classes = [PolicyThrottle], "tokens", []

    def get(self, request):
        return StreamingHttpResponse(chunks(request._request if "inner" in request.GET else request))


urlpatterns = [path(view.__name__, view) for view in (answer, uncovered, stream, async_stream)]
urlpatterns += [path("api", ApiStream.as_view())]


@pytest.fixture(autouse=True)
def _site(settings):
    settings.ROOT_URLCONF = __name__
    settings.RATELIMITS = {"COSTS": {"estimate": f"{__name__}.estimate"}}


@pytest.fixture(params=["sync", "async"])
def settle(request):
    return ratelimits.settle if request.param == "sync" else async_to_sync(asettle)


def tokens(*limits, **fields):
    return make_policy("tokens", *limits or ["1000/day"], **{"per": "ip", "cost": "estimate"} | fields)


def spend(cost):
    return charge("tokens", key=KEY, cost=cost)


def remaining():
    return peek("tokens", key=KEY, cost=0).remaining


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize("first", [0, 300])
def test_settling_again_replaces_the_earlier_figure(settle, clock, window, first):
    tokens(f"1000/day {window}")
    spend(50)
    decision = spend(first)
    for cost in (600, 100, 0, 2000, 950, 7, 7):
        settled = settle("tokens", decision=decision, cost=cost)
        assert settled.allowed
        assert settled.remaining == decision.remaining == remaining() == max(950 - cost, 0)


@pytest.mark.parametrize(("window", "hours"), [*zip(WINDOWS, [24, 24, 24, 12, 48], strict=True)])
def test_an_overdrawn_budget_refuses_until_the_debt_has_gone(settle, clock, window, hours):
    tokens(f"1000/day {window}")
    settle("tokens", decision=spend(1), cost=2999)
    with pytest.raises(RateLimited) as refused:
        spend(1)
    assert (refused.value.decision.remaining, refused.value.decision.retry_after) == (0, hours * 3600)
    clock.tick(hours * 3600 - 1)
    assert not peek("tokens", key=KEY).allowed
    clock.tick(1)
    assert spend(1).allowed


@pytest.mark.parametrize("window", WINDOWS)
def test_a_key_adds_a_cost_that_nothing_was_charged_for(settle, clock, window):
    tokens(f"1000/day {window}", "1 at once")
    served = 0
    while peek("tokens", key=KEY).allowed:
        served, last = served + 1, settle("tokens", key=KEY, cost=600)
    assert served == 2
    assert settle("tokens", decision=last, cost=100).remaining == 300


@pytest.mark.parametrize("window", WINDOWS[:4])
@pytest.mark.parametrize("cost", [0, 900])
def test_after_its_period_a_charge_gets_no_refund_and_its_excess_is_charged_now(settle, clock, window, cost):
    tokens(f"1000/min {window}", "5000/day")
    decision = spend(500)
    clock.tick(61)
    spend(100)
    settled = settle("tokens", decision=decision, cost=cost)
    assert [budget.remaining for budget in settled.budgets] == [900 - max(cost - 500, 0), 4900 - cost]


def test_a_charge_that_came_to_nothing_keeps_its_place_in_a_rolling_window(settle, clock):
    tokens("1000/min")
    spend(1)
    clock.tick(10)
    settle("tokens", decision=(decision := spend(500)), cost=0)
    clock.tick(10)
    spend(20)
    settle("tokens", decision=decision, cost=300)
    clock.tick(49)
    assert remaining() == 680
    clock.tick(1)
    assert remaining() == 980


def test_a_bucket_gives_back_only_what_has_not_drained(settle, clock):
    tokens("600/min bucket")
    decision = spend(300)
    clock.tick(20)
    spend(400)
    assert [settle("tokens", decision=decision, cost=cost).remaining for cost in (200, 0)] == [200, 200]


def test_a_refund_ends_a_refusal_at_once(settle, clock):
    tokens()
    decision = spend(1000)
    with pytest.raises(RateLimited):
        spend(1)
    settle("tokens", decision=decision, cost=10)
    assert spend(1).remaining == 989


@pytest.mark.parametrize("rate", ["1/year", "1/year bucket"])
def test_a_huge_cost_is_a_long_wait_that_a_reset_ends(settle, rate):
    tokens(rate)
    for _ in range(150):
        settle("tokens", key=KEY, cost=10**30)
    assert 0 < peek("tokens", key=KEY).retry_after <= 732 * 86_400
    reset("tokens", key=KEY)
    assert remaining() == 1


def test_a_peek_or_a_refusal_was_charged_nothing(settle):
    tokens()
    assert settle("tokens", decision=peek("tokens", key=KEY, cost=500), cost=200).remaining == 800
    with pytest.raises(RateLimited) as refused:
        spend(900)
    assert settle("tokens", decision=refused.value.decision, cost=200).remaining == 600


def test_a_hold_keeps_its_slot_and_may_be_settled_inside_or_after_its_block(settle):
    tokens("1000/day", "1 at once", counts="successes")
    with hold("tokens", key=KEY) as decision:
        settle("tokens", decision=decision, cost=300)
        assert [budget.remaining for budget in peek("tokens", key=KEY).budgets] == [700, 0]
    settle("tokens", decision=decision, cost=200)
    with suppress(KeyError), hold("tokens", key=KEY) as decision:
        settle("tokens", decision=decision, cost=300)
        raise KeyError
    settle("tokens", decision=decision, cost=400)
    assert [budget.remaining for budget in peek("tokens", key=KEY).budgets] == [800, 1]


@pytest.mark.parametrize("cost", [-1, 1.5, "3", None, True])
def test_a_bad_cost(settle, cost):
    tokens()
    with pytest.raises(ValueError, match="whole number"):
        settle("tokens", decision=spend(100), cost=cost)
    assert remaining() == 900


def test_arguments_that_name_no_charge(settle):
    tokens()
    make_policy("other", "5/min", per=[])
    with pytest.raises(ValueError, match="not made by the policy 'other'"):
        settle("other", decision=spend(1), cost=1)
    with pytest.raises(ValueError, match="not bytes"):
        settle("tokens", decision=pickle.dumps(spend(1)), cost=1)
    with pytest.raises(ValueError, match="not both"):
        settle("tokens", decision=spend(1), key=KEY, cost=1)
    with pytest.raises(ValueError, match="counts per ip"):
        settle("tokens", cost=1)
    with pytest.raises(PolicyMissing):
        settle("missing", key=KEY, cost=1)


@pytest.mark.parametrize("action", ["exempt", "block"])
def test_a_caller_with_no_budget_has_nothing_to_settle(settle, action):
    tokens()
    Override.objects.create(subject=f"ip:{KEY}", action=action)
    settled = settle("tokens", key=KEY, cost=5)
    assert (settled.allowed, settled.remaining) == (True, None)


def test_a_shadow_policy_counts_what_it_would_have_let_through(client):
    tokens(mode="shadow")
    assert [left(client.get("/answer?estimate=500&used=400")) for _ in range(3)] == [None] * 3
    tokens()
    assert remaining() == 200


# Requests


@pytest.mark.usefixtures("with_or_without_middleware")
@pytest.mark.parametrize(
    "query", ["used=600", "used=5&used=600", "estimate=0&used=600", "charge=700&charge=50&used=600"]
)
def test_the_cost_replaces_all_that_the_request_was_charged(client, query):
    tokens()
    assert left(client.get(f"/answer?{query}")) == remaining() == 400
    assert left(client.get("/answer?used=600")) == 0
    assert client.get("/answer").status_code == 429


def test_a_request_that_the_policy_did_not_cover_is_charged_the_cost_once(client):
    tokens()
    assert left(client.get("/uncovered?used=900&used=600")) == remaining() == 400


def test_a_key_picks_among_a_requests_charges(settle):
    tokens()
    request = RequestFactory().get("/")
    for key in (KEY, "192.0.2.1"):
        charge("tokens", request=request, key=key, cost=100)
    settle("tokens", request=request, key=KEY, cost=5)
    assert (remaining(), peek("tokens", key="192.0.2.1").remaining) == (995, 900)


def test_a_request_that_a_test_hands_to_a_view_twice_is_two_requests():
    tokens()
    request = RequestFactory().get("/?used=200")
    assert [left(answer(request)) for _ in range(2)] == [800, 600]
    assert [stream(request).getvalue() and remaining() for _ in range(2)] == [400, 200]


@pytest.mark.parametrize("view", ["answer", "stream"])
@pytest.mark.parametrize("first", [0, 100])
@pytest.mark.parametrize(("status", "expected"), [(200, 400), (500, 1000)])
def test_the_outcome_decides_whether_the_settled_cost_counts(client, view, first, status, expected):
    tokens(counts="successes")
    client.raise_request_exception = False
    client.get(f"/{view}?estimate={first}&used=600&status={status}").getvalue()
    assert remaining() == expected


@pytest.mark.usefixtures("with_or_without_middleware")
@pytest.mark.parametrize("url", ["/stream?", "/api?", "/api?inner&"])
def test_a_stream_settles_after_its_headers_have_gone(client, url):
    tokens()
    response = client.get(f"{url}used=30&used=600")
    assert left(response) == remaining() == 900
    assert response.getvalue() == b"word word "
    assert remaining() == 400
    hang_up(client.get(f"{url}used=5"))
    assert remaining() == 300


@pytest.mark.usefixtures("with_or_without_middleware")
def test_an_async_stream_settles():
    async def read():
        response = await AsyncClient().get("/async_stream?used=30&used=600")
        return [chunk async for chunk in response.streaming_content]

    tokens()
    assert len(async_to_sync(read)()) == 2
    assert remaining() == 400


# Stores


# Every window on one store for each ledger, Python's and Lua's. The other stores differ only in how they lock.
@pytest.mark.parametrize(
    ("each_store", "window"),
    [(store, window) for store in ("file", "redis_server") for window in WINDOWS]
    + [(store, "rolling") for store in ("memcached", "postgres", "mariadb", "durable")],
    indirect=["each_store"],
)
def test_32_parallel_calls_leave_exactly_their_sum(each_store, window):
    tokens("10000/year bucket" if window == "bucket" else f"10000/month {window}", durable=each_store == "durable")
    remaining()  # The threads cannot read the test's transaction.
    together = Barrier(32)

    def call(number):
        decision = spend(100)
        together.wait()
        ratelimits.settle("tokens", decision=decision, cost=number * 7)

    async def acall(number):
        await asettle("tokens", decision=await acharge("tokens", key=KEY, cost=100), cost=number * 7)
        await asettle("tokens", key=KEY, cost=1)

    async def acalls():
        await asyncio.gather(*map(acall, range(32)))

    with ThreadPoolExecutor(32) as threads:
        list(threads.map(call, range(32)))
    assert remaining() == 10_000 - 7 * sum(range(32))
    async_to_sync(acalls)()
    assert remaining() == 10_000 - 14 * sum(range(32)) - 32


@pytest.fixture
def outage(count_in, redis_server, caplog):
    """A context in which Redis keeps its data and takes no writes."""
    count_in(redis_server)

    @contextmanager
    def outage():
        redis_server.client.replicaof("127.0.0.1", free_port())
        yield
        redis_server.client.replicaof("NO", "ONE")
        wait_until(lambda: "is back" in caplog.text)

    return outage


def test_settling_waits_for_the_store_that_took_the_charge(settle, outage):
    tokens()
    before = spend(100)
    with outage():
        settle("tokens", decision=before, cost=700)
        during = spend(100)
        settle("tokens", decision=before, cost=600)
        assert settle("tokens", key=KEY, cost=50).remaining == 850
    assert settle("tokens", decision=during, cost=10).remaining == 940
    assert remaining() == 400


@pytest.mark.parametrize("on_outage", ["allow", "refuse"])
def test_a_cost_that_no_other_store_may_count_waits_too(outage, client, on_outage):
    tokens(on_outage=on_outage)
    with outage():
        assert client.get("/uncovered?used=100&used=600").status_code == 200
    assert remaining() == 400
