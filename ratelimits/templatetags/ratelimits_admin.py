"""For the pages on which Django's admin asks whether to delete groups."""

from collections.abc import Iterable
from typing import Any

from django import template
from django.utils.html import format_html_join

from ratelimits.operations.policy_effects import group_deletion_effects

register = template.Library()


@register.simple_tag
def tiers_losing_groups(groups: Any) -> str:
    effects = group_deletion_effects(group.name for group in (groups if isinstance(groups, Iterable) else [groups]))
    return format_html_join("", '<p class="ratelimits-warning" role="alert">{}</p>', ((effect,) for effect in effects))
