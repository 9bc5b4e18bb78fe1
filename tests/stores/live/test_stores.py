"""Exact counts from several workers, and the failures of memcached and the local file."""

import time

import pytest

from tests.servers import wait_until
from tests.support import ways
from tests.support.outages import (
    LIMIT,
    THREADS,
    WORKERS,
    assert_bounded,
    assert_exact,
    make_site,
    new_path,
    states,
    wait_for_more,
    wait_for_recovery,
)

pytestmark = pytest.mark.live


@pytest.mark.parametrize(
    "store",
    [
        pytest.param("local", marks=pytest.mark.quick),
        pytest.param("django-redis", marks=pytest.mark.quick),
        "RedisCache",
        "memcached",
    ],
)
def test_1000_requests_from_32_clients_on_4_workers_pass_exactly_100(request, tmp_path, store):
    cache = None
    limits = {"TIMEOUT": 20, "LOCAL_PATH": None}
    if store != "local":
        cache = request.getfixturevalue("memcached" if store == "memcached" else "redis_server").cache
        cache |= {"BACKEND": "django.core.cache.backends.redis.RedisCache"} if store == "RedisCache" else {}
    with make_site(tmp_path, cache, limits).gunicorn("--preload", workers=4) as web:
        assert web.flood(new_path("hundred"), 1000, clients=32) == {200: 100, 429: 900}
        assert "has failed" not in web.log()


def test_memcached_stopped_and_frozen(tmp_path, memcached):
    with make_site(tmp_path, memcached.cache).gunicorn(*THREADS, workers=WORKERS) as web:
        for outages, way in enumerate((ways.stopped, ways.frozen), 1):
            failures = outages * WORKERS
            with web.load(new_path()) as results:
                with way(memcached):
                    wait_until(lambda n=failures: web.flood(new_path(), 12) and web.log().count("has failed") >= n)
                    assert_exact(web)
                wait_for_recovery(web)
                wait_for_more(results)
            assert_bounded(results, 3)
            assert_exact(web)
            assert (web.log().count("has failed"), web.log().count("is back")) == (failures, failures), web.log()


def test_a_cache_counts_while_the_process_exits(tmp_path, memcached):
    site = make_site(tmp_path, memcached.cache | {"KEY_FUNCTION": "django.core.cache.backends.base.default_key_func"})
    site.forks = False
    code = "from ratelimits import charge; job = lambda: print(charge('named', key='a').remaining); job()"
    assert site.python(f"{code}; import atexit; atexit.register(job)").split() == ["999999", "999998"]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    return make_site(tmp_path_factory.mktemp("site"))


@pytest.fixture(scope="module")
def web(site):
    with site.gunicorn(*THREADS, workers=WORKERS) as running:
        states(running)
        yield running


def delete(folder):
    for path in folder.glob("counts.sqlite3*"):
        path.unlink(missing_ok=True)


def delete_but_for_its_log(folder):
    (folder / "counts.sqlite3").unlink()


def overwrite(folder):
    for name in ("counts.sqlite3", "counts.sqlite3-wal"):
        with (folder / name).open("r+b") as file:
            file.write(b"junk" * ((folder / name).stat().st_size // 4))


@pytest.mark.parametrize("damage", [delete, delete_but_for_its_log, overwrite])
def test_a_damaged_local_file_is_reported_and_replaced(site, web, damage):
    logged = len(web.log())
    with web.load(new_path()) as results:
        wait_for_more(results)
        damage(site.folder)
        wait_until(lambda: web.flood(new_path(), 12) and "local file" in web.log()[logged:])
        time.sleep(1)  # Each worker looks at the file once a second.
        wait_for_recovery(web)
    assert_bounded(results, 2 + WORKERS)
    assert_exact(web)


def test_with_no_usable_file_each_worker_counts_alone(tmp_path):
    site = make_site(tmp_path, limits={"LOCAL_PATH": str(path := tmp_path / "read-only")})
    path.touch()
    path.chmod(0o400)
    with site.gunicorn(*THREADS, workers=WORKERS) as web:
        statuses = web.flood(new_path(), 100)
        assert set(statuses) == {200, 429}
        assert LIMIT <= statuses[200] <= LIMIT * WORKERS
        assert "is read-only" in web.log()
        path.chmod(0o600)
        wait_for_recovery(web)
        assert_exact(web)
