"""Reading one line of an access log. A line that is not understood raises `InvalidValue`, which says why."""

import json
import re
from collections.abc import Mapping
from datetime import datetime
from functools import lru_cache
from typing import Any

from django.utils import timezone

from ratelimits.core.addresses import parse_address
from ratelimits.core.errors import InvalidValue
from ratelimits.core.translation import gettext as _

# Unix milliseconds, the peer, X-Forwarded-For, the method, the path with its query, and the status.
Line = tuple[int, str, str, str, str, int]

_COMMON = re.compile(r'([^"]*?) \[(\d\d/[^]"]{17,32})\] "([A-Za-z-]++) (\S+)(?: HTTP/[\d.]++)?" (\d\d\d)\b')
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

_UNIX_PEERS = ("", "-", "b''", "unix:", "@")  # How servers write the peer of a unix socket.
_HOST_NAME = re.compile(r"(?:[\w-]+\.)*[\d_-]*[A-Za-z][\w-]*\.?")
_SITE = re.compile(rf"{_HOST_NAME.pattern}(?::\d+)?|_")  # nginx's catch-all server is called "_".

_MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")
_UNIX_TIME = re.compile(r"\d+(?:\.\d+)?(?:e\+\d\d)?")
# 10/Oct/2030:13:55:36 +0200. Apache and gunicorn write the brackets as part of the time, even in JSON.
_COMMON_TIME = re.compile(r"\[?(\d\d)/(\w{3})/(\d{4})[: ]([^]]+)\]?")
_CADDY_WALL_TIME = re.compile(r"\d{4}/\d\d/\d\d [\d:.]+")
_HAS_SECONDS = re.compile(r"[T ]\d\d:?\d\d:?\d\d")
_EARLIEST = datetime.fromisoformat("1990-01-01T00:00Z").timestamp()
_LATEST = datetime.fromisoformat("2200-01-01T00:00Z").timestamp()


def parse_line(text: str) -> Line:
    try:
        return _parse_json(text) if text.lstrip().startswith("{") else _parse_common(text)
    except InvalidValue:
        raise
    except json.JSONDecodeError:
        raise InvalidValue(_("It is not valid JSON. Each line must be one whole object.")) from None
    except (ValueError, TypeError, AttributeError, IndexError, OverflowError, RecursionError):
        raise InvalidValue(_("Its time, request or status is not valid.")) from None


def _parse_common(text: str) -> Line:
    found = _COMMON.match(text)
    if not found:
        raise InvalidValue(_("It is not a request in the common or combined format, nor a JSON object."))
    start, time, method, target, status = found.groups()
    peer, forwarded = _addresses(start)
    has_extra_fields = text.count('"') not in (2, 6)
    if has_extra_fields and (field := _FORWARDED.match(text, found.end())):
        forwarded = field[1]
    return _milliseconds(time), peer, forwarded, method, target, int(status)


def _parse_json(text: str) -> Line:
    fields = json.loads(text)
    if text.count("{") > 1:
        fields = _flatten(fields)
    time, address, target, status, method, forwarded = map(fields.get, _json_keys(tuple(fields)))
    if " HTTP/" in target:
        target = target.split()[1]
    peer, earlier_hops = _addresses(f"{_valid(address.strip())} - -")
    forwarded = ",".join(forwarded) if isinstance(forwarded, list) else str(forwarded or earlier_hops)
    method = method.split()[0]
    if int(status) not in range(1000):
        raise ValueError
    return _milliseconds(str(time)), peer, _valid(forwarded), _valid(method), _valid(target.strip()), int(status)


def _valid(text: str) -> str:
    """JSON can spell half of a surrogate pair, which cannot be encoded."""
    return text.encode(errors="replace").decode()


def _flatten(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Of two fields with one name, the outer one counts."""
    flat: dict[str, Any] = {}
    for key, value in fields.items():
        if isinstance(value, dict):
            flat = _flatten(value) | flat
        # Caddy writes each header as a list. A caller's `Timestamp` header is not the time of the request.
        elif not isinstance(value, list) or "forwarded" in key.lower():
            flat[key] = value
    return flat


@lru_cache(maxsize=256)
def _json_keys(keys: tuple[str, ...]) -> list[str]:
    """The key that holds each of the fields in `_JSON_NAMES`."""
    plain = {re.sub(r".*\.|[-_@]", "", key.lower()): key for key in keys}
    found = []
    for field, names in _JSON_NAMES.items():
        key = next((plain[name] for name in names.replace("_", "").split() if name in plain), "")
        if not key and field != "forwarded":
            raise InvalidValue(_("It has none of the fields %(names)s.", names=names.replace(" ", ", ")))
        found.append(key)
    return found


@lru_cache(maxsize=8192)
def _addresses(start: str) -> tuple[str, str]:
    """The peer, and the hops before it if X-Forwarded-For is logged in its place.

    ``start`` is all that comes before the time: "ADDRESS - USER", perhaps after a prefix. Both a prefix and a user's
    name can hold dashes, so the address is the first one that a dash follows.
    """
    start = start.replace(", ", ",")
    before_dashes = start.split(" - ")[:-1]
    # With no dash, the field between the address and the user has a value.
    pieces = [piece.split(" ") for piece in before_dashes or start.rsplit(" ", 2)[:-2]]
    last_words = [words[-1] for words in pieces]
    # The site's host name may come between the address and the dash.
    before_host_names = [words[-2] for words in pieces if len(words) > 1 and _SITE.fullmatch(words[-1])]
    for word in last_words + before_host_names:
        earlier_hops, _comma, peer = word.rpartition(",")
        if parse_address(peer):
            return peer, earlier_hops
    if last_words and last_words[-1] in _UNIX_PEERS:
        return "", ""
    # A server may log callers by name. Among a prefix's dashes, a name could as well be a logger's or a level's.
    if len(last_words) == 1 and _HOST_NAME.fullmatch(last_words[0]):
        return last_words[0], ""
    raise InvalidValue(_("The caller's address cannot be found in it."))


@lru_cache(maxsize=1024)
def _milliseconds(text: str) -> int:
    if _UNIX_TIME.fullmatch(text):
        seconds = float(text[:30])
        for _unit in ("milliseconds", "microseconds", "nanoseconds"):
            if seconds > 1e11:
                seconds /= 1000
    else:
        moment = datetime.fromisoformat(_as_iso(text))
        seconds = (moment if moment.tzinfo else timezone.make_aware(moment)).timestamp()
    if not _EARLIEST <= seconds < _LATEST:
        raise ValueError
    return round(seconds * 1000)


def _as_iso(text: str) -> str:
    """strptime is not used, because it is slow and reads months in the process's locale."""
    if found := _COMMON_TIME.fullmatch(text):
        day, month, year, clock = found.groups()
        text = f"{year}-{_MONTHS.index(month.title()) + 1:02}-{day}T{clock}"
    elif _CADDY_WALL_TIME.fullmatch(text):
        text = text.replace("/", "-") + "Z"
    if not _HAS_SECONDS.search(text):  # A day's or a minute's requests would all seem to come at once.
        raise ValueError
    return text.replace(" +", "+").replace(" -", "-")
