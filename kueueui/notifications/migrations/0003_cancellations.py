from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("notifications", "0002_start_and_visit_times")]

    operations = [
        migrations.CreateModel(
            name="Cancellation",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("subscriber_key", models.TextField()),
                ("target", models.TextField()),
                ("cancelled_at", models.FloatField(db_index=True)),
            ],
            options={
                "constraints": [
                    models.UniqueConstraint(fields=("subscriber_key", "target"), name="one_cancellation_per_target")
                ],
            },
        ),
    ]
