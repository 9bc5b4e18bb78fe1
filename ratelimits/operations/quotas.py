"""Listing a quota's customers by how much they have used."""

import re
from collections import ChainMap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import date, datetime, time
from typing import Any

from django.contrib.auth import get_user_model
from django.db.models import Q, Sum
from django.utils.translation import gettext as _

from ratelimits.callers.caller import Caller
from ratelimits.callers.plans import UNKNOWN_PLAN
from ratelimits.core.errors import InvalidValue, quote
from ratelimits.engine.evaluator import plans_for, terms
from ratelimits.engine.record_rows import as_stored
from ratelimits.models import UsageRecord
from ratelimits.operations.activity import subjects_of, user_names
from ratelimits.operations.budgets import Gauge, terms_in_words
from ratelimits.rules.loading import RuleSet
from ratelimits.rules.overrides import BLOCK
from ratelimits.rules.policies import LivePolicy
from ratelimits.utils.clock import now_ms
from ratelimits.utils.tenants import local_key, tenant_suffix, user_key

_MOST_USERS = 500  # Of those whose names match a search.


@dataclass
class Customer:
    """One customer's use in one period."""

    record: UsageRecord  # The period's latest.
    subjects: list[str]
    used: int  # In all of the period's records.
    limit: int | None  # None if the customer is not limited now.
    plan: str
    gauge: Gauge | None = None  # The budget, not yet read, if the period is running and its limit can be told.


class _RecordedCaller(Caller):
    """The customer of a record, as far as the record tells."""

    def __init__(self, rules: RuleSet, policy: LivePolicy, record: UsageRecord) -> None:
        super().__init__(rules)
        self.record = record
        self.identified = True
        names = re.split(r" (?=[\w-]+:)", record.customer, maxsplit=len(policy.parts) - 1)
        for part, ident, name in zip(policy.parts, record.idents.split(","), names, strict=False):
            self.idents[part] = ident
            if ident.startswith("user:"):
                self.idents["user"] = ident
                self.user_pk = local_key(ident.removeprefix("user:"))
            elif not name.endswith(ident):
                self.values += ((ident, part, name.removeprefix(f"{part}:")),)

    def tier(self) -> tuple[str | None, str]:
        """A tier that only a request can tell is taken to be the same as at the last one."""
        needs_request = self.rules.conf.tier or (self.rules.group_tiers and not self.user_pk)
        return (self.record.plan, "") if needs_request else super().tier()


class QuotaUsage:
    """A policy's records for the periods that are running, or that were at noon on a day."""

    def __init__(self, rules: RuleSet, name: str, day: date | None = None, search: str = "") -> None:
        self._rules = rules
        self._policy = rules.policies.get(name)
        records = UsageRecord.objects.for_policy(name)
        if not (self._policy and self._policy.is_durable) and not records.exists():
            raise InvalidValue(_("There is no durable policy %s, and no usage is recorded for it.") % quote(name))
        self._now = as_stored(now_ms())
        moment = min(datetime.combine(day, time(12), self._now.tzinfo), self._now) if day else self._now
        self._in_period = Q(starts__lte=moment, ends__gt=moment)
        found = records.filter(self._in_period, self._matching(search))
        periods = found.values_list("idents", "policy_uid", "ends")
        self.totals = periods.annotate(total=Sum("used")).order_by("-total", "idents")

    def _matching(self, search: str) -> Q:
        """A record names a user by primary key, so those whose names match are found first."""
        if not search:
            return Q()
        model = get_user_model()
        has_name = Q((f"{model.USERNAME_FIELD}__icontains", search.removeprefix("user:")))
        users = model._default_manager.filter(has_name)[:_MOST_USERS]
        idents = [f"user:{user_key(user.pk)}" for user in users]
        return Q(customer__icontains=search) | Q(idents__in=idents)

    def customers(self, totals: Sequence[Any]) -> Iterator[Customer]:
        """For some of ``totals``. This runs the site's plan function for each."""
        keys = [idents for idents, *_rest in totals]
        # With the policy in this query, SQLite would go through all of the policy's records.
        records = UsageRecord.objects.filter(self._in_period, idents__in=keys).order_by("resets")
        latest = {(record.idents, record.policy_uid, record.ends): record for record in records}
        users = user_names(keys)
        for idents, uid, end, used in totals:
            record = latest[idents, uid, end]
            customer = Customer(record, [record.customer], used, record.limit, record.plan)
            if self._policy and self._policy.uid == uid:
                self._bring_up_to_date(customer, self._policy, users)
            yield customer

    def _bring_up_to_date(self, customer: Customer, policy: LivePolicy, users: dict[str, str]) -> None:
        """A record has the limit and plan of its last charge. A top-up or a change of plan may have come since."""
        record = customer.record
        if sorted(record.per.removesuffix(tenant_suffix()).split(",")) != list(policy.parts or [""]):
            return  # The policy has changed, or the public schema is looking at a tenant's record.
        caller = _RecordedCaller(self._rules, policy, record)
        names = {ident: value for ident, _part, value in caller.values}
        customer.subjects = subjects_of(policy, record.idents, ChainMap(names, users))
        if record.ends <= self._now:
            return
        if any(plan is UNKNOWN_PLAN for plan in plans_for(policy, caller, record.idents)):
            return
        held = terms(policy, caller, record.idents)
        customer.plan = held.tier or terms_in_words(held)
        customer.limit = 0 if held.basis == BLOCK else None
        if longest := held.longest:
            customer.gauge = Gauge(policy, record.idents, longest, held)
            customer.limit = customer.gauge.capacity
