"""What the database itself refuses."""

import pytest
from django.db import IntegrityError, transaction
from django.db.models import RestrictedError

from ratelimits.models import Limit, Policy
from tests.helpers import make_policy
from tests.sites import Site


@pytest.mark.django_db
@pytest.mark.parametrize("column", ["amount", "burst"])
@pytest.mark.parametrize("value", [0, -1, 10**12 + 1])
def test_a_number_out_of_range_is_refused(column, value):
    make_policy("p", "5/min bucket burst 2")
    with pytest.raises(IntegrityError), transaction.atomic():
        Limit.objects.update(**{column: value})
    assert str(Limit.objects.get()) == "5/min bucket burst 2"


@pytest.mark.django_db
def test_a_policy_is_deleted_together_with_its_cap_but_not_without_it():
    make_policy("cap", "9/min")
    make_policy("capped", "5/min", capped_by="cap")
    with pytest.raises(RestrictedError):
        Policy.objects.filter(name="cap").delete()
    Policy.objects.all().delete()
    assert (Policy.objects.count(), Limit.objects.count()) == (0, 0)


@pytest.mark.quick
@pytest.mark.live
def test_the_migration_passes_rows_that_break_the_constraint(tmp_path):
    printed = Site(tmp_path).python(
        """
        from django.core.management import call_command
        from django.db import connection
        from django.db.migrations.loader import MigrationLoader

        call_command("migrate", "ratelimits", "0001", verbosity=0)
        apps = MigrationLoader(connection).project_state(("ratelimits", "0001_initial")).apps
        limits = apps.get_model("ratelimits.Policy").objects.create(name="p").limits
        for amount, burst in [(5, None), (0, None), (5, 2), (5, -1)]:
            limits.create(amount=amount, period="min", window="bucket", burst=burst)
        call_command("migrate", verbosity=0)
        print(list(limits.values_list("amount", "burst")))
        """
    )
    assert "[(5, None), (None, None), (5, 2), (5, None)]" in str(printed)
