"""Diagnoses a job on a MultiKueue manager, by combining what holds on each worker that could take it.

The manager offers a job to several workers, and the first to admit it runs it. The job therefore waits if any worker
will take it unaided, and is blocked only if every worker is.
"""

import zlib
from collections.abc import Sequence

from msgspec.structs import replace

from kueueui.diagnosis.builder import DiagnosisBuilder
from kueueui.diagnosis.cause_factories import build_cause, build_kueue_log_remedy, build_ref
from kueueui.diagnosis.feasibility import WorkloadShape
from kueueui.diagnosis.multikueue import connections
from kueueui.diagnosis.multikueue.copies import COPY_TIMEOUT_SECONDS
from kueueui.diagnosis.multikueue.workers import find_readable_worker, predict_blockers, predict_on_worker
from kueueui.diagnosis.render.kubectl import (
    WORKLOAD_RESOURCE,
    add_context,
    build_kubectl_command,
    build_logs_command,
    build_touch_command,
)
from kueueui.diagnosis.rules import timeouts, transient_waits
from kueueui.diagnosis.rules.queue_resolution import check_cluster_queue
from kueueui.diagnosis.state.object_store import ASSUMED_CONFIG, ObjectStore
from kueueui.diagnosis.state.owner_graph import has_ended
from kueueui.diagnosis.state.worker_index import get_worker_view
from kueueui.formatting import format_count, format_duration, format_timestamp, join_sentences
from kueueui.records.base import KUEUE_PREFIX
from kueueui.records.jobs import Workload
from kueueui.records.multikueue import (
    ALL_AT_ONCE_DISPATCHER,
    INCREMENTAL_DISPATCHER,
    MultiKueueCluster,
    RemoteWorkload,
)
from kueueui.records.queues import AdmissionCheck
from kueueui.records.verdict import Cause, Note, Remedy, WorkerState, WorkerVerdict

_WORKER_LOST_MESSAGE = "Admitting remote lost"
_GROUP_INDEX_ANNOTATION = KUEUE_PREFIX + "component-workload-index"
_DISPATCH_ROUND_SECONDS = 300  # of the incremental dispatcher
# The other kinds report only active pods, or no pod counts at all.
_KINDS_WITH_READY_COUNT = ("Job", "JobSet")


def diagnose_dispatched_workload(builder: DiagnosisBuilder, workload: Workload, check: AdmissionCheck | None) -> None:
    """Diagnose a job that holds quota on the manager, and is not being evicted. `check` is None if it is unread."""
    store = builder.store
    check_name = check.name if check else ""
    builder.is_dispatched = True
    if workload.worker_cluster or builder.started_at:
        _diagnose_assigned_workload(builder, workload, check_name)
    else:
        other_checks = (
            state for state in workload.checks if check and (state.name != check_name or state.state == "Retry")
        )
        undispatched = replace(workload, checks=tuple(other_checks))
        builder.add_causes(transient_waits.check_requeue_backoff(store, workload))
        builder.add_causes(*transient_waits.find_pending_checks(store, undispatched))
        builder.add_causes(timeouts.check_admission_checks_overdue(store, undispatched))
        unready_checks = {
            build_ref("AdmissionCheck", state.name) for state in workload.checks if state.state != "Ready"
        }
        builder.causes += (
            item for item in check_cluster_queue(store, builder.cluster_queue) if item.culprit in unready_checks
        )
        workers = (connections.list_workers(store, check) if check else None) or workload.nominated_clusters
        # A later group of a LeaderWorkerSet is offered only to the worker that has taken an earlier one.
        is_later_group = workload.annotations.get(_GROUP_INDEX_ANNOTATION, "0") != "0"
        # Dispatch starts only once every other check has passed.
        if builder.causes or (is_later_group and not workload.nominated_clusters):
            add_common_blockers(builder, check_name, workers)
            builder.add_causes(None if builder.causes else _build_first_group_cause())
        else:
            workers = workload.nominated_clusters if is_later_group else workers
            rows = [_diagnose_candidate(builder, workload, check_name, worker) for worker in workers]
            builder.workers = tuple(rows)
            builder.causes += combine_candidates(rows) if rows else [_build_no_candidates_cause(check_name)]
    if builder.causes and not builder.started_at:
        builder.add_causes(transient_waits.check_kueue_running(store))


