"""What the limiter would do with a request, asked of the code that does it.

The order of the checks is that of ``http/flow.py``. A property test holds the answers equal to those of real requests.
"""

from dataclasses import replace
from typing import NamedTuple

from django.http import HttpResponseNotFound
from django.utils.text import get_text_list
from django.utils.timesince import timesince
from django.utils.translation import gettext as _

from ratelimits import lockout
from ratelimits.conf import has_middleware
from ratelimits.core.addresses import NO_ADDRESS
from ratelimits.core.decision import Refusal, as_datetime, whole_seconds
from ratelimits.core.errors import InvalidValue
from ratelimits.core.orders import BANNED, PEEK
from ratelimits.core.policies import ANONYMOUS, OFF, SIGNED_IN
from ratelimits.core.routes import METHODS
from ratelimits.engine.charges import Charges, applicable
from ratelimits.engine.evaluator import Applies, terms
from ratelimits.engine.limiter import get_limiter
from ratelimits.http.flow import is_operator
from ratelimits.http.unresolved import is_redirected_by_django
from ratelimits.operations import coverage
from ratelimits.operations.budgets import Gauge, Pairs, Stores, terms_in_words
from ratelimits.operations.coverage import CREDENTIALS, NONE, SESSION, TOKEN
from ratelimits.operations.identity import ANY_KEY, UNKNOWN_ADDRESS, PretendCaller, current_rules, identify
from ratelimits.operations.simulation import (
    ADDRESS,
    API_KEY,
    BODY,
    PLAN,
    SITE_CODE,
    SOME_KEY,
    SimulatedCaller,
    Simulation,
    simulate,
)
from ratelimits.operations.usage import tier_in_words
from ratelimits.rules.matching import RouteMatch
from ratelimits.rules.overrides import BLOCK
from ratelimits.rules.policies import LivePolicy
from ratelimits.utils.clock import now_ms
from ratelimits.utils.urlconf import Naming, endpoint_of

# What each policy needs to know of the request and was not given. None stands for the blocks on the whole site.
Needs = dict[LivePolicy | None, set[str]]


class Missing(NamedTuple):
    """Something that the answer depends on."""

    field: str  # Where to give it: caller, address, credential, headers or body.
    what: str
    advice: str


class Applied(NamedTuple):
    policy: LivePolicy
    because: str
    checked: str
    limits: str
    gauges: list[Gauge]  # Empty where it is not known which budget counts.


def explain(
    method: str, path: str, *subjects: str, credential: str = "", headers: str = "", body: str = ""
) -> "Explanation":
    """With no subject the caller is anonymous. With no ``credential``, each that the user could send is tried."""
    rules, simulation = current_rules(), simulate(method, path, headers, body)
    who = identify(rules, *(each for each in subjects if each != ANY_KEY))
    if who.is_range:
        raise InvalidValue(_("A request comes from one IP address. Give an address in place of the range."))
    known = PretendCaller(rules, who)
    read = coverage.credentials_read(endpoint_of(simulation.resolved), simulation.method)
    if ANY_KEY in subjects or (API_KEY in who.idents and credential != NONE):
        credential = TOKEN
    elif credential not in ("", NONE, TOKEN) and not (credential in CREDENTIALS and who.user):
        raise InvalidValue(_("Name the user whose session or password the request carries."))
    usable = [each for each in read if each != TOKEN or known.auth or known.oauth_tokens] or read or [SESSION]
    tried = [credential] if credential else usable if who.user else [NONE]
    answers = {each: Explanation(known, simulation, each, is_read=each in read) for each in tried}

    result = max(answers.values(), key=lambda each: (bool(each.refused), len(each.missing), len(each.applied)))
    cases = [f"{CREDENTIALS[name]}: {each.outcome}" for name, each in answers.items()]
    if len({(each.refused, *(one.what for one in each.missing)) for each in answers.values()}) > 1:
        result.depends_on([Missing("credential", _("how the user signs in"), _("Choose the credential."))], cases)
    sends_credentials = any(map(simulation.headers.get, ("HTTP_AUTHORIZATION", "HTTP_COOKIE")))
    if (sends_credentials or who.idents.keys() & {"user", *rules.conf.keys}) and not (who.user or credential):
        advice = _("Add the user or the API key to the caller, or choose that there is no valid credential.")
        result.depends_on([Missing("caller", _("who sends it"), advice)], cases)
    if credential == TOKEN and not (who.user or who.key):
        result.notes.append(_("This key is taken to have no user. If it signs a user in, add that user to the caller."))
    if who.user and lockout.is_on() and lockout.lock_status(who.user).locked:
        result.notes.append(_("This account is locked, so a view that checks its password answers 423."))
    return result


