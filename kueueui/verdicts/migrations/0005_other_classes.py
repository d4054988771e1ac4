from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("verdicts", "0004_indexes")]

    operations = [
        migrations.RemoveIndex("job", "listing"),
        migrations.AddField("job", "other_classes", models.TextField(default="")),
        migrations.AddIndex(
            "job",
            models.Index(
                fields=[
                    *("deleted_at", "state", "cause", "culprit", "namespace", "kind", "cluster_queue", "created_at"),
                    *("gpus", "cpus", "priority", "tenant", "name", "local_queue", "priority_class"),
                    *("priority_class_kind", "causes", "who", "workload", "other_classes"),
                ],
                name="listing",
            ),
        ),
    ]
