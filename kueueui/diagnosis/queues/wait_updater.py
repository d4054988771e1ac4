"""Maintains what follows from the pending jobs' order: their wait reasons, the queues' heads, and forecasts."""

from collections.abc import Callable, Mapping
from functools import cache, partial

from msgspec.structs import replace

from kueueui.diagnosis.queues.deferred_forecasts import DeferredForecasts, should_defer_searches
from kueueui.diagnosis.queues.flavor_scans import find_looping_head
from kueueui.diagnosis.queues.front_schedule import FrontSchedule, forecast_queue_alone, schedule_front
from kueueui.diagnosis.queues.job_table import JobTable
from kueueui.diagnosis.queues.scan import QueueScan, ScanContext
from kueueui.diagnosis.queues.scheduler_snapshot import build_scan_snapshot, build_snapshot
from kueueui.diagnosis.queues.state_updater import StateUpdater, get_admission_block
from kueueui.diagnosis.queues.topology_obstructions import find_topology_obstructions
from kueueui.diagnosis.queues.usage_order import build_ledger, has_several_local_queues
from kueueui.diagnosis.queues.usage_summary import build_job_summary
from kueueui.diagnosis.state.indexer import Indexer
from kueueui.records.job_diagnosis import JobDiagnosis, WaitReasons
from kueueui.records.queue_state import TopologyObstruction
from kueueui.records.queues import PendingOrder
from kueueui.scheduler.preemption import can_preempt
from kueueui.scheduler.releases import Feature
from kueueui.scheduler.resource_node import CohortTree
from kueueui.scheduler.snapshot import Snapshot
from kueueui.scheduler.usage_ledger import UsageLedger

QUEUE_SCAN_PREFIX = "queue scan"  # a scan is tracked as the dependent (prefix, queue name), and the rest with a suffix
_TOPOLOGY_SUFFIX = "topology"
_FORECAST_SUFFIX = "forecast"
_FRONT_SUFFIX = "front"  # a cohort tree's scheduler run is tracked under its first ClusterQueue
# A search for preemption targets reads every holder of the tree, so only the first pending jobs get one.
_MAX_PREEMPTORS_PER_QUEUE = 10
_MAX_PREEMPTORS_PER_TREE = 40


