from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("notifications", "0001_initial"),
    ]

    operations = [
        migrations.AddField(
            model_name="destination",
            name="route_start_times",
            field=models.JSONField(default=dict),
        ),
        migrations.AddField(
            model_name="subscriber",
            name="is_reminded",
            field=models.BooleanField(default=False),
        ),
        migrations.AddField(
            model_name="subscriber",
            name="visited_at",
            field=models.FloatField(default=0),
        ),
    ]
