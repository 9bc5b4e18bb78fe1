"""Every endpoint of the site, with the policies that cover it and the callers that they limit."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache, lru_cache, partial
from typing import NamedTuple
from uuid import UUID

from django.apps import apps
from django.conf import settings
from django.http import HttpRequest
from django.urls import ResolverMatch, resolve
from django.utils import translation
from django.utils.text import get_text_list
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy
from rest_framework.authentication import BasicAuthentication, RemoteUserAuthentication, SessionAuthentication

from ratelimits.callers.caller import Caller
from ratelimits.conf import Conf, get_conf, has_middleware
from ratelimits.core import policies as fields
from ratelimits.core.policies import OFF
from ratelimits.core.rates import AT_ONCE
from ratelimits.core.routes import METHODS, REST, Route
from ratelimits.engine.evaluator import evaluate
from ratelimits.rules.loading import RuleSet
from ratelimits.rules.matching import Matcher, RouteMatch
from ratelimits.rules.overrides import Overrides
from ratelimits.rules.policies import LivePolicy
from ratelimits.utils.urlconf import Endpoint, all_endpoints, endpoint_of, named_policies

_ANY_METHOD = ("GET", "POST", "PUT", "PATCH", "DELETE")
_EVERYTHING = Route.parse("/**")
_SAMPLES = ("1", "a", str(UUID(int=0)))
# These are read as plain text. A URL's argument may well accept that text, but no request will send it.
COLON_ARGUMENT = re.compile(r"(?<=/):(\w+)")
SECOND_ROUTE = re.compile(r"[,;|](?=/|view:)")

NONE = "none"
WRONG = "wrong"
SESSION = "session"
TOKEN = "token"
PASSWORD = "password"
CREDENTIALS = {
    SESSION: gettext_lazy("Browser session"),
    TOKEN: gettext_lazy("Token or API key"),
    PASSWORD: gettext_lazy("Password (HTTP Basic)"),
    NONE: gettext_lazy("No valid credential"),
}
_READS = {SessionAuthentication: SESSION, RemoteUserAuthentication: SESSION, BasicAuthentication: PASSWORD}
_CALLERS = {
    NONE: gettext_lazy("anonymous callers"),
    WRONG: gettext_lazy("wrong credentials"),
    SESSION: gettext_lazy("signed-in users"),
    PASSWORD: gettext_lazy("signed-in users"),
    TOKEN: gettext_lazy("callers with a token or API key"),
}
# What narrows a policy, by its `who` or its `counts`.
ONLY = {
    fields.ANONYMOUS: gettext_lazy("only for anonymous callers"),
    fields.SIGNED_IN: gettext_lazy("only for signed-in users"),
    fields.API_KEY: gettext_lazy("only for callers with an API key"),
    fields.ATTEMPTS: gettext_lazy("requests that another limit refuses count too"),
    fields.SUCCESSES: gettext_lazy("only successful requests count"),
    fields.FAILURES: gettext_lazy("only failed requests count"),
    fields.BAD_CREDENTIALS: gettext_lazy("only wrong credentials count"),
}
Policies = tuple[LivePolicy, ...]
# By credential, a sample caller's user and API key.
_SAMPLE_CALLERS = {NONE: (None, None), SESSION: ("1", None), TOKEN: ("1", "key"), "key with no user": (None, "key")}
Counting = dict[str, set[LivePolicy]]  # By sample caller, the policies that count it.
# Each credential, with the enforced policies that may count a caller who sends it.
Callers = tuple[tuple[str, Policies], ...]
Places = list[tuple[Endpoint, str]]  # Endpoints, each with its path or a part of it.


class Covered(NamedTuple):
    """Those methods of one endpoint that have the same policies."""

    endpoint: Endpoint
    path: str  # The endpoint's, or the part of it that a route singles out.
    methods: tuple[str, ...]  # Empty for every method.
    match: RouteMatch
    policies: Policies
    callers: Callers

    def __str__(self) -> str:
        return f"{','.join(self.methods)} {self.url}".lstrip()

    @property
    def url(self) -> str:
        """The path as a request must spell it, with the trailing slash that its pattern asks for."""
        pattern = "".join(str(part.pattern).removeprefix("^") for part in self.endpoint.chain)
        pattern = pattern.removesuffix("$").removesuffix(r"\Z")
        return f"{self.path}/" if pattern.endswith("/") and not self.path.endswith(("/", REST)) else self.path

    @property
    def in_admin(self) -> bool:
        return self.endpoint.in_admin

    @property
    def gaps(self) -> dict[str, tuple[str, ...] | None]:
        """By credential, the requests that escape the limits. None if they all do."""
        return {
            credential: min((_gaps(each) for each in policies if _limits(each, credential)), key=len, default=None)
            for credential, policies in self.callers
        }

    @property
    def is_limited(self) -> bool:
        """Whether repeating a normal request ends in a 429, for some callers at least."""
        return any(gaps is not None for credential, gaps in self.gaps.items() if credential != WRONG)

    @property
    def is_limited_for_all(self) -> bool:
        return all(gaps == () for gaps in self.gaps.values())

    @property
    def verdicts(self) -> Iterator[tuple[str, bool]]:
        """For whom it is limited and for whom not, and with each sentence whether any of those callers escape."""
        alike = defaultdict(list)
        for credential, gaps in self.gaps.items():
            alike[gaps].append(str(_CALLERS[credential]))
        for gaps, callers in alike.items():
            who = get_text_list([*dict.fromkeys(callers)], _("and")) if len(alike) > 1 else _("everyone")
            if gaps is None:
                yield _("Not limited for %s.") % who if len(alike) > 1 else _("Not limited."), True
            else:
                partly = _("Not limited for %(gaps)s. Otherwise limited for %(who)s.")
                text = partly if gaps else _("Limited for %(who)s.")
                yield text % {"who": who, "gaps": get_text_list([*gaps], _("and"))}, bool(gaps)

    @property
    def policies_in_words(self) -> list[tuple[LivePolicy, str]]:
        return [(policy, "; ".join(whom_it_counts(policy))) for policy in self.policies]


class Coverage(NamedTuple):
    rows: list[Covered]
    by_policy: defaultdict[str, list[Covered]]
    stray_routes: list[tuple[LivePolicy, Route]]  # They match no URL.
    missing: dict[str, list[str]]  # Policies that do not exist, with the paths of the views that name them.


def covers_site(spec: fields.PolicySpec) -> bool:
    """Whether it covers all that it does not exclude."""
    return _EVERYTHING in spec.routes and _EVERYTHING not in spec.exclude


def limits_itself(endpoint: Endpoint, *methods: str) -> bool:
    """Whether the throttle or the decorator guards the view: for one of these methods, or else for any."""
    namings = map(endpoint.naming, methods or endpoint.methods or ("GET",))
    return any(naming.required or naming.throttled for naming in namings)


def checks_before_authentication(endpoint: Endpoint, method: str) -> bool:
    """Whether the limiter sees a request that the view's API framework then turns away."""
    return has_middleware() or bool(endpoint.outer_policies(method)) or not (endpoint.is_drf or endpoint.operations)


