"""Responders: what a decision looks like over HTTP."""

import json
import math
import re
from contextlib import suppress
from datetime import timedelta
from functools import lru_cache
from http import HTTPStatus
from pathlib import Path
from typing import Any, ClassVar, Literal

from django.core.serializers.json import DjangoJSONEncoder
from django.http import HttpRequest, HttpResponse
from django.template import Context, Engine, TemplateDoesNotExist, loader
from django.utils import timezone
from django.utils.encoding import escape_uri_path
from django.utils.translation import gettext, gettext_noop

from ratelimits.core.decision import Budget, Decision, Refusal, as_datetime, fewest_left, whole_seconds

__all__ = ["IetfResponder", "JsonRpcResponder", "LaravelResponder", "Responder", "iso_time"]

_TITLES = {
    400: gettext_noop("Bad Request"),
    403: gettext_noop("Forbidden"),
    423: gettext_noop("Locked"),
    429: gettext_noop("Too Many Requests"),
    503: gettext_noop("Service Unavailable"),
}
_needs_no_escaping = re.compile(r"[A-Za-z0-9/_.-]*").fullmatch
_to_json = DjangoJSONEncoder(check_circular=False).encode


@lru_cache(maxsize=64)
def iso_time(milliseconds: int) -> str:
    """ISO 8601 in UTC, with milliseconds."""
    return f"{as_datetime(milliseconds // 1000 * 1000):%Y-%m-%dT%H:%M:%S}.{milliseconds % 1000:03}Z"


def _problem_to_json(body: dict[str, Any]) -> str:
    """In a flood only these two members change. Encoding the others anew would add a tenth to its cost."""
    request_id = _to_json(body.pop("requestId"))  # A site's responder may have put its own there.
    timestamp = body.pop("timestamp")
    return f'{_open_object(*body.items())}, "requestId": {request_id}, "timestamp": "{timestamp}"}}'


@lru_cache(maxsize=64)
def _open_object(*members: tuple[str, Any]) -> str:
    return _to_json(dict(members)).removesuffix("}")


def _title(status: int) -> str:
    return gettext(_TITLES.get(status) or HTTPStatus(status).phrase)


