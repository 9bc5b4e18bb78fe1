"""Every endpoint of the site with the policies that cover it."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple
from uuid import UUID

from django.conf import settings
from django.urls import resolve
from django.utils import translation

from ratelimits.conf import has_middleware
from ratelimits.core.policies import OFF
from ratelimits.core.routes import METHODS, REST, Route
from ratelimits.rules.matching import Matcher, RouteMatch
from ratelimits.rules.policies import LivePolicy
from ratelimits.utils.urlconf import Endpoint, all_endpoints, endpoint_of, named_policies

_ANY_METHOD = ("GET", "POST", "PUT", "PATCH", "DELETE")
_SAMPLES = ("1", "a", str(UUID(int=0)))


class Covered(NamedTuple):
    """Those methods of one endpoint that have the same policies."""

    endpoint: Endpoint
    path: str  # The endpoint's, or the part of it that a route singles out.
    methods: tuple[str, ...]  # Empty for every method.
    match: RouteMatch
    policies: tuple[LivePolicy, ...]

    def __str__(self) -> str:
        return f"{','.join(self.methods)} {self.path}".lstrip()

    @property
    def in_admin(self) -> bool:
        return any(getattr(part, "app_name", None) == "admin" for part in self.endpoint.chain)

    @property
    def is_limited(self) -> bool:
        return any(policy.enforced for policy in self.policies)


@dataclass
class Coverage:
    rows: list[Covered]
    stray_routes: list[tuple[LivePolicy, Route]]  # They match no URL.
    missing: dict[str, list[str]]  # Policies that do not exist, with the paths of the views that name them.


def limits_itself(endpoint: Endpoint, *methods: str) -> bool:
    """Whether the throttle or the decorator guards the view: for one of these methods, or else for any."""
    namings = map(endpoint.naming, methods or endpoint.methods or ("GET",))
    return any(naming.required or naming.throttled for naming in namings)


@lru_cache(maxsize=1)
def coverage(matcher: Matcher) -> Coverage:
    """A matcher lasts as long as the policies and the URLs do."""
    found, strays = places(matcher)
    middleware = has_middleware()
    rows: dict[tuple[str, tuple[str, ...]], Covered] = {}
    for endpoint, path in found:
        by_policies = defaultdict(list)
        for method, match in matches(matcher, endpoint, path):
            by_policies[match.policies if middleware or limits_itself(endpoint, method) else ()].append((method, match))
        for policies, alike in by_policies.items():
            methods = tuple(method for method, _ in alike)
            row = Covered(endpoint, path, () if methods == _ANY_METHOD else methods, alike[0][1], policies)
            rows.setdefault((path, row.methods), row)  # Format suffixes repeat a path.
    named = named_policies().items()
    missing = {name: [each.path for each in endpoints] for name, endpoints in named if name not in matcher.policies}
    return Coverage(sorted(rows.values(), key=lambda row: (row.in_admin, row.path, row.methods)), strays, missing)


def places(matcher: Matcher) -> tuple[list[tuple[Endpoint, str]], list[tuple[LivePolicy, Route]]]:
    """Each endpoint with its path, then the parts of them that routes single out; and the routes that match none."""
    found: list[tuple[Endpoint, str]] = []
    reached: set[Route] = set()

    def add(endpoint: Endpoint, path: str) -> None:
        found.append((endpoint, path))
        answered = [method for method in METHODS if endpoint.runs_as(method) in (*endpoint.methods, "OPTIONS")]
        for table in (matcher.routes, matcher.exclusions):
            found_routes = table.find(answered if endpoint.methods else METHODS, [path], endpoint.url_names)
            reached.update(route for route, _ in found_routes)

    live = [policy for policy in matcher.policies.values() if policy.spec.mode != OFF]
    routes = [(policy, route) for policy in live for route in (*policy.spec.routes, *policy.spec.exclude)]
    with translation.override(settings.LANGUAGE_CODE):
        for endpoint in all_endpoints():
            add(endpoint, endpoint.path)
        listed = {path for _, path in found}
        for _, route in routes:
            if route not in reached and (part := _singled_out(route)) and part[1] not in listed:
                listed.add(part[1])
                add(*part)
    return found, [(policy, route) for policy, route in routes if route not in reached]


def matches(matcher: Matcher, endpoint: Endpoint, path: str) -> Iterator[tuple[str, RouteMatch]]:
    """For each method of the view. One that picks its scope at run time is taken to pick its usual one."""
    for method in endpoint.methods or _ANY_METHOD:
        request = endpoint.pretend_request(method, path)
        match = RouteMatch(matcher, request, ())
        yield method, RouteMatch(matcher, request, match.likely_names) if match.likely_names else match


def _singled_out(route: Route) -> tuple[Endpoint, str] | None:
    """The endpoint of a route that spells out one of its arguments, as ``/plugins/mail/**`` may."""
    path = route.path.removesuffix("/")
    for sample in _SAMPLES if path else ():
        filled = re.sub(r"\{[\w-]+\}|\*\*", sample, path)
        for attempt in (filled, f"{filled}/"):
            with suppress(Exception):  # No such URL, or the site's own converter balks at a made-up value.
                if endpoint := endpoint_of(resolve(attempt)):
                    return endpoint, path
    wanted = [segment for segment in route.segments if segment != REST]
    for endpoint in all_endpoints() if path.endswith(REST) else ():
        segments = endpoint.path.split("/")[1:]
        pairs = list(zip(wanted, segments, strict=False))
        if len(pairs) == len(wanted) and all(ours == theirs or "{" in ours + theirs for ours, theirs in pairs):
            return endpoint, "/" + "/".join(wanted + segments[len(wanted) :])
    return None
