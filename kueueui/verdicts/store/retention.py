"""Deletes jobs and timeline entries that are older than the retention period."""

from collections.abc import Callable
from typing import Any

from django.db import transaction
from django.db.models import Exists, F, OuterRef, QuerySet

from kueueui.records.base import Timestamp
from kueueui.verdicts.models import Job, Progress, TimelineEntry

DELETE_BATCH_SIZE = 500  # keeps transactions short, so that the verdict writer is not blocked


def delete_expired_rows(cutoff: Timestamp, guard: Callable[[], None]) -> None:
    """Delete the jobs that were removed from the cluster before `cutoff`, and the timeline entries older than it."""
    _delete_in_batches(Job.objects.filter(deleted_at__lt=cutoff), guard)
    expired = TimelineEntry.objects.filter(at__lt=cutoff)
    _delete_in_batches(expired.filter(type__in=set(TimelineEntry.Type) - {TimelineEntry.Type.VERDICT}), guard)
    # Keep each job's last verdict before the cutoff: it is the initial state of the remaining timeline.
    verdicts = expired.filter(type=TimelineEntry.Type.VERDICT)
    later_verdicts = verdicts.filter(job=OuterRef("job"), id__gt=OuterRef("id"))
    _delete_in_batches(verdicts.filter(Exists(later_verdicts)), guard)


def _delete_in_batches(rows: QuerySet[Any], guard: Callable[[], None]) -> None:
    while ids := list(rows.values_list("id", flat=True)[:DELETE_BATCH_SIZE]):
        with transaction.atomic():
            guard()
            Progress.objects.update(revision=F("revision") + 1)
            rows.filter(id__in=ids).only("id").delete()
