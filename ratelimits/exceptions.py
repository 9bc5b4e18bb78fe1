"""What the Python API raises."""

from typing import Any

from django.utils.functional import cached_property
from django.utils.translation import gettext as _
from rest_framework.exceptions import APIException, ErrorDetail, Throttled

from ratelimits.core.decision import Decision, Refusal
from ratelimits.utils.clock import now_ms
from ratelimits.utils.log import report


class RateLimited(Throttled):
    """A refusal. Raised in a view, it becomes the responder's answer."""

    def __init__(self, decision: Decision) -> None:
        if decision.refusal is None:
            raise ValueError("This decision allowed the request.")
        self.decision, self.refusal = decision, decision.refusal
        self.status_code = self.refusal.status
        self.args = (self.refusal.message,)  # What task queues log.

    @cached_property
    def wait(self) -> int | None:
        return self.decision.retry_after

    @cached_property
    def detail(self) -> ErrorDetail:  # type: ignore[override]
        return ErrorDetail(self.refusal.message, self.refusal.code)

    def __reduce__(self) -> tuple[Any, ...]:  # Task queues pickle exceptions.
        return type(self), (self.decision,)


class PolicyMissing(APIException, LookupError):
    """Code named a policy that does not exist. In a view it becomes a 503.

    It is no `RateLimited`, so code that waits and retries on those does not do so for ever.
    """

    status_code = 503

    def __init__(self, name: str) -> None:
        self.name = name
        self.decision = Decision(now_ms(), [], missing_policy(name))
        self.detail = ErrorDetail(f"There is no rate limit policy named {name!r}.", "policy_missing")


def missing_policy(name: str) -> Refusal:
    report(
        "The policy %r is missing or cannot be read, so what names it is refused. Create it in the admin.",
        name,
    )
    return Refusal(503, "policy_missing", _("This service's limits are not set up. Try again later."), None, name)


REFUSALS = (RateLimited, PolicyMissing)
