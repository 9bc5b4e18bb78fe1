"""Counts in a dictionary, on a clock that the caller keeps."""

from collections.abc import Callable, Sequence

from django.utils.translation import gettext_noop

from ratelimits.core import ledger
from ratelimits.core.orders import Entry
from ratelimits.core.translation import Translatable
from ratelimits.stores.base import Answer, Change, LockingStore, T

_NOTHING = None, 0
_FEWEST_SWEPT = 10_000


class MemoryStore(LockingStore):
    """For one thread. Expired budgets are dropped whenever the number of keys has doubled."""

    description = Translatable(gettext_noop("memory"))
    reach = gettext_noop("this process")
    shared = False

    def __init__(self, clock: Callable[[], int]) -> None:
        super().__init__()
        self._clock = clock
        self._sweep_at = _FEWEST_SWEPT
        self._values: dict[str, ledger.Write] = {}

    async def run(self, entries: Sequence[Entry], aio: bool, now: int = 0) -> Answer:
        """Nothing else writes here, so the values need no checksum."""
        now = now or self._clock()
        values = self._values
        orders = [order for _, order in entries]
        stored = [values.get(key, _NOTHING)[0] for key, _ in entries]
        verdicts, writes = ledger.run(orders, stored, now)
        for position in writes:
            values[entries[position][0]] = writes[position]
        if len(values) > self._sweep_at:
            self._values = {key: value for key, value in values.items() if value[1] > now}
            self._sweep_at = max(2 * len(self._values), _FEWEST_SWEPT)
        return now, verdicts

    def update(self, keys: Sequence[str], change: Change[T], now: int = 0) -> T:
        now = now or self._clock()
        found = [self._values.get(key, _NOTHING) for key in keys]
        result, writes = change([value if expiry > now else None for value, expiry in found], now)
        self._values.update((keys[position], write) for position, write in writes.items())
        return result

    update_budgets = update

    def find(self, text: str, most: int) -> list[str]:
        return [key for key, (_, expiry) in self._values.items() if text in key and expiry > self._clock()][:most]
