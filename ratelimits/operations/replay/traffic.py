"""Logged requests as the site would have seen them: who called, and which view and policies each one reached."""

import re
from collections.abc import Hashable, Iterator
from contextlib import nullcontext, suppress
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import urlsplit

from django.conf import settings
from django.conf.urls.i18n import is_language_prefix_patterns_used
from django.http import HttpRequest, HttpResponseNotFound
from django.urls import Resolver404, resolve
from django.utils import translation

from ratelimits.conf import is_listed
from ratelimits.core.addresses import NO_ADDRESS, Address
from ratelimits.http.unresolved import is_redirected_by_django
from ratelimits.operations.replay.logs import Logs
from ratelimits.operations.simulation import pretend_request
from ratelimits.rules.loading import RuleSet
from ratelimits.rules.matching import RouteMatch
from ratelimits.utils.caches import BoundedDict
from ratelimits.utils.urlconf import all_endpoints

_ID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|[0-9]{3,}")
_ORIGIN = re.compile(r"^(?:https?://[^/]*)?/?")
IN_THE_URL = ("url:", "query:")


class Page(NamedTuple):
    request: HttpRequest
    match: RouteMatch
    reads_url: bool  # A policy counts it by a part of its URL, so it cannot stand for requests like it.
    owes: Hashable  # The same for pages that charge a caller to the same budgets.
    answered_early: range  # The statuses which show that it never reached the limiter.


class Traffic:
    def __init__(self, logs: Logs, rules: RuleSet) -> None:
        self.logs = logs
        self.rules = rules
        self.left_out = self.from_proxies = 0
        self.proxies: set[str] = set()  # The counted addresses that have forwarded for others.
        self._pages: BoundedDict[tuple[str, str], Page] = BoundedDict()
        self._address = lru_cache(BoundedDict.most)(self._find_address)
        files = (urlsplit(url or "").path for url in (settings.STATIC_URL, settings.MEDIA_URL))
        self._files = tuple(path for path in files if path.strip("/"))
        self._has_cors = is_listed("MIDDLEWARE", "corsheaders.middleware.CorsMiddleware")
        self._has_languages = is_language_prefix_patterns_used(settings.ROOT_URLCONF)[0]
        patterns = [str(part.pattern) for endpoint in all_endpoints() for part in endpoint.chain]
        routes = [route.path for each in rules.policies.values() for route in each.spec.routes + each.spec.exclude]
        self._spelled_out = set(_ID.findall(" ".join(patterns + routes)))

    def __iter__(self) -> Iterator[tuple[int, Address, Page, int]]:
        """The time, the caller, the page and the status of each request that reached the limiter."""
        for now, peer, forwarded, method, target, status in self.logs:
            path = target.partition("?")[0]
            page = self._pages.get((method, path)) or self._page_like(method, path)
            if status in page.answered_early:
                self.left_out += 1
            else:
                address, may_be_proxy = self._address(peer, forwarded)
                self.from_proxies += may_be_proxy
                yield now, address, self._page(method, target) if page.reads_url else page, status

    def _find_address(self, peer: str, forwarded: str) -> tuple[Address, bool]:
        """The caller, and whether it looks like a proxy that the settings do not see through."""
        proxies = self.rules.conf.proxies
        address, hops, unread = proxies.walk(peer, forwarded)
        is_host_name = peer and address is NO_ADDRESS and not hops
        if is_host_name:
            return Address(peer, -1, peer), False
        may_be_proxy = proxies.trusts(address) and not proxies.trusts_all
        if may_be_proxy and unread:
            self.proxies.add(address.text)
        return address, may_be_proxy

    def _page_like(self, method: str, path: str) -> Page:
        """Resolving is slow, so paths share a page if they differ only in ids that no URL or route spells out."""
        key = method, _ID.sub(lambda found: found[0] if found[0] in self._spelled_out else "?" * len(found[0]), path)
        if key not in self._pages:
            self._pages[key] = self._page(method, path)
        return self._pages[key]

    def _page(self, method: str, target: str) -> Page:
        path = _ORIGIN.sub("", target).replace("\\x", "%")  # nginx and Apache write a raw byte as \xHH.
        request = pretend_request(method.upper(), f"//localhost/{path}")
        language = translation.get_language_from_path(request.path_info) if self._has_languages else None
        with translation.override(language) if language else nullcontext(), suppress(Resolver404):
            request.resolver_match = resolve(request.path_info)
        match = self.rules.matcher.match(request)
        if match.likely_names:
            match = self.rules.matcher.match(request, match.likely_names)
        early = range(0)
        if method == "OPTIONS" and self._has_cors:
            early = range(200, 300)
        elif not request.resolver_match and f"/{path}".startswith(self._files):
            early = range(400)
        elif not request.resolver_match and is_redirected_by_django(request, HttpResponseNotFound()):
            early = range(300, 400)
        parts = {part for policy in match.policies for part in policy.parts}
        reads_url = any(part.startswith(IN_THE_URL) for part in parts)
        return Page(request, match, reads_url, request if reads_url or "route" in parts else match.policies, early)
