"""The row that tells every process when to read the policies again."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from django.db import models, router, transaction
from django.dispatch import Signal

# Sent in the process that made a change, once it is committed.
revised = Signal()
# Inside `one_change`, the tokens that it has replaced already.
_announced: ContextVar[set[str] | None] = ContextVar("announced", default=None)


def new_token() -> str:
    return secrets.token_hex(16)


def primary_database() -> str:
    """Where our rows are written. We read there too: a replica may lag by more than we promise."""
    return router.db_for_write(Revision)


class Revision(models.Model):
    """One row. A change replaces a token inside its own transaction, so both commit or neither does."""

    policies = models.CharField(max_length=32, default=new_token)
    overrides = models.CharField(max_length=32, default=new_token)
    # Keys the fingerprints of callers. It is not SECRET_KEY, so that rotating that keeps the counts.
    salt = models.CharField(max_length=32, default=new_token)

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.policies

    @classmethod
    def load(cls, using: str | None = None) -> "Revision":
        return cls._default_manager.using(using or primary_database()).get_or_create(pk=1)[0]


def announce(model: Any, using: str) -> None:
    """Note a change to one of our models."""
    token = "overrides" if model._meta.model_name == "override" else "policies"
    if (announced := _announced.get()) is not None:
        if token in announced:
            return
        announced.add(token)
    if not Revision.objects.using(using).filter(pk=1).update(**{token: new_token()}):
        Revision.load(using)
    transaction.on_commit(lambda: revised.send(Revision), using)


@contextmanager
def one_change() -> Iterator[None]:
    """A transaction in which nobody else changes our rows, so that what was validated is what gets saved."""
    using = primary_database()
    with transaction.atomic(using):
        # A write takes the lock on every database; SQLite has no SELECT FOR UPDATE.
        if not Revision.objects.using(using).filter(pk=1).update(salt=models.F("salt")):
            Revision.load(using)
        outer = _announced.set(set())
        try:
            yield
        finally:
            _announced.reset(outer)


class AnnouncingQuerySet(models.QuerySet[Any]):
    """Announces the changes for which Django sends no signal."""

    def update(self, **kwargs: Any) -> int:
        count = super().update(**kwargs)
        announce(self.model, self.db)
        return count

    def bulk_create(self, *args: Any, **kwargs: Any) -> list[Any]:
        created = super().bulk_create(*args, **kwargs)
        announce(self.model, self.db)
        return created
