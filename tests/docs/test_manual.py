"""The manual's examples for Python, allowlists and uninstalling do what their pages say."""

import re
import shlex
from pathlib import Path

import pytest
from django.core.management import CommandError, call_command
from freezegun import freeze_time

from ratelimits.models import Policy
from ratelimits.testing import override_policy
from tests import settings as test_settings
from tests.sites import Site

DOCS = Path(__file__).parents[2] / "docs"


def example(page, holding):
    blocks = re.findall(r"^```\w+\n(.*?)^```", (DOCS / page).read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)
    [found] = [block for block in blocks if holding in block]
    return found


def commands(page, holding):
    """The arguments of each ``manage.py`` line in an example."""
    return [shlex.split(line)[2:] for line in example(page, holding).splitlines() if "manage.py" in line]


@pytest.mark.parametrize("term", ["token bucket", "concurrency", "allowlist", "celery", "uninstall"])
def test_a_term_that_people_search_for_has_a_heading(term):
    text = "\n".join(page.read_text(encoding="utf-8") for page in DOCS.glob("*.md"))
    assert re.search(rf"^#+ {term}", text, re.MULTILINE | re.IGNORECASE)


@pytest.mark.parametrize("page", ["../README.md", "settings.md", "tutorial.md"])
@pytest.mark.parametrize("kind", [list, tuple])
def test_the_settings_to_add_suit_lists_and_tuples(page, kind):
    names = {"INSTALLED_APPS": kind(["app"]), "MIDDLEWARE": kind(["first"])}
    exec(example(page, "INSTALLED_APPS"), names)
    assert names["INSTALLED_APPS"] == ["app", "ratelimits"]
    assert names["MIDDLEWARE"] == ["first", "ratelimits.middleware.RateLimitMiddleware"]


def test_a_token_bucket_made_with_the_models(db, client):
    exec(example("policies.md", "full_clean"), {})
    with freeze_time() as clock:
        assert [client.get("/api/missing").status_code for _ in range(11)] == [404] * 10 + [429]
        clock.tick(1)
        assert [client.get("/api/missing").status_code for _ in range(2)] == [404, 429]


def test_policies_imported_with_call_command(db, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code, file = example("policies.md", "call_command"), tmp_path / "limits.toml"
    file.write_text(example("policies.md", "[policies.global]"))
    exec(code, {})
    exec(code, {})
    file.write_text('[policies.broken]\nlimits = ["5/fortnight"]')
    with pytest.raises(CommandError, match="fortnight"):
        exec(code, {})
    assert [policy.name for policy in Policy.objects.all()] == ["auth", "global"]


def test_the_allowlist_and_the_blocklist(db, client):
    for arguments in commands("tiers.md", "--exempt"):
        call_command(*arguments)

    def two_requests(address):
        return [client.get("/missing", REMOTE_ADDR=address).status_code for _ in range(2)]

    with override_policy("site", "1/min", routes=["/**"]):
        assert two_requests("192.0.2.9") == [404, 404]
        assert two_requests("203.0.113.5") == [403, 403]
        assert two_requests("198.51.100.1") == [404, 429]


SIGN_IN = """
from django.contrib.auth.models import User
from django.test import Client
from tests.helpers import make_policy
User.objects.create_superuser("ann", password="right")
make_policy("site", "100/min", "5 at once", routes=["/**"])
client = Client()
client.post("/admin/login/", {"username": "ann", "password": "right"})
for _ in range(5):
    locked = Client().post("/admin/login/", {"username": "ann", "password": "wrong"})
print(locked.status_code, client.cookies["sessionid"].value)
"""
WHAT_IS_LEFT = """
from django.contrib.auth.models import Permission
from django.db import connection
from django.test import Client
print(
    Client(headers={{"Cookie": "sessionid={session}"}}).get("/admin/").status_code,
    Client().login(username="ann", password="right"),
    [table for table in connection.introspection.table_names() if "ratelimits" in table],
    Permission.objects.filter(content_type__app_label="ratelimits").count(),
)
"""


@pytest.mark.live
def test_uninstalling_leaves_no_table_and_signs_nobody_out(tmp_path):
    backends = ["ratelimits.lockout.LockoutBackend", "django.contrib.auth.backends.ModelBackend"]
    site = Site(tmp_path, AUTHENTICATION_BACKENDS=backends).migrate()
    status, session = site.manage("shell", "-v0", "-c", SIGN_IN).stdout.split()
    assert status == "423"

    def without_ours(names):
        return [name for name in names if not name.startswith("ratelimits")]

    unused = {"MIDDLEWARE": without_ours(test_settings.MIDDLEWARE), "REST_FRAMEWORK": {}}
    site = Site(tmp_path, **unused)
    export, drop_tables = commands("uninstall.md", "zero")
    assert "[policies.site]" in site.manage(*export[: export.index(">")]).stdout
    site.manage(*drop_tables)

    site = Site(tmp_path, **unused, INSTALLED_APPS=without_ours(test_settings.INSTALLED_APPS))
    [remove_content_types] = commands("uninstall.md", "remove_stale_contenttypes")
    site.manage(*remove_content_types, "--noinput")
    assert site.manage("shell", "-v0", "-c", WHAT_IS_LEFT.format(session=session)).stdout.strip() == "200 True [] 0"
