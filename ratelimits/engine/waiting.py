"""``wait=``: taking turns for room in a budget, across all workers.

Under a rate, the store makes the charge at once for the time when it fits, and the caller sleeps until then. Nobody
knows when a slot will be free, so those who wait for one queue up and poll.
"""

import asyncio
import math
import time
from collections import deque
from collections.abc import Coroutine
from dataclasses import replace
from typing import Any, TypeVar

from ratelimits.core.decision import Budget, Decision
from ratelimits.core.ledger import MOST_USED
from ratelimits.core.orders import NEVER, Action, Window
from ratelimits.engine.amending import give_back
from ratelimits.engine.charges import Charges
from ratelimits.engine.limiter import Limiter
from ratelimits.engine.reservations import Reservation
from ratelimits.utils.aio import run_to_the_end

T = TypeVar("T")

POLL = 50  # Milliseconds between two looks at a queue, for those at its head.
SLOWEST_POLL = 1000

# Turns in a bucket's queue whose waiters were cancelled.
_unused_turns: deque[Budget] = deque(maxlen=256)


class Waiter:
    def __init__(self, limiter: Limiter, charges: Charges, seconds: float, *, aio: bool) -> None:
        self._limiter = limiter
        self._charges = charges
        self._aio = aio
        self._time_left = seconds * 1000
        self._looked_at = time.monotonic()
        self._slots = [budget for budget in charges.budgets if budget.is_slot and budget.order.cost]
        # A place in a queue is a slot too, so that of a worker that dies is given up.
        self._queued = Reservation()
        self._places = [
            replace(slot, key=f"queue:{slot.key}", order=slot.order._replace(capacity=MOST_USED))
            for slot in self._slots
        ]
        self._looks: list[Budget] = []  # For each place, the peek that counts who is ahead of it.

    async def wait(self, reservation: Reservation | None) -> Decision:
        """Try until the charges of one enforced policy are admitted, or cannot be in time."""
        attempt = self._charges.part([])
        try:
            while True:
                await self._wait_for_slots()
                attempt = self._next_attempt()
                now = await self._send(attempt, reservation)
                if attempt.is_admitted or _until_retry(attempt) > self._time_left:
                    break
                await self._sleep(_until_retry(attempt))
            await self._leave_queue()
            delay = max((budget.verdict.delay for budget in attempt.budgets), default=0)
            if delay:
                await self._sleep(delay)
                now += delay
                for budget in attempt.budgets:
                    budget.verdict = budget.verdict._replace(wait=max(budget.wait_ms - delay, 0))
        except BaseException:
            await self._finish(self._cancel(attempt))
            raise
        return self._limiter.conclude(attempt, now)

    def _next_attempt(self) -> Charges:
        for budget in self._charges.budgets:
            # To wait is not to retry too early, so no refusal counts.
            budget.order = budget.order._replace(max_wait=max(int(self._time_left), 1), count_refused=False)
            budget.banned_until = 0
        return self._charges.part(self._charges.budgets)

    async def _wait_for_slots(self) -> None:
        while self._slots and self._time_left > 0:
            pause = await self._look_at_queues()
            if not pause:
                return
            await self._sleep(min(pause, self._time_left))

    async def _look_at_queues(self) -> int:
        """Join the queues, or look at them again. 0 once there are slots for us and all ahead, or waiting is futile."""
        is_joining = not self._looks
        # A budget with no room would keep us from joining, so the first look has no cost.
        peeks = [_peek(budget, 0 if is_joining else budget.order.cost) for budget in self._charges.budgets]
        queues = self._looks or self._places
        look = self._charges.part([*queues, *peeks])
        await self._send(look, self._queued)
        if look.refusal or not look.budgets or (look.refused and _until_retry(look) > self._time_left):
            return 0
        if is_joining:
            self._looks = [_peek(place, 0, ahead_of=place.receipt) for place in self._places]
        free = {peek.key: peek.remaining for peek in peeks}
        rounds = 0
        for queue, slot in zip(queues, self._slots, strict=True):
            wanted = queue.verdict.used if is_joining else queue.verdict.used + slot.order.cost
            if wanted > free[slot.key]:
                rounds = max(rounds, math.ceil(wanted / slot.limit))
        return min(POLL * rounds, SLOWEST_POLL)

    async def _cancel(self, attempt: Charges) -> None:
        """The reservation's owner gives any slots back."""
        await self._leave_queue()
        for budget in attempt.budgets:
            if budget.receipt and budget.order.window is Window.BUCKET:
                await self._give_up_turn(budget)
            elif not budget.is_slot:
                await give_back([budget], aio=self._aio)

    async def _give_up_turn(self, budget: Budget) -> None:
        """Turns go back only from the end of a bucket's queue. One from the middle would be given out twice."""
        _unused_turns.append(budget)
        queue = _peek(budget, 0)
        await self._send(self._charges.part([queue]), None)
        ends_at = queue.reset_ms
        turns = [each for each in _unused_turns.copy() if each.store is budget.store and each.key == budget.key]
        for turn in sorted(turns, key=lambda turn: -turn.receipt):
            if turn.receipt >= ends_at - 1:  # Receipts are rounded to the millisecond.
                await give_back([turn], aio=self._aio)
                ends_at = turn.reset_ms

    async def _send(self, charges: Charges, reservation: Reservation | None) -> int:
        async def charge() -> int:
            now = await self._limiter.charge(charges, aio=self._aio)
            if reservation:
                reservation.add(charges.budgets)
            return now

        now = await self._finish(charge())
        self._spend(0)
        return now

    async def _finish(self, work: Coroutine[Any, Any, T]) -> T:
        return await (run_to_the_end(work) if self._aio else work)

    async def _leave_queue(self) -> None:
        if self._aio:
            await self._queued.aclose()
        else:
            self._queued.close()

    async def _sleep(self, milliseconds: float) -> None:
        if self._aio:
            await asyncio.sleep(milliseconds / 1000)
        else:
            time.sleep(milliseconds / 1000)
        self._spend(milliseconds)

    def _spend(self, at_least: float) -> None:
        """A test may have stopped the clock, and the wait must still end."""
        now = time.monotonic()
        self._time_left -= max((now - self._looked_at) * 1000, at_least)
        self._looked_at = now


def _peek(budget: Budget, cost: int, ahead_of: int = 0) -> Budget:
    order = budget.order._replace(action=Action.PEEK, cost=cost, max_wait=0, ahead_of=ahead_of)
    peek = Budget(budget.policy, budget.rate, budget.key, order)
    peek.ban_key = budget.ban_key
    peek.is_quota = budget.is_quota
    return peek


def _until_retry(attempt: Charges) -> float:
    if attempt.refusal:  # The store is unavailable.
        return attempt.refusal.wait_ms or math.inf
    refusing = [budget for budget in attempt.budgets if budget.refused]
    if any(budget.wait_ms == NEVER for budget in refusing):
        return math.inf
    return max(POLL if budget.is_slot and budget.verdict.busy else budget.wait_ms for budget in refusing)
