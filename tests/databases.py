"""Real database servers for the tests. ``create()`` gives the settings of a new, empty database."""

import getpass
import itertools
import shutil
import signal
import subprocess
import tempfile
from importlib.util import find_spec
from pathlib import Path

import psycopg

from tests.servers import AS_ROOT, Server, free_port, missing, program


class Database(Server):
    _numbers = itertools.count()

    def __exit__(self, *exc_info):
        self.stop()
        shutil.rmtree(self.folder, ignore_errors=True)

    def create(self):
        name = f"site{next(self._numbers)}"
        self.execute(f"CREATE DATABASE {name}")
        return {"ENGINE": self.engine, "NAME": name, "USER": self.user, "HOST": "127.0.0.1", "PORT": self.port}


class Postgres(Database):
    engine, user = "django.db.backends.postgresql", "tests"

    def __init__(self):
        initdb, port = Path(program("initdb")), free_port()
        self.folder = Path(tempfile.mkdtemp())
        owner = {"user": "nobody", "cwd": "/"} if AS_ROOT else {}  # PostgreSQL refuses to run as root.
        if AS_ROOT:
            shutil.chown(self.folder, "nobody")
        data = self.folder / "data"
        create = [initdb, "-D", data, "-U", self.user, "-A", "trust", "-E", "UTF8", "--no-sync"]
        subprocess.run(create, check=True, capture_output=True, **owner)
        options = ["-D", data, "-h", "127.0.0.1", "-p", port, "-k", self.folder, "-F", "-N", 200]
        super().__init__([initdb.resolve().with_name("postgres"), *options], port, self.folder, **owner)

    def execute(self, sql):
        with psycopg.connect(host="127.0.0.1", port=self.port, user=self.user, dbname="postgres", autocommit=True) as c:
            c.execute(sql)

    def is_ready(self):
        try:
            self.execute("SELECT 1")
        except psycopg.OperationalError:
            return False
        return True

    def stop(self):
        self.process.send_signal(signal.SIGQUIT)  # Each backend has a process group of its own.
        self.process.wait()


class PgBouncer(Database):
    """In transaction mode."""

    def __init__(self, postgres, pool_size):
        port, self.folder = free_port(), Path(tempfile.mkdtemp())
        self.folder.chmod(0o755)
        (self.folder / "users").write_text(f'"{postgres.user}" ""')
        (self.folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={postgres.port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            f"auth_type = trust\nauth_file = {self.folder}/users\n"
            f"pool_mode = transaction\ndefault_pool_size = {pool_size}\nmax_client_conn = 500\n"
        )
        owner = ["-u", "nobody"] if AS_ROOT else []
        super().__init__([program("pgbouncer"), *owner, self.folder / "pgbouncer.ini"], port, self.folder)


class MariaDB(Database):
    engine, user = "django.db.backends.mysql", "root"

    def __init__(self):
        server, port = program("mariadbd"), free_port()
        if not find_spec("MySQLdb"):  # It needs a compiler, so the `test` extra leaves it out.
            missing("mysqlclient", "apt-get install libmariadb-dev && .venv/bin/pip install mysqlclient")
        self.folder = Path(tempfile.mkdtemp())
        common = ["--no-defaults", f"--datadir={self.folder}/data", f"--user={getpass.getuser()}"]
        subprocess.run([program("mariadb-install-db"), *common, "--skip-test-db"], check=True, capture_output=True)
        options = ["--bind-address=127.0.0.1", f"--port={port}", f"--socket={self.folder}/socket"]
        tuning = ["--skip-grant-tables", "--character-set-server=utf8mb4", "--innodb-flush-log-at-trx-commit=0"]
        super().__init__([server, *common, *options, *tuning], port, self.folder)

    def execute(self, sql):
        client = [program("mariadb"), "--no-defaults", "-h", "127.0.0.1", "-P", str(self.port), "-e", sql]
        subprocess.run(client, check=True, capture_output=True)
