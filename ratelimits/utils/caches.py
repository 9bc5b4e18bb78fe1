"""What a process remembers must not grow with its traffic."""

from collections import OrderedDict
from contextlib import suppress
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


class BoundedDict(OrderedDict[K, V]):
    """When it is full, a new item takes the place of the one that was set longest ago. Threads may share it."""

    most = 10_000

    def __setitem__(self, key: K, value: V) -> None:
        super().__setitem__(key, value)
        with suppress(KeyError):  # Another thread has removed it.
            self.move_to_end(key)
            if len(self) > self.most:
                self.popitem(last=False)
