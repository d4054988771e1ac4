"""Diagnoses one job: finds every cause that does not depend on other jobs."""

import logging
from collections import Counter

from kueueui.diagnosis.builder import DiagnosisBuilder
from kueueui.diagnosis.cause_factories import build_cause, build_describe_remedy, redirect_resubmit_remedies
from kueueui.diagnosis.coverage import apply_coverage_gaps
from kueueui.diagnosis.multikueue.copies import awaits_adoption
from kueueui.diagnosis.multikueue.rules import apply_multikueue_rules
from kueueui.diagnosis.pending_workload import diagnose_missing_workload, diagnose_pending_workload
from kueueui.diagnosis.reserved_workload import (
    diagnose_pods,
    diagnose_reserved_workload,
    is_owner_deleted,
    release_deactivated_usage,
)
from kueueui.diagnosis.rules import evictions, ignored_jobs, priority, workload_creation
from kueueui.diagnosis.rules.deactivation import build_failed_to_start_cause
from kueueui.diagnosis.rules.job_patches import check_pod_count
from kueueui.diagnosis.rules.kueue_status import build_stall_cause, find_unverifiable_cause, parse_reported_cause
from kueueui.diagnosis.rules.local_queue import build_queue_label_note
from kueueui.diagnosis.rules.queue_name import get_queue_name
from kueueui.diagnosis.rules.timeouts import EVICTION_TIMEOUT_SECONDS
from kueueui.diagnosis.rules.unapplied_config import apply_unapplied_config
from kueueui.diagnosis.state.object_store import ObjectStore
from kueueui.diagnosis.state.owner_graph import (
    ADMISSION_GATE,
    DiagnosisTarget,
    OwnerGraph,
    has_ended,
    is_finished,
)
from kueueui.diagnosis.state.release import build_assumed_release_note
from kueueui.diagnosis.topology_assignment import read_topology_usage
from kueueui.diagnosis.train_jobs import build_train_job_pod_sets
from kueueui.records.base import QUEUE_LABEL, MalformedObject, Timestamp
from kueueui.records.job_diagnosis import JobDiagnosis, Stall
from kueueui.records.jobs import Job, Workload
from kueueui.records.multikueue import ORIGIN_LABEL
from kueueui.records.pods import Pod, PodSet
from kueueui.records.queues import LocalQueue
from kueueui.records.snapshot import DELETED_OUTCOME
from kueueui.records.verdict import Note
from kueueui.scheduler.releases import Feature

logger = logging.getLogger(__name__)


def diagnose_job(
    store: ObjectStore, owner_graph: OwnerGraph, target: DiagnosisTarget, stall: Stall | None = None
) -> JobDiagnosis | None:
    """Return the diagnosis of `target`, or None if the job is unrelated to Kueue."""
    if not _is_related_to_kueue(store, target):
        return None
    name_conflict = ignored_jobs.check_disowned_workload(target)
    if name_conflict and target.workload and is_finished(target.workload):
        target = ignored_jobs.remove_finished_workload(target, target.workload)
    builder = DiagnosisBuilder(store, owner_graph, target)
    builder.add_causes(name_conflict)
    try:
        _run_rules(builder, stall)
    except Exception as error:  # A failure on one object must not prevent the diagnosis of other jobs.
        logger.warning("Could not diagnose %s: %r", target.ref, error)
        builder = DiagnosisBuilder(store, owner_graph, target)
        _record_failure(builder, f"the diagnosis failed ({type(error).__name__})")
    release_deactivated_usage(builder)
    if store.has_assumed_feature():
        builder.notes.append(build_assumed_release_note(store.release_rules.release))
    return builder.build_diagnosis()


def _is_related_to_kueue(store: ObjectStore, target: DiagnosisTarget) -> bool:
    record = target.record
    if ORIGIN_LABEL in record.labels and awaits_adoption(store, target):
        return False
    if target.workload or isinstance(record, Pod) or record.kind == "Workload":
        return True
    if isinstance(record, Job) and record.has_cluster_selector:
        return record.suspended and not record.outcome and bool(record.labels.get(QUEUE_LABEL))
    if isinstance(record, Job) and record.is_parent:
        return False
    if QUEUE_LABEL in record.labels:
        return True
    if not isinstance(record, Job) or not record.suspended or record.outcome:
        return False
    namespace = record.namespace
    if store.config.manage_unlabelled and not workload_creation.find_unmet_managed_requirements(store, namespace):
        return True
    return bool(store.list_objects(LocalQueue, namespace))