class Explanation:
    """The answer to one request with one credential. ``is_read`` says whether the view reads that credential."""

    def __init__(self, known: PretendCaller, given: Simulation, credential: str, *, is_read: bool) -> None:
        self.rules, who = known.rules, known.who
        self.simulation = seen = _as_the_view_sees(given, known, credential if is_read else NONE)
        self.endpoint = endpoint = endpoint_of(seen.resolved)
        naming = endpoint.naming(seen.method, seen.user) if endpoint else Naming()
        self.match = self.rules.matcher.match(seen.request(), naming.scopes if naming.dynamic else ())
        self.caller = f"{who} ({CREDENTIALS[credential]})".strip() if str(who) or credential != NONE else _("anonymous")
        self.tier = tier_in_words(self._new_caller())
        self.refused: tuple[int, str | None] | None = None  # The status and the policy.
        self.missing: list[Missing] = []
        self.cases: list[str] = []  # Where it depends, the answers that can be told.
        self.applied: list[Applied] = []
        self.others: Pairs = []  # With why each does not apply.
        self.notes: list[str] = []

        if not endpoint:
            self.notes.append(_("No URL of the site matches this path."))
        elif endpoint.methods and endpoint.runs_as(seen.method) not in (*endpoint.methods, "OPTIONS"):
            self.notes.append(_("This view has code only for %s.") % ", ".join(endpoint.methods))
        if naming.dynamic:
            self.notes.append(_("The view may pick its throttle_scope at run time. This is its usual choice."))
        if credential != NONE and not is_read:
            self.notes.append(_("This view does not read that credential, so the caller counts as anonymous."))
        elif credential != NONE and not (seen.user or seen.key):
            self.notes.append(_("The account is inactive, so the caller counts as anonymous."))

        if unchecked := self._why_unchecked(credential):
            self.outcome = _("Allowed: %s") % unchecked
        else:
            self._check()

    def depends_on(self, missing: list[Missing], cases: list[str]) -> None:
        self.missing, self.cases, self.refused = missing + self.missing, cases, None
        self.outcome = _("It depends on %s.") % get_text_list([each.what for each in self.missing], _("and"))

    def _new_caller(self) -> SimulatedCaller:
        """Each keeps its own record of what it was asked for."""
        caller = SimulatedCaller(self.rules, self.simulation, self.match)
        caller.identify()
        return caller

    def _why_unchecked(self, credential: str) -> str:
        if not (has_middleware() or (self.endpoint and coverage.limits_itself(self.endpoint, self.simulation.method))):
            return _("there is no RateLimitMiddleware, and the view has no PolicyThrottle or @ratelimit.")
        if self.match.is_open_to_operators and credential == SESSION and is_operator(self.simulation.user):
            return _("no policy or block keeps an operator from this page.")
        if not self.endpoint and is_redirected_by_django(self.simulation.request(), HttpResponseNotFound()):
            return _("Django redirects this path to add a slash or a language, and only the next request counts.")
        return ""

    def _check(self) -> None:
        needs, endpoint = self._needs(), self.endpoint
        pairs = self._list_policies(needs)
        if self.match.missing:
            self.refused = 503, self.match.missing
            self.outcome = _("Refused (503): the policy %s is missing or broken.") % self.match.missing
        else:
            needs = {policy: each for policy, each in needs.items() if not policy or policy.enforced}
            missing = [self._ask_for(need, needs) for need in sorted(set().union(*needs.values()))]
            if refusal := self._refusal([pair for pair in pairs if not needs.get(pair[0])]):
                self.refused, self.outcome, self.missing = (refusal.status, refusal.policy), _in_words(refusal), missing
                case = _("It is refused in any case, but what was not given may bring another refusal first.")
                self.cases = [case] if missing else []
            elif missing:
                self.depends_on(missing, [_("Nothing else would refuse it now.")])
            else:
                self.outcome = _("Allowed now.") if pairs else _("Allowed: no policy applies.")
        if self.refused and endpoint and not coverage.checks_before_authentication(endpoint, self.simulation.method):
            self.notes.append(_("There is no RateLimitMiddleware, so the view's own 401 or 403 would come first."))

    def _needed_by_blocks(self) -> set[str]:
        caller = self._new_caller()
        if self.rules.overrides.blocks_by_identity:
            caller.overrides()
        return caller.unknown

    def _needs(self) -> Needs:
        # The actions and policies of the overrides that an address which was not given may have.
        rows = self.rules.overrides.rows() if self.simulation.address is None else ()
        by_address = {
            (action, policy)
            for _pk, subject, action, policy, _rate, _tier, until in rows
            if subject.startswith("ip:") and (until is None or until * 1000 > now_ms())
        }
        needs: Needs = {None: self._needed_by_blocks() | ({ADDRESS} if (BLOCK, None) in by_address else set())}
        for policy in self.match.policies:
            caller, (is_replaced, doubts) = self._new_caller(), self._is_replaced(policy)
            pairs = [] if is_replaced else applicable(caller, [policy], set())
            budgets = Charges(caller, pairs, action=PEEK).budgets if pairs else []
            own = needs[policy] = caller.unknown | doubts
            in_key = not self.simulation.address and any(UNKNOWN_ADDRESS in budget.key for budget in budgets)
            overridden = any(pk == policy.pk or (pk is None and action != BLOCK) for action, pk in by_address)
            # The address also stands in for a value that is missing, and then it is the value to ask for.
            if (in_key and (not own or "ip" in policy.parts)) or (pairs and overridden):
                own.add(ADDRESS)
        return needs

    def _is_replaced(self, policy: LivePolicy) -> tuple[bool, set[str]]:
        """With what was not given and could change that. Only the site's keys can: other parts are never missing."""
        is_replaced, doubts = False, set[str]()
        for other in self.match.policies:
            if other.enforced and other.name in policy.spec.replaced_by:
                caller, keys_only = self._new_caller(), self._new_caller()
                applies = bool(applicable(caller, [other], set()))
                for part in self.rules.conf.keys.keys() & other.parts:
                    keys_only.ident(part)
                unknown = caller.unknown & keys_only.unknown
                if applies and not unknown:
                    return True, set()
                is_replaced, doubts = is_replaced or applies, doubts | unknown
        return is_replaced, doubts

    def _refusal(self, pairs: list[Applies]) -> Refusal | None:
        caller, endpoint = self._new_caller(), self.endpoint
        if self._needed_by_blocks():  # So a block on one of the site's keys is in doubt.
            caller.idents = dict.fromkeys(self.rules.conf.keys) | self.simulation.idents
        stages = [(caller, pairs)]
        if endpoint and (endpoint.is_drf or endpoint.operations):
            by_address_first = coverage.checks_before_authentication(endpoint, self.simulation.method)
        else:
            by_address_first = bool(self.simulation.user)
        if by_address_first:
            unidentified = SimulatedCaller(self.rules, self.simulation, self.match)
            stages.insert(0, (unidentified, [pair for pair in pairs if not pair[0].needs_identity]))
        decisions = (get_limiter(self.rules).decide(Charges(*stage, action=PEEK)) for stage in stages)
        return next((decision.refusal for decision in decisions if decision.refusal), None)

    def _ask_for(self, need: str, needs: Needs) -> Missing:
        policies = [policy for policy in needs if need in needs[policy]]
        header = need.removeprefix("HTTP_").replace("_", "-").title()
        as_header = _("Give it as “%(name)s: value”, or as “%(name)s:” if the request has none.") % {"name": header}
        where, what, advice = {
            ADDRESS: ("address", _("the IP address"), _("Give the address that the request comes from.")),
            BODY: ("body", _("the body"), _("Give the body as JSON or form data, or as {} if there is none.")),
            API_KEY: ("caller", _("the API key"), _("Add the key to the caller, as in api_key:KEY.")),
            PLAN: ("caller", _("the customer's plan"), _("Give the customer's name, and not its fingerprint.")),
            SITE_CODE: ("caller", _("what the site's own code finds"), _("Only a real request can tell.")),
        }.get(need, ("headers", _("the header %s") % header, as_header))
        parts = {part for policy in policies if policy for part in policy.parts} - self.simulation.idents.keys()
        if need == SITE_CODE and (keys := sorted(parts & self.rules.conf.keys.keys())):
            advice = _("Add its value to the caller, as in %s.") % ", ".join(f"{key}:VALUE" for key in keys)
        names = [policy.name if policy else _("a block on the whole site") for policy in policies]
        return Missing(where, what, _("Needed for: %s.") % ", ".join(names) + f" {advice}")

    def _list_policies(self, needs: Needs) -> list[Applies]:
        """Say of each policy whether it applies, and why. Returns those that do."""
        rules, match, caller = self.rules, self.match, self._new_caller()
        counting: set[str] = set()
        pairs = applicable(caller, match.policies, counting)
        self.applied = [self._applied(policy, key, caller, needs[policy]) for policy, key, _terms in pairs]
        if gauges := [gauge for each in self.applied for gauge in each.gauges]:
            (stores := Stores(rules)).read(gauges)
            self.notes += stores.notes
        views = self.endpoint.url_names if self.endpoint else ()
        near = {name: str(route) for route, name in rules.matcher.routes.find(METHODS, match.paths(caller.http), views)}
        applying, enforced = (
            {each.policy for each in pairs},
            {name for name in counting if rules.policies[name].enforced},
        )
        rest = [policy for policy in rules.policies.values() if policy not in applying]
        rest.sort(key=lambda policy: policy.name not in near and policy.name not in match.names)
        self.others = [(policy, _why_not(policy, caller, match, enforced, near)) for policy in rest]
        return pairs

    def _applied(self, policy: LivePolicy, key: str, caller: SimulatedCaller, needs: set[str]) -> Applied:
        held, spec, matched = terms(policy, caller), policy.spec, self.match.matched.get(policy.name)
        rates = ", ".join(limit.rate.in_words() for limit in held.limits)
        facts = [rates, coverage.counted_per(policy), *coverage.statuses_and_ban(policy)] if held.limits else []
        cost = _("this request counts as %d") % caller.cost(spec.cost) if spec.cost and not needs else ""
        # What is left does not depend on what only the cost needs.
        applicable(without_cost := self._new_caller(), [policy], set())
        terms(policy, without_cost)
        has_address = self.simulation.address or not (ADDRESS in needs or UNKNOWN_ADDRESS in key)
        is_known = key and has_address and needs.isdisjoint(without_cost.unknown)
        return Applied(
            policy,
            _("Its route %s matches.") % matched[0] if matched else _("The view names it."),
            _("After authentication") if policy.needs_identity else _("Before authentication"),
            "; ".join(filter(None, [*facts, terms_in_words(held), cost])),
            [Gauge(policy, key, limit, held) for limit in held.limits if is_known],
        )


