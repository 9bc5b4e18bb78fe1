"""What the limiter would do with a request, asked of the code that does it.

The order of the checks is that of ``http/flow.py``. A property test holds the answers equal to those of real requests.
"""

from dataclasses import replace
from typing import Any, NamedTuple

from django.http import HttpResponseNotFound
from django.utils.text import get_text_list
from django.utils.timesince import timesince
from django.utils.translation import gettext as _

from ratelimits import lockout
from ratelimits.callers.fields import read_field
from ratelimits.conf import has_middleware
from ratelimits.core.addresses import NO_ADDRESS
from ratelimits.core.decision import Refusal, as_datetime, whole_seconds
from ratelimits.core.errors import InvalidValue
from ratelimits.core.orders import Action
from ratelimits.core.policies import OFF
from ratelimits.core.routes import METHODS, Route
from ratelimits.engine.charges import Charges
from ratelimits.engine.evaluator import Applies, Reason, Skipped, evaluate, replacements
from ratelimits.engine.limiter import get_limiter
from ratelimits.http.flow import is_operator
from ratelimits.http.unresolved import is_redirected_by_django
from ratelimits.operations import coverage
from ratelimits.operations.budgets import Gauge, Pairs, Stores, terms_in_words
from ratelimits.operations.coverage import CREDENTIALS, NONE, PASSWORD, SESSION, TOKEN
from ratelimits.operations.identity import (
    ANY_KEY,
    UNKNOWN_ADDRESS,
    PretendCaller,
    current_rules,
    identify,
    user_or_none,
)
from ratelimits.operations.scaffold.sign_in import signs_in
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
from ratelimits.rules.policies import LivePolicy
from ratelimits.utils.urlconf import Naming, endpoint_of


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
    needs: set[str]  # What it takes to tell whether this policy refuses the request, and was not given.


def explain(
    method: str, path: str, *subjects: str, credential: str = "", headers: str = "", body: str = ""
) -> "Explanation":
    """With no subject the caller is anonymous. With no ``credential``, each that the user could send is tried."""
    rules = current_rules()
    simulation = simulate(method, path, headers, body)
    who = identify(rules, *(each for each in subjects if each != ANY_KEY))
    if who.is_range:
        raise InvalidValue(_("A request comes from one IP address. Give an address in place of the range."))
    if ANY_KEY in subjects or (API_KEY in who.idents and credential != NONE):
        credential = TOKEN
    elif credential not in ("", NONE, TOKEN) and not (credential in CREDENTIALS and who.user):
        raise InvalidValue(_("Name the user whose session or password the request carries."))

    known = PretendCaller(rules, who)
    read = coverage.credentials_read(endpoint_of(simulation.resolved), simulation.method)
    if credential or not who.user:
        tried = [credential or NONE]
    else:
        has_token = known.auth or known.oauth_tokens
        tried = [each for each in read if each != TOKEN or has_token] or read or [SESSION]
    answers = {each: Explanation(known, simulation, each, is_read=each in read) for each in tried}

    result = max(answers.values(), key=lambda each: (bool(each.refused), len(each.missing), len(each.applied)))
    cases = [f"{CREDENTIALS[name]}: {each.outcome}" for name, each in answers.items()]
    kinds = {(each.refused, bool(each.assumptions), *(one.what for one in each.missing)) for each in answers.values()}
    if len(kinds) > 1:
        result.depends_on([Missing("credential", _("how the user signs in"), _("Choose the credential."))], cases)
    sends_credentials = any(map(simulation.headers.get, ("HTTP_AUTHORIZATION", "HTTP_COOKIE")))
    may_be_signed_in = sends_credentials or who.idents.keys() & {"user", *rules.conf.keys}
    if may_be_signed_in and not (who.user or credential):
        advice = _("Add the user or the API key to the caller, or choose that there is no valid credential.")
        result.depends_on([Missing("caller", _("who sends it"), advice)], cases)
    if credential == TOKEN and not (who.user or who.key):
        result.notes.append(_("This key is taken to have no user. If it signs a user in, add that user to the caller."))
    if not (result.endpoint or result.refused or result.is_redirected):
        result.cases.insert(0, _("As for the limits: %s") % result.outcome)
        result.outcome = _("No such page: no URL of the site matches this path.")
    return result


