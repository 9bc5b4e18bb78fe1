"""``charge``, ``peek``, ``hold`` and ``reset``, their async twins, and ``@ratelimit(default=…)``."""

import asyncio
import pickle
import sys
from contextlib import contextmanager, suppress
from datetime import timedelta
from io import StringIO
from ipaddress import ip_address
from types import SimpleNamespace

import pytest
from asgiref.sync import async_to_sync
from django.contrib.auth.models import Group
from django.core.management import call_command
from rest_framework.exceptions import Throttled

import ratelimits
from ratelimits import PolicyMissing, RateLimited, charge, ratelimit
from ratelimits.models import Override, Policy, Tier
from tests.helpers import make_policy, statuses
from tests.servers import wait_until
from tests.support import views
from tests.support.clients import START, left

pytestmark = pytest.mark.usefixtures("site")


@contextmanager
def hold_async(*args, **kwargs):
    block = ratelimits.ahold(*args, **kwargs)

    async def enter():
        sys.set_asyncgen_hooks(None, None)  # Or the end of this loop would close the block.
        return await block.__aenter__()

    decision = async_to_sync(enter)()
    try:
        yield decision
    finally:
        async_to_sync(block.__aexit__)(*sys.exc_info())


@pytest.fixture(params=["sync", "async"])
def api(request):
    if request.param == "sync":
        return ratelimits
    twins = {name: async_to_sync(getattr(ratelimits, f"a{name}")) for name in ("charge", "peek", "reset")}
    return SimpleNamespace(hold=hold_async, **twins)


def summary(decision):
    return decision.allowed, decision.limit, decision.remaining, decision.retry_after, decision.reset_at


def test_charge_peek_and_reset(api, clock):
    make_policy("p", "3/min")
    later = START + timedelta(minutes=1)
    assert summary(api.peek("p", key=7)) == (True, 3, 3, 0, START)
    assert summary(api.charge("p", key=7, cost=2)) == (True, 3, 1, 0, later)
    clock.tick(10)
    assert summary(api.peek("p", key="7", cost=2)) == (False, 3, 1, 50, later)
    with pytest.raises(RateLimited) as refused:
        api.charge("p", key=7, cost=2)
    assert summary(refused.value.decision) == (False, 3, 1, 50, later)
    assert api.charge("p", key=8).remaining == 2
    api.reset("p", key=7)
    assert [api.peek("p", key=key).remaining for key in (7, 8)] == [3, 2]


def test_a_refusal_is_drfs_throttled_and_survives_a_task_queue(clock):
    make_policy("p", "1/min", code="cooldown", message="Not yet.")
    charge("p", key=7)
    with pytest.raises(Throttled) as refused:
        charge("p", key=7)
    error = pickle.loads(pickle.dumps(refused.value))
    assert (type(error), error.wait, str(error), error.get_codes()) == (RateLimited, 60, "Not yet.", "cooldown")
    assert repr(error) == "RateLimited('Not yet.')"


def test_a_cost_that_can_never_fit_has_no_wait(api):
    make_policy("p", "3/min")
    assert api.peek("p", key=7, cost=10**40).retry_after is None


@pytest.mark.parametrize(
    ("per", "key"),
    [
        ([], None),
        (["ip"], "127.0.0.1"),
        (["ip"], ip_address("127.0.0.1")),
        (["user_or_ip"], 41),
        (["route"], "GET /vps/{id}/console"),
        (["url:id", "user"], (7, "41")),
        (["team", "query:q"], ("acme", " X ")),
    ],
)
def test_key_and_request_reach_the_budget_that_the_middleware_uses(api, client, django_user_model, per, key):
    make_policy("p", "10/min", routes="/**", per=per)
    client.force_login(django_user_model.objects.create_user("carol", pk=41))
    request = client.get("/vps/007/console?q=x", headers={"X-Team": "acme"}).wsgi_request
    assert api.charge("p", key=key).remaining == 8
    assert api.charge("p", request=request).remaining == 7
    api.reset("p", request=request)
    assert api.peek("p", key=key).remaining == 10


