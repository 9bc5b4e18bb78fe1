"""When a change reaches live workers, and what they do without their database."""

import time

import pytest

from tests.databases import Postgres
from tests.servers import wait_until
from tests.sites import Site
from tests.support import ways
from tests.support.outages import THREADS, WORKERS, assert_exact, make_site, new_path, states
from tests.support.relays import SilencingRelay

pytestmark = pytest.mark.live


@pytest.fixture(scope="module")
def database():
    with Postgres() as server:  # Not the shared one: these tests stop it.
        yield server


@pytest.fixture(scope="module")
def site(tmp_path_factory, database):
    return make_site(tmp_path_factory.mktemp("site"), DATABASES={"default": database.create()}, HASTE=True)


@pytest.fixture(scope="module")
def web(site):
    with site.gunicorn(*THREADS, workers=WORKERS) as running:
        states(running)
        yield running


def sql(site, statement):
    site.python(f"from django.db import connection\nconnection.cursor().execute({statement!r})")


@pytest.mark.quick
def test_a_committed_change_is_live_everywhere_after_2_s(tmp_path):
    site = make_site(tmp_path)
    with site.gunicorn(*THREADS, workers=WORKERS) as web:
        states(web)
        site.python("make_policy('idle', '3/hour', routes='/idle/{key}', per='url:key')")
        time.sleep(2)
        assert web.flood(new_path("idle"), 12) == {200: 3, 429: 9}
        with web.load("/named"):
            site.python("from ratelimits.models import *\nOverride(subject='ip:127.0.0.0/8', action='block').save()")
            time.sleep(2)
            assert web.flood(new_path(), 12) == {403: 12}


def test_an_uncommitted_change_is_never_seen_and_nothing_is_rebuilt(site, web):
    before = states(web)
    with web.load(new_path("undone")) as results:
        site.python("""
import time
from django.db import transaction
with transaction.atomic():
    make_policy("undone", "1/hour", routes="/undone/**")
    time.sleep(2)
    transaction.set_rollback(True)""")
        time.sleep(1)
    assert {status for status, _ in results} == {200}
    assert states(web) == before


def test_raw_sql_is_noticed(site, web):
    sql(site, "UPDATE ratelimits_limit SET amount = 7 WHERE amount = 100")
    wait_until(lambda: web.flood(new_path("hundred"), 24) == {200: 7, 429: 17})


def test_raw_sql_is_noticed_among_many_overrides(site, web):
    site.python("""
from ratelimits.models import Override
Override.objects.bulk_create(Override(subject=f"ip:10.{n >> 8}.{n & 255}.0/24", action="block") for n in range(3000))
Override.objects.create(subject="ip:127.0.0.1", action="block")""")
    wait_until(lambda: web.flood(new_path(), 20) == {403: 20})
    sql(site, "UPDATE ratelimits_override SET action = 'exempt' WHERE subject = 'ip:127.0.0.1'")
    wait_until(lambda: web.flood(new_path(), 40) == {200: 40})
    sql(site, "DELETE FROM ratelimits_override")
    wait_until(lambda: web.flood(new_path(), 60) == {200: 20, 429: 40})


def test_with_the_database_down_the_last_rules_serve(site, web, database):
    states(web)
    neighbour = Site(site.folder / "neighbour", RATELIMITS={"LOCAL_PATH": str(site.folder / "counts.sqlite3")})
    neighbour.set_up("""
from ratelimits.rules import cache, saved
make_policy("other", "1/hour", routes=["/**"])
saved.save(cache.get_rules(), [""])""")
    with ways.stopped(database):
        wait_until(lambda: web.flood("/named", 12) and web.log().count("The last good ones serve") >= WORKERS)
        assert_exact(web)
        with site.gunicorn(workers=1) as started:  # It takes the rules that this machine has saved.
            assert_exact(started)
        elsewhere = Site(site.folder / "elsewhere", **site.settings | {"RATELIMITS": {}})
        with elsewhere.gunicorn(workers=1) as started:
            assert started.get("/named").json()["code"] == "policy_missing"
    wait_until(lambda: web.flood("/named", 12) and web.log().count("from the database again") == WORKERS)
    assert web.log().count("The last good ones serve") == WORKERS


def test_a_frozen_database_holds_up_no_request_for_good(site, web, database):
    states(web)
    with ways.frozen(database):
        time.sleep(2)
        assert_exact(web)
        with site.gunicorn(workers=1) as started:
            assert_exact(started)


def test_an_edit_arrives_though_the_connection_that_reads_it_has_gone_silent(tmp_path, database):
    direct = database.create()
    site = make_site(tmp_path / "direct", DATABASES={"default": direct})
    with SilencingRelay(database.port) as relay:
        settings = site.settings | {"DATABASES": {"default": direct | {"PORT": relay.port, "CONN_MAX_AGE": None}}}
        with Site(tmp_path / "relayed", **settings).gunicorn(workers=1) as web:
            assert_exact(web)
            relay.silence()
            site.python("from ratelimits.models import *\nOverride(subject='ip:127.0.0.0/8', action='block').save()")
            wait_until(lambda: web.get(new_path()).status == 403, 15)


def test_limits_and_overrides_hold_from_the_first_request(tmp_path):
    site = make_site(tmp_path)
    site.python("""
        from django.db import connection
        connection.cursor().execute(
            "INSERT INTO ratelimits_override (subject, action, rate, reason) "
            "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 100000) "
            "SELECT 'user:pk=' || i, 'exempt', '', '' FROM n UNION ALL SELECT 'ip:127.0.0.1', 'rate', '5/hour', ''"
        )
    """)
    with site.gunicorn("--preload", workers=2) as web:
        assert web.flood(new_path(), 100) == {200: 5, 429: 95}
