"""Runs the rules for a job that has a quota reservation, and the pod rules for one that runs without Kueue."""

from kueueui.diagnosis.builder import DiagnosisBuilder
from kueueui.diagnosis.cause_factories import build_cause, build_describe_remedy
from kueueui.diagnosis.coverage import build_unread_note
from kueueui.diagnosis.elastic_jobs import diagnose_scale_up
from kueueui.diagnosis.multikueue.connections import find_workload_check, is_multikueue_workload
from kueueui.diagnosis.multikueue.dispatch import diagnose_dispatched_workload
from kueueui.diagnosis.rules import timeouts, transient_waits, unreconciled_jobs, validation, workload_creation
from kueueui.diagnosis.rules.deactivation import check_deactivation
from kueueui.diagnosis.rules.pod_startup import check_pod_startup
from kueueui.diagnosis.rules.queue_resolution import check_cluster_queue, resolve_queue
from kueueui.diagnosis.state.object_store import ObjectStore
from kueueui.diagnosis.state.owner_graph import ADMISSION_GATE, has_ended, is_workload_slice
from kueueui.diagnosis.topology_assignment import apply_node_replacement, check_second_pass, read_topology_usage
from kueueui.formatting import format_count, format_duration, format_timestamp, join_sentences
from kueueui.records.base import OwnerReference, Timestamp
from kueueui.records.job_diagnosis import ReadinessDeadline
from kueueui.records.jobs import Workload
from kueueui.records.queues import ClusterQueue
from kueueui.records.verdict import Note
from kueueui.scheduler.releases import Feature

# Only an Event reports a refused pod, a failed mount or an autoscaler's decision.
_EVENT_DEPENDENT_CODES = ("pods-starting", "pods-unschedulable", "unknown")


def diagnose_reserved_workload(builder: DiagnosisBuilder, workload: Workload) -> None:
    """Diagnose a job whose Workload has a quota reservation."""
    store, target, owner = builder.store, builder.target, builder.target.owner
    evicted = builder.get_true_condition("Evicted")
    builder.phase = "reserved"
    builder.pods_ready = bool(builder.get_true_condition("PodsReady"))
    builder.evicting = bool(evicted) or not workload.active
    read_topology_usage(builder, workload)
    has_job_record = builder.record is not workload
    if not has_job_record:
        builder.orphan = is_owner_deleted(store, workload, owner) or not workload.owners
        if invalid_cause := validation.check_file_workload(store, workload):
            builder.notes.append(Note(invalid_cause.code, invalid_cause.message))

    unready_checks = {check.name for check in workload.checks if check.state != "Ready"}
    if deactivation := check_deactivation(store, workload):
        builder.add_causes(deactivation)
    elif evicted:
        backoff = transient_waits.check_requeue_backoff(store, workload)
        builder.add_causes(backoff or transient_waits.build_eviction_cause(evicted))
        builder.add_causes(timeouts.check_eviction_overdue(store, evicted, builder.owner_graph.list_pods(target)))
        # The Workload is about to be requeued, and a drained queue is the usual reason for its eviction.
        if resolution := resolve_queue(store, workload.namespace, workload.queue):
            builder.causes += resolution.causes
    elif is_multikueue_workload(store, workload):
        diagnose_dispatched_workload(builder, workload, find_workload_check(store, workload))
        if builder.started_at:
            _add_readiness_deadline(builder, workload)
    elif not builder.get_true_condition("Admitted") and (unready_checks or "Admitted" in builder.conditions):
        _diagnose_admission_checks(builder, workload, unready_checks)
    elif has_job_record or builder.owner_graph.list_pods(target):
        _diagnose_admitted_workload(builder, workload)
    elif owner and not builder.orphan and "PodsReady" in builder.conditions and not builder.pods_ready:
        headline = "it was admitted, but its pods are not ready"
        message = (
            "The job has its quota, but Kueue says that its pods are not all ready. Why is not known, since neither "
            f"the {owner.kind} nor its pods were read."
        )
        remedy = build_describe_remedy(target, "Look at the job.")
        builder.add_causes(build_cause("unknown", "nobody", headline, message, remedies=[remedy]))
    if is_workload_slice(workload):
        diagnose_scale_up(builder, workload)


def release_deactivated_usage(builder: DiagnosisBuilder) -> None:
    """Kueue drops a deactivated Workload from its cache at once, so it holds no quota or nodes and blocks no admission.

    Its status keeps the admission until its pods have stopped, and indefinitely if no job owns it.
    """
    if builder.phase == "reserved" and builder.workload and not builder.workload.active:
        builder.usage, builder.topology_usage = (), ()
        builder.pods_ready, builder.orphan = True, False


def is_owner_deleted(store: ObjectStore, workload: Workload, owner: OwnerReference | None) -> bool:
    """Return whether `owner`, which has no record, is known to be deleted rather than unread."""
    namespaces = store.coverage.namespaces
    if namespaces is not None and workload.namespace not in namespaces:
        return False
    if owner is None or owner.kind not in ("Job", "Pod"):
        return False
    return not store.get_coverage_gap(owner.kind, since=workload.created_at)


