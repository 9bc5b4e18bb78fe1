"""``warn_at`` and the signal ``budget_low``."""

import asyncio
import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace

import pytest
from asgiref.sync import async_to_sync
from django.contrib.auth.models import User
from django.test import AsyncClient, RequestFactory

from ratelimits import Decision, RateLimited, acharge, ahold, asettle, charge, hold, peek, reset, settle
from ratelimits.models import Policy
from ratelimits.signals import budget_low
from ratelimits.testing import override_policy
from tests.helpers import make_policy, statuses
from tests.servers import free_port, wait_until
from tests.support.commands import export_policies, import_policies
from tests.support.internals import after_each_store_call

pytestmark = pytest.mark.django_db
WINDOWS = ["rolling", "sliding", "fixed", "calendar", "bucket"]


@pytest.fixture
def warnings():
    def receive(**arguments):
        received.append(SimpleNamespace(**arguments, left=arguments["budget"].remaining))

    received = []
    budget_low.connect(receive)
    yield received
    budget_low.disconnect(receive)


def quota(*limits, **fields):
    return make_policy("quota", *limits, **{"per": "url:team", "warn_at": 80} | fields)


def spend(cost=1, team="acme"):
    return charge("quota", key=team, cost=cost)


@pytest.mark.parametrize("window", WINDOWS)
def test_each_crossing_is_signalled_once(warnings, clock, window):
    quota(f"10/min {window}")
    for crossings, start_again in enumerate([lambda: clock.tick(61), lambda: reset("quota", key="acme"), list]):
        spend(7)
        assert len(warnings) == crossings
        for _ in range(5):
            with suppress(RateLimited):
                spend()
        start_again()
    assert [each.left for each in warnings] == [2, 2, 2]


def test_the_signal_says_whose_budget_it_is(warnings):
    quota("100/min", "7/day")
    spend(5)
    decision = spend()
    spend(6, "bolt")
    first, second = warnings
    assert (first.sender, first.request, first.key, first.decision) == (Decision, None, "acme", decision)
    assert (first.budget.policy.name, str(first.budget.rate), first.budget.limit) == ("quota", "7/day", 7)
    assert second.key == "bolt"


@pytest.mark.parametrize(("window", "first", "pause"), [("rolling", 1, 8), ("sliding", 1, 7), ("bucket", 8, 6)])
def test_a_budget_that_hovers_at_the_mark_is_signalled_once(warnings, clock, window, first, pause):
    quota(f"10/min {window}")
    spend(first)
    crossings = 0
    for _ in range(200):
        clock.tick(pause)
        crossings += spend().remaining == 2
    assert crossings > 50
    assert len(warnings) == 1


def test_a_caller_whose_limit_is_raised_is_warned_again(warnings):
    quota("10/day")
    spend(10)
    quota("15/day")
    spend()
    assert len(warnings) == 1
    spend()
    assert [each.budget.limit for each in warnings] == [10, 15]


def test_settling_crosses_the_mark(warnings):
    quota("1000/day")
    decision = pickle.loads(pickle.dumps(spend(10)))
    for cost in (900, 700, 5000):
        settle("quota", decision=decision, cost=cost)
    settle("quota", key="bolt", cost=800)
    assert [(each.key, each.left) for each in warnings] == [("acme", 100), ("bolt", 200)]


def test_a_charge_that_awaits_its_outcome_warns_only_if_it_stays(warnings):
    quota("10/min", counts="failures")
    with hold("quota", key="acme", cost=9):
        pass
    assert not warnings
    with suppress(KeyError), hold("quota", key="acme", cost=9):
        raise KeyError
    assert [each.left for each in warnings] == [1]


@pytest.mark.parametrize("fields", [{"mode": "shadow"}, {"warn_at": None}])
def test_a_peek_a_slot_and_a_shadow_policy_warn_nobody(warnings, fields):
    quota("10/min", "1 at once")
    peek("quota", key="acme", cost=9)
    with hold("quota", key="acme"):
        quota("10/min", **fields)
        spend(9)
    assert not warnings


