from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("ratelimits", "0005_policy_fields_and_wording"),
    ]

    operations = [
        migrations.AlterField(
            model_name="policy",
            name="counts",
            field=models.CharField(
                choices=[
                    ("requests", "All requests"),
                    ("attempts", "All requests, even those that another policy refuses"),
                    ("successes", "Successful requests (status under 400)"),
                    ("failures", "Failed requests (status 400 and up)"),
                    ("bad_credentials", "Wrong passwords, tokens and keys"),
                ],
                default="requests",
                help_text="Once these have reached the limit, every request is refused, whatever its result would be.",
                max_length=20,
                verbose_name="what to count",
            ),
        ),
    ]
