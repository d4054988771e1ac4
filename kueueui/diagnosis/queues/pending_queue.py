"""The jobs of one ClusterQueue: pending jobs in order, quota holders, and jobs that target it but are not queued."""

import bisect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import compress, count
from operator import not_

from kueueui.diagnosis.queues.usage_order import iter_by_usage
from kueueui.diagnosis.queues.usage_summary import HolderIndex
from kueueui.records.base import MilliQuantity
from kueueui.records.job_diagnosis import JobDiagnosis, ResourceGroupRequest, WaitReasons
from kueueui.records.queues import PendingOrder
from kueueui.scheduler.queue_order import QueueOrder, get_queue_order
from kueueui.scheduler.quota_bounds import EMPTY_REQUEST, find_smallest_groups
from kueueui.scheduler.usage_ledger import LocalQueueKey, UsageLedger

# Above this number of added jobs, the whole queue is sorted instead of inserting each job.
_MAX_INSERTIONS = 64
# A longer queue changes too often for its smallest requests to be worth finding. Its classes are large anyway.
_MAX_JOBS_FOR_SMALLEST_REQUESTS = 500


@dataclass(frozen=True, eq=False)
class EquivalenceClass:
    """The wait reasons and request lower bound that many pending jobs share, so that a scan can skip them together.

    Instances are interned and compared by identity.
    """

    wait_reasons: WaitReasons
    lower_bound: tuple[ResourceGroupRequest, ...]  # empty for a job that a scan must never skip


_intern_equivalence_class = lru_cache(maxsize=4096)(EquivalenceClass)


