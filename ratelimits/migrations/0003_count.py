from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("ratelimits", "0002_lockout_slots_and_tenants")]

    operations = [
        migrations.CreateModel(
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
