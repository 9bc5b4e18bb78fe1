"""Which policies cover a request, worked out once for each kind of request."""

from collections.abc import Hashable, Iterable, Mapping
from operator import attrgetter
from uuid import UUID

from django.http import HttpRequest

from ratelimits.conf import Conf
from ratelimits.core.policies import ATTEMPTS, BAD_CREDENTIALS, FAILURES, OFF, PolicySpec
from ratelimits.core.routes import Route, RouteTable, split_path
from ratelimits.responses import Responder
from ratelimits.rules.assets import is_asset
from ratelimits.rules.policies import LivePolicy
from ratelimits.utils.caches import BoundedDict
from ratelimits.utils.tenants import django_tenants, subfolder_prefix, without_subfolder
from ratelimits.utils.urlconf import Endpoint, Naming, endpoint_of, plain_argument, plain_method

_LONGEST_PATH = 300  # Whose match is remembered.

Names = tuple[str, ...]
Found = list[tuple[Route, str]]  # The routes that match a request, each with its policy's name.


class RouteMatch:
    """The policies that cover a request, before anyone asks who is calling."""

    def __init__(self, matcher: "Matcher", request: HttpRequest, given: Names = (), required: Names = ()) -> None:
        """``given`` are the policies that entry points have named at run time. Those in ``required`` must exist."""
        method = request.method or "GET"
        endpoint = self.endpoint = endpoint_of(request.resolver_match)
        runs_as = endpoint.runs_as(method) if endpoint else plain_method(method)
        naming = endpoint.naming(method) if endpoint else Naming()
        views = endpoint.url_names_for(method) if endpoint else ()
        methods = {method, runs_as}
        paths = self.paths(request)

        self.route = f"{runs_as} {endpoint.path if endpoint else '(no such page)'}"
        self.is_console = bool(endpoint and endpoint.is_console)
        # An operator who is signed in must not get to guess other people's passwords at will.
        is_signing_in = method == "POST" and getattr(request.resolver_match, "url_name", None) == "login"
        self.is_open_to_operators = self.is_console and not is_signing_in

        # The policies that the view or an entry point names.
        self.given = given
        fixed_scopes = () if naming.dynamic else naming.scopes
        self.names = frozenset((*naming.required, *fixed_scopes, *given))
        # What a view that picks its scope at run time would pick, for a request that never gets that far.
        self.likely_names = naming.scopes if naming.dynamic else ()

        # The policies that have a route for it: by name, the first such route and which of the paths it matched.
        self.matched: dict[str, tuple[Route, int]] = {}
        routes = []
        for index, path in enumerate(paths):
            for route, name in matcher.routes.find(methods, [path], views):
                self.matched.setdefault(name, (route, index))
                routes.append((route, name))

        # Three things take a policy away again. They are kept apart so that Explain can say which did.
        self.excluded = {name: route for route, name in matcher.exclusions.find(methods, paths, views)}
        covering = {*self.matched, *self.names} - self.excluded.keys()
        by_route_alone = covering - self.names
        self.ignoring_asset = _ignoring_asset(matcher, request, by_route_alone, routes)
        self.spared = _spared(matcher, endpoint, method, by_route_alone, routes)
        covering -= self.spared

        # A policy that should apply and cannot never means "unlimited". The admin stays open, to fix it.
        needed = {*naming.required, *required} if matcher.loaded else set(self.names)
        if not self.is_console:
            needed |= covering & matcher.unreadable.keys()
        self.missing = min(needed - matcher.policies.keys(), default=None)

        live = [policy for policy in matcher.named(covering) if policy.spec.mode != OFF]
        # Policies with the same key parts stand together, which saves calls on a cluster.
        self.policies = tuple(sorted(live, key=attrgetter("needs_identity", "parts", "pk")))
        self.address_policies = tuple(policy for policy in self.policies if not policy.needs_identity)
        likely = matcher.named(self.likely_names)
        self.counts_credentials = any(policy.spec.counts == BAD_CREDENTIALS for policy in live + likely)
        self.counts_refusals = any(policy.spec.counts == ATTEMPTS or policy.spec.statuses for policy in live)
        self.needs_identity = self.counts_credentials or self.policies != self.address_policies

        # Whether working out the charges may run the site's code, query the database or parse a body.
        needs_thread = self.is_console or matcher.needs_thread
        self.address_may_block = needs_thread or any(policy.may_block for policy in self.address_policies)
        self.may_block = needs_thread or any(policy.may_block for policy in self.policies)

        # Of the routes in RESPONDERS that match, the first in the setting wins.
        responders = dict(ranked for _route, ranked in matcher.responders.find(methods, paths, views))
        self.responder: Responder = responders[min(responders)]() if responders else Responder()

    def paths(self, request: HttpRequest) -> list[str]:
        """Each spelling of the request's path that a route may use."""
        endpoint: Endpoint | None = self.endpoint
        path = without_subfolder(request.path_info)
        paths = endpoint.paths(path, request.resolver_match) if endpoint and request.resolver_match else [path]
        return paths if path == request.path_info else [*paths, request.path_info]

    def argument(self, request: HttpRequest, name: str, policy: LivePolicy | None) -> str | None:
        """The view's argument of that name, or else the segment that the policy's route calls so."""
        value = request.resolver_match.kwargs.get(name) if request.resolver_match else None
        if value is not None:
            return plain_argument(value)
        if policy and policy.name in self.matched:
            route, index = self.matched[policy.name]
            position = route.position(name)
            if position is not None:
                paths = self.paths(request)  # This request may have fewer than the one that the match was made for.
                path = paths[min(index, len(paths) - 1)]
                return plain_argument(split_path(path)[position])
        return None


