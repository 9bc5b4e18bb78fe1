"""DRF's throttles, as policies with the same meaning."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from rest_framework.settings import api_settings
from rest_framework.throttling import AnonRateThrottle, ScopedRateThrottle, SimpleRateThrottle, UserRateThrottle

from ratelimits.core.errors import quote
from ratelimits.core.rates import Rate
from ratelimits.operations.scaffold.draft import Draft
from ratelimits.operations.scaffold.routes import SiteMap, misrouted, some_paths
from ratelimits.utils.urlconf import Endpoint, as_names

STOCK = (AnonRateThrottle, UserRateThrottle, ScopedRateThrottle)
OURS = "ratelimits.throttling.PolicyThrottle"
# A subclass that changes one of these counts something else than its parent does.
_MEANING = ("allow_request", "get_cache_key", "get_ident", "throttle_success", "throttle_failure")
_UNITS = {1: "s", 60: "min", 3600: "hour", 86_400: "day"}


class Throttle(NamedTuple):
    """One of DRF's histories, and the rate that it is held to."""

    scope: str
    anonymous: bool
    rate: str
    written: str


def _is_ours(cls: Any) -> bool:
    return bool(getattr(cls, "enforces_policies", False))


def _is_stock(cls: Any) -> bool:
    return isinstance(cls, type) and any(
        issubclass(cls, stock) and all(getattr(cls, name) is getattr(stock, name) for name in _MEANING)
        for stock in STOCK
    )


def _classes(endpoint: Endpoint) -> list[Any]:
    classes = endpoint.option("throttle_classes")
    return list(classes) if isinstance(classes, list | tuple | set) else []


def _picks_at_run_time(endpoint: Endpoint) -> bool:
    return any(isinstance(endpoint.option(name), property) for name in ("throttle_classes", "throttle_scope")) or any(
        not getattr(endpoint.view_class, name).__module__.startswith(("rest_framework.", "ratelimits."))
        for name in ("get_throttles", "check_throttles")
    )


class _Reading:
    """Which views each throttle is on."""

    def __init__(self, site: SiteMap, draft: Draft) -> None:
        self.draft = draft
        self.rates = api_settings.DEFAULT_THROTTLE_RATES
        self.views: defaultdict[Throttle, list[Endpoint]] = defaultdict(list)
        self.by_scope: set[Throttle] = set()
        self.seen: set[str] = set()
        unread = any(map(_picks_at_run_time, site.api))  # Whether the site has throttling code that may use any rate.
        for endpoint in site.api:
            for cls in _classes(endpoint):
                if _is_stock(cls):
                    self.note(cls, endpoint)
                elif not _is_ours(cls):
                    unread = True
                    self.seen |= {
                        str(getattr(cls, "scope", "")),
                        *as_names(endpoint.option(getattr(cls, "scope_attr", ""))),
                    }
                    name = getattr(cls, "__name__", type(cls).__name__)
                    draft.left.append(f"{name} has logic of its own. Keep it listed, and keep its rate.")
        ours = [each for each in site.api if any(map(_is_ours, _classes(each)))]
        if not any(map(_is_stock, api_settings.DEFAULT_THROTTLE_CLASSES)):
            self.assume([each for each in ours if not any(map(_is_stock, _classes(each)))])
        # Code may pick any scope at run time, and a policy with no routes limits only the views that name it.
        if ours or self.by_scope or any(ScopedRateThrottle in _classes(each) for each in site.api):
            for scope in self.rates:
                if scope not in (*self.seen, "anon", "user") and (throttle := self.read(ScopedRateThrottle, scope)):
                    self.views[throttle] = []
        why = (
            "your own throttling code may use it, so keep it"
            if unread
            else "no throttle class on any DRF view names it"
        )
        for scope, rate in self.rates.items():
            if rate is not None and scope not in self.seen:
                draft.left.append(f"The rate {quote(scope)} = {quote(rate)}: {why}.")

    def assume(self, endpoints: list[Endpoint]) -> None:
        """Our throttle has already taken the place of the site's, so only the rates tell what those were."""
        own = set(self.seen)
        if endpoints and any(self.rates.values()):
            self.draft.steps.append(
                "PolicyThrottle is already listed, so this file assumes that it replaced AnonRateThrottle, "
                "UserRateThrottle and ScopedRateThrottle. If it did not, put the old classes back and run init again."
            )
        for cls in STOCK if endpoints else ():
            if cls.scope in own:
                self.draft.steps.append(
                    f"Some views list {cls.__name__} themselves, so {cls.scope!r} is kept to those. "
                    "If it was a default class too, widen its routes."
                )
            elif cls.scope is None or self.rates.get(cls.scope):
                for endpoint in endpoints:
                    self.note(cls, endpoint)

    def note(self, cls: Any, endpoint: Endpoint) -> None:
        scope = None
        if issubclass(cls, ScopedRateThrottle):
            scope = endpoint.option(cls.scope_attr)
            if not scope or not isinstance(scope, str):
                return
        if throttle := self.read(cls, scope):
            self.views[throttle].append(endpoint)

    def read(self, cls: Any, scope: str | None) -> Throttle | None:
        """Let the class work out its own rate: it may have its own table or parser."""
        name = str(scope or cls.scope)
        throttle = cls.__new__(cls)
        if cls.THROTTLE_RATES is SimpleRateThrottle.THROTTLE_RATES:  # That is the setting as it was at import.
            throttle.THROTTLE_RATES = self.rates
        if scope or not getattr(cls, "rate", None):
            self.seen.add(name)
        try:
            throttle.__init__()
            if scope:
                throttle.scope = scope
                throttle.rate = throttle.get_rate()
            amount, seconds = throttle.parse_rate(throttle.rate)
            if amount is None:
                self.draft.left.append(f"The rate {quote(name)} is None, which is no limit.")
                return None
            rate = Rate.parse(f"{amount}/{_UNITS.get(seconds) or f'{seconds:.0f}s'}")
        except Exception as error:  # The site's code, or a rate that DRF cannot read either.
            if scope and scope not in throttle.THROTTLE_RATES:  # As on dj-rest-auth's views. There is nothing to carry.
                return None
            written = getattr(throttle, "rate", None)
            self.draft.left.append(f"The rate {quote(name)} = {quote(written)} of {cls.__name__}: {error!r}")
            return None
        found = Throttle(name, issubclass(cls, AnonRateThrottle), str(rate), str(throttle.rate))
        if scope:
            self.by_scope.add(found)
        return found


