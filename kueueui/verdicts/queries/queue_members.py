"""The pending jobs and quota holders of a ClusterQueue. For another tenant's job, only the requests are returned."""

from collections.abc import Sequence
from typing import NamedTuple

from kueueui.records.base import ResourceList
from kueueui.records.verdict import Ref
from kueueui.verdicts.models import Job
from kueueui.verdicts.queries.jobs import load_job_rows, select_job_rows, select_unfinished_rows
from kueueui.verdicts.queries.verdicts import RenderedJob, VerdictReader
from kueueui.verdicts.scope import Scope
from kueueui.verdicts.store.queue_state import load_pending_queues, load_shared_state
from kueueui.verdicts.store.serialization import decode_diagnosis


class QueueMember(NamedTuple):
    position: int  # 1-based, in the pending queue or among the holders
    requests: ResourceList | None  # None if the job is not mirrored
    job: RenderedJob | None  # None if the job is outside the scope


class RedactedJob(NamedTuple):
    ref: Ref | None  # None if the job is outside the scope
    requests: ResourceList
    owner: str = ""  # empty if the job is outside the scope


def list_pending_positions(scope: Scope, cluster_queue: str, local_queue: str = "") -> list[tuple[int, int]]:
    """List (position, row id) of the pending jobs, head first, as input for `load_members`.

    With `local_queue`, list only its jobs in `scope`. Otherwise other tenants' jobs are included, as opaque ids.
    """
    positions = enumerate(load_pending_queues([cluster_queue])[cluster_queue].ids, 1)
    if not local_queue:
        return list(positions)
    selected_ids = set(select_unfinished_rows(scope).filter(local_queue=local_queue).values_list("id", flat=True))
    return [(position, row_id) for position, row_id in positions if row_id in selected_ids]


def count_pending_jobs(scope: Scope, cluster_queue: str) -> int:
    """Count the pending jobs of all tenants. The result is the same for every `scope`."""
    return len(load_pending_queues([cluster_queue])[cluster_queue])


def list_holder_ranks(scope: Scope, cluster_queue: str, local_queue: str = "") -> list[tuple[int, int]]:
    """List (rank, row id) of the jobs that hold quota, largest first, as input for `load_members`.

    With `local_queue`, list only its jobs in `scope`. Otherwise other tenants' jobs are included, as opaque ids.
    """
    jobs = select_job_rows(scope).filter(local_queue=local_queue, deleted_at=None) if local_queue else Job.objects.all()
    holders = jobs.filter(cluster_queue=cluster_queue, phase="reserved")
    return list(enumerate(holders.order_by("-gpus", "-cpus", "id").values_list("id", flat=True), 1))


def load_redacted_jobs(scope: Scope, row_ids: Sequence[int]) -> dict[int, RedactedJob]:
    """Load the requests of any tenant's jobs by row id, with the names of those in `scope`."""
    jobs = {}
    for row_id, row in Job.objects.only("diagnosis", "tenant").in_bulk(row_ids).items():
        diagnosis = decode_diagnosis(row)
        ref = diagnosis.ref if scope.can_see_tenant(row.tenant) else None
        jobs[row_id] = RedactedJob(ref, diagnosis.requests, diagnosis.owner if ref else "")
    return jobs


def list_queue_heads(scope: Scope, cluster_queue: str) -> set[tuple[str, str]]:
    """Return the namespace and Workload name of the head and the blocked head of `cluster_queue`, if in `scope`."""
    state = load_shared_state([cluster_queue]).queues.get(cluster_queue)
    heads = filter(None, (state.head, state.blocked_head) if state else ())
    return {(namespace, head.workload) for head in heads if scope.can_see(namespace := head.job.namespace or "")}


def load_members(scope: Scope, positions: Sequence[tuple[int, int]]) -> list[QueueMember]:
    """Load the member for each (position, row id) in `positions`."""
    row_ids = [row_id for _, row_id in positions]
    visible_rows = load_job_rows(scope, row_ids)
    visible_jobs = {job.row.id: job for job in VerdictReader(scope).render_jobs(visible_rows)}
    hidden_jobs = load_redacted_jobs(scope, [row_id for row_id in row_ids if row_id not in visible_jobs])
    requests = {row_id: job.diagnosis.requests for row_id, job in visible_jobs.items()}
    requests |= {row_id: job.requests for row_id, job in hidden_jobs.items()}
    return [QueueMember(position, requests.get(row_id), visible_jobs.get(row_id)) for position, row_id in positions]
