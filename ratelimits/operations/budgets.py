"""Looking at budgets and bans in the store, without spending."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from datetime import datetime
from itertools import product

from django.utils.timesince import timesince
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy

from ratelimits.callers.caller import UNKNOWN, Caller
from ratelimits.core.decision import as_datetime, whole_seconds
from ratelimits.core.orders import Action, Entry
from ratelimits.core.policies import OFF
from ratelimits.engine.activity_documents import HOUR, KEEP_SECONDS, values_in
from ratelimits.engine.bans import ban_key, peek_at_ban
from ratelimits.engine.charges import Charges
from ratelimits.engine.evaluator import Applies
from ratelimits.engine.limiter import get_limiter
from ratelimits.operations.activity import Span, by_uid, is_visible, kept_refusals, split_key, subjects_of, user_names
from ratelimits.rules.loading import RuleSet
from ratelimits.rules.overrides import BLOCK, EXEMPT, RATE, TIER
from ratelimits.rules.policies import ORDINARY, PLAN, LiveLimit, LivePolicy, Terms
from ratelimits.stores import all_stores, get_store
from ratelimits.stores.base import Store, StoreError
from ratelimits.stores.failover import FailoverStore

_MOST_BANS = 5000
_BASES = {
    BLOCK: gettext_lazy("blocked"),
    EXEMPT: gettext_lazy("exempt"),
    RATE: gettext_lazy("own rate"),
    PLAN: gettext_lazy("the plan's own limits"),
    UNKNOWN: gettext_lazy("tier unknown"),
}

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
    amount_used: int = 0  # As the customer is told. It may be over the limit, and a ban does not raise it.
    refused_cost: int = 1  # Of the request that this budget refused last.
    wait: int = 0  # Seconds until the next request fits.
    resets_at: datetime | None = None
    banned_until: datetime | None = None

    @property
    def key(self) -> str:
        return self.limit.key(self.idents)

    @property
    def ban(self) -> Entry | None:
        return (ban_key(self.policy, self.idents), peek_at_ban(self.limit.order)) if self.policy.spec.ban else None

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
        if not self.policy.enforced:
            return _("allowed now")
        if not self.wait:
            spec = self.policy.spec
            # Code chooses the cost under a quota that has no routes.
            costs_vary = spec.cost or self.refused_cost > 1 or (spec.is_durable and not spec.routes)
            return _("only if it costs %s or less") % f"{self.left:,}" if costs_vary else _("allowed now")
        if self.terms.basis == UNKNOWN and not self.banned_until:
            return _("depends on the tier")
        wait = _("%d s") % self.wait if self.wait < 120 else timesince(as_datetime(0), as_datetime(self.wait * 1000))
        return _("in %s") % " ".join(wait.split())

    @property
    def why(self) -> str:
        banned = (_("banned") if self.policy.enforced else _("would be banned")) if self.banned_until else ""
        added = _("includes %s added") % f"{self.terms.granted:,}" if self.terms.granted and self.is_longest else ""
        return ", ".join(filter(None, [terms_in_words(self.terms), added, banned]))

    @property
    def is_longest(self) -> bool:
        return self.limit is self.terms.longest


def terms_in_words(held: Terms) -> str:
    if held.basis == TIER:
        return (_("tier %s") if held.limits else _("unlimited in tier %s")) % held.tier
    return str(_BASES.get(held.basis, ""))


class Stores:
    """The stores that count now. With ``rules``, that of their durable policies is among them."""

    def __init__(self, rules: RuleSet | None = None) -> None:
        self._limiter = get_limiter(rules) if rules else None
        configured = [get_store()]
        if self._limiter and self._limiter.two_stores:
            configured.append(self._limiter.two_stores.database)
        self.outage = ""  # Why a configured store is not among them.
        self._stores = [self._first_available(each) for each in configured]
        local = _("These counts are for this machine only. They are kept in: %s.")
        # What an operator must know about their figures.
        self.notes = [self.outage] if self.outage else []
        self.notes += [local % each.description.translated() for each in dict.fromkeys(self._stores) if not each.shared]

    def _first_available(self, first: FailoverStore) -> Store:
        for each in all_stores(first):
            each.probe()  # An outage may have ended since this process last looked.
            try:
                each.call(lambda store: store.probe())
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
        assert self._limiter
        asked = [Applies(each.policy, each.idents, Terms(ORDINARY, (each.limit,))) for each in gauges]
        peeks = Charges(Caller(self._limiter.rules), asked, cost=1, action=Action.PEEK)
        budgets = peeks.budgets  # In an outage, reading drops some from the peeks.
        self._limiter.read(peeks)
        for gauge, budget in zip(gauges, budgets, strict=True):
            gauge.left = budget.remaining
            gauge.amount_used = budget.verdict.used
            gauge.wait = whole_seconds(budget.wait_ms)
            gauge.resets_at = as_datetime(budget.reset_ms) if gauge.used else None
            gauge.banned_until = as_datetime(budget.banned_until) if budget.banned_until else None


def bans_in_force(rules: RuleSet, only: LivePolicy | None = None) -> list[Gauge]:
    """One budget of each banned caller. The caller who was refused last comes first."""
    policies = {
        uid: policy
        for uid, policy in by_uid(rules, only).items()
        if policy.spec.ban and policy.spec.mode != OFF and policy.limits
    }
    if not policies:
        return []
    # A ban's refusal has the caller's readable values, and is all there is where a store cannot list its keys.
    longest = min(max(each.spec.ban[-1].seconds for each in policies.values()), KEEP_SECONDS[HOUR])
    refusals = [each for each in kept_refusals(rules, Span("", HOUR, longest // 3600 + 2)) if each.status == 429]
    stores = Stores(rules)
    callers = dict.fromkeys([(each.policy, each.idents) for each in refusals] + stores.search(["ban{"], _MOST_BANS)[0])
    asked = [(policies[uid], idents) for uid, idents in callers if uid in policies and is_visible(idents)][:_MOST_BANS]
    gauges = [Gauge(policy, idents, policy.limits[0], Terms(ORDINARY)) for policy, idents in asked]
    stores.read(gauges)
    banned = [gauge for gauge in gauges if gauge.banned_until]
    name_gauges(banned, values_in(refusals))
    return banned


def name_gauges(gauges: list[Gauge], values: dict[str, str]) -> None:
    """``values`` are those behind fingerprints."""
    names = user_names(gauge.idents for gauge in gauges) | values
    for gauge in gauges:
        gauge.subjects = subjects_of(gauge.policy, gauge.idents, names)
