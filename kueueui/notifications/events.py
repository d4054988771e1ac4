"""Derives the reportable events of a job from its stored row.

The derivation has no state, so it is repeated to confirm an event just before its message is written.
"""

import hashlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kueueui.notifications.recipients import Recipient, RecipientIndex
from kueueui.notifications.routes import EventType
from kueueui.notifications.targets import format_sweep_target
from kueueui.records.base import Timestamp
from kueueui.records.job_diagnosis import JobDiagnosis
from kueueui.records.snapshot import NOT_MIRRORED_OUTCOME, classify_outcome
from kueueui.verdicts.queries.job_milestones import JobMilestones, load_job_milestones
from kueueui.verdicts.queries.jobs import JobRow, decode_diagnosis
from kueueui.verdicts.scope import ALL_NAMESPACES

# An older event is not reported, and an event that recurs within this time is not reported again.
MAX_EVENT_AGE_SECONDS = 24 * 3600
# After a first sync, the verdicts of existing jobs can still change as missing objects are confirmed.
_SYNC_SETTLE_SECONDS = 10


class JobEvent(NamedTuple):
    type: EventType
    occurred_at: Timestamp  # in the future, for a wait that has not reached its limit
    recipient: Recipient
    row: JobRow
    diagnosis: JobDiagnosis

    @property
    def is_sweep_event(self) -> bool:
        return bool(self.row.sweep) and self.recipient.aggregates_sweeps and self.type != "blocked"

    @property
    def key(self) -> str:
        """Identifies the event among those of its destination."""
        detail = f"{self.row.cause}/{self.row.culprit}" if self.type == "blocked" else ""
        return format_notice_key(self.type, self.row.id, detail)

    @property
    def group(self) -> str:
        row = self.row
        if self.type != "blocked":
            return f"{self.type}/{format_sweep_target(row) if self.is_sweep_event else row.tenant}"
        # A subscriber's message is authorized for one namespace.
        spans_namespaces = row.culprit and not self.recipient.subscription
        return f"blocked/{'' if spans_namespaces else row.tenant}/{row.cause}/{row.culprit}"


def format_notice_key(event_type: EventType, job_id: int | None, detail: str = "") -> str:
    digest = hashlib.blake2b(detail.encode(), digest_size=8).hexdigest() if detail else ""
    return f"{event_type}/{job_id or ''}/{digest}"


def derive_job_events(
    rows: Sequence[JobRow], recipient_index: RecipientIndex, now: Timestamp
) -> dict[tuple[str, str], JobEvent]:
    """Return the events of `rows` that some recipient has asked for, by destination key and event key."""
    matches = [(row, recipients) for row in rows if (recipients := recipient_index.list_job_recipients(row))]
    milestones = load_job_milestones(ALL_NAMESPACES, [row for row, _ in matches])
    events: dict[tuple[str, str], JobEvent] = {}
    for row, recipients in matches:
        diagnosis = decode_diagnosis(row)
        for recipient in recipients:
            cutoff = max(recipient.since, now - MAX_EVENT_AGE_SECONDS)
            for event_type, occurred_at in _iter_occurrences(row, diagnosis, milestones[row.id], recipient):
                if occurred_at is not None and occurred_at >= cutoff and event_type in recipient.events:
                    event = JobEvent(event_type, occurred_at, recipient, row, diagnosis)
                    events.setdefault((recipient.destination_key, event.key), event)
    return events


def _iter_occurrences(
    row: JobRow, diagnosis: JobDiagnosis, milestones: JobMilestones, recipient: Recipient
) -> Iterator[tuple[EventType, Timestamp | None]]:
    outcome = classify_outcome(diagnosis.outcome)
    if diagnosis.outcome == NOT_MIRRORED_OUTCOME:
        return
    # The time of a job's first verdict says nothing about when the job entered that state.
    first_sync_end = recipient.synced_at + _SYNC_SETTLE_SECONDS
    is_initial_state = milestones.is_first_verdict or row.changed_at < first_sync_end
    if row.state == "blocked":
        yield "blocked", row.created_at if is_initial_state else row.changed_at
    is_running = row.state == "running" and not (diagnosis.evicting or diagnosis.preempted_at)
    if is_running or outcome in ("succeeded", "failed"):
        running_at = milestones.running_at
        if running_at and (milestones.is_first_verdict or running_at < first_sync_end):
            running_at = min(running_at, row.started_at or row.created_at)
        yield "started", running_at or row.started_at
    if outcome != "deleted":
        yield "preempted", milestones.preempted_at
    if row.state == "finished":
        is_undated = is_initial_state and not (row.finished_at or row.deleted_at)
        finished_at = row.created_at if is_undated else row.changed_at
        if outcome == "failed":
            yield "failed", finished_at
        # Any outcome can complete a sweep.
        yield "finished", finished_at
    is_pending = row.state == "waiting" or (row.state == "blocked" and "blocked" not in recipient.events)
    wait_start = max(row.created_at, milestones.evicted_at or 0)
    if is_pending and not milestones.running_at and wait_start >= recipient.waits_since:
        yield "waiting", wait_start + recipient.wait_limit
