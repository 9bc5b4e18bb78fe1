"""What the store knows of an account: the attempts being checked, and the verdicts that the database may not show yet.

Every worker that shares the store sees this at once, whatever transaction it is in. So nothing here waits for the
database, and the database's row counts again as soon as it is known to be up to date.
"""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple, Self, TypeVar

from django.utils.crypto import salted_hmac

from ratelimits.lockout.counters import Row
from ratelimits.stores import all_stores, get_store
from ratelimits.stores.base import Store, StoreError
from ratelimits.utils.caches import BoundedDict
from ratelimits.utils.clock import now_ms

LEASE_MS = 45_000  # How long the attempt of a killed worker stays in the way.
STALLED_MS = 3_000  # Checks that have lasted this long may belong to killed workers.
WAITER_LEASE_MS = 1_000  # A waiter renews this with each try, so it need not say when it leaves.
KEEP_SECONDS = 15 * 60
CLOCK_SKEW_MS = 15_000  # Allowed between machines that share a store.
_MOST_CANCELLED = 100
_SUCCESS = "+"  # Before the id of an unsaved verdict that is not a failure.

T = TypeVar("T")
Save = tuple[int, int]  # The ``saves`` and ``saved_ms`` of a `Progress`, which together tell one save from another.
NO_SAVE = (0, 0)
# The last save that this process has seen of each account. A row that is read afterwards shows that save. So unless the
# store knows of a later one, the row is up to date, and the store need not be asked before the row is read.
last_saves = BoundedDict[str, Save]()


class Failure(NamedTuple):
    number: int  # 1 for the account's first failure.
    locked_until_ms: int
    began_lock: bool


