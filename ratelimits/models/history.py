"""Who changed which value. The admin's own log cannot say: it needs a user, and a command has none."""

from django.db import models
from django.utils import timezone
from django.utils.translation import gettext_lazy as _

from ratelimits.models.overrides import USER_KEY
from ratelimits.utils.tenants import SEPARATOR


class Change(models.Model):
    class Action(models.TextChoices):
        ADD = "add", _("Added")
        CHANGE = "change", _("Changed")
        DELETE = "delete", _("Deleted")
        UNLOCK = "unlock", _("Unlocked")

    made_at = models.DateTimeField(_("time"), default=timezone.now)
    # No foreign key: the record outlives its user, who may live in another database.
    # For a command it is empty, or in a tenant just that tenant's suffix.
    user_pk = models.CharField(max_length=255, blank=True)
    imported = models.BooleanField(_("by import"), default=False)
    action = models.CharField(_("action"), max_length=10, choices=Action.choices)
    kind = models.CharField(
        _("type"),
        max_length=100,
        choices=[
            ("policy", _("Policy")),
            ("tier", _("Tier")),
            ("override", _("Override")),
            ("lockoutrule", _("Lockout rule")),
            ("signincounter", _("Account")),
        ],
    )
    object_pk = models.CharField(max_length=255)
    # A policy's, so that an import that puts the policy back finds its counts.
    uid = models.CharField(max_length=10, default="", db_default="", editable=False)
    name = models.CharField(_("name"), max_length=300)
    values = models.TextField(_("values"), blank=True)

    class Meta:
        ordering = ["-pk"]
        indexes = [models.Index(fields=["kind", "object_pk"])]
        default_permissions = ("view",)
        verbose_name = _("change")
        verbose_name_plural = _("history")

    def __str__(self) -> str:
        return f"{self.action} {self.kind} {self.name}"

    @property
    def author(self) -> str:
        """The user who made it, as a subject. Empty for a command or code."""
        return USER_KEY + self.user_pk if self.user_pk.partition(SEPARATOR)[0] else ""

    @property
    def undo_label(self) -> str:
        """Empty for an unlock, and for a reset, which is kept as a change of its policy. Neither can be undone."""
        if self.action == self.Action.UNLOCK or self.values.endswith('"in use" -> "reset"'):
            return ""
        return str(_("Restore") if self.action == self.Action.DELETE else _("Revert"))
