"""Opening a store from settings, and short ways to give it orders."""

import secrets
from contextlib import closing, contextmanager
from typing import NamedTuple

from django.db import connections
from django.test import override_settings

from ratelimits.conf import get_conf
from ratelimits.core.orders import Action, Order
from ratelimits.core.rates import parse_rates
from ratelimits.models import Count
from ratelimits.stores.config import shared_store
from ratelimits.utils.aio import run_sync


class Seen(NamedTuple):
    """What most tests want of a verdict."""

    refused: int
    left: int
    wait: int
    reset_at: int
    receipt: int


def open_store(cache=None, **limits):
    cache = cache or {"BACKEND": "django.core.cache.backends.locmem.LocMemCache"}
    with override_settings(CACHES={"default": cache}, RATELIMITS={"TIMEOUT": 20, **limits}):
        return shared_store(get_conf())


@contextmanager
def database_alias(database, blocker, *, migrated=True):
    """Add a database, with the counts' table, to this process's. Yields its alias."""
    alias = f"counts{secrets.token_hex(4)}"
    connections.settings[alias] = connections.configure_settings({"default": dict(database)})["default"]
    try:
        with blocker.unblock(), closing(connections[alias]) as connection:
            if migrated:
                with connection.schema_editor() as editor:
                    editor.create_model(Count)
            yield alias
    finally:
        del connections.settings[alias]


def order(rate, **fields):
    return Order.of(parse_rates(rate)[0])._replace(**fields)


def new_key():
    return f"budget{{{secrets.token_hex(8)}}}"


def charge(store, key, rate="100/hour", now=0, **fields):
    [seen] = run_sync(decide(store, [(key, order(rate, **fields))], now=now))
    return seen


async def acharge(store, key, rate="100/hour"):
    [seen] = await decide(store, [(key, order(rate))], aio=True)
    return seen


async def decide(store, entries, aio=False, now=0):
    _, verdicts = await store.run(entries, aio, now)
    return [
        Seen(each.refused, max(order.capacity - each.used, 0), each.wait, each.reset_at, each.receipt)
        for (_, order), each in zip(entries, verdicts, strict=False)
    ]


def amended(order, receipt, cost, provisional=False):
    """The order that gives this order's charge another cost."""
    earlier = {"receipt": receipt, "old_cost": order.cost, "was_provisional": order.provisional}
    return order._replace(action=Action.AMEND, cost=cost, provisional=provisional, max_wait=0, **earlier)
