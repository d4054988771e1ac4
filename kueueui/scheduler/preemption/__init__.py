"""Which Workloads a preemptor evicts, as in Kueue's `preemption` package.

All algorithms remove candidates from the snapshot until the preemptor fits, and then add back each one that was not
needed. They differ in which candidates they may take, and in which order.
"""

from collections.abc import Collection

from kueueui.records.base import FlavorResource, FlavorResourceQuantities
from kueueui.scheduler.preemption.classical import ClassicalSearch, FlatClassicalSearch
from kueueui.scheduler.preemption.fair import FairSearch, FlatFairSearch
from kueueui.scheduler.preemption.search import Obstacle, PreemptionResult, Search, can_preempt, satisfies_policy
from kueueui.scheduler.releases import Feature
from kueueui.scheduler.snapshot import SchedulerConfig, Snapshot, WorkloadInfo
from kueueui.scheduler.topology.snapshot import TopologyRequests

__all__ = ["Obstacle", "PreemptionResult", "can_preempt", "get_targets", "satisfies_policy"]

_POLICY_NEVER = PreemptionResult(obstacle=Obstacle.POLICY_NEVER)
_NO_CANDIDATES = PreemptionResult(obstacle=Obstacle.NO_CANDIDATES)


def get_targets(
    snapshot: Snapshot,
    preemptor: WorkloadInfo,
    quota: FlavorResourceQuantities,
    contested: Collection[FlavorResource],
    topology_requests: TopologyRequests = (),
    explains_failure: bool = True,
) -> PreemptionResult:
    """Find the Workloads to evict so that `quota` and `topology_requests` fit. `snapshot` is restored afterwards.

    `contested` is Kueue's `frsNeedPreemption`: only Workloads that use one of these are candidates. Without
    `explains_failure`, only the `targets` of the result are valid.
    """
    if not can_preempt(snapshot.tree.specs[preemptor.cluster_queue].preemption):
        return _POLICY_NEVER
    budget = snapshot.search_budget
    if not snapshot.has_candidates or (budget and not budget.request_search(preemptor.key)):
        return _NO_CANDIDATES
    search_class = _select_search_class(snapshot.config)
    search = search_class(snapshot, preemptor, quota, contested, topology_requests, explains_failure)
    try:
        result = search.find_targets()
    finally:
        search.restore_targets()
    if budget:
        is_local = search.policy.reclaim_within_cohort == "Never"
        budget.remaining_cost -= search.cost + len(search.candidates) + (1 if is_local else len(snapshot.tree.queues))
    return result if result.targets else result._replace(candidates=search.candidates)


def _select_search_class(config: SchedulerConfig) -> type[Search]:
    if config.fair_sharing_strategies:
        return FairSearch if Feature.HIERARCHICAL_FAIR_SHARING in config.features else FlatFairSearch
    return ClassicalSearch if Feature.HIERARCHICAL_RECLAIM in config.features else FlatClassicalSearch
