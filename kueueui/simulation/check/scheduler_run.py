"""Runs the Scheduler on copies of a Sandbox's cohort trees, and writes the steady state back to the Sandbox."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import count
from operator import attrgetter

from msgspec.structs import replace

from kueueui.diagnosis.queues.flavor_scans import ScanCycle
from kueueui.diagnosis.queues.scale_ups import get_job_key
from kueueui.records.job_diagnosis import JobDiagnosis, TopologyUsage, WaitReasons
from kueueui.scheduler.cycle import Entry, Scheduler, Status
from kueueui.scheduler.flavor_assigner import Assignment
from kueueui.scheduler.pending_heap import PendingHeap
from kueueui.scheduler.release_comparison import depends_on_release
from kueueui.scheduler.releases import Feature
from kueueui.scheduler.search_budget import MAX_SEARCH_COST, SearchBudget
from kueueui.scheduler.snapshot import WorkloadInfo, build_pending_workload_info, build_workload_info
from kueueui.simulation.check.event_order import USUAL_ORDER, EventOrder
from kueueui.simulation.check.filtering_heap import FilteringHeap
from kueueui.simulation.check.queue_contents import Retry, partition_jobs
from kueueui.simulation.check.retried_heads import find_retried_heads
from kueueui.simulation.check.sandbox import Sandbox

_FAILURES_PER_TREE = 50_000  # a few seconds
_VISITS_PER_ATTEMPT = 10  # of jobs or candidates, which take about as long


class SchedulerRun:
    """Records Kueue's decisions by job key. The Sandbox is unchanged until `commit`."""

    def __init__(
        self,
        sandbox: Sandbox,
        unsubmitted_keys: Collection[str] = (),
        order: EventOrder = USUAL_ORDER,
        retried_heads: Mapping[str, ScanCycle] | None = None,
    ) -> None:
        """The jobs with `unsubmitted_keys` stay out of their queues until they are passed to `submit_job`.

        `retried_heads` defaults to those of the present state, so create the run before changing `sandbox`.
        """
        self.retried_heads = find_retried_heads(sandbox.engine) if retried_heads is None else retried_heads
        self.admitted: dict[str, Assignment] = {}  # the jobs that gained quota in this run and still hold it
        self.victim_keys: dict[str, dict[str, None]] = defaultdict(dict)  # by preemptor, in eviction order
        self.preemptor_keys: dict[str, str] = {}  # by victim: its latest preemptor
        self.looping_keys: set[str] = set()
        self.first_assignments: dict[str, Assignment] = {}  # also of the jobs that were preempted afterwards
        self.release_dependent_keys: set[str] = set()  # another release that may be running would decide otherwise
        self._sandbox, self._engine = sandbox, sandbox.engine
        self._order = order
        self._drained_holders: Sequence[JobDiagnosis] = ()
        self._attempt_count = self._job_count = 0
        self._unsubmitted_keys = set(unsubmitted_keys)
        self._updated_keys: set[str] = set()
        self._lacks_topology: dict[str, bool] = {}  # for each submitted or attempted job: at its latest attempt
        self._schedulers: dict[str, Scheduler] = {}  # by cohort tree name
        self._exempt_keys = frozenset(unsubmitted_keys)  # these may always search, so that their own answer is exact
        self._budgets: dict[Scheduler, SearchBudget] = {}
        # Cohort trees can share nodes. Each item is usage that one Scheduler has added (1) or removed (-1).
        self._topology_changes: list[tuple[Scheduler, TopologyUsage, int]] = []
        self._applied_change_counts: dict[Scheduler, int] = defaultdict(int)

    @property
    def is_complete(self) -> bool:
        """False if some existing jobs got no attempt or no search for targets, because a cohort tree is too large."""
        return not any(budget.is_exceeded for budget in self._budgets.values())

    def estimate_cost(self) -> int:
        """Return the work so far, as a number of attempts."""
        search_cost = sum(MAX_SEARCH_COST - budget.remaining_cost for budget in self._budgets.values())
        return self._attempt_count + (self._job_count + search_cost) // _VISITS_PER_ATTEMPT

    def requeue_trees(
        self, queue_names: Iterable[str], resumed_names: Collection[str], drained_holders: Sequence[JobDiagnosis]
    ) -> None:
        """Attempt every pending job in the cohort trees of `queue_names`, as Kueue does after a queue is updated.

        `drained_holders` are the jobs that the update has evicted, with the usage that they had.
        """
        self._drained_holders = sorted(drained_holders, key=attrgetter("key"))
        retry = Retry.BATCHED if Feature.BATCHED_REQUEUE in self._engine.store.features else Retry.AT_ONCE
        for queue_name in sorted(queue_names):
            self.get_idle_scheduler(queue_name, retry, resumed_names)

    def attempt_jobs(self, jobs: Collection[JobDiagnosis]) -> None:
        """Schedule the cohort trees of the created or updated `jobs`, unless `requeue_trees` has already done that."""
        self._updated_keys = {job.key for job in jobs}
        for queue_name in sorted({job.cluster_queue for job in jobs}):
            self.get_idle_scheduler(queue_name)

    def submit_job(self, diagnosis: JobDiagnosis) -> None:
        """Add a job to its queue, and schedule until its cohort tree is idle."""
        if diagnosis.key not in self._unsubmitted_keys or diagnosis.phase != "queued" or diagnosis.inadmissible:
            return
        scheduler = self.get_idle_scheduler(diagnosis.cluster_queue)
        self._unsubmitted_keys.remove(diagnosis.key)
        if scheduler and (queue := scheduler.queues.get(diagnosis.cluster_queue)):
            self._lacks_topology[diagnosis.key] = False
            workload = build_pending_workload_info(diagnosis)
            if depends_on_release(scheduler.snapshot, workload, self._engine.store.release_rules.possible_features):
                self.release_dependent_keys.add(diagnosis.key)
            queue.push_workload(workload)
            self._run_until_idle(scheduler)

    def commit(self) -> None:
        diagnoses = self._engine.diagnoses
        victims = [diagnoses[key] for key in self.preemptor_keys if diagnoses[key].phase == "reserved"]
        with self._engine.defer_wait_reasons():
            self._sandbox.evict_jobs(victims)
            self._sandbox.admit_jobs([(diagnoses[key], assignment) for key, assignment in self.admitted.items()])

    def attach_wait_reasons(self, diagnosis: JobDiagnosis) -> JobDiagnosis:
        """Give a job that this run left pending a wait reason, if the engine has found none."""
        lacks_topology = self._lacks_topology.get(diagnosis.key)
        if (
            lacks_topology is None
            or diagnosis.phase != "queued"
            or diagnosis.causes
            or diagnosis.wait_reasons != WaitReasons()
        ):
            return diagnosis
        return replace(
            diagnosis, wait_reasons=WaitReasons(insufficient_quota=not lacks_topology, topology_full=lacks_topology)
        )

    def get_idle_scheduler(
        self, queue_name: str, retry: Retry = Retry.NEVER, resumed_names: Collection[str] = ()
    ) -> Scheduler | None:
        """Return the idle Scheduler of the queue's cohort tree, or None if Kueue would admit nothing there."""
        shared_state = self._engine.shared_state
        if (
            queue_name not in shared_state.queues
            or shared_state.cluster.kueue_down_since
            or shared_state.cluster.unready
        ):
            return None
        tree_name = shared_state.queues[queue_name].cohort_tree
        if tree_name not in self._schedulers:
            scheduler, drained = self._build_scheduler(queue_name, retry, resumed_names)
            self._schedulers[tree_name] = scheduler
            self._budgets[scheduler] = SearchBudget(_FAILURES_PER_TREE, self._exempt_keys)
            self._run_events(scheduler, drained, retry)
        return self._schedulers[tree_name]

    def _run_events(self, scheduler: Scheduler, drained: Sequence[WorkloadInfo], retry: Retry) -> None:
        """Run cycles between the events that follow a change, which are in the order `self._order`."""
        order, snapshot = self._order, scheduler.snapshot
        holders = [job for job in self._drained_holders if job.cluster_queue in snapshot.workloads]
        slow_holders = list(map(build_workload_info, holders[1::2])) if order.drains_gradually else []
        for holder in slow_holders:
            snapshot.add_usage(holder.cluster_queue, holder.usage)
        if drained and order.drained_rejoin != "after-stops":
            if order.drained_rejoin == "after-attempts":
                self._attempt_heaps(scheduler)
            _push_workloads(scheduler, drained)
        if retry is Retry.BATCHED:
            if order.stops_before_retry:
                self._run_until_idle(scheduler)
            else:
                self._attempt_heaps(scheduler, order.retry_cycle)
            scheduler.requeue_inadmissible()
        self._run_until_idle(scheduler)
        if drained and order.drained_rejoin == "after-stops":
            _push_workloads(scheduler, drained)
            self._run_until_idle(scheduler)
        if slow_holders:
            for holder in slow_holders:
                snapshot.remove_usage(holder.cluster_queue, holder.usage)
            self._attempt_heaps(scheduler)
            scheduler.requeue_inadmissible()
            self._run_until_idle(scheduler)

    def _build_scheduler(
        self, queue_name: str, retry: Retry, resumed_names: Collection[str]
    ) -> tuple[Scheduler, list[WorkloadInfo]]:
        """Also return the drained Workloads, which are in none of the scheduler's queues."""
        engine = self._engine
        snapshot = engine.build_snapshot(queue_name)
        scheduler = Scheduler(snapshot, {}, engine.now, partial(_prepare_requeue, self._sandbox))
        scheduler.stop_order, scheduler.retries_before_stops = self._order.stop_order, self._order.retries_before_stops
        drained: list[WorkloadInfo] = []
        active_keys = {*self._updated_keys, *self.retried_heads}
        for name, spec in snapshot.tree.specs.items():
            if name in snapshot.inactive_queues:
                continue
            keys = (key for key in engine.pending_queues[name].keys if key and key not in self._unsubmitted_keys)
            jobs = (job for job in map(engine.diagnoses.__getitem__, keys) if not job.inadmissible)
            contents = partition_jobs(jobs, retry, spec.strict_fifo, name in resumed_names, active_keys)
            self._job_count += sum(map(len, contents)) + len(snapshot.workloads[name])
            for job in contents.heap:
                if cycle := self.retried_heads.get(job.key):
                    scheduler.resume_scan(name, job.key, cycle[self._order.scan_offset % len(cycle)])
            if retry is not Retry.NEVER:
                scheduler.advance_generation(name)
            heap = map(build_pending_workload_info, contents.heap)
            queue = scheduler.queues[name] = (
                PendingHeap(heap, strict_fifo=True, ledger=snapshot.get_ledger(name))
                if spec.strict_fifo
                else FilteringHeap(heap, snapshot, name)
            )
            queue.unread_inadmissible = map(build_pending_workload_info, contents.inadmissible)
            drained += map(build_pending_workload_info, contents.drained)
        return scheduler, drained

    def _attempt_heaps(self, scheduler: Scheduler, max_cycles: int | None = None) -> None:
        """Run cycles until no head changes, which is before any target stops."""
        seen_attempts: set[tuple[str, tuple[int, ...]]] = set()  # a head can cycle through its flavors forever
        with self._prepare_cycles(scheduler):
            for _ in count() if max_cycles is None else range(max_cycles):
                if scheduler.exceeds_budget:
                    break
                entries = scheduler.schedule()
                for entry in entries:
                    self._record_entry(scheduler, entry)
                attempts = {
                    (entry.workload.key, entry.assignment.next_flavor_indexes)
                    for entry in entries
                    if entry.status == Status.INADMISSIBLE
                    and not scheduler.queues[entry.workload.cluster_queue].strict_fifo
                }
                if any(entry.status == Status.ADMITTED for entry in entries):
                    seen_attempts.clear()
                elif attempts <= seen_attempts:
                    break
                else:
                    seen_attempts |= attempts

    def _run_until_idle(self, scheduler: Scheduler) -> None:
        with self._prepare_cycles(scheduler):
            for entry in scheduler.run_until_idle():
                self._record_entry(scheduler, entry)
        self.looping_keys |= set(map(get_job_key, scheduler.looping_keys))

    @contextmanager
    def _prepare_cycles(self, scheduler: Scheduler) -> Iterator[None]:
        """The budget applies only within the block, since a capacity report makes its own searches on the snapshot."""
        self._apply_topology_changes(scheduler)
        scheduler.snapshot.search_budget = self._budgets[scheduler]
        yield
        scheduler.snapshot.search_budget = None

    def _apply_topology_changes(self, scheduler: Scheduler) -> None:
        topology = scheduler.snapshot.topology
        for source, usage, sign in self._topology_changes[self._applied_change_counts[scheduler] :]:
            if topology and usage and source is not scheduler:
                (topology.add_usage if sign > 0 else topology.remove_usage)(usage)
        self._applied_change_counts[scheduler] = len(self._topology_changes)

    def _record_entry(self, scheduler: Scheduler, entry: Entry) -> None:
        self._sandbox.check_deadline()
        self._attempt_count += 1
        key = entry.workload.key
        is_scale_up = key != get_job_key(key)  # the Sandbox keeps it pending, where it still takes its quota
        self._lacks_topology[key] = entry.assignment.lacks_topology
        self._budgets[scheduler].remaining_failures -= entry.status != Status.ADMITTED
        if entry.status == Status.ADMITTED and not is_scale_up:
            self.admitted[key] = entry.assignment
            self._topology_changes.append((scheduler, entry.assignment.usage.topology, 1))
            self.first_assignments.setdefault(key, entry.assignment)
        elif entry.status == Status.PREEMPTING:
            self._budgets[scheduler].preemptor_keys.add(key)
            for target in entry.assignment.preemption.targets:
                if target.key != get_job_key(target.key):
                    continue
                self.victim_keys[get_job_key(key)][target.key] = None
                self.preemptor_keys[target.key] = get_job_key(key)
                self.admitted.pop(target.key, None)
                self._topology_changes.append((scheduler, target.usage.topology, -1))


def _prepare_requeue(sandbox: Sandbox, workload: WorkloadInfo) -> WorkloadInfo | None:
    """Not a method, since a Scheduler that referred to its SchedulerRun would keep the engine in a reference cycle."""
    request = sandbox.compute_requeue_request(sandbox.engine.diagnoses[workload.key])
    return replace(workload, request=request) if request else None


def _push_workloads(scheduler: Scheduler, workloads: Iterable[WorkloadInfo]) -> None:
    for workload in workloads:
        scheduler.queues[workload.cluster_queue].push_workload(workload)
