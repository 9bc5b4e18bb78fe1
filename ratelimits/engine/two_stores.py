"""One decision over the cache and the database: a refusal by either leaves the other uncharged."""

from collections.abc import Callable, Coroutine
from itertools import groupby
from typing import Any

from ratelimits.core.decision import Budget
from ratelimits.core.orders import Action, Order, Window
from ratelimits.engine.amending import give_back
from ratelimits.engine.charges import Charges
from ratelimits.engine.reporting import peeks_beside
from ratelimits.stores.failover import FailoverStore
from ratelimits.stores.moving import move_found
from ratelimits.utils.caches import BoundedDict

Ask = Callable[[FailoverStore, Charges, bool, Order | None], Coroutine[Any, Any, int]]


class TwoStores:
    def __init__(self, cache: FailoverStore, database: FailoverStore, durable_policies: set[int], ask: Ask) -> None:
        self.cache = cache
        self.database = database
        self.durable_policies = durable_policies  # Their primary keys.
        self._ask = ask
        self._looked_for = BoundedDict[str, None]()  # The keys that the cache has been asked about.

    def is_durable(self, budget: Budget) -> bool:
        return budget.order.policy in self.durable_policies

    async def charge(self, charges: Charges, *, aio: bool) -> int:
        """Charge each stage in the cache and then in the database. Returns the time of the verdicts."""
        now = 0
        answered: set[Budget] = set()
        for _, group in groupby(charges.budgets, lambda budget: budget.order.stage):
            stage = list(group)
            cached = charges.part([budget for budget in stage if not self.is_durable(budget)])
            durable = charges.part([budget for budget in stage if self.is_durable(budget)])
            now = await self._ask(self.cache, cached, aio, None)
            # After a refusal the database is still asked, since a spent quota would make the wait longer.
            veto = None if cached.is_admitted else _veto(stage[0].order.stage)
            if durable.budgets and not cached.refusal:
                now = await self._ask_database(durable, veto, aio=aio)
            answered.update(cached.budgets, [] if cached.refusal else durable.budgets)
            charges.refused |= cached.refused or durable.refused
            charges.refusal = cached.refusal or durable.refusal
            if not (cached.is_admitted and durable.is_admitted):
                await give_back(cached.budgets, aio=aio)
                break
        charges.budgets = [budget for budget in charges.budgets if budget in answered]
        return now

    async def _ask_database(self, charges: Charges, veto: Order | None, *, aio: bool) -> int:
        """A cache that cannot list its keys may have counts from before their policy became durable."""
        now = await self._ask(self.database, charges, aio, veto)
        if self.cache.store.can_list_keys:
            return now
        keys: list[str] = []
        for budget in filter(_was_empty, charges.budgets):
            if budget.store is self.database and budget.key not in self._looked_for:
                self._looked_for[budget.key] = None
                keys += filter(None, [budget.key, budget.ban_key, *dict(peeks_beside(budget, budget.order))])
        if not keys:
            return now
        if await self.cache.in_thread(lambda: move_found(keys, self.cache, self.database), aio=aio):
            await give_back(charges.budgets, aio=aio)
            charges.refused = False
            now = await self._ask(self.database, charges, aio, veto)
        return now


def _veto(stage: int) -> Order:
    """A peek that never fits, so the stage is refused, as it has been in the cache."""
    return Order(Action.PEEK, Window.FIXED, amount=1, capacity=0, period=1000, stage=stage)


def _was_empty(budget: Budget) -> bool:
    own = budget.charge.cost if budget.charge else 0
    return not budget.is_slot and budget.verdict.used <= own