class Explanation:
    """The answer for one credential."""

    def __init__(self, known: PretendCaller, given: Simulation, credential: str, *, is_read: bool) -> None:
        self.rules = known.rules
        self.simulation = seen = _as_the_view_sees(given, known, credential if is_read else NONE)
        self.endpoint = endpoint = endpoint_of(seen.resolved)
        naming = endpoint.naming(seen.method, seen.user) if endpoint else Naming()
        self.match = self.rules.matcher.match(seen.request(), naming.scopes if naming.dynamic else ())
        is_named = str(known.who) or credential != NONE
        self.caller = f"{known.who} ({CREDENTIALS[credential]})".strip() if is_named else _("anonymous")
        self.tier = tier_in_words(self._new_caller())
        self.refused: tuple[int, str | None] | None = None  # The status and the policy.
        self.missing: list[Missing] = []
        self.assumptions: list[str] = []
        self.cases: list[str] = []  # Where it depends, the answers that can be told.
        self.applied: list[Applied] = []
        self.others: Pairs = []  # With why each does not apply.
        self.notes: list[str] = []
        self.is_redirected = not endpoint and is_redirected_by_django(seen.request(), HttpResponseNotFound())

        if endpoint and endpoint.methods and endpoint.runs_as(seen.method) not in (*endpoint.methods, "OPTIONS"):
            self.notes.append(_("This view has code only for %s.") % ", ".join(endpoint.methods))
        if naming.dynamic:
            self.notes.append(_("The view may pick its throttle_scope at run time. This is its usual choice."))
        if credential != NONE and not is_read:
            self.notes.append(_("This view does not read that credential, so the caller counts as anonymous."))
        elif credential != NONE and not (seen.user or seen.key):
            self.notes.append(_("The account is inactive, so the caller counts as anonymous."))

        is_sign_in = seen.method == "POST" and endpoint and signs_in(endpoint) and lockout.is_on()
        account = (is_sign_in and self._user_in_body()) or known.who.user
        if is_sign_in and not account:
            self.assumptions.append(_("an account that is not locked"))
        if seen.is_sample:
            self.assumptions.append(_("the path %s") % seen.url)

        if unchecked := self._why_unchecked(credential):
            self.outcome = _("Allowed: %s") % unchecked
        else:
            self._check()
        checks_password = is_sign_in or (is_read and credential == PASSWORD)
        if checks_password and account and not self.refused and lockout.lock_status(account).locked:
            self.refused = 423, None
            self.outcome = _("Refused (423): this account is locked. A browser that it knows may still sign in.")
            self.cases = []

    def _user_in_body(self) -> Any:
        request = self.simulation.request()
        for field in ("username", "login", "email"):
            for name in filter(None, read_field(request, request, f"body:{field}", self.endpoint)):
                return user_or_none(name)
        return None

    def depends_on(self, missing: list[Missing], cases: list[str]) -> None:
        self.missing = missing + self.missing
        self.cases = cases
        self.refused = None
        self.outcome = _("It depends on %s.") % get_text_list([each.what for each in self.missing], _("and"))

    def _new_caller(self) -> SimulatedCaller:
        """Each keeps its own record of what it could not tell."""
        caller = SimulatedCaller(self.rules, self.simulation, self.match)
        caller.identify()
        return caller

    def _why_unchecked(self, credential: str) -> str:
        if not (has_middleware() or (self.endpoint and coverage.limits_itself(self.endpoint, self.simulation.method))):
            return _("there is no RateLimitMiddleware, and the view has no PolicyThrottle or @ratelimit.")
        if self.match.is_open_to_operators and credential == SESSION and is_operator(self.simulation.user):
            return _("no policy or block keeps an operator from this page.")
        if self.is_redirected:
            return _("Django redirects this path to add a slash or a language, and only the next request counts.")
        return ""

    def _check(self) -> None:
        caller = self._new_caller()
        counting: set[str] = set()
        applying, skipped = evaluate(caller, self.match.policies, counting)
        self.applied = [self._describe(each) for each in applying]
        if gauges := [gauge for each in self.applied for gauge in each.gauges]:
            stores = Stores(self.rules)
            stores.read(gauges)
            self.notes += stores.notes
        self.others = [(each.policy, _why_skipped(each, caller, counting)) for each in skipped]
        self.others += _not_covering(caller, self.match)

        if self.match.missing:
            self.refused = 503, self.match.missing
            self.outcome = _("Refused (503): the policy %s is missing or broken.") % self.match.missing
        else:
            self._decide(caller, applying)
            self._state_assumptions(caller, applying)
        if self.refused and not self._is_checked_before_authentication():
            self.notes.append(_("There is no RateLimitMiddleware, so the view's own 401 or 403 would come first."))

    def _is_checked_before_authentication(self) -> bool:
        return not self.endpoint or coverage.checks_before_authentication(self.endpoint, self.simulation.method)

    def _describe(self, applies: Applies) -> Applied:
        policy, key, held = applies
        caller = self._new_caller()
        evaluate(caller, [policy], set())  # So that `unknown` has what this policy alone needs.
        needs = caller.unknown
        facts = [terms_in_words(held)]
        if held.limits:
            rates = ", ".join(limit.rate.in_words() for limit in held.limits)
            facts = [rates, coverage.counted_per(policy), *coverage.statuses_and_ban(policy), *facts]
            needs.update(self.simulation.not_given(policy.parts))
            # The address also stands in for a value that is missing, and then it is the value to ask for.
            if not self.simulation.address and UNKNOWN_ADDRESS in key and ("ip" in policy.parts or not needs):
                needs.add(ADDRESS)
        gauges = [Gauge(policy, key, limit, held) for limit in held.limits if key and not needs]

        if held.limits and policy.spec.cost:
            cost = caller.cost(policy.spec.cost)  # If it fails, that adds to the needs.
            facts.append("" if needs else _("this request counts as %d") % cost)
        matched = self.match.matched.get(policy.name)
        because = _("Its route %s matches.") % matched[0] if matched else _("The view names it.")
        checked = _("After authentication") if policy.needs_identity else _("Before authentication")
        return Applied(policy, because, checked, "; ".join(filter(None, facts)), gauges, needs)

    def _decide(self, caller: SimulatedCaller, applying: list[Applies]) -> None:
        """Only the policies that need nothing more get a say."""
        in_doubt = [each for each in self.applied if each.needs and each.policy.enforced]
        needs = {need for each in in_doubt for need in each.needs}
        missing = [self._ask_for(need, in_doubt) for need in sorted(needs)]
        certain = [each for each, described in zip(applying, self.applied, strict=True) if not described.needs]
        if refusal := self._refusal(caller, certain):
            self.refused = refusal.status, refusal.policy
            self.outcome = _in_words(refusal)
            self.missing = missing
            if missing:
                self.cases = [_("It is refused in any case, but what was not given may bring another refusal first.")]
        elif missing:
            self.depends_on(missing, [_("Nothing else would refuse it now.")])
        else:
            self.outcome = _("Allowed now.") if applying else _("Allowed: no policy applies.")

    def _refusal(self, caller: SimulatedCaller, applying: list[Applies]) -> Refusal | None:
        limiter = get_limiter(self.rules)
        if self.endpoint and (self.endpoint.is_drf or self.endpoint.operations):
            has_address_stage = self._is_checked_before_authentication()
        else:
            has_address_stage = bool(self.simulation.user)
        if has_address_stage:
            unidentified = SimulatedCaller(self.rules, self.simulation, self.match)
            early = [each for each in applying if not each.policy.needs_identity]
            if refusal := limiter.decide(Charges(unidentified, early, action=Action.PEEK)).refusal:
                return refusal
        return limiter.decide(Charges(caller, applying, action=Action.PEEK)).refusal

    def _state_assumptions(self, caller: SimulatedCaller, applying: list[Applies]) -> None:
        """Say what else could change the answer: what the site's functions may read, and overrides."""
        seen = self.simulation
        conf = self.rules.conf
        asked_keys = caller.idents.keys() - seen.idents.keys()
        has_functions = any(each.policy.spec.cost or (each.policy.tiers and conf.tier) for each in applying)
        if has_functions or asked_keys & conf.keys.keys():
            self.cases.append(_("The site's own functions got only what you gave, and nothing from middleware."))
            if not seen.address:
                self.assumptions.append(_("no IP address"))
            if seen.lacks_body:
                self.assumptions.append(_("no body"))
            self.assumptions.append(_("no other headers"))
        overrides = self.rules.overrides
        if not seen.address and any(subject.startswith("ip:") for _pk, subject, *_rest in overrides.rows()):
            self.assumptions.append(_("no override for the caller's address"))
        if seen.key is SOME_KEY and API_KEY in overrides.identity_kinds:
            self.assumptions.append(_("no override for the API key"))
        if not self.assumptions:
            return
        sentence = _("This assumes %s.") % get_text_list([*self.assumptions], _("and"))
        if self.missing and not self.refused:
            self.cases[0] += f" {sentence}"  # It qualifies "Nothing else would refuse it now."
        else:
            self.outcome += f" {sentence}"

    def _ask_for(self, need: str, in_doubt: list[Applied]) -> Missing:
        policies = dict.fromkeys(each.policy for each in in_doubt if need in each.needs)
        header = need.removeprefix("header:").title()
        as_header = _("Give it as “%(name)s: value”, or as “%(name)s:” if the request has none.") % {"name": header}
        failed = _("It failed on what was given. Give what it reads, unless only a real request has that.")
        where, what, advice = {
            ADDRESS: ("address", _("the IP address"), _("Give the address that the request comes from.")),
            BODY: ("body", _("the body"), _("Give the body as JSON or form data, or as {} if there is none.")),
            API_KEY: ("caller", _("the API key"), _("Add the key to the caller, as in api_key:KEY.")),
            PLAN: ("caller", _("the customer's plan"), _("Give the customer's name, and not its fingerprint.")),
            SITE_CODE: ("caller", _("what the site's own code finds"), failed),
        }.get(need, ("headers", _("the header %s") % header, as_header))
        parts = {part for policy in policies for part in policy.parts}
        keys = sorted((parts & self.rules.conf.keys.keys()) - self.simulation.idents.keys())
        if need == SITE_CODE and keys:
            advice = _("Add its value to the caller, as in %s.") % ", ".join(f"{key}:VALUE" for key in keys)
        return Missing(where, what, _("Needed for: %s.") % ", ".join(policy.name for policy in policies) + f" {advice}")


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
        if refusal.budget and refusal.budget.banned_until:
            words = _("Refused (429) by %(policy)s for another %(wait)s: this caller is banned.")
        return words % (details | {"wait": wait})
    if refusal.status == 403 and refusal.policy:
        return _("Refused (403) by %(policy)s: this caller is blocked under that policy.") % details
    if refusal.status == 403:
        return _("Refused (403): this caller is blocked on the whole site.")
    return _("Refused (%(status)d) by %(policy)s: %(reason)s") % details


