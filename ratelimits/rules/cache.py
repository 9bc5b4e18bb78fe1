"""Keeping this process's rules within two seconds of the database.

A request that finds the rules a second old asks a thread to check them, and goes on. Only one that finds them nearly
two seconds old, as after a quiet spell, waits for the answer.
"""

import asyncio
import threading
import time
from concurrent.futures import Future, wait
from functools import partial
from typing import Any

from asgiref.sync import sync_to_async
from django.core.signals import setting_changed
from django.db import Error, connections
from django.dispatch import receiver

from ratelimits.conf import get_conf
from ratelimits.models import Policy
from ratelimits.models.revision import primary_database, revised
from ratelimits.rules import saved
from ratelimits.rules.loading import RuleSet, load, override_rows
from ratelimits.rules.reader import SILENCE, Reader
from ratelimits.utils import hooks
from ratelimits.utils.clock import LONG_AGO, is_within
from ratelimits.utils.log import logger
from ratelimits.utils.tenants import django_tenants, schema_of, schemas_of
from ratelimits.utils.threads import after_fork

CHECK_EVERY = 1.0
OVERDUE = 1.9
REREAD_EVERY = 45.0  # Raw SQL changes no revision, so now and then the rows are read anyway.
PATIENCE = 0.75  # The longest that requests wait for one check, if there are rules to fall back on.
FIRST_PATIENCE = 20.0  # The same while the first rules are still arriving.
READ_ERRORS = (Error, ValueError, TypeError, AttributeError)  # Raw SQL can leave a value that Django cannot convert.

_checker = Reader("rules")
_sweeper = Reader("overrides")  # For slow work, which must not hold up a check.


