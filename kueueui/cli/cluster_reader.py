"""Reads from a live cluster only the objects that the selected jobs' verdicts depend on.

The `*_in_stages` functions yield before they list other jobs, so that the caller can answer early or stop.
"""

import argparse
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from kueueui.cli.progress import show_progress
from kueueui.cluster import kinds
from kueueui.cluster.lazy_kubernetes import import_kubernetes_lazily
from kueueui.cluster.users import ImpersonationOptions
from kueueui.diagnosis.state.event_reasons import EVICTION_REASON_PREFIX
from kueueui.diagnosis.state.owner_graph import PREBUILT_WORKLOAD_KEY, get_label_or_annotation
from kueueui.records.base import KUEUE_PREFIX, QUEUE_LABEL, Record, find_condition
from kueueui.records.jobs import Job, Workload
from kueueui.records.pods import AUTOSCALER_REASONS, Pod
from kueueui.records.queues import ClusterQueue, LocalQueue
from kueueui.records.storage import PROVISIONING_REASON, PersistentVolumeClaim
from kueueui.simulation.check.queue_dependencies import QueueDependencies

# Lazy, so that `import_kubernetes_lazily` runs first.
lazy from kueueui.cluster.client import Client, get_shared_client
lazy from kueueui.cluster.kueue_config import KueueConfigReader
lazy from kueueui.cluster.snapshot_reader import SnapshotReader

_NOT_REQUESTED = "they were not asked for"
_MAX_NAMESPACED_LISTS = 30  # above this namespace count, one cluster-wide list is cheaper than one list per namespace
_MAX_QUICK_WORKLOADS = 500  # listing and diagnosing this many takes about 0.3 s
_MAX_JOBS_READ_ALONE = 10  # each takes several consecutive requests
_MAX_NODES_READ_ALONE = 50
_NODE_KINDS = ("Node", "ResourceSlice")  # these grow with the cluster, and few verdicts need them


class Stage(NamedTuple):
    """A point at which the selected jobs' own objects and the queues' totals have been read."""

    is_rest_slow: bool
    lacks_nodes: bool  # the verdicts depend on Nodes, which are read next


def get_client(arguments: argparse.Namespace) -> Client:
    import_kubernetes_lazily()
    impersonation = ImpersonationOptions(arguments.as_user, arguments.as_uid, tuple(arguments.as_groups))
    return get_shared_client(arguments.kubeconfig, arguments.context, impersonation)


@contextmanager
def open_snapshot_reader(client: Client, keep_objects: bool = False) -> Iterator[SnapshotReader]:
    """Yield a SnapshotReader, and show its progress until the block exits."""
    kueue_namespace = os.environ.get("KUEUEUI_KUEUE_NAMESPACE", "")
    kueue_configmap = os.environ.get("KUEUEUI_KUEUE_CONFIGMAP", "")
    reader = SnapshotReader(client, KueueConfigReader(client, kueue_namespace, kueue_configmap), keep_objects)
    with show_progress(lambda: f"Reading the cluster: {reader.object_count:,} objects"):
        yield reader


def read_cluster(reader: SnapshotReader) -> None:
    """Read every kind in every namespace."""
    reader.read_all_kinds()
    reader.read_pending_orders(queue for queue in reader.list_records(ClusterQueue) if queue.usage_based_order)


def read_namespaces(reader: SnapshotReader, namespaces: Collection[str]) -> None:
    """Read the jobs in `namespaces`, and the objects that their verdicts depend on."""
    plan = _ReadPlan(reader, namespaces)
    plan.read_all_jobs()
    dependencies = plan.find_dependencies()
    reader.read_pending_orders(dependencies.queues)
    if plan.needs_nodes(dependencies):
        _read_nodes(reader)
    plan.read_competing_jobs()


def read_job_in_stages(reader: SnapshotReader, namespace: str, kind: kinds.Kind | None, name: str) -> Iterator[Stage]:
    """Read one job, and the objects that its verdict depends on. Nothing is yielded if all of that is quick."""
    kind = kind or kinds.get_kind("Job")
    plan = _ReadPlan(reader, [namespace], named_objects=[(kind.name, namespace, name)] if kind.is_job else [])
    job = next(iter(reader.list_records(Job)), None)
    local_queue_names = None
    if job and plan.read_job_alone(job):
        local_queue_names = {
            job.labels.get(QUEUE_LABEL, ""),
            *(item.queue for item in _list_own_workloads(reader, job)),
        }
    else:
        plan.read_all_jobs()
    dependencies = plan.find_dependencies(local_queue_names)
    reader.read_pending_orders(dependencies.queues)
    if plan.needs_nodes(dependencies):
        if plan.is_slow:
            yield Stage(is_rest_slow=True, lacks_nodes=True)
        _read_nodes(reader)
    if plan.is_slow:
        yield Stage(is_rest_slow=True, lacks_nodes=False)
    plan.read_competing_jobs()


