"""Keeps what is known of a job while Kubernetes deletes its objects, one at a time and in any order."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from kueueui.diagnosis.engine import Engine
from kueueui.records.job_diagnosis import JobDiagnosis, WaitReasons
from kueueui.records.queues import LocalQueue
from kueueui.records.snapshot import DELETED_OUTCOME, classify_outcome
from kueueui.scheduler.pod_requests import compute_pod_requests, sum_resources, sum_usage_by_resource
from kueueui.verdicts.models import Admission
from kueueui.verdicts.store.admissions import decode_usage

# A Workload that outlives its job has other values for these fields.
_JOB_FIELDS = ("created_at", "labels", "generate_name", "controller", "owner", "sweep", "long_running")
_QUEUE_FIELDS = ("local_queue", "cluster_queue", "requests", "pod_count", "workload")
_WORKLOAD_FIELDS = ("priority", "priority_class", "priority_class_kind", "conditions")


def build_ended_diagnosis(diagnosis: JobDiagnosis, outcome: str) -> JobDiagnosis:
    """Return `diagnosis` as finished with `outcome`. The causes remain only in the job's timeline."""
    return replace(
        diagnosis,
        phase="finished",
        outcome=outcome,
        causes=(),
        notes=(),
        workload_request=None,
        wait_reasons=WaitReasons(),
    )


def restore_job_fields(diagnosis: JobDiagnosis, previous: JobDiagnosis) -> JobDiagnosis:
    """Complete `diagnosis`, which comes from a Workload alone, with what `previous` had from the job's own object."""
    diagnosis = replace(diagnosis, **{name: getattr(previous, name) for name in _JOB_FIELDS})
    has_ended = classify_outcome(previous.outcome) in ("succeeded", "failed")
    # Kueue reports a pod that its deletion stopped as failed or succeeded.
    is_deleted_pod = previous.kind == "Pod" and previous.outcome == DELETED_OUTCOME and previous.finished_at
    if is_deleted_pod or (has_ended and diagnosis.outcome in ("", DELETED_OUTCOME)):
        phase = "reserved" if diagnosis.phase == "reserved" else "finished"
        return replace(
            build_ended_diagnosis(diagnosis, previous.outcome), phase=phase, finished_at=previous.finished_at
        )
    return diagnosis


def restore_queue_fields(
    diagnosis: JobDiagnosis, previous: JobDiagnosis | None, admissions: Sequence[Admission]
) -> JobDiagnosis:
    """Complete the `diagnosis` of an ended job with the queue, size and start that its objects no longer show."""
    fields: dict[str, Any] = {}
    if previous:
        fields |= {name: getattr(previous, name) for name in _QUEUE_FIELDS if not getattr(diagnosis, name)}
    if previous and previous.workload and not diagnosis.workload_uid:
        fields |= {name: getattr(previous, name) for name in _WORKLOAD_FIELDS}
        fields["finished_at"] = previous.finished_at or diagnosis.finished_at
    if admissions and not diagnosis.usage:
        last = admissions[-1]
        usage = decode_usage(last.usage)
        fields |= {"cluster_queue": last.cluster_queue, "requests": sum_usage_by_resource(usage)}
        fields["workload"] = diagnosis.workload or last.workload
        if last.ending != Admission.Ending.EVICTED:
            fields |= {"usage": usage, "reserved_at": last.reserved_at, "started_at": last.started_at}
    return replace(diagnosis, **fields) if fields else diagnosis


def resolve_queue_fields(diagnosis: JobDiagnosis, engine: Engine) -> JobDiagnosis:
    """Add the ClusterQueue and requests to the `diagnosis` of a job that ended while it was pending."""
    if diagnosis.cluster_queue or not diagnosis.workload_uid:
        return diagnosis
    local_queue = engine.store.get_object(LocalQueue, diagnosis.local_queue, diagnosis.namespace)
    requests = diagnosis.requests or sum_resources(
        tuple((resource, quantity * pod_set.count) for resource, quantity in compute_pod_requests(pod_set.spec).items())
        for pod_set in engine.get_pod_sets(diagnosis.key)
    )
    return replace(diagnosis, cluster_queue=local_queue.cluster_queue if local_queue else "", requests=requests)
