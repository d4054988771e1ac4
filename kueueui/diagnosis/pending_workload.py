"""Runs the rules for a job that has no quota reservation."""

from kueueui.diagnosis.builder import DiagnosisBuilder
from kueueui.diagnosis.cause_factories import build_cause
from kueueui.diagnosis.coverage import build_coverage_notes
from kueueui.diagnosis.feasibility import WorkloadShape, check_feasibility
from kueueui.diagnosis.rules import (
    devices,
    ignored_jobs,
    local_queue,
    priority,
    storage,
    timeouts,
    transient_waits,
    unreconciled_jobs,
    workload_creation,
)
from kueueui.diagnosis.rules.deactivation import check_deactivation
from kueueui.diagnosis.rules.job_patches import add_patch_remedies
from kueueui.diagnosis.rules.queue_resolution import check_cohort_depth, resolve_queue
from kueueui.diagnosis.state.owner_graph import is_prebuilt_by_kueue
from kueueui.records.base import MalformedObject
from kueueui.records.jobs import Job, Workload
from kueueui.records.pods import Pod
from kueueui.scheduler.releases import Feature


def diagnose_pending_workload(builder: DiagnosisBuilder, workload: Workload) -> None:
    """Diagnose a job whose Workload exists but has no quota reservation."""
    store, target = builder.store, builder.target
    can_enqueue = _diagnose_queue_and_quota(builder)
    builder.run_registered_rules("pending")
    gate = transient_waits.check_admission_gate(store, target) or transient_waits.check_on_hold(workload)
    deactivation = check_deactivation(store, workload)
    backoff = None if deactivation else transient_waits.check_requeue_backoff(store, workload)
    missing_pods = workload_creation.check_replacement_pods(target, workload)
    unmatched_pods = unreconciled_jobs.check_pod_roles(target, workload)
    builder.add_causes(gate, deactivation, backoff, unmatched_pods or missing_pods)
    builder.causes += unreconciled_jobs.check_job_still_managed(store, target, workload)
    builder.add_causes(unreconciled_jobs.check_pod_requeued(store, target, workload))
    if (gate or backoff or missing_pods) and not any(cause.blocks for cause in builder.causes):
        builder.add_causes(
            gate and timeouts.check_gate_overdue(store, target, workload),
            backoff and timeouts.check_admission_checks_overdue(store, workload),
            missing_pods and timeouts.check_replacement_overdue(store, target, missing_pods),
        )
    is_dequeued = missing_pods and Feature.DEQUEUE_INCOMPLETE_POD_GROUPS in store.features
    if can_enqueue and workload.active and not gate and not is_dequeued:
        builder.phase = "queued"
    requeued = builder.conditions.get("Requeued")
    if backoff or (requeued and requeued.status is False):
        builder.inadmissible = True
        builder.retry_at = workload.requeue_at if backoff else None


def diagnose_missing_workload(builder: DiagnosisBuilder, record: Job | Pod) -> None:
    """Diagnose a job for which Kueue has not created a Workload."""
    store, target = builder.store, builder.target
    if not is_prebuilt_by_kueue(record):
        builder.add_causes(workload_creation.check_prebuilt_workload(store, record))
        if target.queued_pods:
            builder.add_causes(workload_creation.check_pod_group(target))
    if not builder.causes:
        builder.add_causes(ignored_jobs.check_workload_name(store, target, record))
    builder.run_registered_rules("no-workload")
    # Evaluated before the queue and quota rules, whose causes do not prevent Kueue from creating a Workload.
    is_absence_explained = bool(builder.causes) or not builder.local_queue
    _diagnose_queue_and_quota(builder)
    builder.add_causes(transient_waits.check_admission_gate(store, target))
    if is_absence_explained or store.kueue_down_since:
        return
    if gap := store.get_coverage_gap("Workload", since=record.created_at):
        message = f"Whether Kueue has queued the job is not known: Workloads could not be read ({gap})."
        builder.add_causes(build_cause("unknown", "nobody", "Workloads could not be read", message))
    elif not any(cause.blocks for cause in builder.causes):
        _, class_name, class_kind = builder.priority
        priority_class = priority.find_priority_class(store, class_kind, class_name) if class_name else None
        builder.add_causes(transient_waits.check_workload_overdue(store, target, priority_class))


def _diagnose_queue_and_quota(builder: DiagnosisBuilder) -> bool:
    """Resolve the job's ClusterQueue and check its requests. Return whether a Workload can be enqueued there."""
    store, record, workload, target = builder.store, builder.record, builder.workload, builder.target
    is_config_incomplete = store.get_derived("incomplete config")
    shape = WorkloadShape(record.namespace, builder.pod_sets, workload.reclaimable if workload else ())
    # The requests in the Workload's status date from Kueue's last attempt, so they are used only if they may include
    # inputs that are not among the records.
    device_rejection = devices.parse_device_rejection(store, workload) if workload else None
    if (
        workload
        and workload.requests
        and not device_rejection
        and (is_config_incomplete or any(devices.uses_devices(store, pod_set.spec) for pod_set in builder.pod_sets))
    ):
        shape = shape._replace(reported_requests=workload.requests)

    resolution = resolve_queue(store, record.namespace, builder.local_queue) if builder.local_queue else None
    if resolution:
        builder.causes += resolution.causes
        builder.queue = resolution.cluster_queue
        builder.cluster_queue = resolution.local_queue.cluster_queue
        builder.inadmissible = not resolution.namespace_allowed
    elif builder.local_queue:
        builder.add_causes(local_queue.build_queue_missing_cause(store, target, builder.local_queue, shape))
    elif not isinstance(record, MalformedObject):
        builder.add_causes(local_queue.build_label_missing_cause(store, target, record, shape))
    if workload:
        builder.add_causes(local_queue.check_queue_label_applied(store, target, workload, shape))

    depth_cause = check_cohort_depth(store, builder.cluster_queue)
    builder.add_causes(depth_cause)
    feasibility = check_feasibility(store, builder.queue.name if builder.queue and not depth_cause else "", shape)
    builder.requests = feasibility.requests
    builder.workload_request = request = feasibility.workload_request
    builder.notes += feasibility.notes
    if gate_note := store.release_rules.gate_note:
        builder.notes.append(gate_note)
    if claim_note := storage.build_missing_claim_note(store, record.namespace, builder.pod_sets):
        builder.notes.append(claim_note)
    for cause in feasibility.causes:
        may_be_mapped = cause.code == "resource-not-covered" and not shape.reported_requests
        if (
            may_be_mapped
            and builder.queue
            and (unknown := devices.check_mapped_resources(store, builder.queue, builder.requests))
        ):
            builder.add_causes(unknown)
        elif cause.code == "unknown" and device_rejection:
            continue
        elif isinstance(record, Job):
            builder.add_causes(add_patch_remedies(store, target, cause, builder.cluster_queue, request))
        elif cause.code != "pod-creation-forbidden":  # only a job has pods that are yet to be created
            builder.add_causes(cause)

    is_rejected = any(cause.code in devices.REJECTION_CODES for cause in feasibility.causes)
    builder.add_causes(None if is_rejected else device_rejection, transient_waits.check_kueue_running(store))
    if is_config_incomplete or builder.causes:
        builder.notes += build_coverage_notes(store, target, builder.queue, builder.causes)
    if is_rejected or device_rejection:
        return False
    return bool(resolution and resolution.cluster_queue and resolution.local_queue.stop_policy == "None")
