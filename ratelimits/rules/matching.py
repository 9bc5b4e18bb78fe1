"""Which policies cover a request, worked out once for each kind of request."""

from collections.abc import Hashable, Mapping
from uuid import UUID

from django.http import HttpRequest

from ratelimits.conf import Conf
from ratelimits.core.policies import BAD_CREDENTIALS, OFF
from ratelimits.core.routes import Route, RouteTable
from ratelimits.responses import Responder
from ratelimits.rules.policies import LivePolicy
from ratelimits.utils.urlconf import Endpoint, Naming, endpoint_of, plain_argument, plain_method

_MOST_PLANS = 10_000
_LONGEST_PATH = 300


class RouteMatch:
    """The policies that cover a request, before anyone asks who is calling."""

    def __init__(self, matcher: "Matcher", request: HttpRequest, names: tuple[str, ...]) -> None:
        method = request.method or "GET"
        endpoint = self.endpoint = endpoint_of(request.resolver_match)
        runs_as = endpoint.runs_as(method) if endpoint else plain_method(method)
        naming = endpoint.naming(method) if endpoint else Naming()
        methods, paths, views = {method, runs_as}, self.paths(request), endpoint.url_names if endpoint else ()

        self.route = f"{runs_as} {endpoint.path if endpoint else '(no such page)'}"
        self.names = frozenset((*naming.required, *(() if naming.dynamic else naming.scopes), *names))
        self.missing = matcher.missing(naming.required if matcher.loaded else tuple(self.names))
        # What a view that picks its scope at run time would pick, for a request that never gets that far.
        self.likely_names = naming.scopes if naming.dynamic else ()
        self.late_in_view, self.dynamic = naming.late_in_view, naming.dynamic
        self.needs_door = naming.dynamic or naming.picks_throttles
        self.is_console = bool(endpoint and endpoint.is_console)
        # By policy, the route that matched and which of the paths it matched.
        self.matched: dict[str, tuple[Route, int]] = {}
        for index, path in enumerate(paths):
            for route, name in matcher.routes.find(methods, [path], views):
                self.matched.setdefault(name, (route, index))
        self.excluded = {name: route for route, name in matcher.exclusions.find(methods, paths, views)}

        covering = (matcher.policies.get(name) for name in {*self.matched, *self.names} - set(self.excluded))
        live = [policy for policy in covering if policy and policy.spec.mode != OFF]
        # Policies with the same key parts stand together, which saves calls on a cluster.
        self.policies = tuple(sorted(live, key=lambda policy: (policy.late, policy.parts, policy.pk)))
        self.early = tuple(policy for policy in self.policies if not policy.late)
        likely = [matcher.policies[name] for name in self.likely_names if name in matcher.policies]
        self.counts_credentials = any(policy.spec.counts == BAD_CREDENTIALS for policy in (*live, *likely))
        first = min(matcher.responders.find(methods, paths, views), key=lambda found: found[1][0], default=None)
        self.responder: Responder = first[1][1]() if first else Responder()

    def paths(self, request: HttpRequest) -> list[str]:
        endpoint: Endpoint | None = self.endpoint
        match = request.resolver_match
        return endpoint.paths(request.path_info, match) if endpoint and match else [request.path_info]


class Matcher:
    def __init__(self, policies: Mapping[str, LivePolicy], conf: Conf, loaded: bool = True) -> None:
        self.policies, self.loaded = policies, loaded
        routes = [(route, name) for name, policy in policies.items() for route in policy.spec.routes]
        exclusions = [(route, name) for name, policy in policies.items() for route in policy.spec.exclude]
        responders = [(route, (rank, cls)) for rank, (route, cls) in enumerate(conf.responders.items())]
        self.routes, self.exclusions, self.responders = (
            RouteTable(routes),
            RouteTable(exclusions),
            RouteTable(responders),
        )
        literals = ("", *self.routes.literals, *self.exclusions.literals, *self.responders.literals)
        self._literals = {literal: literal for literal in literals}
        self._plans: dict[Hashable, RouteMatch] = {}

    def missing(self, names: tuple[str, ...]) -> str | None:
        for name in names:
            if name not in self.policies:
                return name
        return None

    def plan(self, request: HttpRequest, names: tuple[str, ...] = ()) -> RouteMatch:
        """``names`` are policies that a door names at run time."""
        path, match = request.path_info, request.resolver_match
        if match and not match.kwargs and not match.args:
            key: Hashable = (request.method, path, id(match.func), names)
        else:
            # Paths that differ only in segments which no route spells out have the same plan.
            segments = path.split("/")
            if match and (endpoint := endpoint_of(match)) and not endpoint.has_plain_segments:
                segments = "//".join(endpoint.paths(path, match)).split("/")
            elif match:
                for value in (*match.args, *match.kwargs.values()):
                    if isinstance(value, str | int | UUID):
                        segments += plain_argument(value).split("/")
            shape = tuple(map(self._literals.get, segments))
            key = (request.method, shape, match and (match.route, id(match.func)), names)
        if (plan := self._plans.get(key)) is None:
            plan = RouteMatch(self, request, names)
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            if len(path) + len(request.method or "") <= _LONGEST_PATH:
                self._plans[key] = plan
        return plan
