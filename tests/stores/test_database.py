"""The database store on real servers: its statements, its connections and its failures."""

import asyncio
import ctypes
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
from django.core.management import call_command
from django.db import connections, transaction
from django.db.backends.signals import connection_created

from ratelimits.core.orders import Action
from ratelimits.models import Count
from ratelimits.stores import database as database_store
from ratelimits.stores import database_connection
from ratelimits.stores.base import StoreDown, StoreError
from ratelimits.stores.database import DatabaseStore
from ratelimits.stores.sqlite import LocalStore
from ratelimits.utils.aio import run_sync
from ratelimits.utils.clock import now_ms
from tests.databases import MariaDB, PgBouncer, Postgres
from tests.servers import wait_until
from tests.support.relays import SilencingRelay
from tests.support.stores import acharge, charge, database_alias, new_key, order
from tests.support.stores import decide as decide_all

DAY = 86_400_000
CONNECTOR = "mysql.connector.django"
POSTGRES_STATE = "SELECT name, setting FROM pg_settings UNION SELECT name, statement FROM pg_prepared_statements"
MYSQL_STATE = "SELECT @@innodb_lock_wait_timeout, @@lock_wait_timeout, @@tx_isolation"

only_postgres = pytest.mark.parametrize("server", ["postgres"], indirect=True)


@pytest.fixture(params=["postgres", "mariadb"])
def server(request):
    """The session's server of this name, or one of this class for the test alone."""
    if isinstance(request.param, str):
        yield request.getfixturevalue(request.param)
    else:
        with request.param() as own:
            yield own


@pytest.fixture
def alias(server, django_db_blocker):
    with database_alias(server.create(), django_db_blocker) as alias:
        yield alias


def query(alias, sql):
    with connections[alias].cursor() as cursor:
        cursor.execute(sql)
        return list(cursor.fetchall()) if cursor.description else None


def rows(alias):
    return Count._base_manager.using(alias)


def decide(store, *keys, rate="100/hour", now=0, **fields):
    """What is left of each budget, or None after a refusal."""
    verdicts = run_sync(decide_all(store, [(key, order(rate, **fields)) for key in keys], now=now))
    return None if any(verdict.refused for verdict in verdicts) else [verdict.left for verdict in verdicts]


def watch(store):
    """The list to which each of the store's round trips is added, but for those that prepare or add empty rows."""
    store.probe()
    connection = store._table.connection
    sent, send = [], connection._send

    def note(text):
        prepared = {call.partition("(")[0]: sql for sql, call in getattr(connection, "_prepared", {}).items()}
        kind = prepared.get(text.partition("(")[0], text).rpartition("; ")[2].split()[0]
        sent.extend([] if kind == "PREPARE" or text.endswith("x'')") else [kind])
        send(text)

    connection._send = note
    return sent


def test_a_usual_decision_is_one_statement_and_a_refusal_writes_nothing(alias):
    sent = watch(store := DatabaseStore(alias, 20))
    for keys in ["a"], ["a"], ["b", "c", "d"], ["b", "c", "d"]:
        assert decide(store, *keys, rate="2/hour")
    assert sent == ["INSERT", "UPDATE", "UPDATE", "UPDATE"]
    store.edit("document", lambda old: b"same", 60)
    sent.clear()
    assert [decide(store, "a", rate="2/hour"), decide(store, "b", "c", "new", rate="2/hour")] == [None, None]
    store.edit("document", lambda old: b"same", 60)
    assert sent == ["SELECT"] * 3


def test_a_budget_that_two_processes_take_turns_at_costs_two_statements(alias):
    sent = watch(one := DatabaseStore(alias, 20))
    other = DatabaseStore(alias, 20)
    assert [charge(store, "key").left for store in [one, other] * 4] == [*range(99, 91, -1)]
    assert sent[-4:] == ["SELECT", "UPDATE"] * 2


