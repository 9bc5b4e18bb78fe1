"""Streams, hang-ups, killed workers and parallel requests, on gunicorn and uvicorn with Redis."""

import os
import signal
import socket
import subprocess
import time
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pytest
import urllib3

from tests.servers import program, wait_until
from tests.sites import Site
from tests.support import live_site

pytestmark = pytest.mark.live
LARGE = 32 * 2**20  # More than the sockets' buffers hold.
SET_UP = """
from django.contrib.auth.models import Group, User
from rest_framework.authtoken.models import Token
from ratelimits.models import Tier

per = "header:x-caller"
make_policy("five", "5/min", per=per)
make_policy("slot", "1 at once", routes="/slot/**", per=per)
for counts in ("successes", "failures", "bad_credentials"):
    make_policy(counts, "5/hour", routes=f"/{counts}/**", per=per, counts=counts)
make_policy("retry", "1/2s", routes="/retry/**", per=per)
make_policy("slow", "5/min", routes="/slow/**", per="slow")
make_policy("early", "1000/min", "9000/hour", routes=["/early/**", "/both/**"], per="ip")
make_policy("late", "100/min", routes="/both/**", tiers={"pro": ["200/min"]})
Tier.objects.update(groups=["paying"])
alice = User.objects.create_user("alice", password="right")
alice.groups.add(Group.objects.create(name="paying"))
Token.objects.create(user=alice, key="alice")
"""
ALICE = {"Authorization": "Token alice"}


@pytest.fixture(scope="module")
def make_site(tmp_path_factory, module_redis):
    """Makes sites that share one database and one Redis."""
    database = {"ENGINE": "django.db.backends.sqlite3", "NAME": str(tmp_path_factory.mktemp("db") / "db.sqlite3")}

    def make(**settings):
        return Site(
            tmp_path_factory.mktemp("site"),
            ROOT_URLCONF=live_site.__name__,
            DATABASES={"default": database},
            CACHES={"default": module_redis.cache},
            RATELIMITS={"TIMEOUT": 30, "KEYS": {"slow": f"{live_site.__name__}.slow_key"}},
            **settings,
        )

    make().set_up(SET_UP)
    return make


@contextmanager
def serving(site, kind, workers=2):
    with open(site.folder / "large", "wb") as large:
        large.truncate(LARGE)
    with (
        site.uvicorn()
        if kind == "uvicorn"
        else site.gunicorn("--preload", "--threads", 24, "--keep-alive", 0, workers=workers) as server
    ):
        server.folder = site.folder
        yield server
        assert "SynchronousOnlyOperation" not in server.log()


@pytest.fixture(scope="module")
def uvicorn(make_site):
    with serving(make_site(), "uvicorn") as server:
        yield server


@pytest.fixture(scope="module")
def gunicorn(make_site):
    with serving(make_site(), "gunicorn") as server:
        yield server


@pytest.fixture(params=["gunicorn", "uvicorn"])
def server(request):
    return request.getfixturevalue(request.param)


class Caller:
    """One caller with budgets of its own, whose views wait until it lets them go."""

    def __init__(self, server):
        self.server, self.name = server, uuid.uuid4().hex

    def get(self, path, **options):
        return self.server.get(path, headers={"X-Caller": self.name}, **options)

    def arrivals(self):
        noted = self.server.folder / f"{self.name}.arrivals"
        return [int(pid) for pid in noted.read_text().split()] if noted.exists() else []

    def let_go(self):
        (self.server.folder / f"{self.name}.open").touch()

    def connect(self, path):
        """Send a request and read nothing. Returns the socket once the view has begun."""
        connection = socket.create_connection(("127.0.0.1", self.server.port), 60)
        head = f"GET {path} HTTP/1.1\r\nHost: site\r\nConnection: close\r\nX-Caller: {self.name}\r\n\r\n"
        connection.sendall(head.encode())
        wait_until(self.arrivals)
        return connection

    def has_slot(self):
        return self.get("/slot/plain").status == 200


def read_all(connection):
    size = 0
    with suppress(ConnectionError):
        while chunk := connection.recv(2**20):
            size += len(chunk)
    return size


@pytest.mark.parametrize("view", ["wait", "wait_async", "stream", "stream?sync", "file", "large"])
def test_a_slot_is_held_until_the_last_byte_is_sent(server, view):
    caller = Caller(server)
    with caller.connect(f"/slot/{view}") as connection:
        if view in ("stream", "file", "large"):
            assert connection.recv(12) == b"HTTP/1.1 200"
        refused = caller.get("/slot/plain")
        assert (refused.status, refused.headers["Retry-After"]) == (429, "1")
        caller.let_go()
        assert read_all(connection) > (LARGE if view in ("file", "large") else 0)
    wait_until(caller.has_slot)


