"""The pending jobs of one cohort tree in a replay, and the bounds that spare most of them a flavor assignment."""

import bisect
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from operator import attrgetter

from kueueui.records.base import FlavorResource, Timestamp
from kueueui.scheduler.cycle import Scheduler
from kueueui.scheduler.pending_heap import BoundedHeap
from kueueui.scheduler.preemption import can_preempt
from kueueui.scheduler.quota_bounds import Quantities, get_min_preemptor_priority, may_fit
from kueueui.scheduler.releases import Feature
from kueueui.scheduler.snapshot import Snapshot, WorkloadInfo
from kueueui.scheduler.usage_ledger import LocalQueueKey, compute_weighted_usage

type _Shape = tuple[str, int, int]

LOOKAHEAD = 200  # the jobs of a BestEffortFIFO queue that are considered when quota is released
MAX_PREEMPTORS = 5  # of those, the distinct requests that do not fit and get a search for targets
_MAX_STALLED_HEADS = 4  # the StrictFIFO heads that cannot fit, but take part in a run
_get_order = attrgetter("queue_order")


def _get_shape(workload: WorkloadInfo) -> _Shape:
    return workload.cluster_queue, id(workload.request), workload.priority


class TreeState:
    def __init__(self, snapshot: Snapshot, now: Timestamp) -> None:
        self.snapshot, self._tree = snapshot, snapshot.tree
        self.pending: dict[str, list[WorkloadInfo]] = {}  # in queue order, for the queues that have any
        self.has_new_capacity = False  # a StrictFIFO head that has failed may now fit
        self._strict_names = [name for name, spec in self._tree.specs.items() if spec.strict_fifo]
        self._shape_counts: Counter[_Shape] = Counter()  # of `pending`
        self._priority_counts: Counter[int] = Counter()  # of the holders
        # By queue and priority: what the holders use.
        self._usage: dict[str, dict[int, Counter[FlavorResource]]] = defaultdict(lambda: defaultdict(Counter))
        self._preemptible: dict[str, dict[int, Quantities]] = defaultdict(dict)  # a cache, by queue and priority
        # By queue, and for the root by None: the available quota, until the usage changes.
        self._available: dict[str | None, Quantities] = {}
        nodes = [*self._tree.cohorts.values(), *self._tree.queues.values()]
        # Without lending limits, no queue has more available than the root.
        self._root = None if any(any(node.local_quota.values()) for node in nodes) else nodes[0]
        self._unlimited_names = {  # these have exactly as much available as the root
            name
            for name, leaf in self._tree.queues.items()
            if self._root
            and all(
                quota.borrowing_limit is None for node in leaf.iter_path_to_root() for quota in node.quotas.values()
            )
        }
        self._sampled_at = now

    def enqueue_workload(self, workload: WorkloadInfo) -> None:
        bisect.insort(self.pending.setdefault(workload.cluster_queue, []), workload, key=_get_order)
        self._shape_counts[_get_shape(workload)] += 1

    def dequeue_workload(self, workload: WorkloadInfo) -> bool:
        """Return whether `workload` was pending."""
        pending = self.pending.get(workload.cluster_queue, [])
        position = bisect.bisect_left(pending, workload.queue_order, key=_get_order)
        if position == len(pending) or pending[position].key != workload.key:
            return False
        self._shape_counts[_get_shape(pending.pop(position))] -= 1
        if not pending:
            del self.pending[workload.cluster_queue]
        return True

    def is_skipped_on_arrival(self, workload: WorkloadInfo, arrivals: Sequence[WorkloadInfo]) -> bool:
        """Kueue does not attempt a job that equals an inadmissible one. `arrivals` have yet to be attempted."""
        shape = _get_shape(workload)
        skips_equal_jobs = Feature.EQUIVALENCE_HASHING in self.snapshot.config.features
        return skips_equal_jobs and self._shape_counts[shape] > 0 and shape not in map(_get_shape, arrivals)

    def count_holder(self, holder: WorkloadInfo, sign: int) -> None:
        """Call this when `holder` gains (`sign` 1) or loses (-1) its quota."""
        self._available.clear()
        self._preemptible.pop(holder.cluster_queue, None)
        self._priority_counts[holder.priority] += sign
        usage = self._usage[holder.cluster_queue][holder.priority]
        for key, amount in holder.usage.quota:
            usage[key] += sign * amount
        self.has_new_capacity |= sign < 0

    def update_ledger(self, now: Timestamp) -> None:
        ledger, workloads = self.snapshot.ledger, self.snapshot.workloads
        if ledger and now - self._sampled_at >= ledger.policy.sampling_seconds:
            usage: dict[LocalQueueKey, float] = defaultdict(float)
            for holder in chain.from_iterable(workloads[name].values() for name in ledger.cluster_queues):
                usage[holder.local_queue] += compute_weighted_usage(ledger.policy, holder.usage.quota)
            ledger.apply_decay(now - self._sampled_at, usage)
            self._sampled_at = now

    def build_scheduler(self, arrivals: Sequence[WorkloadInfo] | None, now: Timestamp) -> Scheduler | None:
        """Attempt `arrivals`, or every pending job if that is None. Return None if no job can start.

        Do not change `pending` until the scheduler is idle.
        """
        specs, candidates = self._tree.specs, self.pending
        if arrivals is not None:
            names = self._strict_names if self.has_new_capacity else ()
            candidates = {name: self.pending[name] for name in names if name in self.pending}
            for workload in sorted(arrivals, key=_get_order):
                if specs[name := workload.cluster_queue].strict_fifo:
                    candidates[name] = self.pending[name]
                else:
                    candidates.setdefault(name, []).append(workload)
        self.has_new_capacity = False
        self._available.clear()
        strict_fronts: dict[str, Iterable[WorkloadInfo]] = {}
        heaps = {}
        for name, workloads in candidates.items():
            if specs[name].strict_fifo:
                if self._may_start(workloads[0]):
                    strict_fronts[name] = workloads
            elif head := next(front := self._iter_front(workloads), None):
                # Another queue may take the quota before a Workload's turn.
                heaps[name] = BoundedHeap(chain([head], front), self.snapshot.get_ledger(name), self._may_start)
        if not (strict_fronts or heaps):
            return None
        # A StrictFIFO head that does not fit keeps quota from the other queues.
        stalled_names = (name for name in self._strict_names if name in self.pending and name not in strict_fronts)
        strict_fronts |= {name: self.pending[name][:1] for name in islice(stalled_names, _MAX_STALLED_HEADS)}
        scheduler = Scheduler(self.snapshot, strict_fronts, now, prepare_requeue=lambda workload: None)
        scheduler.queues |= heaps
        return scheduler

    def _iter_front(self, workloads: Iterable[WorkloadInfo]) -> Iterator[WorkloadInfo]:
        rejected_ids: set[int] = set()  # priorities only fall along the queue, so an equal request fails too
        preemptor_shapes: set[_Shape] = set()
        for workload in islice(workloads, LOOKAHEAD):
            if id(workload.request) in rejected_ids:
                continue
            if self.may_fit(workload):
                yield workload
            elif len(preemptor_shapes) < MAX_PREEMPTORS and self.may_preempt(workload):
                preemptor_shapes.add(_get_shape(workload))
                yield workload
            else:
                rejected_ids.add(id(workload.request))

    def _may_start(self, workload: WorkloadInfo) -> bool:
        return self.may_fit(workload) or self.may_preempt(workload)

    def may_fit(self, workload: WorkloadInfo) -> bool:
        if (request := workload.request) is None or (self._root and not may_fit(request, self._get_available(None))):
            return False
        queue = workload.cluster_queue
        return queue in self._unlimited_names or may_fit(request, self._get_available(queue))

    def may_preempt(self, workload: WorkloadInfo) -> bool:
        queue = workload.cluster_queue
        policy = self._tree.specs[queue].preemption
        if not (can_preempt(policy) and workload.request):
            return False
        if policy.reclaim_within_cohort != "Never":
            lowest = min((priority for priority, count in self._priority_counts.items() if count), default=math.inf)
            return workload.priority >= get_min_preemptor_priority(policy, lowest)
        if not (preemptible := self._get_preemptible(queue, workload.priority)):
            return False
        available = self._get_available(None if queue in self._unlimited_names else queue)
        return may_fit(workload.request, {key: amount + preemptible.get(key, 0) for key, amount in available.items()})

    def _get_preemptible(self, queue: str, preemptor_priority: int) -> Quantities:
        """Return the usage of the holders in `queue` that a job with `preemptor_priority` might preempt."""
        if (preemptible := self._preemptible[queue].get(preemptor_priority)) is None:
            policy, total = self._tree.specs[queue].preemption, Counter[FlavorResource]()
            for priority, usage in self._usage[queue].items():
                if preemptor_priority >= get_min_preemptor_priority(policy, priority):
                    total += usage
            preemptible = self._preemptible[queue][preemptor_priority] = total
        return preemptible

    def _get_available(self, queue: str | None) -> Quantities:
        if (available := self._available.get(queue)) is None:
            if queue is None and (root := self._root):
                available = {key: max(0, self._tree.get_unused_quota(root, key)) for key in root.subtree_quota}
            else:
                available = self._tree.get_available(queue or "")
            self._available[queue] = available
        return available
