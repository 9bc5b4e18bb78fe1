"""What the limiter would do with a request, asked of the code that does it.

The order of the checks is that of ``http/flow.py``. A property test holds the answers equal to those of real requests.
"""

from collections import defaultdict
from dataclasses import dataclass, field, replace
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
from ratelimits.engine.charges import Charges, applicable, terms
from ratelimits.engine.limiter import get_limiter
from ratelimits.http.unresolved import is_redirected_by_django
from ratelimits.operations.budgets import Gauge, find_source, read_gauges, terms_in_words
from ratelimits.operations.coverage import (
    CREDENTIALS,
    NONE,
    SESSION,
    TOKEN,
    checks_before_authentication,
    counted_per,
    credentials_read,
    limits_itself,
    part_in_words,
    statuses_and_ban,
)
from ratelimits.operations.identity import ANY_KEY, UNKNOWN_ADDRESS, Identity, PretendCaller, current_rules, identify
from ratelimits.operations.simulation import (
    ADDRESS,
    API_KEY,
    PLAN,
    SITE_CODE,
    SOME_KEY,
    Missing,
    SimulatedCaller,
    Simulation,
    ask_for,
    simulate,
)
from ratelimits.operations.usage import tier_in_words
from ratelimits.rules.loading import RuleSet
from ratelimits.rules.matching import RouteMatch
from ratelimits.rules.overrides import BLOCK
from ratelimits.rules.policies import LivePolicy
from ratelimits.utils.clock import now_ms
from ratelimits.utils.urlconf import endpoint_of

# For a header or the body, we can tell the answer to a request without it.
_NO_DEFAULT = {ADDRESS, API_KEY, PLAN, SITE_CODE}

Pairs = list[tuple[LivePolicy, str]]  # Policies, each with the key of a budget.
Unknown = dict[LivePolicy | None, set[str]]  # What each policy needs and was not given. None is for site-wide blocks.


class Applied(NamedTuple):
    policy: LivePolicy
    because: str
    checked: str
    limits: str
    gauges: list[Gauge]  # Empty where it is not known which budget counts.


@dataclass
class Explanation:
    route: str
    caller: str
    tier: str = ""
    outcome: str = ""
    refused: bool = False
    refused_by: tuple[int, str | None] | None = None  # The status and the policy, even if only in one of the cases.
    missing: list[Missing] = field(default_factory=list)
    cases: list[str] = field(default_factory=list)  # Where it depends, the answers that can be told.
    applied: list[Applied] = field(default_factory=list)
    others: list[tuple[LivePolicy, str]] = field(default_factory=list)  # With why each does not apply.
    notes: list[str] = field(default_factory=list)


def explain(
    method: str, path: str, *subjects: str, credential: str = "", headers: str = "", body: str = ""
) -> Explanation:
    """With no subject the caller is anonymous. With no ``credential``, each that the user could send is tried."""
    rules, simulation = current_rules(), simulate(method, path, headers, body)
    who = identify(rules, *(each for each in subjects if each != ANY_KEY))
    if who.is_range:
        raise InvalidValue(_("A request comes from one IP address. Give an address in place of the range."))
    known = PretendCaller(rules, who)
    simulation.address = who.address or (NO_ADDRESS if who.idents.get("ip") == UNKNOWN_ADDRESS else None)
    read = credentials_read(endpoint_of(simulation.resolved), simulation.method)
    if ANY_KEY in subjects or (API_KEY in who.idents and credential != NONE):
        credential = TOKEN
    elif credential not in ("", NONE, TOKEN) and not (credential in CREDENTIALS and who.user):
        raise InvalidValue(_("Name the user whose session or password the request carries."))
    usable = [each for each in read if each != TOKEN or known.auth or known.oauth_tokens] or read or [SESSION]
    tried = [credential] if credential else usable if who.user else [NONE]
    answers = {each: _Explainer(rules, simulation, who, known, each, is_read=each in read).explain() for each in tried}

    result = max(
        answers.values(), key=lambda answer: (bool(answer.refused_by), len(answer.missing), len(answer.applied))
    )
    if len({(each.refused, each.refused_by, *(one.what for one in each.missing)) for each in answers.values()}) > 1:
        cases = [f"{CREDENTIALS[name]}: {' '.join([each.outcome, *each.cases])}" for name, each in answers.items()]
        _depends_on(result, Missing("credential", _("how the user signs in"), _("Choose the credential.")), cases)
    elif len(tried) > 1:
        result.notes.append(_("The answer is the same however the user signs in."))
    names_someone = who.idents.keys() & {"user", *rules.conf.keys} or any(
        map(simulation.headers.get, ("HTTP_AUTHORIZATION", "HTTP_COOKIE"))
    )
    if names_someone and not (who.user or credential):
        advice = _("Add the user or the API key to the caller, or choose that there is no valid credential.")
        cases = [f"{CREDENTIALS[NONE]}: {' '.join([result.outcome, *result.cases])}"]
        _depends_on(result, Missing("caller", _("who sends it"), advice), cases)
    if credential == TOKEN and not (who.user or who.key):
        result.notes.append(_("This key is taken to have no user. If it signs a user in, add that user to the caller."))
    if who.user and lockout.is_on() and lockout.lock_status(who.user).locked:
        result.notes.append(_("This account is locked, so a view that checks its password answers 423."))
    return result


