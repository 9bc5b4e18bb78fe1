"""Copies of the last good rules, for a worker that starts while the database cannot be read.

One copy is in the machine's local file. Where a shared cache counts, another is in that cache, for a new machine.
That one is encrypted, because the rules hold the salt, with which a reader of the cache could test guesses against
the fingerprints in its keys.
"""

import json
import struct
import time
import zlib
from base64 import urlsafe_b64encode
from contextlib import suppress
from dataclasses import replace
from hashlib import sha256
from typing import Any, NamedTuple

from cryptography.fernet import Fernet, InvalidToken
from django.conf import settings
from django.db import connections
from django.utils.crypto import salted_hmac

from ratelimits.models.policies import StoredPolicy
from ratelimits.models.revision import primary_database
from ratelimits.rules.loading import RuleSet, Tokens, with_policies
from ratelimits.rules.overrides import Overrides
from ratelimits.stores import all_stores, get_store
from ratelimits.stores.base import Store, StoreError
from ratelimits.stores.cache import CacheStore
from ratelimits.stores.config import database_location
from ratelimits.stores.failover import FailoverStore
from ratelimits.stores.redis.store import RedisStore
from ratelimits.utils.log import logger

_KEEP_SECONDS = 366 * 86_400
_MOST_SHARED_BYTES = 500_000  # Well within memcached's 1 MB, and quick enough to send within the store's timeout.
_MOST_CLOCK_SKEW = 60
# The start of the shared copy, in clear: its version, and when its rules were read from the database.
_HEADER = struct.Struct("<32sd")


class _Copy(NamedTuple):
    """The rules as JSON holds them."""

    salt: str
    policies: dict[str, Any]
    tiers: Any
    overrides: list[Any] | None  # None if they were too many for the shared copy.

    @classmethod
    def of(cls, rules: RuleSet) -> "_Copy":
        policies = {each.name: (each.pk, each.uid, each.spec.to_fields()) for each in rules.policies.values()}
        return cls(rules.salt.decode(), policies, rules.tier_rows, rules.overrides.rows())

    def to_json(self) -> bytes:
        return json.dumps(self).encode()

    def to_rules(self, empty: RuleSet) -> RuleSet:
        salt = self.salt.encode()
        rules = with_policies(empty, {name: StoredPolicy(*row) for name, row in self.policies.items()}, self.tiers)
        overrides = Overrides(salt).updated(map(tuple, self.overrides or ()))
        return replace(rules, salt=salt, overrides=overrides, tokens=Tokens())


def save(rules: RuleSet, schemas: list[str], read_at: float = 0) -> None:
    """Write each copy that is missing or differs. ``read_at`` is when the database began to be read for these rules."""
    version = sha256(repr((rules.salt, rules.tokens, rules.digest, rules.overrides.digest())).encode()).digest()
    with suppress(StoreError):
        _save_local(rules, schemas, version)
    cache = _shared_cache()
    if cache and not cache.down_since:
        with suppress(StoreError):
            _save_shared(cache.store, rules, schemas, version, read_at)


def restore(empty: RuleSet, schemas: list[str]) -> RuleSet:
    """The saved rules or, where there are none, ``empty``."""
    # The shared copy comes first, since this machine may have been stopped when the rules last changed.
    copy = _read_shared(schemas)
    if copy is None or copy.overrides is None:
        copy = _read_local(schemas) or copy
    with suppress(ValueError, TypeError):
        return copy.to_rules(empty) if copy else empty
    return empty


def _local_store() -> Store:
    return next(each.store for each in all_stores() if not each.store.shared)


def _local_name(schemas: list[str]) -> str:
    """Several sites may have been given one LOCAL_PATH."""
    database = connections[primary_database()].settings_dict
    return f"rules:{database['HOST']}:{database['PORT']}:{database['NAME']}:{schemas[-1]}"


def _save_local(rules: RuleSet, schemas: list[str], version: bytes) -> None:
    store = _local_store()
    name = _local_name(schemas)
    if store.read([f"{name}:version"]) != [version]:
        data = _Copy.of(rules).to_json()
        store.edit(name, lambda _: data, _KEEP_SECONDS)
        store.edit(f"{name}:version", lambda _: version, _KEEP_SECONDS)


def _read_local(schemas: list[str]) -> _Copy | None:
    with suppress(StoreError, ValueError, TypeError):
        [data] = _local_store().read([_local_name(schemas)])
        return _Copy(*json.loads(data or b""))
    return None


def _shared_cache() -> FailoverStore | None:
    main = get_store()
    return main if isinstance(main.store, RedisStore | CacheStore) and main.store.shared else None


def _shared_name(schemas: list[str], secret: str | bytes) -> str:
    """Sites that share a cache have a copy each, unless they have the same database and the same secret."""
    site = f"{database_location(connections[primary_database()])}\n{schemas[-1]}"
    return f"rules:{salted_hmac('ratelimits.rules.saved', site, secret, algorithm='sha256').hexdigest()[:32]}"


def _cipher(secret: str | bytes) -> Fernet:
    key = salted_hmac("ratelimits.rules.saved", "encryption", secret, algorithm="sha256").digest()
    return Fernet(urlsafe_b64encode(key))


def _save_shared(store: Store, rules: RuleSet, schemas: list[str], version: bytes, read_at: float) -> None:
    def is_up_to_date(stored: bytes | None) -> bool:
        if not stored or len(stored) < _HEADER.size:
            return False
        their_version, their_read_at = _HEADER.unpack_from(stored)
        # A time far in the future comes from a wrong clock, and must not keep a copy in place.
        is_newer = read_at < their_read_at < time.time() + _MOST_CLOCK_SKEW
        return bool(their_version == version or is_newer)

    name = _shared_name(schemas, settings.SECRET_KEY)
    if is_up_to_date(store.read([name])[0]):
        return
    copy = _Copy.of(rules)
    data = zlib.compress(copy.to_json())
    if len(data) > _MOST_SHARED_BYTES:
        logger.warning("The rules are too large for their copy in the cache, so it leaves out the overrides.")
        data = zlib.compress(copy._replace(overrides=None).to_json())
    if len(data) > _MOST_SHARED_BYTES:
        data = b""  # Not even the policies fit. This reads as no copy, and takes the place of an outdated one.
    new = _HEADER.pack(version, read_at) + _cipher(settings.SECRET_KEY).encrypt(data)
    store.edit(name, lambda stored: stored if stored and is_up_to_date(stored) else new, _KEEP_SECONDS)


def _read_shared(schemas: list[str]) -> _Copy | None:
    cache = _shared_cache()
    if not cache:
        return None
    secrets = [settings.SECRET_KEY, *settings.SECRET_KEY_FALLBACKS]
    names = [_shared_name(schemas, secret) for secret in secrets]
    with suppress(StoreError):
        for secret, stored in zip(secrets, cache.call(lambda store: store.read(names)), strict=True):
            with suppress(InvalidToken, ValueError, TypeError, zlib.error):
                data = _cipher(secret).decrypt((stored or b"")[_HEADER.size :])
                return _Copy(*json.loads(zlib.decompress(data)))
    return None
