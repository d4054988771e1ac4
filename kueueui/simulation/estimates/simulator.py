"""A discrete-event simulation of one cohort tree: jobs arrive and end, and the scheduler runs after each event.

One Simulation is one random sample of run times and arrivals. Its cost is counted in steps rather than in seconds, so
that results do not depend on the speed of the machine. One step is one test of a request against quota.
"""

import bisect
import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, count
from operator import attrgetter
from random import Random

from msgspec.structs import replace

from kueueui.records.base import FlavorResourceQuantities, Timestamp
from kueueui.records.cluster_config import PodsReadyPolicy
from kueueui.records.job_diagnosis import PodPlacement
from kueueui.scheduler.cycle import MAX_EVICTIONS, Entry, Scheduler, Status
from kueueui.scheduler.flavor_assigner import Mode
from kueueui.scheduler.pending_heap import BoundedHeap
from kueueui.scheduler.preemption import Obstacle, can_preempt
from kueueui.scheduler.quota_bounds import find_min_preemptor_priority, get_min_preemptor_priority, may_fit
from kueueui.scheduler.resource_node import CohortTree
from kueueui.scheduler.snapshot import SchedulerConfig, Snapshot, WorkloadInfo
from kueueui.scheduler.usage_ledger import LocalQueueKey, UsageLedger, compute_weighted_usage
from kueueui.simulation.estimates.arrivals import ArrivalModel
from kueueui.simulation.estimates.node_model import NodeModel
from kueueui.simulation.estimates.run_times import RunTimeDistribution, RunTimeSampler
from kueueui.simulation.estimates.simulated_jobs import (
    JobFamily,
    SimulatedJob,
    assume_readiness_timeout,
    build_admitted_info,
    build_pending_info,
    build_timed_out_job,
    get_workload_request,
)

STEPS_PER_JOB = 8  # the cost of admitting one job
STEPS_PER_SCAN = 4  # the fixed cost of scanning one pending queue
STEPS_PER_ATTEMPT = 12  # the cost of one scheduler entry
LOOKAHEAD = 100  # the maximum number of jobs scanned in a BestEffortFIFO queue
_MIN_LOCAL_QUEUE_LOOKAHEAD = 10  # with usage-based admission, the LocalQueues divide LOOKAHEAD
_STEPS_PER_PLACEMENT = 20
_LEAVES_PER_COUNTING_STEP = 4  # when a pod shape is first counted on every node
_LEAVES_PER_PLACEMENT_STEP = 100

type _ArrivalStream = Iterator[tuple[Timestamp, SimulatedJob]]
# (time, sequence number, job, stream). With a job and a stream, the job arrives; with only a job, it releases its
# quota; with neither, a backoff expires.
type _Event = tuple[Timestamp, int, SimulatedJob | None, _ArrivalStream | None]


@dataclass(frozen=True)
class InitialState:
    """The input that all simulations of one forecast share. Simulations do not mutate it."""

    now: Timestamp
    config: SchedulerConfig
    pods_ready: PodsReadyPolicy | None
    tree: CohortTree  # includes the usage of `holders`
    inactive_queues: frozenset[str]
    holders: Sequence[SimulatedJob]
    pending_queues: Mapping[str, list[SimulatedJob]]  # by ClusterQueue name, in queue order
    arrivals: Mapping[str, ArrivalModel]  # by ClusterQueue name
    target_keys: frozenset[str]  # the jobs whose start times are recorded
    get_distribution: Callable[[SimulatedJob], RunTimeDistribution | None]
    admission_delay: float
    check_durations: Mapping[str, Sequence[float]]  # by ClusterQueue name
    ledger: UsageLedger | None
    nodes: NodeModel | None
    foreign_holders: Sequence[SimulatedJob]  # those of `nodes` that are in no queue of `tree`

    @cached_property
    def holder_infos(self) -> list[WorkloadInfo]:
        return [build_admitted_info(holder) for holder in self.holders]

    @cached_property
    def pending_lists(self) -> dict[str, dict[LocalQueueKey | None, list[SimulatedJob]]]:
        """By ClusterQueue name and `get_list_key`, each sorted by `order`."""
        lists: dict[str, dict[LocalQueueKey | None, list[SimulatedJob]]] = {queue: {} for queue in self.tree.queues}
        for queue, jobs in self.pending_queues.items():
            for job in jobs:
                lists[queue].setdefault(self.get_list_key(job), []).append(job)
        return lists

    def get_list_key(self, job: SimulatedJob) -> LocalQueueKey | None:
        """With usage-based admission, only the order within a LocalQueue is fixed."""
        return job.local_queue_key if self.ledger and job.cluster_queue in self.ledger.cluster_queues else None