def read_submissions_in_stages(reader: SnapshotReader, manifests: Sequence[Record]) -> Iterator[Stage]:
    """Read the objects that the check of `manifests`, which are jobs, depends on."""
    # A manifest replaces the existing object with its name.
    named = (manifest for manifest in manifests if manifest.name != getattr(manifest, "generate_name", ""))
    names = [(manifest.kind, manifest.namespace, manifest.name) for manifest in named]
    plan = _ReadPlan(reader, {manifest.namespace for manifest in manifests}, names)
    replaced = [*reader.list_records(Job), *reader.list_records(Pod)]
    has_few_replaced = len(replaced) <= _MAX_JOBS_READ_ALONE
    if not (has_few_replaced and all(isinstance(job, Job) and plan.read_job_alone(job) for job in replaced)):
        plan.read_all_jobs()
    if plan.needs_nodes(plan.find_dependencies()):
        yield Stage(plan.is_slow, lacks_nodes=True)
        _read_nodes(reader)
    yield Stage(plan.is_slow, lacks_nodes=False)
    plan.read_all_jobs()
    plan.read_competing_jobs()
    read_missing_nodes(reader)


def read_missing_nodes(reader: SnapshotReader) -> None:
    """Read the Nodes without their Pods, if no verdict needed them. That suffices to match labels, taints and sizes."""
    if reader.unread.get("Node") == _NOT_REQUESTED:
        del reader.unread["Node"]
        reader.read_kind("Node")


class _ReadPlan:
    """Reads the configuration on construction, and from it decides how to read the jobs of `namespaces`."""

    def __init__(
        self, reader: SnapshotReader, namespaces: Collection[str], named_objects: Iterable[tuple[str, str, str]] = ()
    ) -> None:
        """Each of `named_objects` is the kind, namespace and name of an object to read too, if it exists."""
        self._reader, self._namespaces = reader, namespaces
        self._listed_namespaces: set[str] = set()  # those whose Workloads have been listed
        self._workload_count = 0  # in `namespaces`
        self._has_all_local_queues = False
        self._job_kinds = [kind.name for kind in kinds.get_all_kinds() if kind.is_job or kind.name == "Workload"]
        lookups = (
            partial(reader.read_kind, kind, namespace, {"fieldSelector": f"metadata.name={name}"}, required=False)
            for kind, namespace, name in named_objects
        )
        excluded_kinds = (*self._job_kinds, *_NODE_KINDS, "Event", "LocalQueue")
        config_tasks = reader.build_read_tasks(namespaces, excluded_kinds)
        reader.run_concurrently([self._read_local_queues, self._count_workloads, *config_tasks, *lookups])
        reader.namespaces = ()
        reader.unread |= dict.fromkeys(_NODE_KINDS, _NOT_REQUESTED)

        # A verdict may suggest another LocalQueue of its namespace, so the cohort trees of all of them count.
        dependencies = self.find_dependencies()
        self._blocks_admission, queue_names = dependencies.blocks_admission, dependencies.cohort_queue_names
        local_queues = reader.list_records(LocalQueue)
        self._competing_namespaces = {queue.namespace for queue in local_queues if queue.cluster_queue in queue_names}
        queues = (
            item for item in reader.list_records(ClusterQueue) if self._blocks_admission or item.name in queue_names
        )
        pending_count = sum(queue.reported_usage.pending for queue in queues if queue.reported_usage)
        self.is_slow = (
            max(pending_count, self._workload_count) > _MAX_QUICK_WORKLOADS
            or len(self._competing_namespaces) > _MAX_NAMESPACED_LISTS
        )

    def _read_local_queues(self) -> None:
        self._has_all_local_queues = self._reader.read_kind("LocalQueue", required=False)
        for namespace in () if self._has_all_local_queues else self._namespaces:
            self._reader.read_kind("LocalQueue", namespace)

    def _count_workloads(self) -> None:
        self._workload_count = sum(self._reader.count_objects("Workload", name) for name in self._namespaces)

    def find_dependencies(self, local_queue_names: Collection[str] | None = None) -> QueueDependencies:
        """Return the dependencies of the namespaces' LocalQueues, or of those among them with `local_queue_names`."""
        cluster_queue_names = {
            queue.cluster_queue
            for queue in self._reader.list_records(LocalQueue)
            if queue.namespace in self._namespaces and (local_queue_names is None or queue.name in local_queue_names)
        }
        return QueueDependencies(self._reader.build_snapshot().records, cluster_queue_names)

    def needs_nodes(self, dependencies: QueueDependencies) -> bool:
        pods = self._reader.list_records(Pod)
        if dependencies.uses_topology or any(pod.scheduled and not pod.node for pod in pods):
            return True
        node_names = sorted({pod.node for pod in pods if pod.may_have_lost_node})
        return len(node_names) > _MAX_NODES_READ_ALONE or self._reader.has_unready_node(node_names)

    def read_all_jobs(self) -> None:
        """Read every job in the namespaces, with its Workloads, pods and Events."""
        reader, namespaces = self._reader, self._namespaces
        if reader.namespaces:
            return
        reader.run_concurrently(
            partial(reader.read_kind, kind, namespace, {"fieldSelector": "type=Warning"} if kind == "Event" else None)
            for kind in (*self._job_kinds, "Event")
            for namespace in namespaces
        )
        reader.namespaces = tuple(sorted(namespaces))
        self._listed_namespaces.update(namespaces)
        _read_normal_events(reader, namespaces)

    def read_job_alone(self, job: Job) -> bool:
        """Read the Workloads, pods and Events of `job`. Return False if its verdict needs the namespace's other jobs.

        That is so for a job with a parent or child jobs, and for the pods of any kind but a batch Job.
        """
        reader, namespace = self._reader, job.namespace
        if job.is_parent or any(owner.kind != "CronJob" for owner in job.owners):
            return False
        if not (job.kind == "Job" or job.suspended):
            return False
        self._read_own_workloads(job)
        if job.kind == "Job":
            self._read_own_pods(job)
        elif any(workload.admission for workload in _list_own_workloads(reader, job)):
            return False
        reader.read_kind("Event", namespace, {"fieldSelector": f"involvedObject.uid={job.uid},type=Warning"})
        if any(pod.phase == "Pending" for pod in reader.list_records(Pod)):
            reader.read_kind("Event", namespace, {"fieldSelector": "type=Warning"})  # those of its pods and claims
        _read_normal_events(reader, [namespace])
        return True

    def _read_own_workloads(self, job: Job) -> None:
        reader, namespace = self._reader, job.namespace
        if self.is_slow and not get_label_or_annotation(job, PREBUILT_WORKLOAD_KEY):
            query = {"labelSelector": f"{KUEUE_PREFIX}job-uid={job.uid}"}
            reader.read_kind("Workload", namespace, query)
            if job.suspended or _list_own_workloads(reader, job):
                return
        if namespace not in self._listed_namespaces:
            reader.read_kind("Workload", namespace)
            self._listed_namespaces.add(namespace)

    def _read_own_pods(self, job: Job) -> None:
        reader = self._reader
        reader.read_kind("Pod", job.namespace, {"labelSelector": f"job-name={job.name}"})
        if not job.suspended and not any(
            owner.uid == job.uid for pod in reader.list_records(Pod) for owner in pod.owners
        ):
            reader.read_kind("Pod", job.namespace)  # with spec.manualSelector, the pods have no job-name label

    def read_competing_jobs(self) -> None:
        """Read the Workloads that share quota or nodes with the namespaces' LocalQueues."""
        reader = self._reader
        if self._blocks_admission and reader.count_objects("Workload"):
            read_cluster(reader)
            return
        other_namespaces = self._competing_namespaces.difference(self._namespaces)
        unlisted_namespaces = other_namespaces.union(self._namespaces) - self._listed_namespaces
        tasks: list[Callable[[], object]]
        if len(other_namespaces) > _MAX_NAMESPACED_LISTS:
            tasks = [
                partial(reader.read_kind, "Workload", required=False, namespaces=unlisted_namespaces),
                partial(reader.read_kind, "LimitRange", required=False),
                partial(reader.read_kind, "Namespace", required=False),
            ]
        else:
            tasks = [partial(reader.read_kind, "Workload", name, required=False) for name in unlisted_namespaces]
            for name in other_namespaces:
                tasks.append(partial(reader.read_kind, "LimitRange", name, required=False))
                tasks.append(partial(reader.read_namespace, name, required=False))
        reader.has_competing_workloads = reader.run_concurrently(tasks) and self._has_all_local_queues
        if not reader.has_competing_workloads and len(other_namespaces) > _MAX_NAMESPACED_LISTS:
            for name in set(self._namespaces) - self._listed_namespaces:  # a Role may still allow these
                reader.read_kind("Workload", name)


