"""Python has ``itertools.batched`` only from 3.12."""

from collections.abc import Iterator
from typing import TypeVar

Item = TypeVar("Item")


def batched(items: list[Item], size: int) -> Iterator[list[Item]]:
    for start in range(0, len(items), size):
        yield items[start : start + size]
