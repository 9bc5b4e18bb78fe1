"""The row that tells every process when to read the policies again."""

import secrets
from typing import Self

from django.db import models, router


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
    def load(cls, using: str | None = None) -> Self:
        return cls._default_manager.using(using or primary_database()).get_or_create(pk=1)[0]

    @classmethod
    def renew(cls, token: str, using: str) -> None:
        if not cls._default_manager.using(using).filter(pk=1).update(**{token: new_token()}):
            cls.load(using)
