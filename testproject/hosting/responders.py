"""The headers and the three bodies that this API publishes."""

from typing import Any

from django.http import HttpRequest

from ratelimits.core.decision import Budget, Decision, Refusal
from ratelimits.responses import JsonRpcResponder, Responder, iso_time


class HostingResponder(Responder):
    def reset(self, decision: Decision, budget: Budget) -> str:
        return iso_time(decision.now_ms + (max(budget.wait_ms, 0) if budget.refused else budget.rate.seconds * 1000))

    def body(self, request: HttpRequest, decision: Decision, refusal: Refusal) -> Any:
        problem = super().body(request, decision, refusal)
        del problem["policy"]
        return problem | {"type": f"https://hosting.example/errors/{refusal.code}"}


class JobResponder(HostingResponder):
    content_type = "application/json"

    def body(self, request: HttpRequest, decision: Decision, refusal: Refusal) -> Any:
        return {
            "error": refusal.code,
            "message": refusal.message,
            "retryAfter": refusal.wait_ms and iso_time(decision.now_ms + refusal.wait_ms),
            "requestId": refusal.request_id,
        }


class McpResponder(JsonRpcResponder, HostingResponder):
    """The body of the first, with the headers of the second."""
