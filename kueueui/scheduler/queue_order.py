"""The order of the pending jobs within a ClusterQueue."""

from kueueui.records.job_diagnosis import JobDiagnosis

type QueueOrder = tuple[int, float, str, str]


def get_queue_order(diagnosis: JobDiagnosis) -> QueueOrder:
    """Return the sort key, head first. A job with no Workload yet is ordered behind all jobs of its priority."""
    queued_at = float("inf") if diagnosis.queued_at is None else diagnosis.queued_at
    return -(diagnosis.priority or 0), queued_at, diagnosis.workload_uid, diagnosis.key
