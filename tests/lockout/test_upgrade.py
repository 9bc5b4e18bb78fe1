"""The counters, locks and cookies that format 1 stored."""

import pytest

from tests.sites import Site
from tests.support.lockout import LOCKOUT, MODEL

pytestmark = pytest.mark.live
GHOST = "name:76f6acd9e18b8dbc4b4a959192e29f02"  # Format 1's counter for the name "ghost", under the tests' SECRET_KEY.
STORY = f"""
    import hashlib, time
    from django.contrib.auth.models import User
    from django.core.management import call_command
    from django.db import connection
    from django.http import HttpResponse
    from django.test import Client

    call_command("migrate", "auth", verbosity=0)
    call_command("migrate", "ratelimits", "0001", verbosity=0)
    ann, ben = (User.objects.create_user(name, password="right") for name in ("ann", "ben"))
    now = int(time.time() * 1000)

    def insert(account, user, failures, until):
        connection.cursor().execute(
            "INSERT INTO ratelimits_signincounter (account, user_pk, failures, locked_until_ms, last_attempt_ms,"
            " last_address, reserved, reserved_until_ms, batch, ticket) VALUES (%s, %s, %s, %s, %s, '', 0, 0, 7, 7)",
            [account, user, failures, until, now],
        )

    insert("user:1", "1", 5, now + 600_000)
    insert("user:2", "2", 4, 0)
    connection.cursor().execute("INSERT INTO ratelimits_lockoutrule VALUES (1, 5, 15, TRUE)")
    cookie = HttpResponse()
    name = "ratelimits_browser_" + hashlib.sha256(b"1").hexdigest()[:8]
    cookie.set_signed_cookie(name, "3", "ratelimits.lockout.browsers 1 " + ann.password)
    call_command("migrate", verbosity=0)
    insert("{GHOST}", "", 5, now + 600_000)  # As a worker of that release still does during a deploy.

    def sign_in(name, password, client=None):
        return (client or Client()).post("/token/", dict(username=name, password=password)).status_code

    (known := Client()).cookies = cookie.cookies
    print(sign_in("ann", "right"), sign_in("ann", "right", known), sign_in("ben", "wrong"), sign_in("ghost", "x"))
"""


@pytest.mark.quick
def test_they_still_count(tmp_path):
    site = Site(tmp_path, AUTHENTICATION_BACKENDS=[LOCKOUT, MODEL], ROOT_URLCONF="tests.support.lockout_site")
    assert site.python(STORY) == "423 200 423 423"
