"""A pending heap that keeps the simulation of a long queue short."""

import math
from collections.abc import Iterable

from kueueui.scheduler.flavor_assigner import get_final_assignment
from kueueui.scheduler.pending_heap import PendingHeap
from kueueui.scheduler.quota_bounds import find_min_preemptor_priority, may_fit
from kueueui.scheduler.snapshot import Snapshot, WorkloadInfo

# The failed attempts that each take a cycle, as in Kueue.
_EXACT_ATTEMPTS_PER_QUEUE = 30
_EXACT_ATTEMPTS_PER_TREE = 1000


class FilteringHeap(PendingHeap):
    """A BestEffortFIFO queue that, after its first failures, spends no cycle on a Workload that cannot fit.

    Every cycle also retries the StrictFIFO heads of the whole tree, which is too slow for thousands of Workloads.
    """

    def __init__(self, workloads: Iterable[WorkloadInfo], snapshot: Snapshot, queue_name: str) -> None:
        super().__init__(workloads, strict_fifo=False, ledger=snapshot.get_ledger(queue_name))
        self._snapshot, self._queue_name = snapshot, queue_name
        tree_share = math.ceil(_EXACT_ATTEMPTS_PER_TREE / len(snapshot.tree.queues))
        self._remaining_attempts = min(_EXACT_ATTEMPTS_PER_QUEUE, tree_share)
        self._head_key = ""  # a head that was skipped takes another cycle, as in Kueue

    def mark_inadmissible(self, workload: WorkloadInfo) -> None:
        super().mark_inadmissible(workload)
        self._remaining_attempts -= 1
        self._head_key = ""

    def pop_head(self) -> WorkloadInfo | None:
        workload = super().pop_head()
        if workload is None or self._remaining_attempts > 0 or workload.key == self._head_key:
            return workload
        snapshot = self._snapshot
        available = snapshot.tree.get_available(self._queue_name)
        budget = snapshot.search_budget
        is_exceeded = budget and budget.is_exceeded
        min_priority = math.inf if is_exceeded else find_min_preemptor_priority(snapshot, self._queue_name)
        while workload and workload.key != self.preemptor_key:
            may_preempt = workload.priority >= min_priority or (budget and budget.is_exempt(workload.key))
            may_start = workload.request and (may_preempt or may_fit(workload.request, available))
            if not may_start or (budget and not budget.request_attempt(workload.key)):
                self.inadmissible.append(workload)
            elif get_final_assignment(snapshot, workload).is_admissible:
                break
            else:
                self.mark_inadmissible(workload)
            workload = super().pop_head()
        self._head_key = workload.key if workload else ""
        return workload