def test_what_a_process_remembers_of_a_row_decides_nothing(alias):
    one, other = DatabaseStore(alias, 20), DatabaseStore(alias, 20)
    assert decide(one, "a", "b", rate="1/hour") == [0, 0]
    decide(other, "a", "b", action=Action.CLEAR)
    assert decide(one, "a", "b", rate="1/hour") == [0, 0]
    rows(alias).delete()
    assert decide(one, "a", "b", rate="3/hour") == [2, 2]
    assert decide(other, "b", rate="3/hour", cost=2) == [0]
    assert decide(one, "a", "b", "c", rate="3/hour") is None
    assert decide(other, "a", "c", rate="3/hour", action=Action.PEEK) == [2, 3]


@pytest.mark.parametrize(
    ("server", "pooled"), [("postgres", False), ("postgres", True), ("mariadb", False)], indirect=["server"]
)
def test_32_processes_on_hot_budgets_are_exact_at_any_isolation_level_and_log_no_error(request, server, alias, pooled):
    options = {"isolation_level": "serializable"}
    if connections[alias].vendor == "postgresql":
        options, name = {"isolation_level": 4}, connections.settings[alias]["NAME"]
        server.execute(f"ALTER DATABASE {name} SET default_transaction_isolation = serializable")
    if pooled:
        request.addfinalizer((pooler := PgBouncer(server, pool_size=4).start()).__exit__)
        connections.settings[alias]["PORT"] = pooler.port
    connections.settings[alias] |= {"OPTIONS": options, "AUTOCOMMIT": False}
    stores, logged = [DatabaseStore(alias, 5) for _ in range(32)], len(server.log())

    def client(number):
        keys = [["site", f"own{number}"], ["team", "site"], ["site"], ["site", "team"]][number % 4]
        return sum(decide(stores[number], *keys, rate="200/hour") is not None for _ in range(10))

    with ThreadPoolExecutor(32) as pool:
        passed = list(pool.map(client, range(32)))
    for store in stores[1:]:
        store._table.connection.close()
    assert sum(passed) == 200
    left = decide(stores[0], "team", "own0", rate="200/hour", action=Action.PEEK)
    assert left == [200 - sum(passed[1::2]), 200 - passed[0]]
    assert "ERROR" not in server.log()[logged:]
    if connections[alias].vendor == "mysql":
        assert "DEADLOCK" not in query(alias, "SHOW ENGINE INNODB STATUS")[0][2]


def test_calls_that_queue_up_share_a_statement_and_keep_their_order(alias):
    sent = watch(store := DatabaseStore(alias, 20))
    started, go = threading.Event(), threading.Event()
    with ThreadPoolExecutor(11) as pool:
        pool.submit(store.update, ["slow"], lambda *_: (started.set() or go.wait(), {}))
        started.wait()
        calls = []
        for _ in range(10):
            calls.append(pool.submit(charge, store, "key", "5/hour"))
            wait_until(lambda: len(store._queue.calls) == len(calls))
        go.set()
    assert [call.result()[:2] for call in calls] == [(0, 4), (0, 3), (0, 2), (0, 1), (0, 0)] + [(1, 0)] * 5
    assert sent == ["SELECT", "INSERT"]


def test_a_caller_that_is_killed_does_not_fail_those_that_wait_behind_it(alias):
    store, started = DatabaseStore(alias, 20), threading.Event()

    def killed(values, now):
        started.set()
        wait_until(lambda: store._queue.calls)
        raise SystemExit  # Like gevent's Timeout and GreenletExit, it is no Exception.

    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(store.update, ["key"], killed)
        started.wait()
        assert charge(store, "key").left == 99
    assert isinstance(first.exception(), SystemExit)


def test_losing_to_other_writers_for_longer_than_the_timeout_is_no_outage(alias):
    store, rival = DatabaseStore(alias, 0.5), DatabaseStore(alias, 20)
    rival.probe()
    until = time.monotonic() + 1

    def change(old):
        if time.monotonic() < until:
            rival.edit("name", lambda _: os.urandom(8), 60)
        return b"ours"

    store.edit("name", change, 60)
    assert rival.read(["name"]) == [b"ours"]


