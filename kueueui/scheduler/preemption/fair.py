"""Preemption under fair sharing."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from kueueui.scheduler.fair_sharing import (
    FINAL_SHARE_STRATEGY,
    Share,
    compute_share,
    compute_share_with,
    find_competing_subtrees,
)
from kueueui.scheduler.preemption.search import Obstacle, PreemptionResult, Search
from kueueui.scheduler.releases import Feature
from kueueui.scheduler.resource_node import ResourceNode
from kueueui.scheduler.snapshot import WorkloadInfo

_EVICTION_COST = 15  # each outdates the shares of a path through the tree


class _TargetOrder:
    """The state of one pass over the candidates, as in Kueue's `TargetClusterQueueOrdering`.

    A queue's candidates are listed when the pass reaches it, so a search that fails on shares alone lists few.
    """

    def __init__(self, list_candidates: Callable[[ResourceNode], Iterable[WorkloadInfo]]) -> None:
        self.pruned: set[ResourceNode] = set()
        self.rejected: dict[ResourceNode, list[WorkloadInfo]] = defaultdict(list)  # by queue
        self._list_candidates = list_candidates
        self._remaining: dict[ResourceNode, deque[WorkloadInfo]] = {}
        self._rejected_subtrees: set[ResourceNode] = set()

    def get_remaining(self, queue: ResourceNode) -> deque[WorkloadInfo]:
        if (workloads := self._remaining.get(queue)) is None:
            workloads = self._remaining[queue] = deque(self._list_candidates(queue))
        return workloads

    def reject_subtree(self, node: ResourceNode) -> None:
        self.pruned.add(node)
        self._rejected_subtrees.add(node)

    def list_rejected(self, queue: ResourceNode) -> list[WorkloadInfo]:
        """Return the candidates of the next pass."""
        is_rejected = not self._rejected_subtrees.isdisjoint(queue.iter_path_to_root())
        return [*self.rejected[queue], *(self.get_remaining(queue) if is_rejected else ())]


class FairSearch(Search):
    """Kueue's `fairPreemptions`. Shares are compared with the preemptor's usage added to its queue."""

    def find_targets(self) -> PreemptionResult:
        self._rejected_shares: tuple[Share, Share] | None = None
        self._reclaimed_keys: set[str] = set()  # of the targets whose shares were not compared
        with self._simulate_preemptor():
            fits = self._run_strategies()
        if fits and (result := self.fill_back_workloads(allow_borrowing=True)) and self._verify_targets():
            return result
        if self._rejected_shares:
            return PreemptionResult(obstacle=Obstacle.FAIR_SHARE, shares=self._rejected_shares)
        has_candidates = self.explains_failure and self._list_all_candidates()
        return PreemptionResult(obstacle=Obstacle.TOO_FEW_CANDIDATES if has_candidates else Obstacle.NO_CANDIDATES)

    def _list_all_candidates(self) -> list[WorkloadInfo]:
        """Complete `candidates`, which explain a failure."""
        self.restore_targets()
        self.candidates = []
        for queue in self.tree.queues.values():
            if queue is self.queue or self.is_borrowing(queue):
                self.list_candidates(queue)
        return self.candidates

    def _list_queue_candidates(self, queue: ResourceNode) -> list[WorkloadInfo]:
        is_eligible = queue is self.queue or self.is_borrowing(queue)
        return sorted(self.list_candidates(queue), key=self.get_candidate_order) if is_eligible else []

    @contextmanager
    def _simulate_preemptor(self) -> Iterator[None]:
        self.tree.add_usage(self.queue.name, self.quota)
        try:
            yield
        finally:
            self.tree.remove_usage(self.queue.name, self.quota)

    def _run_strategies(self) -> bool:
        order = _TargetOrder(self._list_queue_candidates)
        if self._run_first_strategy(order):
            return True
        evicts_from_own_queue = any(target.cluster_queue == self.queue.name for target in self.targets)
        if evicts_from_own_queue and Feature.FAIR_SHARING_REEVALUATE_CANDIDATES in self.features:
            order = _TargetOrder(order.list_rejected)
            if self._run_first_strategy(order):
                return True
        has_second_strategy = len(self.snapshot.config.fair_sharing_strategies) > 1 and self._rejected_shares
        return bool(has_second_strategy) and self._run_second_strategy(_TargetOrder(order.list_rejected))

    def _run_first_strategy(self, order: _TargetOrder) -> bool:
        strategy = self.snapshot.config.fair_sharing_strategies[0]
        is_queue_within_nominal = not self.is_borrowing(self.queue)
        for queue, workloads in self._iter_target_queues(order):
            if queue is self.queue or self._may_reclaim(queue, is_queue_within_nominal):
                self._reclaimed_keys.add(workloads[0].key)
                if self._evict_and_test(workloads.popleft()):
                    return True
                continue
            preemptor_node, target_node = find_competing_subtrees(self.queue, queue)
            shares = self._compute_share(preemptor_node), self._compute_share(target_node)
            if shares[0].rank > shares[1].rank:  # an eviction could only lower the target's share further
                self._rejected_shares = self._rejected_shares or shares
                order.reject_subtree(target_node)
                continue
            while workloads:
                workload = workloads.popleft()
                if self._is_allowed(strategy, shares, target_node, workload):
                    if self._evict_and_test(workload):
                        return True
                    break
                order.rejected[queue].append(workload)
        return False

    def _may_reclaim(self, target_queue: ResourceNode, is_queue_within_nominal: bool) -> bool:
        """Whether the preemptor evicts from `target_queue` without comparing shares."""
        if Feature.FAIR_SHARING_PREEMPT_WITHIN_NOMINAL not in self.features:
            return False
        if Feature.WITHIN_NOMINAL_PER_SUBTREE not in self.features:
            return is_queue_within_nominal
        node, _ = find_competing_subtrees(self.queue, target_queue)
        return all(self.tree.get_unused_quota(node, item) >= 0 for item, amount in self.quota if amount)

    def _is_allowed(
        self, strategy: str, shares: tuple[Share, Share], target_node: ResourceNode, workload: WorkloadInfo
    ) -> bool:
        """Apply `strategy` to `workload`, given the preemptor's new share and the current share of `target_node`."""
        new_share, old_share = shares
        if strategy == FINAL_SHARE_STRATEGY:
            is_allowed = new_share.rank <= self._compute_share_without(target_node, workload).rank
        else:
            is_allowed = new_share.rank < old_share.rank
        if not is_allowed:
            self._rejected_shares = self._rejected_shares or shares
        return is_allowed

    def _verify_targets(self) -> bool:
        """Kueue's `verifyFairSharingTargets`: sparing targets may have raised the preemptor's share again."""
        if Feature.FAIR_SHARING_VERIFY_TARGETS not in self.features:
            return True
        with self._simulate_preemptor():
            return all(map(self._verify_target, self.targets))

    def _verify_target(self, target: WorkloadInfo) -> bool:
        queue, strategies = self.tree.queues[target.cluster_queue], self.snapshot.config.fair_sharing_strategies
        is_reclaimed = target.key in self._reclaimed_keys
        if queue is self.queue or (is_reclaimed and self._may_reclaim(queue, not self.is_borrowing(self.queue))):
            return True
        preemptor_node, target_node = find_competing_subtrees(self.queue, queue)
        self.tree.add_usage(queue.name, target.usage.quota)
        shares = self._compute_share(preemptor_node), self._compute_share(target_node)
        is_allowed = any(self._is_allowed(strategy, shares, target_node, target) for strategy in strategies)
        self.tree.remove_usage(queue.name, target.usage.quota)
        return is_allowed

    def _run_second_strategy(self, order: _TargetOrder) -> bool:
        """Evict at most one more Workload of each queue. Kueue always uses LessThanInitialShare here."""
        for queue, workloads in self._iter_target_queues(order):
            preemptor_node, target_node = find_competing_subtrees(self.queue, queue)
            if self._compute_share(preemptor_node).rank >= self._compute_share(target_node).rank:
                order.reject_subtree(target_node)
            elif self._evict_and_test(workloads[0]):
                return True
            workloads.clear()
        return False

    def _compute_share(self, node: ResourceNode) -> Share:
        return compute_share(self.tree, node, self.features)

    def _is_borrower(self, share: Share) -> bool:
        if Feature.PRUNE_BY_CONTESTED_RESOURCES in self.features:
            return not share.borrowed.isdisjoint(self.contested)
        return bool(share.borrowed if Feature.UNROUNDED_SHARES in self.features else share.weighted)

    def _compute_share_without(self, node: ResourceNode, workload: WorkloadInfo) -> Share:
        return compute_share_with(self.tree, node, workload.cluster_queue, workload.usage.quota, self.features, -1)

    def _evict_and_test(self, workload: WorkloadInfo) -> bool:
        """Return whether the preemptor fits without `workload`. The tree already includes the preemptor's usage."""
        self.cost += _EVICTION_COST
        self.add_target(workload)
        if any(self.tree.is_overcommitted(self.queue, item) for item, amount in self.quota if amount):
            return False
        return self.has_topology_capacity()

    def _iter_target_queues(self, order: _TargetOrder) -> Iterator[tuple[ResourceNode, deque[WorkloadInfo]]]:
        """The caller must take a Workload from each deque that it is given, or reject its subtree."""
        preemptor_path = list(self.queue.iter_path_to_root())
        root = self.queue if self.policy.reclaim_within_cohort == "Never" else preemptor_path[-1]
        while root not in order.pruned:
            if queue := self._find_next_queue(root, order, preemptor_path):
                yield queue, order.get_remaining(queue)

    def _find_next_queue(
        self, node: ResourceNode, order: _TargetOrder, preemptor_path: list[ResourceNode]
    ) -> ResourceNode | None:
        """Descend by the highest share. Return None after pruning a subtree that has no candidate."""
        if node.is_queue and order.get_remaining(node):
            return node
        best_queue = best_cohort = None
        for child in self.tree.children.get(node, ()):
            if child in order.pruned:
                continue
            share = compute_share(self.tree, child, self.features)
            rank = share.rank
            if not (self._is_borrower(share) or child in preemptor_path):
                order.pruned.add(child)
            elif not child.is_queue:
                if best_cohort is None or rank >= best_cohort[0]:
                    best_cohort = rank, child
            elif best_queue and rank < best_queue[0]:
                continue
            elif workloads := order.get_remaining(child):
                candidate_order = self.get_candidate_order(workloads[0])
                if best_queue is None or (rank, best_queue[1]) > (best_queue[0], candidate_order):
                    best_queue = rank, candidate_order, child
            else:
                order.pruned.add(child)
        if best_cohort and (best_queue is None or best_cohort[0] >= best_queue[0]):
            return self._find_next_queue(best_cohort[1], order, preemptor_path)
        if best_queue is None:
            order.pruned.add(node)
            return None
        return best_queue[2]


