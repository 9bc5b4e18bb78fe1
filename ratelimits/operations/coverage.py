"""Every endpoint of the site with the policies that cover it."""

import re
from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple
from uuid import UUID

from django.conf import settings
from django.http import HttpRequest
from django.urls import Resolver404, ResolverMatch, resolve
from django.utils import translation

from ratelimits.conf import has_middleware
from ratelimits.core.policies import OFF
from ratelimits.core.routes import METHODS, REST, Route
from ratelimits.endpoints import Endpoint, all_endpoints, endpoint_of, named_policies
from ratelimits.operations.explain import has_door
from ratelimits.operations.identity import pretend_request
from ratelimits.snapshot.plans import Plan, Planner
from ratelimits.snapshot.policies import LivePolicy

_ANY_METHOD = ("GET", "POST", "PUT", "PATCH", "DELETE")
_SAMPLES = ("1", "a", str(UUID(int=0)))


class Covered(NamedTuple):
    """Those methods of one endpoint that have the same policies."""

    endpoint: Endpoint
    path: str  # The endpoint's, or the part of it that a route singles out.
    methods: tuple[str, ...]  # Empty for every method.
    plan: Plan
    policies: tuple[LivePolicy, ...]

    def __str__(self) -> str:
        return f"{','.join(self.methods)} {self.path}".lstrip()

    @property
    def in_admin(self) -> bool:
        return any(getattr(link, "app_name", None) == "admin" for link in self.endpoint.chain)

    @property
    def is_limited(self) -> bool:
        return any(policy.enforced for policy in self.policies)


@dataclass
class Coverage:
    rows: list[Covered]
    stray_routes: list[tuple[LivePolicy, Route]]  # They match no URL.
    missing: dict[str, list[str]]  # Policies that do not exist, with the paths of the views that name them.


@lru_cache(maxsize=1)
def coverage(planner: Planner) -> Coverage:
    """A planner lasts as long as the policies and the URLs do."""
    rows: list[Covered] = []
    reached: set[Route] = set()
    middleware = has_middleware()

    def add(endpoint: Endpoint, path: str) -> None:
        by_policies = defaultdict(list)
        methods = endpoint.methods or _ANY_METHOD
        for method in methods:
            plan = Plan(planner, _request(method, path, endpoint), ())
            by_policies[plan.policies if has_door(plan, method, middleware) else ()].append((method, plan))
        for policies, found in by_policies.items():
            own = tuple(method for method, _ in found)
            rows.append(Covered(endpoint, path, () if own == _ANY_METHOD else own, found[0][1], policies))
        answered = [method for method in METHODS if endpoint.runs_as(method) in (*endpoint.methods, "OPTIONS")]
        for table in (planner.routes, planner.exclusions):
            matches = table.find(answered if endpoint.methods else METHODS, [path], endpoint.url_names)
            reached.update(route for route, _ in matches)

    with translation.override(settings.LANGUAGE_CODE):
        for endpoint in all_endpoints():
            add(endpoint, endpoint.path)
        live = [policy for policy in planner.policies.values() if policy.spec.mode != OFF]
        routes = [(policy, route) for policy in live for route in (*policy.spec.routes, *policy.spec.exclude)]
        listed = {row.path for row in rows}
        for _, route in routes:
            if route not in reached and (found := _singled_out(route)) and found[1] not in listed:
                listed.add(found[1])
                add(*found)
    named = named_policies().items()
    missing = {name: [each.path for each in endpoints] for name, endpoints in named if name not in planner.policies}
    rows = list({(row.path, row.methods): row for row in reversed(rows)}.values())  # Format suffixes repeat a path.
    rows.sort(key=lambda row: (row.in_admin, row.path, row.methods))
    return Coverage(rows, [(policy, route) for policy, route in routes if route not in reached], missing)


def _request(method: str, path: str, endpoint: Endpoint) -> HttpRequest:
    request = pretend_request(method, "/")
    request.path_info = path
    request.resolver_match = ResolverMatch(endpoint.view, (), {}, tried=[list(endpoint.chain)])
    return request


def _singled_out(route: Route) -> tuple[Endpoint, str] | None:
    """The endpoint of a route that spells out one of its arguments, as ``/plugins/mail/**`` may."""
    path = route.path.removesuffix("/")
    for sample in _SAMPLES if path else ():
        filled = re.sub(r"\{[\w-]+\}|\*\*", sample, path)
        for attempt in (filled, f"{filled}/"):
            try:
                if endpoint := endpoint_of(resolve(attempt)):
                    return endpoint, path
            except Resolver404:
                continue
    wanted = [segment for segment in route.segments if segment != REST]
    for endpoint in all_endpoints() if path.endswith(REST) else ():
        segments = endpoint.path.split("/")[1:]
        pairs = list(zip(wanted, segments, strict=False))
        if len(pairs) == len(wanted) and all(ours == theirs or "{" in ours + theirs for ours, theirs in pairs):
            return endpoint, "/" + "/".join(wanted + segments[len(wanted) :])
    return None
