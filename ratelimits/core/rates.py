"""Rates such as ``100/5min sliding``: reading, checking and writing them."""

import re
import unicodedata
from calendar import monthrange
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from math import ceil
from typing import Self

from django.utils.translation import ngettext_lazy

from ratelimits.core.errors import InvalidValue, quote
from ratelimits.core.translation import gettext as _

ROLLING = "rolling"
SLIDING = "sliding"
FIXED = "fixed"
CALENDAR = "calendar"
BUCKET = "bucket"
AT_ONCE = "at once"
WINDOWS = (ROLLING, SLIDING, FIXED, CALENDAR, BUCKET, AT_ONCE)
UNLIMITED = "unlimited"

DAY_SECONDS = 86_400
MAX_AMOUNT = 10**12
MAX_PERIOD = 366 * DAY_SECONDS
MAX_LIMITS = 20
_LONGEST_TEXT = 200
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)

# Seconds, the full name and the other spellings. A month is 30 days unless the window is `calendar`.
_UNITS = (
    (1, "second", ("s", "sec", "secs")),
    (60, "minute", ("min", "m", "mins")),
    (3600, "hour", ("hour", "h", "hr", "hrs")),
    (DAY_SECONDS, "day", ("day", "d")),
    (7 * DAY_SECONDS, "week", ("week", "w", "wk", "wks")),
    (30 * DAY_SECONDS, "month", ("month", "mo")),
    (365 * DAY_SECONDS, "year", ("year", "y", "yr", "yrs")),
)
_SPELLINGS = {
    spelling: (seconds, name, short[0]) for seconds, name, short in _UNITS for spelling in (name, f"{name}s", *short)
}
_IN_WORDS = {
    "second": ngettext_lazy("%(amount)s per second", "%(amount)s per %(count)d seconds", "count"),
    "minute": ngettext_lazy("%(amount)s per minute", "%(amount)s per %(count)d minutes", "count"),
    "hour": ngettext_lazy("%(amount)s per hour", "%(amount)s per %(count)d hours", "count"),
    "day": ngettext_lazy("%(amount)s per day", "%(amount)s per %(count)d days", "count"),
    "week": ngettext_lazy("%(amount)s per week", "%(amount)s per %(count)d weeks", "count"),
    "month": ngettext_lazy("%(amount)s per month", "%(amount)s per %(count)d months", "count"),
    "year": ngettext_lazy("%(amount)s per year", "%(amount)s per %(count)d years", "count"),
}
_NUMBER = r"-?[0-9][0-9_,]{0,20}"
_PERIOD = re.compile(r"([0-9]{1,12})? ?([a-z]+)?")
_SLOTS = re.compile(rf"({_NUMBER}) ?at[ -]once")
_RATE = re.compile(rf"({_NUMBER}) ?(?:/|per) ?([0-9]* ?[a-z]*?)(?: ({'|'.join(WINDOWS[:-1])}))?(?: burst ({_NUMBER}))?")


def _tidy(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).replace("\ufeff", "").lower().split())


@dataclass(frozen=True, slots=True)
class Period:
    """A length of time that remembers its unit, so that ``60s`` is written back as ``60s``."""

    seconds: int
    count: int = field(compare=False)
    unit: str = field(compare=False)

    @classmethod
    def parse(cls, text: str) -> Self:
        found = _PERIOD.fullmatch(_tidy(text))
        if not found or not found[0]:
            raise InvalidValue(_("%(text)s is not a period. Write one like 60s, min, 15min or day.", text=quote(text)))
        count = int(found[1] or 1)
        spelling = found[2] or "s"  # django-ratelimit's 100/300 is in seconds.
        if spelling not in _SPELLINGS:
            units = ", ".join(_IN_WORDS)
            raise InvalidValue(
                _("%(text)s is not a unit of time. Use one of: %(units)s.", text=quote(spelling), units=units)
            )
        seconds, unit, _short = _SPELLINGS[spelling]
        if not 1 <= count * seconds <= MAX_PERIOD:
            raise InvalidValue(_("The period must be between 1 second and 366 days."))
        return cls(count * seconds, count, unit)

    def __str__(self) -> str:
        return f"{self.count if self.count > 1 else ''}{_SPELLINGS[self.unit][2]}"

    def as_length(self) -> str:
        """``1h``, where a rate would have ``hour``."""
        return f"{self.count}{self.unit[0] if self.unit in ('hour', 'day') else _SPELLINGS[self.unit][2]}"


