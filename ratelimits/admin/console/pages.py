"""What each page of the console shows."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from inspect import unwrap
from typing import Any
from uuid import uuid4

from django import forms
from django.core.paginator import Paginator
from django.http import HttpRequest
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy

from ratelimits.admin.console.actions import OverrideForm
from ratelimits.admin.console.charts import chart, sparklines
from ratelimits.checks import all_findings, is_failure
from ratelimits.core.errors import InvalidValue
from ratelimits.core.policies import SHADOW
from ratelimits.core.routes import METHODS
from ratelimits.engine.activity_documents import MOST_CALLERS, Refused
from ratelimits.operations.activity import SPANS, Activity, Tally, by_uid, describe
from ratelimits.operations.budgets import Stores, bans_in_force
from ratelimits.operations.coverage import CREDENTIALS, coverage
from ratelimits.operations.explain import explain
from ratelimits.operations.identity import current_rules, find_policy, without_secret
from ratelimits.operations.limits_page import as_html
from ratelimits.operations.overrides import in_words, overridable
from ratelimits.operations.quotas import QuotaUsage
from ratelimits.operations.sign_in_activity import SignInActivity, is_logged
from ratelimits.operations.sign_in_log import MOST_EVENTS, sign_in_log, with_accounts
from ratelimits.operations.status import status
from ratelimits.operations.usage import Usage, subject_for_url
from ratelimits.rules.cache import get_rules
from ratelimits.rules.overrides import RATE
from ratelimits.rules.policies import LivePolicy
from ratelimits.views import limits_page

Context = dict[str, Any]
_POLICIES_ON_A_PAGE, _ENDPOINTS_ON_A_PAGE = 50, 200
_CALLERS_ON_A_PAGE, _BUDGETS_ON_A_PAGE = 25, 50
_MOST_SUBJECTS = 10


def _page(request: HttpRequest, name: str, rows: Any, size: int) -> Any:
    """Of one of a page's lists. The query's ``list`` says which of them its ``p`` turns."""
    return Paginator(rows, size).get_page(request.GET.get("p") if request.GET.get("list") == name else 1)


def _refusals(request: HttpRequest, name: str, records: list[Refused]) -> Any:
    page = _page(request, name, records, _CALLERS_ON_A_PAGE)
    page.object_list = describe(get_rules(), page.object_list)
    return page


def activity_page(request: HttpRequest) -> Context:
    rules = current_rules()
    only = find_policy(rules, name) if (name := request.GET.get("policy")) else None
    span = SPANS.get(request.GET.get("last", ""), SPANS["hour"])
    found = Activity(by_uid(rules, only), span, whole_site=not only)
    rows = dict(found.policies)
    for policy in rules.policies.values():  # A shadow that has met nobody is news too.
        if policy.spec.mode == SHADOW:
            rows.setdefault(policy, Tally())
    page = _page(request, "policies", list(rows.items()), _POLICIES_ON_A_PAGE)
    lines = {} if only else sparklines(each for each, _tally in page if isinstance(each, LivePolicy))
    context = {
        "activity": found,
        "only": only,
        "spans": SPANS,
        "chart": chart(found.series, "chart", str(span.label)),
        "peak": max(map(sum, found.series)),
        "steps": [(time, point) for time, point in zip(found.times, found.series, strict=True) if any(point)],
        "page": page,
        "rows": [(each, tally, isinstance(each, LivePolicy) and lines.get(each.pk)) for each, tally in page],
        "most_refused": _refusals(request, "most", found.most_refused),
        "recent": _refusals(request, "recent", found.recent),
        "bans": _page(request, "bans", bans_in_force(rules, only), _CALLERS_ON_A_PAGE),
        "most_kept": MOST_CALLERS,
        "notes": Stores().notes,
    }
    if not only and is_logged() and request.user.has_perm("ratelimits.view_signinevent"):
        sign_ins = SignInActivity(span, _CALLERS_ON_A_PAGE)
        words = _("%(allowed)s succeeded, %(refused)s failed")
        context["sign_ins"] = sign_ins
        context["sign_in_chart"] = chart(sign_ins.series, "chart", _("Sign-ins"), words)
        context["sign_in_peak"] = max(map(sum, sign_ins.series))
    return context


class QuotaForm(forms.Form):
    policy = forms.CharField(label=gettext_lazy("Quota"), widget=forms.Select)
    q = forms.CharField(label=gettext_lazy("Customer"), required=False, max_length=255)
    on = forms.DateField(
        label=gettext_lazy("A day in an earlier period"), required=False, widget=forms.DateInput({"type": "date"})
    )


def quotas_page(request: HttpRequest) -> Context:
    rules = current_rules()
    names = [policy.name for policy in rules.policies.values() if policy.is_durable]
    name = request.GET.get("policy") or min(names, default="")
    if not name:
        return {}
    form = QuotaForm(request.GET.dict() | {"policy": name}, label_suffix="")
    form.fields["policy"].widget.choices = [(each, each) for each in sorted({*names, name})]
    if not form.is_valid():
        return {"form": form}
    usage = QuotaUsage(rules, name, form.cleaned_data["on"], form.cleaned_data["q"])
    page = _page(request, "customers", usage.totals, _BUDGETS_ON_A_PAGE)
    customers = list(usage.customers(page))
    stores = Stores(rules)
    stores.read([customer.gauge for customer in customers if customer.gauge])
    return {"form": form, "page": page, "customers": customers, "notes": filter(None, [stores.outage])}


def _without_keys(text: str) -> str:
    return " ".join(without_secret(each, with_user=True) for each in text.split()[:_MOST_SUBJECTS])


def form_values(request: HttpRequest) -> Context:
    """For Look up and Explain, whose forms are shown again with what was typed, but with no API key."""
    given: dict[str, Any] = (request.POST or request.GET).dict()
    for name in ("q", "caller"):
        with suppress(InvalidValue):
            given[name] = _without_keys(given.pop(name, ""))
    return {"given": given, "methods": METHODS, "credentials": CREDENTIALS}


def subject_to_open(request: HttpRequest) -> str:
    """What to put in the URL of Look up. Empty if that is right already."""
    if typed := request.POST.get("q", "").strip():
        return subject_for_url(typed)
    subject = without_secret(text := request.GET.get("q", ""), with_user=True)
    return "" if subject == text else subject


def _reach(subject: str) -> str:
    """Whom an override for this subject applies to."""
    kind, _colon, value = subject.partition(":")
    words = {
        "user": _("This applies to the user %(value)s only, from any address."),
        "api_key": _("This applies to every request that is made with this API key."),
        "ip": _("This applies to everyone who connects from %(value)s, whether or not they are signed in."),
    }.get(kind, _("This applies to everyone whose %(kind)s is %(value)s."))
    return words % {"kind": kind, "value": value}


def _sign_in_log(request: Any, usage: Usage) -> Iterator[tuple[Any, ...]]:
    if request.user.has_perm("ratelimits.view_signinevent"):
        for number, (title, events) in enumerate(sign_in_log(usage.who).items()):
            name = f"log{number}"
            page = _page(request, name, events, _CALLERS_ON_A_PAGE)
            yield name, title, page, with_accounts(page)


def usage_page(request: HttpRequest) -> Context:
    if not (text := request.GET.get("q", "").strip()):
        return {}
    usage = Usage(text)
    subject = overridable(get_rules(), usage.who)
    both = {"subject": subject, "q": text}
    refusing = next((gauge.policy.name for gauge in usage.gauges if gauge.policy.enforced and gauge.wait), "")
    return {
        "usage": usage,
        "notes": usage.notes,
        "sign_in_log": list(_sign_in_log(request, usage)),
        "most_events": MOST_EVENTS,
        "budgets": _page(request, "budgets", usage.gauges, _BUDGETS_ON_A_PAGE),
        "refusals": _refusals(request, "recent", usage.refusals),
        "also_reset": sorted({gauge.name for gauge in usage.to_reset if gauge.shared}),
        "reach": _reach(subject),
        "overrides": [(each, in_words(each)) for each in usage.overrides],
        "subject": subject,
        "grant_id": uuid4(),  # So that a form that is sent twice adds once.
        # A rate is seldom meant for all policies, and a block is seldom meant for one.
        "override_forms": [OverrideForm(request, RATE, policy=refusing, **both), OverrideForm(request, "", **both)],
    }


def explain_page(request: HttpRequest) -> Context:
    given = request.POST or request.GET
    if not (path := given.get("path", "").strip()):
        return {}
    subjects = _without_keys(given.get("caller", "")).split()
    if address := given.get("address", "").strip():
        subjects.append(f"ip:{address.removeprefix('ip:')}")
    details = {name: given.get(name, "") for name in ("credential", "headers", "body")}
    found = explain(given.get("method", "GET"), path, *subjects, **details)
    return {"explanation": found, "needed": {each.field for each in found.missing}, "notes": found.notes}


def coverage_page(request: HttpRequest) -> Context:
    found = coverage(current_rules().matcher)
    rows = sorted(found.rows, key=lambda row: (row.in_admin, row.is_limited, row.is_limited_for_all))
    own = [row for row in rows if not row.in_admin]
    page = Paginator(rows if "admin" in request.GET else own, _ENDPOINTS_ON_A_PAGE).get_page(request.GET.get("p"))
    extents = Counter(row.is_limited + row.is_limited_for_all for row in own)
    return {"coverage": found, "page": page, "unlimited": extents[0], "partly": extents[1], "limited": extents[2]}


def docs_page(request: HttpRequest) -> Context:
    rules = current_rules()
    published = [row for row in coverage(rules.matcher).rows if unwrap(row.endpoint.view) is unwrap(limits_page)]
    return {"public_page": as_html(rules), "published": published}


def status_page(request: HttpRequest) -> Context:
    return {"facts": status(request), "findings": [(each, is_failure(each)) for each in all_findings()]}
