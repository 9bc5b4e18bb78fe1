"""A new machine starts while the database is down, and takes the rules from the shared cache."""

import pytest

from tests.databases import Postgres
from tests.servers import wait_until
from tests.sites import Site
from tests.support import ways
from tests.support.outages import assert_exact, make_site, new_path

pytestmark = pytest.mark.live

OVERRIDES = """
from ratelimits.models import Override
Override.objects.create(subject="ip:127.0.0.1", action="block", policy=make_policy("shut", "9/s", routes="/shut/**"))
"""
SAVE = "from tests.support.internals import save_rules, saved_amount\n"


@pytest.fixture(scope="module")
def database():
    with Postgres() as server:  # Not the shared one: a test stops it.
        yield server


def new_machine(site, name="new", **changes):
    """The same site, with a local file of its own."""
    own = {"RATELIMITS": {"TIMEOUT": 5}, "DATABASES": {"default": site.database}}
    return Site(site.folder / name, **site.settings | own | changes)


def amount_found_by(machine):
    return machine.python(SAVE + "print(saved_amount('local'))")


@pytest.mark.parametrize("kind", ["redis_server", "memcached"])
def test_a_new_machine_enforces_the_last_rules_even_after_the_cache_was_emptied(request, tmp_path, database, kind):
    cache = request.getfixturevalue(kind)
    site = make_site(
        tmp_path / "old", cache.cache, setup=OVERRIDES, DATABASES={"default": database.create()}, HASTE=True
    )
    machine = new_machine(site)
    with site.gunicorn(workers=1) as web:
        wait_until(lambda: web.get("/named") and amount_found_by(machine) != "None")
        cache.stop()
        cache.start()
        wait_until(lambda: web.get("/named") and amount_found_by(machine) != "None")
    with ways.stopped(database), machine.gunicorn(workers=1) as web:
        assert_exact(web)
        assert web.get(new_path("shut")).status == 403


def test_the_copy_is_secret_and_belongs_to_one_site(tmp_path, redis_server):
    site = make_site(tmp_path / "old", redis_server.cache, SECRET_KEY="old")
    salt = site.python(SAVE + "save_rules(read_at=1)\nprint(Revision.load().salt)")
    [key] = redis_server.client.keys("*rules*")
    assert salt.encode() not in redis_server.client.get(key)

    rotated = new_machine(site, SECRET_KEY="new", SECRET_KEY_FALLBACKS=["old"])
    assert amount_found_by(rotated) == "20"
    assert amount_found_by(new_machine(site, "other-secret", SECRET_KEY="new")) == "None"
    other_database = {"default": site.database | {"NAME": str(tmp_path / "other.sqlite3")}}
    assert amount_found_by(new_machine(site, "other-database", DATABASES=other_database)) == "None"

    redis_server.client.append(key, "changed")
    assert amount_found_by(rotated) == "None"


def test_older_rules_do_not_replace_newer_ones(tmp_path, redis_server):
    site = make_site(tmp_path / "old", redis_server.cache)

    def save(amount, read_at):
        site.python(SAVE + f"Limit.objects.update(amount={amount})\nsave_rules(read_at={read_at})")
        return amount_found_by(new_machine(site))

    assert save(5, read_at=200) == "5"
    assert save(4, read_at=100) == "5"
    assert amount_found_by(site) == "5"  # Though its own file has the older ones.
    assert save(6, read_at=10**12) == "6"  # By a clock that is far ahead.
    assert save(7, read_at=300) == "7"


def test_overrides_that_memcached_cannot_hold_do_not_cost_the_policies(tmp_path, memcached):
    site = make_site(tmp_path / "old", memcached.cache)
    fill = """
from django.db import connection
connection.cursor().execute(
    "INSERT INTO ratelimits_override (subject, action, rate, reason) "
    "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 12000) "
    "SELECT 'team:' || hex(randomblob(100)), 'exempt', '', '' FROM n"
)
save_rules(read_at=1)"""
    assert "leaves out the overrides" in site.manage("shell", "-c", SAVE + fill).stderr
    assert amount_found_by(new_machine(site)) == "20"
