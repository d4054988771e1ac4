from django.db import migrations

from kueueui.verdicts.models.indexes import SqliteCoveringIndex

LISTING_COLUMNS = [
    *("deleted_at", "state", "cause", "culprit", "namespace", "kind", "cluster_queue", "created_at", "gpus", "cpus"),
    *("priority", "tenant", "name", "local_queue", "priority_class", "priority_class_kind", "causes"),
    *("who", "workload", "other_classes", "owner", "sweep"),
]


class Migration(migrations.Migration):
    dependencies = [("verdicts", "0015_queue_and_timeline_indexes")]

    operations = [
        migrations.RemoveIndex("job", "listing"),
        migrations.AddIndex(
            "job",
            SqliteCoveringIndex(
                fields=[*LISTING_COLUMNS, "id"], sqlite_fields=[*LISTING_COLUMNS, "cluster", "labels"], name="listing"
            ),
        ),
    ]
