"""The lockout's rule and its counts."""

from typing import Any

from django.core.validators import MaxValueValidator, MinValueValidator
from django.db import models, router
from django.utils.translation import gettext_lazy as _


class LockoutRule(models.Model):
    """At most one row. With none, the fields' defaults apply."""

    max_failed_attempts = models.IntegerField(
        _("wrong passwords in a row"),
        default=5,
        validators=[MinValueValidator(1), MaxValueValidator(100)],
        help_text=_("This many lock the account. From 1 to 100."),
    )
    minutes = models.IntegerField(
        _("minutes locked"),
        default=15,
        validators=[MinValueValidator(1), MaxValueValidator(1440)],
        help_text=_("From 1 to 1440. A lock that has begun keeps its end."),
    )
    trust_devices = models.BooleanField(
        _("trust known browsers"),
        default=False,
        help_text=_(
            "A browser that has signed in to an account gets a cookie and a count of its own, "
            "so that a stranger cannot lock the owner out."
        ),
    )

    history_name = "Lockout rule"  # Stored, so not translated.

    class Meta:
        default_permissions = ("change", "view")
        verbose_name = _("lockout rule")
        verbose_name_plural = _("lockout rule")

    def __str__(self) -> str:
        return str(_("Lockout rule"))

    def save(self, *args: Any, **kwargs: Any) -> None:
        self.pk, kwargs["force_insert"] = 1, False
        super().save(*args, **kwargs)

    @classmethod
    def current(cls) -> "LockoutRule":
        return cls._default_manager.using(router.db_for_write(cls)).filter(pk=1).first() or cls()


class SignInCounter(models.Model):
    """Written by ``ratelimits.lockout.counters``. Times are Unix milliseconds, whatever ``USE_TZ`` is."""

    # user:PK, browser:NUMBER:PK, check:PK or, for a name that matches no account, name:HASH.
    account = models.CharField(max_length=255, unique=True)
    # No foreign key: the users may be in another database, or in a transaction that is still open.
    user_pk = models.CharField(max_length=240, blank=True, default="")
    failures = models.IntegerField(_("failures"), default=0)
    locked_until_ms = models.BigIntegerField(default=0)
    last_attempt_ms = models.BigIntegerField(default=0)
    last_address = models.CharField(_("last address"), max_length=45, blank=True, default="")

    class Meta:
        default_permissions = ("view",)
        permissions = [("unlock_signincounter", "Can unlock accounts")]
        verbose_name = _("locked account")
        verbose_name_plural = _("locked accounts")

    def __str__(self) -> str:
        return self.account
