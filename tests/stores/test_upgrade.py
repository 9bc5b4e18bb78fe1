"""The counts of version 0.1, in the temp folder or the database cache, are added to the store that counts now."""

import os
import sqlite3
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from hashlib import sha256

import pytest
from django.core.cache import caches
from django.core.management import call_command
from django.db import connections
from django.db.utils import ConnectionHandler

from ratelimits.conf import Conf
from ratelimits.core.orders import CLEAR, PEEK
from ratelimits.stores import config
from ratelimits.stores.sqlite import LocalStore
from ratelimits.utils.aio import run_sync
from tests.servers import wait_until
from tests.support.stores import database_alias, order

START, HOUR = 4_103_683_200_000, 3_600_000
# The rows that version 0.1 wrote for three charges, a second apart from START. Each key is its budget's rate.
RELEASED = {
    "10/hour": (
        4103686860000,
        "03000000000000008042cb76bb030000504acb76bb030000000000000000"
        "0000000000000000000000000300020100000103e80103e801480a5d82",
    ),
    "10/hour sliding": (
        4103686800000,
        "03000000000000008042cb76bb0300008042cb76bb0300000000000000000000000000000000000000000100010100033a365f47",
    ),
    "10/hour fixed": (
        4103686800000,
        "03000000000000008042cb76bb0300008042cb76bb0300000000000000000000000000000000000000000100010100033a365f47",
    ),
    "10/month": (
        4105123200000,
        "030000000000000000fc68ccbb03000000fc68ccbb030000000000000000000000000000000000000000010001010003dd03d6ec",
    ),
    "10/hour bucket": (
        4103684280000,
        "00000000ac8f6441d05b9476bb030000c0cea476bb030000000000000000000000000000000000002a0183f4",
    ),
}


def left(store, rate, at=3000, **fields):
    return run_sync(store.run([(rate, order(rate, **{"action": PEEK} | fields))], False, START + at))[1][0][1]


class Machine:
    def __init__(self, folder, database, monkeypatch):
        self.folder, self.monkeypatch = folder, monkeypatch
        where = [database["HOST"], str(database["PORT"])] if "HOST" in database else []
        name = "\n".join([database["ENGINE"].rpartition(".")[2].removesuffix("3"), *where, database["NAME"]])
        self.file = folder / f"django-ratelimits-{os.geteuid()}" / f"{sha256(name.encode()).hexdigest()[:16]}.sqlite3"
        self.file.parent.mkdir(parents=True)
        with closing(sqlite3.connect(self.file, isolation_level=None)) as file:
            file.execute("PRAGMA journal_mode = WAL")
            file.execute(
                "CREATE TABLE counts_rl1 (key TEXT PRIMARY KEY, sweep_at INTEGER NOT NULL, value BLOB NOT NULL)"
            )
            rows = [(key, until, bytes.fromhex(value)) for key, (until, value) in RELEASED.items()]
            file.executemany("INSERT INTO counts_rl1 VALUES (?, ?, ?)", [*rows, ("activity:recent", START, b"{}")])

    def start(self):
        """The store of a new process."""
        self.monkeypatch.setattr(tempfile, "tempdir", str(self.folder))
        return config.own_store(Conf(timeout=20), config.local_store(Conf()))


@pytest.fixture(params=["sqlite", "postgres", "mariadb"])
def machines(request, tmp_path, monkeypatch, django_db_blocker):
    """Three that share a database. Only the first two have old counts."""
    database = {"ENGINE": "django.db.backends.sqlite3", "NAME": str(tmp_path / "db")}
    database = database if request.param == "sqlite" else request.getfixturevalue(request.param).create()
    with database_alias(database, django_db_blocker) as alias:
        monkeypatch.setattr(config, "connections", {"default": connections[alias]})
        found = [Machine(tmp_path / name, database, monkeypatch) for name in "abc"]
        found[2].file.unlink()
        yield found


def test_each_machines_counts_are_added_once_and_from_the_first_call(machines):
    a, b, c = machines
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda store: left(store, "10/month"), [a.start() for _ in range(4)])) == {7}
    assert b.start().read(["activity:recent"]) == [b"{}"]
    elsewhere = c.start()
    wait_until(lambda: [left(elsewhere, rate) for rate in RELEASED] == [4] * 5)
    assert [left(machine.start(), rate) for machine in (a, b) for rate in RELEASED] == [4] * 10
    assert [left(elsewhere, "10/hour", HOUR + at) for at in (-1, 0, 1000, 2000)] == [4, 6, 8, 10]
    assert [left(elsewhere, "10/hour bucket", at) for at in (HOUR // 10 + 3000, HOUR * 6 // 10)] == [5, 10]


def test_a_reset_lasts_and_what_old_workers_count_meanwhile_is_added(machines):
    machine = machines[0]
    left(store := machine.start(), "10/month", action=CLEAR)
    assert left(machine.start(), "10/month") == 10
    assert [left(store, rate, action=0) for rate in ("10/month", "10/hour bucket")] == [9, 6]
    old_worker = LocalStore(machine.file)
    assert [left(old_worker, rate, action=0) for rate in ("10/month", "10/hour bucket")] == [6, 6]
    assert [left(machine.start(), rate) for rate in ("10/month", "10/hour bucket")] == [8, 5]


@pytest.mark.parametrize("machines", ["sqlite"], indirect=True)
def test_the_old_file_is_removed_once_it_is_out_of_use_and_a_damaged_one_is_reported(machines, caplog):
    a, b, _ = machines
    assert left(a.start(), "10/month") == 7
    assert a.file.exists()
    later = time.time() + 7200
    a.monkeypatch.setattr(time, "time", lambda: later)
    wait_until(lambda: left(a.start(), "10/month") and not a.file.exists())
    b.file.write_bytes(b"junk" * 1000)
    assert left(b.start(), "10/month") == 7
    assert "cannot be carried over" in caplog.text


@pytest.mark.filterwarnings("ignore:Cache key contains")
@pytest.mark.django_db(transaction=True)
def test_the_counts_in_the_database_cache_are_added_too(settings, tmp_path, monkeypatch):
    table = {"BACKEND": "django.core.cache.backends.db.DatabaseCache", "LOCATION": "old", "KEY_PREFIX": "site"}
    settings.CACHES = {"default": table}
    database = {"ENGINE": "django.db.backends.sqlite3", "NAME": tmp_path / "db"}
    monkeypatch.setattr(config, "connections", ConnectionHandler({"default": database}))
    call_command("createcachetable")
    caches["default"].set_many({f"rl1:{key}": bytes.fromhex(value) for key, (_, value) in RELEASED.items()})
    conf = Conf(cache="default")
    assert config.shared_store(conf) is None
    for _ in range(2):
        store = config.own_store(conf, config.local_store(conf))
        assert [left(store, rate) for rate in RELEASED] == [7] * 5
    with connections["default"].cursor() as cursor:
        cursor.execute("DROP TABLE old")
