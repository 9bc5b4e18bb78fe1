"""``wait=``: taking turns for room in a budget, across all workers.

Under a rate, the store makes the charge at once for the time when it fits, and the caller sleeps until then. Nobody
knows when a slot will be free, so those who wait for one queue up and poll.
"""

import asyncio
import time
from collections import deque
from dataclasses import replace

from ratelimits.core.decision import Budget, Decision
from ratelimits.core.ledger import MOST_USED
from ratelimits.core.orders import AT_ONCE, BANNED, BUCKET, CHARGE, NEVER, PEEK
from ratelimits.engine.charges import Charges, Held
from ratelimits.engine.limiter import Limiter
from ratelimits.engine.reservations import Reservation, give_back
from ratelimits.stores.failover import FailoverStore
from ratelimits.utils.aio import run_to_the_end

# Milliseconds between two looks at a queue: for those at its head, and at the most.
POLL, SLOWEST_POLL = 50, 1000

# Turns in a bucket's queue whose waiters were cancelled.
_unused_turns: deque[Held] = deque(maxlen=256)


class Waiter:
    def __init__(self, limiter: Limiter, charges: Charges, seconds: float, *, aio: bool) -> None:
        self._limiter, self._charges, self._aio = limiter, charges, aio
        self._left, self._looked_at = seconds * 1000, time.monotonic()
        self._slots = [budget for budget in charges.budgets if budget.order.window == AT_ONCE and budget.order.cost]
        # A place in a queue is a slot too, so that of a worker that dies is given up.
        self._tickets = Reservation()
        self._places = [
            replace(slot, key=f"queue:{slot.key}", order=slot.order._replace(capacity=MOST_USED))
            for slot in self._slots
        ]

    async def wait(self, reservation: Reservation | None) -> Decision:
        """Try until the charges of one enforced policy are admitted, or cannot be in time."""
        attempt = self._charges.part([])
        try:
            while True:
                while self._slots and self._left > 0 and (pause := await self._until_next_look()):
                    await self._sleep(min(pause, self._left))
                attempt = self._next_attempt()
                now = await self._send(attempt, reservation)
                if attempt.is_admitted or (retry := self._until_retry(attempt)) > self._left:
                    break
                await self._sleep(retry)
            await self._leave_queue()
            if attempt.is_admitted and (delay := max((budget.wait_ms for budget in attempt.budgets), default=0)):
                await self._sleep(delay)
                now += delay
                for budget in attempt.budgets:
                    budget.wait_ms = 0
        except BaseException:
            work = self._cancel(attempt)
            await (run_to_the_end(work) if self._aio else work)
            raise
        return self._limiter.conclude(attempt, now)

    async def _cancel(self, attempt: Charges) -> None:
        """The reservation's owner gives any slots back."""
        await self._leave_queue()
        for store, budget in attempt.held:
            if budget.receipt and budget.order.window == BUCKET:
                await self._give_up_turn(store, budget)
            elif budget.order.window != AT_ONCE:
                await give_back([(store, budget)], aio=self._aio)

    async def _give_up_turn(self, store: FailoverStore, budget: Budget) -> None:
        """Turns go back only from the end of a bucket's queue. One from the middle would be given out twice."""
        _unused_turns.append((store, budget))
        queue = replace(budget, order=budget.order._replace(action=PEEK, cost=0, receipt=0))
        await self._send(self._charges.part([queue]), None)
        ends_at = queue.reset_ms
        turns = [each for where, each in _unused_turns.copy() if where is store and each.key == budget.key]
        for turn in sorted(turns, key=lambda turn: -turn.receipt):
            if turn.receipt >= ends_at - 1:  # Receipts are rounded to the millisecond.
                await give_back([(store, turn)], aio=self._aio)
                ends_at = turn.reset_ms

    def _next_attempt(self) -> Charges:
        for budget in self._charges.budgets:
            # To wait is not to retry too early, so no refusal counts.
            budget.order = budget.order._replace(receipt=max(int(self._left), 1), count_refused=False)
            budget.store = ""
        return self._charges.part(self._charges.budgets.copy())

    @staticmethod
    def _until_retry(attempt: Charges) -> float:
        if attempt.refusal:  # The store is unavailable.
            return attempt.refusal.wait_ms or float("inf")
        refusing = [budget for budget in attempt.budgets if budget.refused]
        if any(budget.wait_ms == NEVER for budget in refusing):
            return float("inf")
        return max(
            POLL if each.order.window == AT_ONCE and each.refused != BANNED else each.wait_ms for each in refusing
        )

    async def _until_next_look(self) -> int:
        """Join the queues, or look at them again. 0 once there are slots for us and all ahead, or waiting is futile."""
        joining = self._places[0].order.action == CHARGE
        # A budget with no room would keep us from joining, so the first look has no cost.
        peeks = [
            replace(each, order=each.order._replace(action=PEEK, receipt=0, cost=0 if joining else each.order.cost))
            for each in self._charges.budgets
        ]
        look = self._charges.part([*self._places, *peeks])
        await self._send(look, self._tickets if joining else None)
        if look.refusal or not look.budgets or (look.refused and self._until_retry(look) > self._left):
            return 0
        free, rounds = {peek.key: peek.remaining for peek in peeks}, 0
        for place, slot in zip(self._places, self._slots, strict=True):
            wanted = MOST_USED - place.remaining
            if joining:
                place.order = place.order._replace(action=PEEK, receipt=place.receipt)
            else:
                wanted += slot.order.cost
            if wanted > free[slot.key]:
                rounds = max(rounds, -(-wanted // slot.limit))
        return min(POLL * rounds, SLOWEST_POLL)

    async def _send(self, charges: Charges, reservation: Reservation | None) -> int:
        work = self._limiter.charge(charges, reservation, aio=self._aio)
        now = await (run_to_the_end(work) if self._aio else work)
        self._spend(0)
        return now

    async def _leave_queue(self) -> None:
        if self._aio:
            await self._tickets.aclose()
        else:
            self._tickets.close()

    async def _sleep(self, milliseconds: float) -> None:
        if self._aio:
            await asyncio.sleep(milliseconds / 1000)
        else:
            time.sleep(milliseconds / 1000)
        self._spend(milliseconds)

    def _spend(self, at_least: float) -> None:
        """A test may have stopped the clock, and the wait must still end."""
        before, self._looked_at = self._looked_at, time.monotonic()
        self._left -= max((self._looked_at - before) * 1000, at_least)
