"""The contract of a store, and what the stores that run the Python ledger share."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NoReturn, TypeVar
from zlib import crc32

from django.utils.translation import gettext_noop

from ratelimits.core import ledger
from ratelimits.core.orders import Action, Entry, Order, Verdict, Window
from ratelimits.core.translation import Translatable
from ratelimits.utils.aio import run_sync

# In every key, so that releases whose formats differ can share a store during a deploy.
FORMAT = "rl1:"
# A charge and not a ping: a full or read-only server answers pings.
PROBE = Order(Action.CHARGE, Window.FIXED, 10**12, 10**12, 1000)
# Longer lists are sent in parts, since a store that locks must lock all the keys of a call within its timeout.
BATCH_SIZE = 25

T = TypeVar("T")
Answer = tuple[int, list[Verdict]]
Change = Callable[[list[bytes | None], int], tuple[T, Mapping[int, ledger.Write]]]


class StoreError(Exception):
    """The store could not be used. Unless it is a `StoreDown`, the call may have been carried out."""


class StoreDown(StoreError):
    """The store is unavailable, and the call was certainly not carried out."""


class Store(ABC):
    """Every method raises `StoreError` and nothing else."""

    description: Translatable  # For operators. It holds no password.
    reach: str  # Who shares the counts. It is translated where it is shown.
    shared = True  # Whether that is more than this machine.
    can_list_keys = True

    @abstractmethod
    async def run(self, entries: Sequence[Entry], aio: bool, now: int = 0) -> Answer:
        """Carry out the orders atomically, at ``now`` or else on the store's clock. Returns that time too."""

    @abstractmethod
    def update_budgets(self, keys: Sequence[str], change: Change[T], now: int = 0) -> T:
        """Atomically call ``change(values, now)``, which returns a result and writes by position.

        The values are as `core.ledger` lays them out, and the keys share a hash tag. It may be called more than once.
        """

    @abstractmethod
    def find(self, text: str, most: int) -> list[str] | None:
        """Up to ``most`` live keys that contain the text, or None if this store cannot list its keys."""

    @abstractmethod
    def read(self, names: Sequence[str]) -> list[bytes | None]:
        """Documents that `edit` wrote."""

    @abstractmethod
    def edit(self, name: str, change: Callable[[bytes | None], bytes], seconds: int) -> None:
        """Replace a document atomically, and keep it for so long. ``change`` may be called more than once."""

    def probe(self) -> None:
        """Raise unless all of the store can count."""
        run_sync(self.run([("probe{all}", PROBE)], False))


class Unusable(Store):
    """Stands for a store whose settings cannot be used, so that this shows as an outage and not as a 500."""

    reach = gettext_noop("nothing")

    def __init__(self, description: Translatable, reason: str) -> None:
        self.description, self._reason = description, reason

    def _fail(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise StoreDown(self._reason)

    run = update_budgets = find = read = edit = _fail


def _with_checksums(change: Change[T], stored: list[bytes | None], now: int) -> tuple[T, Mapping[int, ledger.Write]]:
    """The ledger trusts what it is given, so a value that it did not write must read as empty."""
    values = [each[:-4] if each and crc32(each[:-4]).to_bytes(4) == each[-4:] else None for each in stored]
    result, writes = change(values, now)
    return result, {at: (value and value + crc32(value).to_bytes(4), end) for at, (value, end) in writes.items()}


class LastSeen(dict[str, T]):
    """What a process last saw under each key, as objects with a ``value``. It empties itself at about 4 MB."""

    size = 0

    def put(self, key: str, item: Any) -> None:
        if self.size > 4_000_000:
            self.clear()
            self.size = 0
        before: Any = self.get(key)
        self.size += len(item.value) + (-len(before.value) if before else 300)
        self[key] = item


class LockingStore(Store):
    """A store that can only hold keys still while Python changes them."""

    run_ledger = staticmethod(ledger.run)

    def __init__(self) -> None:
        self._failures = 0
        # An event loop's calls wait on these, since the site's own work may fill the loop's default executor.
        self._waiters = ThreadPoolExecutor(16, "ratelimits-store")

    def _give_up_if_failed(self, failures: int) -> None:
        """Calls that queued behind one that failed must not each wait as long again."""
        if failures != self._failures:
            raise StoreDown("The store failed while this call waited its turn.")

    async def run(self, entries: Sequence[Entry], aio: bool, now: int = 0) -> Answer:
        keys, orders = zip(*entries, strict=True)

        def change(values: list[bytes | None], now: int) -> tuple[Answer, Mapping[int, ledger.Write]]:
            verdicts, writes = self.run_ledger(orders, values, now)
            return (now, verdicts), writes

        if aio:
            return await self.aupdate(keys, partial(_with_checksums, change), now)
        return self.update(keys, partial(_with_checksums, change), now)

    def update_budgets(self, keys: Sequence[str], change: Change[T], now: int = 0) -> T:
        return self.update(keys, partial(_with_checksums, change), now)

    @abstractmethod
    def update(self, keys: Sequence[str], change: Change[T], now: int = 0) -> T:
        """Like `update_budgets`, with the values as they are stored."""

    async def aupdate(self, keys: Sequence[str], change: Change[T], now: int = 0) -> T:
        def in_turn(failures: int) -> T:
            self._give_up_if_failed(failures)
            return self.update(keys, change, now)

        return await asyncio.wrap_future(self._waiters.submit(in_turn, self._failures))

    def read(self, names: Sequence[str]) -> list[bytes | None]:
        return self.update(names, lambda values, now: (values, {})) if names else []

    def edit(self, name: str, change: Callable[[bytes | None], bytes], seconds: int) -> None:
        def write(values: list[bytes | None], now: int) -> tuple[None, Mapping[int, ledger.Write]]:
            new = change(values[0])
            return None, {} if new == values[0] else {0: (new, now + seconds * 1000)}

        self.update([name], write)
