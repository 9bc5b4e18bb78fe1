"""From an empty environment to a protected site, by the README alone."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from urllib.parse import urlencode
from zipfile import ZipFile

import pytest
import urllib3

from tests.servers import Server, free_port, program
from tests.sites import ROOT
from tests.support.manual import block, blocks

pytestmark = pytest.mark.live


def run(*command, **options):
    done = subprocess.run([str(part) for part in command], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "build", "--wheel", "--outdir", folder, ROOT)
    return next(folder.glob("*.whl"))


def git_url(folder):
    """Of a repository of its own, so that this tests the working tree, and needs no `.git` here."""
    shutil.copytree(ROOT / "ratelimits", folder / "ratelimits")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    git = [program("git"), "-c", "user.name=tests", "-c", "user.email=tests@example.com", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Test"]):
        run(*git, *arguments, cwd=folder)
    return f"git+{folder.as_uri()}"


def sign_in(http, password):
    page = http.request("GET", "/admin/login/")
    token = re.search(r"csrftoken=(\w+)", page.headers["Set-Cookie"])[1]
    form = urlencode({"username": "ann", "password": password, "csrfmiddlewaretoken": token})
    headers = {"Cookie": f"csrftoken={token}", "Content-Type": "application/x-www-form-urlencoded"}
    return http.request("POST", "/admin/login/", body=form, headers=headers, redirect=False)


def test_a_git_url_gives_what_the_wheel_has(tmp_path, wheel):
    def contents(path):
        with ZipFile(path) as archive:
            return {name: archive.read(name) for name in archive.namelist()}

    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, git_url(tmp_path / "from"))
    assert contents(tmp_path / wheel.name) == contents(wheel)


def test_a_new_site_gets_a_429_a_styled_admin_and_a_lockout(tmp_path, wheel):
    env = {name: value for name, value in os.environ.items() if not name.startswith(("DJANGO_", "PYTHON", "PYTEST_"))}
    python, site = tmp_path / "venv/bin/python", tmp_path / "site"
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", wheel, env=env)
    site.mkdir()
    inside = {"cwd": site, "env": env | {"TMPDIR": str(tmp_path), "DJANGO_SUPERUSER_PASSWORD": "right"}}
    run(python, "-m", "django", "startproject", "mysite", ".", **inside)

    with (site / "mysite/settings.py").open("a") as settings:
        settings.write(block("README.md", "python", "INSTALLED_APPS"))
    (site / "limits.toml").write_text(blocks("README.md", "toml")[0])
    *steps, serve = [shlex.split(line)[1:] for line in block("README.md", "sh", "runserver").splitlines()]
    for step in (*steps, ["manage.py", "createsuperuser", "--noinput", "--username=ann", "--email=a@example.com"]):
        run(python, *step, **inside)

    port = free_port()
    with Server([python, *serve, f"127.0.0.1:{port}", "--noreload"], port, tmp_path, **inside):
        http = urllib3.HTTPConnectionPool("127.0.0.1", port, timeout=60, retries=False)
        assert [http.request("GET", "/").status for _ in range(6)] == [200] * 5 + [429]

        cookie = re.search(r"sessionid=\w+", sign_in(http, "right").headers["Set-Cookie"])[0]
        page = http.request("GET", "/admin/ratelimits/policy/", headers={"Cookie": cookie}).data.decode()
        assets = re.findall(r'(?:href|src)="(/static/[^"]+)"', page)
        assert "5/min" in page or "5 per minute" in page
        assert any("ratelimits" in asset for asset in assets)
        assert {http.request("GET", asset).status for asset in assets} == {200}

        assert [sign_in(http, word).status for word in ["wrong"] * 5 + ["right"]] == [200] * 4 + [423] * 2