class WaitUpdater:
    def __init__(self, indexer: Indexer, jobs: JobTable, states: StateUpdater, pause: Callable[[], None]) -> None:
        self.deferred = DeferredForecasts()
        self.reordered_queues: set[str] = set()  # since the QueueTracker last cleared it
        self._indexer, self._store, self._jobs, self._states = indexer, indexer.store, jobs, states
        self._pause = pause
        self._scans: dict[str, QueueScan] = {}  # by ClusterQueue

    def remove_queue(self, name: str) -> None:
        self._store.dependencies.remove_dependent((QUEUE_SCAN_PREFIX, name))
        for suffix in (_TOPOLOGY_SUFFIX, _FRONT_SUFFIX, _FORECAST_SUFFIX):
            self._store.dependencies.remove_dependent((QUEUE_SCAN_PREFIX, name, suffix))
        self.deferred.remove_queue(name)
        self._scans.pop(name, None)

    def is_scan_valid(self, name: str) -> bool:
        """Return whether ClusterQueue `name`, of which only the available quota has changed, can keep its scan."""
        available, jobs = self._states.shared_state.get_available(name), self._jobs
        return self._scans[name].is_valid_for(available, jobs.pending_queues[name], jobs.diagnoses)

    def scan_queues(self, queue_names: set[str]) -> None:
        """Scan each of `queue_names` independently. `apply_scan_updates` and `resolve_contention` must follow."""
        for name in queue_names:
            self._pause()
            self._scans[name] = self._store.dependencies.track_reads((QUEUE_SCAN_PREFIX, name), self._scan_queue, name)

    def apply_scan_updates(self, queue_names: set[str]) -> None:
        """Set the wait reasons that do not depend on the scans of other queues."""
        for name in queue_names:
            scan = self._scans[name]
            self._jobs.apply_wait_reasons(scan.updates)
            scan.updates = []

    def is_final(self, job: JobDiagnosis) -> bool:
        """Return whether `job` is final once its own queue is scanned, and needs no newer QueueState to be rendered."""
        name, reasons = job.cluster_queue, job.wait_reasons
        if job.phase != "queued" and not job.workload_request:  # no scan reads it
            return True
        previous, state = self._states.get_previous_state(name), self._states.shared_state.queues.get(name)
        if not (previous and state) or (previous.queue, previous.faults) != (state.queue, state.faults):
            return False
        if job.stall or (not job.causes and reasons == WaitReasons()):  # the StallDetector may yet change it
            return False
        scan = self._scans[name]
        if reasons.behind_head:
            heads = tuple(head and build_job_summary(head) for head in (scan.head, scan.blocked_head))
            if heads != (previous.head, previous.blocked_head):
                return False
        names_other_jobs = reasons.preempting or reasons.waiting_for_pods_ready or reasons.topology_full
        return not names_other_jobs and all(contender.key != job.key for contender in scan.contenders)

    def resolve_contention(self, queue_names: set[str], dirty_trees: set[str]) -> None:
        """Schedule the first jobs of `dirty_trees`, and of the trees of `queue_names`, which have just been scanned."""
        trees, queue_states = self._indexer.trees, self._states.shared_state.queues
        for tree_name in dirty_trees.intersection(trees) | {self._indexer.tree_names[name] for name in queue_names}:
            tree = trees[tree_name]
            self._pause()
            dependent = QUEUE_SCAN_PREFIX, next(iter(tree.queues)), _FRONT_SUFFIX
            schedule, looping_heads = self._store.dependencies.track_reads(dependent, self._schedule_tree, tree)
            has_full_topology = any(schedule.lacks_topology.values())
            for name in tree.queues:
                scan = self._scans[name]
                if not scan.contenders and name not in queue_names:
                    continue
                updates, head = (
                    scan.resolve_looping_front(looping_heads[name])
                    if name in looping_heads
                    else scan.resolve_front(schedule.lacks_topology)
                )
                self._jobs.apply_wait_reasons(updates)
                forecasts = self.deferred.forecasts.get(name, schedule.forecasts)
                state = replace(
                    queue_states[name],
                    head=build_job_summary(head) if head else None,
                    blocked_head=build_job_summary(scan.blocked_head) if scan.blocked_head else None,
                    topology_obstructions=self._find_topology_obstructions(
                        name, has_full_topology or scan.has_full_topology
                    ),
                    reserving_heads=schedule.reserving_heads.get(name, ()),
                    preemptions={job.key: forecasts[job.key] for job in scan.contenders if job.key in forecasts},
                )
                self._states.set_queue_state(name, state)

    def _schedule_tree(self, tree: CohortTree) -> tuple[FrontSchedule, dict[str, JobDiagnosis]]:
        """Also return, by ClusterQueue, the heads whose flavor scan loops. Their queues admit no job."""
        scans = {name: self._scans[name] for name in tree.queues if not self._states.shared_state.queues[name].faults}
        get_snapshot = cache(partial(self.build_snapshot, tree))
        looping_heads = {}
        for name, scan in scans.items():
            if scan.nominated and Feature.PRESERVE_SCAN_PROGRESS in self._store.features:
                jobs = (self._jobs.diagnoses[key] for key in self._jobs.pending_queues[name].keys if key)
                if head := find_looping_head(jobs, scan.nominated[0].key, get_snapshot):
                    looping_heads[name] = head
        for name in looping_heads:
            del scans[name]
        return self._schedule_front(tree, scans), looping_heads

    def _schedule_front(self, tree: CohortTree, scans: Mapping[str, QueueScan]) -> FrontSchedule:
        fronts = {name: scan.contenders for name, scan in scans.items() if scan.contenders}
        preempting = {name: tree.specs[name] for name in fronts if can_preempt(tree.specs[name].preemption)}
        is_deferred = should_defer_searches(preempting.values(), tree.queues, self._jobs.pending_queues)
        for name in tree.queues:
            if is_deferred and name in preempting:
                self.deferred.mark_outdated(name)
            else:
                self.deferred.remove_queue(name)
        # With several flavors, a job that fits in one may still preempt in another that its queue prefers.
        may_preempt = not is_deferred and any(
            len(fronts[name]) > len(scans[name].nominated) or queue.has_several_flavors
            for name, queue in preempting.items()
        )
        is_contended = len(fronts) > 1 and any(scan.nominated for scan in scans.values())
        if not (may_preempt or is_contended):
            return FrontSchedule({}, {})
        has_candidates = bool(preempting) and not is_deferred
        snapshot = self.build_snapshot(tree, with_holders=has_candidates)
        return schedule_front(
            snapshot, fronts, self._jobs.diagnoses, _get_max_preemptors(tree) if has_candidates else 0
        )

    def update_deferred_forecasts(self, dirty_queues: set[str]) -> None:
        get_snapshot = cache(lambda tree_name: self.build_snapshot(self._indexer.trees[tree_name]))
        for name in self.deferred.pop_outdated(dirty_queues):
            self._pause()
            state, scan = self._states.shared_state.queues[name], self._scans[name]
            forecasts = self._store.dependencies.track_reads(
                (QUEUE_SCAN_PREFIX, name, _FORECAST_SUFFIX),
                lambda tree_name, jobs: forecast_queue_alone(get_snapshot(tree_name), jobs, self._jobs.diagnoses),
                state.cohort_tree,
                scan.contenders,
            )
            self.deferred.forecasts[name] = forecasts
            self._states.set_queue_state(name, replace(state, preemptions=forecasts))

    def discard_deferred_forecasts(self) -> None:
        """For an engine whose batches can be minutes apart: forecast only the queues that change from now on."""
        self.deferred.updates_only_changed_queues = True
        for name, forecasts in self.deferred.forecasts.items():
            if forecasts:
                self.deferred.forecasts[name] = {}
                self.deferred.mark_outdated(name)
                self._states.set_queue_state(name, replace(self._states.shared_state.queues[name], preemptions={}))

    def build_snapshot(self, tree: CohortTree, with_holders: bool = True) -> Snapshot:
        """Return a private copy of the scheduler's state for `tree`. Without holders, no job preempts."""
        queues = self._jobs.pending_queues
        holders = {name: queues[name].holder_index.workloads for name in tree.queues}
        ledger = build_ledger(self._states.shared_state, tree.queues)
        snapshot = build_snapshot(self._store, tree, holders if with_holders else None, ledger)
        snapshot.inactive_queues = self._states.shared_state.filter_inactive_queues(tree.queues)
        return snapshot

    def _find_topology_obstructions(self, name: str, has_full_topology: bool) -> tuple[TopologyObstruction, ...]:
        store, jobs, dependent = self._store, self._jobs, (QUEUE_SCAN_PREFIX, name, _TOPOLOGY_SUFFIX)
        if not has_full_topology:
            store.dependencies.remove_dependent(dependent)
            return ()
        diagnoses = (jobs.diagnoses[key] for key in jobs.pending_queues[name].keys if key)
        available = self._states.shared_state.get_available(name)
        return store.dependencies.track_reads(dependent, find_topology_obstructions, store, diagnoses, available)

    def update_order(self, name: str) -> UsageLedger | None:
        """Update the order of the pending jobs of ClusterQueue `name`. Return the ledger that it follows, if any."""
        store, shared_state = self._store, self._states.shared_state
        pending_queue, state = self._jobs.pending_queues[name], shared_state.queues[name]
        queue, has_unread_workloads = state.queue, self._indexer.has_unread_workloads
        is_usage_based = queue.usage_based_order and (
            store.config.admission_fair_sharing or not store.get_derived("config")
        )
        reported_order = store.get_object(PendingOrder, name) if is_usage_based or has_unread_workloads else None
        preemptor_keys = () if queue.strict_fifo else tuple(self._jobs.find_key(uid) or "" for uid in state.victims)
        ledger = build_ledger(shared_state, [name])
        if pending_queue.update_order(self._jobs.diagnoses, reported_order, preemptor_keys, ledger):
            self.reordered_queues.add(name)
        may_lack_jobs = has_unread_workloads and not store.coverage.has_competing_workloads
        is_incomplete = may_lack_jobs and self._indexer.reported_usage[name].pending != len(pending_queue)
        lacks_usage = is_usage_based and not ledger and has_several_local_queues(store, name)
        is_order_known = bool(reported_order) or not (lacks_usage or is_incomplete)
        self._states.set_queue_state(name, replace(state, ordered=is_order_known))
        return ledger

    def _scan_queue(self, name: str) -> QueueScan:
        ledger = self.update_order(name)
        store, shared_state = self._store, self._states.shared_state
        state = shared_state.queues[name]
        queue = state.queue
        admission_blocked, admission_stuck = get_admission_block(shared_state.cluster)
        tree, available = self._indexer.trees[state.cohort_tree], shared_state.get_available(name)
        context = ScanContext(
            queue_name=name,
            strict_fifo=queue.strict_fifo,
            available=available,
            build_snapshot=partial(build_scan_snapshot, store, tree, name, available),
            max_preemptors=_get_max_preemptors(tree) if can_preempt(queue.preemption) else 0,
            preemptor_uids=state.victims,
            admission_blocked=admission_blocked,
            admission_stuck=admission_stuck,
            ledger=ledger,
        )
        return QueueScan(context, self._jobs.pending_queues[name], self._jobs.diagnoses)


def _get_max_preemptors(tree: CohortTree) -> int:
    """Return the limit for each ClusterQueue of `tree`."""
    return max(1, min(_MAX_PREEMPTORS_PER_QUEUE, _MAX_PREEMPTORS_PER_TREE // len(tree.queues)))
