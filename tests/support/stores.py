"""Opening a store from settings, and short ways to give it orders."""

import secrets
from contextlib import closing, contextmanager
from typing import NamedTuple

from django.db import connections
from django.test import override_settings

from ratelimits.conf import get_conf
from ratelimits.core.orders import Order
from ratelimits.core.rates import parse_rates
from ratelimits.models import Count
from ratelimits.stores.config import shared_store
from ratelimits.utils.aio import run_sync


class Verdict(NamedTuple):
    refused: int
    left: int
    wait: int
    whole_at: int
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
    return Verdict(*run_sync(store.run([(key, order(rate, **fields))], False, now))[1][0])