def _depends_on(result: Explanation, missing: Missing | None, cases: list[str]) -> None:
    result.missing = [missing, *result.missing] if missing else result.missing
    things = get_text_list([each.what for each in result.missing], _("and"))
    result.outcome, result.refused, result.cases = _("It depends on %s.") % things, False, cases


class _Explainer:
    """For one credential."""

    def __init__(
        self, rules: RuleSet, given: Simulation, who: Identity, known: PretendCaller, credential: str, *, is_read: bool
    ) -> None:
        parts = (*rules.conf.keys, *(part for part in who.idents if part.startswith(("header:", "query:", "body:"))))
        seen = self.simulation = replace(given, idents={part: who.idents[part] for part in parts if part in who.idents})
        seen.values = known.values
        if is_read and (not who.user or who.user.is_active):
            seen.user = who.user
            if credential == TOKEN:
                seen.key = known.auth or SOME_KEY
                seen.idents |= {API_KEY: who.idents[API_KEY]} if API_KEY in who.idents else {}
        request, endpoint = seen.request(), endpoint_of(seen.resolved)
        naming = endpoint and endpoint.naming(seen.method, seen.user)
        self.rules, self.match = rules, rules.matcher.match(request, naming.scopes if naming and naming.dynamic else ())
        sender = f"{who} ({CREDENTIALS[credential]})" if str(who) or credential != NONE else _("anonymous")
        self.result = Explanation(self.match.route, sender.strip())

        notes = self.result.notes
        if not endpoint:
            notes.append(_("No URL of the site matches this path."))
        elif endpoint.methods and endpoint.runs_as(seen.method) not in (*endpoint.methods, "OPTIONS"):
            notes.append(_("This view has code only for %s.") % ", ".join(endpoint.methods))
        if naming and naming.dynamic:
            notes.append(_("The view may pick its throttle_scope at run time. This is its usual choice."))
        if credential != NONE and not (seen.user or seen.key):
            notes.append(
                _("The account is inactive, so the caller counts as anonymous.")
                if is_read
                else _("This view does not read that credential, so the caller counts as anonymous.")
            )
        self.is_superuser = credential == SESSION and getattr(seen.user, "is_superuser", False)
        overrides = rules.overrides.rows() if seen.address is None and rules.overrides.any else ()
        # The actions and policies of the overrides that an address which was not given may have.
        self.by_address = {
            (action, policy)
            for _pk, subject, action, policy, _rate, _tier, until in overrides
            if subject.startswith("ip:") and (until is None or until * 1000 > now_ms())
        }

    def caller(self) -> SimulatedCaller:
        caller = SimulatedCaller(self.rules, self.simulation, self.match)
        caller.identify()
        return caller

    def explain(self) -> Explanation:
        result, match, endpoint, caller = self.result, self.match, self.match.endpoint, self.caller()
        result.tier = tier_in_words(caller)
        if unchecked := self._why_unchecked():
            result.outcome = _("Allowed: %s") % unchecked
            return result
        standing: set[str] = set()
        pairs = applicable(caller, match.policies, standing)
        unknown = self._unknown()
        told = [pair for pair in pairs if _NO_DEFAULT.isdisjoint(unknown[pair[0]])]
        if not self.simulation.address:  # A block or an exemption needs no budget.
            told = [pair for pair in told if UNKNOWN_ADDRESS not in pair[1] or not terms(pair[0], caller).limits]
        result.applied = [
            _applied(policy, caller, key if (policy, key) in told else "", unknown[policy]) for policy, key in pairs
        ]
        self._list_policies(caller, {name for name in standing if self.rules.policies[name].enforced})
        if match.missing:
            result.outcome = _("Refused (503): the policy %s is missing or broken.") % match.missing
            result.refused = True
        else:
            self._decide(pairs, told, {each: needs for each, needs in unknown.items() if not each or each.enforced})
        if result.refused and endpoint and not checks_before_authentication(endpoint, self.simulation.method):
            result.notes.append(_("There is no RateLimitMiddleware, so the view's own 401 or 403 would come first."))
        return result

    def _decide(self, pairs: Pairs, told: Pairs, unknown: Unknown) -> None:
        """``told`` are the budgets that can be told, if the request has no header or body but those given."""
        result, certain = self.result, self.caller()
        if self._read_by_blocks():  # So a block on one of the site's keys is in doubt.
            certain.idents = dict.fromkeys(self.rules.conf.keys) | self.simulation.idents
        result.missing = self._missing(unknown)
        refusal = self._refusal(certain, [pair for pair in told if not unknown.get(pair[0])])
        result.outcome, result.refused = _in_words(refusal, pairs), bool(refusal)
        if refusal and result.missing:
            result.cases = [_("It is refused in any case, but what was not given may bring another refusal first.")]
        elif result.missing:
            refusal = self._refusal(self.caller() if _NO_DEFAULT.isdisjoint(self._read_by_blocks()) else certain, told)
            is_told = told == pairs and all(map(_NO_DEFAULT.isdisjoint, unknown.values()))
            case = _("Without such a header or body: %s") % _in_words(refusal, pairs)
            _depends_on(result, None, [case if refusal or is_told else _("Nothing else would refuse it now.")])
        result.refused_by = (refusal.status, refusal.policy) if refusal else None

    def _why_unchecked(self) -> str:
        endpoint = self.match.endpoint
        if not (has_middleware() or (endpoint and limits_itself(endpoint, self.simulation.method))):
            return _("there is no RateLimitMiddleware, and the view has no PolicyThrottle or @ratelimit.")
        if self.match.is_console and self.is_superuser:
            return _("no policy or block keeps a superuser from this page.")
        if not endpoint and is_redirected_by_django(self.simulation.request(), HttpResponseNotFound()):
            return _("Django redirects this path to add a slash or a language, and only the next request counts.")
        return ""

    def _read_by_blocks(self) -> set[str]:
        caller = self.caller()
        if self.rules.overrides.blocks_by_identity:
            caller.overrides()
        return caller.unknown

    def _unknown(self) -> Unknown:
        unknown: Unknown = {None: self._read_by_blocks()}
        unknown[None] |= {ADDRESS} if (BLOCK, None) in self.by_address else set()
        applies = {}  # By name: whether the policy counts this caller, or else what that depends on.
        for policy in self.match.policies:
            caller = self.caller()
            pairs = applicable(caller, [policy], set())
            applies[policy.name] = bool(pairs), caller.unknown if self.rules.conf.keys.keys() & policy.parts else set()
            budgets = Charges(caller, pairs, action=PEEK).budgets if pairs else []
            needs = unknown[policy] = caller.unknown
            in_key = not self.simulation.address and any(UNKNOWN_ADDRESS in budget.key for budget in budgets)
            overridden = any(pk == policy.pk or (pk is None and action != BLOCK) for action, pk in self.by_address)
            # The address also stands in for a value that is missing, and then it is the value to ask for.
            if (in_key and (not needs or "ip" in policy.parts)) or (pairs and overridden):
                needs.add(ADDRESS)
        for policy in self.match.policies:
            others = [
                name for name in policy.spec.replaced_by if name in applies and self.rules.policies[name].enforced
            ]
            if any(applies[name] == (True, set()) for name in others):
                unknown[policy].clear()
            else:
                unknown[policy].update(*(applies[name][1] for name in others))
        return unknown

    def _refusal(self, caller: SimulatedCaller, pairs: Pairs) -> Refusal | None:
        stages = [(caller, pairs)]
        endpoint = self.match.endpoint
        if endpoint and (endpoint.is_drf or endpoint.operations):
            by_address_first = checks_before_authentication(endpoint, self.simulation.method)
        else:
            by_address_first = bool(self.simulation.user)
        if by_address_first:
            unidentified = SimulatedCaller(self.rules, self.simulation, self.match)
            stages.insert(0, (unidentified, [pair for pair in pairs if not pair[0].needs_identity]))
        decisions = (get_limiter(self.rules).decide(Charges(*stage, action=PEEK)) for stage in stages)
        return next((decision.refusal for decision in decisions if decision.refusal), None)

    def _missing(self, unknown: Unknown) -> list[Missing]:
        needed_by = defaultdict(list)
        for policy, needs in unknown.items():
            for need in needs:
                needed_by[need].append(policy)
        found = []
        for need, policies in sorted(needed_by.items()):
            where, what, advice = ask_for(need)
            parts = {part for policy in policies if policy for part in policy.parts} - self.simulation.idents.keys()
            if need == SITE_CODE and (keys := sorted(parts & self.rules.conf.keys.keys())):
                advice = _("Add its value to the caller, as in %s.") % ", ".join(f"{key}:VALUE" for key in keys)
            names = [policy.name if policy else _("a block on the whole site") for policy in policies]
            found.append(Missing(where, what, _("Needed for: %s.") % ", ".join(names) + f" {advice}"))
        return found

    def _list_policies(self, caller: SimulatedCaller, standing: set[str]) -> None:
        rules, match, result = self.rules, self.match, self.result
        if gauges := [gauge for each in result.applied for gauge in each.gauges]:
            source = find_source(rules)
            read_gauges(source, gauges)
            result.notes += source.notes
        views = match.endpoint.url_names if match.endpoint else ()
        near = {name: str(route) for route, name in rules.matcher.routes.find(METHODS, match.paths(caller.http), views)}
        applying = {each.policy for each in result.applied}
        rest = [policy for policy in rules.policies.values() if policy not in applying]
        rest.sort(key=lambda policy: policy.name not in near and policy.name not in match.names)
        result.others = [(policy, _why_not(policy, caller, match, standing, near)) for policy in rest]


