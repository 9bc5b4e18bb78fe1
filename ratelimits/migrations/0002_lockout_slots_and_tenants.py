from typing import Any

from django.db import migrations, models
from django.db.models.functions import Concat

from ratelimits.utils.tenants import tenant_suffix

UNUSED = {
    "reserved": models.IntegerField,
    "reserved_until_ms": models.BigIntegerField,
    "batch": models.BigIntegerField,
    "ticket": models.BigIntegerField,
}


def name_the_tenant(apps: Any, schema_editor: Any) -> None:
    """Rows in a tenant's own tables are about that tenant's users."""
    if not (suffix := tenant_suffix()):
        return
    counters = apps.get_model("ratelimits", "SignInCounter").objects.using(schema_editor.connection.alias)
    counters.update(account=Concat("account", models.Value(suffix)))
    counters.exclude(user_pk="").update(user_pk=Concat("user_pk", models.Value(suffix)))
    overrides = apps.get_model("ratelimits", "Override").objects.using(schema_editor.connection.alias)
    overrides.filter(subject__startswith="user:pk=").update(subject=Concat("subject", models.Value(suffix)))


class Migration(migrations.Migration):
    dependencies = [("ratelimits", "0001_initial")]

    operations = [
        # The columns stay, with defaults, so that workers of the release before can sign users in during a deploy.
        *(migrations.AlterField("signincounter", name, field(db_default=0)) for name, field in UNUSED.items()),
        migrations.SeparateDatabaseAndState(
            state_operations=[migrations.RemoveField("signincounter", name) for name in UNUSED]
        ),
        migrations.RunPython(name_the_tenant, migrations.RunPython.noop),
    ]
