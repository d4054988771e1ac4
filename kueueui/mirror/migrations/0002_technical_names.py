from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("mirror", "0001_initial")]

    operations = [
        migrations.RenameModel("Row", "MirroredObject"),
        migrations.RenameModel("Head", "MirrorState"),
        migrations.RenameModel("Claim", "StepLease"),
        migrations.RenameField("mirroredobject", "feed", "watch_key"),
        migrations.RenameField("mirroredobject", "written", "written_sequence"),
        migrations.RenameField("mirroredobject", "gone_at", "deleted_at"),
        migrations.RenameField("mirrorstate", "floor", "compacted_sequence"),
        migrations.RenameField("mirrorstate", "format", "schema_version"),
        migrations.RenameField("mirrorstate", "feeds", "watch_states"),
        migrations.RenameField("mirrorstate", "beat", "heartbeat_at"),
        migrations.RenameField("mirrorstate", "lease_checked", "lease_checked_at"),
        migrations.RenameField("mirrorstate", "judged_at", "diagnosed_at"),
        migrations.RenameField("steplease", "expires", "expires_at"),
        migrations.RenameIndex("mirroredobject", "mirror_by_sequence", "mirror_row_sequenc_c6c8ad_idx"),
        migrations.RenameIndex("mirroredobject", "mirror_by_name", "mirror_row_kind_0782a7_idx"),
        migrations.AddField("mirroredobject", "index_key", models.BigIntegerField(null=True)),
        migrations.AddIndex(
            "mirroredobject",
            models.Index(fields=["index_key"], condition=models.Q(index_key__isnull=False), name="mirror_by_index_key"),
        ),
    ]
