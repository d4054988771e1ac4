"""What every search for preemption targets shares: candidates, their order, and the test of whether it fits."""

from collections.abc import Collection, Sequence
from enum import Enum, auto
from operator import itemgetter
from typing import NamedTuple

from kueueui.records.base import FlavorResource, FlavorResourceQuantities
from kueueui.records.queues import PreemptionPolicy
from kueueui.scheduler.fair_sharing import Share
from kueueui.scheduler.releases import Feature
from kueueui.scheduler.resource_node import ResourceNode
from kueueui.scheduler.snapshot import Snapshot, WorkloadInfo
from kueueui.scheduler.topology.snapshot import TopologyRequests

_TIMESTAMP_BUFFER_SECONDS = 300
_PLACEMENT_COST = 20  # of one test of node capacity, in the unit of `Search.cost`
_get_flavor_resource = itemgetter(0)


class Obstacle(Enum):
    """Why preemption cannot make a Workload fit."""

    POLICY_NEVER = auto()
    NO_CANDIDATES = auto()  # the policies allow no Workload that uses the contested quota
    WOULD_BORROW = auto()  # only other queues have candidates, and the preemptor may not evict them to borrow
    FAIR_SHARE = auto()  # the candidates' queues do not have a large enough share
    TOO_FEW_CANDIDATES = auto()


class PreemptionResult(NamedTuple):
    targets: tuple[WorkloadInfo, ...] = ()
    obstacle: Obstacle | None = None  # set when there are no targets
    shares: tuple[Share, Share] | None = None  # for FAIR_SHARE: the preemptor's new share and the first target queue's
    candidates: Sequence[WorkloadInfo] = ()  # when there are no targets, those that the policies allowed


class _UsageRank:
    """Part of a sort key. Kueue compares usage only within a ClusterQueue, between LocalQueues of different names."""

    def __init__(self, workload: WorkloadInfo, usage: float) -> None:
        self._cluster_queue, self._name, self._usage = workload.cluster_queue, workload.local_queue[1], usage

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _UsageRank) or other._cluster_queue != self._cluster_queue:
            return True
        return other._name == self._name or other._usage == self._usage

    def __lt__(self, other: _UsageRank) -> bool:
        return self._usage > other._usage


def can_preempt(policy: PreemptionPolicy) -> bool:
    return policy.within_cluster_queue != "Never" or policy.reclaim_within_cohort != "Never"


def satisfies_policy(policy: str, preemptor: WorkloadInfo, candidate: WorkloadInfo, buffer_seconds: float = 0) -> bool:
    if policy == "LowerOrNewerEqualPriority" and candidate.priority == preemptor.priority:
        return preemptor.queued_at + buffer_seconds < candidate.queued_at
    return policy == "Any" or (policy != "Never" and candidate.priority < preemptor.priority)


