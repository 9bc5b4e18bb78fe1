"""Reading the database into a snapshot, and rebuilding only what has changed."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

from django.db.models import Q
from django.utils import timezone

from ratelimits.conf import Conf
from ratelimits.models import Override, Revision, Tier
from ratelimits.models.policies import stored_policies
from ratelimits.snapshot.overrides import COLUMNS, Overrides
from ratelimits.snapshot.plans import Planner
from ratelimits.snapshot.policies import LivePolicy, compile_policies


@dataclass(frozen=True)
class Snapshot:
    conf: Conf
    planner: Planner
    overrides: Overrides
    enabled: bool = True
    salt: bytes = b""
    tier_names: Mapping[int, str] = field(default_factory=dict)
    group_tiers: Mapping[str, str] = field(default_factory=dict)  # In order of priority.
    built_at: float = 0.0
    tokens: tuple[str, str] | None = None
    digests: tuple[int, int] = (0, 0)  # Of the rows that the two halves were built from.

    @classmethod
    def empty(cls, conf: Conf, enabled: bool) -> Self:
        """What serves until the database has been read, or while limits are turned off."""
        return cls(conf, Planner({}, conf, loaded=False), Overrides([], b""), enabled)

    @property
    def policies(self) -> Mapping[str, LivePolicy]:
        return self.planner.policies


def load(old: Snapshot, using: str, thorough: bool) -> Snapshot:
    """One query if the tokens are unchanged. ``thorough`` reads all rows anyway, to see what raw SQL did."""
    # The tokens are read first: a change that commits while we read the rest shows at the next look.
    row = Revision.objects.using(using).filter(pk=1).values_list("policies", "overrides", "salt").first()
    policies, overrides, salt = row or ("", "", "")
    new = old
    if old.salt != salt.encode():
        new, thorough = replace(old, salt=salt.encode()), True
    if thorough or old.tokens is None or old.tokens[0] != policies:
        new = _with_policies(new, using)
    if thorough or old.tokens is None or old.tokens[1] != overrides:
        new = _with_overrides(new, using)
    return new if new.tokens == (policies, overrides) else replace(new, tokens=(policies, overrides))


def _with_policies(old: Snapshot, using: str) -> Snapshot:
    stored = stored_policies(using)
    tiers = list(Tier.objects.using(using).values_list("pk", "name", "groups"))
    if (digest := hash(repr((stored, tiers)))) == old.digests[0]:
        return old
    group_tiers: dict[str, str] = {}
    for _, name, groups in tiers:
        for group in groups if isinstance(groups, list) else ():
            group_tiers.setdefault(str(group), name)
    return replace(
        old,
        planner=Planner(compile_policies(stored, old.policies), old.conf),
        tier_names={pk: name for pk, name, _ in tiers},
        group_tiers=group_tiers,
        built_at=time.time(),
        digests=(digest, old.digests[1]),
    )


def _with_overrides(old: Snapshot, using: str) -> Snapshot:
    live = Override.objects.using(using).filter(Q(expires_at=None) | Q(expires_at__gt=timezone.now()))
    rows = tuple(live.values_list(*COLUMNS).iterator(2000))
    if (digest := hash((rows, old.salt))) == old.digests[1]:
        return old
    overrides = Overrides(rows, old.salt)
    return replace(old, overrides=overrides, built_at=time.time(), digests=(old.digests[0], digest))
