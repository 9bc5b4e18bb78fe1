"""The 429 and the limit headers of one operation in an OpenAPI schema."""

import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from django.http import HttpResponseBase
from django.utils.translation import gettext, gettext_noop

from ratelimits.conf import has_middleware
from ratelimits.core.decision import Budget, Decision, Refusal
from ratelimits.core.orders import Verdict
from ratelimits.http.headers import REQUEST_ID_HEADER, add_headers, refusal_response
from ratelimits.responses import Responder
from ratelimits.rules.cache import get_rules
from ratelimits.rules.matching import RouteMatch
from ratelimits.utils.urlconf import Endpoint

_MEANINGS = {
    "Retry-After": gettext_noop("Seconds to wait. Absent if the request costs more than the limit."),
    "X-RateLimit-Limit": gettext_noop("The size of the budget with the fewest left."),
    "X-RateLimit-Remaining": gettext_noop("What is left of that budget."),
    REQUEST_ID_HEADER: gettext_noop("The id of this refusal, to quote to the site's support."),
    "RateLimit-Policy": gettext_noop("The limits that counted the request."),
    "RateLimit": gettext_noop("What is left of each limit, and the seconds until it resets."),
}
_RESET_MEANINGS = {
    "unix": gettext_noop("When that budget resets or, on a refusal, when to retry, in Unix seconds."),
    "iso": gettext_noop("When that budget resets or, on a refusal, when to retry, in ISO 8601."),
    "seconds": gettext_noop("When that budget resets or, on a refusal, when to retry, in seconds from now."),
}
_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string"}


def document(
    responses: dict[Any, Any], endpoint: Endpoint, method: str, too_many: str | int, register: Callable[[str, Any], Any]
) -> None:
    """``too_many`` is 429 as this schema writes it. ``register`` makes a schema of a body's name and shape."""
    rules, naming = get_rules(), endpoint.naming(method)
    request = endpoint.pretend_request(method, endpoint.path)
    match = RouteMatch(rules.matcher, request, naming.scopes)
    budgets = [
        Budget(
            policy.spec,
            limit.rate,
            "",
            limit.order,
            verdict=Verdict(used=limit.rate.capacity, wait=1000, reset_at=1000),
        )
        for policy in match.policies
        if policy.enforced
        for limit in policy.limits
    ]
    if not budgets or not (naming.throttled or naming.required or has_middleware()):
        return

    # The responder is asked to answer a made-up request, so a site's own is described as well as ours.
    responder = match.responder
    spent = [replace(budgets[0], verdict=budgets[0].verdict._replace(refused=True)), *budgets[1:]]
    refusal = Refusal.over_budget(spent[0], spent, "f" * 32, 0)
    decision = Decision(0, spent, refusal)
    refused = refusal_response(responder, request, decision, refusal)
    add_headers(responder, request, decision, refused)
    allowed = HttpResponseBase()
    add_headers(responder, request, Decision(0, budgets), allowed)

    if too_many not in responses:
        media_type = refused["Content-Type"].partition(";")[0]
        body = _shape(json.loads(refused.content)) if media_type.endswith("json") else {"type": "string"}
        name = f"RateLimit{type(responder).__name__.removesuffix('Responder')}Refusal"
        content = {media_type: {"schema": register(name, body)}}
        responses[too_many] = {"description": gettext("Too many requests."), "content": content}
    for status, response in list(responses.items()):
        if "$ref" not in response and (headers := _headers(refused if status == too_many else allowed, responder)):
            # A copy: the site may have given one dict to many operations.
            responses[status] = response | {"headers": headers | response.get("headers", {})}


def _headers(response: HttpResponseBase, responder: Responder) -> dict[str, Any]:
    headers: dict[str, Any] = {}
    for name, value in response.items():
        if name not in ("Content-Type", "Cache-Control"):
            headers[name] = {"schema": {"type": "integer" if value.isdigit() else "string"}}
            meaning = _RESET_MEANINGS[responder.reset_format] if name == "X-RateLimit-Reset" else _MEANINGS.get(name)
            if meaning:
                headers[name]["description"] = gettext(meaning)
    return headers


def _shape(value: Any) -> dict[str, Any]:
    if isinstance(value, dict):
        return {"type": "object", "properties": {name: _shape(item) for name, item in value.items()}}
    if isinstance(value, list):
        return {"type": "array", "items": _shape(value[0]) if value else {}}
    return {} if value is None else {"type": _TYPES[type(value)]}
