"""The store that a replay counts in."""

import sys

import pytest

from ratelimits.stores.memory import MemoryStore
from tests.support.stores import charge


@pytest.mark.slow
def test_expired_budgets_take_no_memory_and_live_ones_stay():
    now = 1
    store, before = MemoryStore(lambda: now), sys.getallocatedblocks()
    charge(store, "kept", "1/day")
    for now in range(1000, 60_000_000, 1000):
        charge(store, f"key{now}", "1/s")
    assert sys.getallocatedblocks() - before < 60_000  # A key that stayed would take four.
    assert charge(store, "kept", "1/day").refused


def test_documents_and_keys_expire_on_its_clock():
    now = 1000
    store = MemoryStore(lambda: now)
    for _ in range(2):
        store.edit("notes", lambda old: (old or b"") + b"x", 5)
    assert (store.read(["notes", "other"]), store.find("note", 9)) == ([b"xx", None], ["notes"])
    now = 6000
    assert (store.read(["notes"]), store.find("note", 9)) == ([None], [])
