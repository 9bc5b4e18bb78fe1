"""A request that is never served, and that notes whatever it is asked for and was not given."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from io import BytesIO
from typing import Any
from urllib.parse import unquote_to_bytes, urlsplit

from django.conf import settings
from django.contrib.auth.models import AnonymousUser
from django.core.exceptions import BadRequest
from django.core.handlers.wsgi import WSGIRequest
from django.http.request import HttpHeaders
from django.urls import Resolver404, ResolverMatch, get_script_prefix, resolve
from django.utils import translation
from django.utils.translation import gettext as _
from rest_framework.permissions import SAFE_METHODS
from rest_framework.request import Request
from rest_framework.settings import api_settings

from ratelimits.callers.caller import Caller
from ratelimits.callers.plans import UNKNOWN_PLAN, Plan
from ratelimits.core.addresses import NO_ADDRESS, Address
from ratelimits.core.errors import InvalidValue, quote
from ratelimits.core.policies import parse_text
from ratelimits.core.routes import METHODS
from ratelimits.rules.loading import RuleSet
from ratelimits.rules.matching import RouteMatch

# What may be unknown. The first two are keys of `META`, as is each header.
ADDRESS, BODY, API_KEY, PLAN, SITE_CODE = "REMOTE_ADDR", "CONTENT_LENGTH", "api_key", "plan", "code"
SOME_KEY = object()  # The caller has an API key, but it is not known which.
_HEADER = re.compile(r"([A-Za-z0-9_-]+)\s*:\s*(.*)")
_LONGEST_PATH = 2000


def pretend_request(method: str, url: str) -> WSGIRequest:
    """A request that is never served."""
    parts = urlsplit(url)
    path = "/" + parts.path.removeprefix(get_script_prefix()).removeprefix("/")
    environ = {
        "REQUEST_METHOD": method,
        "PATH_INFO": unquote_to_bytes(path).decode("latin-1"),
        "QUERY_STRING": parts.query.encode().decode("latin-1"),
        "SERVER_NAME": parts.hostname or next((host for host in settings.ALLOWED_HOSTS if host != "*"), "localhost"),
        "SERVER_PORT": "80",
        "wsgi.url_scheme": "http",
        "wsgi.input": BytesIO(),
    }
    return WSGIRequest(environ)


class _Meta(dict[str, Any]):
    asked: set[str]

    def __getitem__(self, key: str) -> Any:
        self.asked.add(key)
        return super().__getitem__(key)

    def __contains__(self, key: Any) -> bool:
        self.asked.add(key)
        return super().__contains__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self.asked.add(key)
        return super().get(key, default)


class _Headers(HttpHeaders):
    asked: set[str]

    def __getitem__(self, key: str) -> str:
        self.asked.add(self.to_wsgi_name(key))
        return super().__getitem__(key)


class _Request(WSGIRequest):
    def __init__(self, environ: dict[str, Any]) -> None:
        meta = _Meta(environ)
        self.asked: set[str] = set()
        meta.asked = self.asked
        super().__init__(meta)

    @cached_property
    def headers(self) -> HttpHeaders:
        headers = _Headers(self.META)
        headers.asked = self.asked
        return headers

    def read(self, *args: Any, **kwargs: Any) -> bytes:
        self.asked.add(BODY)
        return super().read(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        """Such as the session, or whatever else the site's middleware would have put here."""
        if not name.startswith(("_", "auth", "ratelimits_")):
            self.asked.add(SITE_CODE)
        raise AttributeError(name)


