"""The arithmetic of budgets. ``stores/redis/ledger.lua`` is its twin, step for step: change both together.

Times and lengths of time are in milliseconds.
"""

import math
import struct
from collections.abc import Sequence
from datetime import UTC, datetime
from itertools import groupby

from ratelimits.core.orders import LEASE, NEVER, Action, Order, Verdict, Window

DAY_MS = 86_400_000
EXACT_CHARGES = 5000  # Past this many entries, expiries are rounded up so that charges share them.
ROUNDING_STEPS = 2500  # In each period.
MOST_USED = 2**47  # Amendments, and refusals that count, stop here, which keeps every sum exact in Lua's floats.
SHORT_WAIT = 1000  # What we tell a caller who waits for work in progress.
LONGEST_DEBT = 732 * DAY_MS  # No bucket takes longer than this to drain.

# What to keep under a key, and until when. No bytes means that the key can go.
Write = tuple[bytes, int]


def calendar_end(period: int, anchor: int, now: int) -> int:
    if anchor:
        return now - (now - anchor) % period + period
    if period <= 7 * DAY_MS:
        return now - (now + 3 * DAY_MS) % period + period  # 1970 began on a Thursday; weeks begin on Monday.
    today = datetime.fromtimestamp(now // 1000, UTC)
    next_month = datetime(today.year + today.month // 12, today.month % 12 + 1, 1, tzinfo=UTC)
    return int(next_month.timestamp()) * 1000


def _bytes_needed(number: int) -> int:
    return (number.bit_length() + 7) // 8


class Ledger:
    """The charges of one budget, in the order that they expire.

    Each entry is a gap, which is the time since the previous expiry, and an amount. All entries have the same width.
    Those from ``first`` up to ``stop`` are live. There is spare room at the end, so a long one mostly changes in place.
    """

    HEAD = struct.Struct("<qqqqqHHBB")

    def __init__(self, stored: bytes | None, now: int) -> None:
        head = self.HEAD.unpack_from(stored) if stored else None
        if not (stored and head) or head[2] <= now:  # Even the newest charge has expired.
            head = (0, now, now, 0, 0, 0, 0, 1, 1)
            stored = b""
        (
            self.used,
            self.oldest,  # The expiry of the first live entry.
            self.newest,  # That of the last.
            self.provisional,
            self.provisional_until,
            self.first,
            self.stop,
            self.gap_width,
            self.amount_width,
        ) = head
        self.entries = bytearray(stored[self.HEAD.size :])
        while self.used and self.oldest <= now:
            self._drop_oldest()

    def dump(self) -> Write:
        if not self.used:
            return b"", 0
        head = self.HEAD.pack(
            self.used,
            self.oldest,
            self.newest,
            self.provisional,
            self.provisional_until,
            self.first,
            self.stop,
            self.gap_width,
            self.amount_width,
        )
        return head + self.entries, self.newest

    def _entry(self, index: int) -> tuple[int, int]:
        """The gap and the amount."""
        size = self.gap_width + self.amount_width
        number = int.from_bytes(self.entries[index * size : index * size + size])
        base: int = 1 << 8 * self.amount_width
        return divmod(number, base)

    def _put(self, index: int, gap: int, amount: int) -> None:
        size = self.gap_width + self.amount_width
        may_grow = not self.first and index < 64  # A short ledger with nothing to drop needs no repacking.
        is_full = not may_grow and index * size >= len(self.entries)
        is_too_wide = gap >> 8 * self.gap_width or amount >> 8 * self.amount_width
        if is_full or is_too_wide:
            index -= self.first
            self._repack(max(self.gap_width, _bytes_needed(gap)), max(self.amount_width, _bytes_needed(amount)))
            size = self.gap_width + self.amount_width
        self.entries[index * size : index * size + size] = (gap << 8 * self.amount_width | amount).to_bytes(size)

    def _repack(self, gap_width: int, amount_width: int) -> None:
        """Drop expired entries, widen the fields if asked, and make room."""
        size = gap_width + amount_width
        count = self.stop - self.first
        if size == self.gap_width + self.amount_width:
            self.entries = self.entries[self.first * size : self.stop * size]
        else:
            live = map(self._entry, range(self.first, self.stop))
            self.entries = bytearray().join((gap << 8 * amount_width | amount).to_bytes(size) for gap, amount in live)
        self.entries += bytes((1 + count // 64) * size)
        self.first = 0
        self.stop = count
        self.gap_width = gap_width
        self.amount_width = amount_width

    def _drop_oldest(self) -> None:
        _, amount = self._entry(self.first)
        self.used -= amount
        self.first += 1
        gap, _ = self._entry(self.first)
        self.oldest += gap

    def cut(self, expiry: int) -> list[tuple[int, int]]:
        """Take off the charges that expire at this time or later. Returns each expiry and amount, the last first."""
        later = []
        while self.used and self.newest >= expiry:
            gap, amount = self._entry(self.stop - 1)
            later.append((self.newest, amount))
            self.stop -= 1
            self.newest -= gap
            self.used -= amount
        return later

    def append(self, expiry: int, cost: int) -> int:
        """Add a charge and return its receipt. One made on a slow clock expires with the newest."""
        if not self.used:
            self.oldest = self.newest = expiry
        if self.used and expiry <= self.newest:
            gap, amount = self._entry(self.stop - 1)
            self._put(self.stop - 1, gap, amount + cost)
        else:
            self._put(self.stop, expiry - self.newest, cost)
            self.stop += 1
            self.newest = expiry
        self.used += cost
        return int(self.newest)

    def _rounded(self, expiry: int, order: Order) -> int:
        if self.stop - self.first < EXACT_CHARGES:
            return expiry
        return expiry + -expiry % math.ceil(order.period / ROUNDING_STEPS)

    def add(self, order: Order, cost: int, at: int) -> int:
        """Make a charge at this time, and return its receipt. The windows differ only in when it expires."""
        period = order.period
        if order.window is Window.SLIDING:
            expiry = (at * 6 // period * period + 5) // 6 + period
        elif order.window is Window.FIXED and self.used and self.newest > at:
            expiry = self.newest
        elif order.window is Window.CALENDAR:
            expiry = calendar_end(period, order.anchor, at)
        else:
            expiry = self._rounded(at + period, order)
        # If the billing day has moved, earlier charges must not outlast it. A whole number of periods is no move:
        # that is a charge that waits, or one made on a faster clock.
        if order.anchor and expiry < self.newest and (self.newest - expiry) % period:
            cost += self.used
            self.cut(0)
        return self.append(expiry, cost)

    def amend(self, order: Order, change: int, now: int) -> int:
        """Change the amount of the charge with the order's receipt. Returns its receipt.

        If there is no such charge any more, a refund does nothing and an addition is a new charge.
        """
        change = min(change, max(MOST_USED - self.used, 0))
        receipt = order.receipt
        if receipt <= now or not change:
            return self.add(order, change, now) if change > 0 else receipt
        index = self.stop - 1
        expiry = self.newest
        while index > self.first and expiry > receipt:
            gap, _ = self._entry(index)
            index -= 1
            expiry -= gap
        if self.used and expiry == receipt:
            gap, amount = self._entry(index)
            change = max(change, -amount)
            self._put(index, gap, amount + change)
            self.used += change
            # Neither end may be an empty entry, since the ends say when the budget has room and is reset.
            while self.used and self._entry(self.stop - 1)[1] == 0:
                self.cut(self.newest)
            while self.used and self._entry(self.first)[1] == 0:
                self._drop_oldest()
        elif change > 0 and self.used and order.window is Window.FIXED:  # There is one window at a time.
            receipt = self.append(self.newest, change)
        elif change > 0:  # Its entry went when it came to nothing, so it is put back in its place.
            receipt = self._rounded(receipt, order)
            later = self.cut(receipt)
            self.append(receipt, change)
            for expiry, amount in reversed(later):
                self.append(expiry, amount)
        return receipt

    def fits_at(self, order: Order, cost: int) -> int:
        """When enough will have expired for the cost, walking from whichever end is nearer."""
        allowed = order.capacity - cost
        if self.used - allowed <= allowed:
            index = self.first
            expiry = self.oldest
            left = self.used - self._entry(index)[1]
            while left > allowed:
                index += 1
                gap, amount = self._entry(index)
                expiry += gap
                left -= amount
        else:
            index = self.stop - 1
            expiry = self.newest
            gap, kept = self._entry(index)
            while kept <= allowed:
                index -= 1
                expiry -= gap
                gap, amount = self._entry(index)
                kept += amount
        return int(expiry)


class Bucket:
    """A token bucket. Its level counts tokens times the period, so it drains by ``amount`` each millisecond.

    As in a ledger, ``newest`` is when it will be empty. A receipt is when its charge will have drained.
    """

    HEAD = struct.Struct("<dqqqq")
    OVERDRAWN = -1  # Stored in place of `provisional_until`: what is above the capacity is a debt, and must all drain.

    def __init__(self, stored: bytes | None, order: Order, now: int) -> None:
        head = self.HEAD.unpack(stored) if stored else (0.0, now, now, 0, 0)
        level, at, empty_at, self.provisional, provisional_until = head
        self.provisional_until = max(provisional_until, 0)
        self.full_level = float(order.capacity) * order.period
        if provisional_until != self.OVERDRAWN:
            # After a lower rate takes over, it may be more than full. It is still empty within one refill.
            empty_at = min(empty_at, at + math.ceil(self.full_level / order.amount))
        if empty_at <= now:
            level = 0.0
            at = empty_at = now
        self.at: int = max(at, now)
        self._set_level(level - float(self.at - at) * order.amount, order, empty_at)
        self.is_overdrawn = provisional_until == self.OVERDRAWN and self.level > self.full_level

    def dump(self) -> Write:
        if not self.used:
            return b"", 0
        provisional_until = self.OVERDRAWN if self.is_overdrawn else self.provisional_until
        return self.HEAD.pack(self.level, self.at, self.newest, self.provisional, provisional_until), self.newest

    def _set_level(self, level: float, order: Order, empty_by: int) -> None:
        self.level = max(0.0, level)
        self.used = min(math.ceil(self.level / order.period), order.capacity)
        self.newest = min(self.at + math.ceil(self.level / order.amount), empty_by)

    def _overfill(self, extra: float, order: Order) -> int:
        """Raise the level, whether or not there is room. Returns the time that the extra takes to drain."""
        extra = min(extra, float(self.at + LONGEST_DEBT - self.newest) * order.amount)
        span = math.ceil(extra / order.amount)
        self._set_level(self.level + extra, order, self.newest + span)
        self.is_overdrawn = self.level > self.full_level
        return span

    def add(self, order: Order, cost: int, at: int) -> int:
        extra = float(cost) * order.period
        if at > self.at:  # A charge that waits until then must not drain sooner, whichever limit it waits for.
            idle = max(float(at - self.at - 1) * order.amount - self.level, 0)
            self._overfill(idle + extra, order)
        elif self.level < self.full_level:
            self._set_level(min(self.level + extra, self.full_level), order, self.at + LONGEST_DEBT)
        return self.newest

    def amend(self, order: Order, change: int, now: int) -> int:
        """Add to the charge, or take back as much of it as has not drained yet."""
        if change > 0:
            drained_at = max(order.receipt or self.newest, self.at)
            return drained_at + self._overfill(float(change) * order.period, order)
        undrained = float(max(order.receipt - self.at, 0)) * order.amount
        taken = min(float(-change) * order.period, undrained)
        self._set_level(self.level - taken, order, self.newest)
        return order.receipt - math.floor(taken / order.amount)

    def fits_at(self, order: Order, cost: int) -> int:
        excess = self.level - float(order.capacity - cost) * order.period
        return min(self.at + max(math.ceil(excess / order.amount), 1), self.newest)


Stage = list[tuple[Order, Ledger | Bucket]]
_MUST_FIT = (Action.CHARGE, Action.PEEK)


def run(orders: Sequence[Order], stored: Sequence[bytes | None], now: int) -> tuple[list[Verdict], dict[int, Write]]:
    """Carry out the orders on what their keys hold. Returns the verdicts, and the writes by position."""
    verdicts: list[Verdict] = []
    writes: dict[int, Write] = {}
    opened = [(order, _open(order, stored[position], now)) for position, order in enumerate(orders)]
    is_one_stage = orders[0].stage == orders[-1].stage
    stages = [opened] if is_one_stage else [list(stage) for _, stage in groupby(opened, lambda pair: pair[0].stage)]
    for stage in stages:
        if not _run_stage(stage, now, verdicts, writes):
            break
    return verdicts, writes


def _open(order: Order, stored: bytes | None, now: int) -> Ledger | Bucket:
    if order.action is Action.CLEAR:
        stored = None
    ledger = Bucket(stored, order, now) if order.window is Window.BUCKET else Ledger(stored, now)
    if order.ahead_of and order.action is Action.PEEK and isinstance(ledger, Ledger):
        ledger.cut(order.ahead_of)
    # A charge that nobody amended within a lease was made by a worker that died, and stays.
    ledger.provisional = min(ledger.provisional, ledger.used) if now < ledger.provisional_until else 0
    return ledger


def _run_stage(stage: Stage, now: int, verdicts: list[Verdict], writes: dict[int, Write]) -> bool:
    """Make all of its charges, or else only those that count although refused. Returns whether it was admitted."""
    start = _start(stage, now) if stage[0][0].max_wait else 0
    refusing = [] if start else [order for order, ledger in stage if _is_too_much(order, ledger)]
    is_admitted = not refusing or all(order.shadow for order in refusing)
    for order, ledger in stage:
        own_refusals = [other for other in refusing if other.policy == order.policy] if refusing else ()
        refused = bool(own_refusals) and _is_too_much(order, ledger)
        busy = refused and _is_busy(order, ledger, order.cost)
        receipt = 0
        if own_refusals:
            if _counts_refusal(order, ledger, own_refusals):
                ledger.add(order, order.cost, now)
                writes[len(verdicts)] = ledger.dump()
        elif order.action not in _MUST_FIT:
            receipt = _amend(order, ledger, now)
            writes[len(verdicts)] = ledger.dump()
        elif is_admitted and order.cost and order.action is Action.CHARGE:
            if order.provisional:
                ledger.provisional += order.cost
                ledger.provisional_until = now + LEASE
            receipt = ledger.add(order, order.cost, start if start and order.window is not Window.AT_ONCE else now)
            writes[len(verdicts)] = ledger.dump()
        reset_at = ledger.newest if ledger.used else now
        if ledger.used and order.window is Window.AT_ONCE:
            reset_at = now + SHORT_WAIT
        provisional = min(ledger.provisional, ledger.used)
        wait = _wait(order, ledger, now)
        verdicts.append(Verdict(refused, busy, ledger.used, provisional, wait, reset_at, receipt, max(start - now, 0)))
    return is_admitted


def _is_too_much(order: Order, ledger: Ledger | Bucket) -> bool:
    return bool(order.cost and ledger.used + order.cost > order.capacity and order.action in _MUST_FIT)


def _is_busy(order: Order, ledger: Ledger | Bucket, cost: int) -> bool:
    """Whether the cost would fit but for work in progress."""
    finished = 0 if order.window is Window.AT_ONCE else ledger.used - ledger.provisional
    return bool(finished + cost <= order.capacity)


def _start(stage: Stage, now: int) -> int:
    """When the stage will fit, or 0 if that is too late or depends on work in progress.

    A charge that waits is made now for that time, so those who come later queue behind it.
    """
    start = now
    for order, ledger in stage:
        if not _is_too_much(order, ledger):
            continue
        if order.cost > order.capacity or order.window is Window.AT_ONCE:
            return 0
        longest = min(order.max_wait, SHORT_WAIT) if _is_busy(order, ledger, order.cost) else order.max_wait
        fits_at = ledger.fits_at(order, order.cost)
        if fits_at > now + longest:
            return 0
        start = max(start, fits_at)
    return start


def _counts_refusal(order: Order, ledger: Ledger | Bucket, own_refusals: Sequence[Order]) -> bool:
    """Not if a peek refuses, as one at a ban does, or if the request could never have passed."""
    if not (order.count_refused and order.cost and order.action is Action.CHARGE):
        return False
    if order.window is Window.AT_ONCE or ledger.used >= MOST_USED:
        return False
    return all(other.action is Action.CHARGE and other.cost <= other.capacity for other in own_refusals)


def _amend(order: Order, ledger: Ledger | Bucket, now: int) -> int:
    """Carry out an order whose cost need not fit. Returns the receipt of its charge."""
    if order.action is Action.CLEAR:
        return 0
    if order.was_provisional:
        ledger.provisional -= order.old_cost
    if order.provisional:
        ledger.provisional += order.cost
        ledger.provisional_until = now + LEASE
    ledger.provisional = max(ledger.provisional, 0)
    if order.action is Action.RENEW:
        ledger.amend(order, -order.cost, now)
        return ledger.add(order, order.cost, now)
    if order.cost == order.old_cost:
        return order.receipt
    return ledger.amend(order, order.cost - order.old_cost, now)


def _wait(order: Order, ledger: Ledger | Bucket, now: int) -> int:
    cost = order.cost if order.action in _MUST_FIT else 1
    if not cost or ledger.used + cost <= order.capacity:
        return 0
    if cost > order.capacity:
        return NEVER
    if order.window is Window.AT_ONCE:
        return SHORT_WAIT
    wait = ledger.fits_at(order, cost) - now
    return min(wait, SHORT_WAIT) if _is_busy(order, ledger, cost) else wait