def _as_the_view_sees(given: Simulation, known: PretendCaller, credential: str) -> Simulation:
    who = known.who
    seen = replace(given, user=who.user if credential != NONE and who.user and who.user.is_active else None)
    seen.key = (known.auth or SOME_KEY) if credential == TOKEN and seen.user == who.user else None
    seen.address = who.address or (NO_ADDRESS if who.idents.get("ip") == UNKNOWN_ADDRESS else None)
    kinds = {*known.rules.conf.keys, "header", "query", "body", *([API_KEY] if seen.key else [])}
    seen.idents = {part: ident for part, ident in who.idents.items() if part.partition(":")[0] in kinds}
    seen.values = known.values
    return seen


def _in_words(refusal: Refusal) -> str:
    details = {"status": refusal.status, "policy": refusal.policy, "reason": refusal.message}
    if refusal.status == 429 and refusal.wait_ms:
        wait = _("%d s") % whole_seconds(refusal.wait_ms)
        if refusal.wait_ms >= 120_000:
            wait += f" ({timesince(as_datetime(0), as_datetime(refusal.wait_ms))})".replace("\xa0", " ")
        words = _("Refused (429) by %(policy)s for another %(wait)s.")
        if refusal.budget and refusal.budget.refused == BANNED:
            words = _("Refused (429) by %(policy)s for another %(wait)s: this caller is banned.")
        return words % (details | {"wait": wait})
    if refusal.status == 403 and refusal.policy:
        return _("Refused (403) by %(policy)s: this caller is blocked under that policy.") % details
    if refusal.status == 403:
        return _("Refused (403): this caller is blocked on the whole site.")
    return _("Refused (%(status)d) by %(policy)s: %(reason)s") % details


