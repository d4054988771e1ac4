import json
from itertools import batched

from django.db import migrations, models
from django.db.backends.base.schema import BaseDatabaseSchemaEditor
from django.db.migrations.state import StateApps

BATCH_SIZE = 500


def fill_node_column(apps: StateApps, schema_editor: BaseDatabaseSchemaEditor) -> None:
    pods = apps.get_model("mirror", "MirroredObject").objects.filter(kind="Pod")
    with schema_editor.connection.cursor() as cursor:
        for uids in batched(list(pods.values_list("uid", flat=True)), BATCH_SIZE, strict=False):
            rows = pods.model.objects.filter(uid__in=uids).values_list("uid", "record")
            values = [(json.loads(record).get("node") or None, uid) for uid, record in rows]
            cursor.executemany("UPDATE mirror_mirroredobject SET node = %s WHERE uid = %s", values)


class Migration(migrations.Migration):
    dependencies = [("mirror", "0004_workload_versions")]

    operations = [
        migrations.AddField("mirroredobject", "node", models.TextField(null=True)),
        migrations.RunPython(fill_node_column, migrations.RunPython.noop),
        migrations.AddIndex(
            "mirroredobject",
            models.Index(fields=["node"], condition=models.Q(node__isnull=False), name="mirror_by_node"),
        ),
    ]