class FlatFairSearch(FairSearch):
    """Kueue 0.10's `fairPreemptions`, which compares ClusterQueues directly and honours `borrowWithinCohort`."""

    def _run_strategies(self) -> bool:
        first_strategy, *other_strategies = self.snapshot.config.fair_sharing_strategies
        rejected: list[WorkloadInfo] = []
        for queue, workloads in self._iter_by_share(self.list_sorted_candidates()):
            shares = self._compute_share(self.queue), self._compute_share(queue)
            while workloads:
                workload = workloads.popleft()
                is_exempt = queue is self.queue or self.may_evict_to_borrow(workload)
                if is_exempt or self._is_allowed(first_strategy, shares, queue, workload):
                    if self._evict_and_test(workload):
                        return True
                    break
                rejected.append(workload)
            if queue is not self.queue and not self.is_borrowing(queue):
                workloads.clear()
        for queue, workloads in self._iter_by_share(rejected) if other_strategies else ():
            new_share = self._compute_share(self.queue)
            # Kueue passes 0 as the target's final share here.
            if other_strategies[0] == FINAL_SHARE_STRATEGY:
                is_allowed = not new_share.weighted
            else:
                is_allowed = new_share.rank < self._compute_share(queue).rank
            if is_allowed and self._evict_and_test(workloads[0]):
                return True
            workloads.clear()
        return False

    def _iter_by_share(self, candidates: list[WorkloadInfo]) -> Iterator[tuple[ResourceNode, deque[WorkloadInfo]]]:
        """Yield the queue with the largest share, not counting the preemptor. A queue loses ties after its turn."""
        by_queue: dict[ResourceNode, deque[WorkloadInfo]] = defaultdict(deque)
        for workload in candidates:
            by_queue[self.tree.queues[workload.cluster_queue]].append(workload)
        while by_queue:
            self.tree.remove_usage(self.queue.name, self.quota)
            queue = max(by_queue, key=lambda node: self._compute_share(node).rank)
            self.tree.add_usage(self.queue.name, self.quota)
            workloads = by_queue.pop(queue)
            yield queue, workloads
            if workloads:
                by_queue[queue] = workloads
