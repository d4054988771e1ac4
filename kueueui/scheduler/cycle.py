"""The scheduling cycle of one cohort tree, as in Kueue's `Scheduler.schedule`.

Kueue's controllers are reduced to their result. Stopping a job takes far longer than a cycle, so preemption targets
keep their quota until the cycles repeat or many have passed. Then they stop, and rejoin their queues.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from itertools import islice, pairwise
from operator import attrgetter
from typing import NamedTuple

from msgspec.structs import replace

from kueueui.records.base import Timestamp
from kueueui.records.job_diagnosis import ResourceGroupRequest
from kueueui.scheduler.cycle_targets import CycleTargets
from kueueui.scheduler.fair_sharing import Share, compute_share_with
from kueueui.scheduler.flavor_assigner import Assignment, Mode, get_assignment, reserve_topology
from kueueui.scheduler.pending_heap import PendingHeap
from kueueui.scheduler.releases import Feature
from kueueui.scheduler.resource_node import ResourceNode
from kueueui.scheduler.snapshot import Snapshot, Usage, WorkloadInfo

# A Workload that is evicted this often while nothing else changes is in a preemption loop.
MAX_EVICTIONS = 8
_MAX_RESERVING_HEADS = 3
# Targets stop after this many cycles without an admission or eviction, even if a long queue has unattempted Workloads.
_MAX_CYCLES_PER_STOP = 64
_TICK = 0.001  # between admissions, which preemption orders by their time

# By Workload key and first flavor indexes. It is valid until the snapshot changes, and saves the retries of heads.
type AssignmentCache = dict[tuple[str, tuple[int, ...]], Assignment]


class Status(Enum):
    ADMITTED = auto()
    PREEMPTING = auto()  # `assignment` has only the targets that no earlier entry has evicted
    AWAITING_TARGETS = auto()  # all of its targets are evicted already, and have yet to stop
    SKIPPED = auto()  # an earlier entry of the cycle took its quota or its targets
    INADMISSIBLE = auto()


class StopOrder(Enum):
    """Which of the targets that are evicted together stops before the others. In Kueue it is a race."""

    LATEST_FIRST = auto()
    EARLIEST_FIRST = auto()
    TOGETHER = auto()


@dataclass(slots=True)
class Entry:
    """One attempt to admit the head of a ClusterQueue."""

    workload: WorkloadInfo  # once admitted, with its usage
    assignment: Assignment
    is_retry: bool = False  # the search began past some flavors
    status: Status = Status.INADMISSIBLE
    is_deferred: bool = False  # SKIPPED, but it fits once the targets of earlier entries have stopped
    # For SKIPPED: the heads of other queues that are not admitted themselves, but keep quota that it needs.
    reserving_heads: tuple[WorkloadInfo, ...] = ()


class _Scan(NamedTuple):
    """Kueue's `LastAssignment`."""

    flavor_indexes: tuple[int, ...]
    cycle: int
    generation: int


def _get_net_usage(assignment: Assignment) -> Usage:
    """Kueue 0.10's `netUsage`: the part of the usage that the preemption targets do not release."""
    quota = Counter(dict(assignment.usage.quota))
    for target in assignment.preemption.targets:
        quota -= Counter(dict(target.usage.quota))
    return Usage(tuple(quota.items()), assignment.usage.topology)


