from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("ratelimits", "0006_attempts"),
    ]

    operations = [
        migrations.CreateModel(
            name="DurablePolicy",
            fields=[
                ("uid", models.CharField(max_length=32, primary_key=True, serialize=False)),
            ],
            options={
                "default_permissions": (),
            },
        ),
    ]
