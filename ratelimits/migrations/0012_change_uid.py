from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("ratelimits", "0011_signinevent")]

    operations = [
        migrations.AddField(
            model_name="change",
            name="uid",
            field=models.CharField(db_default="", default="", editable=False, max_length=10),
        ),
        migrations.AlterField(
            model_name="change",
            name="kind",
            field=models.CharField(
                choices=[
                    ("policy", "Policy"),
                    ("tier", "Tier"),
                    ("override", "Override"),
                    ("lockoutrule", "Lockout rule"),
                    ("signincounter", "Account"),
                ],
                max_length=100,
                verbose_name="type",
            ),
        ),
    ]
