"""Remove the reasons of admission denials from the audit entries of 0.1.0, since they can quote environment values."""

from django.db import migrations
from django.db.backends.base.schema import BaseDatabaseSchemaEditor
from django.db.migrations.state import StateApps

from kueueui.cluster.schema.redaction import redact_message

# Later releases start a denial with this, and redact only the job's own values from its reason.
_REDACTED_PREFIX = "The API server rejected the change"
_KINDS_WITHOUT_POD_SPEC = ("WorkloadPriorityClass", "PriorityClass", "LocalQueue", "ClusterQueue")


def redact_denials(apps: StateApps, schema_editor: BaseDatabaseSchemaEditor) -> None:
    entries = apps.get_model("actions", "AuditEntry").objects
    denials = entries.filter(message__contains=" denied ").exclude(message__startswith=_REDACTED_PREFIX)
    for entry_id, message in list(denials.exclude(kind__in=_KINDS_WITHOUT_POD_SPEC).values_list("id", "message")):
        entries.filter(id=entry_id).update(message=redact_message(message))
    if schema_editor.connection.vendor == "postgresql":
        schema_editor.connection.check_constraints()  # deferred checks would block a later ALTER TABLE


class Migration(migrations.Migration):
    dependencies = [("actions", "0003_preconditions")]

    operations = [migrations.RunPython(redact_denials, migrations.RunPython.noop)]
