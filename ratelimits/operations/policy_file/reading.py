"""From a file's bytes to its three tables. Nothing here touches the database."""

import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import IO, Any

from ratelimits.core.errors import InvalidValue, quote
from ratelimits.core.translation import gettext as _

MAX_FILE_SIZE = 10_000_000
# tomllib takes quadratic time and memory over the parts of a dotted key.
_ENDLESS_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){100}""")


@dataclass
class Document:
    policies: dict[str, dict[str, Any]] = field(default_factory=dict)
    tiers: dict[str, dict[str, Any]] = field(default_factory=dict)
    lockout: dict[str, Any] | None = None
    is_blank: bool = False
    faults: list[str] = field(default_factory=list)

    def fault(self, place: str, message: str) -> None:
        self.faults.append(f"{place}: {message}")

    def named_tables(self, section: str, given: object) -> dict[str, dict[str, Any]]:
        if not isinstance(given, Mapping):
            self.fault(f"{section} = {quote(given)}", _("Start each one with a line like [%(key)s.NAME].", key=section))
            return {}
        tables = {}
        for name, table in given.items():
            if not isinstance(table, dict):
                message = _("This belongs under [%(key)s.NAME].", key=section)
                self.fault(f"{section}, {quote(name)} = {quote(table)}", message)
            elif name.strip() in tables:
                self.fault(f"{section}, {quote(name)}", _("The file has this name twice."))
            else:
                tables[name.strip()] = table
        return tables


def _check_size(content: str | bytes) -> None:
    if len(content) > MAX_FILE_SIZE:
        raise InvalidValue(_("A policy file can have at most %(most)d MB.", most=MAX_FILE_SIZE // 10**6))


def read_text(file: IO[bytes]) -> str:
    data = file.read(MAX_FILE_SIZE + 1)
    _check_size(data)
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InvalidValue(_("Line %(line)d of the file is not UTF-8. Save the file as UTF-8.", line=line)) from None


def _parse_toml(text: str) -> dict[str, Any]:
    _check_size(text)
    too_deep = InvalidValue(_("The file nests too deeply to be a policy file."))
    if _ENDLESS_KEY.search(text):
        raise too_deep
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        place = re.search(r"at line (\d+), column \d+\)$", str(error))
        line = f": {quote(text.split(chr(10))[int(place[1]) - 1])}" if place else ""
        raise InvalidValue(_("The file is not valid TOML. %(error)s", error=str(error)[:300] + line)) from None


def read_document(text: str) -> Document:
    given = _parse_toml(text.removeprefix("\ufeff"))
    document = Document(is_blank=not given)
    for key, value in given.items():
        if key == "policies":
            document.policies = document.named_tables(key, value)
        elif key == "tiers":
            document.tiers = document.named_tables(key, value)
        elif key == "lockout" and isinstance(value, dict):
            document.lockout = value
        else:
            message = _("The file has only [policies.NAME], [tiers.NAME] and [lockout] tables.")
            document.fault(f"{quote(key)} = {quote(value)}", message)
    return document
