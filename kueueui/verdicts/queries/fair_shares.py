"""The fair shares of the ClusterQueues and cohorts that are visible in a scope."""

from collections.abc import Collection, Container, Iterator
from typing import NamedTuple

from kueueui.diagnosis.queues.fair_shares import TreeShares, list_fair_sharing_trees
from kueueui.diagnosis.render.fair_share import render_fair_share
from kueueui.records.fair_share import FairShare, QueueFairShare
from kueueui.records.job_diagnosis import JobDiagnosis
from kueueui.records.queue_state import SharedState
from kueueui.scheduler.resource_node import ResourceNode
from kueueui.verdicts.models import Job
from kueueui.verdicts.queries.input_cache import InputCache
from kueueui.verdicts.queries.jobs import load_job_tuples
from kueueui.verdicts.scope import ALL_NAMESPACES
from kueueui.verdicts.store.queue_state import load_pending_queues, load_shared_state
from kueueui.verdicts.store.serialization import decode_diagnosis

_shares_cache = InputCache[TreeShares]()  # by tree name; has every tenant's queues


class ShareOrder(NamedTuple):
    """ClusterQueue names, first rank first. None stands for a queue outside the scope."""

    admission: list[str | None]
    preemption: list[str | None]


class FairShareReader:
    """Reads the trees of `shared_state`, which may lack some of their queues. Empty if fair sharing is off."""

    def __init__(self, shared_state: SharedState, visible_names: Container[str] | None) -> None:
        """`visible_names` are the ClusterQueues that the user may see, or None for all queues and cohorts."""
        self._visible_names = visible_names
        self._shares_by_queue: dict[str, TreeShares] = {}
        self._shares_by_cohort: dict[str, TreeShares] = {}
        self._visible_nodes: set[ResourceNode] = set()
        trees = shared_state.cohort_trees
        names = {name for tree_name in list_fair_sharing_trees(shared_state) for name in trees[tree_name].available}
        if not names <= shared_state.queues.keys():
            shared_state = load_shared_state(names)
        heads = _load_heads(shared_state, names & shared_state.queues.keys()) if names else {}
        for tree_name in list_fair_sharing_trees(shared_state):
            shares = _get_tree_shares(shared_state, tree_name, heads)
            self._shares_by_queue |= dict.fromkeys(shares.tree.queues, shares)
            self._shares_by_cohort |= dict.fromkeys(shares.tree.cohorts, shares)
            for name, node in shares.tree.queues.items():
                if visible_names is not None and name in visible_names:
                    self._visible_nodes.update(node.iter_path_to_root())

    def _is_visible(self, node: ResourceNode) -> bool:
        return self._visible_names is None or node in self._visible_nodes

    def get_queue_share(self, name: str) -> QueueFairShare | None:
        shares = self._shares_by_queue.get(name)
        return render_fair_share(shares, name, self._is_visible) if shares else None

    def get_cohort_share(self, name: str) -> FairShare | None:
        """Return None for a root, which has no siblings to share with."""
        shares = self._shares_by_cohort.get(name)
        return shares.build_fair_share(node) if shares and (node := shares.tree.cohorts[name]).parent else None

    def iter_cohort_shares(self) -> Iterator[tuple[str, FairShare]]:
        for name, shares in self._shares_by_cohort.items():
            if self._is_visible(shares.tree.cohorts[name]) and (fair_share := self.get_cohort_share(name)):
                yield name, fair_share

    def get_order(self, queue: str) -> ShareOrder | None:
        """Return the order within the cohort tree of the ClusterQueue `queue`."""
        if not (shares := self._shares_by_queue.get(queue)):
            return None
        admission, preemption = (
            [name if self._is_visible(shares.tree.queues[name]) else None for name in order]
            for order in (shares.admission_order, shares.preemption_order)
        )
        return ShareOrder(admission, preemption)


def _get_tree_shares(shared_state: SharedState, tree_name: str, heads: dict[str, JobDiagnosis]) -> TreeShares:
    states = {name: state for name, state in shared_state.queues.items() if state.cohort_tree == tree_name}
    tree_state = SharedState(shared_state.cluster, states, {tree_name: shared_state.cohort_trees[tree_name]})
    tree_heads = {name: job for name, job in heads.items() if name in states}

    def compute_shares() -> TreeShares:
        shares = TreeShares(tree_state, tree_name, tree_heads)
        # These lazy attributes change the tree's usage while they are computed, which no other thread may see.
        _ = shares.contests, shares.admission_order
        return shares

    return _shares_cache.get_or_compute(tree_name, (tree_state, tree_heads), compute_shares)


def _load_heads(shared_state: SharedState, queue_names: Collection[str]) -> dict[str, JobDiagnosis]:
    """Load each ClusterQueue's first pending job that is not blocked, of any tenant."""
    jobs = Job.objects.filter(cluster_queue__in=queue_names)
    skipped_ids = {0, *jobs.filter(state="blocked").values_list("id", flat=True)}
    head_ids = []
    for name, pending_queue in load_pending_queues(queue_names).items():
        head_ids.append(next((row_id for row_id in pending_queue if row_id not in skipped_ids), None))
        if not shared_state.queues[name].ordered:
            waiting = jobs.filter(cluster_queue=name, state="waiting", phase="queued")
            head_ids.append(waiting.order_by("-priority", "created_at").values_list("id", flat=True).first())
    diagnoses = map(decode_diagnosis, load_job_tuples(ALL_NAMESPACES, sorted(filter(None, head_ids))))
    return {job.cluster_queue: job for job in diagnoses if job.phase == "queued"}
