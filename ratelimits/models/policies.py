"""Policies, their limits, and tiers."""

import secrets
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

from django.db import models
from django.utils.translation import gettext_lazy as _

from ratelimits.core import policies as spec
from ratelimits.core import rates
from ratelimits.models.revision import AnnouncingManager, primary_database


def new_uid() -> str:
    return secrets.token_hex(5)


def default_per() -> list[str]:
    return list(spec.PolicySpec.per)


class Tier(models.Model):
    name = models.CharField(
        _("name"),
        max_length=spec.MAX_NAME_LENGTH,
        unique=True,
        help_text=_("Such as free or pro. A policy gives the tier its own limits."),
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
        help_text=_("A user whose groups reach several tiers gets the one with the highest priority."),
    )

    objects = AnnouncingManager()

    class Meta:
        ordering = ["-priority", "name"]
        verbose_name = _("tier")
        verbose_name_plural = _("tiers")

    def __str__(self) -> str:
        return self.name


class Policy(models.Model):
    # Budgets are kept under this, so that a renamed policy keeps its counts and a new one starts clean.
    uid = models.CharField(max_length=10, unique=True, default=new_uid, editable=False)
    name = models.CharField(
        _("name"),
        max_length=spec.MAX_NAME_LENGTH,
        unique=True,
        help_text=_("A short name, such as api or sign-in. Views and refusals use it."),
    )
    description = models.TextField(
        _("description"),
        blank=True,
        help_text=_("What the policy covers. The public limits page shows this."),
    )
    mode = models.CharField(
        _("mode"),
        max_length=20,
        default=spec.ENFORCE,
        choices=[(spec.ENFORCE, _("Enforce")), (spec.SHADOW, _("Shadow")), (spec.OFF, _("Off"))],
        help_text=_("Shadow counts and reports whom it would refuse, but refuses nobody."),
    )
    routes = models.JSONField(
        _("routes"),
        default=list,
        blank=True,
        help_text=_(
            "One on each line: /api/**, POST /login, GET /vps/{id}/console or view:url-name. "
            "With none, the policy applies only to the views and code that name it."
        ),
    )
    exclude = models.JSONField(
        _("exclude"), default=list, blank=True, help_text=_("Routes to leave out, one on each line.")
    )
    replaced_by = models.ManyToManyField(
        "self",
        verbose_name=_("replaced by"),
        symmetrical=False,
        related_name="replaces",
        blank=True,
        help_text=_("On a request to which one of these applies, this policy stands aside."),
    )
    per = models.JSONField(
        _("counted per"),
        default=default_per,
        blank=True,
        help_text=_(
            "Each combination of these has its own budget: ip, user, user_or_ip, api_key, route, url:NAME, "
            "header:NAME, query:NAME, body:NAME or one of the site's keys. With none, everyone shares one."
        ),
    )
    who = models.CharField(
        _("who"),
        max_length=20,
        default=spec.ANYONE,
        choices=[
            (spec.ANYONE, _("Anyone")),
            (spec.ANONYMOUS, _("Anonymous callers")),
            (spec.SIGNED_IN, _("Signed-in users")),
            (spec.API_KEY, _("Callers with an API key")),
        ],
        help_text=_("The policy leaves all other callers alone."),
    )
    counts = models.CharField(
        _("counts"),
        max_length=20,
        default=spec.REQUESTS,
        choices=[
            (spec.REQUESTS, _("Requests")),
            (spec.SUCCESSES, _("Successes (status under 400)")),
            (spec.FAILURES, _("Failures (status 400 and up)")),
            (spec.BAD_CREDENTIALS, _("Bad credentials")),
        ],
        help_text=_("Which requests use up the budget. Once it is spent, all are refused."),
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
        help_text=_("One of the site's cost functions. With none, each request costs 1."),
    )
    capped_by = models.ForeignKey(
        "self",
        verbose_name=_("capped by"),
        null=True,
        blank=True,
        on_delete=models.RESTRICT,
        related_name="caps",
        help_text=_("A wider policy. No limit here can be saved above what that one allows."),
    )
    code = models.CharField(
        _("code"),
        max_length=spec.MAX_NAME_LENGTH,
        default=spec.DEFAULT_CODE,
        help_text=_("The code in a refusal, for programs to read."),
    )
    message = models.TextField(
        _("message"),
        blank=True,
        help_text=_("The sentence in a refusal, for people to read. With none, it says how long to wait."),
    )
    show_in_headers = models.BooleanField(
        _("show in headers"),
        default=True,
        help_text=_("Whether allowed requests report this policy in their X-RateLimit headers."),
    )
    on_outage = models.CharField(
        _("during an outage"),
        max_length=20,
        default=spec.LOCAL,
        choices=[
            (spec.LOCAL, _("Count on each machine")),
            (spec.ALLOW, _("Allow everything")),
            (spec.REFUSE, _("Refuse everything (503)")),
        ],
        help_text=_("What to do while the store that holds the counts cannot be reached."),
    )

    objects = AnnouncingManager()

    class Meta:
        ordering = ["name"]
        verbose_name = _("policy")
        verbose_name_plural = _("policies")
        permissions = [("reset_budget", "Can reset a caller's budgets")]

    def __str__(self) -> str:
        return self.name


