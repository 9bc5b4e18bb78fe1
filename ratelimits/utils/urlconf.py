"""The site's URLs as the limiter sees them: one plain path for each view, and the policies that it names."""

import inspect
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any, NamedTuple
from uuid import UUID
from weakref import WeakKeyDictionary

from django.conf import settings
from django.http import HttpRequest
from django.urls import LocalePrefixPattern, ResolverMatch, URLResolver, get_resolver
from django.utils import translation
from django.utils.regex_helper import normalize
from django.views.generic.edit import ProcessFormView

from ratelimits.core.routes import METHODS
from ratelimits.utils.tenants import subfolder_prefix
from ratelimits.utils.wrappers import api_inside

# Each policy that a decorator has named, with its default rates or "". Complete once the URLs are imported.
decorated: dict[str, str] = {}
# Each function that a decorator has been put on, without its wrappers, and the policies that were named for it.
decorated_functions: WeakKeyDictionary[Any, set[str]] = WeakKeyDictionary()

_ARGUMENT = re.compile(r"\{(\w+)\}")
_SUFFIX = re.compile(r"/?(\.\w+|\.\{\w+\}|\{format\})/?$")
_CONSOLE = ("ratelimits_", "index", "app_list", "jsi18n", "autocomplete", "login", "logout")


def plain_argument(value: object) -> str:
    """One spelling for URL arguments that reach the same object, such as ``007`` and ``7``."""
    text = str(getattr(value, "pk", value))
    if isinstance(value, str):
        if not text.isalpha():
            with suppress(ValueError):
                return str(int(text))
        if len(text) >= 32:
            with suppress(ValueError):
                return str(UUID(text))
    return text


def as_names(scope: object) -> tuple[str, ...]:
    """The policies in a ``throttle_scope``."""
    if isinstance(scope, str):
        return (scope,) if scope else ()
    return tuple(name for name in scope if isinstance(name, str)) if isinstance(scope, list | tuple | set) else ()


class Naming(NamedTuple):
    """What a view says about limits, for one method."""

    required: tuple[str, ...] = ()  # From `@ratelimit`.
    scopes: tuple[str, ...] = ()  # From `throttle_scope`; each may belong to another throttle class.
    throttled: bool = False  # It has `PolicyThrottle`, or may pick it.
    dynamic: bool = False  # The view picks its scope at run time, so only the throttle can be sure of it.


