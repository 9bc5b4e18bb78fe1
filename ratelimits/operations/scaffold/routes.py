"""Routes that cover some of a site's views and none of the others."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import NamedTuple

from ratelimits.core.errors import InvalidValue
from ratelimits.core.routes import Route, RouteTable, split_path
from ratelimits.utils.urlconf import Endpoint, all_endpoints

_PLAIN = re.compile(r"[\w.~@:-]+")


def some_paths(endpoints: Iterable[Endpoint]) -> str:
    paths = list(dict.fromkeys(endpoint.path for endpoint in endpoints))
    return ", ".join(paths[:20]) + (f" and {len(paths) - 20} more" if len(paths) > 20 else "")


def _route(text: str) -> Route | None:
    with suppress(InvalidValue):
        return Route.parse(text)
    return None


def _path_route(endpoint: Endpoint) -> Route | None:
    if re.search(r"[|^$\\]", endpoint.path):  # A regular expression that Django cannot turn into a path.
        return None
    segments = [re.sub(r".*(\{\w+\}).*", r"\1", segment) for segment in split_path(endpoint.path)]
    if re.search(r"(?<!\\)\.[*+]", endpoint.chain[-1].pattern.regex.pattern):  # It takes slashes too.
        if segments and not re.fullmatch(r"[\w-]+", segments[-1]):
            segments.pop()
        segments.append("**")
    return _route("/" + "/".join(segments))


def _folders(endpoint: Endpoint) -> list[str]:
    """Each ``/…/**`` that the endpoint lies under, the widest first."""
    folders = ["/**"]
    for segment in split_path(endpoint.path):
        if not _PLAIN.fullmatch(segment):
            break
        folders.append(f"{folders[-1][:-2]}{segment}/**")
    return folders


def _matching(routes: list[Route], endpoints: Iterable[Endpoint]) -> set[Endpoint]:
    if not routes:
        return set()
    table = RouteTable((route, None) for route in routes)
    return {each for each in endpoints if any(table.find((), [each.path], each.url_names))}


class Cover(NamedTuple):
    """A policy's ``routes`` and ``exclude``, and the endpoints that those get wrong."""

    routes: list[str]
    exclude: list[str]
    wrong: list[Endpoint]


class SiteMap:
    def __init__(self) -> None:
        self.endpoints = list(all_endpoints())
        self.api = [endpoint for endpoint in self.endpoints if endpoint.is_drf]
        # With its documentation pages, which are no operations.
        self.ninja = [each for each in self.endpoints if any(name.startswith("ninja:") for name in each.url_names)]
        self._namesakes: defaultdict[str, list[Endpoint]] = defaultdict(list)
        for endpoint in self.endpoints:
            for name in endpoint.url_names:
                self._namesakes[name].append(endpoint)

    def _routes(self, group: set[Endpoint], within: Collection[Endpoint] = ()) -> list[Route]:
        found = []
        outside = set(self.endpoints).difference(within) if within else ()
        mixed = {folder for each in outside for folder in _folders(each)}
        for endpoint in filter(group.__contains__, self.endpoints):
            choices = [folder for folder in _folders(endpoint) if within and folder not in mixed]
            choices += [f"view:{name}" for name in endpoint.url_names if group.issuperset(self._namesakes[name])]
            found.append(next(filter(None, map(_route, choices)), None) or _path_route(endpoint))
        return list(dict.fromkeys(filter(None, found)))

    def cover(
        self, endpoints: Collection[Endpoint], named: Collection[Endpoint] = (), *, within: Collection[Endpoint] = ()
    ) -> Cover:
        """The routes for these endpoints.

        ``named`` name the policy themselves. A whole folder is preferred if all of it lies ``within``
        the API, since that will also cover the views that the site adds later.
        """
        wanted = set(endpoints)
        naming = set(named)
        routes = self._routes(wanted - naming, within)
        reached = naming | _matching(routes, self.endpoints)
        exclude = self._routes(reached - wanted)
        covered = reached - _matching(exclude, reached)
        wrong = [each for each in self.endpoints if (each in covered) != (each in wanted)]
        if wrong and within:
            exact = self.cover(endpoints, named)
            if len(exact.wrong) < len(wrong):
                return exact
        return Cover([str(route) for route in routes], [str(route) for route in exclude], wrong)


def misrouted(name: str, endpoints: list[Endpoint]) -> str:
    return (
        f"No route can tell these URLs from their neighbours, so the policy {name} is wrong for them: "
        f"{some_paths(endpoints)}. Give each a name of its own, and run init again."
    )
