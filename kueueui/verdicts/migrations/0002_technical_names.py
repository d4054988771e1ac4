from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("verdicts", "0001_initial")]

    operations = [
        migrations.RemoveIndex("job", "verdicts_jo_created_402833_idx"),
        migrations.RemoveIndex("job", "listing"),
        migrations.RemoveIndex("job", "holders"),
        migrations.RemoveIndex("job", "starts"),
        migrations.RemoveIndex("job", "deleted_jobs"),
        migrations.RemoveConstraint("job", "one_row_per_live_job"),
        migrations.RenameModel("Entry", "TimelineEntry"),
        migrations.RenameModel("Digest", "SharedDocument"),
        migrations.RenameModel("Stretch", "SamplingInterval"),
        migrations.RenameField("job", "case", "diagnosis"),
        migrations.RenameField("job", "created", "created_at"),
        migrations.RenameField("job", "since", "changed_at"),
        migrations.RenameField("job", "gone_at", "deleted_at"),
        migrations.RenameField("progress", "judged_jobs", "diagnosed_jobs"),
        migrations.AddField("job", "culprits", models.TextField(default="")),
        migrations.AddField("progress", "format_version", models.IntegerField(default=1)),
    ]