def add_common_blockers(builder: DiagnosisBuilder, check_name: str, workers: Sequence[str]) -> None:
    """Add the causes of a job that has not been dispatched yet, if it will be blocked on every one of `workers`."""
    store, shape = builder.store, _get_shape(builder)
    rows: dict[str, WorkerVerdict] = {}
    # A job depends only on the workers that it reads here, usually one. Each starts at another, so that a change to one
    # worker invalidates a fraction of the pending jobs.
    offset = zlib.crc32(builder.target.key.encode(errors="replace")) % (len(workers) or 1)
    for worker in (*workers[offset:], *workers[:offset]):
        if disconnection := connections.check_connection(store, check_name, worker):
            rows[worker] = build_worker_row(worker, [disconnection])
        elif prediction := predict_blockers(store, worker, builder.local_queue, shape):
            rows[worker] = build_worker_row(worker, prediction.causes, prediction.cluster_queue)
        else:
            return
    builder.workers = tuple(rows[worker] for worker in workers)
    builder.causes += [cause for row in builder.workers for cause in row.causes]


def add_lost_worker_causes(builder: DiagnosisBuilder, workload: Workload, check: AdmissionCheck) -> None:
    """Diagnose a job that was evicted for a lost worker. It keeps its quota while its frozen status has active pods."""
    job, evicted = builder.target.job, builder.get_true_condition("Evicted")
    if not (job and job.active_pods and evicted and _WORKER_LOST_MESSAGE in evicted.message):
        return
    suffix = (
        f"Kueue evicted the job at {format_timestamp(evicted.transitioned_at)}, after losing the worker that ran it. "
        "It may still be running there. It keeps its quota, and is not sent elsewhere, until that worker is back and "
        "reports that its pods have stopped."
    )
    # The eviction clears the worker's name. That worker's connection has changed since the job started, if it exists.
    suspects = {
        cluster.name
        for cluster in builder.store.list_objects(MultiKueueCluster)
        if cluster.active and cluster.active.transitioned_at >= (builder.started_at or 0)
    }.intersection(connections.list_workers(builder.store, check) or ())
    causes = connections.list_connection_causes(builder.store, check)
    if causes := [cause for cause in causes if cause.cluster in suspects or not suspects]:
        builder.causes = [replace(cause, message=f"{cause.message} {suffix}") for cause in causes]
        builder.workers = tuple(build_worker_row(cause.cluster or "", [cause]) for cause in builder.causes)


def _get_shape(builder: DiagnosisBuilder) -> WorkloadShape:
    return WorkloadShape(builder.record.namespace, builder.pod_sets)


def build_worker_row(
    worker: str, causes: Sequence[Cause], cluster_queue: str = "", nominated: bool = False
) -> WorkerVerdict:
    state: WorkerState = "running"
    if any(cause.blocks for cause in causes):
        state = "blocked"
    elif causes:
        state = "unknown" if any(cause.code == "unknown" for cause in causes) else "waiting"
    return WorkerVerdict(worker, state, nominated, tuple(causes), cluster_queue or None)


def combine_candidates(rows: Sequence[WorkerVerdict]) -> list[Cause]:
    """Return the causes on the workers that have the best state: the others are not in the job's way."""
    states = {row.state for row in rows}
    best_state = next(state for state in ("running", "waiting", "unknown", "blocked") if state in states)
    return [cause for row in rows if row.state == best_state for cause in row.causes]


def _find_copy(store: ObjectStore, workload: Workload, worker: str) -> RemoteWorkload | None:
    if not find_readable_worker(store, worker, workload.namespace):
        return None
    copy = store.get_object(RemoteWorkload, f"{worker}/{workload.name}", workload.namespace)
    # A worker can serve several managers, whose Workloads can have equal names.
    is_own = copy and (store.config is ASSUMED_CONFIG or copy.origin == store.config.multikueue.origin)
    return copy if is_own else None


def _diagnose_candidate(builder: DiagnosisBuilder, workload: Workload, check_name: str, worker: str) -> WorkerVerdict:
    """Return the row of one worker, for a job that no worker has taken."""
    store, dispatcher = builder.store, builder.store.config.multikueue.dispatcher
    # Releases before 0.13 nominate no workers, and copy a job to all of them.
    is_nominated = worker in workload.nominated_clusters or (
        dispatcher == ALL_AT_ONCE_DISPATCHER and not workload.nominated_clusters
    )
    if disconnection := connections.check_connection(store, check_name, worker):
        return build_worker_row(worker, [disconnection], nominated=worker in workload.nominated_clusters)
    if (copy := _find_copy(store, workload, worker)) and not copy.has_ended:
        return build_worker_row(worker, copy.causes, copy.cluster_queue, nominated=True)
    prediction = predict_on_worker(store, worker, workload.queue, _get_shape(builder))
    if prediction and prediction.causes:
        causes = prediction.causes
    elif not is_nominated and dispatcher != ALL_AT_ONCE_DISPATCHER:
        causes = (_build_not_nominated_cause(builder, workload, worker, is_read=prediction is not None),)
    elif prediction:
        causes = (_build_not_copied_cause(builder, workload, worker),)
    else:
        causes = (_build_unread_candidate_cause(store, workload, worker),)
    return build_worker_row(worker, causes, prediction.cluster_queue if prediction else "", is_nominated)


