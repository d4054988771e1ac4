from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("actions", "0001_initial")]

    operations = [
        migrations.RenameModel("Concern", "AffectedJob"),
        migrations.RenameField("auditentry", "after", "depends_on"),
        migrations.AlterField(
            "auditentry",
            "depends_on",
            models.ForeignKey("actions.auditentry", models.CASCADE, null=True, related_name="dependents"),
        ),
        migrations.AlterField(
            "affectedjob",
            "entry",
            models.ForeignKey("actions.auditentry", models.CASCADE, related_name="affected_jobs"),
        ),
    ]
