"""Durable policies, on a site that counts its other policies in a real cache."""

import time

import pytest
from asgiref.sync import async_to_sync
from django.core.cache import cache
from django.core.management.sql import emit_post_migrate_signal
from django.db import connections
from django.test import RequestFactory

from ratelimits import RateLimited, apeek, charge, hold, peek, reset, settle, stores, usage
from ratelimits.conf import get_conf
from ratelimits.models import Change, Policy
from ratelimits.rules.cache import get_rules
from ratelimits.signals import budget_low
from ratelimits.stores import config
from ratelimits.stores.base import StoreDown
from ratelimits.utils.aio import run_sync
from tests.admin.test_stale_forms import Tab
from tests.helpers import make_policy, statuses
from tests.support.commands import export_policies, import_policies, run
from tests.support.stores import database_alias
from tests.topologies import Cluster

pytestmark = pytest.mark.django_db
RATES = ["100/month", "100/month rolling", "100/month sliding", "100/month fixed", "100/month bucket"]
KEY = "127.0.0.1"
EVERYWHERE = {"routes": ["/**"], "per": ["ip"]}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as running:
        yield running.nodes[0]


@pytest.fixture
def both(request, policy_site, settings, tmp_path, monkeypatch, django_db_blocker):
    """Opens the stores as a site does. The value is the cache's server."""
    server, name = getattr(request, "param", "redis_server sqlite").split()
    server, database = (
        request.getfixturevalue(server),
        {"ENGINE": "django.db.backends.sqlite3", "NAME": tmp_path / "db"},
    )
    if name != "sqlite":
        database = request.getfixturevalue(name).create()
    with database_alias(database, django_db_blocker) as alias:
        monkeypatch.setattr(config, "connections", {"default": connections[alias]})
        monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
        settings.CACHES = {"default": server.cache}
        settings.RATELIMITS = settings.RATELIMITS | {"TIMEOUT": 5}
        local = stores.with_failover(config.local_store(get_conf()), stores.open_memory())
        stores.use_store(stores.with_failover(config.shared_store(get_conf()), local))
        yield server
        stores.use_store(None)


def on(*pairs):
    return pytest.mark.parametrize("both", pairs, indirect=True)


def left(name="quota"):
    return peek(name, key=KEY).remaining


def spend(times, name="quota"):
    return [charge(name, key=KEY).remaining for _ in range(times)][-1]


def watch_database(monkeypatch, error=None):
    calls, store = [], stores.get_durable_store().store
    update = store.update

    def note(keys, *args):
        calls.extend(key for key in keys if "{" in key and not key.startswith("resets:"))
        if error:
            raise StoreDown(error)
        return update(keys, *args)

    monkeypatch.setattr(store, "update", note)
    return calls


@on("redis_server sqlite", "redis_server postgres", "redis_server mariadb", "memcached sqlite")
def test_clearing_the_cache_resets_no_quota(both):
    make_policy("quota", "10/month", per="ip")
    make_policy("tiered", "10/hour", per="ip", tiers={"pro": ["99/8day"]})
    make_policy("asked", "10/hour", per="ip", durable=True)
    make_policy("weekly", "10/week", per="ip")
    make_policy("declined", "10/month", per="ip", durable=False)
    names = ["quota", "tiered", "asked", "weekly", "declined"]
    assert [spend(3, name) for name in names] == [7] * 5
    cache.clear()
    assert [*map(left, names)] == [7, 7, 7, 10, 10]


@on("redis_server sqlite", "redis_server postgres", "cluster sqlite")
@pytest.mark.parametrize(("burst", "quota", "expected"), [(2, 5, (0, 3)), (5, 2, (3, 0))])
@pytest.mark.parametrize("counts", ["requests", "failures"])
def test_a_refusal_by_either_store_leaves_the_other_uncharged(both, client, burst, quota, expected, counts):
    make_policy("burst", f"{burst}/hour", "1 at once", counts=counts, **EVERYWHERE)
    make_policy("quota", f"{quota}/month", counts=counts, **EVERYWHERE)
    assert statuses(lambda: client.get("/nowhere"), 5) == [404, 404, 429, 429, 429]
    assert (peek("burst", key=KEY).budgets[0].remaining, left()) == expected
    assert peek("burst", key=KEY).budgets[1].remaining == 1


def test_usage_makes_one_call_to_each_store(both, monkeypatch):
    for name, rate in {"burst": "10/min", "daily": "10/day", "quota": "10/month", "yearly": "10/year"}.items():
        make_policy(name, rate, per="ip")
    spend(2, "burst"), spend(3)
    in_database, in_cache, run_in_cache = watch_database(monkeypatch), [], stores.get_store().store.run
    monkeypatch.setattr(stores.get_store().store, "run", lambda *args: in_cache.append(args) or run_in_cache(*args))
    assert [each.used for each in usage(request=RequestFactory().get("/"))] == [2, 0, 3, 0]
    assert (len(in_cache), len(in_database)) == (1, 2)


