"""Findings on a manager: unusable workers, and drift between the manager's configuration and each worker's."""

from collections import Counter
from collections.abc import Iterator
from itertools import groupby, product
from operator import attrgetter
from typing import NamedTuple

from kueueui.diagnosis.cause_factories import build_record_ref, build_ref
from kueueui.diagnosis.multikueue import connections
from kueueui.diagnosis.multikueue.workers import build_create_remedy, find_readable_worker
from kueueui.diagnosis.state.object_store import ObjectStore, memoize_rule
from kueueui.diagnosis.state.worker_index import WorkerView, get_worker_view, list_read_workers
from kueueui.formatting import format_amount, format_resource_amount, format_timestamp
from kueueui.records.base import MilliQuantity, Record
from kueueui.records.cluster_config import Namespace, PriorityClass
from kueueui.records.multikueue import QuotaComparison
from kueueui.records.queues import AdmissionCheck, ClusterQueue, LocalQueue
from kueueui.records.verdict import Finding, Ref, Remedy
from kueueui.scheduler.resource_node import get_resource_quotas


class _DispatchingQueue(NamedTuple):
    workers: tuple[str, ...]
    local_queues: list[LocalQueue]


@memoize_rule
def list_multikueue_findings(store: ObjectStore) -> tuple[Finding, ...]:
    findings: list[Finding] = []
    unusable_workers = {
        cause.cluster or "": cause
        for check in store.list_objects(AdmissionCheck)
        if check.active and check.active.status  # otherwise, each of its ClusterQueues has the finding
        for cause in connections.list_connection_causes(store, check)
    }
    for worker, cause in unusable_workers.items():
        findings.append(Finding(cause.code, cause.message, build_ref("MultiKueueCluster", worker), (), cause.remedies))
    if list_read_workers(store):
        findings += _find_drift(store)
    return tuple(findings)


@memoize_rule
def _get_dispatching_queues(store: ObjectStore) -> dict[str, _DispatchingQueue]:
    queues = {
        queue.name: _DispatchingQueue(connections.list_workers(store, check) or (), [])
        for queue in store.list_objects(ClusterQueue)
        if (check := connections.find_queue_check(store, queue))
    }
    for local_queue in store.list_in_all_namespaces(LocalQueue):
        if local_queue.cluster_queue in queues:
            queues[local_queue.cluster_queue].local_queues.append(local_queue)
    return queues


@memoize_rule
def _list_queue_drift(store: ObjectStore, name: str) -> tuple[Finding, ...]:
    return tuple(
        filter(None, (_check_local_queue(store, *pair) for pair in product(*_get_dispatching_queues(store)[name])))
    )


def _find_drift(store: ObjectStore) -> Iterator[Finding]:
    queues = _get_dispatching_queues(store)
    for name in queues:
        yield from _list_queue_drift(store, name)
    for worker in sorted({worker for queue in queues.values() for worker in queue.workers}):
        if (view := get_worker_view(store, worker)) and not view.is_stale:
            yield from _check_worker(store, worker, view)
    for name, comparisons in groupby(compare_worker_quotas(store), key=attrgetter("cluster_queue")):
        if shortfalls := [item for item in comparisons if item.manager < item.workers]:
            yield _build_low_quota_finding(name, shortfalls)


def _build_drift_finding(store: ObjectStore, worker: str, original: Record, missing: Ref, consequence: str) -> Finding:
    """`original` is the manager's object that needs `missing` on `worker`."""
    remedy = build_create_remedy(store, worker, missing, getattr(original, "cluster_queue", ""))
    return Finding(
        "worker-drift",
        f'The worker "{worker}" has no {missing.kind} "{missing.name}", so {consequence}.',
        build_record_ref(original),
        (build_ref("MultiKueueCluster", worker), missing),
        (remedy or Remedy(f"Create the {missing.kind} on the worker."),),
    )


