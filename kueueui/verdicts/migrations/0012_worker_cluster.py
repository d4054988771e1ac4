from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("verdicts", "0011_config_objects"),
    ]

    operations = [
        migrations.AddField(
            model_name="job",
            name="cluster",
            field=models.TextField(null=True),
        ),
        migrations.AddIndex(
            model_name="job",
            index=models.Index(
                condition=models.Q(("cluster__isnull", False)),
                fields=["cluster", "deleted_at", "state"],
                name="dispatched_jobs",
            ),
        ),
    ]
