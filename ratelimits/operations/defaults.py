"""Creating the policies that ``@ratelimit(default=…)`` asks for."""

from typing import Any

from django.db import connections, router, transaction
from django.utils.translation import gettext as _

from ratelimits.core.rates import parse_rates
from ratelimits.models import Limit, Policy, Revision
from ratelimits.utils.tenants import schemas_of
from ratelimits.utils.urlconf import all_endpoints, decorated


def create_defaults(using: str, verbosity: int = 1, stdout: Any = None, **kwargs: Any) -> None:
    """Runs after ``migrate``. A policy that exists belongs to the admin, and is left alone."""
    if not router.allow_migrate_model(using, Policy):
        return
    if Policy._meta.db_table not in connections[using].introspection.table_names():  # Migrated to zero.
        return
    Revision.load(using)
    if len(schemas_of(Policy)) > 1:  # A tenant's copy would hide the shared policy.
        return
    list(all_endpoints())  # Importing the views runs their decorators.
    for name, default in decorated.items():
        if default and not Policy.objects.using(using).filter(name__iexact=name).exists():
            with transaction.atomic(using):
                policy = Policy.objects.using(using).create(name=name)
                Limit.objects.using(using).bulk_create(Limit.of(rate, policy) for rate in parse_rates(default))
            if verbosity and stdout:
                stdout.write(_("Created the rate limit policy %(name)r") % {"name": name} + f": {default}\n")
