"""Moving a count: taking it out of one store or key, and adding it to what another holds."""

import math
from collections import Counter
from contextlib import suppress
from functools import partial

from ratelimits.core.ledger import Bucket, Ledger, Write
from ratelimits.stores.base import Store, StoreDown, StoreError
from ratelimits.stores.failover import FailoverStore

# Version 0.2 copied counts and left them in place. Under this and a budget's key, it noted what it had copied.
COPIED = "copied:"


def move(key: str, source: Store, target: Store, *, new_key: str = "", note: str = COPIED) -> bool:
    """Returns whether there was a count. Taking it is atomic, so however many processes try, it is added once."""
    value, source_note = source.update_budgets([key, COPIED + key], _take)
    if not value:
        return False
    new_key = new_key or key
    try:
        target.update_budgets([new_key, note + new_key], partial(_add, value, source_note))
    except StoreDown:
        source.update_budgets([key, COPIED + key], partial(_add, value, None))
        raise
    return True


def move_found(keys: list[str], source: FailoverStore, target: FailoverStore) -> bool:
    """For a request, which goes on if a store is unavailable. Returns whether any of the keys had a count."""
    is_moved = False
    with suppress(StoreError):
        found = source.call(lambda store: store.read(keys))
        for key, value in zip(keys, found, strict=True):
            if value:
                is_moved |= move(key, source.store, target.store)
    return is_moved


def _take(stored: list[bytes | None], now: int) -> tuple[list[bytes | None], dict[int, Write]]:
    return stored, {position: (b"", now) for position, value in enumerate(stored) if value}


def _add(
    value: bytes, source_note: bytes | None, stored: list[bytes | None], now: int
) -> tuple[None, dict[int, Write]]:
    held, target_note = stored
    total = _sum_buckets if len(value) == Bucket.HEAD.size else _sum_ledgers
    # The later of the two notes is what both stores have. An empty budget has been flushed since, and has none of it.
    in_both, _ = total(target_note, source_note if held else None, target_note, now)
    return None, {0: total(held, value, in_both, now), 1: (b"", now)}


def _sum_ledgers(held: bytes | None, new: bytes | None, in_both: bytes | None, now: int) -> Write:
    def by_expiry(value: bytes | None) -> Counter[int]:
        return Counter(dict(Ledger(value, now).cut(0)))

    total = Ledger(None, now)
    charges = by_expiry(held) + (by_expiry(new) - by_expiry(in_both))
    for expiry, cost in sorted(charges.items()):
        total.append(expiry, cost)  # Its receipt still finds a charge, since the expiry is exact.
    return total.dump()


def _sum_buckets(held: bytes | None, new: bytes | None, in_both: bytes | None, now: int) -> Write:
    heads = [Bucket.HEAD.unpack(value) if value else (0, 0, 0, 0, 0) for value in (held, new, in_both)]
    now = max(now, *(at for _, at, _, _, _ in heads))  # A clock may have been ahead.
    levels = []
    spans = []  # How long each takes to drain.
    for level, at, empty_at, _, _ in heads:
        spans.append(max(empty_at - now, 0))
        levels.append(level * spans[-1] / max(empty_at - at, 1))
    level = levels[0] + max(levels[1] - levels[2], 0)
    empty_at = now + math.ceil(spans[0] + max(spans[1] - spans[2], 0))
    debt = Bucket.OVERDRAWN if any(head[-1] == Bucket.OVERDRAWN for head in heads[:2]) else 0
    return Bucket.HEAD.pack(level, now, empty_at, 0, debt), empty_at