def _why_not(
    policy: LivePolicy, caller: SimulatedCaller, match: RouteMatch, counting: set[str], near: dict[str, str]
) -> str:
    spec, name = policy.spec, policy.name
    if spec.mode == OFF:
        return _("It is off.")
    if name not in match.matched and name not in match.names:
        if name in near:
            return _("Its route %s is for other methods.") % near[name]
        return (
            _("None of its routes matches.") if spec.routes else _("It has no routes, and the view does not name it.")
        )
    if name in match.spared:
        return _("Looking at one's usage spends none of it.")
    if name in match.ignoring_asset:
        return _("It counts the whole site's 404s, which leaves out the files that browsers fetch for a page.")
    if name in match.excluded:
        return _("It excludes %s.") % match.excluded[name]
    if not caller.is_among(spec.who):
        only = {ANONYMOUS: _("It is only for anonymous callers."), SIGNED_IN: _("It is only for signed-in users.")}
        return only.get(spec.who, _("It is only for callers with an API key."))
    if missing := [coverage.part_in_words(part) for part in spec.per if not caller.ident(part, policy)]:
        return _("It counts per %s, and this request has none.") % ", ".join(missing)
    return _("It is replaced by %s.") % ", ".join(sorted(counting.intersection(spec.replaced_by)))