class Search:
    def __init__(
        self,
        snapshot: Snapshot,
        preemptor: WorkloadInfo,
        quota: FlavorResourceQuantities,
        contested: Collection[FlavorResource],
        topology_requests: TopologyRequests,
        explains_failure: bool,
    ) -> None:
        """Without `explains_failure`, only the `targets` of the result are valid."""
        self.explains_failure = explains_failure
        self.snapshot, self.tree, self.preemptor = snapshot, snapshot.tree, preemptor
        self.quota, self.contested, self.topology_requests = quota, contested, topology_requests
        self.queue = self.tree.queues[preemptor.cluster_queue]
        self.policy = self.tree.specs[preemptor.cluster_queue].preemption
        self.features = snapshot.config.features
        self.cost = 0  # of its steps that take longer than a visit to a candidate, in such visits
        self.candidates: list[WorkloadInfo] = []
        self.targets: list[WorkloadInfo] = []  # their usage is removed from the snapshot

    def find_targets(self) -> PreemptionResult:
        raise NotImplementedError

    def list_candidates(self, queue: ResourceNode) -> list[WorkloadInfo]:
        policy = self.policy.within_cluster_queue if queue is self.queue else self.policy.reclaim_within_cohort
        if policy == "Never" or queue.name in self.snapshot.inactive_queues:
            return []
        preemptor, contested = self.preemptor, frozenset(self.contested)
        buffer_seconds = _TIMESTAMP_BUFFER_SECONDS if Feature.TIMESTAMP_PREEMPTION_BUFFER in self.features else 0
        candidates = [
            workload
            for workload in self.snapshot.workloads[queue.name].values()
            if satisfies_policy(policy, preemptor, workload, buffer_seconds)
            and not contested.isdisjoint(map(_get_flavor_resource, workload.usage.quota))
        ]
        self.candidates += candidates
        return candidates

    def list_sorted_candidates(self) -> list[WorkloadInfo]:
        """Kueue's `findCandidates`: those of the preemptor's queue and of every borrowing queue, in eviction order."""
        queues = [queue for queue in self.tree.queues.values() if queue is self.queue or self.is_borrowing(queue)]
        return sorted((item for queue in queues for item in self.list_candidates(queue)), key=self.get_candidate_order)

    def may_evict_to_borrow(self, candidate: WorkloadInfo) -> bool:
        threshold = self.policy.max_priority_threshold
        return (
            self.policy.borrow_within_cohort != "Never"
            and candidate.priority < self.preemptor.priority
            and (threshold is None or candidate.priority <= threshold)
        )

    def get_candidate_order(self, candidate: WorkloadInfo) -> tuple[bool, bool, object, int, float, str]:
        """Kueue's `CandidatesOrdering`: evicted, other queues, high usage, low priority, recent admission."""
        is_same_queue = candidate.cluster_queue == self.queue.name
        ledger = self.snapshot.ledger and self.snapshot.get_ledger(candidate.cluster_queue)
        usage = _UsageRank(candidate, ledger.get_usage(candidate.local_queue)) if ledger else None
        return not candidate.evicted, is_same_queue, usage, candidate.priority, -candidate.reserved_at, candidate.uid

    def is_borrowing(self, node: ResourceNode) -> bool:
        return any(self.tree.get_unused_quota(node, flavor_resource) < 0 for flavor_resource in self.contested)

    def is_under_nominal(self) -> bool:
        return all(self.tree.get_unused_quota(self.queue, flavor_resource) > 0 for flavor_resource in self.contested)

    def can_fit(self, allow_borrowing: bool) -> bool:
        if not allow_borrowing and any(
            amount > self.tree.get_unused_quota(self.queue, flavor_resource) for flavor_resource, amount in self.quota
        ):
            return False
        return self.snapshot.has_quota_for(self.queue.name, self.quota) and self.has_topology_capacity()

    def has_topology_capacity(self) -> bool:
        if self.topology_requests:
            self.cost += _PLACEMENT_COST
        return self.snapshot.has_topology_capacity(self.topology_requests)

    def add_target(self, workload: WorkloadInfo) -> None:
        self._remove_usage(workload)
        self.targets.append(workload)

    def restore_targets(self) -> None:
        for workload in self.targets:
            self._add_usage(workload)
        self.targets = []

    def explain_failure(self, candidates: list[WorkloadInfo], is_restricted: bool) -> PreemptionResult:
        """`is_restricted` is whether some of `candidates` may only be evicted if the preemptor does not borrow."""
        is_restricted = is_restricted and self.explains_failure
        if is_restricted:
            for candidate in candidates:
                self.add_target(candidate)
        would_borrow = is_restricted and self.can_fit(allow_borrowing=True)
        return PreemptionResult(obstacle=Obstacle.WOULD_BORROW if would_borrow else Obstacle.TOO_FEW_CANDIDATES)

    def fill_back_workloads(self, allow_borrowing: bool) -> PreemptionResult:
        """Spare each target, latest first, without which the preemptor still fits. The last one is always needed."""
        for index in reversed(range(len(self.targets) - 1)):
            workload = self.targets[index]
            self._add_usage(workload)
            if self.can_fit(allow_borrowing):
                del self.targets[index]
            else:
                self._remove_usage(workload)
        return PreemptionResult(tuple(self.targets))

    def _add_usage(self, workload: WorkloadInfo) -> None:
        if self.topology_requests:
            self.snapshot.add_usage(workload.cluster_queue, workload.usage)
        else:  # node capacity is not read
            self.tree.add_usage(workload.cluster_queue, workload.usage.quota)

    def _remove_usage(self, workload: WorkloadInfo) -> None:
        if self.topology_requests:
            self.snapshot.remove_usage(workload.cluster_queue, workload.usage)
        else:
            self.tree.remove_usage(workload.cluster_queue, workload.usage.quota)
