"""Preemption without fair sharing."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from kueueui.scheduler.preemption.search import Obstacle, PreemptionResult, Search
from kueueui.scheduler.resource_node import ResourceNode
from kueueui.scheduler.snapshot import WorkloadInfo


@dataclass(slots=True)
class _Candidate:
    workload: WorkloadInfo
    tier: int
    common_ancestor: ResourceNode | None = None  # of its queue and the preemptor's
    allows_borrowing: bool = True


# Candidates in subtrees that borrow quota which the preemptor's subtree owns go first.
_HIERARCHY_TIER, _PRIORITY_TIER, _SAME_QUEUE_TIER = range(3)


class ClassicalSearch(Search):
    """Kueue's `classicalPreemptions`."""

    def find_targets(self) -> PreemptionResult:
        candidates = list(self._collect_cohort_candidates())
        attempts = self._plan_attempts({candidate.tier for candidate in candidates})
        candidates += [_Candidate(workload, _SAME_QUEUE_TIER) for workload in self.list_candidates(self.queue)]
        if not candidates:
            return PreemptionResult(obstacle=Obstacle.NO_CANDIDATES)
        candidates.sort(
            key=lambda item: (not item.workload.evicted, item.tier, self.get_candidate_order(item.workload))
        )
        for allow_borrowing in attempts:
            for candidate in candidates:
                if self._is_valid(candidate, allow_borrowing):
                    self.add_target(candidate.workload)
                    if self.can_fit(allow_borrowing):
                        return self.fill_back_workloads(allow_borrowing)
            self.restore_targets()
        is_restricted = not all(candidate.allows_borrowing for candidate in candidates)
        return self.explain_failure([candidate.workload for candidate in candidates], is_restricted)

    def _plan_attempts(self, tiers: set[int]) -> tuple[bool, ...]:
        """Return `allow_borrowing` for each attempt, given the tiers of the other queues' candidates."""
        may_not_borrow = self.policy.borrow_within_cohort == "Never"
        if not tiers or (may_not_borrow and not self.is_under_nominal()):
            return (True,)
        return (False, True) if may_not_borrow and _HIERARCHY_TIER not in tiers else (True, False)

    def _collect_cohort_candidates(self) -> Iterator[_Candidate]:
        """Kueue's `collectCandidatesForHierarchicalReclaim`."""
        if self.policy.reclaim_within_cohort == "Never":
            return
        tree, node, remaining, has_advantage = self.tree, self.queue, self.quota, False
        while node.parent:
            has_advantage = has_advantage or all(
                amount <= tree.get_unused_quota(node, item) for item, amount in remaining
            )
            remaining = tuple(
                (item, max(0, amount - tree.get_local_available(node, item))) for item, amount in remaining
            )
            for queue in self._iter_borrowing_queues(
                child for child in tree.children[node.parent] if child is not node
            ):
                for workload in self.list_candidates(queue):
                    if has_advantage:
                        yield _Candidate(workload, _HIERARCHY_TIER, node.parent)
                    else:
                        yield _Candidate(workload, _PRIORITY_TIER, node.parent, self.may_evict_to_borrow(workload))
            node = node.parent

    def _iter_borrowing_queues(self, nodes: Iterable[ResourceNode]) -> Iterator[ResourceNode]:
        for node in filter(self.is_borrowing, nodes):
            yield from [node] if node.is_queue else self._iter_borrowing_queues(self.tree.children[node])

    def _is_valid(self, candidate: _Candidate, allow_borrowing: bool) -> bool:
        """Earlier targets may have brought the candidate's queue, or a cohort above it, back within its quota."""
        if candidate.tier == _SAME_QUEUE_TIER:
            return True
        if allow_borrowing and not candidate.allows_borrowing:
            return False
        for node in self.tree.queues[candidate.workload.cluster_queue].iter_path_to_root():
            if node is candidate.common_ancestor:
                break
            if not self.is_borrowing(node):
                return False
        return True


class FlatClassicalSearch(Search):
    """Kueue's `minimalPreemptions`, of the releases that ignore the cohorts between a queue and the root."""

    def find_targets(self) -> PreemptionResult:
        candidates = self.list_sorted_candidates()
        if not candidates:
            return PreemptionResult(obstacle=Obstacle.NO_CANDIDATES)
        unrestricted = [workload for workload in candidates if self._allows_borrowing(workload)]
        if len(unrestricted) == len(candidates) or not self.is_under_nominal():
            attempts = [(unrestricted, True)]
        elif self.policy.borrow_within_cohort == "Never":
            attempts = [(candidates, False), (unrestricted, True)]
        else:
            attempts = [(candidates, True)]
        for workloads, allow_borrowing in attempts:
            if result := self._evict_in_order(workloads, allow_borrowing):
                return result
            self.restore_targets()
        return self.explain_failure(candidates, is_restricted=len(unrestricted) < len(candidates))

    def _allows_borrowing(self, candidate: WorkloadInfo) -> bool:
        return candidate.cluster_queue == self.queue.name or self.may_evict_to_borrow(candidate)

    def _evict_in_order(self, candidates: list[WorkloadInfo], allow_borrowing: bool) -> PreemptionResult | None:
        for workload in candidates:
            queue = self.tree.queues[workload.cluster_queue]
            if queue is self.queue or self.is_borrowing(queue):
                allow_borrowing = allow_borrowing and self._allows_borrowing(workload)
                self.add_target(workload)
                if self.can_fit(allow_borrowing):
                    return self.fill_back_workloads(allow_borrowing)
        return None