def _in_words(refusal: Refusal | None, pairs: Pairs) -> str:
    if refusal is None:
        return _("Allowed now.") if pairs else _("Allowed: no policy applies.")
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


def _applied(policy: LivePolicy, caller: SimulatedCaller, key: str, needs: set[str]) -> Applied:
    held, spec = terms(policy, caller), policy.spec
    facts = [
        ", ".join(limit.rate.in_words() for limit in held.limits),
        counted_per(policy) if held.limits else "",
        *(statuses_and_ban(policy) if held.limits else ()),
        terms_in_words(held),
        _("this request counts as %d") % caller.cost(spec.cost) if spec.cost and not needs else "",
    ]
    matched = caller.match and caller.match.matched.get(policy.name)
    return Applied(
        policy,
        _("Its route %s matches.") % matched[0] if matched else _("The view names it."),
        _("After authentication") if policy.needs_identity else _("Before authentication"),
        "; ".join(filter(None, facts)),
        [Gauge(policy, key, limit, held) for limit in held.limits if key],
    )


def _why_not(
    policy: LivePolicy, caller: SimulatedCaller, match: RouteMatch, standing: set[str], near: dict[str, str]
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
    if name in match.excluded:
        return _("It excludes %s.") % match.excluded[name]
    if not caller.is_among(spec.who):
        only = {ANONYMOUS: _("It is only for anonymous callers."), SIGNED_IN: _("It is only for signed-in users.")}
        return only.get(spec.who, _("It is only for callers with an API key."))
    if missing := [part_in_words(part) for part in spec.per if not caller.ident(part, policy)]:
        return _("It counts per %s, and this request has none.") % ", ".join(missing)
    return _("It is replaced by %s.") % ", ".join(sorted(standing.intersection(spec.replaced_by)))
