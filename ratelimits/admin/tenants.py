"""What a tenant's staff see of the tables that all tenants share."""

import re
from typing import Any

from django.db.models import CharField, Exists, OuterRef, Q
from django.db.models.functions import Cast
from django.utils.translation import gettext as _

from ratelimits.core.errors import InvalidValue
from ratelimits.models import Change, Override
from ratelimits.utils.tenants import SEPARATOR, names_other_tenant, tenant_suffix


def _of_other_tenants(column: str) -> Q:
    """The rows in which the column has another tenant's suffix, as in ``user:pk=7~bolt``.

    Only the last separator counts, since a value may have one of its own.
    """
    if suffix := tenant_suffix():
        return Q((f"{column}__regex", f"(?!{re.escape(suffix)}([: ]|$)){SEPARATOR}[^{SEPARATOR}]*$"))
    return Q(pk__in=[])


def visible_changes() -> Any:
    return Change.objects.exclude(_of_other_tenants("user_pk") | _of_other_tenants("name"))


def visible_overrides() -> Any:
    """A fingerprint or a grant has no suffix, so its history tells whose it is. An address is every tenant's."""
    additions = Change.objects.filter(kind="override", action="add", object_pk=Cast(OuterRef("pk"), CharField()))
    added_elsewhere = Exists(additions.filter(_of_other_tenants("user_pk")))
    return Override.objects.exclude(_of_other_tenants("subject")).exclude(
        added_elsewhere & ~Q(subject__startswith="ip:")
    )


def has_hidden_overrides(**lookups: Any) -> bool:
    return Override.objects.filter(**lookups).exclude(pk__in=visible_overrides()).exists()


def check_tenant(subject: str) -> None:
    if names_other_tenant(subject.strip()):
        raise InvalidValue(_("This caller belongs to another tenant."))
