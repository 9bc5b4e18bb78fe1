"""A Django site in processes of its own: there the real store, background threads and web server are in play."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from textwrap import dedent

import urllib3

from tests.servers import Server, free_port, wait_until
from tests.support.forkserver import Fork

ROOT = Path(__file__).parent.parent
MIGRATE = "from django.core.management import call_command\ncall_command('migrate', verbosity=0, skip_checks=False)"


@cache
def migrated_sqlite():
    """The bytes of a database with the usual apps' tables. Each site's own ``migrate`` gives it a salt of its own."""
    with tempfile.TemporaryDirectory() as folder:
        Site(Path(folder)).python(f"{MIGRATE}\nRevision.objects.all().delete()")
        return Path(folder, "db.sqlite3").read_bytes()


class Site:
    """``settings`` are laid over the module ``base``. The database and the local store live in ``folder``.

    In tests its processes are forks of one that has imported Django. Set ``forks`` to false where the interpreter's
    start matters, as with ``PYTHONIOENCODING`` or with what must come before any import.
    """

    forks = False  # The benchmarks measure processes that started as they would on a server.

    def __init__(self, folder, base="tests.settings", **settings):
        self.folder = folder
        folder.mkdir(exist_ok=True)
        self.settings = {"base": base, **settings}
        database = {"ENGINE": "django.db.backends.sqlite3", "NAME": str(folder / "db.sqlite3")}
        self.database = settings.setdefault("DATABASES", {"default": database})["default"]
        limits = {"LOCAL_PATH": str(folder / "counts.sqlite3"), **settings.pop("RATELIMITS", {})}
        lines = [f"from {base} import *", *(f"{name} = {value!r}" for name, value in settings.items())]
        lines.append(f"RATELIMITS = globals().get('RATELIMITS', {{}}) | {limits!r}")
        lines.append("import atexit, gc; atexit.register(gc.freeze)")  # The last collection is a fifth of a command.
        (folder / "site_settings.py").write_text("\n".join(lines))
        shutil.rmtree(folder / "__pycache__", ignore_errors=True)  # Python misses a rewrite within the same second.
        paths = os.pathsep.join([str(folder), str(ROOT)])
        self.env = os.environ | {"DJANGO_SETTINGS_MODULE": "site_settings", "PYTHONPATH": paths}

    def spawn(self, command, **outputs):
        """Start ``python -m`` in a process group of its own."""
        options = {"env": self.env, "cwd": self.folder, **outputs}
        if self.forks and "gevent" not in command:  # gevent must patch the standard library before others import it.
            return Fork(command, **options)
        return subprocess.Popen([sys.executable, "-m", *command], start_new_session=True, **options)

    def manage(self, *arguments, check=True):
        command = ["django", *map(str, arguments)]
        with tempfile.NamedTemporaryFile() as stdout, tempfile.NamedTemporaryFile() as stderr:
            process = self.spawn(command, stdout=stdout, stderr=stderr)
            try:
                wait_until(lambda: process.poll() is not None, 300)
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)
            outputs = Path(stdout.name).read_text(), Path(stderr.name).read_text()
        done = subprocess.CompletedProcess(command, process.returncode, *outputs)
        assert not check or done.returncode == 0, done.stdout + done.stderr
        return done

    def python(self, code):
        """Run code in the site, with ``make_policy`` at hand, and return what it prints."""
        code = f"from tests.helpers import make_policy\n{dedent(code)}"
        return self.manage("shell", "-v0", "-c", code).stdout.strip()

    def migrate(self):
        self.manage("migrate")
        return self

    def set_up(self, code):
        """``migrate()`` and then ``python()``, in one process. A usual SQLite database starts with its tables."""
        has_usual_apps = self.settings["base"] == "tests.settings" and "INSTALLED_APPS" not in self.settings
        path = self.folder / self.database["NAME"]
        if has_usual_apps and "sqlite" in self.database["ENGINE"] and not path.exists():
            path.write_bytes(migrated_sqlite())
        return self.python(f"{MIGRATE}\n{dedent(code)}")

    def gunicorn(self, *options, workers=4):
        port = free_port()
        # gunicorn closes a connection that has been idle for 2 seconds, even as the client sends a request on it.
        command = ["gunicorn", "-b", f"127.0.0.1:{port}", "-w", workers, "--keep-alive", 0, *options]
        return WebServer([*command, "django.core.wsgi:get_wsgi_application()"], port, self)

    def uvicorn(self, *options):
        port = free_port()
        command = ["uvicorn", "--port", port, "--lifespan", "off", "--no-access-log"]
        command += ["--timeout-keep-alive", 600, *options]  # It too would close idle connections, after 5 seconds.
        return WebServer([*command, "--factory", "django.core.asgi:get_asgi_application"], port, self)


class WebServer(Server):
    def __init__(self, command, port, site):
        super().__init__(command, port, site.folder)
        self.spawn = site.spawn
        self.url = f"http://127.0.0.1:{port}"
        self.http = urllib3.PoolManager(maxsize=64, retries=False, timeout=60)

    def request(self, method, path, **options):
        return self.http.request(method, self.url + path, **options)

    def get(self, path, **options):
        return self.request("GET", path, **options)

    def flood(self, path, requests, clients=32, method="GET", **options):
        """How many of each status came back."""
        return self.flood_each([path] * requests, clients, method, **options)

    def flood_each(self, paths, clients=32, method="GET", **options):
        with ThreadPoolExecutor(clients) as pool:
            return Counter(pool.map(lambda path: self.request(method, path, **options).status, paths))

    @contextmanager
    def load(self, path, clients=4):
        """Send requests while the block runs, for a minute or so at most. Yields a list of (status, seconds)."""
        results, done = [], threading.Event()

        def client():
            for _ in range(6000):
                started = time.monotonic()
                results.append((self.get(path).status, time.monotonic() - started))
                if done.wait(0.01):
                    return

        with ThreadPoolExecutor(clients) as pool:
            running = [pool.submit(client) for _ in range(clients)]
            try:
                yield results
            finally:
                done.set()
            for each in running:
                each.result()