def test_a_rollback_undoes_no_charge_and_an_open_transaction_holds_up_nobody(alias):
    store = DatabaseStore(alias, 20)
    with transaction.atomic(alias):
        assert not rows(alias).exists()
        assert [charge(each, "key").left for each in (store, DatabaseStore(alias, 20))] == [99, 98]
        transaction.set_rollback(True, alias)
    assert charge(store, "key").left == 97


def test_the_databases_clock_counts_and_not_the_machines(alias, monkeypatch):
    real = time.time()
    monkeypatch.setattr(time, "time", lambda: real - 600)
    assert charge(DatabaseStore(alias, 20), "key").reset_at / 1000 > real + 3590


def test_an_event_loop_neither_blocks_nor_needs_its_default_executor(alias):
    store = DatabaseStore(alias, 20)
    charge(store, "key")

    async def main(cursor):
        asyncio.get_running_loop().set_default_executor(full := ThreadPoolExecutor(1))
        full.shutdown()
        call = asyncio.create_task(acharge(store, "key"))
        await asyncio.sleep(0.1)
        assert not call.done()
        cursor.execute("COMMIT")
        return (await call).left

    query(alias, "BEGIN")
    query(alias, "SELECT id FROM ratelimits_count FOR UPDATE")
    assert asyncio.run(main(connections[alias].connection.cursor())) == 98


@contextmanager
def frozen(server):
    """PostgreSQL's processes are in groups of their own."""
    main = server.process.pid
    os.kill(main, signal.SIGSTOP)
    children = [int(pid) for pid in Path(f"/proc/{main}/task/{main}/children").read_text().split()]
    try:
        for pid in children:
            os.kill(pid, signal.SIGSTOP)
        yield
    finally:
        for pid in (*children, main):
            os.kill(pid, signal.SIGCONT)


def recovers(store):
    try:
        store.probe()
    except StoreError:
        return False
    return True


def test_nobody_waits_for_a_frozen_server_past_the_timeout(server, alias):
    store = DatabaseStore(alias, 0.3)
    wait_until(lambda: recovers(store))
    charge(store, "key")

    async def crowd():
        calls = (store.run([(new_key(), order("5/hour"))], True) for _ in range(200))
        return await asyncio.gather(*calls, return_exceptions=True)

    with frozen(server):
        started = time.monotonic()
        assert all(isinstance(error, StoreError) for error in asyncio.run(crowd()))
        with pytest.raises(StoreDown, match="No answer within"):
            charge(DatabaseStore(alias, 0.3), "key")
        with pytest.raises(StoreError):
            store.find("key", 1)
        assert time.monotonic() - started < 3.3  # One timeout, and two attempts to connect.
    wait_until(lambda: recovers(store))
    assert charge(store, "key").left == 98


@only_postgres
def test_a_thread_that_stalls_the_process_is_no_outage(alias):
    store = DatabaseStore(alias, 0.25)
    wait_until(lambda: recovers(store))

    def stall():
        for _ in range(10):
            ctypes.PyDLL(None).usleep(300_000)  # It keeps the GIL, as a long call into C does.
            time.sleep(0.003)

    with ThreadPoolExecutor(1) as pool:
        stalling = pool.submit(stall)
        while not stalling.done():
            charge(store, "key", "1000000/hour")


@only_postgres
def test_a_connection_that_goes_silent_is_replaced(alias):
    store = DatabaseStore(alias, 0.5)
    wait_until(lambda: recovers(store))
    [(pid,)] = store._table.connection.execute("SELECT pg_backend_pid()").fetchall()
    os.kill(pid, signal.SIGSTOP)
    try:
        assert not recovers(store)
        wait_until(lambda: recovers(store))
    finally:
        os.kill(pid, signal.SIGCONT)


