"""Causes that name other jobs. They are built at read time, so that names can be redacted for each user's scope."""

from collections.abc import Callable, Iterable, Sequence

from msgspec.structs import replace

from kueueui.diagnosis.cause_factories import build_cause, build_deactivate_remedy, build_ref
from kueueui.diagnosis.queues.quota_availability import ContestedResources, QuotaAvailability
from kueueui.diagnosis.registry import CAUSE_REGISTRY
from kueueui.diagnosis.render.kubectl import build_kubectl_command
from kueueui.diagnosis.render.redaction import REDACTED_JOB
from kueueui.diagnosis.render.shortfalls import format_requested_amounts
from kueueui.formatting import (
    capitalize_first,
    format_amount,
    format_count,
    format_list,
    format_quoted_list,
    format_resource_amount,
    format_resource_list,
    format_resource_name,
    get_resource_rank,
    join_sentences,
)
from kueueui.records.base import FlavorResource, MilliQuantity
from kueueui.records.queue_state import JobSummary, QueueState
from kueueui.records.verdict import MAX_OBJECTS, Cause, Ref, Remedy
from kueueui.scheduler.pod_requests import sum_usage_by_resource

_MAX_INDEFINITE_HOLDERS = 2


class JobRedactor:
    """Formats references to jobs, hiding those in namespaces that the user cannot view."""

    def __init__(self, can_view_namespace: Callable[[str], bool]) -> None:
        self._can_view_namespace = can_view_namespace

    def filter_ref(self, job: Ref | None) -> Ref | None:
        return job if job and self._can_view_namespace(job.namespace or "") else None

    def format_name(self, job: Ref) -> str:
        return f"the {job.kind} {job.namespace}/{job.name}" if self.filter_ref(job) else REDACTED_JOB

    def format_name_with_usage(self, summary: JobSummary) -> str:
        return f"{self.format_name(summary.job)} ({format_resource_list(sum_usage_by_resource(summary.usage))})"

    def format_jobs(self, summaries: Sequence[JobSummary], total_count: int = 0) -> str:
        """Name a single job, and count several: pages and the CLI list them in a table."""
        if (count := total_count or len(summaries)) > 1:
            return format_count(count, "job")
        return self.format_name_with_usage(summaries[0]) if summaries else "another job"

    def build_refs(self, summaries: Iterable[JobSummary], queue_name: str) -> list[Ref | None]:
        """Return each visible job's reference, followed by its ClusterQueue if that is new and not `queue_name`."""
        refs: list[Ref | None] = []
        listed_queues = {queue_name, ""}
        for summary in summaries:
            if self._can_view_namespace(summary.job.namespace or ""):
                refs.append(summary.job)
                if summary.cluster_queue not in listed_queues:
                    listed_queues.add(summary.cluster_queue)
                    refs.append(Ref("ClusterQueue", None, summary.cluster_queue))
        return refs

    def filter_queue_names(self, names: Iterable[str], summaries: Iterable[JobSummary]) -> list[str]:
        """Keep the ClusterQueues that the user is known to have access to: those with a visible job in `summaries`."""
        if self._can_view_namespace(""):
            return list(names)
        visible_names = {summary.cluster_queue for summary in summaries if self.filter_ref(summary.job)}
        return [name for name in names if name in visible_names]

    def build_deactivate_remedy(self, summary: JobSummary | None, template: str) -> Remedy | None:
        """Build a remedy for a visible job, substituting its quoted name for the {} in `template`."""
        if summary is None or not self.filter_ref(summary.job):
            return None
        return build_deactivate_remedy(
            summary.job.namespace or "", summary.workload, template.format(f'"{summary.job.name}"'), summary.deployment
        )


