from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("verdicts", "0009_redact_messages"),
    ]

    operations = [
        migrations.CreateModel(
            name="Replay",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("created_at", models.FloatField()),
                ("period_seconds", models.FloatField()),
                ("manifests", models.TextField()),
                ("changed_objects", models.JSONField()),
                ("state", models.TextField(default="queued")),
                ("progress", models.FloatField(default=0)),
                ("attempt_count", models.IntegerField(default=0)),
                ("result", models.TextField(default="")),
                ("error", models.TextField(default="")),
            ],
        ),
        migrations.AddField(
            model_name="admission",
            name="pod_sets",
            field=models.TextField(default=""),
        ),
    ]
