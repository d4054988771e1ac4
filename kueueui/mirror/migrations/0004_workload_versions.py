from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("mirror", "0003_clock_offset")]

    operations = [
        migrations.AddField("mirroredobject", "is_pruned", models.BooleanField(db_default=False)),
        migrations.AddField("mirrorstate", "diagnosed_sequence", models.BigIntegerField(default=0)),
        migrations.CreateModel(
            "WorkloadVersion",
            [
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("sequence", models.BigIntegerField(db_index=True)),
                ("written_at", models.FloatField()),
                ("record", models.TextField()),
            ],
        ),
    ]
