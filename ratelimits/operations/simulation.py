"""A request that is made up from what an operator knows, and is never served."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from io import BytesIO
from typing import Any
from urllib.parse import unquote_to_bytes, urlsplit

from django.conf import settings
from django.contrib.auth.models import AnonymousUser
from django.core.exceptions import BadRequest
from django.core.handlers.wsgi import WSGIRequest
from django.http.request import HttpHeaders
from django.urls import ResolverMatch, get_script_prefix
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
from ratelimits.operations.coverage import resolve_or_none, sample_paths
from ratelimits.rules.cache import get_rules
from ratelimits.rules.loading import RuleSet
from ratelimits.rules.matching import RouteMatch
from ratelimits.utils.urlconf import Endpoint, named_policies

# What an answer may depend on, besides a header, which goes by its key part.
ADDRESS = "address"
BODY = "body"
API_KEY = "api_key"
PLAN = "plan"
SITE_CODE = "code"
SOME_KEY = object()  # The caller has an API key, but it is not known which.
_HEADER = re.compile(r"([A-Za-z0-9_-]+)\s*:\s*(.*)")
_HOST = re.compile(r"(localhost|[\w-]+(\.[\w-]+)+|[\w.-]+:\d+)/")  # How a URL with no scheme begins.
_REQUEST_LINE = re.compile(r"([A-Za-z]+) +(\S+)")
_LONGEST_PATH = 2000


def pretend_request(method: str, url: str, **meta: Any) -> WSGIRequest:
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
    return WSGIRequest(environ | meta)


@dataclass
class Simulation:
    """What is known of a request, with the user and the API key that its view would find."""

    method: str = "GET"
    url: str = "/"
    headers: dict[str, str] = field(default_factory=dict)  # By their keys in `META`.
    body: str = ""
    resolved: ResolverMatch | None = None
    is_sample: bool = False  # A pattern was given, and the URL has made-up values for its arguments.
    address: Address | None = None
    user: Any = None
    key: Any = None
    idents: dict[str, str] = field(default_factory=dict)  # By key part, those that the operator gave.
    values: tuple[tuple[str, str, str], ...] = ()  # As `Caller` has them.

    def request(self) -> WSGIRequest:
        body = self.body.encode(errors="replace")
        is_json = self.body.lstrip().startswith(("{", "["))
        meta = {
            "CONTENT_TYPE": "application/json" if is_json else "application/x-www-form-urlencoded",
            "CONTENT_LENGTH": str(len(body)),
            "wsgi.input": BytesIO(body),
            **{name: value for name, value in self.headers.items() if value},
            "HTTP_X_FORWARDED_FOR": "",  # The address is the caller's own.
            "REMOTE_ADDR": self.address.text if self.address and self.address is not NO_ADDRESS else "",
        }
        request = pretend_request(self.method, self.url, **meta)
        request.resolver_match = self.resolved
        request.user = self.user or AnonymousUser()
        return request

    @property
    def lacks_body(self) -> bool:
        return not self.body and self.method not in SAFE_METHODS

    def not_given(self, parts: Iterable[str]) -> Iterator[str]:
        """The headers and the body that these key parts are read from, and that the operator has left out."""
        for part in parts:
            if part in self.idents:
                continue
            kind, _colon, name = part.partition(":")
            if kind == "body" and self.lacks_body:
                yield BODY
            elif kind == "header" and HttpHeaders.to_wsgi_name(name) not in self.headers:
                yield part


def simulate(method: str, path: str, headers: str, body: str) -> Simulation:
    """From what an operator typed. As with curl, a header without a value is one that the request does not have."""
    path = parse_text(path, _LONGEST_PATH)
    if logged := _REQUEST_LINE.match(path):  # As it was copied from a log.
        method, path = logged.groups()
    method = method.strip().upper()
    if method not in METHODS:
        raise InvalidValue(_("%s is not a method. Give the method first, as in GET /api/items.") % quote(method))
    if _HOST.match(path):
        path = f"//{path}"
    simulation = Simulation(method, path, body=body)
    for number, line in enumerate(map(str.strip, headers.splitlines()), 1):
        if found := _HEADER.fullmatch(line):
            simulation.headers[HttpHeaders.to_wsgi_name(found[1])] = found[2]
        elif line:  # It is not quoted, since it may be a secret.
            raise InvalidValue(_("Line %d of the headers is not of the form Name: value.") % number)
    try:
        if host := urlsplit(path).netloc:
            simulation.headers.setdefault("HTTP_HOST", host)
        path = simulation.request().path_info
    except ValueError as error:
        raise InvalidValue(_("%s is not a path or a URL.") % quote(path)) from error
    except BadRequest as error:
        raise InvalidValue(str(error)) from error
    for url, sample in zip(sample_paths(simulation.url), sample_paths(path), strict=True):
        if resolved := resolve_or_none(sample):
            return replace(simulation, url=url, resolved=resolved, is_sample=sample != path)
    return simulation


def policies_covering(text: str) -> set[str]:
    """The names of the policies, even those that are off, for a path such as ``/a/7`` or ``POST /a/7``."""
    names = {name for name, endpoints in named_policies().items() if any(text in each.path for each in endpoints)}
    if text.startswith(("/", "http:", "https:")) or " /" in text:
        for method in METHODS:  # One in the text takes its place.
            with suppress(InvalidValue):
                match = RouteMatch(get_rules().matcher, simulate(method, text, "", "").request())
                names |= {*match.matched, *match.names} - match.excluded.keys()
    return names


class SimulatedCaller(Caller):
    """The site's functions get the kind of request that they would get from this view, or with no view DRF's."""

    def __init__(self, rules: RuleSet, simulation: Simulation, match: RouteMatch | None = None) -> None:
        request: Any = simulation.request()
        user = request.user
        endpoint = match.endpoint if match else None
        if not match or (endpoint and endpoint.is_drf):
            request = _as_drf_request(request, endpoint)
            request.user = user
            request.auth = simulation.key
        elif endpoint and endpoint.operations:
            request.auth = simulation.key or simulation.user
        super().__init__(rules, request, match)
        self.address = simulation.address or NO_ADDRESS
        self.values = simulation.values
        self.idents |= simulation.idents
        self.unknown: set[str] = set()  # What this caller has been asked so far, and could not tell.

    def _read(self, part: str) -> str | None:
        if part == API_KEY and self.auth is SOME_KEY:
            self.unknown.add(API_KEY)
        return super()._read(part)

    def plan(self, name: str, customer: str) -> Plan:
        plan = super().plan(name, customer)
        if plan is UNKNOWN_PLAN:
            self.unknown.add(PLAN)
        return plan

    def _failed(self, error: Exception, message: str, *args: str) -> None:
        self.unknown.add(SITE_CODE)


def _as_drf_request(request: WSGIRequest, endpoint: Endpoint | None) -> Request:
    parsers = endpoint and endpoint.option("parser_classes")
    if not isinstance(parsers, list | tuple):
        parsers = api_settings.DEFAULT_PARSER_CLASSES
    resolved = request.resolver_match
    context = {"args": resolved.args, "kwargs": resolved.kwargs} if resolved else {}
    return Request(request, [parser() for parser in parsers], authenticators=(), parser_context=context)
