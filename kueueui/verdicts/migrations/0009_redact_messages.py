"""Remove what earlier releases left in stored messages: environment values, and other tenants' ClusterQueues."""

import json
import re
from itertools import batched

from django.db import migrations, models
from django.db.backends.base.schema import BaseDatabaseSchemaEditor
from django.db.migrations.state import StateApps

from kueueui.cluster.schema.redaction import redact_message

_BATCH_SIZE = 500
_QUEUE_PATTERNS = (
    r"(?<=\(a job in another namespace\)) in ClusterQueue [-.a-z0-9]*[a-z0-9]",
    r'(?<=, which does not exist\.) Was "[^"]*" meant\?',
)
_MARKERS = (" denied ", "another namespace) in ClusterQueue", "which does not exist. Was ")


def _redact_text(text: str) -> str:
    return re.sub("|".join(_QUEUE_PATTERNS), "", redact_message(text))


def _redact_diagnosis(text: str) -> str:
    diagnosis = json.loads(text)
    for item in (*diagnosis.get("causes", ()), *diagnosis.get("conditions", ())):
        if "message" in item:
            item["message"] = _redact_text(item["message"])
    return json.dumps(diagnosis, separators=(",", ":"), ensure_ascii=False)


def redact_messages(apps: StateApps, schema_editor: BaseDatabaseSchemaEditor) -> None:
    for model_name, column, redact in (
        ("TimelineEntry", "message", _redact_text),
        ("Job", "diagnosis", _redact_diagnosis),
    ):
        rows = apps.get_model("verdicts", model_name).objects
        has_marker = models.Q(*((f"{column}__contains", marker) for marker in _MARKERS), _connector=models.Q.OR)
        for ids in batched(list(rows.filter(has_marker).values_list("id", flat=True)), _BATCH_SIZE, strict=False):
            batch = list(rows.filter(id__in=ids).only(column))
            for row in batch:
                setattr(row, column, redact(getattr(row, column)))
            rows.bulk_update(batch, [column])
    if schema_editor.connection.vendor == "postgresql":
        schema_editor.connection.check_constraints()  # deferred checks would block a later ALTER TABLE


class Migration(migrations.Migration):
    dependencies = [("verdicts", "0008_derive_admissions")]

    operations = [
        migrations.AddField("timelineentry", "unredacted_message", models.TextField(default="")),
        migrations.RunPython(redact_messages, migrations.RunPython.noop),
    ]
