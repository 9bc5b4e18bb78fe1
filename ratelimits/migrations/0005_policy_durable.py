from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("ratelimits", "0004_limit_constraints")]

    operations = [
        migrations.AddField(
            model_name="policy",
            name="durable",
            field=models.BooleanField(
                blank=True,
                choices=[(None, "If a limit is longer than a week"), (True, "Yes"), (False, "No")],
                help_text="Keep the counts in the database, so that clearing or losing the cache does not reset them.",
                null=True,
                verbose_name="durable",
            ),
        ),
    ]
