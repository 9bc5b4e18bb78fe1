"""``warn_at``: sending `budget_low` once, from one worker.

A note beside a budget says that its caller has been warned. Each call that changes the budget peeks at the note. If the
note has to change, a second call swaps it, and only the worker whose swap succeeds sends the signal.
"""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from ratelimits.callers.caller import Caller
from ratelimits.callers.readable import readable_values
from ratelimits.core.decision import Budget, Decision
from ratelimits.core.ledger import Ledger, Write
from ratelimits.core.orders import Action, Entry, Order, Verdict, Window
from ratelimits.signals import budget_low
from ratelimits.stores.base import StoreError
from ratelimits.utils.tenants import tenant_suffix


@dataclass(slots=True)
class Origin:
    """Whom a charge was made for. A caller holds its request and cannot be pickled, so its values go in its place."""

    caller: Caller | dict[str, str]
    key: Any = None  # What code gave as `key=`.

    @property
    def values(self) -> dict[str, str]:
        """By fingerprint, those that are no secret."""
        return dict(readable_values(self.caller)) if isinstance(self.caller, Caller) else self.caller

    def __reduce__(self) -> tuple[Any, ...]:
        return Origin, (self.values, self.key)


def _marks(budget: Budget) -> dict[int, int]:
    """By amount, the percentage of the limit that it is."""
    return {-(-budget.limit * percent // 100): percent for percent in budget.policy.marks}


def _note_key(budget: Budget, mark: int) -> str:
    """It has the mark in it, so a caller whose limit is raised is warned again."""
    return f"warned:{mark}:{budget.key}"


def peeks_at_notes(budget: Budget) -> list[Entry]:
    peek = Order(Action.PEEK, Window.ROLLING, 1, 1, budget.order.period, cost=0, stage=budget.order.stage)
    return [(_note_key(budget, mark), peek) for mark in _marks(budget)]


async def update_notes(budget: Budget, added: int, verdicts: dict[str, Verdict], now: int, *, aio: bool) -> None:
    """Find which warnings are due. ``added`` is how much the call added to what is no longer provisional.

    A warning stands until its period ends or is reset. In a window with no periods, it stands until the budget is
    under half of the mark, or all that it last held at the mark has expired.
    """
    used = budget.verdict.used - budget.verdict.provisional_used
    if budget.order.window is Window.BUCKET and used >= budget.limit:
        added = 0  # A full bucket does not tell how much it held before.
    amount = 1 + (budget.resets or 0)  # A note's amount tells which reset it belongs to.
    for mark, percent in _marks(budget).items():
        key = _note_key(budget, mark)
        note = verdicts[key]
        is_low = used >= mark
        is_warned = note.used == amount
        until = budget.reset_ms
        if not budget.has_periods:
            is_warned = is_warned and 2 * min(used - added, used) >= mark
            until += budget.order.period // 10  # With time to spare, so that it is seldom prolonged.
        must_be_written = is_low and not (is_warned and note.reset_at >= budget.reset_ms)
        must_be_deleted = note.used and not (is_low or is_warned)
        if must_be_written or must_be_deleted:
            swap = partial(_swap, note, until, amount if is_low else 0)
            with suppress(StoreError):  # The next charge tries again.
                is_swapped = await budget.store.update_budgets([key], swap, now, aio=aio)
                if is_swapped and is_low and not is_warned:
                    budget.marks_reached += (percent,)


def _swap(
    seen: Verdict, until: int, amount: int, stored: list[bytes | None], now: int
) -> tuple[bool, dict[int, Write]]:
    """Replace the note, if it is still as we saw it."""
    held = Ledger(stored[0], now)
    if (held.used, held.newest) != (seen.used, seen.reset_at):
        return False, {}
    note = Ledger(None, now)
    if amount:
        note.append(until, amount)
    return True, {0: note.dump()}


def signal_low(budget: Budget, decision: Decision) -> None:
    marks = budget.marks_reached
    budget.marks_reached = ()
    request = getattr(budget.origin.caller, "http", None)
    key = budget.origin.key
    if request is None and key is None:
        key = _key_of(budget, budget.origin.values)
    for percent in marks:
        budget_low.send_robust(Decision, request=request, key=key, decision=decision, budget=budget, percent=percent)


def _key_of(budget: Budget, values: dict[str, str]) -> Any:
    """The ``key=`` that names this budget, or None if a part of it may be a secret."""
    per = budget.policy.per
    idents = dict(zip(sorted(per), budget.idents.split(","), strict=False))
    key = [values.get(idents[part], idents[part].partition(":")[2]).removesuffix(tenant_suffix()) for part in per]
    if not (key and all(key)):
        return None
    return key[0] if len(key) == 1 else tuple(key)
