"""Rules for a worker cluster, on the copies of jobs that a manager has dispatched to it."""

from msgspec.structs import replace

from kueueui.diagnosis.builder import DiagnosisBuilder
from kueueui.diagnosis.cause_factories import build_cause
from kueueui.diagnosis.multikueue.remote_causes import build_class_missing_cause, changes_job
from kueueui.diagnosis.multikueue.workers import find_missing_pod_classes
from kueueui.diagnosis.state.object_store import ObjectStore
from kueueui.diagnosis.state.owner_graph import PREBUILT_WORKLOAD_KEY, DiagnosisTarget, get_label_or_annotation
from kueueui.formatting import format_timestamp
from kueueui.records.base import Timestamp
from kueueui.records.jobs import Job, Workload
from kueueui.records.pods import Pod
from kueueui.records.verdict import Cause, Note

# The manager normally copies a Workload, and later its job, within a second or two.
COPY_TIMEOUT_SECONDS = 60


def awaits_adoption(store: ObjectStore, target: DiagnosisTarget) -> bool:
    """Return whether `target` is a copied job that does not own its Workload yet. That Workload has the diagnosis."""
    record = target.record
    if target.workload or not isinstance(record, Job | Pod):
        return False
    workload = store.get_object(Workload, get_label_or_annotation(record, PREBUILT_WORKLOAD_KEY), record.namespace)
    return bool(workload and not workload.owners)


def diagnose_copy(builder: DiagnosisBuilder, origin: str) -> None:
    """Correct the diagnosis of a job that the manager `origin` owns."""
    workload = builder.workload
    if workload and builder.record is workload and not workload.owners:
        builder.orphan = False
        builder.causes += map(build_class_missing_cause, find_missing_pod_classes(builder.store, builder.pod_sets))
        if builder.started_at and not builder.causes:
            builder.add_causes(_build_job_pending_cause(builder.store, builder.started_at))
    builder.causes = [
        replace(cause, remedies=tuple(remedy for remedy in cause.remedies if not changes_job(remedy)))
        for cause in builder.causes
    ]
    # The manager copies the priority's value, so the worker does not need its WorkloadPriorityClass.
    builder.notes = [note for note in builder.notes if note.code != "priority-class-deleted"]
    message = f'It is a copy that the MultiKueue manager "{origin}" owns. Change or stop the job on that cluster.'
    builder.notes.append(Note("dispatched-copy", message))


def _build_job_pending_cause(store: ObjectStore, admitted_at: Timestamp) -> Cause:
    if not store.dependencies.has_passed(admitted_at + COPY_TIMEOUT_SECONDS):
        message = "Its Workload is admitted. The manager creates the job next, normally within seconds."
        return build_cause("awaiting-kueue", "nobody", "it is admitted, and the manager has yet to create it", message)
    return build_cause(
        "unknown",
        "nobody",
        "it is admitted, but the manager has not created it",
        f"Its Workload was admitted at {format_timestamp(admitted_at)}, but has no job. The manager may be "
        "disconnected, or the worker may refuse the job: it may lack the kind's CRD, or deny the manager's request. "
        "An admin can find the error in the log of the manager's Kueue.",
    )
