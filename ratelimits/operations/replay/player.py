"""Deciding logged requests with the code that decides live ones, on the log's clock."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace
from heapq import nlargest

from ratelimits.callers.caller import Caller
from ratelimits.conf import get_conf
from ratelimits.core.addresses import Address
from ratelimits.core.decision import Budget, Decision
from ratelimits.core.orders import Action
from ratelimits.core.policies import ANONYMOUS, ANYONE, BAD_CREDENTIALS, ENFORCE, OFF, PLAIN_PARTS
from ratelimits.core.rates import Rate
from ratelimits.core.translation import gettext as _
from ratelimits.engine.attempts import charges_for_refusal, owed_for_refusal
from ratelimits.engine.charges import Charges, applicable
from ratelimits.engine.limiter import Limiter
from ratelimits.engine.reservations import Reservation, is_counted, outcomes_of
from ratelimits.models.policies import StoredPolicy
from ratelimits.operations.policy_file import plan_import
from ratelimits.operations.replay.traffic import IN_THE_URL, Page, Traffic
from ratelimits.rules.cache import get_cache
from ratelimits.rules.loading import RuleSet, load, with_policies
from ratelimits.rules.policies import LivePolicy
from ratelimits.stores import with_failover
from ratelimits.stores.memory import MemoryStore
from ratelimits.utils.caches import BoundedDict

_MOST_NEAR = 500


def rules_to_replay(policy_file: str | None) -> RuleSet:
    """The file's policies or else the live ones, all enforced, with the overrides that are in force."""
    live = load(RuleSet.empty(replace(get_conf(), tier=None), enabled=True), get_cache().schemas)
    specs = [policy.spec for policy in live.policies.values()]
    if policy_file is not None:
        plan = plan_import(policy_file)
        specs = [plan.specs[name] for name in plan.document.policies]
    stored = {}
    for number, spec in enumerate(spec for spec in specs if spec.mode != OFF):
        pk = live.policies[spec.name].pk if spec.name in live.policies else 2**63 + number  # Overrides go by this.
        stored[spec.name] = StoredPolicy(
            pk, str(number), spec.to_fields() | {"mode": ENFORCE, "warn_at": None, "durable": False}
        )
    return with_policies(live, stored, live.tier_rows)


def _unlogged(policy: LivePolicy) -> list[str]:
    """The key parts for which the address stands in."""
    return [part for part in policy.parts if part not in PLAIN_PARTS and not part.startswith(IN_THE_URL)]


def assumptions(policy: LivePolicy) -> Iterator[str]:
    """What a log cannot tell of this policy, and what is done instead."""
    spec = policy.spec
    if spec.who not in (ANYONE, ANONYMOUS) or {"user", "api_key"} & {*spec.per}:
        yield _("A log shows no users or API keys, so this counted nobody. For an estimate, try it for anyone, per ip.")
        return
    if spec.who == ANONYMOUS or "user_or_ip" in spec.per:
        yield _("A log shows no users, so every caller was taken as anonymous and known by its address.")
    if parts := _unlogged(policy):
        yield _("A log does not show %(parts)s, so the address was used instead.", parts=", ".join(parts))
    if spec.tiers:
        yield _("A log shows no tiers, so the ordinary limits applied.")
    if spec.cost:
        yield _("A log shows no costs, so each request cost 1.")
    if spec.has_slots:
        yield _("A log does not show which requests overlapped, so slots refused nobody.")
    if spec.counts == BAD_CREDENTIALS:
        yield _("A log shows no credentials, so each 401 counted as a wrong one, and a failed sign-in form did not.")


@dataclass(slots=True)
class Refused:
    route: str  # Of the first refusal.
    first_ms: int
    last_ms: int = 0
    count: int = 0
    bans: int = 0


@dataclass
class Tally:
    """What one policy did. Of the callers that it never refused, only those who came nearest are kept."""

    allowed: int = 0
    refused: dict[str, Refused] = field(default_factory=dict)
    peaks: dict[str, tuple[float, Rate, int]] = field(default_factory=dict)  # The share used, of what, and when.
    least_share: float = 0.0
    banned_until: dict[str, int] = field(default_factory=dict)  # By the ban's key.

    def refuse(self, caller: str, page: Page, budget: Budget, now: int) -> None:
        record = self.refused.get(caller) or self.refused.setdefault(caller, Refused(page.match.route, now))
        record.count += 1
        record.last_ms = now
        self.peaks.pop(caller, None)
        if budget.banned_until > self.banned_until.get(budget.ban_key, 0):
            record.bans += 1
            self.banned_until[budget.ban_key] = budget.banned_until

    def reach(self, caller: str, share: float, rate: Rate, now: int) -> None:
        if caller not in self.refused and (caller not in self.peaks or share > self.peaks[caller][0]):
            self.peaks[caller] = share, rate, now
            if len(self.peaks) > 2 * _MOST_NEAR:
                self.peaks = self.nearest(_MOST_NEAR)
                self.least_share = min(peak[0] for peak in self.peaks.values())

    def nearest(self, most: int) -> dict[str, tuple[float, Rate, int]]:
        return dict(nlargest(most, self.peaks.items(), lambda item: item[1][0]))