class Endpoint:
    """One URL pattern, with the includes that lead to it."""

    def __init__(self, chain: tuple[Any, ...]) -> None:
        self.chain = chain
        self.view: Any = chain[-1].callback
        self.inner: Any = api_inside(self.view) or self.view
        self.view_class: Any = getattr(self.inner, "cls", None) or getattr(self.inner, "view_class", None)
        self.is_drf = hasattr(self.view_class, "get_throttles")
        self._options: dict[str, Any] = getattr(self.inner, "initkwargs", None) or {}
        # Ninja's, by method.
        self.operations = {name: op for op in getattr(self.inner, "operations", ())[::-1] for name in op.methods}

    @cached_property
    def url_names(self) -> tuple[str, ...]:
        """What ``view:`` may call it: its name, under the instance's or the application's namespaces."""
        if not (name := self.chain[-1].name):
            return ()
        spaces = [[getattr(each, kind) for each in self.chain[:-1]] for kind in ("namespace", "app_name")]
        return tuple(dict.fromkeys(":".join([*filter(None, space), name]) for space in spaces))

    def url_names_for(self, method: str) -> tuple[str, ...]:
        """Ninja lists a path once for each of its operations, under that one's name. Django resolves the first."""
        if method in self.operations:
            alike = [each for each in self._siblings() if each.inner is self.inner]
            return dict(zip(self.inner.operations, alike, strict=False)).get(self.operations[method], self).url_names
        return self.url_names

    def _siblings(self) -> list["Endpoint"]:
        patterns = self.chain[-2].url_patterns if len(self.chain) > 1 else get_resolver().url_patterns
        return [endpoint_at((*self.chain[:-1], each)) for each in patterns if not isinstance(each, URLResolver)]

    @cached_property
    def _templates(self) -> list[str]:
        """The paths that the pattern can be, longest first, in the default language."""
        templates = ["/"]
        with translation.override(settings.LANGUAGE_CODE):
            for each in self.chain:
                if isinstance(each.pattern, LocalePrefixPattern):
                    continue
                pattern = each.pattern.regex.pattern
                try:
                    forms = [re.sub(r"%\((\w+)\)s", r"{\1}", form) for form, _ in normalize(pattern)]
                except ValueError:
                    return []
                if forms == [""] and "|" in pattern:  # Django cannot reverse alternatives.
                    return []
                templates = [start + form for start in templates for form in forms]
        return sorted(templates, key=len, reverse=True)

    def _without_suffix(self, template: str) -> str:
        """``/login.json`` is ``/login`` if the suffix is DRF's, or if ``/login`` runs the same view."""
        if not (suffix := _SUFFIX.search(template)):
            return template
        bare = template[: suffix.start()]
        if "{format}" in suffix[1] and self.is_drf:
            return bare or "/"
        for other in self._siblings():
            same = other.view is self.view or (self.view_class and other.view_class is self.view_class)
            if same and (bare in other._templates or f"{bare}/" in other._templates):
                return bare
        return template

    @cached_property
    def _plain_templates(self) -> list[str]:
        return [self._without_suffix(template) for template in self._templates]

    @cached_property
    def path(self) -> str:
        """Such as ``/vps/{id}/console``: no language prefix, format suffix or trailing slash."""
        if self._templates:
            return self._plain_templates[0].removesuffix("/") or "/"
        return "/" + "".join(str(each.pattern) for each in self.chain if not _is_locale(each))

    @cached_property
    def has_plain_segments(self) -> bool:
        """Whether each argument is a whole segment, unlike the one in ``/v{version}/``."""
        segments = [segment for template in self._plain_templates for segment in template.split("/")]
        return bool(segments) and all(_ARGUMENT.fullmatch(each) or "{" not in each for each in segments)

    def paths(self, path: str, match: ResolverMatch) -> list[str]:
        """The forms of a request's path that a route may be written in, the plainest first."""
        bare = path
        if any(map(_is_locale, self.chain)) and translation.get_language_from_path(path):
            bare = "/" + path[1:].partition("/")[2]
        if self.is_drf and "format" in match.kwargs:
            bare = _SUFFIX.sub("", bare) or "/"
        given = {**{f"_{index}": value for index, value in enumerate(match.args)}, **match.kwargs}
        values = {name: plain_argument(value) for name, value in given.items() if isinstance(value, str | int | UUID)}
        for template in self._plain_templates:
            if all(name in values for name in _ARGUMENT.findall(template)):
                return list(dict.fromkeys([_ARGUMENT.sub(lambda name: values[name[1]], template), bare, path]))
        return list(dict.fromkeys([bare, path]))

    def runs_as(self, method: str) -> str:
        """The method whose code a request runs: Django answers HEAD with ``get``, and a form's PUT with ``post``."""
        if method == "PUT" and getattr(self.view_class, "put", None) is ProcessFormView.put:
            return "POST"
        return plain_method(method)

    def _handler(self, method: str) -> Any:
        if self.operations:
            return getattr(self.operations.get(method), "view_func", None)
        method = method.lower()
        # The caller chose the method, and it may be "queryset".
        if method not in getattr(self.view_class, "http_method_names", ()):
            return None
        actions = getattr(self.inner, "actions", None) or {}
        return getattr(self.view_class, actions.get(method, method), None)

    @cached_property
    def methods(self) -> tuple[str, ...]:
        """The methods that the view has code for. Empty for a function, which may take any."""
        own = [method for method in METHODS if method != "OPTIONS" and self.runs_as(method) == method]
        return tuple(method for method in own if self._handler(method))

    @cached_property
    def in_admin(self) -> bool:
        return any(getattr(each, "app_name", None) == "admin" for each in self.chain)

    @cached_property
    def is_console(self) -> bool:
        """Whether an operator needs this admin page to undo a policy or a block."""
        return self.in_admin and (self.chain[-1].name or "").startswith(_CONSOLE)

    def option(self, name: str) -> Any:
        return self._options.get(name, getattr(self.view_class, name, None))

    def outer_policies(self, method: str) -> tuple[str, ...]:
        """Those of decorators around the whole view or Ninja operation, which run before an API authenticates."""
        wrappers = (self.view, self.inner, getattr(self.operations.get(method), "run", None))
        return tuple(dict.fromkeys(name for each in wrappers for name in getattr(each, "ratelimit_policies", ())))

    def naming(self, method: str, user: Any = None) -> Naming:
        """A view that picks its scope at run time is asked which it picks for this user, or for an anonymous one."""
        handler = self._handler(method) or self._handler(self.runs_as(method))
        if self.is_drf and inspect.isfunction(handler):
            handler = inspect.getclosurevars(handler).nonlocals.get("func", handler)  # Under `@api_view`.
        inner: tuple[str, ...] = getattr(handler, "ratelimit_policies", ())
        required = (*self.outer_policies(method), *inner)
        if not self.is_drf:
            return Naming(required)
        throttles, scope = self.option("throttle_classes"), self.option("throttle_scope")
        computed = hasattr(throttles, "__get__") or hasattr(scope, "__get__")  # Such as a property.
        dynamic = computed or any(map(self.overrides, ("get_throttles", "check_throttles", "initial")))
        if dynamic:
            with suppress(Exception):  # The site's code may need a real request; then its attributes must do.
                view = self._rehearsal(method, user)
                throttles, scope = view.get_throttles(), getattr(view, "throttle_scope", None)
        # One that cannot be asked may well pick ours.
        throttled = hasattr(throttles, "__get__") or any(hasattr(each, "enforces_policies") for each in throttles or ())
        picks = self.overrides("get_throttles")  # For some other caller it may pick ours, whatever it did here.
        return Naming(required, as_names(scope), throttled or picks, dynamic and throttled)

    def pretend_request(self, method: str, path: str) -> HttpRequest:
        """A request that has been resolved to this endpoint, and is never served."""
        request = HttpRequest()
        request.method, request.path, request.path_info = method, path, path
        request.resolver_match = ResolverMatch(self.view, (), {}, tried=[list(self.chain)])
        return request

    def overrides(self, method_name: str) -> bool:
        return not getattr(self.view_class, method_name).__module__.startswith("rest_framework.")

    def _rehearsal(self, method: str, user: Any) -> Any:
        """The view as it stands for a made-up request, to ask which throttles it would pick."""
        request = HttpRequest()
        request.method = method
        view = self.view_class(**self._options)
        view.action_map = getattr(self.inner, "actions", {})
        view.setup(request)
        view.request = view.initialize_request(request)
        view.request.authenticators = ()
        view.request.user = user or view.request.user
        return view


