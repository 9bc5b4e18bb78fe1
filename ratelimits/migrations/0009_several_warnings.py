from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("ratelimits", "0008_usagerecord"),
    ]

    operations = [
        # PostgreSQL cannot cast a number to JSON, but it can cast the number's text.
        migrations.AlterField(
            model_name="policy",
            name="warn_at",
            field=models.TextField(null=True),
        ),
        migrations.AlterField(
            model_name="policy",
            name="warn_at",
            field=models.JSONField(
                blank=True,
                help_text="A percentage, such as 80, or several, such as 50, 80, 100. When a caller has used this much of a limit, the site's code gets the budget_low signal.",
                null=True,
                verbose_name="warn at",
            ),
        ),
    ]
