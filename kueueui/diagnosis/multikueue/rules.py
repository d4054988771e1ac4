"""Applies MultiKueue's rules to a job, after the rules that hold in every cluster."""

from collections.abc import Iterable

from msgspec.structs import replace

from kueueui.diagnosis.builder import DiagnosisBuilder
from kueueui.diagnosis.multikueue import connections, dispatch
from kueueui.diagnosis.multikueue.copies import diagnose_copy
from kueueui.diagnosis.multikueue.dispatchability import check_dispatchability, correct_queue_remedies
from kueueui.diagnosis.multikueue.workers import add_create_remedy
from kueueui.records.multikueue import ORIGIN_LABEL
from kueueui.records.queues import ClusterQueue
from kueueui.records.verdict import Cause

# These causes are irrelevant for a job that can never run in its queue.
_SUPERSEDED_CODES = ("pods-starting", "unknown", "admitted-not-started", "admission-check-pending", "awaiting-kueue")


def apply_multikueue_rules(builder: DiagnosisBuilder) -> None:
    """For a job that has nothing to do with MultiKueue, this reads no object unless the job has a cause or a check."""
    store, target = builder.store, builder.target
    if origin := builder.record.labels.get(ORIGIN_LABEL):
        diagnose_copy(builder, origin)
        return
    if builder.causes:
        builder.causes = [correct_queue_remedies(store, target, cause) for cause in builder.causes]
    _diagnose_on_manager(builder)
    if builder.workers:

        def add_remedies(causes: Iterable[Cause]) -> tuple[Cause, ...]:
            return tuple(add_create_remedy(store, cause, builder.cluster_queue) for cause in causes)

        builder.causes = list(add_remedies(builder.causes))
        builder.workers = tuple(replace(row, causes=add_remedies(row.causes)) for row in builder.workers)


def _diagnose_on_manager(builder: DiagnosisBuilder) -> None:
    store, target, workload, job = builder.store, builder.target, builder.workload, builder.target.job
    has_checks = (builder.queue and builder.queue.checks) or (workload and workload.checks)
    if not (has_checks or (job and job.managing_controller)):
        return
    if not (queue := store.get_object(ClusterQueue, builder.cluster_queue)):
        return
    check = connections.find_queue_check(store, queue)
    if workload and workload.admission and bool(check) != connections.is_multikueue_workload(store, workload):
        return  # the queue's checks have changed since this job reserved its quota
    was_accepted = workload and (workload.worker_cluster or (check and builder.started_at))
    if not was_accepted and (mismatch := check_dispatchability(store, target, queue)):
        builder.causes = [mismatch, *map(_remove_reactivation, filter(_is_still_relevant, builder.causes))]
        builder.workers = ()
    elif check and builder.phase != "reserved":
        builder.causes = [cause for cause in builder.causes if not _concerns_local_pods(builder, cause)]
        dispatch.add_common_blockers(builder, check.name, connections.list_workers(store, check) or ())
    elif check and workload and builder.evicting:
        dispatch.add_lost_worker_causes(builder, workload, check)


def _is_still_relevant(cause: Cause) -> bool:
    return cause.code not in _SUPERSEDED_CODES and not (cause.cluster and not cause.blocks)


def _remove_reactivation(cause: Cause) -> Cause:
    """MultiKueue would reject the job again."""
    return replace(cause, remedies=()) if cause.code == "admission-check-rejected" else cause


def _concerns_local_pods(builder: DiagnosisBuilder, cause: Cause) -> bool:
    """Return whether `cause` says that the manager would refuse the job's pods, which only a worker creates."""
    if not builder.target.job:
        return False
    if cause.code == "priority-class-missing":
        is_priority_source = cause.culprit and cause.culprit.name == builder.priority.name
        return not (is_priority_source and builder.priority.value is None)
    return cause.code == "pod-creation-forbidden"
