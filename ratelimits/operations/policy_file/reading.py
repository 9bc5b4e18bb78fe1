"""From a file's bytes to its three tables. Nothing here touches the database."""

import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import IO, Any

from ratelimits.core.errors import InvalidValue, quote

MAX_FILE_SIZE = 10_000_000
_TOO_LARGE = f"A policy file can have at most {MAX_FILE_SIZE // 10**6} MB."
_TOO_DEEP = "The file nests too deeply to be a policy file."
# tomllib takes quadratic time and memory over the parts of a dotted key.
_ENDLESS_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){100}""")


@dataclass
class Document:
    policies: dict[str, dict[str, Any]] = field(default_factory=dict)
    tiers: dict[str, dict[str, Any]] = field(default_factory=dict)
    lockout: dict[str, Any] | None = None
    is_blank: bool = False
    faults: list[str] = field(default_factory=list)

    def named_tables(self, section: str, given: object) -> dict[str, dict[str, Any]]:
        if not isinstance(given, Mapping):
            self.faults.append(f"{section} = {quote(given)}: Start each one with a line like [{section}.NAME].")
            return {}
        tables = {}
        for name, table in given.items():
            if not isinstance(table, dict):
                self.faults.append(f"{section}, {quote(name)} = {quote(table)}: This belongs under [{section}.NAME].")
            elif name.strip() in tables:
                self.faults.append(f"{section}, {quote(name)}: The file has this name twice.")
            else:
                tables[name.strip()] = table
        return tables


def read_text(file: IO[bytes]) -> str:
    data = file.read(MAX_FILE_SIZE + 1)
    if len(data) > MAX_FILE_SIZE:
        raise InvalidValue(_TOO_LARGE)
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InvalidValue(f"Line {line} of the file is not UTF-8. Save the file as UTF-8.") from None


def _parse_toml(text: str) -> dict[str, Any]:
    if len(text) > MAX_FILE_SIZE:
        raise InvalidValue(_TOO_LARGE)
    if _ENDLESS_KEY.search(text):
        raise InvalidValue(_TOO_DEEP)
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise InvalidValue(_TOO_DEEP) from None
    except ValueError as error:
        place = re.search(r"at line (\d+), column \d+\)$", str(error))
        line = f": {quote(text.split(chr(10))[int(place[1]) - 1])}" if place else ""
        raise InvalidValue(f"The file is not valid TOML. {str(error)[:300]}{line}") from None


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
            document.faults.append(
                f"{quote(key)} = {quote(value)}: The file has only [policies.NAME], [tiers.NAME] and [lockout] tables."
            )
    return document
