"""A site's own suite, in real runs of both runners, before and after it installs us."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests import settings as base
from tests.sites import Site
from tests.support.manual import block

pytestmark = pytest.mark.live
PAGE = "docs/testing.md"
BACKENDS = ["own_urls.NoDatabaseBackend", "django.contrib.auth.backends.ModelBackend"]
DJANGO = ["django", "test", "--pattern", "check_*.py"]
PYTEST = ["pytest", "-o", "python_files=check_*.py", "-q", "--tb=short"]


def site_with_suite(folder, **settings):
    shutil.copytree(Path(__file__).parent / "support/site_suite", folder)
    return Site(folder, ROOT_URLCONF="own_urls", **settings)


def passed(site, command):
    env = {name: value for name, value in site.env.items() if not name.startswith("PYTEST_")}
    done = subprocess.run([sys.executable, "-m", *command], env=env, cwd=site.folder, capture_output=True, text=True)
    output = done.stdout + done.stderr
    assert done.returncode == 0, output
    assert "Traceback" not in output, output
    return int(re.search(r"(?<=Ran )\d+|\d+(?= passed)", output)[0])


def test_the_suite_passes_without_us(tmp_path):
    site = site_with_suite(
        tmp_path / "site",
        INSTALLED_APPS=[app for app in base.INSTALLED_APPS if app != "ratelimits"],
        MIDDLEWARE=base.MIDDLEWARE[:-1],
        REST_FRAMEWORK={},
        AUTHENTICATION_BACKENDS=BACKENDS,
    )
    assert passed(site, PYTEST) == 28


@pytest.mark.parametrize(
    ("command", "tests"),
    [(DJANGO, 25), ([*DJANGO, "--parallel", "2"], 25), ([*PYTEST, "-n", "2"], 31)],
    ids=["Django", "Django in parallel", "pytest with xdist"],
)
def test_it_passes_with_us_and_so_do_the_documented_examples(tmp_path, redis_server, command, tests):
    site = site_with_suite(
        tmp_path / "site",
        CACHES={"default": redis_server.cache},
        AUTHENTICATION_BACKENDS=["ratelimits.lockout.LockoutBackend", *BACKENDS],
    )
    for name, holding in (("check_class", "TestCase"), ("check_fixture", "reset_ratelimits"), ("conftest", "plugins")):
        (site.folder / f"{name}.py").write_text(block(PAGE, "python", holding))
    (site.folder / "limits.toml").write_text(block("README.md", "toml", "policies.site"))
    connections = redis_server.client.info()["total_connections_received"]

    assert passed(site, command) == tests
    assert redis_server.client.info()["total_connections_received"] == connections
    assert not (site.folder / "counts.sqlite3").exists()
