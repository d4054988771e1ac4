"""Requested replays, which a background step runs one at a time."""

from django.db import models


class Replay(models.Model):
    """A replay covers every tenant's jobs, so only cluster-wide scopes may read it."""

    created_at = models.FloatField()  # also the end of the period
    period_seconds = models.FloatField()
    manifests = models.TextField()  # the records of the changed objects, as JSON; empty once it has ended
    changed_objects = models.JSONField()
    state = models.TextField(default="queued")
    progress = models.FloatField(default=0)
    attempt_count = models.IntegerField(default=0)
    result = models.TextField(default="")  # a ReplayResult as JSON
    error = models.TextField(default="")
