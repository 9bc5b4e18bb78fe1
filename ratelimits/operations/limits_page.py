"""The public page of limits. It tells of enforced policies only, and of no override or admin URL."""

import json
import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from typing import Any

from django.http import HttpResponseBase
from django.template.loader import render_to_string
from django.utils.safestring import mark_safe
from django.utils.text import capfirst
from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from ratelimits import lockout
from ratelimits.core import rates
from ratelimits.core.decision import Budget, Decision, Refusal
from ratelimits.http.headers import add_headers, refusal_response
from ratelimits.models import LockoutRule
from ratelimits.operations.coverage import Covered, coverage, covers_site, whom_it_counts
from ratelimits.operations.markup import Code, Html, Markdown
from ratelimits.operations.simulation import pretend_request
from ratelimits.responses import Responder, iso_time
from ratelimits.rules.loading import RuleSet
from ratelimits.rules.policies import LivePolicy

_NOW = 1_893_456_000_000  # Fixed, so that the page changes only when the limits do.
_LIMIT, _REMAINING, _RESET = "X-RateLimit-Limit", "X-RateLimit-Remaining", "X-RateLimit-Reset"


def as_markdown(rules: RuleSet) -> str:
    return _write(Markdown(), rules)


def as_html(rules: RuleSet) -> str:
    """The page's content, with no ``html`` or ``body`` around it."""
    return mark_safe(_write(Html(), rules))


def as_page(rules: RuleSet) -> str:
    return render_to_string("ratelimits/limits.html", {"content": as_html(rules)})


def _write(page: Markdown | Html, rules: RuleSet) -> str:
    rows = coverage(rules.matcher).rows
    covered = defaultdict(list)
    for row in rows:
        for policy in row.policies:
            covered[policy].append(row)
    public = {}
    for policy in rules.policies.values():
        outside = [row for row in covered[policy] if not row.in_admin]
        if policy.enforced and (outside or not (covered[policy] or policy.spec.routes)):  # Code may charge it.
            public[policy] = outside
    names = {policy.name for policy in public}

    page.heading(1, _("Rate limits"))
    page.paragraph(
        _("A request counts against every limit that covers it, and is refused if any of them is used up.")
        if public
        else _("No rate limits are in force.")
    )
    for policy, own in public.items():
        page.heading(2, policy.name)
        _describe(page, policy, [name for name in policy.spec.replaced_by if name in names])
        # Saying "every endpoint" is shorter than the list, and gives away no URL that was never published.
        if covers_site(policy.spec):
            own = [row for row in rows if not row.in_admin and policy not in row.policies]
            page.paragraph(_("It covers every endpoint but:") if own else _("It covers every endpoint."))
        elif own:
            page.paragraph(_("It covers:"))
        if own:
            page.items([Code(row) for row in own])
    if public:
        _responses(page, rules, public)
    if lockout.is_on():
        _lockout(page, LockoutRule.current())
    return "\n\n".join(page) + "\n"


def _lockout(page: Markdown | Html, rule: LockoutRule) -> None:
    duration = ngettext("%d minute", "%d minutes", rule.minutes) % rule.minutes
    sentences = [
        ngettext(
            "%(count)d wrong password locks an account for %(duration)s.",
            "%(count)d wrong passwords in a row lock an account for %(duration)s.",
            rule.max_failed_attempts,
        )
        % {"count": rule.max_failed_attempts, "duration": duration},
        _("Until then a sign-in gets the status 423 and a Retry-After header, even with the right password."),
        _("A browser that you have signed in from before is counted by itself.") if rule.trust_devices else "",
    ]
    page.heading(2, _("Sign-in lockout"))
    page.paragraph(" ".join(filter(None, sentences)))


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


def _describe(page: Markdown | Html, policy: LivePolicy, replaced_by: list[str]) -> None:
    spec = policy.spec
    facts = [
        _("Limit: %s") % _rates(policy, spec.limits),
        *(
            _("Tier %(tier)s: %(limits)s") % {"tier": tier, "limits": _rates(policy, own)}
            for tier, own in spec.tiers.items()
        ),
        *map(capfirst, whom_it_counts(policy)),
        spec.cost and _("How much a request counts depends on what it asks for"),
        _("Refused requests count too") if spec.count_refused else "",
        _("Does not count requests that %s counts") % " / ".join(replaced_by) if replaced_by else "",
    ]
    if spec.description:
        page.paragraph(spec.description)
    page.items([fact for fact in facts if fact])