def _run_rules(builder: DiagnosisBuilder, stall: Stall | None) -> None:
    store, target, record, workload = builder.store, builder.target, builder.record, builder.workload

    # 1. Read the pod sets, queue name and priority.
    if workload:
        builder.read_workload(workload)
        builder.evictions = evictions.read_eviction_history(builder, workload)
    elif isinstance(record, Job | Pod):
        builder.pod_sets = get_target_pod_sets(store, target)
        builder.local_queue = get_queue_name(store, record)
        builder.priority = priority.resolve_priority(store, record, builder.pod_sets)
    elif isinstance(record, MalformedObject):
        _record_failure(builder, record.error)
        return

    # 2. Run the rules for the job's stage.
    if _diagnose_completion(builder):
        return
    if workload and workload.admission:
        diagnose_reserved_workload(builder, workload)
    elif workload:
        diagnose_pending_workload(builder, workload)
    elif isinstance(record, Job | Pod):
        _diagnose_job_without_workload(builder, record)
    if isinstance(record, Job):
        builder.add_causes(check_pod_count(record))
    elif builder.causes:
        builder.causes = [redirect_resubmit_remedies(cause, target) for cause in builder.causes]

    # 3. Replace the causes that depend on unread objects, and fall back to the Workload's status.
    if builder.causes:
        builder.causes, notes = apply_coverage_gaps(store, target, builder.causes, builder.queue)
        if notes:  # they cover the kinds of any earlier note with their code
            builder.notes = [note for note in builder.notes if note.code != "incomplete-data"] + notes
    if workload and not workload.admission and not builder.causes:
        builder.add_causes(find_unverifiable_cause(store, workload))
        if stall and not builder.causes and builder.phase == "queued":
            builder.stall = stall
            builder.add_causes(build_stall_cause(store, workload, builder.workload_request, stall))

    # 4. Add the notes that apply at every stage.
    builder.notes += priority.build_priority_notes(store, target, builder.pod_sets)
    if workload and (eviction_note := evictions.build_repeated_eviction_note(builder, workload)):
        builder.notes.append(eviction_note)
    if workload and workload.admission and (queue_note := build_queue_label_note(target, workload)):
        builder.notes.append(queue_note)
    if builder.local_queue == "default" and store.get_object(LocalQueue, "default", record.namespace):
        message = 'It is in the queue "default", where Kueue puts every job of this namespace that names no queue.'
        builder.notes.append(Note("default-queue", message))

    # 5. Correct the result for a MultiKueue manager or worker.
    apply_multikueue_rules(builder)

    # 6. Withdraw what follows from settings that Kueue has not loaded.
    if builder.causes or builder.phase in ("unqueued", "queued"):
        apply_unapplied_config(builder)


def _record_failure(builder: DiagnosisBuilder, reason: str) -> None:
    """Add an `unknown` cause that states `reason`, and the cause that the Workload's status reports, if any."""
    workload = builder.workload
    kind = builder.target.ref.kind if workload else builder.record.kind
    remedy = build_describe_remedy(builder.target, "See what Kubernetes says of it.")
    message = f"The {kind} could not be understood: {reason}."
    builder.add_causes(
        parse_reported_cause(workload),
        build_cause("unknown", "nobody", "it could not be understood", message, remedies=[remedy]),
    )
    if workload and workload.admission and not builder.get_true_condition("Finished"):
        builder.read_workload(workload)  # its usage still reduces the quota available to other jobs
        builder.phase = "reserved"


def get_target_pod_sets(store: ObjectStore, target: DiagnosisTarget) -> tuple[PodSet, ...]:
    if target.workload:
        return target.workload.pod_sets
    if job := target.job:
        return get_job_pod_sets(store, job)
    return build_pod_sets(target.queued_pods) if target.queued_pods else ()


def get_job_pod_sets(store: ObjectStore, job: Job) -> tuple[PodSet, ...]:
    if job.training:
        return build_train_job_pod_sets(store, job.namespace, job.training)
    variants = (pod_sets for name, pod_sets in job.former_pod_sets if not store.has_feature(Feature(name)))
    return next(variants, job.pod_sets)


def build_pod_sets(pods: list[Pod]) -> tuple[PodSet, ...]:
    """Return the pod sets that Kueue builds for a pod group: one per role."""
    first_pod = pods[0]
    if (group_size := workload_creation.get_group_size(first_pod)) and workload_creation.has_fast_admission(first_pod):
        return (PodSet("main", first_pod.spec, group_size, topology=first_pod.topology),)
    first_pod_by_role: dict[object, Pod] = {}
    pod_counts: Counter[object] = Counter()
    for pod in pods:
        if pod.phase == "Failed":
            continue
        spec = pod.spec
        # Pods that differ only in their images or container names have the same role.
        resources = [(container.requests, container.limits) for container in spec.containers + spec.init_containers]
        role = (*resources, spec.node_selector, spec.node_affinity, spec.tolerations, spec.priority_class)
        first_pod_by_role.setdefault(role, pod)
        pod_counts[role] += 1
    return tuple(
        PodSet(f"role-{number}" if len(pod_counts) > 1 else "main", pod.spec, pod_counts[role], topology=pod.topology)
        for number, (role, pod) in enumerate(first_pod_by_role.items(), 1)
    )


