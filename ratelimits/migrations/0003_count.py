from typing import Any

from django.db import migrations, models

from ratelimits.utils.tenants import current_schema, django_tenants


class CreateSharedModel(migrations.CreateModel):
    """Under django-tenants all counts are in the public schema, even where the app is only in TENANT_APPS."""

    def allow_migrate_model(self, connection_alias: Any, model: Any) -> bool:
        if (tenants := django_tenants()) and connection_alias == tenants.get_tenant_database_alias():
            return not current_schema() or super().allow_migrate_model(connection_alias, model)
        return super().allow_migrate_model(connection_alias, model)


class Migration(migrations.Migration):
    dependencies = [("ratelimits", "0002_lockout_slots_and_tenants")]

    operations = [
        CreateSharedModel(
            name="Count",
            fields=[
                ("id", models.BigIntegerField(primary_key=True, serialize=False)),
                ("name", models.BinaryField()),
                ("value", models.BinaryField()),
                ("version", models.BigIntegerField()),
                ("expires_ms", models.BigIntegerField(db_index=True)),
            ],
            options={"default_permissions": ()},
        ),
    ]
