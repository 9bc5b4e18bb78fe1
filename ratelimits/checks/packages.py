"""Checks that other packages still have what we reach into. docs/architecture.md says why we need each name."""

import inspect
import logging
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from io import BytesIO
from operator import attrgetter
from typing import Any

from django.core import checks
from django.http import HttpRequest, HttpResponse

from ratelimits.core.errors import quote
from ratelimits.utils.urlconf import all_endpoints, decorated_functions

CHANGED = "ratelimits.W050"
_REPORT_IT = "Some limits may not work. Go back to the package's previous version, or upgrade django-ratelimits."

# By module, what we wrap or call. A module that the site has not imported is of no concern to it.
_NAMES = {
    "allauth.account.adapter": [
        "DefaultAccountAdapter.pre_authenticate",
        "DefaultAccountAdapter._delete_login_attempts_cached_email",
    ],
    "django.contrib.auth.forms": ["PasswordChangeForm.clean_old_password"],
    "django.contrib.auth.models": ["UserManager.with_perm"],
    "django.contrib.auth.password_validation": ["password_changed"],
    "django.core.cache.backends.redis": ["RedisCache._cache"],
    "django.test.utils": ["_TestState"],
    "drf_spectacular.openapi": ["AutoSchema.get_operation"],
    "ninja.main": ["NinjaAPI.on_exception"],
    "ninja.openapi.schema": ["OpenAPISchema.operation_details"],
    "ninja.operation": ["Operation.run", "Operation._run_checks", "AsyncOperation._run_checks", "PathView"],
    "ninja.signature.details": ["get_typed_signature"],
    "redis.connection": ["DefaultParser.parse_error"],
    "rest_framework_api_key.models": ["AbstractAPIKey.is_valid"],
    "rest_framework_api_key.permissions": ["BaseHasAPIKey.has_permission"],
}


def _read_request(module: Any) -> HttpRequest:
    request: HttpRequest = module.WSGIRequest({"REQUEST_METHOD": "GET", "wsgi.input": BytesIO()})
    request.POST.dict()
    return request


def _logged_response(module: Any) -> HttpResponse:
    response = HttpResponse()
    module.log_response("", response=response, logger=logging.Logger("silent", logging.CRITICAL))
    return response


# By module, a way to make an object, and the attributes that it must then have.
_ATTRIBUTES: dict[str, tuple[Callable[[Any], object], list[str]]] = {
    "django.core.handlers.wsgi": (_read_request, ["_post", "_stream"]),
    "django.http.response": (lambda module: module.ResponseHeaders({}), ["_store"]),
    "django.utils.functional": (lambda module: module.SimpleLazyObject(object), ["_setupfunc"]),
    "django.utils.log": (_logged_response, ["_has_been_logged"]),
    "pymemcache.client.base": (lambda module: module.Client("localhost"), ["sock"]),
    "redis.connection": (lambda module: module.Connection(), ["_sock"]),
    "rest_framework.request": (lambda module: module.Request(HttpRequest()), ["_request", "_full_data"]),
}

_failed_adapters: dict[str, Exception] = {}


@contextmanager
def adapting(package: str) -> Iterator[None]:
    """If the package has changed under its adapter, let the site start, and leave the error for the check."""
    try:
        yield
    except (AttributeError, ImportError) as error:
        _failed_adapters[package] = error


@checks.register("ratelimits")
def check_packages(**kwargs: Any) -> list[checks.CheckMessage]:
    problems = [f"The adapter for {package} cannot start: {error}" for package, error in _failed_adapters.items()]
    problems += [f"{name} is missing, and django-ratelimits relies on it." for name in _missing_names()]
    return [checks.Warning(problem, hint=_REPORT_IT, id=CHANGED) for problem in problems]


def _missing_names() -> Iterator[str]:
    for path, names in _NAMES.items():
        if module := sys.modules.get(path):
            yield from (f"{path}.{name}" for name in names if not _has(module, name))
    for path, (make, names) in _ATTRIBUTES.items():
        if module := sys.modules.get(path):
            sample = make(module)
            yield from (f"{type(sample).__name__}.{name} ({path})" for name in names if not _has(sample, name))


def _has(owner: object, dotted_name: str) -> bool:
    try:
        attrgetter(dotted_name)(owner)
    except AttributeError:
        return False
    return True


@checks.register("ratelimits", checks.Tags.urls)
def check_operations(**kwargs: Any) -> list[checks.CheckMessage]:
    """Ninja keeps the function that it was given, so a ``@ratelimit`` further out works only if it finds that one."""
    attached: defaultdict[Any, set[str]] = defaultdict(set)
    for endpoint in all_endpoints():
        for method, operation in endpoint.operations.items():
            attached[inspect.unwrap(operation.view_func)].update(endpoint.naming(method).required)
    return [
        checks.Error(
            f"@ratelimit({quote(name)}) does not limit {function.__module__}.{function.__qualname__}, because "
            "Django Ninja calls the function without it.",
            hint="Put @ratelimit under the operation's own decorator, such as @api.get.",
            id="ratelimits.E050",
        )
        for function, names in attached.items()
        if inspect.isfunction(function)
        for name in sorted(decorated_functions.get(function, set()) - names)
    ]