def _diagnose_completion(builder: DiagnosisBuilder) -> bool:
    """Record the outcome of a job that has terminated or failed to start. Return False for any other job."""
    target, record, workload = builder.target, builder.record, builder.workload
    pods, finished = target.queued_pods, builder.get_true_condition("Finished")
    # A pod group's failed pods may be replaced, so only its Workload determines that the group has finished.
    is_group_with_workload = workload is not None and target.key != record.uid
    outcome, finished_at = "", None
    if isinstance(record, Job) and record.outcome:
        outcome, finished_at = record.outcome, record.finished_at
    elif pods and all(map(has_ended, pods)) and not is_group_with_workload:
        outcome = "Failed" if any(pod.phase == "Failed" for pod in pods) else "Succeeded"
        if any(map(_was_stopped_by_deletion, pods)):
            outcome = DELETED_OUTCOME
        finished_at = max((pod.finished_at for pod in pods if pod.finished_at), default=None)
    if finished:
        if not outcome and (finished.reason == "FailedToStart" or (finished.reason == "OutOfSync" and target.job)):
            builder.add_causes(build_failed_to_start_cause(target, finished))
            return True
        outcome = outcome or (DELETED_OUTCOME if finished.reason == "OwnerNotFound" else finished.reason) or "Finished"
        finished_at = finished.transitioned_at or finished_at
    if not outcome and (finished_at := _find_deletion_time(builder)):
        outcome = DELETED_OUTCOME
    if not outcome:
        return False
    builder.phase = "finished"
    if workload and workload.admission and not finished:  # it holds its quota and nodes until Kueue finishes it
        builder.phase = "reserved"
        read_topology_usage(builder, workload)
    builder.outcome = outcome
    builder.finished_at = finished_at
    builder.pods_ready = True
    if builder.phase == "reserved" and outcome == DELETED_OUTCOME and finished_at:
        # A finalizer or a lost node can keep a deleted job, and with it the quota, indefinitely.
        builder.orphan = builder.store.dependencies.has_passed(finished_at + EVICTION_TIMEOUT_SECONDS)
    if isinstance(record, Job) and not workload:
        builder.started_at = record.started_at
    return True


def _find_deletion_time(builder: DiagnosisBuilder) -> Timestamp | None:
    """Return when the job's deletion was requested, if it is terminating."""
    target, record = builder.target, builder.record
    if isinstance(record, Workload):
        is_job_gone = record.deleted_at and (not record.owners or is_owner_deleted(builder.store, record, target.owner))
        return record.deleted_at if is_job_gone else None
    if isinstance(record, Pod):
        # A pod group's pods can be replaced, and Kueue evicts a pod by deleting it.
        is_evicted = builder.get_true_condition("Evicted")
        return record.deleted_at if target.key == record.uid and not is_evicted else None
    return record.deleted_at if isinstance(record, Job) else None


def _was_stopped_by_deletion(pod: Pod) -> bool:
    """Return whether `pod`, which has ended, was deleted first. Within one second, only its phase can tell."""
    if pod.deleted_at is None or pod.finished_at is None:
        return pod.deleted_at is not None and not pod.node  # Kubernetes marks a deleted unscheduled pod as Failed
    return pod.deleted_at < pod.finished_at or (pod.deleted_at == pod.finished_at and pod.phase == "Failed")


def _diagnose_job_without_workload(builder: DiagnosisBuilder, record: Job | Pod) -> None:
    """Diagnose a job that either waits for its Workload to be created or runs without Kueue."""
    unmanaged_causes = list(workload_creation.check_job_managed(builder.store, builder.target, record))
    unmanaged_causes += filter(None, [ignored_jobs.check_job_skipped(builder.store, builder.target, record)])
    builder.notes += filter(None, [workload_creation.build_assumed_integration_note(builder.store, record)])
    if isinstance(record, Job):
        is_suspended = record.suspended
        has_started = bool(record.active_pods or record.started_at)
        started_at = record.started_at
    else:
        is_suspended = ADMISSION_GATE in record.spec.gates
        has_started = bool(record.node)
        started_at = None
    # Kueue's controller suspends a job that its webhook missed, unless Kueue does not manage the job.
    if is_suspended or not (unmanaged_causes or has_started):
        builder.causes += unmanaged_causes
        diagnose_missing_workload(builder, record)
        return
    builder.phase = "unmanaged"
    builder.started_at = started_at
    if not builder.store.get_coverage_gap("Workload"):
        reason = unmanaged_causes[0].headline if unmanaged_causes else "it has no Workload"
        builder.notes.append(Note("outside-kueue", f"It runs without Kueue and uses none of its quota: {reason}."))
    diagnose_pods(builder, started_at or record.created_at)
