"""Checks that the policies and the site's views fit each other."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from inspect import isclass

from django.core import checks
from rest_framework.settings import api_settings
from rest_framework.throttling import AnonRateThrottle, UserRateThrottle

from ratelimits.checks.wiring import ADD_MIDDLEWARE, Findings
from ratelimits.conf import Conf, has_middleware
from ratelimits.core.errors import quote
from ratelimits.core.policies import OFF, PolicySpec
from ratelimits.operations.coverage import limits_itself, matches, places
from ratelimits.operations.policy_effects import Reach, stray_routes
from ratelimits.rules.matching import Matcher
from ratelimits.rules.policies import LivePolicy
from ratelimits.utils.urlconf import Endpoint, decorated, named_policies


def check_against_urls(specs: Mapping[str, PolicySpec]) -> Findings:
    for name, endpoints in named_policies().items():
        if name not in specs:
            yield from _missing(name, endpoints)
    live = {name: spec for name, spec in specs.items() if spec.mode != OFF}
    covered = _covered(live)
    middleware = has_middleware()
    for effect in stray_routes(Reach.of(live.values())):
        yield checks.Warning(effect, hint="Correct or remove the route.", id="ratelimits.W014")
    for name, spec in live.items():
        yield from _check_url_parts(spec, covered[name])
        if not middleware and (spec.routes or covered[name]) and not any(map(limits_itself, covered[name])):
            yield checks.Warning(
                f"Policy {quote(name)} is not enforced: none of its views has PolicyThrottle or @ratelimit.",
                hint=ADD_MIDDLEWARE,
                id="ratelimits.W009",
            )


def _paths(endpoints: Iterable[Endpoint]) -> str:
    return ", ".join(dict.fromkeys(endpoint.path for endpoint in endpoints))


def _missing(name: str, endpoints: list[Endpoint]) -> Findings:
    create = "Create it in the admin, or with `manage.py ratelimits import`."
    if name in decorated:
        yield checks.Warning(
            f"@ratelimit names the policy {quote(name)}, which does not exist, so {_paths(endpoints) or 'its view'} "
            "answers 503.",
            hint="`manage.py migrate` creates it from its default." if decorated[name] else create,
            id="ratelimits.W004",
        )
    elif strays := [endpoint for endpoint in endpoints if _needs_policy(endpoint, name)]:
        yield checks.Warning(
            f"The throttle_scope {quote(name)} is not a policy, so it does not limit {_paths(strays)}.",
            hint=f"{create} If it belongs to another throttle class, silence this check.",
            id="ratelimits.W005",
        )


def _needs_policy(endpoint: Endpoint, scope: str) -> bool:
    """False where the site wants no limit for the scope, or another throttle class may supply it."""
    rates = api_settings.DEFAULT_THROTTLE_RATES
    # dj-rest-auth gives all its views a scope, for the sites that choose to set a rate.
    if rates.get(scope) is None and (scope in rates or scope.startswith("dj_rest_auth")):
        return False
    classes = endpoint.option("throttle_classes")
    return not any(
        scope in getattr(each, "THROTTLE_RATES", rates)
        for each in (classes if isinstance(classes, list | tuple | set) else ())
        if isclass(each)
        and not issubclass(each, AnonRateThrottle | UserRateThrottle)
        and not hasattr(each, "enforces_policies")
    )


def _covered(specs: Mapping[str, PolicySpec]) -> dict[str, list[Endpoint]]:
    """By policy, its endpoints. The matcher is our own: a check must not load the rules, or trust the settings."""
    matcher = Matcher({name: LivePolicy(0, "", spec) for name, spec in specs.items()}, Conf())
    covered = defaultdict(list)
    for endpoint, path in places(matcher)[0]:
        for policy in {policy for _, plan in matches(matcher, endpoint, path) for policy in plan.policies}:
            covered[policy.name].append(endpoint)
    return covered


def _check_url_parts(spec: PolicySpec, endpoints: list[Endpoint]) -> Findings:
    if not (spec.routes or endpoints):  # Only code uses it, and gives the values itself.
        return
    for name in (part.removeprefix("url:") for part in spec.per if part.startswith("url:")):
        in_route = any(route.position(name) is not None for route in spec.routes)
        if not in_route and not any(_takes(endpoint, name) for endpoint in endpoints):
            yield checks.Warning(
                f"Policy {quote(spec.name)} counts per url:{name}, which none of its routes or views supplies, "
                "so it counts by address instead.",
                hint=f"Write {{{name}}} in a route, or use the name of the view's argument.",
                id="ratelimits.W008",
            )


def _takes(endpoint: Endpoint, argument: str) -> bool:
    return any(
        argument in part.pattern.regex.groupindex
        or argument in getattr(part, "default_args", getattr(part, "default_kwargs", ()))
        for part in endpoint.chain
    )
