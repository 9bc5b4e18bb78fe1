"""How many sign-ins have failed in the last hour.

The store counts these, because the log does not tell invented names apart, and they must get a real name's answer.
"""

from contextlib import suppress
from dataclasses import dataclass

from django.http import HttpRequest

from ratelimits.callers import client_address
from ratelimits.core.ledger import MOST_USED
from ratelimits.core.orders import Action, Order, Window
from ratelimits.lockout.counters import Target, unique_key
from ratelimits.lockout.events import HOUR_MS
from ratelimits.lockout.progress import store_name
from ratelimits.stores import all_stores
from ratelimits.stores.base import StoreError
from ratelimits.utils.aio import run_sync


@dataclass(frozen=True)
class RecentFailures:
    account: int = 0
    address: int = 0
    site: int = 0


def count(action: Action, targets: list[Target], request: HttpRequest | None) -> RecentFailures:
    """Peek at the failures, or amend them by one. Of several accounts, that with the most is given."""
    accounts = {f"account {target.user_pk or target.account}" for target in targets}
    address = f"address {client_address(request).caller}" if request else ""
    site = f"site {unique_key('')}"
    names = [name for name in (*sorted(accounts), address, site) if name]
    order = Order(action, Window.ROLLING, MOST_USED, MOST_USED, HOUR_MS)
    orders = [(store_name(name), order) for name in names]
    for store in all_stores():
        with suppress(StoreError):
            _, verdicts = run_sync(store.run(orders, False))
            used = {name: verdict.used for name, verdict in zip(names, verdicts, strict=True)}
            return RecentFailures(max((used[name] for name in accounts), default=0), used.get(address, 0), used[site])
    return RecentFailures()
