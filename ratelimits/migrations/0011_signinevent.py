from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("ratelimits", "0010_grants"),
    ]

    operations = [
        migrations.CreateModel(
            name="SignInEvent",
            fields=[
                ("id", models.BigIntegerField(primary_key=True, serialize=False)),
                ("tenant", models.CharField(blank=True, max_length=64)),
                ("user_pk", models.CharField(blank=True, max_length=240)),
                (
                    "outcome",
                    models.CharField(
                        choices=[
                            ("failed", "Failed"),
                            ("succeeded", "Succeeded"),
                            ("locked", "Locked"),
                            ("refused", "Refused during a lock"),
                            ("unlocked", "Unlocked"),
                        ],
                        max_length=10,
                        verbose_name="outcome",
                    ),
                ),
                ("address", models.CharField(blank=True, max_length=45, verbose_name="address")),
                ("user_agent", models.CharField(blank=True, max_length=255, verbose_name="user agent")),
                ("route", models.CharField(blank=True, max_length=255, verbose_name="route")),
                ("count", models.IntegerField(default=1, verbose_name="count")),
                ("first_at", models.DateTimeField(verbose_name="first")),
                ("last_at", models.DateTimeField(db_index=True, verbose_name="last")),
            ],
            options={
                "verbose_name": "sign-in event",
                "ordering": ["-last_at"],
                "default_permissions": ("view",),
                "indexes": [
                    models.Index(fields=["user_pk", "last_at"], name="ratelimits_signin_user"),
                    models.Index(fields=["address", "last_at"], name="ratelimits_signin_address"),
                ],
            },
        ),
    ]
