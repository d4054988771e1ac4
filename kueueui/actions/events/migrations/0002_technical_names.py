from django.db import migrations


class Migration(migrations.Migration):
    dependencies = [("warnings", "0001_initial")]

    operations = [
        migrations.RenameModel("Notice", "WarningEvent"),
        migrations.RenameField("warningevent", "tried", "attempted"),
    ]
