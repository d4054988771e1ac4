from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("verdicts", "0013_aggregate_indexes")]

    operations = [
        migrations.RemoveIndex(model_name="job", name="unfinished_by_tenant"),
        migrations.AddIndex(
            model_name="job",
            index=models.Index(
                fields=[
                    *("tenant", "namespace", "local_queue", "state", "priority_class_kind", "priority_class"),
                    *("other_classes", "causes", "cluster_queue", "cause", "changed_at", "owner"),
                ],
                condition=~models.Q(state="finished"),
                name="unfinished_by_tenant",
            ),
        ),
        migrations.AddIndex(
            model_name="admission", index=models.Index(fields=["queued_at"], name="admissions_by_submission")
        ),
    ]