def credentials_read(endpoint: Endpoint | None, method: str) -> list[str]:
    """Those by which the view tells who is calling. To the limiter, a caller with any other is anonymous."""
    if endpoint and endpoint.operations:
        callbacks = getattr(endpoint.operations.get(method), "auth_callbacks", ())
        reads_token = any(getattr(each, "param_name", "") != settings.SESSION_COOKIE_NAME for each in callbacks)
        return [SESSION, TOKEN] if reads_token else [SESSION]
    if not (endpoint and endpoint.is_drf):
        return [SESSION]
    classes = endpoint.option("authentication_classes")
    if not isinstance(classes, list | tuple) or endpoint.overrides("get_authenticators"):
        return [SESSION, TOKEN]
    read = {TOKEN} if apps.is_installed("rest_framework_api_key") else set()  # It checks keys as a permission.
    for each in classes:
        read.add(next((_READS[base] for base in getattr(each, "__mro__", ()) if base in _READS), TOKEN))
    return [each for each in CREDENTIALS if each in read]


def part_in_words(part: str) -> str:
    kind, _colon, name = part.partition(":")
    if name:
        return _("%s header") % name.title() if kind == "header" else name.replace("_", " ")
    plain = {
        "ip": _("IP address"),
        "user": _("user"),
        "user_or_ip": _("user (or IP address, if not signed in)"),
        "api_key": _("API key"),
        "route": _("endpoint"),
    }
    return plain.get(part) or str(getattr(get_conf().keys.get(part), "short_description", part.replace("_", " ")))


def counted_per(policy: LivePolicy) -> str:
    parts = [part_in_words(part) for part in policy.spec.per]
    return _("counted per %s") % get_text_list(parts, _("and")) if parts else _("counted for all callers together")


