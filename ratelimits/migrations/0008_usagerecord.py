from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("ratelimits", "0007_durablepolicy"),
    ]

    operations = [
        migrations.CreateModel(
            name="UsageRecord",
            fields=[
                ("id", models.BigIntegerField(primary_key=True, serialize=False)),
                ("policy", models.CharField(max_length=100, verbose_name="policy")),
                ("policy_uid", models.CharField(max_length=10)),
                ("per", models.TextField()),
                ("idents", models.CharField(max_length=700)),
                ("customer", models.TextField(verbose_name="customer")),
                ("period", models.IntegerField(default=0)),
                ("starts", models.DateTimeField(verbose_name="starts")),
                ("ends", models.DateTimeField(db_index=True, verbose_name="ends")),
                ("resets", models.IntegerField(default=0)),
                ("used", models.BigIntegerField(default=0, verbose_name="used")),
                ("provisional", models.BigIntegerField(default=0)),
                ("limit", models.BigIntegerField(verbose_name="limit")),
                ("plan", models.CharField(blank=True, max_length=100, verbose_name="plan")),
                ("as_of_ms", models.BigIntegerField(default=0)),
            ],
            options={
                "verbose_name": "usage record",
                "ordering": ["-ends", "-resets"],
                "default_permissions": ("view",),
                "indexes": [
                    models.Index(fields=["idents"], name="ratelimits_usage_idents"),
                    models.Index(fields=["policy_uid", "ends"], name="ratelimits_usage_policy"),
                    models.Index(fields=["policy", "ends"], name="ratelimits_usage_name"),
                ],
            },
        ),
    ]
