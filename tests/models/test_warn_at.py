"""``warn_at`` with several percentages: in the file, in the admin, and through its migration."""

import tomllib

import pytest
from django.core.exceptions import ValidationError
from django.core.management import CommandError
from django.db import connections
from django.db.migrations.executor import MigrationExecutor

from ratelimits import charge
from ratelimits.models import Change, Policy
from tests.admin.test_stale_forms import Tab
from tests.helpers import make_policy
from tests.support.commands import export_policies, import_policies
from tests.support.stores import database_alias

FILE = '[policies.a]\nlimits = ["2/min"]\nper = []\nwarn_at = {}'


@pytest.mark.django_db
@pytest.mark.parametrize(
    ("written", "stored", "marks"),
    [("[100, 50, 80, 50]", [50, 80, 100], (50, 80, 100)), ("80", 80, (80,)), ("[80]", 80, (80,)), ("[]", None, ())],
)
def test_the_file(written, stored, marks):
    import_policies(FILE.format(written))
    assert Policy.objects.get().warn_at == stored
    assert tomllib.loads(export_policies())["policies"]["a"].get("warn_at") == stored
    assert charge("a").budget.policy.marks == marks
    import_policies(export_policies())
    assert Change.objects.count() == 1


@pytest.mark.django_db
@pytest.mark.parametrize(
    "written", ["0", "101", "0.8", '"80%"', "true", "[50, 101]", "[0]", "[[50]]", "[true]", "[50.0]"]
)
def test_a_bad_value(written):
    with pytest.raises(CommandError, match=r"warn_at.*from 1 to 100"):
        import_policies(FILE.format(written))


def test_the_admin(admin_client, policy_site):
    policy = make_policy("a", "10/min", per="ip")
    for typed, stored in {"100, 50,80": [50, 80, 100], "80": 80, "": None}.items():
        Tab(admin_client, policy).save(warn_at=typed)
        policy.refresh_from_db()
        assert policy.warn_at == stored
        page = admin_client.get(f"/admin/ratelimits/policy/{policy.pk}/change/").text
        assert ('value="50, 80, 100"' in page) == isinstance(stored, list)
    assert "[50, 80, 100]" in admin_client.get(f"/admin/ratelimits/policy/{policy.pk}/history/").text


@pytest.mark.django_db
def test_the_model_validates_the_field():
    policy = make_policy("a", "10/min", per="ip")
    policy.warn_at = 0
    with pytest.raises(ValidationError, match="from 1 to 100"):
        policy.full_clean()


@pytest.mark.parametrize("server", ["sqlite", "postgres", "mariadb"])
def test_stored_numbers_are_kept(request, server, tmp_path, django_db_blocker):
    settings = {"ENGINE": "django.db.backends.sqlite3", "NAME": tmp_path / "db"}
    if server != "sqlite":
        settings = request.getfixturevalue(server).create()
    with database_alias(settings, django_db_blocker, migrated=False) as alias:
        before = MigrationExecutor(connections[alias]).migrate([("ratelimits", "0005_policy_fields_and_wording")])
        policies = before.apps.get_model("ratelimits.Policy").objects.using(alias)
        policies.create(name="a", warn_at=80)
        policies.create(name="b")
        executor = MigrationExecutor(connections[alias])
        executor.migrate(executor.loader.graph.leaf_nodes("ratelimits"))
        assert list(Policy.objects.using(alias).values_list("warn_at", flat=True)) == [80, None]
