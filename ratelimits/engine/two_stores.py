"""One decision over the cache and the database: a refusal by either leaves the other uncharged."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from itertools import groupby

from ratelimits.core.orders import PEEK
from ratelimits.engine.charges import Charges
from ratelimits.engine.durable import DurableCounts
from ratelimits.engine.reservations import give_back
from ratelimits.stores.failover import FailoverStore

ChargeIn = Callable[[FailoverStore, Charges], Awaitable[int]]


async def charge_both(charges: Charges, durable: DurableCounts, charge_in: ChargeIn, *, aio: bool) -> int:
    """Charge each stage in the cache and then in the database. Returns the time of the verdicts."""
    now, parts = 0, list[Charges]()
    for _, group in groupby(charges.budgets, lambda budget: budget.order.stage):
        budgets = list(group)
        cached, lasting = (
            charges.part([budget for budget in budgets if durable.store_for(budget.order) is store])
            for store in (durable.cache, durable.database)
        )
        now = await charge_in(durable.cache, cached)
        if not cached.is_admitted:
            await _keep_own_refusals(lasting, durable.database, charge_in)
        if lasting.budgets:
            now = await charge_in(durable.database, lasting)
        parts += cached, lasting
        if not (cached.is_admitted and lasting.is_admitted):
            await give_back([held for held in (*cached.held, *lasting.held) if held[1].receipt], aio=aio)
            break
    answered = {budget for part in parts for budget in part.budgets}
    charges.parts, charges.budgets = parts, [budget for budget in charges.budgets if budget in answered]
    for part in parts:
        charges.refused, charges.refusal = charges.refused | part.refused, charges.refusal or part.refusal
    return now


async def read_both(charges: Charges, durable: DurableCounts, charge_in: ChargeIn, *, aio: bool) -> int:
    """The cache is asked about all the budgets, so the same call tells whether the database has any to take over."""
    cached = [budget for budget in charges.budgets if durable.store_for(budget.order) is durable.cache]
    lasting = charges.part([budget for budget in charges.budgets if budget not in cached])
    if cached:
        await durable.catch_up([(budget.key, budget.order) for budget in cached], aio=aio)
    now = await charge_in(durable.cache, charges)
    if behind := [(budget.key, budget.order) for budget in lasting.budgets if budget.remaining < budget.limit]:
        await durable.catch_up(behind, aio=aio)
    await charge_in(durable.database, lasting)
    charges.budgets = [budget for budget in charges.budgets if budget in cached] + lasting.budgets
    return now


async def _keep_own_refusals(charges: Charges, store: FailoverStore, charge_in: ChargeIn) -> None:
    """Once the cache has refused, the database hears only of policies that refuse too, if refusing charges or bans."""
    counting = [budget for budget in charges.budgets if budget.order.count_refused or budget.ban]
    peek = charges.part([replace(budget, order=budget.order._replace(action=PEEK)) for budget in counting])
    await charge_in(store, peek)
    refusing = {budget.order.policy for budget in peek.budgets if budget.refused}
    charges.budgets = [budget for budget in counting if budget.order.policy in refusing]
