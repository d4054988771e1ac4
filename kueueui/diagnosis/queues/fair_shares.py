"""The fair shares within one cohort tree, and the order of admission and preemption that follows from them."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from kueueui.diagnosis.queues.scheduler_snapshot import restore_scheduler_config
from kueueui.diagnosis.queues.usage_summary import get_total_usage
from kueueui.records.base import FlavorResourceQuantities
from kueueui.records.fair_share import FairShare, LocalQueueShare, Standing
from kueueui.records.job_diagnosis import JobDiagnosis
from kueueui.records.queue_state import QueueState, SharedState
from kueueui.scheduler.cycle import Entry, Scheduler
from kueueui.scheduler.fair_sharing import Share, compute_share
from kueueui.scheduler.flavor_assigner import Assignment, Mode, get_assignment
from kueueui.scheduler.resource_node import CohortTree, ResourceNode
from kueueui.scheduler.snapshot import Snapshot, Usage, build_pending_workload_info
from kueueui.scheduler.usage_ledger import LocalQueueKey

# Kueue repeats its tournament for each rank, which takes quadratic time in a large tree.
MAX_ADMISSION_RANK = 5


class Contest(NamedTuple):
    """The comparison that Kueue makes between a queue's first waiting job and the largest competing borrower."""

    node: ResourceNode  # the queue, or its ancestor that is a sibling of `rival`
    new_share: Share  # of `node`, with the job
    rival: ResourceNode
    rival_share: Share

    @property
    def is_won(self) -> bool:
        return self.new_share.rank < self.rival_share.rank


def round_share(share: Share) -> int | None:
    return None if share.weighted == math.inf else math.ceil(share.weighted)


def list_fair_sharing_trees(shared_state: SharedState) -> list[str]:
    names = shared_state.cohort_trees if shared_state.cluster.fair_sharing else ()
    return [name for name in names if name.startswith("Cohort/")]


