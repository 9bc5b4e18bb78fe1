"""Real servers for the tests, each on a free loopback port."""

import os
import secrets
import shutil
import signal
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from glob import glob

import pytest
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

INSTALL = {
    "msgfmt": "apt-get install gettext",
    "redis-server": "apt-get install redis-server",
    "memcached": "apt-get install memcached",
    "initdb": "apt-get install postgresql",
    "mariadbd": "apt-get install mariadb-server",
    "nginx": "apt-get install nginx-light",
    "chromium": "apt-get install chromium",
    "valkey-server": "micromamba install -c conda-forge valkey-server",
}
AS_ROOT = os.geteuid() == 0
only_redis = False  # True during the tests of `make test`, which must pass on a machine that has no other server.


def program(name):
    """The program's path. Without it the test is skipped or, under CI, fails."""
    is_redis = name == redis_program()
    assert is_redis or not only_redis, f"A test that needs {name} must be marked slow."
    folders = [*sorted(glob("/usr/lib/postgresql/*/bin"), reverse=True), os.environ["PATH"], "/usr/sbin"]
    if found := shutil.which(name, path=os.pathsep.join(folders)):
        return found
    return missing(name, INSTALL.get(name, f"apt-get install {name}"))


def redis_program():
    return os.environ.get("TEST_REDIS_SERVER", "redis-server")


def missing(name, command):
    message = f"{name} is not installed. Install it with: {command}"
    return (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(message)


def free_port():
    """Below the range of outgoing connections, so that none takes the port while its server is stopped."""
    while True:
        with socket.socket() as listener, suppress(OSError):
            listener.bind(("127.0.0.1", port := 12_000 + secrets.randbelow(20_000)))
            return port


def wait_until(condition, seconds=30):
    """Poll until the condition is true, and return its value. The time is a guard against hangs, not a measure."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "Gave up waiting."
        time.sleep(0.02)
    return value


class Server:
    """A process group that listens on a port. Use it in a ``with`` block."""

    def __init__(self, command, port, folder, **popen):
        self.command, self.port, self.popen = [str(part) for part in command], port, popen
        self.log_path = folder / f"server-{port}.log"

    def start(self):
        with self.log_path.open("ab") as log:
            self.process = self.spawn(self.command, stdout=log, stderr=log, **self.popen)
        try:
            wait_until(self._is_up, 60)
        except BaseException:
            self.stop()
            raise
        return self

    def spawn(self, command, **options):
        return subprocess.Popen(command, start_new_session=True, **options)

    def _is_up(self):
        assert self.process.poll() is None, self.log()
        return self.is_ready()

    def is_ready(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def log(self):
        return self.log_path.read_text(errors="replace")

    def send(self, number):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def freeze(self):
        self.send(signal.SIGSTOP)

    def thaw(self):
        self.send(signal.SIGCONT)

    def stop(self):
        self.send(signal.SIGKILL)
        self.process.wait()

    __enter__ = start

    def __exit__(self, *exc_info):
        self.stop()


class Redis(Server):
    """``TEST_REDIS_SERVER=valkey-server`` runs the tests on Valkey."""

    def __init__(self, folder, *options, config=None):
        port = free_port()
        server = program(redis_program())
        command = [server, "--bind", "127.0.0.1", "--port", port, "--dir", folder, *options]
        if config is None:
            command += ["--save", "", "--dbfilename", f"{port}.rdb", "--repl-diskless-sync-delay", 0]
        else:  # Sentinel must have a file to rewrite.
            command.insert(1, folder / f"{port}.conf")
            command[1].write_text(config)
        super().__init__(command, port, folder)
        self.url = f"redis://127.0.0.1:{port}/0"
        self.client = redis.Redis("127.0.0.1", port, retry=Retry(NoBackoff(), 1))
        self.cache = {"BACKEND": "django_redis.cache.RedisCache", "LOCATION": self.url}

    def is_ready(self):
        """It opens its ports one by one, and answers only once all are open."""
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port), 30) as probe:
            probe.sendall(b"PING\r\n")
            return bool(probe.recv(100))
        return False

    @contextmanager
    def commands(self):
        """Yields a list that, after the block, holds the commands that clients sent during it."""
        sent = []
        with self.client.monitor() as monitor:
            yield sent
            self.client.echo("end")
            while (each := monitor.next_command())["command"] != "ECHO end":
                if each["client_type"] != "lua":
                    sent.append(each["command"])


class Memcached(Server):
    def __init__(self, folder):
        port = free_port()
        user = ["-u", "nobody"] if AS_ROOT else []
        super().__init__([program("memcached"), "-l", "127.0.0.1", "-p", port, *user], port, folder)
        self.cache = {
            "BACKEND": "django.core.cache.backends.memcached.PyMemcacheCache",
            "LOCATION": f"127.0.0.1:{port}",
        }
