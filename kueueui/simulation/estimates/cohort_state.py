"""The input of the forecasts: the jobs, quota and run-time history of each cohort tree."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cached_property
from itertools import chain
from operator import attrgetter

from msgspec.structs import replace

from kueueui.diagnosis.queues.scheduler_snapshot import restore_scheduler_config
from kueueui.diagnosis.queues.usage_order import build_ledger
from kueueui.records.base import FlavorResource, MilliQuantity, Timestamp
from kueueui.records.queue_state import SharedState
from kueueui.records.queues import FlavorQuotas, Quota, ResourceGroup
from kueueui.scheduler.resource_node import CohortTree
from kueueui.scheduler.usage_ledger import LocalQueueKey, UsageLedger, compute_weighted_usage
from kueueui.simulation.estimates.admission_block import AdmissionBlock
from kueueui.simulation.estimates.arrivals import ArrivalModel
from kueueui.simulation.estimates.node_model import EmptyFlavors, NodeModel, list_overlapping_flavors
from kueueui.simulation.estimates.run_times import RunHistory, RunTimeDistribution, select_latest_runs
from kueueui.simulation.estimates.simulated_jobs import SimulatedJob
from kueueui.simulation.estimates.simulator import InitialState


class ClusterModel:
    """The cluster at time `now`. `load_jobs` returns the jobs of the given ClusterQueues, once per cohort tree.

    `load_flavors` is called at most once, and only if a pending job must be placed on nodes.
    """

    def __init__(
        self,
        shared_state: SharedState,
        now: Timestamp,
        load_jobs: Callable[[Sequence[str]], Iterable[SimulatedJob]],
        is_partial: bool,
        load_flavors: Callable[[], EmptyFlavors] = dict,
    ) -> None:
        self.shared_state = shared_state
        self.now = now
        self.is_partial = is_partial  # some namespaces were not read, so holders and pending jobs may be missing
        self.queues_by_tree: dict[str, list[str]] = defaultdict(list)
        for name, queue_state in sorted(shared_state.queues.items()):
            self.queues_by_tree[queue_state.cohort_tree].append(name)
        self._load_jobs, self._load_flavors = load_jobs, load_flavors
        self._jobs_by_tree: dict[str, list[SimulatedJob]] = {}
        self._base_models: dict[str, CohortModel] = {}  # by tree name

    def list_jobs(self, tree_name: str) -> list[SimulatedJob]:
        # A cached closure would create a reference cycle, and retain `shared_state` until a full garbage collection.
        if tree_name not in self._jobs_by_tree:
            self._jobs_by_tree[tree_name] = list(self._load_jobs(self.queues_by_tree[tree_name]))
        return self._jobs_by_tree[tree_name]

    def build_cohort_model(self, tree_name: str) -> CohortModel:
        return CohortModel(self, tree_name, self.list_jobs(tree_name))

    def build_model_with_job(self, job: SimulatedJob) -> CohortModel:
        """Return the model of the tree of the pending `job`, in which that replaces any job with the same key."""
        tree_name = self.shared_state.queues[job.cluster_queue].cohort_tree
        if tree_name not in self._base_models:
            self._base_models[tree_name] = self.build_cohort_model(tree_name)
        if (base := self._base_models[tree_name]).nodes or not _has_placement(job):
            return base.copy_with_job(job)
        return CohortModel(self, tree_name, [*(item for item in self.list_jobs(tree_name) if item.key != job.key), job])

    @cached_property
    def empty_flavors(self) -> EmptyFlavors:
        return self._load_flavors()

    @cached_property
    def admission_block(self) -> AdmissionBlock | None:
        cluster = self.shared_state.cluster
        if not (cluster.pods_ready and cluster.pods_ready.block_admission):
            return None
        return AdmissionBlock(chain.from_iterable(map(self.list_jobs, self.queues_by_tree)), len(cluster.unready))

    def list_trees_using(self, flavors: Collection[str]) -> list[str]:
        states = self.shared_state.queues.values()
        return sorted(
            {state.cohort_tree for state in states for quota in state.quotas if quota.flavor_resource[0] in flavors}
        )


class CohortModel:
    """One cohort tree, with `jobs` indexed by phase and ClusterQueue name."""

    def __init__(self, cluster: ClusterModel, tree_name: str, jobs: Iterable[SimulatedJob]) -> None:
        self.shared_state = shared_state = cluster.shared_state
        self.now = cluster.now
        self.is_partial = cluster.is_partial
        self.admission_block = cluster.admission_block
        self.config = restore_scheduler_config(shared_state.cluster)
        specs = [shared_state.queues[name].queue for name in cluster.queues_by_tree[tree_name]]
        if tree_name.startswith("ClusterQueue/"):  # a standalone queue can still name a cohort that is in a cycle
            specs = [replace(spec, cohort="") for spec in specs]
        cohort_state = shared_state.cohort_trees.get(tree_name)
        self.tree = CohortTree(specs, cohort_state.cohorts if cohort_state else ())
        self.inactive_queues = shared_state.filter_inactive_queues(self.tree.queues)
        self.long_running_tree = self.tree.copy()  # has only the usage of `long_running_holders`
        self.long_running_holders: list[SimulatedJob] = []

        self.holders: dict[str, list[SimulatedJob]] = defaultdict(list)
        self._finished: dict[str, list[SimulatedJob]] = defaultdict(list)
        pending: dict[str, list[SimulatedJob]] = defaultdict(list)
        by_phase = {"pending": pending, "reserved": self.holders, "finished": self._finished}
        for job in jobs:
            by_phase[job.phase][job.cluster_queue].append(job)
            if job.scale_up:
                pending[job.cluster_queue].append(job.scale_up)
        self.ledger = build_ledger(shared_state, self.tree.queues)
        self._foreign_distributions: dict[str, RunTimeDistribution | None] = {}  # by key, for other trees' holders
        has_placements = any(map(_has_placement, chain.from_iterable(pending.values())))
        self.nodes = self._build_node_model(cluster, tree_name) if has_placements else None
        self.pending_queues = {
            queue: _sort_pending_jobs(pending[queue], queue, self.ledger)
            for queue in self.tree.queues
            if queue in pending and queue not in self.inactive_queues
        }
        for queue in self.tree.queues:
            self.holders[queue].sort(key=attrgetter("key"))
            self._finished[queue] = select_latest_runs(self._finished[queue])
            if self.nodes:
                for queue_jobs in self.holders[queue], self._finished[queue]:
                    queue_jobs[:] = map(self.nodes.attach_placement, queue_jobs)
            usage: dict[FlavorResource, MilliQuantity] = defaultdict(int)
            for holder in self.holders[queue]:
                for key, amount in holder.usage:
                    usage[key] += amount
                if holder.never_ends:
                    self.long_running_holders.append(holder)
                    self.long_running_tree.add_usage(queue, holder.usage)
            self.tree.add_usage(queue, usage.items())

        self.history = RunHistory(run for runs in self._finished.values() for run in runs)
        self.admission_delay = self.history.compute_admission_delay()
        self.check_durations = self.history.collect_check_durations()
        self._arrivals: dict[str, ArrivalModel] = {}

    def copy_with_job(self, job: SimulatedJob) -> CohortModel:
        """Return a model that differs only in having the pending `job` instead of any other with its key."""
        model, queue = copy.copy(self), job.cluster_queue
        self.get_arrivals(queue)  # shared with the copy, since the past submissions are the same
        model.pending_queues = {
            name: [other for other in jobs if other.key != job.key] for name, jobs in self.pending_queues.items()
        }
        if queue not in self.inactive_queues:
            jobs = [*model.pending_queues.get(queue, ()), job]
            model.pending_queues[queue] = _sort_pending_jobs(jobs, queue, self.ledger)
        model.pending_queues = {name: jobs for name in self.tree.queues if (jobs := model.pending_queues.get(name, []))}
        return model

    def _build_node_model(self, cluster: ClusterModel, tree_name: str) -> NodeModel | None:
        names = {flavor for queue in self.tree.queues.values() for flavor, _ in queue.quotas}
        flavors = {name: flavor for name, flavor in cluster.empty_flavors.items() if name in names}
        if not flavors:
            return None
        holders = [holder for queue_holders in self.holders.values() for holder in queue_holders]
        for other_tree in cluster.list_trees_using(list_overlapping_flavors(cluster.empty_flavors, names)):
            jobs = cluster.list_jobs(other_tree) if other_tree != tree_name else []
            history = RunHistory(select_latest_runs(job for job in jobs if job.phase == "finished"))
            for job in jobs:
                if job.phase == "reserved" and job.topology_usage:
                    holders.append(job)
                    self._foreign_distributions[job.key] = (
                        history.get_distribution(job) or history.get_tree_distribution()
                    )
        return NodeModel(flavors, self.config.features, holders)

    def has_known_end(self, job: SimulatedJob) -> bool:
        """Return whether `job` never ends, is ending now, or can be predicted from its own queue's history."""
        return job.long_running or job.evicting or self.history.get_distribution(job) is not None

    def get_distribution(self, job: SimulatedJob) -> RunTimeDistribution | None:
        distribution = self._foreign_distributions.get(job.key) or self.history.get_distribution(job)
        return distribution or self.history.get_tree_distribution()

    @cached_property
    def has_unpredictable_holder(self) -> bool:
        """Whether any holder has no run-time distribution, not even the fallback for the whole tree."""
        all_holders = (holder for holders in self.holders.values() for holder in holders)
        return not (self.history.get_tree_distribution() or all(map(self.has_known_end, all_holders)))

    @cached_property
    def last_event_at(self) -> Timestamp:
        """The latest time at which a job of this tree was queued, reserved quota or ended."""
        job_lists = (*self.pending_queues.values(), *self.holders.values(), *self._finished.values())
        return max(job.ended_at or job.reserved_at or job.queued_at or 0 for jobs in job_lists for job in jobs)

    def has_other_holders(self, queue: str) -> bool:
        """Return whether any ClusterQueue of this tree other than `queue` has jobs that hold quota."""
        return any(holders for name, holders in self.holders.items() if name != queue)

    def get_arrivals(self, queue: str) -> ArrivalModel:
        if queue not in self._arrivals:
            # Start the window at the oldest known run. Earlier finished jobs are missing, which would bias the rate.
            runs = self._finished[queue] or self.history.runs
            since = min((run.queued_at for run in runs if run.queued_at), default=self.now)
            jobs = (*self._finished[queue], *self.holders[queue], *self.pending_queues.get(queue, ()))
            is_active = queue not in self.inactive_queues
            self._arrivals[queue] = ArrivalModel(jobs if is_active else (), since, self.now)
        return self._arrivals[queue]

    def get_quota_share(self, queue: str) -> dict[FlavorResource, MilliQuantity]:
        """Return the quota that `queue` can use if the usage of the other queues stays constant."""
        tree, node = self.tree, self.tree.queues[queue]
        deficits = dict(tree.list_deficits(queue))
        return {
            key: max(node.quotas[key].nominal, tree.get_usage(node, key) + available - deficits.get(key, 0))
            for key, available in tree.get_available(queue).items()
        }

    def build_tree_state(self, target_keys: Iterable[str]) -> InitialState:
        """Return the initial state for simulating all queues together."""
        holders = [holder for queue in self.tree.queues for holder in self.holders[queue]]
        return self._build_state(self.tree, holders, target_keys)

    def build_single_queue_state(self, queue: str, target_keys: Iterable[str]) -> InitialState:
        """Return the initial state for simulating `queue` alone, with its quota share as nominal quota.

        Quota that `queue` has lent is represented by one synthetic holder, which releases it like any other job.
        """
        share, node, available = self.get_quota_share(queue), self.tree.queues[queue], self.tree.get_available(queue)
        flavors = tuple(
            FlavorQuotas(flavor, (Quota(resource, amount),)) for (flavor, resource), amount in share.items()
        )
        tree = CohortTree([replace(self.tree.specs[queue], cohort="", groups=(ResourceGroup(flavors=flavors),))])
        holders = self.holders[queue]
        available |= {key: -deficit for key, deficit in self.tree.list_deficits(queue)}
        lent = tuple((key, amount - self.tree.get_usage(node, key) - available[key]) for key, amount in share.items())
        if any(amount for _, amount in lent):
            template = (holders or self.pending_queues[queue])[0]
            loan = replace(template, key="loan", usage=lent, topology_usage=(), long_running=False, requeues=False)
            holders = [*holders, replace(loan, local_queue="", readiness_deadline=None, times_out=False)]
        for holder in holders:
            tree.add_usage(queue, holder.usage)
        return self._build_state(tree, holders, target_keys)

    def _build_state(
        self, tree: CohortTree, holders: Sequence[SimulatedJob], target_keys: Iterable[str]
    ) -> InitialState:
        node_holders = self.nodes.holders if self.nodes else ()
        return InitialState(
            now=self.now,
            config=self.config,
            pods_ready=self.shared_state.cluster.pods_ready,
            tree=tree,
            inactive_queues=self.inactive_queues,
            holders=holders,
            pending_queues={queue: self.pending_queues[queue] for queue in tree.queues if queue in self.pending_queues},
            arrivals={queue: self.get_arrivals(queue) for queue in tree.queues},
            target_keys=frozenset(target_keys),
            get_distribution=self.get_distribution,
            admission_delay=self.admission_delay,
            check_durations=self.check_durations,
            ledger=self.ledger,
            nodes=self.nodes,
            foreign_holders=[holder for holder in node_holders if holder.cluster_queue not in tree.queues],
        )


def _has_placement(job: SimulatedJob) -> bool:
    return bool(job.workload_request and job.workload_request.has_placement)


def _sort_pending_jobs(jobs: list[SimulatedJob], queue: str, ledger: UsageLedger | None) -> list[SimulatedJob]:
    """Sort in queue order. With usage-based admission, LocalQueues take turns in proportion to their weights."""
    jobs = sorted(jobs, key=attrgetter("order"))
    if ledger is None or queue not in ledger.cluster_queues:
        return jobs
    totals: dict[LocalQueueKey, float] = defaultdict(float)
    ranks = {}
    for job in jobs:
        key, groups = job.local_queue_key, job.workload_request.groups if job.workload_request else ()
        weight = ledger.get_weight(key)
        ranks[job.key] = totals[key] / weight if weight > 0 else math.inf, ledger.get_usage(key)
        totals[key] += compute_weighted_usage(
            ledger.policy, tuple((("", name), amount) for group in groups for name, amount in group.requests)
        )
    return sorted(jobs, key=lambda job: ranks[job.key])
