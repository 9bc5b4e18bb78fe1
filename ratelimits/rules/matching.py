"""Which policies cover a request, worked out once for each kind of request."""

from collections.abc import Hashable, Mapping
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

_LONGEST_PATH = 300

Names = tuple[str, ...]


class RouteMatch:
    """The policies that cover a request, before anyone asks who is calling."""

    def __init__(self, matcher: "Matcher", request: HttpRequest, given: Names = (), required: Names = ()) -> None:
        """``given`` are the policies that entry points have named at run time. Those in ``required`` must exist."""
        method = request.method or "GET"
        endpoint = self.endpoint = endpoint_of(request.resolver_match)
        runs_as = endpoint.runs_as(method) if endpoint else plain_method(method)
        naming = endpoint.naming(method) if endpoint else Naming()
        methods, paths = {method, runs_as}, self.paths(request)
        views = endpoint.url_names_for(method) if endpoint else ()

        self.route = f"{runs_as} {endpoint.path if endpoint else '(no such page)'}"
        self.is_console = bool(endpoint and endpoint.is_console)
        # An operator who is signed in must not get to guess other people's passwords at will.
        is_signing_in = method == "POST" and getattr(request.resolver_match, "url_name", None) == "login"
        self.is_open_to_operators = self.is_console and not is_signing_in
        self.given = given
        self.names = frozenset((*naming.required, *(() if naming.dynamic else naming.scopes), *given))
        # What a view that picks its scope at run time would pick, for a request that never gets that far.
        self.likely_names = naming.scopes if naming.dynamic else ()
        # By policy, the route that matched and which of the paths it matched.
        self.matched: dict[str, tuple[Route, int]] = {}
        for index, path in enumerate(paths):
            for route, name in matcher.routes.find(methods, [path], views):
                self.matched.setdefault(name, (route, index))
        self.excluded = {name: route for route, name in matcher.exclusions.find(methods, paths, views)}
        covering = {*self.matched, *self.names} - set(self.excluded)
        # A missing image is the page's fault. A policy for the whole site's 404s covers it only by a narrower route.
        self.ignoring_asset: set[str] = set()
        if matcher.counting_404s and is_asset(request):
            narrower = {name for route, name in matcher.routes.find(methods, paths, views) if route.path != "/**"}
            self.ignoring_asset = (covering & matcher.counting_404s) - narrower - self.names
            covering -= self.ignoring_asset
        # Looking at a budget spends none of it, and works when it is spent, unless its policy names that very view.
        self.spared: set[str] = set()
        operation = endpoint.operations.get(method) if endpoint else None
        if endpoint and (endpoint.option("shows_usage") or (operation and hasattr(operation.view_func, "shows_usage"))):
            routes = matcher.routes.find(methods, paths, views)
            named = self.names | {name for route, name in routes if "*" not in route.path and "{" not in route.path}
            self.spared = {name for name in covering - named if _is_spent_by_looking(matcher.policies.get(name))}
            if operation:  # Ninja refuses a wrong token before the view could count the guess.
                self.spared = {name for name in self.spared if matcher.policies[name].needs_identity}
            covering -= self.spared

        # A policy that should apply and cannot never means "unlimited". The admin stays open, to fix it.
        needed = {*naming.required, *required} if matcher.loaded else {*self.names}
        needed |= set() if self.is_console else covering & matcher.unreadable.keys()
        self.missing = min(needed - matcher.policies.keys(), default=None)

        live = [each for name in covering if (each := matcher.policies.get(name)) and each.spec.mode != OFF]
        # Policies with the same key parts stand together, which saves calls on a cluster.
        self.policies = tuple(sorted(live, key=lambda policy: (policy.needs_identity, policy.parts, policy.pk)))
        self.address_policies = tuple(policy for policy in self.policies if not policy.needs_identity)
        likely = [matcher.policies[name] for name in self.likely_names if name in matcher.policies]
        self.counts_credentials = any(policy.spec.counts == BAD_CREDENTIALS for policy in (*live, *likely))
        self.counts_refusals = any(policy.spec.counts == ATTEMPTS or policy.spec.statuses for policy in live)
        self.needs_identity = self.counts_credentials or self.policies != self.address_policies

        # Whether working out the charges may run the site's code, query the database or parse a body.
        needs_thread = self.is_console or matcher.needs_thread
        self.address_may_block = needs_thread or any(policy.may_block for policy in self.address_policies)
        self.may_block = needs_thread or any(policy.may_block for policy in self.policies)

        first = min(matcher.responders.find(methods, paths, views), key=lambda found: found[1][0], default=None)
        self.responder: Responder = first[1][1]() if first else Responder()

    def paths(self, request: HttpRequest) -> list[str]:
        endpoint: Endpoint | None = self.endpoint
        match, path = request.resolver_match, without_subfolder(request.path_info)
        paths = endpoint.paths(path, match) if endpoint and match else [path]
        return paths if path == request.path_info else [*paths, request.path_info]

    def argument(self, request: HttpRequest, name: str, policy: LivePolicy | None) -> str | None:
        """The view's argument of that name, or else the segment that the policy's route calls so."""
        if request.resolver_match and (value := request.resolver_match.kwargs.get(name)) is not None:
            return plain_argument(value)
        if policy and policy.name in self.matched:
            route, index = self.matched[policy.name]
            if (position := route.position(name)) is not None:
                paths = self.paths(request)
                return plain_argument(split_path(paths[min(index, len(paths) - 1)])[position])
        return None


def _is_spent_by_looking(policy: LivePolicy | None) -> bool:
    return bool(policy and policy.is_in_usage and not policy.spec.counts_faults)


class Matcher:
    def __init__(
        self,
        policies: Mapping[str, LivePolicy],
        conf: Conf,
        unreadable: Mapping[str, PolicySpec] | None = None,
        *,
        loaded: bool = True,
    ) -> None:
        """``unreadable`` are enforced policies whose limits cannot be read, with what could be."""
        self.policies, self.unreadable, self.loaded = policies, unreadable or {}, loaded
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

    def match(self, request: HttpRequest, given: Names = (), required: Names = ()) -> RouteMatch:
        path, resolved = request.path_info, request.resolver_match
        if resolved and not resolved.kwargs and not resolved.args:
            key: Hashable = (request.method, path, id(resolved.func), given, required)
        else:
            view = resolved and (resolved.route, id(resolved.func))
            is_ignored_asset = bool(self.counting_404s) and is_asset(request)
            key = (request.method, self._shape(request), is_ignored_asset, view, given, required)
        if (match := self._matches.get(key)) is None:
            match = RouteMatch(self, request, given, required)
            if len(path) + len(request.method or "") <= _LONGEST_PATH:
                self._matches[key] = match
        return match

    def _shape(self, request: HttpRequest) -> Hashable:
        """The same for paths that differ only in segments which no route spells out."""
        path, resolved = request.path_info, request.resolver_match
        segments = path.split("/")
        if resolved and (endpoint := endpoint_of(resolved)) and not endpoint.has_plain_segments:
            segments = "//".join(endpoint.paths(path, resolved)).split("/")
        elif resolved:
            for value in (*resolved.args, *resolved.kwargs.values()):
                if isinstance(value, str | int | UUID):
                    segments += plain_argument(value).split("/")
        return tuple(map(self._literals.get, segments))


NO_MATCH = Matcher({}, Conf()).match(HttpRequest())  # For a request that has not been checked yet.
