"""Reading the database into a rule set, and rebuilding only what has changed."""

import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self
from zlib import crc32

from django.db import connections
from django.db.models import Q
from django.utils import timezone

from ratelimits.conf import Conf
from ratelimits.models import Override, Revision, Tier
from ratelimits.models.overrides import LAST_YEAR, timestamp
from ratelimits.models.policies import StoredPolicy, stored_policies
from ratelimits.models.revision import overrides_changed_since, primary_database
from ratelimits.rules.matching import Matcher
from ratelimits.rules.overrides import GRANT, Overrides, Row
from ratelimits.rules.policies import LivePolicy, compile_policies
from ratelimits.utils.tenants import use_schema

PAGE = 500
# On a quiet worker every request waits for this query, and the ORM would add over a third to that wait.
_READ_REVISION = f"SELECT policies, overrides, salt FROM {Revision._meta.db_table} WHERE id = 1"

TierRow = tuple[int, str, Any]  # The primary key, the name and the groups; the highest priority first.


class Tokens(NamedTuple):
    """A revision's. Each changes whenever its rows do. They are empty for rules that the database did not give."""

    policies: str = ""
    overrides: str = ""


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
    tokens: Tokens | None = None  # Of the revision that it holds. None until all of it has been read.
    digest: int = 0  # Of the rows that the policies and tiers were built from.

    @classmethod
    def empty(cls, conf: Conf, *, enabled: bool) -> Self:
        """What serves until the database has been read, or while limits are turned off."""
        return cls(conf, Matcher({}, conf, loaded=False), Overrides(b""), enabled, tokens=None if enabled else Tokens())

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
    tokens, salt = _revision(schemas)
    new = old
    if old.salt != salt:  # Every fingerprint changes with it.
        new = replace(old, salt=salt, overrides=Overrides(salt), tokens=None)
    if reread or new.tokens is None or new.tokens.policies != tokens.policies:
        new = with_policies(new, *_policies_and_tiers(schemas))

    # The primary keys of the overrides to read again. None stands for all.
    changed: Collection[int] | None = also
    if new.tokens is None or (reread and not new.has_many_overrides):
        changed = None
    elif new.tokens.overrides != tokens.overrides:
        with use_schema(schemas[-1]):
            noted = overrides_changed_since(new.tokens.overrides, primary_database())
        changed = None if noted is None else {*noted, *also}
    if changed and (len(changed) > PAGE or len(schemas) > 1):
        changed = None  # They do not fit in one query of one table.
    if changed is None or changed:
        overrides = new.overrides.updated(override_rows(schemas, changed, lambda: on_progress(new)), changed)
        if overrides is not new.overrides:
            new = replace(new, overrides=overrides, built_at=time.time())
    return new if new.tokens == tokens else replace(new, tokens=tokens)


def _revision(schemas: Sequence[str]) -> tuple[Tokens, bytes]:
    """The schemas' tokens, joined, and the first one's salt."""
    rows = []
    for _sign in _each(schemas):
        with connections[primary_database()].cursor() as cursor:
            cursor.execute(_READ_REVISION)
            rows.append(cursor.fetchone() or ("", "", ""))
    policies, overrides, salts = zip(*rows, strict=True)
    return Tokens("".join(policies), "".join(overrides)), salts[0].encode()


def _each(schemas: Sequence[str]) -> Iterator[int]:
    """Enter each schema in turn, and yield 1 or -1 to multiply its primary keys by.

    A tenant's rows and the shared ones may have the same keys, so there the shared ones are made negative.
    """
    for schema in schemas:
        with use_schema(schema):
            yield 1 if schema == schemas[-1] else -1


def _policies_and_tiers(schemas: Sequence[str]) -> tuple[dict[str, StoredPolicy], list[TierRow]]:
    policies: dict[str, StoredPolicy] = {}
    tiers: list[TierRow] = []
    for sign in _each(schemas):
        policies |= {name: row._replace(pk=sign * row.pk) for name, row in stored_policies().items()}
        rows = Tier.objects.values_list("pk", "name", "groups")
        tiers = [(sign * pk, name, groups) for pk, name, groups in rows] + tiers  # A tenant's own come first.
    return policies, tiers


def with_policies(old: RuleSet, stored: Mapping[str, StoredPolicy], tiers: Sequence[TierRow]) -> RuleSet:
    digest = crc32(ascii((stored, tiers)).encode())
    if digest == old.digest:
        return old
    group_tiers: dict[str, str] = {}
    for _, name, groups in tiers:
        if isinstance(groups, list):  # Raw SQL may have put anything there.
            for group in groups:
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


def override_rows(
    schemas: Sequence[str], among: Collection[int] | None = None, on_page: Callable[[], None] = lambda: None
) -> Iterator[Row]:
    """Those that have not expired, read a page at a time."""
    live = Override.objects.filter(Q(expires_at=None) | Q(expires_at__gt=timezone.now())).order_by("pk")
    if among is not None:
        live = live.filter(pk__in=among)
    rows = live.values_list("pk", "subject", "action", "policy", "rate", "tier", "expires_at", "idents", "amount")
    for sign in _each(schemas):
        page = list(rows[:PAGE])
        while page:
            on_page()
            for pk, subject, action, policy, rate, tier, end, idents, amount in page:
                if action == GRANT:
                    subject = idents
                    rate = str(amount)
                yield sign * pk, subject, action, policy and sign * policy, rate, tier and sign * tier, _seconds(end)
            if len(page) < PAGE:
                break
            time.sleep(0.001)  # This lets requests have the interpreter, also under gevent.
            page = list(rows.filter(pk__gt=page[-1][0])[:PAGE])


def _seconds(moment: Any) -> float | None:
    # A later date may overflow when it is converted.
    return timestamp(min(moment, moment.replace(year=LAST_YEAR, day=1))) if moment else None