class Simulation:
    def __init__(self, state: InitialState, seed: int) -> None:
        self.start_times: dict[str, Timestamp] = {}  # by key, for `state.target_keys` only
        self.now = state.now
        self.steps = STEPS_PER_JOB * (len(state.holders) + len(state.foreign_holders)) // 2
        self.steps += STEPS_PER_SCAN * len(state.arrivals)
        self._state = state
        self._random = Random(seed)
        topology = state.nodes.current.copy() if state.nodes else None
        self._ledger = state.ledger.copy() if state.ledger else None
        self._snapshot = Snapshot(
            state.tree.copy(), state.holder_infos, state.config, topology, self._ledger, state.inactive_queues
        )
        self._admitted_usage: dict[LocalQueueKey, float] = defaultdict(float)  # for `_ledger`
        self._counted_placements: set[PodPlacement] = set()
        self._admission_count = 0
        self._pending = {
            queue: {key: list(jobs) for key, jobs in lists.items()} for queue, lists in state.pending_lists.items()
        }
        self._holders: dict[str, SimulatedJob] = {}
        self._samplers: dict[JobFamily | RunTimeDistribution, RunTimeSampler] = {}
        self._events: list[_Event] = []  # a heap
        self._sequence = count()
        for holder in state.holders:
            # No history tells whether late pods that are not blocked become ready in time, so the range covers both.
            if holder.readiness_deadline and not holder.times_out and seed % 2:
                holder = assume_readiness_timeout(holder)
            self._add_holder(holder, elapsed=self.now - (holder.reserved_at or self.now))
        for holder in state.foreign_holders:
            self._push_release(holder, elapsed=self.now - (holder.reserved_at or self.now))
        for arrivals in state.arrivals.values():
            self._push_next_arrival(arrivals.sample_arrivals(self._random))
        for retry_at in {job.retry_at for jobs in self.iter_queue_fronts() for job in jobs}:
            if retry_at:
                heapq.heappush(self._events, (retry_at, next(self._sequence), None, None))

    def run_until_started(self, max_steps: int, pause: Callable[[], None]) -> None:
        """Process events until every target job has started or `max_steps` is reached.

        If the events run out first, the remaining jobs never start, and `now` is set to infinity.
        """
        events = self._events
        self._schedule_queues(self._pending)
        while len(self.start_times) < len(self._state.target_keys) and self.steps < max_steps:
            pause()
            if not events:
                self.now = math.inf
                return
            event_time, _, job, stream = heapq.heappop(events)
            if self._ledger and event_time > self.now:
                self._ledger.apply_decay(event_time - self.now, self._admitted_usage)
                self.steps += len(self._ledger) // 4
            self.now = max(self.now, event_time)
            if job and stream:
                self.steps += STEPS_PER_JOB // 2
                self._enqueue_job(job)
                self._push_next_arrival(stream)
                self._schedule_queues([job.cluster_queue])
            elif job is None or self._release_quota(job):
                self._schedule_queues(self._pending)

    def iter_queue_fronts(self) -> Iterator[list[SimulatedJob]]:
        """Yield the first LOOKAHEAD pending jobs of each ClusterQueue, or of each of its LocalQueues."""
        return (jobs[: _get_lookahead(lists)] for lists in self._pending.values() for jobs in lists.values())

    def _push_next_arrival(self, stream: _ArrivalStream) -> None:
        if arrival := next(stream, None):
            queued_at, template = arrival
            sequence_number = next(self._sequence)
            key = f"arrival {sequence_number}"
            order = -template.priority, queued_at, "", key
            job = replace(template, key=key, queued_at=queued_at, order=order, retry_at=None)
            heapq.heappush(self._events, (queued_at, sequence_number, job, stream))

    def _enqueue_job(self, job: SimulatedJob) -> None:
        jobs = self._pending[job.cluster_queue].setdefault(self._state.get_list_key(job), [])
        bisect.insort(jobs, job, key=attrgetter("order"))

    def _dequeue_job(self, job: SimulatedJob) -> None:
        lists, key = self._pending[job.cluster_queue], self._state.get_list_key(job)
        del lists[key][bisect.bisect_left(lists[key], job.order, key=attrgetter("order"))]
        if not lists[key]:
            del lists[key]

    def _add_holder(self, holder: SimulatedJob, elapsed: float) -> None:
        """Register `holder`, which has run for `elapsed` seconds, and push the event that releases its quota."""
        self._holders[holder.key] = holder
        self._update_admitted_usage(holder, 1)
        self._push_release(holder, elapsed)

    def _update_admitted_usage(self, holder: SimulatedJob, sign: int) -> None:
        if ledger := self._ledger:
            self._admitted_usage[holder.local_queue_key] += sign * compute_weighted_usage(ledger.policy, holder.usage)

    def _push_release(self, holder: SimulatedJob, elapsed: float) -> None:
        if holder.evicting:
            duration = elapsed
        else:
            duration = min(self._sample_duration(holder, elapsed), holder.time_limit or math.inf)
        if duration < math.inf:
            released_at = self.now + max(0, duration - elapsed) + self._state.admission_delay
            heapq.heappush(self._events, (released_at, next(self._sequence), holder, None))

    def _sample_duration(self, job: SimulatedJob, elapsed: float) -> float:
        if job.long_running:
            return math.inf
        if (sampler := self._samplers.get(job.family)) is None:
            if (distribution := self._state.get_distribution(job)) is None:
                return math.inf
            # Families that share a family-specific distribution also share its sampler, and therefore its bias.
            shared_sampler = self._samplers.get(distribution) if distribution.is_family_specific else None
            sampler = shared_sampler or RunTimeSampler(distribution, self._random)
            self._samplers[job.family] = self._samplers[distribution] = sampler
        return sampler.sample_duration_beyond(elapsed) if elapsed > 0 else sampler.sample_duration()

    def _release_quota(self, holder: SimulatedJob) -> bool:
        """Release the quota of `holder`. Return False if an earlier preemption has already released it."""
        if holder.cluster_queue not in self._pending and self._snapshot.topology:
            self._snapshot.topology.remove_usage(holder.topology_usage)
            return True
        if self._holders.get(holder.key) is not holder:
            return False
        self._snapshot.remove_workload(self._snapshot.workloads[holder.cluster_queue][holder.key])
        self._remove_holder(holder, evicted=holder.evicting)
        policy = self._state.pods_ready
        if holder.times_out and policy and (requeued := build_timed_out_job(holder, policy, self.now)):
            self._enqueue_job(requeued)
            heapq.heappush(self._events, (requeued.retry_at or self.now, next(self._sequence), None, None))
        if scale_up := holder.scale_up:  # it ends with its job
            if scale_up.key in self._holders:
                self._release_quota(self._holders[scale_up.key])
            elif scale_up in self._pending[holder.cluster_queue].get(self._state.get_list_key(scale_up), ()):
                self._dequeue_job(scale_up)
        return True

    def _remove_holder(self, holder: SimulatedJob, evicted: bool) -> None:
        del self._holders[holder.key]
        self._update_admitted_usage(holder, -1)
        if evicted and holder.requeues:
            self._enqueue_job(holder)

    def _schedule_queues(self, queues: Iterable[str]) -> None:
        """Run the scheduler until it is idle. Its preemption targets rejoin their queues for a further run."""
        for _ in range(MAX_EVICTIONS):
            if not self._run_scheduler(queues):
                return
            queues = self._pending

    def _run_scheduler(self, queues: Iterable[str]) -> bool:
        """Return whether any job was preempted."""
        offered: dict[str, SimulatedJob] = {}
        fronts = {}
        stalled_queues: set[str] = set()
        for queue in queues:
            if self._pending[queue]:
                front = self._iter_front(queue, offered, stalled_queues)
                if head := next(front, None):
                    fronts[queue] = chain([head], front)
        if len(fronts) == len(stalled_queues):
            return False
        preemptor_keys = set()
        for entry in self._build_scheduler(fronts).run_until_idle():
            key, assignment = entry.workload.key, entry.assignment
            self.steps += STEPS_PER_ATTEMPT
            if nodes := self._state.nodes:
                self._add_placement_steps(entry, nodes)
            if assignment.mode == Mode.PREEMPT and assignment.preemption.obstacle != Obstacle.POLICY_NEVER:
                self._add_preemption_steps()
            if entry.status == Status.ADMITTED:
                self._admit_job(offered[key], assignment.usage.quota, has_preempted=key in preemptor_keys)
            elif entry.status == Status.PREEMPTING:
                preemptor_keys.add(key)
                for target in assignment.preemption.targets:
                    self._remove_holder(self._holders[target.key], evicted=True)
        return bool(preemptor_keys)

    def _build_scheduler(self, fronts: Mapping[str, Iterable[WorkloadInfo]]) -> Scheduler:
        """In a queue without a cohort or nodes, a failed attempt affects no other job, so a bound can replace it."""
        snapshot = self._snapshot
        (queue, spec), *other_queues = snapshot.tree.specs.items()
        is_bounded = not (other_queues or spec.strict_fifo or snapshot.topology)
        scheduler = Scheduler(snapshot, {} if is_bounded else fronts, self.now, prepare_requeue=lambda workload: None)
        if is_bounded:
            scheduler.queues[queue] = BoundedHeap(fronts[queue], snapshot.get_ledger(queue), self._may_start)
        return scheduler

    def _may_start(self, workload: WorkloadInfo) -> bool:
        """Test a job of a tree with one queue. A failure costs the steps of the attempt that it replaces."""
        queue, request, tree = workload.cluster_queue, workload.request, self._snapshot.tree
        available, policy = tree.get_available(queue), tree.specs[queue].preemption
        if request is None or may_fit(request, available):
            return True
        if can_preempt(policy) and may_fit(request, tree.get_potential_available(queue)):
            for holder in self._snapshot.workloads[queue].values():
                if workload.priority >= get_min_preemptor_priority(policy, holder.priority):
                    for key, amount in holder.usage.quota:
                        available[key] = available.get(key, 0) + amount
            if may_fit(request, available):
                return True
            self._add_preemption_steps()
        self.steps += STEPS_PER_ATTEMPT
        return False

    def _add_preemption_steps(self) -> None:
        self.steps += STEPS_PER_JOB + len(self._holders) // 2

    def _add_placement_steps(self, entry: Entry, nodes: NodeModel) -> None:
        search_count = 1 + len(entry.assignment.preemption.targets) + len(entry.assignment.preemption.candidates)
        for placement in filter(None, (group.placement for group in entry.assignment.groups)):
            self.steps += search_count * (_STEPS_PER_PLACEMENT + nodes.leaf_count // _LEAVES_PER_PLACEMENT_STEP)
            if placement not in self._counted_placements:
                self._counted_placements.add(placement)
                self.steps += nodes.leaf_count // _LEAVES_PER_COUNTING_STEP

    def _iter_front(
        self, queue: str, offered: dict[str, SimulatedJob], stalled_queues: set[str]
    ) -> Iterator[WorkloadInfo]:
        """Yield the jobs of `queue` that are worth an attempt, and add them to `offered`.

        Most pending jobs fail a bound that costs a tenth of a flavor assignment. A StrictFIFO head that fails it is
        yielded too, since it keeps quota from the other queues of its cohort, and `queue` is added to `stalled_queues`.
        """
        tree = self._snapshot.tree
        spec, admission_count = tree.specs[queue], -1
        self.steps += STEPS_PER_SCAN
        if can_preempt(spec.preemption):
            self.steps += len(self._holders) // 20
        min_priority = find_min_preemptor_priority(self._snapshot, queue)
        rejected_request_ids = set()
        lists = self._pending[queue]
        for jobs in list(lists.values()):
            for job in jobs[: _get_lookahead(lists)]:
                request = job.workload_request or get_workload_request(job)  # spares most jobs a call
                if id(request) in rejected_request_ids or (job.retry_at and job.retry_at > self.now):
                    continue
                self.steps += 1
                if admission_count != self._admission_count:
                    admission_count, available = self._admission_count, tree.get_available(queue)
                if job.priority >= min_priority or may_fit(request, available):
                    offered[job.key] = job
                    yield build_pending_info(job, request)
                elif spec.strict_fifo:
                    if len(lists) == 1 and len(tree.queues) > 1:
                        stalled_queues.add(queue)
                    if len(lists) > 1 or len(tree.queues) > 1:
                        offered[job.key] = job
                        yield build_pending_info(job, request)
                    break
                else:
                    rejected_request_ids.add(id(request))

    def _admit_job(self, job: SimulatedJob, usage: FlavorResourceQuantities, has_preempted: bool) -> None:
        state = self._state
        self.steps += STEPS_PER_JOB
        self._admission_count += 1
        self._dequeue_job(job)
        if job.key in state.target_keys and job.key not in self.start_times:
            check_durations = state.check_durations.get(job.cluster_queue)
            delay = self._random.choice(check_durations) if check_durations else 0
            if has_preempted:
                delay += state.admission_delay
            self.start_times[job.key] = self.now + delay
        self._add_holder(
            replace(job, usage=usage, reserved_at=self.now, evicting=False, requeues=True, scale_up=None), elapsed=0
        )


def _get_lookahead(lists: Mapping[LocalQueueKey | None, object]) -> int:
    return max(_MIN_LOCAL_QUEUE_LOOKAHEAD, LOOKAHEAD // len(lists))
