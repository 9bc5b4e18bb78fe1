"""Counts in a SQLite file of their own, shared by the processes of one machine."""

import os
import sqlite3
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from weakref import WeakSet, finalize

from django.utils.translation import gettext_noop

from ratelimits.core.translation import Translatable
from ratelimits.stores.base import FORMAT, Change, LockingStore, StoreDown, T
from ratelimits.stores.sqlite_file import inode, parts, prepare
from ratelimits.utils.clock import is_within, next_minute, now_ms
from ratelimits.utils.log import logger

_BUSY_SECONDS = 2.0
_DAMAGED = ("SQLITE_CORRUPT", "SQLITE_NOTADB", "SQLITE_IOERR_SHORT_READ")
_TABLE = f"counts_{FORMAT[:-1]}"
# `sweep_at` is the expiry, rounded up to a minute.
SCHEMA = f"""
    PRAGMA page_size = 1024;
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = OFF;
    PRAGMA journal_size_limit = 8388608;
    CREATE TABLE IF NOT EXISTS {_TABLE} (key TEXT PRIMARY KEY, sweep_at INTEGER NOT NULL, value BLOB NOT NULL);
    CREATE INDEX IF NOT EXISTS {_TABLE}_sweep_at ON {_TABLE} (sweep_at);
"""
_SELECT = f"SELECT CAST(value AS BLOB), CAST(sweep_at AS INTEGER) FROM {_TABLE} WHERE key = ?"
_UPDATE = f"UPDATE {_TABLE} SET value = ? WHERE key = ?"
_REPLACE = f"REPLACE INTO {_TABLE} VALUES (?, ?, ?)"
_DELETE = f"DELETE FROM {_TABLE} WHERE key = ?"
_SWEEP = f"DELETE FROM {_TABLE} WHERE rowid IN (SELECT rowid FROM {_TABLE} WHERE sweep_at < ? LIMIT 4)"
_FIND = f"SELECT key FROM {_TABLE} WHERE instr(key, ?) AND sweep_at > ? LIMIT ?"


class LocalStore(LockingStore):
    """With no path, the counts are in this process's memory. Whoever may write ``database`` may count in the file."""

    shared = False

    def __init__(self, path: Path | None, database: Path | None = None) -> None:
        super().__init__()
        self.path = path
        self._database = database
        self.description = Translatable(
            gettext_noop("local file %(path)s") if path else gettext_noop("memory"), path=path
        )
        self.reach = gettext_noop("all processes of this machine") if path else gettext_noop("this process")
        self._lock = threading.Lock()
        self._cursor: sqlite3.Cursor | None = None
        self._parts = parts(path) if path else []
        self._inodes: list[int | None] = []  # Those of the parts that are open, to notice if they are replaced.
        self._checked_at = 0.0
        if path:
            _file_stores.add(self)

    def _current_inodes(self) -> list[int | None]:
        return [inode(part) for part in self._parts]

    def _connect(self) -> sqlite3.Cursor:
        if self.path:
            prepare(self.path, self._database)
        self._inodes = self._current_inodes()
        connection = sqlite3.connect(
            self.path or ":memory:", timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False
        )
        deadline = time.monotonic() + _BUSY_SECONDS
        while True:
            try:
                cursor = connection.executescript(SCHEMA)
            except sqlite3.Error as error:
                # SQLite does not wait when processes race to turn a new file to WAL.
                if not error.sqlite_errorname.startswith("SQLITE_BUSY") or time.monotonic() > deadline:
                    connection.close()
                    raise
                time.sleep(0.01)
            else:
                self._inodes[:-1] = self._current_inodes()[:-1]  # The log and its index exist only now.
                if self.path and self._database:  # SQLite has made its log, in our group and not the database's.
                    prepare(self.path, self._database)
                # Python warns of a connection that is collected while open. Exit handlers may still count, though.
                finalize(cursor, connection.close).atexit = False
                return cursor

    def _close(self) -> None:
        if self._cursor and self.path:
            self._cursor.connection.close()
            self._cursor = None

    def _discard(self) -> None:
        """Remove a damaged file, unless another process has already put a new one in its place."""
        with suppress(OSError):
            if self.path and [inode(self.path)] == self._inodes[-1:]:
                for part in self._parts:
                    part.unlink(missing_ok=True)

    def _use(self, work: Callable[[sqlite3.Cursor], T]) -> T:
        failures = self._failures
        with self._lock:
            self._give_up_if_failed(failures)
            try:
                if self._cursor and not is_within(1, self._checked_at):
                    self._checked_at = time.monotonic()
                    if self._current_inodes() != self._inodes:
                        # Other processes have moved on to a new file, or soon will.
                        self._discard()
                        self._close()
                        logger.warning("The %s was deleted or replaced. Counting starts again.", self.description)
                self._cursor = self._cursor or self._connect()
                return work(self._cursor)
            except (sqlite3.Error, OSError) as error:
                self._failures += 1
                if getattr(error, "sqlite_errorname", "").startswith(_DAMAGED):
                    self._discard()
                self._close()
                raise StoreDown(str(error)) from error  # A transaction that fails is rolled back.

    def update(self, keys: Sequence[str], change: Change[T], now: int = 0) -> T:
        def work(cursor: sqlite3.Cursor) -> T:
            cursor.execute("BEGIN IMMEDIATE")
            with cursor.connection:  # It commits, or rolls back.
                moment = now or now_ms()
                rows = [cursor.execute(_SELECT, (key,)).fetchone() or (None, 0) for key in keys]
                result, writes = change([value if until > moment else None for value, until in rows], moment)
                for position, (value, expiry) in writes.items():
                    key = keys[position]
                    sweep_at = next_minute(expiry)
                    if not value:
                        cursor.execute(_DELETE, (key,))
                    elif rows[position][1] == sweep_at:  # Leaving the indexes alone saves a quarter of the time.
                        cursor.execute(_UPDATE, (value, key))
                    else:
                        cursor.execute(_REPLACE, (key, sweep_at, value))
                        cursor.execute(_SWEEP, (moment,))  # Each new row takes the place of expired ones.
                return result

        return self._use(work)

    def find(self, text: str, most: int) -> list[str]:
        return self._use(lambda cursor: [key for (key,) in cursor.execute(_FIND, (text, now_ms(), most))])


_file_stores: WeakSet[LocalStore] = WeakSet()
_paused: list[LocalStore] = []


def _pause() -> None:
    """SQLite's record of its locks is copied by a fork, but the locks are not. So no file may be open across one."""
    for store in list(_file_stores):
        store._lock.acquire()
        _paused.append(store)
        store._close()


def _resume() -> None:
    stores = _paused.copy()
    _paused.clear()
    for store in stores:
        store._lock.release()


if hasattr(os, "register_at_fork"):  # Windows does not fork.
    os.register_at_fork(before=_pause, after_in_parent=_resume, after_in_child=_resume)
