from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("mirror", "0002_technical_names")]

    operations = [migrations.AddField("mirrorstate", "clock_offset", models.FloatField(null=True))]