def _ignoring_asset(matcher: "Matcher", request: HttpRequest, names: set[str], routes: Found) -> set[str]:
    """A missing image is the page's fault, so a policy for the whole site's 404s counts it only by a narrower route."""
    if not (matcher.counting_404s and is_asset(request)):
        return set()
    narrower = {name for route, name in routes if route.path != "/**"}
    return (names & matcher.counting_404s) - narrower


def _spared(matcher: "Matcher", endpoint: Endpoint | None, method: str, names: set[str], routes: Found) -> set[str]:
    """A view that shows budgets spends none of them, and works when they are spent, unless a policy names that view."""
    operation = endpoint and endpoint.operations.get(method)  # Django Ninja's.
    is_usage_view = endpoint and endpoint.option("shows_usage")
    is_usage_operation = operation and hasattr(operation.view_func, "shows_usage")
    if not (is_usage_view or is_usage_operation):
        return set()
    exact = {name for route, name in routes if "*" not in route.path and "{" not in route.path}
    shown = [policy for policy in matcher.named(names - exact) if policy.is_in_usage and not policy.spec.counts_faults]
    # Ninja refuses a wrong token before the view could count the guess, so there the address's policies stay.
    return {policy.name for policy in shown if policy.needs_identity or not operation}


class Matcher:
    """The routes of one set of policies, and the matches that it has made."""

    def __init__(
        self,
        policies: Mapping[str, LivePolicy],
        conf: Conf,
        unreadable: Mapping[str, PolicySpec] | None = None,
        *,
        loaded: bool = True,
    ) -> None:
        """``unreadable`` are enforced policies whose limits cannot be read, with what could be."""
        self.policies = policies
        self.unreadable = unreadable or {}
        self.loaded = loaded
        # Only a request's own thread knows its tenant, so an event loop cannot name a caller.
        self.needs_thread = bool(django_tenants())
        specs = [*(policy.spec for policy in policies.values()), *self.unreadable.values()]
        self.routes = RouteTable((route, spec.name) for spec in specs for route in spec.routes)
        self.counting_404s = {spec.name for spec in specs if spec.counts == FAILURES and 404 in spec.statuses}
        self.exclusions = RouteTable((route, spec.name) for spec in specs for route in spec.exclude)
        self.responders = RouteTable((route, (rank, cls)) for rank, (route, cls) in enumerate(conf.responders.items()))
        literals = (*self.routes.literals, *self.exclusions.literals, *self.responders.literals)
        self._literals = {literal: literal for literal in ("", *subfolder_prefix().split("/"), *literals)}
        self._matches: BoundedDict[Hashable, RouteMatch] = BoundedDict()

    def named(self, names: Iterable[str]) -> list[LivePolicy]:
        """Those that exist."""
        return [self.policies[name] for name in names if name in self.policies]

    def match(self, request: HttpRequest, given: Names = (), required: Names = ()) -> RouteMatch:
        path = request.path_info
        resolved = request.resolver_match
        if resolved and not resolved.kwargs and not resolved.args:
            key: Hashable = (request.method, path, id(resolved.func), given, required)
        else:
            view = resolved and (resolved.route, id(resolved.func))
            is_ignored_asset = bool(self.counting_404s) and is_asset(request)
            key = (request.method, self._shape(request), is_ignored_asset, view, given, required)
        match = self._matches.get(key)
        if match is None:
            match = RouteMatch(self, request, given, required)
            if len(path) + len(request.method or "") <= _LONGEST_PATH:
                self._matches[key] = match
        return match

    def _shape(self, request: HttpRequest) -> Hashable:
        """The same for paths that differ only in segments which no route spells out."""
        resolved = request.resolver_match
        endpoint = endpoint_of(resolved)
        segments = request.path_info.split("/")
        if resolved and endpoint and not endpoint.has_plain_segments:
            segments = "//".join(endpoint.paths(request.path_info, resolved)).split("/")
        elif resolved:
            # A route also matches an argument as the view gets it, such as 7 for "007".
            for value in (*resolved.args, *resolved.kwargs.values()):
                if isinstance(value, str | int | UUID):
                    segments += plain_argument(value).split("/")
        return tuple(map(self._literals.get, segments))  # Any other segment becomes None.


NO_MATCH = Matcher({}, Conf()).match(HttpRequest())  # For a request that has not been checked yet.