def statuses_and_ban(policy: LivePolicy) -> list[str]:
    statuses = ", ".join(map(str, policy.spec.statuses))
    lengths = _(", then ").join(length.as_length() for length in policy.spec.ban)
    facts = (_("only the status %s counts"), statuses), (_("going over the limit brings a ban of %s"), lengths)
    return [words % value for words, value in facts if value]


def whom_it_counts(policy: LivePolicy) -> list[str]:
    limited_to = [str(ONLY[each]) for each in (policy.spec.who, policy.spec.counts) if each in ONLY]
    return [counted_per(policy), *limited_to, *statuses_and_ban(policy)]


def _limits(policy: LivePolicy, credential: str) -> bool:
    """Whether repeating a request uses the policy up. The request succeeds, unless its credential is wrong."""
    spec = policy.spec
    is_wrong = credential == WRONG
    if all(limit.rate.window == AT_ONCE for limit in policy.limits):
        return False
    if spec.statuses:
        return any(status in (401, 403) if is_wrong else status < 300 for status in spec.statuses)
    return not spec.depends_on_outcome or is_wrong != (spec.counts == fields.SUCCESSES)


def _gaps(policy: LivePolicy) -> tuple[str, ...]:
    """The requests that the policy does not limit, even from a caller whom it is for."""
    return (
        *(_("requests with no %s") % part_in_words(key) for key in sorted(_site_keys(policy))),
        *(_("the tier %s") % tier for tier, limits in policy.tiers.items() if not limits),
    )


def _site_keys(policy: LivePolicy) -> set[str]:
    return {part for part in policy.parts if part not in fields.PLAIN_PARTS and ":" not in part}


def matcher_of(specs: Iterable[fields.PolicySpec]) -> Matcher:
    """For policies that need not have been saved."""
    return Matcher({spec.name: LivePolicy(0, "", spec) for spec in specs}, Conf())


def bare_rules(matcher: Matcher) -> RuleSet:
    """With no settings and no overrides, so that none of the site's functions is called."""
    return RuleSet(Conf(), matcher, Overrides(b""), policies=matcher.policies)


def _counting(matcher: Matcher, policies: Policies) -> Counting:
    """Ask the evaluator about each sample caller. A key function may or may not find a value, so both are tried."""
    caller = Caller(bare_rules(matcher))
    caller.request = HttpRequest()  # With no request, a policy's `who` would not be asked.
    every_part = {part: "sample" for policy in policies for part in policy.parts}
    site_keys = {frozenset(_site_keys(policy)) for policy in policies}
    counting: Counting = {credential: set() for credential in _SAMPLE_CALLERS}
    for found_keys in site_keys:
        not_found = dict.fromkeys(set().union(*site_keys) - found_keys)
        for credential, (user, key) in _SAMPLE_CALLERS.items():
            caller.user_pk = user
            caller.auth = key
            caller.idents = every_part | not_found | {"user": user, "api_key": key}
            applying, _skipped = evaluate(caller, policies, set())
            counting[credential].update(each.policy for each in applying)
    return counting


def _cover(endpoint: Endpoint, method: str, matched: Policies, counting: Counting) -> tuple[Policies, Callers]:
    """The policies that are not always replaced here, and by credential those that are enforced."""
    callers = {}
    for credential in (*credentials_read(endpoint, method), NONE):
        found = counting[SESSION if credential == PASSWORD else credential]
        callers[credential] = tuple(policy for policy in matched if policy in found and policy.enforced)
    if TOKEN in callers or PASSWORD in callers:
        callers[WRONG] = callers[NONE] if checks_before_authentication(endpoint, method) else ()
    possible = set().union(*counting.values())
    return tuple(policy for policy in matched if policy in possible), tuple(callers.items())


@lru_cache(maxsize=1)
def coverage(matcher: Matcher) -> Coverage:
    """Of the whole site. A matcher lasts as long as the policies and the URLs do."""
    return find_coverage(matcher)