@pytest.mark.parametrize("counts", ["requests", "failures"])
@pytest.mark.parametrize("is_async", [False, True])
def test_a_receiver_gets_the_request_and_may_query_or_raise(warnings, client, counts, is_async):
    def create_user(request, **arguments):
        User.objects.create(username=request.path)
        raise KeyError

    make_policy("site", "5/min", routes="/**", per="ip", warn_at=40, counts=counts)
    make_policy("other", "9/min", routes="/**", per="ip")
    get = async_to_sync(AsyncClient().get) if is_async else client.get
    budget_low.connect(create_user)
    assert statuses(lambda: get("/missing"), 6) == [404] * 5 + [429]
    budget_low.disconnect(create_user)
    assert [user.username for user in User.objects.all()] == ["/missing"]
    assert [each.left for each in warnings] == [3]


def test_the_async_functions_signal_too(warnings):
    async def work():
        await asettle("quota", decision=await acharge("quota", key="settled"), cost=8)
        await acharge("quota", key="charged", cost=8)
        async with ahold("quota", key="held", cost=8):
            pass

    quota("10/min", counts="successes")
    async_to_sync(work)()
    assert [each.key for each in warnings] == ["settled", "charged", "held"]


@pytest.mark.parametrize("call", ["charge", "wait", "settle", "add", "hold"])
def test_a_task_that_is_cancelled_as_the_store_answers_still_signals(warnings, monkeypatch, call):
    async def work():
        def cancel_at_next_answer():
            after_each_store_call(monkeypatch, asyncio.current_task().cancel)

        decision = await acharge("quota", key="acme")
        if call == "hold":
            async with ahold("quota", key="acme", cost=8):
                cancel_at_next_answer()
        elif call in ("settle", "add"):
            cancel_at_next_answer()
            await asettle("quota", cost=8, **{"decision": decision} if call == "settle" else {"key": "acme"})
        else:
            cancel_at_next_answer()
            await acharge("quota", key="acme", cost=8, wait=5 if call == "wait" else None)

    async def cancelled():
        await asyncio.wait([task := asyncio.create_task(work())])
        return task.cancelled()

    quota("10/min", counts="successes")
    assert (async_to_sync(cancelled)(), len(warnings)) == (True, 1)


@pytest.mark.parametrize(
    ("per", "key"),
    [
        (["team"], "acme"),
        (["user", "team"], ("7", "acme")),
        (["ip"], "127.0.0.1"),
        (["header:X-Team"], None),
    ],
)
def test_a_task_that_settles_a_requests_charge_knows_whose_it_is(warnings, site, per, key):
    quota("10/min", per=per)
    request = RequestFactory().get("/", headers={"X-Team": "acme"})
    request.user = User.objects.create(pk=7, username="ann")
    sent = pickle.dumps(charge("quota", request=request))
    settle("quota", decision=pickle.loads(pickle.dumps(pickle.loads(sent))), cost=9)
    assert [(each.request, each.key) for each in warnings] == [(None, key)]
    assert (b"acme" in sent) == ("team" in per)


def test_one_of_many_racing_workers_is_told(each_store, warnings):
    quota("100/day", durable=each_store == "durable")
    spend()
    with ThreadPoolExecutor(16) as threads:
        list(threads.map(spend, [3] * 32))
    [warning] = warnings
    assert warning.left <= 18


def test_a_warning_costs_no_call_to_the_store(warnings, count_in, redis_server):
    count_in(redis_server)
    quota("10/min")
    spend()
    redis_server.client.config_resetstat()
    for _ in range(9):
        spend()
    assert (redis_server.client.info("commandstats")["cmdstat_evalsha"]["calls"], len(warnings)) == (9, 1)
    assert all(redis_server.client.pttl(key) > 0 for key in redis_server.client.scan_iter())


def test_a_crossing_during_an_outage_is_signalled_by_the_next_charge(warnings, count_in, redis_server, caplog):
    count_in(redis_server)
    quota("10/min")
    decision = spend()
    redis_server.client.replicaof("127.0.0.1", free_port())
    settle("quota", decision=decision, cost=8)
    redis_server.client.replicaof("NO", "ONE")
    wait_until(lambda: "is back" in caplog.text)
    spend()
    assert [each.left for each in warnings] == [1]


def test_the_file_and_the_test_helper_have_the_field(warnings):
    import_policies('[policies.a]\nlimits = ["2/min"]\nper = []\nwarn_at = 80\n[policies.b]\nlimits = ["2/min"]')
    assert export_policies().count("warn_at") == export_policies().count("warn_at = 80") == 1
    with override_policy("a", warn_at=50):
        charge("a")
    assert (len(warnings), Policy.objects.get(name="a").warn_at) == (1, 80)