@pytest.mark.parametrize("others", [0, 1])
def test_a_connection_that_was_cut_while_idle_is_no_outage(alias, others):
    charge(store := DatabaseStore(alias, 20), "key")
    charge(DatabaseStore(alias, 20), "key", cost=others)
    is_postgres = connections[alias].vendor == "postgresql"
    [(pid,)] = store._table.connection.execute(
        "SELECT pg_backend_pid()" if is_postgres else "SELECT connection_id()"
    ).fetchall()
    query(alias, f"SELECT pg_terminate_backend({pid}, 5000)" if is_postgres else f"KILL {pid}")
    assert charge(store, "key").left == 98 - others


@pytest.fixture
def relay(server, alias):
    with SilencingRelay(server.port) as relay:
        connections.settings[alias]["PORT"] = relay.port
        yield relay


def charged_twice(alias, keys):
    """A store that has prepared its statements, and another process's."""
    store, rival = DatabaseStore(alias, 20), DatabaseStore(alias, 20)
    rival.probe()
    assert [decide(store, *keys)[0] for _ in range(2)] == [99, 98]
    return store, rival


@pytest.mark.parametrize("keys", ["a", "ab"])
@pytest.mark.parametrize("lost", ["request", "answer"])
def test_a_write_whose_connection_breaks_charges_once(alias, relay, lost, keys):
    store, _ = charged_twice(alias, keys)
    relay.break_at(lost)
    assert [decide(store, *keys)[0] for _ in range(2)] == [97, 96]


@pytest.mark.parametrize("keys", ["a", "ab"])
def test_a_write_whose_answer_is_lost_is_not_repeated_on_top_of_another_processs(alias, relay, keys):
    store, rival = charged_twice(alias, keys)
    relay.break_at("answer", lambda: decide(rival, *keys))
    with pytest.raises(StoreError, match="during a write") as caught:
        decide(store, *keys)
    assert not isinstance(caught.value, StoreDown)
    assert decide(store, *keys, action=Action.PEEK) == [96] * len(keys)


def in_use(alias, keys):
    """A store with a short timeout, which has charged these keys once."""
    store = DatabaseStore(alias, 0.5)
    wait_until(lambda: recovers(store))
    decide(store, *keys)
    return store


def assert_charged_once(store, keys):
    wait_until(lambda: recovers(store))
    assert decide(store, *keys, action=Action.PEEK) == [99] * len(keys)


@pytest.fixture
def route(request, server, alias):
    """The store's alias leads through PgBouncer, with one server connection, if the parameter is "pooled"."""
    if request.param == "pooled":
        pooler = PgBouncer(server, pool_size=1).start()
        request.addfinalizer(pooler.__exit__)
        connections[alias].ensure_connection()  # The test's own connection stays direct.
        connections.settings[alias]["PORT"] = pooler.port


every_route = pytest.mark.parametrize(
    ("server", "route"), [("postgres", "direct"), ("postgres", "pooled"), ("mariadb", "direct")], indirect=True
)


@every_route
@pytest.mark.parametrize("keys", ["a", "ab"])
def test_a_write_to_a_locked_table_is_certainly_not_carried_out(alias, route, keys):
    store = in_use(alias, keys)
    is_postgres = connections[alias].vendor == "postgresql"
    # The second is the lock that mariadb-dump takes.
    query(alias, "BEGIN; LOCK TABLE ratelimits_count" if is_postgres else "LOCK TABLES ratelimits_count READ LOCAL")
    for _ in range(2):
        with pytest.raises(StoreDown, match="No answer within"):
            decide(store, *keys)
    query(alias, "COMMIT" if is_postgres else "UNLOCK TABLES")
    assert_charged_once(store, keys)