def _build_no_candidates_cause(check_name: str) -> Cause:
    message = (
        f'The job has its quota, and the check "{check_name}" is waiting for a worker cluster to take it. Which '
        "workers it is offered to is not known, since the check's MultiKueueConfig was not read."
    )
    remedy = Remedy("List the workers.", build_kubectl_command("get", "multikueueconfigs"))
    return _build_unknown_cause("", "no worker cluster has taken it, and why is not known", message, [remedy])


def _build_unknown_cause(worker: str, headline: str, message: str, remedies: Sequence[Remedy]) -> Cause:
    """Build a cause that does not claim to block, although someone with access to `worker` has to look."""
    objects = [build_ref("MultiKueueCluster", worker)] if worker else []
    return replace(
        build_cause("unknown", "admin", headline, message, objects, remedies, cluster=worker or None), blocks=False
    )


def _build_first_group_cause() -> Cause:
    message = (
        "MultiKueue sends this group only to the worker that takes the first group of its LeaderWorkerSet, and none "
        "has done so. The verdict of that group has the reason."
    )
    return _build_unknown_cause("", "no worker has taken the first group of its LeaderWorkerSet", message, [])


def _is_dispatch_overdue(store: ObjectStore, workload: Workload, worker: str) -> bool:
    """Return whether the manager should have nominated `worker` and copied `workload` to it by now."""
    cluster = store.get_object(MultiKueueCluster, worker)
    connected_at = cluster.active.transitioned_at if cluster and cluster.active else 0
    offered_at = max(workload.reserved_at or 0, connected_at, *(check.transitioned_at for check in workload.checks))
    # Nominations have no timestamp, but each round adds at least one worker.
    round_count = (
        0 if store.config.multikueue.dispatcher == ALL_AT_ONCE_DISPATCHER else len(workload.nominated_clusters)
    )
    return store.dependencies.has_passed(offered_at + round_count * _DISPATCH_ROUND_SECONDS + COPY_TIMEOUT_SECONDS)


def _build_not_nominated_cause(builder: DiagnosisBuilder, workload: Workload, worker: str, is_read: bool) -> Cause:
    dispatcher = builder.store.config.multikueue.dispatcher
    headline = f'it has not been offered to the worker "{worker}" yet'
    if dispatcher != INCREMENTAL_DISPATCHER:
        message = f'The dispatcher "{dispatcher}" has not nominated the worker "{worker}", and may never do so.'
        return _build_unknown_cause(worker, headline, message, [])
    message = f'The incremental dispatcher adds workers every 5 minutes, and has yet to reach "{worker}".'
    if not workload.nominated_clusters:
        message = f'The incremental dispatcher has yet to start its first round, which may include "{worker}".'
    if _is_dispatch_overdue(builder.store, workload, worker):
        remedy = build_kueue_log_remedy(builder.store.config.namespace)
        return _build_unknown_cause(worker, headline, f"{message} That is overdue.", [remedy])
    if not is_read:
        return _build_unknown_cause(worker, headline, f"{message} Whether that worker can take it is not known.", [])
    message = f"{message} Nothing in that worker's configuration is in the job's way."
    objects = [build_ref("MultiKueueCluster", worker)]
    return build_cause("awaiting-kueue", "nobody", headline, message, objects, cluster=worker)


def _build_not_copied_cause(builder: DiagnosisBuilder, workload: Workload, worker: str) -> Cause:
    """Build the cause for a nominated worker that has no copy of the Workload, and no reason to refuse one."""
    store = builder.store
    if not _is_dispatch_overdue(store, workload, worker):
        message = f'The manager has yet to copy the job to the worker "{worker}", which normally takes seconds.'
        headline = f'it is about to be offered to the worker "{worker}"'
        objects = [build_ref("MultiKueueCluster", worker)]
        return build_cause("awaiting-kueue", "nobody", headline, message, objects, cluster=worker)
    message = (
        f'The worker "{worker}" has no copy of the job, although it has the namespace and the queue. The manager '
        "retries a copy that has failed at growing intervals, of up to 17 minutes. The worker may also be refusing it."
    )
    touch_command = build_touch_command(WORKLOAD_RESOURCE, workload.name, workload.namespace)
    remedies = [
        Remedy("Make the manager try again now.", touch_command),
        Remedy("If that does not help, the manager's log has the error.", build_logs_command(store.config.namespace)),
    ]
    return _build_unknown_cause(worker, f'the manager has not copied it to the worker "{worker}"', message, remedies)


def _describe_unread_worker(store: ObjectStore, worker: str, namespace: str) -> str:
    if find_readable_worker(store, worker, namespace):
        return "which had no copy of the job when it was last read"
    view = get_worker_view(store, worker)
    if view and view.stale_since:
        return f"which could not be read since {format_timestamp(view.stale_since)}"
    return "which was not read"


