from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("ratelimits", "0005_policy_durable"),
    ]

    operations = [
        migrations.AlterField(
            model_name="change",
            name="action",
            field=models.CharField(
                choices=[("add", "Added"), ("change", "Changed"), ("delete", "Deleted"), ("unlock", "Unlocked")],
                max_length=10,
                verbose_name="action",
            ),
        ),
    ]