def plain_method(method: str) -> str:
    """Invented methods are all one, so that they cannot each have a budget."""
    return "GET" if method == "HEAD" else method if method in METHODS else "OTHER"


def _is_locale(part: Any) -> bool:
    return isinstance(part.pattern, LocalePrefixPattern)


@lru_cache(maxsize=20_000)
def endpoint_at(chain: tuple[Any, ...]) -> Endpoint:
    return Endpoint(chain)


def endpoint_of(match: ResolverMatch | None) -> Endpoint | None:
    if not (match and match.tried):
        return None
    chain: tuple[Any, ...] = tuple(match.tried[-1])
    # For each request, django-tenants puts the site's patterns under a new one for the tenant's subfolder.
    prefix = subfolder_prefix()
    is_subfolder = prefix and chain[1:] and str(chain[0].pattern).startswith(prefix)
    return endpoint_at(chain[1:] if is_subfolder and chain[0] not in get_resolver().url_patterns else chain)


def all_endpoints(chain: tuple[Any, ...] = ()) -> Iterator[Endpoint]:
    """Every pattern of the root URLconf, in the order that Django tries them."""
    if not getattr(settings, "ROOT_URLCONF", None):
        return
    for pattern in (chain[-1] if chain else get_resolver()).url_patterns:
        if isinstance(pattern, URLResolver):
            yield from all_endpoints((*chain, pattern))
        else:
            yield endpoint_at((*chain, pattern))


def named_policies() -> dict[str, list[Endpoint]]:
    """Each policy that a decorator or a ``throttle_scope`` names, with the endpoints that name it."""
    named: dict[str, list[Endpoint]] = {}
    for endpoint in all_endpoints():
        namings = [endpoint.naming(method) for method in endpoint.methods or ("GET",)]
        for name in {name for naming in namings for name in (*naming.required, *naming.scopes)}:
            named.setdefault(name, []).append(endpoint)
    return {name: [] for name in decorated} | named
