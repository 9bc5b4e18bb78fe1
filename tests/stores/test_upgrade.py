"""What versions 0.1 and 0.2 stored still counts. The values here are as those versions wrote them."""

import os
import sqlite3
import tempfile
from contextlib import closing
from hashlib import sha256

import pytest
from django.core.cache import caches
from django.core.management import call_command
from django.core.management.sql import emit_post_migrate_signal
from django.db import connections
from freezegun import freeze_time

from ratelimits import charge, peek, stores
from ratelimits.conf import get_conf
from ratelimits.signals import budget_low
from ratelimits.stores import config
from ratelimits.stores.base import FORMAT
from tests.helpers import make_policy
from tests.support.internals import saved_amount
from tests.support.stores import database_alias

pytestmark = pytest.mark.django_db
KEY = "192.0.2.1"
# Three charges, a second apart from 08:00 on 15 January 2100. The fourth was refused, and brought a ban of two hours.
START = 4_103_683_200
PYTHON = {
    "hour": "03000000000000008042cb76bb030000504acb76bb0300000000000000000000000000000000000000000300020100000103e801"
    "03e801480a5d82",
    "bucket": "0000000082966441d05b9476bb0300008042cb76bb030000000000000000000000000000000000007355767d",
    "month": "030000000000000000fc68ccbb03000000fc68ccbb030000000000000000000000000000000000000000010001010003dd03d6ec",
    "warned": "010000000000000000fc68ccbb03000000fc68ccbb030000000000000000000000000000000000000000010001010001"
    "486e6e78",
    "ban": "4110000000000000b83c0277bb030000b898287cbb0300000000000000000000000000000000000000000200040200000000104005"
    "265c000001893f4eb6",
}
LUA = {
    "hour": "00000000000008400000145ab6db8d420080525ab6db8d4200000000000000000000000000000000000003000300020100000103"
    "e80103e801",
    "bucket": "00000000829664410080dea2b4db8d420000145ab6db8d4200000000000000000000000000000000",
    "month": "00000000000008400000e04763de8d420000e04763de8d420000000000000000000000000000000000000100010001010003",
    "warned": "000000000000f03f0000e04763de8d420000e04763de8d420000000000000000000000000000000000000100010001010001",
    "ban": "000000000041b04000c0e511b8db8d4200c0c544e1db8d420000000000000000000000000000000000000200020004020000"
    "0000104005265c000001",
}


@pytest.fixture
def keys(policy_site):
    """Makes the policies. By each kind of value, its key."""
    rates = {"hour": "3/hour", "bucket": "3/hour bucket", "month": "10/month", "ban": "3/hour"}
    fields = {"month": {"warn_at": 20}, "ban": {"ban": "2h", "durable": True}}
    uids = {name: make_policy(name, rate, per="ip", **fields.get(name, {})).uid for name, rate in rates.items()}
    ends = {"hour": "3600", "bucket": "3600b", "month": "2592000", "ban": "ban"}
    found = {name: f"{uids[name]}:{end}{{ip:{KEY}}}" for name, end in ends.items()}
    return found | {"warned": f"warned:2:{found['month']}"}


@pytest.fixture(params=["sqlite", "postgres"])
def database(request, tmp_path, monkeypatch, django_db_blocker):
    """The site's database, as the stores see it. The value is where version 0.1 kept its local file."""
    found = {"ENGINE": "django.db.backends.sqlite3", "NAME": str(tmp_path / "db")}
    found = found if request.param == "sqlite" else request.getfixturevalue("postgres").create()
    where = [found["HOST"], str(found["PORT"])] if "HOST" in found else []
    name = "\n".join([found["ENGINE"].rpartition(".")[2].removesuffix("3"), *where, found["NAME"]])
    with database_alias(found, django_db_blocker) as alias:
        monkeypatch.setattr(config, "connections", {"default": connections[alias]})
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
        yield tmp_path / f"django-ratelimits-{os.geteuid()}" / f"{sha256(name.encode()).hexdigest()[:16]}.sqlite3"
        stores.use_store(None)


def migrate():
    """Open the stores that the settings name, and do what the upgrade's ``migrate`` does once its tables are made."""
    conf = get_conf()
    local = stores.with_failover(config.local_store(conf), stores.open_memory())
    main = config.shared_store(conf) or config.own_store(conf)
    stores.use_store(stores.with_failover(main, local) if main else local)
    emit_post_migrate_signal(0, False, "default")


def used(*names):
    return [(decision := peek(name, key=KEY)).limit - decision.remaining for name in names]


