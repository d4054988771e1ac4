"""Submits hypothetical Workloads to one cohort tree, each to the same initial state."""

import math
from itertools import islice
from operator import attrgetter
from typing import NamedTuple

from msgspec.structs import replace

from kueueui.scheduler.cycle import AssignmentCache, Entry, Scheduler, Status
from kueueui.scheduler.flavor_assigner import Assignment, get_final_assignment
from kueueui.scheduler.search_budget import SearchBudget
from kueueui.scheduler.snapshot import WorkloadInfo
from kueueui.simulation.check.sandbox import Sandbox

# A job further back matters only if it could evict the new one, after those ahead of it have failed to.
_MAX_COMPETITORS_PER_QUEUE = 50
_MAX_COMPETITORS_PER_TREE = 1000
_MAX_FAILURES = 15_000  # of the pending Workloads, in all trials together


class TrialStart(NamedTuple):
    assignment: Assignment
    victim_keys: frozenset[str]


class TrialScheduler:
    def __init__(self, sandbox: Sandbox, idle_scheduler: Scheduler) -> None:
        """Takes over the snapshot of `idle_scheduler`, and empties its queues."""
        self.snapshot, self._now, self._sandbox = idle_scheduler.snapshot, idle_scheduler.now, sandbox
        self._active: dict[str, list[WorkloadInfo]] = {}
        self._inadmissible: dict[str, list[WorkloadInfo]] = {}
        self._budget = SearchBudget(_MAX_FAILURES)
        self._assignments: AssignmentCache = {}  # of the pending Workloads, in the initial state
        max_count = min(_MAX_COMPETITORS_PER_QUEUE, math.ceil(_MAX_COMPETITORS_PER_TREE / len(self.snapshot.workloads)))
        for name, queue in idle_scheduler.queues.items():
            self._active[name] = list(islice(iter(queue.pop_head, None), max_count))
            inadmissible = [*queue.inadmissible, *islice(queue.unread_inadmissible, max_count)]
            self._inadmissible[name] = sorted(inadmissible, key=attrgetter("queue_order"))[:max_count]
        self.holder_count = sum(map(len, self.snapshot.workloads.values()))
        self.has_active_workloads = any(self._active.values())
        pending = (item for group in (*self._active.values(), *self._inadmissible.values()) for item in group)
        admitted = (item for workloads in self.snapshot.workloads.values() for item in workloads.values())
        self.priorities = sorted({item.priority for item in (*pending, *admitted)})

    @property
    def is_complete(self) -> bool:
        """False if a trial left out the other ClusterQueues, or a pending Workload's search for preemption targets."""
        return not self._budget.is_exceeded

    def assign_alone(self, workload: WorkloadInfo) -> TrialStart | None:
        """Ignore the pending Workloads. This is much faster than `submit_workload`, and succeeds whenever that does."""
        self._sandbox.check_deadline()
        assignment = get_final_assignment(self.snapshot, workload)
        victim_keys = frozenset(target.key for target in assignment.preemption.targets)
        return TrialStart(assignment, victim_keys) if assignment.is_admissible else None

    def submit_workload(self, workload: WorkloadInfo) -> TrialStart | None:
        """Schedule until idle, and return None unless `workload` then holds quota. The snapshot is restored."""

        def prepare_requeue(evicted: WorkloadInfo) -> WorkloadInfo | None:
            if evicted.key == workload.key:
                return evicted
            request = self._sandbox.compute_requeue_request(self._sandbox.engine.diagnoses[evicted.key])
            return replace(evicted, request=request) if request else None

        ledger = self.snapshot.ledger
        self.snapshot.ledger = ledger.copy() if ledger else None
        self.snapshot.search_budget = self._budget
        self._budget.exempt_keys = {workload.key}
        names = list(self._active) if self._budget.request_nonexempt_attempts() else [workload.cluster_queue]
        scheduler = Scheduler(self.snapshot, {name: self._active[name] for name in names}, self._now, prepare_requeue)
        for name in names:
            scheduler.queues[name].inadmissible += self._inadmissible[name]
        scheduler.queues[workload.cluster_queue].push_workload(workload)
        entries: list[Entry] = []
        self._assignments = {key: item for key, item in self._assignments.items() if key[0] != workload.key}
        for entry in scheduler.run_until_idle(assignments=self._assignments):
            self._sandbox.check_deadline()
            entries.append(entry)
        self._budget.remaining_failures -= sum(entry.status != Status.ADMITTED for entry in entries)
        is_admitted = workload.key in self.snapshot.workloads[workload.cluster_queue]
        self._undo_entries(entries)
        self.snapshot.ledger, self.snapshot.search_budget = ledger, None
        if not is_admitted or workload.key in scheduler.looping_keys:
            return None
        own_entries = [entry for entry in entries if entry.workload.key == workload.key]
        preempting = (entry.assignment for entry in own_entries if entry.status == Status.PREEMPTING)
        return TrialStart(
            next(entry.assignment for entry in reversed(own_entries) if entry.status == Status.ADMITTED),
            frozenset(target.key for assignment in preempting for target in assignment.preemption.targets),
        )

    def _undo_entries(self, entries: list[Entry]) -> None:
        for entry in reversed(entries):
            if entry.status == Status.ADMITTED:
                self.snapshot.remove_workload(entry.workload)
            elif entry.status == Status.PREEMPTING:
                for target in entry.assignment.preemption.targets:
                    self.snapshot.add_workload(target)
