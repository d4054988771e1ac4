from django.db import migrations
from django.db.backends.base.schema import BaseDatabaseSchemaEditor
from django.db.migrations.state import StateApps

COLUMNS = [("verdicts_shareddocument", "body"), ("verdicts_job", "diagnosis"), ("mirror_mirroredobject", "record")]


def enable_lz4(apps: StateApps, schema_editor: BaseDatabaseSchemaEditor) -> None:
    """PostgreSQL's default method takes several times as long to compress a value. Stored values are not rewritten."""
    if schema_editor.connection.vendor != "postgresql":
        return
    with schema_editor.connection.cursor() as cursor:
        cursor.execute("SELECT 1 FROM pg_settings WHERE name = 'default_toast_compression' AND 'lz4' = ANY(enumvals)")
        for table, column in COLUMNS if cursor.fetchone() else ():
            cursor.execute(f"ALTER TABLE {table} ALTER COLUMN {column} SET COMPRESSION lz4")


class Migration(migrations.Migration):
    dependencies = [("verdicts", "0017_usage_tables"), ("mirror", "0005_pod_node")]

    operations = [migrations.RunPython(enable_lz4, migrations.RunPython.noop)]
