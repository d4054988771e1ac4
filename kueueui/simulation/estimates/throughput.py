"""Estimates waits analytically, as the work queued ahead of a job divided by its ClusterQueue's throughput.

The simulator has a step budget and reaches only the front of a long pending queue. This model covers the remaining
jobs in one pass. Amounts are normalized, so that 1 is the queue's whole share of a flavor resource.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from statistics import fmean
from typing import NamedTuple

from kueueui.records.base import FlavorResource, MilliQuantity, Timestamp
from kueueui.simulation.estimates.arrivals import ArrivalModel
from kueueui.simulation.estimates.run_times import RunTimeDistribution
from kueueui.simulation.estimates.simulated_jobs import SimulatedJob

# The utilization by higher-priority arrivals at which the wait of a lower-priority job is treated as unbounded.
SATURATION_THRESHOLD = 0.9
# Covers the effects that this model ignores: fragmentation, and changes in borrowing.
_MIN_LOG_STDDEV = 0.35


class WaitEstimate(NamedTuple):
    seconds: float  # infinite if higher-priority arrivals saturate the queue
    log_stddev: float


class _Backlog:
    """The accumulated demand for one flavor resource. Work is a normalized amount multiplied by seconds."""

    __slots__ = ("amount", "arrived_work", "higher_priority_load", "work")

    def __init__(self) -> None:
        self.amount = 0.0  # requested by the pending jobs visited so far
        self.work = 0.0  # of the same jobs
        self.arrived_work = 0.0  # of the visited jobs that arrived within the arrival window
        self.higher_priority_load = 0.0  # expected utilization by arrivals that outrank the current job


def estimate_waits(
    pending_jobs: Sequence[SimulatedJob],
    holders: Sequence[SimulatedJob],
    quota_share: Mapping[FlavorResource, MilliQuantity],
    arrivals: ArrivalModel,
    get_distribution: Callable[[SimulatedJob], RunTimeDistribution | None],
    now: Timestamp,
) -> Iterator[tuple[SimulatedJob, WaitEstimate]]:
    """Yield a wait for each of `pending_jobs`, which must be in queue order, if the queue can use `quota_share`."""
    backlogs: dict[FlavorResource, _Backlog] = defaultdict(_Backlog)
    share = dict(quota_share)
    error_count, error_sum, mean_error = 0, 0.0, 0.0

    def estimate_run_time(job: SimulatedJob) -> float:
        """Return the mean run time of `job`, and add its standard error to `mean_error`."""
        nonlocal error_count, error_sum, mean_error
        distribution = None if job.long_running else get_distribution(job)
        if distribution:
            error_count += 1
            error_sum += distribution.standard_error
            mean_error = error_sum / error_count
        return min(distribution.mean if distribution else math.inf, job.time_limit or math.inf)

    @cache
    def get_share_and_backlogs(flavors: tuple[str, ...], resource: str) -> tuple[MilliQuantity, list[_Backlog]]:
        keys = [(flavor, resource) for flavor in flavors if share.get((flavor, resource), 0) > 0]
        return sum(share[key] for key in keys), [backlogs[key] for key in keys]

    remaining_times = []
    for holder in holders:
        elapsed, run_time = now - (holder.reserved_at or now), estimate_run_time(holder)
        if run_time == math.inf:
            share |= {key: share.get(key, 0) - amount for key, amount in holder.usage}
            continue
        remaining = max(run_time - elapsed, elapsed / 2)
        if holder.time_limit:
            remaining = min(remaining, max(0, holder.time_limit - elapsed))
        remaining_times.append(remaining)
    if not remaining_times:
        # The queue's quota is lent out. Assume that the borrowers resemble its own jobs and are half finished.
        remaining_times = [seconds / 2 for seconds in map(estimate_run_time, pending_jobs[:10]) if seconds < math.inf]
    mean_remaining = fmean(remaining_times) if remaining_times else math.inf

    started_jobs = sorted((job for job in arrivals.jobs if job.phase != "pending"), key=lambda job: job.priority)
    window_seconds = arrivals.window_seconds
    window_start, priority = now - window_seconds, None
    for position, job in enumerate(pending_jobs, 1):
        if job.priority != priority:
            priority = job.priority
            while started_jobs and started_jobs[-1].priority > priority:
                started_job = started_jobs.pop()
                for key, amount in started_job.usage:
                    if share.get(key, 0) > 0 and (run_time := estimate_run_time(started_job)) < math.inf:
                        backlogs[key].arrived_work += amount / share[key] * run_time
            for backlog in backlogs.values():
                expected_work = backlog.arrived_work * arrivals.rate_factor
                backlog.higher_priority_load = expected_work / window_seconds if window_seconds else 0
        run_time = estimate_run_time(job)
        if run_time == math.inf:
            run_time = mean_remaining
        is_in_window = (job.queued_at or now) >= window_start
        # A job waits for its slowest resource, and each resource for its fastest flavor.
        job_wait = 0.0
        for group in job.workload_request.groups if job.workload_request else ():
            for resource, amount in group.requests:
                total_share, flavor_backlogs = get_share_and_backlogs(group.flavors, resource)
                fraction = amount / total_share if total_share else 0
                resource_wait = math.inf if amount else 0
                for backlog in flavor_backlogs if fraction <= 1 else ():
                    backlog.amount += fraction
                    if backlog.amount <= 1:  # starts when enough of the current holders have finished
                        wait = backlog.amount * mean_remaining
                    else:  # also waits for the pending jobs ahead to run
                        wait = mean_remaining + backlog.work * (1 - 1 / backlog.amount)
                    load = backlog.higher_priority_load
                    if load < SATURATION_THRESHOLD and (wait := wait / (1 - load)) < resource_wait:
                        resource_wait = wait
                    backlog.work += fraction * run_time
                    if is_in_window:
                        backlog.arrived_work += fraction * run_time
                if resource_wait > job_wait:
                    job_wait = resource_wait
        variance = _MIN_LOG_STDDEV**2 + mean_error**2 + 0.5 / position
        if job.waits_for_nodes:  # it needs particular jobs to end, and not just the first that do
            job_wait, variance = max(job_wait, mean_remaining), variance + _MIN_LOG_STDDEV**2
        yield job, WaitEstimate(job_wait, math.sqrt(variance))
