from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("ratelimits", "0005_policy_durable"),
    ]

    operations = [
        migrations.AddField(
            model_name="policy",
            name="warn_at",
            field=models.SmallIntegerField(
                blank=True,
                help_text="A percentage, such as 80. A caller who has used this much of a limit is listed under Activity, and the site's code gets the budget_low signal.",
                null=True,
                verbose_name="warn at",
            ),
        ),
    ]
