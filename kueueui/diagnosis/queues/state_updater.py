"""Maintains the SharedState's configuration, usage and available quota. None of it depends on pending jobs' order."""

from collections import defaultdict

from msgspec.structs import replace

from kueueui.diagnosis.queues.job_table import JobTable
from kueueui.diagnosis.queues.usage_order import compute_local_queue_usages
from kueueui.diagnosis.queues.usage_summary import build_job_summary, get_total_usage, merge_holders
from kueueui.diagnosis.rules.queue_resolution import check_cluster_queue
from kueueui.diagnosis.state.indexer import Indexer
from kueueui.records.base import FlavorResource, MilliQuantity
from kueueui.records.queue_state import (
    ClusterState,
    CohortState,
    JobSummary,
    QueueState,
    QuotaState,
    SharedState,
)
from kueueui.records.verdict import MAX_OBJECTS
from kueueui.scheduler.queue_order import get_queue_order
from kueueui.scheduler.resource_node import CohortTree
from kueueui.scheduler.snapshot import build_scheduler_config

QUEUE_STATE_PREFIX = "queue state"  # a QueueState is tracked as the dependent (prefix, queue name)

type _VictimsByPreemptor = dict[str, tuple[JobSummary, ...]]  # by the preempting Workload's UID


class StateUpdater:
    def __init__(self, indexer: Indexer, jobs: JobTable) -> None:
        self.shared_state = SharedState()
        self._indexer, self._store, self._jobs = indexer, indexer.store, jobs
        self._previous_queue_states: dict[str, QueueState | None] = {}  # as they were before the current pass
        self._previous_cohort_states: dict[str, CohortState | None] = {}  # likewise
        # By ClusterQueue: the tree to which its usage was last added, and that usage.
        self._applied_usage: dict[str, tuple[CohortTree, dict[FlavorResource, MilliQuantity]]] = {}
        self._victims: dict[str, _VictimsByPreemptor] = {}  # by the preemptor's ClusterQueue

    def pop_changes(self) -> tuple[dict[str, QueueState | None], set[str]]:
        """Return the previous value of each QueueState that changed, and the names of the changed cohort trees."""
        states, self._previous_queue_states = self._previous_queue_states, {}
        cohort_states, self._previous_cohort_states = self._previous_cohort_states, {}
        queues, trees = self.shared_state.queues, self.shared_state.cohort_trees
        for name in filter(trees.__contains__, cohort_states):
            trees[name] = self._complete_cohort_state(trees[name])
        tree_names = {name for name, state in cohort_states.items() if trees.get(name) != state}
        return {name: state for name, state in states.items() if queues.get(name) != state}, tree_names

    def get_previous_state(self, name: str) -> QueueState | None:
        """Return the state of ClusterQueue `name` as it was before the current pass."""
        return self._previous_queue_states.get(name, self.shared_state.queues.get(name))

    def update_cluster_state(self) -> bool:
        """Recompute the ClusterState. Return whether the result of `get_admission_block` changed."""
        previous = self.shared_state.cluster
        self.shared_state = replace(self.shared_state, cluster=self._build_cluster_state())
        return get_admission_block(self.shared_state.cluster) != get_admission_block(previous)

    def update_queue_state(self, name: str) -> bool:
        """Recompute the state and usage of ClusterQueue `name`. Return whether its CohortState must be recomputed."""
        return self._store.dependencies.track_reads((QUEUE_STATE_PREFIX, name), self._compute_queue_state, name)

    def remove_queue(self, name: str) -> None:
        self._store.dependencies.remove_dependent((QUEUE_STATE_PREFIX, name))
        self._applied_usage.pop(name, None)
        self.set_queue_state(name, None)

    def set_queue_state(self, name: str, state: QueueState | None) -> None:
        self._previous_queue_states.setdefault(name, self.shared_state.queues.pop(name, None))
        if state:
            self.shared_state.queues[name] = state

    def update_victims(self) -> set[str]:
        """Recompute the victims of pending preemptors, and return the ClusterQueues for which they changed."""
        victims: dict[str, _VictimsByPreemptor] = defaultdict(dict)
        preempted = (holder for holder in self._jobs.notable_holders.values() if holder.preemptor_uid)
        for victim in sorted(preempted, key=get_queue_order):
            uid = victim.preemptor_uid
            preemptor = self._jobs.diagnoses.get(self._jobs.find_key(uid) or "")
            if preemptor and preemptor.phase == "queued":
                by_preemptor = victims[preemptor.cluster_queue]
                by_preemptor[uid] = (*by_preemptor.get(uid, ()), build_job_summary(victim))
        previous, self._victims = self._victims, dict(victims)
        return {name for name in previous.keys() | victims.keys() if previous.get(name) != self._victims.get(name)}

    def _build_cluster_state(self) -> ClusterState:
        config = self._store.config
        scheduler_config = build_scheduler_config(config, self._store.features)
        unready: list[JobSummary] = []
        if config.pods_ready and config.pods_ready.block_admission:
            holders = sorted(self._jobs.notable_holders.values(), key=get_queue_order)
            unready = [build_job_summary(holder) for holder in holders if not holder.pods_ready]
            unready.sort(key=lambda summary: not summary.blocking_code)
        return ClusterState(
            unready=tuple(unready[:MAX_OBJECTS]),
            fair_sharing=config.fair_sharing,
            kueue_down_since=self._store.kueue_down_since,
            has_unapplied_config=bool(self._store.unapplied_config_edited_at),
            fair_sharing_strategies=scheduler_config.fair_sharing_strategies,
            features=tuple(sorted(feature.value for feature in scheduler_config.features)),
            admission_fair_sharing=config.admission_fair_sharing,
            pods_ready=config.pods_ready,
        )

    def _compute_queue_state(self, name: str) -> bool:
        tree_name = self._indexer.tree_names[name]
        tree = self._indexer.trees[tree_name]
        pending_queue = self._jobs.pending_queues[name]
        previous = self.shared_state.queues.get(name)
        holders = pending_queue.holder_index.get_summaries()
        usage = {summary.flavor_resource: get_total_usage(summary) for summary in holders}
        if self._indexer.has_unread_workloads:
            usage |= {
                flavor_resource: max(quantity, usage.get(flavor_resource, 0))
                for flavor_resource, quantity in self._indexer.reported_usage[name].reserved
            }
        previous_tree, previous_usage = self._applied_usage.get(name, (None, {}))
        if previous_tree is tree:
            tree.remove_usage(name, previous_usage.items())
        tree.add_usage(name, usage.items())
        self._applied_usage[name] = tree, usage

        potential_available = self._store.get_potential_available(name)
        quotas = tuple(
            QuotaState(
                flavor_resource=flavor_resource,
                nominal=quota.nominal,
                maximum=potential_available[flavor_resource],
                used=usage.get(flavor_resource, 0),
                borrowing_limit=quota.borrowing_limit,
                lending_limit=quota.lending_limit,
            )
            for flavor_resource, quota in tree.queues[name].quotas.items()
        )
        state = QueueState(
            queue=tree.specs[name],
            cohort_tree=tree_name,
            quotas=quotas,
            faults=check_cluster_queue(self._store, name),
            holders=holders,
            victims=self._victims.get(name, {}),
            local_queue_usages=compute_local_queue_usages(
                self._store, tree.specs[name], pending_queue.holders.values()
            ),
        )
        self.set_queue_state(name, state)
        return previous_tree is not tree or previous_usage != usage or not previous or holders != previous.holders

    def update_available_quota(self, tree_name: str) -> set[str]:
        """Recompute the available quota of `tree_name`, or delete its state. Return the queues for which it changed.

        `pop_changes` computes the rest of the CohortState, which no scan reads.
        """
        previous = self.shared_state.cohort_trees.pop(tree_name, None)
        self._previous_cohort_states.setdefault(tree_name, previous)
        if (tree := self._indexer.trees.get(tree_name)) is None:
            return set()
        available = tree.get_available_by_queue()
        self.shared_state.cohort_trees[tree_name] = CohortState(name=tree_name, available=available)
        return {
            name for name, quantities in available.items() if not previous or previous.available.get(name) != quantities
        }

    def _complete_cohort_state(self, state: CohortState) -> CohortState:
        tree = self._indexer.trees[state.name]
        sharing_queues = tree.queues if len(tree.queues) > 1 else {}
        summaries = [
            (node, summary)
            for name, node in sharing_queues.items()
            for summary in self.shared_state.queues[name].holders
        ]
        return replace(
            state,
            cohorts=self._indexer.cohorts[state.name],
            deficits={name: deficits for name in tree.queues if (deficits := tree.list_deficits(name))},
            holders=merge_holders(summary for _, summary in summaries),
            borrowers=merge_holders(
                summary for node, summary in summaries if tree.get_unused_quota(node, summary.flavor_resource) < 0
            ),
        )


def get_admission_block(cluster_state: ClusterState) -> tuple[bool, bool]:
    """Return whether blockAdmission blocks every queue, and whether one of the unready jobs has a blocking cause."""
    return bool(cluster_state.unready), any(summary.blocking_code for summary in cluster_state.unready)