def test_a_quota_asks_only_the_database(both):
    make_policy("quota", "10/month", per="ip")
    both.client.config_resetstat()
    assert (spend(3), left()) == (7, 7)
    assert "cmdstat_evalsha" not in both.client.info("commandstats")


def test_stages_shadows_and_counted_refusals_keep_their_meaning(both, client):
    make_policy("before", "10/month", **EVERYWHERE)
    make_policy("shadow", "1/month", mode="shadow", routes=["/**"])
    make_policy("burst", "2/hour", routes=["/**"])
    make_policy("roomy", "5/month", count_refused=True, routes=["/**"])
    make_policy("strict", "2/month", count_refused=True, routes=["/**"])
    assert statuses(lambda: client.get("/nowhere"), 4) == [404, 404, 429, 429]
    make_policy("strict", "20/month", routes=["/**"])
    request = RequestFactory().get("/")
    assert [peek(name, request=request).remaining for name in ("before", "roomy", "strict")] == [6, 3, 16]


def test_slots_and_outcomes_settle_in_the_database(both):
    make_policy("quota", "10/month", "1 at once", per="ip", counts="failures")
    with hold("quota", key=KEY) as decision:
        assert decision.budgets[0].remaining == 9
        cache.clear()
        with pytest.raises(RateLimited), hold("quota", key=KEY):
            pass
    assert [budget.remaining for budget in peek("quota", key=KEY).budgets] == [10, 1]


@pytest.mark.parametrize(("burst", "quota"), [("1/hour", "9/month"), ("9/hour", "1/month")])
@pytest.mark.parametrize("counts", ["requests", "failures"])
def test_a_flood_of_refusals_hardly_reaches_the_database(both, client, monkeypatch, burst, quota, counts):
    make_policy("burst", burst, **EVERYWHERE)
    make_policy("quota", quota, counts=counts, **EVERYWHERE)
    client.get("/nowhere")
    calls, started = watch_database(monkeypatch), time.monotonic()
    assert set(statuses(lambda: client.get("/nowhere"), 100)) == {429}
    assert len(calls) <= 2 + (time.monotonic() - started) * 11


def test_a_site_with_no_durable_policy_never_calls_the_database(both, client, monkeypatch):
    make_policy("quota", "10/month", durable=False, **EVERYWHERE)
    make_policy("reports", "1/hour")
    calls = watch_database(monkeypatch)
    assert statuses(lambda: client.get("/nowhere"), 2) == [404, 404]
    reset("quota", key=KEY)
    assert "durable" not in run("usage", f"ip:{KEY}") + run("status")
    assert calls == []


@on("redis_server postgres")
@pytest.mark.parametrize(
    ("on_outage", "answers", "rest"), [("refuse", [503, 503], 9), ("allow", [404, 404], 7), ("local", [404, 429], 8)]
)
def test_an_outage_of_the_database_touches_only_durable_policies(both, client, monkeypatch, on_outage, answers, rest):
    make_policy("burst", "9/hour", on_outage="refuse", **EVERYWHERE)
    make_policy("quota", "1/month", on_outage=on_outage, **EVERYWHERE)
    watch_database(monkeypatch, "It is down")
    assert statuses(lambda: client.get("/nowhere"), 2) == answers
    assert left("burst") == rest
    assert stores.has_outage()
    with pytest.raises(Exception, match="W030"):
        run("check", "--strict")


@on("redis_server sqlite", "redis_server postgres")
def test_an_outage_of_the_cache_leaves_durable_policies_alone(both, client):
    make_policy("burst", "1/hour", on_outage="allow", **EVERYWHERE)
    make_policy("quota", "3/month", on_outage="refuse", **EVERYWHERE)
    spend(1)
    both.stop()
    assert statuses(lambda: client.get("/nowhere"), 3) == [404, 404, 429]


@pytest.fixture
def change(django_capture_on_commit_callbacks):
    """`make_policy`, as if it were committed."""

    def change(*limits, **fields):
        with django_capture_on_commit_callbacks(execute=True):
            make_policy("quota", *limits, **{"per": "ip"} | fields)

    return change


@on("redis_server sqlite", "redis_server postgres", "memcached sqlite", "cluster sqlite")
@pytest.mark.parametrize("rate", RATES)
def test_switching_moves_each_count_once(both, change, rate):
    change(rate, durable=False)
    assert spend(5) == 95
    for expected, value in (93, True), (91, False), (89, True), (87, False):
        change(rate, durable=value)
        assert spend(2) == expected == left()
    change(rate)
    reset("quota", key=KEY)
    assert spend(1) == 99