class _Sample:
    """What a responder writes for a made-up request. The page claims of a header only what this shows to be true."""

    def __init__(self, responder: Responder, policy: LivePolicy, method: str, path: str) -> None:
        self.responder = responder
        self.request = pretend_request(method, re.sub(r"\{[\w-]+\}|\*\*", "1", path))
        limit = policy.limits[0]
        wait = min(limit.rate.seconds or 1, 30) * 1000
        self.budget = Budget(policy.spec, limit.rate, "", limit.order, 0, limit.rate.capacity - 1, 0, _NOW + wait, 0)
        self.allowed = self.headers(self.budget)
        spent = replace(self.budget, refused=1, remaining=0, wait_ms=wait)
        refusal = Refusal.over_budget(spent, [spent], "0123456789abcdef" * 2)
        decision = Decision(_NOW, [spent], refusal)
        self.refusal = refusal_response(responder, self.request, decision, refusal)
        add_headers(responder, self.request, decision, self.refusal)

    def headers(self, *budgets: Budget) -> dict[str, str]:
        """Of an allowed response."""
        add_headers(self.responder, self.request, Decision(_NOW, list(budgets)), response := HttpResponseBase())
        return {name: value for name, value in response.items() if name != "Content-Type"}

    def reports(self, policy: LivePolicy) -> bool:
        return bool(self.headers(replace(self.budget, policy=policy.spec)))

    def meanings(self) -> list[str]:
        tight, meanings = self.budget, []
        roomy = replace(tight, order=tight.order._replace(capacity=tight.limit + 9), remaining=tight.limit + 8)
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

    def listing(self) -> str:
        response, body = self.refusal, self.refusal.text
        with suppress(ValueError):
            body = json.dumps(json.loads(body), indent=2, ensure_ascii=False)
        return "\n".join([f"HTTP/1.1 {response.status_code} {response.reason_phrase}", *_lines(response), "", body])


def _lines(headers: Any) -> list[str]:
    return [f"{name}: {value}" for name, value in headers.items()]


def _responses(page: Markdown | Html, rules: RuleSet, public: dict[LivePolicy, list[Covered]]) -> None:
    places = defaultdict(list)
    for policy, rows in public.items():
        for row in rows:
            places[type(row.match.responder)].append((policy, (row.methods or ["GET"])[0], row.url))
    page.heading(2, _("Headers and refusals"))
    page.paragraph(_("A request over a limit is refused at once with the status 429, and is not carried out."))
    usual = None
    for responder in sorted(places, key=lambda each: -len(places[each])) or [Responder]:
        own = places[responder] or [(policy, "GET", "/") for policy in public]
        sample = _Sample(responder(), *max(own, key=lambda place: place[0].spec.show_in_headers))
        if usual:
            routes = [str(route) for route, each in rules.conf.responders.items() if each is responder]
            page.heading(
                3, _("Different responses for %s") % ", ".join(routes or dict.fromkeys(place[2] for place in own))
            )
        if not sample.allowed:
            page.paragraph(_("An allowed response has no headers about the limits."))
        elif not usual or (list(sample.allowed), sample.meanings()) != (list(usual.allowed), usual.meanings()):
            page.paragraph(_("An allowed response has headers like these:"))
            page.listing("\n".join(_lines(sample.allowed)))
            if meanings := sample.meanings():
                page.items(meanings)
            if hidden := dict.fromkeys(place[0].name for place in own if not sample.reports(place[0])):
                text = _("The headers leave out these limits, which can refuse a request without warning: %s.")
                page.paragraph(text % ", ".join(hidden))
        page.paragraph(_("A refusal of %s looks like this:") % f"{sample.request.method} {sample.request.path}")
        page.listing(sample.listing())
        usual = usual or sample
    advice = [
        _("After a 429, wait for the seconds in Retry-After before you try again."),
        _("Add a short random delay, so that your workers do not all come back together."),
    ]
    if any(policy.spec.cost for policy in public):
        advice.append(_("A 429 without Retry-After asks for more than the limit can ever hold. Split the request."))
    page.heading(2, _("How to back off"))
    page.items(advice)
