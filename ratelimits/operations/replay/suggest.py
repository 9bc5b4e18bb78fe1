"""Limits that leave a log's ordinary callers room, and catch its outliers."""

import re
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from typing import NamedTuple

from ratelimits.core.errors import InvalidValue
from ratelimits.core.policies import ENFORCE, SHADOW
from ratelimits.core.routes import METHODS
from ratelimits.core.translation import gettext as _
from ratelimits.engine.activity_documents import HOUR, MINUTE
from ratelimits.models import Policy
from ratelimits.operations.replay.traffic import Page, Traffic
from ratelimits.operations.scaffold.draft import Draft
from ratelimits.operations.scaffold.routes import SiteMap
from ratelimits.operations.scaffold.sign_in import resets_or_signs_up, signs_in

FEWEST_CALLERS = 10
FEWEST_REQUESTS = 100
HEADROOM = 3
_MOST_CALLERS = 20_000
_MOST_ROUTES = 2000
_ID_SEGMENT = re.compile(r"/(?:\d+|[^/]*(?:\d{3}|-[\da-f]{12})[^/]*)(?=/|$)")
_ROUND = [step * 10**power for power in range(12) for step in (10, 15, 20, 30, 50, 60)]


class Figure(NamedTuple):
    amount: int
    rate: str
    refused: set[str]
    evidence: str


@dataclass
class Peaks:
    """The most requests that each caller made in one period, which is counted in 60 steps."""

    period: int
    _steps: deque[tuple[int, dict[str, int]]] = field(default_factory=deque)
    _live: Counter[str] = field(default_factory=Counter)
    _peaks: Counter[str] = field(default_factory=Counter)
    _nameless: Counter[int] = field(default_factory=Counter)  # The quieter callers' peaks, once there are too many.

    def add(self, caller: str, now: int) -> None:
        steps = self._steps
        live = self._live
        step = now * 60 // self.period
        if not steps or steps[-1][0] != step:
            steps.append((step, defaultdict(int)))
            while steps[0][0] <= step - 60:
                for each, requests in steps.popleft()[1].items():
                    if left := live.pop(each) - requests:
                        live[each] = left
        steps[-1][1][caller] += 1
        used = live[caller] = live.get(caller, 0) + 1
        if used > self._peaks.get(caller, 0):
            self._peaks[caller] = used
            if len(self._peaks) > _MOST_CALLERS + 2 * len(live):
                gone = sorted(self._peaks.keys() - live.keys(), key=self._peaks.__getitem__)
                for each in gone[: -_MOST_CALLERS // 2]:
                    self._nameless[self._peaks.pop(each)] += 1

    @property
    def callers(self) -> int:
        return len(self._peaks) + self._nameless.total()

    def figure(self, least: int) -> Figure:
        """The quietest 90% are ordinary. So is each next caller, up to 99%, whom the limit so far would allow."""
        peaks = sorted([*self._peaks.values(), *self._nameless.elements()])
        ordinary = 0
        amount = peaks[-len(peaks) // 10 - 1]
        for peak in peaks[: len(peaks) - len(peaks) // 100]:
            if peak <= amount:
                ordinary = peak
                amount = max(amount, _ROUND[bisect_left(_ROUND, max(HEADROOM * peak, least))])
        rate = f"{amount}/{'min' if self.period == MINUTE else 'hour'}"
        over = {caller: peak for caller, peak in self._peaks.most_common() if peak > amount}
        values = {"most": bisect_right(peaks, ordinary), "all": len(peaks), "peak": ordinary, "over": len(over)}
        values["median"] = peaks[len(peaks) // 2]
        text = _("%(most)d of %(all)d callers peaked at %(peak)d or fewer (median: %(median)d). Refused: %(over)d.")
        named = [_("%(caller)s reached %(peak)d.", caller=caller, peak=over[caller]) for caller in [*over][:5]]
        return Figure(amount, rate, {*over}, " ".join([f"{rate}:", text % values, *named]))


def _route(page: Page) -> str:
    """A path that is not in the URLconf is known by its segments other than ids."""
    if page.match.endpoint:
        return page.match.route
    path = _ID_SEGMENT.sub("/{id}", page.request.path_info).removesuffix("/")
    return f"{page.match.route.partition(' ')[0]} {path or '/'}"


def suggest(traffic: Traffic) -> Draft:
    minute = Peaks(MINUTE)
    hour = Peaks(HOUR)
    routes: dict[str, Peaks] = {}
    for now, address, page, status in traffic:
        minute.add(address.caller, now)
        hour.add(address.caller, now)
        if (route := _route(page)) in routes:
            routes[route].add(address.caller, now)
        elif page.match.endpoint or (status < 400 and len(routes) < _MOST_ROUTES):
            routes.setdefault(route, Peaks(MINUTE)).add(address.caller, now)
    requests = traffic.logs.requests - traffic.left_out
    if minute.callers < FEWEST_CALLERS or requests < FEWEST_REQUESTS:
        message = _(
            "There is too little traffic to suggest limits (requests: %(requests)d, callers: %(callers)d). It takes at "
            "least 100 requests from 10 callers. If the log shows a proxy's address, check TRUSTED_PROXY_COUNT."
        )
        raise InvalidValue(message % {"requests": requests, "callers": minute.callers})

    site = SiteMap()
    draft = Draft()
    # Importing the file must not put an enforced policy in shadow mode.
    draft.taken.update(policy.name.lower() for policy in Policy.objects.filter(mode=ENFORCE))
    ceiling = minute.figure(60)
    figures = [ceiling]
    hourly = hour.figure(10 * ceiling.amount)
    if traffic.logs.last_ms - traffic.logs.first_ms >= HOUR and hourly.amount < 60 * ceiling.amount:
        figures.append(hourly)
    why = " ".join(each.evidence for each in figures)
    limits = [each.rate for each in figures]
    draft.add(draft.claim("site-wide"), why, mode=SHADOW, routes=["/**"], per=["ip"], limits=limits)
    for route, peaks in sorted(routes.items()):
        method, path = route.split(" ", 1)
        if peaks.callers < FEWEST_CALLERS or method not in METHODS:
            continue
        figure = peaks.figure(30 if method == "GET" else 10)
        views = [each for each in site.endpoints if each.path == path]
        takes_passwords = method == "POST" and any(signs_in(view) or resets_or_signs_up(view) for view in views)
        # A flood of writes needs a tighter limit even if the site's would catch it.
        caught = figure.refused - ceiling.refused if method == "GET" else figure.refused
        if (caught or takes_passwords) and 2 * figure.amount <= ceiling.amount:
            name = draft.claim("-".join(re.findall(r"\w+", route.lower())))
            covering = [f"{method} {each}" for each in site.cover(views).routes or [path]]
            why = f"{route}, {figure.evidence}"
            draft.add(name, why, mode=SHADOW, routes=covering, per=["ip"], limits=[figure.rate])
    return draft