@pytest.mark.parametrize(("server", "route"), [("postgres", "pooled")], indirect=True)
def test_a_write_to_a_starved_pooler_is_certainly_not_carried_out(alias, route):
    store = in_use(alias, "a")
    connections[alias].close()
    query(alias, "BEGIN")
    with pytest.raises(StoreDown, match="No answer within"):
        decide(store, "a")
    query(alias, "COMMIT")
    assert_charged_once(store, "a")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("server", "route"), [(Postgres, "direct"), (Postgres, "pooled"), (MariaDB, "direct")], indirect=True
)
def test_a_write_to_a_stopped_server_is_certainly_not_carried_out(server, alias, route):
    store = in_use(alias, "a")
    connections[alias].close()
    is_postgres = connections[alias].vendor == "postgresql"
    server.process.send_signal(signal.SIGINT if is_postgres else signal.SIGTERM)  # A clean shutdown.
    server.process.wait()
    try:
        with pytest.raises(StoreDown):
            decide(store, "a")
    finally:
        server.start()
    connections.settings[alias]["PORT"] = server.port  # PgBouncer waits 15 seconds before it connects again.
    assert decide(DatabaseStore(alias, 20), "a", action=Action.PEEK) == [99]


def test_a_write_that_gets_no_answer_may_have_been_carried_out(alias, relay):
    store = in_use(alias, "a")
    relay.silence()
    with pytest.raises(StoreError, match="No answer within") as caught:
        decide(store, "a")
    assert not isinstance(caught.value, StoreDown)


def test_a_write_whose_answer_is_lost_stays_in_doubt_if_no_connection_can_be_opened(alias, relay):
    store, _ = charged_twice(alias, "a")
    relay.break_at("answer", lambda: relay.break_at("answer"))
    with pytest.raises(StoreError) as caught:
        decide(store, "a")
    assert not isinstance(caught.value, StoreDown)


def test_a_write_that_certainly_did_not_take_place_is_made_after_another_processs(alias, relay):
    store, rival = charged_twice(alias, "ab")
    relay.break_at("request", lambda: decide(rival, "a"))
    assert decide(store, "a", "b") == [96, 97]


@pytest.mark.parametrize("server", ["mariadb"], indirect=True)
def test_a_write_that_loses_a_deadlock_is_no_outage(alias):
    store, rival = charged_twice(alias, "a")
    decide(rival, "a")

    def lose(*arguments):
        raise connections[alias].Database.OperationalError(1213, "Deadlock found when trying to get lock")

    store._table.connection._send = lose
    assert decide(store, "a") == [96]


def test_an_idle_connection_that_breaks_only_when_it_is_used_is_no_outage(alias, relay, monkeypatch):
    store, rival = charged_twice(alias, "a")
    decide(rival, "a")
    monkeypatch.setattr(database_connection, "TRUSTED_SECONDS", 0)
    relay.break_at("request")  # As a NAT does that has forgotten it.
    assert decide(store, "a") == [96]


@pytest.mark.parametrize(("seconds", "is_outage"), [(0.4, False), (1.3, True)])
def test_a_connection_may_be_slow_to_open_and_an_idle_one_is_closed(alias, monkeypatch, seconds, is_outage):
    def slow(connection, **kwargs):
        time.sleep(seconds if connection.alias == alias else 0)

    connection_created.connect(slow)
    try:
        store = DatabaseStore(alias, 0.2)
        assert recovers(store) != is_outage
        wait_until(lambda: recovers(store))
    finally:
        connection_created.disconnect(slow)
    monkeypatch.setattr(database_connection, "IDLE_SECONDS", 0)
    wait_until(lambda: store._table.connection.is_closed)
    wait_until(lambda: recovers(store))


@only_postgres
def test_a_connection_that_is_closed_leaves_no_descriptor_open(alias):
    def descriptors():
        return {os.path.realpath(path) for path in Path("/proc/self/fd").iterdir()}

    charge(store := DatabaseStore(alias, 20), "key")
    socket = os.path.realpath(f"/proc/self/fd/{store._table.connection._socket}")
    assert socket in descriptors()
    store._table.connection.close()
    assert socket not in descriptors()


def test_a_value_larger_than_the_sockets_buffer_is_written_and_read(alias):
    value = os.urandom(3_000_000)
    DatabaseStore(alias, 20).edit("name", lambda old: value, 60)
    assert DatabaseStore(alias, 20).read(["name"]) == [value]


