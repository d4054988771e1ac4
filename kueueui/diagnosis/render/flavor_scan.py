"""Causes for a head whose flavor scan loops, and for the jobs behind it: see `queues.flavor_scans`."""

from msgspec.structs import replace

from kueueui.diagnosis.cause_factories import build_cause, build_ref
from kueueui.diagnosis.render.contention import JobRedactor
from kueueui.records.queue_state import JobSummary
from kueueui.records.verdict import Cause


def build_looping_head_cause(head: JobSummary, queue_name: str, redactor: JobRedactor) -> Cause:
    message = (
        "There is enough free quota for it, but Kueue resumes the flavor search of each pod set separately, so every "
        "attempt gives some of its pods a flavor that is in use. It starts when that flavor's quota is released. "
        f'Until then, no job behind it in the ClusterQueue "{queue_name}" starts.'
    )
    template = "To start it now, an admin can deactivate {} and then reactivate it, which restarts the search."
    # Deactivating plain pods can delete them.
    remedy = redactor.build_deactivate_remedy(head, template) if head.job.kind != "Pod" else None
    cause = build_cause("quota-in-use", "nobody", "Kueue keeps trying a flavor that is in use", message, (), [remedy])
    return replace(cause, culprit=build_ref("ClusterQueue", queue_name))


def build_behind_looping_head_cause(head: JobSummary, queue_name: str, redactor: JobRedactor) -> Cause:
    message = (
        f"In every cycle, Kueue retries {redactor.format_name_with_usage(head)}, the head of the ClusterQueue "
        f'"{queue_name}", with a flavor that is in use. It attempts no job behind that one until it starts.'
    )
    return build_cause(
        "behind-queue-head",
        "nobody",
        "it is behind a job that Kueue keeps retrying",
        message,
        [redactor.filter_ref(head.job), build_ref("ClusterQueue", queue_name)],
        [redactor.build_deactivate_remedy(head, "To end the wait sooner, an admin can deactivate {}.")],
    )
