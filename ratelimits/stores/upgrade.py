"""Carrying counts over: from where version 0.1 kept them, and between the cache and the database store."""

import math
import sqlite3
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from django.core.cache import caches
from django.db import connections, router

from ratelimits.core.ledger import DAY, OVERDRAWN, Bucket, Ledger, Write
from ratelimits.core.orders import AT_ONCE, CHARGE, GIVE_BACK, Order
from ratelimits.stores.base import FORMAT, PROBE, Change, LockingStore, Store, StoreError, sealed, unsealed
from ratelimits.stores.failover import FailoverStore
from ratelimits.stores.sqlite import SCHEMA
from ratelimits.stores.sqlite_file import parts, prepare
from ratelimits.utils.aio import run_sync
from ratelimits.utils.clock import now_ms
from ratelimits.utils.log import logger
from ratelimits.utils.threads import Job

T = TypeVar("T")
# A name for the place that the old counts are in, and the counts.
OldCounts = tuple[str, dict[str, bytes]]

NOTE = "copied:"  # Before a budget's key: what the other store held when it was last copied from.
_LOCK = Order(CHARGE, AT_ONCE, 1, 1, 2000)
_BATCH = 25
_PATIENCE = 2.0  # Seconds that a process's first calls wait for the old counts to be read.


def read_file(path: Path) -> OldCounts:
    prepare(path)
    with closing(sqlite3.connect(path, isolation_level=None)) as file:
        file.executescript(f"{SCHEMA} CREATE TABLE IF NOT EXISTS origin AS SELECT hex(randomblob(8));")
        rows = file.execute("SELECT key, CAST(value AS BLOB) FROM counts_rl1 WHERE sweep_at > ?", [now_ms()])
        return file.execute("SELECT * FROM origin").fetchone()[0], dict(rows)


def remove_file(path: Path) -> None:
    """Unless workers of the old version may still be counting in it."""
    with suppress(FileNotFoundError):
        if time.time() - path.stat().st_mtime > 3600 and not parts(path)[0].exists():
            path.unlink()


def read_cache(alias: str) -> OldCounts:
    cache = caches.create_connection(alias)
    model = cache.cache_model_class  # type: ignore[attr-defined]
    database, table = connections[router.db_for_write(model)], model._meta.db_table
    with closing(database), database.cursor() as cursor:
        if table not in database.introspection.table_names(cursor):
            return "cache", {}
        cursor.execute(f"SELECT cache_key FROM {database.ops.quote_name(table)} WHERE cache_key LIKE '%{FORMAT}%'")
        keys = [FORMAT + key.partition(FORMAT)[2] for (key,) in cursor.fetchall()]
        found = [each for at in range(0, len(keys), 500) for each in cache.get_many(keys[at : at + 500]).items()]
    return "cache", {key.removeprefix(FORMAT): value for key, value in found if isinstance(value, bytes)}


class UpgradedStore(LockingStore):
    """Adds the old counts to a store: all of them in the background, and before that any that a call needs.

    The store notes what it took in the same write, so each count is added once however many processes try.
    """

    def __init__(self, store: LockingStore, read: Callable[[], OldCounts], done: Callable[[], None]) -> None:
        super().__init__()
        self.description, self.reach, self.shared = store.description, store.reach, store.shared
        self.run_ledger = store.run_ledger
        self._store, self._read, self._done = store, read, done
        self._origin = ""
        self._left: dict[str, bytes] = {}
        self._loaded, self._job = threading.Event(), Job("upgrade", 0, self._carry_all)

    def _carry_all(self) -> bool:
        try:
            if not self._origin:
                self._origin, self._left = self._read()
                self._loaded.set()
            keys = list(self._left)
            for at in range(0, len(keys), _BATCH):
                self._carry(keys[at : at + _BATCH])
            self._done()
        except StoreError:
            time.sleep(1)
            return True
        except Exception as error:  # Whatever is wrong with the old counts, the new ones go on.
            logger.warning("The counts of the version before cannot be carried over: %s", error)
            self._loaded.set()
        return False

    def _carry(self, keys: Sequence[str]) -> None:
        if not self._loaded.is_set():
            self._job.ask()
            self._loaded.wait(_PATIENCE)
            self._loaded.set()
        if old := {key: value for key in keys if (value := self._left.get(key))}:
            self._store.update([*old, *(f"from:{self._origin}:{key}" for key in old)], partial(_add, [*old.values()]))
            for key in old:
                self._left.pop(key, None)

    def update(self, keys: Sequence[str], change: Change[T], now: int = 0) -> T:
        self._carry(keys)
        return self._store.update(keys, change, now)

    def find(self, text: str, most: int) -> list[str] | None:
        self._carry([])
        self._carry([key for key in list(self._left) if text in key][:most])
        return self._store.find(text, most)


