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
STALLED_MS = 3_000  # Checks that have lasted this long may belong to killed workers.
WAITER_LEASE_MS = 1_000  # A waiter renews this with each try, so it need not say when it leaves.
KEEP_SECONDS = 15 * 60
CLOCK_SKEW_MS = 15_000  # Allowed between machines that share a store.
_SUCCESS = "+"  # Before the id of an unsaved verdict that is not a failure.

T = TypeVar("T")
Save = tuple[int, int]  # Its number and time.
NO_SAVE = (0, 0)
# By account, as this process last saw it. Most accounts have had none lately, so the store is not asked first.
last_saves: dict[str, Save] = {}


@dataclass
class Progress:
    failures: int = 0
    locked_until_ms: int = 0
    # The attempts being checked, and those whose verdict is still to be saved: when the lease of each ends, by its id.
    checking: dict[str, int] = field(default_factory=dict)
    unsaved: dict[str, int] = field(default_factory=dict)
    cancelled: list[str] = field(default_factory=list)  # Unsaved failures that a success or an unlock has cleared.
    waiter: str = ""  # The one attempt that may wait for stalled checks.
    waiter_until_ms: int = 0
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

    def start(self, attempt_id: str, row: Row, known_save: Save) -> Self | None:
        """Add the attempt to ``checking`` if there is room. None if the row may be older than the last save."""
        self.checking.pop(attempt_id, None)
        if not self.is_ahead_of(row):
            if (self.saves, self.saved_ms) != known_save:
                return None
            self.take_count(row)
        # With no attempt in progress there is room: a lowered limit must not leave an account shut but unlocked.
        has_room = not self.checking or self.failures + len(self.checking) < row.rule.max_failed_attempts
        if has_room and not self.locked_until_ms:
            self.checking[attempt_id] = now_ms() + LEASE_MS
        elif self.waiter == attempt_id or self.waiter_until_ms <= now_ms():
            self.waiter = attempt_id
            self.waiter_until_ms = now_ms() + WAITER_LEASE_MS
        return self

    def may_wait(self, attempt_id: str) -> bool:
        """Whether an attempt that found no room may try again.

        While checks keep starting, every attempt soon has its turn. Once they have stalled, waiters would only hold
        the site's workers. One may still wait, in case the checks are merely slow.
        """
        last_start_ms = max(self.checking.values()) - LEASE_MS
        is_stalled = now_ms() - last_start_ms >= STALLED_MS
        return not is_stalled or self.waiter == attempt_id

    def end(self, attempt_id: str, row: Row) -> None:
        self.checking.pop(attempt_id, None)
        if self.schema is None:  # The store has lost the account, or another has taken its place.
            self.take_count(row)

    def fail(self, attempt_id: str, row: Row) -> tuple[int, int, bool]:
        """Returns the failures, the end of the lock or 0, and whether this failure began that lock."""
        self.end(attempt_id, row)
        self.failures += 1
        self.unsaved[attempt_id] = now_ms() + LEASE_MS
        if locks := self.failures >= row.rule.max_failed_attempts and not self.locked_until_ms:
            self.locked_until_ms = now_ms() + row.rule.minutes * 60_000
        return self.failures, self.locked_until_ms, locks

    def succeed(self, attempt_id: str, row: Row) -> int:
        """Returns how many failures are to be taken off the row."""
        self.end(attempt_id, row)
        if saved := self.clear():
            self.unsaved[_SUCCESS + attempt_id] = now_ms() + LEASE_MS
        return saved

    def clear(self) -> int:
        """Returns how many of the cleared failures had been saved."""
        waiting = [key for key in self.unsaved if not key.startswith(_SUCCESS)]
        saved = max(self.failures - len(waiting), 0)
        self.failures, self.locked_until_ms, self.cancelled = 0, 0, (self.cancelled + waiting)[-100:]
        self.unsaved = {key: end for key, end in self.unsaved.items() if key not in waiting}
        return saved

    def unlock(self, schema: str) -> None:
        self.clear()
        self.note_saved(schema)

    def note_saved(self, schema: str, attempt_id: str = "") -> None:
        self.unsaved = {key: end for key, end in self.unsaved.items() if key.removeprefix(_SUCCESS) != attempt_id}
        self.saves, self.saved_ms, self.schema = self.saves + 1, now_ms(), schema

    def keep_unsaved(self, attempt_id: str) -> None:
        """The database has refused this failure, so the store must count it for longer."""
        if attempt_id in self.unsaved:
            self.unsaved[attempt_id] = max(now_ms() + KEEP_SECONDS * 1000, self.locked_until_ms)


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
    saves: list[Save] = []

    def edit(data: bytes | None) -> bytes:
        progress = Progress.load(data, now_ms())
        results.append(change(progress))
        saves.append((progress.saves, progress.saved_ms))
        return json.dumps(vars(progress), separators=(",", ":")).encode()

    _in_store(lambda store: store.edit(_name(account), edit, KEEP_SECONDS))
    if len(last_saves) >= 10_000:
        last_saves.clear()
    last_saves[account] = saves[-1]
    return results[-1]
