"""The copy of the cluster. Times are seconds since the epoch, as in the records."""

from django.db import models


class MirroredObject(models.Model):
    """One object's record. A deleted object's row remains as a tombstone until change streams have read it."""

    uid = models.TextField(primary_key=True)
    watch_key = models.TextField()  # of the watch that wrote the row
    kind = models.TextField()
    namespace = models.TextField()
    name = models.TextField()
    index_key = models.BigIntegerField(null=True)  # see index_keys.py
    node = models.TextField(null=True)  # noqa: DJ001  # of a bound pod; NULL keeps other objects out of the index
    sequence = models.BigIntegerField()  # of the batch that last wrote or deleted the row
    written_sequence = models.BigIntegerField()  # of the batch that last wrote the row
    deleted_at = models.FloatField(null=True)
    is_pruned = models.BooleanField(db_default=False)  # missing from a list, so `record` may not be the final version
    record = models.TextField()  # as JSON

    class Meta:
        indexes = [
            models.Index(fields=["sequence"], name="mirror_by_sequence"),
            models.Index(fields=["kind", "namespace", "name"], name="mirror_by_name"),
            models.Index(fields=["index_key"], condition=models.Q(index_key__isnull=False), name="mirror_by_index_key"),
            models.Index(fields=["node"], condition=models.Q(node__isnull=False), name="mirror_by_node"),
        ]


class WorkloadVersion(models.Model):
    """A Workload just before or after it released its quota. A later admission erases those facts from its status."""

    sequence = models.BigIntegerField(db_index=True)
    written_at = models.FloatField()
    record = models.TextField()  # as JSON


class MirrorState(models.Model):
    """A singleton with the state of the whole mirror. Every batch locks it."""

    sequence = models.BigIntegerField(default=0)  # of the latest batch
    compacted_sequence = models.BigIntegerField(default=0)  # a change stream behind this has missed deletions
    schema_version = models.TextField(default="")  # of the stored records
    cluster_uid = models.TextField(default="")
    server = models.TextField(default="")
    namespaces = models.JSONField(null=True)  # the only ones that are mirrored
    watch_states = models.TextField(default="[]")  # as JSON, cursors included
    heartbeat_at = models.FloatField(null=True)  # when the pollers last reported
    lease_checked_at = models.FloatField(null=True)  # when Kueue's Lease was last read
    diagnosed_at = models.FloatField(null=True)  # when the verdicts last matched the mirror
    diagnosed_sequence = models.BigIntegerField(default=0)  # the verdicts include the deletions up to this batch
    clock_offset = models.FloatField(null=True)  # the API server's time minus the database's
    stopped_at = models.FloatField(null=True)  # the frozen clock, when the source is a file


class StepLease(models.Model):
    """The lease on one background step."""

    step = models.TextField(primary_key=True)
    holder = models.TextField()  # never reused, so it is also the fencing token
    expires_at = models.DateTimeField()  # by the database's clock, which all hosts share
