from django.db import migrations, models

from kueueui.verdicts.models.indexes import SqliteCoveringIndex

LISTING_COLUMNS = [
    *("deleted_at", "state", "cause", "culprit", "namespace", "kind", "cluster_queue", "created_at", "gpus", "cpus"),
    *("priority", "tenant", "name", "local_queue", "priority_class", "priority_class_kind", "causes"),
    *("who", "workload", "other_classes", "owner", "sweep"),
]
SQLITE_LISTING_COLUMNS = [*LISTING_COLUMNS, "cluster", "labels"]
IS_UNFINISHED = ~models.Q(state="finished")
INDEXES = [
    SqliteCoveringIndex(fields=["tenant", "state"], sqlite_fields=SQLITE_LISTING_COLUMNS, name="tenant_jobs"),
    SqliteCoveringIndex(fields=LISTING_COLUMNS, sqlite_fields=SQLITE_LISTING_COLUMNS, name="listing"),
    models.Index(
        fields=["cluster_queue", "state", "cause", "changed_at", "created_at", "gpus", "cpus", "tenant", "local_queue"],
        condition=IS_UNFINISHED,
        name="unfinished_by_queue",
    ),
    models.Index(
        fields=[
            *("tenant", "namespace", "local_queue", "state", "priority_class_kind", "priority_class", "other_classes"),
            *("causes", "cluster_queue", "cause", "changed_at"),
        ],
        condition=IS_UNFINISHED,
        name="unfinished_by_tenant",
    ),
    models.Index(
        fields=["cluster_queue", "gpus", "cpus", "tenant", "namespace", "local_queue", "deleted_at"],
        condition=models.Q(phase="reserved"),
        name="holders",
    ),
]


class Migration(migrations.Migration):
    dependencies = [
        ("verdicts", "0012_worker_cluster"),
    ]

    operations = [
        *(migrations.RemoveIndex("job", name) for name in ("verdicts_jo_tenant_87265b_idx", "listing", "holders")),
        *(migrations.AddIndex("job", index) for index in INDEXES),
    ]
