"""Checks of the settings. None reads the database."""

from collections.abc import Iterator
from inspect import isclass
from typing import Any

from django.conf import settings
from django.contrib.auth.middleware import AuthenticationMiddleware
from django.core import checks
from django.core.cache.backends.dummy import DummyCache
from django.core.cache.backends.filebased import FileBasedCache
from django.core.cache.backends.locmem import LocMemCache
from django.middleware.cache import FetchFromCacheMiddleware
from django.utils.module_loading import import_string
from django_redis.client import ShardClient

from ratelimits.conf import Conf, has_middleware, read_settings
from ratelimits.middleware import RateLimitMiddleware
from ratelimits.operations.coverage import limits_itself
from ratelimits.responses import Responder
from ratelimits.utils import hooks
from ratelimits.utils.urlconf import all_endpoints

ADD_MIDDLEWARE = "Add 'ratelimits.middleware.RateLimitMiddleware' to MIDDLEWARE, after AuthenticationMiddleware."
Findings = Iterator[checks.CheckMessage]


def _is_a(path: object, base: type | tuple[type, ...]) -> bool:
    try:
        found = import_string(str(path))
    except ImportError:
        return False  # Whatever reads the setting reports this.
    return isclass(found) and issubclass(found, base)


@checks.register("ratelimits")
def check_settings(**kwargs: Any) -> list[checks.CheckMessage]:
    conf, problems = read_settings()
    findings: list[checks.CheckMessage] = [checks.Error(problem, id="ratelimits.E001") for problem in problems]
    findings += [*_check_responders(conf), *_check_order(), *_check_admin()]
    if conf.enabled and not problems:
        findings += _check_proxy_count(conf)
    if conf.enabled and hooks.is_deployed():
        findings += _check_cache(conf)
        if not has_middleware() and not any(map(limits_itself, all_endpoints())):
            findings.append(
                checks.Warning(
                    "Nothing enforces policies on requests: the site has no RateLimitMiddleware, and no view has "
                    "PolicyThrottle or @ratelimit.",
                    hint=f"{ADD_MIDDLEWARE} If the site uses only charge() and hold(), silence this check.",
                    id="ratelimits.W001",
                )
            )
    return findings


def _check_proxy_count(conf: Conf) -> Findings:
    names = ("SECURE_PROXY_SSL_HEADER", "USE_X_FORWARDED_HOST", "USE_X_FORWARDED_PORT")
    if conf.trusted_proxy_count is None and (declared := next((name for name in names if getattr(settings, name)), "")):
        yield checks.Error(
            f"{declared} says that the site is behind a proxy, but no proxy count is set, so all callers would share "
            "the proxy's address.",
            hint='Add RATELIMITS = {"TRUSTED_PROXY_COUNT": 1}, with the number of proxies that add to X-Forwarded-For. '
            "Write 0 if REMOTE_ADDR is already the caller's address.",
            id="ratelimits.E010",
        )


def _check_responders(conf: Conf) -> Findings:
    for route, responder in conf.responders.items():
        if not (isclass(responder) and issubclass(responder, Responder)):
            problem = "is not a subclass of ratelimits.responses.Responder"
        elif responder.reset_format not in ("unix", "iso", "seconds"):
            problem = f"has reset_format = {responder.reset_format!r}. Use 'unix', 'iso' or 'seconds'"
        else:
            continue
        yield checks.Error(f"RATELIMITS['RESPONDERS'][{str(route)!r}] {problem}.", id="ratelimits.E002")


def _check_admin() -> Findings:
    """It reads the URLs, since pages that are registered after ``site.urls`` was read have none."""
    named = [(name, endpoint) for endpoint in all_endpoints() for name in endpoint.url_names]
    indexes = [endpoint.path for name, endpoint in named if name == "admin:index"]
    if indexes and "admin:ratelimits_policy_changelist" not in dict(named):
        yield checks.Warning(
            f"The admin at {', '.join(indexes)} has no pages for rate limits.",
            hint="Import ratelimits.admin and call ratelimits.admin.register(site) with your AdminSite, before urls.py "
            "reads site.urls. If you manage limits only with commands, silence this check.",
            id="ratelimits.W040",
        )


def _check_order() -> Findings:
    ours = False
    for path in settings.MIDDLEWARE or ():
        ours = ours or _is_a(path, RateLimitMiddleware)
        if not ours and _is_a(path, FetchFromCacheMiddleware) and has_middleware():
            yield checks.Error(
                f"RateLimitMiddleware comes after {path!r} in MIDDLEWARE, so cached pages are not counted.",
                hint="Move it before that, and keep it after AuthenticationMiddleware.",
                id="ratelimits.E009",
            )
        if ours and _is_a(path, AuthenticationMiddleware):
            yield checks.Error(
                "RateLimitMiddleware comes before AuthenticationMiddleware in MIDDLEWARE.",
                hint=f"Move it after {path!r}.",
                id="ratelimits.E004",
            )


def _check_cache(conf: Conf) -> Findings:
    alias = conf.cache or "default"
    params: Any = settings.CACHES.get(alias, {})
    backend, ours = params.get("BACKEND"), f"RATELIMITS['CACHE'] names {alias!r}"
    instead = "Name a Redis or memcached cache, or leave CACHE out to count in the database."
    if conf.cluster:
        return
    if _is_a(params.get("OPTIONS", {}).get("CLIENT_CLASS"), ShardClient):
        yield checks.Error(
            f"The cache {alias!r} uses django-redis's ShardClient, which cannot charge several budgets atomically.",
            hint="Name a cache on one Redis in RATELIMITS['CACHE'], or set RATELIMITS['CLUSTER'].",
            id="ratelimits.E006",
        )
    elif conf.cache and _is_a(backend, (FileBasedCache, DummyCache)):
        yield checks.Error(f"{ours}, a {backend}, whose add() is not atomic.", hint=instead, id="ratelimits.E005")
    elif conf.cache and _is_a(backend, LocMemCache):
        yield checks.Warning(f"{ours}, a LocMemCache, so each process counts alone.", instead, id="ratelimits.W002")
