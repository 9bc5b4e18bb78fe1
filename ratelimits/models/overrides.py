"""Exceptions for single callers, and the subjects that name them."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from datetime import datetime
from functools import cache, cached_property
from typing import Any, ClassVar

from django.contrib.auth import get_user_model
from django.core.exceptions import ValidationError
from django.db import models
from django.db.models.functions import Lower
from django.db.models.signals import pre_save
from django.dispatch import receiver
from django.utils import timezone
from django.utils.translation import gettext_lazy as _

from ratelimits.conf import get_conf, has_middleware
from ratelimits.core.addresses import canonical_network
from ratelimits.core.errors import InvalidValue, quote
from ratelimits.core.rates import AT_ONCE, UNLIMITED, parse_rates
from ratelimits.core.subjects import MAX_SUBJECT_LENGTH, Subject
from ratelimits.core.translation import gettext
from ratelimits.models.policies import Policy, Tier
from ratelimits.models.revision import NotingManager, NotingQuerySet, Revision
from ratelimits.models.validation import ValidatedModel
from ratelimits.utils.batches import batched
from ratelimits.utils.tenants import (
    current_schema,
    has_table,
    is_tenants,
    local_key,
    names_other_tenant,
    tenant_suffix,
    use_schema,
    user_key,
)

USER_KEY = "user:pk="  # How a table names a user, whose name may change or be an e-mail address.
LAST_YEAR = 9000  # Later dates overflow when they move between time zones.
_LIKE_AN_ADDRESS = re.compile(r"[0-9]+\.[0-9]+\.[^@]*$")
_BATCH = 900  # Names in one query.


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
        lookups, value = ["pk"], local_key(name.removeprefix("pk="))
    for lookup in lookups:
        try:
            found = list(users.filter(**{lookup: value})[:2])
        except (ValueError, ValidationError):  # Not a value that this column can hold.
            continue
        if len(found) > 1:
            raise InvalidValue(gettext("Several users match %(name)s. Give the exact user name.", name=quote(name)))
        if found:
            return found[0]
    if _LIKE_AN_ADDRESS.match(name):
        canonical_network(name)  # Raises the error for a mistyped address.
    if name.startswith("pk="):
        raise InvalidValue(gettext("No user has the primary key %(key)s.", key=quote(name.removeprefix("pk="))))
    message = gettext("No user has the name or e-mail address %(name)s.", name=quote(name))
    with suppress(InvalidValue):  # The logs name a user as user:KEY.
        find_user(f"pk={name}")
        message += " " + gettext("For the user with that primary key, write %(subject)s.", subject=USER_KEY + name)
    raise InvalidValue(message)


def _find_users(names: Iterable[str]) -> dict[str, Any]:
    """What `find_user` would answer, in a few queries for all. It leaves out the names that it cannot settle."""
    model: Any = get_user_model()
    texts = {field.name for field in model._meta.fields if isinstance(field, models.CharField | models.TextField)}
    username, email = model.USERNAME_FIELD, model.get_email_field_name()
    if username not in texts:
        return {}
    lookups: list[tuple[Any, Callable[[str], str]]] = [(models.F(username), str), (Lower(username), str.lower)]
    if email in texts:
        lookups.append((Lower(email), str.lower))
    left = {name: model.normalize_username(name) for name in names if not name.startswith("pk=")}
    found: dict[str, list[Any]] = {}
    for column, fold in lookups:
        values, users = list({fold(value) for value in left.values()}), defaultdict(list)
        for batch in batched(values, _BATCH):
            rows = model._default_manager.annotate(ratelimits_name=column)
            for user in rows.filter(ratelimits_name__in=batch):
                users[user.ratelimits_name].append(user)
        found |= {name: users[fold(value)] for name, value in left.items() if fold(value) in users}
        left = {name: value for name, value in left.items() if name not in found}
    return {name: matches[0] for name, matches in found.items() if len(matches) == 1}


def user_subject(pk: Any) -> str:
    """How an override or the history names the user with this primary key."""
    return USER_KEY + user_key(pk)


def shown_subjects(subjects: Iterable[str]) -> dict[str, str]:
    """Each subject as an operator would type it: ``user:alice`` for ``user:pk=KEY``. One query at most."""
    model, shown, keys = get_user_model(), {each: each for each in subjects}, []
    for subject in shown:
        if subject.startswith(USER_KEY) and (text := local_key(subject.removeprefix(USER_KEY))):
            with suppress(ValidationError):  # Code may give a key that is no user's.
                key = model._meta.pk.to_python(text)
                model._meta.pk.run_validators(key)
                keys.append(key)
    users = model._default_manager.in_bulk(keys)
    return shown | {user_subject(pk): f"user:{user.get_username()}" for pk, user in users.items()}


def key_named(kind: str, *more: str) -> str:
    """The kind of subject that an operator means, in whatever case it was typed."""
    kinds = ["ip", "user", "api_key", *more, *get_conf().keys]
    if found := kind if kind in kinds else {each.lower(): each for each in kinds}.get(kind.lower()):
        return found
    message = gettext("Before the colon comes the kind of caller, and %(kind)s is not one of: %(kinds)s.")
    raise InvalidValue(message % {"kind": quote(kind), "kinds": ", ".join(kinds)})


def current_salt() -> bytes:
    with use_schema("" if has_table("", Revision) else current_schema()):
        return Revision.load().salt.encode()


def stored_subject(
    text: str, find_user: Callable[[str], Any] = find_user, salt: Callable[[], bytes] = current_salt
) -> Subject:
    """What an operator typed, as an override keeps it: a user as ``user:pk=KEY``, a secret as a fingerprint."""
    subject = Subject.parse(text)
    if subject.kind == "ip" or (text.startswith(USER_KEY) and is_tenants(text) and not local_key(text)):
        return subject
    if subject.kind == "user" and not subject.is_fingerprint:
        return Subject("user", f"pk={user_key(find_user(subject.value).pk)}")
    kind, value = key_named(subject.kind), subject.value if subject.is_fingerprint else _in_tenant(subject.value)
    if kind == "api_key" and not subject.is_fingerprint:
        from ratelimits.callers.credentials import find_key, key_ident  # That package imports the models.

        return Subject(kind, key_ident(find_key(subject.value) or subject.value, salt()))
    return Subject(
        kind, Subject(kind, value).ident(salt()) if get_conf().hides(Subject(kind, subject.value)) else value
    )


def former_subjects(text: str) -> list[str]:
    """What else may be stored for a subject: its form before READABLE_KEYS named it, or 0.2's for a sign-in token."""
    from ratelimits.callers.credentials import find_key, row_ident

    kind, _colon, value = text.strip().partition(":")
    if kind in get_conf().readable_keys:
        return [f"{kind}:{Subject(kind, _in_tenant(value)).ident(current_salt())}"]
    token = find_key(text.strip().removeprefix("api_key:"))
    return [f"api_key:{row_ident(token, current_salt())}"] if token else []


