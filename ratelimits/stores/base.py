"""The contract of a store, and what the two stores that run the Python ledger share."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from ratelimits.core import ledger
from ratelimits.core.orders import Entry, Verdict

# In every key, so that releases whose formats differ can share a store during a deploy.
FORMAT = "rl1:"

T = TypeVar("T")
Answer = tuple[int, list[Verdict]]
Change = Callable[[list[bytes | None], int], tuple[T, Mapping[int, ledger.Write]]]


class StoreError(Exception):
    """The store could not be used. Unless it is a `StoreDown`, the call may have been carried out."""


class StoreDown(StoreError):
    """The store is known to be away, and the call was not sent."""


def now_ms() -> int:
    return int(time.time() * 1000)


class Store(ABC):
    """Every method raises `StoreError` and nothing else."""

    description: str  # For operators. It holds no password.
    reach: str  # What the counts are exact across.
    shared = True  # Whether that is more than this machine.

    @abstractmethod
    async def run(self, entries: Sequence[Entry], aio: bool, now: int = 0) -> Answer:
        """Carry out the orders atomically, at ``now`` or else on the store's clock. Returns that time too."""

    @abstractmethod
    def find(self, text: str, most: int) -> list[str] | None:
        """Up to ``most`` live keys that contain the text, or None if this store cannot list its keys."""

    @abstractmethod
    def read(self, names: Sequence[str]) -> list[bytes | None]:
        """Documents that `edit` wrote."""

    @abstractmethod
    def edit(self, name: str, change: Callable[[bytes | None], bytes], seconds: int) -> None:
        """Replace a document atomically, and keep it for so long. ``change`` may be called more than once."""


class LockingStore(Store):
    """A store that can only hold keys still while Python changes them."""

    @abstractmethod
    def update(self, keys: Sequence[str], change: Change[T], now: int = 0) -> T:
        """Call ``change(values, now)``, which returns a result and writes by position, with the keys locked."""

    async def run(self, entries: Sequence[Entry], aio: bool, now: int = 0) -> Answer:
        keys, orders = zip(*entries, strict=True)

        def change(values: list[bytes | None], now: int) -> tuple[Answer, Mapping[int, ledger.Write]]:
            verdicts, writes = ledger.run(orders, values, now)
            return (now, verdicts), writes

        return await asyncio.to_thread(self.update, keys, change, now) if aio else self.update(keys, change, now)

    def edit(self, name: str, change: Callable[[bytes | None], bytes], seconds: int) -> None:
        self.update([name], lambda values, now: (None, {0: (change(values[0]), now + seconds * 1000)}))