def _check_local_queue(store: ObjectStore, worker: str, queue: LocalQueue) -> Finding | None:
    namespace = queue.namespace
    if not (view := find_readable_worker(store, worker, namespace)):
        return None
    remote = view.store
    if not remote.get_object(Namespace, namespace) and not remote.get_coverage_gap("Namespace", namespace):
        missing = build_ref("Namespace", namespace)
    elif remote.get_object(LocalQueue, queue.name, namespace) or remote.get_coverage_gap("LocalQueue"):
        return None
    else:
        missing = build_record_ref(queue)
    return _build_drift_finding(store, worker, queue, missing, f'it takes no job from "{namespace}/{queue.name}"')


def _check_worker(store: ObjectStore, worker: str, view: WorkerView) -> Iterator[Finding]:
    worker_ref = build_ref("MultiKueueCluster", worker)
    if view.kueue_down_since:
        message = (
            f'Kueue on the worker "{worker}" stopped renewing its Lease at {format_timestamp(view.kueue_down_since)}. '
            "The worker admits nothing, although the manager may still show it as connected."
        )
        yield Finding("worker-kueue-down", message, worker_ref)
    remote_names = {item.name for item in view.store.list_objects(PriorityClass)}
    for item in () if view.store.get_coverage_gap("PriorityClass") else store.list_objects(PriorityClass):
        if item.name not in remote_names and not item.name.startswith("system-"):
            consequence = "it would refuse the pods of a job that names that class"
            yield _build_drift_finding(store, worker, item, build_record_ref(item), consequence)


def _sum_by_resource(quotas: dict[tuple[str, str], MilliQuantity]) -> Counter[str]:
    totals: Counter[str] = Counter()
    for (_, resource), quantity in quotas.items():
        totals[resource] += quantity
    return totals


@memoize_rule
def compare_worker_quotas(store: ObjectStore) -> tuple[QuotaComparison, ...]:
    """Compare each MultiKueue ClusterQueue whose workers can all be read. Flavor names may differ by cluster."""
    names = _get_dispatching_queues(store) if list_read_workers(store) else ()
    return tuple(comparison for name in names for comparison in _compare_queue_quota(store, name))


@memoize_rule
def _compare_queue_quota(store: ObjectStore, name: str) -> tuple[QuotaComparison, ...]:
    if not (remote_totals := _sum_worker_quotas(store, _get_dispatching_queues(store)[name])):
        return ()
    totals = _sum_by_resource(dict(store.get_potential_available(name)))
    return tuple(
        QuotaComparison(name, resource, total / 1000, remote_totals[resource] / 1000)
        for resource, total in sorted(totals.items())
    )


def _sum_worker_quotas(store: ObjectStore, queue: _DispatchingQueue) -> Counter[str] | None:
    """Sum the nominal quota of the ClusterQueues that the workers' LocalQueues of the same names lead to."""
    counterparts: dict[tuple[str, str], ClusterQueue] = {}
    for worker, local_queue in product(queue.workers, queue.local_queues):
        if not (view := find_readable_worker(store, worker, local_queue.namespace)):
            return None
        remote_queue = view.store.get_object(LocalQueue, local_queue.name, local_queue.namespace)
        if remote_queue and (counterpart := view.store.get_object(ClusterQueue, remote_queue.cluster_queue)):
            counterparts[worker, counterpart.name] = counterpart
    totals: Counter[str] = Counter()
    for counterpart in counterparts.values():
        quotas = get_resource_quotas(counterpart.groups)
        totals.update(_sum_by_resource({key: quota.nominal for key, quota in quotas.items()}))
    return totals


def _build_low_quota_finding(name: str, shortfalls: list[QuotaComparison]) -> Finding:
    amounts = "; ".join(
        f"{format_resource_amount(item.resource, round(item.manager * 1000))} where they have "
        f"{format_amount(item.resource, round(item.workers * 1000))}"
        for item in shortfalls
    )
    return Finding(
        "manager-quota-below-workers",
        f'The ClusterQueue "{name}" has less quota than its workers have for it: {amounts}. Unless other queues use '
        "the rest, jobs wait on the manager while workers are idle.",
        build_ref("ClusterQueue", name),
        remedies=(Remedy("Raise the manager's quota to the workers' total."),),
    )