def test_the_file_of_0_1_is_carried_over_once(keys, database):
    database.parent.mkdir(mode=0o700)
    with closing(sqlite3.connect(database, isolation_level=None)) as file:
        file.execute("CREATE TABLE counts_rl1 (key TEXT PRIMARY KEY, sweep_at INTEGER NOT NULL, value BLOB NOT NULL)")
        rows = [(keys[name], bytes.fromhex(PYTHON[name])) for name in ("hour", "month")]
        file.executemany(f"INSERT INTO counts_rl1 VALUES (?, {2 * START * 1000}, ?)", [*rows, ("activity:low", b"{}")])
    for _ in range(2):
        migrate()
        assert used("hour", "month") == [3, 3]
    assert stores.get_store().store.read(["activity:low"]) == [b"{}"]
    assert not database.exists()


@pytest.mark.django_db(transaction=True)
def test_so_is_the_database_cache(keys, database, settings):
    settings.CACHES = {"default": {"BACKEND": "django.core.cache.backends.db.DatabaseCache", "LOCATION": "old"}}
    settings.RATELIMITS = settings.RATELIMITS | {"CACHE": "default"}
    call_command("createcachetable")
    caches["default"].set(FORMAT + keys["month"], bytes.fromhex(PYTHON["month"]))
    for _ in range(2):
        migrate()
        assert used("month") == [3]
    with connections["default"].cursor() as cursor:
        cursor.execute("DROP TABLE old")


@pytest.mark.parametrize("was_copied", [False, True])
def test_quotas_leave_redis_at_migrate_and_none_counts_twice(keys, database, settings, redis_server, was_copied):
    settings.CACHES = {"default": redis_server.cache}
    for name, value in LUA.items():
        redis_server.client.set(FORMAT + keys[name], bytes.fromhex(value))
    if was_copied:  # By version 0.2, which left the count in Redis too.
        conf, value = get_conf(), bytes.fromhex(PYTHON["month"])
        for key in (keys["month"], f"copied:{keys['month']}"):
            (config.database_store(conf) or config.local_store(conf)).edit(key, lambda _: value, 3600)
    migrate()
    assert used("hour") == [3]
    redis_server.client.flushall()
    assert (used("month"), peek("ban", key=KEY).allowed) == ([3], False)


RULES = (
    b'["9af08399dc5a63c5356f9196fa99aae5", {"site": [1, "2d242a46fa", {"description": "", "mode": "enforce", '
    b'"routes": ["/**"], "exclude": [], "replaced_by": [], "per": ["user_or_ip"], "who": "anyone", '
    b'"counts": "requests", "statuses": [], "count_refused": false, "cost": "", "capped_by": "", "limits": ["20/min"], '
    b'"tiers": {}, "code": "rate_limit_exceeded", "message": "", "show_in_headers": true, "on_outage": "local", '
    b'"durable": null, "warn_at": null, "ban": []}]}, [], [[1, "ip:192.0.2.1", "block", null, "", null, null]]]'
)


def test_the_copy_of_the_rules_that_0_2_left_in_the_local_file_is_read():
    name = "rules:{HOST}:{PORT}:{NAME}:".format_map(connections["default"].settings_dict)
    stores.get_store().store.edit(name, lambda _: RULES, 3600)
    assert saved_amount("site") == 20


@pytest.mark.parametrize("layout", ["python", "lua"])
def test_counts_bans_and_warnings_are_read_where_they_lie(keys, layout, request, monkeypatch):
    if layout == "lua":
        server = request.getfixturevalue("redis_server")
        request.getfixturevalue("count_in")(server)
        monkeypatch.setattr(stores, "_open_durable", stores.get_store)
        store, run = stores.get_store().store, stores.get_store().store.run
        monkeypatch.setattr(store, "run", lambda entries, aio, now=0: run(entries, aio, (START + 3) * 1000))
    warned = []
    budget_low.connect(receiver := lambda **kwargs: warned.append(kwargs))
    with freeze_time("2100-01-15 08:00:03"):
        for name, key in keys.items():
            if layout == "lua":
                server.client.set(FORMAT + key, bytes.fromhex(LUA[name]))
            else:
                stores.get_store().store.edit(key, lambda _, name=name: bytes.fromhex(PYTHON[name]), 86_400)
        assert [peek(name, key=KEY).retry_after for name in ("hour", "bucket", "ban")] == [3597, 1197, 7200]
        assert (charge("month", key=KEY).remaining, warned) == (6, [])
    budget_low.disconnect(receiver)
