"""Policies, their limits, and tiers."""

import secrets
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, ClassVar, NamedTuple, Self

from django.core.exceptions import NON_FIELD_ERRORS, ObjectDoesNotExist, ValidationError
from django.db import models, transaction
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from ratelimits.core import policies as spec
from ratelimits.core import rates
from ratelimits.core.errors import InvalidValue
from ratelimits.models.revision import NotingManager, NotingQuerySet, primary_database
from ratelimits.models.validation import ValidatedModel, check_names, validate, validate_change
from ratelimits.utils.urlconf import named_policies


def new_uid() -> str:
    return secrets.token_hex(5)


def default_per() -> list[str]:
    return list(spec.PolicySpec.per)


def _raise(errors: Iterable[tuple[str, str]]) -> None:
    """Raise these pairs of a field and a message, if there are any."""
    by_field = defaultdict(list)
    for field, message in dict.fromkeys(errors):
        by_field[field].append(message)
    if by_field:
        raise ValidationError(dict(by_field))


def _is_of_limits(fault: spec.Fault) -> bool:
    return fault.field.startswith(("limits", "tiers"))


def _with_value(fault: spec.Fault) -> str:
    """The message, made to say which of a field's several values is meant."""
    one_of_many = _is_of_limits(fault) or fault.field in ("routes", "exclude", "per", "replaced_by")
    if one_of_many and isinstance(fault.value, str) and repr(fault.value) not in fault.message:
        return f"{fault.value}: {fault.message}"
    return fault.message


class Tier(ValidatedModel):
    name = models.CharField(
        _("name"),
        max_length=spec.MAX_NAME_LENGTH,
        unique=True,
        error_messages={"unique": _("A tier with this name already exists. Choose another name.")},
        help_text=_("A class of callers, such as free or pro. Give it limits on each policy's page."),
    )
    groups = models.JSONField(
        _("groups"),
        default=list,
        blank=True,
        help_text=_("Members of these groups are in the tier, unless an override or the site's code says otherwise."),
    )
    priority = models.IntegerField(
        _("priority"),
        default=0,
        help_text=_("If a user's groups belong to several tiers, the tier with the highest number wins."),
    )

    class Meta:
        ordering = ["-priority", "name"]
        verbose_name = _("tier")
        verbose_name_plural = _("tiers")

    def __str__(self) -> str:
        return self.name

    def clean(self) -> None:
        values, faults = spec.parse_tier(self.name, {"groups": self.groups, "priority": self.priority})
        if not any(fault.field == "name" for fault in faults):
            others = Tier.objects.exclude(pk=self.pk).values_list("name", flat=True)
            faults += (fault for fault in check_names([*others, self.name], "Tier") if fault.policy == self.name)
        _raise((fault.field, fault.message) for fault in faults)
        self.name, self.groups = self.name.strip(), values["groups"]


class PolicyQuerySet(NotingQuerySet):
    def delete(self) -> tuple[int, dict[str, int]]:
        """MySQL checks foreign keys row by row, so policies that go together first let go of each other."""
        with transaction.atomic(self.db):
            pks = list(self.values_list("pk", flat=True))
            together = Policy.objects.using(self.db).filter(pk__in=pks)
            together.filter(capped_by__in=pks).update(capped_by=None)
            return NotingQuerySet.delete(together)


class PolicyManager(NotingManager):
    queryset_class = PolicyQuerySet