@dataclass(frozen=True, slots=True)
class Rate:
    """A valid limit. Slots (``at once``) have no period, and only a bucket has a burst."""

    amount: int
    period: Period | None
    window: str
    burst: int | None = None

    def __post_init__(self) -> None:
        if not 1 <= self.amount <= MAX_AMOUNT:
            raise InvalidValue(_("The amount must be between 1 and %(most)s.", most=f"{MAX_AMOUNT:,}"))
        if self.window not in WINDOWS:
            windows = ", ".join(WINDOWS)
            raise InvalidValue(
                _("%(text)s is not a window. Use one of: %(windows)s.", text=quote(self.window), windows=windows)
            )
        if (self.period is None) != (self.window == AT_ONCE):
            raise InvalidValue(
                _("A limit needs a period such as min or day, unless it is 'at once', which takes none.")
            )
        is_calendar_period = self.seconds in (60, 3600, DAY_SECONDS, 7 * DAY_SECONDS) or str(self.period) == "month"
        if self.window == CALENDAR and not is_calendar_period:
            raise InvalidValue(_("A calendar window needs a period of one minute, hour, day, week or month."))
        if self.burst is not None:
            if self.window != BUCKET:
                raise InvalidValue(_("Only a bucket has a burst. Write it like 60/min bucket burst 10."))
            if not 1 <= self.burst <= min(MAX_AMOUNT, self.amount * MAX_PERIOD // self.seconds):
                raise InvalidValue(_("The burst must be at least 1, and must refill within 366 days."))

    @classmethod
    def parse(cls, text: str) -> Self:
        tidy = _tidy(text[:_LONGEST_TEXT])
        if slots := _SLOTS.fullmatch(tidy):
            return cls(parse_number(slots[1]), None, AT_ONCE)
        found = _RATE.fullmatch(tidy)
        if not found or len(text) > _LONGEST_TEXT:
            message = _(
                "%(text)s is not a rate. Write AMOUNT/PERIOD [WINDOW] in whole numbers, like 100/min or "
                "300/5min fixed, or 5 at once. The windows are: %(windows)s."
            )
            raise InvalidValue(message % {"text": quote(text), "windows": ", ".join(WINDOWS[:-1])})
        amount, length, window, burst = found.groups()
        period = Period.parse(length)
        window = window or _default_window(period)
        return cls(parse_number(amount), period, window, parse_number(burst) if burst else None)

    @property
    def seconds(self) -> int:
        """The period's length; 0 for slots."""
        return self.period.seconds if self.period else 0

    @property
    def capacity(self) -> int:
        """The most that the budget can hold at one time."""
        return self.burst or self.amount

    def most_in(self, seconds: int) -> int:
        """How much this lets through in that time or, if it is slots, at once."""
        return self.amount * ceil(seconds / self.seconds) if self.seconds else self.amount

    def __str__(self) -> str:
        if self.period is None:
            return f"{self.amount} {AT_ONCE}"
        text = f"{self.amount}/{self.period}"
        if self.window != ROLLING or _default_window(self.period) != ROLLING:
            text += f" {self.window}"
        return f"{text} burst {self.burst}" if self.burst else text

    def in_words(self) -> str:
        if self.period is None:
            return _("%(amount)s at once", amount=f"{self.amount:,}")
        rate = _IN_WORDS[self.period.unit] % {"amount": f"{self.amount:,}", "count": self.period.count}
        return _("%(rate)s, in bursts of up to %(burst)s", rate=rate, burst=f"{self.burst:,}") if self.burst else rate


def billing_period(seconds: int, started: datetime, now: int) -> tuple[int, int]:
    """The start and the length of the calendar period that starts nearest to ``now``, all in milliseconds.

    It may not have begun yet. Either way, a store whose clock differs from ours can tell when its own period ends.
    """
    today = datetime.fromtimestamp(now // 1000, started.tzinfo)

    def start(periods_from_now: int) -> int:
        if seconds > 7 * DAY_SECONDS:
            year, month = divmod(today.year * 12 + today.month - 1 + periods_from_now, 12)
            month += 1
            last_day = monthrange(year, month)[1]
            moment = started.replace(year, month, min(started.day, last_day), fold=0)
        else:
            # Within one zone, Python's arithmetic follows the wall clock. Minutes and hours must not.
            step = timedelta(seconds=seconds)
            first = started if seconds >= DAY_SECONDS else _EPOCH + (started - _EPOCH) % step
            moment = first + ((today - first) // step + periods_from_now) * step
        return (moment - _EPOCH) // timedelta(milliseconds=1)

    starts = sorted(set(map(start, range(-1, 4))))
    begin, end = min(pairwise(starts), key=lambda period: abs(period[0] - now))
    return begin, end - begin


def parse_number(text: str) -> int:
    """A comma may only mark thousands, since ``1,5`` is a fraction in many countries."""
    number = int(re.sub("[_,]", "", text))
    if "," in text and text != f"{number:,}":
        raise InvalidValue(_("%(text)s has a misplaced comma. Write a number like 1000 or 1,000.", text=quote(text)))
    return number


def _default_window(period: Period) -> str:
    return CALENDAR if str(period) == "month" else ROLLING


def is_unlimited(text: str) -> bool:
    return _tidy(text) == UNLIMITED


def check_together(rates: tuple[Rate, ...]) -> None:
    """Refuse rates that cannot be the limits of one caller under one policy."""
    if len(rates) > MAX_LIMITS:
        raise InvalidValue(_("There can be at most %(most)d limits.", most=MAX_LIMITS))
    seen: dict[int, Rate] = {}
    for rate in rates:
        if rate.seconds in seen:
            raise InvalidValue(
                _("%(a)s and %(b)s have the same period. Keep one of them.", a=seen[rate.seconds], b=rate)
            )
        seen[rate.seconds] = rate


def parse_rates(text: str) -> tuple[Rate, ...]:
    """Read rates joined by commas or semicolons. ``unlimited`` is no rates at all."""
    if is_unlimited(text):
        return ()
    # A comma between two digits is part of a number, as in 1,000/min.
    rates = tuple(Rate.parse(part) for part in re.split(r";|(?<![0-9]),|,(?![0-9])", text))
    check_together(rates)
    return rates
