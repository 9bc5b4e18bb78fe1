"""``ban``: shutting out a caller who goes over a limit.

A ban is a ledger of its own, beside the caller's budgets. Each request peeks at it in the call that charges them. While
the ban lasts that peek does not fit, so nothing is charged. The refusal that starts a ban makes a second call.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache, partial

from ratelimits.callers.addresses import is_proxy
from ratelimits.callers.caller import Caller
from ratelimits.core.addresses import NO_ADDRESS
from ratelimits.core.decision import Budget
from ratelimits.core.ledger import DAY_MS, Ledger, Write
from ratelimits.core.orders import NEVER, Action, Order, Verdict, Window
from ratelimits.core.policies import MAX_BANS
from ratelimits.rules.policies import LivePolicy
from ratelimits.stores.base import StoreError

# A ban's ledger holds three charges, which expire in this order. Their sum tells which are left.
_IN_FORCE = 4096  # Until the ban ends.
_SAME_OFFENCE = 64  # Until the budgets have room too. A refusal before then is no new offence.
# The third is the number of offences so far, and lasts until they are forgotten.


def ban_key(policy: LivePolicy, idents: str) -> str:
    """A shadow's bans stay apart, so that enforcing it bans nobody for what was allowed."""
    kind = "ban" if policy.enforced else "shadow-ban"
    return f"{policy.uid}:{kind}{{{idents}}}"


def can_be_banned(caller: Caller, idents: str) -> bool:
    """Not an address that is unknown or a proxy's, or one scanner would get every visitor banned."""
    address = caller.address
    if address is None or f"ip:{address.caller}" not in idents.split(","):
        return True
    return address is not NO_ADDRESS and not is_proxy(address, caller.http)


@lru_cache(maxsize=1024)
def peek_at_ban(order: Order) -> Order:
    """The order that goes with this one of a budget, and is refused while the caller is banned."""
    peek = Order(Action.PEEK, Window.ROLLING, _IN_FORCE, _IN_FORCE, DAY_MS)
    return peek._replace(stage=order.stage, policy=order.policy, shadow=order.shadow)


async def start_bans(budgets: Sequence[Budget], verdicts: dict[str, Verdict], now: int, *, aio: bool) -> None:
    """Ban whoever has just offended, and bring ``verdicts`` up to date."""
    for offence in filter(_is_offence, budgets):
        if verdicts[offence.ban_key].used >= _SAME_OFFENCE:
            continue
        lengths = [length.seconds * 1000 for length in offence.policy.ban]
        waits = [each.wait_ms for each in budgets if each.ban_key == offence.ban_key and each.refused]
        start = partial(_start, lengths, room_at=now + max(waits))
        with suppress(StoreError):  # The refusal stands, and the next one tries again.
            verdicts[offence.ban_key] = await offence.store.update_budgets([offence.ban_key], start, now, aio=aio)


def _is_offence(budget: Budget) -> bool:
    """It is an offence to be refused, without offering to wait, by a budget that is really spent."""
    is_spent = budget.refused and not budget.verdict.busy and budget.wait_ms != NEVER
    return bool(budget.ban_key and is_spent and budget.order.action is Action.CHARGE and not budget.order.max_wait)


def _start(
    lengths: list[int], stored: list[bytes | None], now: int, *, room_at: int
) -> tuple[Verdict, dict[int, Write]]:
    """This runs as a compare-and-swap, so of refusals that come together, all but the first find the ban in place."""
    ledger = Ledger(stored[0], now)
    is_new = ledger.used < _SAME_OFFENCE
    offences = min(ledger.used + 1, MAX_BANS) if is_new else ledger.used % _SAME_OFFENCE
    length = lengths[min(offences, len(lengths)) - 1]
    if is_new:
        ledger = Ledger(None, now)
        ledger.append(now + length, _IN_FORCE)
        ledger.append(room_at, _SAME_OFFENCE)
        ledger.append(ledger.newest + max(*lengths, DAY_MS), offences)
    is_in_force = ledger.used >= _IN_FORCE
    wait = min(ledger.oldest - now, length) if is_in_force else 0  # Another refusal may have come a moment after ours.
    return Verdict(refused=is_in_force, used=ledger.used, wait=wait), {0: ledger.dump()} if is_new else {}


def apply_bans(budgets: Sequence[Budget], verdicts: dict[str, Verdict], now: int) -> None:
    """A banned caller's budgets refuse until the ban has ended, whatever they hold."""
    for budget in budgets:
        ban = verdicts.get(budget.ban_key)
        if ban and ban.refused:
            own = budget.verdict
            budget.banned_until = now + ban.wait
            wait = NEVER if own.wait == NEVER else max(own.wait, ban.wait)
            reset_at = max(own.reset_at, budget.banned_until)
            budget.verdict = own._replace(refused=True, busy=False, wait=wait, reset_at=reset_at)