def _steps(site: SiteMap) -> Iterator[str]:
    defaults: Any = api_settings.DEFAULT_THROTTLE_CLASSES
    if stock := [cls.__name__ for cls in defaults if _is_stock(cls)]:
        yield f"In DEFAULT_THROTTLE_CLASSES, replace {', '.join(stock)} with {OURS}."
    elif site.api and not any(map(_is_ours, defaults)):
        yield f"Add {OURS} to DEFAULT_THROTTLE_CLASSES, so that users with a token are counted as users."
    if own := [each for each in site.api if _classes(each) != list(defaults) and any(map(_is_stock, _classes(each)))]:
        yield (
            f"These views list DRF's throttles themselves. Replace those with {OURS}, or users with a token "
            f"will be counted as anonymous: {some_paths(own)}."
        )


def carry_throttles(site: SiteMap, draft: Draft) -> list[str]:
    """Add a policy for each rate in use, and return their names."""
    draft.steps += _steps(site)
    reading = _Reading(site, draft)
    if dynamic := [each for each in site.api if _picks_at_run_time(each)]:
        draft.left.append(
            f"What these views choose at run time. Only their attributes were read: {some_paths(dynamic)}."
        )
    defaults: Any = api_settings.DEFAULT_THROTTLE_CLASSES
    usual = {each for each in site.api if _classes(each) == list(defaults)}
    names = []
    # A scope goes first, because its views find its policy by name.
    for throttle in sorted(reading.views, key=lambda each: each not in reading.by_scope):
        name = draft.claim(throttle.scope)
        views = reading.views[throttle]
        named = [each for each in site.api if name in as_names(each.option("throttle_scope"))]
        routes, exclude, wrong = site.cover(views, named, within=site.api if usual and usual.issubset(views) else ())
        if wrong:
            draft.left.append(misrouted(name, wrong))
        if not views:
            draft.steps.append(
                f"No view was found with the scope {quote(throttle.scope)}, so the policy {name} limits only code that "
                "names it. If the rate belonged to a throttle class, give the policy that class's routes."
            )
        why = f"From DRF's rate {quote(throttle.scope)}, {quote(throttle.written)}, which DRF reads as {throttle.rate}."
        if not routes:
            why += " It applies to the views with that throttle_scope."
        who = "anonymous" if throttle.anonymous else ""
        if draft.add(name, why, routes=routes, exclude=exclude, who=who, limits=[throttle.rate]):
            names.append(name)
    return names
