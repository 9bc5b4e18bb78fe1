"""Sites that count in their database, on real web servers."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from textwrap import dedent

import pytest

from tests import settings as base
from tests.databases import PgBouncer, Postgres
from tests.servers import wait_until
from tests.sites import Site
from tests.support.outages import LIMIT, THREADS, WORKERS, assert_exact, make_site, new_path, states, wait_for_recovery

pytestmark = pytest.mark.live

TOKEN = {"Authorization": "Token alice"}
SET_UP = """
from django.contrib.auth.models import User
from django.core.management import call_command
from rest_framework.authtoken.models import Token
call_command("migrate", verbosity=0)
Token.objects.create(user=User.objects.create_user("alice"), key="alice")
make_policy("named", "50/hour")
make_policy("page", "50/hour", routes="/page/{key}", per="url:key")
make_policy("api", "50/hour", routes="/api", per="user")
"""
NO_FILE = {"LOCAL_PATH": None}


def machine(folder, database, limits=None, **settings):
    """With a temp folder of its own, and no RATELIMITS setting unless it is given."""
    settings.setdefault("DATABASES", {"default": database | {"ATOMIC_REQUESTS": True}})
    site = Site(folder, ROOT_URLCONF="tests.stores.live.database_urls", **settings)
    with (folder / "site_settings.py").open("a") as file:
        file.write(f"\nRATELIMITS = {limits!r}" if limits else "\ndel RATELIMITS")
    site.env["TMPDIR"] = str(folder)
    return site


def spread(servers, path, **options):
    with ThreadPoolExecutor(32) as pool:
        return Counter(pool.map(lambda number: servers[number % len(servers)].get(path, **options).status, range(300)))


@pytest.mark.parametrize("server", ["postgres", "mariadb"])
def test_two_machines_with_no_settings_pass_exactly_50_of_300(request, tmp_path, server):
    server = request.getfixturevalue(server)
    database, logged = server.create(), len(server.log())
    one, other = (machine(tmp_path / name, database) for name in "ab")
    one.python(SET_UP)
    with one.gunicorn("--preload", workers=2) as a, other.gunicorn(*THREADS, workers=2) as b:
        assert spread([a, b], "/page/1") == {200: 50, 429: 250}
        assert spread([a, b], "/api", headers=TOKEN) == {404: 50, 429: 250}
        assert "has failed" not in a.log() + b.log()
    assert "ERROR" not in server.log()[logged:]
    assert "all machines" in one.manage("ratelimits", "status").stdout


def test_gevent_and_asgi_servers_share_the_counts(postgres, tmp_path):
    site = machine(tmp_path, postgres.create(), {"TIMEOUT": 5})
    site.python(SET_UP)
    with site.gunicorn("-k", "gevent", workers=1) as a, site.uvicorn() as b:
        assert spread([a, b], "/page/1") == {200: 50, 429: 250}
        assert spread([a, b], "/api", headers=TOKEN) == {404: 50, 429: 250}


@pytest.mark.parametrize("pools", [1, 2])
def test_views_that_hold_all_of_a_poolers_connections(postgres, tmp_path, pools):
    """With one pool the local file counts while the views hold it all. A pool for the counts keeps them exact."""
    database = postgres.create()
    with PgBouncer(postgres, pool_size=2) as pooler, PgBouncer(postgres, pool_size=1) as second:
        databases = {
            "default": database | {"PORT": pooler.port, "ATOMIC_REQUESTS": True},
            "counts": database | {"PORT": second.port},
        }
        routers = ["tests.stores.live.database_urls.CountsApart"] * (pools - 1)
        site = machine(
            tmp_path, database, {"TIMEOUT": 0.25 if pools == 1 else 5}, DATABASES=databases, DATABASE_ROUTERS=routers
        )
        site.python(SET_UP)
        with site.gunicorn(*THREADS, workers=2) as web:
            statuses = spread([web], "/api", headers=TOKEN)
    assert set(statuses) == {404, 429}
    assert 50 <= statuses[404] <= (100 if pools == 1 else 50)


def test_the_local_file_counts_while_the_database_is_stopped(tmp_path):
    with Postgres() as server:
        site = make_site(tmp_path, limits=NO_FILE, DATABASES={"default": server.create()})
        site.env["TMPDIR"] = str(tmp_path)
        with site.gunicorn(*THREADS, workers=WORKERS) as web:
            states(web)
            assert web.flood(spent := new_path(), LIMIT) == {200: LIMIT}
            server.execute("CHECKPOINT")
            server.stop()
            assert_exact(web)
            assert web.get(new_path("refuse")).status == 503
            server.start()
            wait_for_recovery(web)
            wait_until(lambda: "is back" in web.log())
            assert web.get(spent).status == 429


def test_the_durable_store_is_the_database_whatever_the_cache(postgres, redis_server, tmp_path):
    story = """
        import os, time
        from django.conf import settings
        from django.core.management import call_command
        from django.test import override_settings
        from ratelimits.stores import all_stores, get_durable_store, get_store
        from ratelimits.stores.base import Store, StoreError
        from tests.servers import wait_until
        from tests.support.stores import charge

        durable = get_durable_store()
        print(durable.store.description, durable in all_stores(), durable.fallback is get_store().fallback)
        try:
            durable.call(Store.probe)
        except StoreError:
            call_command("migrate", verbosity=0)
            wait_until(lambda: not durable.down_since)
            print("probed", charge(durable.store, "key").left, flush=True)
        if not os.fork():
            os._exit(charge(get_durable_store().store, "key").left)
        print(os.waitstatus_to_exitcode(os.wait()[1]), charge(durable.store, "key").left)
        for limits in {}, {"CACHE": "table", "LOCAL_PATH": "file"}, {"LOCAL_PATH": "file"}:
            with override_settings(RATELIMITS=limits, CACHES=settings.CACHES | {"default": settings.CACHES["table"]}):
                print(get_store().store.description, get_durable_store() is get_store())
    """
    table = {"BACKEND": "django.core.cache.backends.db.DatabaseCache", "LOCATION": "cache"}
    site = machine(tmp_path, postgres.create(), {"TIMEOUT": 5}, CACHES={"default": redis_server.cache, "table": table})
    assert site.python(f"exec({dedent(story)!r}, {{}})").splitlines() == [
        "database 'default' False True",
        "probed 99",
        "98 97",
        "database 'default' True",
        "database 'default' True",
        "local file file True",
    ]


def test_all_tenants_count_in_the_public_schema(postgres, tmp_path):
    pytest.importorskip("django_tenants")
    (tmp_path / "customers").mkdir()
    (tmp_path / "customers/models.py").write_text(
        "from django_tenants import models\n"
        "class Tenant(models.TenantMixin): pass\nclass Domain(models.DomainMixin): pass"
    )
    apps = ["django_tenants", "customers", *base.INSTALLED_APPS]
    site = machine(
        tmp_path,
        postgres.create() | {"ENGINE": "django_tenants.postgresql_backend"},
        {"TIMEOUT": 5},
        DATABASE_ROUTERS=["django_tenants.routers.TenantSyncRouter"],
        INSTALLED_APPS=apps,
        SHARED_APPS=apps,
        TENANT_APPS=["django.contrib.contenttypes", "django.contrib.auth", "ratelimits"],
        TENANT_MODEL="customers.Tenant",
        TENANT_DOMAIN_MODEL="customers.Domain",
    )
    story = """
        from customers.models import Tenant
        from django.core.management import call_command
        from ratelimits.stores import get_store
        from tests.support.stores import charge

        call_command("migrate_schemas", shared=True, run_syncdb=True, verbosity=0)
        (tenant := Tenant(schema_name="acme")).save(verbosity=0)
        with tenant:
            print(charge(get_store().store, "key").left, *get_store().store.find("key", 9))
        print(charge(get_store().store, "key").left)
    """
    assert site.python(dedent(story)).split() == ["99", "key", "98"]


def test_a_command_that_charges_leaves_no_aborted_connection_in_the_log(mariadb, tmp_path):
    site = machine(tmp_path, mariadb.create(), {"TIMEOUT": 5})
    site.python(SET_UP)
    logged = len(mariadb.log())
    site.python("from ratelimits import charge; charge('named', key='job')")
    mariadb.execute("SELECT SLEEP(0.2)")
    assert "Aborted connection" not in mariadb.log()[logged:]
