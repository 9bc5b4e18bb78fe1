"""Counts in a SQLite file of their own, shared by the processes of one machine."""

import os
import sqlite3
import stat
import struct
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import TypeVar

from ratelimits.logs import logger
from ratelimits.stores.base import FORMAT, Change, LockingStore, StoreError, now_ms

T = TypeVar("T")

_BUSY_SECONDS = 2.0
_DAMAGED = ("SQLITE_CORRUPT", "SQLITE_NOTADB")
_TABLE = f"counts_{FORMAT[:-1]}"
# `sweep_at` is the expiry rounded up to a minute, so that most charges leave its index alone.
_SCHEMA = f"""
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = OFF;
    PRAGMA journal_size_limit = 8388608;
    CREATE TABLE IF NOT EXISTS {_TABLE} (key TEXT PRIMARY KEY, sweep_at INTEGER NOT NULL, value BLOB NOT NULL);
    CREATE INDEX IF NOT EXISTS {_TABLE}_sweep_at ON {_TABLE} (sweep_at);
"""
_SELECT = f"SELECT value, sweep_at FROM {_TABLE} WHERE key = ?"
_UPDATE = f"UPDATE {_TABLE} SET value = ? WHERE key = ?"
_REPLACE = f"REPLACE INTO {_TABLE} VALUES (?, ?, ?)"
_DELETE = f"DELETE FROM {_TABLE} WHERE key = ?"
_SWEEP = f"DELETE FROM {_TABLE} WHERE rowid IN (SELECT rowid FROM {_TABLE} WHERE sweep_at < ? LIMIT 4)"
_FIND = f"SELECT key FROM {_TABLE} WHERE instr(key, ?) AND sweep_at > ? LIMIT ?"


def _temp_folder() -> Path:
    return Path(tempfile.gettempdir()) / f"django-ratelimits-{os.geteuid()}"


def default_path(database: str) -> Path:
    """One file for each OS user and database."""
    return _temp_folder() / f"{sha256(database.encode(errors='replace')).hexdigest()[:16]}.sqlite3"


def _prepare(path: Path) -> int:
    """Make sure that the file exists and is ours alone, and return its inode."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    if path.parent == _temp_folder():
        folder = path.parent.lstat()
        if not stat.S_ISDIR(folder.st_mode) or folder.st_uid != os.geteuid():
            raise PermissionError(f"{path.parent} is not a folder of this user's. Remove it, or set LOCAL_PATH.")
        path.parent.chmod(0o700)
    # Only a new file is opened here: closing any descriptor would drop this process's SQLite locks on it.
    with suppress(FileExistsError):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
    found = path.lstat()
    # Root may work on a site's file, to run a command for it.
    if not stat.S_ISREG(found.st_mode) or os.geteuid() not in (found.st_uid, 0):
        raise PermissionError(f"{path} is not a plain file of this user's.")
    if found.st_mode & 0o077:
        path.chmod(found.st_mode & 0o700)
    return found.st_ino


class LocalStore(LockingStore):
    """With no path, the counts are in this process's memory."""

    shared = False

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.description = f"local file {path}" if path else "memory"
        self.reach = "all processes of this machine" if path else "this process"
        self._lock = threading.Lock()
        self._cursor: sqlite3.Cursor | None = None
        self._inode = 0
        self._looked_at = 0.0

    def _connect(self) -> sqlite3.Cursor:
        if self.path:
            self._inode = _prepare(self.path)
        connection = sqlite3.connect(
            self.path or ":memory:", timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False
        )
        # SQLite does not wait when processes race to turn a new file to WAL.
        for tries_left in reversed(range(20)):
            try:
                return connection.executescript(_SCHEMA)
            except sqlite3.OperationalError as error:
                if not tries_left or error.sqlite_errorname != "SQLITE_BUSY":
                    raise
                time.sleep(0.01)
        raise AssertionError

    def _close(self) -> None:
        if self._cursor and self.path:
            self._cursor.connection.close()
            self._cursor = None

    def _is_same_file(self) -> bool:
        try:
            return self.path is None or self.path.stat().st_ino == self._inode
        except FileNotFoundError:
            return False

    def _use(self, work: Callable[[sqlite3.Cursor], T]) -> T:
        with self._lock:
            try:
                if self._cursor and not 0 <= time.monotonic() - self._looked_at < 1:
                    self._looked_at = time.monotonic()
                    if not self._is_same_file():
                        # Other processes have moved on to a new file, or soon will.
                        self._close()
                        logger.warning("The %s was deleted or replaced. Counting starts again.", self.description)
                self._cursor = self._cursor or self._connect()
                return work(self._cursor)
            except (sqlite3.Error, OSError, struct.error) as error:
                self._close()
                if isinstance(error, struct.error) or getattr(error, "sqlite_errorname", "") in _DAMAGED:
                    self._discard()
                raise StoreError(str(error)) from error

    def _discard(self) -> None:
        """Remove a damaged file, unless another process has already put a new one in its place."""
        with suppress(OSError):
            if self.path and self._is_same_file():
                for suffix in ("-wal", "-shm", ""):
                    Path(f"{self.path}{suffix}").unlink(missing_ok=True)

    def update(self, keys: Sequence[str], change: Change[T], now: int = 0) -> T:
        def work(cursor: sqlite3.Cursor) -> T:
            cursor.execute("BEGIN IMMEDIATE")
            with cursor.connection:
                moment = now or now_ms()
                rows = [cursor.execute(_SELECT, (key,)).fetchone() or (None, 0) for key in keys]
                result, writes = change([value if until > moment else None for value, until in rows], moment)
                for position, (value, expiry) in writes.items():
                    key, sweep_at = keys[position], expiry + -expiry % 60_000
                    if not value:
                        cursor.execute(_DELETE, (key,))
                    elif rows[position][1] == sweep_at:
                        cursor.execute(_UPDATE, (value, key))
                    else:
                        cursor.execute(_REPLACE, (key, sweep_at, value))
                        cursor.execute(_SWEEP, (moment,))  # Each new row takes the place of expired ones.
                return result

        return self._use(work)

    def find(self, text: str, most: int) -> list[str]:
        return self._use(lambda cursor: [key for (key,) in cursor.execute(_FIND, (text, now_ms(), most))])

    def read(self, names: Sequence[str]) -> list[bytes | None]:
        def work(cursor: sqlite3.Cursor) -> list[bytes | None]:
            rows = [cursor.execute(_SELECT, (name,)).fetchone() for name in names]
            return [row[0] if row and row[1] > now_ms() else None for row in rows]

        return self._use(work)
