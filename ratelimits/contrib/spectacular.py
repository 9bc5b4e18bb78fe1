"""Adds the 429 and the limit headers to each limited operation in drf-spectacular's schema."""

import json
from dataclasses import replace
from functools import lru_cache, wraps
from typing import Any

from django.http import HttpRequest, HttpResponseBase
from django.urls import ResolverMatch
from drf_spectacular.openapi import AutoSchema
from drf_spectacular.plumbing import ResolvedComponent

from ratelimits.conf import has_middleware
from ratelimits.core.decision import Budget, Decision, Refusal
from ratelimits.http.headers import add_headers, refusal_response
from ratelimits.responses import Responder
from ratelimits.rules.cache import get_rules
from ratelimits.rules.matching import RouteMatch
from ratelimits.utils.urlconf import Endpoint, all_endpoints

_MEANINGS = {
    "Retry-After": "Seconds to wait. Absent if the request costs more than the limit.",
    "X-RateLimit-Limit": "The size of the budget with the fewest left.",
    "X-RateLimit-Remaining": "What is left of that budget.",
    "X-RateLimit-Reset": "When that budget resets or, on a refusal, when to retry",
    "RateLimit-Policy": "The limits that counted the request.",
    "RateLimit": "What is left of each limit, and the seconds until it resets.",
}
_RESET_FORMATS = {"unix": ", in Unix seconds.", "iso": ", in ISO 8601.", "seconds": ", in seconds from now."}
_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string"}


def install() -> None:
    """Wrap the method that every schema class inherits, so that a site's own class and hooks need no change."""
    original = AutoSchema.get_operation

    @wraps(original)
    def get_operation(self: Any, *args: Any, **kwargs: Any) -> Any:
        if operation := original(self, *args, **kwargs):
            _document(self, operation["responses"])
        return operation

    AutoSchema.get_operation = get_operation  # type: ignore[method-assign]


@lru_cache(maxsize=1)
def _endpoints(registry: object) -> dict[str, Endpoint]:
    """By their patterns as drf-spectacular joins them. Each schema has a new registry, and so reads them anew."""
    return {"".join(str(part.pattern) for part in each.chain): each for each in reversed(list(all_endpoints()))}


def _document(schema: Any, responses: dict[str, Any]) -> None:
    rules, endpoint = get_rules(), _endpoints(schema.registry).get(schema.path_regex)
    if endpoint is None or not rules.enabled:
        return
    naming = endpoint.naming(schema.method)
    request = HttpRequest()
    request.method, request.path, request.path_info = schema.method, schema.path, schema.path
    request.resolver_match = ResolverMatch(endpoint.view, (), {}, tried=[list(endpoint.chain)])
    plan = RouteMatch(rules.matcher, request, naming.scopes)
    budgets = [
        Budget(policy.spec, limit.rate, "", limit.order, 0, 0, 1000, 1000, 0)
        for policy in plan.policies
        if policy.enforced
        for limit in policy.limits
    ]
    if not budgets or not (naming.late_in_view or naming.required or has_middleware()):
        return

    # The responder is asked to answer a made-up request, so a site's own is described as well as ours.
    responder, spent = plan.responder, [replace(budgets[0], refused=1), *budgets[1:]]
    refusal = Refusal.over_budget(spent[0], spent, "0" * 32)
    decision = Decision(0, spent, refusal)
    refused = refusal_response(responder, request, decision, refusal)
    add_headers(responder, request, decision, refused)
    allowed = HttpResponseBase()
    add_headers(responder, request, Decision(0, budgets), allowed)

    if "429" not in responses:
        media_type = refused["Content-Type"].partition(";")[0]
        body = _shape(json.loads(refused.content)) if media_type.endswith("json") else {"type": "string"}
        name = f"RateLimit{type(responder).__name__.removesuffix('Responder')}Refusal"
        component = ResolvedComponent(name, ResolvedComponent.SCHEMA, body, name)  # type: ignore[no-untyped-call]
        schema.registry.register_on_missing(component)
        responses["429"] = {"description": "Too many requests.", "content": {media_type: {"schema": component.ref}}}
    for status, response in list(responses.items()):
        if "$ref" not in response and (headers := _headers(refused if status == "429" else allowed, responder)):
            # A copy: the site may have given one dict to many operations.
            responses[status] = response | {"headers": headers | response.get("headers", {})}


def _headers(response: HttpResponseBase, responder: Responder) -> dict[str, Any]:
    headers: dict[str, Any] = {}
    for name, value in response.items():
        if name not in ("Content-Type", "Cache-Control"):
            headers[name] = {"schema": {"type": "integer" if value.isdigit() else "string"}}
            if name in _MEANINGS:
                ending = _RESET_FORMATS[responder.reset_format] if name == "X-RateLimit-Reset" else ""
                headers[name]["description"] = _MEANINGS[name] + ending
    return headers


def _shape(value: Any) -> dict[str, Any]:
    if isinstance(value, dict):
        return {"type": "object", "properties": {name: _shape(item) for name, item in value.items()}}
    if isinstance(value, list):
        return {"type": "array", "items": _shape(value[0]) if value else {}}
    return {} if value is None else {"type": _TYPES[type(value)]}
