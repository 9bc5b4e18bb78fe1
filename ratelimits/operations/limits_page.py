"""The public page of limits. It tells of enforced policies only, and of no override or admin URL."""

import json
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from django.http import HttpResponseBase
from django.template import Engine, TemplateDoesNotExist
from django.template.loader import render_to_string
from django.utils.text import capfirst
from django.utils.translation import gettext as _

from ratelimits import lockout
from ratelimits.core import rates
from ratelimits.core.decision import Budget, Decision, Refusal
from ratelimits.core.orders import Verdict
from ratelimits.http.headers import add_headers, refusal_response
from ratelimits.models import LockoutRule
from ratelimits.operations.coverage import Covered, coverage, covers_site, sample_paths, whom_it_counts
from ratelimits.operations.simulation import pretend_request
from ratelimits.responses import Responder, iso_time
from ratelimits.rules.loading import RuleSet
from ratelimits.rules.policies import LivePolicy

_NOW = 1_893_456_000_000  # Fixed, so that the page changes only when the limits do.
_LIMIT = "X-RateLimit-Limit"
_REMAINING = "X-RateLimit-Remaining"
_RESET = "X-RateLimit-Reset"


# Our own, since a site that is all API may have no template engine.
_ENGINE = Engine(
    dirs=[str(Path(__file__).parents[1] / "templates")],
    libraries={"i18n": "django.templatetags.i18n", "markdown": "ratelimits.templatetags.ratelimits_markdown"},
)


def as_markdown(rules: RuleSet) -> str:
    return _ENGINE.render_to_string("ratelimits/limits_content.txt", _context(rules))


def as_html(rules: RuleSet) -> str:
    """The page's content, with no ``html`` or ``body`` around it."""
    return _ENGINE.render_to_string("ratelimits/limits_content.html", _context(rules))


def as_page(rules: RuleSet) -> str:
    context = {"content": as_html(rules)}
    try:
        return render_to_string("ratelimits/limits.html", context)  # The site may have its own.
    except TemplateDoesNotExist:
        return _ENGINE.render_to_string("ratelimits/limits.html", context)


def _context(rules: RuleSet) -> dict[str, Any]:
    found = coverage(rules.matcher)
    public = {}
    for policy in rules.policies.values():
        covered = found.by_policy[policy.name]
        outside = [row for row in covered if not row.in_admin]
        is_for_code = not (covered or policy.spec.routes)
        if policy.enforced and (outside or is_for_code):
            public[policy] = outside
    names = {policy.name for policy in public}

    policies = []
    for policy, endpoints in public.items():
        # Saying "every endpoint" is shorter than the list, and gives away no URL that was never published.
        if covers_site(policy.spec):
            endpoints = [row for row in found.rows if not row.in_admin and policy not in row.policies]
            lead = _("It covers every endpoint but:") if endpoints else _("It covers every endpoint.")
        else:
            lead = _("It covers:") if endpoints else ""
        policies.append((policy.spec, _facts(policy, names), lead, [str(row) for row in endpoints]))
    return {
        "policies": policies,
        "samples": _samples(rules, public) if public else [],
        "has_costs": any(policy.spec.cost for policy in public),
        "lockout": LockoutRule.current() if lockout.is_on() else None,
    }


def _rates(policy: LivePolicy, limits: tuple[rates.Rate, ...]) -> str:
    calendar = _("from the start of your plan, or else in UTC") if policy.plans else _("by the calendar, in UTC")
    windows = {
        rates.ROLLING: _("rolling window"),
        rates.SLIDING: _("sliding window"),
        rates.FIXED: _("window opens with the first request"),
        rates.CALENDAR: calendar,
        rates.BUCKET: _("refills steadily"),
        rates.AT_ONCE: _("requests in progress"),
    }
    return "; ".join(f"{rate.in_words()} ({windows[rate.window]})" for rate in limits) or _("unlimited")


def _facts(policy: LivePolicy, public: set[str]) -> list[str]:
    spec = policy.spec
    facts = [_("Limit: %s") % _rates(policy, spec.limits)]
    for tier, own in spec.tiers.items():
        facts.append(_("Tier %(tier)s: %(limits)s") % {"tier": tier, "limits": _rates(policy, own)})
    facts += map(capfirst, whom_it_counts(policy))
    if spec.cost:
        facts.append(_("How much a request counts depends on what it asks for"))
    if spec.count_refused:
        facts.append(_("Refused requests count too"))
    if replaced_by := [name for name in spec.replaced_by if name in public]:
        facts.append(_("Does not count requests that %s counts") % " / ".join(replaced_by))
    return facts


