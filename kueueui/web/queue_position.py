"""Lists the other jobs that a job waits for or preempts. Another tenant's job exposes only its requests."""

from itertools import pairwise
from typing import NamedTuple

from kueueui.diagnosis.render.topology import find_obstruction
from kueueui.records.base import ResourceList
from kueueui.records.queue_state import JobSummary
from kueueui.records.verdict import MAX_OBJECTS, Ref
from kueueui.scheduler.pod_requests import sum_usage_by_resource
from kueueui.verdicts.queries.queue_members import RedactedJob, load_redacted_jobs
from kueueui.verdicts.queries.verdicts import RenderedJob, VerdictReader

MAX_EXPANDED_HOLDERS = 6
_JOBS_PER_END = 3


class Competitor(NamedTuple):
    """A job that competes with the displayed job for quota."""

    job: Ref | None  # None if the job is outside the user's scope
    requests: ResourceList
    position: int = 0
    omitted_count: int = 0  # the number of unlisted jobs directly before this one
    annotation: str = ""
    owner: str = ""  # empty if the job is outside the user's scope


class QuotaHolders(NamedTuple):
    expanded: list[Competitor]
    collapsed: list[Competitor]
    remaining_count: int  # the holders after `expanded`
    is_truncated: bool  # only the largest holders are stored, so `remaining_count` is a lower bound


class RelatedJobs(NamedTuple):
    title: str
    competitors: list[Competitor]
    omitted_count: int


def list_jobs_ahead(reader: VerdictReader, job: RenderedJob) -> list[Competitor]:
    """Return the first jobs of the pending queue, and those directly before `job`."""
    if not job.verdict.position:
        return []
    pending_ids = reader.pending_queues[job.diagnosis.cluster_queue].ids
    positions_ahead = range(1, job.verdict.position)
    positions = sorted({*positions_ahead[:_JOBS_PER_END], *positions_ahead[-_JOBS_PER_END:]})
    jobs = load_redacted_jobs(reader.scope, [pending_ids[position - 1] for position in positions])
    competitors = []
    for previous_position, position in pairwise([0, *positions]):
        ref, requests, owner = jobs.get(pending_ids[position - 1], RedactedJob(ref=None, requests=()))
        omitted_count = position - previous_position - 1
        competitors.append(Competitor(ref, requests, position, omitted_count, owner=owner))
    return competitors


def _build_competitor(reader: VerdictReader, job: RenderedJob, other: JobSummary) -> Competitor:
    annotations = []
    is_visible = reader.scope.can_see(other.job.namespace or "")
    if other.cluster_queue != job.diagnosis.cluster_queue:
        annotations.append(f"in the queue {other.cluster_queue}" if is_visible else "in another ClusterQueue")
    if other.is_indefinite:
        annotations.append("may never end")
    return Competitor(
        job=other.job if is_visible else None,
        requests=sum_usage_by_resource(other.usage),
        annotation=", ".join(annotations),
        owner=other.owner if is_visible else "",
    )


def list_related_jobs(reader: VerdictReader, job: RenderedJob) -> list[RelatedJobs]:
    """Return the jobs that `job` preempts, and those that its causes count, other than the holders of its quota."""
    shared_state, codes = reader.renderer.shared_state, {cause.code for cause in job.verdict.causes}
    obstruction = find_obstruction(job.diagnosis.workload_request, shared_state.queues.get(job.diagnosis.cluster_queue))
    targets = reader.renderer.list_preemption_targets(job.diagnosis)
    unready = shared_state.cluster.unready if "waiting-for-pods-ready" in codes else ()
    node_holders = obstruction.holders if "topology-no-fit" in codes else ()
    tables = []
    for title, summaries, total_count in (
        ("Jobs that it preempts", targets, len(targets)),
        ("Jobs on the nodes that it needs", node_holders, obstruction.holder_count),
        ("Jobs whose pods are not ready", unready, len(unready)),
    ):
        if competitors := [_build_competitor(reader, job, summary) for summary in summaries[:MAX_OBJECTS]]:
            tables.append(RelatedJobs(title, competitors, total_count - len(competitors)))
    return tables


def find_quota_holders(reader: VerdictReader, job: RenderedJob) -> QuotaHolders | None:
    """Return the largest holders of the quota that `job` waits for, if it waits for any."""
    if not any(cause.code in ("quota-in-use", "behind-queue-head") for cause in job.verdict.causes):
        return None
    competitors = [_build_competitor(reader, job, holder) for holder in reader.renderer.list_holders(job.diagnosis)]
    if not competitors:
        return None
    queue_state = reader.renderer.shared_state.queues[job.diagnosis.cluster_queue]
    exhausted = {(row.flavor, row.resource) for row in job.verdict.quota if row.requested > row.available}
    holder_counts = [holders.count for holders in queue_state.holders if holders.flavor_resource in exhausted]
    expanded = competitors[:MAX_EXPANDED_HOLDERS]
    return QuotaHolders(
        expanded=expanded,
        collapsed=competitors[MAX_EXPANDED_HOLDERS:],
        remaining_count=max([len(competitors), *holder_counts]) - len(expanded),
        is_truncated=len(competitors) == MAX_OBJECTS,
    )