def _why_skipped(skipped: Skipped, caller: SimulatedCaller, counting: set[str]) -> str:
    if skipped.reason is Reason.NO_KEY:
        return _("It counts per %s, and this request has none.") % coverage.part_in_words(skipped.missing)
    if skipped.reason is Reason.REPLACED:
        return _("It is replaced by %s.") % ", ".join(replacements(skipped.policy, caller, counting))
    return _("It is %s.") % coverage.ONLY[skipped.policy.spec.who]


def _not_covering(caller: SimulatedCaller, match: RouteMatch) -> Pairs:
    """The policies that do not cover the request, each with why. Those that come nearest are first."""
    views = match.endpoint.url_names if match.endpoint else ()
    found = caller.rules.matcher.routes.find(METHODS, match.paths(caller.http), views)
    near = {name: route for route, name in found}
    rest = [policy for policy in caller.rules.policies.values() if policy not in match.policies]
    rest.sort(key=lambda policy: policy.name not in near and policy.name not in match.names)
    return [(policy, _why_not_covering(policy, match, near.get(policy.name))) for policy in rest]


def _why_not_covering(policy: LivePolicy, match: RouteMatch, near: Route | None) -> str:
    name = policy.name
    if policy.spec.mode == OFF:
        return _("It is off.")
    if name in match.spared:
        return _("Looking at one's usage spends none of it.")
    if name in match.matched or name in match.names:
        return _("It excludes %s.") % match.excluded[name]
    if near:
        return _("Its route %s is for other methods.") % near
    if policy.spec.routes:
        return _("None of its routes matches.")
    return _("It has no routes, and the view does not name it.")