class TreeShares:
    """`shared_state` must have every ClusterQueue of the tree. `heads` has each queue's first job that awaits quota."""

    def __init__(self, shared_state: SharedState, tree_name: str, heads: Mapping[str, JobDiagnosis]) -> None:
        states = {name: state for name, state in shared_state.queues.items() if state.cohort_tree == tree_name}
        self._config = restore_scheduler_config(shared_state.cluster)
        self.tree = CohortTree((state.queue for state in states.values()), shared_state.cohort_trees[tree_name].cohorts)
        self._idle_snapshot = Snapshot(self.tree.copy(), (), self._config)
        for name, state in states.items():
            usage = {summary.flavor_resource: get_total_usage(summary) for summary in state.holders}
            usage |= {quota.flavor_resource: quota.used for quota in state.quotas}
            self.tree.add_usage(name, usage.items())
        self._active_names = {name for name, state in states.items() if not state.faults}
        self._heads = {name: job for name, job in heads.items() if name in self._active_names}
        nodes = (*self.tree.cohorts.values(), *self.tree.queues.values())
        self.shares = {node: compute_share(self.tree, node, self._config.features) for node in nodes}

    def build_fair_share(self, node: ResourceNode) -> FairShare:
        share = self.shares[node]
        return FairShare(node.fair_weight, round_share(share), share.dominant_resource or None)

    def has_waiting_job(self, queue: str) -> bool:
        return queue in self._entries

    def is_at_own_limit(self, queue: str) -> bool:
        """Return whether the queue's first waiting job would not fit even if every other queue were idle."""
        node, maximum = self.tree.queues[queue], self.tree.get_potential_available(queue)
        quota = self._entries[queue].assignment.usage.quota
        return any(self.tree.get_usage(node, key) + amount > maximum[key] for key, amount in quota if amount)

    @cached_property
    def _entries(self) -> dict[str, Entry]:
        """By ClusterQueue: its head, in the flavors that it would get if the other queues were idle."""
        entries = {}
        idle_tree = self._idle_snapshot.tree
        for name, job in self._heads.items():
            node, workload = self.tree.queues[name], build_pending_workload_info(job)
            own_usage = [(key, self.tree.get_usage(node, key)) for key in node.quotas]
            idle_tree.add_usage(name, own_usage)
            assignment = get_assignment(self._idle_snapshot, workload)
            idle_tree.remove_usage(name, own_usage)
            if assignment.mode != Mode.FIT:
                assignment = get_assignment(self._idle_snapshot, workload)
            if assignment.mode == Mode.FIT:
                quota = assignment.usage.quota
                borrows = any(amount > max(0, self.tree.get_unused_quota(node, key)) for key, amount in quota)
                nominated = Assignment(Mode.FIT, assignment.groups, assignment.flavors, Usage(quota), int(borrows))
                entries[name] = Entry(workload, nominated)
        return entries

    @cached_property
    def admission_order(self) -> list[str]:
        """The first MAX_ADMISSION_RANK queues in the order in which Kueue offers them quota that another releases."""
        entries = [
            entry
            for name, entry in self._entries.items()
            if not (self.is_at_own_limit(name) or self._heads[name].wait_reasons.topology_full)
        ]
        ordered = Scheduler(Snapshot(self.tree, (), self._config), {}, now=0).order_entries(entries)
        return [entry.workload.cluster_queue for entry in islice(ordered, MAX_ADMISSION_RANK)]

    @cached_property
    def preemption_order(self) -> list[str]:
        """The queues that another may preempt. From the root down, the subtree with the largest share is first."""
        preemptor_counts = Counter(
            node
            for name in self._active_names
            if self.tree.specs[name].preemption.reclaim_within_cohort != "Never"
            for node in self.tree.queues[name].iter_path_to_root()
        )

        def is_preemptible(node: ResourceNode) -> bool:
            if not (node.parent and self.shares[node].borrowed):
                return False
            return preemptor_counts[node.parent] > preemptor_counts[node] or is_preemptible(node.parent)

        def list_ranks_from_root(name: str) -> list[tuple[float, float]]:
            return [self.shares[node].rank for node in self.tree.queues[name].iter_path_to_root()][::-1]

        names = sorted(name for name in self._active_names if is_preemptible(self.tree.queues[name]))
        return sorted(names, key=list_ranks_from_root, reverse=True)

    @cached_property
    def contests(self) -> dict[str, Contest]:
        """By ClusterQueue, if others borrow what its first waiting job requests: a contest that it wins, if any."""
        contests = {}
        for name, entry in self._entries.items():
            if not self.is_at_own_limit(name):
                candidates = list(self._iter_contests(name, entry.assignment.usage.quota))
                if candidates:
                    contests[name] = max(candidates, key=lambda contest: contest.is_won)
        return contests

    def _iter_contests(self, queue: str, quota: FlavorResourceQuantities) -> Iterator[Contest]:
        leaf = self.tree.queues[queue]
        lacking = {key for key, amount in quota if amount > self.tree.get_available_quota(leaf, key)}
        for node in leaf.iter_path_to_root():
            siblings = self._borrowers_by_parent.get(node.parent, ()) if lacking else ()
            rivals = (item for item in siblings if item is not node and self.shares[item].borrowed & lacking)
            if rival := next(rivals, None):
                self.tree.add_usage(queue, quota)
                new_share = compute_share(self.tree, node, self._config.features)
                self.tree.remove_usage(queue, quota)
                yield Contest(node, new_share, rival, self.shares[rival])

    @cached_property
    def _borrowers_by_parent(self) -> dict[ResourceNode | None, list[ResourceNode]]:
        """Largest share first."""
        return {
            parent: sorted(
                (child for child in children if self.shares[child].borrowed),
                key=lambda child: self.shares[child].rank,
                reverse=True,
            )
            for parent, children in self.tree.children.items()
        }

    @cached_property
    def _winners_by_rival(self) -> dict[ResourceNode, str]:
        return {contest.rival: name for name, contest in self.contests.items() if contest.is_won}

    def find_deprived_queue(self, queue: str) -> str | None:
        """Return a queue that waits below its share for what `queue`, itself or through an ancestor, borrows."""
        for node in self.tree.queues[queue].iter_path_to_root():
            if not self.shares[node].borrowed:
                break
            if node in self._winners_by_rival:
                return self._winners_by_rival[node]
        return None

    def get_standing(self, queue: str) -> Standing:
        if (contest := self.contests.get(queue)) and contest.is_won:
            return "below"
        return "above" if self.find_deprived_queue(queue) else "fair"


def iter_queue_shares(shared_state: SharedState) -> Iterator[tuple[str, int | None]]:
    """Yield the name and `round_share` of each ClusterQueue under fair sharing."""
    for tree_name in list_fair_sharing_trees(shared_state):
        shares = TreeShares(shared_state, tree_name, {})
        yield from ((name, round_share(shares.shares[node])) for name, node in shares.tree.queues.items())


def rank_local_queues(state: QueueState) -> dict[LocalQueueKey, LocalQueueShare]:
    """Return the LocalQueues of a ClusterQueue with usage-based admission. Those with equal usage share a rank."""
    usages = [(item, item.usage / item.weight if item.weight > 0 else math.inf) for item in state.local_queue_usages]
    sorted_usages = sorted(usage for _, usage in usages)
    return {
        (item.namespace, item.name): LocalQueueShare(
            weight=item.weight,
            consumed={entry.resource: entry.amount for entry in item.consumed.resources} if item.consumed else {},
            usage=None if usage == math.inf else usage,
            rank=bisect_left(sorted_usages, usage) + 1,
            queue_count=len(usages),
        )
        for item, usage in usages
    }