def build_holders_cause(availability: QuotaAvailability, contested: ContestedResources, redactor: JobRedactor) -> Cause:
    """Build the part of `quota-in-use` that is shared by all jobs that request the `contested` resources."""
    holdings = availability.list_largest_holders(contested)
    holders = [holder for holder, _, _ in holdings]
    borrowing_queues = availability.list_borrowing_queues(contested)
    visible_queues = redactor.filter_queue_names(borrowing_queues, holders)
    borrower_names = [f'"{name}"' for name in visible_queues]
    if hidden_count := len(borrowing_queues) - len(visible_queues):
        borrower_names.append("another ClusterQueue" if hidden_count == 1 else "other ClusterQueues")
    holder_text = ""
    if holdings:
        largest, resource, value = holdings[0]
        prefix = "The largest holder is" if len(holdings) > 1 else "It is held by"
        holder_text = f"{prefix} {redactor.format_name(largest.job)} ({format_amount(resource, value)})."
    indefinite_holders = list_indefinite_holders(holders)
    message = join_sentences(
        _describe_deficit(availability, contested),
        bool(borrowing_queues) and f"The queue's own quota is lent to {format_list(borrower_names)}.",
        holder_text,
        *(describe_indefinite_holder(holder, redactor) for holder in indefinite_holders),
    )
    objects = redactor.build_refs(holders, availability.name)
    if len(objects) < MAX_OBJECTS:  # which `build_cause` keeps
        objects += [build_ref("ClusterQueue", name) for name in visible_queues]
    template = "If {} is not needed, an admin can deactivate it to free its quota."
    remedies = [redactor.build_deactivate_remedy(holder, template) for holder in indefinite_holders if holder.orphan]
    resource_names = sorted({resource for (_, resource), _ in contested}, key=get_resource_rank)
    resources = format_list(map(format_resource_name, resource_names))
    headline = join_sentences("other jobs are using the", resources, "quota that it needs")
    cause = build_cause("quota-in-use", "nobody", headline, message, objects, remedies)
    return replace(cause, culprit=build_ref("ClusterQueue", availability.name))


def _describe_deficit(availability: QuotaAvailability, contested: ContestedResources) -> str:
    amounts = [
        format_resource_amount(resource, deficit) + (f' in "{flavor}"' if availability.has_several_flavors else "")
        for (flavor, resource), _ in contested
        if (deficit := availability.deficits.get((flavor, resource)))
    ]
    return f"Usage exceeds the quota by {format_list(amounts)}, which must be released first." if amounts else ""


def list_indefinite_holders(holders: Iterable[JobSummary]) -> list[JobSummary]:
    return [holder for holder in holders if holder.is_indefinite][:_MAX_INDEFINITE_HOLDERS]


def describe_indefinite_holder(holder: JobSummary, redactor: JobRedactor) -> str:
    reason = "has no job" if holder.orphan else "is a service" if holder.long_running else "is itself blocked"
    return f"{capitalize_first(redactor.format_name(holder.job))} {reason}, and may never end."


def build_quota_in_use_cause(
    availability: QuotaAvailability,
    shortfalls: dict[FlavorResource, MilliQuantity],
    preemption_text: str,
    holders_cause: Cause,
    available_text: str,
) -> Cause:
    """Extend `holders_cause` with one job's `shortfalls`. `available_text` is from `format_available_quota`."""
    if not shortfalls:
        is_shared = len(availability.cohort_state.available) > 1
        message = (
            f'The free quota of the ClusterQueue "{availability.name}" goes first to the jobs ahead of it'
            f"{', here or elsewhere in the cohort' if is_shared else ''}."
        )
        message = join_sentences(message, holders_cause.message, preemption_text)
        return replace(holders_cause, message=message, headline="the free quota goes first to jobs ahead of it")
    message = f"It needs {format_requested_amounts(shortfalls)}, and {available_text}."
    return replace(holders_cause, message=join_sentences(message, holders_cause.message, preemption_text))


def build_reserved_quota_cause(availability: QuotaAvailability, redactor: JobRedactor) -> Cause:
    """Build `quota-in-use` for a job that would borrow free quota which Kueue keeps for another queue's head."""
    heads = availability.queue_state.reserving_heads
    names = format_list(map(redactor.format_name_with_usage, heads))
    message = (
        f'The ClusterQueue "{availability.name}" would have to borrow, and Kueue keeps the free quota for {names}. '
        f"{'That job is' if len(heads) == 1 else 'Each is'} first in another StrictFIFO queue of the cohort, and does "
        "not fit yet."
    )
    headline = "the free quota is kept for a job in another queue"
    cause = build_cause("quota-in-use", "nobody", headline, message, redactor.build_refs(heads, availability.name))
    return replace(cause, culprit=build_ref("ClusterQueue", availability.name))