@on("redis_server sqlite", "memcached sqlite")
def test_a_ban_and_a_warning_move_with_their_policy(both, change):
    warned = []
    budget_low.connect(receiver := lambda **kwargs: warned.append(kwargs["key"]))
    change("2/hour", ban="1d", warn_at=50)
    spend(2)
    with pytest.raises(RateLimited):
        spend(1)
    change("2/hour", ban="1d", warn_at=50, durable=True)
    assert async_to_sync(apeek)("quota", key=KEY).retry_after > 80_000
    change("2/hour", warn_at=50, durable=True)
    charge("quota", key=KEY, cost=0)
    budget_low.disconnect(receiver)
    assert warned == [KEY]


def test_a_charge_is_settled_where_its_count_has_moved(both, change):
    change("10000/month", durable=False)
    decision = charge("quota", key=KEY, cost=1000)
    change("10000/month")
    settle("quota", decision=decision, cost=5000)
    assert left() == 5000


def test_the_longer_wait_is_given_when_both_stores_refuse(both, client):
    make_policy("burst", "1/min", **EVERYWHERE)
    make_policy("quota", "1/30d", **EVERYWHERE)
    client.get("/nowhere")
    assert int(client.get("/nowhere")["Retry-After"]) > 29 * 86_400


def test_adding_or_removing_a_long_limit_keeps_the_other_counts(both, change):
    change("10/hour")
    spend(2)
    change("10/hour", "100/month")
    cache.clear()
    assert spend(2) == 6
    cache.clear()
    change("10/hour")
    assert spend(1) == 5


def test_counts_that_could_not_be_moved_are_moved_by_migrate(both, change, monkeypatch, caplog):
    change("10/month", durable=False)
    spend(3)
    with monkeypatch.context() as patch:
        watch_database(patch, "It is down")
        change("10/month")
    assert "Run migrate" in caplog.text
    emit_post_migrate_signal(0, False, "default")
    cache.clear()
    assert left() == 7


@pytest.mark.slow
def test_a_long_ledger_is_moved_whole(both, change):
    change("9000/month rolling", durable=False)
    [limit], start = get_rules().policies["quota"].limits, int(time.time() * 1000) - 10**9
    for step in range(5200):
        run_sync(stores.get_store().store.run([(limit.key(f"ip:{KEY}"), limit.order)], False, start + step * 100_003))
    for value, expected in ((True, 3799), (False, 3798), (True, 3797)):
        change("9000/month rolling", durable=value)
        assert spend(1) == expected


@on("redis_server sqlite", "redis_server postgres")
def test_the_commands_see_both_stores(both, change):
    make_policy("burst", "10/hour", **EVERYWHERE)
    make_policy("quota", "20/month", durable=False, **EVERYWHERE)
    make_policy("reports", "1/hour")
    make_policy("other", "30/month", **EVERYWHERE)
    assert [spend(3, name) for name in ("burst", "quota", "other")] == [7, 17, 27]
    change("20/month", **EVERYWHERE)
    found = run("usage", "ip:127.0.0.0/24")
    assert all(f" {number} " in found for number in (7, 17, 27)), found
    assert "IP address 17 of 20" in run("explain", "GET", "/nowhere", f"ip:{KEY}")
    assert stores.get_durable_store().store.description in run("status").partition("Counts of durable policies")[2]
    assert "Reset 3 budgets" in run("reset", f"ip:{KEY}")
    assert [left("burst"), left(), left("other")] == [10, 20, 30]


def test_the_file_has_the_field_only_where_it_was_set():
    text = '[policies.a]\nlimits = ["1/month"]\n[policies.b]\nlimits = ["1/month"]\ndurable = %s\n'
    for value in ("true", "false"):
        import_policies(text % value)
        assert [line for line in export_policies().splitlines() if "durable" in line] == [f"durable = {value}"]
    assert Change.objects.filter(values="durable: true -> false").exists()
    with pytest.raises(Exception, match=r"durable.*true or false"):
        import_policies(text % '"yes"')
    import_policies('[policies.b]\nlimits = ["1/month"]\n')
    assert "durable" not in export_policies()


def test_a_stale_form_keeps_someone_elses_choice(admin_client, policy_site):
    tab = Tab(admin_client, make_policy("quota", "1/month"))
    make_policy("quota", "1/month", durable=False)
    assert not tab.save(description="Mine")
    assert tab.save()
    assert Policy.objects.values_list("description", "durable").get() == ("Mine", False)
