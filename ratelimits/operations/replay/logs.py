"""Access logs, as one stream of requests in order of time."""

import gzip
import sqlite3
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from functools import partial
from io import BufferedReader, TextIOWrapper
from typing import Any

from ratelimits.core.errors import InvalidValue, quote
from ratelimits.core.translation import gettext as _
from ratelimits.operations.replay.lines import Line, parse_line

_LONGEST_LINE = 2**16
_PROGRESS_STEP = 5000
_COLUMNS = "time, peer, forwarded, method, target, status"


class Logs:
    def __init__(self, files: Mapping[str, BufferedReader]) -> None:
        self._files = files
        self.on_progress: Callable[[], None] = lambda: None
        self.requests = self.played = self.skipped = self.first_ms = self.last_ms = 0
        self.first_skipped = ""
        self._steps_forward = self._steps_back = 0  # In time, from one line to the next.

    def __iter__(self) -> Iterator[Line]:
        """Logs may be in any order and larger than memory, so a temporary SQLite database sorts them."""
        try:
            with closing(sqlite3.connect("")) as database:
                database.execute(f"CREATE TABLE requests ({_COLUMNS})")
                for name, file in self._files.items():
                    database.executemany("INSERT INTO requests VALUES (?, ?, ?, ?, ?, ?)", self._read(name, file))
                if not self.requests:
                    raise InvalidValue(_("There are no lines in %(files)s.", files=", ".join(self._files)))
                yield from self._in_order(database)
        except sqlite3.OperationalError as error:
            message = _("The logs cannot be sorted: %(error)s. Set TMPDIR to a folder with more room.", error=error)
            raise InvalidValue(message) from error

    def _in_order(self, database: sqlite3.Connection) -> Iterator[Line]:
        self.first_ms, self.last_ms = database.execute("SELECT MIN(time), MAX(time) FROM requests").fetchone()
        # Where the newest lines come first, so do the newest of those that share a second.
        direction = "DESC" if self._steps_back > self._steps_forward else "ASC"
        rows = database.execute(f"SELECT {_COLUMNS} FROM requests ORDER BY time, rowid {direction}")
        while lines := rows.fetchmany(_PROGRESS_STEP):
            yield from lines
            self.played += len(lines)
            self.on_progress()

    def _read(self, name: str, file: BufferedReader) -> Iterator[Line]:
        previous_ms = 0
        first_fault = ""
        for number, text in enumerate(_text_lines(name, file), 1):
            if not text.strip():
                continue
            try:
                line = parse_line(text)
            except InvalidValue as error:
                self.skipped += 1
                first_fault = first_fault or _fault(name, number, text, error)
                continue
            time_ms = line[0]
            self._steps_forward += 0 < previous_ms < time_ms
            self._steps_back += time_ms < previous_ms
            previous_ms = time_ms
            self.requests += 1
            if self.requests % _PROGRESS_STEP == 0:
                self.on_progress()
            yield line
        if first_fault and not previous_ms:
            raise InvalidValue(_("No line of %(file)s can be read. %(fault)s", file=name, fault=first_fault))
        self.first_skipped = self.first_skipped or first_fault


def _text_lines(name: str, file: BufferedReader) -> Iterator[str]:
    try:
        is_gzip = file.peek(2).startswith(b"\x1f\x8b")
        data: Any = gzip.GzipFile(fileobj=file) if is_gzip else file
        reader = TextIOWrapper(data, "utf-8-sig", "backslashreplace")
        yield from iter(partial(reader.readline, _LONGEST_LINE), "")
        reader.detach()
    except (OSError, EOFError, zlib.error) as error:
        raise InvalidValue(_("%(file)s cannot be read: %(error)s.", file=name, error=error)) from error


def _fault(name: str, number: int, text: str, error: InvalidValue) -> str:
    is_binary = "\0" in text or "\\x" in text[:12] or text.startswith("BZh")
    cause = _("A log must be UTF-8 text, plain or compressed with gzip.") if is_binary else str(error)
    return _("%(file)s, line %(n)d: %(text)s. %(cause)s", file=name, n=number, text=quote(text.strip()), cause=cause)
