from typing import Any

from django.db import migrations, models

IN_RANGE = {name: models.Q((f"{name}__range", (1, 10**12))) for name in ("amount", "burst")}


def empty_invalid_numbers(apps: Any, schema_editor: Any) -> None:
    """No release could read them. A limit with no amount is still invalid, and the checks still say so."""
    limits = apps.get_model("ratelimits", "Limit").objects.using(schema_editor.connection.alias)
    for name, in_range in IN_RANGE.items():
        limits.filter(~in_range, **{f"{name}__isnull": False}).update(**{name: None})


class Migration(migrations.Migration):
    dependencies = [("ratelimits", "0003_count")]

    operations = [
        migrations.RunPython(empty_invalid_numbers, migrations.RunPython.noop),
        *(
            migrations.AddConstraint("limit", models.CheckConstraint(condition=each, name=f"ratelimits_limit_{name}"))
            for name, each in IN_RANGE.items()
        ),
    ]