class Policy(ValidatedModel):
    # Budgets are kept under this, so that a renamed policy keeps its counts. History remembers a deleted one's.
    uid = models.CharField(max_length=10, unique=True, default=new_uid, editable=False)
    name = models.CharField(
        _("name"),
        max_length=spec.MAX_NAME_LENGTH,
        unique=True,
        error_messages={"unique": _("A policy with this name already exists. Choose another name.")},
        help_text=_("A short name with no spaces, such as api or sign-in. Callers see it when they are refused."),
    )
    description = models.TextField(
        _("description"),
        blank=True,
        help_text=_("What the policy is for. Customers can read this on the public page of limits."),
    )
    mode = models.CharField(
        _("mode"),
        max_length=20,
        default=spec.ENFORCE,
        choices=[(spec.ENFORCE, _("Enforce")), (spec.SHADOW, _("Shadow")), (spec.OFF, _("Off"))],
        help_text=_(
            "Enforce refuses requests over the limit. Shadow is a trial run: it refuses nobody, "
            "and Activity shows whom it would have refused."
        ),
    )
    routes = models.JSONField(
        _("routes"),
        default=list,
        blank=True,
        help_text=_(
            "The URLs to limit, one on each line: /search, POST /login, /orders/{id} for any id, /api/** for "
            "everything under /api, or view:url-name. Leave it empty if the site's code uses this policy by name."
        ),
    )
    exclude = models.JSONField(
        _("except these routes"), default=list, blank=True, help_text=_("URLs to leave out, written in the same way.")
    )
    replaced_by = models.ManyToManyField(
        "self",
        verbose_name=_("replaced by"),
        symmetrical=False,
        related_name="replaces",
        blank=True,
        help_text=_("This policy skips any request that one of these policies is enforced on."),
    )
    per = models.JSONField(
        _("counted per"),
        default=default_per,
        blank=True,
        help_text=_(
            "Each one is counted separately, and so has its own budget of requests. If you choose several, "
            "each combination has. If you choose none, all callers share one budget."
        ),
    )
    who = models.CharField(
        _("applies to"),
        max_length=20,
        default=spec.ANYONE,
        choices=[
            (spec.ANYONE, _("Anyone")),
            (spec.ANONYMOUS, _("Anonymous callers")),
            (spec.SIGNED_IN, _("Signed-in users")),
            (spec.API_KEY, _("Callers with an API key")),
        ],
        help_text=_("Other callers are neither counted nor refused by this policy."),
    )
    counts = models.CharField(
        _("what to count"),
        max_length=20,
        default=spec.REQUESTS,
        choices=[
            (spec.REQUESTS, _("All requests")),
            (spec.ATTEMPTS, _("All requests, even those that another policy refuses")),
            (spec.SUCCESSES, _("Successful requests (status under 400)")),
            (spec.FAILURES, _("Failed requests (status 400 and up)")),
            (spec.BAD_CREDENTIALS, _("Wrong passwords, tokens and keys")),
        ],
        help_text=_("Once these have reached the limit, every request is refused, whatever its result would be."),
    )
    statuses = models.JSONField(
        _("only these statuses"),
        default=list,
        null=True,
        blank=True,
        help_text=_("Optional, when counting failed or successful requests: the statuses to count, such as 404, 410."),
    )
    count_refused = models.BooleanField(
        _("count refused requests"),
        default=False,
        help_text=_("Requests that this policy refuses count too, so retrying early makes the wait longer."),
    )
    cost = models.CharField(
        _("cost"),
        max_length=spec.MAX_NAME_LENGTH,
        blank=True,
        help_text=_("How much a request counts for. The site's developers can add other ways to work that out."),
    )
    capped_by = models.ForeignKey(
        "self",
        verbose_name=_("capped by"),
        null=True,
        blank=True,
        on_delete=models.RESTRICT,
        related_name="caps",
        help_text=_("Optional: a wider policy. You then cannot save a limit here that is higher than that policy's."),
    )
    code = models.CharField(
        _("error code"),
        max_length=spec.MAX_NAME_LENGTH,
        default=spec.DEFAULT_CODE,
        help_text=_("Sent to the refused caller, for programs to read."),
    )
    message = models.TextField(
        _("error message"),
        blank=True,
        help_text=_("Sent to the refused caller, for people to read. If empty, it says how long to wait."),
    )
    show_in_headers = models.BooleanField(
        _("show in headers"),
        default=True,
        help_text=_("Tell callers how many requests they have left, in the headers of allowed responses."),
    )
    on_outage = models.CharField(
        _("during an outage"),
        max_length=20,
        default=spec.LOCAL,
        choices=[
            (spec.LOCAL, _("Keep counting, on each server separately")),
            (spec.ALLOW, _("Allow everything")),
            (spec.REFUSE, _("Refuse everything (503)")),
        ],
        help_text=_("What to do while the cache or database that holds the counts cannot be reached."),
    )
    durable = models.BooleanField(
        _("keep counts in the database"),
        null=True,
        blank=True,
        choices=[(None, _("If a limit is longer than a week")), (True, _("Yes")), (False, _("No"))],
        help_text=_("Slower, but clearing or losing the cache then does not reset the counts."),
    )
    warn_at = models.JSONField(
        _("warn at"),
        null=True,
        blank=True,
        help_text=_(
            "A percentage, such as 80, or several, such as 50, 80, 100. When a caller has used this much of a limit, "
            "the site's code gets the budget_low signal."
        ),
    )
    ban = models.JSONField(
        _("ban for"),
        default=list,
        null=True,
        blank=True,
        help_text=_(
            "Optional. A caller who goes over a limit is refused for this long, such as 10min. With several lengths, "
            "such as 10min, 1h, 1d, each further ban takes the next."
        ),
    )

    # Set by a form that saves more than the columns. The formset validates the limits, through `limit_faults`.
    limit_formset: Any = None
    new_replaced_by: Iterable["Policy"] | None = None

    objects: ClassVar[PolicyManager] = PolicyManager()

    class Meta:
        ordering = ["name"]
        verbose_name = _("policy")
        verbose_name_plural = _("policies")
        permissions = [("reset_budget", "Can reset a caller's budgets")]

    def __str__(self) -> str:
        return self.name

    def clean(self) -> None:
        """Validate the columns with the saved limits, which a new policy cannot have yet, and the other policies."""
        saved_name = Policy.objects.filter(pk=self.pk).values_list("name", flat=True).first()
        errors = []
        if saved_name not in (None, self.name) and saved_name in named_policies():
            errors.append(("name", gettext("A view names this policy in the site's code, so it cannot be renamed.")))
        parsed, own, _ = self._validate(self.saved_limits())
        for fault in own:
            if not _is_of_limits(fault):
                errors.append((fault.field, _with_value(fault)))
            elif saved_name and self.limit_formset is None:
                errors.append(("capped_by" if fault.cap else NON_FIELD_ERRORS, _with_value(fault)))
        _raise(errors)
        if parsed:
            vars(self).update({name: value for name, value in parsed.to_fields().items() if name in COLUMNS})
            self.name = self.name and str(self.name).strip()

    def saved_limits(self) -> list["Limit"]:
        return list(Limit.objects.filter(policy=self.pk).select_related("tier")) if self.pk else []

    def limit_faults(self, limits: Sequence["Limit"]) -> list[tuple["Limit | None", spec.Fault]]:
        """What would be wrong if these were all its limits. A fault of a single limit comes with that limit."""
        _, own, others = self._validate(limits)
        places: dict[Any, Limit] = {(limit.file_field, limit.text): limit for limit in limits}
        found = [(places.get((fault.field, str(fault.value))), fault) for fault in own if _is_of_limits(fault)]
        message = gettext("This caps %(policy)r, which allows %(value)s. Lower that policy first.")
        capped = [fault._replace(message=message % fault._asdict()) for fault in others if fault.cap]
        return found + [(places.get(fault.cap), fault) for fault in capped]

    def file_fields(self, limits: Iterable["Limit"]) -> dict[str, Any]:
        """Its columns and these limits, as the policy file would have them."""
        columns = {column: getattr(self, column) for column in COLUMNS}
        return columns | limit_fields((limit.tier.name if limit.tier else None, limit.text) for limit in limits)

    def _validate(self, limits: Sequence["Limit"]) -> tuple[spec.PolicySpec | None, list[spec.Fault], list[spec.Fault]]:
        """This policy as it reads with these limits, its own faults, and those that it causes in other policies."""
        rows = stored_policies()
        names = {row.pk: name for name, row in rows.items()}
        saved_name = names.get(self.pk, "")
        # A name that is missing or taken is Django's to report.
        name = str(self.name) if self.name and str(self.name) not in rows else saved_name or new_uid()
        names[self.pk] = name
        stored = {names[row.pk]: after_rename(row.fields, saved_name, name) for row in rows.values()}
        given = stored.get(name, {}) | self.file_fields(limits)
        given["capped_by"] = names.get(self.capped_by_id, "") if self.capped_by_id else ""
        if self.new_replaced_by is not None:
            given["replaced_by"] = [names[other.pk] for other in self.new_replaced_by if other.pk in names]
        specs, faults = validate_change(stored, {name: given}, (), stored_tiers())
        return specs.get(name), [f for f in faults if f.policy == name], [f for f in faults if f.policy != name]


