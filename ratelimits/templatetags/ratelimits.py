"""``{% load ratelimits %}``"""

from typing import Any

from django import template
from django.core.exceptions import ImproperlyConfigured

from ratelimits.engine.usage import usage

register = template.Library()


@register.inclusion_tag("ratelimits/usage_bars.html", takes_context=True)
def usage_bars(context: template.Context, *policies: str) -> dict[str, Any]:
    """A bar for each of the visitor's own budgets, under these policies or else all."""
    if (request := getattr(context, "request", None) or context.get("request")) is None:
        raise ImproperlyConfigured("{% usage_bars %} needs the request. Use render(request, ...), or pass `request`.")
    return {"budgets": usage(*policies, request=request)}
