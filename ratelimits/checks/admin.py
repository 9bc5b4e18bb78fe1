"""A check that an operator can reach our pages."""

from typing import Any

from django.core import checks

from ratelimits.utils.urlconf import all_endpoints


@checks.register("ratelimits")
def check_admin(**kwargs: Any) -> list[checks.CheckMessage]:
    """It reads the URLs, since pages that are registered after ``site.urls`` was read have none."""
    indexes = []
    for endpoint in all_endpoints():
        if "admin:ratelimits_policy_changelist" in endpoint.url_names:
            return []
        if "admin:index" in endpoint.url_names:
            indexes.append(endpoint.path)
    if not indexes:
        return []
    return [
        checks.Warning(
            f"The admin at {', '.join(indexes)} has no pages for rate limits.",
            hint="Import ratelimits.admin and call ratelimits.admin.register(site) with your AdminSite, before urls.py "
            "reads site.urls. If you manage limits only with commands, silence this check.",
            id="ratelimits.W040",
        )
    ]
