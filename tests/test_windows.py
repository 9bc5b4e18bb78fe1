"""A site starts, counts and locks without the calls that Windows lacks."""

import pytest

from tests.sites import Site
from tests.support.lockout import LOCKOUT, MODEL

pytestmark = pytest.mark.live
LIKE_WINDOWS = """
import asyncio, os, select, selectors, socket, subprocess, uuid

for module, names in [
    (os, "register_at_fork fork geteuid getuid lchown chown fchmod sched_yield"),
    (select, "poll epoll"),
    (socket, "AF_UNIX MSG_DONTWAIT"),
]:
    for name in names.split():
        delattr(module, name)
socket.socketpair = lambda real=socket.socketpair: real(1)
"""
STORY = """
    from asgiref.sync import async_to_sync
    from django.contrib.auth import authenticate
    from django.contrib.auth.models import User
    from django.core.management import call_command
    from django.test import AsyncClient, Client
    from ratelimits.lockout import lock_status

    make_policy("site", "3/hour", "5 at once", routes=["/**"])
    print(*[get("/basic/").status_code for get in [Client().get, async_to_sync(AsyncClient().get)] * 2])
    user = User.objects.create_user("ann")
    for _ in range(5):
        authenticate(username="ann", password="wrong")
    print(lock_status(user).locked)
    call_command("ratelimits", "status")
"""


@pytest.mark.parametrize("store", ["local file", "Redis"])
def test_without_the_calls_that_windows_lacks(tmp_path, request, store):
    caches = {"CACHES": {"default": request.getfixturevalue("redis_server").cache}} if store == "Redis" else {}
    (tmp_path / "like_windows.py").write_text(f"from tests.settings import *\n{LIKE_WINDOWS}")
    settings = {"AUTHENTICATION_BACKENDS": [LOCKOUT, MODEL], "ROOT_URLCONF": "tests.support.lockout_site"}
    site = Site(tmp_path, "like_windows", RATELIMITS={"LOCAL_PATH": None}, **settings, **caches)
    site.forks = False
    output = site.set_up(STORY)
    assert output.splitlines()[:2] == ["401 401 401 429", "True"]
    assert store in output
    assert "Outage" not in output
