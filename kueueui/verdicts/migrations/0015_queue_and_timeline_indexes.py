from django.db import migrations, models

from kueueui.verdicts.models.indexes import SqliteCoveringIndex


class Migration(migrations.Migration):
    dependencies = [("verdicts", "0014_usage_indexes")]

    operations = [
        migrations.RemoveIndex("job", "verdicts_jo_cluster_45a8a8_idx"),
        migrations.RemoveIndex("timelineentry", "verdicts_ti_type_e4ef27_idx"),
        migrations.AddIndex(
            "job",
            SqliteCoveringIndex(
                fields=["cluster_queue", "state"],
                sqlite_fields=["kind", "deleted_at", "created_at", "tenant", "local_queue"],
                name="queue_jobs",
            ),
        ),
        migrations.AddIndex(
            "timelineentry",
            models.Index(
                fields=["type", "at", "wait_started_at", "wait_cause", "state", "job", "tenant"], name="entries_by_time"
            ),
        ),
    ]
