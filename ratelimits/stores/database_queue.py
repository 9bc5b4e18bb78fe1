"""Whose turn it is on the database store's one connection."""

import random
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ratelimits.stores.base import Change, StoreDown, StoreError

_MOST_CALLS = 64
_HOT_SECONDS = 1.0


class Call:
    """One thread at a time has it: the one that has taken it from the queue."""

    def __init__(self, keys: Sequence[str], change: Change[Any], now: int) -> None:
        self.keys = keys
        self.change = change
        self.now = now
        self.made_at = time.monotonic()
        self.may_have_run = False
        self.is_answered = False
        self.on_answer: Callable[[], object] | None = None  # For an event loop. Threads wait in the queue.

    def answer(self, outcome: object) -> None:
        if not self.is_answered:
            self._outcome = outcome
            self.is_answered = True
            if self.on_answer:
                self.on_answer()

    def fail(self, reason: str) -> None:
        self.answer(StoreError(reason) if self.may_have_run else StoreDown(reason))

    def result(self) -> Any:
        if isinstance(self._outcome, StoreError):
            raise self._outcome
        return self._outcome


class CallQueue:
    """Calls that wait for the connection. One of their threads at a time takes a batch, which shares a statement.

    A key is hot for a while after a write to it has lost to another process's. Its calls pause here, and leave the
    connection to the others. They also get batches of their own, since a batch is written whole or not at all.
    """

    def __init__(self, longest_wait: float) -> None:
        self.calls: list[Call] = []
        self._longest_wait = longest_wait
        self._changed = threading.Condition()
        self._is_busy = False
        self._turn_began_at = 0.0
        self._hot: dict[str, float] = {}  # When each hot key's pause ends.

    def add(self, call: Call) -> None:
        with self._changed:
            self.calls.append(call)
            if not self._is_busy:
                self._changed.notify()

    def wait_for_turn(self, call: Call) -> list[Call]:
        """A batch for this thread to carry out, which may be of other calls. Empty once this call is answered."""
        with self._changed:
            while not call.is_answered:
                now = time.monotonic()
                if not self._is_busy and (batch := self._take_batch(now)):
                    self._is_busy = True
                    self._turn_began_at = now
                    return batch
                give_up_at = call.made_at + self._longest_wait
                if now >= give_up_at and call in self.calls:
                    self.calls.remove(call)
                    call.fail("The connection stayed busy.")
                else:
                    self._changed.wait(self._longest_wait if self._is_busy else self._ready_at(call) - now)
            return []

    def end_turn(self, lost: list[Call], hot_keys: Iterable[str]) -> None:
        """Free the connection. The calls that have lost keep their places, to try again after a pause."""
        with self._changed:
            if lost:
                now = time.monotonic()
                self._hot |= dict.fromkeys(hot_keys, now + self._pause(lost[0], now))
                self.calls[:0] = lost
            self._is_busy = False
            self._changed.notify_all()

    def _pause(self, call: Call, now: float) -> float:
        """A pause makes way for other processes, so that fewer writes lose. An older call gets a shorter one.

        It grows with the time that a turn takes, so that even with a distant database the connection is mostly free.
        """
        turn = now - self._turn_began_at
        longest = min(max(10 * turn, 0.01), 0.15)
        is_recent = now - call.made_at < 0.15
        return random.uniform(0, longest + 0.03 if is_recent else longest)

    def take_all(self) -> list[Call]:
        with self._changed:
            calls = self.calls
            self.calls = []
            return calls

    def _ready_at(self, call: Call) -> float:
        return max((self._hot[key] for key in call.keys if key in self._hot), default=0)

    def _take_batch(self, now: float) -> list[Call]:
        """The first call that is not pausing, and those that have the same hot keys as it has."""
        batch = self.calls
        if self._hot:
            self._hot = {key: until for key, until in self._hot.items() if now < until + _HOT_SECONDS}
            ready = [call for call in self.calls if self._ready_at(call) <= now]
            batch = [call for call in ready if self.hot_keys(call) == self.hot_keys(ready[0])]
        batch = batch[:_MOST_CALLS]
        for call in batch:
            self.calls.remove(call)
        return batch

    def hot_keys(self, call: Call) -> set[str]:
        return self._hot.keys() & call.keys
