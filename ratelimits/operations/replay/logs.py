"""Access logs, as one stream of requests in order of time."""

import gzip
import heapq
import json
import re
import zlib
from collections.abc import Callable, Iterator, Mapping
from datetime import UTC, datetime
from functools import lru_cache, partial
from io import BufferedReader, TextIOWrapper
from itertools import islice
from operator import itemgetter
from typing import Any

from django.utils import timezone

from ratelimits.core.errors import InvalidValue, quote
from ratelimits.core.translation import gettext as _

# Unix milliseconds, the peer, X-Forwarded-For, the method, the path with its query, and the status.
Line = tuple[int, str, str, str, str, int]

SORTED_LINES = 20_000  # How far out of place a line may be.
_LONGEST_LINE = 2**16
_MONTHS = "JanFebMarAprMayJunJulAugSepOctNovDec"
_COMMON = re.compile(r'([^"]*?) \[(\d\d/[^]"]{17,30})\] "([A-Za-z-]++) (\S+)(?: HTTP/[\d.]++)?" (\d\d\d)\b')
# After the size, the referrer and the user agent: the first quoted field that ends with an address.
_QUOTED = r'"[^"\\]*+(?:\\.[^"\\]*+)*+"'
_ADDRESS = r'\d++(?:\.\d++){3}(?::\d++)?|\[?[\da-fA-F]*+:[\da-fA-F]*+:[^" ,]*+'
_FORWARDED = re.compile(rf' \S++(?: {_QUOTED} {_QUOTED})?+(?:[^"]*+{_QUOTED})*?[^"]*+"((?:[^"]*[ ,])?(?:{_ADDRESS}))"')
# What nginx, Caddy, Traefik, Google Cloud and JSON formatters call each field. Case and punctuation do not matter.
_JSON_NAMES = {
    "time": "msec time_iso8601 time_local start_utc timestamp ts time datetime date",
    "address": "remote_addr remote_ip client_ip client_host remote_address remote_host ip client remote",
    "path": "request_uri request_path request_url request request_line uri path url",
    "status": "status status_code downstream_status response_status response code",
    "method": "request_method method http_method verb request request_line",
    "forwarded": "http_x_forwarded_for x_forwarded_for request_x_forwarded_for forwarded_for xff",
}


@lru_cache(maxsize=1024)
def _milliseconds(text: str) -> int:
    if text[2:3] == "/":  # 10/Oct/2030:13:55:36 +0200. strptime is slow, and reads months in the process's locale.
        text = f"{text[7:11]}-{_MONTHS.index(text[3:6].title()) // 3 + 1:02}-{text[:2]}T{text[12:]}"
    elif text.replace(".", "", 1).isdecimal():
        seconds = float(text[:30])
        while seconds > 1e11:  # It is in milliseconds, or in a smaller unit still.
            seconds /= 1000
        text = datetime.fromtimestamp(seconds, UTC).isoformat()
    moment = datetime.fromisoformat(text.replace(" +", "+").replace(" -", "-"))
    if not 1990 <= moment.year < 2200:
        raise ValueError
    return int((moment if moment.tzinfo else timezone.make_aware(moment)).timestamp() * 1000)


@lru_cache(maxsize=8192)
def _addresses(start: str) -> tuple[str, str]:
    """From a line's start. A virtual host or syslog's prefix may precede the address, or X-Forwarded-For replace it."""
    field = start.partition(" - ")[0] if " - " in start else start.rsplit(" ", 2)[0]
    forwarded, _comma, peer = field.replace(", ", ",").rpartition(" ")[2].rpartition(",")
    if not re.fullmatch(r"[\w.:%'\[\]-]*", peer):
        raise ValueError
    return peer, forwarded


def _common(text: str) -> Line:
    if not (found := _COMMON.match(text)):
        raise InvalidValue(_("It is not a request in the common or combined format, nor a JSON object."))
    start, time, method, target, status = found.groups()
    peer, forwarded = _addresses(start)
    if text.count('"') not in (2, 6) and (field := _FORWARDED.match(text, found.end())):
        forwarded = field[1]
    return _milliseconds(time), peer, forwarded, method, target, int(status)