def test_a_table_that_is_dropped_under_an_open_connection_is_reported(alias):
    store = DatabaseStore(alias, 20)
    assert [charge(store, "key").left for _ in range(2)] == [99, 98]
    query(alias, "DROP TABLE ratelimits_count")
    with pytest.raises(StoreDown, match=r"ratelimits_count.*Run `migrate`"):
        charge(store, "key")


def test_a_site_that_has_not_migrated_is_told(server, django_db_blocker):
    with database_alias(server.create(), django_db_blocker, migrated=False) as alias:
        with pytest.raises(StoreDown, match=r"ratelimits_count.*Run `migrate`"):
            charge(store := DatabaseStore(alias, 20), "key")
        with connections[alias].schema_editor() as editor:
            editor.create_model(Count)
        assert charge(store, "key").left == 99


@only_postgres
def test_a_statement_that_fails_on_a_new_connection_is_not_sent_again(server, django_db_blocker):
    with database_alias(server.create(), django_db_blocker, migrated=False) as alias:
        logged = len(server.log())
        assert not recovers(DatabaseStore(alias, 20))
        assert server.log()[logged:].count("ERROR") == 1


def test_expired_rows_go_away_by_themselves(alias, monkeypatch):
    monkeypatch.setattr(database_store, "SWEEP_EVERY", 0)
    store = DatabaseStore(alias, 20)
    for batch in range(12):
        decide(store, *(f"{batch}:{caller}" for caller in range(100)), now=now_ms() - 2 * 3_600_000)
    charge(store, "live")
    wait_until(lambda: rows(alias).count() == 1)
    assert store.find("", 10) == ["live"]


@only_postgres
def test_a_pooler_is_left_with_no_state_of_ours(server, alias):
    state = POSTGRES_STATE + " ORDER BY 1"
    with PgBouncer(server, pool_size=1) as pooler:
        connections[alias].close()
        options = {"prepare_threshold": 0, "server_side_binding": True, "pool": {"max_size": 1}}
        connections.settings[alias]["PORT"] = pooler.port
        before = query(alias, state)
        connections.settings[alias] = connections.settings[alias] | {"OPTIONS": options}
        stores = [DatabaseStore(alias, 20) for _ in range(2)]
        assert [decide(store, "a", "b") for store in stores * 10][-1] == [80, 80]
        assert query(alias, state) == before


@pytest.mark.parametrize(
    ("server", "settings"),
    [
        ("postgres", {"ENGINE": "dj_db_conn_pool.backends.postgresql", "POOL_OPTIONS": {"POOL_SIZE": 1}}),
        ("mariadb", {"ENGINE": "dj_db_conn_pool.backends.mysql", "POOL_OPTIONS": {"POOL_SIZE": 1}}),
        ("mariadb", {"ENGINE": CONNECTOR, "OPTIONS": {"pool_size": 1, "pool_reset_session": False}}),
    ],
    indirect=["server"],
)
def test_a_backends_own_pool_is_left_with_no_state_of_ours(server, django_db_blocker, settings):
    with database_alias(server.create() | settings, django_db_blocker) as alias:
        state = POSTGRES_STATE if connections[alias].vendor == "postgresql" else MYSQL_STATE
        before = set(query(alias, state))
        connections[alias].close()
        store = DatabaseStore(alias, 20)
        assert [charge(store, "key").left for _ in range(2)] == [99, 98]
        store._table.connection.close()
        assert set(query(alias, state)) == before


@pytest.mark.parametrize("server", ["mariadb"], indirect=True)
def test_mysqls_own_driver_counts(server, django_db_blocker, settings):
    with database_alias(server.create(), django_db_blocker) as alias:
        settings.DEBUG = True  # Its backend then raises the server's warnings.
        connections.settings[alias]["ENGINE"] = CONNECTOR
        one, other = DatabaseStore(alias, 20), DatabaseStore(alias, 20)
        assert [decide(one, "a"), decide(other, "a"), decide(one, "a", "b")] == [[99], [98], [97, 99]]
        one.edit("name", lambda old: b"text", 60)
        assert other.read(["name"]) == [b"text"]
        assert other.find("nam", 10) == ["name"]