@pytest.mark.parametrize("view", ["stream", "file", "large"])
def test_a_slot_comes_back_when_the_client_hangs_up(server, view):
    caller = Caller(server)
    with caller.connect(f"/slot/{view}") as connection:
        connection.recv(1)
        assert not caller.has_slot()
    wait_until(caller.has_slot)


@pytest.mark.parametrize("view", ["wait?raise", "wait_async?raise", "stream?raise", "stream?sync&raise"])
def test_a_slot_comes_back_when_the_view_or_its_stream_raises(server, view):
    caller = Caller(server)
    with caller.connect(f"/slot/{view}") as connection:
        caller.let_go()
        read_all(connection)
    wait_until(caller.has_slot)


def test_a_client_that_waits_for_each_answer_always_finds_its_slot_free(server):
    caller = Caller(server)
    assert all(caller.has_slot() for _ in range(30))


@pytest.mark.quick
def test_a_slot_comes_back_when_an_asgi_client_leaves_an_async_view(uvicorn):
    caller = Caller(uvicorn)
    caller.connect("/slot/wait_async").close()
    wait_until(caller.has_slot)


def test_a_sync_view_that_runs_on_after_its_client_has_left_keeps_its_slot(server):
    caller = Caller(server)
    caller.connect("/slot/wait").close()
    assert not any(caller.has_slot() for _ in range(10))
    caller.let_go()
    wait_until(caller.has_slot)


def test_an_outcome_that_is_never_known_keeps_its_charge(uvicorn):
    caller = Caller(uvicorn)
    caller.connect("/failures/wait_async").close()
    for _ in range(4):
        caller.get("/failures/plain?status=400")
    wait_until(lambda: int(caller.get("/failures/plain").headers["Retry-After"]) > 3000)


def test_a_lease_is_renewed_while_its_stream_is_open_and_ends_when_its_worker_is_killed(make_site):
    site = make_site(base="tests.support.short_leases")
    with serving(site, "gunicorn", workers=1) as gunicorn, serving(site, "uvicorn") as uvicorn:
        callers = [Caller(gunicorn), Caller(uvicorn)]
        with callers[0].connect("/slot/stream") as first, callers[1].connect("/slot/stream") as second:
            time.sleep(6)  # Longer than a lease.
            assert not any(caller.has_slot() for caller in callers)
            for caller, connection in zip(callers, (first, second), strict=True):
                os.kill(caller.arrivals()[0], signal.SIGKILL)
                read_all(connection)
                caller.server = gunicorn  # It starts a new worker.
            for caller in callers:
                wait_until(caller.has_slot)


def test_every_key_expires(module_redis, server):
    caller = Caller(server)
    with caller.connect("/slot/stream"):
        caller.get("/successes/plain")
        expiries = [module_redis.client.pttl(key) for key in module_redis.client.scan_iter()]
    assert expiries
    assert -1 not in expiries


@pytest.mark.quick
def test_parallel_requests_to_an_async_view(server):
    assert server.flood("/async", 20, 20, headers={"X-Caller": uuid.uuid4().hex}) == {200: 5, 429: 15}


@pytest.mark.parametrize(
    ("path", "status", "counted"),
    [
        ("/successes/wait", 200, True),
        ("/successes/wait_async?status=400", 400, False),
        ("/failures/wait_async?status=400", 400, True),
        ("/failures/wait", 200, False),
        ("/bad_credentials/wait?password=wrong", 200, True),
        ("/bad_credentials/wait?password=right", 200, False),
    ],
)
def test_parallel_requests_cannot_overshoot_a_count_by_outcome(server, path, status, counted):
    caller = Caller(server)
    with ThreadPoolExecutor(20) as pool:
        sent = [pool.submit(caller.get, path) for _ in range(20)]
        try:
            wait_until(lambda: sum(each.done() for each in sent) + len(caller.arrivals()) == 20)
        finally:
            caller.let_go()
    answers = Counter((each.result().status, each.result().headers.get("Retry-After")) for each in sent)
    assert answers == {(status, None): 5, (429, "1"): 15}
    after = caller.get(path)
    assert (after.status, int(after.headers.get("Retry-After", 0)) > 3000) == (429 if counted else status, counted)


