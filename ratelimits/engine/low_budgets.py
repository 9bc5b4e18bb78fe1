"""``warn_at``: sending `budget_low` once, from one worker.

A note beside a budget says that its caller has been warned. Each call that changes the budget peeks at the note. If the
note has to change, a second call swaps it, and only the worker whose swap succeeds sends the signal.
"""

from collections.abc import Awaitable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from asgiref.sync import sync_to_async

from ratelimits.callers.caller import Caller
from ratelimits.callers.readable import readable_values
from ratelimits.core.decision import Budget, Decision
from ratelimits.core.ledger import Ledger, Write
from ratelimits.core.orders import Action, Entry, Order, Verdict, Window
from ratelimits.engine.activity import recorder
from ratelimits.signals import budget_low
from ratelimits.stores.base import StoreError
from ratelimits.utils.aio import run_to_the_end
from ratelimits.utils.clock import now_ms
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


def _mark(budget: Budget) -> int:
    return -(-budget.limit * budget.policy.marks[0] // 100)


def peek_at_note(budget: Budget) -> Entry:
    """The key has the mark in it, so a caller whose limit is raised is warned again."""
    peek = Order(Action.PEEK, Window.ROLLING, 1, 1, budget.order.period, cost=0, stage=budget.order.stage)
    return f"warned:{_mark(budget)}:{budget.key}", peek


async def update_note(budget: Budget, added: int, verdicts: dict[str, Verdict], now: int, *, aio: bool) -> None:
    """Flag the budget if a warning is due. ``added`` is how much the call added to what is no longer provisional.

    A warning stands until the budget is under half of the mark, or all that it last held at the mark has expired.
    """
    key, _ = peek_at_note(budget)
    note = verdicts.get(key)
    if note is None:
        return
    mark = _mark(budget)
    used = budget.verdict.used - budget.verdict.provisional
    is_low = used >= mark
    is_warned = bool(note.used) and 2 * min(used - added, used) >= mark
    if is_low and not (is_warned and note.reset_at >= budget.reset_ms):
        until = budget.reset_ms + budget.order.period // 10  # With time to spare, so that it is seldom prolonged.
    elif note.used and not is_warned:
        until = now
    else:
        return
    with suppress(StoreError):  # The next charge tries again.
        is_swapped = await budget.store.update_budgets([key], partial(_swap, note, until), now, aio=aio)
        budget.ran_low = is_swapped and is_low and not is_warned


def _swap(seen: Verdict, until: int, stored: list[bytes | None], now: int) -> tuple[bool, dict[int, Write]]:
    """Make the note last until then, if it is still as we saw it."""
    if Ledger(stored[0], now).newest != seen.reset_at:
        return False, {}
    note = Ledger(None, now)
    if until > now:
        note.append(until, 1)
    return True, {0: note.dump()}


def signal_low(decision: Decision) -> Decision:
    for budget in decision.counted:
        if budget.ran_low:
            budget.ran_low = False
            request = getattr(budget.origin.caller, "http", None)
            values = budget.origin.values
            key = budget.origin.key
            if request is None and key is None:
                key = _key_of(budget, values)
            recorder.record_low(budget, values, decision.now_ms)
            budget_low.send_robust(Decision, request=request, key=key, decision=decision, budget=budget)
    return decision


async def signal_low_after(work: Awaitable[Decision], budgets: Sequence[Budget]) -> Decision:
    """Only one worker is told, so it sends the signal even if its task is cancelled."""
    decision = Decision(now_ms(), list(budgets), None, budgets)
    try:
        decision = await work
    finally:
        if any(budget.ran_low for budget in budgets):
            await run_to_the_end(sync_to_async(signal_low)(decision))
    return decision


def _key_of(budget: Budget, values: dict[str, str]) -> Any:
    """The ``key=`` that names this budget, or None if a part of it may be a secret."""
    per = budget.policy.per
    idents = dict(zip(sorted(per), budget.idents.split(","), strict=False))
    key = [values.get(idents[part], idents[part].partition(":")[2]).removesuffix(tenant_suffix()) for part in per]
    if not (key and all(key)):
        return None
    return key[0] if len(key) == 1 else tuple(key)
