"""Reading the database into a snapshot, and rebuilding only what has changed."""

import time
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Self

from django.db.models import Q
from django.utils import timezone

from ratelimits.conf import Conf
from ratelimits.models import Override, Revision, Tier
from ratelimits.models.policies import stored_policies
from ratelimits.models.revision import overrides_changed_since
from ratelimits.rules.matching import Matcher
from ratelimits.rules.overrides import COLUMNS, Overrides, Row
from ratelimits.rules.policies import LivePolicy, compile_policies

PAGE = 500


@dataclass(frozen=True)
class RuleSet:
    conf: Conf
    matcher: Matcher
    overrides: Overrides
    enabled: bool = True
    salt: bytes = b""
    tier_names: Mapping[int, str] = field(default_factory=dict)
    group_tiers: Mapping[str, str] = field(default_factory=dict)  # In order of priority.
    built_at: float = 0.0
    tokens: tuple[str, str] | None = None
    digest: int = 0  # Of the rows that the policies and tiers were built from.

    @classmethod
    def empty(cls, conf: Conf, enabled: bool) -> Self:
        """What serves until the database has been read, or while limits are turned off."""
        return cls(conf, Matcher({}, conf, loaded=False), Overrides(b""), enabled)

    @property
    def policies(self) -> Mapping[str, LivePolicy]:
        return self.matcher.policies

    @property
    def has_many_overrides(self) -> bool:
        """Too many to read while a request may be waiting."""
        return len(self.overrides) > 4 * PAGE


def load(old: RuleSet, using: str, thorough: bool, suspects: Collection[int] = ()) -> RuleSet:
    """One query if the tokens are unchanged.

    To see what raw SQL did, ``thorough`` reads the policies anyway, and the overrides unless there are many.
    Of many it reads the ``suspects``, which `unannounced` has found.
    """
    # The tokens are read first: a change that commits while we read the rest shows at the next look.
    row = Revision.objects.using(using).filter(pk=1).values_list("policies", "overrides", "salt").first()
    policies, overrides, salt = row or ("", "", "")
    new = old
    if old.salt != salt.encode():
        new = replace(old, salt=salt.encode(), overrides=Overrides(salt.encode()), tokens=None)
    if thorough or new.tokens is None or new.tokens[0] != policies:
        new = _with_policies(new, using)
    if new.tokens is None or (thorough and not new.has_many_overrides):
        new = _with_overrides(new, using, None)
    elif new.tokens[1] != overrides or suspects:
        changed = overrides_changed_since(new.tokens[1], using) if new.tokens[1] != overrides else []
        new = _with_overrides(new, using, None if changed is None else {*changed, *suspects})
    return new if new.tokens == (policies, overrides) else replace(new, tokens=(policies, overrides))


def _with_policies(old: RuleSet, using: str) -> RuleSet:
    stored = stored_policies(using)
    tiers = list(Tier.objects.using(using).values_list("pk", "name", "groups"))
    if (digest := hash(repr((stored, tiers)))) == old.digest:
        return old
    group_tiers: dict[str, str] = {}
    for _, name, groups in tiers:
        for group in groups if isinstance(groups, list) else ():
            group_tiers.setdefault(str(group), name)
    return replace(
        old,
        matcher=Matcher(compile_policies(stored, old.policies), old.conf),
        tier_names={pk: name for pk, name, _ in tiers},
        group_tiers=group_tiers,
        built_at=time.time(),
        digest=digest,
    )


def _rows(using: str, among: Collection[int] | None) -> Iterator[Row]:
    live = Override.objects.using(using).filter(Q(expires_at=None) | Q(expires_at__gt=timezone.now()))
    rows = (live if among is None else live.filter(pk__in=among)).order_by("pk").values_list(*COLUMNS)
    page = list(rows[:PAGE])
    yield from page
    while len(page) == PAGE:
        time.sleep(0.001)  # Lets requests have the interpreter, also under gevent.
        page = list(rows.filter(pk__gt=page[-1][0])[:PAGE])
        yield from page


def _with_overrides(old: RuleSet, using: str, among: Collection[int] | None) -> RuleSet:
    """Read the overrides with these primary keys again, or all."""
    among = None if among is None or len(among) > PAGE else among
    overrides = old.overrides.updated(_rows(using, among), among)
    return old if overrides is old.overrides else replace(old, overrides=overrides, built_at=time.time())


def unannounced(rules: RuleSet, using: str) -> list[int]:
    """The primary keys of the overrides that are not in the snapshot as they are in the database."""
    return [pk for pk, _ in rules.overrides.differences(_rows(using, None), None)]
