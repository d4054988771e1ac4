"""The times in a job's timeline that its row does not hold."""

from collections.abc import Sequence
from dataclasses import dataclass

from kueueui.records.base import Timestamp
from kueueui.verdicts.models import Job, TimelineEntry
from kueueui.verdicts.scope import Scope

_Type = TimelineEntry.Type


@dataclass(slots=True)
class JobMilestones:
    is_first_verdict: bool = True  # its state and first cause have never changed
    running_at: Timestamp | None = None  # when it first ran after its latest eviction
    evicted_at: Timestamp | None = None  # the latest eviction, for any reason
    preempted_at: Timestamp | None = None  # the latest preemption


def load_job_milestones(scope: Scope, rows: Sequence[Job]) -> dict[int, JobMilestones]:
    """Return the milestones of each of `rows`, by row id."""
    milestones_by_id = {row.id: JobMilestones() for row in rows}
    entries = TimelineEntry.objects.visible_to(scope).filter(job_id__in=milestones_by_id)
    ids_with_verdict = set()
    # The type is filtered in Python, or SQLite may scan the index on it.
    for job_id, entry_type, state, at in entries.order_by("at", "id").values_list("job_id", "type", "state", "at"):
        milestones = milestones_by_id[job_id]
        if entry_type == _Type.VERDICT:
            milestones.is_first_verdict = job_id not in ids_with_verdict
            ids_with_verdict.add(job_id)
            if state == "running" and milestones.running_at is None:
                milestones.running_at = at
        elif entry_type in (_Type.EVICTION, _Type.PREEMPTION):
            milestones.evicted_at, milestones.running_at = at, None
            if entry_type == _Type.PREEMPTION:
                milestones.preempted_at = at
    return milestones_by_id
