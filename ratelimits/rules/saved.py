"""A copy of the last good rules in the machine's local file, for a worker that starts while they cannot be read."""

import json
from contextlib import suppress
from dataclasses import replace

from django.db import connections

from ratelimits.models.policies import StoredPolicy
from ratelimits.models.revision import primary_database
from ratelimits.rules.loading import RuleSet, with_policies
from ratelimits.rules.overrides import Overrides
from ratelimits.stores import all_stores
from ratelimits.stores.base import Store, StoreError

_KEEP_SECONDS = 366 * 86_400


def _local_store() -> Store:
    return next(each.store for each in all_stores() if not each.store.shared)


def _name(schemas: list[str]) -> str:
    """Several sites may have been given one LOCAL_PATH."""
    database = connections[primary_database()].settings_dict
    return f"rules:{database['HOST']}:{database['PORT']}:{database['NAME']}:{schemas[-1]}"


def save(rules: RuleSet, schemas: list[str]) -> None:
    """Every worker calls this after a change. The short version spares all but the first the long copy."""
    name, version = _name(schemas), repr((rules.tokens, rules.digest, rules.overrides.digest())).encode()
    with suppress(StoreError):
        if (store := _local_store()).read([f"{name}:version"]) != [version]:
            policies = {each.name: (each.pk, each.uid, each.spec.to_fields()) for each in rules.policies.values()}
            data = json.dumps([rules.salt.decode(), policies, rules.tier_rows, rules.overrides.rows()]).encode()
            store.edit(name, lambda _: data, _KEEP_SECONDS)
            store.edit(f"{name}:version", lambda _: version, _KEEP_SECONDS)


def restore(empty: RuleSet, schemas: list[str]) -> RuleSet:
    """The saved rules or, where there are none, ``empty``."""
    with suppress(StoreError, ValueError, TypeError):
        salt, policies, tiers, overrides = json.loads(_local_store().read([_name(schemas)])[0] or b"")
        rules = with_policies(empty, {name: StoredPolicy(*row) for name, row in policies.items()}, tiers)
        found = Overrides(salt.encode()).updated(map(tuple, overrides))
        return replace(rules, salt=salt.encode(), overrides=found, tokens=("", ""))
    return empty
