"""``settle``: making the true cost of some work count, whether or not it fits."""

import json
from contextlib import suppress
from dataclasses import astuple, replace
from functools import partial
from hashlib import blake2b

from ratelimits.core.decision import Budget, Charge, Decision
from ratelimits.engine.amending import amend, send
from ratelimits.engine.limiter import Limiter
from ratelimits.stores import find_store
from ratelimits.stores.base import StoreError
from ratelimits.stores.failover import FailoverStore
from ratelimits.utils.aio import run_sync
from ratelimits.utils.clock import now_ms

_NOTE_SECONDS = 7 * 86_400


async def settle_budgets(limiter: Limiter, budgets: list[Budget], cost: int, *, aio: bool) -> Decision:
    """Make the charges to each budget add up to the cost. Where there are several, the last changes first."""
    # If a shadow policy that refused had been enforced, there would have been no work to pay for.
    is_shadow_refusal = any(budget.refused and budget.order.shadow for budget in budgets)
    counted = []
    for budget in budgets:
        is_given_back = budget.charge and budget.charge.is_given_back
        if not (budget.is_slot or is_given_back) and (budget.receipt or not is_shadow_refusal):
            counted.append(budget)
    last = {budget.key: budget for budget in counted}
    left = dict.fromkeys(last, cost)
    amendments = []
    for budget in counted:
        budget.store = _store_now(limiter, budget)
        charge = budget.charge = budget.charge or Charge(0, 0)  # A peek or a refusal made none.
        budget.is_estimate = False
        share = left[budget.key]
        if budget is not last[budget.key]:
            share = min(charge.cost + charge.expired_cost, share)
        left[budget.key] -= share
        if charge.id:
            await budget.store.in_thread(partial(_settle_once, budget, share), aio=aio)
        else:
            amendments.append(amend(budget, share, provisional=budget.awaits_outcome))
    await send(amendments, aio=aio)
    limiter.forget_refusals()
    return Decision(now_ms(), [budget for budget in last.values() if not budget.order.shadow], None, counted)


def _store_now(limiter: Limiter, budget: Budget) -> FailoverStore:
    """The decision may have been made before a fork, or before its policy's counts were moved."""
    is_moved = budget.policy.is_durable != (budget.order.policy in limiter.durable_policies)
    if budget.store is None or is_moved:
        return limiter.store_for(budget)
    return find_store(budget.store.store.description)


def _settle_once(budget: Budget, cost: int) -> None:
    """Other processes may hold this charge too, so a note in the store says how it stands.

    The new figure is swapped into that note, and only the difference from the old one is sent.
    """
    own = budget.charge
    assert own
    name = "settled:" + blake2b(f"{own.id} {budget.key}".encode(errors="replace"), digest_size=12).hexdigest()
    written = b""

    def dump(charge: Charge) -> bytes:
        return json.dumps([budget.resets, *astuple(replace(charge, id=""))]).encode()

    def swap(note: bytes | None) -> bytes:
        nonlocal written
        budget.resets, *fields = json.loads(note or original)
        budget.charge = old = replace(Charge(*fields), id=own.id)
        written = dump(replace(old, cost=max(cost - old.expired_cost, 0), is_provisional=budget.awaits_outcome))
        return written

    original = dump(own)
    try:
        budget.store.call(lambda store: store.edit(name, swap, _NOTE_SECONDS))
    except StoreError:
        # Even if the swap took place, trying again counts nothing twice.
        budget.resets, *_ = json.loads(original)
        budget.charge = own
        budget.store.call_on_return(partial(_settle_once, budget.snapshot(charge=replace(own)), cost))
        return
    run_sync(send([amend(budget, cost, provisional=budget.awaits_outcome)], aio=False))
    assert budget.charge
    settled = dump(budget.charge)
    if settled != written:  # It has a new receipt.
        with suppress(StoreError):
            budget.store.call(lambda store: store.edit(name, partial(_replace_own, written, settled), _NOTE_SECONDS))


def _replace_own(own: bytes, new: bytes, note: bytes | None) -> bytes:
    return note if note and note != own else new