class Limit(models.Model):
    policy = models.ForeignKey(Policy, on_delete=models.CASCADE, related_name="limits")
    amount = models.BigIntegerField(
        _("amount"), null=True, blank=True, help_text=_("How many requests fit in the period.")
    )
    period = models.CharField(
        _("period"),
        max_length=30,
        blank=True,
        help_text=_("Such as 60s, min, 15min, hour, day or month. Leave it empty for 'at once'."),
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
            "When a request stops counting. Rolling: one period later. Sliding: the same, in six steps. "
            "Fixed: when the period that the first request opened ends. Calendar: at the next full minute, "
            "hour, day, week or month (UTC). Bucket: steadily. At once: when its response has been sent."
        ),
    )
    burst = models.BigIntegerField(
        _("burst"),
        null=True,
        blank=True,
        help_text=_("For a bucket: how many requests may come together. With none, the whole amount."),
    )
    tier = models.ForeignKey(
        Tier,
        verbose_name=_("tier"),
        null=True,
        blank=True,
        on_delete=models.PROTECT,
        related_name="limits",
        help_text=_("With a tier, its callers get that tier's limits instead of the ordinary ones."),
    )

    objects = AnnouncingManager()

    class Meta:
        ordering = ["pk"]
        default_permissions = ()  # A limit is a part of its policy.
        verbose_name = _("limit")
        verbose_name_plural = _("limits")

    def __str__(self) -> str:
        return rate_text(self.amount, self.period, self.window, self.burst)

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


class StoredPolicy(NamedTuple):
    pk: int
    uid: str
    fields: dict[str, Any]  # As in the policy file, and not validated.


COLUMNS = tuple(name for name in spec.FIELDS if name not in ("limits", "tiers", "replaced_by", "capped_by"))


def stored_policies(using: str | None = None) -> dict[str, StoredPolicy]:
    """Every policy by name, in three queries."""
    using = using or primary_database()
    rows = list(Policy.objects.using(using).values("pk", "uid", "name", "capped_by__name", *COLUMNS))
    limits, replacements = defaultdict(list), defaultdict(list)
    for pk, tier, amount, period, window, burst in Limit.objects.using(using).values_list(
        "policy", "tier__name", "amount", "period", "window", "burst"
    ):
        limits[pk].append((tier, rate_text(amount, period, window, burst)))
    links = Policy.replaced_by.through.objects.using(using).order_by("pk")
    for pk, name in links.values_list("from_policy", "to_policy__name"):
        replacements[pk].append(name)
    return {
        row["name"]: StoredPolicy(
            row["pk"],
            row["uid"],
            {column: row[column] for column in COLUMNS}
            | limit_fields(limits[row["pk"]])
            | {"capped_by": row["capped_by__name"] or "", "replaced_by": replacements[row["pk"]]},
        )
        for row in rows
    }


def stored_tiers() -> dict[str, dict[str, Any]]:
    """Every tier's fields by name, not validated."""
    rows = Tier.objects.using(primary_database()).values_list("name", "groups", "priority")
    return {name: {"groups": groups, "priority": priority} for name, groups, priority in rows}
