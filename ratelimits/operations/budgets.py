"""Finding a caller's budgets in the store, and looking at them without spending."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from itertools import product

from django.utils.timesince import timesince
from django.utils.translation import gettext as _

from ratelimits.callers.caller import UNKNOWN
from ratelimits.core.decision import as_datetime, whole_seconds
from ratelimits.core.orders import PEEK
from ratelimits.core.policies import OFF
from ratelimits.engine.activity import Refused
from ratelimits.engine.charges import Terms, terms
from ratelimits.engine.durable import DurableCounts
from ratelimits.engine.limiter import get_limiter
from ratelimits.operations.identity import UNKNOWN_ADDRESS, PretendCaller, personal_idents
from ratelimits.rules.loading import RuleSet
from ratelimits.rules.overrides import BLOCK, EXEMPT, RATE, TIER
from ratelimits.rules.policies import LiveLimit, LivePolicy
from ratelimits.stores import all_stores, get_store
from ratelimits.stores.base import Store, StoreError
from ratelimits.stores.failover import FailoverStore
from ratelimits.utils.aio import run_sync

# The cache store locks each key of a call in turn, and all within one timeout.
BATCH = 25


@dataclass
class Gauge:
    """One budget, as `read_gauges` found it."""

    policy: LivePolicy
    idents: str
    limit: LiveLimit
    terms: Terms
    subjects: list[str] = field(default_factory=list)  # Whose it is. Empty if everyone shares it.
    shared: bool = False  # With callers other than the one who was looked up.
    left: int = 0
    wait: int = 0  # Seconds until the next request fits.
    resets_at: datetime | None = None
    banned_until: datetime | None = None

    @property
    def key(self) -> str:
        return self.limit.key(self.idents)

    @property
    def name(self) -> str:
        return " ".join(self.subjects) or _("everyone")

    @property
    def owner(self) -> str:
        """A subject by which it can be looked up."""
        return min(self.subjects, key=lambda subject: (not subject.startswith(("ip:", "user:")), "route:" in subject))

    @property
    def capacity(self) -> int:
        return self.limit.rate.capacity

    @property
    def used(self) -> int:
        return self.capacity - self.left

    @property
    def next_request(self) -> str:
        if not self.wait or not self.policy.enforced:
            return _("allowed now")
        wait = _("%d s") % self.wait if self.wait < 120 else timesince(as_datetime(0), as_datetime(self.wait * 1000))
        return _("in %s") % " ".join(wait.split())

    @property
    def why(self) -> str:
        banned = (_("banned") if self.policy.enforced else _("would be banned")) if self.banned_until else ""
        return ", ".join(filter(None, [terms_in_words(self.terms), banned]))


def terms_in_words(held: Terms) -> str:
    if held.basis == TIER:
        return (_("tier %s") if held.limits else _("unlimited in tier %s")) % held.tier
    words = {BLOCK: _("blocked"), EXEMPT: _("exempt"), RATE: _("own rate"), UNKNOWN: _("tier unknown")}
    return words.get(held.basis, "")


@dataclass
class Source:
    """The stores that count now, and what an operator must know about their figures."""

    stores: list[Store]  # The second, if any, is that of durable policies.
    outage: str  # Why a configured store is not among them.
    durable: DurableCounts | None

    @property
    def notes(self) -> list[str]:
        local = _("These counts are for this machine only. They are kept in: %s.")
        notes = [local % store.description.translated() for store in dict.fromkeys(self.stores) if not store.shared]
        return [self.outage, *notes] if self.outage else notes


def find_source(rules: RuleSet | None = None) -> Source:
    """With ``rules``, it includes the store of their durable policies."""
    durable = get_limiter(rules).durable if rules else None
    if durable and run_sync(durable.is_in_use(aio=False)):
        (cache, outage), (database, other) = _first_available(durable.cache), _first_available(durable.database)
        return Source([cache, database], outage or other, durable)
    store, outage = _first_available(get_store())
    return Source([store], outage, None)


def _first_available(first: FailoverStore) -> tuple[Store, str]:
    outage = ""
    for each in all_stores(first):
        try:
            each.store.probe()
            return each.store, outage
        except StoreError as error:
            details = {"store": each.store.description.translated(), "error": error}
            outage = outage or _("The store (%(store)s) cannot be reached: %(error)s") % details
    raise StoreError(outage)


def read_gauges(source: Source, gauges: Sequence[Gauge]) -> None:
    _read(source, source.stores[0], [gauge for gauge in gauges if not gauge.policy.spec.is_durable])
    _read(source, source.stores[-1], [gauge for gauge in gauges if gauge.policy.spec.is_durable])


def _read(source: Source, store: Store, gauges: Sequence[Gauge]) -> None:
    for start in range(0, len(gauges), BATCH):
        batch = gauges[start : start + BATCH]
        # As shadows in one stage, so that a spent budget leaves none of the others unanswered.
        asked = {g.key: g.limit.order for g in batch} | dict(filter(None, (g.policy.ban(g.idents) for g in batch)))
        entries = [(key, order._replace(action=PEEK, stage=0, shadow=True)) for key, order in asked.items()]
        if source.durable:
            run_sync(source.durable.catch_up(entries, aio=False))
        now, answered = run_sync(store.run(entries, aio=False))
        verdicts = dict(zip(asked, answered, strict=True))
        for gauge in batch:
            _no, left, wait, reset, _receipt = verdicts[gauge.key]
            if (ban := gauge.policy.ban(gauge.idents)) and (banned_for := verdicts[ban[0]][2]):
                left, wait, reset = 0, max(wait, banned_for), max(reset, now + banned_for)
                gauge.banned_until = as_datetime(now + banned_for)
            gauge.left, gauge.wait = left, whole_seconds(wait)
            gauge.resets_at = as_datetime(reset) if gauge.used else None


def _search(stores: list[Store], caller: PretendCaller, parts: set[str], most: int) -> tuple[set[str], str]:
    """The keys that hold one of the caller's own idents, and a note if there may be more."""
    needless = {ident for ident, part in caller.who.fields.items() if part not in parts}  # Each search is slow.
    texts = [ident for ident in caller.own - needless if ident.startswith("#")]
    # With what follows it, so that ip:10.0.0.1 does not find ip:10.0.0.12.
    texts += [ident + end for ident in caller.own if not ident.startswith("#") for end in ",}"]
    if caller.who.is_range:
        start, _slash, bits = caller.who.network.partition("/")
        prefix = start.split(":")[: int(bits) >= 16] if ":" in start else start.split(".")[: int(bits) // 8]
        texts = [f"ip:{'.'.join(prefix)}"]
    keys: set[str] = set()
    note = ""
    for store, text in product(stores, texts):
        if (found := store.find(text, most)) is None:
            note = _(
                "This store cannot list its keys. So for an address range, or a policy that counts by several things, "
                "only the budgets that have recently refused a request are shown."
            )
        elif len(found) >= most:
            note = _("The search stopped at %d keys, so there may be more budgets than these.") % most
        keys.update(found or ())
    return keys, note


def find_keys(
    source: Source, caller: PretendCaller, policies: Iterable[LivePolicy], refusals: Iterable[Refused], most: int
) -> tuple[list[tuple[LivePolicy, str]], str]:
    """The policies and idents of the budgets that the caller owns or shares, and a note if there may be more."""
    by_uid, is_range = {policy.uid: policy for policy in policies}, caller.who.is_range
    combined = {part for policy in by_uid.values() if len(policy.parts) > 1 for part in policy.parts}
    must_search = is_range or combined or caller.oauth_tokens
    keys, note = _search(source.stores, caller, combined, most) if must_search else ((), "")
    pairs = []
    for policy in by_uid.values() if not is_range else ():
        idents = caller.key(policy) or ""
        if caller.owns(policy, idents) or (
            idents and UNKNOWN_ADDRESS not in idents and caller.is_among(policy.spec.who)
        ):
            pairs.append((policy, idents))
        pairs += [(policy, ident) for ident, part in caller.who.fields.items() if policy.parts == (part,)]
    for key in sorted(keys):
        idents = key.partition("{")[2].removesuffix("}")
        if (found := by_uid.get(key.partition(":")[0])) and caller.owns(found, idents):
            pairs.append((found, idents))
    # A refusal also tells of budgets that no search finds, such as that of a key which only a request gives.
    for each in refusals:
        found = by_uid.get(each.policy) if each.status == 429 else None
        if found and (caller.owns(found, each.idents) or not personal_idents(found, each.idents)):
            pairs.append((found, each.idents))
    return list(dict.fromkeys(pairs)), note


def gauges_for(caller: PretendCaller, policy: LivePolicy, idents: str) -> list[Gauge]:
    if policy.spec.mode == OFF:
        return []
    held = terms(policy, caller.holding(idents.split(",")), idents)
    return [Gauge(policy, idents, limit, held) for limit in held.limits]
