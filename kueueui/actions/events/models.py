from django.db import models


class WarningEvent(models.Model):
    """A Warning event that should exist. It is stored so that a restart does not send it again before `due_at`."""

    name = models.TextField(primary_key=True)  # the event's
    job_key = models.TextField(db_index=True)
    namespace = models.TextField()
    due_at = models.FloatField(db_index=True)
    attempted = models.BooleanField(default=False)  # sending was attempted at least once
    event = models.TextField()  # as JSON, without its times
