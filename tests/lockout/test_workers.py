"""Parallel sign-ins on real databases, over several worker processes."""

import json
import os
import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, as_completed
from itertools import count, islice
from textwrap import dedent

import pytest
import urllib3

from tests.databases import PgBouncer, Postgres
from tests.servers import wait_until
from tests.settings import MIDDLEWARE
from tests.sites import Site
from tests.support.lockout import LOCKOUT, MODEL, basic_header

pytestmark = pytest.mark.live
SET_UP = """
from django.contrib.auth.hashers import make_password
from django.contrib.auth.models import User
User.objects.bulk_create(User(username=f"user{n}", password=make_password("right")) for n in range(200))
"""
WORKERS = ("--preload", "--threads", 4, "--keep-alive", 0)
_numbers = count()


def make_site(folder, database, **settings):
    return Site(
        folder,
        DATABASES={"default": database},
        AUTHENTICATION_BACKENDS=[LOCKOUT, MODEL],
        PASSWORD_HASHERS=["tests.support.lockout_site.RecordingHasher"],
        MIDDLEWARE=[each for each in MIDDLEWARE if "csrf" not in each],
        ROOT_URLCONF="tests.support.lockout_site",
        **settings,
    )


def sqlite(folder, **options):
    # The default of 5 s is too short for a machine that runs other tests meanwhile.
    return {"ENGINE": "django.db.backends.sqlite3", "NAME": str(folder / "db"), "OPTIONS": {"timeout": 30, **options}}