def test_a_request_brings_its_cost_unless_one_is_given(api, rf):
    make_policy("p", "10/min", cost="n")
    request = rf.get("/?n=4")
    assert api.charge("p", request=request).remaining == 6
    assert api.charge("p", request=request, cost=2).remaining == 4
    assert api.charge("p", key="127.0.0.1").remaining == 3


@pytest.mark.parametrize(
    ("per", "arguments", "message"),
    [
        (["user"], {}, "give request="),
        (["user", "ip"], {"key": 7}, "a value for each"),
        (["user", "ip"], {"key": (None, "127.0.0.1")}, "a value for each"),
        (["ip"], {"key": "alice"}, "not an address"),
        (["user"], {"key": 7, "cost": -1}, "whole number"),
        (["user"], {"key": 7, "cost": 1.5}, "whole number"),
    ],
)
def test_a_call_that_does_not_fit_the_policy_says_why(api, per, arguments, message):
    make_policy("p", "10/min", per=per)
    with pytest.raises(ValueError, match=message):
        api.charge("p", **arguments)


def test_a_missing_policy_raises(api):
    for call in (api.charge, api.peek, api.reset):
        with pytest.raises(PolicyMissing, match="'p'"):
            call("p", key=7)
    with pytest.raises(LookupError), api.hold("p", key=7):
        pass


@pytest.mark.parametrize("how", ["off", "shadow", "disabled"])
def test_a_policy_that_is_not_enforced_allows_every_call(api, configure, how):
    if how == "disabled":
        configure(ENABLED=False)
    else:
        make_policy("p", "1/min", mode=how)
    for _ in range(2):
        with api.hold("p", key=7):
            assert summary(api.charge("p", key=7)) == (True, None, None, 0, None)


def test_a_users_key_brings_its_tier_and_overrides(api, alice):
    make_policy("p", "1/min", tiers={"pro": ["5/hour"]})
    Tier.objects.update(groups=["paying"])
    alice.groups.add(Group.objects.create(name="paying"))
    assert api.charge("p", key=alice).remaining == 4
    api.reset("p", key=alice.pk)
    assert api.peek("p", key=alice.pk).remaining == 5
    Override.objects.create(subject="user:alice", action="block")
    with pytest.raises(RateLimited) as refused:
        api.charge("p", key=alice.pk)
    assert refused.value.status_code == 403


def test_hold_keeps_a_slot_until_the_block_ends(api):
    make_policy("p", "1 at once", "10/min")
    with suppress(KeyError), api.hold("p", key=7) as decision:
        assert decision.remaining == 0
        with pytest.raises(RateLimited) as refused, api.hold("p", key=7):
            pass
        assert refused.value.wait == 1
        raise KeyError
    assert sorted(budget.remaining for budget in api.peek("p", key=7).budgets) == [1, 9]


def test_a_task_that_is_cancelled_gives_its_slot_back():
    make_policy("p", "1 at once")

    async def story():
        holding = asyncio.Event()

        async def work():
            async with ratelimits.ahold("p", key=7):
                holding.set()
                await asyncio.Future()

        task = asyncio.create_task(work())
        await holding.wait()
        task.cancel()
        await asyncio.wait([task])
        return task.cancelled(), (await ratelimits.apeek("p", key=7)).remaining

    assert async_to_sync(story)() == (True, 1)


@pytest.mark.parametrize("call", ["taking", "giving back"])
def test_a_task_that_is_cancelled_during_a_store_call_strands_no_slot(count_in, redis_server, call):
    count_in(redis_server)
    make_policy("p", "1 at once")

    async def work():
        await ratelimits.apeek("p", key=7)  # Connects, and loads the script.
        if call == "taking":
            redis_server.client.client_pause(60_000, all=False)
        async with ratelimits.ahold("p", key=7):
            redis_server.client.client_pause(60_000, all=False)

    async def story():
        task = asyncio.create_task(work())
        await asyncio.to_thread(wait_until, lambda: redis_server.client.info("clients")["blocked_clients"])
        task.cancel()
        await asyncio.sleep(0)
        redis_server.client.client_unpause()
        await asyncio.wait([task])
        await asyncio.to_thread(wait_until, lambda: not redis_server.client.info("clients")["blocked_clients"])
        return task.cancelled(), (await ratelimits.apeek("p", key=7)).remaining

    assert async_to_sync(story)() == (True, 1)


