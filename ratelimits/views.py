"""Views that a site may mount."""

import math
import time
from collections.abc import Sequence
from typing import Any

from django.http import HttpRequest, HttpResponse, JsonResponse
from django.utils.cache import add_never_cache_headers
from django.utils.translation import gettext as _
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_safe
from rest_framework.authentication import BaseAuthentication, SessionAuthentication
from rest_framework.renderers import JSONRenderer
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from ratelimits.callers.credentials import api_key, verify_api_key
from ratelimits.core.policies import FAILURES
from ratelimits.engine.usage import Usage, usage
from ratelimits.http import flow
from ratelimits.http.state import state_of
from ratelimits.operations.limits_page import as_markdown, as_page
from ratelimits.rules.cache import get_rules
from ratelimits.utils.internals import unwrap


@require_safe
def limits_page(request: HttpRequest) -> HttpResponse:
    """The enforced limits, for anyone to read: HTML, or Markdown with ``?format=markdown``."""
    rules = get_rules()
    if rules.enabled and not rules.matcher.loaded:
        return HttpResponse(_("The limits cannot be read right now."), "text/plain; charset=utf-8", 503)
    if request.GET.get("format") == "markdown":
        return HttpResponse(as_markdown(rules), "text/markdown; charset=utf-8")
    return HttpResponse(as_page(rules))


class UsageView(APIView):
    """The caller's own budgets."""

    shows_usage = True  # `RouteMatch` spares them.
    permission_classes = ()
    renderer_classes = [JSONRenderer]
    versioning_class = None
    schema = None
    budgets: Sequence[Usage] = ()

    def get_authenticators(self) -> list[BaseAuthentication]:
        return [*super().get_authenticators(), SessionAuthentication()]

    def check_permissions(self, request: Request) -> None:
        verify_api_key(request, self)
        super().check_permissions(request)

    def get(self, request: Request, *args: Any, **kwargs: Any) -> Response:
        self.budgets = _own_budgets(request)
        return Response({"budgets": [_as_json(each) for each in self.budgets]})

    def finalize_response(self, request: Request, response: Any, *args: Any, **kwargs: Any) -> Response:
        """An address's budgets still stop guessing: wrong credentials spend them, and then right ones are refused."""
        state = state_of(request)
        if state.limiter and state.match.spared and "Authorization" in request.headers:
            names = [name for name in state.match.spared if not state.limiter.rules.policies[name].needs_identity]
            if request.successful_authenticator or api_key(unwrap(request), None):
                names = [each.policy for each in self.budgets if each.policy in names and not each.remaining]
            flow.check(state, request, authenticated=False, scopes=tuple(sorted(names)))
        add_never_cache_headers(response)
        return super().finalize_response(request, response, *args, **kwargs)


def _own_budgets(request: Any) -> list[Usage]:
    if reservation := state_of(request).reservation:  # Or this request would show as a failure.
        reservation.split_off(FAILURES).apply_outcome(())
    return usage(request=request)


def _as_json(budget: Usage) -> dict[str, Any]:
    return {
        "policy": budget.policy,
        "rate": str(budget.rate),
        "limit": budget.limit,
        "used": budget.used,
        "remaining": budget.remaining,
        "reset": math.ceil(budget.reset_at.timestamp() if budget.reset_at else time.time()),
    }


my_usage = UsageView.as_view()


@never_cache
def ninja_usage(request: HttpRequest) -> HttpResponse:
    """Your own rate limits: how much of each is used, and when it resets."""
    return JsonResponse({"budgets": [_as_json(each) for each in _own_budgets(request)]})


ninja_usage.shows_usage = True  # type: ignore[attr-defined]
