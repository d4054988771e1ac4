"""Time series of each queue's load. Wait times and preemptions are computed from admissions instead."""

from django.db import models

from kueueui.verdicts.scope import ScopedQuerySet


class Series(models.Model):
    """A LocalQueue's part of one ClusterQueue or, with no tenant, a whole ClusterQueue."""

    tenant = models.TextField()
    local_queue = models.TextField()
    cluster_queue = models.TextField()
    levels = models.TextField()  # those of its latest sample

    objects = ScopedQuerySet.as_manager()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["cluster_queue", "tenant", "local_queue"], name="one_series")]


class Sample(models.Model):
    """The levels from `at` until the next sample. Samples have no tenant: query them through a scoped series."""

    series = models.ForeignKey(Series, models.CASCADE, related_name="samples", db_index=False)
    at = models.FloatField(db_index=True)
    levels = models.TextField()  # `history.Levels` as JSON

    class Meta:
        indexes = [models.Index(fields=["series", "at"])]


class SamplingInterval(models.Model):
    """An interval during which samples were taken. The levels between two intervals are unknown."""

    start = models.FloatField()
    end = models.FloatField()
    revision = models.BigIntegerField()  # of the verdicts, when they were last sampled


class ClusterEvent(models.Model):
    """A change to the configuration, an outage of Kueue, or a gap in which jobs may have been missed."""

    class Type(models.TextChoices):
        CREATED = "created"
        CHANGED = "changed"
        DELETED = "deleted"
        OUTAGE = "outage"
        GAP = "gap"

    type = models.TextField(choices=Type)
    at = models.FloatField(db_index=True)
    ended_at = models.FloatField(null=True)  # equals `at` for a change; null for an outage that continues
    kind = models.TextField(default="")
    namespace = models.TextField(default="")
    name = models.TextField(default="")
    tenant = models.TextField(default="")  # empty unless the object is a LocalQueue
    changes = models.TextField(default="[]")  # as JSON: each field with its old and new value

    objects = ScopedQuerySet.as_manager()


class ConfigObject(models.Model):
    """The last known fields of a queue, flavor, class or other configuration object, to find what changes."""

    kind = models.TextField()
    namespace = models.TextField()
    name = models.TextField()
    tenant = models.TextField()
    fields = models.TextField()  # `config_fields.ConfigFields` as JSON
