from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("verdicts", "0003_format_version_2"),
    ]

    operations = [
        migrations.RenameIndex(
            model_name="timelineentry",
            new_name="verdicts_ti_type_e4ef27_idx",
            old_name="verdicts_en_type_a76ef7_idx",
        ),
        migrations.AlterField(
            model_name="progress",
            name="format_version",
            field=models.IntegerField(default=2),
        ),
        migrations.AddIndex(
            model_name="job",
            index=models.Index(fields=["created_at", "id"], name="verdicts_jo_created_502094_idx"),
        ),
        migrations.AddIndex(
            model_name="job",
            index=models.Index(
                fields=[
                    "deleted_at",
                    "state",
                    "cause",
                    "culprit",
                    "namespace",
                    "kind",
                    "cluster_queue",
                    "created_at",
                    "gpus",
                    "cpus",
                    "priority",
                    "tenant",
                    "name",
                    "local_queue",
                    "priority_class",
                    "priority_class_kind",
                    "causes",
                    "who",
                    "workload",
                ],
                name="listing",
            ),
        ),
        migrations.AddIndex(
            model_name="job",
            index=models.Index(condition=models.Q(("phase", "reserved")), fields=["cluster_queue"], name="holders"),
        ),
        migrations.AddIndex(
            model_name="job",
            index=models.Index(
                condition=models.Q(("started_at__isnull", False)),
                fields=["cluster_queue", "started_at", "created_at"],
                name="starts",
            ),
        ),
        migrations.AddIndex(
            model_name="job",
            index=models.Index(condition=models.Q(("deleted_at__isnull", False)), fields=["key"], name="deleted_jobs"),
        ),
        migrations.AddConstraint(
            model_name="job",
            constraint=models.UniqueConstraint(
                condition=models.Q(("deleted_at", None)), fields=("key",), name="one_row_per_live_job"
            ),
        ),
    ]