def _in_tenant(text: str) -> str:
    suffix = tenant_suffix()
    return text if text.endswith(suffix) or names_other_tenant(text) else text + suffix


def _stored_subjects(texts: Iterable[str]) -> dict[str, str]:
    """What to write for each subject that code gives, in a few queries for all. A user's key is taken on trust."""
    stored = {text: _in_tenant(str(text)) for text in texts}
    typed = {text: Subject.parse(text) for text in stored if not str(text).startswith(USER_KEY)}
    users, salt = _find_users(each.value for each in typed.values() if each.kind == "user"), cache(current_salt)
    for text in typed:
        stored[text] = str(stored_subject(text, lambda name: users.get(name) or find_user(name), salt))
    return stored


def _store_subjects(overrides: Collection["Override"]) -> None:
    overrides = [each for each in overrides if not each.is_grant]  # A grant's subject is only for people to read.
    stored = _stored_subjects(each.subject for each in overrides)
    for each in overrides:
        each.subject = stored[each.subject]
        vars(each).pop("shown_subject", None)


class OverrideQuerySet(NotingQuerySet):
    """Writes subjects as ``save()`` does. All are read before any is written, so a bad one changes nothing."""

    def bulk_create(self, objs: Iterable[Any], *args: Any, **kwargs: Any) -> list[Any]:
        _store_subjects(objs := list(objs))
        return super().bulk_create(objs, *args, **kwargs)

    def bulk_update(self, objs: Iterable[Any], fields: Iterable[str], batch_size: int | None = None) -> int:
        objs, fields = list(objs), list(fields)
        if "subject" in fields:
            _store_subjects([each for each in objs if isinstance(each.subject, str)])
        return super().bulk_update(objs, fields, batch_size)

    def update(self, **kwargs: Any) -> int:
        subject: Any = kwargs.get("subject")
        if hasattr(subject, "resolve_expression"):
            texts = dict(self.annotate(new_subject=subject).values_list("pk", "new_subject"))
            stored = _stored_subjects(texts.values())
            whens = [models.When(pk=pk, then=models.Value(stored[t])) for pk, t in texts.items() if stored[t] != t]
            kwargs["subject"] = models.Case(*whens, default=subject, output_field=models.CharField())
        elif subject is not None:
            kwargs["subject"] = _stored_subjects([subject])[subject]
        return super().update(**kwargs)

    def get_or_create(self, defaults: Any = None, **kwargs: Any) -> tuple[Any, bool]:
        """``update_or_create()`` comes through here too."""
        if isinstance(subject := kwargs.get("subject"), str):
            with suppress(InvalidValue):  # A row may still have it. If none does, creating one raises.
                kwargs["subject"] = _stored_subjects([subject])[subject]
        return super().get_or_create(defaults, **kwargs)