class Limit(ValidatedModel):
    policy = models.ForeignKey(Policy, on_delete=models.CASCADE, related_name="limits")
    amount = models.BigIntegerField(
        _("requests"), null=True, blank=True, help_text=_("How many requests are allowed in the period.")
    )
    period = models.CharField(
        _("period"),
        max_length=30,
        blank=True,
        help_text=_("The period, such as 60s, min, 15min, hour, day or month. Leave it empty for “At once”."),
    )
    window = models.CharField(
        _("window"),
        max_length=20,
        default=rates.ROLLING,
        choices=[
            (rates.ROLLING, _("Rolling")),
            (rates.SLIDING, _("Sliding")),
            (rates.FIXED, _("Fixed")),
            (rates.CALENDAR, _("Calendar")),
            (rates.BUCKET, _("Bucket")),
            (rates.AT_ONCE, _("At once")),
            (rates.UNLIMITED, _("Unlimited (tiers only)")),
        ],
        help_text=_(
            "When a request stops counting. Rolling, the usual choice: exactly one period later. Sliding: about one "
            "period later, in six steps. Fixed: all together, one period after the caller's first request. "
            "Calendar: at the next full minute, hour, day, week or month (UTC). Bucket: gradually. "
            "At once: when it has been answered, which limits how many run at the same time."
        ),
    )
    burst = models.BigIntegerField(
        _("burst"),
        null=True,
        blank=True,
        help_text=_("Only for a bucket: how many requests may come together. If empty, all of them may."),
    )
    tier = models.ForeignKey(
        Tier,
        verbose_name=_("tier"),
        null=True,
        blank=True,
        on_delete=models.PROTECT,
        related_name="limits",
        help_text=_("Empty for an ordinary limit. Callers in a tier get only that tier's rows, and no ordinary ones."),
    )

    class Meta:
        ordering = ["pk"]
        default_permissions = ()  # A limit is a part of its policy.
        constraints = [
            models.CheckConstraint(
                condition=models.Q((f"{name}__range", (1, rates.MAX_AMOUNT))), name=f"ratelimits_limit_{name}"
            )
            for name in ("amount", "burst")
        ]
        verbose_name = _("limit")
        verbose_name_plural = _("limits")

    def __str__(self) -> str:
        return rate_text(self.amount, self.period, self.window, self.burst)

    def clean(self) -> None:
        """Validate the columns, and then the limit among its policy's other limits and under the caps."""
        self._clean_columns()
        try:
            policy, field = self.policy, self.file_field
        except (ObjectDoesNotExist, ValueError):  # Django's to report.
            return
        if policy.limit_formset is not None:
            return
        saved = policy.saved_limits()
        old = [fault for _, fault in policy.limit_faults(saved)]
        errors = []
        for limit, fault in policy.limit_faults([*(each for each in saved if each.pk != self.pk), self]):
            if limit is self:
                errors.append(("amount" if fault.cap else "window", fault.message))
            elif fault.field == field and isinstance(fault.value, list):  # These limits do not go together.
                errors.append(("period", fault.message))
            elif fault not in old:
                errors.append((NON_FIELD_ERRORS, _with_value(fault)))
        _raise(errors)

    def _clean_columns(self) -> None:
        if self.window == rates.UNLIMITED:
            filled = [name for name in ("amount", "period", "burst") if getattr(self, name) not in (None, "")]
            errors = [(name, gettext("Leave this empty for an unlimited tier.")) for name in filled]
            if self.tier_id is None:
                errors.append(("tier", gettext("Only a tier can be unlimited. Choose one.")))
            _raise(errors)
            return
        # One column is added at a time, so that each error lands on the column that causes it.
        column, amount = "amount", self.amount if isinstance(self.amount, int) else 0
        try:
            rates.Rate(amount, None, rates.AT_ONCE)
            column = "period"
            period = rates.Period.parse(str(self.period)) if self.period else None
            column = "period" if self.window in rates.WINDOWS else "window"
            rates.Rate(amount, period, self.window)
            column = "burst"
            rates.Rate(amount, period, self.window, self.burst if isinstance(self.burst, int | None) else 0)
        except InvalidValue as error:
            raise ValidationError({column: str(error)}) from None
        self.period = str(period or "")

    @property
    def text(self) -> str:
        """The rate in its one spelling, or as it stands if it cannot be read."""
        with suppress(InvalidValue):
            return str(rates.Rate.parse(str(self)))
        return str(self)

    @property
    def file_field(self) -> str:
        return f"tiers.{self.tier.name}" if self.tier else "limits"

    @classmethod
    def of(cls, rate: rates.Rate | None, policy: Policy, tier: Tier | None = None) -> Self:
        """An unsaved row for the rate. None is ``unlimited``."""
        if rate is None:
            return cls(policy=policy, tier=tier, window=rates.UNLIMITED)
        period = str(rate.period or "")
        return cls(policy=policy, tier=tier, amount=rate.amount, period=period, window=rate.window, burst=rate.burst)


