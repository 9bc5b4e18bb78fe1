"""Exceptions for single callers, and the subjects that name them."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from typing import Any

from django.contrib.auth import get_user_model
from django.core.exceptions import ValidationError
from django.db import models
from django.utils import timezone
from django.utils.translation import gettext_lazy as _

from ratelimits.conf import get_conf, has_middleware
from ratelimits.core.errors import InvalidValue, quote
from ratelimits.core.rates import AT_ONCE, UNLIMITED, parse_rates
from ratelimits.core.subjects import MAX_SUBJECT_LENGTH, Subject
from ratelimits.models.policies import Policy, Tier
from ratelimits.models.revision import AnnouncingManager, Revision

USER_KEY = "user:pk="  # How a table names a user, whose name may change or be an e-mail address.
LAST_YEAR = 9000  # Later dates overflow when they move between time zones.


def find_user(name: str) -> Any:
    """The user that an operator means by a user name, an e-mail address or ``pk=KEY``."""
    model: Any = get_user_model()
    users = model._default_manager.all()
    fields = {field.name for field in model._meta.fields}
    lookups = [model.USERNAME_FIELD, f"{model.USERNAME_FIELD}__iexact"]
    if model.get_email_field_name() in fields:
        lookups.append(f"{model.get_email_field_name()}__iexact")
    value = model.normalize_username(name)
    if name.startswith("pk="):
        lookups, value = ["pk"], name.removeprefix("pk=")
    for lookup in lookups:
        try:
            found = list(users.filter(**{lookup: value})[:2])
        except (ValueError, ValidationError):  # Not a value that this column can hold.
            continue
        if len(found) > 1:
            raise InvalidValue(f"Several users match {quote(name)}. Give the exact user name.")
        if found:
            return found[0]
    raise InvalidValue(f"No user has the name or e-mail address {quote(name)}.")


def shown_subjects(subjects: Iterable[str]) -> dict[str, str]:
    """Each subject as an operator would type it: ``user:alice`` for ``user:pk=KEY``. One query at most."""
    model, shown, keys = get_user_model(), {each: each for each in subjects}, []
    for subject in shown:
        if subject.startswith(USER_KEY):
            with suppress(ValidationError):  # Code may give a key that is no user's.
                key = model._meta.pk.to_python(subject.removeprefix(USER_KEY))
                model._meta.pk.run_validators(key)
                keys.append(key)
    users = model._default_manager.in_bulk(keys)
    return shown | {f"{USER_KEY}{pk}": f"user:{user.get_username()}" for pk, user in users.items()}


def key_named(kind: str, *more: str) -> str:
    """The kind of subject that an operator means, in whatever case it was typed."""
    kinds = ["ip", "user", *more, *get_conf().keys]
    if found := kind if kind in kinds else {each.lower(): each for each in kinds}.get(kind.lower()):
        return found
    raise InvalidValue(f"{quote(kind)} is not one of: {', '.join(kinds)}.")


def stored_subject(text: str) -> Subject:
    """What an operator typed, as an override keeps it: a user as ``user:pk=KEY``, a secret as a fingerprint."""
    subject = Subject.parse(text)
    if subject.kind == "ip":
        return subject
    if subject.kind == "user" and not subject.is_fingerprint:
        return Subject("user", f"pk={find_user(subject.value).pk}")
    subject = Subject(key_named(subject.kind), subject.value)
    if subject.may_be_secret:
        return Subject(subject.kind, subject.mark(Revision.load().salt.encode()))
    return subject


class Override(models.Model):
    class Action(models.TextChoices):
        BLOCK = "block", _("Block (403)")
        EXEMPT = "exempt", _("Exempt")
        RATE = "rate", _("Give its own rate")
        TIER = "tier", _("Put in a tier")

    subject = models.CharField(
        _("subject"),
        max_length=MAX_SUBJECT_LENGTH,
        db_index=True,
        help_text=_(
            "ip:203.0.113.5, ip:203.0.113.0/24, user:alice, or one of the site's keys, such as team:acme. "
            "Policies that are checked before authentication see only ip: overrides."
        ),
    )
    action = models.CharField(
        _("action"),
        max_length=20,
        choices=Action.choices,
        help_text=_("When several apply, a block comes first, then an exemption, an own rate and a tier."),
    )
    rate = models.CharField(
        _("rate"),
        max_length=200,
        blank=True,
        help_text=_("For an own rate: such as 1000/min, or several with commas, or unlimited."),
    )
    tier = models.ForeignKey(
        Tier,
        verbose_name=_("tier"),
        null=True,
        blank=True,
        on_delete=models.PROTECT,
        related_name="overrides",
        help_text=_("The tier to put the subject in."),
    )
    policy = models.ForeignKey(
        Policy,
        verbose_name=_("policy"),
        null=True,
        blank=True,
        on_delete=models.CASCADE,
        related_name="overrides",
        help_text=_("With none, the override holds for all policies, and a block covers the whole site."),
    )
    reason = models.CharField(
        _("reason"), max_length=500, blank=True, help_text=_("For other operators. Callers never see it.")
    )
    expires_at = models.DateTimeField(
        _("expires at"), null=True, blank=True, help_text=_("With none, it holds until it is deleted.")
    )

    objects = AnnouncingManager()

    class Meta:
        ordering = ["-pk"]
        verbose_name = _("override")
        verbose_name_plural = _("overrides")

    def __str__(self) -> str:
        return f"{self.shown_subject}: {self.action}"

    def save(self, *args: Any, **kwargs: Any) -> None:
        if not self.subject.startswith(USER_KEY):
            self.subject = str(stored_subject(self.subject))
        vars(self).pop("shown_subject", None)
        super().save(*args, **kwargs)

    def clean(self) -> None:
        errors = {}
        try:
            self.subject = str(stored_subject(self.subject))
        except InvalidValue as error:
            errors["subject"] = str(error)
        try:
            self.rate = self._clean_rate()
        except InvalidValue as error:
            errors["rate"] = str(error)
        if (self.action == self.Action.TIER) != (self.tier_id is not None):
            errors["tier"] = "Choose a tier when the action is to put the subject in one, and only then."
        if self.expires_at and self.expires_at.year > LAST_YEAR:
            errors["expires_at"] = "This is too far off. For an override with no end, leave it empty."
        if errors:
            raise ValidationError(errors)

    @cached_property
    def shown_subject(self) -> str:
        return shown_subjects([self.subject])[self.subject]

    @property
    def history_name(self) -> str:
        return f"{self.subject}: {self.action}"

    def history_values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("subject", "action", "rate", "reason")} | {
            "expires_at": self.expires_at and self.expires_at.replace(microsecond=0),  # As the admin's form keeps it.
            "tier": self.tier and self.tier.name,
            "policy": self.policy and self.policy.name,
        }

    def _clean_rate(self) -> str:
        if (self.action == self.Action.RATE) != bool(self.rate):
            raise InvalidValue("Give a rate when the action is an own rate, and only then.")
        if not self.rate:
            return ""
        rates = parse_rates(self.rate)
        if any(rate.window == AT_ONCE for rate in rates) and not has_middleware():
            raise InvalidValue("A slot acts after the view, so it needs RateLimitMiddleware.")
        return ", ".join(map(str, rates)) or UNLIMITED


def name_subjects(overrides: Collection[Override]) -> None:
    """Fill in each one's ``shown_subject``, in one query."""
    shown = shown_subjects(each.subject for each in overrides)
    for each in overrides:
        each.shown_subject = shown[each.subject]


def timestamp(moment: datetime) -> float:
    """Unix seconds, also with ``USE_TZ = False``, where the database keeps the site's local time."""
    if timezone.is_naive(moment):
        moment = timezone.make_aware(moment, timezone.get_default_timezone())
    return moment.timestamp()
