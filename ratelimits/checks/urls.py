"""Checks that the policies and the site's views fit each other."""

from collections.abc import Iterable, Mapping
from inspect import isclass

from django.core import checks
from rest_framework.settings import api_settings
from rest_framework.throttling import AnonRateThrottle, UserRateThrottle

from ratelimits.checks.wiring import ADD_MIDDLEWARE, Findings
from ratelimits.conf import has_middleware
from ratelimits.core.errors import quote
from ratelimits.core.policies import OFF, PolicySpec
from ratelimits.operations.coverage import limits_itself
from ratelimits.operations.policy_effects import missing_url_parts, reach_of, stray_routes
from ratelimits.utils.urlconf import Endpoint, decorated, named_policies


def check_against_urls(specs: Mapping[str, PolicySpec]) -> Findings:
    for name, endpoints in named_policies().items():
        if name not in specs:
            yield from _missing(name, endpoints)
    live = {name: spec for name, spec in specs.items() if spec.mode != OFF}
    reach = reach_of(live.values())
    for effect in stray_routes(reach):
        yield checks.Warning(effect, hint="Correct or remove the route.", id="ratelimits.W014")
    for effect in missing_url_parts(live.values(), reach):
        yield checks.Warning(effect, id="ratelimits.W008")
    for name, spec in live.items() if not has_middleware() else ():
        covered = [row.endpoint for row in reach.by_policy[name]]
        if (spec.routes or covered) and not any(map(limits_itself, covered)):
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
