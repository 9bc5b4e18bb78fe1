"""The database store's table, and which policies' counts it holds."""

from django.db import models


class UndumpedManager(models.Manager["Count"]):
    """Counts are no part of a fixture, so ``dumpdata`` finds none unless it is given ``--all``."""

    def get_queryset(self) -> models.QuerySet["Count"]:
        return super().get_queryset().none()


class Count(models.Model):
    """One budget or document. Only ``ratelimits.stores.database`` reads and writes these rows."""

    id = models.BigIntegerField(primary_key=True)  # A hash of the name.
    name = models.BinaryField()  # Bytes, so that no collation or encoding has a say in a search.
    value = models.BinaryField()
    version = models.BigIntegerField()  # Random, and new with each write.
    # Unix milliseconds, rounded up to a minute so that most writes leave the index alone.
    expires_ms = models.BigIntegerField(db_index=True)

    objects = UndumpedManager()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return bytes(self.name).decode(errors="replace")


class DurablePolicy(models.Model):
    """Notes that a policy's counts are in the database store. When its ``durable`` says otherwise, they are moved."""

    uid = models.CharField(max_length=32, primary_key=True)

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.uid
