"""Who held which quota and when, and the totals that outlive those records."""

from django.db import models

from kueueui.verdicts.models.jobs import Job
from kueueui.verdicts.scope import ScopedQuerySet


class Admission(models.Model):
    """One interval in which a job held quota, from `reserved_at` to `ended_at`, by the cluster's timestamps."""

    class Ending(models.TextChoices):
        SUCCEEDED = "succeeded"
        FAILED = "failed"
        DELETED = "deleted"
        EVICTED = "evicted"
        REPLACED = "replaced"  # by another Workload of the same job
        UNKNOWN = "unknown"

    job = models.ForeignKey(Job, models.CASCADE, related_name="admissions")
    tenant = models.TextField()
    namespace = models.TextField()
    workload = models.TextField()
    workload_uid = models.TextField()
    local_queue = models.TextField()
    cluster_queue = models.TextField()
    priority = models.BigIntegerField()
    priority_class = models.TextField()
    owner = models.TextField()
    usage = models.TextField()  # FlavorResourceQuantities as JSON
    pod_sets = models.TextField(default="")  # as JSON, with the fields that decide admission; empty if not known
    resizes = models.TextField(default="")  # later values of `usage`, as JSON pairs with their times; or empty
    is_first = models.BooleanField()  # no earlier admission of the job is recorded
    past_run_seconds = models.FloatField(default=0)  # Kueue's total for the Workload's earlier admissions
    queued_at = models.FloatField()  # the job's submission, or the end of its previous admission
    reserved_at = models.FloatField()
    started_at = models.FloatField(null=True)  # when it had passed its admission checks
    evicted_at = models.FloatField(null=True)
    ended_at = models.FloatField(null=True)
    ending = models.TextField(choices=Ending, default="")  # empty while it holds the quota
    is_estimated = models.BooleanField(default=False)  # its end was not observed and has no timestamp
    eviction_reason = models.TextField(default="")
    preemptor = models.TextField(default="")  # as "Kind/namespace/name"; not redacted
    preemptor_tenant = models.TextField(default="")

    objects = ScopedQuerySet.as_manager()

    class Meta:
        indexes = [
            models.Index(fields=["ended_at"], name="admissions_by_end"),
            models.Index(fields=["queued_at"], name="admissions_by_submission"),
        ]
        constraints = [models.UniqueConstraint(fields=["workload_uid", "reserved_at"], name="one_row_per_admission")]


class QuotaVersion(models.Model):
    """A ClusterQueue's cohort and nominal quota, from `at` until its next version."""

    cluster_queue = models.TextField()
    at = models.FloatField()
    cohort = models.TextField()
    nominal = models.TextField()  # FlavorResourceQuantities as JSON; empty once the queue is deleted


class UsagePeriod(models.Model):
    """The usage totals of a UTC day or month, or of its part up to `end`. They have every tenant's data."""

    is_month = models.BooleanField()  # also for a block of a month's days
    start = models.FloatField()
    end = models.FloatField()
    is_stale = models.BooleanField(default=False)  # a record in the period was written after the totals were begun
    is_final = models.BooleanField(default=False)  # retention has deleted records, so it cannot be recomputed
    group_count = models.IntegerField(null=True)  # null until the totals are written
    summary = models.BinaryField(default=b"")  # the totals of all tenants together; see `store/usage_totals.py`
    body = models.BinaryField(default=b"")  # the totals by tenant

    class Meta:
        # A covering index, since SQLite stores these columns in one row with the large ones.
        indexes = [
            models.Index(fields=["end", "start", "is_month", "is_stale", "is_final", "group_count"], name="periods")
        ]
