"""Repeating a refusal from memory, so that a flood needs no call to the store."""

from collections.abc import Callable
from typing import NamedTuple

from ratelimits.core.orders import NEVER, Action, Entry, Verdict
from ratelimits.stores.base import Answer
from ratelimits.utils.caches import BoundedDict

REMEMBER_MS = 100


class _Remembered(NamedTuple):
    since: int  # On this process's clock.
    until: int
    answer: Answer


class RecentRefusals:
    def __init__(self, clock: Callable[[], int]) -> None:
        self._clock = clock
        self._answers = BoundedDict[tuple[Entry, ...], _Remembered]()
        self.clear = self._answers.clear

    def recall(self, entries: list[Entry]) -> Answer | None:
        """The store's answer as it was, with the time that it then had."""
        found = self._answers.get(tuple(entries)) if self._answers else None
        if found and found.since <= self._clock() < found.until:
            return found.answer
        if found:
            self._answers.pop(tuple(entries), None)
        return None

    def remember(self, entries: list[Entry], now: int, verdicts: list[Verdict]) -> None:
        """Only a refusal that charged nothing, and that nothing but time can end."""
        answered = [(order, verdict) for (_, order), verdict in zip(entries, verdicts, strict=False)]
        if answered[0][0].action is not Action.CHARGE:
            return
        refusing = [(order, verdict) for order, verdict in answered if verdict.refused]
        banned = {order.policy for order, _ in refusing if order.action is Action.PEEK}
        is_refusal_counted = any(order.count_refused and order.policy not in banned for order, _ in refusing)
        if is_refusal_counted or any(verdict.receipt for verdict in verdicts):
            return
        waits = [verdict.wait for order, verdict in refusing if not (order.shadow or verdict.busy)]
        if waits:
            # Only until a wait drops to fewer whole seconds, so that `Retry-After` is what the store would say.
            good_for = min([REMEMBER_MS, *((wait - 1) % 1000 + 1 for wait in waits if wait != NEVER)])
            since = self._clock()
            self._answers[tuple(entries)] = _Remembered(since, since + good_for, (now, verdicts))
