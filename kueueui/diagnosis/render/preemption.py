"""The sentence that says whom a waiting job preempts, or why it preempts no one."""

from collections.abc import Callable, Mapping, Sequence

from kueueui.diagnosis.queues.quota_availability import QuotaAvailability
from kueueui.formatting import format_resource_amount, format_resource_name
from kueueui.records.base import FlavorResource, MilliQuantity
from kueueui.records.queue_state import JobSummary, PreemptionForecast
from kueueui.scheduler.preemption import can_preempt


def format_preemption(
    availability: QuotaAvailability,
    shortfalls: Mapping[FlavorResource, MilliQuantity],
    priority: int,
    forecast: PreemptionForecast | None,
    format_jobs: Callable[[Sequence[JobSummary]], str],
) -> str:
    """`forecast` is None for a job that is too far from the head of its queue to have been scheduled."""
    if not can_preempt(availability.queue_state.queue.preemption):
        reclaim_clause = "" if availability.lent_resources.isdisjoint(shortfalls) else " or reclaim what it has lent"
        return f"This queue does not preempt running jobs{reclaim_clause} (its preemption policy is Never)."
    if forecast and forecast.targets:
        return f"Kueue should preempt {format_jobs(forecast.targets)} to make room."
    if forecast and (obstacle := _format_obstacle(availability, shortfalls, priority, forecast)):
        return f"It does not preempt other jobs: {obstacle}."
    return ""


def _format_obstacle(
    availability: QuotaAvailability,
    shortfalls: Mapping[FlavorResource, MilliQuantity],
    priority: int,
    forecast: PreemptionForecast,
) -> str:
    match forecast:
        case PreemptionForecast(obstacle="above-nominal"):
            for flavor_resource, requested in shortfalls.items():
                if requested > (nominal := availability.quotas[flavor_resource].nominal):
                    amount = format_resource_amount(flavor_resource[1], nominal)
                    return f"it would be borrowing, as the queue has only {amount} of its own"
        case PreemptionForecast(obstacle="would-borrow"):
            return "it would be borrowing itself, so it may not reclaim quota from other queues"
        case PreemptionForecast(obstacle="inactive-borrower"):
            return "a queue that borrows the quota is stopped or inactive, and Kueue preempts no job of such a queue"
        case PreemptionForecast(obstacle="flavor-taken"):
            return f'an earlier pod set takes the only flavor that is large enough for the pod set "{forecast.pod_set}"'
        case PreemptionForecast(obstacle="fair-share", shares=(own_share, other_share)):
            return f"under fair sharing its queue's share would be {own_share:,}, against {other_share:,} for theirs"
        case PreemptionForecast(obstacle="no-placement"):
            return "its pods could not be placed even without the jobs that it may preempt"
        case PreemptionForecast(obstacle="too-few-candidates", flavor_resource=(_, resource)):
            amount = format_resource_amount(resource, forecast.candidate_quantity)
            return f"those that it may preempt hold only {amount}, which is too little"
        case PreemptionForecast(obstacle="too-few-candidates"):
            return "preempting those that it may would not free enough quota for its queue"
        case PreemptionForecast(obstacle="no-candidates", flavor_resource=(flavor, resource)):
            return _format_no_candidates(availability, (flavor, resource), priority)
    return ""


def _format_no_candidates(availability: QuotaAvailability, flavor_resource: FlavorResource, priority: int) -> str:
    policy, quota = availability.queue_state.queue.preemption, availability.quotas.get(flavor_resource)
    if quota is None:  # the queue changed after the forecast was stored
        return ""
    if policy.reclaim_within_cohort == "Never" and flavor_resource in availability.lent_resources:
        return "the queue does not reclaim what it has lent (reclaimWithinCohort is Never)"
    if policy.within_cluster_queue == "Never" and quota.used:
        return "the queue does not preempt its own jobs (withinClusterQueue is Never)"
    resource_name = format_resource_name(flavor_resource[1])
    if not quota.used:
        return f"no queue that borrows {resource_name} quota has a job that it may preempt"
    if policy.reclaim_within_cohort == "Any" and len(availability.cohort_state.available) > 1:
        return f"no job in its own queue that holds {resource_name} quota has a priority below its own, {priority:,}"
    return f"no job that holds the {resource_name} quota has a priority below its own, {priority:,}"
