import json
from typing import Any

from django.db import migrations, models

RESULTS = ("pending", "sending", "done", "unchanged", "refused", "failed", "cancelled")


def copy_job_names(apps: Any, schema_editor: object) -> None:
    entries = apps.get_model("actions", "AuditEntry").objects
    jobs = apps.get_model("verdicts", "Job").objects.filter(id__in=entries.values("job"))
    for job_id, name, diagnosis in jobs.values_list("id", "name", "diagnosis").iterator():
        entries.filter(job=job_id).update(job_kind=json.loads(diagnosis)["kind"], job_name=name)


class Migration(migrations.Migration):
    dependencies = [("actions", "0002_technical_names"), ("verdicts", "0004_indexes")]

    operations = [
        migrations.AddField("run", "leased_until", models.FloatField(default=0)),
        migrations.AddField("auditentry", "job_kind", models.TextField(default="")),
        migrations.AddField("auditentry", "job_name", models.TextField(default="")),
        migrations.AddField("auditentry", "precondition", models.TextField(default="null")),
        migrations.AddField("auditentry", "previous", models.TextField(default="{}")),
        migrations.AddField("auditentry", "suggested_command", models.TextField(default="")),
        migrations.AlterField(
            "auditentry",
            "result",
            models.TextField(choices=[(result, result.title()) for result in RESULTS], default="pending"),
        ),
        migrations.RunPython(copy_job_names, migrations.RunPython.noop),
    ]
