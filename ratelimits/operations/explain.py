"""What the limiter would do with a request, asked of the code that does it."""

from contextlib import suppress
from dataclasses import dataclass, field

from django.conf import settings
from django.http import HttpRequest
from django.urls import Resolver404, resolve
from django.utils import translation
from django.utils.translation import gettext as _

from ratelimits.conf import has_middleware
from ratelimits.core.errors import InvalidValue, quote
from ratelimits.core.policies import ANONYMOUS, OFF, SIGNED_IN, parse_text
from ratelimits.core.routes import METHODS
from ratelimits.engine.charges import Charges, applicable, terms
from ratelimits.operations.budgets import Gauge, find_source, gauges_for, read_gauges, terms_in_words
from ratelimits.operations.coverage import limits_itself
from ratelimits.operations.identity import (
    ANY_KEY,
    UNKNOWN_ADDRESS,
    Identity,
    PretendCaller,
    current_rules,
    identify,
    pretend_request,
)
from ratelimits.operations.usage import tier_in_words, unanswered_notes
from ratelimits.rules.matching import RouteMatch
from ratelimits.rules.policies import LivePolicy

MAX_PATH_LENGTH = 2000


@dataclass
class Applied:
    policy: LivePolicy
    because: str
    checked: str
    limits: str
    gauges: list[Gauge]  # None are known where the budget depends on an address that was not given.


@dataclass
class Explanation:
    route: str
    who: Identity
    tier: str
    outcome: str = ""
    refused: bool = False
    applied: list[Applied] = field(default_factory=list)
    others: list[tuple[LivePolicy, str]] = field(default_factory=list)  # With why each does not apply.
    notes: list[str] = field(default_factory=list)


def _resolved(method: str, path: str) -> HttpRequest:
    if (method := method.strip().upper()) not in METHODS:
        raise InvalidValue(_("%s is not an HTTP method.") % quote(method))
    path = parse_text(path, MAX_PATH_LENGTH)
    try:
        request = pretend_request(method, path)
    except ValueError as error:
        raise InvalidValue(_("%s is not a path or a URL.") % quote(path)) from error
    language = translation.get_language_from_path(request.path_info) or settings.LANGUAGE_CODE
    with translation.override(language), suppress(Resolver404):
        request.resolver_match = resolve(request.path_info)
    return request


def explain(method: str, path: str, *subjects: str) -> Explanation:
    """With no subject the caller is anonymous. A user has a session, unless an ``api_key:`` is given too."""
    rules = current_rules()
    request = _resolved(method, path)
    match = rules.matcher.match(request, rules.matcher.match(request).likely_names)
    who = identify(rules, *subjects)
    caller = PretendCaller(rules, who, request, match)
    result = Explanation(match.route, who, tier_in_words(caller), notes=unanswered_notes(caller))
    if caller.tokens and "api_key" not in who.idents:
        result.notes.append(
            _("This is the user with a session. For a request with the user's token, add %s.") % ANY_KEY
        )
    if match.endpoint and match.endpoint.naming(request.method or "").dynamic:
        result.notes.append(_("The view may pick its throttle_scope at run time. This is its usual choice."))
    if not (has_middleware() or (match.endpoint and limits_itself(match.endpoint, request.method or ""))):
        result.outcome = _("Allowed: there is no RateLimitMiddleware, and the view has no PolicyThrottle or decorator.")
        return result
    if match.is_console and getattr(who.user, "is_superuser", False):
        result.outcome = _("Allowed: no policy or block keeps a superuser from this page.")
        return result

    standing: set[str] = set()
    pairs = applicable(caller, match.policies, standing)
    result.applied = [_applied(policy, idents, caller, match) for policy, idents in pairs]
    standing = {name for name in standing if rules.policies[name].enforced}
    applying = {policy for policy, _idents in pairs}
    by_path = rules.matcher.routes.find(
        METHODS, match.paths(request), match.endpoint.url_names if match.endpoint else ()
    )
    near = {name: str(route) for route, name in by_path}
    rest = [policy for policy in rules.policies.values() if policy not in applying]
    rest.sort(key=lambda policy: policy.name not in near and policy.name not in match.names)
    result.others = [(policy, _why_not(policy, caller, match, standing, near)) for policy in rest]
    if gauges := [gauge for each in result.applied for gauge in each.gauges]:
        source = find_source(rules)
        read_gauges(source, gauges)
        result.notes += source.notes

    spent = [gauge for gauge in gauges if gauge.policy.enforced and not gauge.left]
    result.refused = True
    if match.missing:
        result.outcome = _("Refused (503): the view names the policy %s, which does not exist.") % match.missing
    elif refusal := Charges(caller, pairs, cost=1).refusal:
        reason = _("an override blocks this caller.") if refusal.status == 403 else refusal.message
        result.outcome = _("Refused (%(status)d): %(reason)s") % {"status": refusal.status, "reason": reason}
    elif spent:
        worst = max(spent, key=lambda gauge: gauge.wait)
        details = {"policy": worst.policy.name, "wait": worst.wait}
        result.outcome = _("Refused (429) by %(policy)s for another %(wait)d s.") % details
    else:
        result.refused = False
        result.outcome = _("Allowed now.") if pairs else _("Allowed: no policy applies.")
    return result


def _applied(policy: LivePolicy, idents: str, caller: PretendCaller, match: RouteMatch) -> Applied:
    held = terms(policy, caller)
    limits = ", ".join(str(limit.rate) for limit in held.limits)
    if limits:
        limits += " " + (_("per %s") % " + ".join(policy.spec.per) if policy.parts else _("for everyone together"))
    cost = policy.spec.cost and _("cost by %s") % policy.spec.cost
    if not policy.needs_identity:
        checked = _("before authentication")
    elif match.endpoint and match.endpoint.is_drf:
        checked = _("after DRF has authenticated")
    elif match.endpoint and match.endpoint.operations:
        checked = _("after Ninja has authenticated")
    else:
        checked = _("before the view, with the session's user")
    matched = match.matched.get(policy.name)
    return Applied(
        policy,
        _("route %s") % matched[0] if matched else _("named by the view"),
        checked,
        "; ".join(filter(None, [limits, terms_in_words(held), cost, _("durable") if policy.spec.is_durable else ""])),
        [] if UNKNOWN_ADDRESS in idents else gauges_for(caller, policy, idents),
    )


def _why_not(
    policy: LivePolicy, caller: PretendCaller, match: RouteMatch, standing: set[str], near: dict[str, str]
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
    if name in match.excluded:
        return _("It excludes %s.") % match.excluded[name]
    if not caller.is_among(spec.who):
        only = {ANONYMOUS: _("It is only for anonymous callers."), SIGNED_IN: _("It is only for signed-in users.")}
        return only.get(spec.who, _("It is only for callers with an API key."))
    if missing := [part for part in spec.per if not caller.ident(part, policy)]:
        return _("It counts per %s, which this caller has not got.") % ", ".join(missing)
    return _("It is replaced by %s.") % ", ".join(sorted(standing.intersection(spec.replaced_by)))
