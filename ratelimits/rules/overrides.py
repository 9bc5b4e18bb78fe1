"""Overrides indexed so that finding a caller's costs the same however many there are."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator
from copy import copy
from functools import lru_cache
from sys import intern
from typing import NamedTuple, Self
from zlib import crc32

from ratelimits.core.addresses import Address, Network
from ratelimits.core.rates import parse_rates
from ratelimits.core.subjects import Subject
from ratelimits.utils.log import report

BLOCK = "block"
EXEMPT = "exempt"
GRANT = "grant"
RATE = "rate"
TIER = "tier"

# The primary key, subject, action, policy, rate, tier and expiry.
# A grant has its budget's idents in place of the subject, and its amount in place of the rate.
Row = tuple[int, str, str, int | None, str, int | None, float | None]
# A `LiveOverride` as a plain tuple. The garbage collector soon ignores those, so its pauses do not grow with them.
Fields = tuple[int, str, int | None, str, int | None, float | None]
# Where an override is in the index: under an ident, a network or, for a grant, a policy and a budget's idents.
Place = str | tuple[int, int] | tuple[int | None, str]
Sort = tuple[str, int, bool]  # The subject's kind, a network's shift, and whether it blocks the whole site.

_check_rates = lru_cache(maxsize=1000)(parse_rates)


class LiveOverride(NamedTuple):
    pk: int
    action: str
    policy: int | None
    rate: str
    tier: int | None
    until: float | None


def stored_ident(subject: Subject, salt: bytes) -> str:
    """The ident of a subject in the form that an override keeps it."""
    if subject.kind == "user":
        subject = Subject("user", subject.value.removeprefix("pk="))
    return subject.ident(salt)


class Overrides:
    """Requests read it with no lock, so it never changes: `updated` makes a copy."""

    def __init__(self, salt: bytes) -> None:
        self.salt = salt
        self._index: dict[Place, tuple[Fields, ...]] = {}
        self._rows: dict[int, Row] = {}
        self._filed: dict[int, tuple[Place, Sort]] = {}  # By primary key, for the rows that could be read.
        self._sorts: Counter[Sort] = Counter()
        self._summarise()

    def __len__(self) -> int:
        return len(self._rows)

    def rows(self) -> list[Row]:
        return list(self._rows.values())

    def digest(self) -> int:
        """The same in every process that holds the same rows."""
        return sum(crc32(ascii(row).encode()) for row in self._rows.values())

    def _summarise(self) -> None:
        sorts = +self._sorts  # This leaves out those whose count has fallen to 0.
        kinds = {kind for kind, _, _ in sorts}
        blocked = {kind for kind, _, blocks in sorts if blocks}
        self._shifts = sorted({shift for kind, shift, _ in sorts if kind == "ip"})  # The narrowest ranges first.
        self.any = bool(kinds)
        self.identity_kinds = sorted(kinds - {"ip", ""}, key=lambda kind: (kind != "user", kind))  # User first.
        # Blocks on the whole site, which concern even requests that no policy covers.
        self.blocks = bool(blocked)
        self.blocks_by_identity = bool(blocked - {"ip"})

    def differences(self, rows: Iterable[Row], among: Iterable[int] | None) -> Iterator[tuple[int, Row | None]]:
        """How the database's rows, all or ``among`` these primary keys, differ. None stands for one that is gone."""
        gone = set(self._rows if among is None else self._rows.keys() & among)
        for row in rows:
            gone.discard(row[0])
            if self._rows.get(row[0]) != row:
                yield row[0], row
        for pk in gone:
            yield pk, None

    def updated(self, rows: Iterable[Row], among: Iterable[int] | None = None) -> Self:
        """A copy with the differences applied, or this one if there are none."""
        new = self
        for pk, row in self.differences(rows, among):
            if new is self:
                new = copy(self)
                new._index = self._index.copy()
                new._rows = self._rows.copy()
                new._filed = self._filed.copy()
                new._sorts = self._sorts.copy()
            new._remove(pk)
            if row:
                new._add(row)
        if new is not self:
            new._summarise()
        return new

    def _remove(self, pk: int) -> None:
        self._rows.pop(pk, None)
        if pk in self._filed:
            place, sort = self._filed.pop(pk)
            self._sorts[sort] -= 1
            rest = tuple(each for each in self._index.pop(place) if each[0] != pk)
            if rest:
                self._index[place] = rest

    def _add(self, row: Row) -> None:
        pk, text, action, policy, rate, tier, until = row
        self._rows[pk] = row
        place: Place
        try:
            kind, _, value = text.partition(":")
            if action == RATE:
                _check_rates(rate)
            shift = 0
            if action == GRANT:
                kind = ""  # It names no caller.
                place = policy, text
            elif kind == "ip":
                shift, prefix = Network.of(value)
                place = shift, prefix
            else:
                place = stored_ident(Subject(kind, value), self.salt)
        except (ValueError, OSError, OverflowError):
            report("Override %s cannot be read, and is passed over. Save it again in the admin.", pk)
            return
        sort = intern(kind), shift, action == BLOCK and policy is None
        self._sorts[sort] += 1
        self._filed[pk] = place, sort
        override = pk, intern(action), policy, intern(rate), tier, until
        self._index[place] = tuple(sorted((*self._index.get(place, ()), override), reverse=True))

    def find(self, address: Address | None, idents: Iterable[str | None]) -> list[LiveOverride]:
        """Those in force for a caller: by idents in the order given, then by address; the newest first."""
        found: list[Fields] = []
        index = self._index
        for ident in idents:
            if ident in index:
                found += index[ident]
        if address:
            # One look-up for each size of range that some override has.
            for shift in self._shifts:
                place = shift, address.number >> shift
                if place in index:
                    found += index[place]
                if shift <= address.ipv6_shift:  # An IPv4 caller behind a translator is in IPv6 ranges too.
                    found += index.get((shift, address.ipv6_number >> shift), ())
        return _in_force(found) if found else []

    def grants(self, policy: int, idents: str) -> list[LiveOverride]:
        """Those in force for one budget, whoever spends it."""
        return _in_force(self._index.get((policy, idents), ()))


def _in_force(found: Iterable[Fields]) -> list[LiveOverride]:
    return [each for each in map(LiveOverride._make, found) if each.until is None or each.until > time.time()]
