"""The state that one cohort tree is scheduled against, as in Kueue's `cache.Snapshot`."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from kueueui.records.base import FlavorResourceQuantities, Timestamp
from kueueui.records.cluster_config import KueueConfig
from kueueui.records.job_diagnosis import JobDiagnosis, TopologyUsage, WorkloadRequest
from kueueui.scheduler.fair_sharing import DEFAULT_STRATEGIES
from kueueui.scheduler.releases import Feature, Features, get_features
from kueueui.scheduler.resource_node import CohortTree
from kueueui.scheduler.search_budget import SearchBudget
from kueueui.scheduler.topology.snapshot import TopologyRequests, TopologySnapshot
from kueueui.scheduler.usage_ledger import LocalQueueKey, UsageLedger

type QueueOrder = tuple[int, int, Timestamp, str, str]


class Usage(NamedTuple):
    quota: FlavorResourceQuantities = ()
    topology: TopologyUsage = ()


class WorkloadInfo(msgspec.Struct, frozen=True, gc=False):
    """A pending or admitted Workload, as in Kueue's `workload.Info`."""

    key: str
    uid: str  # Kueue's last tie-break
    cluster_queue: str
    priority: int
    queued_at: Timestamp
    request: WorkloadRequest | None = None  # None for an admitted Workload that is not requeued after eviction
    usage: Usage = Usage()
    reserved_at: Timestamp = 0
    evicted: bool = False  # evicted, but its quota is not released yet
    local_queue: LocalQueueKey = ("", "")
    queue_index: int = 0  # overrides the order within its ClusterQueue, for a caller that has already worked it out

    @property
    def queue_order(self) -> QueueOrder:
        return self.queue_index, -self.priority, self.queued_at, self.uid, self.key


def build_workload_info(diagnosis: JobDiagnosis) -> WorkloadInfo:
    """A job with no Workload yet is ordered behind all jobs of its priority."""
    return WorkloadInfo(
        key=diagnosis.key,
        uid=diagnosis.workload_uid,
        cluster_queue=diagnosis.cluster_queue,
        priority=diagnosis.priority or 0,
        queued_at=float("inf") if diagnosis.queued_at is None else diagnosis.queued_at,
        request=diagnosis.workload_request,
        usage=Usage(diagnosis.usage if diagnosis.phase == "reserved" else (), diagnosis.topology_usage),
        reserved_at=diagnosis.reserved_at or 0,
        evicted=diagnosis.evicting,
        local_queue=(diagnosis.namespace, diagnosis.local_queue),
    )


def build_pending_workload_info(diagnosis: JobDiagnosis) -> WorkloadInfo:
    """An infeasible job keeps its position in the queue, but has no request to assign."""
    workload = build_workload_info(diagnosis)
    return workload if workload.request and workload.request.feasible else replace(workload, request=None)


@dataclass(frozen=True)
class SchedulerConfig:
    features: Features = field(default_factory=get_features)
    fair_sharing_strategies: tuple[str, ...] = ()  # empty when fair sharing is off


def build_scheduler_config(config: KueueConfig, features: Features) -> SchedulerConfig:
    return SchedulerConfig(
        features, (config.preemption_strategies or DEFAULT_STRATEGIES) if config.fair_sharing else ()
    )


class Snapshot:
    """Quota usage, admitted Workloads and node capacity. The scheduler mutates `tree`, `topology` and `ledger`."""

    def __init__(
        self,
        tree: CohortTree,
        admitted: Iterable[WorkloadInfo],
        config: SchedulerConfig,
        topology: TopologySnapshot | None = None,
        ledger: UsageLedger | None = None,
        inactive_queues: Collection[str] = (),
    ) -> None:
        """`tree` and `topology` must already include the usage of `admitted`, and may include more.

        Kueue leaves `inactive_queues` out of its snapshot: their usage counts, but their Workloads are never preempted.
        """
        self.inactive_queues = inactive_queues
        self.tree, self.config, self.topology, self.ledger = tree, config, topology, ledger
        self.has_candidates = True  # False spares all searches for preemption targets
        self.search_budget: SearchBudget | None = None
        self.workloads: dict[str, dict[str, WorkloadInfo]] = {name: {} for name in tree.queues}
        for workload in admitted:
            self.workloads[workload.cluster_queue][workload.key] = workload

    def copy_usage(self) -> Snapshot:
        """Return an independent snapshot of the quota usage and node capacity, without the admitted Workloads."""
        return Snapshot(self.tree.copy(), (), self.config, self.topology.copy() if self.topology else None)

    def get_ledger(self, queue: str) -> UsageLedger | None:
        """Return `ledger` if ClusterQueue `queue` orders its Workloads by usage."""
        return self.ledger if self.ledger and queue in self.ledger.cluster_queues else None

    def add_workload(self, workload: WorkloadInfo) -> None:
        self.workloads[workload.cluster_queue][workload.key] = workload
        self.add_usage(workload.cluster_queue, workload.usage)

    def remove_workload(self, workload: WorkloadInfo) -> None:
        del self.workloads[workload.cluster_queue][workload.key]
        self.remove_usage(workload.cluster_queue, workload.usage)

    def add_usage(self, queue: str, usage: Usage) -> None:
        self.tree.add_usage(queue, usage.quota)
        if usage.topology and self.topology:
            self.topology.add_usage(usage.topology)

    def remove_usage(self, queue: str, usage: Usage) -> None:
        self.tree.remove_usage(queue, usage.quota)
        if usage.topology and self.topology:
            self.topology.remove_usage(usage.topology)

    @contextmanager
    def simulate_removal(self, workloads: Iterable[WorkloadInfo]) -> Iterator[None]:
        removed = list(workloads)
        for workload in removed:
            self.remove_workload(workload)
        try:
            yield
        finally:
            for workload in removed:
                self.add_workload(workload)

    @contextmanager
    def simulate_target_removal(
        self, targets: Collection[WorkloadInfo], preemptor_queue: str, with_topology: bool
    ) -> Iterator[None]:
        """Kueue's `SimulateWorkloadRemoval`, which older releases apply to the preemptor's queue."""
        credits_target_queues = Feature.CREDIT_TARGET_QUEUES in self.config.features
        usages = [
            (
                item.cluster_queue if credits_target_queues else preemptor_queue,
                item.usage if with_topology else Usage(item.usage.quota),
            )
            for item in targets
        ]
        for queue, usage in usages:
            self.remove_usage(queue, usage)
        try:
            yield
        finally:
            for queue, usage in usages:
                self.add_usage(queue, usage)

    def has_quota_for(self, queue: str, quota: FlavorResourceQuantities) -> bool:
        tree, node = self.tree, self.tree.queues[queue]
        return all(amount <= tree.get_available_quota(node, flavor_resource) for flavor_resource, amount in quota)

    def has_topology_capacity(self, requests: TopologyRequests) -> bool:
        """Return whether `find_topology_assignment` would succeed, which is faster than calling it."""
        return not (requests and self.topology) or self.topology.has_capacity(requests)

    def find_topology_assignment(
        self, requests: TopologyRequests, simulate_empty: bool = False
    ) -> TopologyUsage | None:
        """Return None if `requests` cannot be placed. Without node data, every request can."""
        return self.topology.find_assignment(requests, simulate_empty) if requests and self.topology else ()
