"""The arithmetic of budgets. ``stores/redis/ledger.lua`` is its twin, step for step: change both together."""

import math
import struct
from collections.abc import Sequence
from datetime import UTC, datetime
from itertools import groupby

from ratelimits.core import orders as o
from ratelimits.core.orders import Order, Verdict

DAY = 86_400_000
EXACT_CHARGES = 5000  # Past this many entries, expiries are rounded up so that charges share them.
GROUPS = 2500
MOST_USED = 2**47  # Settling, and refusals that count, stop here, which keeps every sum exact in Lua's floats.
SHORT_WAIT = 1000  # What we tell a caller who waits for requests in progress.
LONGEST_DEBT = 732 * DAY  # No bucket takes longer than this to drain.
OVERDRAWN = -1  # As a bucket's `unsettled_until`: what is above its brim is a debt, which must all drain.

# What to keep under a key, and until when. No bytes means that the key can go.
Write = tuple[bytes, int]


def calendar_end(period: int, anchor: int, now: int) -> int:
    if anchor:
        return now - (now - anchor) % period + period
    if period <= 7 * DAY:
        return now - (now + 3 * DAY) % period + period  # 1970 began on a Thursday; weeks begin on Monday.
    today = datetime.fromtimestamp(now // 1000, UTC)
    return int(datetime(today.year + today.month // 12, today.month % 12 + 1, 1, tzinfo=UTC).timestamp()) * 1000


def _width(number: int) -> int:
    return (number.bit_length() + 7) // 8


class Ledger:
    """The charges of one budget, in the order that they expire.

    The tape holds fixed-width entries of (time since the previous expiry, amount); those from ``first`` up
    to ``stop`` are live. It has spare room at the end, so a long one mostly changes in place.
    """

    HEAD = struct.Struct("<qqqqqHHBB")
    before: int  # How much it held when it was opened, apart from charges that await an outcome.
    __slots__ = (
        "amount_width",
        "before",
        "first",
        "gap_width",
        "newest",
        "oldest",
        "stop",
        "tape",
        "unsettled",
        "unsettled_until",
        "used",
    )

    def __init__(self, data: bytes | None, order: Order, now: int) -> None:
        if not data or (head := self.HEAD.unpack_from(data))[2] <= now:
            head, data = (0, now, now, 0, 0, 0, 0, 1, 1), b""
        (
            self.used,
            self.oldest,
            self.newest,
            self.unsettled,
            self.unsettled_until,
            self.first,
            self.stop,
            self.gap_width,
            self.amount_width,
        ) = head
        self.tape = bytearray(data[self.HEAD.size :])
        while self.used and self.oldest <= now:
            self.used -= self._entry(self.first)[1]
            self.first += 1
            self.oldest += self._entry(self.first)[0]

    def dump(self) -> Write:
        if not self.used:
            return b"", 0
        head = self.HEAD.pack(
            self.used,
            self.oldest,
            self.newest,
            self.unsettled,
            self.unsettled_until,
            self.first,
            self.stop,
            self.gap_width,
            self.amount_width,
        )
        return head + self.tape, self.newest

    def _entry(self, index: int) -> tuple[int, int]:
        size = self.gap_width + self.amount_width
        amounts: int = 1 << 8 * self.amount_width
        return divmod(int.from_bytes(self.tape[index * size : index * size + size]), amounts)

    def _put(self, index: int, gap: int, amount: int) -> None:
        size = self.gap_width + self.amount_width
        is_full = (self.first or index >= 64) and index * size >= len(self.tape)  # A short tape just grows.
        if is_full or gap >> 8 * self.gap_width or amount >> 8 * self.amount_width:
            index -= self.first
            self._repack(max(self.gap_width, _width(gap)), max(self.amount_width, _width(amount)))
            size = self.gap_width + self.amount_width
        self.tape[index * size : index * size + size] = (gap << 8 * self.amount_width | amount).to_bytes(size)

    def _repack(self, gap_width: int, amount_width: int) -> None:
        """Drop expired entries, widen the fields if asked, and make room."""
        size, count = gap_width + amount_width, self.stop - self.first
        if size == self.gap_width + self.amount_width:
            self.tape = self.tape[self.first * size : self.stop * size]
        else:
            entries = map(self._entry, range(self.first, self.stop))
            self.tape = bytearray().join((g * 256**amount_width + a).to_bytes(size) for g, a in entries)
        self.tape += bytes((1 + count // 64) * size)
        self.first, self.stop, self.gap_width, self.amount_width = 0, count, gap_width, amount_width

    def fits_at(self, order: Order) -> int:
        """When enough will have expired for the cost, walking from whichever end is nearer."""
        allowed = order.capacity - order.cost
        if self.used - allowed <= allowed:
            index, expiry = self.first, self.oldest
            left = self.used - self._entry(index)[1]
            while left > allowed:
                index += 1
                gap, amount = self._entry(index)
                expiry, left = expiry + gap, left - amount
            return int(expiry)
        index, expiry = self.stop - 1, self.newest
        gap, kept = self._entry(index)
        while kept <= allowed:
            index, expiry = index - 1, expiry - gap
            gap, amount = self._entry(index)
            kept += amount
        return int(expiry)

    def _new_expiry(self, order: Order, now: int) -> int:
        period = order.period
        if order.window == o.SLIDING:
            return (now * 6 // period * period + 5) // 6 + period
        if order.window == o.CALENDAR:
            return calendar_end(period, order.anchor, now)
        if order.window == o.FIXED and self.used and self.newest > now:
            return int(self.newest)
        return self._rounded(now + period, order)

    def _rounded(self, expiry: int, order: Order) -> int:
        if self.stop - self.first < EXACT_CHARGES:
            return expiry
        return expiry + -expiry % math.ceil(order.period / GROUPS)

    def add(self, order: Order, now: int) -> int:
        """Make the charge and return its receipt. One made on a slow clock expires with the newest."""
        return self.append(order, self._new_expiry(order, now), order.cost)

    def append(self, order: Order, expiry: int, cost: int) -> int:
        """Like `add`, for a cost and an expiry that are given. The expiry is not rounded."""
        if order.anchor and self.used and expiry < self.newest and (self.newest - expiry) % order.period:
            # The billing day has moved, and earlier charges must not outlast it. A whole number of periods
            # is no move: that is a charge that waits, or one made on a faster clock.
            cost, self.used, self.first = cost + self.used, 0, self.stop
        if self.used and expiry <= self.newest:
            gap, amount = self._entry(self.stop - 1)
            self._put(self.stop - 1, gap, amount + cost)
        else:
            if not self.used:
                self.oldest = self.newest = expiry
            self._put(self.stop, expiry - self.newest, cost)
            self.stop, self.newest = self.stop + 1, expiry
        self.used += cost
        return int(self.newest)

    def cut(self, expiry: int) -> list[tuple[int, int]]:
        """Take off the charges that expire at this time or later. Returns each expiry and amount, the last first."""
        later = []
        while self.used and self.newest >= expiry:
            gap, amount = self._entry(self.stop - 1)
            later.append((self.newest, amount))
            self.stop, self.newest, self.used = self.stop - 1, self.newest - gap, self.used - amount
        return later

    def amend(self, order: Order, change: int, now: int) -> int:
        """Change the amount of the charge with the order's receipt, unless it has expired. Returns its receipt."""
        change, receipt = min(change, max(MOST_USED - self.used, 0)), order.receipt
        index, expiry = self.stop - 1, self.newest
        while index > self.first and expiry > receipt > 0:
            index, expiry = index - 1, expiry - self._entry(index)[0]
        if not self.used or expiry != receipt:
            if change <= 0 or 0 < receipt <= now:
                return receipt
            if not receipt:
                return self.append(order, self._new_expiry(order, now), change)
            later = self.cut(receipt := self._rounded(receipt, order))  # Its entry went when it came to nothing.
            for each in (receipt, change), *reversed(later):
                self.append(order, *each)
            return receipt
        gap, amount = self._entry(index)
        self._put(index, gap, max(amount + change, 0))
        self.used += max(change, -amount)
        while self.stop > self.first and not (last := self._entry(self.stop - 1))[1]:
            self.stop, self.newest = self.stop - 1, self.newest - last[0]
        while self.used and not self._entry(self.first)[1]:
            self.first += 1
            self.oldest += self._entry(self.first)[0]
        return receipt


class Bucket:
    """A token bucket. Its level counts tokens times the period, so it drains by ``amount`` each millisecond."""

    HEAD = struct.Struct("<dqqqq")
    before: int
    __slots__ = ("at", "before", "level", "newest", "unsettled", "unsettled_until", "used")

    def __init__(self, data: bytes | None, order: Order, now: int) -> None:
        head = self.HEAD.unpack(data) if data else (0.0, now, now, 0, 0)
        level, at, empty_at, self.unsettled, self.unsettled_until = head
        brim = float(order.capacity) * order.period
        if self.unsettled_until != OVERDRAWN:
            # After a lower rate takes over, the level may be above the brim. It is still empty within one refill.
            empty_at = min(empty_at, at + math.ceil(brim / order.amount))
        if empty_at <= now:
            level, at, empty_at = 0.0, now, now
        self.at: int = max(at, now)
        self._fill(level - float(self.at - at) * order.amount, order, empty_at)
        if self.unsettled_until == OVERDRAWN and self.level <= brim:
            self.unsettled_until = 0

    def _fill(self, level: float, order: Order, empty_by: int) -> None:
        self.level = max(0.0, level)
        self.used = min(math.ceil(self.level / order.period), order.capacity)
        self.newest = min(self.at + math.ceil(self.level / order.amount), empty_by)

    def dump(self) -> Write:
        if not self.used:
            return b"", 0
        return self.HEAD.pack(self.level, self.at, self.newest, self.unsettled, self.unsettled_until), self.newest

    def fits_at(self, order: Order) -> int:
        excess = self.level - float(order.capacity - order.cost) * order.period
        return min(self.at + max(math.ceil(excess / order.amount), 1), self.newest)

    def add(self, order: Order, now: int) -> int:
        brim = float(order.capacity) * order.period
        if now > self.at:  # A charge that waits until then must not drain sooner, whichever limit it waits for.
            idle = max(float(now - self.at - 1) * order.amount - self.level, 0)
            self._overfill(idle + float(order.cost) * order.period, order)
        elif self.level < brim:
            level = min(self.level + float(order.cost) * order.period, brim)
            self._fill(level, order, self.at + math.ceil(level / order.amount))
        return self.newest

    def _overfill(self, extra: float, order: Order) -> int:
        """Raise the level, whether or not there is room. Returns the time that the extra takes to drain."""
        extra = min(extra, float(self.at + LONGEST_DEBT - self.newest) * order.amount)
        span = math.ceil(extra / order.amount)
        self._fill(self.level + extra, order, self.newest + span)
        if self.level > float(order.capacity) * order.period:
            self.unsettled_until = OVERDRAWN
        return span

    def amend(self, order: Order, change: int, now: int) -> int:
        """Add to the charge, or take back as much as has not drained yet. A receipt is when its charge has drained."""
        if change > 0:
            return max(order.receipt or self.newest, self.at) + self._overfill(float(change) * order.period, order)
        taken = min(float(-change) * order.period, float(max(order.receipt - self.at, 0)) * order.amount)
        self._fill(self.level - taken, order, self.newest)
        return order.receipt - math.floor(taken / order.amount)


def _open(data: bytes | None, order: Order, now: int) -> Ledger | Bucket:
    book = (Bucket if order.window == o.BUCKET else Ledger)(data, order, now)
    if order.receipt and order.action == o.PEEK and isinstance(book, Ledger):
        book.cut(order.receipt)
    # A charge that nobody settled within a lease was made by a worker that died, and stays.
    book.unsettled = min(book.unsettled, book.used) if now < book.unsettled_until else 0
    book.before = book.used - book.unsettled
    return book


def _verdict(book: Ledger | Bucket, order: Order, now: int, receipt: int, *, refused: bool, start: int = 0) -> Verdict:
    allowed, wait = order.capacity - order.cost, 0
    if start:
        wait = start - now
    elif allowed < 0:
        wait = o.NEVER
    elif order.cost and book.used > allowed:
        wait = SHORT_WAIT if order.window == o.AT_ONCE else book.fits_at(order) - now
        if book.used - book.unsettled <= allowed:
            wait = min(wait, SHORT_WAIT)
    reset_at = now if not book.used else now + SHORT_WAIT if order.window == o.AT_ONCE else book.newest
    return int(refused), max(order.capacity - book.used, 0), wait, reset_at, receipt


def run(orders: Sequence[Order], stored: Sequence[bytes | None], now: int) -> tuple[list[Verdict], dict[int, Write]]:
    """Carry out the orders on what their keys hold. Returns the verdicts, and the writes by position."""
    verdicts: list[Verdict] = []
    writes: dict[int, Write] = {}
    books = [(order, _open(stored[at], order, now)) for at, order in enumerate(orders)]
    if orders[0].action > o.PEEK:
        for order, book in books:
            if order.window == o.WARNING:
                _warn(book, order, books[len(verdicts) - 1][1], now, verdicts, writes)
            else:
                _settle(book, order, now, verdicts, writes)
    elif len(books) == 1:
        _decide(books, now, verdicts, writes)
    else:
        for _, stage in groupby(books, lambda pair: pair[0].stage):
            if not _decide(list(stage), now, verdicts, writes):
                break
    return verdicts, writes


def _start(stage: list[tuple[Order, Ledger | Bucket]], now: int) -> int:
    """When a charge that may wait will fit, or 0 if that is too late or depends on work in progress."""
    start = now
    for order, book in stage:
        if order.cost and book.used > (allowed := order.capacity - order.cost):
            if allowed < 0 or order.window == o.AT_ONCE:
                return 0
            fits_at = book.fits_at(order)
            if fits_at > now + order.receipt or (book.before <= allowed and fits_at > now + SHORT_WAIT):
                return 0
            start = max(start, fits_at)
    return start


def _decide(
    stage: list[tuple[Order, Ledger | Bucket]], now: int, verdicts: list[Verdict], writes: dict[int, Write]
) -> bool:
    """Charge all of a stage, or none of it but the policies whose own refusals count.

    A charge that waits is made now for the time when it fits, so those who come later queue behind it.
    """
    start = _start(stage, now) if stage[0][0].receipt and stage[0][0].action == o.CHARGE else 0
    full = [order for order, book in stage if order.cost and book.used + order.cost > order.capacity and not start]
    admitted = not full or all(order.shadow for order in full)
    for at, (order, book) in enumerate(stage):
        if order.window == o.WARNING:
            _warn(book, order, stage[at - 1][1], now, verdicts, writes)
            continue
        own = full and [other for other in full if other.policy == order.policy]
        if own:
            if order.window == o.BAN and (ban := _new_ban(book, order, stage[:at], now)):
                book, writes[len(verdicts)] = ban, ban.dump()
            can_fit = all(other.cost <= other.capacity and other.window != o.BAN for other in own)
            charged = order.count_refused and can_fit and order.window != o.AT_ONCE and book.used < MOST_USED
        else:
            charged = admitted
        refused = bool(order.cost) and book.used + order.cost > order.capacity and not start
        receipt = 0
        if charged and order.cost and order.action == o.CHARGE:
            if order.unsettled and not own:
                book.unsettled, book.unsettled_until = book.unsettled + order.cost, now + o.LEASE
            receipt = book.add(order, start if start and order.window != o.AT_ONCE else now)
            writes[len(verdicts)] = book.dump()
        verdicts.append(_verdict(book, order, now, 0 if own else receipt, refused=refused, start=start))
    return admitted


def _new_ban(
    old: Ledger | Bucket, order: Order, earlier: list[tuple[Order, Ledger | Bucket]], now: int
) -> Ledger | None:
    """It is an offence to be refused, without waiting, by what is settled in a budget that could hold the cost.

    Until the ban has ended and the budgets have room, all refusals are the same offence.
    """
    is_offence, room_at = False, now
    for other, book in reversed(earlier):
        if other.policy != order.policy or other.window == o.BAN:
            break
        if other.window < o.AT_ONCE and 0 < other.cost <= other.capacity < book.used + other.cost:
            room_at = max(room_at, book.fits_at(other))
            is_offence |= other.action == o.CHARGE and not other.receipt and book.before + other.cost > other.capacity
    if not is_offence or old.used >= o.SAME_OFFENCE:
        return None
    ban, offences = Ledger(None, order, now), min(old.used + 1, o.MAX_BANS)
    until = now + o.LENGTHS.unpack(order.lengths)[offences - 1] * 1000
    ban.append(order, until, o.IN_FORCE)
    ban.append(order, room_at, o.SAME_OFFENCE)
    ban.append(order, ban.newest + order.period, offences)
    return ban


def _settle(book: Ledger | Bucket, order: Order, now: int, verdicts: list[Verdict], writes: dict[int, Write]) -> None:
    if order.action == o.CLEAR:
        book = _open(None, order, now)
    if order.action in (o.GIVE_BACK, o.RENEW):
        book.amend(order, -order.cost, now)
    # An expired charge may be out of `unsettled` already. Taking it out twice would pass another off as an offence.
    if order.unsettled and not (order.lengths and order.action != o.SETTLE and order.receipt <= now):
        change = order.cost if order.action == o.SETTLE else -order.cost
        book.unsettled = max(book.unsettled + change, 0)
        if change >= 0 and book.unsettled:  # No change is how a request that runs long renews its lease.
            book.unsettled_until = now + o.LEASE
    receipt = book.add(order, now) if order.action == o.RENEW else 0
    if order.action == o.SETTLE:
        receipt, order = book.amend(order, order.cost, now), order._replace(cost=1)  # The wait is for any room at all.
    writes[len(verdicts)] = book.dump()
    verdicts.append(_verdict(book, order, now, receipt, refused=False))


def _warn(
    note: Ledger | Bucket,
    order: Order,
    book: Ledger | Bucket,
    now: int,
    verdicts: list[Verdict],
    writes: dict[int, Write],
) -> None:
    """A warning stands until the budget is under half of the mark, or all that it last held at the mark has expired."""
    used = book.used - book.unsettled
    is_warned, is_low = note.used and 2 * min(book.before, used) >= order.capacity, used >= order.capacity
    until = book.newest if is_low else note.newest if is_warned else now
    if until != note.newest:
        note = Ledger(None, order, now)
        note.amend(order._replace(receipt=until), 1, now)
        writes[len(verdicts)] = note.dump()
    verdicts.append((0, 0, 0, now, int(is_low and not is_warned)))
