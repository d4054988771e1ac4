"""Runs the scheduler on the front of each ClusterQueue of a cohort tree.

A scan looks at one ClusterQueue and never preempts. This step settles what depends on the other queues: which of the
jobs that fit get the shared quota, and whom the first jobs that do not fit preempt.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from kueueui.diagnosis.queues.usage_summary import build_job_summary
from kueueui.records.job_diagnosis import JobDiagnosis, WorkloadRequest
from kueueui.records.queue_state import JobSummary, PreemptionForecast
from kueueui.scheduler.cycle import Entry, Scheduler, Status
from kueueui.scheduler.fair_sharing import Share
from kueueui.scheduler.flavor_assigner import Mode, get_assignment, get_final_assignment
from kueueui.scheduler.preemption import Obstacle, can_preempt
from kueueui.scheduler.quota_bounds import may_fit
from kueueui.scheduler.snapshot import Snapshot, WorkloadInfo, build_pending_workload_info

_MAX_SHARE = 2**31 - 1  # stands for the infinite share of a borrower with weight 0, which JSON cannot hold
_NO_FORECAST = PreemptionForecast()


class FrontSchedule(NamedTuple):
    """By job key, for the jobs that are not admitted from available quota."""

    lacks_topology: dict[str, bool]  # whether nodes, and not quota, are what the job lacks
    forecasts: dict[str, PreemptionForecast]  # in the queues that may preempt
    reserving_heads: Mapping[str, tuple[JobSummary, ...]] = {}  # by ClusterQueue: see QueueState


def schedule_front(
    snapshot: Snapshot,
    fronts: Mapping[str, Sequence[JobDiagnosis]],
    diagnoses: Mapping[str, JobDiagnosis],
    max_preemptors: int,
) -> FrontSchedule:
    """Schedule `fronts`, the first pending jobs of each active ClusterQueue, on `snapshot`, which is mutated."""
    pending = {
        name: [_build_pending_info(job, index) for index, job in enumerate(jobs)] for name, jobs in fronts.items()
    }
    targets: dict[str, list[WorkloadInfo]] = {}
    failures: dict[str, PreemptionForecast] = {}
    last_entries: dict[str, Entry] = {}
    # The result must not depend on the clock. New admissions only need to be later than the existing ones.
    now = max((holder.reserved_at for holders in snapshot.workloads.values() for holder in holders.values()), default=0)
    attempts = {name: _iter_attempts(snapshot, name, workloads, max_preemptors) for name, workloads in pending.items()}
    scheduler = Scheduler(snapshot, attempts, now, prepare_requeue=lambda workload: None)
    is_quota_exhausted = False

    def should_stop() -> bool:
        """Without preemption, every later attempt would only fail for lack of quota."""
        nonlocal is_quota_exhausted
        is_quota_exhausted = not (snapshot.has_candidates or _may_admit_any(snapshot, pending))
        return is_quota_exhausted

    for entry in scheduler.run_until_idle(should_stop):
        key = entry.workload.key
        if entry.status == Status.PREEMPTING:
            targets.setdefault(key, []).extend(entry.assignment.preemption.targets)
        elif entry.status == Status.INADMISSIBLE and not entry.is_retry:  # a retry skips flavors, so it explains less
            failures[key] = _explain_failure(snapshot, entry) if snapshot.has_candidates else _NO_FORECAST
        last_entries[key] = entry
    if is_quota_exhausted:
        last_entries = {key: entry for key, entry in last_entries.items() if _is_final(snapshot, entry)}

    reserving_heads: dict[str, tuple[JobSummary, ...]] = {}
    for entry in last_entries.values():
        # A BestEffortFIFO head is attempted once and set aside, so what it reserves lasts for only one cycle.
        keys = [head.key for head in entry.reserving_heads if snapshot.tree.specs[head.cluster_queue].strict_fifo]
        if keys:
            reserving_heads[entry.workload.cluster_queue] = tuple(build_job_summary(diagnoses[key]) for key in keys)

    schedule = FrontSchedule({}, {}, reserving_heads)
    for name, workloads in pending.items():
        may_preempt = can_preempt(snapshot.tree.specs[name].preemption)
        # Equal jobs behind one that failed are not attempted, and fail for the same reason.
        first_keys: dict[tuple[WorkloadRequest | None, int], str] = {}
        for workload in workloads:
            key, is_admitted = workload.key, workload.key in snapshot.workloads[name]
            if is_admitted and key not in targets:
                continue
            if key in failures:
                first_keys[workload.request, workload.priority] = key
            attempted_key = key if key in last_entries else first_keys.get((workload.request, workload.priority), "")
            last_entry = last_entries.get(attempted_key)
            schedule.lacks_topology[key] = bool(last_entry and last_entry.assignment.lacks_topology)
            if is_admitted:
                schedule.forecasts[key] = _describe_targets(targets[key], diagnoses)
            elif may_preempt and attempted_key in failures:
                schedule.forecasts[key] = failures[attempted_key]
    return schedule


def forecast_queue_alone(
    snapshot: Snapshot, jobs: Sequence[JobDiagnosis], diagnoses: Mapping[str, JobDiagnosis]
) -> dict[str, PreemptionForecast]:
    """Forecast the first `jobs` of one ClusterQueue, up to the first that can start. `snapshot` is unchanged."""
    forecasts = {}
    for job in jobs:
        workload = build_pending_workload_info(job)
        assignment = get_final_assignment(snapshot, workload)
        if targets := assignment.preemption.targets:
            forecasts[job.key] = _describe_targets(targets, diagnoses)
        if assignment.is_admissible:
            break
        forecasts[job.key] = _explain_failure(snapshot, Entry(workload, assignment))
    return forecasts


def _may_admit_any(snapshot: Snapshot, pending: Mapping[str, Sequence[WorkloadInfo]]) -> bool:
    for name, workloads in pending.items():
        available, admitted = snapshot.tree.get_available(name), snapshot.workloads[name]
        if any(item.request and item.key not in admitted and may_fit(item.request, available) for item in workloads):
            return True
    return False


def _is_final(snapshot: Snapshot, entry: Entry) -> bool:
    """Return whether the scheduler has set the entry's Workload aside, and so would not attempt it again."""
    is_retried = entry.assignment.next_flavor_indexes or snapshot.tree.specs[entry.workload.cluster_queue].strict_fifo
    return entry.status == Status.INADMISSIBLE and not is_retried