def _list_own_workloads(reader: SnapshotReader, job: Job) -> list[Workload]:
    return [item for item in reader.list_records(Workload) if any(owner.uid == job.uid for owner in item.owners)]


def _read_normal_events(reader: SnapshotReader, namespaces: Collection[str]) -> None:
    """Read the few Normal Events that rules use, in the namespaces whose jobs can have them."""
    queries: set[tuple[str, str]] = set()
    for record in reader.records.values():
        if isinstance(record, Pod) and record.scheduled:
            queries.update((record.namespace, reason) for reason in AUTOSCALER_REASONS)
        elif isinstance(record, Workload) and find_condition(record.conditions, "Preempted"):
            queries.add((record.namespace, EVICTION_REASON_PREFIX + "Preempted"))
        elif isinstance(record, PersistentVolumeClaim) and record.phase == "Pending":
            queries.add((record.namespace, PROVISIONING_REASON))
    reader.run_concurrently(
        partial(reader.read_kind, "Event", namespace, {"fieldSelector": f"reason={reason}"}, required=False)
        for namespace, reason in queries
        if namespace in namespaces
    )


def _read_nodes(reader: SnapshotReader) -> None:
    """Read the Nodes only if all active Pods are readable, since a Node without its Pods would appear empty."""
    for kind in _NODE_KINDS:
        del reader.unread[kind]
    reader.read_kind("ResourceSlice")
    if reader.read_kind("Pod", query={"fieldSelector": "status.phase!=Succeeded,status.phase!=Failed"}, required=False):
        reader.read_kind("Node")
    else:
        reader.unread["Node"] = "the pods on them could not be listed"
