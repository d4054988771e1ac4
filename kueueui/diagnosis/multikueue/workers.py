"""The causes that follow from a worker's configuration alone, for a job that has no copy on that worker."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from kueueui.diagnosis.cause_factories import build_ref
from kueueui.diagnosis.feasibility import WorkloadShape, compute_feasibility
from kueueui.diagnosis.multikueue.remote_causes import (
    attribute_to_worker,
    build_class_missing_cause,
    build_namespace_missing_cause,
    build_queue_missing_cause,
)
from kueueui.diagnosis.render.kubectl import add_context, build_create_command
from kueueui.diagnosis.rules.priority import POD_PRIORITY_CLASS_KIND, find_priority_class
from kueueui.diagnosis.rules.queue_resolution import resolve_queue
from kueueui.diagnosis.rules.transient_waits import check_kueue_running
from kueueui.diagnosis.state.object_store import ObjectStore, memoize_rule
from kueueui.diagnosis.state.worker_index import WorkerView, get_worker_store, get_worker_view
from kueueui.records.cluster_config import Namespace
from kueueui.records.pods import PodSet
from kueueui.records.queues import ClusterQueue
from kueueui.records.verdict import Cause, Ref, Remedy
from kueueui.scheduler.releases import get_kueue_api_version

# If one of these kinds is unread, a worker's queue may seem to have a fault that it does not have.
_QUEUE_KINDS = ("Namespace", "ClusterQueue", "Cohort", "ResourceFlavor", "LimitRange", "ConfigMap")
_MISSING_OBJECT_CODES = ("worker-namespace-missing", "local-queue-missing", "priority-class-missing")


class Prediction(NamedTuple):
    """What a worker's configuration implies for a job."""

    causes: tuple[Cause, ...] = ()
    cluster_queue: str = ""


def find_readable_worker(store: ObjectStore, worker: str, namespace: str) -> WorkerView | None:
    """Return the view of `worker` if its records are current and cover the Workloads of `namespace`."""
    view = get_worker_view(store, worker)
    if view is None or view.is_stale or ("Workload" in view.coverage.unread and not view.coverage.from_file):
        return None
    return view if view.coverage.namespaces is None or namespace in view.coverage.namespaces else None


def find_missing_pod_classes(store: ObjectStore, pod_sets: Sequence[PodSet]) -> Iterator[Ref]:
    for name in dict.fromkeys(pod_set.spec.priority_class for pod_set in pod_sets):
        kind = POD_PRIORITY_CLASS_KIND
        if name and not find_priority_class(store, kind, name) and not store.get_coverage_gap(kind, name):
            yield build_ref(kind, name)


def predict_on_worker(store: ObjectStore, worker: str, local_queue: str, shape: WorkloadShape) -> Prediction | None:
    """Return what would block a job with `shape`, attributed to `worker`. None if that worker cannot be read."""
    is_readable = find_readable_worker(store, worker, shape.namespace)
    return _predict_from_config(store, worker, local_queue, shape) if is_readable else None


def predict_blockers(store: ObjectStore, worker: str, local_queue: str, shape: WorkloadShape) -> Prediction | None:
    """Return the prediction only if it has a cause. A job without one is not diagnosed again if `worker` goes stale."""
    prediction = _predict_from_config(store, worker, local_queue, shape)
    return (
        prediction
        if prediction and prediction.causes and find_readable_worker(store, worker, shape.namespace)
        else None
    )


@memoize_rule
def _predict_from_config(store: ObjectStore, worker: str, local_queue: str, shape: WorkloadShape) -> Prediction | None:
    if not (worker_store := get_worker_store(store, worker)):
        return None
    causes, cluster_queue = _find_blockers(worker_store, local_queue, shape)
    if not (causes or cluster_queue):  # the worker's Namespaces or LocalQueues are unread
        return None
    return Prediction(tuple(attribute_to_worker(cause, worker) for cause in causes), cluster_queue)


def build_create_remedy(store: ObjectStore, worker: str, missing: Ref, cluster_queue: str) -> Remedy | None:
    """Build a remedy with the command that creates a worker's `missing` object like the manager's, if there is one.

    `cluster_queue` is the manager's ClusterQueue for a missing LocalQueue.
    """
    name, namespace, command, text = missing.name, missing.namespace or "", None, ""
    if missing.kind == "Namespace":
        text, command = (
            "Create the namespace, and then its LocalQueues.",
            build_create_command("v1", missing.kind, name),
        )
    elif missing.kind == POD_PRIORITY_CLASS_KIND and (original := find_priority_class(store, missing.kind, name)):
        text = "Create the class on the worker, with the manager's value."
        command = build_create_command("scheduling.k8s.io/v1", missing.kind, name, value=original.value)
    elif missing.kind == "LocalQueue":
        view = get_worker_view(store, worker)
        if view and view.store.get_object(ClusterQueue, cluster_queue):
            text = f'Create the LocalQueue on the worker, leading to its ClusterQueue "{cluster_queue}".'
            api_version, spec = get_kueue_api_version(view.store.features), {"clusterQueue": cluster_queue}
            command = build_create_command(api_version, missing.kind, name, namespace, spec=spec)
    return Remedy(text, add_context(command, worker)) if command else None


def add_create_remedy(store: ObjectStore, cause: Cause, cluster_queue: str) -> Cause:
    """Give a cause for an object that a worker lacks the command that creates it."""
    if not (cause.cluster and cause.code in _MISSING_OBJECT_CODES and cause.objects):
        return cause
    remedy = build_create_remedy(store, cause.cluster, cause.objects[0], cluster_queue)
    return replace(cause, remedies=(remedy,)) if remedy else cause


def _find_blockers(store: ObjectStore, local_queue: str, shape: WorkloadShape) -> tuple[list[Cause], str]:
    route, is_config_read = _resolve_route(store, shape.namespace, local_queue)
    causes = [*map(build_class_missing_cause, find_missing_pod_classes(store, shape.pod_sets)), *route.causes]
    if is_config_read:  # The Prediction is memoized. Memoizing the Feasibility too would retain each job's requests.
        causes += _select_certain_blockers(store, compute_feasibility(store, route.cluster_queue, shape).causes)
    return causes, route.cluster_queue


@memoize_rule
def _resolve_route(store: ObjectStore, namespace: str, local_queue: str) -> tuple[Prediction, bool]:
    """Return what holds for every job of a LocalQueue, and whether a job's feasibility can be checked there."""
    causes = [*filter(None, [check_kueue_running(store)])]
    if not store.get_object(Namespace, namespace) and not store.get_coverage_gap("Namespace", namespace):
        return Prediction((*causes, build_namespace_missing_cause(namespace))), False
    if not (resolution := resolve_queue(store, namespace, local_queue)):
        if not store.get_coverage_gap("LocalQueue", local_queue, namespace):
            causes.append(build_queue_missing_cause(build_ref("LocalQueue", local_queue, namespace)))
        return Prediction(tuple(causes)), False
    if is_config_read := not any(map(store.get_coverage_gap, _QUEUE_KINDS)):
        causes += _select_certain_blockers(store, resolution.causes)
    return Prediction(tuple(causes), resolution.local_queue.cluster_queue), is_config_read


def _select_certain_blockers(store: ObjectStore, causes: Sequence[Cause]) -> list[Cause]:
    return [
        cause
        for cause in causes
        if cause.blocks and not (cause.culprit and store.get_coverage_gap(cause.culprit.kind, cause.culprit.name))
    ]
