"""Views that a site may mount."""

from django.http import HttpRequest, HttpResponse
from django.utils.translation import gettext as _
from django.views.decorators.http import require_safe

from ratelimits.operations.limits_page import as_markdown, as_page
from ratelimits.rules.cache import get_rules


@require_safe
def limits_page(request: HttpRequest) -> HttpResponse:
    """The enforced limits, for anyone to read: HTML, or Markdown with ``?format=markdown``."""
    rules = get_rules()
    if rules.enabled and not rules.matcher.loaded:
        return HttpResponse(_("The limits cannot be read right now."), "text/plain; charset=utf-8", 503)
    if request.GET.get("format") == "markdown":
        return HttpResponse(as_markdown(rules), "text/markdown; charset=utf-8")
    return HttpResponse(as_page(rules))