@dataclass
class Simulation:
    """What is known of a request, with the user and the API key that its view would find."""

    method: str = "GET"
    url: str = "/"
    headers: dict[str, str] = field(default_factory=dict)  # By their keys in `META`.
    body: str = ""
    resolved: ResolverMatch | None = None
    address: Address | None = None
    user: Any = None
    key: Any = None
    idents: dict[str, str] = field(default_factory=dict)  # By key part, those that the operator gave.
    values: tuple[tuple[str, str, str], ...] = ()  # As `Caller` has them.

    def request(self) -> _Request:
        plain, body = pretend_request(self.method, self.url), self.body.encode(errors="replace")
        is_json = self.body.lstrip().startswith(("{", "["))
        request = _Request(
            {
                **plain.META,
                "CONTENT_TYPE": "application/json" if is_json else "application/x-www-form-urlencoded",
                **({"HTTP_HOST": host} if (host := urlsplit(self.url).netloc) else {}),
                **{name: value for name, value in self.headers.items() if value},
                "HTTP_X_FORWARDED_FOR": "",  # The address is the caller's own.
                "PATH_INFO": plain.path_info.encode().decode("latin-1"),
                ADDRESS: self.address.text if self.address and self.address is not NO_ADDRESS else "",
                BODY: str(len(body)),
                "wsgi.input": BytesIO(body),
            }
        )
        request.resolver_match, request.user = self.resolved, self.user or AnonymousUser()
        return request

    def is_unknown(self, asked: str) -> bool:
        if asked == ADDRESS:
            return self.address is None
        if asked == BODY:
            return not self.body and self.method not in SAFE_METHODS
        if asked.startswith(("HTTP_CONTENT_", "HTTP_X_FORWARDED_FOR")):  # The body and the address stand for these.
            return False
        if asked.startswith("HTTP_"):
            return asked not in self.headers and not (asked == "HTTP_HOST" and urlsplit(self.url).netloc)
        return asked in (API_KEY, PLAN, SITE_CODE)


def simulate(method: str, path: str, headers: str, body: str) -> Simulation:
    """From what an operator typed. As with curl, a header without a value is one that the request does not have."""
    method, path = method.strip().upper(), parse_text(path, _LONGEST_PATH)
    if " " in path and path.split()[0].upper() in METHODS:  # As it was copied from a log.
        method, path = path.split()[0].upper(), path.split()[1]
    if method not in METHODS:
        raise InvalidValue(_("%s is not a method. Give the method first, as in GET /api/items.") % quote(method))
    simulation = Simulation(method, path, body=body)
    for number, line in enumerate(map(str.strip, headers.splitlines()), 1):
        if found := _HEADER.fullmatch(line):
            simulation.headers[HttpHeaders.to_wsgi_name(found[1])] = found[2]
        elif line:  # It is not quoted, since it may be a secret.
            raise InvalidValue(_("Line %d of the headers is not of the form Name: value.") % number)
    try:
        path = simulation.request().path_info
    except ValueError as error:
        raise InvalidValue(_("%s is not a path or a URL.") % quote(path)) from error
    except BadRequest as error:
        raise InvalidValue(str(error)) from error
    language = translation.get_language_from_path(path) or settings.LANGUAGE_CODE
    with translation.override(language), suppress(Resolver404):
        simulation.resolved = resolve(path)
    return simulation


class SimulatedCaller(Caller):
    """The site's functions get the kind of request that they would get from this view, or with no view DRF's."""

    def __init__(self, rules: RuleSet, simulation: Simulation, match: RouteMatch | None = None) -> None:
        request: Any = simulation.request()
        self._simulation, self._asked, user = simulation, request.asked, request.user
        if not match:
            request = Request(request, authenticators=())
            request.user, request.auth = user, simulation.key
        elif match.endpoint and match.endpoint.is_drf and (resolved := simulation.resolved):
            parsers = match.endpoint.option("parser_classes")
            parsers = parsers if isinstance(parsers, list | tuple) else api_settings.DEFAULT_PARSER_CLASSES
            context = {"args": resolved.args, "kwargs": resolved.kwargs}
            request = Request(request, [parser() for parser in parsers], (), parser_context=context)
            request.user, request.auth = user, simulation.key
        elif match.endpoint and match.endpoint.operations:
            request.auth = simulation.key or simulation.user
        super().__init__(rules, request, match)
        self.address, self.values = simulation.address or NO_ADDRESS, simulation.values
        self.idents |= simulation.idents
        self._asked.clear()

    @property
    def unknown(self) -> set[str]:
        """What has been needed so far, and was not given."""
        return set(filter(self._simulation.is_unknown, self._asked))

    def _read(self, part: str) -> str | None:
        if part == API_KEY and self.auth is SOME_KEY:
            self._asked.add(API_KEY)
        return super()._read(part)

    def plan(self, name: str, customer: str) -> Plan:
        if (plan := super().plan(name, customer)) is UNKNOWN_PLAN:
            self._asked.add(PLAN)
        return plan

    def _failed(self, error: Exception, message: str, *args: str) -> None:
        self._asked.add(SITE_CODE)
