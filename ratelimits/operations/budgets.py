"""Looking at budgets and bans in the store, without spending."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from datetime import datetime
from itertools import product

from django.utils.timesince import timesince
from django.utils.translation import gettext as _

from ratelimits.callers.caller import UNKNOWN
from ratelimits.core.decision import as_datetime, whole_seconds
from ratelimits.core.orders import PEEK, Entry
from ratelimits.core.policies import OFF
from ratelimits.engine.activity_documents import HOUR, KEEP_SECONDS, values_in
from ratelimits.engine.evaluator import ORDINARY, Terms
from ratelimits.engine.limiter import get_limiter
from ratelimits.operations.activity import Span, by_uid, kept_refusals, split_key, subjects_of, user_names
from ratelimits.rules.loading import RuleSet
from ratelimits.rules.overrides import BLOCK, EXEMPT, RATE, TIER
from ratelimits.rules.policies import LiveLimit, LivePolicy
from ratelimits.stores import all_stores, get_store
from ratelimits.stores.base import Store, StoreError
from ratelimits.stores.failover import FailoverStore
from ratelimits.utils.aio import run_sync

# The cache store locks each key of a call in turn, and all within one timeout.
BATCH = 25
_MOST_BANS = 5000

Pairs = list[tuple[LivePolicy, str]]  # Policies, each with the idents of a budget.


@dataclass
class Gauge:
    """One budget, as `Stores.read` found it."""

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
    def ban(self) -> Entry | None:
        return self.policy.ban(self.idents)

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
        if self.terms.basis == UNKNOWN and not self.banned_until:
            return _("depends on the tier")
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


class Stores:
    """The stores that count now. With ``rules``, that of their durable policies is the last."""

    def __init__(self, rules: RuleSet | None = None) -> None:
        durable = get_limiter(rules).durable if rules else None
        self._durable = durable if durable and run_sync(durable.is_in_use(aio=False)) else None
        self.outage = ""  # Why a configured store is not among them.
        configured = [self._durable.cache, self._durable.database] if self._durable else [get_store()]
        self._stores = [self._first_available(each) for each in configured]
        local = _("These counts are for this machine only. They are kept in: %s.")
        # What an operator must know about their figures.
        self.notes = [self.outage] if self.outage else []
        self.notes += [local % each.description.translated() for each in dict.fromkeys(self._stores) if not each.shared]

    def _first_available(self, first: FailoverStore) -> Store:
        for each in all_stores(first):
            try:
                each.store.probe()
                return each.store
            except StoreError as error:
                details = {"store": each.store.description.translated(), "error": error}
                self.outage = self.outage or _("The store (%(store)s) cannot be reached: %(error)s") % details
        raise StoreError(self.outage)

    def search(self, texts: Iterable[str], most: int) -> tuple[list[tuple[str, str]], str]:
        """The policy's uid and the idents of each key that holds one of the texts, and a note if there may be more."""
        keys: set[str] = set()
        note = ""
        for store, text in product(dict.fromkeys(self._stores), texts):
            if (found := store.find(text, most)) is None:
                note = _(
                    "This store cannot list its keys. So for an address range, or a policy that counts by several "
                    "things, only the budgets that have recently refused a request are shown."
                )
            elif len(found) >= most:
                note = _("The search stopped at %d keys, so there may be more budgets than these.") % most
            keys.update(found or ())
        return [split_key(key) for key in sorted(keys)], note

    def read(self, gauges: Collection[Gauge]) -> None:
        for store, is_durable in ((self._stores[0], False), (self._stores[-1], True)):
            own = [gauge for gauge in gauges if gauge.policy.spec.is_durable == is_durable]
            for start in range(0, len(own), BATCH):
                self._read(store, own[start : start + BATCH])

    def _read(self, store: Store, gauges: list[Gauge]) -> None:
        asked = {gauge.key: gauge.limit.order for gauge in gauges} | dict(gauge.ban for gauge in gauges if gauge.ban)
        # As shadows in one stage, so that a spent budget leaves none of the others unanswered.
        entries = [(key, order._replace(action=PEEK, stage=0, shadow=True)) for key, order in asked.items()]
        if self._durable:
            run_sync(self._durable.catch_up(entries, aio=False))
        now, answered = run_sync(store.run(entries, aio=False))
        verdicts = dict(zip(asked, answered, strict=True))
        for gauge in gauges:
            _no, left, wait, reset, _receipt = verdicts[gauge.key]
            if gauge.ban and (banned_for := verdicts[gauge.ban[0]][2]):
                left, wait, reset = 0, max(wait, banned_for), max(reset, now + banned_for)
                gauge.banned_until = as_datetime(now + banned_for)
            gauge.left, gauge.wait = left, whole_seconds(wait)
            gauge.resets_at = as_datetime(reset) if gauge.used else None


def bans_in_force(rules: RuleSet, only: LivePolicy | None = None) -> list[Gauge]:
    """One budget of each banned caller. The caller who was refused last comes first."""
    among = by_uid(rules, only).values()
    if not (policies := {each.uid: each for each in among if each.spec.ban and each.spec.mode != OFF and each.limits}):
        return []
    # A ban's refusal has the caller's readable values, and is all there is where a store cannot list its keys.
    longest = min(max(each.spec.ban[-1].seconds for each in policies.values()), KEEP_SECONDS[HOUR])
    refusals = [each for each in kept_refusals(rules, Span("", HOUR, longest // 3600 + 2)) if each.status == 429]
    stores = Stores(rules)
    callers = dict.fromkeys([(each.policy, each.idents) for each in refusals] + stores.search(["ban{"], _MOST_BANS)[0])
    asked = [(policies[uid], idents) for uid, idents in callers if uid in policies][:_MOST_BANS]
    stores.read(gauges := [Gauge(policy, idents, policy.limits[0], Terms(ORDINARY)) for policy, idents in asked])
    banned = [gauge for gauge in gauges if gauge.banned_until]
    name_gauges(banned, values_in(refusals))
    return banned


def name_gauges(gauges: list[Gauge], values: dict[str, str]) -> None:
    """``values`` are those behind fingerprints."""
    names = user_names(gauge.idents for gauge in gauges) | values
    for gauge in gauges:
        gauge.subjects = subjects_of(gauge.policy, gauge.idents, names)