def _add(old: list[bytes], values: list[bytes | None], now: int) -> tuple[None, dict[int, Write]]:
    """``values`` are what the store holds for each old value, and then what it has taken of each before."""
    writes: dict[int, Write] = {}
    for at, (value, held, taken) in enumerate(zip(old, values, values[len(old) :], strict=False)):
        if value == taken:
            continue
        if budget := unsealed(value):
            total = _sum_buckets if len(budget) == Bucket.HEAD.size else _sum_ledgers
            merged, expiry = total(unsealed(held), budget, unsealed(taken), now)
            writes[at] = sealed(merged), expiry
        else:  # A document, such as an hour's activity.
            writes[at] = held or value, (expiry := now + 8 * DAY)
        writes[len(old) + at] = value, max(expiry, now + DAY)
    return None, writes


def copy_counts(key: str, source: FailoverStore, target: FailoverStore, *, lock_in: FailoverStore) -> None:
    """Add to the target's budget what only the source has. The source keeps it, for workers that still count there.

    The later of the two stores' notes is what they have in common, provided that copies take turns.
    """
    keys = [key, NOTE + key]
    total = _sum_buckets if key.partition("{")[0].endswith("b") else _sum_ledgers

    def add(values: list[bytes | None], now: int) -> tuple[None, dict[int, Write]]:
        held, note = map(unsealed, values)
        common = total(note, their_note, note, now)[0] if held else None  # With nothing held, it was flushed.
        sums = total(held, theirs, common, now), total(note, theirs, note, now)
        return None, {at: (sealed(value), expiry) for at, (value, expiry) in enumerate(sums)}

    with copying_lock(key, lock_in):
        theirs, their_note = map(unsealed, source.call(lambda store: store.update(keys, lambda found, _: (found, {}))))
        target.call(lambda store: store.update(keys, add))


def move_counts(store: Store, old_key: str, new_key: str) -> None:
    """Take a budget's count away and add it to another's. It takes two calls, since a cluster may keep them apart."""
    total = _sum_buckets if old_key.partition("{")[0].endswith("b") else _sum_ledgers

    def add(values: list[bytes | None], now: int) -> tuple[None, dict[int, Write]]:
        value, expiry = total(unsealed(values[0]), taken, None, now)
        return None, {0: (sealed(value), expiry)}

    if taken := store.update([old_key], lambda values, now: (unsealed(values[0]), {0: (b"", now)})):
        store.update([new_key], add)


@contextmanager
def copying_lock(key: str, store: FailoverStore) -> Iterator[None]:
    """It is a slot, so that of a worker that dies is soon free again."""
    lock = f"copying:{key}"
    while not (receipt := run_sync(store.run([(lock, _LOCK)], aio=False))[1][0][-1]):
        time.sleep(0.002)
    try:
        yield
    finally:
        run_sync(store.settle([(lock, _LOCK._replace(action=GIVE_BACK, receipt=receipt))], aio=False))


def _sum_ledgers(held: bytes | None, old: bytes | None, taken: bytes | None, now: int) -> Write:
    ours, new, had = (Counter(dict(Ledger(data, PROBE, now).cut(0))) for data in (held, old, taken))
    total = Ledger(None, PROBE, now)
    for expiry, cost in sorted((ours + (new - had)).items()):
        total.append(PROBE, expiry, cost)  # A charge is known again by its exact expiry.
    return total.dump()


def _sum_buckets(held: bytes | None, old: bytes | None, taken: bytes | None, now: int) -> Write:
    now = max([now, *(Bucket.HEAD.unpack(data)[1] for data in (held, old) if data)])  # A clock may have been ahead.

    def left(data: bytes | None) -> tuple[float, int]:
        """Its level now, and the time that this takes to drain."""
        level, at, empty_at, _, _ = Bucket.HEAD.unpack(data) if data else (0, 0, 0, 0, 0)
        return (level * (empty_at - now) / max(empty_at - at, 1), empty_at - now) if empty_at > now else (0, 0)

    level, span = (ours + max(new - had, 0) for ours, new, had in zip(left(held), left(old), left(taken), strict=True))
    debt = OVERDRAWN if any(data and Bucket.HEAD.unpack(data)[-1] == OVERDRAWN for data in (held, old)) else 0
    return Bucket.HEAD.pack(level, now, empty_at := now + math.ceil(span), 0, debt), empty_at
