"""Carrying over what version 0.1 counted in a temporary file, or in Django's database cache."""

import sqlite3
import sys
from contextlib import closing, suppress
from pathlib import Path

from django.core.cache import caches
from django.db import connections, router

from ratelimits.conf import Conf
from ratelimits.stores.base import FORMAT, Store
from ratelimits.stores.cache import CacheStore
from ratelimits.stores.config import local_store, names_database_cache, old_local_path
from ratelimits.stores.moving import move
from ratelimits.stores.sqlite import LocalStore
from ratelimits.stores.sqlite_file import parts

_TIMEOUT = 30
_KEEP_ACTIVITY_SECONDS = 8 * 86_400


def carry_over(conf: Conf, target: Store) -> None:
    """For a site that counts in no shared cache."""
    path = old_local_path()
    if conf.cache and names_database_cache(conf):
        _carry(CacheStore(conf.cache, _TIMEOUT), _cache_keys(conf.cache), "cache", target)
    elif not conf.local_path and path.exists() and local_store(conf).path not in (None, path):
        source = LocalStore(path)
        _carry(source, source.find("", sys.maxsize), _origin(path), target)
        for file in (path, *parts(path)):
            with suppress(OSError):  # Windows deletes no open file. Its counts have been taken all the same.
                file.unlink()


def _carry(source: Store, keys: list[str], origin: str, target: Store) -> None:
    for key in keys:
        if "{" in key:
            move(key, source, target, note=f"from:{origin}:")
        elif key.startswith("activity:"):
            _copy_document(key, source, target)


def _copy_document(name: str, source: Store, target: Store) -> None:
    [document] = source.read([name])
    target.edit(name, lambda held: held or document or b"", _KEEP_ACTIVITY_SECONDS)


def _origin(path: Path) -> str:
    """The name under which version 0.2 noted what it had copied from this file."""
    with closing(sqlite3.connect(path)) as file, suppress(sqlite3.Error):
        return str(file.execute("SELECT * FROM origin").fetchone()[0])
    return ""


def _cache_keys(alias: str) -> list[str]:
    model = caches[alias].cache_model_class  # type: ignore[attr-defined]
    database = connections[router.db_for_write(model)]
    table = model._meta.db_table
    with database.cursor() as cursor:
        if table not in database.introspection.table_names(cursor):
            return []
        cursor.execute(f"SELECT cache_key FROM {database.ops.quote_name(table)} WHERE cache_key LIKE '%{FORMAT}%'")
        return [key.partition(FORMAT)[2] for (key,) in cursor.fetchall()]