class RuleCache:
    """The rules of one schema."""

    def __init__(self) -> None:
        self.schemas = schemas_of(Policy)  # A tenant that has our tables gets its own rules on top of the shared ones.
        conf = get_conf()
        self.rules = RuleSet.empty(conf, enabled=conf.enabled)
        self.error = ""  # Why the last check failed.
        self._reread_at = LONG_AGO
        self._unnoted: list[int] = []  # Overrides that raw SQL has changed.
        self._restoring = threading.Lock()
        self._restored = False  # Whether the rules come from a saved copy.
        self._restore_tried_at = LONG_AGO
        self.expire()

    def expire(self) -> None:
        """Make the next request wait for a check that starts after now."""
        self.checked_at = LONG_AGO  # When the last check that succeeded began.
        self.tried_at = LONG_AGO  # The same, or when the last check failed.
        self._asked_at = LONG_AGO
        self._asked: Future[None] | None = None  # The latest check.

    def get(self) -> RuleSet:
        if not self.rules.enabled:
            self.tried_at = time.monotonic()
            return self.rules
        if self.needs_connection():
            return self.check_here()
        asked = self._ask()
        while (seconds := self._patience(asked)) > 0:
            wait([asked], seconds)
        return self.rules if self.rules.tokens else self._restore()

    async def aget(self) -> RuleSet:
        if not self.rules.tokens or self.needs_connection():
            return await sync_to_async(self.get)()
        asked = self._ask()
        seconds = self._patience(asked)
        if seconds > 0:
            await asyncio.wait([asyncio.wrap_future(asked)], timeout=seconds)
        return self.rules

    def needs_connection(self) -> bool:
        """Whether only the request's own connection can see the database."""
        return bool(getattr(connections[primary_database()], "is_in_memory_db", bool)())

    def check_here(self) -> RuleSet:
        self._check()
        return self.rules

    def _ask(self) -> Future[None]:
        """The check that is under way, or else a new one."""
        asked = self._asked
        if asked is None or asked.done():
            self._asked_at = time.monotonic()
        elif not _checker.is_silent():
            return asked
        asked = self._asked = _checker.submit(self._check)
        return asked

    def _patience(self, asked: Future[None]) -> float:
        """For how many more seconds a request waits for this check."""
        serves_last_good_rules = self.error and self.rules.tokens
        if asked.done() or is_within(OVERDUE, self.checked_at) or serves_last_good_rules:
            return 0
        if self.rules.tokens or self.error:
            end = self._asked_at + PATIENCE
        else:  # The first rules are worth waiting for, as long as the database keeps answering.
            silent_since = max(self._asked_at, _checker.heard_at)
            end = min(self._asked_at + FIRST_PATIENCE, silent_since + SILENCE)
        return min(end - time.monotonic(), SILENCE)

    def _check(self) -> None:
        started = time.monotonic()
        read_at = time.time()  # For other machines to compare with.
        asked = self._asked
        old = self.rules
        unnoted = self._unnoted
        reread = not is_within(REREAD_EVERY, self._reread_at)
        try:
            new = load(old, self.schemas, reread=reread, also=unnoted, on_progress=self._progress)
        except READ_ERRORS as error:
            if not self.error:
                logger.error("The policies cannot be read from the database: %s. The last good ones serve.", error)
            self.error = str(error) or type(error).__name__
            self.tried_at = time.monotonic()
            return
        if self.error:
            logger.warning("The policies can be read from the database again.")
        if self.rules is not old and self.rules.tokens and not self._restored:
            return  # This check was given up for lost, and another has answered.
        self.rules = new
        self.error = ""
        self._restored = False
        unnoted.clear()
        if self._asked is asked:  # Otherwise a change was committed meanwhile, which needs another check.
            self.checked_at = self.tried_at = started
        if reread:
            self._reread_at = started
        # Each reread saves too, which brings back a copy that the cache has lost.
        # Many overrides take long to save, so a change to them alone waits for that.
        has_changed = new.matcher is not old.matcher if new.has_many_overrides else new is not old
        if reread or has_changed:
            _sweeper.submit(partial(saved.save, new, self.schemas, read_at))
        if reread and new.has_many_overrides and old.tokens:
            _sweeper.submit(self._sweep)

    def _progress(self, incomplete: RuleSet) -> None:
        """Until the first overrides have all been read, policies without them are better than none."""
        _checker.heard_at = time.monotonic()
        if not self.rules.tokens:
            self.rules = incomplete

    def _sweep(self) -> None:
        """Look through many overrides on a thread of their own, where it holds up neither a check nor a request."""
        self._unnoted = [pk for pk, _row in self.rules.overrides.differences(override_rows(self.schemas), None)]

    def _restore(self) -> RuleSet:
        """The database has not answered yet, so take the rules that another worker has saved."""
        with self._restoring:
            if self.rules.matcher.loaded or is_within(CHECK_EVERY, self._restore_tried_at):
                return self.rules
            rules = saved.restore(self.rules, self.schemas)
            self._restore_tried_at = time.monotonic()
            # The database may have answered meanwhile.
            if rules.tokens and not self.rules.matcher.loaded:
                self._restored = True
                self.rules = rules
        return self.rules


_caches: dict[str, RuleCache] = {}
_cache_class = RuleCache


def get_cache() -> RuleCache:
    hooks.before_use()
    schema = schema_of(Policy)
    return _caches.get(schema) or _caches.setdefault(schema, _cache_class())


def get_rules() -> RuleSet:
    cache = _caches.get(schema_of(Policy) if django_tenants() else "")
    # This is `is_within`, spelled out because every request comes here.
    if cache and 0 <= time.monotonic() - cache.tried_at < CHECK_EVERY and cache.rules.tokens:
        return cache.rules
    return get_cache().get()


async def aget_rules() -> RuleSet:
    if django_tenants():  # Only the request's thread knows the tenant.
        return await sync_to_async(get_rules)()
    cache = _caches.get("")
    if cache and is_within(CHECK_EVERY, cache.tried_at) and cache.rules.tokens:
        return cache.rules
    return await get_cache().aget()


def use(cache_class: type[RuleCache]) -> None:
    """A test run reads the rules in its own way."""
    global _cache_class
    _cache_class = cache_class
    _caches.clear()


@receiver(revised)
def _expire(**kwargs: Any) -> None:
    for cache in list(_caches.values()):
        cache.expire()


@receiver(setting_changed)
def _forget(setting: str, **kwargs: Any) -> None:
    if setting in ("RATELIMITS", "CACHES", "ROOT_URLCONF", "REST_FRAMEWORK"):
        _caches.clear()


after_fork(_expire)