def rate_text(amount: int | None, period: str, window: str, burst: int | None) -> str:
    """A limit's columns as the policy file would have them, valid or not, for the one validation to read."""
    if window == rates.UNLIMITED and amount is None and not period and burst is None:
        return window
    text = f"{'' if amount is None else amount}{f'/{period}' if period else ''} {window}"
    return text if burst is None else f"{text} burst {burst}"


def limit_fields(limits: Iterable[tuple[str | None, str]]) -> dict[str, Any]:
    """The file's ``limits`` and ``tiers``, from pairs of a tier's name (or None) and a rate."""
    tiers = defaultdict(list)
    for tier, text in limits:
        tiers[tier].append(text)
    return {"limits": tiers.pop(None, []), "tiers": dict(tiers)}


def after_rename(fields: dict[str, Any], old: str, new: str) -> dict[str, Any]:
    """A policy's fields after another policy has been renamed."""
    capped_by, *replaced_by = (new if old and n == old else n for n in (fields["capped_by"], *fields["replaced_by"]))
    return fields | {"capped_by": capped_by, "replaced_by": replaced_by}


class StoredPolicy(NamedTuple):
    pk: int
    uid: str
    fields: dict[str, Any]  # As in the policy file, and not validated.


COLUMNS = tuple(name for name in spec.FIELDS if name not in ("limits", "tiers", "replaced_by", "capped_by"))


