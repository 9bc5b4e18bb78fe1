"""Repeating a refusal from memory, so that a flood needs no call to the store."""

from collections.abc import Callable

from ratelimits.core.ledger import SHORT_WAIT
from ratelimits.core.orders import AT_ONCE, BANNED, CHARGE, Entry, Verdict
from ratelimits.stores.base import Answer

REMEMBER_MS = 100
_MOST_REMEMBERED = 10_000


class RecentRefusals:
    def __init__(self, clock: Callable[[], int]) -> None:
        self._clock = clock
        # By its entries: when it was remembered, for how long it holds, and the store's answer.
        self.answers: dict[tuple[Entry, ...], tuple[int, int, int, list[Verdict]]] = {}
        self.clear = self.answers.clear

    def recall(self, entries: list[Entry]) -> Answer | None:
        if not (found := self.answers.get(tuple(entries))):
            return None
        since, good_for, now, verdicts = found
        if 0 <= (passed := self._clock() - since) < good_for:
            return now + passed, [(no, left, wait and wait - passed, reset, 0) for no, left, wait, reset, _ in verdicts]
        self.answers.pop(tuple(entries), None)
        return None

    def remember(self, entries: list[Entry], now: int, verdicts: list[Verdict], *, eagerly: bool = False) -> None:
        """Only a refusal that charged nothing, and that nothing but time can end.

        ``eagerly`` includes slots and outcomes, if the wait is too long for the end of a request to shorten it.
        A ban always includes them.
        """
        answered = [(order, verdict) for (_, order), verdict in zip(entries, verdicts, strict=False)]
        is_spent = any(
            (no == BANNED or (eagerly and no and wait > SHORT_WAIT)) and not order.shadow
            for order, (no, _, wait, _, _) in answered
        )
        for order, (no, _, _, _, receipt) in answered:
            may_be_charged = receipt or (order.count_refused and no != BANNED)
            may_come_back = order.unsettled or order.window == AT_ONCE
            if may_be_charged or order.action != CHARGE or (may_come_back and not is_spent):
                return
        if len(self.answers) >= _MOST_REMEMBERED:
            self.clear()
        good_for = min(REMEMBER_MS, *(wait for refused, _, wait, _, _ in verdicts if refused))
        self.answers[tuple(entries)] = self._clock(), good_for, now, verdicts