@dataclass
class Progress:
    """Stored as JSON under these names."""

    failures: int = 0
    locked_until_ms: int = 0
    # The attempts being checked, and those whose verdict is still to be saved: when the lease of each ends, by its id.
    checking: dict[str, int] = field(default_factory=dict)
    unsaved: dict[str, int] = field(default_factory=dict)
    cancelled: list[str] = field(default_factory=list)  # Unsaved failures that a success or an unlock has cleared.
    waiter: str = ""  # The one attempt that may wait for stalled checks.
    waiter_until_ms: int = 0
    saves: int = 0  # How often the row has been written.
    saved_ms: int = 0  # When it was last written.
    schema: str | None = None  # Whose table the count came from. None until it has come from any.

    @classmethod
    def load(cls, data: bytes | None) -> Self:
        """Without what has expired. Corrupt data reads as no progress."""
        try:
            progress = cls(**json.loads(data or b"{}"))
        except (ValueError, TypeError):
            return cls()
        now = now_ms()
        for leases in (progress.checking, progress.unsaved):
            for attempt_id, end in list(leases.items()):
                if end <= now:
                    del leases[attempt_id]
        if 0 < progress.locked_until_ms <= now:
            progress.failures = 0
            progress.locked_until_ms = 0
        return progress

    def is_ahead_of(self, row: Row) -> bool:
        """Whether this may hold verdicts that the row does not show."""
        if self.unsaved:
            return True
        if not self.saves:
            return False
        if self.schema != row.schema:  # They were saved to another tenant's table.
            return True
        if row.snapshot_ms is None:
            return False
        store = get_store()
        skew = CLOCK_SKEW_MS if store.store.shared and not store.down_since else 0
        return self.saved_ms >= row.snapshot_ms - skew

    def take_count(self, row: Row) -> None:
        self.failures = row.failures
        self.locked_until_ms = row.locked_until_ms
        self.schema = row.schema

    def start(self, attempt_id: str, row: Row, known_save: Save) -> Self | None:
        """Add the attempt to ``checking`` if there is room. None if the row may be older than the last save."""
        self.checking.pop(attempt_id, None)
        if not self.is_ahead_of(row):
            if (self.saves, self.saved_ms) != known_save:
                return None
            self.take_count(row)
        now = now_ms()
        # With no attempt in progress there is room: a lowered limit must not leave an account shut but unlocked.
        has_room = not self.checking or self.failures + len(self.checking) < row.rule.max_failed_attempts
        if has_room and not self.locked_until_ms:
            self.checking[attempt_id] = now + LEASE_MS
        elif self.waiter == attempt_id or self.waiter_until_ms <= now:
            self.waiter = attempt_id
            self.waiter_until_ms = now + WAITER_LEASE_MS
        return self

    def may_wait(self, attempt_id: str) -> bool:
        """Whether an attempt that found no room may try again.

        While checks keep starting, every attempt soon has its turn. Once they have stalled, waiters would only hold
        the site's workers. One may still wait, in case the checks are merely slow.
        """
        last_start_ms = max(self.checking.values()) - LEASE_MS
        is_stalled = now_ms() - last_start_ms >= STALLED_MS
        return not is_stalled or self.waiter == attempt_id

    def release(self, attempt_id: str, row: Row) -> None:
        """Give the attempt's slot back."""
        self.checking.pop(attempt_id, None)
        if self.schema is None:  # The store has lost the account meanwhile, or another store has taken its place.
            self.take_count(row)

    def fail(self, attempt_id: str, row: Row) -> Failure:
        self.release(attempt_id, row)
        self.failures += 1
        self.unsaved[attempt_id] = now_ms() + LEASE_MS
        begins_lock = self.failures >= row.rule.max_failed_attempts and not self.locked_until_ms
        if begins_lock:
            self.locked_until_ms = now_ms() + row.rule.minutes * 60_000
        return Failure(self.failures, self.locked_until_ms, begins_lock)

    def succeed(self, attempt_id: str, row: Row) -> int:
        """Returns how many failures are to be taken off the row."""
        self.release(attempt_id, row)
        saved_failures = self._clear()
        if saved_failures:
            self.unsaved[_SUCCESS + attempt_id] = now_ms() + LEASE_MS
        return saved_failures

    def unlock(self, schema: str) -> None:
        self._clear()
        self.note_saved("", schema)

    def _clear(self) -> int:
        """Returns how many of the cleared failures had been saved. The others now never will be."""
        for attempt_id in list(self.unsaved):
            if not attempt_id.startswith(_SUCCESS):
                del self.unsaved[attempt_id]
                self.cancelled.append(attempt_id)
                self.failures -= 1
        del self.cancelled[:-_MOST_CANCELLED]
        saved_failures = max(self.failures, 0)
        self.failures = 0
        self.locked_until_ms = 0
        return saved_failures

    def note_saved(self, attempt_id: str, schema: str) -> None:
        self.unsaved.pop(attempt_id, None)
        self.unsaved.pop(_SUCCESS + attempt_id, None)
        self.saves += 1
        self.saved_ms = now_ms()
        self.schema = schema

    def keep_unsaved(self, attempt_id: str) -> None:
        """The database has refused this failure, so the store must count it for longer."""
        if attempt_id in self.unsaved:
            self.unsaved[attempt_id] = max(now_ms() + KEEP_SECONDS * 1000, self.locked_until_ms)


@lru_cache
def store_name(account: str) -> str:
    return f"sign-in:{salted_hmac('ratelimits.sign-in', account, algorithm='sha256').hexdigest()[:32]}"


def in_store(work: Callable[[Store], T]) -> T:
    """In the first store that answers. The last is this process's memory."""
    for store in all_stores():
        with suppress(StoreError):
            return store.call(work)
    raise StoreError("No store can be reached.")


def read(*accounts: str) -> list[Progress]:
    names = [store_name(account) for account in accounts]
    return [Progress.load(data) for data in in_store(lambda store: store.read(names))]


def update(account: str, method: Callable[..., T], *args: Any) -> T:
    """Call a method of `Progress` on the account's, atomically, and return its result.

    The store calls `edit` again if another worker has got in between, so only the last call counts.
    """
    calls = []

    def edit(data: bytes | None) -> bytes:
        progress = Progress.load(data)
        calls.append((progress, method(progress, *args)))
        return json.dumps(vars(progress)).encode()

    in_store(lambda store: store.edit(store_name(account), edit, KEEP_SECONDS))
    progress, result = calls[-1]
    last_saves[account] = (progress.saves, progress.saved_ms)
    return result
