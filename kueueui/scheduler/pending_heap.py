"""The pending Workloads of one ClusterQueue, as in Kueue's `queue.ClusterQueue`."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from operator import attrgetter

from kueueui.records.job_diagnosis import WorkloadRequest
from kueueui.scheduler.snapshot import QueueOrder, WorkloadInfo
from kueueui.scheduler.usage_ledger import LocalQueueKey, UsageLedger

type _Heap = list[tuple[QueueOrder, WorkloadInfo]]


class _PriorityOrder:
    """Consumes `workloads`, which are in queue order, only as far as the scheduler gets."""

    def __init__(self, workloads: Iterable[WorkloadInfo]) -> None:
        self._unread = iter(workloads)
        self._next_unread = next(self._unread, None)
        self._heap: _Heap = []

    def push_workload(self, workload: WorkloadInfo) -> None:
        heapq.heappush(self._heap, (workload.queue_order, workload))

    def push_workloads(self, unordered: list[WorkloadInfo], ordered: Iterator[WorkloadInfo]) -> None:
        if self._next_unread is None:  # reading a sorted list is much faster than pushing and popping each
            self._unread = iter(sorted([*unordered, *ordered], key=attrgetter("queue_order"))) if unordered else ordered
            self._next_unread = next(self._unread, None)
        else:
            for workload in chain(unordered, ordered):
                self.push_workload(workload)

    def pop_first(self) -> WorkloadInfo | None:
        unread = self._next_unread
        if self._heap and (unread is None or self._heap[0][0] < unread.queue_order):
            return heapq.heappop(self._heap)[1]
        self._next_unread = next(self._unread, None)
        return unread

    def outranks_preemptor(self, preemptor: WorkloadInfo) -> bool:
        return False


class _UsageOrder:
    """Has a heap for each LocalQueue, since every admission changes the order between them."""

    def __init__(self, workloads: Iterable[WorkloadInfo], ledger: UsageLedger) -> None:
        self._ledger = ledger
        self._heaps: dict[LocalQueueKey, _Heap] = defaultdict(list)
        for workload in workloads:
            self.push_workload(workload)

    def push_workload(self, workload: WorkloadInfo) -> None:
        heapq.heappush(self._heaps[workload.local_queue], (workload.queue_order, workload))

    def push_workloads(self, unordered: list[WorkloadInfo], ordered: Iterator[WorkloadInfo]) -> None:
        for workload in chain(unordered, ordered):
            self.push_workload(workload)

    def pop_first(self) -> WorkloadInfo | None:
        if not self._heaps:
            return None
        key = min(self._heaps, key=lambda key: (self._ledger.get_usage(key), self._heaps[key][0][0]))
        _, workload = heapq.heappop(self._heaps[key])
        if not self._heaps[key]:
            del self._heaps[key]
        return workload

    def outranks_preemptor(self, preemptor: WorkloadInfo) -> bool:
        usage = self._ledger.get_usage(preemptor.local_queue)
        return any(self._ledger.get_usage(key) < usage for key in self._heaps)


class PendingHeap:
    """Workloads that await an attempt, and the inadmissible ones, which await a change of quota usage."""

    def __init__(self, workloads: Iterable[WorkloadInfo], strict_fifo: bool, ledger: UsageLedger | None = None) -> None:
        """`workloads` must be in queue order, unless `ledger` orders them."""
        self.strict_fifo = strict_fifo
        self.may_have_head = True  # False spares a cycle the call of `pop_head`
        self.inadmissible: list[WorkloadInfo] = []
        self.unread_inadmissible: Iterator[WorkloadInfo] = iter(())  # further ones in queue order, read on demand
        self._order = _UsageOrder(workloads, ledger) if ledger else _PriorityOrder(workloads)
        self.preemptor_key = ""  # of the Workload that last preempted, until it is admitted
        self._is_sticky = False
        self._sticky: WorkloadInfo | None = None
        self._failed_shapes: set[tuple[WorkloadRequest | None, int]] = set()

    def push_workload(self, workload: WorkloadInfo) -> None:
        self.may_have_head = True
        if self._is_sticky and workload.key == self.preemptor_key:
            self._sticky = workload
        else:
            self._order.push_workload(workload)

    def push_preemptor(self, workload: WorkloadInfo, is_sticky: bool = True) -> None:
        """A BestEffortFIFO queue keeps a preemptor first until it is admitted, or another Workload preempts."""
        if self._sticky:
            self._order.push_workload(self._sticky)
            self._sticky = None
        self.preemptor_key, self._is_sticky = workload.key, is_sticky and not self.strict_fifo
        self.push_workload(workload)

    def mark_inadmissible(self, workload: WorkloadInfo) -> None:
        self.inadmissible.append(workload)
        self._failed_shapes.add((workload.request, workload.priority))

    def requeue_inadmissible(self) -> None:
        if self._is_sticky and self.preemptor_key and not self._sticky:
            self._sticky = next((item for item in self.inadmissible if item.key == self.preemptor_key), None)
            self.inadmissible = [item for item in self.inadmissible if item is not self._sticky]
        self._order.push_workloads(self.inadmissible, self.unread_inadmissible)
        self.inadmissible, self.unread_inadmissible = [], iter(())
        self._failed_shapes.clear()
        self.may_have_head = True

    def pop_head(self) -> WorkloadInfo | None:
        """Skip Workloads that equal one that failed, as Kueue's SchedulingEquivalenceHashing does."""
        while True:
            if (sticky := self._sticky) and not self._order.outranks_preemptor(sticky):
                self._sticky = None
                return sticky
            workload = self._order.pop_first()
            if workload is None:
                self.may_have_head = False
                return None
            if not self._failed_shapes or (workload.request, workload.priority) not in self._failed_shapes:
                return workload
            self.inadmissible.append(workload)


class BoundedHeap(PendingHeap):
    """A BestEffortFIFO queue where a Workload that fails `may_start` at its turn is inadmissible, unattempted."""

    def __init__(
        self, workloads: Iterable[WorkloadInfo], ledger: UsageLedger | None, may_start: Callable[[WorkloadInfo], bool]
    ) -> None:
        super().__init__(workloads, False, ledger)
        self._may_start = may_start

    def pop_head(self) -> WorkloadInfo | None:
        while (workload := super().pop_head()) and workload.key != self.preemptor_key:
            if self._may_start(workload):
                break
            self.mark_inadmissible(workload)
        return workload
