"""The public page of limits. It tells of enforced policies only, and of no override or admin URL."""

import json
from collections import defaultdict
from contextlib import suppress

from django.template.loader import render_to_string
from django.utils.safestring import mark_safe
from django.utils.translation import gettext as _

from ratelimits import lockout
from ratelimits.core import policies as fields
from ratelimits.core import rates
from ratelimits.core.decision import Budget, Decision, Refusal
from ratelimits.http.headers import add_headers, refusal_response
from ratelimits.models import LockoutRule
from ratelimits.operations.coverage import Covered, coverage
from ratelimits.operations.identity import pretend_request
from ratelimits.operations.markup import Code, Html, Markdown
from ratelimits.responses import Responder
from ratelimits.rules.loading import RuleSet
from ratelimits.rules.policies import LivePolicy

_SAMPLE_TIME = 1_893_456_000_000  # Fixed, so that the page changes only when the limits do.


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
        if any(not route.methods and route.path == "/**" for route in policy.spec.routes):
            own = [row for row in rows if not row.in_admin and policy not in row.policies]
            page.paragraph(_("It covers every endpoint but:") if own else _("It covers every endpoint."))
        elif own:
            page.paragraph(_("It covers:"))
        if own:
            page.items([Code(row) for row in own])
    if public:
        _responses(page, public)
    if lockout.is_on():
        rule = LockoutRule.current()
        page.heading(2, _("Sign-in lockout"))
        page.paragraph(
            _(
                "%(attempts)d wrong passwords in a row lock an account for %(minutes)d minutes. Until then a sign-in "
                "answers 423 with the code SIGN_IN_ACCOUNT_LOCKED and Retry-After, even with the right password."
            )
            % {"attempts": rule.max_failed_attempts, "minutes": rule.minutes}
        )
    return "\n\n".join(page) + "\n"


def _rates(limits: tuple[rates.Rate, ...]) -> str:
    windows = {
        rates.ROLLING: _("rolling window"),
        rates.SLIDING: _("sliding window"),
        rates.FIXED: _("window opens with the first request"),
        rates.CALENDAR: _("by the calendar, in UTC"),
        rates.BUCKET: _("refills steadily"),
        rates.AT_ONCE: _("requests in progress"),
    }
    return "; ".join(f"{rate.in_words()} ({windows[rate.window]})" for rate in limits) or _("unlimited")


def _describe(page: Markdown | Html, policy: LivePolicy, replaced_by: list[str]) -> None:
    spec = policy.spec
    parts = {
        "ip": _("address"),
        "user_or_ip": _("user (or address, without a credential)"),
        "api_key": _("API key"),
        "route": _("endpoint"),
    }
    per = " + ".join(parts.get(part, part.rpartition(":")[2]) for part in spec.per)
    facts = [
        _("Limit: %s") % _rates(spec.limits),
        *(_("Tier %(tier)s: %(limits)s") % {"tier": tier, "limits": _rates(own)} for tier, own in spec.tiers.items()),
        _("Counted per %s") % per if per else _("Counted for all callers together"),
        {
            fields.ANONYMOUS: _("Only for anonymous callers"),
            fields.SIGNED_IN: _("Only for signed-in users"),
            fields.API_KEY: _("Only for callers with an API key"),
        }.get(spec.who),
        {
            fields.SUCCESSES: _("Only successful requests count"),
            fields.FAILURES: _("Only failed requests count"),
            fields.BAD_CREDENTIALS: _("Only wrong credentials count"),
        }.get(spec.counts),
        spec.cost and _("A request may count as more than one"),
        _("Refused requests count too") if spec.count_refused else "",
        _("Does not count requests that %s counts") % " / ".join(replaced_by) if replaced_by else "",
    ]
    if spec.description:
        page.paragraph(spec.description)
    page.items([fact for fact in facts if fact])


def _responses(page: Markdown | Html, public: dict[LivePolicy, list[Covered]]) -> None:
    samples: dict[type[Responder], tuple[LivePolicy, str, str]] = {}
    for policy, rows in public.items():
        for row in rows:
            samples.setdefault(type(row.match.responder), (policy, (row.methods or ["GET"])[0], row.path))
    page.heading(2, _("Headers and refusals"))
    page.paragraph(
        _(
            "The headers of a counted response describe the limit with the fewest requests left: its size, what "
            "remains, and when it resets. A refusal comes at once, and the request has had no effect."
        )
    )
    for responder, (policy, method, path) in (samples or {Responder: (next(iter(public)), "GET", "/")}).items():
        page.paragraph(_("A refusal of %s looks like this:") % f"{method} {path}")
        page.listing(_sample(responder(), policy, method, path))
    page.heading(2, _("How to back off"))
    page.items(
        [
            _("After a 429, wait for the seconds in Retry-After. That is long enough, and retrying sooner is no use."),
            _("Add a short random delay, so that your workers do not all come back together."),
            _("A 429 without Retry-After asks for more than the limit can ever hold. Split the request."),
            _("Slow down as the remaining count nears zero."),
        ]
    )


def _sample(responder: Responder, policy: LivePolicy, method: str, path: str) -> str:
    """A refusal as the site's own responder writes it."""
    limit = policy.limits[0]
    wait = min(limit.rate.seconds or 1, 30) * 1000
    budget = Budget(policy.spec, limit.rate, "", limit.order, 1, 0, wait, _SAMPLE_TIME + wait, 0)
    refusal = Refusal.over_budget(budget, [budget], "0123456789abcdef" * 2)
    decision, request = Decision(_SAMPLE_TIME, [budget], refusal), pretend_request(method, path)
    response = refusal_response(responder, request, decision, refusal)
    add_headers(responder, request, decision, response)
    body = response.text
    with suppress(ValueError):
        body = json.dumps(json.loads(body), indent=2, ensure_ascii=False)
    headers = [f"{name}: {value}" for name, value in response.items()]
    return "\n".join([f"HTTP/1.1 {response.status_code} {response.reason_phrase}", *headers, "", body])
