from django.db import migrations


class Migration(migrations.Migration):
    dependencies = [("ratelimits", "0005_policy_durable")]

    operations = [
        migrations.AlterModelOptions(
            name="signincounter",
            options={
                "default_permissions": ("view",),
                "permissions": [("unlock_signincounter", "Can unlock accounts")],
                "verbose_name": "locked account",
                "verbose_name_plural": "locked accounts",
            },
        ),
    ]
