from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("ratelimits", "0012_change_uid"),
    ]

    operations = [
        migrations.RemoveIndex(
            model_name="signinevent",
            name="ratelimits_signin_address",
        ),
        migrations.AddField(
            model_name="signinevent",
            name="network",
            field=models.CharField(blank=True, max_length=45),
        ),
        migrations.AlterField(
            model_name="signinevent",
            name="last_at",
            field=models.DateTimeField(verbose_name="last"),
        ),
        migrations.AddIndex(
            model_name="signinevent",
            index=models.Index(
                fields=["network", "last_at", "outcome", "tenant", "user_pk"], name="ratelimits_signin_from"
            ),
        ),
        migrations.AddIndex(
            model_name="signinevent",
            index=models.Index(fields=["last_at", "outcome", "tenant", "count"], name="ratelimits_signin_time"),
        ),
    ]
