"""A first policy file for this site, worked out from its URLs and settings. It reads no database."""

import sys

from rest_framework.settings import api_settings

from ratelimits.conf import has_middleware, is_listed, read_settings
from ratelimits.operations.scaffold.axes import carry_axes
from ratelimits.operations.scaffold.draft import Draft, comment
from ratelimits.operations.scaffold.routes import SiteMap, misrouted
from ratelimits.operations.scaffold.sign_in import resets_or_signs_up, signs_in, takes_tokens
from ratelimits.operations.scaffold.throttles import carry_throttles
from ratelimits.utils.urlconf import named_policies

_HEAD = (
    "Starter policies for this site. Read them, then run `manage.py ratelimits import FILE`, which replaces "
    'policies of the same names. To watch a policy before it refuses anyone, give it mode = "shadow".'
)


def starter_file() -> str:
    site = SiteMap()
    draft = Draft()
    _check_wiring(draft)
    carried = carry_throttles(site, draft)
    draft.taken.update(name.lower() for name in named_policies())
    draft.add(
        draft.claim("site-wide"),
        'A ceiling that no person reaches. Leave out health probes with exclude = ["/health"].'
        + (" It stands aside where one of the rates above applies." if carried else ""),
        description="All requests.",
        routes=["/**"],
        replaced_by=carried,
        limits=["1200/min"],
    )
    _guard_credentials(site, draft)
    carry_axes(draft)
    if "django_ratelimit.decorators" in sys.modules:
        draft.left.append("django-ratelimit's decorators, whose rates are in the code. They keep working.")
    return "\n".join([comment(_HEAD), _proxy_advice(), str(draft)])


def _check_wiring(draft: Draft) -> None:
    if not has_middleware():
        draft.steps.append(
            "Add ratelimits.middleware.RateLimitMiddleware to MIDDLEWARE, and run init again. Without it these "
            "policies reach only views with PolicyThrottle or @ratelimit, and nothing can count bad credentials."
        )
    if not is_listed("AUTHENTICATION_BACKENDS", "ratelimits.lockout.LockoutBackend"):
        draft.steps.append("To lock accounts, list ratelimits.lockout.LockoutBackend first in AUTHENTICATION_BACKENDS.")


def _guard_credentials(site: SiteMap, draft: Draft) -> None:
    sign_in = list(filter(signs_in, site.endpoints))
    if forms := sign_in + list(filter(resets_or_signs_up, site.endpoints)):
        name = draft.claim("sign-in")
        routes, exclude, wrong = site.cover(forms)
        if wrong:
            draft.left.append(misrouted(name, wrong))
        draft.add(
            name,
            "The sign-in, second-factor, token, sign-up and password-reset views that were found. Add any others.",
            description="Signing in, signing up and resetting a password.",
            routes=[f"POST {route}" for route in routes],
            exclude=exclude,
            per=["ip"],
            limits=["20/min", "300/hour"],
        )
    else:
        draft.steps.append("No sign-in or password-reset view was found. If there is one, give it a tight policy.")
    apis = [*site.api, *site.ninja]
    routes, exclude, _ = site.cover([*sign_in, *filter(takes_tokens, apis)], within=apis)
    if routes and has_middleware():
        draft.add(
            draft.claim("bad-credentials"),
            "Stops guessing. Once an address has spent this, its requests here are refused unchecked.",
            description="Wrong passwords and tokens.",
            routes=routes,
            exclude=exclude,
            per=["ip"],
            counts="bad_credentials",
            show_in_headers=False,
            limits=["30/min", "300/hour"],
        )


def _proxy_advice() -> str:
    count = read_settings()[0].trusted_proxy_count
    if count is None:
        text = (
            "Proxies: behind one that we were not told of, all callers have its address and share one budget. "
            "If nginx, a load balancer or a CDN is in front of the site, put their number in place of the 0:"
        )
    elif api_settings.NUM_PROXIES is None:
        text = "Proxies: this setting is in effect:"
    elif count == api_settings.NUM_PROXIES:
        text = "Proxies: this setting is in effect, as NUM_PROXIES says:"
    else:
        text = f"Proxies: this setting is in effect, though NUM_PROXIES is {api_settings.NUM_PROXIES}:"
    return (
        comment(text)
        + f'#     RATELIMITS = {{"TRUSTED_PROXY_COUNT": {count or 0}}}\n'
        + comment("A proxy with a public address must be in RATELIMITS['TRUSTED_PROXIES'] too.")
    )