@pytest.mark.quick
def test_the_event_loop_serves_others_while_the_store_is_slow(uvicorn, module_redis):
    caller = Caller(uvicorn)
    with ThreadPoolExecutor(3) as pool:
        module_redis.freeze()
        try:
            waiting = [pool.submit(caller.get, path) for path in ("/async", "/slot/plain_async", "/both/plain_async")]
            assert [caller.get("/free/plain_async", timeout=20).status for _ in range(30)] == [200] * 30
            assert not any(each.done() for each in waiting)
        finally:
            module_redis.thaw()
    assert [each.result().status for each in waiting] == [200] * 3


def test_the_event_loop_serves_others_while_a_key_function_is_slow(uvicorn):
    caller = Caller(uvicorn)
    with caller.connect("/slow/plain_async") as connection:
        try:
            assert caller.get("/free/plain_async", timeout=20).status == 200
        finally:
            caller.let_go()
        assert connection.recv(12) == b"HTTP/1.1 200"


def test_urllib3_succeeds_on_its_first_retry(server):
    caller = Caller(server)
    retry = urllib3.Retry(total=1)

    def retried():
        response = caller.get("/retry/plain", retries=retry)
        assert response.status == 200
        return [each.status for each in response.retries.history]

    assert wait_until(retried) == [429]


def test_curl_succeeds_on_its_first_retry(gunicorn):
    command = [program("curl"), "-q", "--noproxy", "*", "--fail", "--retry", "1", "-H", f"X-Caller: {uuid.uuid4()}"]

    def retried():
        done = subprocess.run([*command, f"{gunicorn.url}/retry/plain"], capture_output=True, text=True, check=True)
        assert done.stdout == "ok"
        return "429" in done.stderr

    wait_until(retried)


@pytest.mark.parametrize(
    ("path", "headers", "calls"),
    [("/free/api", ALICE, 0), ("/early/api", ALICE, 1), ("/both/api", ALICE, 2), ("/both/plain", {}, 1)],
)
def test_each_check_takes_one_store_call(server, module_redis, path, headers, calls):
    server.get(path, headers=headers)  # Loads the script.
    with module_redis.commands() as sent:
        for _ in range(5):
            assert server.get(path, headers=headers).status == 200
    made = len([command for command in sent if "{ip:" in command or "{user:" in command])
    assert made == 5 * calls


@pytest.mark.parametrize("kind", ["uvicorn", "gevent"])
def test_a_burst_of_guesses_after_one_request_gets_no_more_checks_than_the_address_has(tmp_path, redis_server, kind):
    site = Site(
        tmp_path / "site",
        ROOT_URLCONF=live_site.__name__,
        CACHES={"default": redis_server.cache},
        RATELIMITS={"TIMEOUT": 30},
        AUTHENTICATION_BACKENDS=[f"{live_site.__name__}.SlowBackend"],
    )
    site.set_up("""
        from django.contrib.auth.models import User
        User.objects.create_user("alice", password="right")
        make_policy("address", "40/hour", routes="/**", per="ip")
        make_policy("user", "1000/hour", routes="/**", per="user")
    """)
    right, wrong = (urllib3.make_headers(basic_auth=f"alice:{each}") for each in ("right", "wrong"))
    with site.uvicorn() if kind == "uvicorn" else site.gunicorn("-k", "gevent", workers=1) as server:
        assert server.get("/free/api", headers=right).status == 200
        assert server.flood("/free/api", 100, clients=64, headers=wrong) == {401: 39, 429: 61}
        refusals = [server.get("/free/api", headers=each) for each in (right, wrong)]
    assert len((site.folder / "checked").read_text()) == 40
    assert list(refusals[0].headers) == list(refusals[1].headers)


def test_a_request_makes_no_query_of_ours_and_groups_are_read_once_in_a_while(make_site, settings):
    site = make_site(MIDDLEWARE=[f"{live_site.__name__}.count_queries", *settings.MIDDLEWARE])
    with serving(site, "gunicorn", workers=1) as server:
        assert server.get("/both/plain").headers["X-Queries"] == ""
        started = time.monotonic()
        responses = [server.get("/both/api", headers=ALICE) for _ in range(30)]
        most_reads = 1 + (time.monotonic() - started) // 10
    assert {response.headers["X-RateLimit-Limit"] for response in responses} == {"200"}
    queries = [query for response in responses for query in response.headers["X-Queries"].split(";")]
    ours = [query for query in queries if "authtoken_token" not in query]
    assert 1 <= len(ours) <= most_reads
    assert all("auth_group" in query for query in ours)
