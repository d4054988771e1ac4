"""A discrete-event simulation of recorded jobs: each arrives and runs as recorded, and the scheduler admits it.

Unlike the estimates' simulation, it is deterministic, runs to a fixed end, and covers all cohort trees together.
"""

import bisect
import heapq
import math
from collections.abc import Callable, Iterable, Sequence

from msgspec.structs import replace

from kueueui.records.base import Timestamp
from kueueui.scheduler.cycle import MAX_EVICTIONS, Status
from kueueui.scheduler.releases import Feature
from kueueui.scheduler.snapshot import Snapshot, Usage, WorkloadInfo
from kueueui.simulation.replay.recorded_jobs import ReplayInput, Span
from kueueui.simulation.replay.tree_state import TreeState

# By tree: the jobs that have arrived, or None if every pending job is to be attempted again.
type _Attempts = dict[TreeState, list[WorkloadInfo] | None]

_PROGRESS_INTERVAL = 500  # events
# The order of the events within one second. The scheduler runs before _REQUEUE and after _ARRIVAL.
# Timestamps do not give that order, but a job that was admitted at once must have preceded any requeue.
_RELEASE, _WITHDRAWAL, _EARLY_ARRIVAL, _REQUEUE, _ARRIVAL = range(5)


class ReplaySimulation:
    def __init__(
        self,
        replay_input: ReplayInput,
        snapshots: Iterable[Snapshot],
        workloads: Sequence[WorkloadInfo | None],
        run_seconds: Sequence[float],
    ) -> None:
        """`workloads` has an item for each job, whose key is its index. None is a job that Kueue does not attempt."""
        self._now = start = replay_input.start
        self._end, self._jobs = replay_input.end, replay_input.jobs
        self._workloads, self._run_seconds = workloads, run_seconds
        self.spans: list[list[Span]] = [[] for _ in self._jobs]
        self._all_trees = [TreeState(snapshot, start) for snapshot in snapshots]
        self._trees = {name: tree for tree in self._all_trees for name in tree.snapshot.tree.queues}
        self._tree_indexes = {tree: index for index, tree in enumerate(self._all_trees)}
        self._trees_to_requeue: set[TreeState] = set()
        # A time, a type, the index of a job or of a tree to requeue, and for a release the job's number of spans.
        self._events: list[tuple[Timestamp, int, int, int]] = []
        for index, job in enumerate(self._jobs):
            span = next((span for span in job.spans if span.start < start < span.end), None)
            if span and span.cluster_queue in self._trees:
                self._restore_holder(index, span)
            elif workloads[index]:
                is_early = job.spans and start <= job.queued_at == job.spans[0].start
                self._events.append((max(start, job.queued_at), _EARLY_ARRIVAL if is_early else _ARRIVAL, index, 0))
            if job.withdrawn_at < math.inf:
                self._events.append((job.withdrawn_at, _WITHDRAWAL, index, 0))
        heapq.heapify(self._events)

    def run_to_end(self, report_progress: Callable[[float], None]) -> None:
        events, remaining_count = self._events, _PROGRESS_INTERVAL
        arrival_times = sorted(time for time, event_type, _, _ in events if event_type in (_EARLY_ARRIVAL, _ARRIVAL))
        while events and events[0][0] <= self._end:
            self._now = max(self._now, events[0][0])
            attempts: _Attempts = {}
            batch_end = self._now, _REQUEUE if events[0][1] < _REQUEUE else math.inf
            while events and events[0][:2] < batch_end:
                self._apply_event(attempts, *heapq.heappop(events)[1:])
                remaining_count -= 1
            for tree, arrivals in attempts.items():
                self._schedule_tree(tree, arrivals)
            if remaining_count <= 0:
                remaining_count = _PROGRESS_INTERVAL
                report_progress(bisect.bisect(arrival_times, self._now) / max(1, len(arrival_times)))

    def _apply_event(self, attempts: _Attempts, event_type: int, index: int, span_count: int) -> None:
        if event_type == _REQUEUE:
            self._trees_to_requeue.remove(self._all_trees[index])
            attempts[self._all_trees[index]] = None
        elif event_type == _RELEASE:
            spans = self.spans[index]
            if span_count == len(spans) and spans[-1].end == math.inf:  # otherwise it was preempted
                self._release_quota(attempts, index, spans[-1].cluster_queue)
        elif workload := self._workloads[index]:
            tree = self._trees[workload.cluster_queue]
            arrivals = attempts.setdefault(tree, [])
            if event_type == _WITHDRAWAL:  # a job that has started by then keeps running
                tree.has_new_capacity |= tree.dequeue_workload(workload)
                return
            if arrivals is not None and not tree.is_skipped_on_arrival(workload, arrivals):
                arrivals.append(workload)
            tree.enqueue_workload(workload)

    def _release_quota(self, attempts: _Attempts, index: int, queue: str) -> None:
        tree = self._trees[queue]
        tree.update_ledger(self._now)
        holder = tree.snapshot.workloads[queue][str(index)]
        tree.snapshot.remove_workload(holder)
        self._end_span(tree, holder)
        for other_tree in self._all_trees if holder.usage.topology else [tree]:
            other_tree.has_new_capacity = True
            attempts.setdefault(other_tree, [])
            self._request_requeue(other_tree)

    def _request_requeue(self, tree: TreeState) -> None:
        """Kueue retries the inadmissible Workloads of a tree in batches, while StrictFIFO heads are retried at once."""
        if tree.pending and tree not in self._trees_to_requeue:
            self._trees_to_requeue.add(tree)
            features, delay_seconds = tree.snapshot.config.features, 0
            if Feature.BATCHED_REQUEUE in features:
                delay_seconds = 10 if Feature.LONG_REQUEUE_INTERVAL in features else 1
            heapq.heappush(self._events, (self._now + delay_seconds, _REQUEUE, self._tree_indexes[tree], 0))

    def _restore_holder(self, index: int, span: Span) -> None:
        """Give a job that was running at the start its recorded quota, and nodes if it can still be placed."""
        tree, job, workload = self._trees[span.cluster_queue], self._jobs[index], self._workloads[index]
        flavors = {flavor for (flavor, _), _ in span.usage}
        groups = workload.request.groups if workload and workload.request else ()
        requests = [(group, flavor) for group in groups if group.placement for flavor in flavors & set(group.flavors)]
        holder = replace(
            workload or WorkloadInfo(str(index), "", "", job.priority, job.queued_at),
            cluster_queue=span.cluster_queue,
            usage=Usage(span.usage, tree.snapshot.find_topology_assignment(requests) or ()),
            reserved_at=span.start,
        )
        tree.snapshot.add_workload(holder)
        self._start_span(tree, holder, span.start)

    def _start_span(self, tree: TreeState, holder: WorkloadInfo, started_at: Timestamp) -> None:
        index = int(holder.key)
        self.spans[index].append(Span(holder.cluster_queue, holder.usage.quota, started_at))
        tree.count_holder(holder, 1)
        if (run_seconds := self._run_seconds[index]) < math.inf:
            heapq.heappush(self._events, (started_at + run_seconds, _RELEASE, index, len(self.spans[index])))

    def _end_span(self, tree: TreeState, holder: WorkloadInfo, is_preempted: bool = False) -> None:
        span = self.spans[int(holder.key)][-1]
        span.end, span.is_preempted = self._now, is_preempted
        tree.count_holder(holder, -1)

    def _schedule_tree(self, tree: TreeState, arrivals: list[WorkloadInfo] | None) -> None:
        """Run the scheduler until it is idle. Its preemption targets rejoin their queues for a further run."""
        tree.update_ledger(self._now)
        for _ in range(MAX_EVICTIONS):
            if not (arrivals := self._run_scheduler(tree, arrivals)):
                return

    def _run_scheduler(self, tree: TreeState, arrivals: list[WorkloadInfo] | None) -> list[WorkloadInfo]:
        """Return the preempted Workloads that have rejoined their queues."""
        if not (scheduler := tree.build_scheduler(arrivals, self._now)):
            return []
        admitted, evicted_indexes = [], []
        for entry in scheduler.run_until_idle():
            if entry.status == Status.ADMITTED:
                admitted.append(entry.workload)
                self._start_span(tree, entry.workload, self._now)
            elif entry.status == Status.PREEMPTING:
                for target in entry.assignment.preemption.targets:
                    self._end_span(tree, target, is_preempted=True)
                    evicted_indexes.append(int(target.key))
        for workload in admitted:
            tree.dequeue_workload(workload)
        requeued = []
        for index in evicted_indexes:
            if (pending := self._workloads[index]) and self._jobs[index].withdrawn_at > self._now:
                # A changed LocalQueue can send a job that was running at the start to another tree.
                target_tree = self._trees[pending.cluster_queue]
                target_tree.enqueue_workload(pending)
                self._request_requeue(target_tree)
                requeued += [pending] if target_tree is tree else []
        return requeued
