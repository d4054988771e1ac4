"""Rules whose remedies patch a batch Job instead of resubmitting it: its tolerations and parallelism are mutable."""

from msgspec.structs import replace

from kueueui.diagnosis.cause_factories import build_cause, build_resubmit_remedy
from kueueui.diagnosis.render.kubectl import build_patch_command
from kueueui.diagnosis.state.object_store import ObjectStore
from kueueui.diagnosis.state.owner_graph import PREBUILT_WORKLOAD_KEY, DiagnosisTarget, get_label_or_annotation
from kueueui.formatting import format_count
from kueueui.records.base import KUEUE_PREFIX
from kueueui.records.job_diagnosis import WorkloadRequest
from kueueui.records.jobs import Job
from kueueui.records.queues import ResourceFlavor
from kueueui.records.verdict import Cause, Remedy
from kueueui.scheduler.label_matching import find_untolerated_taints

_FALSE_VALUES = ("false", "f", "0")  # as Go parses a boolean


def _is_patchable(job: Job) -> bool:
    # Kueue stops reconciling a job whose spec no longer matches its prebuilt Workload.
    is_batch_job = job.kind == "Job" and job.framework == "batch/job"
    return is_batch_job and bool(job.pod_sets) and not get_label_or_annotation(job, PREBUILT_WORKLOAD_KEY)


def add_patch_remedies(
    store: ObjectStore, target: DiagnosisTarget, cause: Cause, queue_name: str, workload_request: WorkloadRequest | None
) -> Cause:
    """Return `cause` with a remedy that patches the job, or unchanged if no patch applies."""
    job = target.job
    if not job or not _is_patchable(job) or not workload_request:
        return cause
    if cause.code == "flavor-taint-untolerated" and (remedy := _build_toleration_remedy(store, job, cause)):
        return replace(cause, remedies=(remedy,))
    if cause.code == "exceeds-max-quota" and cause.who == "submitter" and _can_run_pods_sequentially(job):
        reclaimable_count = sum(count for _, count in target.workload.reclaimable) if target.workload else 0
        pod_count = job.pod_sets[0].count - reclaimable_count
        if remedy := _build_parallelism_remedy(store, job, pod_count, queue_name, workload_request):
            return replace(cause, remedies=(remedy, *cause.remedies))
    return cause


def check_pod_count(job: Job) -> Cause | None:
    """Return a cause if `job` is scaled to zero pods. Kueue admits such a job and reports its pods as ready."""
    if not job.pod_sets or job.long_running or job.completions == 0 or any(pod_set.count for pod_set in job.pod_sets):
        return None
    if job.framework == "batch/job":
        patch = {"spec": {"parallelism": 1}}
        command = build_patch_command("job", job.name, patch, job.namespace) if _is_patchable(job) else None
        explanation, remedy = "Its spec.parallelism is 0", Remedy("Raise the parallelism; this sets it to 1.", command)
    else:
        explanation, remedy = "Each of its pod counts is 0", build_resubmit_remedy("with at least one pod")
    message = f"{explanation}, so it creates no pods and makes no progress."
    return build_cause("scaled-to-zero", "submitter", "it asks for no pods", message, remedies=[remedy])


def _can_run_pods_sequentially(job: Job) -> bool:
    """Return whether `job` still runs all of its pods with a lower spec.parallelism.

    Without spec.completions, which is immutable, the first successful pod completes the Job.
    """
    ties_completions = job.annotations.get(KUEUE_PREFIX + "job-completions-equal-parallelism", "false")
    return job.completions is not None and not job.pod_sets[0].min_count and ties_completions.lower() in _FALSE_VALUES


def _build_toleration_remedy(store: ObjectStore, job: Job, cause: Cause) -> Remedy | None:
    flavor = store.get_object(ResourceFlavor, cause.culprit.name) if cause.culprit else None
    if flavor is None or job.started_at:
        return None
    existing = job.pod_sets[0].spec.tolerations
    taints = find_untolerated_taints(flavor.taints, existing + flavor.tolerations)
    tolerations = [
        {"key": taint.key, "operator": "Equal", "value": taint.value, "effect": taint.effect} for taint in taints
    ]
    path = "/spec/template/spec/tolerations"
    additions = [(f"{path}/-", toleration) for toleration in tolerations] if existing else [(path, tolerations)]
    operations = [{"op": "add", "path": pointer, "value": value} for pointer, value in additions]
    text = f'If the job may run on the nodes of "{flavor.name}", add the toleration.'
    return Remedy(text, build_patch_command("job", job.name, operations, job.namespace)) if taints else None


def _build_parallelism_remedy(
    store: ObjectStore, job: Job, pod_count: int, queue_name: str, workload_request: WorkloadRequest
) -> Remedy | None:
    """Build a remedy that lowers spec.parallelism to fit the maximum quota. The request is for `pod_count` pods."""
    max_quota, parallelism = store.get_potential_available(queue_name), pod_count
    for request in workload_request.groups:
        max_pods_by_flavor = (
            min(
                (max_quota.get((flavor, name), 0) * pod_count // total for name, total in request.requests if total),
                default=parallelism,
            )
            for flavor in request.flavors
        )
        parallelism = min(parallelism, max(max_pods_by_flavor, default=0))
    if not 0 < parallelism < pod_count:
        return None
    text = f"If its pods need not all run together, run {format_count(parallelism, 'pod')} at a time."
    return Remedy(text, build_patch_command("job", job.name, {"spec": {"parallelism": parallelism}}, job.namespace))