class Place(NamedTuple):
    policy: LivePolicy
    method: str = "GET"
    path: str = "/"


class _Sample:
    """What a responder writes for a made-up request. The page claims of a header only what this shows to be true."""

    routes = ""  # Where this responder answers, unless it is the usual one.
    is_like_usual = False  # Whether its headers need no explaining again.

    def __init__(self, responder: Responder, places: list[Place]) -> None:
        self.responder = responder
        self.policies = dict.fromkeys(place.policy for place in places)
        policy, method, path = max(places, key=lambda place: place.policy.spec.show_in_headers)
        self.request = pretend_request(method, sample_paths(path)[0])
        limit = policy.limits[0]
        wait = min(limit.rate.seconds or 1, 30) * 1000
        self.budget = Budget(policy.spec, limit.rate, "", limit.order, verdict=Verdict(used=1, reset_at=_NOW + wait))
        self.allowed = self.headers(self.budget)
        spent = replace(
            self.budget, verdict=Verdict(refused=True, used=limit.rate.capacity, wait=wait, reset_at=_NOW + wait)
        )
        refusal = Refusal.over_budget(spent, [spent], "0123456789abcdef" * 2, _NOW)
        decision = Decision(_NOW, [spent], refusal)
        self.refusal = refusal_response(responder, self.request, decision, refusal)
        add_headers(responder, self.request, decision, self.refusal)

    def headers(self, *budgets: Budget) -> dict[str, str]:
        """Of an allowed response."""
        response = HttpResponseBase()
        add_headers(self.responder, self.request, Decision(_NOW, list(budgets)), response)
        return {name: value for name, value in response.items() if name != "Content-Type"}

    def left_out(self) -> str:
        """The policies that the headers do not report."""
        return ", ".join(
            each.name for each in self.policies if not self.headers(replace(self.budget, policy=each.spec))
        )

    def meanings(self) -> list[str]:
        tight = self.budget
        meanings = []
        roomy = replace(tight, order=tight.order._replace(capacity=tight.limit + 9))
        sent = self.headers(roomy, tight, roomy)
        if (sent.get(_LIMIT), sent.get(_REMAINING)) == (str(tight.limit), str(tight.remaining)):
            meanings.append(_("X-RateLimit-Limit: the size of the limit that is closest to running out."))
            meanings.append(_("X-RateLimit-Remaining: how much of that limit is left."))
        for value, unit in (
            (str(tight.reset_ms // 1000), _("in Unix seconds")),
            (iso_time(tight.reset_ms), _("as an ISO 8601 time")),
            (str((tight.reset_ms - _NOW) // 1000), _("in seconds from now")),
        ):
            if self.allowed.get(_RESET) == value:
                meanings.append(_("X-RateLimit-Reset: when all of that limit is available again, %s.") % unit)
            if self.refusal.get(_RESET) == value:
                meanings.append(_("X-RateLimit-Reset on a refusal: when to try again, %s.") % unit)
        if self.allowed.keys() >= {"RateLimit", "RateLimit-Policy"}:
            meanings.append(_("RateLimit-Policy and RateLimit: each limit's size (q), and how much of it is left (r)."))
        return meanings

    def allowed_listing(self) -> str:
        return "\n".join(_lines(self.allowed))

    def refusal_listing(self) -> str:
        response = self.refusal
        body = response.text
        with suppress(ValueError):
            body = json.dumps(json.loads(body), indent=2, ensure_ascii=False)
        return "\n".join([f"HTTP/1.1 {response.status_code} {response.reason_phrase}", *_lines(response), "", body])


def _lines(headers: Any) -> list[str]:
    return [f"{name}: {value}" for name, value in headers.items()]


def _samples(rules: RuleSet, public: dict[LivePolicy, list[Covered]]) -> list[_Sample]:
    """One for each responder. The usual one, which answers in most places, is first."""
    places = defaultdict(list)
    for policy, rows in public.items():
        for row in rows:
            places[type(row.match.responder)].append(Place(policy, (row.methods or ["GET"])[0], row.url))
    if not places:
        return [_Sample(Responder(), [Place(policy) for policy in public])]
    responders = sorted(places, key=lambda each: -len(places[each]))
    usual, *others = samples = [_Sample(responder(), places[responder]) for responder in responders]
    for sample in others:
        responder = type(sample.responder)
        routes = [str(route) for route, each in rules.conf.responders.items() if each is responder]
        sample.routes = ", ".join(routes or dict.fromkeys(place.path for place in places[responder]))
        sample.is_like_usual = sample.allowed.keys() == usual.allowed.keys() and sample.meanings() == usual.meanings()
    return samples
