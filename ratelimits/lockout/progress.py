"""What the store knows of an account: the attempts being checked, and the verdicts that the database may not show yet.

Every worker that shares the store sees this at once, whatever transaction it is in. So nothing here waits for the
database, and the database's row counts again as soon as it is known to be up to date.
"""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Self, TypeVar

from django.utils.crypto import salted_hmac

from ratelimits.lockout.counters import Row
from ratelimits.stores import all_stores, get_store
from ratelimits.stores.base import Store, StoreError
from ratelimits.utils.clock import now_ms

LEASE_MS = 45_000  # How long the attempt of a killed worker stays in the way.
KEEP_SECONDS = 15 * 60
CLOCK_SKEW_MS = 15_000  # Allowed between machines that share a store.

T = TypeVar("T")


@dataclass
class Progress:
    failures: int = 0
    locked_until_ms: int = 0
    # The attempts being checked, and those whose verdict is still to be saved: when the lease of each ends, by its id.
    checking: dict[str, int] = field(default_factory=dict)
    unsaved: dict[str, int] = field(default_factory=dict)
    saves: int = 0
    saved_ms: int = 0
    schema: str | None = None  # Whose table the count came from. None until it has come from any.

    @classmethod
    def load(cls, data: bytes | None, now: int) -> Self:
        progress = cls()
        with suppress(ValueError, TypeError):
            progress = cls(**json.loads(data or b"{}"))
        progress.checking = {key: end for key, end in progress.checking.items() if end > now}
        progress.unsaved = {key: end for key, end in progress.unsaved.items() if end > now}
        if 0 < progress.locked_until_ms <= now:
            progress.failures = progress.locked_until_ms = 0
        return progress

    def is_ahead_of(self, row: Row) -> bool:
        """Whether this may hold verdicts that the row does not show."""
        if self.unsaved or (self.saves and self.schema != row.schema):
            return True
        skew = CLOCK_SKEW_MS if get_store().store.shared and not get_store().down_since else 0
        return bool(self.saves) and row.snapshot_ms is not None and self.saved_ms >= row.snapshot_ms - skew

    def take_count(self, row: Row) -> None:
        self.failures, self.locked_until_ms, self.schema = row.failures, row.locked_until_ms, row.schema

    def note_saved(self, schema: str, attempt_id: str = "") -> None:
        self.unsaved.pop(attempt_id, None)
        self.saves, self.saved_ms, self.schema = self.saves + 1, now_ms(), schema

    def clear(self, schema: str) -> None:
        self.failures, self.locked_until_ms, self.unsaved = 0, 0, {}
        self.note_saved(schema)


def _name(account: str) -> str:
    return f"sign-in:{salted_hmac('ratelimits.sign-in', account, algorithm='sha256').hexdigest()[:32]}"


def _in_store(work: Callable[[Store], T]) -> T:
    """In the first store that answers. The last is this process's memory."""
    for each in all_stores():
        with suppress(StoreError):
            return each.call(work)
    raise StoreError("No store can be reached.")


def read(*accounts: str) -> dict[str, Progress]:
    found = _in_store(lambda store: store.read([*map(_name, accounts)]))
    return {account: Progress.load(data, now_ms()) for account, data in zip(accounts, found, strict=True)}


def update(account: str, change: Callable[[Progress], T]) -> T:
    """Change an account's progress atomically. Returns what ``change`` did.

    ``change`` may be called several times, and on another thread.
    """
    results: list[T] = []

    def edit(data: bytes | None) -> bytes:
        progress = Progress.load(data, now_ms())
        results.append(change(progress))
        return json.dumps(vars(progress), separators=(",", ":")).encode()

    _in_store(lambda store: store.edit(_name(account), edit, KEEP_SECONDS))
    return results[-1]
