"""Refuses the actions that MultiKueue would undo, or after which a job could never run."""

from kueueui.actions.exceptions import ActionError
from kueueui.diagnosis.engine import diagnose_snapshot
from kueueui.diagnosis.multikueue.dispatchability import check_dispatchability
from kueueui.diagnosis.state.owner_graph import DiagnosisTarget
from kueueui.mirror.queries import find_record, load_records
from kueueui.records.base import Record
from kueueui.records.cluster_config import INSTALLATION_KIND
from kueueui.records.job_diagnosis import JobDiagnosis
from kueueui.records.jobs import Job, Workload
from kueueui.records.multikueue import ORIGIN_LABEL
from kueueui.records.pods import Pod
from kueueui.records.queues import ClusterQueue, LocalQueue
from kueueui.records.snapshot import Snapshot


def reject_dispatched_copy(record: Record | None) -> None:
    if isinstance(record, Job | Pod | Workload) and (origin := record.labels.get(ORIGIN_LABEL)):
        raise ActionError(
            f'The {record.kind} "{record.name}" is a copy that the MultiKueue manager "{origin}" owns, and the manager '
            "would undo this change. Make it on the manager's cluster."
        )


def reject_undispatchable_job(diagnosis: JobDiagnosis | None) -> None:
    """Raise ActionError if MultiKueue would reject the job again after a reactivation."""
    for cause in diagnosis.causes if diagnosis else ():
        if cause.code in ("managed-by-mismatch", "kind-not-dispatchable"):
            raise ActionError(f"The job could not run. {cause.message} {cause.remedies[0].text}")


def reject_unusable_queue(record: Record | None, local_queue_name: str) -> None:
    """Raise ActionError if the kind or the `managedBy` of the job `record` rules that LocalQueue out."""
    if not isinstance(record, Job | Pod | Workload) or (isinstance(record, Workload) and record.owners):
        return
    local_queue = find_record("LocalQueue", record.namespace, local_queue_name)
    queue = find_record("ClusterQueue", "", local_queue.cluster_queue) if isinstance(local_queue, LocalQueue) else None
    if not isinstance(queue, ClusterQueue) or not (
        queue.checks or (isinstance(record, Job) and record.managing_controller)
    ):
        return
    records = [queue, *load_records(kinds=["AdmissionCheck", "ConfigMap", INSTALLATION_KIND])]
    store = diagnose_snapshot(Snapshot(records, now=0)).store
    if cause := check_dispatchability(store, DiagnosisTarget(record.uid, record), queue):
        advice = cause.remedies[0].text
        if cause.code == "managed-by-mismatch":
            advice = f'Delete it and submit it again in "{local_queue_name}", without managedBy.'
        raise ActionError(f'The job could never run in the queue "{local_queue_name}". {cause.message} {advice}')