def _flatten(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Of two fields with one name, the outer one counts."""
    flat: dict[str, Any] = {}
    for key, value in fields.items():
        if isinstance(value, dict):
            flat = _flatten(value) | flat
        else:
            flat[key] = value
    return flat


@lru_cache(maxsize=256)
def _json_keys(keys: tuple[str, ...]) -> list[str]:
    plain = {re.sub(r".*\.|[-_@]", "", key.lower()): key for key in keys}
    found = []
    for field, names in _JSON_NAMES.items():
        found.append(next(filter(None, map(plain.get, names.replace("_", "").split())), ""))
        if not found[-1] and field != "forwarded":
            raise InvalidValue(_("It has none of the fields %(names)s.", names=names.replace(" ", ", ")))
    return found


def _json(text: str) -> Line:
    fields = json.loads(text)
    if text.count("{") > 1:
        fields = _flatten(fields)
    time, peer, target, status, method, forwarded = map(fields.get, _json_keys(tuple(fields)))
    target = (target.split()[1] if " HTTP/" in target else target).encode(errors="replace").decode()
    peer, before = _addresses(f"{peer.strip()} - -")
    forwarded = ",".join(forwarded) if isinstance(forwarded, list) else str(forwarded or before)
    return _milliseconds(str(time)), peer, forwarded, method.split()[0], target.strip(), int(status)


class Logs:
    def __init__(self, files: Mapping[str, BufferedReader]) -> None:
        self._files = files
        self.on_progress: Callable[[int], None] = lambda requests: None
        self.requests = self.skipped = self.late = self.first_ms = self.last_ms = 0
        self.first_skipped = ""

    def __iter__(self) -> Iterator[Line]:
        """Time never goes back: a line that is too far out of place takes the time of the one before it."""
        merged = heapq.merge(*(self._read(name, file) for name, file in self._files.items()))
        waiting: list[Line] = []
        while (more := [*islice(merged, SORTED_LINES // 4)]) or waiting:
            waiting += more
            waiting.sort(key=itemgetter(0))
            due, waiting = (waiting[:-SORTED_LINES], waiting[-SORTED_LINES:]) if more else (waiting, [])
            for position, line in enumerate(due):
                if line[0] >= self.last_ms:
                    break
                due[position], self.late = (self.last_ms, *line[1:]), self.late + 1
            if due:
                self.first_ms, self.last_ms = self.first_ms or due[0][0], due[-1][0]
            yield from due
            self.requests += len(due)
            self.on_progress(self.requests)
        if not self.requests:
            raise InvalidValue(_("There are no lines in %(files)s.", files=", ".join(self._files)))

    def _read(self, name: str, file: BufferedReader) -> Iterator[Line]:
        line, fault = None, ""
        try:
            data: Any = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
            reader = TextIOWrapper(data, "utf-8-sig", "backslashreplace")
            for number, text in enumerate(iter(partial(reader.readline, _LONGEST_LINE), ""), 1):
                try:
                    line = _json(text) if text.lstrip().startswith("{") else _common(text)
                except (ValueError, TypeError, AttributeError, IndexError, OverflowError, RecursionError) as error:
                    if text.strip():
                        self.skipped += 1
                        fault = fault or _fault(name, number, text, error)
                        self.first_skipped = self.first_skipped or fault
                else:
                    yield line
            reader.detach()
        except (OSError, EOFError, zlib.error) as error:
            raise InvalidValue(_("%(file)s cannot be read: %(error)s.", file=name, error=error)) from error
        if fault and not line:
            raise InvalidValue(_("No line of %(file)s can be read. %(fault)s", file=name, fault=fault))


def _fault(name: str, number: int, text: str, error: Exception) -> str:
    cause = str(error) if isinstance(error, InvalidValue) else _("Its time, address, request or status is not valid.")
    if "\0" in text or "\\x" in text[:12] or text.startswith("BZh"):
        cause = _("A log must be UTF-8 text, plain or compressed with gzip.")
    elif isinstance(error, json.JSONDecodeError):
        cause = _("It is not valid JSON. Each line must be one whole object.")
    return _("%(file)s, line %(n)d: %(text)s. %(cause)s", file=name, n=number, text=quote(text.strip()), cause=cause)