def find_coverage(matcher: Matcher, only: set[str] | None = None) -> Coverage:
    """With ``only``, the rows that none of those policies can be in are left out, which saves most of the time."""
    counting = cache(partial(_counting, matcher))  # Many endpoints have the same policies.
    places, strays = _places(matcher)
    named = named_policies()
    if only is not None:
        naming = {endpoint for name in only for endpoint in named.get(name, ())}
        paths = {path for endpoint, path in places if endpoint in naming or only & _routed(matcher, endpoint, path)}
        places = [(endpoint, path) for endpoint, path in places if path in paths]
    distinct: dict[tuple[str, tuple[str, ...]], Covered] = {}
    for endpoint, path in places:
        by_policies = defaultdict(list)
        for method in endpoint.methods or _ANY_METHOD:
            request = endpoint.pretend_request(method, path)
            match = RouteMatch(matcher, request)
            if match.likely_names:  # A view that picks its scope at run time is taken to pick its usual one.
                match = RouteMatch(matcher, request, match.likely_names)
            matched = match.policies if has_middleware() or limits_itself(endpoint, method) else ()
            by_policies[_cover(endpoint, method, matched, counting(matched))].append((method, match))
        for (policies, callers), alike in by_policies.items():
            methods, matches = zip(*alike, strict=True)
            row = Covered(endpoint, path, () if methods == _ANY_METHOD else methods, matches[0], policies, callers)
            distinct.setdefault((path, row.methods), row)  # Format suffixes repeat a path.
    rows = sorted(distinct.values(), key=lambda row: (row.in_admin, row.path, row.methods))
    by_policy = defaultdict(list)
    for row in rows:
        for policy in row.policies:
            by_policy[policy.name].append(row)
    missing = {name: [each.path for each in named[name]] for name in named if name not in matcher.policies}
    return Coverage(rows, by_policy, strays, missing)


def _routed(matcher: Matcher, endpoint: Endpoint, path: str) -> set[str]:
    """The names of the policies that have a route to this place, for any method."""
    paths = endpoint.paths(path, ResolverMatch(endpoint.view, (), {}))
    return {name for _route, name in matcher.routes.find(METHODS, paths, endpoint.url_names)}


def _places(matcher: Matcher) -> tuple[Places, list[tuple[LivePolicy, Route]]]:
    """Each endpoint with its path, then the parts of them that routes single out; and the routes that match none."""
    found: Places = []
    reached: set[Route] = set()

    def add(endpoint: Endpoint, path: str) -> None:
        found.append((endpoint, path))
        answered = [method for method in METHODS if endpoint.runs_as(method) in (*endpoint.methods, "OPTIONS")]
        for table in (matcher.routes, matcher.exclusions):
            found_routes = table.find(answered if endpoint.methods else METHODS, [path], endpoint.url_names)
            reached.update(route for route, _name in found_routes)

    live = [policy for policy in matcher.policies.values() if policy.spec.mode != OFF]
    routes = [(policy, route) for policy in live for route in (*policy.spec.routes, *policy.spec.exclude)]
    with translation.override(settings.LANGUAGE_CODE):
        for endpoint in all_endpoints():
            add(endpoint, endpoint.path)
        listed = {path for _endpoint, path in found}
        for _policy, route in routes:
            if route not in reached and (part := _singled_out(route)) and part[1] not in listed:
                listed.add(part[1])
                add(*part)
    reached -= {route for route in reached if COLON_ARGUMENT.search(route.path) or SECOND_ROUTE.search(route.path)}
    return found, [(policy, route) for policy, route in dict.fromkeys(routes) if route not in reached]


def sample_paths(pattern: str) -> list[str]:
    """The pattern with made-up values for its arguments. A plain path stays as it is."""
    return [re.sub(r"\{[\w-]+\}|\*\*", sample, pattern) for sample in _SAMPLES]


def resolve_or_none(path: str) -> ResolverMatch | None:
    """In the language that the path begins with, if any."""
    language = translation.get_language_from_path(path) or settings.LANGUAGE_CODE
    # No such URL, or the site's own converter balks at a value.
    with translation.override(language), suppress(Exception):
        return resolve(path)
    return None


def _singled_out(route: Route) -> tuple[Endpoint, str] | None:
    """The endpoint of a route that spells out one of its arguments, as ``/plugins/mail/**`` may."""
    path = route.path.removesuffix("/")
    for filled in sample_paths(path) if path else ():
        if endpoint := endpoint_of(resolve_or_none(filled) or resolve_or_none(f"{filled}/")):
            return endpoint, path
    wanted = [segment for segment in route.segments if segment != REST]
    for endpoint in all_endpoints() if path.endswith(REST) else ():
        segments = endpoint.path.split("/")[1:]
        pairs = list(zip(wanted, segments, strict=False))
        if len(pairs) == len(wanted) and all(ours == theirs or "{" in ours + theirs for ours, theirs in pairs):
            return endpoint, "/" + "/".join(wanted + segments[len(wanted) :])
    return None
