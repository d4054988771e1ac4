"""Computes wait reasons by scanning a ClusterQueue's pending jobs in Kueue's order.

Available quota is assigned to the jobs that fit, head first. A job far from the head therefore has insufficient quota
even between one job's completion and the next admission. This matches what Kueue will do, and avoids rewriting that
job's verdict.

Available quota only decreases during a scan. Once a job's wait reasons are unchanged and the lower bound of its
EquivalenceClass does not fit, all later jobs of that class are skipped. Once not even the queue's smallest requests
fit, so are all classes with those wait reasons.
"""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import islice

from msgspec.structs import astuple, replace

from kueueui.diagnosis.queues.pending_queue import EquivalenceClass, PendingQueue
from kueueui.records.base import FlavorResource, MilliQuantity
from kueueui.records.job_diagnosis import JobDiagnosis, ResourceGroupRequest, WaitReasons, WorkloadRequest
from kueueui.scheduler.flavor_assigner import Assignment, Mode, get_final_assignment
from kueueui.scheduler.queue_order import get_queue_order
from kueueui.scheduler.quota_bounds import find_shortfalls
from kueueui.scheduler.snapshot import Snapshot, Usage, build_workload_info
from kueueui.scheduler.usage_ledger import UsageLedger

type WaitReasonsUpdate = tuple[JobDiagnosis, WaitReasons]

# With more blocked jobs than this, the resources that pending jobs wait for count as unavailable to all of them.
_BLOCKED_JOB_THRESHOLD = 100
# The number of pending jobs that are examined to find those resources.
_BACKLOG_SAMPLE_SIZE = 100
# Integers, because enum member lookup is slow in the scan loop.
_FITS, _INSUFFICIENT_QUOTA, _TOPOLOGY_FULL, _INFEASIBLE = _FIT_RESULTS = range(4)

# Equal WaitReasons are one object, so that they can be compared by identity. Always pass every field positionally:
# the cache treats different call forms as different keys.
_intern_wait_reasons: Callable[..., WaitReasons] = cache(WaitReasons)


@cache
def get_interned_reasons(reasons: WaitReasons) -> WaitReasons:
    return _intern_wait_reasons(*astuple(reasons))


@dataclass(frozen=True)
class ScanContext:
    """The inputs of a scan, other than the jobs."""

    queue_name: str
    strict_fifo: bool
    available: Mapping[FlavorResource, MilliQuantity]
    build_snapshot: Callable[[], Snapshot]  # without preemption candidates
    max_preemptors: int  # how many of the jobs that do not fit are scheduled with preemption
    preemptor_uids: Container[str]  # the Workloads whose victims are being evicted
    admission_blocked: bool  # by waitForPodsReady.blockAdmission
    admission_stuck: bool  # blocked by a job that has a blocking cause
    ledger: UsageLedger | None = None  # with usage-based admission; the scan mutates it