@only_postgres
def test_the_role_and_the_schema_that_a_site_chooses_are_used(alias):
    query(alias, f"CREATE ROLE {alias} SUPERUSER; CREATE SCHEMA own; ALTER TABLE ratelimits_count SET SCHEMA own")
    connections.settings[alias]["OPTIONS"] = {"assume_role": alias}

    def choose_schema(connection, **kwargs):
        connection.cursor().execute("SET search_path = own")

    connection_created.connect(choose_schema)
    try:
        assert charge(store := DatabaseStore(alias, 20), "key").left == 99
    finally:
        connection_created.disconnect(choose_schema)
    assert store._table.connection.execute("SELECT current_user").fetchall() == [(alias,)]


def test_a_hot_budget_holds_up_no_other_caller_even_on_an_event_loop(alias):
    store, rival = DatabaseStore(alias, 20), DatabaseStore(alias, 20)
    cold_is_answered = threading.Event()

    def lose_until_cold_is_answered(values, now):
        if not cold_is_answered.is_set():
            rival.edit("hot", lambda _: os.urandom(8), 60)
        return "won", {0: (b"ours", now + 60_000)}

    async def main():
        hot = [asyncio.create_task(store.aupdate(["hot"], lose_until_cold_is_answered)) for _ in range(20)]
        await asyncio.sleep(0)
        verdict = await acharge(store, "cold")
        assert not any(call.done() for call in hot)
        cold_is_answered.set()
        return verdict.left, set(await asyncio.gather(*hot))

    assert asyncio.run(main()) == (99, {"won"})


def stored_size(alias):
    return max(len(row.value) for row in rows(alias))


def test_a_busy_callers_row_stays_small_and_frees_room_at_most_a_hundredth_late(alias):
    store, start = DatabaseStore(alias, 20), now_ms()
    for number in range(400):
        last = charge(store, "key", "100000/day", cost=250, now=start + number * 200_000)
    assert last.left == 0
    assert stored_size(alias) < 600
    free_at = start + 399 * 200_000 + last.wait
    assert start + DAY <= free_at < start + DAY + DAY // 100
    reader = DatabaseStore(alias, 20)
    assert decide(reader, "key", rate="100000/day", cost=250, now=free_at - 1) is None
    assert decide(reader, "key", rate="100000/day", cost=250, now=free_at)


def test_a_long_exact_ledger_shrinks_and_its_receipts_still_find_their_charges(alias):
    exact, store, start = LocalStore(None), DatabaseStore(alias, 20), now_ms()
    receipts = [charge(exact, "key", "100000/day", cost=10, now=start + n * 50_000).receipt for n in range(1000)]
    now = start + 1000 * 50_000
    [value] = exact.update(["key"], lambda values, _: (values, {}), now)
    store.edit("key", lambda _: value, 3 * 86_400)
    assert stored_size(alias) > 3000

    def amend(old_cost, cost, receipt):
        fields = {"action": Action.AMEND, "old_cost": old_cost, "cost": cost, "receipt": receipt}
        return charge(store, "key", "100000/day", now=now, **fields)

    assert amend(10, 0, receipts[500]).left == 90_010
    assert stored_size(alias) < 600
    assert amend(10, 0, receipts[0]).left == 90_020
    assert amend(10, 6, receipts[999]).left == 90_024
    settled = amend(10, 40, receipts[7])
    assert settled.left == 89_994
    assert amend(40, 0, settled.receipt).left == 90_034


@pytest.mark.django_db
def test_dumpdata_leaves_the_counts_out(capsys):
    Count.objects.create(id=1, name=b"key", value=b"value", version=2, expires_ms=3)
    for options, dumped in {(): False, ("--all",): True}.items():
        call_command("dumpdata", "ratelimits", *options)
        assert ("ratelimits.count" in capsys.readouterr().out) == dumped
