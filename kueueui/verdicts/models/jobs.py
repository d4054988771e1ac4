"""Stored verdicts. Times are seconds since the epoch, as in the records."""

from django.db import models

from kueueui.records.base import STORAGE_FORMAT_VERSION
from kueueui.verdicts.models.indexes import SqliteCoveringIndex
from kueueui.verdicts.scope import ScopedQuerySet

# A covering index: lists, counts and triage are answered without reading the wide rows.
_LISTING_COLUMNS = [
    *("deleted_at", "state", "cause", "culprit", "namespace", "kind", "cluster_queue", "created_at", "gpus", "cpus"),
    *("priority", "tenant", "name", "local_queue", "priority_class", "priority_class_kind", "causes"),
    *("who", "workload", "other_classes", "owner", "sweep"),
]
_SQLITE_LISTING_COLUMNS = [*_LISTING_COLUMNS, "cluster", "labels"]
# A deleted job is finished. SQLite uses an index with this condition only for a query with the same term.
IS_UNFINISHED = ~models.Q(state="finished")
# Two covering indexes, in the orders that the aggregates by queue and by namespace group by, so that neither sorts.
# They lack `id`, so count with `Count("*")`.
_QUEUE_COLUMNS = [
    *("cluster_queue", "state", "cause", "changed_at", "created_at", "gpus", "cpus", "tenant", "local_queue"),
]
_TENANT_COLUMNS = [
    *("tenant", "namespace", "local_queue", "state", "priority_class_kind", "priority_class", "other_classes"),
    *("causes", "cluster_queue", "cause", "changed_at", "owner"),
]


class Job(models.Model):
    """One job's diagnosis, and the columns that lists filter and sort by. The row is kept after the job is deleted."""

    key = models.TextField()
    tenant = models.TextField()
    namespace = models.TextField()
    kind = models.TextField()  # in lower case
    name = models.TextField()
    workload = models.TextField()
    state = models.TextField()
    phase = models.TextField()
    who = models.TextField()
    cause = models.TextField()  # the first cause's code
    causes = models.TextField()  # every code, as ",first,second,"
    culprit = models.TextField()  # of the first cause, as "Kind/namespace/name"
    culprits = models.TextField(default="")  # of every cause in `diagnosis`, each between newlines
    local_queue = models.TextField()
    cluster_queue = models.TextField()
    priority = models.BigIntegerField()
    priority_class = models.TextField()
    priority_class_kind = models.TextField()
    other_classes = models.TextField(default="")  # in the format of `culprits`, or empty
    owner = models.TextField(default="")
    sweep = models.TextField(default="")
    cluster = models.TextField(null=True)  # noqa: DJ001  # its MultiKueue worker; NULL keeps other jobs out of the index
    cpus = models.FloatField()
    gpus = models.FloatField()
    created_at = models.FloatField()
    changed_at = models.FloatField()  # when the state or the first cause last changed
    started_at = models.FloatField(null=True)
    finished_at = models.FloatField(null=True)
    deleted_at = models.FloatField(null=True)
    revision = models.BigIntegerField()
    fingerprint = models.BigIntegerField()
    labels = models.TextField()  # as "\nkey=value\nkey=value\n"
    diagnosis = models.TextField()  # a JobDiagnosis as JSON; after the columns that SQLite should read without it

    objects = ScopedQuerySet.as_manager()

    class Meta:
        indexes = [
            models.Index(fields=["name", "namespace"]),
            SqliteCoveringIndex(fields=["tenant", "state"], sqlite_fields=_SQLITE_LISTING_COLUMNS, name="tenant_jobs"),
            SqliteCoveringIndex(
                fields=["cluster_queue", "state"],
                sqlite_fields=["kind", "deleted_at", "created_at", "tenant", "local_queue"],
                name="queue_jobs",
            ),
            models.Index(fields=["created_at", "id"]),
            models.Index(fields=["revision"]),
            models.Index(fields=["owner"], name="owners"),
            models.Index(fields=["sweep", "namespace"], name="sweeps"),
            models.Index(
                fields=["cluster", "deleted_at", "state"],
                condition=models.Q(cluster__isnull=False),
                name="dispatched_jobs",
            ),
            # PostgreSQL's entries do not include `id` by themselves.
            SqliteCoveringIndex(
                fields=[*_LISTING_COLUMNS, "id"], sqlite_fields=_SQLITE_LISTING_COLUMNS, name="listing"
            ),
            models.Index(fields=_QUEUE_COLUMNS, condition=IS_UNFINISHED, name="unfinished_by_queue"),
            models.Index(fields=_TENANT_COLUMNS, condition=IS_UNFINISHED, name="unfinished_by_tenant"),
            models.Index(
                fields=["cluster_queue", "gpus", "cpus", "tenant", "namespace", "local_queue", "deleted_at"],
                condition=models.Q(phase="reserved"),
                name="holders",
            ),
            models.Index(
                fields=["cluster_queue", "started_at", "created_at"],
                condition=models.Q(started_at__isnull=False),
                name="starts",
            ),
            models.Index(fields=["key"], condition=models.Q(deleted_at__isnull=False), name="deleted_jobs"),
        ]
        constraints = [
            models.UniqueConstraint(fields=["key"], condition=models.Q(deleted_at=None), name="one_row_per_live_job")
        ]


class TimelineEntry(models.Model):
    """One entry of a job's timeline. Its message names no other namespace."""

    class Type(models.TextChoices):
        VERDICT = "verdict"
        EVENT = "event"
        EVICTION = "eviction"
        PREEMPTION = "preemption"
        ACTION = "action"
        DELETION = "deletion"

    job = models.ForeignKey(Job, models.CASCADE, related_name="timeline", db_index=False)
    tenant = models.TextField()
    source = models.TextField()  # the deduplication key
    at = models.FloatField()
    type = models.TextField(choices=Type)
    state = models.TextField(default="")  # a verdict's state, or an event's "Normal" or "Warning"
    code = models.TextField(default="")  # a cause code, or Kueue's reason
    message = models.TextField(default="")
    unredacted_message = models.TextField(default="")  # set if `message` hides a job; for cluster-wide readers only
    count = models.IntegerField(default=1)
    # The wait that this entry ends, if any. Its cause is empty if the job was not observed then.
    wait_started_at = models.FloatField(null=True)
    wait_cause = models.TextField(default="")
    preemptor = models.TextField(default="")  # as "Kind/namespace/name"; not redacted
    preemptor_tenant = models.TextField(default="")

    objects = ScopedQuerySet.as_manager()

    class Meta:
        indexes = [
            models.Index(
                fields=["type", "at", "wait_started_at", "wait_cause", "state", "job", "tenant"], name="entries_by_time"
            )
        ]
        constraints = [models.UniqueConstraint(fields=["job", "source"], name="one_entry_per_source")]


class SharedDocument(models.Model):
    """A serialized value that many verdicts share, such as a ClusterQueue's state or its pending queue."""

    key = models.TextField(primary_key=True)
    revision = models.BigIntegerField()
    body = models.BinaryField()


class Progress(models.Model):
    """A singleton with the revision and completeness of the stored verdicts."""

    revision = models.BigIntegerField(default=0)  # incremented whenever something that users see changes
    complete = models.BooleanField(default=False)  # every job has had its first verdict
    diagnosed_jobs = models.IntegerField(default=0)  # while the first verdicts are written
    total_jobs = models.IntegerField(default=0)
    format_version = models.IntegerField(default=STORAGE_FORMAT_VERSION)  # of all stored JSON