def _build_unread_candidate_cause(store: ObjectStore, workload: Workload, worker: str) -> Cause:
    message = (
        f'The job has its quota, and is offered to the worker cluster "{worker}", which has not taken it. It may only '
        "be waiting for quota there, or the worker may lack its namespace or queue, or be too small for it. The reason "
        f"is on that worker, {_describe_unread_worker(store, worker, workload.namespace)}."
    )
    command = build_kubectl_command("describe", WORKLOAD_RESOURCE, workload.name, namespace=workload.namespace)
    remedy = Remedy(
        "Look at its Workload on the worker. If there is none, check the namespace.", add_context(command, worker)
    )
    return _build_unknown_cause(
        worker, f'the worker "{worker}" has not taken it, and why is not known', message, [remedy]
    )


def _diagnose_assigned_workload(builder: DiagnosisBuilder, workload: Workload, check_name: str) -> None:
    store, worker = builder.store, workload.worker_cluster
    worker_text = f'the worker cluster "{worker}"' if worker else "a worker cluster"
    builder.notes.append(Note("runs-elsewhere", f"MultiKueue has sent it to {worker_text}, so it has no pods here."))
    copy = _find_copy(store, workload, worker)
    causes: Sequence[Cause] = ()
    if disconnection := connections.check_connection(store, check_name, worker):
        causes = [_build_worker_lost_cause(store, disconnection, worker, copy)]
    elif copy:
        causes, builder.preempted_at = copy.causes, copy.preempted_at
    elif not _reports_ready_pods(builder):
        causes = [_build_not_ready_cause(builder, workload, worker_text)]
    builder.causes += causes
    if worker:
        builder.workers = (build_worker_row(worker, causes, copy.cluster_queue if copy else "", nominated=True),)


def _build_worker_lost_cause(store: ObjectStore, cause: Cause, worker: str, copy: RemoteWorkload | None) -> Cause:
    cluster, timeout = store.get_object(MultiKueueCluster, worker), store.config.multikueue.worker_lost_seconds
    lost_at = cluster.active.transitioned_at if cluster and cluster.active else 0
    view = get_worker_view(store, worker)
    if copy and not (copy.causes or copy.has_ended) and view and not view.has_problem:
        state_text = "The worker itself shows that the job is still running."
    elif copy and copy.has_ended:
        state_text = "The worker itself shows that the job has ended."
    else:
        state_text = "The job may still be running there."
    message = join_sentences(
        cause.message,
        lost_at and f"The manager last confirmed the job's status there by {format_timestamp(lost_at)}.",
        state_text,
        "Unless the connection returns, Kueue evicts the job",
        f"by {format_timestamp(lost_at + timeout)}," if lost_at else "",
        f"{format_duration(timeout)} after the loss (workerLostTimeout).",
    )
    return replace(cause, headline=f'the manager has lost its worker cluster "{worker}"', message=message)


def _reports_ready_pods(builder: DiagnosisBuilder) -> bool:
    """Return whether the status that the manager has copied from the worker shows that the job's pods are ready."""
    if pods_ready := builder.conditions.get("PodsReady"):
        return bool(pods_ready.status)
    if pods := builder.target.queued_pods:
        return all(pod.ready or has_ended(pod) for pod in pods)
    job = builder.target.job
    return bool(
        job and job.active_pods and (job.kind not in _KINDS_WITH_READY_COUNT or job.ready_pods >= job.active_pods)
    )


def _build_not_ready_cause(builder: DiagnosisBuilder, workload: Workload, worker_text: str) -> Cause:
    target, worker = builder.target, workload.worker_cluster
    job = target.job
    has_counts = job and job.kind in _KINDS_WITH_READY_COUNT and job.active_pods
    message = join_sentences(
        f"The job was taken by {worker_text}, but its pods are not reported as ready.",
        job
        and has_counts
        and f"Of {format_count(job.active_pods, 'active pod')}, {job.ready_pods or 'none'} "
        f"{'are' if job.ready_pods > 1 else 'is'} ready.",
        "They may only be starting, or they may be refused, fit no node or be unable to pull an image.",
        f"The reason is on that worker, {_describe_unread_worker(builder.store, worker, workload.namespace)}.",
    )
    commands = (
        build_kubectl_command("describe", target.resource, target.ref.name, namespace=workload.namespace),
        build_kubectl_command("get", "pods", namespace=workload.namespace),
    )
    texts = "Look at the job on the worker.", "Look at its pods there."
    remedies = [Remedy(text, add_context(command, worker)) for text, command in zip(texts, commands, strict=True)]
    return _build_unknown_cause(
        worker, f"its pods on {worker_text} are not ready, and why is not known", message, remedies
    )
