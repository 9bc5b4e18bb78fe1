import django.db.models.deletion
from django.db import migrations, models

import ratelimits.models.policies


class Migration(migrations.Migration):
    dependencies = [
        ("ratelimits", "0004_limit_constraints"),
    ]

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
        migrations.AddField(
            model_name="policy",
            name="ban",
            field=models.JSONField(
                blank=True,
                default=list,
                help_text="Optional. A caller who goes over a limit is refused for this long, such as 10min. With several lengths, such as 10min, 1h, 1d, each further ban takes the next.",
                null=True,
                verbose_name="ban for",
            ),
        ),
        migrations.AddField(
            model_name="policy",
            name="durable",
            field=models.BooleanField(
                blank=True,
                choices=[(None, "If a limit is longer than a week"), (True, "Yes"), (False, "No")],
                help_text="Slower, but clearing or losing the cache then does not reset the counts.",
                null=True,
                verbose_name="keep counts in the database",
            ),
        ),
        migrations.AddField(
            model_name="policy",
            name="statuses",
            field=models.JSONField(
                blank=True,
                default=list,
                help_text="Optional, when counting failed or successful requests: the statuses to count, such as 404, 410.",
                null=True,
                verbose_name="only these statuses",
            ),
        ),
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
        migrations.AlterField(
            model_name="change",
            name="action",
            field=models.CharField(
                choices=[("add", "Added"), ("change", "Changed"), ("delete", "Deleted"), ("unlock", "Unlocked")],
                max_length=10,
                verbose_name="action",
            ),
        ),
        migrations.AlterField(
            model_name="limit",
            name="amount",
            field=models.BigIntegerField(
                blank=True, help_text="How many requests are allowed in the period.", null=True, verbose_name="requests"
            ),
        ),
        migrations.AlterField(
            model_name="limit",
            name="burst",
            field=models.BigIntegerField(
                blank=True,
                help_text="Only for a bucket: how many requests may come together. If empty, all of them may.",
                null=True,
                verbose_name="burst",
            ),
        ),
        migrations.AlterField(
            model_name="limit",
            name="period",
            field=models.CharField(
                blank=True,
                help_text="The period, such as 60s, min, 15min, hour, day or month. Leave it empty for “At once”.",
                max_length=30,
                verbose_name="period",
            ),
        ),
        migrations.AlterField(
            model_name="limit",
            name="tier",
            field=models.ForeignKey(
                blank=True,
                help_text="Empty for an ordinary limit. Callers in a tier get only that tier's rows, and no ordinary ones.",
                null=True,
                on_delete=django.db.models.deletion.PROTECT,
                related_name="limits",
                to="ratelimits.tier",
                verbose_name="tier",
            ),
        ),
        migrations.AlterField(
            model_name="limit",
            name="window",
            field=models.CharField(
                choices=[
                    ("rolling", "Rolling"),
                    ("sliding", "Sliding"),
                    ("fixed", "Fixed"),
                    ("calendar", "Calendar"),
                    ("bucket", "Bucket"),
                    ("at once", "At once"),
                    ("unlimited", "Unlimited (tiers only)"),
                ],
                default="rolling",
                help_text="When a request stops counting. Rolling, the usual choice: exactly one period later. Sliding: about one period later, in six steps. Fixed: all together, one period after the caller's first request. Calendar: at the next full minute, hour, day, week or month (UTC). Bucket: gradually. At once: when it has been answered, which limits how many run at the same time.",
                max_length=20,
                verbose_name="window",
            ),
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
                ],
                help_text="A blocked caller gets a 403. If a caller has several overrides, a block wins, then an exemption, then a rate, then a tier.",
                max_length=20,
                verbose_name="action",
            ),
        ),
        migrations.AlterField(
            model_name="override",
            name="expires_at",
            field=models.DateTimeField(
                blank=True,
                help_text="If empty, the override lasts until you delete it.",
                null=True,
                verbose_name="ends at",
            ),
        ),
        migrations.AlterField(
            model_name="override",
            name="policy",
            field=models.ForeignKey(
                blank=True,
                help_text="To raise a limit, choose its policy. A block for all policies covers the whole site.",
                null=True,
                on_delete=django.db.models.deletion.CASCADE,
                related_name="overrides",
                to="ratelimits.policy",
                verbose_name="policy",
            ),
        ),
        migrations.AlterField(
            model_name="override",
            name="rate",
            field=models.CharField(
                blank=True,
                help_text="Only for “Set a different rate”: 1000/min, several such as 1000/min, 50000/day, or unlimited. It replaces all of the policy's limits for this caller.",
                max_length=200,
                verbose_name="rate",
            ),
        ),
        migrations.AlterField(
            model_name="override",
            name="subject",
            field=models.CharField(
                db_index=True,
                help_text="A user's name or e-mail address, an IP address (203.0.113.5) or a range (203.0.113.0/24). For an API key, write api_key: and then the key, its prefix or its client id; no secret is kept. For anything else that the site counts by, write its kind and its value, such as team:acme.",
                max_length=255,
                verbose_name="caller",
            ),
        ),
        migrations.AlterField(
            model_name="override",
            name="tier",
            field=models.ForeignKey(
                blank=True,
                help_text="Only for “Put in a tier”.",
                null=True,
                on_delete=django.db.models.deletion.PROTECT,
                related_name="overrides",
                to="ratelimits.tier",
                verbose_name="tier",
            ),
        ),
        migrations.AlterField(
            model_name="policy",
            name="capped_by",
            field=models.ForeignKey(
                blank=True,
                help_text="Optional: a wider policy. You then cannot save a limit here that is higher than that policy's.",
                null=True,
                on_delete=django.db.models.deletion.RESTRICT,
                related_name="caps",
                to="ratelimits.policy",
                verbose_name="capped by",
            ),
        ),
        migrations.AlterField(
            model_name="policy",
            name="code",
            field=models.CharField(
                default="rate_limit_exceeded",
                help_text="Sent to the refused caller, for programs to read.",
                max_length=100,
                verbose_name="error code",
            ),
        ),
        migrations.AlterField(
            model_name="policy",
            name="cost",
            field=models.CharField(
                blank=True,
                help_text="How much a request counts for. The site's developers can add other ways to work that out.",
                max_length=100,
                verbose_name="cost",
            ),
        ),
        migrations.AlterField(
            model_name="policy",
            name="counts",
            field=models.CharField(
                choices=[
                    ("requests", "All requests"),
                    ("successes", "Successful requests (status under 400)"),
                    ("failures", "Failed requests (status 400 and up)"),
                    ("bad_credentials", "Wrong passwords, tokens and keys"),
                ],
                default="requests",
                help_text="Once these have reached the limit, every request is refused, whatever its result would be.",
                max_length=20,
                verbose_name="what to count",
            ),
        ),
        migrations.AlterField(
            model_name="policy",
            name="description",
            field=models.TextField(
                blank=True,
                help_text="What the policy is for. Customers can read this on the public page of limits.",
                verbose_name="description",
            ),
        ),
        migrations.AlterField(
            model_name="policy",
            name="exclude",
            field=models.JSONField(
                blank=True,
                default=list,
                help_text="URLs to leave out, written in the same way.",
                verbose_name="except these routes",
            ),
        ),
        migrations.AlterField(
            model_name="policy",
            name="message",
            field=models.TextField(
                blank=True,
                help_text="Sent to the refused caller, for people to read. If empty, it says how long to wait.",
                verbose_name="error message",
            ),
        ),
        migrations.AlterField(
            model_name="policy",
            name="mode",
            field=models.CharField(
                choices=[("enforce", "Enforce"), ("shadow", "Shadow"), ("off", "Off")],
                default="enforce",
                help_text="Enforce refuses requests over the limit. Shadow is a trial run: it refuses nobody, and Activity shows whom it would have refused.",
                max_length=20,
                verbose_name="mode",
            ),
        ),
        migrations.AlterField(
            model_name="policy",
            name="name",
            field=models.CharField(
                error_messages={"unique": "A policy with this name already exists. Choose another name."},
                help_text="A short name with no spaces, such as api or sign-in. Callers see it when they are refused.",
                max_length=100,
                unique=True,
                verbose_name="name",
            ),
        ),
        migrations.AlterField(
            model_name="policy",
            name="on_outage",
            field=models.CharField(
                choices=[
                    ("local", "Keep counting, on each server separately"),
                    ("allow", "Allow everything"),
                    ("refuse", "Refuse everything (503)"),
                ],
                default="local",
                help_text="What to do while the cache or database that holds the counts cannot be reached.",
                max_length=20,
                verbose_name="during an outage",
            ),
        ),
        migrations.AlterField(
            model_name="policy",
            name="per",
            field=models.JSONField(
                blank=True,
                default=ratelimits.models.policies.default_per,
                help_text="Each one is counted separately, and so has its own budget of requests. If you choose several, each combination has. If you choose none, all callers share one budget.",
                verbose_name="counted per",
            ),
        ),
        migrations.AlterField(
            model_name="policy",
            name="replaced_by",
            field=models.ManyToManyField(
                blank=True,
                help_text="This policy skips any request that one of these policies is enforced on.",
                related_name="replaces",
                to="ratelimits.policy",
                verbose_name="replaced by",
            ),
        ),
        migrations.AlterField(
            model_name="policy",
            name="routes",
            field=models.JSONField(
                blank=True,
                default=list,
                help_text="The URLs to limit, one on each line: /search, POST /login, /orders/{id} for any id, /api/** for everything under /api, or view:url-name. Leave it empty if the site's code uses this policy by name.",
                verbose_name="routes",
            ),
        ),
        migrations.AlterField(
            model_name="policy",
            name="show_in_headers",
            field=models.BooleanField(
                default=True,
                help_text="Tell callers how many requests they have left, in the headers of allowed responses.",
                verbose_name="show in headers",
            ),
        ),
        migrations.AlterField(
            model_name="policy",
            name="who",
            field=models.CharField(
                choices=[
                    ("anyone", "Anyone"),
                    ("anonymous", "Anonymous callers"),
                    ("signed_in", "Signed-in users"),
                    ("api_key", "Callers with an API key"),
                ],
                default="anyone",
                help_text="Other callers are neither counted nor refused by this policy.",
                max_length=20,
                verbose_name="applies to",
            ),
        ),
        migrations.AlterField(
            model_name="tier",
            name="name",
            field=models.CharField(
                error_messages={"unique": "A tier with this name already exists. Choose another name."},
                help_text="A class of callers, such as free or pro. Give it limits on each policy's page.",
                max_length=100,
                unique=True,
                verbose_name="name",
            ),
        ),
        migrations.AlterField(
            model_name="tier",
            name="priority",
            field=models.IntegerField(
                default=0,
                help_text="If a user's groups belong to several tiers, the tier with the highest number wins.",
                verbose_name="priority",
            ),
        ),
    ]
