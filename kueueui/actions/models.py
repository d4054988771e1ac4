"""The audit log, which is also the queue of work still to be sent. Times are seconds since the epoch.

`at` and `finished_at` are compared with verdicts, so they use the cluster's clock. Leases use the local clock.
"""

from collections.abc import Callable, Iterable
from typing import Self

from django.db import models

from kueueui.verdicts.models import Job, Progress, TimelineEntry
from kueueui.verdicts.scope import Scope, ScopedQuerySet


class Run(models.Model):
    """One action request, which has an audit entry for each object."""

    id = models.UUIDField(primary_key=True)
    at = models.FloatField()
    actor = models.TextField()
    identity = models.TextField()  # the Actor as JSON, for later access reviews
    action = models.TextField()
    title = models.TextField()
    warnings = models.JSONField(default=list)
    # Until this time, the web process that holds the actor's token in memory sends the entries, and no worker does.
    leased_until = models.FloatField(default=0)


class AuditQuerySet(ScopedQuerySet["AuditEntry"]):
    def filter_readable(self, scope: Scope, actor: str) -> Self:
        """Keep the entries in the namespaces of `scope`, and those of `actor` on cluster-scoped objects."""
        return self.all() if scope.is_cluster_wide else self.visible_to(scope) | self.filter(actor=actor, namespace="")


class AuditEntry(models.Model):
    """One target object, or one refused request. The row is committed before any write is sent."""

    class Result(models.TextChoices):
        PENDING = "pending"
        SENDING = "sending"  # some writes may have been applied
        DONE = "done"
        UNCHANGED = "unchanged"
        REFUSED = "refused"
        FAILED = "failed"
        CANCELLED = "cancelled"

    run = models.ForeignKey(Run, models.CASCADE, related_name="entries")
    at = models.FloatField()
    actor = models.TextField()
    action = models.TextField()
    parameters = models.TextField()  # as JSON
    tenant = models.TextField()
    kind = models.TextField()
    namespace = models.TextField()
    name = models.TextField()
    uid = models.TextField()
    job = models.ForeignKey(Job, models.SET_NULL, null=True, related_name="+")
    job_kind = models.TextField(default="")  # copied from the job, whose row is deleted after the retention period
    job_name = models.TextField(default="")
    depends_on = models.ForeignKey("self", models.CASCADE, null=True, related_name="dependents")
    result = models.TextField(choices=Result, default=Result.PENDING)
    code = models.TextField(default="")  # of a refusal
    message = models.TextField(default="")
    precondition = models.TextField(default="null")  # as JSON
    previous = models.TextField(default="{}")  # as JSON: the target's state before the first write
    writes = models.TextField(default="[]")  # as JSON
    command = models.TextField(default="")
    suggested_command = models.TextField(default="")  # of a refusal: what the actor can run instead
    attempts = models.IntegerField(default=0)  # also the fencing token against earlier attempts
    due_at = models.FloatField(null=True)  # the earliest next attempt; null once the result is final
    finished_at = models.FloatField(null=True)

    objects = AuditQuerySet.as_manager()

    class Meta:
        indexes = [
            models.Index(fields=["tenant"]),
            models.Index(fields=["id"], condition=models.Q(due_at__isnull=False), name="unsent_entries"),
        ]

    def build_timeline_entries(self, timestamp: float, format_message: Callable[[str], str]) -> list[TimelineEntry]:
        """Build an unsaved timeline entry for each affected job. `format_message` receives the job's namespace."""
        jobs = self.affected_jobs.values_list("job_id", "job__tenant", "job__namespace")
        return [
            TimelineEntry(
                job_id=job_id,
                tenant=tenant,
                source=f"action/{self.run_id}",
                at=timestamp,
                type=TimelineEntry.Type.ACTION,
                code=self.action,
                message=format_message(namespace),
            )
            for job_id, tenant, namespace in jobs
        ]


class AffectedJob(models.Model):
    """A job whose verdict an audit entry is expected to change."""

    entry = models.ForeignKey(AuditEntry, models.CASCADE, related_name="affected_jobs")
    job = models.ForeignKey(Job, models.CASCADE, related_name="+")


def save_timeline_entries(entries: Iterable[TimelineEntry]) -> None:
    """Insert `entries`, and increment the verdict revision so that open pages reload. Call it in a transaction."""
    TimelineEntry.objects.bulk_create(entries, ignore_conflicts=True)
    Progress.objects.update(revision=models.F("revision") + 1)