class OverrideManager(NotingManager):
    queryset_class = OverrideQuerySet


class Override(ValidatedModel):
    class Action(models.TextChoices):
        BLOCK = "block", _("Block")
        EXEMPT = "exempt", _("Exempt from limits")
        RATE = "rate", _("Set a different rate")
        TIER = "tier", _("Put in a tier")
        GRANT = "grant", _("Add for one period")

    subject = models.CharField(
        _("caller"),
        max_length=MAX_SUBJECT_LENGTH,
        db_index=True,
        help_text=_(
            "A user's name or e-mail address, an IP address (203.0.113.5) or a range (203.0.113.0/24). For an API key, "
            "write api_key: and then the key, its prefix or its client id; no secret is kept. For anything else that "
            "the site counts by, write its kind and its value, such as team:acme."
        ),
    )
    action = models.CharField(
        _("action"),
        max_length=20,
        choices=Action.choices,
        help_text=_(
            "A blocked caller gets a 403. If a caller has several overrides, a block wins, "
            "then an exemption, then a rate, then a tier."
        ),
    )
    rate = models.CharField(
        _("rate"),
        max_length=200,
        blank=True,
        help_text=_(
            "Only for “Set a different rate”: 1000/min, several such as 1000/min, 50000/day, or unlimited. "
            "It replaces all of the policy's limits for this caller."
        ),
    )
    tier = models.ForeignKey(
        Tier,
        verbose_name=_("tier"),
        null=True,
        blank=True,
        on_delete=models.PROTECT,
        related_name="overrides",
        help_text=_("Only for “Put in a tier”."),
    )
    policy = models.ForeignKey(
        Policy,
        verbose_name=_("policy"),
        null=True,
        blank=True,
        on_delete=models.CASCADE,
        related_name="overrides",
        help_text=_("To raise a limit, choose its policy. A block for all policies covers the whole site."),
    )
    reason = models.CharField(
        _("reason"), max_length=500, blank=True, help_text=_("For other operators. Callers never see it.")
    )
    expires_at = models.DateTimeField(
        _("ends at"), null=True, blank=True, help_text=_("If empty, the override lasts until you delete it.")
    )
    # Only a grant has these. `idents` pick its budget, and `grant_id` is what the site's code gave as `id`.
    amount = models.PositiveBigIntegerField(_("amount"), default=0, db_default=0, editable=False)
    idents = models.TextField(default="", db_default="", editable=False)
    grant_id = models.CharField(_("grant ID"), max_length=200, null=True, editable=False)  # noqa: DJ001

    objects: ClassVar[OverrideManager] = OverrideManager()

    class Meta:
        ordering = ["-pk"]
        constraints = [models.UniqueConstraint(fields=["policy", "grant_id"], name="ratelimits_unique_grant")]
        verbose_name = _("override")
        verbose_name_plural = _("overrides")

    def __str__(self) -> str:
        return f"{self.shown_subject}: {self.action}"

    def clean(self) -> None:
        errors = {}
        try:
            self.subject = str(stored_subject(self.subject))
        except InvalidValue as error:
            saved = Override.objects.filter(pk=self.pk, subject__startswith=USER_KEY).values_list("subject", flat=True)
            if self.subject not in saved:  # One whose user has been deleted can still be edited.
                errors["subject"] = str(error)
        try:
            self.rate = self._clean_rate()
        except InvalidValue as error:
            errors["rate"] = str(error)
        if (self.action == self.Action.TIER) != (self.tier_id is not None):
            errors["tier"] = gettext("Choose a tier if the action is “Put in a tier”. Otherwise leave it empty.")
        if isinstance(self.expires_at, datetime) and self.expires_at.year > LAST_YEAR:
            errors["expires_at"] = gettext("This is too far off. For an override with no end, leave it empty.")
        if errors:
            raise ValidationError(errors)

    @property
    def is_grant(self) -> bool:
        return self.action == self.Action.GRANT

    @cached_property
    def shown_subject(self) -> str:
        return shown_subjects([self.subject])[self.subject]

    @property
    def is_for_deleted_user(self) -> bool:
        """Another tenant's user has no name here either, but may well exist."""
        return self.shown_subject.startswith(USER_KEY) and bool(local_key(self.subject.removeprefix(USER_KEY)))

    @property
    def history_name(self) -> str:
        return f"{self.subject}: {self.action}"

    def history_values(self) -> dict[str, Any]:
        names = ("subject", "action", "rate", "amount", "idents", "grant_id", "reason")
        return {name: getattr(self, name) for name in names} | {
            "expires_at": self.expires_at and self.expires_at.replace(microsecond=0),  # As the admin's form keeps it.
            "tier": self.tier and self.tier.name,
            "policy": self.policy and self.policy.name,
        }

    def _clean_rate(self) -> str:
        if (self.action == self.Action.RATE) != bool(self.rate):
            raise InvalidValue(
                gettext("Give a rate if the action is “Set a different rate”. Otherwise leave it empty.")
            )
        if not self.rate:
            return ""
        rates = parse_rates(self.rate)
        if any(rate.window == AT_ONCE for rate in rates) and not has_middleware():
            raise InvalidValue(gettext("An “at once” limit needs RateLimitMiddleware in the site's settings."))
        return ", ".join(map(str, rates)) or UNLIMITED


@receiver(pre_save, sender=Override)
def _store_saved_subject(instance: Override, raw: bool, **kwargs: Any) -> None:
    """A signal, since ``loaddata`` goes around ``save()``. A dumped key that KEYS has lost loads as it is."""
    kinds = {kind.lower() for kind in ("ip", "user", "api_key", *get_conf().keys)}
    if not raw or instance.is_grant or Subject.parse(instance.subject).kind.lower() in kinds:
        _store_subjects([instance])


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
