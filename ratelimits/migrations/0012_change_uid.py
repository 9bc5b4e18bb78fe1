from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("ratelimits", "0011_signinevent")]

    operations = [
        migrations.AddField(
            model_name="change",
            name="uid",
            field=models.CharField(db_default="", default="", editable=False, max_length=10),
        ),
    ]