class Player:
    def __init__(self, rules: RuleSet) -> None:
        self.rules = rules
        self.now = 0
        self.tallies = {name: Tally() for name in rules.policies}
        self.refused = self.blocked = self.logged_refusals = 0
        self._unlogged = {part for policy in rules.policies.values() for part in _unlogged(policy)}

    def _charges(self, address: Address, page: Page, status: int) -> Charges:
        """None of the site's functions is called, since the request that they would be given is not the real one."""
        caller = Caller(self.rules)
        caller.request = caller.http = page.request
        caller.match = page.match
        caller.address = address
        caller.idents = dict.fromkeys(self._unlogged, caller.ident("ip"))
        charges = Charges(caller, applicable(caller, page.match.policies, set()), cost=1)
        if charges.needs_reservation:  # The outcome is known, so a quicker peek replaces a charge that would come back.
            charges.needs_reservation = False
            happened = outcomes_of(status, wrong_credentials=status == 401)
            for budget in charges.budgets:
                is_missing_asset = status == 404 and budget.policy.name in page.match.ignoring_asset
                if budget.order.provisional and (is_missing_asset or not is_counted(budget.policy, happened, status)):
                    budget.order = budget.order._replace(action=Action.PEEK)
                else:
                    charges.needs_reservation |= budget.order.provisional or budget.is_slot
        return charges

    def play(self, traffic: Traffic) -> None:
        limiter = Limiter(self.rules, with_failover(MemoryStore(lambda: self.now)), clock=lambda: self.now)
        # A decision that admits and is final changes only their verdicts.
        reusable: BoundedDict[Hashable, Charges] = BoundedDict()
        for self.now, address, page, status in traffic:
            key = address.text, page.owes, status, bool(page.match.ignoring_asset)
            charges = reusable.get(key)
            if charges is None:
                charges = reusable[key] = self._charges(address, page, status)
            if address.text in traffic.proxies:  # As on the live site, a proxy's address is never banned.
                for budget in charges.budgets:
                    budget.ban_key = ""
            reservation = Reservation() if charges.needs_reservation else None
            decision = limiter.decide(charges, reservation)
            refusal = decision.refusal
            last = None
            if charges.refused:
                _charge_refused_peeks(limiter, charges)
            last_stage = charges.budgets[-1].order.stage if charges.budgets else 0
            if refusal:
                _count_refusal(limiter, charges, decision, page)
            # As in the console, a policy counts a request as neither if another refuses it at the same stage.
            for budget in charges.budgets:
                if budget.policy is last:
                    continue
                if budget.refused:
                    self.tallies[budget.policy.name].refuse(address.caller, page, budget, self.now)
                    last = budget.policy
                elif not refusal or budget.receipt or budget.order.stage < last_stage:
                    self.tallies[budget.policy.name].allowed += 1
                    last = budget.policy
            if reservation:
                answered = None if refusal else status
                reservation.close(
                    outcomes_of(answered, wrong_credentials=answered == 401), refusal.status if refusal else status
                )
            for budget in charges.budgets:
                tally = self.tallies[budget.policy.name]
                share = 1 - budget.remaining / budget.order.capacity
                if share > tally.least_share:
                    tally.reach(address.caller, share, budget.rate, self.now)
            self.logged_refusals += status == 429
            if refusal:
                self.refused += 1
                self.blocked += refusal.status == 403
            if refusal or reservation:
                del reusable[key]


def _count_refusal(limiter: Limiter, charges: Charges, decision: Decision, page: Page) -> None:
    """Charge the policies that count another's refusal. Their budgets take the place of those that were not charged."""
    policies = page.match.policies
    owed = owed_for_refusal(decision, policies)
    for further in charges_for_refusal(charges.caller, owed, policies, cost=1):
        limiter.decide(further)
        charges.budgets = list({budget.key: budget for budget in (*charges.budgets, *further.budgets)}.values())


def _charge_refused_peeks(limiter: Limiter, charges: Charges) -> None:
    """Only a charge starts a ban, or counts although it is refused. These are sure to be refused too."""
    refusing = {each.order.policy for each in charges.budgets if each.refused and not each.banned_until}
    peeks = [each for each in charges.budgets if each.order.action is Action.PEEK and each.order.policy in refusing]
    for budget in peeks:
        budget.order = budget.order._replace(action=Action.CHARGE)
    if peeks:
        limiter.decide(charges.part(peeks))
