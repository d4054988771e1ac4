"""Stores the events of changed jobs, and the findings, as Notice rows."""

from collections.abc import Callable, Iterable
from itertools import batched

from django.db import transaction

from kueueui.diagnosis.render.redaction import redact_queue_suggestion
from kueueui.notifications.events import MAX_EVENT_AGE_SECONDS, JobEvent, derive_job_events, format_notice_key
from kueueui.notifications.models import Notice
from kueueui.notifications.recipients import RecipientIndex
from kueueui.records.base import Timestamp
from kueueui.records.verdict import Finding
from kueueui.verdicts.queries.jobs import select_job_rows
from kueueui.verdicts.queries.sweeps import SWEEP_IDLE_SECONDS
from kueueui.verdicts.queries.verdicts import list_visible_findings
from kueueui.verdicts.scope import ALL_NAMESPACES

# How long an event must persist. Watches of different kinds are not ordered, so a job can briefly appear blocked.
DEBOUNCE_SECONDS = 5
FINDING_GROUP = "finding"
BATCH_SIZE = 500
_FINDING_REFRESH_SECONDS = 3600


def collect_job_notices(
    verify_lease: Callable[[], None], recipients: RecipientIndex, after_revision: int, now: Timestamp
) -> None:
    """Store the events of the jobs that changed after `after_revision`. Repeating a call has no effect."""
    if recipients.earliest_since is None:
        return
    jobs = select_job_rows(ALL_NAMESPACES)
    cutoff = max(recipients.earliest_since, now - MAX_EVENT_AGE_SECONDS)
    changed_ids = list(jobs.filter(revision__gt=after_revision, changed_at__gte=cutoff).values_list("id", flat=True))
    for job_ids in batched(changed_ids, BATCH_SIZE, strict=False):
        events = derive_job_events(list(jobs.filter(id__in=job_ids)), recipients, now)
        stored = _index_notices(Notice.objects.filter(job_id__in={event.row.id for event in events.values()}))
        notices = []
        for (destination_key, key), event in events.items():
            previous = stored.get((destination_key, key))
            if previous is None or event.occurred_at > previous.occurred_at:
                # A recurrence extends the suppression of a processed notice, and restarts the delay of any other.
                due_at = None if previous and previous.due_at is None else _compute_due_time(event, now)
                notices.append(
                    Notice(
                        destination_id=destination_key,
                        key=key,
                        group=event.group,
                        job_id=event.row.id,
                        occurred_at=event.occurred_at,
                        due_at=due_at,
                    )
                )
        _save_notices(verify_lease, notices)


def _compute_due_time(event: JobEvent, now: Timestamp) -> Timestamp:
    # A job that is created within SWEEP_IDLE_SECONDS would continue the sweep.
    delay = SWEEP_IDLE_SECONDS if event.type == "finished" and event.is_sweep_event else 0
    return max(now, event.occurred_at + delay) + DEBOUNCE_SECONDS


def load_findings(recipients: RecipientIndex) -> dict[tuple[str, str], Finding]:
    """Return the current findings by destination key and notice key."""
    findings = {}
    for finding in list_visible_findings(ALL_NAMESPACES):
        key = format_notice_key("finding", None, repr((finding.code, finding.subject)))
        destinations = recipients.list_finding_destinations(finding.subject.namespace or "")
        for destination_key, is_cluster_wide in destinations.items():
            findings[destination_key, key] = finding if is_cluster_wide else redact_queue_suggestion(finding)
    return findings


def collect_finding_notices(
    verify_lease: Callable[[], None], recipients: RecipientIndex, now: Timestamp, new_destination_keys: set[str]
) -> None:
    """Store the current findings. Those of `new_destination_keys` are stored as processed, since they are not new."""
    stored = _index_notices(Notice.objects.filter(job_id=None))
    notices = []
    for destination_key, key in load_findings(recipients):
        previous = stored.get((destination_key, key))
        if previous is None or now - previous.occurred_at > _FINDING_REFRESH_SECONDS:
            is_known = destination_key in new_destination_keys or (previous and previous.due_at is None)
            due_at = None if is_known else now + DEBOUNCE_SECONDS
            notices.append(
                Notice(destination_id=destination_key, key=key, group=FINDING_GROUP, occurred_at=now, due_at=due_at)
            )
    _save_notices(verify_lease, notices)


def _index_notices(notices: Iterable[Notice]) -> dict[tuple[str, str], Notice]:
    return {(notice.destination_id, notice.key): notice for notice in notices}


def _save_notices(verify_lease: Callable[[], None], notices: list[Notice]) -> None:
    if notices:
        with transaction.atomic():
            verify_lease()
            Notice.objects.bulk_create(
                notices,
                update_conflicts=True,
                unique_fields=["destination", "key"],
                update_fields=["occurred_at", "due_at"],
            )