def format_available_quota(availability: QuotaAvailability, contested: ContestedResources) -> str:
    """Return a clause such as 'the ClusterQueue "gpu" has only 2 GPUs free'."""
    available_by_resource: dict[str, list[MilliQuantity]] = {}
    for (flavor, resource), _ in sorted(contested, key=lambda item: get_resource_rank(item[0][1])):
        available_by_resource.setdefault(resource, []).append(availability.available[flavor, resource])
    include_name = len(available_by_resource) > 1
    amounts = format_list(
        [
            _format_available_amount(resource, quantities, include_name)
            for resource, quantities in available_by_resource.items()
        ]
    )
    flavors = dict.fromkeys([flavor for (flavor, _), _ in contested if availability.has_several_flavors])
    flavors_text = f" in the flavor {format_quoted_list(flavors, 'or')}" if flavors else ""
    return f'the ClusterQueue "{availability.name}" has {amounts} free{flavors_text}'


def _format_available_amount(resource: str, flavor_quantities: list[MilliQuantity], include_name: bool) -> str:
    maximum = max(flavor_quantities)
    if not maximum:
        return f"no {format_resource_name(resource)}" if include_name else "none"
    amount = format_resource_amount(resource, maximum) if include_name else format_amount(resource, maximum)
    return f"at most {amount}" if len(flavor_quantities) > 1 else f"only {amount}"


def build_behind_head_cause(
    queue_state: QueueState | None, queue_name: str, head_blocked: bool, redactor: JobRedactor
) -> Cause:
    """Build the cause for a job behind a StrictFIFO head. `head_blocked` means that the head can never start."""
    head = (queue_state.blocked_head if head_blocked else queue_state.head) if queue_state else None
    prefix = (
        f'The ClusterQueue "{queue_name}" starts jobs strictly in order (StrictFIFO), so this one may not pass '
        f"{redactor.format_name_with_usage(head) if head else 'a job ahead of it'}"
    )
    objects = [redactor.filter_ref(head.job) if head else None, build_ref("ClusterQueue", queue_name)]
    if not head_blocked:
        headline = "it is behind the head of a StrictFIFO queue"
        return build_cause("behind-queue-head", "nobody", headline, f"{prefix}, which is waiting for quota.", objects)
    head_cause_text = (
        f" ({CAUSE_REGISTRY[head.blocking_code].title.lower()})"
        if head and head.blocking_code in CAUSE_REGISTRY
        else ""
    )
    remedy = redactor.build_deactivate_remedy(head, "Deactivate or fix {} to unblock the queue.")
    return build_cause(
        "behind-queue-head",
        "admin",
        "its queue is blocked by a job ahead of it that can never start",
        f"{prefix}, which can never start{head_cause_text}. The queue is blocked until that job is fixed or removed.",
        objects,
        [remedy or Remedy("An admin can deactivate the job at the head of the queue.")],
    )


def build_preemption_cause(victims: Sequence[JobSummary], queue_name: str, redactor: JobRedactor) -> Cause:
    visible_jobs = [victim.job for victim in victims if redactor.filter_ref(victim.job)]
    command = build_kubectl_command("get", "pods", namespace=visible_jobs[0].namespace or "") if visible_jobs else None
    return build_cause(
        "preemption-in-progress",
        "nobody",
        f"Kueue is preempting {'other jobs' if len(victims) > 1 else 'another job'} to make room for it",
        f"Kueue is preempting {redactor.format_jobs(victims)}. The quota is free once all of those pods are gone.",
        redactor.build_refs(victims, queue_name),
        [
            Remedy(
                "If this lasts, a pod is not terminating: look for a long grace period, a finalizer or a lost node.",
                command,
            )
        ],
    )


def build_pods_ready_cause(unready_jobs: Sequence[JobSummary], redactor: JobRedactor) -> Cause:
    """Build the cause for waitForPodsReady.blockAdmission, which waits for the pods of `unready_jobs`."""
    blocked_job = next((summary for summary in unready_jobs if summary.blocking_code in CAUSE_REGISTRY), None)
    blocked_text = (
        f"{capitalize_first(redactor.format_name(blocked_job.job))} is blocked "
        f"({CAUSE_REGISTRY[blocked_job.blocking_code].title.lower()})"
        if blocked_job
        else ""
    )
    return build_cause(
        "waiting-for-pods-ready",
        "nobody",
        "Kueue admits no job until another job's pods are ready",
        join_sentences(
            "Kueue is configured to start one job at a time per cluster (waitForPodsReady.blockAdmission), and",
            f"the pods of {redactor.format_jobs(unready_jobs)} are not all ready yet.",
            blocked_text and f"{blocked_text}, so this lasts until Kueue times it out.",
        ),
        (redactor.filter_ref(summary.job) for summary in unready_jobs),
        [redactor.build_deactivate_remedy(blocked_job, "To end the wait sooner, an admin can deactivate {}.")],
    )
