"""How many sign-ins have failed in the last hour.

The store counts these, because the log does not tell invented names apart, and they must get a real name's answer.
A background job sends them, or every failure on the site would queue for one key.
"""

from collections import Counter, deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from django.http import HttpRequest

from ratelimits.callers import client_address
from ratelimits.core.ledger import MOST_USED
from ratelimits.core.orders import Action, Order, Window
from ratelimits.engine.activity_documents import HOUR
from ratelimits.lockout.counters import Row, Target
from ratelimits.lockout.progress import in_store, store_name
from ratelimits.stores.base import BATCH_SIZE
from ratelimits.utils import hooks
from ratelimits.utils.aio import run_sync
from ratelimits.utils.batches import batched
from ratelimits.utils.tenants import user_key
from ratelimits.utils.threads import Job, after_fork

_PEEK = Order(Action.PEEK, Window.ROLLING, MOST_USED, MOST_USED, HOUR)
_unsent: deque[str] = deque(maxlen=100_000)  # The name of a count, for each failure that it is to have.


@dataclass(frozen=True)
class RecentFailures:
    account: int = 0
    address: int = 0
    site: int = 0


def _names(targets: Sequence[Target | Row], request: HttpRequest | None) -> list[str]:
    """Those of the site's count, the address's, and each account's."""
    address = client_address(request).caller if request else ""
    accounts = {f"account {target.user_pk or target.account}" for target in targets}
    return [user_key("site"), f"address {address}", *accounts]


def add(targets: list[Row], request: HttpRequest | None) -> None:
    _unsent.extend(_names(targets, request))
    if hooks.under_test:
        flush()
    else:
        job.ask()


def read(targets: list[Target], request: HttpRequest | None) -> RecentFailures:
    """Of several accounts, that with the most failures is given."""
    flush()
    site, address, *accounts = _run([(name, _PEEK) for name in _names(targets, request)])
    return RecentFailures(max(accounts, default=0), address if request else 0, site)


def flush() -> None:
    costs: Counter[str] = Counter()
    with suppress(IndexError):  # Another thread has taken the rest.
        for _ in range(len(_unsent)):
            costs[_unsent.popleft()] += 1
    orders = [(name, _PEEK._replace(action=Action.AMEND, cost=cost)) for name, cost in costs.items()]
    for batch in batched(orders, BATCH_SIZE):
        _run(batch)


def _run(orders: list[tuple[str, Order]]) -> list[int]:
    """Returns what each count holds."""
    entries = [(store_name(name), order) for name, order in orders]
    _, verdicts = in_store(lambda store: run_sync(store.run(entries, False)))
    return [verdict.used for verdict in verdicts]


job = Job("recent failures", 0.1, flush)
after_fork(_unsent.clear)
job.at_exit(flush)
