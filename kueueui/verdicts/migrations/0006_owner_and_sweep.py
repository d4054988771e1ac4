from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("verdicts", "0005_other_classes")]

    operations = [
        migrations.RemoveIndex("job", "listing"),
        migrations.AddField("job", "owner", models.TextField(default="")),
        migrations.AddField("job", "sweep", models.TextField(default="")),
        migrations.AddIndex("job", models.Index(fields=["owner"], name="owners")),
        migrations.AddIndex("job", models.Index(fields=["sweep", "namespace"], name="sweeps")),
        migrations.AddIndex(
            "job",
            models.Index(
                fields=[
                    *("deleted_at", "state", "cause", "culprit", "namespace", "kind", "cluster_queue", "created_at"),
                    *("gpus", "cpus", "priority", "tenant", "name", "local_queue", "priority_class"),
                    *("priority_class_kind", "causes", "who", "workload", "other_classes", "owner", "sweep"),
                ],
                name="listing",
            ),
        ),
    ]
