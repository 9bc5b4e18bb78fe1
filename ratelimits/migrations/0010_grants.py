from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("ratelimits", "0009_several_warnings"),
    ]

    operations = [
        migrations.AddField(
            model_name="override",
            name="amount",
            field=models.PositiveBigIntegerField(db_default=0, default=0, editable=False, verbose_name="amount"),
        ),
        migrations.AddField(
            model_name="override",
            name="grant_id",
            field=models.CharField(editable=False, max_length=200, null=True, verbose_name="grant ID"),
        ),
        migrations.AddField(
            model_name="override",
            name="idents",
            field=models.TextField(db_default="", default="", editable=False),
        ),
        migrations.AlterField(
            model_name="override",
            name="action",
            field=models.CharField(
                choices=[
                    ("block", "Block"),
                    ("exempt", "Exempt from limits"),
                    ("rate", "Set a different rate"),
                    ("tier", "Put in a tier"),
                    ("grant", "Add for one period"),
                ],
                help_text="A blocked caller gets a 403. If a caller has several overrides, a block wins, then an exemption, then a rate, then a tier.",
                max_length=20,
                verbose_name="action",
            ),
        ),
        migrations.AddConstraint(
            model_name="override",
            constraint=models.UniqueConstraint(fields=("policy", "grant_id"), name="ratelimits_unique_grant"),
        ),
    ]
