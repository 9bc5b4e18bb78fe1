"""What each customer has used of a quota. These rows only report: no decision reads them."""

from typing import Any

from django.db import models
from django.utils.translation import gettext_lazy as _

from ratelimits.utils.tenants import tenant_suffix

SITE_WIDE = ("", "route")  # With these as `per`, all tenants share a budget.


class UsageRecordQuerySet(models.QuerySet["UsageRecord"]):
    def for_policy(self, policy: str) -> "UsageRecordQuerySet":
        """The records of the policy with this name, also from before it was renamed or after it was deleted."""
        from ratelimits.models.policies import Policy

        uids = list(Policy.objects.filter(name=policy).values_list("uid", flat=True))
        records = self.filter(models.Q(policy_uid__in=uids) | models.Q(policy=policy))
        if suffix := tenant_suffix():
            return records.filter(models.Q(per__endswith=suffix) | models.Q(per__in=SITE_WIDE))
        return records

    def for_key(self, policy: str, key: Any = None) -> "UsageRecordQuerySet":
        """One customer's records, the newest first. ``key`` is as for `charge`."""
        from ratelimits.callers.caller import idents_for  # That needs the rules, which are built from these models.

        records = self.for_policy(policy)
        per = records.order_by().values_list("per", flat=True)[:1]
        return records.filter(idents=idents_for(policy, key, per))


class UsageRecord(models.Model):
    """One customer's use of a policy's longest limit in one period. A reset starts a further record for the period."""

    id = models.BigIntegerField(primary_key=True)  # A hash of the budget's key, `ends` and `resets`.
    policy = models.CharField(_("policy"), max_length=100)  # Its name at the time.
    policy_uid = models.CharField(max_length=10)
    per = models.TextField()  # The policy's key parts at the time, joined by commas, and then any tenant's suffix.
    idents = models.CharField(max_length=700)  # As in the budget's key.
    # Such as "team:acme". A user is named by primary key, and a value that may be a secret by its fingerprint.
    customer = models.TextField(_("customer"))
    period = models.IntegerField(default=0)  # In seconds. 0 for the daily records of a window that has no periods.
    starts = models.DateTimeField(_("starts"))
    ends = models.DateTimeField(_("ends"), db_index=True)
    resets = models.IntegerField(default=0)  # How often the budget had been reset before this record.
    used = models.BigIntegerField(_("used"), default=0)
    provisional = models.BigIntegerField(default=0)  # Estimates that were open when `used` was taken, and not in it.
    limit = models.BigIntegerField(_("limit"))
    plan = models.CharField(_("plan"), max_length=100, blank=True)  # The tier whose limit that was.
    as_of_ms = models.BigIntegerField(default=0)  # When `used` was taken, on the store's clock.

    objects = UsageRecordQuerySet.as_manager()

    class Meta:
        verbose_name = _("usage record")
        ordering = ["-ends", "-resets"]
        default_permissions = ("view",)
        indexes = [
            models.Index(fields=["idents"], name="ratelimits_usage_idents"),
            models.Index(fields=["policy_uid", "ends"], name="ratelimits_usage_policy"),
            models.Index(fields=["policy", "ends"], name="ratelimits_usage_name"),
        ]

    def __str__(self) -> str:
        return f"{self.customer} {self.policy} {self.starts:%Y-%m-%d}: {self.used}"
