"""Routes such as ``GET,POST /vps/{id}/**``, and a table that finds all those matching a request."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Generic, Self, TypeVar
from urllib.parse import unquote

from ratelimits.core.errors import InvalidValue, quote
from ratelimits.core.translation import gettext as _

METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "TRACE", "CONNECT", "QUERY")
MAX_ROUTE_LENGTH = 500
REST = "**"

_ROUTE = re.compile(r"([A-Za-z, ]*?) ?(?:(/.*)|view: ?(\S+))", re.IGNORECASE)
_NO_SLASH = re.compile(rf"((?:(?:{'|'.join(METHODS)})[, ]+)*+)(\w[\w.{{}}*/-]*)", re.IGNORECASE)
_PLACEHOLDER = re.compile(r"\{[\w-]+\}")

T = TypeVar("T")


def split_path(path: str) -> list[str]:
    """The segments of a path. A trailing slash makes no difference."""
    return path.removesuffix("/").split("/")[1:]


@dataclass(frozen=True, slots=True)
class Route:
    methods: tuple[str, ...]  # Empty for every method.
    path: str = ""
    view: str = ""

    @classmethod
    def parse(cls, text: str) -> Self:
        if len(text) > MAX_ROUTE_LENGTH:
            raise InvalidValue(_("A route can have at most %(most)d characters.", most=MAX_ROUTE_LENGTH))
        tidy = " ".join(text.split())
        found = _ROUTE.fullmatch(tidy)
        methods = tuple(dict.fromkeys(found[1].upper().replace(",", " ").split())) if found else ()
        unknown = [method for method in methods if method not in METHODS]
        bare = _NO_SLASH.fullmatch(tidy)
        if bare and (unknown or not found):
            raise InvalidValue(
                _("A path starts with a slash. Did you mean %(route)s?", route=quote(f"{bare[1]}/{bare[2]}"))
            )
        if not found or not tidy.isprintable():
            message = _("%(text)s is not a route. Write a path like /api/** or POST /login, or view:url-name.")
            raise InvalidValue(message % {"text": quote(text)})
        if unknown:
            message = _("%(text)s is not an HTTP method. Use one like GET or POST, or give the path alone.")
            raise InvalidValue(message % {"text": quote(unknown[0])})
        _methods, path, view = found.groups(default="")
        _check_path(path)
        return cls(methods, path, view)

    def __str__(self) -> str:
        return f"{','.join(self.methods)} {self.path or f'view:{self.view}'}".lstrip()

    @property
    def segments(self) -> list[str]:
        return split_path(self.path)

    def position(self, name: str) -> int | None:
        """Which segment ``{name}`` stands for."""
        placeholder = f"{{{name}}}"
        segments = self.segments
        return segments.index(placeholder) if placeholder in segments else None


def _check_path(path: str) -> None:
    if " /" in path or " view:" in path:
        raise InvalidValue(_("This looks like several routes. Give each one separately, on its own line."))
    segments = split_path(path)
    for position, segment in enumerate(segments, 1):
        if _PLACEHOLDER.fullmatch(segment) or (segment == REST and position == len(segments)):
            continue
        if not segment or re.search(r"[*{}<>?#\s]", segment):
            message = _(
                "%(text)s cannot stand between the slashes of a route. Write plain text, {name} for a part that "
                "varies, or ** at the end for everything below, with no spaces and no query string."
            )
            raise InvalidValue(message % {"text": quote(segment)})


class _Node(Generic[T]):
    def __init__(self) -> None:
        self.children: dict[str | None, _Node[T]] = defaultdict(_Node)  # None stands for any segment.
        self.ending: list[tuple[Route, T]] = []  # The routes that end here.
        self.rest: list[tuple[Route, T]] = []  # The routes that go on from here with **.


class RouteTable(Generic[T]):
    """Routes in a tree of segments, so that a look-up costs the same however many there are."""

    def __init__(self, entries: Iterable[tuple[Route, T]]) -> None:
        self._root: _Node[T] = _Node()
        self._views: dict[str, list[tuple[Route, T]]] = {}
        self.literals: set[str] = set()  # Every segment that a route spells out.
        for route, value in entries:
            self._place(route).append((route, value))

    def _place(self, route: Route) -> list[tuple[Route, T]]:
        if route.view:
            return self._views.setdefault(route.view, [])
        node = self._root
        for segment in route.segments:
            if segment == REST:
                return node.rest
            literal = None if segment.startswith("{") else unquote(segment)
            if literal:
                self.literals.add(literal)
            node = node.children[literal]
        return node.ending

    def find(
        self, methods: Iterable[str], paths: Iterable[str], views: Iterable[str] = ()
    ) -> Iterator[tuple[Route, T]]:
        """Each route that matches one of the methods, and one of the paths or URL names."""
        found = [entry for view in views for entry in self._views.get(view, ())]
        for path in paths:
            found += self._walk(path)
        for route, value in found:
            if not route.methods or any(method in route.methods for method in methods):
                yield route, value

    def _walk(self, path: str) -> list[tuple[Route, T]]:
        found: list[tuple[Route, T]] = []
        nodes = [self._root]
        for segment in split_path(path):
            found += [entry for node in nodes for entry in node.rest]
            nodes = [node.children[key] for node in nodes for key in (segment, None) if key in node.children]
            if not nodes:
                break
        for node in nodes:
            found += node.rest + node.ending
        return found
