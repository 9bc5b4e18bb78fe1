"""Overrides indexed so that finding a caller's costs the same however many there are."""

import time
from collections.abc import Iterable
from datetime import datetime
from functools import lru_cache
from typing import NamedTuple

from ratelimits.core.addresses import Address, Network
from ratelimits.core.rates import parse_rates
from ratelimits.core.subjects import Subject
from ratelimits.logs import report
from ratelimits.models.overrides import timestamp

BLOCK, EXEMPT, RATE, TIER = "block", "exempt", "rate", "tier"
COLUMNS = ("pk", "subject", "action", "policy", "rate", "tier", "expires_at")
Row = tuple[int, str, str, int | None, str, int | None, datetime | None]

_check_rates = lru_cache(maxsize=1000)(parse_rates)


class LiveOverride(NamedTuple):
    pk: int
    action: str
    policy: int | None
    rate: str
    tier: int | None
    until: float | None


def stored_mark(subject: Subject, salt: bytes) -> str:
    """The mark of a subject in the form that an override keeps it."""
    if subject.kind == "user":
        subject = Subject("user", subject.value.removeprefix("pk="))
    return subject.mark(salt)


class Overrides:
    def __init__(self, rows: Iterable[Row], salt: bytes) -> None:
        self._by_mark: dict[str, tuple[LiveOverride, ...]] = {}
        networks: dict[int, dict[int, tuple[LiveOverride, ...]]] = {}
        kinds, blocked = set(), set()
        for pk, text, action, policy, rate, tier, expires_at in rows:
            kind, _, value = text.partition(":")
            override = LiveOverride(pk, action, policy, rate, tier, timestamp(expires_at) if expires_at else None)
            try:
                if action == RATE:
                    _check_rates(rate)
                if kind == "ip":
                    shift, prefix = Network.of(value)
                    table = networks.setdefault(shift, {})
                    table[prefix] = (*table.get(prefix, ()), override)
                else:
                    mark = stored_mark(Subject(kind, value), salt)
                    self._by_mark[mark] = (*self._by_mark.get(mark, ()), override)
            except (ValueError, OSError):
                report("Override %s cannot be read, and is passed over. Save it again in the admin.", pk)
                continue
            kinds.add(kind)
            if action == BLOCK and policy is None:
                blocked.add(kind)
        self._networks = sorted(networks.items())  # The narrowest ranges first.
        self.any = bool(kinds)
        self.identity_kinds = sorted(kinds - {"ip"}, key=lambda kind: (kind != "user", kind))
        # Blocks on the whole site, which concern even requests that no policy covers.
        self.blocks = bool(blocked)
        self.blocks_by_identity = bool(blocked - {"ip"})

    def find(self, address: Address | None, marks: Iterable[str | None]) -> list[LiveOverride]:
        """Those in force for a caller: by marks in the order given, then by address; the newest first."""
        found: list[LiveOverride] = []
        for mark in marks:
            if mark in self._by_mark:
                found += self._by_mark[mark]
        if address:
            for shift, table in self._networks:
                if address.number >> shift in table:
                    found += table[address.number >> shift]
        return found and [each for each in found if each.until is None or each.until > time.time()]
