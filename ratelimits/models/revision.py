"""The row that tells every process when to read the policies again."""

import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from django.db import models, router, transaction
from django.db.models.functions import Concat, Left
from django.dispatch import Signal

# Sent in the process that made a change, once it is committed.
revised = Signal()
_JOURNAL_LENGTH = 8000
# Inside `one_change`, what it has noted already.
_noted: ContextVar[set[str] | None] = ContextVar("noted", default=None)


def new_token() -> str:
    return secrets.token_hex(16)


def primary_database() -> str:
    """Where our rows are written. We read there too: a replica may lag by more than we promise."""
    return router.db_for_write(Revision)


class Revision(models.Model):
    """One row. A change replaces a token inside its own transaction, so both commit or neither does."""

    policies = models.CharField(max_length=32, default=new_token)
    overrides = models.CharField(max_length=32, default=new_token)
    # The latest changes to overrides, newest first, as "token:pk ". It spares reading them all after each.
    journal = models.TextField(default="")
    # Keys the fingerprints of callers. It is not SECRET_KEY, so that rotating that keeps the counts.
    salt = models.CharField(max_length=32, default=new_token)

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.policies

    @classmethod
    def load(cls, using: str | None = None) -> "Revision":
        return cls._default_manager.using(using or primary_database()).get_or_create(pk=1)[0]


def note_change(model: Any, using: str, pk: int | None = None) -> None:
    """Note for other processes that one of our models has changed: one row, or with no ``pk`` any."""
    token, what = new_token(), "policies"
    changes: dict[str, Any] = {"policies": token}
    if model._meta.model_name == "override":
        what = str(pk or "")
        journal = Concat(models.Value(f"{token}:{what} "), "journal", output_field=models.TextField())
        changes = {"overrides": token, "journal": Left(journal, _JOURNAL_LENGTH)}
    if (noted := _noted.get()) is not None:
        if what in noted:
            return
        noted.add(what)
    if not Revision.objects.using(using).filter(pk=1).update(**changes):
        Revision.load(using)
    transaction.on_commit(lambda: revised.send(Revision), using)


def note_changed_row(sender: Any, instance: Any, using: str, action: str = "post", **kwargs: Any) -> None:
    """Receives ``post_save``, ``post_delete`` and ``m2m_changed``, which is also sent before its change."""
    if action.startswith("post"):
        note_change(sender, using, instance.pk)


@contextmanager
def one_change() -> Iterator[None]:
    """A transaction in which nobody else changes our rows, so that what was validated is what gets saved."""
    using = primary_database()
    with transaction.atomic(using):
        # A write takes the lock on every database; SQLite has no SELECT FOR UPDATE.
        if not Revision.objects.using(using).filter(pk=1).update(salt=models.F("salt")):
            Revision.load(using)
        outer = _noted.set(set())
        try:
            yield
        finally:
            _noted.reset(outer)


def overrides_changed_since(token: str, using: str) -> list[int] | None:
    """Their primary keys, or None if the journal cannot tell."""
    journal = Revision.objects.using(using).filter(pk=1).values_list("journal", flat=True).first() or ""
    newer, found, _ = f" {journal}".partition(f" {token}:")
    pks = [entry.partition(":")[2] for entry in newer.split()]
    return [*map(int, pks)] if found and all(map(str.isdecimal, pks)) else None


class NotingQuerySet(models.QuerySet[Any]):
    """Notes for other processes the changes for which Django sends no signal."""

    def update(self, **kwargs: Any) -> int:
        count = super().update(**kwargs)
        note_change(self.model, self.db)
        return count

    def bulk_create(self, objs: Iterable[Any], *args: Any, **kwargs: Any) -> list[Any]:
        created = super().bulk_create(objs, *args, **kwargs)
        note_change(self.model, self.db)
        return created


class NotingManager(models.Manager[Any]):
    queryset_class = NotingQuerySet

    def get_queryset(self) -> NotingQuerySet:
        """On the primary unless told otherwise: an operator must find the row that was saved a moment ago."""
        return self.queryset_class(self.model, using=self._db or router.db_for_write(self.model))