def _round_down_quantity(resource: str, quantity: MilliQuantity) -> MilliQuantity:
    """Return a coarse lower bound for `quantity`, to keep the number of equivalence classes small.

    Extended resources stay exact: they have few distinct quantities, and are usually the scarce resource.
    """
    if "/" in resource or not quantity:
        return quantity
    if resource == "cpu":
        return 1 << ((quantity.bit_length() - 1) // 2 * 2)  # a power of 4
    return 1


def _compute_lower_bound(diagnosis: JobDiagnosis) -> tuple[ResourceGroupRequest, ...]:
    request = diagnosis.workload_request
    if not request or not request.feasible or diagnosis.inadmissible:
        return ()
    return tuple(
        ResourceGroupRequest(
            "",
            tuple([(resource, _round_down_quantity(resource, quantity)) for resource, quantity in group.requests]),
            group.flavors,
        )
        for group in request.min_groups or request.groups
    )


def _get_equivalence_class(diagnosis: JobDiagnosis) -> EquivalenceClass:
    return _intern_equivalence_class(diagnosis.wait_reasons, _compute_lower_bound(diagnosis))


class PendingQueue:
    """The unfinished jobs of one ClusterQueue. Call `update_order` after adding or removing jobs."""

    def __init__(self) -> None:
        self.keys: list[str] = []  # head first; "" at the position of an unread Workload
        self.equivalence_classes: dict[str, EquivalenceClass] = {}  # by key
        self.holder_index = HolderIndex()
        self.holders: Mapping[str, JobDiagnosis] = self.holder_index.diagnoses  # by key
        self.unqueued_keys: set[str] = set()  # jobs that target this ClusterQueue but are not pending in it
        self._sorted_entries: list[QueueOrder] = []
        self._sorted_keys: list[str] = []  # parallel to `_sorted_entries`
        self._sorted_classes: list[EquivalenceClass] = []  # likewise; a list is read much faster than a large dict
        self._added_entries: dict[str, QueueOrder] = {}  # by key; merged into `_sorted_entries` by `update_order`
        self._entries_changed = False
        self._classes_changed = False  # `_sorted_classes` is outdated
        self._order_arguments: tuple[PendingOrder | None, tuple[str, ...]] = None, ()  # of the last `update_order`
        # If `keys` is ordered by usage: each job's LocalQueue by key, in the order that applies at equal usage.
        self._local_queues: dict[str, LocalQueueKey] = {}
        self._smallest_requests: list[ResourceGroupRequest] | None = None  # until a job without quota changes

    def __len__(self) -> int:
        return len(self._sorted_entries)

    @property
    def is_empty(self) -> bool:
        return not (self._sorted_entries or self._added_entries or self.holders or self.unqueued_keys)

    def remove_job(self, diagnosis: JobDiagnosis) -> None:
        if diagnosis.workload_request:
            self._smallest_requests = None
        if diagnosis.phase == "queued":
            if not self._added_entries.pop(diagnosis.key, None):
                index = bisect.bisect_left(self._sorted_entries, get_queue_order(diagnosis))
                del self._sorted_entries[index], self._sorted_keys[index], self._sorted_classes[index]
            del self.equivalence_classes[diagnosis.key]
            self._entries_changed = True
        elif diagnosis.key in self.holders:
            self.holder_index.remove_holder(diagnosis.key)
        self.unqueued_keys.discard(diagnosis.key)

    def add_job(self, diagnosis: JobDiagnosis) -> None:
        if diagnosis.workload_request:
            self._smallest_requests = None
        if diagnosis.phase == "queued":
            self._added_entries[diagnosis.key] = get_queue_order(diagnosis)
            self.equivalence_classes[diagnosis.key] = _get_equivalence_class(diagnosis)
            self._entries_changed = True
        elif diagnosis.phase == "reserved":
            self.holder_index.add_holder(diagnosis)
        elif diagnosis.workload_request:
            self.unqueued_keys.add(diagnosis.key)

    def update_class(self, diagnosis: JobDiagnosis) -> None:
        """Record the new request of a pending job that keeps its position."""
        self.equivalence_classes[diagnosis.key] = _get_equivalence_class(diagnosis)
        self._smallest_requests, self._classes_changed = None, True

    def set_wait_reasons(self, diagnosis: JobDiagnosis, wait_reasons: WaitReasons) -> None:
        if previous := self.equivalence_classes.get(diagnosis.key):
            index = bisect.bisect_left(self._sorted_entries, get_queue_order(diagnosis))
            updated = _intern_equivalence_class(wait_reasons, previous.lower_bound)
            self.equivalence_classes[diagnosis.key] = self._sorted_classes[index] = updated

    def get_smallest_requests(self, diagnoses: Mapping[str, JobDiagnosis]) -> Sequence[ResourceGroupRequest]:
        """Return a few requests such that, if none of them fits, no pending or unqueued job does."""
        if len(self.equivalence_classes) + len(self.unqueued_keys) > _MAX_JOBS_FOR_SMALLEST_REQUESTS:
            return [EMPTY_REQUEST]
        if self._smallest_requests is None:
            requests = (diagnoses[key].workload_request for key in (*self.equivalence_classes, *self.unqueued_keys))
            self._smallest_requests = find_smallest_groups(item for item in requests if item and item.feasible)
        return self._smallest_requests

    def iter_keys_excluding(
        self, excluded_classes: set[EquivalenceClass], ledger: UsageLedger | None = None
    ) -> Iterator[str]:
        """Return an iterator over the non-empty `keys` whose class is not in `excluded_classes`.

        The caller may modify `excluded_classes` while iterating. Only C-level iterators are used, so that an excluded
        key executes no Python bytecode. If the caller adds penalties to `ledger`, they reorder the remaining keys.
        """
        if ledger and self._local_queues:
            keys = iter_by_usage(self._local_queues.items(), ledger)
            return (key for key in keys if self.equivalence_classes[key] not in excluded_classes)
        classes = map(self.equivalence_classes.get, self.keys) if any(self._order_arguments) else self._sorted_classes
        indexes = compress(count(), map(not_, map(excluded_classes.__contains__, classes)))
        return filter(None, map(self.keys.__getitem__, indexes))

    def update_order(
        self,
        diagnoses: Mapping[str, JobDiagnosis],
        reported_order: PendingOrder | None,
        front_keys: tuple[str, ...],
        ledger: UsageLedger | None = None,
    ) -> bool:
        """Recompute `keys`, and return whether it changed.

        Kueue's `reported_order` is used if given. Otherwise the usage in `ledger` decides, and then `front_keys`.
        """
        if self._classes_changed:
            self._sorted_classes = list(map(self.equivalence_classes.__getitem__, self._sorted_keys))
            self._classes_changed = False
        is_unchanged = not self._entries_changed and self._order_arguments == (reported_order, front_keys)
        if is_unchanged and not (ledger or self._local_queues):
            return False
        self._merge_added_entries()
        self._entries_changed = False
        self._order_arguments = reported_order, front_keys
        keys = self._sorted_keys.copy()
        if reported_order:
            unmatched = {(diagnoses[key].namespace, diagnoses[key].workload): key for key in keys}
            keys = [unmatched.pop(workload, "") for workload in reported_order.workloads]
            keys += unmatched.values()
        elif front_keys:
            keys.sort(key=lambda key: key not in front_keys)
        self._local_queues = {}
        if ledger and not reported_order:
            self._local_queues = {key: (diagnoses[key].namespace, diagnoses[key].local_queue) for key in keys}
            usages = {local_queue: ledger.get_usage(local_queue) for local_queue in set(self._local_queues.values())}
            keys.sort(key=lambda key: usages[self._local_queues[key]])
        changed = keys != self.keys
        self.keys = keys
        return changed

    def _merge_added_entries(self) -> None:
        if len(self._added_entries) > _MAX_INSERTIONS:
            self._sorted_entries = sorted([*self._sorted_entries, *self._added_entries.values()])
            self._sorted_keys = [entry[-1] for entry in self._sorted_entries]
            self._sorted_classes = list(map(self.equivalence_classes.__getitem__, self._sorted_keys))
        else:
            for entry in self._added_entries.values():
                index = bisect.bisect_left(self._sorted_entries, entry)
                self._sorted_entries.insert(index, entry)
                self._sorted_keys.insert(index, entry[-1])
                self._sorted_classes.insert(index, self.equivalence_classes[entry[-1]])
        self._added_entries = {}
