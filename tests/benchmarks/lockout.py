"""Queries and added time per sign-in, beside django-axes, with few users and with a million.

Each call is ``authenticate()`` with a cheap hasher, and ``login()``'s signal after a success, which is where
django-axes does that work. Both lock at 5 by user name and clear on success.
"""

import os
import subprocess
import sys
import tempfile
import time

import django
from django.conf import settings
from django.core.management import call_command

from tests import settings as base
from tests.benchmarks.harness import ROUNDS, Contender, print_table, race
from tests.databases import Postgres

USERS = int(os.environ.get("BENCH_USERS", "1000000"))
MODEL = "django.contrib.auth.backends.ModelBackend"
BACKENDS = {
    "plain": [MODEL],
    "ours": ["ratelimits.lockout.LockoutBackend", MODEL],
    "axes": ["axes.backends.AxesStandaloneBackend", MODEL],
}
CASES = {
    "failed": ("user1", "wrong"),
    "successful": ("user2", "right"),
    "locked": ("user3", "right"),
    "failed, unknown name": ("ghost", "wrong"),
}


def main():
    for database in ("sqlite", "postgres-file", "postgres"):  # Settings can be configured once in a process.
        subprocess.run([sys.executable, "-m", __spec__.name, database], check=True)


def sign_in(name, password):
    from django.contrib.auth import authenticate, user_logged_in
    from django.contrib.sessions.backends.signed_cookies import SessionStore
    from django.test import RequestFactory

    request = RequestFactory().post("/")
    request.session = SessionStore()

    def call():
        if user := authenticate(request, username=name, password=password):
            user_logged_in.send(type(user), request=request, user=user)

    return call


def use(who):
    settings.AUTHENTICATION_BACKENDS, settings.AXES_ENABLED = BACKENDS[who], who == "axes"


def prepare(who, case):
    """Leave one failure on record, so that the next is neither the first nor the one that locks."""
    from axes.models import AccessAttempt

    from ratelimits.models import SignInCounter

    if case.startswith("failed") and who == "ours":
        SignInCounter.objects.filter(locked_until_ms=0).update(failures=1)
    elif case.startswith("failed") and who == "axes":
        AccessAttempt.objects.filter(username=CASES[case][0]).update(failures_since_start=1)


def contender(who, case, baseline=None):
    def block(times):
        samples = []
        for _ in range(min(times, 10)):
            prepare(who, case)
            call = sign_in(*CASES[case])
            start = time.perf_counter_ns()
            call()
            samples.append(time.perf_counter_ns() - start)
        return samples

    return Contender(who, block, baseline, lambda: use(who))


def queries(who, case):
    from django.db import connection
    from django.test.utils import CaptureQueriesContext

    use(who)
    prepare(who, case)
    with CaptureQueriesContext(connection) as seen:
        sign_in(*CASES[case])()
    return sum(query["sql"].split()[0] in ("SELECT", "INSERT", "UPDATE", "DELETE") for query in seen)


def measure(title):
    rows = []
    for case in CASES:
        plain = contender("plain", case)
        ours, axes = (contender(who, case, plain) for who in ("ours", "axes"))
        race([ours, axes], ROUNDS // 4)
        counts = [queries(who, case) for who in BACKENDS]
        if case == "locked":  # The site's backend does not run, so there is nothing to take off.
            rows.append([case, counts[1], counts[2], ours.median, axes.median, f"{ours.median / axes.median:.2f}"])
        else:
            added = [each - counts[0] for each in counts[1:]]
            rows.append([case, *added, ours.added, axes.added, f"{ours.added / axes.added:.2f}"])
    print_table([title, "Our queries", "axes' queries", "Our µs", "axes' µs", "Ours ÷ axes"], rows)


def add_users(first, last):
    from django.contrib.auth.hashers import make_password
    from django.db import connection

    with connection.cursor() as cursor:
        cursor.execute(
            f"""INSERT INTO auth_user
            (username, email, password, first_name, last_name, is_superuser, is_staff, is_active, date_joined)
            WITH RECURSIVE numbers(n) AS (SELECT {first} UNION ALL SELECT n + 1 FROM numbers WHERE n < {last})
            SELECT 'user' || n, 'user' || n || '@example.com', %s, '', '', FALSE, FALSE, TRUE, CURRENT_TIMESTAMP
            FROM numbers""",
            [make_password("right")],
        )
        cursor.execute("ANALYZE auth_user")


def flood():
    """Invented names, until the table has been full for a while; then the admin's list of them."""
    from django.contrib.auth.models import User
    from django.test import Client

    from ratelimits.lockout.pruning import MOST_UNKNOWN
    from ratelimits.models import SignInCounter

    use("ours")
    SignInCounter.objects.bulk_create(SignInCounter(account=f"name:{n}", failures=1) for n in range(MOST_UNKNOWN))
    for number in range(names := 1000):
        sign_in(f"invented{number}", "wrong")()
    client = Client()
    client.force_login(User.objects.create_superuser("admin"))
    times = []
    for query in ("", "", "?state=unknown", "?q=user3"):
        start = time.perf_counter()
        assert client.get(f"/admin/ratelimits/signincounter/{query}").status_code == 200
        times.append((time.perf_counter() - start) * 1000)
    print_table(
        ["Invented names", "Rows", "List, ms", "Unknown names, ms", "Search, ms"],
        [[f"{MOST_UNKNOWN + names:,}", f"{SignInCounter.objects.count():,}", *times[1:]]],
    )


def run(database, limits):
    values = {key: getattr(base, key) for key in dir(base) if key.isupper()}
    values |= {
        "DATABASES": {"default": database},
        "INSTALLED_APPS": [*base.INSTALLED_APPS, "axes"],
        "RATELIMITS": limits,
        "AXES_FAILURE_LIMIT": 5,
        "AXES_COOLOFF_TIME": 0.25,
        "AXES_LOCKOUT_PARAMETERS": ["username"],
        "AXES_RESET_ON_SUCCESS": True,
        "LOGGING": {
            "version": 1,
            "handlers": {"file": {"class": "logging.FileHandler", "filename": os.devnull}},
            "root": {"handlers": ["file"], "level": "WARNING"},
        },
    }
    settings.configure(**values)
    django.setup()
    call_command("migrate", verbosity=0)
    from django.db import connection

    add_users(1, 100)
    for who in ("ours", "axes"):
        use(who)
        for _ in range(5):
            sign_in(CASES["locked"][0], "wrong")()
    name = connection.display_name + (" with LOCAL_PATH" if limits else "")
    measure(f"{name}, 100 users")
    add_users(101, USERS)
    measure(f"{name}, {USERS:,} users")
    flood()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        if sys.argv[1:] == ["sqlite"]:
            run({"ENGINE": "django.db.backends.sqlite3", "NAME": f"{scratch}/db.sqlite3"}, {})
        elif sys.argv[1:] in (["postgres"], ["postgres-file"]):
            with Postgres() as server:
                run(server.create(), {"LOCAL_PATH": f"{scratch}/counts"} if "file" in sys.argv[1] else {})
        else:
            main()
