"""The sign-in log. Its rows only report: no decision reads them."""

from typing import Any

from django.db import models
from django.utils.translation import gettext_lazy as _

from ratelimits.utils.tenants import tenant_suffix, user_key


class SignInEventQuerySet(models.QuerySet["SignInEvent"]):
    def current(self) -> "SignInEventQuerySet":
        """This tenant's events that have not expired, with the repeats that this process has yet to write."""
        from ratelimits.lockout import events  # That module writes these rows.

        events.flush_before_reading()
        return self.filter(tenant=tenant_suffix(), last_at__gt=events.oldest_kept())

    def for_user(self, user: Any) -> "SignInEventQuerySet":
        """The newest first."""
        return self.current().filter(user_pk=user_key(user.pk))


class SignInEvent(models.Model):
    """What happened once or more in one hour of the clock. Written by ``ratelimits.lockout.events``."""

    class Outcome(models.TextChoices):
        FAILED = "failed", _("Failed")
        SUCCEEDED = "succeeded", _("Succeeded")
        LOCKED = "locked", _("Locked")
        REFUSED = "refused", _("Refused during a lock")
        UNLOCKED = "unlocked", _("Unlocked")

    id = models.BigIntegerField(primary_key=True)  # A hash of the hour and of what its repeats share.
    tenant = models.CharField(max_length=64, blank=True)
    # As in `SignInCounter`. It is empty for a name that matches no account.
    user_pk = models.CharField(max_length=240, blank=True)
    outcome = models.CharField(_("outcome"), max_length=10, choices=Outcome)
    # These four are empty with no request, and in the row that takes the rest once there are too many.
    address = models.CharField(_("address"), max_length=45, blank=True)
    # What the limits count the address as, which for IPv6 is its /64. One person's address changes within that.
    network = models.CharField(max_length=45, blank=True)
    user_agent = models.CharField(_("user agent"), max_length=255, blank=True)
    route = models.CharField(_("route"), max_length=255, blank=True)
    count = models.IntegerField(_("count"), default=1)
    first_at = models.DateTimeField(_("first"))
    last_at = models.DateTimeField(_("last"))

    objects = SignInEventQuerySet.as_manager()

    class Meta:
        verbose_name = _("sign-in event")
        ordering = ["-last_at"]
        default_permissions = ("view",)
        indexes = [
            models.Index(fields=["user_pk", "last_at"], name="ratelimits_signin_user"),
            # These two have all that the Activity page asks of most rows, so that it need not read the table.
            models.Index(fields=["network", "last_at", "outcome", "tenant", "user_pk"], name="ratelimits_signin_from"),
            models.Index(fields=["last_at", "outcome", "tenant", "count"], name="ratelimits_signin_time"),
        ]

    def __str__(self) -> str:
        return f"{self.outcome} {self.address}"
