"""Requests that were answered before their URL led to a view."""

from contextlib import suppress
from functools import lru_cache
from typing import Any

from django.conf import settings
from django.http import HttpRequest, HttpResponseBase, HttpResponseNotFound
from django.middleware.common import CommonMiddleware
from django.middleware.locale import LocaleMiddleware
from django.urls import Resolver404, resolve
from rest_framework.request import Request

from ratelimits.conf import is_listed
from ratelimits.utils.urlconf import endpoint_of


def is_redirected_by_django(request: HttpRequest, response: HttpResponseBase) -> bool:
    """Whether middleware has redirected the request, or is about to for a missing slash or language prefix."""
    if response.status_code != 404:
        return response.status_code in (301, 302, 307, 308)
    common, locale = _redirecting_middleware(tuple(settings.MIDDLEWARE))
    return bool(common and common.should_redirect_with_slash(request)) or bool(
        locale and locale.process_response(request, HttpResponseNotFound()).status_code != 404
    )


@lru_cache(maxsize=1)
def _redirecting_middleware(listed: tuple[str, ...]) -> list[Any]:
    classes: list[Any] = [CommonMiddleware, LocaleMiddleware]
    return [
        is_listed("MIDDLEWARE", f"{cls.__module__}.{cls.__name__}") and cls(HttpResponseNotFound) for cls in classes
    ]


def resolve_late(request: HttpRequest, response: HttpResponseBase) -> None:
    """A page from Django's cache counts under the policies of its view."""
    if response.status_code < 400:
        with suppress(Resolver404):
            request.resolver_match = resolve(request.path_info, getattr(request, "urlconf", None))


def as_drf_request(request: HttpRequest, response: HttpResponseBase) -> Any:
    """Django's cache and its 304s answer before DRF authenticates. This request does so if it is asked for its user."""
    cached = "Age" in response or response.status_code == 304
    if cached and (endpoint := endpoint_of(request.resolver_match)) and endpoint.is_drf:
        with suppress(Exception):  # The site's code may need more of a view than this.
            view = endpoint.view_class(**endpoint.inner.initkwargs)
            return Request(request, authenticators=view.get_authenticators())
    return request
