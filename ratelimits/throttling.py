"""The entry point for Django REST framework's views."""

from typing import Any

from rest_framework.throttling import BaseThrottle

from ratelimits.contrib import drf
from ratelimits.http.state import state_of
from ratelimits.utils.urlconf import as_names


class PolicyThrottle(BaseThrottle):
    """Enforces the policies that cover the request's route, and those in the view's ``throttle_scope``."""

    enforces_policies = True
    _wait: int | None = None

    def allow_request(self, request: Any, view: Any) -> bool:
        if drf.check(request, view, scopes=as_names(getattr(view, "throttle_scope", None))):
            return True
        if decision := state_of(request).decision:
            self._wait = decision.retry_after
        return False

    def wait(self) -> int | None:
        return self._wait
