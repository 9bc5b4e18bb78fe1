"""An operator's day on the site. It runs in the site's own process, with the real store and background threads."""

import re
import shutil
from base64 import b64encode
from datetime import datetime, timedelta
from html import unescape
from pathlib import Path
from unittest import TestCase
from urllib.parse import urljoin

from django.apps import apps
from django.contrib.auth.models import Group
from django.test import Client
from django.utils import timezone

from ratelimits import RateLimited, charge
from ratelimits.models import Override
from tests.servers import wait_until
from tests.support.clients import save_anyway
from tests.support.commands import command
from tests.support.unusual_site.models import Member

POLICIES = """
[tiers.pro]
groups = ["paying"]
[policies.api]
routes = ["/api/**"]
who = "signed_in"
limits = ["2/hour"]
tiers = { pro = ["5/hour"] }
[policies.reset]
limits = ["1/hour"]
[lockout]
max_failed_attempts = 3
"""
QUERIES = {
    "usage": {"q": "user:ann@example.com"},
    "explain": {"path": "/api/data", "caller": "user:bob@example.com"},
}


def get(name, password="right"):
    credentials = b64encode(f"{name}@example.com:{password}".encode()).decode()
    return Client().get("/api/data", headers={"Authorization": f"Basic {credentials}"})


def in_seconds(seconds):
    return (timezone.now() + timedelta(seconds=seconds)).isoformat(" ", "seconds")


def catch_up():
    """The replica is read-only, and has only what the primary had at the last of these calls."""
    shutil.copy("db.sqlite3", "replica.sqlite3")


def main():
    for name in ("ann", "bob", "cy", "root"):
        member = Member(email=f"{name}@example.com", is_staff=name == "root", is_superuser=name == "root")
        member.set_password("right")
        member.save()
    Member.objects.using("default").get(email="bob@example.com").groups.add(Group.objects.create(name="paying"))
    catch_up()

    for text in (command("init"), POLICIES):
        Path("limits.toml").write_text(text)
        command("import", "limits.toml")
    limits()
    catch_up()  # Django validates a foreign key, such as an override's tier, on the replica.
    overrides()
    lockout()
    secret_keys()
    wait_until(lambda: "api" in command("activity"))
    assert "[policies.api]" in command("export")
    for arguments in (["explain", "GET", "/api/data", "user:bob@example.com"], ["activity"], ["docs"]):
        assert "api" in command(*arguments), arguments
    for name in ("status", "check", "prune"):
        command(name)
    if apps.is_installed("django.contrib.admin"):
        admin()


def limits():
    assert [get("ann").status_code for _ in range(3)] == [200, 200, 429]
    assert get("bob")["X-RateLimit-Limit"] == "5"
    assert "api" in command("usage", "user:ann@example.com")
    command("reset", "user:ann@example.com")
    assert get("ann").status_code == 200


def secret_keys():
    """A key that code gives is not taken for a user's UUID, and so is not logged."""
    charge("reset", key="secret_token")
    with TestCase().assertLogs("ratelimits.refusals") as log, TestCase().assertRaises(RateLimited):
        charge("reset", key="secret_token")
    assert "secret_token" not in repr([log.output, [vars(record) for record in log.records]])


def overrides():
    command("override", "user:ann@example.com", "--tier", "pro")
    assert get("ann")["X-RateLimit-Limit"] == "5"
    command("override", "user:ann@example.com", "--remove")
    assert get("ann")["X-RateLimit-Limit"] == "2"

    command("override", "user:cy@example.com", "--block", "--until", in_seconds(600))
    blocked = get("cy")
    assert blocked.status_code == 403
    assert 500 < int(blocked["Retry-After"]) <= 600, blocked["Retry-After"]
    Override.objects.update(expires_at=datetime.now() + timedelta(seconds=1))
    wait_until(lambda: get("cy").status_code == 200)


def lockout():
    assert [get("bob", "wrong").status_code for _ in range(3)] == [401, 401, 423]
    locked = get("bob")
    assert locked.status_code == 423
    assert 800 < int(locked["Retry-After"]) <= 900, locked["Retry-After"]
    command("unlock", "bob@example.com")
    assert get("bob").status_code == 200
    assert [get("cy", "wrong").status_code for _ in range(3)] == [401, 401, 423]


def admin():
    client = Client()
    assert client.post("/ops/login/", {"username": "root@example.com", "password": "right"}).status_code == 302
    day, time = in_seconds(600).split()
    form = {"subject": "user:ann@example.com", "action": "block", "expires_at_0": day, "expires_at_1": time}
    assert client.post("/ops/ratelimits/override/add/", form).status_code == 302
    assert 500 < int(get("ann")["Retry-After"]) <= 600

    def press(button, **form):
        page = save_anyway(client, f"/ops/ratelimits/policy/{button}/", form)
        assert page.redirect_chain[0][0].startswith("/ops/")
        assert "Done." in page.content.decode(), button

    press("remove_override", override=Override.objects.using("default").latest("pk").pk)
    press("reset", q="user:ann@example.com")
    assert get("ann").status_code == 200
    press("set_override", subject="user:ann@example.com", action="rate", rate="7/hour", until=in_seconds(600))
    assert get("ann")["X-RateLimit-Limit"] == "7"
    assert [get("bob", "wrong").status_code for _ in range(3)][-1] == 423
    press("unlock", user=Member.objects.get(email="bob@example.com").pk)
    assert get("bob").status_code == 200

    pages, waiting = {}, ["/ops/"]
    while waiting:
        if (url := waiting.pop()) not in pages:
            response = client.get(url, QUERIES.get(url.split("/")[-2]), follow=True)
            assert response.status_code == 200, url
            pages[url] = text = response.content.decode()
            links = [urljoin(url, unescape(link)) for link in re.findall(r'<a [^>]*href="([^"?#]*)', text)]
            waiting += [link for link in links if link.startswith("/ops/ratelimits/")]
    assert "ann@example.com" in pages["/ops/ratelimits/override/"]
    assert "cy@example.com" in pages["/ops/ratelimits/signincounter/"]
    assert "ann@example.com" in pages["/ops/ratelimits/activity/"]
    by_name = {url.split("/")[-2]: text for url, text in pages.items()}
    assert all('role="alert"' not in by_name[name] for name in (*QUERIES, "status"))
    print(*pages, sep="\n")