def _diagnose_admission_checks(builder: DiagnosisBuilder, workload: Workload, unready_checks: set[str]) -> None:
    store = builder.store
    builder.queue = store.get_object(ClusterQueue, builder.cluster_queue)
    builder.add_causes(transient_waits.check_requeue_backoff(store, workload))
    builder.add_causes(*transient_waits.find_pending_checks(store, workload))
    for cause in check_cluster_queue(store, builder.cluster_queue):
        if cause.culprit and cause.culprit.kind == "AdmissionCheck" and cause.culprit.name in unready_checks:
            builder.add_causes(cause)
    if not unready_checks:
        builder.add_causes(check_second_pass(store, workload))
    if not builder.causes:
        builder.add_causes(transient_waits.build_admission_wait_cause(store, workload))
    if not any(cause.blocks for cause in builder.causes):
        builder.add_causes(timeouts.check_admission_checks_overdue(store, workload))
    builder.run_registered_rules("reserved")
    builder.causes += unreconciled_jobs.check_job_still_managed(store, builder.target, workload)
    builder.add_causes(unreconciled_jobs.check_pod_roles(builder.target, workload))
    builder.add_causes(transient_waits.check_kueue_running(store))


def _diagnose_admitted_workload(builder: DiagnosisBuilder, workload: Workload) -> None:
    store, target = builder.store, builder.target
    job, pods = target.job, target.queued_pods
    unmanaged_causes = list(unreconciled_jobs.check_job_still_managed(store, target, workload))
    unmatched_pods = unreconciled_jobs.check_pod_roles(target, workload)
    builder.add_causes(*unmanaged_causes, unmatched_pods)
    if unmanaged_causes:
        builder.has_no_pods = True
        return
    have_pods_ended = bool(pods) and all(map(has_ended, pods))
    if have_pods_ended and (missing_pods := workload_creation.check_replacement_pods(target, workload)):
        builder.add_causes(missing_pods, timeouts.check_replacement_overdue(store, target, missing_pods))
        builder.has_no_pods = True
        return
    assert builder.reserved_at is not None  # set by `read_workload` for every Workload with a quota reservation
    diagnose_pods(builder, builder.started_at or builder.reserved_at)
    if unmatched_pods:
        builder.causes = [cause for cause in builder.causes if cause.code != "pods-starting"]
    builder.causes = [apply_node_replacement(builder, cause) for cause in builder.causes]
    if builder.causes and (job.suspended if job else any(ADMISSION_GATE in pod.spec.gates for pod in pods)):
        builder.add_causes(transient_waits.check_kueue_running(store))
    builder.run_registered_rules("admitted")
    _add_readiness_deadline(builder, workload)


def _add_readiness_deadline(builder: DiagnosisBuilder, workload: Workload) -> None:
    """Record the eviction that is ahead of a job whose pods are not becoming ready, and add its note."""
    # Whether waitForPodsReady is enabled by default depends on the release; the condition shows that it is enabled.
    store, pods_ready = builder.store, builder.conditions.get("PodsReady")
    if not pods_ready or pods_ready.status or not (policy := store.config.pods_ready):
        return
    timeout, since = policy.timeout_seconds, builder.started_at or pods_ready.transitioned_at
    if pods_ready.reason == "WaitForRecovery":
        since = pods_ready.transitioned_at
        if policy.recovery_seconds is not None:
            timeout = policy.recovery_seconds
        elif not store.has_feature(Feature.RECOVERY_TIMEOUT_BY_DEFAULT):
            return
    # Running pods that never pass their readiness probe have no cause, and are evicted all the same.
    if not timeout or not (_has_startup_problem(builder) or store.dependencies.has_passed(since + timeout / 2)):
        return
    start_text = "they stopped being ready" if pods_ready.reason == "WaitForRecovery" else "it was admitted"
    message = join_sentences(
        f"If its pods are not all ready {format_duration(timeout)} after {start_text},",
        f"at {format_timestamp(since + timeout)}, Kueue evicts it and queues it again.",
        workload.requeue_count and f"That has happened {format_count(workload.requeue_count, 'time')} already.",
        transient_waits.format_remaining_retries(store, workload),
    )
    builder.notes.append(Note("eviction-ahead", message))
    builder.readiness_deadline = ReadinessDeadline(since + timeout, workload.requeue_count)


def diagnose_pods(builder: DiagnosisBuilder, started_at: Timestamp) -> None:
    """Diagnose the pods of a job that was allowed to start at `started_at`."""
    pods = builder.owner_graph.list_pods(builder.target)
    causes = check_pod_startup(builder, pods, started_at)
    builder.causes += causes
    if any(cause.code in _EVENT_DEPENDENT_CODES for cause in causes) and (gap := _get_event_gap(builder.store)):
        builder.notes.append(build_unread_note(builder.store, {"Event": gap}))
    if not pods and not builder.store.get_coverage_gap("Pod") and _has_startup_problem(builder):
        builder.has_no_pods = True


def _get_event_gap(store: ObjectStore) -> str:
    return store.get_coverage_gap("Event") or ("the file holds none" if store.coverage.lacks_events else "")


def _has_startup_problem(builder: DiagnosisBuilder) -> bool:
    """Return whether the job has a cause other than normal pod startup."""
    return any(cause.code != "pods-starting" for cause in builder.causes)