def _describe_targets(targets: Sequence[WorkloadInfo], diagnoses: Mapping[str, JobDiagnosis]) -> PreemptionForecast:
    holders = (diagnoses[target.key] for target in targets)
    return PreemptionForecast(targets=tuple(build_job_summary(job) for job in holders if job.phase == "reserved"))


def _iter_attempts(
    snapshot: Snapshot, queue_name: str, workloads: Sequence[WorkloadInfo], max_preemptors: int
) -> Iterator[WorkloadInfo]:
    """Yield the `workloads` that may still fit when the scheduler reaches them, and `max_preemptors` of the others."""
    spec, available = snapshot.tree.specs[queue_name], None
    remaining_preemptors = max_preemptors if can_preempt(spec.preemption) else 0
    for workload in workloads:
        if not spec.strict_fifo and workload.request:
            available = available or snapshot.tree.get_available(queue_name)
            if not may_fit(workload.request, available):
                if not remaining_preemptors:
                    continue
                remaining_preemptors -= 1
        yield workload
        available = None


def _build_pending_info(job: JobDiagnosis, index: int) -> WorkloadInfo:
    # The index keeps the queue's order when Kueue reported it, and it cannot be derived from priorities and times.
    return replace(build_pending_workload_info(job), queue_index=index)


def _explain_failure(snapshot: Snapshot, entry: Entry) -> PreemptionForecast:
    assignment, request = entry.assignment, entry.workload.request
    if assignment.mode == Mode.NO_FIT:
        failed_index = len(assignment.flavors)
        if request is None or assignment.lacks_topology:
            return PreemptionForecast()
        group = assignment.groups[failed_index]
        earlier_groups = [other for other in assignment.groups[:failed_index] if other.pod_set != group.pod_set]
        alone = replace(entry.workload, request=WorkloadRequest((group,)))
        if earlier_groups and get_assignment(snapshot, alone).is_admissible:
            return PreemptionForecast(obstacle="flavor-taken", pod_set=group.pod_set)
        return PreemptionForecast(obstacle="above-nominal")
    result = assignment.preemption
    flavor_resource = min(assignment.contested, key=lambda item: ("/" not in item[1], item))  # accelerators first
    if _is_blocked_by_inactive_queue(snapshot, entry):
        return PreemptionForecast(obstacle="inactive-borrower")
    if result.shares:
        preemptor_share, target_share = map(_round_share, result.shares)
        return PreemptionForecast(obstacle="fair-share", shares=(preemptor_share, target_share))
    if result.obstacle == Obstacle.WOULD_BORROW:
        return PreemptionForecast(obstacle="would-borrow")
    if result.obstacle == Obstacle.TOO_FEW_CANDIDATES:
        if assignment.lacks_topology:
            return PreemptionForecast(obstacle="no-placement")
        held = dict.fromkeys(assignment.contested, 0)
        for candidate in result.candidates:
            for item, quantity in candidate.usage.quota:
                if item in held:
                    held[item] += quantity
        node, requested = snapshot.tree.queues[entry.workload.cluster_queue], dict(assignment.usage.quota)
        for item in sorted(held, key=lambda item: item != flavor_resource):
            if held[item] < requested[item] - snapshot.tree.get_available_quota(node, item):
                return PreemptionForecast(
                    obstacle="too-few-candidates", flavor_resource=item, candidate_quantity=held[item]
                )
        return PreemptionForecast(obstacle="too-few-candidates")
    return PreemptionForecast(obstacle="no-candidates", flavor_resource=flavor_resource)


def _is_blocked_by_inactive_queue(snapshot: Snapshot, entry: Entry) -> bool:
    """Return whether the entry would preempt if every ClusterQueue were active."""
    inactive_queues = snapshot.inactive_queues
    if not any(snapshot.workloads[name] for name in inactive_queues):
        return False
    snapshot.inactive_queues = ()
    targets = get_assignment(snapshot, entry.workload).preemption.targets
    snapshot.inactive_queues = inactive_queues
    return any(target.cluster_queue in inactive_queues for target in targets)


def _round_share(share: Share) -> int:
    return math.ceil(min(share.weighted, _MAX_SHARE))