@pytest.mark.parametrize(("counts", "expected"), [("successes", [4, 4, 4]), ("failures", [5, 4, 4])])
def test_hold_counts_by_outcome_and_a_refusal_inside_it_is_neither(api, counts, expected):
    make_policy("p", "5/min", counts=counts)
    make_policy("inner", "1/min")
    seen = []
    for work in (lambda: None, lambda: 1 / 0, lambda: charge("inner", key=7, cost=2)):
        with suppress(ZeroDivisionError, RateLimited), api.hold("p", key=7):
            work()
        seen.append(api.peek("p", key=7).remaining)
    assert seen == expected


def test_a_plain_charge_is_final_and_takes_no_slot(api, clock):
    make_policy("p", "1/hour", "1 at once", counts="failures")
    api.charge("p", key=7)
    assert api.peek("p", key=7).retry_after == 3600
    make_policy("slots", "1 at once")
    with pytest.raises(ValueError, match=r"Use hold\(\)"):
        api.charge("slots", key=7)


@pytest.mark.parametrize("atomic", [False, True])
@pytest.mark.parametrize("query", ["", "?request"])
@pytest.mark.parametrize(
    ("path", "middleware"),
    [
        *[(path, True) for path in ("/spends", "/spends-decorated", "/spends-api", "/spends-unthrottled")],
        *[(path, False) for path in ("/spends-decorated", "/spends-api")],
    ],
)
def test_what_a_view_raises_becomes_the_responders_answer(client, request, path, middleware, query, atomic):
    for fixture in ["no_middleware"] * (not middleware) + ["atomic_requests"] * atomic:
        request.getfixturevalue(fixture)
    make_policy("named", "100/min")
    missing = client.get(path + query)
    assert (missing.status_code, missing.json()["code"]) == (503, "policy_missing")
    make_policy("inner", "1/min")
    allowed, refused = client.get(path + query), client.get(path + query)
    assert (allowed.status_code, left(allowed) == 0) == (200, bool(query))
    assert (refused.status_code, refused.json()["policy"], left(refused)) == (429, "inner", 0)
    assert (refused["Cache-Control"], "Retry-After" in refused) == ("no-store", True)
    assert Group.objects.count() == (1 if atomic else 3)


def test_what_an_async_view_raises_becomes_the_refusal(async_client):
    make_policy("inner", "1/min")
    assert statuses(lambda: async_to_sync(async_client.get)("/spends-async"), 2) == [200, 429]


def test_a_view_that_catches_the_refusal_keeps_its_own_answer(client, monkeypatch):
    def get(self, request):
        with suppress(RateLimited):
            charge("inner", request=request, cost=2)
        return views.Response("later", 202)

    monkeypatch.setattr(views.Api, "get", get)
    make_policy("inner", "1/min")
    assert client.get("/api").status_code == 202


def test_migrate_creates_a_default_policy_once_and_the_admin_then_owns_it(rf):
    view = ratelimit("contact", default="1/min, 100/day")(views.plain)
    assert view(rf.get("/")).status_code == 503
    output = StringIO()
    call_command("migrate", stdout=output, skip_checks=True)
    assert "Created the rate limit policy 'contact'" in output.getvalue()
    assert statuses(lambda: view(rf.get("/")), 2) == [200, 429]

    make_policy("contact", "3/min")
    call_command("migrate", verbosity=0, skip_checks=True)
    assert left(view(rf.get("/"))) == 1
    assert not Policy.objects.filter(name="named").exists()