class Responder:
    """``X-RateLimit-*`` headers, and RFC 9457 problem JSON or a page for refusals.

    One instance serves many requests, and under ASGI it may run on the event loop: keep no state in it, and
    make no queries.
    """

    reset_format: ClassVar[Literal["unix", "iso", "seconds"]] = "unix"
    content_type: ClassVar[str] = "application/problem+json"
    template_name: ClassVar[str | None] = "ratelimits/refused.html"  # None sends browsers the JSON too.

    def shown(self, decision: Decision) -> Budget | None:
        """The budget that the headers describe."""
        if decision.refusal and decision.refusal.budget:
            return decision.refusal.budget
        if len(decision.budgets) == 1:
            [only] = decision.budgets
            return only if only.policy.show_in_headers else None
        visible = []
        rates = []  # Slots come back and faults are rare, so neither tells callers how to pace themselves.
        for budget in decision.budgets:
            if budget.policy.show_in_headers:
                visible.append(budget)
                if budget.rate.period and not budget.policy.counts_faults:
                    rates.append(budget)
        return fewest_left(rates or visible)

    def reset(self, decision: Decision, budget: Budget) -> str:
        moment = decision.reset_ms(budget) if decision.refusal else budget.verdict.reset_at
        if self.reset_format == "unix":
            return str((moment + 999) // 1000)
        return iso_time(moment) if self.reset_format == "iso" else str(whole_seconds(max(moment - decision.now_ms, 0)))

    def headers(self, request: HttpRequest, decision: Decision) -> dict[str, str]:
        """For each counted response, refusals too. Those get ``Retry-After`` and ``Cache-Control`` besides."""
        budget = self.shown(decision)
        if budget is None:
            return {}
        return {
            "X-RateLimit-Limit": str(budget.order.capacity),
            "X-RateLimit-Remaining": "0" if budget.verdict.refused else str(budget.remaining),
            "X-RateLimit-Reset": self.reset(decision, budget),
        }

    def body(self, request: HttpRequest, decision: Decision, refusal: Refusal) -> Any:
        """What a refusal says, as values for JSON."""
        return {
            "type": "about:blank",
            "title": refusal.title or _title(refusal.status),
            "status": refusal.status,
            "detail": refusal.message,
            "instance": request.path if _needs_no_escaping(request.path) else escape_uri_path(request.path),
            "code": refusal.code,
            "policy": refusal.policy,
            "requestId": refusal.request_id,
            "timestamp": iso_time(decision.now_ms),
        }

    def wants_page(self, request: HttpRequest) -> bool:
        if self.template_name and "text/html" in request.META.get("HTTP_ACCEPT", "")[:500]:
            with suppress(ValueError, LookupError):  # Django's parser raises on some junk.
                return request.get_preferred_type([self.content_type, "application/json", "text/html"]) == "text/html"
        return False

    def page(self, request: HttpRequest, decision: Decision, refusal: Refusal) -> str:
        context = {
            "request": request,
            "decision": decision,
            "refusal": refusal,
            "title": refusal.title or _title(refusal.status),
        }
        if refusal.wait_ms and refusal.wait_ms >= 60_000:  # The page shows no seconds, so round up.
            moment = as_datetime(decision.now_ms + refusal.wait_ms) + timedelta(seconds=59.999)
            context["retry_at"] = timezone.localtime(moment)
            if refusal.budget and not refusal.budget.policy.message:
                context["refusal"] = refusal.lasting(refusal.wait_ms, decision.now_ms, timezone.get_current_timezone())
        try:
            return loader.render_to_string(self.template_name or "", context)
        except TemplateDoesNotExist:  # A site that is all API may have no template engine.
            folder = str(Path(__file__).parent / "templates")
            engine = Engine(dirs=[folder], libraries={"i18n": "django.templatetags.i18n"})
            return engine.get_template(self.template_name or "").render(Context(context))

    def refuse(self, request: HttpRequest, decision: Decision, refusal: Refusal) -> HttpResponse:
        if self.wants_page(request):
            return HttpResponse(self.page(request, decision, refusal), status=refusal.status)
        body = self.body(request, decision, refusal)
        content = _problem_to_json(body) if type(self).body is Responder.body else _to_json(body)
        return HttpResponse(content.encode(), self.content_type, refusal.status)


class LaravelResponder(Responder):
    """The headers and body of Laravel's ``ThrottleRequests``."""

    content_type = "application/json"

    def headers(self, request: HttpRequest, decision: Decision) -> dict[str, str]:
        headers = super().headers(request, decision)
        if not (decision.refusal and decision.refusal.budget):
            headers.pop("X-RateLimit-Reset", None)
        return headers

    def body(self, request: HttpRequest, decision: Decision, refusal: Refusal) -> Any:
        return {"message": "Too Many Attempts." if refusal.status == 429 else refusal.message}


class JsonRpcResponder(Responder):
    """A JSON-RPC 2.0 error that echoes the call's id; for a batch, one for each call that has an id."""

    content_type = "application/json"
    template_name = None
    error_code: ClassVar[int] = -32000
    most_calls: ClassVar[int] = 100

    def body(self, request: HttpRequest, decision: Decision, refusal: Refusal) -> Any:
        data = {"code": refusal.code, "retryAfter": decision.retry_after, "requestId": refusal.request_id}
        error = {"code": self.error_code, "message": refusal.message, "data": data}

        def answer(call: object) -> dict[str, Any]:
            found = call.get("id") if isinstance(call, dict) else None
            usable = type(found) in (str, int) or (type(found) is float and math.isfinite(found))
            return {"jsonrpc": "2.0", "id": found if usable else None, "error": error}

        sent = None
        with suppress(Exception):  # Too large, already streamed, or not JSON: the id is then null.
            sent = json.loads(request.body)
        if isinstance(sent, list) and len(sent) <= self.most_calls:
            return [answer(call) for call in sent if isinstance(call, dict) and "id" in call] or answer(None)
        return answer(sent)


class IetfResponder(Responder):
    """``RateLimit-Policy`` and ``RateLimit``, as in draft-ietf-httpapi-ratelimit-headers-11."""

    def headers(self, request: HttpRequest, decision: Decision) -> dict[str, str]:
        budgets = [budget for budget in decision.budgets if budget.policy.show_in_headers or budget.refused]
        # A request with several values has a budget for each under one limit. The emptiest stands for them.
        limits = {(each.policy.name, each.rate): each for each in budgets}
        limits |= {(each.policy.name, each.rate): each for each in sorted(budgets, key=lambda each: -each.remaining)}
        names, policies, states = [name for name, _ in limits], [], []
        for budget in limits.values():
            name, rate = budget.policy.name, budget.rate
            if names.count(name) > 1:
                name = f"{name}/{rate.period or 'at-once'}"
            measure = f"w={rate.seconds}" if rate.period else 'qu="concurrent-requests"'
            wait = budget.wait_ms if budget.wait_ms > 0 else budget.reset_ms - decision.now_ms
            policies.append(f'"{name}";q={rate.amount};{measure}')
            states.append(f'"{name}";r={0 if budget.refused else budget.remaining};t={whole_seconds(max(wait, 0))}')
        return {"RateLimit-Policy": ", ".join(policies), "RateLimit": ", ".join(states)} if budgets else {}