def stored_policies() -> dict[str, StoredPolicy]:
    """Every policy by name, in three queries."""
    rows = list(Policy.objects.values("pk", "uid", "name", "capped_by__name", *COLUMNS))
    limits = defaultdict(list)
    for pk, tier, *columns in Limit.objects.values_list("policy", "tier__name", "amount", "period", "window", "burst"):
        limits[pk].append((tier, rate_text(*columns)))
    replacements = defaultdict(list)
    pairs = Policy.replaced_by.through.objects.using(primary_database()).order_by("pk")
    for pk, name in pairs.values_list("from_policy", "to_policy__name"):
        replacements[pk].append(name)
    stored = {}
    for row in rows:
        pk = row["pk"]
        fields = {column: row[column] for column in COLUMNS} | limit_fields(limits[pk])
        fields |= {"capped_by": row["capped_by__name"] or "", "replaced_by": replacements[pk]}
        stored[row["name"]] = StoredPolicy(pk, row["uid"], fields)
    return stored


def stored_tiers() -> dict[str, dict[str, Any]]:
    """Every tier's fields by name, not validated."""
    return {tier.name: {"groups": tier.groups, "priority": tier.priority} for tier in Tier.objects.all()}


def validate_stored() -> tuple[dict[str, spec.PolicySpec], list[spec.Fault]]:
    return validate({name: row.fields for name, row in stored_policies().items()}, stored_tiers())