class QueueScan:
    """The result of scanning one ClusterQueue as if no other queue in its cohort had pending jobs."""

    def __init__(self, context: ScanContext, queue: PendingQueue, diagnoses: Mapping[str, JobDiagnosis]) -> None:
        self.head: JobDiagnosis | None = None  # StrictFIFO only: the first job that does not fit
        self.blocked_head: JobDiagnosis | None = None  # StrictFIFO only: the first job that can never fit
        self.nominated: list[JobDiagnosis] = []  # the jobs that would be admitted
        self.contenders: list[JobDiagnosis] = []  # in queue order: those, the head and the possible preemptors
        self.has_full_topology = False  # for some job that has quota
        self._context = context
        self._is_saturated = True  # `_is_over_max_available` has rejected every feasible job
        self._may_exclude_all = True  # the smallest requests have not been compared with the present `_available`
        self._assignments: dict[WorkloadRequest, Assignment] = {}  # valid until quota is reserved
        self._available = dict(context.available)
        self._max_available_cache: dict[tuple[str, ...], dict[str, MilliQuantity]] = {}  # by eligible flavors
        self._front: list[WaitReasonsUpdate] = []  # the nominated jobs and the head
        self.updates = list(self._scan_jobs(queue, diagnoses))  # the changed wait reasons of all other jobs
        # The tracker retains each scan, so release what only the scan loop needs.
        self.__dict__.pop("_snapshot", None)
        self._assignments.clear()

    def is_valid_for(
        self,
        available: Mapping[FlavorResource, MilliQuantity],
        queue: PendingQueue,
        diagnoses: Mapping[str, JobDiagnosis],
    ) -> bool:
        """Return True only if a scan with `available`, and no other change, would have the same result."""
        if not self._is_saturated:
            return False
        self._available = dict(available)
        self._max_available_cache.clear()
        return self._rejects_smallest_requests(queue, diagnoses)

    def resolve_front(self, skipped: Mapping[str, bool]) -> tuple[list[WaitReasonsUpdate], JobDiagnosis | None]:
        """Return the final wait reasons of the nominated jobs and the head, and the final head.

        `skipped` has the keys of the jobs that are not admitted, each with whether it lacks nodes rather than quota.
        """
        updates, head = [], None
        skipped_keys = {diagnosis.key for diagnosis in self.nominated if diagnosis.key in skipped}
        for diagnosis, reasons in self._front:
            if head or diagnosis.key in skipped_keys:
                is_skipped = diagnosis.key in skipped_keys and head is None
                topology_full = reasons.topology_full or (is_skipped and skipped[diagnosis.key])
                insufficient_quota = reasons.insufficient_quota or (is_skipped and not topology_full)
                behind_head, head_blocked = head is not None, False
                waiting_for_pods_ready = reasons.waiting_for_pods_ready and self._context.admission_stuck
                reasons = _intern_wait_reasons(
                    insufficient_quota,
                    behind_head,
                    head_blocked,
                    reasons.preempting,
                    waiting_for_pods_ready,
                    topology_full,
                    False,
                )
                if head is None and self._context.strict_fifo:
                    head = diagnosis
            updates.append((diagnosis, reasons))
        return updates, head or self.head

    def resolve_looping_front(self, head: JobDiagnosis) -> tuple[list[WaitReasonsUpdate], JobDiagnosis]:
        """Like `resolve_front`, when Kueue attempts `head` in every cycle and no job ahead of it fits."""
        updates = []
        for diagnosis, reasons in self._front:
            is_head = diagnosis.key == head.key
            reasons = replace(
                reasons,
                insufficient_quota=is_head or reasons.insufficient_quota,
                behind_head=not is_head,
                waiting_for_pods_ready=reasons.waiting_for_pods_ready and self._context.admission_stuck,
                has_looping_head=True,
            )
            updates.append((diagnosis, get_interned_reasons(reasons)))
        return updates, head

    def _scan_jobs(self, queue: PendingQueue, diagnoses: Mapping[str, JobDiagnosis]) -> Iterator[WaitReasonsUpdate]:
        strict_fifo, preemptor_uids = self._context.strict_fifo, self._context.preemptor_uids
        remaining_preemptors = 0 if strict_fifo else self._context.max_preemptors
        ineligible = [diagnoses[key] for key in queue.unqueued_keys]
        excluded_classes: set[EquivalenceClass] = set()  # cannot fit, and already have the matching wait reasons
        reasons_by_fit = [self._get_wait_reasons(fit, is_nominated=fit == _FITS) for fit in _FIT_RESULTS]
        for key in queue.iter_keys_excluding(excluded_classes, self._context.ledger):
            diagnosis = diagnoses[key]
            if diagnosis.inadmissible:
                ineligible.append(diagnosis)
                continue
            fit = self._check_fit(diagnosis, reserve=True)
            reasons = reasons_by_fit[fit]
            if self.head is None and (strict_fifo or fit == _FITS):
                self.contenders.append(diagnosis)
            elif remaining_preemptors and fit != _INFEASIBLE:
                self.contenders.append(diagnosis)
                remaining_preemptors -= 1
            if preemptor_uids and diagnosis.workload_uid in preemptor_uids:
                reasons = self._get_wait_reasons(
                    fit, behind_head=self.head is not None, head_blocked=self.blocked_head is not None, preempting=True
                )
            if self.head is None and (strict_fifo or fit == _FITS):
                self._front.append((diagnosis, reasons))
                if fit == _FITS:
                    self.nominated.append(diagnosis)
            elif reasons is not diagnosis.wait_reasons:
                yield diagnosis, reasons
            elif fit == _INSUFFICIENT_QUOTA and not preemptor_uids and not remaining_preemptors:
                equivalence_class = queue.equivalence_classes[key]
                if self._is_over_max_available(equivalence_class.lower_bound):
                    excluded_classes.add(equivalence_class)
                if self._may_exclude_all and self._rejects_smallest_requests(queue, diagnoses):
                    classes = queue.equivalence_classes.values()
                    excluded_classes.update(
                        [item for item in classes if item.lower_bound and item.wait_reasons == reasons]
                    )
                self._may_exclude_all = False
            if strict_fifo and fit != _FITS and self.blocked_head is None:
                head_blocked = fit == _INFEASIBLE and diagnosis.workload_request is not None
                if head_blocked or self.head is None:
                    self.head = self.head or diagnosis
                    self.blocked_head = diagnosis if head_blocked else None
                    # The jobs behind this one get different wait reasons, so no class stays excluded.
                    reasons_by_fit = [
                        self._get_wait_reasons(result, behind_head=True, head_blocked=head_blocked)
                        for result in _FIT_RESULTS
                    ]
                    excluded_classes.clear()
                    self._may_exclude_all = True

        blocked: list[JobDiagnosis] = []
        waiting: list[JobDiagnosis] = []
        for diagnosis in ineligible:
            if diagnosis.causes and diagnosis.causes[0].blocks:
                blocked.append(diagnosis)
            else:
                waiting.append(diagnosis)
        yield from self._scan_ineligible_jobs(waiting)
        if len(blocked) > _BLOCKED_JOB_THRESHOLD:
            self._reserve_for_backlog(queue, diagnoses)
        yield from self._scan_ineligible_jobs(blocked)

    def _scan_ineligible_jobs(self, diagnoses: Iterable[JobDiagnosis]) -> Iterator[WaitReasonsUpdate]:
        """Check unqueued and inadmissible jobs against the remaining quota, without reserving any of it."""
        head_order = get_queue_order(self.head) if self.head else None
        blocked_head_order = get_queue_order(self.blocked_head) if self.blocked_head else None
        for diagnosis in diagnoses:
            order = get_queue_order(diagnosis)
            reasons = self._get_wait_reasons(
                self._check_fit(diagnosis, reserve=False),
                behind_head=head_order is not None and head_order < order,
                head_blocked=blocked_head_order is not None and blocked_head_order < order,
            )
            if reasons is not diagnosis.wait_reasons:
                yield diagnosis, reasons

    def _reserve_for_backlog(self, queue: PendingQueue, diagnoses: Mapping[str, JobDiagnosis]) -> None:
        """Set the available quota to 0 for each flavor resource that the first pending jobs wait for.

        Otherwise every small release of quota would change the verdicts of thousands of blocked jobs that cannot
        use it.
        """
        nominated_keys = {diagnosis.key for diagnosis in self.nominated}
        backlog = (
            diagnoses[key].workload_request
            for key in queue.keys
            if key and key not in nominated_keys and queue.equivalence_classes[key].lower_bound
        )
        scarce = {
            flavor_resource: self._available[flavor_resource]
            for request in islice(backlog, _BACKLOG_SAMPLE_SIZE)
            if request
            for _, flavor_resource, _ in find_shortfalls(request.groups, self._available)
            if self._available.get(flavor_resource)
        }
        if scarce:
            self._add_usage(Usage(tuple(scarce.items())))

    def _get_wait_reasons(
        self,
        fit: int,
        *,
        behind_head: bool = False,
        head_blocked: bool = False,
        preempting: bool = False,
        is_nominated: bool = False,
    ) -> WaitReasons:
        admission_blocked = self._context.admission_stuck or (self._context.admission_blocked and is_nominated)
        insufficient_quota = fit == _INSUFFICIENT_QUOTA
        behind_head = behind_head or head_blocked
        waiting_for_pods_ready = admission_blocked and fit != _INFEASIBLE
        topology_full = fit == _TOPOLOGY_FULL
        return _intern_wait_reasons(
            insufficient_quota, behind_head, head_blocked, preempting, waiting_for_pods_ready, topology_full, False
        )

    def _check_fit(self, diagnosis: JobDiagnosis, reserve: bool) -> int:
        """Return one of `_FIT_RESULTS`. If `reserve` is true and the job fits, subtract its usage."""
        request = diagnosis.workload_request
        if request is None or not request.feasible:
            return _INFEASIBLE
        if self._is_over_max_available(request.min_groups or request.groups):
            return _INSUFFICIENT_QUOTA
        self._is_saturated = False
        if (assignment := self._assignments.get(request)) is None:
            assignment = self._assignments[request] = get_final_assignment(
                self._snapshot, build_workload_info(diagnosis)
            )
        if assignment.mode != Mode.FIT:
            self.has_full_topology |= assignment.lacks_topology
            return _TOPOLOGY_FULL if assignment.lacks_topology else _INSUFFICIENT_QUOTA
        if reserve:
            self._add_usage(assignment.usage)
            if ledger := self._context.ledger:
                ledger.add_penalty((diagnosis.namespace, diagnosis.local_queue), assignment.usage.quota)
        return _FITS

    @cached_property
    def _snapshot(self) -> Snapshot:
        """Most scans reject every job by `_is_over_max_available`, and never need this copy."""
        return self._context.build_snapshot()

    def _add_usage(self, usage: Usage) -> None:
        self._snapshot.add_usage(self._context.queue_name, usage)
        for flavor_resource, quantity in usage.quota:
            self._available[flavor_resource] -= quantity
        self._max_available_cache.clear()
        self._assignments.clear()
        self._may_exclude_all = True

    def _rejects_smallest_requests(self, queue: PendingQueue, diagnoses: Mapping[str, JobDiagnosis]) -> bool:
        return all(self._is_over_max_available([group]) for group in queue.get_smallest_requests(diagnoses))

    def _is_over_max_available(self, groups: Sequence[ResourceGroupRequest]) -> bool:
        """Return whether a request exceeds the available quota of every eligible flavor.

        This fast path rejects most jobs without flavor assignment. False does not imply that `groups` fit.
        """
        for group in groups:
            max_available = self._max_available_cache.get(group.flavors) or self._compute_max_available(group.flavors)
            for resource, quantity in group.requests:
                if quantity > max_available.get(resource, 0):
                    return True
        return False

    def _compute_max_available(self, flavors: tuple[str, ...]) -> dict[str, MilliQuantity]:
        """Return and cache each resource's maximum available quantity over `flavors`."""
        max_available = self._max_available_cache[flavors] = {}
        for (flavor, resource), quantity in self._available.items():
            if flavor in flavors:
                max_available[resource] = max(quantity, max_available.get(resource, 0))
        return max_available