class Scheduler:
    def __init__(
        self,
        snapshot: Snapshot,
        pending: Mapping[str, Iterable[WorkloadInfo]],
        now: Timestamp,
        prepare_requeue: Callable[[WorkloadInfo], WorkloadInfo | None] = lambda workload: workload,
    ) -> None:
        """`pending` has each active ClusterQueue's Workloads in queue order.

        `prepare_requeue` returns an evicted Workload with its request, or None if it does not rejoin its queue.
        """
        self.snapshot, self.now = snapshot, now
        specs = snapshot.tree.specs
        self.queues = {
            name: PendingHeap(workloads, specs[name].strict_fifo, snapshot.get_ledger(name))
            for name, workloads in pending.items()
        }
        self.looping_keys: set[str] = set()  # the Workloads of a preemption loop that stopped `run_until_idle`
        self.stop_order = StopOrder.LATEST_FIRST
        self.retries_before_stops = False  # released quota requeues inadmissible Workloads while other targets run
        self._prepare_requeue = prepare_requeue
        self._features = snapshot.config.features
        self._scans: dict[str, _Scan] = {}  # by Workload key
        self._cycle_count = 0
        self._generations: dict[str, int] = defaultdict(int)  # Kueue's `AllocatableResourceGeneration`, by queue
        self._has_released_quota = False
        self._stopping_targets: dict[str, WorkloadInfo] = {}  # by key, in the order of eviction
        self._stopped_keys: set[str] = set()
        self._has_new_targets = False  # since targets last stopped

    @property
    def exceeds_budget(self) -> bool:
        """From then on the result is approximate, and cycles that only reproduce Kueue's timing are left out."""
        return bool(self.snapshot.search_budget and self.snapshot.search_budget.is_exceeded)

    def stop_targets(self) -> None:
        """Stop one target if targets were evicted since the last call, and otherwise all of them.

        Kueue decides again whenever a target stops, which can add another.
        """
        keys = list(self._stopping_targets)
        first_keys = keys[-1:] if self.stop_order is StopOrder.LATEST_FIRST else keys[:1]
        # A target that is readmitted and evicted again must not keep the others from ever stopping.
        stops_one = self._has_new_targets and self._stopped_keys.isdisjoint(first_keys) and not self.exceeds_budget
        for key in first_keys if stops_one and self.stop_order is not StopOrder.TOGETHER else keys:
            self._stopped_keys.add(key)
            self._release_target(self._stopping_targets.pop(key))
        self._has_new_targets = False
        for queue in self.queues.values():
            queue.may_have_head |= queue.strict_fifo

    def resume_scan(self, queue_name: str, workload_key: str, first_flavor_indexes: tuple[int, ...]) -> None:
        """Set the flavor at which each resource group of the Workload begins its next attempt."""
        self._scans[workload_key] = _Scan(first_flavor_indexes, self._cycle_count, self._generations[queue_name])

    def advance_generation(self, queue_name: str) -> None:
        """Record that the ClusterQueue's quota has changed or that it has released some, which can restart scans."""
        self._generations[queue_name] += 1

    def _pop_scan_position(self, workload: WorkloadInfo) -> tuple[int, ...]:
        """Return the `first_flavor_indexes` of this attempt, unless Kueue's `lastAssignmentOutdated` drops them."""
        if (scan := self._scans.pop(workload.key, None)) is None:
            return ()
        is_preserved = Feature.PRESERVE_SCAN_PROGRESS in self._features and self._cycle_count - scan.cycle <= 1
        return (
            scan.flavor_indexes if is_preserved or scan.generation == self._generations[workload.cluster_queue] else ()
        )

    def _release_target(self, workload: WorkloadInfo) -> None:
        self.snapshot.remove_workload(workload)
        self._has_released_quota = True
        self.advance_generation(workload.cluster_queue)
        pending = self._prepare_requeue(replace(workload, usage=Usage(), evicted=False))
        if pending and pending.request and pending.cluster_queue in self.queues:
            self.queues[pending.cluster_queue].push_workload(pending)

    def run_until_idle(
        self, should_stop: Callable[[], bool] = lambda: False, assignments: AssignmentCache | None = None
    ) -> Iterator[Entry]:
        """Run cycles until none can admit or preempt, and yield each attempt.

        A preemption loop also ends it, and so does `should_stop`, which is called after each cycle. `assignments` is a
        cache for the initial snapshot.
        """
        eviction_counts: Counter[str] = Counter()
        seen_states: set[tuple[tuple[str, tuple[int, ...]], ...]] = set()
        assignments = {} if assignments is None else assignments
        if self._has_released_quota:
            self.requeue_inadmissible()
        while True:
            entries = self.schedule(assignments)
            yield from entries
            if should_stop():
                return
            for entry in entries:
                if entry.status == Status.PREEMPTING:
                    eviction_counts.update(target.key for target in entry.assignment.preemption.targets)
                    if any(eviction_counts[item.key] >= MAX_EVICTIONS for item in entry.assignment.preemption.targets):
                        self.looping_keys = {key for key, count in eviction_counts.items() if count > 1}
                        while self._stopping_targets:
                            self.stop_targets()
                        return
                if entry.status in (Status.ADMITTED, Status.PREEMPTING):
                    seen_states.clear()
                    assignments = {}
            # StrictFIFO heads and skipped entries are retried forever, so idle means that an attempt repeats.
            state = tuple((entry.workload.key, entry.assignment.next_flavor_indexes) for entry in entries)
            is_stop_due = self._stopping_targets and (len(seen_states) >= _MAX_CYCLES_PER_STOP or self.exceeds_budget)
            if not (is_stop_due or state in seen_states or all(map(self._would_repeat, entries))):
                seen_states.add(state)
            elif self._stopping_targets and not (self.retries_before_stops and self._has_released_quota):
                self.stop_targets()
                seen_states.clear()
                assignments = {}
            elif self._has_released_quota:
                # Kueue batches this, so evicted Workloads and preemptors are attempted before the inadmissible ones.
                self.requeue_inadmissible()
                seen_states.clear()
            else:
                return

    def _would_repeat(self, entry: Entry) -> bool:
        """Return whether the next cycle would make the same failed attempt for the entry's queue."""
        if entry.status in (Status.PREEMPTING, Status.AWAITING_TARGETS):
            return not entry.is_retry
        return (
            entry.status == Status.INADMISSIBLE
            and not (entry.assignment.next_flavor_indexes or entry.is_retry)
            and self.queues[entry.workload.cluster_queue].strict_fifo
        )

    def schedule(self, assignments: AssignmentCache | None = None) -> list[Entry]:
        """Run one cycle, and return its entries. The admissible ones are in the order of their processing."""
        # 1. Take the head of each ClusterQueue, and nominate it against the same snapshot.
        heads = [head for queue in self.queues.values() if queue.may_have_head and (head := queue.pop_head())]
        if not heads:
            return []
        assignments = {} if assignments is None else assignments
        self._cycle_count += 1
        nominated = []
        for head in heads:
            first_indexes = self._pop_scan_position(head)
            if (assignment := assignments.get((head.key, first_indexes))) is None:
                assignment = assignments[head.key, first_indexes] = get_assignment(self.snapshot, head, first_indexes)
            nominated.append(Entry(head, assignment, any(first_indexes)))
        # 2. Decide which of them get the quota.
        entries = self._process_entries(nominated)
        # 3. Admit, requeue the others, and evict the targets.
        for entry in entries:
            if entry.status == Status.ADMITTED:
                self.now += _TICK
                entry.workload = replace(entry.workload, usage=entry.assignment.usage, reserved_at=self.now)
                self.snapshot.add_workload(entry.workload)
                if self.snapshot.ledger:
                    self.snapshot.ledger.add_penalty(entry.workload.local_queue, entry.assignment.usage.quota)
                if self._is_preemptor(entry):
                    self.queues[entry.workload.cluster_queue].preemptor_key = ""
            else:
                self._requeue_entry(entry)
                if entry.status == Status.PREEMPTING:
                    self._evict_targets(entry)
        return entries

    def _process_entries(self, nominated: list[Entry]) -> list[Entry]:
        """Process the entries in order. Each sees what the earlier ones took or reserved.

        Those after the last admissible entry can affect none, and so are not ordered.
        """
        admissible_count = sum(entry.assignment.is_admissible for entry in nominated)
        if not admissible_count:
            return nominated
        entries: dict[str, Entry] = {}  # by ClusterQueue
        targets = CycleTargets(self.snapshot)
        reservations: list[tuple[Entry, Usage]] = []
        for entry in self.order_entries(nominated):
            entries[entry.workload.cluster_queue] = entry
            admissible_count -= entry.assignment.is_admissible
            usage = self._process_entry(entry, targets)
            if not usage and entry.status == Status.SKIPPED:
                entry.reserving_heads = self._find_reserving_heads(entry, reservations)
            if not admissible_count:
                break
            if usage:
                targets.add_usage(entry.workload.cluster_queue, usage)
                reservations.append((entry, usage))
        for entry, usage in reservations:
            self.snapshot.remove_usage(entry.workload.cluster_queue, usage)
        return [*entries.values(), *(entry for entry in nominated if entry.workload.cluster_queue not in entries)]

    def _evict_targets(self, entry: Entry) -> None:
        preemption = entry.assignment.preemption
        targets = tuple(target for target in preemption.targets if target.key not in self._stopping_targets)
        if not targets:
            entry.status = Status.AWAITING_TARGETS
            return
        entry.assignment = entry.assignment._replace(preemption=preemption._replace(targets=targets))
        self._has_new_targets = True
        for target in targets:
            evicted = self._stopping_targets[target.key] = replace(target, evicted=True)
            self.snapshot.workloads[target.cluster_queue][target.key] = evicted

    def _process_entry(self, entry: Entry, cycle_targets: CycleTargets) -> Usage | None:
        """Set the entry's status, and return the usage that it keeps from later entries of the cycle."""
        if entry.assignment.is_admissible:
            entry.is_deferred = self._update_assignment(entry, cycle_targets)
            if entry.is_deferred:
                entry.status = Status.SKIPPED
                return entry.assignment.usage
        assignment = entry.assignment
        if assignment.mode == Mode.NO_FIT:
            return None
        if not assignment.is_admissible:
            return self._get_unreclaimable_usage(entry)
        targets = assignment.preemption.targets
        if cycle_targets.has_any(targets) or not all(self._check_fit(entry, cycle_targets)):
            entry.status = Status.SKIPPED
            return None
        cycle_targets.add_targets(targets)
        entry.status = Status.PREEMPTING if targets else Status.ADMITTED
        return assignment.usage if Feature.SIMULATE_TARGET_REMOVAL in self._features else _get_net_usage(assignment)

    def _find_reserving_heads(self, entry: Entry, reservations: list[tuple[Entry, Usage]]) -> tuple[WorkloadInfo, ...]:
        reservations = [(other, usage) for other, usage in reservations if other.status == Status.INADMISSIBLE]
        if not reservations:
            return ()
        tree = self.snapshot.tree
        node = tree.queues[entry.workload.cluster_queue]
        lacking = {
            item for item, amount in entry.assignment.usage.quota if amount > tree.get_available_quota(node, item)
        }
        heads = (
            other.workload
            for other, usage in reservations
            if any(amount and item in lacking for item, amount in usage.quota)
        )
        return tuple(islice(heads, _MAX_RESERVING_HEADS))

    def _update_assignment(self, entry: Entry, cycle_targets: CycleTargets) -> bool:
        """Kueue's `updateAssignmentIfNeeded`. Return whether the entry fits once the cycle's targets have stopped."""
        assignment = entry.assignment
        overlaps = Feature.RECOMPUTE_ON_TARGET_OVERLAP in self._features and cycle_targets.has_any(
            assignment.preemption.targets
        )
        lost_nodes = (
            assignment.usage.topology
            and Feature.TAS_RECOMPUTE_WITHIN_CYCLE in self._features
            and self._check_fit(entry, cycle_targets) == (True, False)
        )
        if not (overlaps or lost_nodes) or not (request := entry.workload.request):
            return False

        def pin_flavors(groups: tuple[ResourceGroupRequest, ...]) -> tuple[ResourceGroupRequest, ...]:
            return tuple(
                replace(group, flavors=(flavor,)) for group, flavor in zip(groups, assignment.flavors, strict=False)
            )

        pinned = replace(request, groups=pin_flavors(request.groups), min_groups=pin_flavors(request.min_groups))
        with self.snapshot.simulate_removal(cycle_targets.workloads.values() if overlaps else ()):
            recomputed = get_assignment(self.snapshot, replace(entry.workload, request=pinned))
        entry.assignment = recomputed._replace(next_flavor_indexes=assignment.next_flavor_indexes)
        return overlaps and recomputed.mode == Mode.FIT

    def _check_fit(self, entry: Entry, cycle_targets: CycleTargets) -> tuple[bool, bool]:
        assignment, queue_name = entry.assignment, entry.workload.cluster_queue
        if Feature.SIMULATE_TARGET_REMOVAL not in self._features:
            return cycle_targets.check_fit(queue_name, _get_net_usage(assignment), ())
        return cycle_targets.check_fit(queue_name, assignment.usage, assignment.preemption.targets)

    def _get_unreclaimable_usage(self, entry: Entry) -> Usage | None:
        """Kueue's `resourcesToReserve`: a head that cannot preempt keeps borrowers from quota it could not reclaim."""
        tree, queue_name = self.snapshot.tree, entry.workload.cluster_queue
        can_always_reclaim = tree.specs[queue_name].preemption.reclaim_within_cohort == "Any"
        if can_always_reclaim and Feature.LEND_RECLAIMABLE_QUOTA in self._features and not self._has_precedence(entry):
            return None
        node, quota = tree.queues[queue_name], []
        for flavor_resource, amount in entry.assignment.usage.quota:
            unused, limit = tree.get_unused_quota(node, flavor_resource), node.quotas[flavor_resource].borrowing_limit
            if not entry.assignment.borrowing:
                amount = max(0, min(amount, unused))
            elif limit is not None:
                amount = min(amount, unused + limit)
            if amount:
                quota.append((flavor_resource, amount))
        topology = reserve_topology(self.snapshot, entry.assignment).usage.topology
        return Usage(tuple(quota), topology) if quota or topology else None

    def _requeue_entry(self, entry: Entry) -> None:
        queue, next_indexes = self.queues[entry.workload.cluster_queue], entry.assignment.next_flavor_indexes
        if entry.status == Status.PREEMPTING or entry.is_deferred:
            queue.push_preemptor(entry.workload, is_sticky=Feature.STICKY_PREEMPTOR in self._features)
            return
        is_skipped = entry.status == Status.SKIPPED
        if next_indexes and (not is_skipped or Feature.PRESERVE_SCAN_PROGRESS in self._features):
            self.resume_scan(entry.workload.cluster_queue, entry.workload.key, next_indexes)
        if is_skipped or next_indexes or queue.strict_fifo:
            queue.push_workload(entry.workload)
            if not (is_skipped or next_indexes or entry.is_retry) and self._awaits_released_quota(entry):
                queue.may_have_head = False
        else:
            queue.mark_inadmissible(entry.workload)

    def _awaits_released_quota(self, entry: Entry) -> bool:
        """Return whether a StrictFIFO head can neither start nor keep quota from others until a target stops."""
        budget = self.snapshot.search_budget
        if not (budget and budget.is_exceeded) or budget.is_exempt(entry.workload.key):
            return False
        return entry.assignment.mode == Mode.NO_FIT or self._get_unreclaimable_usage(entry) is None

    def requeue_inadmissible(self) -> None:
        self._has_released_quota = False
        for queue in self.queues.values():
            queue.requeue_inadmissible()

    def order_entries(self, entries: list[Entry]) -> Iterable[Entry]:
        if len(entries) < 2:
            return entries
        is_fair_sharing = bool(self.snapshot.config.fair_sharing_strategies)
        if is_fair_sharing and Feature.HIERARCHICAL_FAIR_SHARING in self._features:
            return self._iter_by_share(entries)

        def rank_entry(entry: Entry) -> tuple[object, ...]:
            queue = self.snapshot.tree.queues[entry.workload.cluster_queue]
            share = self._compute_share_with(queue, entry).rank if is_fair_sharing else ()
            return not self._has_precedence(entry), entry.assignment.borrowing, share, *self._get_tie_break(entry)

        return sorted(entries, key=rank_entry)

    def _is_preemptor(self, entry: Entry) -> bool:
        return self.queues[entry.workload.cluster_queue].preemptor_key == entry.workload.key

    def _has_precedence(self, entry: Entry) -> bool:
        return Feature.PRIORITIZE_PREEMPTORS in self._features and self._is_preemptor(entry)

    def _compute_share_with(self, node: ResourceNode, entry: Entry) -> Share:
        tree, queue_name, quota = self.snapshot.tree, entry.workload.cluster_queue, entry.assignment.usage.quota
        return compute_share_with(tree, node, queue_name, quota, self._features)

    def _get_tie_break(self, entry: Entry) -> tuple[int, Timestamp]:
        sorts_by_priority = Feature.PRIORITY_SORTING_WITHIN_COHORT in self._features
        return -entry.workload.priority if sorts_by_priority else 0, entry.workload.queued_at

    def _iter_by_share(self, entries: list[Entry]) -> Iterator[Entry]:
        """Kueue's `fairSharingIterator`: before each entry, a tournament from the queues up to the root.

        Kueue repeats the whole tournament. An entry changes only the shares above it, so only those rounds rerun.
        """
        tree = self.snapshot.tree
        # An entry that cannot fit takes nothing, but can still win a round for its cohort.
        heads = {tree.queues[entry.workload.cluster_queue]: entry for entry in entries}
        *_, root = next(iter(heads)).iter_path_to_root()
        prefers_non_borrowing = Feature.FAIR_SHARING_PRIORITIZE_NON_BORROWING in self._features

        def rank_entry(child: ResourceNode, entry: Entry) -> tuple[object, ...]:
            share = self._compute_share_with(child, entry)
            if Feature.NON_BORROWING_PER_SUBTREE in self._features:
                borrows = any(amount and item in share.borrowed for item, amount in entry.assignment.usage.quota)
            else:
                borrows = entry.assignment.borrowing > 0
            is_demoted = prefers_non_borrowing and borrows
            return not self._has_precedence(entry), is_demoted, share.rank, *self._get_tie_break(entry)

        contenders: dict[ResourceNode, list[ResourceNode]] = defaultdict(list)  # by cohort: its children with a head
        for node in heads:
            while node.parent:
                contenders[node.parent].append(node)
                if len(contenders[node.parent]) > 1:
                    break
                node = node.parent
        # By cohort: a heap of the winners of its children, each with its rank and the child's index.
        rounds: dict[ResourceNode, list[tuple[tuple[object, ...], int, Entry]]] = {}

        def enter_round(parent: ResourceNode, child: ResourceNode, entry: Entry) -> None:
            heap = rounds.setdefault(parent, [])
            has_rival = len(contenders[parent]) > 1
            rank = rank_entry(child, entry) if has_rival else ()
            heapq.heappush(heap, (rank, child.index, entry))

        for parent in sorted(contenders, key=attrgetter("height")):
            for child in contenders[parent]:
                enter_round(parent, child, heads[child] if child.is_queue else rounds[child][0][2])
        winner: Entry | None = rounds[root][0][2]
        while winner:
            yield winner
            path, winner = tree.queues[winner.workload.cluster_queue].iter_path_to_root(), None
            for child, parent in pairwise(path):
                heap = rounds[parent]
                heapq.heappop(heap)
                if winner:
                    enter_round(parent, child, winner)
                winner = heap[0][2] if heap else None
