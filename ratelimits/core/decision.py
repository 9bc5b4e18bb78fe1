"""What the limiter answers: the budgets that counted a request and, perhaps, a refusal."""

import math
import random
import secrets
from collections.abc import Sequence
from dataclasses import astuple, dataclass, field, replace
from datetime import UTC, datetime, tzinfo
from functools import lru_cache
from typing import Any

from django.utils.formats import date_format
from django.utils.timezone import get_default_timezone
from django.utils.translation import get_language, gettext, gettext_noop, ngettext

from ratelimits.core.orders import NEVER, Order, Verdict
from ratelimits.core.policies import PolicySpec
from ratelimits.core.rates import CALENDAR, FIXED, Rate

_UNANSWERED = Verdict()
_LONG_SECONDS = 120  # A longer wait is given as a date and time.


def whole_seconds(milliseconds: int) -> int:
    return -(-milliseconds // 1000)


def as_datetime(milliseconds: int) -> datetime:
    return datetime.fromtimestamp(milliseconds / 1000, UTC)


def new_request_id() -> str:
    return f"{random.getrandbits(128):032x}"


@dataclass(slots=True)
class Charge:
    """What a decision has taken from a budget, as it stands now."""

    cost: int
    receipt: int  # By which the store finds it. It is 0 if the store holds nothing of it.
    is_provisional: bool = False
    expires_ms: int = 0  # On this machine's clock, which may differ from the store's.
    is_given_back: bool = False
    expired_cost: int = 0  # What it has cost besides, in periods that have ended.
    id: str = ""  # If other processes may settle it too, the name by which they all know it.

    def take_receipt(self, receipt: int, clock_difference: int) -> None:
        self.receipt = receipt
        self.expires_ms = receipt + clock_difference

    def __reduce__(self) -> tuple[Any, ...]:
        self.id = self.id or secrets.token_hex(8)  # The original and each copy are one charge.
        return Charge, astuple(self)


@dataclass(eq=False)
class Budget:
    """One limit for one caller."""

    policy: PolicySpec
    rate: Rate
    key: str
    order: Order  # What the decision asks of it.
    verdict: Verdict = _UNANSWERED

    # Few budgets need more. These are set where they do.
    ban_key = ""  # If its caller can be banned.
    is_quota = False  # It is a rate of a durable policy.
    watches_resets = False  # Its charge may be settled, so the call that makes it notes `resets`.
    awaits_outcome = False  # Its charge is provisional until the request's outcome is known,
    is_estimate = False  # or until it is settled or the work ends.
    origin: Any = field(default=None, init=False, repr=False)  # If it can warn, the `Origin` of its charge.
    recording: Any = field(default=None, init=False, repr=False)  # If it has usage records, their `Recording`.

    # What has become of it.
    store: Any = field(default=None, init=False, repr=False)  # The `FailoverStore` that holds its charge.
    charge: Charge | None = field(default=None, init=False)
    banned_until = 0
    resets: int | None = field(default=None, init=False)  # How often it had been reset when it was charged, if known.
    marks_reached: tuple[int, ...] = field(default=(), init=False)  # Those of `warn_at` that nobody has been told of.
    unwritten: tuple[Any, ...] = field(default=(), init=False, repr=False)  # Figures to put in its records at once.

    def snapshot(self, charge: Charge | None = None) -> "Budget":
        """A copy for a background job. It keeps no request alive."""
        snapshot = Budget(self.policy, self.rate, self.key, self.order)
        vars(snapshot).update(vars(self), origin=None, charge=charge, unwritten=())
        return snapshot

    @property
    def has_periods(self) -> bool:
        """Whether all of its charges expire together."""
        return self.rate.window in (CALENDAR, FIXED)

    @property
    def limit(self) -> int:
        return self.order.capacity

    @property
    def remaining(self) -> int:
        left = self.order.capacity - self.verdict.used
        return left if left > 0 and not self.banned_until else 0

    @property
    def refused(self) -> bool:
        return self.verdict.refused

    @property
    def wait_ms(self) -> int:
        """Until another request of this cost fits."""
        return self.verdict.wait

    @property
    def reset_ms(self) -> int:
        """When all of its charges have expired, in Unix milliseconds."""
        return self.verdict.reset_at

    @property
    def receipt(self) -> int:
        return self.charge.receipt if self.charge else 0

    @property
    def is_slot(self) -> bool:
        return self.rate.period is None

    @property
    def idents(self) -> str:
        """Whose it is."""
        return self.key.partition("{")[2].removesuffix("}")


@dataclass(slots=True)
class Refusal:
    status: int
    code: str
    message: str
    wait_ms: int | None = None  # None where waiting will not help, or nobody knows how long.
    policy: str | None = None
    budget: Budget | None = None  # Of the budgets that refused, the one with the longest wait.
    request_id: str = field(default_factory=new_request_id)
    title: str = ""  # Where it is at hand in the caller's language.
    # For a lock: its sign-in counter, and the user whose counter that is.
    account: str = field(default="", repr=False)
    user_pk: str = field(default="", repr=False)

    @classmethod
    def over_budget(cls, worst: Budget, budgets: list[Budget], request_id: str, now_ms: int) -> "Refusal":
        policy = worst.policy
        wait = worst.verdict.wait
        if wait == NEVER:
            message = gettext("This request costs %(cost)d, more than the limit of %(limit)d, so it can never pass.")
            message %= {"cost": worst.order.cost, "limit": worst.limit}
            return cls(429, policy.code, message, None, policy.name, worst, request_id)
        # A budget that admitted this request may have no room for its retry.
        for budget in budgets:
            if budget.verdict.wait > wait and not _comes_back(budget):
                wait = budget.verdict.wait
        title, message = _explain(worst, wait, now_ms)
        return cls(429, policy.code, message, wait, policy.name, worst, request_id, title)

    def lasting(self, wait_ms: int, now_ms: int, zone: tzinfo | None = None) -> "Refusal":
        """The same refusal by a budget, with another wait or in another time zone."""
        assert self.budget
        _, message = _explain(self.budget, wait_ms, now_ms, zone)
        return replace(self, message=message, wait_ms=wait_ms)


def _cause(budget: Budget, is_long_wait: bool) -> str:
    """Why it refused, untranslated, or nothing if there were simply too many requests."""
    if budget.banned_until:
        return gettext_noop("You are temporarily banned for going over a limit.")
    is_quota = budget.rate.seconds > _LONG_SECONDS and budget.policy.is_durable
    if not (is_quota or is_long_wait or budget.is_slot):
        return ""
    if budget.verdict.busy:
        return gettext_noop("Requests that are still in progress fill the limit.")
    if 0 < budget.remaining < budget.order.cost:
        return gettext_noop("This request costs %(cost)s, and you have only %(left)s left.")
    return gettext_noop("Your quota is used up.") if is_quota else ""


def _explain(budget: Budget, wait_ms: int, now_ms: int, zone: tzinfo | None = None) -> tuple[str, str]:
    """A 429's title and message. The site's time zone is the default, since finding the current one is slow."""
    own = budget.policy.message
    seconds = whole_seconds(wait_ms)
    is_long_wait = seconds > _LONG_SECONDS
    cause = "" if own else _cause(budget, is_long_wait)
    if is_long_wait and not own:
        minute = math.ceil((now_ms + wait_ms) / 60_000)
        title, message = _try_again_at(get_language(), cause, minute, zone or get_default_timezone())
    else:
        title, message = _try_again_in(get_language(), own, cause, seconds)
    has_figures = "%" in cause
    if has_figures:
        message %= {"cost": f"{budget.order.cost:,}", "left": f"{budget.remaining:,}"}
    return title, message


# Translating anew would double the cost of refusing a flood, so these two are cached by language.
@lru_cache(maxsize=1024)
def _try_again_in(language: str | None, own: str, cause: str, seconds: int) -> tuple[str, str]:
    if own:
        message = gettext(own)
    elif cause:
        advice = ngettext("Try again in %d second.", "Try again in %d seconds.", seconds) % seconds
        message = f"{gettext(cause)} {advice}"
    else:
        message = ngettext(
            "Too many requests. Try again in %d second.", "Too many requests. Try again in %d seconds.", seconds
        )
        message %= seconds
    return gettext("Too Many Requests"), message


@lru_cache(maxsize=1024)
def _try_again_at(language: str | None, cause: str, minute: int, zone: tzinfo) -> tuple[str, str]:
    moment = datetime.fromtimestamp(minute * 60, zone)
    advice = gettext("You can try again at %(when)s (%(zone)s).")
    advice %= {"when": date_format(moment, "DATETIME_FORMAT"), "zone": moment.tzname()}
    reason = gettext(cause) if cause else gettext("Too many requests.")
    return gettext("Too Many Requests"), f"{reason} {advice}"


def _comes_back(budget: Budget) -> bool:
    """Whether its charge will be given back, because the request is refused."""
    return budget.awaits_outcome and bool(budget.receipt)


def longest_wait(budgets: list[Budget]) -> Budget | None:
    """Of the budgets that refused."""
    found = None
    for each in budgets:
        if each.verdict.refused:
            if each.verdict.wait == NEVER:
                return each
            if found is None or each.wait_ms > found.wait_ms:
                found = each
    return found


def fewest_left(budgets: list[Budget]) -> Budget | None:
    """Of equals, the one that resets last: waiting for its reset is enough for both."""
    found = None
    fewest = 0
    for each in budgets:
        left = each.remaining
        if found is None or left < fewest or (left == fewest and each.reset_ms > found.reset_ms):
            found = each
            fewest = left
    return found


@dataclass(slots=True)
class Decision:
    """``limit``, ``remaining`` and ``reset_at`` are None where nothing was counted."""

    now_ms: int
    budgets: list[Budget]
    refusal: Refusal | None = None
    # What `settle` may replace: a budget for each charge, those of shadow policies too.
    counted: Sequence[Budget] = field(default=(), repr=False, compare=False)

    @property
    def allowed(self) -> bool:
        return self.refusal is None

    @property
    def budget(self) -> Budget | None:
        """The budget that refused, or else the one with the fewest left."""
        return (self.refusal and self.refusal.budget) or fewest_left(self.budgets)

    @property
    def limit(self) -> int | None:
        budget = self.budget
        return budget.limit if budget else None

    @property
    def remaining(self) -> int | None:
        budget = self.budget
        return budget.remaining if budget else None

    @property
    def retry_after(self) -> int | None:
        """Whole seconds to wait: 0 when allowed, None when waiting will not help."""
        if self.refusal is None:
            return 0
        wait = self.refusal.wait_ms
        return None if wait is None else whole_seconds(wait) or 1

    @property
    def reset_at(self) -> datetime | None:
        """When the budget resets or, for a refusal, when to retry."""
        budget = self.budget
        return as_datetime(self.reset_ms(budget)) if budget else None

    def reset_ms(self, budget: Budget) -> int:
        refusal = self.refusal
        if refusal and refusal.budget is budget and refusal.wait_ms is not None:
            return self.now_ms + refusal.wait_ms
        return budget.reset_ms
