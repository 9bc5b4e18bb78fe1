"""Reading the database into a rule set, and rebuilding only what has changed."""

import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self
from zlib import crc32

from django.db.models import Q
from django.utils import timezone

from ratelimits.conf import Conf
from ratelimits.models import Override, Revision, Tier
from ratelimits.models.overrides import timestamp
from ratelimits.models.policies import StoredPolicy, stored_policies
from ratelimits.models.revision import overrides_changed_since, primary_database
from ratelimits.rules.matching import Matcher
from ratelimits.rules.overrides import Overrides, Row
from ratelimits.rules.policies import LivePolicy, compile_policies
from ratelimits.utils.tenants import use_schema

PAGE = 500

TierRow = tuple[int, str, Any]  # The primary key, the name and the groups; the highest priority first.


@dataclass(frozen=True)
class RuleSet:
    """The policies, tiers and overrides, compiled. It never changes."""

    conf: Conf
    matcher: Matcher
    overrides: Overrides
    enabled: bool = True
    salt: bytes = b""
    policies: Mapping[str, LivePolicy] = field(default_factory=dict)
    tier_rows: Sequence[TierRow] = ()
    tier_names: Mapping[int, str] = field(default_factory=dict)
    group_tiers: Mapping[str, str] = field(default_factory=dict)  # In order of priority.
    built_at: float = 0.0
    tokens: tuple[str, str] | None = None  # Of the revision that it holds. None until all of it has been read.
    digest: int = 0  # Of the rows that the policies and tiers were built from.

    @classmethod
    def empty(cls, conf: Conf, *, enabled: bool) -> Self:
        """What serves until the database has been read, or while limits are turned off."""
        return cls(conf, Matcher({}, conf, loaded=False), Overrides(b""), enabled, tokens=None if enabled else ("", ""))

    @property
    def has_many_overrides(self) -> bool:
        """Too many to read while a request may be waiting."""
        return len(self.overrides) > 4 * PAGE


def load(
    old: RuleSet,
    schemas: Sequence[str] = ("",),
    *,
    reread: bool = False,
    also: Collection[int] = (),
    on_progress: Callable[[RuleSet], None] = lambda rules: None,
) -> RuleSet:
    """One query if the revision is unchanged.

    ``reread`` reads the policies anyway, and the overrides unless there are many. ``also`` are overrides to read again.
    """
    # The revision is read first: a change that commits while we read the rest shows at the next look.
    revision = Revision.objects.using(primary_database()).filter(pk=1).values_list("policies", "overrides", "salt")
    policies, overrides, salts = zip(*(revision.first() or ("", "", "") for _ in _each(schemas)), strict=True)
    tokens, salt, new = ("".join(policies), "".join(overrides)), salts[0].encode(), old
    if old.salt != salt:
        new = replace(old, salt=salt, overrides=Overrides(salt), tokens=None)
    if reread or new.tokens is None or new.tokens[0] != tokens[0]:
        new = with_policies(new, *_policies_and_tiers(schemas))

    changed: Collection[int] | None = also
    if new.tokens is None or (reread and not new.has_many_overrides):
        changed = None
    elif new.tokens[1] != tokens[1]:
        with use_schema(schemas[-1]):
            noted = overrides_changed_since(new.tokens[1], primary_database())
        changed = None if noted is None else {*noted, *also}
    if changed is None or changed:
        among = changed if changed and len(changed) <= PAGE and len(schemas) == 1 else None
        found = new.overrides.updated(_override_rows(schemas, among, lambda: on_progress(new)), among)
        new = new if found is new.overrides else replace(new, overrides=found, built_at=time.time())
    return new if new.tokens == tokens else replace(new, tokens=tokens)


def _each(schemas: Sequence[str]) -> Iterator[int]:
    """Enter each schema, and give a sign for its primary keys: negative for the shared rows under a tenant's own."""
    for schema in schemas:
        with use_schema(schema):
            yield 1 if schema == schemas[-1] else -1


def _policies_and_tiers(schemas: Sequence[str]) -> tuple[dict[str, StoredPolicy], list[TierRow]]:
    policies: dict[str, StoredPolicy] = {}
    tiers: list[TierRow] = []
    for sign in _each(schemas):
        policies |= {name: row._replace(pk=sign * row.pk) for name, row in stored_policies().items()}
        tiers[:0] = [(sign * pk, name, groups) for pk, name, groups in Tier.objects.values_list("pk", "name", "groups")]
    return policies, tiers


def with_policies(old: RuleSet, stored: Mapping[str, StoredPolicy], tiers: Sequence[TierRow]) -> RuleSet:
    if (digest := crc32(ascii((stored, tiers)).encode())) == old.digest:
        return old
    group_tiers: dict[str, str] = {}
    for _, name, groups in tiers:
        for group in groups if isinstance(groups, list) else ():
            group_tiers.setdefault(str(group), name)
    policies, unreadable = compile_policies(stored, old.policies, old.conf.plans)
    return replace(
        old,
        matcher=Matcher(policies, old.conf, unreadable),
        policies=policies,
        tier_rows=tiers,
        tier_names={pk: name for pk, name, _ in tiers},
        group_tiers=group_tiers,
        built_at=time.time(),
        digest=digest,
    )


def _override_rows(schemas: Sequence[str], among: Collection[int] | None, on_page: Callable[[], None]) -> Iterator[Row]:
    live = Override.objects.filter(Q(expires_at=None) | Q(expires_at__gt=timezone.now())).order_by("pk")
    columns = "pk", "subject", "action", "policy", "rate", "tier", "expires_at"
    rows = (live if among is None else live.filter(pk__in=among)).values_list(*columns)
    for sign in _each(schemas):
        page = list(rows[:PAGE])
        while page:
            on_page()
            for pk, subject, action, policy, rate, tier, end in page:
                yield sign * pk, subject, action, policy and sign * policy, rate, tier and sign * tier, _seconds(end)
            if len(page) < PAGE:
                break
            time.sleep(0.001)  # Lets requests have the interpreter, also under gevent.
            page = list(rows.filter(pk__gt=page[-1][0])[:PAGE])


def _seconds(moment: Any) -> float | None:
    return timestamp(min(moment, moment.replace(year=9000, day=1))) if moment else None  # Later ones may overflow.


def unnoted_overrides(rules: RuleSet, schemas: Sequence[str] = ("",)) -> list[int]:
    """The primary keys of the overrides that are not in the rule set as they are in the database."""
    return [pk for pk, _ in rules.overrides.differences(_override_rows(schemas, None, lambda: None), None)]
