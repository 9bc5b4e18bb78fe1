"""A tier names its groups, so that it can travel in the policy file. This keeps the tie through a rename."""

from typing import Any

from django.contrib.auth import get_user_model

from ratelimits.models import Tier
from ratelimits.models.revision import primary_database
from ratelimits.operations.history import record_change
from ratelimits.utils import hooks


def group_names() -> set[str]:
    """Empty where the user model has no groups."""
    relation = getattr(get_user_model(), "groups", None)
    return set(relation.field.related_model._default_manager.values_list("name", flat=True)) if relation else set()


def is_group(model: Any) -> bool:
    """Django's ``Group``, or a proxy or child of it: each sends signals under its own class."""
    return any(each._meta.label == "auth.Group" for each in (model, *model._meta.all_parents))


def note_group_name(sender: Any, instance: Any, using: str, raw: bool, update_fields: Any, **kwargs: Any) -> None:
    if instance.pk is not None and not raw and (update_fields is None or "name" in update_fields):
        with hooks.own_queries(using):
            saved = sender._base_manager.using(using).filter(pk=instance.pk)
            instance.ratelimits_saved_name = saved.values_list("name", flat=True).first()


def follow_group_name(instance: Any, **kwargs: Any) -> None:
    old = vars(instance).pop("ratelimits_saved_name", None)
    if old in (None, instance.name):
        return
    with hooks.own_queries(primary_database()):
        for tier in Tier.objects.all():
            if isinstance(before := tier.groups, list) and old in before:
                tier.groups = [instance.name if name == old else name for name in before]
                tier.save(update_fields=["groups"])
                record_change(None, tier, {"groups": before}, {"groups": tier.groups})
