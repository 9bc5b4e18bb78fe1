"""djangorestframework-api-key tells nobody which key it has verified, so we note that on the request."""

from functools import wraps
from typing import Any

from rest_framework_api_key.models import AbstractAPIKey
from rest_framework_api_key.permissions import BaseHasAPIKey

from ratelimits.http.state import current_request
from ratelimits.utils.internals import unwrap


def install() -> None:
    verify = AbstractAPIKey.is_valid
    permit = BaseHasAPIKey.has_permission

    @wraps(verify)
    def is_valid(self: Any, key: str) -> bool:
        valid = verify(self, key)
        request = current_request.get()
        if request and valid and not (self.revoked or self.has_expired):
            vars(request)["_ratelimits_key"] = self
        return valid

    @wraps(permit)
    def has_permission(self: Any, request: Any, view: Any) -> bool:
        http: Any = unwrap(request)
        token = current_request.set(http)  # There may be no middleware to do it.
        try:
            allowed = permit(self, request, view)
        finally:
            current_request.reset(token)
        if not allowed and self.get_key(request):
            vars(http).setdefault("ratelimits_sent_secrets", []).append(self.get_key(request))
        if allowed and not hasattr(http, "_ratelimits_key"):  # The site's manager has answered from a cache.
            prefix = self.get_key(request).partition(".")[0]
            http._ratelimits_key = self.model.objects.filter(prefix=prefix).first()
        return allowed

    AbstractAPIKey.is_valid = is_valid  # type: ignore[method-assign]
    BaseHasAPIKey.has_permission = has_permission  # type: ignore[method-assign]