@pytest.fixture(scope="module", params=["sqlite", "postgres", "mariadb"])
def database(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    found = sqlite(folder) if request.param == "sqlite" else request.getfixturevalue(request.param).create()
    make_site(folder, found).set_up(SET_UP)
    return found


@pytest.fixture(scope="module", params=[False, True], ids=["autocommit", "atomic"])
def server(request, database, tmp_path_factory):
    site = make_site(tmp_path_factory.mktemp("site"), database | {"ATOMIC_REQUESTS": request.param})
    with site.gunicorn(*WORKERS) as running:
        running.site, running.defers_locks = site, request.param and "sqlite" in database["ENGINE"]
        yield running


@pytest.fixture
def name():
    return f"user{next(_numbers)}"


def sign_in(server, name, password, path="/token/"):
    if path == "/basic/":
        return server.get(path, headers=basic_header(name, password)).status
    fields = {"username": name, "password": password, "csrfmiddlewaretoken": "t" * 32}
    return server.request("POST", path, fields=fields, headers={"Cookie": f"csrftoken={'t' * 32}"}).status


def at_once(times, *arguments):
    with ThreadPoolExecutor(times) as pool:
        return Counter(pool.map(lambda _: sign_in(*arguments), range(times)))


def checked(site, password):
    """The workers that checked this password, once for each check."""
    lines = (site.folder / "checks").read_text().splitlines() if (site.folder / "checks").exists() else []
    return [int(line.split()[0]) for line in lines if line.split()[1] == password]


@pytest.mark.parametrize(
    ("path", "wrong"),
    [
        pytest.param("/token/", 400, marks=pytest.mark.quick),
        ("/own/", 401),
        ("/lingering/?write", 401),
        ("/login/", 200),
    ],
)
def test_fifty_wrong_passwords_at_once_are_five_checks(server, name, path, wrong):
    assert at_once(50, server, name, f"not-{name}", path) == {wrong: 4, 423: 46}
    assert len(checked(server.site, f"not-{name}")) == 5
    assert sign_in(server, name, "right", path) == 423


def test_an_invented_name_is_answered_alike(server, name):
    assert at_once(50, server, f"no-{name}", "wrong") == {400: 4, 423: 46}


@pytest.mark.parametrize(("path", "status"), [("/basic/", 200), ("/login/", 302)])
def test_twenty_right_passwords_at_once_succeed(server, name, path, status):
    if path == "/login/" and server.defers_locks:
        pytest.skip("Django's own view then fails with 'database is locked', with or without the lockout.")
    assert at_once(4, server, name, "wrong") == {400: 4}
    assert at_once(20, server, name, "right", path) == {status: 20}
    assert at_once(4, server, name, "wrong") == {400: 4}


@pytest.mark.parametrize("path", ["/basic/", "/own/?write", "/own/?nested", "/code/"])
def test_a_rollback_loses_no_failure(server, name, path):
    assert [sign_in(server, name, "wrong", path) for _ in range(6)] == [401] * 4 + [423] * 2


def test_fifty_codes_at_once(server, name):
    # A code is on two counts, and two of the five failures may each be the last on one of them.
    assert at_once(50, server, name, f"not-{name}", "/code/") in ({401: 4, 423: 46}, {401: 3, 423: 47})
    assert len(checked(server.site, f"not-{name}")) == 5


def test_odd_names(server):
    for odd in ["a\0b", "\ud800", "😀", "x" * 5000, {"a": 1}]:
        body = json.dumps({"username": odd, "password": "x"})
        assert server.request("POST", "/own/", body=body, headers={"Content-Type": "application/json"}).status == 401


@pytest.mark.quick
def test_under_asgi(database, tmp_path, name):
    site = make_site(tmp_path, database)
    with site.uvicorn() as server:
        assert at_once(20, server, name, "right", "/async/") == {200: 20}
        assert at_once(50, server, name, "wrong", "/async/") == {401: 4, 423: 46}
    assert len(checked(site, "wrong")) == 5


@pytest.mark.parametrize(("path", "wrong"), [("/token/", 400), ("/lingering/?write", 401)])
def test_sqlite_with_immediate_transactions_and_wal(tmp_path, name, path, wrong):
    database = sqlite(tmp_path, transaction_mode="IMMEDIATE", init_command="PRAGMA journal_mode=WAL")
    site = make_site(tmp_path, database | {"ATOMIC_REQUESTS": True})
    site.set_up(SET_UP)
    with site.gunicorn(*WORKERS) as server:
        assert at_once(20, server, name, "right", path) == {200: 20}
        assert at_once(50, server, name, "wrong", path) == {wrong: 4, 423: 46}
    assert len(checked(site, "wrong")) == 5
    assert site.python("from ratelimits.models import SignInCounter\nprint(SignInCounter.objects.count())") == "1"


def test_on_sqlite_a_wrong_password_does_not_fail_another_requests_transaction(tmp_path):
    site = make_site(tmp_path, sqlite(tmp_path) | {"ATOMIC_REQUESTS": True})
    site.set_up(SET_UP)
    story = """
        from concurrent.futures import ThreadPoolExecutor, wait
        from django.contrib.auth import authenticate
        from django.db import connection, transaction

        def guess():
            authenticate(username="user1", password="wrong")
            return connection.cursor().execute("PRAGMA busy_timeout").fetchone()[0]

        with ThreadPoolExecutor(1) as pool, transaction.atomic():
            user = User.objects.get(username="user0")
            wait([guessed := pool.submit(guess)], 2)
            user.save()
        print(guessed.result(), SignInCounter.objects.get().failures)
    """
    assert site.python(story) == "30000 1"


def test_a_lock_outlives_the_workers_and_redis(tmp_path, redis_server, name):
    site = make_site(tmp_path, sqlite(tmp_path), CACHES={"default": redis_server.cache})
    site.set_up(f"{SET_UP}\nmake_policy('all', '1000/min', routes=['/**'])")
    with site.gunicorn(*WORKERS, workers=2) as server:
        assert at_once(5, server, name, "wrong") == {400: 4, 423: 1}
    redis_server.client.flushall()
    with site.gunicorn(*WORKERS, workers=2) as server:
        assert sign_in(server, name, "right") == 423
        redis_server.stop()
        assert sign_in(server, name, "right") == 423
        site.manage("ratelimits", "unlock", name)
        assert sign_in(server, name, "right") == 200


def test_the_attempt_of_a_killed_worker_expires(tmp_path, name):
    site = make_site(tmp_path, sqlite(tmp_path) | {"ATOMIC_REQUESTS": True})
    site.set_up(SET_UP)
    with site.gunicorn(*WORKERS, workers=1) as server, ThreadPoolExecutor() as pool:
        assert at_once(4, server, name, "wrong") == {400: 4}
        hanging = pool.submit(sign_in, server, name, "hang")
        os.kill(wait_until(lambda: checked(site, "hang"))[0], signal.SIGKILL)
        assert isinstance(hanging.exception(), urllib3.exceptions.HTTPError)
    later = f"""
import time
from unittest import mock
from django.contrib.auth import authenticate
from ratelimits.models import SignInCounter
print(SignInCounter.objects.get().failures)
with mock.patch("time.time", return_value=time.time() + 50):
    print(authenticate(username="{name}", password="right"))
"""
    assert site.python(later).split() == ["4", name]


def test_one_retry_waits_for_killed_workers_and_the_others_are_refused_at_once(tmp_path, name):
    site = make_site(tmp_path, sqlite(tmp_path))
    site.set_up(SET_UP)
    with site.gunicorn("--preload", workers=5) as server, ThreadPoolExecutor(12) as pool:
        for _ in range(5):
            pool.submit(sign_in, server, name, "hang")
        wait_until(lambda: len(checked(site, "hang")) == 5)
        for worker in checked(site, "hang"):
            os.kill(worker, signal.SIGKILL)
        retries = [pool.submit(sign_in, server, name, "right") for _ in range(12)]
        assert [retry.result() for retry in islice(as_completed(retries), 11)] == [429] * 11
        [waiter] = [retry for retry in retries if not retry.done()]
        assert sign_in(server, "user199", "right") == 200
        assert not waiter.done()
        assert waiter.result() == 429


def test_with_the_database_down_no_password_is_checked(tmp_path, name):
    with Postgres() as postgres:
        site = make_site(tmp_path, postgres.create())
        site.set_up(SET_UP)
        with site.gunicorn(*WORKERS, workers=2) as server:
            assert sign_in(server, name, "wrong") == 400
            postgres.stop()
            assert at_once(10, server, name, "right", "/basic/") == {503: 10}
    assert not checked(site, "right")


def test_the_sites_transaction_is_never_ended(tmp_path):
    site = make_site(tmp_path, sqlite(tmp_path, transaction_mode="IMMEDIATE"))
    story = """
        from concurrent.futures import ThreadPoolExecutor
        from django.contrib.auth import authenticate
        from django.db import transaction

        def spend(password):
            with transaction.atomic():
                balance = int(User.objects.get(username="user0").last_name)
                authenticate(username="user1", password=password)
                User.objects.filter(username="user0").update(last_name=balance - 10)

        User.objects.update(last_name=100)
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(spend, ["right", "wrong"] * 2))
        print(User.objects.get(username="user0").last_name)
    """
    assert site.set_up(f"exec({SET_UP + dedent(story)!r}, {{}})") == "60"


def test_a_failure_that_a_task_rolls_back_reaches_the_database(database, tmp_path, name):
    site = make_site(tmp_path, database)
    story = f"""
        from django.contrib.auth import authenticate
        from django.db import transaction

        with transaction.atomic():
            authenticate(username="{name}", password="wrong")
            transaction.set_rollback(True)
    """
    site.python(dedent(story))
    status = f"lock_status(User.objects.get(username='{name}'))"
    elsewhere = make_site(tmp_path / "elsewhere", database)
    assert elsewhere.python(f"from ratelimits.lockout import lock_status\nprint({status}.failures)") == "1"


def test_behind_a_pooler_with_fewer_connections_than_requests(postgres, tmp_path, name):
    database = postgres.create()
    make_site(tmp_path, database).set_up(SET_UP)
    with PgBouncer(postgres, pool_size=4) as pooler:
        pooled = database | {"PORT": pooler.port, "ATOMIC_REQUESTS": True, "DISABLE_SERVER_SIDE_CURSORS": True}
        site = make_site(tmp_path, pooled)
        with site.gunicorn("--preload", "--threads", 16, "--keep-alive", 0, workers=2) as server:
            assert at_once(32, server, name, "right", "/login/") == {302: 32}
            assert at_once(50, server, name, "wrong") == {400: 4, 423: 46}
    assert len(checked(site, "wrong")) == 5


def test_a_transactions_old_snapshot_loses_no_failure(postgres, tmp_path):
    site = make_site(tmp_path, postgres.create() | {"OPTIONS": {"isolation_level": 3}})  # REPEATABLE READ.
    story = """
        from concurrent.futures import ThreadPoolExecutor
        from django.contrib.auth import authenticate
        from django.db import transaction

        with transaction.atomic(), ThreadPoolExecutor(1) as pool:
            User.objects.count()
            list(pool.map(lambda _: authenticate(username="user0", password="wrong"), range(5)))
            print(authenticate(username="user0", password="right"))
    """
    assert site.set_up(f"exec({SET_UP + dedent(story)!r}, {{}})") == "None"
    assert not checked(site, "right")


@pytest.mark.parametrize("store", ["redis_server", "memcached"])
def test_two_machines_that_share_a_store_and_then_lose_it(request, postgres, tmp_path, name, store):
    shared, database = request.getfixturevalue(store), postgres.create() | {"ATOMIC_REQUESTS": True}
    settings = {"CACHES": {"default": shared.cache}, "RATELIMITS": {"TIMEOUT": 5}}
    sites = [make_site(tmp_path / machine, database, **settings) for machine in "ab"]
    sites[0].set_up(SET_UP)
    with sites[0].gunicorn(*WORKERS, workers=2) as a, sites[1].gunicorn(*WORKERS, workers=2) as b:
        with ThreadPoolExecutor(50) as pool:
            assert Counter(pool.map(lambda server: sign_in(server, name, "wrong"), [a, b] * 25)) == {400: 4, 423: 46}
        assert sum(len(checked(site, "wrong")) for site in sites) == 5
        shared.stop()
        assert sign_in(b, name, "right") == 423
        sites[0].manage("ratelimits", "unlock", name)
        assert sign_in(b, name, "right") == 200
        assert [sign_in(server, name, "wrong") for server in (a, b, a, b, a, b)] == [400] * 4 + [423] * 2


def test_the_log_and_recent_failures_add_up_over_workers(server, name):
    assert at_once(20, server, name, "right", "/basic/") == {200: 20}
    assert at_once(30, server, name, "wrong", "/basic/") == {401: 4, 423: 26}
    expected = {"succeeded": 20, "failed": 5, "locked": 1, "refused": 25}
    wait_until(lambda: server.get(f"/log/{name}/").json()["log"] == expected)
    assert {server.get(f"/log/{name}/").json()["recent"] for _ in range(12)} == {5}
